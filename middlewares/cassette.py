"""Record real model calls once, and replay them offline."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from os import PathLike
from pathlib import Path
from typing import Literal, TypeAlias

from attrs import evolve
from returns.result import Failure, Success

from middlewares._parts.cassette.requests import asked, difference
from middlewares._parts.cassette.tape import Call, Recorder, read
from middlewares._parts.options import (
    check_choice,
)
from pipeline import (
    Blocked,
    Context,
    Layer,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    Outcome,
    TextChunk,
    Usage,
    describe,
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
        path: The JSON file. It holds prompts and answers as they are, but no keys.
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
        },
    )(streaming(_replaying(file) if mode == "replay" else _recording(file)))


def _recording(file: Path) -> _Layer:
    recorder = Recorder(file)

    async def record(ctx: Context, request: ModelRequest, next: Model) -> Outcome[ModelResponse]:
        chunks: list[str] = []

        async def note(chunk: TextChunk) -> None:
            chunks.append(chunk.text)
            await ctx.send(chunk)

        result = await next(ctx.with_send(note), request)
        match result:
            case Success(ModelResponse() as answer) | Failure(Blocked() as answer):
                await asyncio.to_thread(recorder.add, Call(asked(request), answer, chunks))
        return result

    return record


def _replaying(file: Path) -> _Layer:
    calls: dict[str, deque[Call]] = {}
    for call in read(file):
        calls.setdefault(call.request.key, deque()).append(call)

    async def replay(ctx: Context, request: ModelRequest, next: Model) -> Outcome[ModelResponse]:
        wanted = asked(request)
        if not (same := calls.get(wanted.key)):
            diff = difference(wanted, [it[0].request for it in calls.values()])
            message = f"{file} has no such request. Delete the file to record again.\n{diff}"
            return Failure(ModelError(message))
        _, answer, chunks = same[0]
        same.rotate(-1)  # A repeated request gets its answers in the order that they came.
        if isinstance(answer, Blocked):
            return Failure(evolve(answer))
        for chunk in chunks:
            await ctx.send(TextChunk(chunk))
        return Success(evolve(answer, usage=Usage(), cached=True))

    return replay
