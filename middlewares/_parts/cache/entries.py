"""Where a cache keeps its answers: in memory, in Redis or in a folder."""

import logging
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from enum import Enum
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from cachetools import TTLCache

from middlewares._parts.backend import PREFIX, Backend, Redis, checked, is_redis, redis_at
from middlewares._parts.cache.keys import Key
from middlewares._parts.digest import digest
from pipeline import ModelResponse, StoreError, ToolResult, codec, now

logger = logging.getLogger("middlewares.store")

Answer: TypeAlias = ModelResponse | ToolResult
_BYPASSED = "the cache lets every call through"


class Miss(Enum):
    """Why there is no answer. An unreadable entry may be a newer release's, and is left alone."""

    ABSENT = 1
    UNREADABLE = 2


class Writer(NamedTuple):
    """Whose call made an entry, and what tells their cache from others in the same folder."""

    app: str
    user_id: str
    cache: object


class InMemory:
    """The answers themselves, which are frozen. The least recently used one goes first."""

    name = ""

    def __init__(self, ttl: float, max_entries: int) -> None:
        self._entries: MutableMapping[Key, tuple[Writer, Answer]] = TTLCache(max_entries, ttl, now)
        self._lock = threading.Lock()

    async def get(self, key: Key, former_key: Callable[[], Key]) -> Answer | Miss:
        with self._lock:
            try:
                return self._entries[key][1]
            except KeyError:
                return Miss.ABSENT

    async def add(self, key: Key, answer: Answer, writer: Writer) -> None:
        with self._lock:
            self._entries[key] = writer, answer

    async def forget(self, app: str, user_id: str) -> None:
        with self._lock:
            for key in self._written_for(app, user_id):
                self._entries.pop(key, None)

    async def export(self, app: str, user_id: str) -> list[Any]:
        with self._lock:
            return [*map(codec.encode, self._written_for(app, user_id).values())]

    def _written_for(self, app: str, user_id: str) -> dict[Key, Answer]:
        entries = {key: self._entries.get(key) for key in list(self._entries)}
        return {key: own[1] for key, own in entries.items() if own and own[0][:2] == (app, user_id)}


# A stored entry is the codec's JSON with three more fields in front. Those of 0.1.0 lack them.
_HEAD = re.compile(rb'\{"cache":"\w{16}","owner":"(\w{32})","written":([\d.]+),')
_HEAD_SIZE, _CACHE_SIZE = 120, len('{"cache":"') + 16


def _owner(app: str, user_id: str) -> bytes:
    return digest(app, user_id)[:32].encode()


class Stored(ABC):
    """Answers as JSON, under the digests of their keys."""

    def __init__(self, backend: Backend[Any], ttl: float) -> None:
        self.name, self._backend, self._ttl = backend.name, backend, ttl

    async def get(self, key: Key, former_key: Callable[[], Key]) -> Answer | Miss:
        try:
            data, *former = await self._read([*map(digest, dict.fromkeys([key, former_key()]))])
        except StoreError:  # The back end has logged it.
            return Miss.ABSENT
        if data is None and former and former[0] and not _HEAD.match(former[0]):
            data = former[0]
        head = data and _HEAD.match(data)
        if data is None or (head and float(head[2]) + self._ttl <= now()):
            return Miss.ABSENT
        with suppress(StoreError):
            if isinstance(answer := codec.loads(data), Answer):
                return answer
        logger.warning("An entry in %s is damaged or in a newer format: a miss.", self.name)
        return Miss.UNREADABLE

    async def add(self, key: Key, answer: Answer, writer: Writer) -> None:
        fields = digest(writer.cache)[:16].encode(), _owner(writer.app, writer.user_id), now()
        head = b'{"cache":"%s","owner":"%s","written":%f,' % fields
        with suppress(StoreError):
            await self._write(digest(key), head + codec.dumps(answer)[1:])

    async def forget(self, app: str, user_id: str) -> None:
        """Entries that name no owner go too, as any of them may be this user's."""
        doomed = (None, _owner(app, user_id))
        await self._backend.upkeep(lambda own: self._delete(own, self._keys_of(own, doomed)))

    async def export(self, app: str, user_id: str) -> list[Any]:
        keys = await self._backend.upkeep(lambda own: self._keys_of(own, (_owner(app, user_id),)))
        pages = [await self._read(keys[at : at + 100]) for at in range(0, len(keys), 100)]
        return [codec.encode(codec.loads(data)) for page in pages for data in page if data]

    def _keys_of(self, connection: Any, owners: tuple[bytes | None, ...]) -> list[str]:
        heads = ((key, _HEAD.match(start)) for key, start in self._starts(connection))
        return [key for key, head in heads if (head[1] if head else None) in owners]

    @abstractmethod
    async def _read(self, keys: list[str]) -> list[bytes | None]: ...
    @abstractmethod
    async def _write(self, key: str, data: bytes) -> None: ...
    @abstractmethod
    def _starts(self, connection: Any) -> Any: ...
    @abstractmethod
    def _delete(self, connection: Any, keys: list[str]) -> None: ...


