"""Keeps a model's request within a number of messages or tokens."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attrs import evolve

from middlewares._parts.options import (
    check_function,
    read_limits,
)
from pipeline import (
    Context,
    Handler,
    Layer,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Part,
    Thought,
    ToolCall,
    ToolResult,
    describe,
    incremental,
    streaming,
)

__all__ = ["trim"]

_MEDIA_TOKENS = 1000  # A guess: it depends on the provider and on the file.


def _estimate(message: Message) -> int:
    """About four bytes to a token, and a few tokens for the message itself."""
    return 4 + sum(map(_part_tokens, message.parts))


def _part_tokens(part: Part) -> int:
    if isinstance(part, ToolCall):
        part = part.name + json.dumps(part.args, ensure_ascii=False)
    elif isinstance(part, ToolResult | Thought):
        part = part.text
    return len(part.encode(errors="replace")) // 4 if isinstance(part, str) else _MEDIA_TOKENS


def trim(
    max_messages: int | None = None,
    *,
    max_tokens: int | None = None,
    count_tokens: Callable[[Message], int] = _estimate,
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

    def add(last: _Place, message: Message) -> _Place:
        tokens = count_tokens(message) if max_tokens else 0
        return _Place(last.messages + 1, last.tokens + tokens, last)

    def fits(messages: int, tokens: int) -> bool:
        return messages <= (max_messages or messages) and tokens <= (max_tokens or tokens)

    measure = incremental(add, _Place(0, 0, None))

    @describe("trim", limits, points=["model"])
    @streaming
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        end = measure(request.messages)
        if not fits(end.messages, end.tokens):
            request = evolve(request, messages=_newest(request.messages, end, fits))
        return await next(ctx, request)

    return layer


class _Place(NamedTuple):
    """A gap between two messages: how much comes before it, and the gap before that."""

    messages: int
    tokens: int
    previous: "_Place | None"


def _newest(
    messages: Sequence[Message], end: _Place, fits: Callable[[int, int], bool]
) -> Sequence[Message]:
    """Walks back from the end, no further than the limit or the start of the current turn."""
    turn = None  # Where the oldest whole turn that fits starts.
    rounds: list[_Place] = []  # Where the model's messages start, newest first.
    question: Sequence[Message] = ()
    question_tokens, after = 0, end
    while (place := after.previous) is not None:
        role = messages[place.messages].role
        fitting = fits(end.messages - place.messages, end.tokens - place.tokens)
        if turn is not None and not fitting:
            break
        if role == "user" and fitting:
            turn = place
        elif role == "user":
            question, question_tokens = [messages[place.messages]], after.tokens - place.tokens
            break
        elif role == "model" and turn is None:
            rounds.append(place)
        after = place
    if turn is not None:
        return messages[turn.messages :]
    start = rounds[0] if rounds else end
    for it in rounds:
        if fits(
            len(question) + end.messages - it.messages, question_tokens + end.tokens - it.tokens
        ):
            start = it
    return (*question, *messages[start.messages :])
