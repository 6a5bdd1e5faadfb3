"""State that lasts for a turn, and so for a pause, which `temp:` state does not outlast."""

from collections.abc import Awaitable, Callable
from typing import Any

from returns.result import Failure

from middlewares._parts.digest import digest
from pipeline import Add, Context, Handler, HookError, Outcome, Paused


def turn_key(ctx: Context, name: str) -> str:
    """A state key that lasts for this turn."""
    return f"private:turn:{ctx.invocation_id}:{name}"


async def count_once(
    counter: str,
    admit: Callable[[Context, Any], Awaitable[HookError | None]],
    ctx: Context,
    payload: Any,
    next: Handler[Any, Any],
) -> Outcome[Any]:
    """Call `next` if `admit` has no objection, or had none before this call paused.

    `ctx.resumed` alone cannot tell: a layer inside the one that paused has not seen the call yet.
    """
    # The state is read afresh, as `ctx` is the same for each attempt of a retry.
    if ctx.resumed and ctx.latest().state.get(receipts := _receipts(counter, ctx)):
        await ctx.apply(Add(receipts, -1))
    elif (refusal := await admit(ctx, payload)) is not None:
        return Failure(refusal)
    result = await next(ctx, payload)
    if isinstance(result, Failure) and isinstance(result.failure(), Paused):
        await ctx.apply(Add(_receipts(counter, ctx)))
    return result


def _receipts(counter: str, ctx: Context) -> str:
    """The key of a number, as layers that are alike each leave a receipt for one call."""
    return turn_key(ctx, f"counted:{digest(counter, ctx.agent_name, ctx.call_id)}")
