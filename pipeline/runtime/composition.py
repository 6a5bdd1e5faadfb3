"""Composes an agent's stacks, once, so that its policies judge the call that will really run."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

from attrs import evolve
from returns.result import Failure, Success

from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Handler, Layer, Outcome, leaves, only
from pipeline.core.links import chain, checked, innermost, link
from pipeline.core.site import Redaction
from pipeline.runtime.arguments import is_incomplete, revised, same_call, settle
from pipeline.runtime.pauses import held_answer, rejection
from pipeline.runtime.tools import provider_tool_names, without_secrets
from pipeline.values.effects import Effect
from pipeline.values.failures import Crashed, Denied
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.payloads import (
    POINT_OF,
    AgentCall,
    Handoff,
    ModelRequest,
    ModelResponse,
    Reply,
    Tool,
)
from pipeline.values.verdicts import Point

Layers = Sequence[Layer[Any, Any]]
Choice = Callable[[Layer[Any, Any]], object]
_KINDS = {point: kind for kind, point in POINT_OF.items()}


class Step(NamedTuple):
    """A layer or, with no `name`, a handler. `beneath` counts the steps further in."""

    name: str
    beneath: int


class Watcher(Protocol):
    """Sees every step of a run, as a trace does."""

    def around(
        self, step: Step, ctx: Context, payload: Any, call: Handler[Any, Any]
    ) -> Awaitable[Outcome[Any]]:
        """Give `call(ctx, payload)`."""

    def wrote(self, effects: Sequence[Effect]) -> None:
        """These effects have just been applied."""


Spy = Callable[[Handler[Any, Any], Step], Handler[Any, Any]]


class Stacks:
    """One agent's hooks, composed. Each call brings its own innermost handler."""

    def __init__(
        self,
        name: str,
        hooks: Hooks,
        tools: Mapping[str, Tool],
        positions: Mapping[tuple[Point, int], str],
    ) -> None:
        self.name, self.hooks, self.tools, self.positions = name, hooks, tools, positions
        self.plain = self._composed(_unwatched)
        self._mending = cache(partial(_checkpointed, hooks.tool.layers))

    def named(self, name: str) -> "Stacks":
        """The same stacks, for the calls of another agent."""
        if name == self.name:
            return self
        other = copy(self)
        other.name = name
        return other

    @cached_property
    def watched(self) -> Mapping[Point, Handler[Any, Any]]:
        """Composed on first use, so that watching costs nothing when it is off."""
        return self._composed(_watching)

    @cached_property
    def hiders(self) -> frozenset[Callable[[Context], Redaction]]:
        """What the layers have declared with `hides`."""
        layers = (layer for stack in self.hooks.stacks.values() for layer in leaves(stack))
        return frozenset(layer.hides for layer in layers if layer.hides)

    def _composed(self, spy: Spy) -> dict[Point, Handler[Any, Any]]:
        last: dict[Point, Any] = {
            "run": _enter,
            "agent": _enter,
            "model": _ask,
            "handoff": partial(_hand_over, self.hooks.handoff),
        }
        handlers = {
            point: _linked(self.hooks.stacks[point], _last(handler, point, spy), point, spy)
            for point, handler in last.items()
        }
        return handlers | {"tool": _checkpointed(self.hooks.tool.layers, spy, None)}

    def entrance(self, ctx: Context, *, watched: bool) -> Handler[Any, Any]:
        """A call's stack. A tool call that cannot run passes only the layers that might mend it."""
        if ctx.final is None or ctx.final.problem is None:
            return (self.watched if watched else self.plain)[ctx.site.point]
        chosen = _may_complete if is_incomplete(ctx.final) else _may_mend
        return self._mending(_watching if watched else _unwatched, chosen)

    async def vetted(self, ctx: Context, request: ModelRequest) -> ModelRequest:
        """The request without the provider's tools that a tool policy would not let through.

        They run at the provider, so each is judged beforehand, as a call with no arguments.
        """
        offered = []
        for spec in request.provider_tools:
            if all([await self._allows(ctx, name) for name in provider_tool_names(spec)]):
                offered.append(spec)
        unchanged = len(offered) == len(request.provider_tools)
        return request if unchanged else evolve(request, provider_tools=offered)

    async def redactions(self, ctx: Context, call: ToolCall) -> tuple[Redaction, ...]:
        """What the tool stack removes from results, for a call that will not get through it."""

        async def refusing(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
            return Failure(Denied())

        redactors = only(self.hooks.tool, lambda layer: "redactor" in layer.roles)
        await chain(redactors, refusing, ToolCall)(trial := ctx.rehearsing(), call)
        return trial.site.redactions

    async def _allows(self, ctx: Context, name: str) -> bool:
        async def allowed(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
            return Success(ToolResult(""))

        trial, final = ctx.rehearsing(), settle(ToolCall(name), None)
        trial.site.point = "tool"
        policies = only(self.hooks.tool, _may_refuse)
        result = await chain(policies, allowed, ToolCall)(trial.replace(final=final), final.call)
        if isinstance(result, Failure):
            message, layer = f"The provider's tool {name} was withheld.", result.failure().layer
            ctx.site.run.note_refusal(Denied(message, layer=layer, point="tool"), None)
        return isinstance(result, Success)


def _may_refuse(layer: Layer[Any, Any]) -> bool:
    return "policy" in layer.roles or not layer.declared


def _judges(layer: Layer[Any, Any]) -> bool:
    return "policy" in layer.roles or "audit" in layer.roles


def _unwatched(handler: Handler[Any, Any], step: Step) -> Handler[Any, Any]:
    return handler


def _watching(handler: Handler[Any, Any], step: Step) -> Handler[Any, Any]:
    async def watched(ctx: Context, payload: object) -> Outcome[Any]:
        ctx = checked(ctx, payload, object)
        watcher: Watcher | None = getattr(ctx.site.run, "watcher", None)
        is_unsettled = ctx.site.point == "tool" and ctx.final and payload is not ctx.final.call
        if watcher is None or is_unsettled:  # An unsettled call comes back here once it is settled.
            return await handler(ctx, payload)
        return await watcher.around(step, ctx, payload, handler)

    return watched


def _last(handler: Any, point: Point, spy: Spy) -> Handler[Any, Any]:
    return spy(innermost(handler, _KINDS[point]), Step("", 0))


def _linked(layers: Layers, inner: Handler[Any, Any], point: Point, spy: Spy) -> Handler[Any, Any]:
    for beneath, layer in enumerate(reversed(layers), 1):
        next = _noting_message(inner) if point == "run" else inner
        inner = spy(link(layer, next, _KINDS[point]), Step(layer.name, beneath))
    return inner


def _noting_message(inner: Handler[Message, Reply]) -> Handler[Message, Reply]:
    """If a layer further in pauses or blocks the turn, this is the message that is kept."""

    async def noting(ctx: Context, message: Message) -> Outcome[Reply]:
        checked(ctx, message, Message).site.message = message
        return await inner(ctx, message)

    return noting


# The innermost handlers.


def _enter(ctx: Context, payload: Message | AgentCall) -> Awaitable[Outcome[Any]]:
    site = ctx.site
    if site.decisions and (refusal := rejection(site)):
        return resolved(Failure(refusal))
    site.message = payload if isinstance(payload, Message) else payload.message
    return site.handler(ctx, payload)  # type: ignore[no-any-return]


def _ask(ctx: Context, request: ModelRequest) -> Awaitable[Outcome[ModelResponse]]:
    site = ctx.site
    if site.resumed or request.provider_tools:
        return _ask_with_care(ctx, request)
    site.started = True
    return site.handler.ask(ctx, request)  # type: ignore[no-any-return]


async def _ask_with_care(ctx: Context, request: ModelRequest) -> Any:
    site = ctx.site
    if refusal := rejection(site):
        return Failure(refusal)
    if held := held_answer(site, request):
        return Success(ModelResponse(held))
    site.started = True
    return await site.handler.ask(ctx, await site.owner.vetted(ctx, request))


async def _run(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
    site, final = ctx.site, ctx.final
    assert final is not None
    if refusal := (site.decisions and rejection(site)) or final.problem:
        return Failure(refusal)
    result: Outcome[ToolResult]
    if site.held and (held := held_answer(site, call)):
        result = Success(held)
    else:
        if site.started and final.typed:  # The last attempt may have changed its values.
            again = settle(evolve(call, args=final.given), final.tool, call.args)
            ctx = ctx.replace(final=evolve(again, call=call))
        site.started = True
        result = await site.handler(ctx, call)
    if site.run.secrets and isinstance(result, Success | Failure):
        scrub = partial(without_secrets, secrets=site.run.secrets)
        result = result.map(lambda value: value.map_text(scrub)).alt(
            lambda failure: failure.replace(message=scrub(failure.message))
        )
    return result


async def _hand_over(layers: Layers, ctx: Context, handoff: Handoff) -> Outcome[Handoff]:
    site = ctx.site
    if refusal := rejection(site):
        return Failure(refusal)

    async def sealed(ctx: Context, judged: Handoff) -> Outcome[Handoff]:
        if judged.target != handoff.target:
            return Failure(Crashed("A policy redirected a handoff that it was only to judge."))
        return await site.handler(ctx, judged)  # type: ignore[no-any-return]

    judges = only(layers, _judges) if handoff.target != site.subject else ()
    return await chain(judges, sealed, Handoff)(ctx, handoff)


# On the tool stack, a call that a layer has changed is settled and judged again.


def _may_mend(layer: Layer[Any, Any]) -> bool:
    return "observer" in layer.roles or "rewriter" in layer.roles


def _may_complete(layer: Layer[Any, Any]) -> bool:
    return not _judges(layer)  # Any other may be there to supply an argument.


def _checkpointed(layers: Layers, spy: Spy, chosen: Choice | None) -> Handler[ToolCall, ToolResult]:
    present = [
        (index, layer)
        for index, whole in enumerate(layers)
        for layer in (only([whole], chosen) if chosen else [whole])
    ]

    def step(number: int) -> Handler[ToolCall, ToolResult]:
        async def if_changed(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
            before = ctx.final
            assert before is not None
            final = revised(before, call, ctx.site.tools)
            if final.problem and not before.problem:
                return Failure(final.problem)
            is_new = before.problem or not same_call(final.call, before.call)
            return await (judged() if is_new and not final.problem else handler)(
                ctx.replace(final=final), final.call
            )

        @cache
        def judged() -> Handler[ToolCall, ToolResult]:
            changer = present[number - 1][0]
            if chosen:
                return _once_mended(layers, changer, spy, chosen)
            return _second_look(layers, changer, spy, handler)

        if number == len(present):
            handler = spy(innermost(_run, ToolCall, if_changed=if_changed), Step("", 0))
        else:
            index, layer = present[number]
            linked = link(layer, step(number + 1), ToolCall, if_changed)
            handler = spy(linked, Step(layer.name, len(layers) - index))
        return handler

    return step(0)


def _second_look(
    layers: Layers, index: int, spy: Spy, inner: Handler[ToolCall, ToolResult]
) -> Handler[ToolCall, ToolResult]:
    """The policies outside the layer that changed a call, in front of the rest of the stack."""

    async def sealed(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
        final = checked(ctx, call, ToolCall).final
        if final is None or not same_call(call, final.call):
            return Failure(Crashed("A policy changed a call that it was only to judge again."))
        return await inner(ctx, final.call)

    outer = layers[: index + 1] if layers[index].parts else layers[:index]
    return _linked(only(outer, _judges), sealed, "tool", spy)


def _once_mended(
    layers: Layers, index: int, spy: Spy, chosen: Choice
) -> Handler[ToolCall, ToolResult]:
    """The layers that were passed over while the call could not run, and then the rest."""
    passed_over = only(layers[: index + 1], lambda layer: not chosen(layer))
    return _checkpointed([*passed_over, *layers[index + 1 :]], spy, None)
