"""Puts a label in place of each value that is found."""

from functools import cache
from typing import TypeVar, cast

from middlewares._parts.pii.finder import KINDS, Finder, finder
from middlewares._parts.pii.memo import Memo
from middlewares._parts.pii.rewriting import edit_message, edit_part, replaced
from pipeline import Message, Part

P = TypeVar("P", bound=Part)


def label(kind: str, value: str) -> str:
    """What a reader sees in place of a value."""
    return f"[{kind.upper()} REDACTED]"


class Redactor:
    """Redacts text, parts and messages. It reads each message once."""

    def __init__(self, find: Finder) -> None:
        self._find, self._memo = find, Memo()

    def text(self, text: str, field: str = "") -> str:
        return replaced(text, self._find(text, field), label)

    def part(self, part: P) -> P:
        return cast(P, edit_part(part, cache(self.text)))  # Rows of data repeat their keys.

    def message(self, message: Message) -> Message:
        if "redacted" not in (work := self._memo.of(message)):
            work["redacted"] = edit_message(message, cache(self.text))
        redacted: Message = work["redacted"]
        return redacted

    def history(self, history: tuple[Message, ...]) -> tuple[Message, ...]:
        done = self._memo.recall(history) or ()
        self._memo.keep(history, redacted := (*done, *map(self.message, history[len(done) :])))
        return redacted


# An observer sees either a request or a result before `redact` does, wherever it stands. So what
# it writes is redacted again.
FOR_OBSERVERS = Redactor(finder(KINDS, None, ()))
