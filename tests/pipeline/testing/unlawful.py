"""Layers with the faults that people write, each under the law that it breaks."""

import asyncio

from attrs import evolve
from returns.result import Failure, Success

from pipeline import Message, ModelResponse, Paused, Set, ToolCall, after, before, streaming


async def forgets_to_return(ctx, payload, next):
    await next(ctx, payload)


async def forgets_to_await(ctx, payload, next):
    return next(ctx, payload)


async def returns_text(ctx, payload, next):
    return (await next(ctx, payload)).map(lambda response: response.text)


@after
def reads_first_part(ctx, response):
    assert response.message.parts[0] is not None
    return response


async def unwraps(ctx, payload, next):
    return Success((await next(ctx, payload)).unwrap())


async def apologises(ctx, payload, next):
    return (await next(ctx, payload)).lash(lambda _: Success(ModelResponse("Sorry.")))


async def retries_anything(ctx, payload, next):
    result = await next(ctx, payload)
    return await next(ctx, payload) if isinstance(result, Failure) else result


async def catches_everything(ctx, payload, next):
    try:
        return await next(ctx, payload)
    except BaseException:
        return Success(ModelResponse("Sorry."))


def blocks_and_catches(ctx, payload, next):
    try:
        return next(ctx, payload)
    except asyncio.CancelledError:
        return next(ctx, payload)


@after
def rebuilds_from_text(ctx, response):
    return ModelResponse(Message.model(response.text))


@after
def rebuilds_calls(ctx, response):
    parts = response.message.parts
    parts = [ToolCall(it.name, it.args, it.id) if type(it) is ToolCall else it for it in parts]
    return evolve(response, message=Message.model(*parts))


@before
def keeps_the_last_message(ctx, request):
    return evolve(request, messages=request.messages[-1:])


@streaming
async def edits_only_the_result(ctx, payload, next):
    return (await next(ctx, payload)).map(lambda response: response.map_text(str.upper))


@streaming
async def edits_chunk_by_chunk(ctx, payload, next):
    def hide(text):
        return text.replace("swordfish", "***")

    inner = ctx.with_send(lambda chunk: ctx.send(evolve(chunk, text=hide(chunk.text))))
    return (await next(inner, payload)).map(lambda response: response.map_text(hide))


@streaming
async def retries_mid_stream(ctx, payload, next):
    result = await next(ctx, payload)
    again = isinstance(result, Failure) and not isinstance(result.failure(), Paused)
    return await next(ctx, payload) if again else result


def caches_for_everyone():
    answers = {}

    async def layer(ctx, request, next):
        if request.messages not in answers:
            if isinstance(result := await next(ctx, request), Failure):
                return result
            answers[request.messages] = result
        return answers[request.messages]

    return layer


class KeepsTheUserOnSelf:
    async def __call__(self, ctx, payload, next):
        self.user = ctx.user_id
        result = await next(ctx, payload)
        await ctx.apply(Set("served", self.user))
        return result


UNLAWFUL = {
    "type": [forgets_to_return, forgets_to_await, returns_text],
    "empty": [reads_first_part],
    "failures": [unwraps],
    "pause": [apologises, retries_anything],
    "cancellation": [catches_everything, blocks_and_catches],
    "signatures": [rebuilds_from_text, rebuilds_calls, keeps_the_last_message],
    "chunks": [edits_only_the_result, edits_chunk_by_chunk, retries_mid_stream],
    "users": [caches_for_everyone(), KeepsTheUserOnSelf()],
}
