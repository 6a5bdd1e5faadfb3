"""LangChain's messages to and from ours. What we have no field for is kept in `provider`."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from pydantic_core import to_jsonable_python

from pipeline.frozen import EMPTY, as_text, thaw
from pipeline.messages import Media, Message, Opaque, Part, Text, Thought, ToolCall, ToolResult
from pipeline.run import new_id
from pipeline.usage import NO_USAGE, Usage

KEY = "langchain"
BLOCKED = "hookstack_blocked"  # In a refusal's `response_metadata`: whether its turn goes too.

# Providers repeat the text and the calls under these names, where no layer would edit them.
_ECHOES = {"parsed", "tool_calls", "function_call", "logprobs", "message", "reasoning_content"}
_CALL_BLOCKS = {"tool_use", "tool_call", "function_call"}


def as_json(value: Any) -> Any:
    """JSON data for anything at all, as LangChain allows live objects in most places."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def _kept(data: Mapping[str, Any]) -> Mapping[str, Any]:
    return {KEY: as_json(data)} if data else EMPTY


def _own(value: object) -> Any:
    return thaw(getattr(value, "provider", EMPTY).get(KEY, {}))


def _without(data: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in names}


def _from_block(block: str | dict[str, Any]) -> Part:
    if isinstance(block, str):
        return block
    kind = block.get("type")
    if kind == "text":
        return Text(block.get("text", ""), _kept(_without(block, ["text"])))
    if kind in ("thinking", "reasoning") and isinstance(block.get(kind), str):
        return Thought(block[kind], _kept(_without(block, [kind])))
    return _media(block) or Opaque(_kept(block))


def _media(block: dict[str, Any]) -> Media | None:
    """An image or a file, in any provider's form that LangChain can read."""
    with suppress(ValueError):
        match HumanMessage(content=[block]).content_blocks:
            case [{"base64": str(data), "mime_type": str(mime_type)}]:
                return Media(mime_type, b64decode(data), provider=_kept(block))
            case [{"type": "image" | "audio" | "video" | "file", "url": str(uri)} as found]:
                return Media(str(found.get("mime_type", "")), uri=uri, provider=_kept(block))
    return None


def _to_block(part: Part) -> Any:
    own = _own(part)
    match part:
        case str():
            return {"type": "text"} | own | {"text": str(part)} if part else None
        case Thought(text) if own.get("type"):
            return own | {own["type"]: text}
        case Media() if own and _media(own) == part:
            return own
        case Media(mime_type, data):
            kind = mime_type.partition("/")[0]
            kind = kind if kind in ("image", "audio", "video") else "file"
            source = {"url": part.uri} if part.uri else {"base64": b64encode(data).decode()}
            return {"type": kind, "mime_type": mime_type} | source
        case Opaque():
            return own
    return None


def from_message(message: BaseMessage) -> Message:
    """Our form of any message but a tool's."""
    blocks = [message.content] if isinstance(message.content, str) else message.content
    calls = [ToolCall(it["name"], it["args"], it["id"] or "") for it in _calls(message)]
    parts = [
        _from_block(block)
        for block in blocks
        # Each provider's package builds these blocks again from `tool_calls`.
        if block and not (calls and isinstance(block, dict) and block.get("type") in _CALL_BLOCKS)
    ]
    if isinstance(thought := message.additional_kwargs.get("reasoning_content"), str):
        parts.insert(0, Thought(thought))
    rest = {
        "id": message.id,
        "name": message.name,
        "additional_kwargs": _without(message.additional_kwargs, _ECHOES),
        "response_metadata": _without(message.response_metadata, _ECHOES),
    }
    role: Any = "model" if isinstance(message, AIMessage) else "user"
    return Message(role, [*parts, *calls], provider=_kept({k: it for k, it in rest.items() if it}))


def _calls(message: BaseMessage) -> Sequence[Any]:
    return getattr(message, "tool_calls", ())


def to_message(message: Message) -> BaseMessage:
    """A user's or a model's message as a new LangChain one."""
    fields = _own(message)
    blocks = [block for part in message.parts if (block := _to_block(part))]
    plain = not any(isinstance(part, Text | Media | Opaque) for part in message.parts)
    fields["content"] = message.text if plain and all("text" in it for it in blocks) else blocks
    if message.role != "model":
        return HumanMessage(**fields)
    if loose := [it.text for it in message.parts if isinstance(it, Thought) and not _own(it)]:
        fields.setdefault("additional_kwargs", {})["reasoning_content"] = "".join(loose)
    calls = [
        {"name": call.name, "args": thaw(call.args), "id": call.id or f"call_{new_id()}"}
        for call in message.tool_calls
    ]
    return AIMessage(**fields, tool_calls=calls)


