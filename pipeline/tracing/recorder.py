"""Watches a run, and makes a trace of what it saw. An untraced run pays nothing for this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from time import perf_counter
from typing import Any, TypeAlias

from attrs import Factory, define, evolve
from returns.result import Success

from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome, leaves
from pipeline.core.site import Site
from pipeline.core.verdicts import action_of, failure_of, own_failure, reworded, source_of, value_of
from pipeline.runtime import Run, Step
from pipeline.runtime.prices import cost
from pipeline.tracing.hiding import Hider, Removals
from pipeline.tracing.rows import Row, changed_rows, literal, newest, pieces, rows_of
from pipeline.values.display import clip
from pipeline.values.effects import PRIVATE, Append, Effect, Set
from pipeline.values.frozen import map_strings
from pipeline.values.payloads import Handoff, ModelRequest, Reply
from pipeline.values.trace import Change, Node, Trace, gaps
from pipeline.values.usage import NO_USAGE, ModelName, Usage
from pipeline.values.verdicts import Action, Point

_CONTEXT = 40  # Characters kept on each side of an edit.

Hide: TypeAlias = Callable[[str], str]
Pairs: TypeAlias = list[tuple[Row | None, Row | None]]


@define(eq=False, repr=False)
class Record:
    """A call as it was seen, before anything is compared or hidden. It only points at values.

    `beneath` counts the layers and the handler further in. No `result` means cancelled.
    """

    name: str
    point: Point
    subject: str
    payload: object
    ctx: Context | None
    beneath: int = 0
    outermost: bool = False
    start: float = Factory(perf_counter)
    end: float | None = None
    result: Outcome[Any] | None = None
    effects: list[Effect] = Factory(list)
    spent: list[tuple[Usage, ModelName]] = Factory(list)
    children: list["Record"] = Factory(list)

    def walk(self) -> Iterator["Record"]:
        """This call and all inside it, each before its children."""
        waiting = [self]
        while waiting:
            yield (record := waiting.pop())
            waiting += reversed(record.children)

    @property
    def nexts(self) -> list["Record"]:
        """A layer's calls of `next`."""
        return self.children if self.beneath else []

    @property
    def outcome(self) -> Action:
        """What this call itself did."""
        if not self.beneath and failure_of(self) and not own_failure(self, self.children):
            return "passed"
        return action_of(self, self.nexts)


_current: ContextVar[tuple["Recorder", Record] | None] = ContextVar("hookstack_trace", default=None)


class Recorder:
    """The `watcher` of one run. `calls` are the records of its outermost calls."""

    def __init__(self) -> None:
        self.calls: list[Record] = []
        self._effects: list[Effect] = []  # Those that were applied outside any call.
        self._entered: set[Site] = set()

    def _parent(self) -> Record | None:
        current = _current.get()
        return current[1] if current and current[0] is self else None

    async def around(
        self, step: Step, ctx: Context, payload: Any, call: Handler[Any, Any]
    ) -> Outcome[Any]:
        """Make the call, and keep a record of it."""
        parent, site = self._parent(), ctx.site
        outermost = site not in self._entered
        self._entered.add(site)
        if parent is None and not outermost:  # A layer's own worker made the call.
            return await call(ctx, payload)
        if outermost and self._spent not in ctx.meters:
            ctx = ctx.with_spend(self._spent)
        subject = site.subject
        if site.point == "tool":  # A name that no tool has is the model's own text.
            subject = ctx.tool.name if ctx.tool else "unknown tool"
        name = step.name or subject
        record = Record(name, site.point, subject, payload, ctx, step.beneath, outermost)
        (parent.children if parent else self.calls).append(record)
        token = _current.set((self, record))
        try:
            record.result = await call(ctx, payload)
            return record.result
        finally:
            record.end = perf_counter()
            with suppress(ValueError):  # An abandoned coroutine is closed from another context.
                _current.reset(token)

    def wrote(self, effects: Sequence[Effect]) -> None:
        """Note the effects on the record of whoever applied them."""
        parent = self._parent()
        (parent.effects if parent else self._effects).extend(effects)

    def _spent(self, usage: Usage, model: ModelName) -> None:
        (self._parent() or self.calls[-1]).spent.append((usage, model))

    def trace(self, runs: Sequence[Run]) -> Trace:
        """All the calls so far under one root, for a host, which has no `run` stack to be that."""
        first = self.calls[0] if self.calls else None
        root = Record("host", "run", "", None, first.ctx if first else None, children=self.calls)
        root.start, root.end = (first or root).start, perf_counter()
        root.result, root.effects = Success(Reply()), self._effects
        return _summary(root, runs)

    def attached(self, result: Outcome[Reply], run: Run) -> Outcome[Reply]:
        """The result, with a `trace` on its reply or its failure."""
        if not self.calls:
            return result
        root = self.calls[0]
        root.effects += self._effects  # The runner writes `output_key` after the stack.
        trace = _summary(root, [run])
        return result.map(lambda reply: evolve(reply, trace=trace)).alt(
            lambda failure: failure.replace(trace=trace)
        )


# From records to a trace: compare the values, hide, and keep only what differs.


def hider_for(calls: Iterable[Record], run: Run) -> Hide:
    """A function that hides in a text all that layers removed from this turn's own messages."""
    records = [record for call in calls for record in _this_turn(call).walk()]
    _, removed, never = _compared(records, [run])
    return Hider(never | removed)


