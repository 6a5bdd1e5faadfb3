"""One edit, applied to every piece of text in a payload or an outcome."""

import asyncio
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeVar, cast

from attrs import evolve, frozen

from middlewares.pii.cues import label_of
from middlewares.pii.finder import BUILT_IN, Finder, Hit, replaced
from middlewares.pii.reading import attached_text
from pipeline import (
    Blocked,
    HookError,
    Media,
    Message,
    Part,
    Text,
    Thought,
    Tool,
    ToolCall,
    ToolResult,
    incremental,
)

P = TypeVar("P", bound=Part)
T = TypeVar("T")

_SCHEMA_TEXT = ("description", "title", "default", "examples", "example", "enum", "const")
_NAMING_KEYS = ("name", "key", "label", "field", "type", "header", "parameterkey")
_NAME = re.compile(r"[^\d@=]{0,60}(?:(?<=[ _a-z])\d)?")
_BRIEF = 8_000  # Characters that can be read without keeping other runs waiting.


@frozen
class Editor:
    """Puts `stand_in(hit)` in place of each hit that `find(text, field)` gives.

    Provider data may be signed, so it is never edited. What `is_copy` is true of is dropped.
    """

    find: Callable[[str, str], Sequence[Hit]]
    stand_in: Callable[[Hit], str]
    is_copy: Callable[[str], bool] | None = None

    def text(self, text: str, field: str = "") -> str:
        """Edit a text. `field` has the names of the fields that hold it."""
        return replaced(text, self.find(text, field), self.stand_in)

    def message(self, message: Message, *, calls: bool = True, streamed: bool = False) -> Message:
        """Edit text, thoughts, files, results and, unless told not to, the arguments of calls.

        The text parts of a message that was `streamed` are one text, as they were to the stream.
        """
        message = self._text_parts(message, streamed)
        kept = str if calls else (str, ToolCall)
        parts = [part if isinstance(part, kept) else self.part(part) for part in message.parts]
        if any(new is not old for new, old in zip(parts, message.parts, strict=True)):
            message = evolve(message, parts=parts)
        if self.is_copy and (message.provider or any(getattr(p, "provider", 0) for p in parts)):
            return message.without_copies(self.is_copy)
        return message

    def part(self, part: P) -> P:
        """Edit a thought, a file, a call or a result. One with nothing to edit stays itself."""
        changes: dict[str, Any]
        if isinstance(part, Thought):
            return cast(P, part.map_text(self.text))
        if isinstance(part, Media):
            text, encoding = attached_text(part)
            edited = self.text(text)
            data = part.data if edited == text else edited.encode(encoding, "replace")
            changes = {"data": data, "name": self.text(part.name)}
        elif isinstance(part, ToolCall):
            malformed = part.malformed and self.text(part.malformed)
            changes = {"args": self.data(part.args), "malformed": malformed}
        elif isinstance(part, ToolResult):
            changes = {"value": self.data(part.value), "media": tuple(map(self.part, part.media))}
        else:
            return part
        if self.is_copy and (provider := getattr(part, "provider", None)):
            holder = Message("tool", (), provider=provider)
            changes["provider"] = holder.without_copies(self.is_copy).provider
        same = all(getattr(part, name) == value for name, value in changes.items())
        return part if same else cast(P, evolve(cast(Any, part), **changes))

    def tool(self, tool: Tool) -> Tool:
        """Edit what a model is told of a tool."""
        description, schema = self.text(tool.description), self._schema(tool.schema)
        if description == tool.description and schema == tool.schema:
            return tool
        return evolve(tool, description=description, schema=schema)

    def failure(self, failure: HookError) -> HookError:
        """Edit what a failure says."""
        said = {"message": failure.message}
        said |= {"reason": failure.reason} if isinstance(failure, Blocked) else {}
        edited = {name: self.text(text) for name, text in said.items()}
        return failure if edited == said else failure.replace(**edited)

    def data(self, value: Any, parent: str = "", field: str = "", names: Sequence[str] = ()) -> Any:
        """Edit JSON data, keys too. `names` head the columns, if the value is a list of rows."""
        if isinstance(value, dict):
            return self._object(value, field)
        if isinstance(value, list):
            return self._array(value, parent, field, names)
        if type(value) in (str, int) or (type(value) is float and value.is_integer()):
            # Phone and card numbers are often stored as numbers.
            typed = value if isinstance(value, str) else str(int(value))
            text = self.text(typed, f"{parent} {field}".strip())
            return value if text == typed else text
        return value

    def _object(self, value: Mapping[str, Any], field: str) -> dict[str, Any]:
        edited: dict[str, Any] = {}
        names: Sequence[str] = next(filter(_is_header, value.values()), ())
        for key, item in value.items():
            name = self.text(key)
            while name in edited:  # Two redacted keys read the same, and both entries must stay.
                name += f" #{len(edited) + 1}"
            if key.lower() in ("value", "parametervalue"):
                edited[name] = self.data(item, field, _name_beside(value) or key)
            else:
                edited[name] = self.data(item, field, key, names)
        return edited

    def _array(self, value: list[Any], parent: str, field: str, names: Sequence[str]) -> list[Any]:
        edited = []
        for item in value:
            if not isinstance(item, list):
                edited.append(self.data(item, parent, field))
            elif len(item) <= len(names):
                cells = zip(item, names, strict=False)
                edited.append([self.data(cell, "", name) for cell, name in cells])
            elif _is_header(item):
                names = item
                edited.append(self.data(item))
            elif len(item) == 2 and isinstance(item[0], str):  # A name and its value.
                edited.append([self.data(item[0], parent, field), self.data(item[1], "", item[0])])
            else:
                edited.append(self.data(item, parent, field))
        return edited

    def _schema(self, schema: Any, field: str = "") -> Any:
        if isinstance(schema, list):
            return [self._schema(item, field) for item in schema]
        if not isinstance(schema, dict):
            return schema
        edited = {}
        for key, item in schema.items():
            if key in ("properties", "$defs") and isinstance(item, dict):
                edited[key] = {name: self._schema(inner, name) for name, inner in item.items()}
            elif key in _SCHEMA_TEXT:
                edited[key] = self.data(item, "", "" if key in ("description", "title") else field)
            else:
                edited[key] = self._schema(item, field)
        return edited

    def _text_parts(self, message: Message, streamed: bool) -> Message:
        text = message.text
        found = self.find(text, "") if text else ()
        pieces = [part for part in message.parts if isinstance(part, str)]
        edges = [0, *accumulate(map(len, pieces))]
        if len(pieces) > 1 and not streamed:
            found = self._across(text, _breaks(message), found)
        if not found:
            return message
        if len(pieces) == 1 or any(hit.start < edge < hit.end for hit in found for edge in edges):
            return message.with_text(replaced(text, found, self.stand_in))
        parts, bounds = list(message.parts), pairwise(edges)
        for index, part in enumerate(parts):
            if isinstance(part, str):
                start, end = next(bounds)
                own = [_moved(hit, -start) for hit in found if start <= hit.start < end]
                edited = replaced(part, own, self.stand_in)
                parts[index] = Text(edited, part.provider) if isinstance(part, Text) else edited
        values = {hit.value for hit in found}
        message = evolve(message, parts=parts)
        return message.without_copies(lambda copy: any(value in copy for value in values))

    def _across(self, text: str, breaks: list[int], joined: Sequence[Hit]) -> list[Hit]:
        """The values of each part by itself, and those that only show when the parts are joined."""
        apart = [
            _moved(hit, start)
            for start, end in pairwise(breaks)
            for hit in self.find(text[start:end], "")
        ]
        taken = {at for hit in apart for at in range(hit.start, hit.end)}
        return sorted(apart + [hit for hit in joined if taken.isdisjoint(range(*hit[:2]))])


