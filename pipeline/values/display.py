"""The notebook protocol. The drawing itself is loaded only when it is asked for."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from returns.result import Result

_MAX_ROWS = 20


class Table(NamedTuple):
    """Rows to draw. With no `columns`, each row is a label and its value.

    `more` counts the rows that were left out. A cell that is a `Verdict` shows its outcome.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    more: int = 0

    @staticmethod
    def first(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> "Table":
        """A table of as many of the rows as a person would read."""
        return Table(title, columns, rows[:_MAX_ROWS], max(len(rows) - _MAX_ROWS, 0))


class Drawn:
    """A value that draws itself: as a picture in a notebook, and as text when printed.

    A subclass of your own needs a method `tables()`, which gives a list of `Table`s.
    """

    __slots__ = ()

    def __str__(self) -> str:
        text: str = import_module("pipeline.explore.drawing").to_text(self)
        return text

    def _repr_html_(self) -> str:
        html: str = import_module("pipeline.explore.drawing").to_html(self)
        return html

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        # IPython would pass over an inherited `_repr_pretty_` for a subclass's own `__repr__`.
        return {"text/plain": str(self), "text/html": self._repr_html_()}


def _result_html(result: Result[Any, Any]) -> str | None:
    """It is `None` for a result that is not ours, which a notebook then shows as it did before."""
    html: str | None = import_module("pipeline.explore.drawing").result_html(result)
    return html


# `Success` and `Failure` cannot be subclassed, so this is the one way for a run's result to draw.
Result._repr_html_ = _result_html  # type: ignore[attr-defined]


def clip(text: str, limit: int = 2000) -> str:
    """The start of a long text, with a count of the rest."""
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more)"
