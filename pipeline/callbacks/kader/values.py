"""Mutable values in Kader's shapes, and the way back to ours.

What comes back may be these, Kader's own classes or plain dicts. Whatever Kader has no field for,
such as media and signatures, is taken from the value that a copy was made of.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from attrs import evolve
from returns.result import Failure, Success

from pipeline.core.layer import Outcome
from pipeline.values.failures import Denied
from pipeline.values.frozen import as_text, thaw
from pipeline.values.messages import Message, Thought, ToolCall, ToolResult
from pipeline.values.payloads import ModelRequest, ModelResponse, Tool


class _AlsoADict:
    """Kader's code reads messages and configs both as objects and as dicts."""

    def keys(self) -> Iterable[str]:
        return vars(self).keys()

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set."""
        return {key: self[key] for key in vars(self) if key in self and key != "origin"}


@dataclass
class ChatMessage(_AlsoADict):
    """One message. `origin` is ours, which it was made from."""

    role: str
    content: str
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    origin: Message | None = field(default=None, repr=False, compare=False)


@dataclass
class Config(_AlsoADict):
    """The fields and defaults of Kader's `ModelConfig`. Any other setting is in `extra`."""

    temperature: float = 1.0
    max_tokens: int | None = None
    top_p: float = 1.0
    top_k: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    seed: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    model: str = ""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "extra":
            raise AttributeError(name)
        return self.get(name)

    def get(self, key: str, default: Any = None) -> Any:
        return {**_settings(self), **vars(self)}.get(key, default)

    def __getitem__(self, key: str) -> Any:
        return {**_settings(self), **vars(self)}[key]


_DEFAULTS = vars(Config())
_NOT_SETTINGS = {"stream", "tools", "extra", "model"}
_OUR_NAMES = {"max_tokens": "max_output_tokens"}


@dataclass
class Tokens:
    """What a response cost."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0


@dataclass
class Response:
    """A model's answer."""

    content: str
    model: str
    usage: Tokens
    finish_reason: str
    tool_calls: list[dict[str, Any]] | None
    reasoning_content: str | None = None
    cost: Any = None
    raw_response: Any = None
    id: str | None = None
    created: int | None = None

    @property
    def has_tool_calls(self) -> bool:
        """Whether it asks for a tool."""
        return bool(self.tool_calls)

    def to_message(self) -> ChatMessage:
        """The answer, as a message of the history."""
        return ChatMessage("assistant", self.content, tool_calls=self.tool_calls)


@dataclass
class Result:
    """A tool's result: `data` is its value, and `content` that value as text."""

    tool_call_id: str
    content: Any
    status: str = "success"
    data: Any = None
    error_message: str | None = None
    error_type: str | None = None
    execution_time_ms: float | None = None


def _read(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _calls(message: Message) -> list[dict[str, Any]] | None:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": thaw(call.args)},
        }
        for call in message.tool_calls
    ] or None


def _thoughts(message: Message) -> str | None:
    return "".join(part.text for part in message.parts if isinstance(part, Thought)) or None


def _edited(message: Message, item: Any, known: Sequence[ToolCall]) -> Message:
    """The message with the text and calls of `item`. A `known` call keeps its signature."""
    message = message.with_text(_read(item, "content") or "")
    thoughts = _read(item, "reasoning_content") or None
    if thoughts != _thoughts(message):
        others = [part for part in message.parts if not isinstance(part, Thought)]
        message = evolve(message, parts=[Thought(thoughts), *others] if thoughts else others)
    wanted = _read(item, "tool_calls") or None
    if wanted == _calls(message):
        return message
    parts = [part for part in message.parts if not isinstance(part, ToolCall)]
    unused, calls = list(known), []
    for given in wanted or ():
        id, function = given.get("id") or "", given["function"]
        name, args = function["name"], function["arguments"]
        call = next((old for old in unused if (old.id, old.name) == (id, name)), None)
        if call is not None:
            unused.remove(call)
        args = json.loads(args) if isinstance(args, str) else args
        calls.append(evolve(call or ToolCall(name, id=id), args=args))
    return evolve(message, parts=[*parts, *calls])


def messages_of(request: ModelRequest) -> Iterator[ChatMessage]:
    """The instructions as a system message, then the conversation with one message per result."""
    if request.instructions:
        yield ChatMessage("system", request.instructions)
    for message in request.messages:
        for result in message.tool_results:
            yield ChatMessage("tool", result.text, result.name, result.call_id, origin=message)
        if message.role != "tool":
            role = "assistant" if message.role == "model" else "user"
            calls, thoughts = _calls(message), _thoughts(message)
            yield ChatMessage(role, message.text, None, None, calls, thoughts, message)


def config_of(request: ModelRequest) -> Config:
    """The request's settings, tools and model."""
    config = Config(model=request.model, tools=list(map(_declaration, request.tools)) or None)
    theirs = {ours: name for name, ours in _OUR_NAMES.items()}
    for name, value in thaw(request.settings).items():
        if theirs.get(name, name) in _DEFAULTS.keys() - _NOT_SETTINGS:
            config[theirs.get(name, name)] = value
        else:
            config.extra[name] = value
    return config


