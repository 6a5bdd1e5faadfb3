"""Lets plain `def` code take part: a context that blocks, and callers with no event loop.

A plain layer runs in its caller's task, on a greenlet that waits where it would await.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache, lru_cache, partial
from inspect import isawaitable, iscoroutinefunction
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from pipeline.core.context import Context
from pipeline.core.site import Redaction

T = TypeVar("T")
STALL = 0.001  # Seconds. A layer that takes longer has kept the loop from its timers.


def is_async(fn: object) -> bool:
    """Whether calling this function or object gives a coroutine."""
    return _is_coroutine_method(type(fn).__call__) or iscoroutinefunction(fn)


_is_coroutine_method = lru_cache(256)(iscoroutinefunction)  # A host asks for each of its calls.


async def resolved(value: T | Awaitable[T]) -> T:
    """What a function gave, whether it was sync or async."""
    return await value if isawaitable(value) else value


class _Bridge(greenlet):
    pass


def wait(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """In a function that `on_greenlet` called, block until the coroutine gives its value."""
    current = getcurrent()
    if isinstance(current, _Bridge) and current.parent is not None:
        return current.parent.switch(coroutine)
    return coroutine  # A plain `def` handed us on to async code, which awaits for itself.


async def on_greenlet(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` in this task, awaiting on its behalf whatever it passes to `wait`."""
    bridge = _Bridge(fn)
    bridge.gr_context = getcurrent().gr_context
    began, value = monotonic(), bridge.switch(*args)
    while not bridge.dead:
        try:
            if monotonic() - began > STALL:
                await asyncio.sleep(1e-9)  # So that a timeout that is due fires before a tool runs.
            outcome = await value
        except BaseException as error:
            if asyncio.iscoroutine(value):
                value.close()
            began, value = monotonic(), bridge.throw(error)
        else:
            began, value = monotonic(), bridge.switch(outcome)
    return await resolved(value)


class BlockingContext:
    """The `ctx` of a plain `def` layer or tool: the same members, with nothing to await."""

    __slots__ = ("awaiting", "wait")

    def __init__(self, ctx: Context, wait: Callable[[Any], Any] = wait) -> None:
        self.awaiting = ctx  # The context that async code would have been given.
        self.wait = wait

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.awaiting, name)
        if not callable(getattr(Context, name, None)):
            return member

        def method(*args: Any, **kwargs: Any) -> Any:
            value = member(*args, **kwargs)
            value = self.wait(value) if isawaitable(value) else value
            return BlockingContext(value, self.wait) if isinstance(value, Context) else value

        return method

    def with_send(self, send: Callable[..., Any]) -> "BlockingContext":
        """As `Context.with_send`, for a `send` that is a plain function too."""
        return BlockingContext(self.awaiting.with_send(partial(on_greenlet, send)), self.wait)

    def with_redaction(
        self, redaction: Redaction, send: Callable[..., Any] | None = None
    ) -> "BlockingContext":
        """As `Context.with_redaction`, likewise."""
        bridged = send and partial(on_greenlet, send)
        return BlockingContext(self.awaiting.with_redaction(redaction, bridged), self.wait)


def as_async(fn: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """A user's function of `(ctx, ...)`, to be awaited. A plain `def` gets a `ctx` that blocks."""
    if is_async(fn):
        return fn
    return lambda ctx, *args: on_greenlet(fn, BlockingContext(ctx), *args)


def bridged(layer: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """An async layer that runs a plain `def` one, whose `next` and `ctx` block."""

    def run(ctx: Context, payload: Any, next: Callable[..., Any]) -> Awaitable[Any]:
        def blocking_next(ctx: BlockingContext | Context, payload: Any) -> Any:
            return wait(next(ctx.awaiting if isinstance(ctx, BlockingContext) else ctx, payload))

        return on_greenlet(layer, BlockingContext(ctx), payload, blocking_next)

    return run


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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background_loop.cache_clear)