def _this_turn(record: Record) -> Record:
    """A copy whose conversations start at their last user message."""
    payload = record.payload
    if isinstance(payload, ModelRequest | Handoff):
        messages = payload.messages
        asked = (at for at in reversed(range(len(messages))) if messages[at].role == "user")
        payload = evolve(payload, messages=messages[next(asked, 0) :])
    return evolve(record, payload=payload, children=list(map(_this_turn, record.children)))


def _compared(
    records: list[Record], runs: Sequence[Run]
) -> tuple[dict[Record, tuple[Pairs, Pairs]], set[str], set[str]]:
    """What each call changed, the texts that were removed, and those that are never shown."""
    removals = Removals()
    diffs = {record: _compare(record, removals) for record in records}
    for run in runs:
        removals.private([run.state[key] for key in run.state if key.startswith(PRIVATE)])
    never = {*(secret for run in runs for secret in run.secrets), *_causes(records)}
    return diffs, removals.texts(), never


def _summary(root: Record, runs: Sequence[Run]) -> Trace:
    records = list(root.walk())
    diffs, removed, never = _compared(records, runs)
    ids = (*runs[0].key[1:], runs[0].id) if runs else ()

    def build(secrets: set[str], revealed: bool) -> Trace:
        hide, nodes = Hider(secrets), dict[Record, Node]()
        for record in reversed(records):
            children = tuple(nodes[child] for child in record.children if child in nodes)
            nodes[record] = _node(record, root, children, diffs[record], hide)
        return Trace(nodes[root], revealed, *map(hide, ids))

    return build(never | removed, False).revealing(lambda: build(never, True))


def _causes(records: list[Record]) -> Iterator[str]:
    """The messages of exceptions that a failure quotes."""
    for record in records:
        failure = failure_of(record)
        if failure and failure.cause and len(said := str(failure.cause)) > 3:
            yield said if said in str(failure.message) else ""


def _compare(record: Record, removals: Removals) -> tuple[Pairs, Pairs]:
    """What a call changed going in and coming out. What it removed goes into `removals`."""
    nexts, value = record.nexts, value_of(record)
    diff = _trimmed if _trims(record) else _diff
    going = [pair for call in nexts for pair in diff(record.payload, call.payload, removals)]
    source = source_of(record, nexts)
    coming = _diff(value_of(source), value, removals) if source else []
    if original := reworded(record, nexts):
        coming = _diff(original, failure_of(record), removals)
    for call in nexts:
        if call is not source and value_of(call) is not None:  # An answer that was turned down.
            removals.dropped(rows_of(value_of(call)), rows_of(value))
    if record.beneath and not nexts and record.outcome == "crashed":
        removals.dropped(newest(record.payload), [])  # It may be a redactor that crashed.
    elif not record.children and record.point in ("run", "agent", "model") and record.beneath:
        removals.unchecked(newest(record.payload))
    return list(dict.fromkeys(going)), coming


def _trims(record: Record) -> bool:
    """Whether this is a layer that says that it only shortens a conversation."""
    if record.point != "model" or not record.ctx or not record.beneath:
        return False
    layer = record.ctx.site.owner.hooks.model[-record.beneath]
    return all("trim" in part.roles for part in leaves([layer]))


def _trimmed(before: Any, after: Any, removals: Removals) -> Pairs:
    """What was trimmed is no secret, but it is only counted, as no inner redactor has seen it."""
    if before.messages is after.messages:
        return _diff(before, after, removals)
    old, new = ({id(message): message for message in it.messages} for it in (before, after))
    gone = len(before.messages) - sum(id(message) in old for message in after.messages)
    added = [row for key in new if key not in old for row in rows_of(new[key])]
    removals.harmless(added)
    left_out = Row("history", f"{gone:,} earlier message{'s' * (gone != 1)}", False)
    return [*([(left_out, None)] if gone else []), *((None, row) for row in added)]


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


def _node(
    record: Record, root: Record, children: tuple[Node, ...], diffs: tuple[Pairs, Pairs], hide: Hide
) -> Node:
    outcome, failure = record.outcome, failure_of(record)
    start = record.start - root.start
    seconds = max((record.end or root.end or 0) - record.start, 0)
    has_result = value_of(record) is not None and (record.outermost or outcome == "answered")
    prices = [cost(usage, model) for usage, model in record.spent]
    return Node(
        name=record.name,
        point=record.point,
        subject=record.subject,
        outcome=outcome,
        failure=_lines(rows_of(failure), hide) if failure else "",
        agent_name=record.ctx.agent_name if record.ctx else "",
        is_layer=bool(record.beneath),
        start=start,
        seconds=seconds,
        own_seconds=sum(length for _, length in gaps(start, start + seconds, children)),
        payload=_lines(newest(record.payload), hide) if record.outermost else "",
        result=_lines(newest(value_of(record)), hide) if has_result else "",
        payload_diff=tuple(_change(old, new, hide) for old, new in diffs[0]),
        result_diff=tuple(_change(old, new, hide) for old, new in diffs[1]),
        effects=tuple(_effect(it, hide) for it in record.effects if not it.key.startswith(PRIVATE)),
        usage=sum((usage for usage, _ in record.spent), NO_USAGE),
        cost=sum(filter(None, prices)) if prices and None not in prices else None,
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
