"""Mutable values in Kader's shapes, and the way back to ours.

What comes back may be these, Kader's own classes or plain dicts. Whatever Kader has no field for,
such as media and signatures, is taken from the value that a copy was made of.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attrs import evolve
from returns.result import Failure, Success

from pipeline import Message, ModelRequest, ModelResponse, Outcome, ToolCall, ToolResult
from pipeline.values.frozen import as_text, thaw


@dataclass
class ChatMessage:
    """Kader's code reads a message both as an object and as a dict, so this is both."""

    role: str
    content: str
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    origin: Message | None = field(default=None, repr=False, compare=False)

    def keys(self) -> Iterable[str]:
        return vars(self).keys()

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)


class Config(dict[str, Any]):
    """The request's settings and `model`, as keys or attributes. One that is unset is `None`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


@dataclass
class Tokens:
    """What a response cost."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int


@dataclass
class Response:
    """A model's answer."""

    content: str
    model: str
    usage: Tokens
    finish_reason: str
    tool_calls: list[dict[str, Any]] | None


@dataclass
class Result:
    """A tool's result: `data` is its value, and `content` that value as text."""

    tool_call_id: str
    content: Any
    status: str = "success"
    data: Any = None
    error_message: str | None = None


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


def _edited(message: Message, item: Any, known: Sequence[ToolCall]) -> Message:
    """The message with the text and calls of `item`. A `known` call keeps its signature."""
    message = message.with_text(_read(item, "content") or "")
    if (wanted := _read(item, "tool_calls") or None) == _calls(message):
        return message
    parts = [part for part in message.parts if not isinstance(part, ToolCall)]
    unused, calls = list(known), []
    for it in wanted or ():
        id, name, args = it.get("id") or "", it["function"]["name"], it["function"]["arguments"]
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
            yield ChatMessage(role, message.text, tool_calls=_calls(message), origin=message)


def config_of(request: ModelRequest) -> Config:
    """The settings, and the model's name."""
    return Config(thaw(request.settings), model=request.model)


def request_from(request: ModelRequest, items: Iterable[Any], config: Any) -> ModelRequest:
    """The request with the messages and config that callbacks gave."""
    calls = [call for message in request.messages for call in message.tool_calls]
    results = {it.call_id: it for message in request.messages for it in message.tool_results}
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
            own = [it for it in origin.tool_results if it.call_id == id] if origin else []
            result = (own[0] if own else results.get(id)) or ToolResult(None, call_id=id)
            result = result if content == result.text else evolve(result, value=content)
            earlier = messages.pop().parts if messages and messages[-1].role == "tool" else ()
            messages.append(Message("tool", (*earlier, result)))
        else:
            role = {"assistant": "model"}.get(role, role)
            blank = origin if origin and origin.role == role else Message(role, ())
            messages.append(_edited(blank, item, calls))
    settings = dict(config_of(request) if config is None else config)
    return evolve(
        request,
        messages=messages,
        instructions="\n\n".join(instructions),
        model=settings.pop("model", None) or request.model,
        settings=settings,
    )


def response_of(response: ModelResponse, model: str) -> Response:
    """A copy of the response."""
    it = response.usage
    tokens = Tokens(it.input_tokens, it.output_tokens, it.total_tokens, it.cached_tokens)
    return Response(response.text, model, tokens, response.finish_reason, _calls(response.message))


def response_from(response: ModelResponse, item: Any) -> ModelResponse:
    """The response with the text and calls that callbacks gave. Its usage is what was spent."""
    return evolve(response, message=_edited(response.message, item, response.message.tool_calls))


def result_of(outcome: Outcome[ToolResult], call: ToolCall) -> Result:
    """A copy of a tool's result, or of the failure that the model is to be told."""
    if isinstance(outcome, Failure):
        message = outcome.failure().message
        return Result(call.id, message, "error", error_message=message)
    result = outcome.unwrap()
    status = "error" if result.is_error else "success"
    return Result(call.id, result.text, status, thaw(result.value))


def outcome_from(outcome: Outcome[ToolResult], item: Any) -> Outcome[ToolResult]:
    """The outcome with the content that callbacks gave, or else their data. A failure stays one."""
    if isinstance(outcome, Failure):
        return Failure(evolve(outcome.failure(), message=as_text(item.content)))
    result = outcome.unwrap()
    if item.content != result.text:
        return Success(evolve(result, value=item.content))
    data = _read(item, "data")
    return outcome if data is None else Success(evolve(result, value=data))