def _breaks(message: Message) -> list[int]:
    """Where the text is broken up. A model's parts run together unless something parts them."""
    breaks, length = {0}, 0
    for part in message.parts:
        length += len(part) if isinstance(part, str) else 0
        if message.role == "user" or not isinstance(part, str):
            breaks.add(length)
    return sorted({*breaks, length})


def _moved(hit: Hit, by: int) -> Hit:
    return hit._replace(start=hit.start + by, end=hit.end + by)


def _is_header(row: Any) -> bool:
    """Whether this is a list of plain names, one of which says what its column holds."""
    if not (isinstance(row, list) and 1 < len(row) <= 500):
        return False
    plain = all(isinstance(name, str) and _NAME.fullmatch(name) for name in row)
    if plain and len(row) == 2 and label_of(row[0].lower()) in ("password", "secret"):
        return False  # A name and its value.
    return plain and any(label_of(name.lower()) for name in row)


def _name_beside(pair: Mapping[str, Any]) -> str:
    """The name in `{"name": "DB_PASSWORD", "value": ...}`."""
    names = {key.lower(): name for key, name in pair.items() if isinstance(name, str)}
    return next((names[key] for key in _NAMING_KEYS if key in names), "")


async def unhurried(work: Callable[[], T], content: Iterable[object]) -> T:
    """Do the work on this content, in a thread if it is so long that other runs would wait."""
    waiting, size = list(content), 0
    while waiting and size < _BRIEF:
        match waiting.pop():
            case str() | bytes() as text:
                size += len(text) + 20
            case Message(parts=items) | [*items]:
                waiting += items
            case dict() as data:
                waiting += data.values()
            case ToolResult() as result:
                waiting += result.value, result.media
            case ToolCall(args=inner) | Thought(text=inner) | Media(data=inner):
                waiting.append(inner)
            case _:
                size += 20
    return work() if size < _BRIEF else await asyncio.to_thread(work)


