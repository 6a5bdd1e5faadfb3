"""Kader's callbacks as layers. One layer holds the whole list, as it runs in order both ways."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from attrs import frozen
from returns.result import Failure, Success

from pipeline.callbacks.calling import (
    CANCELLED,
    Callback,
    blaming,
    ignoring,
    label,
    methods_of,
    misfit,
    styled,
    with_arguments,
)
from pipeline.callbacks.kader import values
from pipeline.callbacks.kader.bases import ONLY_WATCH, BaseCallback, CallbackContext, CallbackEvent
from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Handler, Outcome
from pipeline.values.failures import Denied, ToolError
from pipeline.values.frozen import thaw
from pipeline.values.messages import ToolCall, ToolResult
from pipeline.values.payloads import AgentCall, ModelRequest, ModelResponse, Reply
from pipeline.values.verdicts import Point

_EVENTS: dict[Point, tuple[CallbackEvent, CallbackEvent]] = {
    "agent": (CallbackEvent.AGENT_START, CallbackEvent.AGENT_END),
    "model": (CallbackEvent.LLM_START, CallbackEvent.LLM_END),
    "tool": (CallbackEvent.TOOL_BEFORE, CallbackEvent.TOOL_AFTER),
}


class _Entry(NamedTuple):
    owner: object
    event: CallbackEvent
    method: Callback

    @property
    def watches(self) -> bool:
        return self.event in _EVENTS["agent"] or getattr(self.method, "__func__", 0) in ONLY_WATCH


def kader_callbacks(callbacks: Iterable[object]) -> Hooks:
    """Hooks that call these objects, which have some methods of `BaseCallback`, in list order.

    One that raises or returns the wrong thing ends the run. `on_llm_end` buffers a stream.
    """
    if not isinstance(callbacks, Iterable):
        raise TypeError("kader_callbacks takes a list of callbacks. Put it in [brackets].")
    entries = []
    for owner in callbacks:
        for name, method in methods_of(owner, BaseCallback).items():
            entries.append(_Entry(owner, CallbackEvent(name.removeprefix("on_")), method))
    stacks = {}
    for point, events in _EVENTS.items():
        if own := tuple(entry for entry in entries if entry.event in events):
            editing = {entry.event for entry in own if not entry.watches}
            layer = styled(
                getattr(_Callbacks(own), point),
                "kader_callbacks",
                {"callbacks": list(dict.fromkeys(type(entry.owner).__name__ for entry in own))},
                point,
                watches=not editing,
                rewrites_call=CallbackEvent.TOOL_BEFORE in editing,
                rewrites_text=CallbackEvent.LLM_END in editing,
            )
            stacks[str(point)] = [layer]
    return Hooks(**stacks)


@frozen
class _Callbacks:
    """The callbacks of one hook point, and the layer for each point."""

    entries: tuple[_Entry, ...]

    def due(
        self, event: CallbackEvent, ctx: Context, filter: str = "", subject: str = ""
    ) -> Iterator[tuple[str, Callback, CallbackContext]]:
        """The enabled callbacks of an event whose `filter` attribute lets `subject` through."""
        context = CallbackContext(event, ctx.agent_name)
        for owner, its_event, method in self.entries:
            names = getattr(owner, filter, None)
            wanted = its_event is event and (names is None or subject in names)
            if wanted and getattr(owner, "enabled", True):
                yield label(method), method, context

    async def agent(
        self, ctx: Context, call: AgentCall, next: Handler[AgentCall, Reply]
    ) -> Outcome[Reply]:
        result: Outcome[Reply] = CANCELLED
        try:
            for name, method, context in self.due(CallbackEvent.AGENT_START, ctx):
                with blaming(name):
                    await resolved(method(context))
            result = await next(ctx, call)
            return result
        finally:
            # A callback's crash must not hide the failure or cancellation that is on its way out.
            handling = blaming if isinstance(result, Success) else ignoring
            for name, method, context in self.due(CallbackEvent.AGENT_END, ctx):
                with handling(name):
                    await resolved(method(context))

    async def model(
        self, ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        messages, config = list(values.messages_of(request)), values.config_of(request)
        only = ("model_names", request.model)
        for name, method, context in self.due(CallbackEvent.LLM_START, ctx, *only):
            with blaming(name):
                match await resolved(method(context, messages, config)):
                    case ([*items], Mapping() | None as settings):
                        request = values.request_from(request, items, settings)
                    case other:
                        raise misfit(
                            name, other, "(messages, config), with the config it was given"
                        )
            messages, config = list(values.messages_of(request)), values.config_of(request)
        result = await next(ctx, request)
        if isinstance(result, Failure):
            return result
        response = result.unwrap()
        for name, method, context in self.due(CallbackEvent.LLM_END, ctx, *only):
            with blaming(name):
                copy = values.response_of(response, request.model)
                given = await resolved(method(context, messages, copy))
                if not isinstance(getattr(given, "content", 0), str | None):
                    raise misfit(name, given, "the response, with text as its `content`")
                response = values.response_from(response, given)
        return Success(response)

    async def tool(
        self, ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        arguments, only = thaw(call.args), ("tool_names", call.name)
        for name, method, context in self.due(CallbackEvent.TOOL_BEFORE, ctx, *only):
            with blaming(name):
                arguments = await resolved(method(context, call.name, arguments))
            if not isinstance(arguments, Mapping):
                raise misfit(name, arguments, "the arguments")
        result = await next(ctx, with_arguments(ctx, call, arguments))
        if isinstance(result, Failure) and not isinstance(result.failure(), ToolError | Denied):
            return result
        for name, method, context in self.due(CallbackEvent.TOOL_AFTER, ctx, *only):
            with blaming(name):
                copy = values.result_of(result, call)
                given = await resolved(method(context, call.name, arguments, copy))
                if not hasattr(given, "content"):
                    raise misfit(name, given, "the result")
                result = values.outcome_from(result, given)
        return result
