"""What a caller gives a turn, checked."""

from collections.abc import Sequence

from pipeline.values.failures import InvalidInput, LimitExceeded
from pipeline.values.folds import incremental
from pipeline.values.frozen import MAX_SIZE
from pipeline.values.messages import Media, Message

MAX_ID = 256  # Characters.


def checked_id(name: str, id: str | None) -> str:
    """An id, or "" for `None`. Ids are compared exactly, as they say who is who."""
    if id is None:
        return ""
    if isinstance(id, str) and id and len(id) <= MAX_ID:
        return id
    raise ValueError(f"`{name}` must be a str of 1 to {MAX_ID} characters.")


def user_message(message: Message | str) -> Message:
    """The caller's message, checked."""
    if isinstance(message, str):
        if 0 < len(message) <= MAX_SIZE and not message.isspace():
            return Message("user", (message,))
        message = Message.user(message)
    elif not isinstance(message, Message) or message.role != "user":
        raise TypeError("A run takes a str, or Message.user(...) for images and files.")
    size, blank = 0, True
    for part in message.parts:
        if isinstance(part, str):
            size, blank = size + len(part), blank and (not part or part.isspace())
        elif isinstance(part, Media):
            size, blank = size + len(part.data), False
        else:
            raise InvalidInput(f"A user's message holds text and Media, not {type(part).__name__}.")
    if blank:
        raise InvalidInput("The message is empty. Send some text, an image or a file.")
    if size > MAX_SIZE:
        raise LimitExceeded(
            f"The message is over the limit of {MAX_SIZE:,} characters and bytes. Shorten it, or "
            "pass a large file as Media(mime_type, uri=...)."
        )
    return message


def _open_calls(unanswered: list[str], message: Message) -> list[str]:
    if not isinstance(message, Message):
        raise TypeError("`history` must be a list of Message.user(...) and Message.model(...).")
    if not message.parts:
        raise InvalidInput("`history` has a message with no parts. Leave it out.")
    if sorted(result.call_id for result in message.tool_results) != unanswered:
        raise InvalidInput(
            "In `history`, a message with tool calls must be followed by one Message.tool(...) "
            "that has a ToolResult(value, name=, call_id=) for each."
        )
    return sorted(call.id for call in message.tool_calls)


_unanswered = incremental(_open_calls, list[str]())


def seed(history: Sequence[Message]) -> tuple[Message, ...]:
    """The first messages of a new session, checked."""
    if _unanswered(messages := tuple(history)):
        raise InvalidInput("`history` ends with tool calls that have no results. Add them.")
    return messages
