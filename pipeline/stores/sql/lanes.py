"""Blocking work, done in order and off the event loop, with a bound on every wait for it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

LIMIT = 60.0  # Seconds that a caller waits for any piece of work, its time in the queue included.
GRACE = 0.5  # How far a lane may be behind for a cancelled task to wait for it.


class Lane:
    """A thread that belongs to no event loop, so it serves any, and that never blocks exit.

    Work runs to its end even if its caller is cancelled, or has stopped waiting. So no
    transaction is left open, and a session's writes land before its lock goes.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._asked_at: deque[float] = deque()  # Of each job that is not yet done.
        self._guard = threading.RLock()  # A finalizer may submit work at any point.
        self._running = False

    @property
    def idle(self) -> bool:
        """Whether all that was asked is done."""
        return not self._asked_at

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Do work after all that was asked before."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        context = copy_context()

        def job() -> None:
            try:
                result = context.run(work)
            except BaseException as error:
                self._asked_at.popleft()
                future.set_exception(error)
            else:
                self._asked_at.popleft()
                future.set_result(result)

        with self._guard:
            self._asked_at.append(monotonic())
            self._jobs.put(job)
            starting, self._running = not self._running, True
        if starting:
            try:
                threading.Thread(target=self._serve, name="hookstack-store", daemon=True).start()
            except RuntimeError:  # The interpreter is exiting, and starts no more threads.
                self.stop()
                self._serve()
        return future

    async def wait(self, future: Future[T], *, briefly: bool = False) -> T:
        """The work's result, or `TimeoutError`. A cancelled task gets its cancellation instead."""
        task = asyncio.current_task()
        cancelled = task is not None and task.cancelling() > 0
        limit = LIMIT
        if cancelled or briefly:
            # Counted from the oldest job, so that several steps of cleaning up share one wait.
            limit = min(self._asked_at.copy(), default=monotonic()) + GRACE - monotonic()
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        def tell(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(wake)

        future.add_done_callback(tell)
        timer = loop.call_later(limit, wake)
        try:
            await woken
        finally:
            timer.cancel()
        if future.done():
            return future.result()
        raise asyncio.CancelledError if cancelled else TimeoutError

    def stop(self) -> None:
        """End the thread once it has nothing to do. More work starts another."""
        self._jobs.put(None)

    def _serve(self) -> None:
        stopping = False
        while True:
            job = self._jobs.get()
            if job:
                job()
            stopping, job = stopping or not job, None  # A finished job must not keep its store.
            if stopping:
                with self._guard:
                    if self._jobs.empty():
                        self._running = False
                        return
