"""The event loop for callers that have none."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from selectors import DefaultSelector
from typing import Any, TypeVar

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run on one lasting background loop, which works in Jupyter and keeps connections alive."""
    with _starting:
        loop = _background_loop()
    if asyncio._get_running_loop() is loop:
        coroutine.close()
        raise RuntimeError("A blocking call inside a blocking run would hang. Use the async form.")
    # `run_coroutine_threadsafe` would do this through two more futures, at twice the cost.
    tasks: list[asyncio.Task[T]] = []
    ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(ended.put)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.get()
    except BaseException:  # Ctrl-C stops the run too.
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        raise
    if task.cancelled():  # Not asyncio's own error, which a caller's task would take for its own.
        raise CancelledError
    return task.result()


class _Selector(DefaultSelector):
    """Sleeps on a queue while it has no socket to watch but the loop's own.

    To be woken through that socket takes system calls, and at each the two threads trade the GIL.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bell, self.has_sockets = SimpleQueue[None](), False

    def select(self, timeout: float | None = None) -> Any:
        self.has_sockets = len(self.get_map()) > 1  # First, so that no ring falls between the two.
        if not self.bell.empty() or not (self.has_sockets or timeout == 0):
            with suppress(Empty):
                self.bell.get(timeout=timeout)
            timeout = 0
        return super().select(timeout) if self.has_sockets else []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._sleeper = _Selector()
        super().__init__(self._sleeper)

    def _write_to_self(self) -> None:
        self._sleeper.bell.put(None)
        if self._sleeper.has_sockets:
            super()._write_to_self()  # type: ignore[misc]


_starting = threading.Lock()


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    if type(loop) is asyncio.SelectorEventLoop:  # Windows' and uvloop's have ways of their own.
        loop.close()
        loop = _Loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # The run that raised it passes it on.
                loop.run_forever()

    threading.Thread(target=serve, name="hookstack-loop", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background_loop.cache_clear)
