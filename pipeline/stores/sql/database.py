"""What SQLite and PostgreSQL share: connections, transactions, and how faults are reported."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache
from time import monotonic
from typing import Any, Protocol, TypeAlias

from pipeline.stores.sql.lanes import LIMIT, Lane, T
from pipeline.stores.sql.records import digest
from pipeline.values.clock import now
from pipeline.values.failures import StoreError
from pipeline.values.storage import SessionKey

Statement: TypeAlias = tuple[str, Mapping[str, Any]]  # With values for its `:names`.
Rows: TypeAlias = list[tuple[Any, ...]]


class Fault(Exception):
    """What a database refused, or why it was not reached. It quotes no row and no password."""


class Lost(Fault):
    """The connection is of no more use."""


class Stale(Lost):
    """It was found closed, and a new one may well work."""


class Silent(Lost):
    """There was no answer in time."""


class Connection(Protocol):
    """One connection to a database. What goes wrong is raised as `Fault`."""

    def exchange(self, batch: Sequence[Statement]) -> list[Rows]:
        """Run the statements in one round trip, and give the rows of each."""

    def close(self) -> None:
        """Hang up, which rolls back any transaction."""


class Line(Lane):
    """A lane with its connection, which is used only while `busy` is held."""

    def __init__(self) -> None:
        super().__init__()
        self.busy = threading.Lock()
        self.connection: Connection | None = None
        self.silence = (0.0, "")  # When it last gave up on an answer, and what it reported.

    def hang_up(self) -> None:
        """Close the connection, if there is one."""
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

    def close(self) -> None:
        """Hang up and end the thread, now or else after the work that is left. It never waits."""
        if not self.idle:
            self.submit(self._hang_up_if_free)
        self._hang_up_if_free()
        self.stop()

    def _hang_up_if_free(self) -> None:
        if self.busy.acquire(blocking=False):
            try:
                self.hang_up()
            finally:
                self.busy.release()


class Database(ABC):
    """A database that is opened on first use, and again after a fault.

    All of a session's work goes to one line, so it is done in order.
    """

    name: str  # For messages, so it holds no secret.
    connections: int
    keeps_locks: bool  # Whether the database must be told when a lock ends.
    begin: tuple[str, ...]  # Starts a transaction that writes.
    exclude: str  # Keeps other writers from `:number` until the transaction ends, if need be.
    still_held: str  # A condition: `:session` is still locked by `:token`.
    has_table: str  # Gives a row if there is a table called `:name`.
    passages: tuple[str, ...]  # Creates `hookstack_passages`, with a full-text index on `terms`.
    additions: tuple[str, ...]  # Creates what this kind of database alone needs since 0.2.
    index: str  # Adds a passage.
    matches: str  # The `session`, `position` and `score` of passages with any of `:terms`.
    of_session: str  # A condition that finds the passages of `:session` by an index.

    def __init__(self, prepare: Callable[["SQL"], None]) -> None:
        self._prepare = prepare
        self.start()

    def start(self) -> None:
        """Get ready for use in this process."""
        self.lines = [Line() for _ in range(self.connections)]
        self.held: dict[str, int] = {}  # The sessions that are locked here, each with its token.
        self._ready = False

    @abstractmethod
    def connect(self) -> Connection:
        """A new connection."""

    @abstractmethod
    def lock(self, sql: "SQL", sessions: list[str], token: int) -> list[str]:
        """Lock those of the sessions that no other worker has, and give them."""

    def unlock(self, sql: "SQL", sessions: list[str], token: int) -> None:  # noqa: B027
        """Tell a database that `keeps_locks` that these have ended."""

    def tidy(self, sql: "SQL") -> None:  # noqa: B027
        """Remove any locks that dead workers have left."""

    def before_fork(self) -> None:  # noqa: B027
        """Let go of what a child must not inherit."""

    def after_fork(self) -> None:
        """Begin again in a child, which has none of the threads and none of the locks."""
        self.start()

    def forget(self, sessions: list[str], token: int) -> None:
        """Stop holding these locks. It needs no connection, and never fails."""
        for session in sessions:
            if self.held.get(session) == token:
                del self.held[session]

    def try_lock(self, sql: "SQL", sessions: list[str], token: int) -> list[str]:
        """Lock those of the sessions that nobody has. `forget` must follow, even after a fault."""
        free = [session for session in sessions if self.held.setdefault(session, token) == token]
        locked = self.lock(sql, free, token) if free else []
        self.forget([session for session in free if session not in locked], token)
        return locked

    def open(self, sql: "SQL") -> None:
        """Make the database ready for work."""
        self._prepare(sql)

    def close(self) -> None:
        """Close the connections, without waiting for any that is in use."""
        for line in self.lines:
            line.close()

    async def aclose(self) -> None:
        """Close the connections, once the work that was asked for is done."""
        ends = [(line, line.submit(lambda: None)) for line in self.lines if line.connection]
        for line, end in ends:
            with suppress(TimeoutError):
                await line.wait(end)
        self.close()

    async def run(self, key: SessionKey, work: Callable[["SQL"], T]) -> T:
        """Do work on a connection. What goes wrong with the database is raised as `StoreError`."""
        return await self.wait(key, self.submit(key, work))

    def submit(self, key: SessionKey, work: Callable[["SQL"], T]) -> Future[T]:
        """Begin `run`. The work's first round trip must be safe to repeat."""
        line, asked_at = self._line(key), monotonic()
        return line.submit(lambda: self.perform(line, key, work, asked_at))

    async def wait(self, key: SessionKey, future: Future[T], *, briefly: bool = False) -> T:
        """End `run`."""
        with suppress(TimeoutError):
            return await self._line(key).wait(future, briefly=briefly)
        raise self._overdue()

    def perform(
        self, line: Line, key: SessionKey, work: Callable[["SQL"], T], asked_at: float
    ) -> T:
        """Do work on a line's connection, in this thread."""
        silent_at, problem = line.silence
        if asked_at < silent_at:  # Or a long queue would meet the same time-out in turn.
            raise StoreError(problem)
        if monotonic() > asked_at + LIMIT:
            raise self._overdue()
        with line.busy:
            try:
                if not self._ready:
                    self.open(SQL(self, line, key))
                    self._ready = True
                return work(SQL(self, line, key))
            except Fault as fault:
                self._ready = False  # The mended database may be another one.
                problem = f"{self.name} failed: {fault}"
                if isinstance(fault, Silent):
                    line.silence = monotonic(), problem
        raise StoreError(problem)  # Not from the driver's error, which holds the password.

    def is_done(self, key: SessionKey) -> bool:
        """Whether it is certain that no work for this session is under way."""
        return self._line(key).idle

    def _line(self, key: SessionKey) -> Line:
        return self.lines[hash(key) % self.connections]

    def _overdue(self) -> StoreError:
        return StoreError(
            f"{self.name} was busy for over {LIMIT:g} s. Check its disk and its load."
        )


