"""Records each tool call before it runs."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from returns.result import Failure

from middlewares._parts.calls import CANCELLED, ending
from middlewares._parts.options import check_function
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    Outcome,
    ToolCall,
    ToolResult,
    describe,
    freeze,
    resolved,
    streaming,
)

__all__ = ["audit"]

logger = logging.getLogger(__name__)


def audit(sink: Callable[[Mapping[str, Any]], object]) -> Layer[ToolCall, ToolResult]:
    """Give `sink`, sync or async, one JSON record before each tool call and one after it.

    If the first cannot be written, the tool does not run. If the second cannot, that is logged and
    the result stands, since the tool has acted.

    A call that an inner layer changes is recorded again.
    """
    check_function(sink, "The sink of audit", "record")

    async def write(ctx: Context, call: ToolCall, event: str) -> Exception | None:
        decision = ctx.decision
        record = {
            "event": event,
            "time": ctx.now.isoformat(),
            "app": ctx.app,
            "user_id": ctx.user_id,
            "session_id": ctx.session_id,
            "invocation_id": ctx.invocation_id,
            "agent_name": ctx.agent_name,
            "call_id": call.id,
            "call_key": ctx.call_id,
            "tool": call.name,
            "args": call.args,
            "decision": type(decision).__name__.lower() if decision else None,
            "decided_by": decision.by if decision else None,
        }
        try:
            written = await resolved(sink(freeze(record)))
            if isinstance(written, Failure):
                written.unwrap()
        except Exception as error:
            return error
        return None

    @describe("audit", points=["tool"], roles=["audit"])
    @streaming
    async def layer(
        ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        if ctx.rehearsal:
            return await next(ctx, call)
        if (error := await write(ctx, call, "started")) is not None:
            message = f"The audit sink raised {type(error).__name__}, so the tool did not run."
            return Failure(Crashed(message, layer="audit", cause=error))
        result = CANCELLED
        try:
            result = await next(ctx, call)
            return result
        finally:
            if (error := await write(ctx, call, ending(result))) is not None:
                kind = type(error).__name__
                logger.error(
                    "The end of call %r was not recorded: the sink raised %s.", call.id, kind
                )

    return layer
