"""The stored form of messages, parts, responses and usage: versioned JSON, never pickle.

A plain text part is a JSON string. Anything else is an object with a `type`, whose fields are left
out while they have their defaults. Their names are spelled out here, so that renaming an attribute
cannot change the format.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from pipeline.values.failures import StoreError
from pipeline.values.frozen import EMPTY, freeze, refreeze, thaw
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
from pipeline.values.payloads import ModelResponse
from pipeline.values.usage import NO_USAGE, Usage

__all__ = ["VERSION", "decode", "dumps", "encode", "loads"]

VERSION = 1
Value: TypeAlias = Message | Part | ModelResponse | Usage
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=freeze)


def encode(value: Value) -> Any:
    """The value as plain JSON data. Whoever keeps it should keep `VERSION` beside it."""
    if isinstance(value, Text):
        return {"type": "text", "text": str(value), "provider": thaw(value.provider)}
    if isinstance(value, str):
        return value
    for name, (kind, fields) in _TYPES.items():
        if isinstance(value, kind):
            data = {"type": name}
            for key, field in fields.items():
                if (item := getattr(value, field.attribute)) != field.default:
                    data[key] = field.write(item)
            return data
    raise TypeError(
        f"A {type(value).__name__} has no stored form. Give a Message or one of its parts, a "
        "ModelResponse or a Usage."
    )


def decode(data: Any) -> Any:
    """The value that `encode` was given. Other data raises `StoreError`."""
    with reading():
        return _decode(data)


def dumps(value: Value) -> bytes:
    """The value and the format's version, as JSON in UTF-8. Lone surrogates pass as they are."""
    return pack(encode(value))


def loads(stored: bytes | str) -> Any:
    """The value that `dumps` was given. A newer format, or damage, raises `StoreError`."""
    with reading():
        return _decode(unpack(stored))


def pack(data: Any) -> bytes:
    """JSON data with the format's version, as a store keeps it."""
    # Escaped, two lone surrogates that happen to be neighbours would come back as one character.
    text = _ENCODER.encode({"version": VERSION, "value": data})
    return text.encode("utf-8", "surrogatepass")


def unpack(stored: bytes | str) -> Any:
    """The data that `pack` was given."""
    envelope = json.loads(stored)
    check_version(envelope["version"])
    return envelope["value"]


def check_version(version: int) -> None:
    """Raise `StoreError` if that format is newer than this release."""
    if version > VERSION:
        raise StoreError(
            f"The data is in format version {version}, and this release of hookstack reads up to "
            f"version {VERSION}. Upgrade hookstack. The data was left as it is."
        )


@contextmanager
def reading() -> Iterator[None]:
    """Report what goes wrong with stored data as `StoreError`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise StoreError(  # The cause may quote what was stored.
            f"The data is damaged, or hookstack did not write it ({type(error).__name__}). "
            "Restore it from a backup, or delete it."
        ) from None


def _decode(data: Any) -> Any:
    if isinstance(data, str):
        return data
    kind, fields = _TYPES[data["type"]]
    return kind(
        **{
            field.attribute: field.read(data[key])
            for key, field in fields.items()
            if key in data or field.default is _REQUIRED
        }
    )


def _encode_each(parts: tuple[Part, ...]) -> list[Any]:
    return [encode(part) for part in parts]


def _decode_each(data: list[Any]) -> list[Any]:
    return [_decode(part) for part in data]


_REQUIRED = object()


class _Field(NamedTuple):
    attribute: str
    default: Any = _REQUIRED
    write: Callable[[Any], Any] = thaw
    read: Callable[[Any], Any] = refreeze


_PROVIDER = _Field("provider", EMPTY)
_TYPES: dict[str, tuple[type, dict[str, _Field]]] = {
    "message": (
        Message,
        {
            "role": _Field("role"),
            "parts": _Field("parts", write=_encode_each, read=_decode_each),
            "provider": _PROVIDER,
        },
    ),
    "text": (Text, {"text": _Field("text"), "provider": _PROVIDER}),
    "thought": (Thought, {"text": _Field("text"), "provider": _PROVIDER}),
    "media": (
        Media,
        {
            "mime_type": _Field("mime_type"),
            "base64": _Field(
                "data",
                b"",
                write=lambda data: b64encode(data).decode(),
                read=lambda text: b64decode(text, validate=True),
            ),
            "uri": _Field("uri", ""),
            "name": _Field("name", ""),
            "provider": _PROVIDER,
        },
    ),
    "opaque": (Opaque, {"provider": _Field("provider")}),
    "tool_call": (
        ToolCall,
        {
            "name": _Field("name"),
            "args": _Field("args", EMPTY),
            "id": _Field("id", ""),
            "malformed": _Field("malformed", None),
            "provider": _PROVIDER,
        },
    ),
    "tool_result": (
        ToolResult,
        {
            "value": _Field("value"),
            "name": _Field("name", ""),
            "call_id": _Field("call_id", ""),
            "is_error": _Field("is_error", False),
            "final": _Field("final", False),
            "ends_loop": _Field("ends_loop", False),
            "media": _Field("media", (), write=_encode_each, read=_decode_each),
            "provider": _PROVIDER,
        },
    ),
    "response": (
        ModelResponse,
        {
            "message": _Field("message", write=encode, read=_decode),
            "usage": _Field("usage", NO_USAGE, write=encode, read=_decode),
            "finish_reason": _Field("finish_reason", "stop"),
            "cached": _Field("cached", False),
            "model": _Field("model", ""),
        },
    ),
    "usage": (
        Usage,
        {
            "input_tokens": _Field("input_tokens", 0),
            "output_tokens": _Field("output_tokens", 0),
            "cached_tokens": _Field("cached_tokens", 0),
            "cache_write_tokens": _Field("cache_write_tokens", 0),
        },
    ),
}
