"""Each layer is linked to the next through a check that fails closed, and through the barrier that
keeps a stream from getting past a layer that has not seen it."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from inspect import iscoroutine
from typing import Any

from attrs import evolve
from returns.result import Failure, Success

from pipeline.core.blocking import BlockingContext
from pipeline.core.channel import Channel
from pipeline.core.context import Context
from pipeline.core.layer import Handler, Layer, Outcome, P, R
from pipeline.values.failures import REFUSALS, Crashed, HookError, StoreError
from pipeline.values.messages import TextChunk
from pipeline.values.pauses import Paused
from pipeline.values.payloads import POINT_OF, RESULT_TYPES, ModelResponse, Reply

logger = logging.getLogger("pipeline.streaming")

_OTHER_TEXT = (
    "returned other text than it streamed. A layer that edits text must edit the chunks too, or "
    "not be marked @streaming."
)


def chain(layers: Sequence[Layer[P, R]], next: Handler[P, R], kind: type) -> Handler[P, R]:
    """The layers linked, outermost first, in front of `next`. `kind` is the payload's type."""
    for layer in reversed(layers):
        next = link(layer, next, kind)
    return next


def link(
    layer: Layer[P, R], next: Handler[P, R], kind: type, if_changed: Handler[P, R] | None = None
) -> Handler[P, R]:
    """A layer in front of `next`. A tool call that is not yet final goes to `if_changed`."""
    call = layer.call

    async def linked(ctx: Context, payload: P) -> Outcome[R]:
        if if_changed and payload is not ctx.final.call:  # type: ignore[union-attr]
            return await if_changed(checked(ctx, payload, kind), payload)
        site, channel = ctx.site, ctx.channel
        earlier = site.result
        try:
            if channel is None or layer.streams:
                result = await call(ctx, payload, next)
            else:
                result = await call(_held_back(ctx, layer.name), payload, next)
        except Exception as error:
            checked(ctx, payload, kind)
            result = Failure(_raised(error, layer.name))
        if result is site.result and channel is site.completed_on:  # An inner link has seen to it.
            return result  # type: ignore[no-any-return]
        return await _vetted(result, checked(ctx, payload, kind), kind, layer.name, earlier)

    return linked


def innermost(
    handler: Callable[..., Awaitable[Any]],
    kind: type,
    name: str = "",
    if_changed: Handler[P, R] | None = None,
) -> Handler[P, R]:
    """The end of a chain. With no `name`, it goes by that of the call's model, tool or agent."""
    expected = RESULT_TYPES.get(kind)

    async def linked(ctx: Context, payload: P) -> Outcome[R]:
        if type(ctx) is not Context or type(payload) is not kind:
            ctx = checked(ctx, payload, kind)
        if if_changed and payload is not ctx.final.call:  # type: ignore[union-attr]
            return await if_changed(ctx, payload)
        site, channel = ctx.site, ctx.channel
        try:
            result: Outcome[R] = await handler(ctx, payload)
        except Exception as error:
            result = Failure(_raised(error, name or site.subject))
        if not name and type(result) is Success and type(result.unwrap()) is expected:
            site.answered = payload, result
            if channel is None or channel.forward is None:
                site.result, site.completed_on = result, channel
                return result
        return await _vetted(result, ctx, kind, name or site.subject, site.result)

    return linked


async def _vetted(result: Any, ctx: Context, kind: type, name: str, earlier: Any) -> Outcome[Any]:
    """The result once its text is all sent, or a failure with its maker's name on it."""
    site, channel, expected = ctx.site, ctx.channel, RESULT_TYPES.get(kind, object)
    if type(result) is not Success or not isinstance(result.unwrap(), expected):
        failure = _failure(result, name, expected)
    else:
        try:
            if not (channel and channel.forward) or await _sent_the_rest(ctx, channel, result):
                if site.point == POINT_OF.get(kind):  # And not a side call, of another type.
                    site.result, site.completed_on = result, channel
                return result
            failure = Crashed(f"{name} {_OTHER_TEXT}")
        except Exception as error:
            failure = _raised(error, name)
    return attributed(failure, ctx, name, None if site.result is earlier else site.result)


