"""The way back to a host's own objects, so that what no layer edited is exactly as it was."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from pipeline import Message, thaw

T = TypeVar("T")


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
