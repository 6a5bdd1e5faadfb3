"""What rows hold: digests to find them by, and versioned JSON.

Digests compare exactly on any database, whatever the length and the characters of the ids. The ids
themselves are in the JSON, which is kept as bytes for the same reason.
"""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

from pipeline import codec
from pipeline.stores.base import Pause, RefusedTurn, Step, Transfer
from pipeline.values.failures import StoreError
from pipeline.values.frozen import refreeze
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Approve, Decided, Edit, Pending, Reject
from pipeline.values.storage import SessionKey

T = TypeVar("T")


class Status(NamedTuple):
    """Who takes a session's next turn, and what it waits for."""

    agent: str
    pause: Pause | None


class Entry(NamedTuple):
    """One key of state."""

    key: str
    value: Any


class Label(NamedTuple):
    """All of an artifact but its data."""

    name: str
    mime_type: str
    metadata: Mapping[str, Any]
    is_text: bool


# These names are the stored format, so they stay as they are if an attribute is renamed.
_RECORDS: dict[str, tuple[type, str]] = {
    "ids": (SessionKey, "app user_id session_id"),
    "status": (Status, "agent pause"),
    "entry": (Entry, "key value"),
    "label": (Label, "name mime_type metadata is_text"),
    "step": (Step, "path value audience"),
    "refused": (RefusedTurn, "position messages"),
    "transfer": (Transfer, "target messages"),
    "pause": (Pause, "message invocation_id agent waiting verdicts saved"),
    "pending": (Pending, "id call reason credential agent_name user_id session_id expires_at"),
    "verdict": (Decided, "decision call"),
    "approve": (Approve, "by"),
    "reject": (Reject, "reason by"),
    "edit": (Edit, "args by"),
}
_BY_TYPE = {kind: (name, fields.split()) for name, (kind, fields) in _RECORDS.items()}


def digest(*names: str) -> str:
    """The key of whatever these names pick out together."""
    spelled = json.dumps(names, ensure_ascii=False).encode("utf-8", "surrogatepass")
    return sha256(spelled).hexdigest()[:32]


def pack(value: Any) -> bytes:
    """A message or a record, as it is kept in a row."""
    try:
        return codec.pack(_write(value))
    except (ValueError, TypeError, RecursionError) as error:
        raise StoreError(
            f"A value cannot be written as JSON ({type(error).__name__}), so it was not stored. "
            "Keep very long numbers and very deep data as text."
        ) from None


def unpack(kind: type[T], body: bytes) -> T:
    """The value that `pack` was given. A newer format, or damage, raises `StoreError`."""
    with codec.reading():
        if not isinstance(value := _read(codec.unpack(body)), kind):
            raise TypeError
        return value


def _write(value: Any) -> Any:
    if isinstance(value, Message | ToolCall | ToolResult):
        return codec.encode(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if record := next(filter(None, map(_BY_TYPE.get, type(value).__mro__)), None):
        name, fields = record
        return {"type": name, **{key: _write(getattr(value, key)) for key in fields}}
    if isinstance(value, tuple):
        return [_write(item) for item in value]
    if type(value) is dict:  # Its keys are paths, which a JSON object could not have.
        return {"type": "pairs", "value": _write(tuple(value.items()))}
    return {"type": "json", "value": value}


def _read(data: Any) -> Any:
    match data:
        case {"type": "json"}:
            return refreeze(data["value"])
        case {"type": "pairs"}:
            return dict(_read(data["value"]))
        case {"type": name} if name in _RECORDS:
            kind, fields = _RECORDS[name]
            return kind(**{key: _read(data[key]) for key in fields.split() if key in data})
        case dict():
            return codec.decode(data)
        case list():
            return tuple(_read(item) for item in data)
    return data
