"""Draws the tables of a probe, an evaluation, a backtest or `metrics`."""

import unicodedata
from collections.abc import Iterator, Sequence
from math import isnan
from typing import Any, Protocol

from returns.result import Failure, Success

from pipeline.explore.markup import (
    FAINT,
    OUTCOME_COLOURS,
    WRAP,
    Html,
    badge,
    bold,
    div,
    indented,
    printable,
    span,
    table,
    tint,
)
from pipeline.tracing.rows import newest
from pipeline.values.display import Table, clip
from pipeline.values.effects import Effect
from pipeline.values.payloads import POINT_OF, RESULT_TYPES
from pipeline.values.verdicts import Verdict

_VALUES = (*POINT_OF, *RESULT_TYPES.values())
_MAX_CELL = 400  # Characters.
_MAX_PADDED = 60  # Columns of a terminal. A wider cell pushes the rest of its own line along.


class Tabular(Protocol):
    """A value that is drawn as tables."""

    def tables(self) -> list[Table]: ...


def _text(cell: Any) -> str:
    match cell:
        case None:
            return "–"
        case Verdict(layer, _, outcome):
            return f"{outcome} by {layer}"
        case Success(value):
            return f"Success, {_text(value)}"
        case Failure(failure):
            maker = f" from {failure.layer}" if failure.layer else ""
            return f"Failure{maker}, " + "\n".join(": ".join(row[:2]) for row in newest(failure))
        case float():
            return "–" if isnan(cell) else f"{cell:,.1f}"
        case int():
            return f"{cell:,}"
        case _ if isinstance(cell, Effect):
            return clip(repr(cell), _MAX_CELL)
        case _ if isinstance(cell, _VALUES):
            return "\n".join(f"{row.label}: {clip(row.text, _MAX_CELL)}" for row in newest(cell))
    return clip(str(cell), _MAX_CELL)


def _numeric(drawn: Table) -> list[bool]:
    """Whether each column holds numbers, and so is aligned to the right."""
    columns = range(len(drawn.columns))
    return [all(isinstance(row[index], int | float) for row in drawn.rows) for index in columns]


def _footnote(drawn: Table) -> str:
    return f"and {drawn.more:,} more" if drawn.more else "" if drawn.rows else "none"


def lines(value: Tabular) -> Iterator[str]:
    """The tables as aligned lines."""
    for drawn in value.tables():
        yield from filter(None, [drawn.title])
        if drawn.rows and drawn.columns:
            yield from indented(_aligned(drawn))
        else:
            yield from indented(f"{label}: {_text(cell)}" for label, cell in drawn.rows)
        yield from indented(filter(None, [_footnote(drawn)]))


def _aligned(drawn: Table) -> Iterator[str]:
    """A verdict's reason goes beneath its row, where it makes no column wide."""
    rows = [drawn.columns, *drawn.rows]
    texts = [[_one_line(cell) for cell in row] for row in rows]
    widths = [min(max(map(_width, column)), _MAX_PADDED) for column in zip(*texts, strict=True)]
    numeric = _numeric(drawn)
    for row, own in zip(rows, texts, strict=True):
        gaps = [" " * (width - _width(text)) for text, width in zip(own, widths, strict=True)]
        cells = zip(own, gaps, numeric, strict=True)
        yield "  ".join(gap + text if right else text + gap for text, gap, right in cells).rstrip()
        reasons = (cell.reason for cell in row if isinstance(cell, Verdict) and cell.reason)
        yield from (f"  └ {_one_line(reason)}" for reason in reasons)


def _one_line(cell: object) -> str:
    return " ".join(printable(_text(cell)).split())


def _width(text: str) -> int:
    shown = [character for character in text if not unicodedata.combining(character)]
    return len(shown) + sum(unicodedata.east_asian_width(character) in "WF" for character in shown)


def html(value: Tabular) -> Html:
    """The tables, one under another."""
    return div("", *map(_table, value.tables()))


def _table(drawn: Table) -> Html:
    if drawn.rows and drawn.columns:
        body = _grid(drawn)
    else:
        body = table((str(label), _cell(cell)) for label, cell in drawn.rows)
    return div("margin-bottom:10px", div("", bold(drawn.title)), body, div(FAINT, _footnote(drawn)))


def _grid(drawn: Table) -> Html:
    line = f"border-bottom:1px solid {tint('grey', 0.25)}"
    styles = [
        f"display:table-cell;padding:2px 14px 2px 0;{line};"
        + ("text-align:right;white-space:nowrap" if numeric else WRAP)
        for numeric in _numeric(drawn)
    ]
    head = [span(f"{FAINT};white-space:nowrap", name) for name in drawn.columns]
    rows: list[Sequence[str]] = [head, *([*map(_cell, row)] for row in drawn.rows)]
    cells = (div("display:table-row", *map(div, styles, row)) for row in rows)
    return div("overflow-x:auto", div("display:table", *cells))


def _cell(cell: object) -> str:
    if not isinstance(cell, Verdict):
        text = _text(cell)
        return span("white-space:pre", text) if len(text) < 20 else text
    outcome = badge(cell.outcome, OUTCOME_COLOURS[cell.outcome])
    reason = div(f"{FAINT};font-size:12px", clip(cell.reason, _MAX_CELL))
    return span("", outcome, " ", span("overflow-wrap:normal", cell.layer), reason)
