"""Ask another model when one fails."""

import logging

from returns.result import Failure

from pipeline import (
    Context,
    Crashed,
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

_MUST_BE_OUTSIDE = dict.fromkeys(
    [
        *("policy", "redact", "mask", "hide_tools", "budget"),
        *("instruct", "trim", "compact", "validate"),
    ],
    "the other models are called directly, so their calls would skip that layer",
)


def fallback(*models: Model) -> Layer[ModelRequest, ModelResponse]:
    """When a model fails or raises, ask each of `models` in turn, unless a chunk has gone out.

    They are called directly, not through the layers inside this one. A refusal, a pause or a
    layer's crash is final. If every model fails, the last failure is the result.
    """
    if not models or not all(map(callable, models)):
        raise TypeError("fallback takes one or more models, as in fallback(Gemini(name), other).")
    spares = [metered(model) for model in models]

    @describe(
        "fallback",
        {"models": [spare.__name__ for spare in spares]},
        points=["model"],
        inside=_MUST_BE_OUTSIDE,
    )
    @streaming
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        asked, result = request.model, await next(ctx, request)
        for spare in spares:
            if not _failed(asked, result) or ctx.delivered:
                break
            logger.warning("The model %r failed, so %r is asked instead.", asked, spare.__name__)
            asked, result = spare.__name__, await spare(ctx, request)
        return result

    return layer


def _failed(model: str, result: Outcome[ModelResponse]) -> bool:
    match result:
        case Failure(ModelError()):
            return True
        case Failure(Crashed(layer=culprit)):
            return bool(model) and culprit == model
    return False
