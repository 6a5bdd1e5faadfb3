"""Bound the time that a call may take."""

import asyncio
from typing import Any

from returns.result import Failure

from middlewares._parts.options import check_seconds
from pipeline import (
    Context,
    Handler,
    Layer,
    LimitExceeded,
    ModelError,
    ModelRequest,
    Outcome,
    ToolCall,
    ToolError,
    describe,
    streaming,
)

__all__ = ["timeout"]


def timeout(seconds: float) -> Layer[Any, Any]:
    """Cancel whatever is inside this layer once it has taken `seconds`.

    A model call fails with a retryable `ModelError`. A tool call fails with a `ToolError` that is
    not retryable, as it may have taken effect. Anything else fails with `LimitExceeded`.
    """
    check_seconds(seconds=seconds)
    late = f"timed out after {seconds:g} s."

    @describe("timeout", {"seconds": seconds})
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        try:
            async with asyncio.timeout(seconds):
                return await next(ctx, payload)
        except TimeoutError as error:
            if isinstance(payload, ModelRequest):
                return Failure(ModelError(f"The model {late}", retryable=True, cause=error))
            if isinstance(payload, ToolCall):
                message = f"The call {late} It is not known whether it took effect."
                return Failure(ToolError(message, cause=error))
            return Failure(LimitExceeded(f"{ctx.agent_name} {late}", cause=error))

    return layer
