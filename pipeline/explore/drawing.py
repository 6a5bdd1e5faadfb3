"""Chooses the picture for a value."""

from pipeline.explore import waterfall
from pipeline.explore.markup import picture, printable
from pipeline.explore.trace import Trace


def to_html(value: object) -> str:
    """A value as a fragment of HTML, which needs no script, style sheet or network."""
    return str(picture(waterfall.html(value) if isinstance(value, Trace) else repr(value)))


def to_text(value: object) -> str:
    """A value as lines for a terminal."""
    return printable(waterfall.text(value) if isinstance(value, Trace) else repr(value))
