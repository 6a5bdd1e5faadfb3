"""Moving windows of calls, in memory or in Redis."""

import threading
from bisect import bisect_right
from collections.abc import MutableMapping
from math import inf
from time import monotonic, time
from typing import TYPE_CHECKING

from cachetools import TTLCache

from middlewares._parts.backend import PREFIX, redis_at

if TYPE_CHECKING:
    from limits import RateLimitItem


class LocalWindows:
    """The times of each key's recent calls. A key is dropped once it has been idle for a window.

    The memory storage of `limits` keeps every key for good, and scans them all on a timer.
    """

    name = ""

    def __init__(self, rate: "RateLimitItem") -> None:
        self._calls, self._seconds = rate.amount, rate.get_expiry()
        # No cap on the keys: evicting a user would lift their limit.
        self._times: MutableMapping[str, list[float]] = TTLCache(inf, self._seconds, monotonic)
        self._lock = threading.Lock()

    async def enter(self, key: str) -> float | None:
        """Count a call if there is room, and otherwise give the seconds until there is."""
        with self._lock:
            now, times = monotonic(), self._times.get(key, [])
            del times[: bisect_right(times, now - self._seconds)]
            if len(times) >= self._calls:
                return times[0] + self._seconds - now
            times.append(now)
            self._times[key] = times
            return None


class RedisWindows:
    """Windows that processes share. While Redis is down, `enter` raises `StoreError`."""

    def __init__(self, rate: "RateLimitItem", url: str) -> None:
        from limits.storage import RedisStorage
        from limits.strategies import MovingWindowRateLimiter

        client, self._backend = redis_at(url, "the rate limit cannot count calls")
        self.name, self._rate = self._backend.name, rate
        storage = RedisStorage(self.name, client.connection_pool, key_prefix=f"{PREFIX}:rate")
        self._limiter = MovingWindowRateLimiter(storage)

    async def enter(self, key: str) -> float | None:
        return await self._backend.run(self._enter, key)

    def _enter(self, key: str) -> float | None:
        if self._limiter.hit(self._rate, key):
            return None
        return max(self._limiter.get_window_stats(self._rate, key).reset_time - time(), 0)
