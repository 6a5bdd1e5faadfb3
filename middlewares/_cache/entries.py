"""Where a cache keeps its answers."""

import threading
from typing import TypeAlias

from cachetools import TTLCache

from pipeline import ModelResponse, ToolResult

Answer: TypeAlias = ModelResponse | ToolResult


class InMemory:
    """The answers themselves, which are frozen. The least recently used one goes first."""

    def __init__(self, ttl: float, max_entries: int) -> None:
        self._answers = TTLCache[str, Answer](max_entries, ttl)
        self._lock = threading.Lock()

    async def get(self, key: str) -> Answer | None:
        with self._lock:
            try:
                return self._answers[key]
            except KeyError:
                return None

    async def add(self, key: str, answer: Answer) -> None:
        with self._lock:
            self._answers[key] = answer