_IN_REDIS = f"{PREFIX}:cache:"


class _InRedis(Stored):
    async def _read(self, keys: list[str]) -> list[bytes | None]:
        return await self._backend.run(*[("GET", _IN_REDIS + key) for key in keys])

    async def _write(self, key: str, data: bytes) -> None:
        await self._backend.run(("SET", _IN_REDIS + key, data, "PX", ceil(self._ttl * 1000)))

    def _starts(self, connection: Redis) -> Any:
        for page in connection.pages(f"{_IN_REDIS}*"):
            starts = checked(connection.send([("GETRANGE", key, 0, _HEAD_SIZE) for key in page]))
            yield from zip([key.decode().removeprefix(_IN_REDIS) for key in page], starts)  # noqa: B905

    def _delete(self, connection: Redis, keys: list[str]) -> None:
        for at in range(0, len(keys), 1000):
            checked(connection.send([("DEL", _IN_REDIS + key) for key in keys[at : at + 1000]]))


_CACHE = f"substr(json, 1, {_CACHE_SIZE})"
_SET_UP = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, expires REAL, json BLOB);
CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
CREATE INDEX IF NOT EXISTS by_cache ON entries ({_CACHE});
"""
_EVICT = f"""
DELETE FROM entries WHERE {_CACHE} = ? AND rowid <=
(SELECT rowid FROM entries WHERE {_CACHE} = ? ORDER BY rowid DESC LIMIT 1 OFFSET ?)
"""


class _InFolder(Stored):
    """Each cache keeps its newest `max_entries`."""

    def __init__(self, path: Path, ttl: float, max_entries: int) -> None:
        from middlewares._parts.cache.disk import Folder

        super().__init__(Backend(str(path), lambda: Folder(path, _SET_UP), _BYPASSED), ttl)
        self._max_entries = max_entries

    async def _read(self, keys: list[str]) -> list[bytes | None]:
        query = "SELECT CAST(json AS BLOB) FROM entries WHERE key = ? AND expires > ?"
        found = await self._backend.run(*[(query, key, now()) for key in keys])
        return [rows[0][0] if rows else None for rows in found]

    async def _write(self, key: str, data: bytes) -> None:
        await self._backend.run(
            ("DELETE FROM entries WHERE expires <= ?", now()),
            ("REPLACE INTO entries VALUES (?, ?, ?)", key, now() + self._ttl, data),
            (_EVICT, data[:_CACHE_SIZE], data[:_CACHE_SIZE], self._max_entries),
        )

    def _starts(self, connection: Any) -> Any:
        query = "SELECT key, substr(CAST(json AS BLOB), 1, ?) FROM entries"
        return connection.send([(query, _HEAD_SIZE)])[0]

    def _delete(self, connection: Any, keys: list[str]) -> None:
        connection.send([("DELETE FROM entries WHERE key = ?", key) for key in keys])
        connection.send([("PRAGMA wal_checkpoint(TRUNCATE)",)])  # The log holds copies.


def open_entries(store: object, ttl: float, max_entries: int) -> InMemory | Stored:
    """The entries that `cache(store=...)` names."""
    if store is None:
        return InMemory(ttl, max_entries)
    if isinstance(store, str) and is_redis(store):
        return _InRedis(redis_at(store, _BYPASSED), ttl)
    return _InFolder(_path_of(store).expanduser().absolute(), ttl, max_entries)


def _path_of(store: object) -> Path:
    if isinstance(store, str) and store.lower().startswith("file:///"):
        from urllib.request import url2pathname

        return Path(url2pathname(store[len("file://") :]))
    # With a colon, a relative path is more likely a mistyped address.
    is_path = isinstance(store, str) and store and (":" not in store or Path(store).is_absolute())
    if is_path or isinstance(store, PathLike):
        return Path(store)  # type: ignore[arg-type]
    raise ValueError("`store` must be a redis:// URL, or a folder's path or file:/// URL.")
