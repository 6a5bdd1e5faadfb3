"""Lifecycle hooks as layers. They change nothing, but one that raises ends the run.

Layers end innermost first, but these hooks must end in the order that they started. So the
outermost of them on a call tells all the ends, and the others leave theirs with it.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from attrs import Factory, define, frozen
from returns.result import Failure, Success

from pipeline import (
    AgentCall,
    Blocked,
    Context,
    Crashed,
    Denied,
    Handler,
    Handoff,
    Hooks,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    cost,
    describe,
    resolved,
    streaming,
)
from pipeline.agents.turn import turn_of
from pipeline.callbacks.calling import (
    CANCELLED,
    Callback,
    blaming,
    ignoring,
    is_theirs,
    label,
    methods_of,
    shown,
)
from pipeline.callbacks.lifecycle.bases import AgentHooks, RunHooks
from pipeline.core.lifts import fails_open
from pipeline.values.verdicts import Point

End: TypeAlias = Callable[[Outcome[Any]], Awaitable[None]]

_EVENTS: dict[Point, set[str]] = {
    "run": {"on_session_load", "on_session_save", "on_guardrail"},
    "agent": {"on_agent_start", "on_agent_end", "on_start", "on_end", "on_arrival"},
    "model": {"on_llm_start", "on_llm_end"},
    "tool": {"on_tool_start", "on_tool_end", "on_guardrail"},
    "handoff": {"on_handoff", "on_guardrail"},
}


def run_hooks(obj: object, *, waive: Collection[str] = ()) -> Hooks:
    """For a `Runner`: tell `obj`, which has some methods of `RunHooks`, what every agent does.

    `waive` names methods that start with `on_` and need never be called.
    """
    return _hooks("run_hooks", obj, methods_of(obj, RunHooks, AgentHooks, waive=waive))


def agent_hooks(obj: object, *, waive: Collection[str] = ()) -> Hooks:
    """For an `Agent`: tell `obj`, which has some methods of `AgentHooks`, what that agent does."""
    methods = methods_of(obj, AgentHooks, RunHooks, waive=waive)
    if "on_handoff" in methods:  # It is about handoffs to this agent, not those that it makes.
        methods["on_arrival"] = methods.pop("on_handoff")
    return _hooks("agent_hooks", obj, methods)


def _hooks(name: str, obj: object, methods: Mapping[str, Callback]) -> Hooks:
    listener, options = _Listener(methods, is_theirs(obj)), {"hooks": type(obj).__name__}
    inside = {"run_hooks": "the run's hooks fire first"} if name == "agent_hooks" else {}
    stacks: dict[str, Any] = {}
    for point, events in _EVENTS.items():
        if events & methods.keys():
            named = describe(name, options, points=[point], roles=["observer"], inside=inside)
            stacks[str(point)] = [streaming(named(_Layer(listener, point).run))]
    return Hooks(**stacks)


class _View:
    """One of our values, with the members that augments-adk's has as well."""

    def __init__(self, value: object, **members: object) -> None:
        vars(self).update(members, _value=value)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_value"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __eq__(self, other: object) -> bool:
        return bool(self._value == (other._value if type(other) is _View else other))

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return repr(self._value)


@define(eq=False, repr=False)
class _HookContext:
    """`ctx`, always up to date. The start and the end of a step get the same object."""

    _ctx: Context
    _spent: list[tuple[Usage, str]] = Factory(list)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_ctx").latest().muted(), name)

    @property
    def context(self) -> Any:
        """`deps`, by the name that these hooks know it."""
        return self._ctx.deps

    @property
    def tenant_id(self) -> str | None:
        """The app, if the runner was given one."""
        return None if self._ctx.app == "default" else self._ctx.app

    @property
    def usage(self) -> Any:
        """The turn's, with the number of its `requests`."""
        return _View(self._ctx.usage, requests=getattr(self._ctx.site.run, "model_calls", 0))

    @property
    def cost_usd(self) -> float:
        """What the model calls inside this step cost, as far as their prices are known."""
        return sum(cost(usage, model) or 0.0 for usage, model in self._spent)

    def metered(self) -> Context:
        """The context for the step itself."""
        return self._ctx.with_spend(lambda usage, model: self._spent.append((usage, model)))


@frozen(eq=False)
class _Listener:
    """One hook object's methods. It is `foreign` if it is built on augments-adk's own classes."""

    methods: Mapping[str, Callback]
    foreign: bool


@frozen
class _Step:
    """What one listener is told of one call. If it is `forgiven`, what it raises is only logged."""

    listener: _Listener
    ctx: Context
    context: _HookContext
    forgiven: bool

    async def tell(self, event: str, *arguments: object, quietly: bool = False) -> None:
        if method := self.listener.methods.get(event):
            with (ignoring if quietly else blaming)(label(method)):
                await resolved(method(self.context, *arguments))

    def agent(self, name: str = "") -> Any:
        name = name or self.ctx.agent_name
        agent = self.ctx.agents.get(name) or SimpleNamespace(name=name)  # A host lends only that.
        return _View(agent, verbose=None) if self.listener.foreign else agent

    async def ended(self, event: str, result: Outcome[Any], *arguments: object) -> None:
        """An error here must not hide a failure that is on its way out."""
        await self.tell(event, *arguments, quietly=self.forgiven or type(result) is not Success)

    async def refused(self, result: Outcome[Any], kind: type, name: str = "") -> None:
        if isinstance(verdict := shown(result), kind):
            await self.tell("on_guardrail", self.agent(name), verdict, quietly=self.forgiven)


