"""What a worker remembers of the database, so as to fetch only what is new to it."""

import threading
from typing import Any, Protocol, TypeVar

from cachetools import LRUCache

CACHE_SIZE = 64 * 2**20  # Bytes.


class Sized(Protocol):
    """A history, or a scope of state."""

    @property
    def size(self) -> int:
        """What it counts for in the cache."""


S = TypeVar("S", bound=Sized)


class Recent:
    """The values that were used last. Any may be out of date, so its reader checks it."""

    def __init__(self, size: int) -> None:
        self._guard = threading.Lock()
        self._values = LRUCache[tuple[str, str], Any](size, lambda value: min(value.size, size))

    def get(self, key: tuple[str, str], otherwise: S) -> S:
        """What is remembered under that key."""
        with self._guard:
            return self._values.get(key, otherwise)  # type: ignore[no-any-return]

    def put(self, key: tuple[str, str], value: S) -> S:
        """Remember the value, and give it back."""
        with self._guard:
            self._values[key] = value
        return value

    def drop(self, key: tuple[str, str]) -> None:
        """Forget it."""
        with self._guard:
            self._values.pop(key, None)
