"""Watches a run. The runner composes its stacks a second time with this, when first asked to
trace, so an untraced run never comes here."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from attrs import evolve

from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome, Point, name_of
from pipeline.core.run import Run
from pipeline.core.stack import Stack, chain
from pipeline.explore.records import Record
from pipeline.explore.summary import summarize
from pipeline.values.effects import PRIVATE, Effect
from pipeline.values.failures import amended
from pipeline.values.messages import Message
from pipeline.values.payloads import Reply

_current: ContextVar[tuple[Run, Record] | None] = ContextVar("hookstack_trace", default=None)


def compose(point: Point, stack: Stack[Any, Any], handler: Handler[Any, Any]) -> Handler[Any, Any]:
    """`stack.wrap(handler)`, with a spy outside each layer and outside the handler."""

    def spy(call: Handler[Any, Any], name: str, beneath: int) -> Handler[Any, Any]:
        outermost = beneath == len(stack)

        async def watched(ctx: Context, payload: object) -> Outcome[Any]:
            run, current = getattr(ctx, "_run", None), _current.get()
            if current is None or current[0] is not run:  # A layer's own worker made the call.
                return await call(ctx, payload)
            parent = current[1]
            subject = _subject(point, ctx, payload, handler) if outermost else parent.subject
            record = Record(
                name or subject, point, subject, ctx.agent_name, payload, beneath, outermost
            )
            parent.children.append(record)
            return await _watch(current[0], record, call(ctx, payload))

        return watched

    inner = spy(Stack[Any, Any]().wrap(handler), "", 0)
    for beneath, layer in enumerate(reversed(stack.layers), 1):
        inner = spy(chain([layer], inner), layer.name, beneath)
    return inner


def _subject(point: Point, ctx: Context, payload: Any, handler: object) -> str:
    if point == "tool":  # A name that no tool has is the model's own text.
        return ctx.tool.name if ctx.tool else "unknown tool"
    if point == "handoff":
        return str(payload.target)
    return ctx.agent_name if point == "agent" else name_of(handler)


async def _watch(run: Run, record: Record, call: Awaitable[Outcome[Any]]) -> Outcome[Any]:
    token = _current.set((run, record))
    try:
        record.result = await call
        return record.result
    finally:
        record.end = perf_counter()
        with suppress(ValueError):  # An abandoned coroutine is closed from another context.
            _current.reset(token)


async def traced(
    turn: Any, play: Callable[[Any, Message], Awaitable[Outcome[Reply]]], message: Message
) -> Outcome[Reply]:
    """`play(turn, message)`, with a `trace` on its reply or its failure."""
    top = Record("", "run", "", "", message)

    def note(effects: Sequence[Effect]) -> None:
        if (current := _current.get()) and current[0] is turn:
            current[1].effects += effects

    turn.on_effects = note
    result = await _watch(turn, top, play(turn, message))
    root = top.children[0]
    root.effects += top.effects  # The runner writes `output_key` once the stack has returned.
    private = [value for key, value in turn.state.items() if key.startswith(PRIVATE)]
    trace = summarize(root, turn.secrets, private)
    return result.map(lambda it: evolve(it, trace=trace)).alt(lambda it: amended(it, trace=trace))