class _Call(NamedTuple):
    """The ends that wait on one call, in the order of their starts."""

    site: object
    forgiven: bool
    ends: list[Callable[[], Awaitable[None]]]


_current: ContextVar[_Call | None] = ContextVar("lifecycle_call", default=None)
# The last handoff whose target has been told, as (turn, source, target).
_announced: ContextVar[tuple[str, str, str] | None] = ContextVar("announced", default=None)


@frozen(eq=False)
class _Layer:
    listener: _Listener
    point: Point

    async def run(self, ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        step = _Step(self.listener, ctx, _HookContext(ctx), fails_open())
        try:
            end = await _STARTS[self.point](step, payload)
            return await _ending(step, payload, next, end)
        except Crashed as crash:
            return Failure(crash)


async def _ending(step: _Step, payload: Any, next: Handler[Any, Any], end: End) -> Outcome[Any]:
    """Call `next`, and see that `end` is told its outcome once, after the ends of outer hooks."""
    call = outer = _current.get()
    # Under `fail_open`, an outer layer would swallow what this one's end raises.
    if call is None or call.site is not step.ctx.site or call.forgiven > step.forgiven:
        call = _Call(step.ctx.site, step.forgiven, [])
    result = CANCELLED
    call.ends.append(lambda: end(result))
    _current.set(call)
    try:
        result = await next(step.context.metered(), payload)
        return result
    finally:
        _current.set(outer)
        if call is not outer:
            await _tell_all(call.ends)
            if isinstance(payload, Handoff) and type(result) is Success and not step.forgiven:
                await _announce(step.ctx, result.unwrap())


async def _tell_all(ends: list[Callable[[], Awaitable[None]]]) -> None:
    """Each start has its end, whichever of them raises."""
    for index, tell in enumerate(ends):
        try:
            await tell()
        except Crashed:
            with suppress(Crashed):
                await _tell_all(ends[index + 1 :])
            raise


async def _announce(ctx: Context, handoff: Handoff) -> None:
    """Tell the target's hooks now, right after the run's, and not only when it starts."""
    target = ctx.agents.get(handoff.target)
    if target is None or any(layer.parts for layer in target.hooks.agent):
        return  # A wrapper decides how its layers are run.
    for layer in target.hooks.agent:
        if isinstance(own := getattr(layer.source, "__self__", None), _Layer):
            step = _Step(own.listener, ctx, _HookContext(ctx), False)
            await step.tell("on_arrival", step.agent(handoff.target), step.agent())
            _announced.set((ctx.invocation_id, ctx.agent_name, handoff.target))


# Each tells of a start, and gives the way to tell of its end.


async def _run(step: _Step, message: Message) -> End:
    ctx, turn = step.ctx, turn_of(step.ctx)  # A host keeps its own sessions.
    if turn:
        await step.tell("on_session_load", turn.run.key, ctx.history)
        turn.on_stored.append(partial(step.tell, "on_session_save", turn.run.key, quietly=True))
    return lambda result: step.refused(result, Blocked, turn.agent if turn else "")


async def _agent(step: _Step, call: AgentCall) -> End:
    ctx, agent = step.ctx, step.agent()

    def whole(reply: Reply) -> _View:
        output = reply.text if reply.output is None else reply.output
        asked = call.message.text
        return _View(
            reply, final_output=output, user_prompt=asked, last_agent=agent, context=step.context
        )

    async def end(result: Outcome[Reply]) -> None:
        await step.ended("on_agent_end", result, agent, shown(result, whole))
        await step.ended("on_end", result, agent, shown(result, lambda reply: reply.text))

    handoff = (ctx.invocation_id, call.source, ctx.agent_name)
    if call.source and not ctx.resumed and _announced.get() != handoff:
        await step.tell("on_arrival", agent, step.agent(call.source))
    await step.tell("on_agent_start", agent)
    await step.tell("on_start", agent)
    return end


async def _model(step: _Step, request: ModelRequest) -> End:
    def whole(response: ModelResponse) -> _View:
        return _View(response, content=response.text, tool_calls=response.message.tool_calls)

    await step.tell("on_llm_start", step.agent(), request.messages)
    return lambda result: step.ended("on_llm_end", result, step.agent(), shown(result, whole))


async def _tool(step: _Step, call: ToolCall) -> End:
    async def end(result: Outcome[ToolResult]) -> None:
        await step.refused(result, Denied)
        output = shown(result, lambda told: told.value)
        await step.ended("on_tool_end", result, step.agent(), call.name, output)

    await step.tell("on_tool_start", step.agent(), call.name, call.args)
    return end


async def _handoff(step: _Step, handoff: Handoff) -> End:
    async def end(result: Outcome[Handoff]) -> None:
        await step.refused(result, Denied)
        if isinstance(result, Success):
            await step.ended("on_handoff", result, step.agent(), step.agent(result.unwrap().target))

    return end


_STARTS: dict[Point, Callable[[_Step, Any], Awaitable[End]]] = {
    "run": _run,
    "agent": _agent,
    "model": _model,
    "tool": _tool,
    "handoff": _handoff,
}
