"""Adds instructions that are computed for each model call."""

from collections.abc import Awaitable, Callable
from inspect import signature
from typing import Any

from attrs import evolve
from returns.result import Failure

from middlewares._access import check_function
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    ModelRequest,
    ModelResponse,
    Outcome,
    describe,
    resolved,
    streaming,
)

__all__ = ["instruct"]


def instruct(
    fn: Callable[[Any], Awaitable[str | None] | str | None],
) -> Layer[ModelRequest, ModelResponse]:
    """Append `fn(ctx)` to the instructions, for this model call only. `None` or "" adds nothing.

    A function whose parameter is named `state` gets `ctx.state` alone.
    """
    check_function(fn, "The argument of instruct", "ctx")
    takes_state = list(signature(fn).parameters)[:1] == ["state"]

    @describe("instruct", {"fn": getattr(fn, "__name__", type(fn).__name__)}, points=["model"])
    @streaming
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        extra = await resolved(fn(ctx.state if takes_state else ctx))
        if not isinstance(extra, str | None):
            message = f"The function of instruct returned {type(extra).__name__}. Expected a str."
            return Failure(Crashed(message, layer="instruct"))
        if extra:
            joined = f"{request.instructions}\n\n{extra}" if request.instructions else extra
            request = evolve(request, instructions=joined)
        return await next(ctx, request)

    return layer
