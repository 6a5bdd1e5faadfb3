"""What goes into each hook point, and what comes out.

Those that every turn builds and soon drops have no slots, as attrs builds them faster that way.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol

from attrs import evolve, field, frozen

from pipeline.values.display import Drawn
from pipeline.values.frozen import EMPTY, freeze, freeze_mapping
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Pending
from pipeline.values.usage import NO_USAGE, Usage


class Named(Protocol):
    """An agent or a workflow, as far as the core knows it."""

    @property
    def name(self) -> str: ...


def _messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(messages)


def _tools(tools: Iterable["Tool"]) -> tuple["Tool", ...]:
    return tuple(tools)


def _optional_mapping(value: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    return None if value is None else freeze_mapping(value)


def _model_message(message: Message | str) -> Message:
    if isinstance(message, Message):
        return message
    return Message.model(message)


def _name(agent: Named | str) -> str:
    return agent if isinstance(agent, str) else agent.name


@frozen
class Tool:
    """A tool: what the model is told, and the `handler(ctx, call)` that runs it.

    Most are made from typed functions; see `tool`. `schema` is the JSON Schema of the arguments.
    The handler, sync or async, returns a value, a `ToolResult`, or a `Result` of either.
    """

    name: str
    description: str
    schema: Mapping[str, Any] = field(converter=freeze_mapping, repr=False)
    handler: Callable[..., Any] = field(repr=False)
    metadata: Mapping[str, Any] = field(default=EMPTY, converter=freeze_mapping, kw_only=True)


@frozen(slots=False)
class ModelRequest:
    """One call to a model. `settings` and `provider_tools` are in the provider's own terms."""

    messages: tuple[Message, ...] = field(converter=_messages)
    instructions: str = ""
    tools: tuple[Tool, ...] = field(default=(), converter=_tools)
    output_schema: Mapping[str, Any] | None = field(default=None, converter=_optional_mapping)
    model: str = ""
    settings: Mapping[str, Any] = field(default=EMPTY, converter=freeze_mapping)
    provider_tools: list[Mapping[str, Any]] = field(default=freeze([]), converter=freeze)


@frozen(slots=False)
class ModelResponse:
    """A model's whole answer. `finish_reason` is "stop", "length", or the provider's own word."""

    message: Message = field(converter=_model_message)
    usage: Usage = NO_USAGE
    finish_reason: str = "stop"
    cached: bool = field(default=False, kw_only=True)
    model: str = field(default="", kw_only=True, eq=False)

    @property
    def text(self) -> str:
        """The text of the message."""
        return self.message.text

    def map_text(self, fn: Callable[[str], str]) -> "ModelResponse":
        """A response with `fn` applied to the text, and all else kept."""
        message = self.message.map_text(fn)
        return self if message is self.message else evolve(self, message=message)


@frozen(slots=False)
class AgentCall:
    """An agent, and the user message that it is to act on. `source` handed over to it, if set."""

    agent: Named
    message: Message
    source: str = field(default="", kw_only=True)


@frozen
class Handoff:
    """Control passing between two agents, by name. `messages` is what the target will see."""

    source: str = field(converter=_name)
    target: str = field(converter=_name)
    messages: tuple[Message, ...] = field(default=(), converter=_messages)


@frozen(slots=False)
class Reply(Drawn):
    """The outcome of a turn, or of one agent's part in it.

    `message` has the media and thoughts beside `text`, and follows any edit of `text`. On an
    `agent` stack, `handoff` names the agent that takes over. `usage` is the whole run's.
    """

    text: str = ""
    message: Message = field(default=Message.model(), kw_only=True, eq=False, repr=False)
    status: Literal["done", "blocked", "paused"] = field(default="done", kw_only=True)
    output: Any = field(default=None, kw_only=True)
    pending: tuple[Pending, ...] = field(default=(), kw_only=True)
    agent_name: str = field(default="", kw_only=True)
    handoff: str | None = field(default=None, kw_only=True, repr=False)
    usage: Usage = field(default=NO_USAGE, kw_only=True)
    trace: Any = field(default=None, kw_only=True, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.message.parts != (self.text,):
            if not isinstance(self.text, str):
                raise TypeError(f"A reply's text must be a str, not {type(self.text).__name__}.")
            object.__setattr__(self, "message", self.message.with_text(self.text))

    @property
    def blocked(self) -> bool:
        """Whether `text` is a refusal."""
        return self.status == "blocked"

    def map_text(self, fn: Callable[[str], str]) -> "Reply":
        """A reply with `fn` applied to the text, and all else kept."""
        message = self.message.map_text(fn)
        return self if message is self.message else evolve(self, text=message.text, message=message)


RESULT_TYPES: dict[type, type] = {
    Message: Reply,
    AgentCall: Reply,
    ModelRequest: ModelResponse,
    ToolCall: ToolResult,
    Handoff: Handoff,
}
