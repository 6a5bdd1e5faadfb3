"""Record real model calls once, and replay them offline."""

import asyncio
import json
import re
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from difflib import unified_diff
from functools import reduce
from hashlib import sha256
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias
from uuid import uuid4

from attrs import evolve
from returns.result import Failure, Success

from middlewares._parts.digest import digest
from middlewares._parts.options import check_choice
from pipeline import (
    Blocked,
    Context,
    Layer,
    Media,
    Message,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    Opaque,
    Outcome,
    Part,
    StoreError,
    TextChunk,
    ToolResult,
    Usage,
    codec,
    describe,
    incremental,
    streaming,
)

__all__ = ["cassette"]

_Layer: TypeAlias = Callable[[Context, ModelRequest, Model], Awaitable[Outcome[ModelResponse]]]


def cassette(
    path: str | PathLike[str], *, mode: Literal["auto", "record", "replay"] = "auto"
) -> Layer[ModelRequest, ModelResponse]:
    """Replay the model calls in a file or, if there is no file yet, record them to it.

    A replay never calls `next`. A request that was not recorded is a `ModelError` that shows how
    it differs from the closest one. Answers and blocks are recorded; other failures are not.

    Args:
        path: The JSON file. It holds prompts and answers, but no keys and nothing that is redacted.
        mode: "record" replaces the file. "replay" refuses to start without it, which suits CI.
    """
    check_choice(["auto", "record", "replay"], mode=mode)
    file = Path(path).expanduser().absolute()
    if file.is_dir():
        raise ValueError(f"{file} is a folder. Name a file, such as 'calls.json'.")
    if mode == "auto":
        mode = "replay" if file.exists() and file.stat().st_size else "record"
    if mode == "replay" and not file.exists():
        raise FileNotFoundError(f"There is no cassette at {file}. Make it with mode='record'.")
    return describe(
        "cassette",
        {"path": str(path), "mode": mode},
        points=["model"],
        inside={
            "policy": "a replayed answer would be given without that check",
            "mask": "the file would hold the values that mask hides",
            "redact": "the file would hold the values that redact removes",
        },
    )(streaming(_replaying(file) if mode == "replay" else _recording(file)))


def _recording(file: Path) -> _Layer:
    recorder = _Recorder(file)

    async def record(ctx: Context, request: ModelRequest, next: Model) -> Outcome[ModelResponse]:
        if ctx.rehearsal:
            return await next(ctx, request)
        chunks: list[str] = []

        async def note(chunk: TextChunk) -> None:
            chunks.append(chunk.text)
            await ctx.send(chunk)

        result = await next(ctx.with_send(note), request)
        entry: dict[str, Any] = {"request": _asked(_redacted(ctx, request)).data}
        match result:
            case Success(ModelResponse() as answer):
                kept = evolve(answer, message=ctx.redacted(answer.message))
                entry["response"] = codec.encode(kept)
                entry |= {"chunks": chunks} if chunks and kept.text == answer.text else {}
            case Failure(Blocked() as block):
                fields = {"message": block.message, "reason": block.reason}
                entry["blocked"] = {name: _clean(ctx, text) for name, text in fields.items()}
            case _:
                return result
        await asyncio.to_thread(recorder.add, entry)
        return result

    return record


def _replaying(file: Path) -> _Layer:
    recorded, agrees = _read(file)
    calls: defaultdict[str, defaultdict[str, deque[_Call]]] = defaultdict(
        lambda: defaultdict(deque)
    )
    for call in recorded:
        calls[call.request.key][call.request.guidance].append(call)

    def answers(wanted: _Asked) -> deque[_Call] | None:
        alike: Mapping[str, deque[_Call]] = calls.get(wanted.key, {})
        fitting = (same for guidance, same in alike.items() if agrees(guidance, wanted.guidance))
        return alike.get(wanted.guidance) or next(fitting, None)

    async def replay(ctx: Context, request: ModelRequest, next: Model) -> Outcome[ModelResponse]:
        wanted = _asked(_redacted(ctx, request))
        same = answers(wanted) or answers(_asked(request))  # The file may predate the redactor.
        if not same:
            diff = _difference(wanted, [call.request for call in recorded])
            message = f"{file} has no such request. Delete the file to record again.\n{diff}"
            return Failure(ModelError(message))
        _, answer, chunks = same[0]
        if not ctx.rehearsal:
            same.rotate(-1)  # A repeated request gets its answers in the order that they came.
        if isinstance(answer, Blocked):
            return Failure(evolve(answer))
        for chunk in chunks:
            await ctx.send(TextChunk(chunk))
        return Success(evolve(answer, usage=Usage(), cached=True))

    return replay


def _redacted(ctx: Context, request: ModelRequest) -> ModelRequest:
    messages = map(ctx.redacted, request.messages)
    return evolve(request, messages=messages, instructions=_clean(ctx, request.instructions))


def _clean(ctx: Context, text: str) -> str:
    return ctx.redacted(Message.model(text)).text


# A request as a file holds it: what determines the answer, readable, and with no keys.

