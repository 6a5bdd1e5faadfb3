"""Counts calls, failures, tokens, money and time, in this process."""

from threading import Lock
from time import perf_counter
from typing import Any

from attrs import frozen

from middlewares._parts.calls import CANCELLED, Spending, ending, subject
from pipeline import (
    Context,
    Drawn,
    Handler,
    Outcome,
    Table,
    Usage,
    Verdict,
    cost,
    describe,
    streaming,
)

__all__ = ["Metrics", "Stats", "metrics"]

_MAX_NAMES = 1000  # At each hook point, since a model can make up tool names without end.
_NO_USAGE = Usage()
_COLUMNS = (
    *("point", "name", "calls", "failures", "refusals", "pauses", "cache hits"),
    *("tokens", "cost", "mean ms", "max ms"),
)
_SHADOW_COLUMNS = "layer", "calls", "would refuse", "would pause", "would edit", "failures"


@frozen
class Stats:
    """The totals for one agent, model or tool.

    A call is counted when it ends, so one that pauses and resumes counts once. `failures` are
    faults and cancellations, and `refusals` are blocks and denials. Both are among `calls`.
    `cost` is in US dollars, for the model calls with a known price. `unpriced` counts the rest.
    `edits` is counted only for a layer in `shadow`.
    """

    calls: int = 0
    failures: int = 0
    refusals: int = 0
    cache_hits: int = 0
    pauses: int = 0
    usage: Usage = _NO_USAGE
    seconds: float = 0.0
    max_seconds: float = 0.0
    cost: float | None = None
    unpriced: int = 0
    edits: int = 0

    @property
    def mean_seconds(self) -> float:
        """The time that a call takes on average, less any wait for a person."""
        return self.seconds / self.calls if self.calls else 0.0

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(
            self.calls + other.calls,
            self.failures + other.failures,
            self.refusals + other.refusals,
            self.cache_hits + other.cache_hits,
            self.pauses + other.pauses,
            self.usage + other.usage,
            self.seconds + other.seconds,
            max(self.max_seconds, other.max_seconds),
            other.cost if self.cost is None else self.cost + (other.cost or 0),
            self.unpriced + other.unpriced,
            self.edits + other.edits,
        )


class Metrics(Drawn):
    """The layer that `metrics` makes, which also holds the totals."""

    name = "metrics"

    def __init__(self) -> None:
        self._totals: dict[str, dict[str, Stats]] = {}
        self._lock = Lock()  # One layer may serve the loops of several threads.
        cost(_NO_USAGE, "")  # Loading the prices takes a while, which no run should wait for.

    def snapshot(self) -> dict[str, dict[str, Stats]]:
        """The totals so far, by hook point and then by name: `snapshot()["tool"]["pay"]`.

        Under "shadow" is what each layer in a `shadow` would have done.
        """
        with self._lock:
            return {point: dict(by_name) for point, by_name in self._totals.items()}

    def tables(self) -> list[Table]:
        """The totals, as they are drawn."""
        totals = self.snapshot()
        tried = [
            (name, stats.calls, stats.refusals, stats.pauses, stats.edits, stats.failures)
            for name, stats in totals.pop("shadow", {}).items()
        ]
        rows = [_row(at, name, stats) for at in totals for name, stats in totals[at].items()]
        shadows = [Table("In shadow", _SHADOW_COLUMNS, tried)] if tried else []
        return [Table("Metrics", _COLUMNS, rows), *shadows]

    @describe("metrics", roles=["observer"])
    @streaming  # type: ignore[arg-type]  # Its type does not allow for `self`.
    async def __call__(self, ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if ctx.rehearsal:
            return await next(ctx, payload)
        ctx.listen(self._would_have)
        point, name = subject(ctx, payload)
        spending, result, began = Spending(), CANCELLED, perf_counter()
        try:
            inner = ctx.with_spend(spending) if point in ("run", "model") else ctx
            result = await next(inner, payload)
            return result
        finally:
            self._add(point, name, _one_call(ending(result), perf_counter() - began))
            for usage, model in spending.settled(payload, result):
                price = cost(usage, model)
                spent = Stats(usage=usage, cost=price, unpriced=int(price is None))
                is_own = point == "run" or model.model in (None, ctx.model)
                self._add(point, name if is_own else model.asked, spent)
                if point == "model":  # Counted here, so that a workflow's tokens count only once.
                    self._add("agent", ctx.agent_name, spent)

    def _would_have(self, verdict: Verdict) -> None:
        outcome = verdict.outcome
        stats = Stats(
            calls=1,
            failures=int(outcome in ("failed", "crashed", "cancelled")),
            refusals=int(outcome == "refused"),
            pauses=int(outcome == "paused"),
            edits=int(outcome in ("edited", "answered", "retried")),
        )
        self._add("shadow", verdict.layer, stats)

    def _add(self, point: str, name: str, stats: Stats) -> None:
        with self._lock:
            by_name = self._totals.setdefault(point, {})
            if name not in by_name and len(by_name) >= _MAX_NAMES:
                name = "(other)"
            by_name[name] = by_name[name] + stats if name in by_name else stats


def metrics() -> Metrics:
    """Count calls, failures, tokens and time for each agent, model and tool. It fits every stack.

    Put one and the same layer on each stack that you want counted, and read its `snapshot()`.
    The tokens of models and agents are counted on the `model` stack. With `hookstack[prices]`, so
    is their cost.
    """
    return Metrics()


def _row(point: str, name: str, stats: Stats) -> tuple[object, ...]:
    counts = stats.calls, stats.failures, stats.refusals, stats.pauses, stats.cache_hits
    price = "" if stats.cost is None else f"${stats.cost:.4f}{'+' if stats.unpriced else ''}"
    times = stats.mean_seconds * 1000, stats.max_seconds * 1000
    return point, name, *counts, stats.usage.total_tokens, price, *times


def _one_call(outcome: str, seconds: float) -> Stats:
    return Stats(
        calls=int(outcome != "paused"),
        failures=int(outcome in ("failed", "cancelled")),
        refusals=int(outcome in ("blocked", "denied")),
        cache_hits=int(outcome == "cached"),
        pauses=int(outcome == "paused"),
        seconds=seconds,
        max_seconds=seconds,
    )
