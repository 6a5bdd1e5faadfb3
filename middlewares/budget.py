"""Cap the calls and tokens that may be spent."""

from functools import partial
from typing import Any, Literal

from attrs import define
from returns.result import Success

from middlewares._parts.calls import point_of
from middlewares._parts.options import (
    check_choice,
    check_type,
    read_limits,
)
from middlewares._parts.turns import count_once, turn_key
from pipeline import (
    Add,
    Context,
    Handler,
    Layer,
    LimitExceeded,
    ModelResponse,
    Outcome,
    describe,
    streaming,
)

__all__ = ["budget"]

_PREFIXES = {"session": "", "user": "user:", "app": "app:"}


def budget(
    *,
    calls: int | None = None,
    tokens: int | None = None,
    per: Literal["run", "session", "user", "app"] = "run",
    name: str = "",
) -> Layer[Any, Any]:
    """Fail with `LimitExceeded` once the calls or the tokens are spent.

    The counts are kept in state, so they last and are shared as far as the runner's store is.

    Args:
        calls: How many calls may pass this layer. It is exact, however many are made at once.
        tokens: No call starts once this many were spent inside this layer, retries and side
            calls included. Calls that are under way finish, so the total can go over.
        per: Whose spend counts together. On the `run` stack, where one call is a whole run, give
            one of the other three. Callers with no user id count as one user.
        name: Names the counts, as in `user:budget:NAME:calls`, for you to read or reset. By
            default, budgets share a count if they have the same limits and hook point.
    """
    limits = read_limits(calls=calls, tokens=tokens)
    check_choice(["run", *_PREFIXES], per=per)
    check_type(str, name=name)
    # It fits only where it could ever refuse a call.
    points: list[Any] = ["agent", "model"] if tokens else ["agent", "model", "tool", "handoff"]
    if per != "run":
        points.append("run")
    meters: dict[str, _Meter] = {}

    def key_of(ctx: Context, payload: object, unit: str) -> str:
        label = name or f"{point_of(payload)}:{calls or 0}:{tokens or 0}"
        return _scoped(ctx, per, f"budget:{label}:{unit}")

    def spent(unit: str) -> LimitExceeded:
        return LimitExceeded(f"The budget of {limits[unit]:,} {unit} per {per} is spent.")

    async def admit(ctx: Context, payload: Any) -> LimitExceeded | None:
        calls_key = key_of(ctx, payload, "calls")
        state = (await ctx.apply(*[Add(calls_key)] if calls else [])).state
        if calls and state[calls_key] > calls:
            refusal = spent("calls")
        elif tokens and state.get(key_of(ctx, payload, "tokens"), 0) >= tokens:
            refusal = spent("tokens")
        else:
            return None
        if calls:
            await ctx.apply(Add(calls_key, -1))  # A refused call is not spend.
        return refusal

    async def charging(next: Handler[Any, Any], ctx: Context, payload: Any) -> Outcome[Any]:
        meter = meters.setdefault(ctx.invocation_id, _Meter(ctx.usage.total_tokens))
        meter.calls += 1
        try:
            result = await next(ctx, payload)
            if type(result) is Success and isinstance(response := result.unwrap(), ModelResponse):
                meter.reported += response.usage.total_tokens
            return result
        finally:
            meter.calls -= 1
            if not meter.calls:
                del meters[ctx.invocation_id]
            if due := meter.settle(ctx.usage.total_tokens):
                await ctx.apply(Add(key_of(ctx, payload, "tokens"), due))

    @describe(
        "budget", {**limits, "per": per}, points=points, counts_in=[] if per == "run" else [per]
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        inner = partial(charging, next) if tokens else next
        return await count_once(key_of(ctx, payload, "calls"), admit, ctx, payload, inner)

    return layer


@define
class _Meter:
    """A run's spend while it has `calls` inside the layer, so that overlapping ones pay once.

    The run's total covers failed attempts and side calls. What responses `reported` covers a
    handler that is not `metered`.
    """

    start: int
    calls: int = 0
    reported: int = 0
    charged: int = 0

    def settle(self, total: int) -> int:
        """The tokens that have not been charged yet."""
        due = max(total - self.start, self.reported) - self.charged
        self.charged += due
        return due


def _scoped(ctx: Context, per: str, key: str) -> str:
    if per == "run":
        return turn_key(ctx, key)
    if per == "user" and not ctx.user_id:
        return f"app:anonymous:{key}"
    return _PREFIXES[per] + key
