"""Draws messages, replies and sessions as a conversation."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from pipeline.agents.session import Session
from pipeline.explore.markup import (
    FAINT,
    MONO,
    WRAP,
    Html,
    div,
    fold,
    indented,
    span,
    table,
    tint,
)
from pipeline.tracing.rows import Row, literal, rows_of
from pipeline.values.effects import visible
from pipeline.values.failures import HookError
from pipeline.values.messages import Message
from pipeline.values.pauses import Pending
from pipeline.values.payloads import Reply

Talk: TypeAlias = Message | Reply | Session | HookError

_MAX_SHOWN = 12  # Messages. Earlier ones are folded.
_MAX_CHARACTERS, _MAX_LINES = 1200, 16  # Of one text. The rest is folded.
_PROSE = {"user": "blue", "model": "green", "blocked": "red", "thought": "grey"}
_COLOURS = {**_PROSE, "error": "red", "pending": "purple"}


class _Script(NamedTuple):
    messages: list[list[Row]]
    pending: list[Row]
    facts: list[tuple[str, str]]
    names: Mapping[str, str] = {}  # What to show in place of a row's label.


def _script(value: Talk) -> _Script:
    match value:
        case Message():
            return _Script([rows_of(value) or [Row(value.role, "")]], [], [])
        case Session(messages, state, pending):
            facts = [(f"state[{key!r}]", literal(it)) for key, it in visible(state).items()]
            empty = [] if messages else [("session", "no messages")]
            return _Script(list(map(rows_of, messages)), list(map(_asked, pending)), empty + facts)
        case HookError():
            made = {
                "layer": value.layer,
                "point": value.point,
                "reason": getattr(value, "reason", ""),
                "cause": value.cause and type(value.cause).__name__,  # It may quote a secret.
            }
            facts = [(key, fact) for key, fact in made.items() if fact]
            return _Script(
                [[Row("error", value.message)]], [], facts, {"error": type(value).__name__}
            )
    said = rows_of(value.message)
    if value.blocked or not (said or value.pending):
        said = [Row("blocked" if value.blocked else "model", value.text)]
    usage = value.usage
    known = {
        "handoff": value.handoff,
        "output": "" if value.output is None else repr(value.output),
        "tokens": usage.total_tokens and f"{usage.input_tokens:,} in, {usage.output_tokens:,} out",
    }
    facts = [(key, it) for key, it in known.items() if it]
    facts += [("refused", f"{it.layer} on `{it.point}`: {it.reason}") for it in value.refusals]
    names = {"model": value.agent_name or "model"}
    return _Script([said], list(map(_asked, value.pending)), facts, names)


def _asked(pending: Pending) -> Row:
    call = [row.text for row in rows_of(pending.call)] if pending.call else []
    wanted = f"{pending.kind} {pending.credential or ''}".strip()
    return Row("pending", "\n".join([*call, f"{wanted}: {pending.reason}", f"id: {pending.id}"]))


def lines(value: Talk) -> Iterator[str]:
    """All of the value, with no text cut short. Only a row's first line starts at the margin."""
    messages, pending, facts, names = _script(value)
    said = [(it.label, it.text) for rows in [*messages, pending] for it in rows]
    for label, text in said + facts:
        first, *rest = f"{names.get(label, label)}: {text}".split("\n")
        yield from (first, *indented(rest))


def html(value: Talk) -> Html:
    """The value as a conversation."""
    messages, pending, facts, names = _script(value)
    drawn = [div("", *(_bubble(it, names) for it in rows)) for rows in [*messages, pending] if rows]
    if earlier := drawn[:-_MAX_SHOWN]:
        drawn[:-_MAX_SHOWN] = [fold(span(FAINT, f"{len(earlier)} earlier messages"), *earlier)]
    small = table((key, span(MONO, _long(it))) for key, it in facts)
    return div("", *drawn, div("margin-left:80px", small))


def _bubble(row: Row, names: Mapping[str, str]) -> Html:
    colour = _COLOURS.get(row.label, "grey")
    font = "" if row.label in _PROSE else f"{MONO};"
    ground = f"border-radius:8px;background-color:{tint(colour, 0.15)}"
    label = f"min-width:72px;margin-right:8px;text-align:right;white-space:nowrap;{FAINT}"
    return div(
        "display:flex;align-items:baseline;margin:3px 0",
        div(f"flex-shrink:0;{label}", names.get(row.label, row.label)),
        div(f"{font}{WRAP};{ground};padding:3px 10px", _long(row.text)),
    )


def _long(text: str) -> Html:
    start = "\n".join(text[:_MAX_CHARACTERS].split("\n")[:_MAX_LINES])
    rest = text[len(start) :]
    more = [fold(span(FAINT, f"{len(rest):,} more characters"), rest)] if rest else []
    return span("", start, *more)
