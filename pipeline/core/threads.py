"""Runs sync tools and models off the event loop.

Each function has threads of its own, so one that hangs holds up no other. They are daemons, so it
does not keep the process from ending either. No executor in the standard library does both.
"""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import Any

from attrs import Factory, define

from pipeline.core.blocking import BlockingContext, resolved
from pipeline.core.context import Context

MAX_THREADS = 64  # For each function.
IDLE_SECONDS = 60
# A tool may block on a run of its own, whose tools must not wait for that tool's thread.
_nesting = ContextVar("hookstack_thread_nesting", default=0)


class AllStuck(RuntimeError):
    """Every thread of a function is still in a call that nobody waits for any more."""


@define(eq=False)
class _Job:
    work: Callable[[], Any]
    lane: Hashable
    answer: asyncio.Future[Any]
    started: bool = False
    abandoned: bool = False

    def end(self, value: object, error: BaseException | None) -> None:
        def answer() -> None:
            if self.answer.cancelled():
                return
            if error is None:
                self.answer.set_result(value)
            else:
                self.answer.set_exception(error)

        with suppress(RuntimeError):  # The loop has closed.
            self.answer.get_loop().call_soon_threadsafe(answer)


@define
class _Lane:
    running: set[_Job] = Factory(set)
    waiting: deque[_Job] = Factory(deque)

    @property
    def stuck(self) -> bool:
        return len(self.running) == MAX_THREADS and all(job.abandoned for job in self.running)


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes: dict[Hashable, _Lane] = {}
        self._ready: SimpleQueue[_Job] = SimpleQueue()
        self._idle = 0

    def submit(self, job: _Job) -> None:
        with self._lock:
            lane = self._lanes.setdefault(job.lane, _Lane())
            lane.waiting.append(job)
            self._advance(lane)

    def abandon(self, job: _Job) -> None:
        with self._lock:
            job.abandoned = True
            if lane := self._lanes.get(job.lane):
                self._advance(lane)

    def _advance(self, lane: _Lane) -> None:
        while lane.waiting and len(lane.running) < MAX_THREADS:
            lane.running.add(job := lane.waiting.popleft())
            self._ready.put(job)
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._serve, name="hookstack-tool", daemon=True).start()
        while lane.waiting and lane.stuck:
            stuck = AllStuck(f"{MAX_THREADS} earlier calls have not returned.")
            lane.waiting.popleft().end(None, stuck)

    def _serve(self) -> None:
        while True:
            with suppress(Empty):
                self._run(self._ready.get(timeout=IDLE_SECONDS))
                continue
            with self._lock:
                if self._idle:  # Otherwise a job has just been counted on this thread.
                    self._idle -= 1
                    return

    def _run(self, job: _Job) -> None:
        value = error = None
        with self._lock:
            job.started = not (job.abandoned or job.answer.cancelled())
        if job.started:
            try:
                value = job.work()
            except BaseException as raised:
                error = raised
        with self._lock:
            self._idle += 1
            (lane := self._lanes[job.lane]).running.remove(job)
            self._advance(lane)
            if not lane.running:
                del self._lanes[job.lane]
        job.end(value, error)  # Last, so that the loop does not wake only to wait for this thread.


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


async def on_thread(
    fn: Callable[[BlockingContext], Any], ctx: Context, owner: object = None
) -> Any:
    """Call `fn` on one of the threads of `owner`, which is the user's function behind it.

    Cancelling stops the wait, but cannot stop the thread.
    """
    loop = asyncio.get_running_loop()

    def wait(coroutine: Coroutine[Any, Any, Any]) -> Any:
        if asyncio._get_running_loop() is loop:
            return coroutine
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    def call() -> Any:
        _nesting.set(_nesting.get() + 1)
        try:
            return fn(BlockingContext(ctx, wait))
        except (StopIteration, SystemExit) as error:  # Either would break the event loop.
            raise RuntimeError(f"The function raised {type(error).__name__}.") from error

    variables = copy_context()
    lane = ctx.site.subject if owner is None else id(owner)
    job = _Job(lambda: variables.run(call), (lane, _nesting.get()), loop.create_future())
    _pool.submit(job)
    try:
        return await resolved(await job.answer)
    except asyncio.CancelledError:
        _pool.abandon(job)
        if not job.started:
            ctx.site.started = False
        raise
