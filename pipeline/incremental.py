"""Work on a conversation that is done once per message, not once per message per turn."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pipeline.messages import Message

T = TypeVar("T")


def incremental(step: Callable[[T, Message], T], initial: T) -> Callable[[Sequence[Message]], T]:
    """A function like `reduce(step, messages, initial)` that skips the messages it has seen.

    Make it once, in a middleware's factory. `step` must be pure, and must not change the value
    that it is given. Progress is kept on the newest message, so it is freed with the conversation.
    """

    def fold(messages: Sequence[Message]) -> T:
        messages = tuple(messages)
        done, value = _progress(fold, messages) or (0, initial)
        if done == len(messages):
            return value
        for message in messages[done:]:
            value = step(value, message)
        if done:
            _memo(messages[done - 1]).pop(fold, None)
        _memo(messages[-1])[fold] = (messages[:-1], value)
        return value

    return fold


def _progress(key: object, messages: tuple[Message, ...]) -> tuple[int, Any] | None:
    for index in range(len(messages) - 1, -1, -1):
        if (memo := getattr(messages[index], "_memo", None)) and (entry := memo.get(key)):
            earlier, value = entry
            # Messages are shared, so this mostly compares pointers.
            if len(earlier) == index and earlier == messages[:index]:
                return index + 1, value
    return None


def _memo(message: Message) -> dict[object, Any]:
    memo: dict[object, Any] | None = getattr(message, "_memo", None)
    if memo is None:
        object.__setattr__(message, "_memo", memo := {})
    return memo
