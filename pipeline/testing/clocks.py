"""A clock that a test moves, so that it need not sleep."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from math import ceil, inf

from pipeline.values.clock import CLOCK, now


class Clock:
    """Stands still until it is advanced."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __call__(self) -> float:
        return self._seconds

    @property
    def now(self) -> datetime:
        """What `ctx.now` gives."""
        return datetime.fromtimestamp(self._seconds, UTC)

    def advance(self, seconds: float | timedelta) -> None:
        """Let that much time pass."""
        step = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not isinstance(step, int | float) or not 0 <= step < inf:
            raise ValueError("A clock advances by a number of seconds, 0 or more, or a timedelta.")
        self._seconds += step


@contextmanager
def clock(start: datetime | None = None) -> Iterator[Clock]:
    """Put limits, caches, breakers, pauses and `ctx.now` on a clock that the test moves.

        with clock() as time:
            time.advance(60)

    It holds for runs and probes that are started inside the block. It starts at the present, or
    at `start`, which is taken for UTC if it has no time zone.
    """
    if not isinstance(start, datetime | None):
        raise TypeError("`start` must be a datetime.")
    # A whole second, so that sums of steps come out exact.
    seconds = start.replace(tzinfo=start.tzinfo or UTC).timestamp() if start else ceil(now())
    token = CLOCK.set(moved := Clock(seconds))
    try:
        yield moved
    finally:
        CLOCK.reset(token)
