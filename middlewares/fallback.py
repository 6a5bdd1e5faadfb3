"""Ask another model when one fails."""

import logging

from returns.result import Failure

from pipeline import (
    Context,
    Handler,
    Layer,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    Outcome,
    describe,
    metered,
    streaming,
)

__all__ = ["fallback"]

logger = logging.getLogger("middlewares.fallback")

_SKIPPED = "the other models are called directly, so their calls would skip that layer"


def fallback(*models: Model) -> Layer[ModelRequest, ModelResponse]:
    """After a `ModelError`, ask each of `models` in turn, unless a chunk has already gone out.

    They are called directly, not through the layers inside this one. A refusal, a pause or a
    crash is final. If every model fails, the last failure is the result.
    """
    if not models or not all(map(callable, models)):
        raise TypeError("fallback takes one or more models, as in fallback(Gemini(name), other).")
    spares = [metered(model) for model in models]

    @describe(
        "fallback",
        {"models": [spare.__name__ for spare in spares]},
        points=["model"],
        inside=dict.fromkeys(["policy", "redact", "mask", "hide_tools", "budget"], _SKIPPED),
    )
    @streaming
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        result = await next(ctx, request)
        for spare in spares:
            failed = isinstance(result, Failure) and isinstance(result.failure(), ModelError)
            if not failed or ctx.delivered:
                break
            logger.warning("A model call failed, so %r is asked instead.", spare.__name__)
            result = await spare(ctx, request)
        return result

    return layer
