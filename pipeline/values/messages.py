"""Messages and their parts.

`provider`, on a message or a part, holds JSON that only its provider understands, such as a
signature, under that provider's name. It survives rewriting and storage.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NoReturn, Self, TypeAlias

from attrs import evolve, field, frozen
from attrs.exceptions import FrozenInstanceError
from attrs.validators import instance_of

from pipeline.values.display import Drawn
from pipeline.values.frozen import EMPTY, as_text, freeze, freeze_mapping, map_strings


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


@frozen
class Thought:
    """A model's reasoning. It is no part of a message's `text`."""

    text: str
    provider: Mapping[str, Any] = field(default=EMPTY, converter=freeze_mapping, repr=False)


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


@frozen
class ToolCall:
    """A model's request for a tool. `id` is stable across retries and resumes.

    `malformed` holds the model's raw arguments when they were not a JSON object. Such a call
    never runs, and the model is told why.
    """

    name: str
    args: Mapping[str, Any] = field(default=EMPTY, converter=freeze_mapping)
    id: str = ""
    malformed: str | None = field(default=None, kw_only=True, repr=False)
    provider: Mapping[str, Any] = field(
        default=EMPTY, converter=freeze_mapping, kw_only=True, repr=False
    )


@frozen
class ToolResult:
    """What a tool gave. The runner fills in `name` and `call_id` as it stores the result.

    A `final` result becomes the reply, with no further model call. `ends_loop` stops the nearest
    `Loop` once the current agent has replied.
    """

    value: Any = field(converter=freeze)
    name: str = field(default="", kw_only=True)
    call_id: str = field(default="", kw_only=True)
    is_error: bool = field(default=False, kw_only=True)
    final: bool = field(default=False, kw_only=True, repr=False)
    ends_loop: bool = field(default=False, kw_only=True, repr=False)
    provider: Mapping[str, Any] = field(
        default=EMPTY, converter=freeze_mapping, kw_only=True, repr=False
    )

    @property
    def text(self) -> str:
        """The value if it is a string, and otherwise its JSON."""
        return as_text(self.value)

    def map_text(self, fn: Callable[[str], str]) -> "ToolResult":
        """A result with `fn` applied to every string in the value, however deep, keys included."""
        value = map_strings(self.value, fn)
        return self if value == self.value else evolve(self, value=value)


Part: TypeAlias = str | Thought | Media | ToolCall | ToolResult | Opaque
Role: TypeAlias = Literal["user", "model", "tool"]
_PART_TYPES = (str, ToolCall, ToolResult, Thought, Media, Opaque)
_set = object.__setattr__


class _Remembering:
    """Room for `incremental` to keep its work, outside a message's fields, equality and pickle."""

    __slots__ = ("_memo",)


@frozen(init=False)
class Message(_Remembering, Drawn):
    """One message of a conversation. The results of a model's calls share one "tool" message."""

    role: Role
    parts: tuple[Part, ...]
    provider: Mapping[str, Any] = field(default=EMPTY, kw_only=True, repr=False)

    # Written out, as converters would cost three more calls for each message.
    def __init__(
        self, role: Role, parts: Iterable[Part], *, provider: Mapping[str, Any] = EMPTY
    ) -> None:
        if role not in ("user", "model", "tool"):
            raise ValueError(f"A message's role is 'user', 'model' or 'tool', not {role!r}.")
        parts = (parts,) if isinstance(parts, str) else tuple(parts)
        for part in parts:
            if not isinstance(part, _PART_TYPES):
                raise TypeError(
                    f"A {type(part).__name__} cannot be part of a message. Use a str, or "
                    "Media(mime_type, data) for an image or a file."
                )
        _set(self, "role", role)
        _set(self, "parts", parts)
        _set(self, "provider", provider if provider is EMPTY else freeze_mapping(provider))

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
        if len(self.parts) == 1 and type(only := self.parts[0]) is str:
            return only
        return "".join([part for part in self.parts if isinstance(part, str)])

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
        """A message whose text is `fn(self.text)`, with all else kept. No text, no call.

        Text stays in its own parts unless the edit crosses from one into another.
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
        """A message with this text in place of its own, and all else kept."""
        return self if text == self.text else self._with_pieces([text])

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
        return evolve(self, parts=[*parts, *filter(None, remaining)])
