"""Bound the time that a call may take."""

import asyncio
from typing import Any

from returns.result import Failure

from middlewares._parts.options import check_seconds
from pipeline import (
    Context,
    Handler,
    HookError,
    Layer,
    LimitExceeded,
    ModelError,
    ModelRequest,
    Outcome,
    TextChunk,
    ToolCall,
    ToolError,
    describe,
    streaming,
)

__all__ = ["timeout"]


def timeout(seconds: float) -> Layer[Any, Any]:
    """Cancel whatever is inside this layer once it has taken `seconds`.

    A model call fails with a retryable `ModelError`, and its wait for a stream's reader is not
    counted. A tool call fails with a `ToolError`, which is retryable only if the tool had not
    begun. Anything else fails with `LimitExceeded`.
    """
    check_seconds(seconds=seconds)
    late = f"timed out after {seconds:g} s"

    def failure(ctx: Context, payload: object, cause: TimeoutError) -> HookError:
        if isinstance(payload, ModelRequest):
            return ModelError(f"The model {late}.", retryable=True, cause=cause)
        if not isinstance(payload, ToolCall):
            return LimitExceeded(f"{ctx.agent_name} {late}.", cause=cause)
        if ctx.started:
            return ToolError(
                f"The call {late}. It is not known whether it took effect.", cause=cause
            )
        message = f"The call {late}, before the tool began. It was not run."
        return ToolError(message, retryable=True, cause=cause)

    @describe("timeout", {"seconds": seconds})
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        try:
            if ctx.streaming and isinstance(payload, ModelRequest):
                return await _less_the_readers_time(seconds, ctx, payload, next)
            async with asyncio.timeout(seconds):
                return await next(ctx, payload)
        except TimeoutError as error:
            return Failure(failure(ctx, payload, error))

    return layer


async def _less_the_readers_time(
    seconds: float, ctx: Context, request: ModelRequest, next: Handler[Any, Any]
) -> Outcome[Any]:
    """Moving a timer for each chunk would be slow, so it is looked at only when it falls due."""
    loop = asyncio.get_running_loop()
    deadline, sending, overdue = loop.time() + seconds, 0, False
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer, overdue
        overdue = bool(sending)
        if not sending and loop.time() < deadline:
            timer = loop.call_at(deadline, check)
        elif not sending:
            limit.reschedule(deadline)

    async def send(chunk: TextChunk) -> None:
        nonlocal deadline, sending
        began, sending = loop.time(), sending + 1
        try:
            await ctx.send(chunk)
        finally:
            deadline, sending = deadline + loop.time() - began, sending - 1
        if overdue:
            check()

    timer = loop.call_at(deadline, check)
    try:
        async with asyncio.timeout(None) as limit:
            return await next(ctx.with_send(send), request)
    finally:
        timer.cancel()
