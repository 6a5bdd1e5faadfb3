"""A model is any handler of requests. This is what makes calling one safe and counted."""

from collections.abc import Awaitable
from functools import partial
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure, Success

from pipeline.core.blocking import is_async, on_thread
from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome, name_of
from pipeline.core.run import Run
from pipeline.core.stack import Stack
from pipeline.values.failures import ModelError
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE

Model: TypeAlias = Handler[ModelRequest, ModelResponse]


def metered(model: Model) -> Model:
    """`model`, for a layer to call on the side: it cannot raise, and its spend counts to the run.

    Call it with `ctx.muted()`, unless its answer is to be the layer's own.
    """
    name, route = name_of(model), routed(model)

    async def counting(ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        earlier = len(ctx._run.spends)
        return counted(await route(ctx, evolve(request, model=name)), name, ctx._run, earlier)

    counting.__name__ = name
    call = Stack[ModelRequest, ModelResponse]().wrap(counting)
    call.__name__ = name
    return call


def routed(model: Any) -> Model:
    """`model`, off the loop if it is sync. One with `with_name` follows `request.model`."""
    own_names, with_name = ("", name_of(model)), getattr(model, "with_name", None)
    own: Model = model if is_async(model) else partial(_off_the_loop, model)
    if with_name is None:
        return own
    return lambda ctx, it: (own if it.model in own_names else with_name(it.model))(ctx, it)


def _off_the_loop(model: Any, ctx: Context, request: ModelRequest) -> Awaitable[Any]:
    return on_thread(lambda ctx: model(ctx, request), ctx)


def counted(
    result: Outcome[ModelResponse], name: str, run: Run, earlier: int
) -> Outcome[ModelResponse]:
    """A model's result, counted and checked. The run had `earlier` spends before the call."""
    if type(result) is Success and isinstance(response := result.unwrap(), ModelResponse):
        usage = response.usage
        # The built-in models count for themselves, as a layer may call them directly.
        if usage is not NO_USAGE and id(usage) not in map(id, run.spends[earlier:]):
            run.spend(usage)
        if not response.message.parts:
            return Failure(ModelError(f"{name} gave an empty answer.", retryable=True))
    return result
