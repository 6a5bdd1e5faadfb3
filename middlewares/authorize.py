"""Lets each user call only the tools that their role allows."""

from collections.abc import Mapping
from typing import Any

from returns.result import Failure

from middlewares._parts.access import TRANSFER, Rules, read_rules
from pipeline import (
    Context,
    Denied,
    Handler,
    Handoff,
    Layer,
    Outcome,
    ToolCall,
    describe,
    streaming,
)

__all__ = ["authorize"]


def authorize(rules: Rules) -> Layer[Any, Any]:
    """Deny the tool calls that `rules` do not allow. If the rules crash, the call does not run.

    `rules` is a predicate of `(ctx, call)`, or maps each tool's name or pattern to the roles that
    may call it. The role is `user:role` in the state, by default "user". Unlisted tools are for
    "admin" only.

    On the `handoff` stack, a handoff is a call of `transfer_to_<target>`, open to all if unlisted.
    """
    permits, options = read_rules("authorize", rules)

    @describe(
        "authorize",
        options,
        points=["tool", "handoff"],
        roles=["policy"],
        tools=[*rules, "*"] if isinstance(rules, Mapping) else (),  # It judges unlisted ones too.
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        is_handoff = isinstance(payload, Handoff)
        call = ToolCall(TRANSFER + payload.target) if is_handoff else payload
        allowed = await permits(ctx, call, is_handoff)
        if allowed is True:
            return await next(ctx, payload)
        return Failure(allowed or Denied(f"Permission denied: this user may not use {call.name}."))

    return layer
