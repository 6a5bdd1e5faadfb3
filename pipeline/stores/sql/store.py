"""The store for SQLite and PostgreSQL."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from random import uniform
from time import monotonic
from weakref import WeakSet, finalize

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from pipeline.stores.base import Lease, Stored
from pipeline.stores.locks import SESSION_WAIT, SessionLocks, conflict
from pipeline.stores.sql.database import SQL, Database
from pipeline.stores.sql.postgres import Postgres
from pipeline.stores.sql.records import Status
from pipeline.stores.sql.services import SQLServices
from pipeline.stores.sql.sessions import Histories, SQLLease, read
from pipeline.stores.sql.sqlite import SQLite
from pipeline.values.pauses import Pending
from pipeline.values.storage import SessionKey

POLL = 0.05  # Seconds, at most, between tries at a session that another worker has.

_SESSIONS = "SELECT ids FROM hookstack_sessions WHERE person = :person"
_PAUSED = """
    SELECT status FROM hookstack_sessions WHERE app = :app AND paused_at IS NOT NULL
    ORDER BY paused_at"""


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

    async def delete_session(self, key: SessionKey) -> None:
        def delete(sql: SQL) -> None:
            with sql.transaction(sql.session):
                _delete_belongings(sql, sql.session)
                for table in ("hookstack_sessions", "hookstack_messages", "hookstack_journal"):
                    sql(f"DELETE FROM {table} WHERE session = :session")
                sql(f"DELETE FROM hookstack_passages WHERE {sql.database.of_session}")
            self._histories.take(key)

        lease = await self._take(key, SQLLease.try_lock)  # A damaged session can be deleted too.
        try:
            await self._database.run(key, delete)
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
