"""Work on a conversation that is done once per message, not once per message per turn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import ref

from pipeline.values.messages import Message

T = TypeVar("T")


class _Progress(NamedTuple):
    """Kept on a message: the value up to and including it, given the messages before it."""

    earlier: tuple[Message, ...]
    value: Any
    settled: int  # How many messages came before the turn that it is in.


class _Owner:
    """Lives as long as one fold does. Messages refer to it weakly, as they may outlast it."""


_Memo = dict[ref[_Owner], _Progress]


def incremental(step: Callable[[T, Message], T], initial: T) -> Callable[[Sequence[Message]], T]:
    """A function like `reduce(step, messages, initial)` that skips the messages it has seen.

    Make it once, in a middleware's factory. `step` must be pure, and must not change the value
    that it is given. Progress is kept on the messages, so it is freed with the conversation.
    """
    owner = _Owner()

    def fold(messages: Sequence[Message]) -> T:
        messages, key = tuple(messages), ref(owner)
        done, found = _latest(key, messages)
        value, was_settled = (found.value, found.settled) if found else (initial, 0)
        if done == len(messages):
            return value
        # The newest turn may yet be blocked or rebuilt, so progress is also kept just before it.
        settled, anchor = was_settled, None
        for index in range(done, len(messages)):
            if index and messages[index].role == "user":
                settled, anchor = index, value
            value = step(value, messages[index])
        moved = settled != was_settled
        for outdated in messages[max(was_settled - moved, 0) : done]:
            _memo(outdated).pop(key, None)
        if moved:
            _memo(messages[settled - 1])[key] = _Progress(messages[: settled - 1], anchor, settled)
        _memo(messages[-1])[key] = _Progress(messages[:-1], value, settled)
        return value

    return fold


def _latest(key: ref[_Owner], messages: tuple[Message, ...]) -> tuple[int, _Progress | None]:
    for index in range(len(messages) - 1, -1, -1):
        memo: _Memo | None = getattr(messages[index], "_memo", None)
        if not memo:
            continue
        # Messages are shared, so the comparison is mostly of pointers.
        if (progress := memo.get(key)) and progress.earlier == messages[:index]:
            return index + 1, progress
        # A new fold looks at every message, and so clears up after the old.
        for other in list(memo):
            if other() is None:
                memo.pop(other, None)
    return 0, None


def _memo(message: Message) -> _Memo:
    memo: _Memo | None = getattr(message, "_memo", None)
    if memo is None:
        object.__setattr__(message, "_memo", memo := {})
    return memo
