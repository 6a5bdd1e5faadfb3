"""What a conversation means, how long it is, and which part of it fits a limit."""

import json
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import NamedTuple

from middlewares._parts.digest import digest
from pipeline import Media, Message, Part, Thought, ToolCall, ToolResult, incremental

_MEDIA_TOKENS = 1000  # A guess: it depends on the provider and on the file.


def extended(earlier: tuple[str, list[str]], message: Message) -> tuple[str, list[str]]:
    """The digest of a conversation with one more message, and the ids of its latest calls.

    Caches and summaries are stored under it, so a change here loses them all.
    """
    so_far, call_ids = earlier
    parts = [_meaning(part, call_ids) for part in message.parts]
    return digest(so_far, message.role, parts), [call.id for call in message.tool_calls] or call_ids


def _meaning(part: Part, call_ids: list[str]) -> object:
    """A part without its ids and signatures, which differ from turn to turn."""
    if isinstance(part, str):
        return part
    if isinstance(part, ToolCall):
        return "call", part.name, part.args, part.malformed
    if isinstance(part, ToolResult):
        answers = call_ids.index(part.call_id) if part.call_id in call_ids else None
        media = [_meaning(item, call_ids) for item in part.media]
        return "result", answers, part.name, part.value, part.is_error, *media
    if isinstance(part, Thought):
        return "thought", part.text
    if isinstance(part, Media):
        content = sha256(part.data).hexdigest()
        return "media", part.mime_type, content, part.uri, part.name, part.provider
    return "opaque", part.provider


def estimate(message: Message) -> int:
    """About four bytes to a token, and a few tokens for the message itself."""
    return 4 + sum(map(_tokens, message.parts))


def _tokens(part: Part) -> int:
    match part:
        case str():
            return len(part.encode(errors="replace")) // 4
        case ToolCall():
            return _tokens(part.name + json.dumps(part.args, ensure_ascii=False))
        case ToolResult():
            return _tokens(part.text) + _MEDIA_TOKENS * len(part.media)
        case Thought():
            return _tokens(part.text)
    return _MEDIA_TOKENS


class Place(NamedTuple):
    """A gap between two messages: how much comes before it, and the gap before that."""

    messages: int
    tokens: int
    previous: "Place | None"


def measurer(count_tokens: Callable[[Message], int]) -> Callable[[Sequence[Message]], Place]:
    """A function that gives the end of a conversation, and counts each message once."""
    return incremental(
        lambda last, message: Place(last.messages + 1, last.tokens + count_tokens(message), last),
        Place(0, 0, None),
    )


def newest(
    messages: Sequence[Message], end: Place, fits: Callable[[int, int], bool]
) -> Sequence[Message]:
    """The newest whole turns for which `fits(messages, tokens)`, or else a part of the last one.

    It walks back from the end, no further than the limit or the start of the current turn.
    """
    turn = None  # Where the oldest whole turn that fits starts.
    rounds: list[Place] = []  # Where the model's messages start, newest first.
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
    for place in rounds:
        length = len(question) + end.messages - place.messages
        if fits(length, question_tokens + end.tokens - place.tokens):
            start = place
    return (*question, *messages[start.messages :])