def from_result(message: ToolMessage) -> ToolResult:
    """A tool's result. LangChain has written a dict or a list as JSON, and layers get it back."""
    value: Any = message.content
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = data if as_text(data := json.loads(value)) == value else value
    return ToolResult(
        value,
        name=message.name or "",
        call_id=message.tool_call_id,
        is_error=message.status == "error",
        provider=_kept({"blocks": True} if isinstance(message.content, list) else {}),
    )


def to_result(result: ToolResult) -> ToolMessage:
    """A result as a new message."""
    value = thaw(result.value)
    blocks = _own(result).get("blocks") and isinstance(value, list)
    return ToolMessage(
        value if blocks else result.text,
        name=result.name or None,
        tool_call_id=result.call_id,
        status="error" if result.is_error else "success",
    )


def usage_of(message: AIMessage) -> Usage:
    """What a message cost."""
    if not (counts := message.usage_metadata):
        return NO_USAGE
    cached = counts.get("input_token_details", {}).get("cache_read") or 0
    return Usage(counts["input_tokens"], counts["output_tokens"], cached)


class History:
    """A request's messages as ours, and the way back, on which the unedited ones are the same."""

    def __init__(self, system: SystemMessage | None, messages: Sequence[BaseMessage]) -> None:
        self._system, self._given = system, list(_answered(_remembered(messages)))
        self._systems = [it for it in (system, *self._given) if isinstance(it, SystemMessage)]
        self.instructions = "\n\n".join(it.text for it in self._systems)
        self.messages: list[Message] = []
        self._sources: dict[int, list[BaseMessage]] = {}
        spoken = (it for it in self._given if not isinstance(it, SystemMessage))
        for _, group in groupby(spoken, lambda it: isinstance(it, ToolMessage) or object()):
            sources = list(group)
            results = [from_result(it) for it in sources if isinstance(it, ToolMessage)]
            self.messages.append(Message("tool", results) if results else from_message(sources[0]))
            self._sources[id(self.messages[-1])] = sources

    def restored(self, instructions: str, messages: Sequence[Message]) -> dict[str, Any]:
        """The `system_message` and `messages` of the request that the layers have made."""
        if instructions == self.instructions and list(messages) == self.messages:
            return {"system_message": self._system, "messages": self._given}
        first, *others = self._instructing(instructions) or [None]
        return {"system_message": first, "messages": [*others, *self._written(messages)]}

    def _instructing(self, instructions: str) -> list[Any]:
        if instructions == self.instructions:
            return self._systems
        blocks = self._systems[0].content if len(self._systems) == 1 else None
        if not (instructions and blocks and isinstance(blocks, list)):
            return [SystemMessage(instructions)] if instructions else []
        if instructions.startswith(self.instructions):  # A cached prefix keeps its marker.
            added = instructions.removeprefix(self.instructions)
            return [SystemMessage([*blocks, {"type": "text", "text": added}])]
        last = blocks[-1] if isinstance(blocks[-1], dict) else {}
        return [SystemMessage([last | {"type": "text", "text": instructions}])]

    def _written(self, messages: Sequence[Message]) -> Iterator[BaseMessage]:
        for message in messages:
            if sources := self._sources.get(id(message)):
                yield from sources
            elif message.role == "tool":
                yield from map(to_result, message.tool_results)
            else:
                yield to_message(message)


def _remembered(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The messages without refusals, or the turns that were blocked before any tool ran."""
    kept: list[BaseMessage] = []
    for message in messages:
        if (whole_turn := message.response_metadata.get(BLOCKED)) is None:
            kept.append(message)
        elif whole_turn:
            while kept and isinstance(kept[-1], AIMessage | ToolMessage):
                kept.pop()
            while kept and isinstance(kept[-1], HumanMessage):
                kept.pop()
    return kept


def _answered(messages: Sequence[BaseMessage]) -> Iterator[BaseMessage]:
    """With a result for each call that a crash or a cancellation left open, as providers demand."""
    unanswered: dict[str, str] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            unanswered.pop(message.tool_call_id, None)
        else:
            for id, name in unanswered.items():
                told = "This call was interrupted, and it is not known whether it took effect."
                yield ToolMessage(told, name=name, tool_call_id=id, status="error")
            unanswered = {call["id"]: call["name"] for call in _calls(message) if call["id"]}
        yield message
