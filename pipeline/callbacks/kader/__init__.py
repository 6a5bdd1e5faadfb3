"""Kader's callbacks as layers. One layer holds the whole list, as it runs in order both ways."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple

from attrs import frozen
from returns.result import Failure, Success

from pipeline.callbacks.calling import (
    CANCELLED,
    Callback,
    blaming,
    ignoring,
    label,
    logger,
    methods_of,
    misfit,
    styled,
    with_arguments,
)
from pipeline.callbacks.kader import values
from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Handler, Outcome
from pipeline.values.failures import Blocked, Cancelled, Denied, ToolError
from pipeline.values.frozen import thaw
from pipeline.values.messages import ToolCall, ToolResult
from pipeline.values.pauses import Paused
from pipeline.values.payloads import AgentCall, ModelRequest, ModelResponse, Reply
from pipeline.values.verdicts import Point


class CallbackEvent(StrEnum):
    """Which step a callback is being told of."""

    AGENT_START = auto()
    AGENT_END = auto()
    LLM_START = auto()
    LLM_END = auto()
    TOOL_BEFORE = auto()
    TOOL_AFTER = auto()
    ERROR = auto()


@dataclass
class CallbackContext:
    """A callback's first argument. The callbacks of one event share `extra`, which starts empty."""

    event: CallbackEvent
    agent_name: str
    extra: dict[str, Any] = field(default_factory=dict)


