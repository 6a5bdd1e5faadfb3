"""One edit, applied to every piece of text in a payload or an outcome."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeAlias, TypeVar, cast

from attrs import evolve

from middlewares.pii.finder import KINDS, Finder, Span, finder
from pipeline import (
    Blocked,
    Denied,
    HookError,
    Message,
    Part,
    Thought,
    ToolCall,
    ToolError,
    ToolResult,
    incremental,
)

Edit: TypeAlias = Callable[[str, str], str]
"""From a text and the names of the fields that hold it, if any, to the new text."""


def replaced(text: str, spans: Iterable[Span], stand_in: Callable[[str, str], str]) -> str:
    """`text` with `stand_in(kind, value)` in place of each span."""
    pieces: list[str] = []
    at = 0
    for span in spans:
        pieces += text[at : span.start], stand_in(span.kind, text[span.start : span.end])
        at = span.end
    return "".join(pieces) + text[at:] if pieces else text


def edit_message(message: Message, edit: Edit, *, calls: bool = True) -> Message:
    """Edit text, thoughts, tool results and, unless told not to, the arguments of calls."""
    message = message.map_text(lambda text: edit(text, ""))
    kept = str if calls else (str, ToolCall)
    parts = tuple([it if isinstance(it, kept) else edit_part(it, edit) for it in message.parts])
    return message if parts == message.parts else evolve(message, parts=parts)


def edit_part(part: Part, edit: Edit) -> Part:
    """Edit a thought, a call or a result. Text parts are edited together, by their message."""
    match part:
        case Thought():
            return evolve(part, text=edit(part.text, ""))
        case ToolCall():
            return evolve(part, args=_edit_data(part.args, edit))
        case ToolResult():
            return evolve(part, value=_edit_data(part.value, edit))
    return part


def edit_failure(failure: HookError, edit: Edit) -> HookError:
    """Edit the message of a failure that the user or the model will read."""
    if not isinstance(failure, Blocked | Denied | ToolError):
        return failure
    message = edit(failure.message, "")
    return failure if message == failure.message else evolve(failure, message=message)


def _edit_data(value: Any, edit: Edit, parent: str = "", field: str = "") -> Any:
    if isinstance(value, list):
        return [_edit_data(item, edit, parent, field) for item in value]
    if isinstance(value, dict):
        edited: dict[str, Any] = {}
        for key, item in value.items():
            name = edit(key, "")
            while name in edited:  # Two redacted keys read the same, and both entries must stay.
                name += f" #{len(edited) + 1}"
            edited[name] = _edit_data(item, edit, field, key)
        return edited
    if type(value) in (str, int):  # Phone and card numbers are often stored as integers.
        text = edit(str(value), f"{parent} {field}".strip())
        return value if text == str(value) else text
    return value


class Memo:
    """One layer's work on single messages, and on the history as its last call saw it.

    The first survives an outer layer that trims or edits the history. The second saves even
    visiting the old messages.
    """

    def __init__(self) -> None:
        self._place = incremental(lambda _, __: {}, dict[str, Any]())

    def of(self, message: Message) -> dict[str, Any]:
        """A place for work on this message, for as long as it lives."""
        return self._place((message,))

    def recall(self, history: tuple[Message, ...]) -> Any:
        """The work that was kept for a history which this one extends, or `None`."""
        earlier, work = self.of(history[0]).get("history", ((), None)) if history else ((), None)
        return work if earlier == history[: len(earlier)] else None

    def keep(self, history: tuple[Message, ...], work: Any) -> None:
        """Keep the work on this history, in place of that on any with the same first message."""
        if history:
            self.of(history[0])["history"] = history, work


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
