"""Cap the calls, tokens and money that may be spent."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from math import inf
from typing import Any, Literal

from returns.result import Failure

from middlewares._parts.calls import CANCELLED, Spending, point_of
from middlewares._parts.options import check_choice, check_counts, check_type, given
from middlewares._parts.turns import count_once, turn_key
from pipeline import (
    Add,
    Context,
    Crashed,
    Delete,
    Effect,
    Handler,
    HookError,
    Layer,
    LimitExceeded,
    ModelName,
    Outcome,
    Usage,
    cost,
    describe,
    require,
    streaming,
)

__all__ = ["budget"]

_PREFIXES = {"session": "", "user": "user:", "app": "app:"}
_PERIODS = {"day": "%Y-%m-%d", "month": "%Y-%m"}
_RATES = ("input", "output", "cache_read", "cache_write")


def budget(
    *,
    calls: int | None = None,
    tokens: int | None = None,
    usd: float | None = None,
    per: Literal["run", "session", "user", "app"] = "run",
    period: Literal["day", "month"] | None = None,
    name: str = "",
    prices: Mapping[str, Mapping[str, float]] | None = None,
) -> Layer[Any, Any]:
    """Fail with `LimitExceeded` once the calls, the tokens or the money are spent.

    The counts are kept in state, so they last and are shared as far as the runner's store is.

    Args:
        calls: How many calls may pass this layer. It is exact, however many are made at once.
        tokens: No call starts once this many were spent inside this layer, retries and side
            calls included. Calls that are under way finish, so the total can go over.
        usd: Likewise, in US dollars at the list prices of `hookstack[prices]`.
        per: Whose spend counts together. On the `run` stack, where one call is a whole run, give
            one of the other three. A session with no user counts as a user, and all callers with
            neither id as one.
        period: The counts start again each day or month, in UTC. By default, they never do.
        name: Budgets of one name share their counts, as in `user:budget:NAME:calls`, which you
            can read or reset.
        prices: Your own prices, in dollars for a million tokens, as in `{"my-model": {"input":
            0.5, "output": 1.5}}`. "cache_read" and "cache_write" cost as "input" unless given.
    """
    limits = _read_limits(calls, tokens, usd)
    check_choice(["run", *_PREFIXES], per=per)
    check_type(str, name=name)
    if period is not None:
        check_choice(list(_PERIODS), period=period)
        if per == "run":
            raise ValueError('A `period` outlasts a run. Add per="user", "app" or "session".')
    own_prices = _read_prices(prices, usd)
    # It fits only where it could ever refuse a call.
    points: list[Any] = (
        ["agent", "model"] if tokens or usd else ["agent", "model", "tool", "handoff"]
    )
    if per != "run":
        points.append("run")
    unpriced: dict[int, ModelName] = {}  # By the model's id, which the name keeps in use.

    def stem_of(ctx: Context) -> str:
        """How the keys of this layer's counts begin."""
        amounts = ":".join(str(limit or 0) for limit in (calls, tokens, limits.get("usd")))
        return _scoped(ctx, per, f"budget:{name or f'{ctx.position(layer)}:{amounts}'}:")

    def key_of(ctx: Context, unit: str) -> str:
        return (
            f"{stem_of(ctx)}{unit}:{ctx.now:{_PERIODS[period]}}" if period else stem_of(ctx) + unit
        )

    def former_key(ctx: Context, payload: object, unit: str) -> str:
        """Where 0.1.0 counted for all the budgets that were alike."""
        label = name or f"{point_of(payload)}:{calls or 0}:{tokens or 0}"
        return _scoped(ctx, per, f"budget:{label}:{unit}")

    def spent(ctx: Context, payload: object, unit: str, key: str) -> float:
        carried = 0 if name or period or usd else ctx.state.get(former_key(ctx, payload, unit), 0)
        return float(round(ctx.state.get(key, 0) + carried, 9))

    def adding(ctx: Context, key: str, amount: float) -> list[Effect]:
        """The first write of a period also removes the counts of those before."""
        if not period or key in ctx.state:
            return [Add(key, amount)]
        stem = key[: key.rindex(":") + 1]
        past = [
            old for old in ctx.state if old.startswith(stem) and len(old) == len(key) and old < key
        ]
        return [*map(Delete, past), Add(key, amount)]

    async def admit(ctx: Context, payload: Any) -> HookError | None:
        if unpriced and id(ctx.model) in unpriced:
            return _no_price(unpriced[id(ctx.model)])
        keys = {unit: key_of(ctx, unit) for unit in limits}
        if calls:
            ctx = await ctx.apply(*adding(ctx.latest(), keys["calls"], 1))
        else:  # Only these two scopes can have been written by another run.
            ctx = await ctx.apply() if per in ("user", "app") else ctx.latest()
        for unit, key in keys.items():
            if spent(ctx, payload, unit, key) - (unit == "calls") >= limits[unit]:
                if calls:
                    await ctx.apply(Add(keys["calls"], -1))  # A refused call is not spend.
                return _exhausted(ctx, limits[unit], unit, per, period)
        return None

    async def charging(next: Handler[Any, Any], ctx: Context, payload: Any) -> Outcome[Any]:
        spending, result = Spending(), CANCELLED
        try:
            result = await next(ctx.with_spend(spending), payload)
        finally:
            spends = spending.settled(payload, result)
            costs = [_price(usage, model, own_prices) if usd else 0 for usage, model in spends]
            due = {
                "tokens": sum(usage.total_tokens for usage, _ in spends),
                "usd": sum(filter(None, costs)),
            }
            charges = [
                effect
                for unit, amount in due.items()
                if amount and unit in limits
                for effect in adding(ctx.latest(), key_of(ctx, unit), amount)
            ]
            if charges:
                await ctx.apply(*charges)
        if None not in costs:
            return result
        _, model = spends[costs.index(None)]
        if model.model is not None and model.model is ctx.model:
            if len(unpriced) >= 100:  # A host may make a model for each call.
                unpriced.clear()
            unpriced[id(model.model)] = model
        return Failure(_no_price(model))

    @describe(
        "budget",
        {**limits, "per": per, **given(period=period, name=name)},
        points=points,
        counts_in=[] if per == "run" else [per],
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        inner = partial(charging, next) if tokens or usd else next
        return await count_once(former_key(ctx, payload, "calls"), admit, ctx, payload, inner)

    return layer


def _read_limits(calls: int | None, tokens: int | None, usd: float | None) -> dict[str, float]:
    counts = {
        unit: limit for unit, limit in (("calls", calls), ("tokens", tokens)) if limit is not None
    }
    check_counts(**counts)
    if usd is not None and not (_is_amount(usd) and usd > 0):
        raise ValueError("`usd` must be a number of dollars, over 0.")
    if not counts and usd is None:
        raise ValueError("There is no limit. Give `calls`, `tokens` or `usd`.")
    return {**counts} if usd is None else {**counts, "usd": float(usd)}


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < inf


def _read_prices(prices: Any, usd: float | None) -> dict[str, dict[str, float]]:
    if prices is None:
        if usd:
            require("genai_prices", "prices")
            cost(Usage(), "")  # Loading the list takes a while, which no run should wait for.
        return {}
    if not usd:
        raise ValueError("`prices` would do nothing without `usd`.")
    if isinstance(prices, Mapping) and all(
        isinstance(model, str)
        and isinstance(rates, Mapping)
        and {"input", "output"} <= set(rates) <= set(_RATES)
        and all(map(_is_amount, rates.values()))
        for model, rates in prices.items()
    ):
        return {model.strip().casefold(): dict(rates) for model, rates in prices.items()}
    raise ValueError(
        '`prices` must look like {"my-model": {"input": 0.5, "output": 1.5}}, in dollars for a '
        'million tokens. "cache_read" and "cache_write" may be given too.'
    )


def _price(usage: Usage, model: ModelName, prices: dict[str, dict[str, float]]) -> float | None:
    rates = prices.get(model.casefold()) or prices.get(model.asked.casefold())
    if rates is None:
        return cost(usage, model)
    fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
    counts = fresh, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens
    per_million = [rates.get(rate, rates["input"]) for rate in _RATES]
    return sum(count * rate for count, rate in zip(counts, per_million, strict=True)) / 1e6


def _no_price(model: str) -> Crashed:
    example = {str(model): {"input": 0.5, "output": 1.5}}
    return Crashed(
        f"budget knows no price for the model {model!r}, so it cannot count what that spends. Give "
        f"one in dollars for a million tokens, as in budget(usd=..., prices={example}).",
        layer="budget",
    )


def _exhausted(
    ctx: Context, limit: float, unit: str, per: str, period: str | None
) -> LimitExceeded:
    amount = f"${limit:,.2f}" if round(limit, 2) == limit else f"${limit:,.9f}".rstrip("0")
    what = f"{amount if unit == 'usd' else f'{limit:,} {unit}'} per {per}"
    if period is None:
        return LimitExceeded(f"The budget of {what} is spent.")
    time = ctx.now
    start = time.replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        renewal = start + timedelta(1)
    else:
        renewal = (start.replace(day=1) + timedelta(32)).replace(day=1)
    message = f"The budget of {what} is spent for this {period}."
    return LimitExceeded(message, retry_after=(renewal - time).total_seconds())


def _scoped(ctx: Context, per: str, key: str) -> str:
    if per == "run":
        return turn_key(ctx, key)
    if per == "user" and ctx.anonymous:
        return f"app:anonymous:{key}"
    return _PREFIXES[per] + key
