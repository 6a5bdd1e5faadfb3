"""Turns a run that emits events into an iterator of them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from pipeline.agents.turn import Emit
from pipeline.events import Done, Event, TextChunk, ToolStarted
from pipeline.layer import Outcome
from pipeline.payloads import Reply

MAX_AHEAD = 64  # Chunks that a run may send before its reader has taken them.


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

    async def emit(event: Event) -> None:
        if type(event) is ToolStarted and unread:
            await reader_caught_up()  # A reader who has left must not set off a tool.
        if not unread:
            filled.set()
        unread.append(event)
        if len(unread) >= ahead and type(event) is TextChunk:
            await reader_caught_up()

    task = asyncio.create_task(run(emit))
    task.add_done_callback(lambda _: filled.set())
    try:
        while unread or not task.done():
            await filled.wait()
            while unread:
                yield unread.popleft()
                ahead += ahead < MAX_AHEAD
            filled.clear()
            drained.set()
        yield Done(task.result())
    finally:
        closed = True
        if task.cancel():
            await asyncio.wait([task])
