"""Messages and their parts.

`provider`, on a message or a part, holds JSON that only its provider understands, such as a
signature, under that provider's name. It survives storage and rewriting, except for what repeats
words that an edit removed.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NoReturn, Self, TypeAlias

from attrs import evolve, field, frozen
from attrs.exceptions import FrozenInstanceError
from attrs.validators import instance_of

from pipeline.values.display import Drawn
from pipeline.values.frozen import EMPTY, as_text, freeze, freeze_mapping, map_strings, setters


class Text(str):
    """A text part with provider data. Any other text part is a plain `str`."""

    __slots__ = ("provider",)
    provider: Mapping[str, Any]

    def __new__(cls, text: str, provider: Mapping[str, Any] = EMPTY) -> Self:
        self = super().__new__(cls, text)
        object.__setattr__(self, "provider", freeze_mapping(provider))
        return self

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError

    def __reduce__(self) -> tuple[Any, ...]:
        return Text, (str(self), self.provider)


@frozen(init=False, weakref_slot=False)
class TextChunk:
    """A piece of a model message. `ctx.send` fills in whose it is."""

    text: str
    agent_name: str = ""
    message_id: str = ""

    def __init__(self, text: str, agent_name: str = "", message_id: str = "") -> None:
        _CHUNK.text(self, text)
        _CHUNK.agent_name(self, agent_name)
        _CHUNK.message_id(self, message_id)


_CHUNK = setters(TextChunk)


@frozen
class Thought:
    """A model's reasoning. It is no part of a message's `text`."""

    text: str
    provider: Mapping[str, Any] = field(default=EMPTY, converter=freeze_mapping, repr=False)

    def map_text(self, fn: Callable[[str], str]) -> "Thought":
        """The thought with `fn` applied. An edit drops the provider's data, as a signature holds
        only for the text that was signed. Such a thought is not sent to the provider again."""
        text = self.text and fn(self.text)
        return self if text == self.text else Thought(text)


@frozen
class Media:
    """An image, sound or file: its bytes, or a `uri` that the provider can fetch."""

    mime_type: str = field(validator=instance_of(str))
    data: bytes = field(
        default=b"", validator=instance_of(bytes), repr=lambda data: f"<{len(data)} bytes>"
    )
    uri: str = field(default="", kw_only=True)
    name: str = field(default="", kw_only=True)
    provider: Mapping[str, Any] = field(
        default=EMPTY, converter=freeze_mapping, kw_only=True, repr=False
    )


@frozen
class Opaque:
    """A part that only its provider understands, kept so that it can be sent back."""

    provider: Mapping[str, Any] = field(converter=freeze_mapping)


@frozen(init=False)
class ToolCall:
    """A model's request for a tool. `id` is the provider's; `ctx.call_id` is unique.

    `malformed` holds the model's raw arguments when they were not a JSON object. Such a call
    never runs, and the model is told why.
    """

    name: str
    args: Mapping[str, Any] = EMPTY
    id: str = ""
    malformed: str | None = field(default=None, kw_only=True, repr=False)
    provider: Mapping[str, Any] = field(default=EMPTY, kw_only=True, repr=False)

    def __init__(
        self,
        name: str,
        args: Mapping[str, Any] = EMPTY,
        id: str = "",
        *,
        malformed: str | None = None,
        provider: Mapping[str, Any] = EMPTY,
    ) -> None:
        _CALL.name(self, name)
        _CALL.args(self, freeze_mapping(args))
        _CALL.id(self, id)
        _CALL.malformed(self, malformed)
        _CALL.provider(self, provider if provider is EMPTY else freeze_mapping(provider))


_CALL = setters(ToolCall)


def _media(given: Media | Iterable[Media]) -> tuple[Media, ...]:
    media = (given,) if isinstance(given, Media) else tuple(given)
    if not all(isinstance(item, Media) for item in media):
        raise TypeError("A result's `media` takes Media(mime_type, data) values.")
    return media


@frozen(init=False)
class ToolResult:
    """What a tool gave. The runner fills in `name` and `call_id` as it stores the result.

    `media` holds images and files that the model is shown beside `value`. A `final` result becomes
    the reply, with no further model call. `ends_loop` stops the nearest `Loop` once the current
    agent has replied.
    """

    value: Any
    name: str = field(default="", kw_only=True)
    call_id: str = field(default="", kw_only=True)
    is_error: bool = field(default=False, kw_only=True)
    final: bool = field(default=False, kw_only=True, repr=False)
    ends_loop: bool = field(default=False, kw_only=True, repr=False)
    media: tuple[Media, ...] = field(default=(), kw_only=True, repr=False)
    provider: Mapping[str, Any] = field(default=EMPTY, kw_only=True, repr=False)

    def __init__(
        self,
        value: Any,
        *,
        name: str = "",
        call_id: str = "",
        is_error: bool = False,
        final: bool = False,
        ends_loop: bool = False,
        media: Media | Iterable[Media] = (),
        provider: Mapping[str, Any] = EMPTY,
    ) -> None:
        _RESULT.value(self, freeze(value))
        _RESULT.name(self, name)
        _RESULT.call_id(self, call_id)
        _RESULT.is_error(self, is_error)
        _RESULT.final(self, final)
        _RESULT.ends_loop(self, ends_loop)
        _RESULT.media(self, () if media == () else _media(media))
        _RESULT.provider(self, provider if provider is EMPTY else freeze_mapping(provider))

    @property
    def text(self) -> str:
        """The value if it is a string, and otherwise its JSON."""
        return as_text(self.value)

    def map_text(self, fn: Callable[[str], str]) -> "ToolResult":
        """A result with `fn` applied to every string in the value, however deep, keys included."""
        value = map_strings(self.value, fn)
        return self if value == self.value else evolve(self, value=value)


_RESULT = setters(ToolResult)

Part: TypeAlias = str | Thought | Media | ToolCall | ToolResult | Opaque
Role: TypeAlias = Literal["user", "model", "tool"]
_PART_TYPES = (str, ToolCall, ToolResult, Thought, Media, Opaque)


class _Remembering:
    """Room for `incremental` to keep its work, outside a message's fields, equality and pickle."""

    __slots__ = ("_memo",)


