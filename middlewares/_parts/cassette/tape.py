"""A cassette's file: indented JSON, with a version and the calls in order."""

import json
import threading
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from middlewares._parts.cassette.requests import Asked, stored
from pipeline import Blocked, ModelResponse, StoreError, codec


class Call(NamedTuple):
    """A request, its answer, and the chunks that the answer came in, if it was streamed."""

    request: Asked
    answer: ModelResponse | Blocked
    chunks: list[str]


def read(path: Path) -> list[Call]:
    """The calls in a file."""
    try:
        data = json.loads(path.read_bytes())
        if data["cassette"] > codec.VERSION:
            raise StoreError(f"{path} was recorded by a newer hookstack. Upgrade to replay it.")
        return [_call(entry) for entry in data["calls"]]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise StoreError(
            f"{path} is damaged, or is not a cassette ({type(error).__name__}). Delete it to "
            "record again, or give another path."
        ) from None


class Recorder:
    """Writes the file anew after each call, so that it is whole whenever the program stops."""

    def __init__(self, path: Path) -> None:
        self._path, self._entries, self._lock = path, list[bytes](), threading.Lock()

    def add(self, call: Call) -> None:
        """Record a call. This blocks."""
        text = json.dumps(_entry(call), indent=2, ensure_ascii=False)
        with self._lock:
            self._entries.append(text.encode(errors="backslashreplace"))
            draft = self._path.with_name(f".{uuid4().hex}.tmp")
            try:
                draft.parent.mkdir(parents=True, exist_ok=True)
                calls = b",\n".join(self._entries)
                draft.write_bytes(b'{"cassette": %d, "calls": [\n%s\n]}\n' % (codec.VERSION, calls))
                draft.replace(self._path)
            except OSError as error:
                raise StoreError(f"{self._path} could not be written: {error.strerror}.") from error


def _entry(call: Call) -> dict[str, Any]:
    entry: dict[str, Any] = {"request": call.request.data}
    if isinstance(call.answer, Blocked):
        return entry | {"blocked": {"message": call.answer.message, "reason": call.answer.reason}}
    entry["response"] = codec.encode(call.answer)
    return entry | {"chunks": call.chunks} if call.chunks else entry


def _call(entry: dict[str, Any]) -> Call:
    request = stored(entry["request"])
    if "blocked" in entry:
        return Call(request, Blocked(**entry["blocked"]), [])
    response, chunks = codec.decode(entry["response"]), entry.get("chunks", [])
    # Someone may have edited the text and not the chunks.
    return Call(request, response, chunks if response.text.startswith("".join(chunks)) else [])
