"""The base classes of Kader's callbacks, and the two that come ready-made."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from pipeline.callbacks.calling import logger


class CallbackEvent(StrEnum):
    """Which step a callback is being told of."""

    AGENT_START = auto()
    AGENT_END = auto()
    LLM_START = auto()
    LLM_END = auto()
    TOOL_BEFORE = auto()
    TOOL_AFTER = auto()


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
ONLY_WATCH = (
    LoggingToolCallback.on_tool_before,
    LoggingToolCallback.on_tool_after,
    LoggingLLMCallback.on_llm_start,
    LoggingLLMCallback.on_llm_end,
)
