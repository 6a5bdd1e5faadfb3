"""The store for SQLite and PostgreSQL."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from random import uniform
from time import monotonic
from typing import Any
from weakref import WeakSet, finalize

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from pipeline.stores import export
from pipeline.stores.base import Lease, RefusedTurn, Stored
from pipeline.stores.locks import SESSION_WAIT, SessionLocks, conflict
from pipeline.stores.sql.database import SQL, Database
from pipeline.stores.sql.postgres import Postgres
from pipeline.stores.sql.records import Label, Status, digest, unpack
from pipeline.stores.sql.services import SQLServices, state_from
from pipeline.stores.sql.sessions import Histories, SQLLease, read
from pipeline.stores.sql.sqlite import SQLite
from pipeline.values.pauses import Pending
from pipeline.values.storage import Artifact, SessionKey

POLL = 0.05  # Seconds, at most, between tries at a session that another worker has.

_SESSIONS = "SELECT ids FROM hookstack_sessions WHERE person = :person"
_PAUSED = """
    SELECT status FROM hookstack_sessions WHERE app = :app AND paused_at IS NOT NULL
    ORDER BY paused_at"""

_HOLDERS = "SELECT ids, status FROM hookstack_sessions WHERE app = :app AND paused_at IS NOT NULL"
_PAGE = """
    SELECT ids FROM hookstack_sessions
    WHERE app = :app AND session > :after AND written_at >= :since AND written_at < :before
    ORDER BY session LIMIT 200"""
_USED = "SELECT written_at FROM hookstack_sessions WHERE session = :session"
_REFUSED = "SELECT body FROM hookstack_refused WHERE session = :session ORDER BY position"


class SQLStore(SQLServices):
    """Sessions at `sqlite:///path.db` or `postgresql://...`, which any number of workers share.

    It connects on first use. A run waits up to `wait` seconds for another on the same session.
    """

    def __init__(self, url: str, *, wait: float = SESSION_WAIT) -> None:
        self._database, self._wait = _database_at(url), wait
        self._start()
        _stores.add(self)
        finalize(self, self._database.close)

    def _start(self) -> None:
        self._locks = SessionLocks(self._wait)  # Only the first in line here asks the database.
        self._histories = Histories()
        self._database.start()

    def __repr__(self) -> str:
        return f"SQLStore({self._database.name})"

    async def _take(self, key: SessionKey, attempt: Callable[[SQLLease, SQL], bool]) -> SQLLease:
        deadline = monotonic() + self._wait
        lease = SQLLease(self._database, self._histories, key, lambda: self._locks.release(key))
        await self._locks.acquire(key)
        try:
            while not await self._database.run(key, lambda sql: attempt(lease, sql)):
                if monotonic() >= deadline:
                    raise conflict(self._wait)
                await asyncio.sleep(uniform(0, POLL))
        except BaseException:
            lease.end()
            raise
        return lease

    async def lease(self, key: SessionKey) -> Lease:
        return await self._take(key, SQLLease.try_begin)

    async def load(self, key: SessionKey) -> Stored:
        return await self._database.run(key, lambda sql: read(sql, self._histories)[0])

    async def sessions(self, app: str, user_id: str) -> list[str]:
        keys = await self._select(SessionKey, SessionKey(app, user_id, ""), _SESSIONS)
        return sorted(key.session_id for key in keys)

    async def pending(self, app: str) -> list[Pending]:
        statuses = await self._select(Status, SessionKey(app, "", ""), _PAUSED)
        return [pending for _, pause in statuses if pause for pending in pause.waiting.values()]

    async def find_pending(self, app: str, id: str) -> SessionKey | None:
        rows = await self._database.run(SessionKey(app, "", ""), lambda sql: sql(_HOLDERS).all())
        for ids, status in rows:
            pause = unpack(Status, status).pause
            if pause and any(pending.id == id for pending in pause.waiting.values()):
                return unpack(SessionKey, ids)
        return None

    async def _keys(self, app: str, since: float, before: float) -> AsyncIterator[SessionKey]:
        after = ""

        def page(sql: SQL) -> list[SessionKey]:
            rows = sql(_PAGE, after=after, since=since, before=before)
            return [unpack(SessionKey, ids) for ids in rows.scalars()]

        while keys := await self._database.run(SessionKey(app, "", ""), page):
            after = digest(*keys[-1])
            for key in keys:
                yield key

    async def all_sessions(
        self, app: str, since: float | None = None
    ) -> AsyncIterator[tuple[SessionKey, Stored]]:
        async for key in self._keys(app, since or 0.0, float("inf")):
            yield key, await self._database.run(key, _whole)

    async def export_user(self, app: str, user_id: str) -> dict[str, Any]:
        def session(sql: SQL) -> dict[str, Any]:
            state, files = _belongings(sql, sql.session)
            stored = _whole(sql)._replace(state=state)
            return export.session(sql.key.session_id, sql(_USED).scalar() or 0, stored, files)

        run = self._database.run
        own = await run(SessionKey(app, user_id, ""), lambda sql: _belongings(sql, sql.person))
        ids = await self.sessions(app, user_id)
        sessions = [await run(SessionKey(app, user_id, id), session) for id in ids]
        return {**export.belongings(*own), "sessions": sessions}

    async def prune(self, app: str, before: float) -> list[SessionKey]:
        pruned = []

        def delete(sql: SQL) -> None:
            if lease.try_lock(sql) and (sql(_USED).scalar() or before) < before:
                self._delete(sql)
                pruned.append(sql.key)

        async for key in self._keys(app, 0.0, before):
            lease = SQLLease(self._database, self._histories, key, lambda: None)
            try:
                await self._database.run(key, delete)
            finally:
                await lease.release()
        return pruned

    def _delete(self, sql: SQL) -> None:
        with sql.transaction(sql.session):
            _delete_belongings(sql, sql.session)
            for table in ("sessions", "messages", "journal", "refused"):
                sql(f"DELETE FROM hookstack_{table} WHERE session = :session")
            sql(f"DELETE FROM hookstack_passages WHERE {sql.database.of_session}")
        self._histories.take(sql.key)

    async def delete_session(self, key: SessionKey) -> None:
        lease = await self._take(key, SQLLease.try_lock)  # A damaged session can be deleted too.
        try:
            await self._database.run(key, self._delete)
        finally:
            await lease.release()

    async def delete_user(self, app: str, user_id: str) -> None:
        def delete(sql: SQL) -> None:
            with sql.transaction(sql.person):
                _delete_belongings(sql, sql.person)

        while ids := await self.sessions(app, user_id):
            for id in ids:
                await self.delete_session(SessionKey(app, user_id, id))
        await self._database.run(SessionKey(app, user_id, ""), delete)

    async def aclose(self) -> None:
        await asyncio.wrap_future(
            self._database.queue(SessionKey("", "", ""), self._database.close)
        )


def _whole(sql: SQL) -> Stored:
    refused = tuple(unpack(RefusedTurn, body) for body in sql(_REFUSED).scalars())
    return read(sql, Histories())[0]._replace(refused=refused)


def _belongings(sql: SQL, owner: str) -> tuple[Any, list[Artifact]]:
    state = sql("SELECT body FROM hookstack_state WHERE owner = :owner", owner=owner).scalars()
    rows = sql("SELECT * FROM hookstack_artifacts WHERE owner = :owner", owner=owner).all()
    files = []
    for row in rows:
        name, mime_type, metadata, is_text = unpack(Label, row.label)
        data = row.data.decode("utf-8", "surrogatepass") if is_text else row.data
        files.append(Artifact(name, data, mime_type, metadata, row.version))
    return state_from(state), files


def _delete_belongings(sql: SQL, owner: str) -> None:
    sql.check_format()  # It may have moved on since the database was opened.
    for table in ("hookstack_state", "hookstack_artifacts"):
        sql(f"DELETE FROM {table} WHERE owner = :owner", owner=owner)


def _database_at(given: str) -> Database:
    url = None
    with suppress(ArgumentError, ValueError):  # Their messages may quote the password.
        url = make_url(given.strip()) if isinstance(given, str) else None
    kind = url.get_backend_name().lower() if url else ""
    if url and kind == "sqlite":
        return SQLite(url)
    if url and kind in ("postgresql", "postgres") and given.count("@") < 2:
        return Postgres(url)
    raise ValueError(
        "A store's URL is sqlite:///path.db or postgresql://user:password@host/database. Write an "
        "@ in a name or a password as %40."
    )


_stores: WeakSet[SQLStore] = WeakSet()


def _before_fork() -> None:
    for store in list(_stores):
        store._database.engine.dispose()


def _after_fork() -> None:
    for store in list(_stores):
        store._start()


if hasattr(os, "register_at_fork"):  # Neither a connection nor a thread can cross a fork.
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