@lru_cache(64)
def _digests(key: SessionKey) -> tuple[str, str, str]:
    return digest(key.app), digest(*key[:2]), digest(*key)


class SQL:
    """Runs statements for one session. They may use `:now`, and its digests `:app`, `:person` and
    `:session`."""

    def __init__(self, database: Database, line: Line, key: SessionKey) -> None:
        self.database, self._line = database, line
        self._batch: list[Statement] = []
        self._repeatable = True
        self.turn_to(key)

    def turn_to(self, key: SessionKey) -> None:
        """Make the statements that follow another session's."""
        self.key = key
        self.app, self.person, self.session = app, person, session = _digests(key)
        self._common = {"app": app, "person": person, "session": session, "now": now()}

    def __call__(self, statement: str, **values: Any) -> Rows:
        self.later(statement, **values)
        return self.send()[-1]

    def later(self, statement: str, **values: Any) -> None:
        """Run a statement in the next round trip."""
        self._batch.append((statement, self._common | values))

    def send(self) -> list[Rows]:
        """Make a round trip, and give the rows of each statement that was waiting for one."""
        batch, self._batch = self._batch, []
        if not batch:
            return []
        repeatable, self._repeatable = self._repeatable, False
        if repeatable and self._line.connection:
            with suppress(Stale):  # A server may close an idle connection, or have restarted.
                return self._exchange(batch)
        return self._exchange(batch)

    def connect(self) -> Connection:
        """The connection, which is made if need be."""
        self._line.connection = self._line.connection or self.database.connect()
        return self._line.connection

    def _exchange(self, batch: list[Statement]) -> list[Rows]:
        try:
            return self.connect().exchange(batch)
        except Lost:
            self._line.hang_up()
            raise

    @contextmanager
    def transaction(self, *owners: str) -> Iterator[None]:
        """Writes that all happen, or none, while nobody else writes what these owners have."""
        for statement in self.database.begin:
            self.later(statement)
        for owner in sorted(set(owners)) if self.database.exclude else ():  # No deadlock.
            self.later(self.database.exclude, number=lock_number(owner))
        try:
            yield
            self("COMMIT")
        except BaseException:
            self._roll_back()
            raise

    def at_once(self, *statements: str, **values: Any) -> Rows:
        """A whole transaction in one round trip. It gives the rows of the last statement."""
        for statement in (*self.database.begin, *statements, "COMMIT"):
            self.later(statement, **values)
        try:
            return self.send()[-2]
        except BaseException:
            self._roll_back()
            raise

    def _roll_back(self) -> None:
        self._batch.clear()
        if self._line.connection:
            with suppress(Fault):
                self._exchange([("ROLLBACK", {})])


def lock_number(owner: str) -> int:
    """A digest as a number that a database or a file can lock."""
    return int(owner[:15], 16)
