"""Runs one layer alone, with a stand-in for everything beneath it."""

import asyncio
import concurrent.futures
import dis
import sys
from collections.abc import Callable, Generator, Mapping
from inspect import CO_COROUTINE
from types import FrameType
from typing import Any, Generic

from attrs import frozen
from returns.result import Failure, Result, Success

from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Middleware, Outcome, P, R, leaves
from pipeline.core.site import FinalCall
from pipeline.core.stack import Stack
from pipeline.runtime import Route, Run, Runtime, run_blocking
from pipeline.runtime.services import credentials_key
from pipeline.runtime.tools import as_tool
from pipeline.stores.memory import MemoryCredentials, MemoryStore
from pipeline.testing.scripted import failed, play
from pipeline.values.display import Drawn, Table
from pipeline.values.effects import PRIVATE, Effect, Set
from pipeline.values.frozen import EMPTY
from pipeline.values.ids import new_id
from pipeline.values.messages import TextChunk, ToolCall, ToolResult
from pipeline.values.pauses import Decided, Decision
from pipeline.values.payloads import (
    POINT_OF,
    RESULT_TYPES,
    Handoff,
    ModelRequest,
    ModelResponse,
    Reply,
    Tool,
)
from pipeline.values.usage import NO_USAGE, Usage
from pipeline.values.verdicts import POINTS, Point

_BARE = Runtime()


def context(
    state: Mapping[str, Any] = EMPTY,
    *,
    user_id: str = "user",
    session_id: str = "session",
    app: str = "default",
    agent_name: str = "agent",
    deps: Any = None,
    tool: Tool | Callable[..., Any] | None = None,
    decision: Decision | None = None,
    credentials: Mapping[str, str] = EMPTY,
    store: MemoryStore | None = None,
) -> Context:
    """A working context with no runner. Contexts that share a `store` share state as runs do."""
    if not isinstance(store, MemoryStore | None):
        raise TypeError("`context` takes a MemoryStore. For other stores, use a Runner.")
    secrets = MemoryCredentials()
    run = _BARE.begin(
        app=app,
        user_id=user_id,
        session_id=session_id,
        state=state,
        deps=deps,
        services=store or MemoryStore(),
        credentials=secrets,
    )
    for name, secret in credentials.items():
        _at_once(secrets.put(*credentials_key(run.key), name, secret))
    _at_once(run.apply())
    ctx = run.context(agent=agent_name)
    if decision is not None:
        ctx.site.decisions, ctx.site.resumed = [Decided(decision, None)], True
    if tool is None:
        return ctx
    found = as_tool(tool)
    return ctx.replace(final=FinalCall(ToolCall(found.name), found, EMPTY))


def _at_once(coroutine: Any) -> None:
    """Run a coroutine that never waits, so that this works inside a loop and outside one."""
    for _ in coroutine.__await__():
        raise RuntimeError("The store of a `context` must never wait.")


@frozen(unsafe_hash=False)
class Probe(Drawn, Generic[P, R]):
    """What a layer did: its `result`, each payload that `reached` `next`, its `effects`, the
    text of the `chunks` that came out, the `state` that it left, and the `usage` of its models."""

    result: Outcome[R]
    reached: list[P]
    effects: list[Effect]
    chunks: list[str]
    state: Mapping[str, Any]
    usage: Usage = NO_USAGE

    __hash__ = object.__hash__  # For `asyncio.gather`.

    def __await__(self) -> Generator[Any, None, "Probe[P, R]"]:
        return asyncio.sleep(0, self).__await__()

    def tables(self) -> list[Table]:
        """What is drawn of it."""
        rows: list[tuple[str, object]] = [("result", self.result)]
        rows += [("reached", payload) for payload in self.reached]
        rows += [] if self.reached else [("reached", "nothing")]
        rows += [("chunks", "|".join(self.chunks))] if self.chunks else []
        rows += [("effect", made) for made in self.effects if not made.key.startswith(PRIVATE)]
        rows += [("tokens", self.usage.total_tokens)] if self.usage.total_tokens else []
        return [Table("Probe", (), rows)]


def probe(
    layer: Middleware[P, R] | Hooks,
    payload: P,
    *answers: Any,
    ctx: Context | None = None,
    state: Mapping[str, Any] = EMPTY,
    stream: bool = True,
) -> Probe[P, R]:
    """Run `layer` on `payload`, as the runner would. `next` gives the `answers` in turn.

    It blocks, unless it is written `await probe(...)`: then it runs in the caller's own task.

    An answer is a value, a failure, a `Result`, or a handler of `(ctx, payload)`. Text stands for
    the hook point's own kind of value, and a list for its chunks. The last is repeated, and the
    default is "ok". Of `Hooks`, the stack for this kind of payload runs.
    """
    running = probing(_hooks_for(layer, payload), payload, answers, ctx or context(), state, stream)
    if _awaits_the_call(sys._getframe(1)):
        return running  # type: ignore[return-value]
    try:
        return run_blocking(running)
    except concurrent.futures.CancelledError:
        raise asyncio.CancelledError from None


