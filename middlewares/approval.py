"""Makes a tool call wait for a person."""

from collections.abc import Iterable

from returns.result import Failure

from middlewares._parts.access import Predicate, verdict
from middlewares._parts.digest import digest
from middlewares._parts.options import (
    check_function,
    check_type,
    name_of,
    read_names,
)
from middlewares._parts.terms import tokens
from middlewares._parts.turns import leftovers, turn_key
from pipeline import (
    Context,
    Crashed,
    Denied,
    Handler,
    Layer,
    Outcome,
    Paused,
    Reject,
    Set,
    ToolCall,
    ToolResult,
    describe,
    streaming,
)

__all__ = ["approval"]


def approval(
    tools: Iterable[str] | Predicate, *, reason: str = "This call needs a person's approval."
) -> Layer[ToolCall, ToolResult]:
    """Pause the run before a call, until `Runner.resume` brings a decision on it.

    A decision holds for the call that was shown. If the call has changed by then, it pauses again.

    Args:
        tools: The names of the tools that need approval, or a predicate of `(ctx, call)`.
        reason: What the reviewer is told, as `Pending.reason`. Layers with different reasons each
            need a decision of their own.
    """
    if callable(tools):
        check_function(tools, 'Unless it is a list such as ["pay"], `tools`', "ctx", "call")
        names, needs_approval = [], tools
    else:
        names = read_names(
            tools, '`tools` must be a list of names, such as ["pay"], or a predicate.'
        )
        needs_approval = _calls_one_of(names)
    check_type(str, reason=reason)

    @describe(
        "approval",
        {"tools": name_of(tools) if callable(tools) else names},
        points=["tool"],
        roles=["policy"],
        inside={"rewriter": "a call could change after it was approved"},
        tools=names,
    )
    @streaming
    async def layer(
        ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        if isinstance(ctx.decision, Reject):
            return Failure(Denied(f"A person declined this call. {ctx.decision.reason}".strip()))
        approved = _approved(ctx, call, reason)
        if reason in approved and approved[reason] == _spelled(call):
            return await next(ctx, call)
        needed = await verdict("approval", needs_approval, ctx, call)
        if isinstance(needed, Crashed):
            return Failure(needed)
        if not needed:
            return await next(ctx, call)
        await ctx.apply(*leftovers(ctx), Set(_asked_key(ctx), [reason, approved]))
        return Failure(Paused(reason, call=call))

    return layer


def _approved(ctx: Context, call: ToolCall, reason: str) -> dict[str, str]:
    """For each reason that a person has said yes to in this call, the call that they agreed to."""
    if ctx.decision is None:
        return {}
    last_asked, earlier = ctx.state.get(_asked_key(ctx), (reason, {}))
    return {**earlier, last_asked: _spelled(ctx.decided_call or call)}


def _asked_key(ctx: Context) -> str:
    return turn_key(ctx, f"approval:{digest(ctx.agent_name, ctx.call_id)}")


def _spelled(call: ToolCall) -> str:
    return digest(call.name, call.args)  # Compared as JSON, since `1 == True` in Python.


def _calls_one_of(names: list[str]) -> Predicate:
    spellings = frozenset(map(tokens, names))
    return lambda ctx, call: tokens(call.name) in spellings