def _declaration(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": thaw(tool.schema)}
    return {"type": "function", "function": function}


def is_config(value: object) -> bool:
    """Whether `request_from` can read it."""
    if is_dataclass(value):
        return any(member.name == "temperature" for member in fields(value))
    return value is None or isinstance(value, Mapping)


def _fields(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else vars(config)


def _settings(config: Any, before: Mapping[str, Any] = {}) -> dict[str, Any]:
    """A config's settings, by our names. One at Kader's default is unset, unless it was set."""
    settings = dict(_fields(config).get("extra") or {})
    for theirs, value in _fields(config).items():
        name = theirs if theirs in before else _OUR_NAMES.get(theirs, theirs)
        is_set = name in before or value != _DEFAULTS.get(theirs)
        if theirs not in _NOT_SETTINGS and value is not None and is_set:
            settings[name] = value
    return settings


def _tools(config: Any, request: ModelRequest) -> Iterator[Tool]:
    if "tools" not in _fields(config):
        yield from request.tools
    known = {tool.name: tool for tool in request.tools}
    for declaration in _fields(config).get("tools") or ():
        function = declaration["function"]
        tool = known[function["name"]]  # A callback cannot add one, as nothing could run it.
        if declaration != _declaration(tool):
            tool = evolve(tool, description=function["description"], schema=function["parameters"])
        yield tool


def request_from(request: ModelRequest, items: Iterable[Any], config: Any) -> ModelRequest:
    """The request with the messages and config that callbacks gave."""
    request = _with_messages(request, items)
    if config is None:
        return request
    return evolve(
        request,
        model=_read(config, "model") or request.model,
        settings=_settings(config, request.settings),
        tools=_tools(config, request),
    )


def _with_messages(request: ModelRequest, items: Iterable[Any]) -> ModelRequest:
    calls = [call for message in request.messages for call in message.tool_calls]
    results = [result for message in request.messages for result in message.tool_results]
    by_id = {result.call_id: result for result in results}
    # A copy in Kader's own class has no `origin`, so it is known by its text, in order.
    by_text: dict[tuple[str, str], list[Message]] = {}
    for message in reversed(request.messages):
        by_text.setdefault((message.role, message.text), []).append(message)
    instructions: list[str] = []
    messages: list[Message] = []
    for item in items:
        role: Any = _read(item, "role")
        content, origin = _read(item, "content"), _read(item, "origin")
        if isinstance(item, Message):
            messages.append(item)
        elif role == "system":
            instructions.append(content)
        elif role == "tool":
            id = _read(item, "tool_call_id") or ""
            own = {result.call_id: result for result in origin.tool_results} if origin else {}
            result = own.get(id) or by_id.get(id) or ToolResult(None, call_id=id)
            result = result if content == result.text else evolve(result, value=content)
            earlier = messages.pop().parts if messages and messages[-1].role == "tool" else ()
            messages.append(Message("tool", (*earlier, result)))
        else:
            role = {"assistant": "model"}.get(role, role)
            if origin is None and by_text.get((role, content)):
                origin = by_text[role, content].pop()
            blank = origin if origin and origin.role == role else Message(role, ())
            messages.append(_edited(blank, item, calls))
    return evolve(request, messages=messages, instructions="\n\n".join(instructions))


def response_of(response: ModelResponse, model: str) -> Response:
    """A copy of the response."""
    usage, message = response.usage, response.message
    return Response(
        response.text,
        response.model or model,
        Tokens(usage.input_tokens, usage.output_tokens, usage.total_tokens, usage.cached_tokens),
        response.finish_reason,
        _calls(message),
        _thoughts(message),
    )


def response_from(response: ModelResponse, item: Any) -> ModelResponse:
    """The response with the text and calls that callbacks gave. Its usage is what was spent."""
    return evolve(response, message=_edited(response.message, item, response.message.tool_calls))


def result_of(outcome: Outcome[ToolResult], call: ToolCall) -> Result:
    """A copy of a tool's result, or of the failure that the model is to be told."""
    if isinstance(outcome, Failure):
        failure = outcome.failure()
        kind = type(failure.cause or failure).__name__
        return Result(call.id, failure.message, "error", None, failure.message, kind)
    result = outcome.unwrap()
    if result.is_error:
        return Result(call.id, result.text, "error", thaw(result.value), result.text)
    return Result(call.id, result.text, "success", thaw(result.value))


def outcome_from(outcome: Outcome[ToolResult], item: Any) -> Outcome[ToolResult]:
    """The outcome with the status and content that callbacks gave. A denial stays one."""
    status = _read(item, "status")
    if isinstance(outcome, Failure):
        if status == "success" and not isinstance(outcome.failure(), Denied):
            return Success(ToolResult(item.content))
        return Failure(outcome.failure().replace(message=as_text(item.content)))
    result = outcome.unwrap()
    value = item.content if item.content != result.text else _read(item, "data")
    is_error = result.is_error if status is None else status != "success"
    return Success(
        evolve(result, value=result.value if value is None else value, is_error=is_error)
    )