def _awaits_the_call(caller: FrameType) -> bool:
    # Async tests call `probe` without `await` too, so a running loop does not tell.
    if not caller.f_code.co_flags & CO_COROUTINE:
        return False
    later = (it for it in dis.get_instructions(caller.f_code) if it.offset > caller.f_lasti)
    return next(it.opname for it in later if it.opname != "CALL") == "GET_AWAITABLE"


def point_of(payload: object) -> Point:
    """The hook point that takes this payload."""
    if type(payload) not in POINT_OF:
        kinds = ", ".join(kind.__name__ for kind in POINT_OF)
        raise TypeError(f"A payload is one of {kinds}, not a {type(payload).__name__}.")
    return POINT_OF[type(payload)]


def _hooks_for(layer: Middleware[P, R] | Hooks, payload: object) -> Hooks | Stack[P, R]:
    if not isinstance(layer, Hooks) and type(payload) not in POINT_OF:
        parts = leaves(stack := Stack(layer))
        if not any(part.options or part.points != POINTS for part in parts):
            return stack  # Nothing says that it is for one of our hook points.
    point, given = point_of(payload), f"A {type(payload).__name__} is for the `{{}}` stack"
    if isinstance(layer, Hooks):
        used = " and ".join(f"`{name}`" for name, stack in layer.stacks.items() if stack)
        if used and not layer.stacks[point]:
            raise TypeError(f"{given.format(point)}, and these hooks have layers only on {used}.")
        return layer
    for part in (stack := Stack(layer)):
        if point not in part.points:
            fits = " or ".join(f"`{name}`" for name in part.points)
            raise TypeError(f"{given.format(point)}, and {part.name} goes on {fits}.")
    return stack


async def probing(
    layers: Hooks | Stack[P, R],
    payload: P,
    answers: tuple[Any, ...],
    ctx: Context,
    state: Mapping[str, Any],
    stream: bool,
) -> Probe[P, R]:
    """`probe`, in the caller's own task."""
    reached: list[P] = []
    effects: list[Effect] = []
    chunks: list[str] = []

    def collect(chunk: TextChunk) -> None:
        chunks.append(chunk.text)

    async def stand_in(ctx: Context, payload: P) -> Outcome[R]:
        reached.append(payload)
        default = payload if isinstance(payload, Handoff) else "ok"
        answer = answers[min(len(reached), len(answers)) - 1] if answers else default
        if callable(answer):
            answer = await resolved(answer(ctx, payload))
        return await _as_outcome(ctx, answer, RESULT_TYPES.get(type(payload)))

    stand_in.__name__ = "next"
    run = ctx.site.run
    assert isinstance(run, Run)
    await run.apply(*[Set(key, value) for key, value in state.items()])
    within = run.context(agent=ctx.agent_name, send=collect if stream else None)
    usage, run.on_write = run.usage, effects.extend
    try:
        if isinstance(layers, Stack) and type(payload) not in POINT_OF:
            result = await layers.wrap(stand_in)(within, payload)
        else:
            result = await _through(run, layers, payload, stand_in, ctx, within)
    finally:
        run.on_write = None
    if isinstance(result, Failure):  # One that only passed through comes back as the very object.
        passed = (it for it in reversed(answers[: len(reached)]) if it == result.failure())
        result = Failure(next(passed, result.failure()))
    return Probe(result, reached, effects, chunks, run.state, run.usage.beyond(usage))


async def _through(
    run: Run,
    layers: Hooks | Stack[Any, Any],
    payload: Any,
    next: Any,
    ctx: Context,
    within: Context,
) -> Outcome[Any]:
    alone: dict[str, Any] = {point_of(payload): layers}
    hooks = layers if isinstance(layers, Hooks) else Hooks(**alone)
    stacks = Runtime(hooks, agent_name=ctx.agent_name).stacks[ctx.agent_name]
    place: dict[str, Any] = {"at": (new_id(),), "agent": stacks, "within": within}
    if ctx.decisions:
        run.decide(place["at"], *ctx.decisions)
    match payload:
        case ModelRequest():
            next.__name__ = payload.model or "next"
            return (await run.model(payload, _AsGiven(next), **place)).result
        case ToolCall():
            tools = [ctx.tool] if ctx.tool else []
            return (await run.tool(payload, next, tools=tools, **place)).result
        case Handoff():
            return (await run.handoff(payload, next, **place)).result
    return (await run.reply(payload, next, **place)).result


class _AsGiven(Route):
    """Stands for the inner layers too, which may give a response that no model would."""

    def if_empty(self, result: Outcome[ModelResponse], name: str) -> Outcome[ModelResponse]:
        return result


async def _as_outcome(ctx: Context, answer: Any, expected: type | None) -> Outcome[Any]:
    if isinstance(answer, Result):
        return answer
    if isinstance(answer, BaseException):
        return failed(answer)
    if expected is ModelResponse:
        return await play(ctx, answer)
    if expected is Reply and not isinstance(answer, Reply):
        return (await play(ctx, answer)).map(lambda it: Reply(it.text, message=it.message))
    if expected is ToolResult and not isinstance(answer, ToolResult):
        return Success(ToolResult(answer))
    return Success(answer)
