"""Keeps a model's request within a number of messages or tokens."""

from collections.abc import Callable

from attrs import evolve

from middlewares._parts.conversations import estimate, measurer, newest
from middlewares._parts.options import check_function, read_limits
from pipeline import (
    Context,
    Handler,
    Layer,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    describe,
    streaming,
)

__all__ = ["trim"]


def trim(
    max_messages: int | None = None,
    *,
    max_tokens: int | None = None,
    count_tokens: Callable[[Message], int] = estimate,
) -> Layer[ModelRequest, ModelResponse]:
    """Send the model only the newest turns that fit. The stored history keeps everything.

    A turn that is too long by itself loses its oldest rounds of tool calls. Its user message and
    its last round are always sent, even over the limit. Calls stay or go with their results.

    Args:
        max_messages: The most messages to send.
        max_tokens: The most tokens in those messages. Instructions and tools are not counted.
        count_tokens: The tokens in one message, asked once for each. By default, an estimate.
    """
    limits = read_limits(max_messages=max_messages, max_tokens=max_tokens)
    check_function(count_tokens, "`count_tokens`", "message")
    measure = measurer(count_tokens if max_tokens else lambda message: 0)

    def fits(messages: int, tokens: int) -> bool:
        return messages <= (max_messages or messages) and tokens <= (max_tokens or tokens)

    @describe(
        "trim",
        limits,
        points=["model"],
        roles=["trim"],
        inside={"compact": "old turns would be dropped before they could be summarised"},
    )
    @streaming
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        end = measure(request.messages)
        if not fits(end.messages, end.tokens):
            request = evolve(request, messages=newest(request.messages, end, fits))
        return await next(ctx, request)

    return layer
