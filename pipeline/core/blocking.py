"""Lets plain `def` code take part, with a `next` and a context that block.

A plain layer runs in its caller's task, on a greenlet that waits where it would await.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from inspect import isawaitable, iscoroutinefunction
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
