"""Runs a plain `def` layer in its caller's task, on a greenlet that waits where it would await."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

from greenlet import getcurrent, greenlet

from pipeline.core.blocking import BlockingContext, resolved
from pipeline.core.context import Context

STALL = 0.001  # Seconds. A layer that takes longer has kept the loop from its timers.


class _Bridge(greenlet):
    pass


def _wait(coroutine: Coroutine[Any, Any, Any]) -> Any:
    current = getcurrent()
    if isinstance(current, _Bridge) and current.parent is not None:
        return current.parent.switch(coroutine)
    return coroutine  # A plain `def` handed us on to async code, which awaits for itself.


def blocking(ctx: Context) -> BlockingContext:
    """The context for a function that `on_greenlet` calls."""
    return BlockingContext(ctx, _wait)


async def on_greenlet(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` in this task, awaiting on its behalf whatever it blocks on."""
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


def bridged(layer: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """An async layer that runs a plain `def` one, whose `next` and `ctx` block."""

    def run(ctx: Context, payload: Any, next: Callable[..., Any]) -> Awaitable[Any]:
        def blocking_next(ctx: BlockingContext | Context, payload: Any) -> Any:
            return _wait(next(ctx._ctx if isinstance(ctx, BlockingContext) else ctx, payload))

        return on_greenlet(layer, blocking(ctx), payload, blocking_next)

    return run
