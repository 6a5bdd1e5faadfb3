"""Limit how often calls are made."""

import re
import threading
from bisect import bisect_right
from collections.abc import MutableMapping
from datetime import UTC, datetime
from math import inf
from typing import Any, Literal, NamedTuple
from unicodedata import normalize

from cachetools import TTLCache

from middlewares._parts.backend import PREFIX, Redis, StandIns, caller, checked, redis_at
from middlewares._parts.calls import point_of
from middlewares._parts.digest import digest
from middlewares._parts.options import check_choice, check_type, given
from middlewares._parts.turns import count_once
from pipeline import (
    Context,
    Crashed,
    Handler,
    HookError,
    Layer,
    LimitExceeded,
    Outcome,
    StoreError,
    describe,
    now,
    streaming,
)

__all__ = ["rate_limit"]

_POINTS: list[Any] = ["run", "agent", "model", "tool", "handoff"]
_DAY = 86400
_UNITS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": _DAY,
    "month": 30 * _DAY,
    "year": 360 * _DAY,
}
_RATE = re.compile(rf"\s*([0-9]+)\s*(?:/|per)\s*([0-9]*)\s*({'|'.join(_UNITS)})s?\s*")


def rate_limit(
    limit: str = "60/minute",
    *,
    per: Literal["user", "app", "tool"] = "user",
    name: str = "",
    store: str | None = None,
) -> Layer[Any, Any]:
    """Fail with a retryable `LimitExceeded` when a call would go over `limit`.

    Args:
        limit: The most calls in any window of that length, as in "100/hour" or "5 per 10 seconds".
        per: Whose calls count together. A session with no user counts as a user, and all callers
            with neither id as one.
        name: In Redis, limits that are alike share a count if they have the same name.
        store: A `redis://` URL, to count across processes. While Redis is down, calls fail as
            `Crashed`, unless this layer is wrapped in `fail_open`.
    """
    check_choice(["user", "app", "tool"], per=per)
    check_type(str, name=name)
    rate = _parsed(limit)
    live = _InMemory(rate) if store is None else _InRedis(rate, store, name, per)
    stand_ins = StandIns(lambda: _InMemory(rate))
    reached = f"The rate limit of {limit} per {per} was reached."

    def whose(ctx: Context, payload: Any) -> object:
        if per == "user":
            return "" if ctx.anonymous else caller(ctx)
        return payload.name if per == "tool" else None

    async def admit(ctx: Context, payload: Any) -> HookError | None:
        windows = stand_ins.of(ctx) if ctx.rehearsal else live
        window = _Window(ctx.app, whose(ctx, payload), point_of(payload))
        try:
            wait = await windows.enter(window, "" if name else ctx.position(layer))
        except StoreError as error:
            message = f"rate_limit could not count the call, and so refused it: {error}"
            return Crashed(message, layer="rate_limit", cause=error)
        return None if wait is None else LimitExceeded(reached, retryable=True, retry_after=wait)

    @describe(
        "rate_limit",
        given(limit=limit, per=per, name=name, store=live.name),
        points=["tool"] if per == "tool" else _POINTS,
        keeps=_Keeper(live, stand_ins) if per == "user" else None,
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        counter = f"rate_limit:{name}:{limit}:{per}:{point_of(payload)}"
        return await count_once(counter, admit, ctx, payload, next)

    return layer


class _Rate(NamedTuple):
    calls: int
    units: int
    unit: str

    @property
    def seconds(self) -> int:
        return self.units * _UNITS[self.unit]


def _parsed(limit: object) -> _Rate:
    if isinstance(limit, str) and (found := _RATE.fullmatch(normalize("NFKC", limit).lower())):
        rate = _Rate(int(found[1]), int(found[2] or 1), found[3])
        if 0 < rate.calls < 10**14 and 0 < rate.seconds < 10**14:  # Lua writes more as 1e+14.
            return rate
    raise ValueError(
        "`limit` must be one rate of at least one call in at least one second, such as '100/hour' "
        "or '5 per 10 seconds'. Stack a layer for each rate. A URL goes in `store=`."
    )


class _Window(NamedTuple):
    app: str
    whose: object
    point: str


def _windows_of(app: str, user_id: str) -> list[_Window]:
    return [_Window(app, user_id, point) for point in _POINTS]


class _InMemory:
    """The times of each window's calls. One is dropped once it has been idle for its length."""

    name = ""

    def __init__(self, rate: _Rate) -> None:
        self._calls, self._seconds = rate.calls, rate.seconds
        # No cap on the keys: evicting a user would lift their limit.
        self._times: MutableMapping[_Window, list[float]] = TTLCache(inf, self._seconds, now)
        self._lock = threading.Lock()

    async def enter(self, window: _Window, position: str) -> float | None:
        """Count a call if there is room, and otherwise give the seconds until there is."""
        with self._lock:
            time, times = now(), self._times.get(window, [])
            del times[: bisect_right(times, time - self._seconds)]
            earlier = bisect_right(times, time)  # A backtest may go back in time.
            if earlier >= self._calls:
                return times[earlier - self._calls] + self._seconds - time
            times.insert(earlier, time)
            self._times[window] = times
            return None

    async def times(self, app: str, user_id: str) -> list[float]:
        with self._lock:
            return [time for own in _windows_of(app, user_id) for time in self._times.get(own, ())]

    async def forget(self, app: str, user_id: str) -> None:
        with self._lock:
            for window in _windows_of(app, user_id):
                self._times.pop(window, None)


# Each list has the newest call first. The second, which 0.1.0 wrote, continues the first.
_ENTER = """
local time, limit, seconds = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local oldest = redis.call('lindex', KEYS[1], limit - 1)
    or redis.call('lindex', KEYS[2], limit - 1 - redis.call('llen', KEYS[1]))
if oldest and tonumber(oldest) > time - seconds then return oldest end
redis.call('lpush', KEYS[1], ARGV[1])
redis.call('ltrim', KEYS[1], 0, limit - 1)
redis.call('expire', KEYS[1], seconds)
"""


class _InRedis:
    """Windows that processes share. While Redis is down, each method raises `StoreError`."""

    def __init__(self, rate: _Rate, url: str, name: str, per: str) -> None:
        self._backend = redis_at(url, "the rate limit cannot count calls")
        self.name, self._rate, self._label, self._per = self._backend.name, rate, name, per

    async def enter(self, window: _Window, position: str) -> float | None:
        time, rate, former = now(), self._rate, self._former_key(window)
        # The braces put both keys on one node of a cluster.
        key = f"{_prefix(window.app, window.whose)}{{{former}}}{digest(position)[:16]}"
        command = "EVAL", _ENTER, 2, key, former, time, rate.calls, rate.seconds
        [oldest] = await self._backend.run(command)
        return None if oldest is None else float(oldest) + rate.seconds - time

    async def times(self, app: str, user_id: str) -> list[float]:
        lists = await self._for_each_key(app, user_id, "LRANGE", 0, -1)
        return [float(time) for times in lists for time in times]

    async def forget(self, app: str, user_id: str) -> None:
        await self._for_each_key(app, user_id, "DEL")

    async def _for_each_key(self, app: str, user_id: str, verb: str, *args: int) -> list[Any]:
        former = [self._former_key(window) for window in _windows_of(app, user_id)]

        def work(redis: Redis) -> list[Any]:
            found = [key for page in redis.pages(f"{_prefix(app, user_id)}*") for key in page]
            own = [key for key in found if any(tag.encode() in key for tag in former)]
            return checked(redis.send([(verb, key, *args) for key in (*own, *former)]))

        return await self._backend.upkeep(work)

    def _former_key(self, window: _Window) -> str:
        counter = digest(window.app, self._label, window.point, self._per, window.whose)
        return f"{PREFIX}:rate:LIMITER/{counter}/{'/'.join(map(str, self._rate))}"


def _prefix(app: str, whose: object) -> str:
    return f"{PREFIX}:rate:{digest(app, whose)[:32]}:"


class _Keeper(NamedTuple):
    live: _InMemory | _InRedis
    stand_ins: StandIns[_InMemory]

    async def forget(self, app: str, user_id: str) -> None:
        for windows in (*self.stand_ins, self.live):
            await windows.forget(app, user_id)

    async def export(self, app: str, user_id: str) -> list[str]:
        kept = [await own.times(app, user_id) for own in (*self.stand_ins, self.live)]
        return sorted(datetime.fromtimestamp(time, UTC).isoformat() for own in kept for time in own)
