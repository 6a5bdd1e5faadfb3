"""The state of circuits, in memory or in Redis.

A circuit is its count of faults in a row, and the time until which it is open if those are too
many. The call that finds that time passed is the trial, and holds the others back.
"""

import threading
from collections.abc import MutableMapping
from contextlib import suppress
from math import ceil
from time import monotonic
from typing import Any, Literal, TypeAlias

from cachetools import TTLCache

from middlewares._parts.backend import PREFIX, redis_at
from pipeline import StoreError

# An "undecided" trial showed nothing about the back end, so the next call may be one.
Verdict: TypeAlias = Literal["worked", "failed", "undecided"]
MAX_CIRCUITS = 10_000
MEMORY = 3600  # Seconds for which a circuit that nobody calls keeps its faults.


class LocalCircuits:
    """Circuits of this process."""

    name = ""

    def __init__(self, failures: int, reset_after: float) -> None:
        self._failures, self._reset_after = failures, reset_after
        self._circuits: MutableMapping[str, tuple[int, float]] = TTLCache(
            MAX_CIRCUITS, reset_after + MEMORY, monotonic
        )
        self._lock = threading.Lock()

    async def enter(self, key: str) -> tuple[float, bool]:
        """The seconds until a call may be made, and whether this one is the trial."""
        with self._lock:
            faults, until = self._circuits.get(key, (0, 0))
            if faults < self._failures:
                return 0, False
            if until > (now := monotonic()):
                return until - now, False
            self._circuits[key] = faults, now + self._reset_after
            return 0, True

    async def leave(self, key: str, verdict: Verdict) -> None:
        """Record how a call went."""
        with self._lock:
            faults, _ = self._circuits.pop(key, (0, 0))
            if verdict == "failed":
                self._circuits[key] = faults + 1, monotonic() + self._reset_after
            elif verdict == "undecided":
                self._circuits[key] = faults, 0


# The second key exists while the circuit is open, so only the server's clock matters.
_SCRIPT = """
local faults, open = KEYS[1], KEYS[2]
local step, failures, reset_after, memory = unpack(ARGV)
if step == 'enter' then
    if tonumber(redis.call('get', faults) or 0) < tonumber(failures) then return {0, 0} end
    if redis.call('set', open, 1, 'px', reset_after, 'nx') then return {0, 1} end
    return {math.max(redis.call('pttl', open), 1), 0}
elseif step == 'failed' then
    redis.call('incr', faults)
    redis.call('pexpire', faults, reset_after + memory)
    redis.call('set', open, 1, 'px', reset_after)
elseif step == 'worked' then
    redis.call('del', faults, open)
else
    redis.call('del', open)
end
"""


class RedisCircuits:
    """Circuits that processes share. While Redis is down, they all let calls through."""

    def __init__(self, failures: int, reset_after: float, url: str) -> None:
        client, self._backend = redis_at(url, "the circuit breaker lets every call through")
        self._script = client.register_script(_SCRIPT)
        self._settings = failures, ceil(reset_after * 1000), MEMORY * 1000
        self.name = self._backend.name

    async def enter(self, key: str) -> tuple[float, bool]:
        milliseconds, trial = await self._step(key, "enter") or (0, 0)
        return milliseconds / 1000, bool(trial)

    async def leave(self, key: str, verdict: Verdict) -> None:
        await self._step(key, verdict)

    async def _step(self, key: str, step: str) -> Any:
        keys = [f"{PREFIX}:circuit:{key}:{part}" for part in ("faults", "open")]
        with suppress(StoreError):  # The back end has logged it.
            return await self._backend.run(self._script, keys, [step, *self._settings])
