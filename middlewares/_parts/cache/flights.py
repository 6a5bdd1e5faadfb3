"""Lets identical calls wait for the first, on whichever event loop each one is."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Generic, TypeVar

from middlewares._parts.cache.keys import Key
from pipeline import Context, TextChunk

T = TypeVar("T")

# One follower replaces a leader that has taken this long, or waited this long for its own reader.
PATIENCE, READER_PATIENCE = 30.0, 0.5  # Seconds.
# After this many leaders have failed, all go ahead, or they would fail one at a time.
MAX_FAILURES = 3


class Flight(Generic[T]):
    """One caller's place among those with the same key. `flights` holds the leaders.

    There is no lock: the worst that a race between threads can do is to make a second call.
    """

    __slots__ = ("_flights", "_followers", "_key", "_sending", "_task", "_waited")

    def __init__(self, flights: dict[Key, "Flight[T]"], key: Key) -> None:
        self._flights, self._key = flights, key
        self._task = asyncio.current_task()
        self._followers: list[asyncio.Future[T | None]] = []
        self._waited, self._sending = 0.0, 0.0  # For the reader: how long so far, and since when.

    def watching(self, ctx: Context) -> Context:
        """The context for the leader's call, which lets followers see if its reader is slow."""

        async def send(chunk: TextChunk) -> None:
            self._sending = began = monotonic()
            await ctx.send(chunk)
            self._waited, self._sending = self._waited + monotonic() - began, 0

        return ctx.with_send(send) if ctx.streaming else ctx

    def _held_by_reader(self) -> bool:
        since = self._sending
        return self._waited + (since and monotonic() - since) > READER_PATIENCE

    async def join(self) -> T | None:
        """Another caller's value, or `None` if this one must get its own and then `land`."""
        failures = 0
        while failures < MAX_FAILURES:
            leader = self._flights.setdefault(self._key, self)
            if leader._task is self._task:  # This flight, or one that it is nested in.
                break
            landing: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
            leader._followers.append(landing)
            if self._flights.get(self._key) is not leader:
                continue  # It landed on another thread, and may have missed us.
            deadline = monotonic() + PATIENCE
            while not (landing.done() or leader._held_by_reader() or monotonic() > deadline):
                await asyncio.wait([landing], timeout=min(PATIENCE, READER_PATIENCE))
            if landing.done():
                if (value := landing.result()) is not None:
                    return value
                failures += 1
            elif self._flights.get(self._key) is leader:
                self._flights[self._key], self._followers = self, leader._followers
        return None

    def land(self, value: T | None) -> None:
        """Hand the value to those who wait. If their leader has none, one of them takes over."""
        if value is None and self._flights.get(self._key) is not self:
            return
        if leader := self._flights.pop(self._key, None):
            for landing in leader._followers:
                with suppress(RuntimeError):  # Its loop has closed.
                    landing.get_loop().call_soon_threadsafe(landing.set_result, value)
