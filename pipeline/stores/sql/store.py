"""The store for SQLite and PostgreSQL."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from random import uniform
from secrets import randbits
from time import monotonic
from typing import Any
from weakref import WeakSet, finalize

from pipeline.stores import export
from pipeline.stores.base import Lease, RefusedTurn, Stored
from pipeline.stores.locks import SESSION_WAIT, SessionLocks, conflict
from pipeline.stores.sql import schema, services, sessions, state
from pipeline.stores.sql.database import SQL, Database
from pipeline.stores.sql.recent import CACHE_SIZE, Recent
from pipeline.stores.sql.records import Entry, Status, digest, unpack
from pipeline.stores.sql.sessions import USED, History, SQLLease
from pipeline.stores.sql.sqlite import SQLite
from pipeline.values.effects import Effect
from pipeline.values.extras import require
from pipeline.values.pauses import Pending
from pipeline.values.storage import Artifact, Memory, SessionKey

POLL = 0.05  # Seconds, at most, between tries at a session that another worker has.
BATCH = 50  # Sessions that are read or deleted before other work gets its turn.
BATCH_SIZE = 2**20  # Bytes, after which a batch of reads ends early.

_SESSIONS = "SELECT ids FROM hookstack_sessions WHERE person = :person"
_PAUSED = """
    SELECT status FROM hookstack_sessions WHERE app = :app AND paused_at IS NOT NULL
    ORDER BY paused_at"""
_ASKED = """
    SELECT ids FROM hookstack_pending JOIN hookstack_sessions USING (session)
    WHERE id = :id AND paused_at IS NOT NULL"""
# It filters last, so that it takes no longer however few sessions are wanted.
_PAGE = """
    SELECT session, CASE WHEN app = :app AND written_at >= :since AND written_at < :before
        THEN ids END
    FROM hookstack_sessions WHERE session > :after ORDER BY session LIMIT 1000"""
_REFUSED = "SELECT body FROM hookstack_refused WHERE session = :session ORDER BY position"
_OWN_STATE = "SELECT body FROM hookstack_state WHERE owner = :owner"


class SQLStore:
    """Sessions at `sqlite:///path.db` or `postgresql://...`, which any number of workers share.

    It connects on first use. A run waits up to `wait` seconds for another on the same session.
    It keeps `cache_size` bytes of the histories and state that it used last, in which media count
    for a quarter of their size.
    """

    def __init__(
        self, url: str, *, wait: float = SESSION_WAIT, cache_size: int = CACHE_SIZE
    ) -> None:
        if not (isinstance(cache_size, int) and cache_size > 0):
            raise ValueError("`cache_size` is a number of bytes, 1 or more.")
        self._database, self._wait, self._cache_size = _database_at(url), wait, cache_size
        self._start()
        _stores.add(self)
        finalize(self, self._database.close)

    def _start(self) -> None:
        self._locks = SessionLocks(self._wait)  # Only the first in line here asks the database.
        self._recent = Recent(self._cache_size)

    def __repr__(self) -> str:
        return f"SQLStore({self._database.name})"

    # One session

    async def _take(
        self, key: SessionKey, attempt: Callable[[SQLLease, SQL], bool], durable: bool = True
    ) -> SQLLease:
        deadline, locks = monotonic() + self._wait, self._locks
        lease = SQLLease(self._database, self._recent, key, partial(locks.release, key), durable)
        await locks.acquire(key)
        try:
            while not await self._database.run(key, partial(attempt, lease)):
                if monotonic() >= deadline:
                    raise conflict(self._wait)
                await asyncio.sleep(uniform(0, POLL))
        except BaseException:
            lease.end()
            raise
        return lease

    async def lease(self, key: SessionKey, *, durable: bool = True) -> Lease:
        return await self._take(key, SQLLease.try_begin, durable)

    async def load(self, key: SessionKey) -> Stored:
        def load(sql: SQL) -> Stored:
            return sessions.read_recent(sql, self._recent)[0]._replace(state=self._state(sql))

        return await self._database.run(key, load)

    def _state(self, sql: SQL) -> Mapping[str, Any]:
        return state.merged(state.read_scopes(sql, self._recent))

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        work = partial(state.write_state, effects=effects) if effects else state.read_state
        return await self._database.run(key, partial(work, recent=self._recent))

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        return await self._database.run(key, lambda sql: services.save_artifact(sql, artifact))

    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        return await self._database.run(key, lambda sql: services.load_artifact(sql, name, version))

    async def list_artifacts(self, key: SessionKey) -> list[str]:
        return await self._database.run(key, services.list_artifacts)

    async def search_memory(self, key: SessionKey, query: str, limit: int) -> list[Memory]:
        return await self._database.run(key, lambda sql: services.search_memory(sql, query, limit))

    async def delete_session(self, key: SessionKey) -> None:
        def delete(sql: SQL) -> None:
            with sql.transaction(sql.session):
                schema.check_format(sql)  # It may have moved on since the database was opened.
                sessions.delete_session(sql, self._recent)

        lease = await self._take(key, SQLLease.try_lock)  # A damaged session can be deleted too.
        try:
            await self._database.run(key, delete)
        finally:
            await lease.release()

    # A user's sessions

    async def sessions(self, app: str, user_id: str) -> list[str]:
        def ids(sql: SQL) -> list[str]:
            return sorted(unpack(SessionKey, ids).session_id for (ids,) in sql(_SESSIONS))

        return await self._database.run(SessionKey(app, user_id, ""), ids)

    async def export_user(self, app: str, user_id: str) -> dict[str, Any]:
        def belongings(sql: SQL, owner: str) -> tuple[dict[str, Any], list[Artifact]]:
            entries = sorted(unpack(Entry, body) for (body,) in sql(_OWN_STATE, owner=owner))
            return dict(entries), services.artifacts_of(sql, owner)

        def session(sql: SQL) -> list[dict[str, Any]]:
            values, files = belongings(sql, sql.session)
            stored = _with_refused(sql)[0]._replace(state=values)
            return [
                export.session(sql.key.session_id, used, stored, files) for (used,) in sql(USED)
            ]

        run, user = self._database.run, SessionKey(app, user_id, "")
        own = await run(user, lambda sql: export.belongings(*belongings(sql, sql.person)))
        found = []
        for id in await self.sessions(app, user_id):
            found += await run(user._replace(session_id=id), session)
        return {**own, "sessions": found}

    async def delete_user(self, app: str, user_id: str) -> None:
        def delete(sql: SQL) -> None:
            with sql.transaction(sql.person):
                schema.check_format(sql)
                sessions.delete_belongings(sql, self._recent, sql.person)

        while ids := await self.sessions(app, user_id):
            for id in ids:
                await self.delete_session(SessionKey(app, user_id, id))
        await self._database.run(SessionKey(app, user_id, ""), delete)

    # An app's sessions

    async def pending(self, app: str) -> list[Pending]:
        def waiting(sql: SQL) -> list[Pending]:
            pauses = (unpack(Status, status).pause for (status,) in sql(_PAUSED))
            return [pending for pause in pauses if pause for pending in pause.waiting.values()]

        return await self._database.run(SessionKey(app, "", ""), waiting)

    async def find_pending(self, app: str, id: str) -> SessionKey | None:
        asked = digest(app, id)
        rows = await self._database.run(SessionKey(app, "", ""), lambda sql: sql(_ASKED, id=asked))
        return unpack(SessionKey, rows[0][0]) if rows else None

    async def _pages(
        self, app: str, since: float, before: float
    ) -> AsyncIterator[list[SessionKey]]:
        """The keys of the sessions that were last used between those times."""
        values = {"after": "", "since": float(since), "before": float(before)}
        owner = SessionKey(app, "", "")
        while rows := await self._database.run(owner, lambda sql: sql(_PAGE, **values)):
            values["after"] = rows[-1][0]
            yield [unpack(SessionKey, ids) for _, ids in rows if ids]

    async def all_sessions(
        self, app: str, since: float | None = None
    ) -> AsyncIterator[tuple[SessionKey, Stored]]:
        def batch(keys: list[SessionKey], sql: SQL) -> list[tuple[SessionKey, Stored]]:
            found: list[tuple[SessionKey, Stored]] = []
            size = 0
            while keys and len(found) < BATCH and size < BATCH_SIZE:
                sql.turn_to(keys.pop())
                stored, history = _with_refused(sql)
                if stored != Stored() or sql(USED):  # It may have been deleted since.
                    found.append((sql.key, stored._replace(state=self._state(sql))))
                    size += history.size
            return found

        async for keys in self._pages(app, since or float("-inf"), float("inf")):
            while keys:
                for found in await self._database.run(keys[-1], partial(batch, keys)):
                    yield found

    async def prune(self, app: str, before: float) -> AsyncIterator[list[SessionKey]]:
        await self._database.run(SessionKey(app, "", ""), self._database.tidy)
        async for keys in self._pages(app, float("-inf"), before):
            for start in range(0, len(keys), BATCH):
                began, batch = monotonic(), keys[start : start + BATCH]
                yield await self._database.run(batch[0], partial(self._prune, batch, before))
                await asyncio.sleep(min(monotonic() - began, 0.1))  # Other workers write now.

    def _prune(self, keys: list[SessionKey], before: float, sql: SQL) -> list[SessionKey]:
        named, token, pruned = {digest(*key): key for key in keys}, randbits(63), []
        try:
            locked = self._database.try_lock(sql, list(named), token)
            with sql.transaction(*locked):
                schema.check_format(sql)
                for session in locked:
                    sql.later(USED, session=session)
                for session, used in zip(locked, sql.send(), strict=True):
                    if used and used[0][0] < before:
                        sql.turn_to(named[session])
                        sessions.delete_session(sql, self._recent)
                        pruned.append(sql.key)
            self._database.unlock(sql, locked, token)
        finally:
            self._database.forget(list(named), token)
        return pruned

    async def aclose(self) -> None:
        await self._database.aclose()


def _with_refused(sql: SQL) -> tuple[Stored, History]:
    """A session that is read once, so it takes no room from those in use."""
    stored, history, _ = sessions.read(sql, History())
    refused = tuple(unpack(RefusedTurn, body) for (body,) in sql(_REFUSED))
    return stored._replace(refused=refused), history


def _database_at(given: str) -> Database:
    url = given.strip() if isinstance(given, str) else ""
    if re.match(r"(?i)sqlite[+:]", url):
        return SQLite(url, schema.prepare)
    if re.match(r"(?i)postgres(ql)?(\+\w+)?://", url):
        require("psycopg", "postgres")
        from pipeline.stores.sql.postgres import Postgres

        return Postgres(url, schema.prepare)
    raise ValueError(
        "A store's URL is sqlite:///path.db or postgresql://user:password@host/database."
    )


_stores: WeakSet[SQLStore] = WeakSet()


def _before_fork() -> None:
    for store in list(_stores):
        store._database.before_fork()


def _after_fork() -> None:
    for store in list(_stores):
        store._database.after_fork()
        store._start()


if hasattr(os, "register_at_fork"):  # Neither a connection nor a thread can cross a fork.
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
