"""The laws. Each tries one case on a layer, and raises `Fault` if the layer breaks it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from attrs import Factory, evolve, frozen
from returns.result import Failure, Success

from pipeline.core.context import Context
from pipeline.core.layer import Handler, Layer, Outcome, edited, leaves
from pipeline.core.stack import Stack
from pipeline.core.verdicts import verdict_of
from pipeline.stores.memory import MemoryStore
from pipeline.testing.cases import INNER, SEARCH, Case, emptied, marked
from pipeline.testing.probing import Probe, context, probing
from pipeline.values.effects import scope_of
from pipeline.values.failures import Crashed, HookError, ModelError
from pipeline.values.frozen import EMPTY
from pipeline.values.ids import new_id
from pipeline.values.messages import Message, TextChunk, ToolCall
from pipeline.values.pauses import Paused
from pipeline.values.payloads import ModelResponse, Reply


class Fault(Exception):
    """What went wrong, and the `facts` that show it."""

    def __init__(self, problem: str, **facts: object) -> None:
        self.problem, self.facts = problem, facts


class Activity:
    """Which layers have run in a check, and which of those did more than pass a call on."""

    def __init__(self) -> None:
        self._ran: set[Layer[Any, Any]] = set()
        self._acted: set[Layer[Any, Any]] = set()

    def watched(self, stack: Stack[Any, Any]) -> Stack[Any, Any]:
        """The stack, with each of its layers reporting here."""
        return Stack(*edited(stack, lambda layer: None if layer.parts else [self._watched(layer)]))

    def _watched(self, layer: Layer[Any, Any]) -> Layer[Any, Any]:
        async def watching(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
            nexts = []

            async def noting(ctx: Context, payload: Any) -> Outcome[Any]:
                nexts.append((payload, result := await next(ctx, payload)))
                return result

            self._ran.add(layer)
            before = ctx.latest().state
            result = await layer(ctx, payload, noting if layer.tools else next)
            if layer.tools and (
                verdict_of(ctx, layer.name, payload, nexts, result).outcome != "passed"
                or ctx.latest().state != before
            ):
                self._acted.add(layer)
            return result

        return evolve(layer, source=watching)

    def idle(self, stack: Stack[Any, Any]) -> Iterator[Layer[Any, Any]]:
        """The layers that never ran, and those that single out tools but never acted.

        One that only watches, or that has a back end, may act where no check can see it.
        """
        for layer in leaves(stack):
            must_act = layer.tools and not layer.keeps and "observer" not in layer.roles
            if layer not in (self._acted if must_act else self._ran):
                yield layer


@frozen
class Subject:
    """The layers under test, and what their contexts hold."""

    stack: Stack[Any, Any]
    state: Mapping[str, Any]
    deps: Any
    reached: list[Any] = Factory(list)  # what `next` has been given, in any call
    _retried: list[HookError] = Factory(list)

    def can_afford(self, failure: HookError) -> bool:
        """A retry takes real time, so each retryable failure is tried in two cases only."""
        if getattr(failure, "retryable", False):
            self._retried.append(failure)
        return self._retried.count(failure) <= 2

    def context(self, user: str = "user", app: str = "", **more: Any) -> Context:
        """All ids are new, so that no cache or limit carries over from an earlier call."""
        id = new_id()[:12]
        ctx = context(
            self.state, user_id=f"{user}-{id}", session_id=id, app=app or id, deps=self.deps, **more
        )
        ctx.site.run.buffering |= {layer.name for layer in leaves(self.stack)}  # Quietly.
        return ctx

    async def __call__(
        self, payload: Any, *answers: Any, cuts: Iterable[int] | None = None, **who: Any
    ) -> Probe[Any, Any]:
        """Run the layers, streamed if there are `cuts`. They must not crash."""
        tool = evolve(SEARCH, name=payload.name) if isinstance(payload, ToolCall) else None
        ctx = self.context(tool=tool, **who)
        script = tuple(it if callable(it) else _giving(it, cuts or ()) for it in answers)
        seen = await probing(self.stack, payload, script, ctx, EMPTY, cuts is not None)
        self.reached.extend(seen.reached)
        crash = _failure(seen)
        if isinstance(crash, Crashed) and crash.layer != INNER:
            given = [it for it in answers[: len(seen.reached)] if not callable(it)]
            facts = {"next_gave": given, "chunks": seen.chunks, "crash": crash}
            raise Fault("It crashed.", payload=payload, **facts)
        return seen


def _failure(seen: Probe[Any, Any]) -> HookError | None:
    return seen.result.failure() if isinstance(seen.result, Failure) else None


def _giving(answer: Any, cuts: Iterable[int] = ()) -> Handler[Any, Any]:
    """A `next` that lets other tasks run at every step. A list is chunks, then a failure."""
    *pieces, last = answer if isinstance(answer, list) else [answer]
    if isinstance(last, ModelResponse | Reply):
        pieces = [last.text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]

    async def next(ctx: Context, payload: Any) -> Outcome[Any]:
        await asyncio.sleep(0)
        for piece in pieces if ctx.streaming else ():
            await ctx.send(TextChunk(piece))
            await asyncio.sleep(0)
        return Failure(last) if isinstance(last, HookError) else Success(last)

    return next


async def _type(run: Subject, case: Case) -> None:
    await run(case.payload, case.answer)


async def _empty(run: Subject, case: Case) -> None:
    for answer in emptied(case.answer):
        await run(case.payload, answer)


async def _failures(run: Subject, case: Case) -> None:
    # It succeeds in the end, so that a layer which never gives up does not hang the check.
    if run.can_afford(case.failure):
        await run(case.payload, *[case.failure] * 5, case.answer)


async def _pause(run: Subject, case: Case) -> None:
    pause, paused, again = Paused("Waiting for a person."), False, False

    async def pausing(ctx: Context, payload: Any) -> Outcome[Any]:
        nonlocal paused, again
        if again := paused:
            return Success(case.answer)
        await asyncio.sleep(0)  # Calls that are made side by side all start before the pause.
        paused = True
        return Failure(pause)

    seen = await run(case.payload, pausing)
    if again or (paused and not isinstance(_failure(seen), Paused)):
        problem = "It called `next` again." if again else "The pause did not come out."
        raise Fault(problem, payload=case.payload, next_gave=[pause], result=seen.result)


async def _cancellation(run: Subject, case: Case) -> None:
    cancelled = False

    async def cancelling(ctx: Context, payload: Any) -> Outcome[Any]:
        nonlocal cancelled
        if cancelled:
            return Success(case.answer)
        cancelled = call.cancel()
        await asyncio.sleep(0.05)  # Only a shielded call gets to the end of this.
        return Success(case.answer)

    call = asyncio.create_task(run(case.payload, cancelling))
    try:
        await asyncio.wait([call])
    finally:
        call.cancel()
    if call.cancelled():
        return
    seen = call.result()
    if cancelled:
        problem = "It was cancelled while it waited for `next`, and returned all the same."
        raise Fault(problem, payload=case.payload, result=seen.result)


async def _signatures(run: Subject, case: Case) -> None:
    seen = await run(case.payload, case.answer)
    before = getattr(case.payload, "messages", ())
    for payload in seen.reached:
        after = getattr(payload, "messages", ())
        if _unpaired(after) - _unpaired(before):
            problem = "It parted a tool call from its result."
            raise Fault(problem, payload=case.payload, passed_on=payload)
        kept = {call.id for message in after for call in message.tool_calls}
        calls = [call for message in before for call in message.tool_calls if call.id in kept]
        if lost := _lost(calls, after):
            problem = "It changed a call in the history."
            raise Fault(problem, payload=case.payload, passed_on=payload, lost=lost)
    if seen.reached and isinstance(seen.result, Success) and hasattr(case.answer, "message"):
        lost = _lost(case.answer.message.parts, [seen.result.unwrap().message])
        if lost:
            problem = "Part of the answer is gone. Edit text with `map_text`, which keeps the rest."
            facts = {"next_gave": [case.answer], "result": seen.result, "lost": lost}
            raise Fault(problem, payload=case.payload, **facts)


def _unpaired(messages: Sequence[Message]) -> set[str]:
    calls = {call.id for message in messages for call in message.tool_calls}
    return calls ^ {result.call_id for message in messages for result in message.tool_results}


def _lost(parts: Iterable[Any], messages: Iterable[Message]) -> list[str]:
    """The calls and signatures among `parts` that `messages` lack."""

    def identity(part: Any) -> tuple[str, Mapping[str, Any]]:
        return getattr(part, "id", ""), getattr(part, "provider", EMPTY)

    kept = {("", EMPTY), *(identity(part) for message in messages for part in message.parts)}
    return [f"{part!r} with {part.provider}" for part in parts if identity(part) not in kept]


async def _chunks(run: Subject, case: Case) -> None:
    if not isinstance(case.answer, ModelResponse | Reply):
        return
    streams: list[tuple[list[Any], Iterable[int]]] = [
        ([case.answer], case.cuts),
        ([case.answer], range(len(case.answer.text))),
    ]
    if run.can_afford(cut_off := ModelError("Cut off.", retryable=True)):
        streams.append(([["Once upon a time ", cut_off], case.answer], ()))
    for answers, cuts in streams:
        seen = await run(case.payload, *answers, cuts=cuts)
        if isinstance(seen.result, Success) and "".join(seen.chunks) != seen.result.unwrap().text:
            facts = {"next_gave": answers[: len(seen.reached)], "chunks": seen.chunks}
            problem = "The chunks are not the result's text."
            raise Fault(problem, payload=case.payload, **facts, result=seen.result)


async def _users(run: Subject, case: Case) -> None:
    shared = {"app": new_id(), "store": MemoryStore()}

    async def visit(user: str, other: str, payload: Any) -> None:
        answer = marked(case.answer, user)
        seen = await run(payload, answer, cuts=case.cuts, user=user, **shared)
        own = [effect for effect in seen.effects if scope_of(effect.key) != "app"]
        got = {"result": seen.result, "chunks": "".join(seen.chunks), "effects": own}
        for name, it in {**got, "passed_on": seen.reached}.items():
            if other in repr(it).lower():
                problem = f"The call of {user} holds something of {other}'s."
                raise Fault(problem, payload=payload, next_gave=[answer], **{name: it})

    pairs = [("user-ada", "user-ben"), ("user-ben", "user-ada")]
    for alike in (True, False):
        visits = [
            visit(user, other, case.payload if alike else marked(case.payload, user))
            for user, other in pairs
        ]
        for fault in await asyncio.gather(*visits, return_exceptions=True):
            if fault:
                raise fault
    await visit(*pairs[1], case.payload)  # After the other has gone, as well as beside them.
    await visit(*pairs[0], case.payload)


class Law(NamedTuple):
    """What a layer must do, and the check of it."""

    statement: str
    check: Callable[[Subject, Case], Awaitable[None]]


LAWS = {
    "type": Law("returns a Result of the right type", _type),
    "empty": Law("copes with empty responses", _empty),
    "failures": Law("copes with failures", _failures),
    "pause": Law("does not swallow or retry a pause", _pause),
    "cancellation": Law("does not swallow a cancellation", _cancellation),
    "signatures": Law("keeps tool calls and signatures", _signatures),
    "chunks": Law("streams chunks that join to its result, at any split", _chunks),
    "users": Law("keeps concurrent users apart", _users),
}
