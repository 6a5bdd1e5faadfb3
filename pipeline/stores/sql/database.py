"""What SQLite and PostgreSQL share: the tables, and running blocking SQL off the event loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from time import monotonic
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, CursorResult, create_engine, inspect, text
from sqlalchemy.exc import SQLAlchemyError

from pipeline import codec
from pipeline.stores.sql.records import digest
from pipeline.values.clock import now
from pipeline.values.failures import StoreError
from pipeline.values.storage import SessionKey

T = TypeVar("T")
PATIENCE = 30  # Seconds that work waits for its thread, and then for another worker's transaction.

# `person`, since `user` is a reserved word. A `revision` is random, and names one write.
# Statements name their columns, so that they go on working if a later release adds one.
TABLES = f"""
    CREATE TABLE hookstack_format (version INTEGER NOT NULL);
    INSERT INTO hookstack_format VALUES ({codec.VERSION});
    CREATE TABLE hookstack_sessions (
        session TEXT PRIMARY KEY, app TEXT, person TEXT, ids BYTEA,
        revision BIGINT, status BYTEA, paused_at DOUBLE PRECISION, written_at DOUBLE PRECISION);
    CREATE INDEX hookstack_people ON hookstack_sessions (person);
    CREATE INDEX hookstack_paused ON hookstack_sessions (app) WHERE paused_at IS NOT NULL;
    CREATE TABLE hookstack_messages (
        session TEXT, position INTEGER, revision BIGINT, body BYTEA, written_at DOUBLE PRECISION,
        PRIMARY KEY (session, position));
    CREATE TABLE hookstack_journal (
        session TEXT, position INTEGER, body BYTEA, PRIMARY KEY (session, position));
    CREATE TABLE hookstack_state (owner TEXT, name TEXT, body BYTEA, PRIMARY KEY (owner, name));
    CREATE TABLE hookstack_artifacts (
        owner TEXT, name TEXT, version INTEGER, label BYTEA, data BYTEA,
        PRIMARY KEY (owner, name, version))"""
REFUSED = """
    CREATE TABLE IF NOT EXISTS hookstack_refused (
        session TEXT, position INTEGER, body BYTEA, PRIMARY KEY (session, position))"""

_parsed = cache(text)


class Database(ABC):
    """A database that is opened on first use, and again after a fault.

    Its threads belong to no event loop, so it works from any. Each session's work goes to one of
    them, in order, and runs to its end even if the caller is cancelled. So no transaction is left
    open, and no write lands after its lock has gone.
    """

    name: str  # For messages, so it holds no secret.
    advice: str  # What to check when it fails.
    threads: int
    begin: str  # Starts a transaction that writes.
    exclude: str  # Keeps other writers from `:number` until the transaction ends, if need be.
    still_held: str  # A condition: the lock that gave `:token` has not been lost.
    passages: str  # Creates `hookstack_passages`, with a full-text index on its `terms`.
    matches: str  # The `session`, `position` and `score` of passages with any of `:terms`.
    of_session: str  # A condition that finds the passages of `:session` by an index.

    def __init__(self, url: URL, **options: Any) -> None:
        self.engine = create_engine(
            url,
            isolation_level="AUTOCOMMIT",  # A read is then one round trip.
            hide_parameters=True,
            pool_size=self.threads,
            **options,
        )

    @abstractmethod
    def try_lock(self, number: int) -> int | None:
        """Take a lock that ends with this process, and give its token; `None` if it is taken."""

    @abstractmethod
    def unlock(self, number: int, token: int) -> None:
        """End that lock. It never fails."""

    def start(self) -> None:
        """Get ready for use in this process, which may be a fork of the last."""
        self._lanes = [ThreadPoolExecutor(1, "hookstack-store") for _ in range(self.threads)]
        self._ready = False

    def close(self) -> None:
        """Close the connections that are not in use."""
        self.engine.dispose()

    def open(self, sql: "SQL") -> None:
        """Create the tables, unless they are there. A newer format raises `StoreError`."""
        if not sql.has_tables():
            with sql.transaction(digest()):
                if not sql.has_tables():  # Another worker may have been first.
                    for statement in f"{TABLES};{self.passages}".split(";"):
                        sql(statement)
        sql.check_format()
        if not inspect(sql.connection).has_table("hookstack_refused"):
            with sql.transaction(digest()):
                sql(REFUSED)

    async def run(self, key: SessionKey, work: Callable[["SQL"], T]) -> T:
        """Do work on a connection. What goes wrong with the database is raised as `StoreError`."""
        deadline = monotonic() + PATIENCE

        def connected() -> T:
            try:
                if monotonic() > deadline:  # Or a long queue would meet each time-out in turn.
                    raise TimeoutError(f"it was busy for over {PATIENCE} s")
                with self._connect(key) as sql:
                    return work(sql)
            except (SQLAlchemyError, OSError) as error:
                problem = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
            # Later lines may quote rows, and the error holds the password, so it is not the cause.
            raise StoreError(f"{self.name} failed: {problem}. {self.advice}")

        return await asyncio.wrap_future(self.queue(key, connected))

    @contextmanager
    def _connect(self, key: SessionKey) -> Iterator["SQL"]:
        with self.engine.connect() as connection:
            try:
                sql = SQL(self, connection, key)
                if not self._ready:
                    self.open(sql)
                    self._ready = True
                yield sql
            except (SQLAlchemyError, OSError):
                self._ready = False
                connection.invalidate()  # The mended database may be another file.
                raise

    def queue(self, key: SessionKey, work: Callable[[], T]) -> Future[T]:
        """Do work after all that was asked for this session. It cannot be cancelled."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def settle() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        lane = self._lanes[hash(key) % self.threads]
        try:
            lane.submit(copy_context().run, settle)
        except RuntimeError:  # The interpreter is exiting, and its executors take no more work.
            lane.shutdown()
            settle()
        return future


class SQL:
    """Runs statements for one session. They may use `:now`, and its digests `:app`, `:person` and
    `:session`."""

    def __init__(self, database: Database, connection: Connection, key: SessionKey) -> None:
        self.database, self.connection, self.key = database, connection, key
        self.app, self.person, self.session = digest(key.app), digest(*key[:2]), digest(*key)
        self._common = {
            "app": self.app,
            "person": self.person,
            "session": self.session,
            "now": now(),
        }

    def __call__(self, statement: str, **values: Any) -> CursorResult[Any]:
        return self.connection.execute(_parsed(statement), self._common | values)

    def each(self, statement: str, rows: Iterable[dict[str, Any]], **values: Any) -> None:
        """Run a statement for each row's values."""
        if batch := [self._common | values | row for row in rows]:
            self.connection.execute(_parsed(statement), batch)

    @contextmanager
    def transaction(self, *owners: str) -> Iterator[None]:
        """Writes that all happen, or none, while nobody else writes what these owners have."""
        self(self.database.begin)
        for owner in sorted(set(owners)) if self.database.exclude else ():  # No deadlock.
            self(self.database.exclude, number=lock_number(owner))
        yield
        self.connection.commit()  # After an error, closing the connection rolls back.

    def has_tables(self) -> bool:
        """Whether the database has been set up."""
        return inspect(self.connection).has_table("hookstack_format")

    def check_format(self) -> None:
        """Raise `StoreError` if a newer release has written here."""
        with codec.reading():
            codec.check_version(self("SELECT max(version) FROM hookstack_format").scalar_one())


def lock_number(owner: str) -> int:
    """A digest as a number that a database or a file can lock."""
    return int(owner[:15], 16)