def message_memo() -> Callable[[Message], dict[str, Any]]:
    """A function that gives one layer a place for its work on a message, while that lives."""
    place = incremental(lambda _, __: {}, dict[str, Any]())
    return lambda message: place((message,))


def label(hit: Hit) -> str:
    """What a reader sees in place of a value."""
    return f"[{hit.kind.upper()} REDACTED]"


class Redactor:
    """Redacts text, parts and messages. It reads each message of a history once."""

    def __init__(self, find: Finder) -> None:
        self._find, self._memo = find, message_memo()
        self.editor = Editor(find, label, self._is_copy)
        self.text = self.editor.text

    def _is_copy(self, text: str) -> bool:
        return bool(self._find.spans(text))

    def part(self, part: P) -> P:
        """A call, a result or any other part but text, redacted."""
        # Rows of data repeat their keys.
        return Editor(cache(self._find), label, self._is_copy).part(part)

    def message(self, message: Message) -> Message:
        """A message, redacted throughout."""
        if "redacted" not in (work := self._memo(message)):
            redacted = Editor(cache(self._find), label, self._is_copy).message(message)
            work["redacted"] = None if redacted is message else redacted
        return cast(Message, work["redacted"] or message)

    async def history(self, history: tuple[Message, ...]) -> tuple[Message, ...]:
        """Each of the messages, redacted."""
        # A history that extends the last one need not even have its old messages visited.
        first = self._memo(history[0]) if history else {}
        earlier, done = first.get("history", ((), ()))
        done = done if earlier == history[: len(earlier)] else ()
        rest = history[len(done) :]
        unread = [message for message in rest if "redacted" not in self._memo(message)]
        redacted = (*done, *await unhurried(lambda: [*map(self.message, rest)], unread))
        first["history"] = history, redacted
        return redacted

    def kept(self, content: Message | ToolResult) -> Message | ToolResult:
        """What may be kept of a message or a result. A call needs its arguments, to be run."""
        if isinstance(content, Message):
            return self.editor.message(content, calls=False)
        return self.part(content)


# An observer sees either a request or a result before `redact` does, wherever it stands. So what
# it writes is redacted again.
FOR_OBSERVERS = Redactor(BUILT_IN)
