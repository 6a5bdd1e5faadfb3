"""What every host needs to put its own messages in our form, and ours in its own."""

import json
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from attrs import evolve

from pipeline import Message, ModelRequest, Part, Text, Thought, ToolCall, ToolResult, thaw
from pipeline.agents import journal
from pipeline.values.frozen import EMPTY, as_text

T = TypeVar("T")

INTERRUPTED = ToolResult(journal.INTERRUPTED, is_error=True)
_ANSWER = "answer_of"

# The way back to a host's own objects, so that what no layer edited is exactly as it was.


class Originals(Generic[T]):
    """Our `messages`, each with the host's objects that it was made from."""

    def __init__(self, pairs: Iterable[tuple[Message, Sequence[T]]] = ()) -> None:
        self.messages: list[Message] = []
        self._sources: dict[int, Sequence[T]] = {}
        for message, sources in pairs:
            self.add(message, sources)

    def add(self, message: Message, sources: Sequence[T]) -> None:
        """Take one more message."""
        self.messages.append(message)
        self._sources[id(message)] = sources

    def written(
        self, messages: Iterable[Message], write: Callable[[Message], Iterable[T]]
    ) -> list[T]:
        """The host's form of these messages. Only the new and the edited go through `write`."""
        return [
            it for message in messages for it in self._sources.get(id(message)) or write(message)
        ]


def restored(edited: Any, seen: Any, original: Any) -> Any:
    """A plain copy of `edited`, with the objects of `original` wherever it is still as `seen`.

    Layers are shown JSON, while a host's value may hold an image, a date or a class.
    """
    if edited == seen:
        return original
    values = edited, seen, original
    if all(isinstance(it, dict) for it in values):
        return {
            key: restored(item, seen[key], original[key])
            if key in seen and key in original
            else thaw(item)
            for key, item in edited.items()
        }
    if all(isinstance(it, list) and len(it) == len(edited) for it in values):
        return list(map(restored, *values))
    return thaw(edited)


class Beside(Generic[T]):
    """A value for each of a host's objects, which cannot be hashed, for as long as that lives."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def __getitem__(self, owner: object) -> T:
        return self._values[id(owner)]

    def keep(self, owner: object, make: Callable[[], T]) -> T:
        """The owner's value, which is made if it has none."""
        if id(owner) not in self._values:
            self._values.setdefault(id(owner), make())
            weakref.finalize(owner, self._values.pop, id(owner), None)
        return self[owner]


# A valid history, for a host that stores whatever happens and mends nothing.


def without_refusals(
    messages: Iterable[Message], forgettable: Callable[[Message], bool | None]
) -> list[Message]:
    """The messages without refusals, or the turns that were blocked before any tool ran.

    `forgettable` gives what the host kept of `HostCall.forgettable`, or `None` for no refusal.
    """
    kept: list[Message] = []
    for message in messages:
        if (whole_turn := forgettable(message)) is None:
            kept.append(message)
        elif whole_turn:
            while kept and kept[-1].role != "user":
                kept.pop()
            while kept and kept[-1].role == "user":
                kept.pop()
    return kept


def answered(messages: Iterable[Message]) -> Iterator[Message]:
    """With a result for each call that a crash or a cancellation left open, as providers demand."""
    calls: tuple[ToolCall, ...] = ()
    for message in messages:
        known = {result.call_id for result in message.tool_results}
        missing = [
            evolve(INTERRUPTED, name=call.name, call_id=call.id)
            for call in calls
            if call.id and call.id not in known
        ]
        if missing and known:
            message = Message.tool(*message.tool_results, *missing)
        elif missing:
            yield Message.tool(*missing)
        yield message
        calls = message.tool_calls


# A host may have the model give a structured answer as a call. Layers see it as JSON text.


def as_schema(request: ModelRequest, names: Collection[str]) -> ModelRequest:
    """The request with an `output_schema` in place of its tool of one of these names."""
    for answer in request.tools:
        if answer.name in names:
            others = [tool for tool in request.tools if tool is not answer]
            return evolve(request, tools=others, output_schema=answer.schema)
    return request


def as_tool(edited: ModelRequest, original: ModelRequest, names: Collection[str]) -> ModelRequest:
    """The reverse, after the layers' edits."""
    for at, answer in enumerate(original.tools):
        if answer.name in names:
            tools = list(edited.tools)
            tools.insert(at, evolve(answer, schema=edited.output_schema or answer.schema))
            return evolve(edited, tools=tools, output_schema=None)
    return edited


def spelled_out(message: Message, names: Collection[str]) -> Message:
    """The message with its calls of these names as its text. Any other text becomes a thought."""

    def spelled(part: Part) -> Part:
        if isinstance(part, ToolCall) and part.name in names and part.malformed is None:
            return Text(as_text(part.args), {**part.provider, _ANSWER: part.name})
        if isinstance(part, str):
            return Thought(str(part), getattr(part, "provider", EMPTY))
        return part

    answers = any(call.name in names for call in message.tool_calls)
    return evolve(message, parts=map(spelled, message.parts)) if answers else message


def called_again(message: Message) -> Message:
    """The reverse, for each text that is still a JSON object."""

    def called(part: Part) -> Part:
        if isinstance(part, Text) and _ANSWER in part.provider:
            provider = dict(part.provider)
            with suppress(ValueError, TypeError):
                return ToolCall(provider.pop(_ANSWER), json.loads(part), provider=provider)
        return part

    return evolve(message, parts=map(called, message.parts))
