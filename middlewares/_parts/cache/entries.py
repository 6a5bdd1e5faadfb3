"""Where a cache keeps its answers: in memory, in Redis or in a folder."""

import logging
import threading
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from math import ceil
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Any, TypeAlias

from attrs import frozen
from cachetools import TTLCache

from middlewares._parts.backend import PREFIX, Backend, redis_at
from middlewares._parts.cache.keys import Key
from middlewares._parts.digest import digest
from pipeline import ModelResponse, StoreError, ToolResult, codec

logger = logging.getLogger("middlewares.store")

Answer: TypeAlias = ModelResponse | ToolResult
_BYPASSED = "the cache lets every call through"


class InMemory:
    """The answers themselves, which are frozen. The least recently used one goes first."""

    name = ""

    def __init__(self, ttl: float, max_entries: int) -> None:
        self._answers: MutableMapping[Key, Answer] = TTLCache(max_entries, ttl, monotonic)
        self._lock = threading.Lock()

    async def get(self, key: Key) -> Answer | None:
        with self._lock:
            try:
                return self._answers[key]
            except KeyError:
                return None

    async def add(self, key: Key, answer: Answer) -> None:
        with self._lock:
            self._answers[key] = answer


@frozen
class Stored:
    """Answers as JSON. `write` never replaces an entry, which a newer release may have written."""

    backend: Backend
    read: Callable[[str], Any]
    write: Callable[[str, bytes], object]

    @property
    def name(self) -> str:
        return self.backend.name

    async def get(self, key: Key) -> Answer | None:
        with suppress(StoreError):  # The back end has logged it.
            if (data := await self.backend.run(self.read, digest(key))) is not None:
                return self._decoded(data)
        return None

    async def add(self, key: Key, answer: Answer) -> None:
        with suppress(StoreError):
            await self.backend.run(self.write, digest(key), codec.dumps(answer))

    def _decoded(self, data: bytes) -> Answer | None:
        with suppress(StoreError):
            if isinstance(answer := codec.loads(data), Answer):
                return answer
        logger.warning("An entry in %s is damaged or in a newer format: a miss.", self.name)
        return None


def open_entries(store: object, ttl: float, max_entries: int) -> InMemory | Stored:
    """The entries that `cache(store=...)` names."""
    if store is None:
        return InMemory(ttl, max_entries)
    if isinstance(store, str) and store.lower().startswith(("redis:", "rediss:")):
        return _in_redis(store, ttl)
    return _in_folder(_path_of(store).expanduser().absolute(), ttl, max_entries)


def _path_of(store: object) -> Path:
    if isinstance(store, str) and store.lower().startswith("file:///"):
        from urllib.request import url2pathname

        return Path(url2pathname(store[len("file://") :]))
    # With a colon, a relative path is more likely a mistyped address.
    is_path = isinstance(store, str) and store and (":" not in store or Path(store).is_absolute())
    if is_path or isinstance(store, PathLike):
        return Path(store)  # type: ignore[arg-type]
    raise ValueError("`store` must be a redis:// URL, or a folder's path or file:/// URL.")


def _in_redis(url: str, ttl: float) -> Stored:
    client, backend = redis_at(url, _BYPASSED)
    return Stored(
        backend,
        lambda key: client.get(f"{PREFIX}:cache:{key}"),
        lambda key, data: client.set(f"{PREFIX}:cache:{key}", data, px=ceil(ttl * 1000), nx=True),
    )


def _in_folder(path: Path, ttl: float, max_entries: int) -> Stored:
    from middlewares._parts.cache.disk import ERRORS, Folder

    folder = Folder(path, ttl, max_entries)
    return Stored(Backend(str(path), ERRORS, _BYPASSED), folder.read, folder.write)
