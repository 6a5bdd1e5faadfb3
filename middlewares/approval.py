"""Makes a tool call wait for a person."""

import json
from collections.abc import Iterable

from returns.result import Failure

from middlewares._parts.access import Predicate, verdict
from middlewares._parts.options import (
    check_function,
    check_type,
    name_of,
    read_names,
)
from middlewares._parts.terms import tokens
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
        reason: What the reviewer is told, as `Pending.reason`.
    """
    needs_approval, shown = _read_tools(tools)
    check_type(str, reason=reason)

    @describe(
        "approval",
        {"tools": shown},
        points=["tool"],
        roles=["policy"],
        inside={"rewriter": "a call could change after it was approved"},
    )
    @streaming
    async def layer(
        ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        if isinstance(ctx.decision, Reject):
            return Failure(Denied(f"A person declined this call. {ctx.decision.reason}".strip()))
        if ctx.decision is not None and _spelled(ctx.decided_call or call) == _spelled(call):
            return await next(ctx, call)
        needed = await verdict("approval", needs_approval, ctx, call)
        if isinstance(needed, Crashed):
            return Failure(needed)
        return Failure(Paused(reason, call=call)) if needed else await next(ctx, call)

    return layer


def _spelled(call: ToolCall) -> str:
    """Compared as JSON, since `1 == True` in Python."""
    return json.dumps([call.name, call.args], sort_keys=True)


def _read_tools(tools: Iterable[str] | Predicate) -> tuple[Predicate, object]:
    """The tools as a predicate, and as an option to show."""
    if callable(tools):
        check_function(tools, 'Unless it is a list such as ["pay"], `tools`', "ctx", "call")
        return tools, name_of(tools)
    listed = read_names(tools, '`tools` must be a list of names, such as ["pay"], or a predicate.')
    names = frozenset(map(tokens, listed))
    return lambda ctx, call: tokens(call.name) in names, listed