class BaseCallback:
    """Override any of these methods, sync or async. While not `enabled`, none is called."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def on_agent_start(self, context: CallbackContext) -> Any:
        """The agent starts."""

    def on_agent_end(self, context: CallbackContext) -> Any:
        """The agent has ended, in whatever way."""

    def on_error(self, context: CallbackContext, error: Exception) -> Any:
        """The agent has failed with this `HookError`. `on_agent_end` follows."""

    def on_llm_start(self, context: CallbackContext, messages: list[Any], config: Any) -> Any:
        """Give the `(messages, config)` to send. Each message has a `role` and `content`."""
        return messages, config

    def on_llm_end(self, context: CallbackContext, messages: list[Any], response: Any) -> Any:
        """Give the response, whose `content` is its text."""
        return response

    def on_tool_before(
        self, context: CallbackContext, tool_name: str, arguments: dict[str, Any]
    ) -> Any:
        """Give the arguments to call the tool with."""
        return arguments

    def on_tool_after(
        self, context: CallbackContext, tool_name: str, arguments: dict[str, Any], result: Any
    ) -> Any:
        """Give the result, whose `content` is what the model is told."""
        return result


def _names(option: str, names: Iterable[str] | None) -> list[str] | None:
    if isinstance(names, str):
        raise TypeError(f"`{option}` must be a list, such as [{names!r}].")
    return None if names is None else list(names)


class ToolCallback(BaseCallback):
    """A callback whose tool methods are called only for `tool_names`, if those are given."""

    def __init__(self, tool_names: Iterable[str] | None = None, enabled: bool = True) -> None:
        super().__init__(enabled)
        self.tool_names = _names("tool_names", tool_names)


class LLMCallback(BaseCallback):
    """A callback whose model methods are called only for `model_names`, if those are given."""

    def __init__(self, model_names: Iterable[str] | None = None, enabled: bool = True) -> None:
        super().__init__(enabled)
        self.model_names = _names("model_names", model_names)


class LoggingToolCallback(ToolCallback):
    """Logs tool calls to `pipeline.callbacks` at INFO, with the start of arguments and results."""

    def __init__(
        self,
        tool_names: Iterable[str] | None = None,
        log_arguments: bool = True,
        log_results: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__(tool_names, enabled)
        self.log_arguments, self.log_results = log_arguments, log_results

    def on_tool_before(
        self, context: CallbackContext, tool_name: str, arguments: dict[str, Any]
    ) -> Any:
        """Log the call."""
        _log(context, f"calls {tool_name!r}", self.log_arguments, arguments)
        return arguments

    def on_tool_after(
        self, context: CallbackContext, tool_name: str, arguments: dict[str, Any], result: Any
    ) -> Any:
        """Log how it went."""
        _log(context, f"got {result.status} from {tool_name!r}", self.log_results, result.content)
        return result


class LoggingLLMCallback(LLMCallback):
    """Logs model calls to `pipeline.callbacks` at INFO, with the start of each newest message."""

    def __init__(
        self,
        model_names: Iterable[str] | None = None,
        log_messages: bool = True,
        log_responses: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__(model_names, enabled)
        self.log_messages, self.log_responses = log_messages, log_responses

    def on_llm_start(self, context: CallbackContext, messages: list[Any], config: Any) -> Any:
        """Log the request."""
        newest = messages[-1].content if messages else ""
        _log(context, f"sends {len(messages)} messages", self.log_messages, newest)
        return messages, config

    def on_llm_end(self, context: CallbackContext, messages: list[Any], response: Any) -> Any:
        """Log the answer."""
        _log(context, "got the model's answer", self.log_responses, response.content)
        return response


def _log(context: CallbackContext, what: str, shown: bool, detail: object) -> None:
    if shown:
        logger.info("%s %s: %.200r", context.agent_name, what, detail)
    else:
        logger.info("%s %s", context.agent_name, what)


# These are known to change nothing, so they need not hold a stream back.
_ONLY_WATCH = (
    LoggingToolCallback.on_tool_before,
    LoggingToolCallback.on_tool_after,
    LoggingLLMCallback.on_llm_start,
    LoggingLLMCallback.on_llm_end,
)

_EVENTS: dict[Point, tuple[CallbackEvent, ...]] = {
    "agent": (CallbackEvent.AGENT_START, CallbackEvent.ERROR, CallbackEvent.AGENT_END),
    "model": (CallbackEvent.LLM_START, CallbackEvent.LLM_END),
    "tool": (CallbackEvent.TOOL_BEFORE, CallbackEvent.TOOL_AFTER),
}


class _Entry(NamedTuple):
    owner: object
    event: CallbackEvent
    method: Callback

    @property
    def watches(self) -> bool:
        return self.event in _EVENTS["agent"] or getattr(self.method, "__func__", 0) in _ONLY_WATCH


def kader_callbacks(callbacks: Iterable[object], *, waive: Collection[str] = ()) -> Hooks:
    """Hooks that call these objects, which have some methods of `BaseCallback`, in list order.

    One that raises or returns the wrong thing ends the run. `on_llm_end` buffers a stream.
    `waive` names methods that start with `on_` and are not meant as events.
    """
    if not isinstance(callbacks, Iterable):
        raise TypeError("kader_callbacks takes a list of callbacks. Put it in [brackets].")
    entries = []
    for owner in callbacks:
        for name, method in methods_of(owner, BaseCallback, waive=waive).items():
            entries.append(_Entry(owner, CallbackEvent(name.removeprefix("on_")), method))
    stacks: dict[str, Any] = {}
    for point, events in _EVENTS.items():
        own = tuple(entry for entry in entries if entry.event in events)
        if own:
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
        self, event: CallbackEvent, ctx: Context, option: str = "", subject: str = ""
    ) -> Iterator[tuple[str, Callback, CallbackContext]]:
        """The enabled callbacks of an event whose attribute `option` lets `subject` through."""
        context = CallbackContext(event, ctx.agent_name)
        for owner, its_event, method in self.entries:
            names = getattr(owner, option, None)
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
            failure = result.swap().value_or(None)
            if failure is not None and not isinstance(failure, Blocked | Paused | Cancelled):
                for name, method, context in self.due(CallbackEvent.ERROR, ctx):
                    with ignoring(name):
                        await resolved(method(context, failure))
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
                    case ([*items], settings) if values.is_config(settings):
                        request = values.request_from(request, items, settings)
                    case other:
                        raise misfit(name, other, "(messages, config)")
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
