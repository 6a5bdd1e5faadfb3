"""Stop calling a model or a tool that keeps failing."""

import threading
from collections.abc import MutableMapping
from contextlib import suppress
from math import ceil
from typing import Any, Literal, TypeAlias

from cachetools import TTLCache
from returns.result import Failure

from middlewares._parts.backend import PREFIX, StandIns, redis_at
from middlewares._parts.calls import point_of
from middlewares._parts.digest import digest
from middlewares._parts.options import check_counts, check_seconds, given
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    ModelError,
    ModelResponse,
    Outcome,
    StoreError,
    ToolCall,
    ToolError,
    describe,
    now,
    streaming,
)

__all__ = ["circuit_breaker"]

# An "undecided" trial showed nothing about the back end, so the next call may be one.
_Verdict: TypeAlias = Literal["worked", "failed", "undecided"]
_MAX_CIRCUITS = 10_000
_MEMORY = 3600  # Seconds for which a circuit that nobody calls keeps its faults.


def circuit_breaker(
    failures: int = 5, *, reset_after: float = 30, store: str | None = None
) -> Layer[Any, Any]:
    """After `failures` faults in a row, fail at once, with a `ModelError` or a `ToolError`.

    Each model and tool of each app has a circuit. Refusals, pauses and bad requests are no faults.

    Args:
        failures: How many faults open a circuit.
        reset_after: The seconds after which one trial call is let through. Its success closes
            the circuit.
        store: A `redis://` URL, to share the circuits between processes.
    """
    check_counts(failures=failures)
    check_seconds(reset_after=reset_after)
    options = failures, reset_after
    live = _InMemory(*options) if store is None else _InRedis(*options, store)
    stand_ins = StandIns(lambda: _InMemory(*options))

    @describe(
        "circuit_breaker",
        given(failures=failures, reset_after=reset_after, store=live.name),
        points=["model", "tool"],
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        is_tool = isinstance(payload, ToolCall)
        name = payload.name if is_tool else payload.model
        address = "" if is_tool else str(getattr(ctx.model, "base_url", "") or "")
        key = ctx.app, point_of(payload), name, address
        circuits = stand_ins.of(ctx) if ctx.rehearsal else live
        wait, trial = await circuits.enter(key)
        if wait:
            message = f"{name or 'The model'} keeps failing, so it was not called. Try again later."
            return Failure((ToolError if is_tool else ModelError)(message, retry_after=wait))
        result = await next(ctx, payload)
        if (verdict := _verdict(name, result)) != "undecided" or trial:
            await circuits.leave(key, verdict)
        return result

    return layer


def _verdict(name: str, result: Outcome[Any]) -> _Verdict:
    """What a result says of the back end. One user's bad requests must not shut out the rest."""
    if not isinstance(result, Failure):
        answer = result.unwrap()
        return "undecided" if isinstance(answer, ModelResponse) and answer.cached else "worked"
    match result.failure():
        case ModelError(retryable=False, status=int(status)) if status < 500:
            return "undecided"
        case ModelError() | ToolError(retryable=True) | ToolError(cause=Exception()):
            return "failed"
        case Crashed(layer=culprit) if name and culprit == name:  # A model that raises.
            return "failed"
    return "undecided"


class _InMemory:
    """A circuit is its count of faults in a row, and the time until which it is open if those are
    too many. The call that finds that time passed is the trial, and holds the others back."""

    name = ""

    def __init__(self, failures: int, reset_after: float) -> None:
        self._failures, self._reset_after = failures, reset_after
        self._circuits: MutableMapping[object, tuple[int, float]] = TTLCache(
            _MAX_CIRCUITS, reset_after + _MEMORY, now
        )
        self._lock = threading.Lock()

    async def enter(self, key: object) -> tuple[float, bool]:
        """The seconds until a call may be made, and whether this one is the trial."""
        with self._lock:
            faults, until = self._circuits.get(key, (0, 0))
            if faults < self._failures:
                return 0, False
            if until > (time := now()):
                return until - time, False
            self._circuits[key] = faults, time + self._reset_after
            return 0, True

    async def leave(self, key: object, verdict: _Verdict) -> None:
        """Record how a call went."""
        with self._lock:
            faults, _ = self._circuits.pop(key, (0, 0))
            if verdict == "failed":
                self._circuits[key] = faults + 1, now() + self._reset_after
            elif verdict == "undecided":
                self._circuits[key] = faults, 0


_STEP = """
local circuit = KEYS[1]
local step, time, reopening, failures, memory = unpack(ARGV)
if step == 'enter' then
    local faults, open_until = unpack(redis.call('hmget', circuit, 'faults', 'until'))
    if tonumber(faults or 0) < tonumber(failures) then return {time, 0} end
    if tonumber(open_until or 0) > tonumber(time) then return {open_until, 0} end
    redis.call('hset', circuit, 'until', reopening)
    return {time, 1}
elseif step == 'failed' then
    redis.call('hincrby', circuit, 'faults', 1)
    redis.call('hset', circuit, 'until', reopening)
    redis.call('expire', circuit, memory)
elseif step == 'worked' then
    redis.call('del', circuit)
else
    redis.call('hdel', circuit, 'until')
end
"""


class _InRedis:
    """The same circuits, shared by processes. While Redis is down, they all let calls through."""

    def __init__(self, failures: int, reset_after: float, url: str) -> None:
        self._backend = redis_at(url, "the circuit breaker lets every call through")
        self.name, self._failures, self._reset_after = self._backend.name, failures, reset_after

    async def enter(self, key: object) -> tuple[float, bool]:
        time = now()
        until, trial = await self._step(key, "enter", time) or (time, 0)
        return float(until) - time, bool(trial)

    async def leave(self, key: object, verdict: _Verdict) -> None:
        await self._step(key, verdict, now())

    async def _step(self, key: object, step: str, time: float) -> Any:
        circuit = f"{PREFIX}:circuit:{digest(key)}"
        settings = time + self._reset_after, self._failures, ceil(self._reset_after) + _MEMORY
        with suppress(StoreError):  # The back end has logged it.
            return (await self._backend.run(("EVAL", _STEP, 1, circuit, step, time, *settings)))[0]
