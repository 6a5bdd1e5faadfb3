"""The time, for all that expires. A test can put a clock of its own in its place."""

import time
from collections.abc import Callable
from contextvars import ContextVar

CLOCK: ContextVar[Callable[[], float]] = ContextVar("hookstack_clock", default=time.time)


def now() -> float:
    """Seconds since the epoch, by the clock of `ctx.now`."""
    return CLOCK.get()()