_SECRET = re.compile(
    r"(headers|extra_query|key|key_?string|authorization|secret|password|token)$", re.I
)
_INCIDENTAL = {"id", "call_id", "provider"}  # They differ from run to run.
_DIFF_LINES, _DIFF_WIDTH = 40, 160

_History: TypeAlias = tuple[str, tuple[Any, ...]]
_START: _History = "", ()


class _Asked(NamedTuple):
    """A request's JSON. `guidance` is its tools' descriptions, and `key` stands for the rest."""

    key: str
    guidance: str
    data: dict[str, Any]


def _asked(request: ModelRequest) -> _Asked:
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
    given = {name: value for name, value in fields.items() if value}
    return _keyed(given, _history(request.messages))


def _keyed(fields: dict[str, Any], history: _History) -> _Asked:
    descriptions: list[str] = []

    def undescribed(value: Any) -> Any:
        if isinstance(value, dict):
            value = dict(sorted(value.items()))
            if isinstance(value.get("description"), str):
                descriptions.append(value.pop("description"))
            return {name: undescribed(item) for name, item in value.items()}
        return [undescribed(item) for item in value] if isinstance(value, list) else value

    key = digest(fields | {"tools": undescribed(fields.get("tools"))}, history[0])
    return _Asked(key, "\n".join(descriptions), {**fields, "messages": history[1]})


def _extended(history: _History, message: Any) -> _History:
    return digest(history[0], message), (*history[1], message)


def _part(part: Part) -> Any:
    if isinstance(part, str):
        return str(part)
    if isinstance(part, Media):
        content = sha256(part.data + ascii(part.uri).encode()).hexdigest()  # A URL may be signed.
        return {"type": "media", "mime_type": part.mime_type, "name": part.name, "sha256": content}
    if isinstance(part, Opaque):
        return {"type": "opaque", "sha256": digest(part.provider)}
    if isinstance(part, ToolResult) and part.media:
        return _part(evolve(part, media=())) | {"media": [*map(_part, part.media)]}
    return {name: value for name, value in codec.encode(part).items() if name not in _INCIDENTAL}


_history = incremental(
    lambda history, message: _extended(history, {message.role: [*map(_part, message.parts)]}),
    _START,
)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: "[left out]" if _SECRET.search(name) else _without_secrets(item)
            for name, item in value.items()
        }
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value


def _difference(wanted: _Asked, recorded: Iterable[_Asked]) -> str:
    """How a request differs from the one most like it."""
    lines = list(_lines("", wanted.data))
    own = set(lines)
    others = (list(_lines("", request.data)) for request in recorded)
    closest = min(others, key=lambda other: len(own.symmetric_difference(other)), default=[])
    diff = unified_diff(closest, lines, "closest recorded", "this request", n=1, lineterm="")
    return "\n".join(islice(diff, _DIFF_LINES))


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


# The file: indented JSON, with a version and the calls in order.

_LAYOUT = b'{"cassette": %d, "descriptions": "whole", "calls": [\n%s\n]}\n'


class _Call(NamedTuple):
    """A request, its answer, and the chunks that the answer came in, if it was streamed."""

    request: _Asked
    answer: ModelResponse | Blocked
    chunks: list[str]


def _read(path: Path) -> tuple[list[_Call], Callable[[str, str], bool]]:
    """The calls in a file, and whether guidance that it records agrees with a live request's."""
    try:
        data = json.loads(path.read_bytes())
        if data["cassette"] > codec.VERSION:
            raise StoreError(f"{path} was recorded by a newer hookstack. Upgrade to replay it.")
        return list(map(_call, data["calls"])), str.__eq__ if "descriptions" in data else _abridges
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise StoreError(
            f"{path} is damaged, or is not a cassette ({type(error).__name__}). Delete it to "
            "record again, or give another path."
        ) from None


def _abridges(recorded: str, live: str) -> bool:
    """Version 0.1 told a model only a part of what a tool's author wrote."""
    words = iter(live.split())
    return all(word in words for word in recorded.split())


def _call(entry: dict[str, Any]) -> _Call:
    fields = dict(entry["request"])
    history = reduce(_extended, fields.pop("messages"), _START)
    request = _keyed(fields, history)
    if "blocked" in entry:
        return _Call(request, Blocked(**entry["blocked"]), [])
    response, chunks = codec.decode(entry["response"]), entry.get("chunks", [])
    # Someone may have edited the text and not the chunks.
    return _Call(request, response, chunks if response.text.startswith("".join(chunks)) else [])


class _Recorder:
    """Writes the file anew after each call, so that it is whole whenever the program stops."""

    def __init__(self, path: Path) -> None:
        self._path, self._entries, self._lock = path, list[bytes](), threading.Lock()

    def add(self, entry: dict[str, Any]) -> None:
        """Record a call. This blocks."""
        text = json.dumps(entry, indent=2, ensure_ascii=False)
        with self._lock:
            self._entries.append(text.encode(errors="backslashreplace"))
            draft = self._path.with_name(f".{uuid4().hex}.tmp")
            try:
                draft.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(_LAYOUT % (codec.VERSION, b",\n".join(self._entries)))
                draft.replace(self._path)
            except OSError as error:
                raise StoreError(f"{self._path} could not be written: {error.strerror}.") from error
