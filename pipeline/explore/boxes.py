"""Draws stacks as boxes inside boxes, the outermost layer first."""

from collections.abc import Iterator

from pipeline.explore.markup import (
    FAINT,
    MONO,
    WRAP,
    Html,
    badge,
    bold,
    div,
    fold,
    indented,
    span,
    table,
    tint,
)
from pipeline.explore.outline import Onion, Outline, Ring, Wiring, outline

_MAX_NESTED = 8  # A longer stack is a numbered list, as its boxes would leave no room for words.
_MAX_OPEN = 4  # Past this many agents, each is folded unless it has a warning.
_BUFFERS = "buffers the stream"


def lines(value: Wiring) -> Iterator[str]:
    """The value as indented lines."""
    return _lines(outline(value))


def _lines(it: Outline) -> Iterator[str]:
    yield f"{it.kind} {it.name}".strip()
    yield from indented(f"{key}: {fact}" for key, fact in it.facts.items())
    for onion in it.onions:
        inside = _onion_lines(onion)
        yield from indented([f"{onion.point} stack", *indented(inside)] if onion.point else inside)
    yield from indented(f"warning: {warning}" for warning in it.warnings)
    for agent in it.inner:
        yield from indented(_lines(agent))


def _onion_lines(onion: Onion) -> Iterator[str]:
    nested = len(onion.rings) <= _MAX_NESTED
    for depth, ring in enumerate(onion.rings):
        place = "  " * depth if nested else f"{depth + 1:2}. "
        notes = filter(None, [ring.owner, _BUFFERS if ring.buffers else ""])
        options = f"({ring.options})" if ring.options else ""
        yield " ".join([place + ring.name + options, *(f"[{note}]" for note in notes)])
    yield f"{'  ' * len(onion.rings) if nested else '    '}→ {onion.handler}"


def html(value: Wiring) -> Html:
    """The value as boxes."""
    it = outline(value)
    return div("", div("", _title(it)), *_body(it))


def _title(it: Outline) -> Html:
    return span("font-size:14px", bold(it.kind), " ", it.name)


def _body(it: Outline) -> Iterator[Html]:
    yield table(it.facts.items())
    yield div("display:flex;flex-wrap:wrap;align-items:flex-start", *map(_onion, it.onions))
    for warning in it.warnings:
        ground = f"border-left:3px solid {tint('amber', 1)};background-color:{tint('amber', 0.16)}"
        yield div(f"{ground};margin:6px 0;padding:4px 10px", bold("Warning"), " ", warning)
    for agent in it.inner:
        is_open = len(it.inner) <= _MAX_OPEN or bool(agent.warnings)
        yield div(
            f"margin-top:8px;padding-top:6px;border-top:1px solid {tint('grey', 0.3)}",
            fold(_title(agent), div("margin-left:16px", *_body(agent)), is_open=is_open),
        )


def _onion(onion: Onion) -> Html:
    shape = "margin-top:3px;border-radius:6px;padding:3px 7px 5px"
    inside = div(
        f"{shape};{MONO};{WRAP};text-align:center;background-color:{tint('green', 0.2)}",
        onion.handler,
    )
    if len(onion.rings) <= _MAX_NESTED:
        for ring in reversed(onion.rings):
            inside = div(f"{shape};{_skin(ring)}", _label(ring), inside)
    else:
        rows = (
            div(f"padding:0 7px;margin-top:-1px;{_skin(it)}", _label(it, f"{at}. "))
            for at, it in enumerate(onion.rings, 1)
        )
        inside = div("margin-top:4px", *rows, inside)
    title = div(FAINT, f"{onion.point} stack" if onion.point else "")
    return div("width:282px;margin:4px 10px 4px 0", title, inside)


def _colour(ring: Ring) -> str:
    return "purple" if ring.owner == "runner" else "blue"


def _skin(ring: Ring) -> str:
    colour = _colour(ring)
    return f"border:1px solid {tint(colour, 0.55)};background-color:{tint(colour, 0.03)}"


def _label(ring: Ring, number: str = "") -> Html:
    words = [span(f"{MONO};font-weight:bold", number + ring.name)]
    if ring.owner:
        words.append(badge(ring.owner, _colour(ring)))
    if ring.buffers:
        words.append(badge(_BUFFERS, "amber"))
    options = div(f"{MONO};{FAINT};font-size:11px;line-height:1.4", ring.options)
    return div(WRAP, *(it for word in words for it in (word, " ")), options)
