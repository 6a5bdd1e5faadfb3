"""A request as a cassette holds it: what determines the answer, readable, and with no keys."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import unified_diff
from functools import reduce
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

from middlewares._parts.digest import digest
from pipeline import Media, Message, ModelRequest, Opaque, Part, codec, incremental

_SECRET = re.compile(
    r"(headers|extra_query|key|key_?string|authorization|secret|password|token)$", re.I
)
_INCIDENTAL = {"id", "call_id", "provider"}  # They differ from run to run.
_DIFF_LINES, _DIFF_WIDTH = 40, 160


class Asked(NamedTuple):
    """A request's JSON, and a key that equal ones share."""

    key: str
    data: dict[str, Any]


def asked(request: ModelRequest) -> Asked:
    """A live request."""
    fields = {
        "model": request.model,
        "instructions": request.instructions,
        "tools": [
            {"name": tool.name, "description": tool.description, "schema": tool.schema}
            for tool in request.tools
        ],
        "output_schema": request.output_schema,
        "settings": _without_secrets(request.settings),
        "provider_tools": _without_secrets(request.provider_tools),
    }
    return _keyed({name: it for name, it in fields.items() if it}, _history(request.messages))


def stored(data: dict[str, Any]) -> Asked:
    """A request from a file."""
    fields = {name: it for name, it in data.items() if name != "messages"}
    return _keyed(fields, reduce(_extended, data["messages"], _START))


def difference(wanted: Asked, recorded: Iterable[Asked]) -> str:
    """How a request differs from the one most like it."""
    lines = list(_lines("", wanted.data))
    own = set(lines)
    others = (list(_lines("", it.data)) for it in recorded)
    closest = min(others, key=lambda other: len(own.symmetric_difference(other)), default=[])
    diff = unified_diff(closest, lines, "closest recorded", "this request", n=1, lineterm="")
    return "\n".join(islice(diff, _DIFF_LINES))


_History = tuple[str, tuple[Any, ...]]
_START: _History = "", ()


def _keyed(fields: dict[str, Any], history: _History) -> Asked:
    return Asked(digest(fields, history[0]), {**fields, "messages": history[1]})


def _extended(history: _History, message: Any) -> _History:
    return digest(history[0], message), (*history[1], message)


def _message(message: Message) -> dict[str, Any]:
    return {message.role: [_part(part) for part in message.parts]}


def _part(part: Part) -> Any:
    if isinstance(part, str):
        return str(part)
    if isinstance(part, Media):
        content = sha256(part.data + ascii(part.uri).encode()).hexdigest()  # A URL may be signed.
        return {"type": "media", "mime_type": part.mime_type, "name": part.name, "sha256": content}
    if isinstance(part, Opaque):
        return {"type": "opaque", "sha256": digest(part.provider)}
    return {name: it for name, it in codec.encode(part).items() if name not in _INCIDENTAL}


_history = incremental(lambda history, message: _extended(history, _message(message)), _START)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: "[left out]" if _SECRET.search(name) else _without_secrets(it)
            for name, it in value.items()
        }
    return [_without_secrets(it) for it in value] if isinstance(value, list) else value


def _lines(path: str, value: Any) -> Iterator[str]:
    """Each leaf with its path. Long text takes several lines, so that a late change shows."""
    if value and isinstance(value, dict):
        for name in sorted(value):
            yield from _lines(f"{path}.{name}" if path else name, value[name])
    elif value and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _lines(f"{path}[{index}]", item)
    else:
        text = json.dumps(value, ensure_ascii=False)
        for start in range(0, len(text), _DIFF_WIDTH):
            yield f"{path}: {text[start : start + _DIFF_WIDTH]}"
