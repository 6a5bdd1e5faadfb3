"""Runs one layer alone, with a stand-in for everything beneath it."""

from collections.abc import Callable, Mapping
from typing import Any, Generic

from attrs import frozen
from returns.result import Result, Success

from pipeline.core.blocking import resolved, run_blocking
from pipeline.core.channel import Channel
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Middleware, Outcome, P, R
from pipeline.core.run import Run
from pipeline.core.stack import Stack
from pipeline.runtime import tools
from pipeline.stores.memory import MemoryCredentials, MemoryStore
from pipeline.testing.cases import point_of
from pipeline.testing.scripted import failed, play
from pipeline.values.effects import Effect, Set
from pipeline.values.events import TextChunk
from pipeline.values.frozen import EMPTY, FrozenDict
from pipeline.values.messages import ToolCall, ToolResult
from pipeline.values.pauses import Decided, Decision
from pipeline.values.payloads import RESULT_TYPES, Handoff, ModelResponse, Reply, Tool
from pipeline.values.storage import SessionKey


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
    if not isinstance(tool, Tool | None):
        tool = tools.tool(tool)
    run = Run(SessionKey(app, user_id, session_id), store or MemoryStore(), FrozenDict(), deps)
    run.credentials = MemoryCredentials()
    for name, secret in credentials.items():
        _at_once(run.credentials.put(app, user_id, name, secret))
    _at_once(run.apply([Set(key, value) for key, value in state.items()]))
    if decision is not None:
        run.verdicts, run.resumed = {(): Decided(decision, None)}, frozenset({()})
    return Context(run, run.state, agent_name, tool=tool)


def _at_once(coroutine: Any) -> None:
    """Run a coroutine that never waits, so that this works inside a loop and outside one."""
    for _ in coroutine.__await__():
        raise RuntimeError("The store of a `context` must never wait.")


@frozen
class Probe(Generic[P, R]):
    """What a layer did: its `result`, each payload that `reached` `next`, its `effects`, the
    text of the `chunks` that came out, and the `state` that it left."""

    result: Outcome[R]
    reached: list[P]
    effects: list[Effect]
    chunks: list[str]
    state: Mapping[str, Any]


def probe(
    layer: Middleware[P, R] | Hooks,
    payload: P,
    *answers: Any,
    ctx: Context | None = None,
    state: Mapping[str, Any] = EMPTY,
    stream: bool = True,
) -> Probe[P, R]:
    """Run `layer` on `payload`, blocking. `next` gives the `answers` in turn, and repeats the last.

    An answer is a value, a failure, a `Result`, or a handler of `(ctx, payload)`. Text stands for
    the hook point's own kind of value, and a list for its chunks. The default is "ok". Of `Hooks`,
    the stack for this kind of payload runs.
    """
    if isinstance(layer, Hooks):
        layer = Stack(getattr(layer, point_of(payload)))
    return run_blocking(probing(layer, payload, answers, ctx or context(), state, stream))


async def probing(
    layer: Middleware[P, R],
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

    async def collect(chunk: TextChunk) -> None:
        chunks.append(chunk.text)

    async def next(ctx: Context, payload: P) -> Outcome[R]:
        reached.append(payload)
        default = payload if isinstance(payload, Handoff) else "ok"
        answer = answers[min(len(reached), len(answers)) - 1] if answers else default
        if callable(answer):
            answer = await resolved(answer(ctx, payload))
        return await _as_outcome(ctx, answer, RESULT_TYPES.get(type(payload)))

    run = ctx._run
    await run.apply([Set(key, value) for key, value in state.items()])
    call = payload if isinstance(payload, ToolCall) else None
    if ctx.decision is not None:
        run.verdicts = {(): Decided(ctx.decision, call)}
    channel = Channel(collect) if stream and call is None else None
    ctx = Context(run, run.state, ctx.agent_name, (), channel, ctx.tool, call.id if call else None)
    run.on_effects = effects.extend
    try:
        result = await Stack(layer).wrap(next)(ctx, payload)
    finally:
        run.on_effects = None
    return Probe(result, reached, effects, chunks, run.state)


async def _as_outcome(ctx: Context, answer: Any, expected: type | None) -> Outcome[Any]:
    if isinstance(answer, Result):
        return answer
    if isinstance(answer, Exception):
        return failed(answer)
    if expected is ModelResponse:
        return await play(ctx, answer)
    if expected is Reply and not isinstance(answer, Reply):
        return (await play(ctx, answer)).map(lambda it: Reply(it.text, message=it.message))
    if expected is ToolResult and not isinstance(answer, ToolResult):
        return Success(ToolResult(answer))
    return Success(answer)
