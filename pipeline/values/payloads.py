"""What goes into each hook point, and what comes out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from attrs import evolve, field, frozen

from pipeline.values.display import Drawn
from pipeline.values.frozen import EMPTY, freeze, freeze_mapping, setters
from pipeline.values.messages import Message, TextChunk, ToolCall, ToolResult
from pipeline.values.pauses import Pending
from pipeline.values.trace import Trace
from pipeline.values.usage import NO_USAGE, Usage
from pipeline.values.verdicts import Point, Verdict

_NONE = freeze([])
_NOTHING_SAID = Message.model()


class Named(Protocol):
    """An agent or a workflow, as far as the core knows it."""

    @property
    def name(self) -> str: ...


def _messages(given: Iterable[Message] | Message | str) -> tuple[Message, ...]:
    if isinstance(given, str | Message):
        given = [Message.user(given) if isinstance(given, str) else given]
    messages = tuple(given)
    if not {Message}.issuperset(map(type, messages)):
        raise TypeError("`messages` takes a list of Message.user(...) and Message.model(...).")
    return messages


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


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only at run time. They are listed before each model call."""

    async def list_tools(self) -> Sequence[Tool]:
        """The tools as they are now."""

    async def aclose(self) -> None:
        """Let go of whatever serves them."""


@frozen(init=False)
class ModelRequest:
    """One call to a model. `settings` and `provider_tools` are in the provider's own terms."""

    messages: tuple[Message, ...]
    instructions: str = ""
    tools: tuple[Tool, ...] = ()
    output_schema: Mapping[str, Any] | None = None
    model: str = ""
    settings: Mapping[str, Any] = EMPTY
    provider_tools: list[Mapping[str, Any]] = _NONE

    def __init__(
        self,
        messages: Iterable[Message] | Message | str,
        instructions: str = "",
        tools: Iterable[Tool] = (),
        output_schema: Mapping[str, Any] | None = None,
        model: str = "",
        settings: Mapping[str, Any] = EMPTY,
        provider_tools: Sequence[Mapping[str, Any]] = _NONE,
    ) -> None:
        _REQUEST.messages(self, messages if type(messages) is tuple else _messages(messages))
        _REQUEST.instructions(self, instructions)
        _REQUEST.tools(self, tuple(tools))
        _REQUEST.output_schema(
            self, None if output_schema is None else freeze_mapping(output_schema)
        )
        _REQUEST.model(self, model)
        _REQUEST.settings(self, settings if settings is EMPTY else freeze_mapping(settings))
        _REQUEST.provider_tools(self, freeze(provider_tools) if provider_tools else _NONE)


_REQUEST = setters(ModelRequest)


@frozen(init=False)
class ModelResponse:
    """A model's whole answer. `finish_reason` is "stop", "length", or the provider's own word.

    `model` is who answered. It is empty if that was a function of yours which did not say.
    """

    message: Message
    usage: Usage = NO_USAGE
    finish_reason: str = "stop"
    cached: bool = field(default=False, kw_only=True)
    model: str = field(default="", kw_only=True, eq=False)

    def __init__(
        self,
        message: Message | str,
        usage: Usage = NO_USAGE,
        finish_reason: str = "stop",
        *,
        cached: bool = False,
        model: str = "",
    ) -> None:
        _RESPONSE.message(self, message if isinstance(message, Message) else Message.model(message))
        _RESPONSE.usage(self, usage)
        _RESPONSE.finish_reason(self, finish_reason)
        _RESPONSE.cached(self, cached)
        _RESPONSE.model(self, model)

    @property
    def text(self) -> str:
        """The text of the message."""
        return self.message.text

    def map_text(self, fn: Callable[[str], str]) -> "ModelResponse":
        """A response with `fn` applied to the text, and all else kept."""
        message = self.message.map_text(fn)
        return self if message is self.message else evolve(self, message=message)


_RESPONSE = setters(ModelResponse)


@frozen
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


