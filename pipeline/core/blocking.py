"""Lets plain `def` code take part: a context that blocks, tools on a thread, callers on a loop."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from inspect import isawaitable, iscoroutinefunction
from typing import Any, TypeVar

from pipeline.core.context import Context

T = TypeVar("T")
MAX_TOOL_THREADS = 64
# A tool may block on a run of its own, whose tools must not wait for that tool's thread.
_nesting = ContextVar("hookstack_thread_nesting", default=0)


def is_async(fn: object) -> bool:
    """Whether calling this function or object gives a coroutine."""
    return iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)


async def resolved(value: T | Awaitable[T]) -> T:
    """What a function gave, whether it was sync or async."""
    return await value if isawaitable(value) else value


class BlockingContext:
    """The `ctx` of a plain `def` layer or tool: the same members, with nothing to await."""

    __slots__ = ("_ctx", "_wait")

    def __init__(self, ctx: Context, wait: Callable[[Any], Any]) -> None:
        self._ctx = ctx
        self._wait = wait

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ctx, name)
        if not callable(getattr(Context, name, None)):
            return member

        def method(*args: Any, **kwargs: Any) -> Any:
            value = member(*args, **kwargs)
            value = self._wait(value) if isawaitable(value) else value
            return BlockingContext(value, self._wait) if isinstance(value, Context) else value

        return method

    def with_send(self, send: Callable[..., Any]) -> "BlockingContext":
        """As `Context.with_send`, for a `send` that is a plain function too."""
        from pipeline.core.bridge import on_greenlet

        wrapped = self._ctx.with_send(lambda chunk: on_greenlet(send, chunk))
        return BlockingContext(wrapped, self._wait)


async def on_thread(fn: Callable[[BlockingContext], Any], ctx: Context) -> Any:
    """Call `fn` off the event loop. Cancelling stops the wait, but cannot stop the thread."""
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

    threads = _threads(_nesting.get())
    return await resolved(await loop.run_in_executor(threads, copy_context().run, call))


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run on one lasting background loop, which works in Jupyter and keeps connections alive."""
    with _starting:
        loop = _background_loop()
    if asyncio._get_running_loop() is loop:
        coroutine.close()
        raise RuntimeError("A blocking call inside a blocking run would hang. Use the async form.")
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # Ctrl-C stops the run too.


_starting = threading.Lock()


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # The run that raised it passes it on.
                loop.run_forever()

    threading.Thread(target=serve, name="hookstack-loop", daemon=True).start()
    return loop


@cache
def _threads(nesting: int) -> futures.Executor:
    # The loop's own pool is sized for CPU work, and would queue tools that only wait.
    return futures.ThreadPoolExecutor(MAX_TOOL_THREADS, "hookstack-tool")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background_loop.cache_clear)
    os.register_at_fork(after_in_child=_threads.cache_clear)
