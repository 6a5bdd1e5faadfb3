"""What every format does to a conversation, so that any provider takes what any other wrote."""

import json
import re
from base64 import b64encode
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeAlias, TypeVar

from attrs import evolve

from pipeline.values.failures import LimitExceeded
from pipeline.values.folds import incremental
from pipeline.values.frozen import EMPTY, as_text
from pipeline.values.messages import Media, Message, Opaque, Part, Thought, ToolCall, ToolResult
from pipeline.values.payloads import ModelRequest

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

# After a handoff the last message may be a model's, which providers refuse or take as a prefill.
NUDGE = "Continue."
# Gemini wants a signature on a step's first call, and takes this on one that it did not make.
UNSIGNED = "skip_thought_signature_validator"
IMAGES = {"image/png", "image/jpeg", "image/gif", "image/webp"}

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_TEXTUAL = re.compile(r"text/.*|.*[/+-](json|ndjson|xml|yaml|csv|svg)")


def each_once(convert: Callable[[Message], Iterable[T]]) -> Callable[[Sequence[Message]], list[T]]:
    """A function that gives all that a history converts to, and converts only its new messages."""
    linked: Callable[[Sequence[Message]], Any] = incremental(
        lambda earlier, message: (earlier, list(convert(message))), ()
    )

    def converted(messages: Sequence[Message]) -> list[T]:
        items: list[T] = []
        link = linked(messages)
        while link:
            link, latest = link
            items += reversed(latest)
        return items[::-1]

    return converted


def well_formed(text: str) -> str:
    """The text without lone surrogates, which neither UTF-8 nor a tokenizer can hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def fingerprint(text: str) -> str:
    """Nine letters and digits that stand for a text."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:9]


def under(key: str, data: Mapping[str, Any]) -> Mapping[str, Any]:
    """`data` as the `provider` of a part or a message."""
    return {key: data} if data else EMPTY


# Tool calls

_LENIENT = json.JSONDecoder(strict=False)


def call_of(
    name: str, arguments: Any, id: str = "", provider: Mapping[str, Any] = EMPTY
) -> ToolCall:
    """A call whose arguments are an object or the JSON of one. Any other is `malformed`."""
    try:
        args = _LENIENT.decode(arguments) if isinstance(arguments, str) else arguments
        return ToolCall(name, args, id, provider=provider)
    except (ValueError, TypeError, RecursionError, LimitExceeded):
        return ToolCall(name, id=id, malformed=as_text(arguments), provider=provider)


def result_text(result: ToolResult) -> str:
    """A result for a format that has no way to mark an error."""
    return as_text({"error": result.value}) if result.is_error else result.text


def relabelled(request: ModelRequest, ids: str, *, unique: bool = False) -> list[Message]:
    """The messages, with call ids that match `ids`, and tool names that every provider takes.

    A model may have called a tool that does not exist, under any name at all.
    """
    fits, declared = re.compile(ids).fullmatch, {tool.name for tool in request.tools}
    taken: set[str] = set()
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)

    def name_for(name: str) -> str:
        if name in declared or _NAME.fullmatch(name):
            return name
        return re.sub(r"[^A-Za-z0-9_-]|^(?![A-Za-z_])", "_", name)[:64]

    def relabel(part: Part) -> Part:
        if isinstance(part, ToolCall):
            id, name = part.id, name_for(part.name)
            if not fits(id) or (unique and id in taken):
                id = fingerprint(f"{len(taken)} {id}")
            taken.add(id)
            waiting[part.id].append(id)
            return part if (id, name) == (part.id, part.name) else evolve(part, id=id, name=name)
        if isinstance(part, ToolResult):
            id = waiting[part.call_id].popleft() if waiting[part.call_id] else part.call_id
            name = part.name and name_for(part.name)
            if (id, name) != (part.call_id, part.name):
                return evolve(part, call_id=id, name=name)
        return part

    return [_edited(message, relabel) for message in request.messages]


def _edited(message: Message, edit: Callable[[Part], Part]) -> Message:
    if len(message.parts) == 1 and isinstance(message.parts[0], str):  # Most of a long history.
        return message
    parts = tuple(map(edit, message.parts))
    return message if parts == message.parts else evolve(message, parts=parts)


# Attachments


def kind_of(media: Media) -> str:
    """The MIME type as providers spell it."""
    kind = media.mime_type.partition(";")[0].strip().lower()
    return "image/jpeg" if kind == "image/jpg" else kind


def is_linked(media: Media) -> bool:
    """Whether any provider could fetch it."""
    return media.uri.lower().startswith(("http://", "https://"))


def base64_of(media: Media) -> str:
    """Its bytes in base64, which a `data:` URI has too. It is "" if there are none."""
    if media.uri.startswith("data:"):
        return media.uri.partition(";base64,")[2]
    return b64encode(media.data).decode()


def url_of(media: Media) -> str:
    """Its address or its bytes as a URL, or "" if it has neither."""
    if is_linked(media):
        return media.uri
    data = base64_of(media)
    return data and f"data:{kind_of(media)};base64,{data}"


def in_words(media: Media) -> str:
    """An attachment that a provider cannot take: its text if it is text, and otherwise a note."""
    if media.data and _TEXTUAL.fullmatch(kind_of(media)):
        wide = media.data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return f"\n{media.data.decode('utf-16' if wide else 'utf-8-sig', 'replace')}\n"
    return _note(media)


def _note(media: Media) -> str:
    return f"\n[An attachment of type {kind_of(media)} that you cannot open.]\n"


def without_media(message: Message, unfit: Callable[[Media], bool]) -> Message:
    """The message with a note in place of each such attachment, those of its results too."""

    def edit(part: Part) -> Part:
        if isinstance(part, Media) and unfit(part):
            return _note(part)
        if isinstance(part, ToolResult) and any(map(unfit, part.media)):
            notes = "".join([_note(media) for media in part.media if unfit(media)])
            rest = [media for media in part.media if not unfit(media)]
            return evolve(part, value=part.text + notes, media=rest)
        return part

    return _edited(message, edit)


def without_provider_data(message: Message) -> Message:
    """The message as no provider in particular wrote it."""
    return Message(
        message.role,
        [
            str(part) if isinstance(part, str) else evolve(part, provider=EMPTY)
            for part in message.parts
            if not isinstance(part, Thought | Opaque)
        ],
    )