@frozen(init=False)
class Reply(Drawn):
    """The outcome of a turn, or of one agent's part in it.

    `message` has the media and thoughts beside `text`, and an edit of either changes both. On an
    `agent` stack, `handoff` names the agent that takes over. `usage` and `refusals` are the whole
    turn's.

    `earlier` is what was said on the way, such as beside a tool call, while a layer held the stream
    back. `map_text` edits it too. Any other edit drops it, as that edit never saw it.
    """

    text: str = ""
    message: Message = field(default=_NOTHING_SAID, kw_only=True, eq=False, repr=False)
    status: Literal["done", "blocked", "paused"] = field(default="done", kw_only=True)
    output: Any = field(default=None, kw_only=True)
    pending: tuple[Pending, ...] = field(default=(), kw_only=True)
    agent_name: str = field(default="", kw_only=True)
    handoff: str | None = field(default=None, kw_only=True, repr=False)
    usage: Usage = field(default=NO_USAGE, kw_only=True)
    refusals: tuple[Verdict, ...] = field(default=(), kw_only=True, eq=False, repr=False)
    trace: Trace | None = field(default=None, kw_only=True, eq=False, repr=False)
    earlier: tuple[TextChunk, ...] = field(default=(), init=False, eq=False, repr=False)
    # `evolve` passes this on, which tells whether it was `text` or `message` that it changed.
    _unedited: str = field(default="", kw_only=True, eq=False, repr=False, alias="_unedited")

    def __init__(
        self,
        text: str = "",
        *,
        message: Message = _NOTHING_SAID,
        status: Literal["done", "blocked", "paused"] = "done",
        output: Any = None,
        pending: tuple[Pending, ...] = (),
        agent_name: str = "",
        handoff: str | None = None,
        usage: Usage = NO_USAGE,
        refusals: tuple[Verdict, ...] = (),
        trace: Trace | None = None,
        _unedited: str = "",
    ) -> None:
        if not isinstance(text, str):
            raise TypeError(f"A reply's text must be a str, not {type(text).__name__}.")
        said = message.text
        if text == _unedited:
            text = said
        elif said in (_unedited, ""):
            message = message.with_text(text)
        elif said != text:
            raise ValueError("A reply was given a `text` and a `message` that differ. Give one.")
        _REPLY.text(self, text)
        _REPLY.message(self, message)
        _REPLY.status(self, status)
        _REPLY.output(self, output)
        _REPLY.pending(self, pending)
        _REPLY.agent_name(self, agent_name)
        _REPLY.handoff(self, handoff)
        _REPLY.usage(self, usage)
        _REPLY.refusals(self, refusals)
        _REPLY.trace(self, trace)
        _REPLY.earlier(self, ())
        _REPLY._unedited(self, text)

    @property
    def blocked(self) -> bool:
        """Whether `text` is a refusal."""
        return self.status == "blocked"

    def map_text(self, fn: Callable[[str], str]) -> "Reply":
        """A reply with `fn` applied to the text and to what was said `earlier`."""
        message = self.message.map_text(fn)
        earlier = tuple(evolve(chunk, text=chunk.text and fn(chunk.text)) for chunk in self.earlier)
        if message is self.message and earlier == self.earlier:
            return self
        return evolve(self, message=message).with_earlier(earlier)

    def with_earlier(self, earlier: Iterable[TextChunk]) -> "Reply":
        """A reply with this in `earlier`, for a layer that has checked it."""
        reply = evolve(self)
        _REPLY.earlier(reply, tuple(earlier))
        return reply


_REPLY = setters(Reply)


POINT_OF: dict[type, Point] = {
    ModelRequest: "model",
    ToolCall: "tool",
    Message: "run",
    AgentCall: "agent",
    Handoff: "handoff",
}
RESULT_TYPES: dict[type, type] = {
    Message: Reply,
    AgentCall: Reply,
    ModelRequest: ModelResponse,
    ToolCall: ToolResult,
    Handoff: Handoff,
}
