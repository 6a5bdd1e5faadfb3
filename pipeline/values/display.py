"""The notebook protocol. The drawing itself is loaded only when it is asked for."""

from importlib import import_module


class Drawn:
    """A value that draws itself: as a picture in a notebook, and as text when printed."""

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


def clip(text: str, limit: int = 2000) -> str:
    """The start of a long text, with a count of the rest."""
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more)"