@frozen(init=False)
class Message(_Remembering, Drawn):
    """One message of a conversation. The results of a model's calls share one "tool" message."""

    role: Role
    parts: tuple[Part, ...]
    provider: Mapping[str, Any] = field(default=EMPTY, kw_only=True, repr=False)

    def __init__(
        self, role: Role, parts: Iterable[Part], *, provider: Mapping[str, Any] = EMPTY
    ) -> None:
        if role not in ("user", "model", "tool"):
            raise ValueError(f"A message's role is 'user', 'model' or 'tool', not {role!r}.")
        if type(parts) is not tuple:
            parts = (parts,) if isinstance(parts, str) else tuple(parts)
        for part in parts:
            if not isinstance(part, _PART_TYPES):
                raise TypeError(
                    f"A {type(part).__name__} cannot be part of a message. Use a str, or "
                    "Media(mime_type, data) for an image or a file."
                )
        _MESSAGE.role(self, role)
        _MESSAGE.parts(self, parts)
        _MESSAGE.provider(self, provider if provider is EMPTY else freeze_mapping(provider))

    @staticmethod
    def user(*parts: Part) -> "Message":
        """A message from the user."""
        return Message("user", parts)

    @staticmethod
    def model(*parts: Part) -> "Message":
        """A message from the model."""
        return Message("model", parts)

    @staticmethod
    def tool(*results: ToolResult) -> "Message":
        """The results of the calls in the message before."""
        return Message("tool", results)

    @property
    def text(self) -> str:
        """The text parts, joined."""
        text = ""
        for part in self.parts:
            if isinstance(part, str):
                text += part
        return text

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls, in order."""
        if len(self.parts) == 1:  # Most messages, and a turn asks often.
            return self.parts if isinstance(self.parts[0], ToolCall) else ()  # type: ignore[return-value]
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        """The results, in order."""
        return tuple([part for part in self.parts if isinstance(part, ToolResult)])

    def map_text(self, fn: Callable[[str], str]) -> "Message":
        """A message whose text is `fn(self.text)`. No text, no call.

        Text stays in its own parts unless the edit crosses from one into another. All else is
        kept, except provider data that repeats a word which the edit removed.
        """
        text = self.text
        if not text or (whole := fn(text)) == text:
            return self
        pieces = [part for part in self.parts if isinstance(part, str)]
        if len(pieces) > 1:
            pieces = [piece and fn(piece) for piece in pieces]
            if "".join(pieces) == whole:
                return self._with_pieces(pieces)
        return self._with_pieces([whole])

    def with_text(self, text: str) -> "Message":
        """A message with this text in place of its own. The rest is kept as by `map_text`."""
        return self if text == self.text else self._with_pieces([text])

    def without_copies(self, is_copy: Callable[[str], bool]) -> "Message":
        """The message without the provider data that has a string for which `is_copy` is true.

        Providers repeat text in citations, reasoning and the output of their own tools. Such data
        is dropped and never edited, since it may be signed. Ids and signatures are not looked at.
        """
        # The calls and results of a provider's own tools are valid only together.
        opaque = [part.provider for part in self.parts if isinstance(part, Opaque)]
        drop_opaque = _has_copy(opaque, is_copy)
        parts: list[Part] = []
        for part in self.parts:
            if isinstance(part, Text) and _has_copy(part.provider, is_copy):
                parts.append(Text(part, _pruned(part.provider, is_copy)))
            elif isinstance(part, Thought) and _has_copy(part.provider, is_copy):
                parts.append(Thought(part.text))
            elif not (drop_opaque and isinstance(part, Opaque)):
                parts.append(part)
        provider = _pruned(self.provider, is_copy)
        if provider == self.provider and list(map(id, parts)) == list(map(id, self.parts)):
            return self
        return Message(self.role, parts, provider=provider)

    def _with_pieces(self, pieces: list[str]) -> "Message":
        remaining = iter(pieces)
        parts: list[Part] = []
        for part in self.parts:
            if isinstance(part, Text):
                parts.append(Text(next(remaining, ""), part.provider))
            elif not isinstance(part, str):
                parts.append(part)
            elif piece := next(remaining, ""):
                parts.append(piece)
        edited = evolve(self, parts=[*parts, *filter(None, remaining)])
        if not (self.provider or any(getattr(part, "provider", None) for part in parts)):
            return edited
        removed = set(Counter(_words(self.text)) - Counter(_words(edited.text)))
        return edited.without_copies(lambda text: _repeats(text, removed)) if removed else edited


_MESSAGE = setters(Message)

# The fields of provider data that name or sign something, and so repeat no text.
_LABEL = re.compile(r"signature|encrypted|(^|_)(id|type|status|role|format|field|phase|provider)$")
_BASE64 = re.compile(r"[\w+/=-]{40,}", re.ASCII)
_WORD = re.compile(r"[a-z0-9]+|[^\W_]")  # Other scripts go by letter, as some have no spaces.


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _repeats(text: str, words: set[str]) -> bool:
    shortest = 8 if _BASE64.fullmatch(text) else 1  # Encoded bytes spell short words by chance.
    return any(len(word) >= shortest for word in words.intersection(_words(text)))


def _has_copy(data: Any, is_copy: Callable[[str], bool], key: str = "") -> bool:
    if isinstance(data, dict):
        return any(_has_copy(item, is_copy, name) for name, item in data.items())
    if isinstance(data, list):
        return any(_has_copy(item, is_copy, key) for item in data)
    return isinstance(data, str) and not _LABEL.search(key) and is_copy(data)


def _pruned(data: Mapping[str, Any], is_copy: Callable[[str], bool]) -> dict[str, Any]:
    """`data` without its copies. A list goes whole, as its items may be signed or numbered."""
    kept = {}
    for key, item in data.items():
        if not _has_copy(item, is_copy, key):
            kept[key] = item
        elif isinstance(item, dict) and (rest := _pruned(item, is_copy)):
            kept[key] = rest
    return kept
