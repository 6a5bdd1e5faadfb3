"""Adds instructions that are computed for each model call."""

from collections.abc import Awaitable, Callable
from inspect import signature
from typing import Any

from attrs import evolve
from returns.result import Failure

from middlewares._parts.options import check_function, name_of
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    ModelRequest,
    ModelResponse,
    Outcome,
    as_async,
    describe,
    resolved,
    streaming,
)

__all__ = ["instruct"]


def instruct(
    fn: Callable[[Any], Awaitable[str | None] | str | None],
) -> Layer[ModelRequest, ModelResponse]:
    """Append `fn(state)` to the instructions, for this call only. `None` or "" adds nothing.

    As with a tool, a parameter named `ctx` gets the whole context.
    """
    check_function(fn, "The argument of instruct", "state")
    takes_ctx = next(iter(signature(fn).parameters)) in ("ctx", "context")

    @describe("instruct", {"fn": name_of(fn)}, points=["model"])
    @streaming
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        extra = await (as_async(fn)(ctx) if takes_ctx else resolved(fn(ctx.state)))
        if not isinstance(extra, str | None):
            message = f"The function of instruct returned {type(extra).__name__}. Expected a str."
            return Failure(Crashed(message, layer="instruct"))
        if extra:
            joined = f"{request.instructions}\n\n{extra}" if request.instructions else extra
            request = evolve(request, instructions=joined)
        return await next(ctx, request)

    return layer
