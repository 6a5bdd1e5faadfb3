"""What a call sends, as the iterator that a host hands out."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing
from typing import Any, TypeAlias, TypeVar

from pipeline import Done, TextChunk, ToolStarted, resolved
from pipeline.runtime import events, run_blocking

T = TypeVar("T")

# It takes a `TextChunk`, one of the host's own items, or `ToolStarted` to wait for the reader.
Emit: TypeAlias = Callable[[Any], Awaitable[None]]


async def relayed(
    run: Callable[[Emit], Coroutine[Any, Any, Any]], write: Callable[[TextChunk], T]
) -> AsyncGenerator[T, None]:
    """What `run` emits, with each chunk in the host's form. Closing this cancels `run`."""
    stream: AsyncGenerator[Any, None] = events(lambda emit: run(lambda item: resolved(emit(item))))
    async with aclosing(stream):
        async for event in stream:
            if not isinstance(event, Done | ToolStarted):
                yield write(event) if isinstance(event, TextChunk) else event


def blocking(stream: Any) -> Iterator[Any]:
    """An async generator's items, for a caller with no event loop."""
    try:
        while True:
            yield run_blocking(resolved(anext(stream)))
    except StopAsyncIteration:
        return
    finally:
        if not sys.is_finalizing():  # By then the loop's thread is gone.
            run_blocking(resolved(stream.aclose()))
