"""Lifecycle hooks as observers.

Layers end innermost first, but these hooks must end in the order that they started. So the
outermost of them on a call tells all the ends, and the others leave theirs with it.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from attrs import frozen
from returns.result import Success

from pipeline.agents.journal import transcript
from pipeline.agents.turn import Turn
from pipeline.callbacks.calling import (
    CANCELLED,
    Body,
    Callback,
    ignoring,
    label,
    methods_of,
    shown,
)
from pipeline.callbacks.lifecycle.bases import AgentHooks, RunHooks
from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Handler, Outcome, describe, streaming
from pipeline.values.failures import Blocked, Denied
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Paused
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply
from pipeline.values.verdicts import Point

End: TypeAlias = Callable[[Outcome[Any]], Awaitable[None]]

_EVENTS: dict[Point, set[str]] = {
    "run": {"on_session_load", "on_session_save", "on_guardrail"},
    "agent": {"on_agent_start", "on_agent_end", "on_start", "on_end", "on_arrival"},
    "model": {"on_llm_start", "on_llm_end"},
    "tool": {"on_tool_start", "on_tool_end", "on_guardrail"},
    "handoff": {"on_handoff", "on_guardrail"},
}


def run_hooks(obj: object) -> Hooks:
    """For a `Runner`: tell `obj`, which has some methods of `RunHooks`, what every agent does."""
    return _hooks("run_hooks", obj, methods_of(obj, RunHooks, AgentHooks))


def agent_hooks(obj: object) -> Hooks:
    """For an `Agent`: tell `obj`, which has some methods of `AgentHooks`, what that agent does."""
    methods = methods_of(obj, AgentHooks, RunHooks)
    if "on_handoff" in methods:  # It is about handoffs to this agent, not those that it makes.
        methods["on_arrival"] = methods.pop("on_handoff")
    return _hooks("agent_hooks", obj, methods)


def _hooks(name: str, obj: object, methods: Mapping[str, Callback]) -> Hooks:
    listener, options = _Listener(methods), {"hooks": type(obj).__name__}
    inside = {"run_hooks": "the run's hooks fire first"} if name == "agent_hooks" else {}
    stacks = {}
    for point, events in _EVENTS.items():
        if events & methods.keys():
            body: Body = getattr(listener, point)
            named = describe(name, options, points=[point], roles=["observer"], inside=inside)
            stacks[str(point)] = [streaming(named(body))]
    return Hooks(**stacks)


class _HookContext(Context):
    __slots__ = ()

    @property
    def context(self) -> Any:
        """`deps`, by the name that these hooks know it."""
        return self.deps


def _agent(ctx: Context, name: str = "") -> Any:
    name = name or ctx.agent_name
    return ctx.agents.get(name) or SimpleNamespace(name=name)  # A host lends us only the name.


class _Call(NamedTuple):
    """The ends that wait on one call, in the order of their starts."""

    key: object
    ends: list[Callable[[], Awaitable[None]]]


_current: ContextVar[_Call | None] = ContextVar("lifecycle_call", default=None)
# The last handoff whose target has been told, as (turn, source, target).
_announced: ContextVar[tuple[str, str, str] | None] = ContextVar("announced", default=None)


async def _ending(ctx: Context, payload: Any, next: Handler[Any, Any], end: End) -> Outcome[Any]:
    """Call `next`, and see that `end` is told its outcome once, after the ends of outer hooks."""
    key = (type(payload), ctx.invocation_id, ctx._path)
    outer = _current.get()
    call = outer if outer is not None and outer.key == key else _Call(key, [])
    result = CANCELLED
    call.ends.append(lambda: end(result))
    token = _current.set(call)
    try:
        result = await next(ctx, payload)
        return result
    finally:
        _current.reset(token)
        if call is not outer:
            for tell in call.ends:
                await tell()
            if isinstance(payload, Handoff) and isinstance(result, Success):
                await _announce(ctx, result.unwrap())


async def _announce(ctx: Context, handoff: Handoff) -> None:
    """Tell the target's hooks now, right after the run's, and not only when it starts."""
    if (target := ctx.agents.get(handoff.target)) is None:
        return
    for layer in target.hooks.agent:
        if isinstance(listener := getattr(layer.source, "__self__", None), _Listener):
            await listener.tell("on_arrival", ctx, target, _agent(ctx))
            _announced.set((ctx.invocation_id, ctx.agent_name, handoff.target))


@frozen(eq=False)
class _Listener:
    """One hook object's methods, and a layer for each hook point that tells them."""

    methods: Mapping[str, Callback]

    async def tell(self, event: str, ctx: Context, *arguments: object) -> None:
        if method := self.methods.get(event):
            run = ctx._run
            context = _HookContext(
                run, run.state, ctx.agent_name, ctx._path, None, ctx.tool, ctx.call_id
            )
            with ignoring(label(method)):
                await resolved(method(context, *arguments))

    async def tell_refusal(
        self, ctx: Context, result: Outcome[Any], kind: type, name: str = ""
    ) -> None:
        if isinstance(verdict := shown(result), kind):
            await self.tell("on_guardrail", ctx, _agent(ctx, name), verdict)

    async def run(
        self, ctx: Context, message: Message, next: Handler[Message, Reply]
    ) -> Outcome[Reply]:
        turn = ctx._run if isinstance(ctx._run, Turn) else None  # A host keeps its own sessions.

        async def end(result: Outcome[Reply]) -> None:
            await self.tell_refusal(ctx, result, Blocked, turn.agent if turn else "")
            if turn and (added := _added(turn, shown(result))):
                await self.tell("on_session_save", ctx, turn.key, added)

        if turn:
            await self.tell("on_session_load", ctx, turn.key, turn.history)
        return await _ending(ctx, message, next, end)

    async def agent(
        self, ctx: Context, call: AgentCall, next: Handler[AgentCall, Reply]
    ) -> Outcome[Reply]:
        async def end(result: Outcome[Reply]) -> None:
            await self.tell("on_agent_end", ctx, call.agent, shown(result))
            await self.tell("on_end", ctx, call.agent, shown(result, lambda reply: reply.text))

        handoff = (ctx.invocation_id, call.source, ctx.agent_name)
        if call.source and not ctx.resumed and _announced.get() != handoff:
            await self.tell("on_arrival", ctx, call.agent, _agent(ctx, call.source))
        await self.tell("on_agent_start", ctx, call.agent)
        await self.tell("on_start", ctx, call.agent)
        return await _ending(ctx, call, next, end)

    async def model(
        self, ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        async def end(result: Outcome[ModelResponse]) -> None:
            await self.tell("on_llm_end", ctx, _agent(ctx), shown(result))

        await self.tell("on_llm_start", ctx, _agent(ctx), request.messages)
        return await _ending(ctx, request, next, end)

    async def tool(
        self, ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        async def end(result: Outcome[ToolResult]) -> None:
            await self.tell_refusal(ctx, result, Denied)
            output = shown(result, lambda it: it.value)
            await self.tell("on_tool_end", ctx, _agent(ctx), call.name, output)

        await self.tell("on_tool_start", ctx, _agent(ctx), call.name, call.args)
        return await _ending(ctx, call, next, end)

    async def handoff(
        self, ctx: Context, handoff: Handoff, next: Handler[Handoff, Handoff]
    ) -> Outcome[Handoff]:
        async def end(result: Outcome[Handoff]) -> None:
            await self.tell_refusal(ctx, result, Denied)
            if isinstance(result, Success):
                await self.tell("on_handoff", ctx, _agent(ctx), _agent(ctx, result.unwrap().target))

        return await _ending(ctx, handoff, next, end)


def _added(turn: Turn, outcome: object) -> tuple[Message, ...]:
    """The messages that a turn with this outcome leaves in its session."""
    withheld = isinstance(outcome, Blocked) and not turn.tool_ran
    if not turn.entered or withheld or isinstance(outcome, Paused):
        return ()
    said = (outcome.message,) if isinstance(outcome, Reply) and any(outcome.message.parts) else ()
    return transcript(turn.journal.steps) + said
