"""A model is any handler of requests. This is what makes calling one safe and counted."""

from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure, Success

from pipeline.blocking import is_async, on_thread
from pipeline.context import Context
from pipeline.failures import ModelError
from pipeline.layer import Handler, Outcome, name_of
from pipeline.payloads import ModelRequest, ModelResponse
from pipeline.stack import Stack
from pipeline.usage import NO_USAGE

Model: TypeAlias = Handler[ModelRequest, ModelResponse]


def metered(model: Model) -> Model:
    """`model`, for a layer to call on the side: it cannot raise, and its spend counts to the run.

    Call it with `ctx.muted()`, unless its answer is to be the layer's own.
    """
    name, call = name_of(model), Stack[ModelRequest, ModelResponse]().wrap(counted(model))

    async def side_call(ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        return await call(ctx, evolve(request, model=name))

    side_call.__name__ = name
    return side_call


def _off_the_loop(model: Any) -> Model:
    return lambda ctx, request: on_thread(lambda ctx: model(ctx, request), ctx)


def counted(model: Model) -> Model:
    """`model` as the innermost handler. One with `with_name` follows edits of `request.model`."""
    name, with_name = name_of(model), getattr(model, "with_name", None)
    if not is_async(model):
        model = _off_the_loop(model)

    async def call(ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        run = ctx._run
        earlier = len(run.spends)
        chosen = (
            with_name(request.model) if with_name and request.model not in ("", name) else model
        )
        result: Outcome[ModelResponse] = await chosen(ctx, request)
        if type(result) is Success and isinstance(response := result.unwrap(), ModelResponse):
            usage = response.usage
            # The built-in models count for themselves, as a layer may call them directly.
            if usage is not NO_USAGE and not any(usage is it for it in run.spends[earlier:]):
                run.spend(usage)
            if not response.message.parts:
                return Failure(ModelError(f"{name} gave an empty answer.", retryable=True))
        return result

    call.__name__ = name
    return call
