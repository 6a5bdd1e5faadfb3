"""One edit, applied to every piece of text in a payload or an outcome."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from attrs import evolve

from middlewares._parts.pii.finder import Span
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
