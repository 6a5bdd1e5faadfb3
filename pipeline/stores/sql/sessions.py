"""Reads and writes one session. A turn costs the same however long the history is."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from secrets import randbits
from typing import Any, NamedTuple

from cachetools import LRUCache

from pipeline import codec
from pipeline.stores.base import Pause, RefusedTurn, Step, Stored
from pipeline.stores.sql.database import SQL, Database, lock_number
from pipeline.stores.sql.records import Status, digest, pack, unpack
from pipeline.stores.sql.services import create_session, passages_of, state_from
from pipeline.values.failures import Conflict
from pipeline.values.messages import Message
from pipeline.values.storage import SessionKey

CACHE_SIZE = 64 * 2**20  # Bytes of JSON, and OVERHEAD for each message.
OVERHEAD = 512

# One statement is one round trip, and one snapshot of all the tables.
_READ = """
    SELECT 'session' AS kind, 0 AS position, revision, status AS body
        FROM hookstack_sessions WHERE session = :session AND status IS NOT NULL
    UNION ALL SELECT 'message', position, revision, CASE WHEN position > :last THEN body END
        FROM hookstack_messages WHERE session = :session AND position >= :last
    UNION ALL SELECT 'step', position, 0, body FROM hookstack_journal WHERE session = :session
    UNION ALL SELECT 'state', 0, 0, body
        FROM hookstack_state WHERE owner IN (:app, :person, :session)
    UNION ALL SELECT 'format', version, 0, NULL FROM hookstack_format
    ORDER BY position"""
_CLAIM = """
    UPDATE hookstack_sessions
    SET revision = :revision, status = :status, paused_at = :paused_at, written_at = :now
    WHERE session = :session AND revision = :seen AND """
_NOTE = """
    INSERT INTO hookstack_journal (session, position, body) VALUES (:session, :position, :body)"""
_APPEND = """
    INSERT INTO hookstack_messages (session, position, revision, body, written_at)
    VALUES (:session, :position, :revision, :body, :now)"""
_INDEX = """
    INSERT INTO hookstack_passages (person, session, position, terms)
    VALUES (:person, :session, :position, :terms)"""
_REFUSE = """
    INSERT INTO hookstack_refused (session, position, body)
    SELECT :session, count(*), :body FROM hookstack_refused WHERE session = :session"""
_CLEAR = "DELETE FROM hookstack_journal WHERE session = :session"


class History(NamedTuple):
    """Settled messages, with the revision that added the last.

    Messages are only ever appended, and revisions are random. So while that row is still there,
    all these messages are, whatever other workers have added, deleted or restored.
    """

    messages: tuple[Message, ...] = ()
    revision: int = 0
    size: int = 0

    def plus(self, messages: Sequence[Message], bodies: list[bytes], revision: int) -> "History":
        """This history with more messages, which are stored as `bodies`."""
        size = self.size + sum(len(body) + OVERHEAD for body in bodies)
        return History(self.messages + tuple(messages), revision, size) if messages else self


class Histories:
    """What this worker last saw of the sessions that it used most recently."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._recent = LRUCache[SessionKey, History](
            CACHE_SIZE, lambda it: min(it.size, CACHE_SIZE)
        )

    def take(self, key: SessionKey) -> History:
        """Remove and give what is known, which may be out of date."""
        with self._guard:
            return self._recent.pop(key, History())

    def put(self, key: SessionKey, history: History) -> None:
        """Remember it."""
        if history.messages:
            with self._guard:
                self._recent[key] = history


def read(sql: SQL, histories: Histories) -> tuple[Stored, History, int]:
    """The session, its history and its revision. Only messages that are new here are fetched."""
    history = histories.take(sql.key)
    last = len(history.messages) - 1
    found: defaultdict[str, list[Any]] = defaultdict(list)
    for row in sql(_READ, last=last).all():
        found[row.kind].append(row)
    for row in found["format"]:  # A newer worker may have moved it on since it was opened.
        codec.check_version(row.position)

    new = found["message"]
    if history.messages and (not new or new.pop(0)[1:3] != (last, history.revision)):
        return read(sql, histories)  # From the start, now that nothing is known.
    if bodies := [row.body for row in new]:
        history = history.plus([unpack(Message, it) for it in bodies], bodies, new[-1].revision)
    histories.put(sql.key, history)

    agent, pause, revision = "", None, 0
    for row in found["session"]:
        (agent, pause), revision = unpack(Status, row.body), row.revision
    state = state_from(row.body for row in found["state"])
    journal = tuple(unpack(Step, row.body) for row in found["step"])
    return Stored(history.messages, state, agent, journal, pause), history, revision


