"""Makes a tool call wait for a person."""

from collections.abc import Iterable

from returns.result import Failure

from middlewares._parts.access import Predicate, verdict
from middlewares._parts.digest import digest
from middlewares._parts.options import (
    check_function,
    check_seconds,
    check_type,
    given,
    name_of,
    read_names,
)
from pipeline import (
    Context,
    Crashed,
    Denied,
    Handler,
    Layer,
    Outcome,
    Paused,
    Reject,
    ToolCall,
    ToolResult,
    describe,
    matches,
    streaming,
)

__all__ = ["approval"]


def approval(
    tools: Iterable[str] | Predicate,
    *,
    reason: str = "This call needs a person's approval.",
    expires: float | None = None,
) -> Layer[ToolCall, ToolResult]:
    """Pause the run before a call, until `Runner.resume` brings a decision on it.

    A decision holds for the call that was shown. If the call has changed by then, it pauses again.

    Args:
        tools: The names of the tools that need approval, or patterns such as "delete_*", or a
            predicate of `(ctx, call)`.
        reason: What the reviewer is told, as `Pending.reason`. Layers with different reasons each
            need a decision of their own.
        expires: The seconds after which an answer is too late, and counts as a `Reject`.
    """
    if callable(tools):
        check_function(tools, 'Unless it is a list such as ["pay"], `tools`', "ctx", "call")
        names, needs_approval = [], tools
    else:
        advice = '`tools` must be a list of names, such as ["pay"], or a predicate.'
        names = read_names(tools, advice)
        if not names:
            raise ValueError('`tools` is empty, so nothing would wait. For every tool, give ["*"].')
        needs_approval = _calls_one_of(names)
    check_type(str, reason=reason)
    if expires is not None:
        check_seconds(expires=expires)
    options = {"tools": name_of(tools) if callable(tools) else names, **given(expires=expires)}

    @describe("approval", options, points=["tool"], roles=["policy"], tools=names)
    @streaming
    async def layer(
        ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        if isinstance(ctx.decision, Reject):
            return Failure(Denied("A person declined this call."))
        if _approved(ctx, call, reason):
            return await next(ctx, call)
        needed = await verdict("approval", needs_approval, ctx, call)
        if not needed:
            return await next(ctx, call)
        asking = Paused(reason, call=call, expires=expires)
        return Failure(needed if isinstance(needed, Crashed) else asking)

    return layer


def _approved(ctx: Context, call: ToolCall, reason: str) -> bool:
    """Whether a person who was given this reason has said yes to this very call."""
    shown = [decided.call or call for decided in ctx.decisions if decided.reason in (reason, None)]
    # They are compared as JSON, since `1 == True` in Python.
    return any(digest(other.name, other.args) == digest(call.name, call.args) for other in shown)


def _calls_one_of(names: list[str]) -> Predicate:
    async def is_listed(ctx: Context, call: ToolCall) -> bool:
        # Asking is the safe side, so a hyphen passes for an underscore.
        return any(matches(call.name.replace("-", "_"), it.replace("-", "_")) for it in names)

    return is_listed
