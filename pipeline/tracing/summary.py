"""Makes a trace of what was recorded: compares the values, hides, and keeps only what differs."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from attrs import evolve

from pipeline.tracing.diffs import changed_rows, pieces
from pipeline.tracing.hiding import Hider, Removals
from pipeline.tracing.records import Record
from pipeline.tracing.rows import Row, literal, rows_of
from pipeline.tracing.trace import Change, Node, Trace, gaps
from pipeline.values.display import clip
from pipeline.values.effects import PRIVATE, Append, Effect, Set
from pipeline.values.frozen import map_strings
from pipeline.values.payloads import Handoff, ModelRequest

_CONTEXT = 40  # Characters kept on each side of an edit.

Hide: TypeAlias = Callable[[str], str]
Pairs: TypeAlias = list[tuple[Row | None, Row | None]]


def summarize(root: Record, credentials: Iterable[str], private: Iterable[object]) -> Trace:
    """The trace of a finished run."""
    records, removals = list(root.walk()), Removals()
    for value in private:
        removals.private(value)
    diffs = {record: _compare(record, removals) for record in records}
    never = {*credentials, *_causes(records)}

    def build(secrets: set[str], revealed: bool) -> Trace:
        hide, nodes = Hider(secrets), dict[Record, Node]()
        for record in reversed(records):
            children = tuple(nodes[it] for it in record.children if it in nodes)
            nodes[record] = _node(record, root, children, diffs[record], hide)
        return Trace(nodes[root], revealed)

    trace = build(never | removals.texts(), False)
    object.__setattr__(trace, "_reveal", lambda: build(never, True))
    return trace


def _causes(records: list[Record]) -> Iterator[str]:
    """The messages of exceptions that a failure quotes."""
    for record in records:
        failure = record.failure
        if failure and failure.cause and len(said := str(failure.cause)) > 3:
            yield said if said in str(failure.message) else ""


def _compare(record: Record, removals: Removals) -> tuple[Pairs, Pairs]:
    """What a call changed going in and coming out. What it removed goes into `removals`."""
    going = [it for call in record.nexts for it in _diff(record.payload, call.payload, removals)]
    source = record.source
    coming = _diff(source.value, record.value, removals) if source else []
    if record.reworded:
        coming = _diff(record.reworded, record.failure, removals)
    for call in record.nexts:
        if call is not source and call.value is not None:  # An answer that was turned down.
            removals.dropped(rows_of(call.value), rows_of(record.value))
    if record.beneath and not record.nexts and record.outcome == "crashed":
        removals.dropped(_newest(record.payload), [])  # It may be a redactor that crashed.
    elif not record.children and record.point in ("run", "agent", "model") and record.beneath:
        removals.unchecked(_newest(record.payload))
    return list(dict.fromkeys(going)), coming


def _diff(before: object, after: object, removals: Removals) -> Pairs:
    if before is after:
        return []
    remaining = rows_of(after)
    pairs = list(changed_rows(rows_of(before), remaining))
    for old, new in pairs:
        if old and new and old.content:
            removals.edited(old.text, new.text)
    removals.dropped([old for old, new in pairs if old and not new], remaining)
    return pairs


def _newest(value: object) -> list[Row]:
    """A value's rows, with only the last message of a conversation."""
    if isinstance(value, ModelRequest | Handoff):
        return rows_of(evolve(value, messages=value.messages[-1:]))
    return rows_of(value)


def _node(
    record: Record, root: Record, children: tuple[Node, ...], diffs: tuple[Pairs, Pairs], hide: Hide
) -> Node:
    outcome, failure = record.outcome, record.failure
    start = record.start - root.start
    seconds = max((record.end or root.end or 0) - record.start, 0)
    has_result = record.value is not None and (record.outermost or outcome == "answered")
    return Node(
        name=record.name,
        point=record.point,
        subject=record.subject,
        outcome=outcome,
        failure=_lines(rows_of(failure), hide) if failure else "",
        agent_name=record.agent_name,
        is_layer=bool(record.beneath),
        start=start,
        seconds=seconds,
        own_seconds=sum(length for _, length in gaps(start, start + seconds, children)),
        payload=_lines(_newest(record.payload), hide) if record.outermost else "",
        result=_lines(_newest(record.value), hide) if has_result else "",
        payload_diff=tuple(_change(old, new, hide) for old, new in diffs[0]),
        result_diff=tuple(_change(old, new, hide) for old, new in diffs[1]),
        effects=tuple(_effect(it, hide) for it in record.effects if not it.key.startswith(PRIVATE)),
        children=children,
    )


def _text(row: Row | None, hide: Hide) -> str:
    return "" if row is None else hide(row.text) if row.content else row.text


def _lines(rows: list[Row], hide: Hide) -> str:
    return "\n".join(f"{row.label}: {clip(_text(row, hide))}" for row in rows)


def _change(old: Row | None, new: Row | None, hide: Hide) -> Change:
    before, after = _text(old, hide), _text(new, hide)
    if before and after and len(before) + len(after) > 8 * _CONTEXT:
        short = [(_ends(a), _ends(a)) if a == b else (a, b) for a, b in pieces(before, after)]
        before, after = map("".join, zip(*short, strict=True))
    return Change(next(row.label for row in (old, new) if row), clip(before), clip(after))


def _ends(kept: str) -> str:
    return kept if len(kept) < 3 * _CONTEXT else f"{kept[:_CONTEXT]} … {kept[-_CONTEXT:]}"


def _effect(effect: Effect, hide: Hide) -> Effect:
    def shown(value: object) -> object:
        value = map_strings(value, hide)
        text = literal(value)  # A secret may be a number, or span several items.
        return value if (safe := clip(hide(text))) == text else safe

    match effect:
        case Set(key, value):
            return Set(hide(key), shown(value))
        case Append(key, item):
            return Append(hide(key), shown(item))
    return evolve(effect, key=hide(effect.key))