class SQLLease:
    """The right to write one session, among all the workers on a database.

    A lock that ends with its process keeps runs apart. Should a living worker lose it, each write
    still checks that the lock is held and that the session's revision is the one it last saw.
    """

    stored = Stored()
    _token: int | None = None

    def __init__(
        self, database: Database, histories: Histories, key: SessionKey, ended: Callable[[], None]
    ) -> None:
        self._database, self._histories, self._key, self._ended = database, histories, key, ended
        self._lock = lock_number(digest(*key))

    def try_lock(self, sql: SQL) -> bool:
        """Take the session, if no other worker has it."""
        self._token = self._database.try_lock(self._lock)
        return self._token is not None

    def try_begin(self, sql: SQL) -> bool:
        """Take the session and read it, if no other worker has it."""
        if locked := self.try_lock(sql):
            self.stored, self._history, self._revision = read(sql, self._histories)
            self._agent, self._steps = self.stored.agent, len(self.stored.journal)
        return locked

    async def write(self, steps: Sequence[Step], pause: Pause | None) -> None:
        def work(sql: SQL) -> None:
            rows = _numbered([*map(pack, steps)], self._steps)
            with self._revising(sql, self._agent, pause):
                sql.each(_NOTE, rows)
            self._steps += len(steps)

        await self._database.run(self._key, work)

    async def commit(self, messages: tuple[Message, ...], agent: str) -> None:
        def work(sql: SQL) -> None:
            first, bodies = len(self._history.messages), [*map(pack, messages)]
            passages = passages_of(sql, enumerate(messages, first))  # Before others must wait.
            with self._revising(sql, agent, None) as revision:
                sql(_CLEAR)
                sql.each(_APPEND, _numbered(bodies, first), revision=revision)
                sql.each(_INDEX, passages)
            self._agent, self._steps = agent, 0
            self._history = self._history.plus(messages, bodies, revision)
            self._histories.put(self._key, self._history)

        await self._database.run(self._key, work)

    async def keep_refused(self, messages: tuple[Message, ...]) -> None:
        def work(sql: SQL) -> None:
            with sql.transaction():
                create_session(sql)
                sql(_REFUSE, body=pack(RefusedTurn(len(self._history.messages), messages)))

        await self._database.run(self._key, work)

    @contextmanager
    def _revising(self, sql: SQL, agent: str, pause: Pause | None) -> Iterator[int]:
        """A transaction that goes on only if the session is still ours. It gives its revision."""
        revision = randbits(63)
        with sql.transaction():
            if not self._revision:
                create_session(sql)
            claimed = sql(
                _CLAIM + self._database.still_held,
                revision=revision,
                status=pack(Status(agent, pause)),
                paused_at=time.time() if pause else None,
                seen=self._revision,
                token=self._token,
            )
            if self._token is None or not claimed.rowcount:
                raise Conflict(
                    "This run lost its hold on the session, as happens when the database restarts, "
                    "so it stored nothing more. The session is ready for its next message."
                )
            yield revision
        self._revision = revision

    def end(self) -> Future[None]:
        """Let the next run in, once our writes are done. Nobody need wait for it."""

        def work() -> None:
            token, self._token = self._token, None
            try:
                if token is not None:
                    self._database.unlock(self._lock, token)
            finally:
                self._ended()

        return self._database.queue(self._key, work)

    async def release(self) -> None:
        await asyncio.wrap_future(self.end())


def _numbered(bodies: list[bytes], first: int) -> list[dict[str, Any]]:
    return [{"position": position, "body": body} for position, body in enumerate(bodies, first)]
