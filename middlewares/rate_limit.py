"""Limit how often calls are made."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from middlewares._parts.calls import point_of
from middlewares._parts.digest import digest
from middlewares._parts.options import (
    check_choice,
    check_type,
    given,
)
from middlewares._parts.turns import count_once
from middlewares._parts.windows import LocalWindows, RedisWindows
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
    streaming,
)

if TYPE_CHECKING:
    from limits import RateLimitItem

__all__ = ["rate_limit"]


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
        per: Whose calls count together. Callers with no user id count as one user.
        name: Keeps apart limits that are alike, on the same hook point and in the same Redis.
        store: A `redis://` URL, to count across processes. While Redis is down, calls fail as
            `Crashed`, unless this layer is wrapped in `fail_open`.
    """
    check_choice(["user", "app", "tool"], per=per)
    check_type(str, name=name)
    rate = _parsed(limit)
    windows = LocalWindows(rate) if store is None else RedisWindows(rate, store)
    reached = f"The rate limit of {limit} per {per} was reached."

    async def admit(ctx: Context, payload: Any) -> HookError | None:
        whose = payload.name if per == "tool" else ctx.user_id if per == "user" else None
        try:
            wait = await windows.enter(digest(ctx.app, name, point_of(payload), per, whose))
        except StoreError as error:
            message = f"rate_limit could not count the call, and so refused it: {error}"
            return Crashed(message, layer="rate_limit", cause=error)
        return None if wait is None else LimitExceeded(reached, retryable=True, retry_after=wait)

    @describe(
        "rate_limit",
        given(limit=limit, per=per, name=name, store=windows.name),
        points=["tool"] if per == "tool" else ["run", "agent", "model", "tool", "handoff"],
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        counter = f"rate_limit:{name}:{limit}:{per}:{point_of(payload)}"
        return await count_once(counter, admit, ctx, payload, next)

    return layer


def _parsed(limit: object) -> "RateLimitItem":
    from limits import parse_many

    with suppress(ValueError):
        rates = parse_many(limit) if isinstance(limit, str) else []
        if len(rates) == 1 and rates[0].amount > 0:
            return rates[0]
    raise ValueError(
        "`limit` must be one rate of at least one call, such as '100/hour' or '5 per 10 seconds'. "
        "Stack a layer for each rate. A URL goes in `store=`."
    )
