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
from pipeline.values.messages import Message, TextChunk
from pipeline.values.pauses import Paused
from pipeline.values.payloads import RESULT_TYPES, ModelResponse, Reply

logger = logging.getLogger("pipeline.streaming")

_OTHER_TEXT = (
    "returned other text than it streamed. A layer that edits text must edit the chunks too, or "
    "not be marked @streaming."
)


def chain(layers: Sequence[Layer[P, R]], next: Handler[P, R], kind: type) -> Handler[P, R]:
    """The layers linked, outermost first, in front of `next`. `kind` is the payload's type."""
    for layer in reversed(layers):
        next = link(layer.call, kind, layer.name, next, layer.streams)
    return next


def link(
    call: Callable[..., Awaitable[Any]],
    kind: type,
    name: str = "",
    next: Handler[P, R] | None = None,
    streams: bool = True,
    if_changed: Handler[P, R] | None = None,
) -> Handler[P, R]:
    """A layer in front of `next` or, with no `next`, the innermost handler.

    With no `name`, it goes by that of the call's model, tool or agent. A tool call that is no
    longer the context's final one goes to `if_changed` instead.
    """
    accepted = kind if kind in RESULT_TYPES else object
    expected = RESULT_TYPES.get(kind, object)

    async def linked(ctx: Context, payload: P) -> Outcome[R]:
        if type(ctx) is not Context or type(payload) is not kind:
            ctx = checked(ctx, payload, accepted)
        if if_changed and ctx.final and payload is not ctx.final.call:
            return await if_changed(ctx, payload)
        site, channel = ctx.site, ctx.channel
        site.result = None
        if kind is Message:
            site.message = payload  # type: ignore[assignment]
        try:
            if next is None:
                result: Outcome[R] = await call(ctx, payload)
            elif channel is None or streams:
                result = await call(ctx, payload, next)
            else:
                result = await call(_held_back(ctx, name), payload, next)
            if result is site.result and channel is None and result is not None:
                return result  # The link further in has checked it.
            if type(result) is not Success or not isinstance(result.unwrap(), expected):
                failure = _failure(result, name or site.subject, expected)
            elif not (channel and channel.forward) or await _sent_the_rest(ctx, channel, result):
                site.result = result
                return result
            else:
                failure = Crashed(f"{name or site.subject} {_OTHER_TEXT}")
        except (Paused, StoreError) as raised:  # By the services of `ctx`.
            failure = raised
        except _Misuse as misuse:
            failure = Crashed(f"{name or site.subject} {misuse}", cause=misuse)
        except Exception as error:  # Its message may hold a secret, so that stays on the cause.
            what = f"raised {type(error).__name__}. See this failure's `cause`."
            failure = Crashed(f"{name or site.subject} {what}", cause=error)
        return attributed(failure, ctx, name or site.subject)

    return linked


class _Misuse(TypeError):
    """Raised in the layer that called `next` wrongly, so that it is the one to be named."""


def checked(ctx: object, payload: object, kind: type) -> Context:
    """The context that `next` was given, if it and the payload are of the right types."""
    own = ctx.awaiting if isinstance(ctx, BlockingContext) else ctx
    if isinstance(own, Context) and isinstance(payload, kind):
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


def attributed(failure: HookError, ctx: Context, maker: str) -> Outcome[Any]:
    """The failure with its maker named. One that was only put in other words keeps its first."""
    site = ctx.site
    inner = site.result.failure() if isinstance(site.result, Failure) else None
    if failure is not inner:
        original = inner if type(inner) is type(failure) is not Crashed else None
        if failure.point is None:
            layer = failure.layer or (original.layer if original else maker)
            failure = failure.replace(layer=layer, point=original.point if original else site.point)
        if isinstance(failure, REFUSALS):
            site.run.note_refusal(failure, original)
    site.result = result = Failure(failure)
    return result


def _held_back(ctx: Context, name: str) -> Context:
    if ctx.streaming and name not in ctx.site.run.buffering:
        ctx.site.run.buffering.add(name)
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
