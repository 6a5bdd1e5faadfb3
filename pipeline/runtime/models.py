"""A model is any handler of requests. This is what makes calling one safe and counted."""

from collections.abc import Awaitable
from functools import partial
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure, Success

from pipeline.core.blocking import is_async
from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome, name_of
from pipeline.core.links import innermost
from pipeline.core.threads import on_thread
from pipeline.values.failures import ModelError
from pipeline.values.ids import new_id
from pipeline.values.messages import Message, ToolCall
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE, ModelName, Usage

Model: TypeAlias = Handler[ModelRequest, ModelResponse]


class Route:
    """A model, ready to be called. One that has `with_name` follows an edit of `request.model`."""

    def __init__(self, model: Any) -> None:
        self.name, self._model = name_of(model), model
        self.model = getattr(model, "innermost", model)  # Without the layers of `Stack.wrap`.
        self._own: Model = model if is_async(model) else self._off_the_loop
        self._with_name = getattr(model, "with_name", None)

    def _off_the_loop(self, ctx: Context, request: ModelRequest) -> Awaitable[Any]:
        return on_thread(lambda ctx: self._model(ctx, request), ctx, self._model)

    def __call__(self, ctx: Context, request: ModelRequest) -> Awaitable[Outcome[ModelResponse]]:
        return self.ask(ctx, request)

    async def ask(self, ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        """The model's result. Whatever it reports and did not itself spend is counted here."""
        name, model = self.name, self._own
        if self._with_name and request.model not in ("", name):
            name, model = request.model, self._with_name(request.model)
        spent: list[Usage] = []
        result = await model(ctx.with_meters((partial(self._tally, ctx, name, spent),)), request)
        if type(result) is Success:
            answer = result.unwrap()
        else:  # The link says what is wrong with any other.
            answer = result.failure() if type(result) is Failure else None
        reported = getattr(answer, "usage", NO_USAGE)
        if reported is not NO_USAGE and (unspent := _unspent(reported, spent)) != NO_USAGE:
            ctx.spend(unspent, ModelName(getattr(answer, "model", ""), name, self.model))
        if type(answer) is ModelResponse and not answer.message.parts:
            return self.if_empty(result, name)
        return result

    def _tally(
        self, ctx: Context, name: str, spent: list[Usage], usage: Usage, spender: ModelName
    ) -> None:
        spent.append(usage)
        for meter in ctx.meters:
            meter(usage, spender if spender.model else ModelName(spender, name, self.model))

    def fitted(self, response: ModelResponse) -> ModelResponse:
        """A response that has left the stack, for the history."""
        return fit_for_history(response)

    def if_empty(self, result: Outcome[ModelResponse], name: str) -> Outcome[ModelResponse]:
        """What to give for a response that says and does nothing."""
        return Failure(ModelError(f"{name} gave an empty answer.", retryable=True))


def _unspent(reported: Usage, spent: list[Usage]) -> Usage:
    """What a model reports may be one of the calls that it counted, or their sum, or its own."""
    if not spent:
        return reported
    total = NO_USAGE
    for usage in reversed(spent):
        total += usage
        if reported in (usage, total):
            return NO_USAGE
    return reported.beyond(total) if reported.total_tokens > total.total_tokens else reported


def metered(model: Model) -> Model:
    """`model`, for a layer to call on the side: it cannot raise, and its spend counts to the run.

    Call it with `ctx.muted()`, unless its answer is to be the layer's own.
    """
    route = Route(model)

    async def named(ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        result = await route.ask(ctx, evolve(request, model=route.name))
        if isinstance(result, Success) and getattr(result.unwrap(), "model", None) == "":
            return Success(evolve(result.unwrap(), model=route.name))
        return result

    call: Model = innermost(named, ModelRequest, route.name)
    call.__name__ = route.name
    return call


def fit_for_history(response: ModelResponse) -> ModelResponse:
    """The response as the model's own message, with an id of its own on each call."""
    message, ids = response.message, {""}
    for part in message.parts:
        if isinstance(part, ToolCall):
            if part.id in ids:
                return _renamed(response)
            ids.add(part.id)
    return response if message.role == "model" else _renamed(response)


def _renamed(response: ModelResponse) -> ModelResponse:
    message = response.message
    taken, parts = {""}, []
    for part in message.parts:
        if isinstance(part, ToolCall):
            part = evolve(part, id=f"call_{new_id()}") if part.id in taken else part
            taken.add(part.id)
        parts.append(part)
    return evolve(response, message=Message("model", parts, provider=message.provider))