def _raised(error: Exception, name: str) -> HookError:
    if isinstance(error, Paused | StoreError):  # By the services of `ctx`.
        return error
    if isinstance(error, _Misuse):
        return Crashed(f"{name} {error}", cause=error)
    # Its message may hold a secret, so that stays on the cause.
    return Crashed(
        f"{name} raised {type(error).__name__}. See this failure's `cause`.", cause=error
    )


class _Misuse(TypeError):
    """Raised in the layer that called `next` wrongly, so that it is the one to be named."""


def checked(ctx: object, payload: object, kind: type) -> Context:
    """The context that `next` was given, if it and the payload are of the right types."""
    own = ctx.awaiting if isinstance(ctx, BlockingContext) else ctx
    if isinstance(own, Context) and (kind not in RESULT_TYPES or isinstance(payload, kind)):
        return own
    given = f"{type(ctx).__name__}, {type(payload).__name__}"
    raise _Misuse(f"called next({given}). Expected next(Context, {kind.__name__}).")


def _failure(result: Any, name: str, expected: type) -> HookError:
    """The failure in a proper result, and otherwise a crash that says what was wrong."""
    cause = None
    match result:
        case Failure(HookError() as failure):
            return failure
        case Success(value):
            got = f"Success({type(value).__name__})"
        case Failure(value):
            got, cause = f"Failure({type(value).__name__})", value
        case None:
            got = "None (is a `return` missing?)"
        case _ if iscoroutine(result):
            result.close()
            got = "a coroutine (is an `await` missing?)"
        case _:
            got = type(result).__name__
    message = f"{name} returned {got}. Expected Success({expected.__name__}) or Failure(HookError)."
    return Crashed(message, cause=cause if isinstance(cause, Exception) else None)


def attributed(failure: HookError, ctx: Context, maker: str, inner: Any = None) -> Outcome[Any]:
    """The failure with its maker named. A rewording of the `inner` result keeps that one's."""
    site, before = ctx.site, inner.failure() if type(inner) is Failure else None
    if failure is not before:
        original = before if type(before) is type(failure) is not Crashed else None
        if failure.point is None:
            layer = failure.layer or (original.layer if original else maker)
            failure = failure.replace(layer=layer, point=original.point if original else site.point)
        if isinstance(failure, REFUSALS):
            site.run.note_refusal(failure, original)
    site.result, site.completed_on = Failure(failure), ctx.channel
    return site.result  # type: ignore[no-any-return]


def _held_back(ctx: Context, name: str) -> Context:
    if ctx.streaming and name not in ctx.site.run.buffering:
        ctx.site.run.buffering |= {name}
        logger.warning("%r buffers the stream, as it is not marked @streaming.", name)
    return ctx.muted()


async def _sent_the_rest(ctx: Context, channel: Channel, result: Outcome[Any]) -> bool:
    """Make the chunks add up to the result's text. It is too late if they began otherwise."""
    value, id = result.unwrap(), ctx.site.key
    if isinstance(value, ModelResponse):
        text, sent = value.text, channel.text(id)
        if not text.startswith(sent):
            return False
        await ctx.send(TextChunk(text[len(sent) :]))
    elif isinstance(value, Reply):
        for said in value.earlier:
            if said.text.startswith(sent := channel.text(said.message_id)):
                await ctx.send(evolve(said, text=said.text.removeprefix(sent)))
            channel.closed.add(said.message_id)
        # An agent may have sent several messages, and its reply is one of them, or a new one.
        ids = [sent_id for sent_id in channel.within(id) if sent_id not in channel.closed]
        if value.text not in map(channel.text, reversed(ids)):
            if ids and value.text.startswith(channel.text(ids[-1])):
                id = ids[-1]
            rest = value.text.removeprefix(channel.text(id))
            await ctx.send(TextChunk(rest, value.agent_name or ctx.agent_name, id))
    return True
