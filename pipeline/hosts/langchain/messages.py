"""LangChain's messages to and from ours. What we have no field for is kept in `provider`."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
)
from pydantic_core import to_jsonable_python

from pipeline.values.frozen import EMPTY, as_text, thaw
from pipeline.values.ids import new_id
from pipeline.values.messages import (
    Media,
    Message,
    Opaque,
    Part,
    Text,
    Thought,
    ToolCall,
    ToolResult,
)
from pipeline.values.usage import NO_USAGE, Usage

KEY = "langchain"

# Providers repeat the text and the calls under these names, where no layer would edit them.
_ECHOES = {"parsed", "tool_calls", "function_call", "logprobs", "message", "reasoning_content"}
# The kinds of block that repeat a call, and where each has its arguments.
_CALL_BLOCKS = {"tool_use": "input", "tool_call": "args", "function_call": "arguments"}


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
        case ToolCall(name, args, id) if own and id == _call_id(own):
            field = _CALL_BLOCKS[own["type"]]
            return own | {
                "name": name,
                field: as_text(args) if field == "arguments" else thaw(args),
            }
        case Opaque():
            return own
    return None


def from_message(message: BaseMessage) -> Message:
    """Our form of any message but a tool's."""
    blocks = [message.content] if isinstance(message.content, str) else message.content
    calls = _from_calls(message) if isinstance(message, AIMessage) else []
    parts = [_from_block(block) for block in blocks if block and not (calls and _is_call(block))]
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


def _is_call(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in (*_CALL_BLOCKS, "invalid_tool_call")


def _call_id(block: Mapping[str, Any]) -> Any:
    return block.get("call_id") or block.get("id")


def _from_calls(message: AIMessage) -> list[ToolCall]:
    """The calls, each with the rest of its block, such as an item's id or a cache marker."""
    blocks: list[Any] = [] if isinstance(message.content, str) else message.content
    arguments = *_CALL_BLOCKS.values(), "partial_json"
    rest = {_call_id(it): _without(it, arguments) for it in blocks if _is_call(it)}
    return [
        ToolCall(it["name"], it["args"], it["id"] or "", provider=_kept(rest.get(it["id"], {})))
        for it in message.tool_calls
    ] + [
        ToolCall(it["name"] or "", id=it["id"] or "", malformed=it["args"] or "")
        for it in message.invalid_tool_calls
    ]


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
    for call in message.tool_calls:
        kind = "tool_calls" if call.malformed is None else "invalid_tool_calls"
        args = thaw(call.args) if call.malformed is None else call.malformed
        id = call.id or f"call_{new_id()}"  # A cache hit has none.
        fields.setdefault(kind, []).append({"name": call.name, "args": args, "id": id})
    return AIMessage(**fields)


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
