"""Composition. Each layer is linked to the next through a check that fails closed, and through
the barrier that keeps a stream from getting past a layer that has not seen it."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from inspect import iscoroutine
from typing import Any, Generic, cast

from attrs import frozen
from returns.result import Failure, Success

from pipeline.core.blocking import is_async, resolved
from pipeline.core.channel import Channel
from pipeline.core.context import Context
from pipeline.core.layer import (
    Handler,
    Layer,
    Middleware,
    Outcome,
    P,
    R,
    as_layer,
    check_arity,
    name_of,
)
from pipeline.values.display import Drawn
from pipeline.values.events import TextChunk
from pipeline.values.failures import Crashed, HookError, StoreError
from pipeline.values.pauses import Paused
from pipeline.values.payloads import RESULT_TYPES, ModelResponse, Reply

_EXPECTED: dict[type, type] = defaultdict(lambda: object, RESULT_TYPES)
logger = logging.getLogger("pipeline.streaming")


@frozen(init=False, repr=False)
class Stack(Drawn, Generic[P, R]):
    """Layers in order, the first outermost. A stack is itself a middleware."""

    layers: tuple[Layer[P, R], ...]

    def __init__(self, *middlewares: Middleware[P, R]) -> None:
        layers: list[Layer[P, R]] = []
        for middleware in middlewares:
            if isinstance(middleware, Stack):
                layers += middleware.layers
            else:
                layers.append(layer := as_layer(middleware))
                hint = "If it is a factory, call it. Lift a smaller function with before or after."
                check_arity(layer.source, ("ctx", "payload", "next"), hint)
        object.__setattr__(self, "layers", tuple(layers))

    def wrap(self, handler: Handler[P, R]) -> Handler[P, R]:
        """A handler that runs `handler` inside these layers, and raises only cancellation."""
        run: Any = handler
        if not is_async(handler):
            run = lambda ctx, it: resolved(cast(Any, handler)(ctx, it))  # noqa: E731
        return chain(self.layers, _link(run, name_of(handler), True, None))

    async def __call__(self, ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        return await chain(self.layers, next)(ctx, payload)

    def __add__(self, other: "Stack[P, R]") -> "Stack[P, R]":
        return Stack(self, other) if isinstance(other, Stack) else NotImplemented

    def __iter__(self) -> Iterator[Layer[P, R]]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"Stack({', '.join(map(repr, self.layers))})"


def chain(layers: Sequence[Layer[P, R]], next: Handler[P, R]) -> Handler[P, R]:
    """The layers linked, outermost first, in front of `next`."""
    for layer in reversed(layers):
        next = _link(layer._call, layer.name, layer.streams, next)
    return next


def _link(
    call: Callable[..., Awaitable[Any]], name: str, streams: bool, next: Handler[P, R] | None
) -> Handler[P, R]:
    """A layer in front of `next` or, with no `next`, the innermost handler."""

    async def linked(ctx: Context, payload: P) -> Outcome[R]:
        channel = ctx._channel
        try:
            if next is None:
                result = await call(ctx, payload)
            elif channel is None or streams:
                result = await call(ctx, payload, next)
            else:
                result = await call(_held_back(ctx, name), payload, next)
            # This runs for every layer, so it avoids method calls such as `get` and `unwrap`.
            expected = _EXPECTED[type(payload)]
            if type(result) is not Success or not isinstance(result._inner_value, expected):
                return _failure(result, name, expected)
            if channel is not None and channel.forward is not None:
                return await _send_the_rest(ctx, channel, result, name)
        except (Paused, StoreError) as failure:  # Raised by the services of `ctx`.
            return Failure(failure)
        except Exception as error:
            # Its message may hold a secret, so that stays on the cause.
            message = f"{name} raised {type(error).__name__}. See this failure's `cause`."
            return Failure(Crashed(message, layer=name, cause=error))
        return result

    return linked


def _failure(result: Any, name: str, expected: type) -> Outcome[Any]:
    """The result if it is a proper failure, and otherwise a crash that says what was wrong."""
    if isinstance(result, Failure) and isinstance(result.failure(), HookError):
        return result
    if iscoroutine(result):
        result.close()
        got = "a coroutine (is an `await` missing?)"
    elif isinstance(result, Success):
        got = f"Success({type(result.unwrap()).__name__})"
    elif isinstance(result, Failure):
        got = f"Failure({type(result.failure()).__name__})"
    else:
        got = "None (is a `return` missing?)" if result is None else type(result).__name__
    cause = result.failure() if isinstance(result, Failure) else None
    message = f"{name} returned {got}. Expected Success({expected.__name__}) or Failure(HookError)."
    return Failure(
        Crashed(message, layer=name, cause=cause if isinstance(cause, Exception) else None)
    )


def _held_back(ctx: Context, name: str) -> Context:
    if ctx.streaming and name not in ctx._run.buffering:
        ctx._run.buffering |= {name}
        logger.warning("%r buffers the stream, as it is not marked @streaming.", name)
    return ctx.muted()


async def _send_the_rest(
    ctx: Context, channel: Channel, result: Outcome[R], name: str
) -> Outcome[R]:
    """Make the chunks add up to the result's text."""
    value, id = result.unwrap(), ctx._message_id()
    if isinstance(value, ModelResponse):
        text, sent = value.text, channel.text(id)
        if not text.startswith(sent):
            message = (
                f"{name} returned other text than it streamed. A layer that edits text must edit "
                "the chunks too, or not be marked @streaming."
            )
            return Failure(Crashed(message, layer=name))
        await ctx.send(TextChunk(text[len(sent) :]))
    elif isinstance(value, Reply):
        # An agent may have sent several messages, and its reply is one of them, or a new one.
        ids = channel.within(id)
        if value.text not in map(channel.text, reversed(ids)):
            if ids and value.text.startswith(channel.text(ids[-1])):
                id = ids[-1]
            rest = value.text.removeprefix(channel.text(id))
            await ctx.send(TextChunk(rest, value.agent_name or ctx.agent_name, id))
    return result
