"""Turns a run that emits events into an iterator of them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any

from pipeline.core.layer import Outcome
from pipeline.values.events import Done, Event, ToolStarted
from pipeline.values.messages import TextChunk
from pipeline.values.payloads import Reply

Emit = Callable[[Event], Awaitable[None] | None]  # It gives something to await if it must wait.
MAX_AHEAD = 256  # Chunks that a run may send before its reader has taken them.


async def events(
    run: Callable[[Emit], Coroutine[Any, Any, Outcome[Reply]]],
) -> AsyncGenerator[Event, None]:
    """The run's events, then `Done`. Closing this cancels the run, and waits for it to clean up."""
    unread: deque[Event] = deque()
    filled, drained = asyncio.Event(), asyncio.Event()
    ahead = 1  # It grows, so that the first chunk is prompt and later ones share a task switch.
    closed = False

    async def reader_caught_up() -> None:
        if not closed:
            drained.clear()
            await drained.wait()

    async def emit_when_caught_up(event: Event) -> None:
        await reader_caught_up()
        filled.set()
        unread.append(event)

    def emit(event: Event) -> Awaitable[None] | None:
        if not unread:
            filled.set()
        elif type(event) is ToolStarted:
            return emit_when_caught_up(event)  # A reader who has left must not set off a tool.
        unread.append(event)
        return reader_caught_up() if len(unread) >= ahead and type(event) is TextChunk else None

    task = asyncio.create_task(run(emit))
    task.add_done_callback(lambda _: filled.set())
    try:
        while unread or not task.done():
            await filled.wait()
            while unread:
                yield unread.popleft()
            ahead = min(2 * ahead, MAX_AHEAD)
            filled.clear()
            drained.set()
        yield Done(task.result())
    finally:
        closed = True
        if task.cancel():
            await asyncio.wait([task])
