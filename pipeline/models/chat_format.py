"""Requests in the chat-completions form, which chat templates read too.

What only one server understands is kept in a `provider` under that server's key, and goes back to
it alone.
"""

import json
from base64 import b64encode
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any, TypeAlias

from pipeline.models.base import NUDGE
from pipeline.values.failures import LimitExceeded
from pipeline.values.frozen import EMPTY, as_text
from pipeline.values.messages import Media, Message, Thought, ToolCall
from pipeline.values.payloads import Tool

Json: TypeAlias = dict[str, Any]

_MAX_ID = 40
_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


def to_chat(message: Message, server: str = "") -> Iterator[Json]:
    """A message as none, one or several chat messages. With no `server`, they are for a template,
    which takes content only as text and arguments as an object."""
    for index, result in enumerate(message.tool_results):
        content = as_text({"error": result.value}) if result.is_error else result.text
        yield {"role": "tool", "tool_call_id": _id(result.call_id, index), "content": content}
    shows_media = bool(server) and message.role != "model"
    parts = [
        _content(part, shows_media)
        for part in message.parts
        if isinstance(part, str | Media) and part
    ]
    is_text = all(part["type"] == "text" for part in parts)
    text = "".join([part.get("text", "") for part in parts])
    if message.role != "model":
        if parts:
            yield {"role": "user", "content": text if is_text else parts}
    elif text or message.tool_calls:
        chat = {"role": "assistant", "content": text, **message.provider.get(server, EMPTY)}
        if calls := message.tool_calls:
            chat["tool_calls"] = [_call(call, index, server) for index, call in enumerate(calls)]
            for part in message.parts:  # Some servers need the reasoning behind a call back.
                if isinstance(part, Thought) and server in part.provider:
                    chat[part.provider[server]["field"]] = part.text
        yield chat


def framed(instructions: str, chat: list[Json]) -> list[Json]:
    """The chat after its instructions, with something to answer at its end."""
    system = [{"role": "system", "content": instructions}] if instructions else []
    answered = not chat or chat[-1]["role"] == "assistant"
    return system + chat + ([{"role": "user", "content": NUDGE}] if answered else [])


def declaration(tool: Tool) -> Json:
    """What a model is told of a tool."""
    schema = tool.schema or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


def call_of(
    name: str, arguments: Any, id: str = "", provider: Mapping[str, Any] = EMPTY
) -> ToolCall:
    """A call whose arguments are an object or the JSON of one. Any other is `malformed`."""
    try:
        args = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
        return ToolCall(name, args, id, provider=provider)
    except (ValueError, TypeError, RecursionError, LimitExceeded):
        return ToolCall(name, id=id, malformed=as_text(arguments), provider=provider)


def well_formed(text: str) -> str:
    """The text without lone surrogates, which neither UTF-8 nor a tokenizer can hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _call(call: ToolCall, index: int, server: str) -> Json:
    # A malformed call goes back with no arguments, as servers parse those in the history.
    function = {"name": call.name, "arguments": as_text(call.args) if server else call.args}
    kept = call.provider.get(server, EMPTY)
    return {"id": _id(call.id, index), "type": "function", "function": function, **kept}


def _id(id: str, index: int) -> str:
    """An id that OpenAI takes, whoever made the call."""
    if len(id) > _MAX_ID:
        return sha256(ascii(id).encode()).hexdigest()[:_MAX_ID]
    return id or f"call_{index}"


def _content(part: str | Media, shows_media: bool) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": str(part)}
    kind = part.mime_type
    if shows_media:
        data = b64encode(part.data).decode()
        url = part.uri or f"data:{kind};base64,{data}"
        if kind.startswith("image/") and url.startswith(("http:", "https:", "data:")):
            return {"type": "image_url", "image_url": {"url": url}}
        if data and kind in _AUDIO:
            return {"type": "input_audio", "input_audio": {"data": data, "format": _AUDIO[kind]}}
        if data and kind == "application/pdf":
            return {"type": "file", "file": {"filename": part.name or "file.pdf", "file_data": url}}
    if part.data and (kind.startswith("text/") or kind == "application/json"):
        return {"type": "text", "text": f"\n{part.data.decode(errors='replace')}\n"}
    # To refuse it would fail every later turn of the session as well.
    return {"type": "text", "text": f"\n[An attachment of type {kind} that you cannot open.]\n"}
