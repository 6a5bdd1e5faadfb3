"""Reads, writes and deletes one session. A turn costs the same however long the history is."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from secrets import randbits
from typing import NamedTuple

from pipeline import codec
from pipeline.stores.base import Pause, RefusedTurn, Step, Stored
from pipeline.stores.sql.database import SQL, Database, Rows
from pipeline.stores.sql.recent import Recent
from pipeline.stores.sql.records import Status, digest, pack, unpack
from pipeline.stores.sql.services import passages_of
from pipeline.stores.sql.state import read_state, use_session
from pipeline.values.failures import Conflict, StoreError
from pipeline.values.messages import Media, Message
from pipeline.values.storage import SessionKey

_OVERHEAD = 512  # Bytes of memory for each message.

# One statement is one snapshot of all the tables.
_READ = """
    SELECT 'session', 0 AS position, revision, status
        FROM hookstack_sessions WHERE session = :session AND status IS NOT NULL
    UNION ALL SELECT 'message', position, revision, CASE WHEN position > :last THEN body END
        FROM hookstack_messages WHERE session = :session AND position >= :last
    UNION ALL SELECT 'step', position, 0, body FROM hookstack_journal WHERE session = :session
    UNION ALL SELECT 'format', version, 0, NULL FROM hookstack_format"""
_CLAIM = """
    UPDATE hookstack_sessions
    SET revision = :revision, status = :status, paused_at = :paused_at, written_at = :now
    WHERE session = :session AND revision = :seen AND {} RETURNING 1"""
_NOTE = """
    INSERT INTO hookstack_journal (session, position, body) VALUES (:session, :position, :body)"""
_NOTE_IF_HELD = """
    INSERT INTO hookstack_journal (session, position, body)
    SELECT session, :position, :body FROM hookstack_sessions
    WHERE session = :session AND revision = :seen AND {}
    ON CONFLICT (session, position) DO UPDATE SET body = excluded.body RETURNING 1"""
_APPEND = """
    INSERT INTO hookstack_messages (session, position, revision, body, written_at)
    VALUES (:session, :position, :revision, :body, :now)"""
_CLEAR = "DELETE FROM hookstack_journal WHERE session = :session"
_REFUSALS = "SELECT count(*) FROM hookstack_refused WHERE session = :session"
_REFUSE = """
    INSERT INTO hookstack_refused (session, position, body) VALUES (:session, :position, :body)"""
_ASK = "INSERT INTO hookstack_pending (session, id) VALUES (:session, :id)"
_UNASK = "DELETE FROM hookstack_pending WHERE session = :session"
USED = "SELECT written_at FROM hookstack_sessions WHERE session = :session"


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
        size = self.size + sum(map(_size, messages, bodies))
        return History(self.messages + tuple(messages), revision, size) if messages else self


def _size(message: Message, body: bytes) -> int:
    """Media count for a quarter of their bytes: they are large, and cost the most to read again."""
    parts = (*message.parts, *(part for result in message.tool_results for part in result.media))
    media = sum(len(part.data) for part in parts if isinstance(part, Media))
    return _OVERHEAD + len(body) - media * 4 // 3 + media // 4


def read(sql: SQL, history: History) -> tuple[Stored, History, int]:
    """The session without its state, its history and its revision. `history` is not fetched."""
    last = len(history.messages) - 1
    found: defaultdict[str, Rows] = defaultdict(list)
    for kind, *row in sorted(sql(_READ, last=last), key=lambda row: row[1]):
        found[kind].append(tuple(row))
    for version, _, _ in found["format"]:  # A newer worker may have moved it on since it opened.
        codec.check_version(version)

    new = found["message"]
    if history.messages and (not new or new.pop(0)[:2] != (last, history.revision)):
        return read(sql, History())
    if new:
        bodies = [body for _, _, body in new]
        history = history.plus([unpack(Message, body) for body in bodies], bodies, new[-1][1])

    status, revision = Status("", None), 0
    if found["session"]:
        _, revision, body = found["session"][0]
        status = unpack(Status, body)
    journal = tuple(unpack(Step, body) for _, _, body in found["step"])
    stored = Stored(history.messages, agent=status.agent, journal=journal, pause=status.pause)
    return stored, history, revision


def read_recent(sql: SQL, recent: Recent) -> tuple[Stored, History, int]:
    """`read`, which fetches only the messages that are new to this worker."""
    known = recent.get(("messages", sql.session), History())
    stored, history, revision = read(sql, known)
    if history is not known:
        recent.put(("messages", sql.session), history)
    return stored, history, revision


def index_pause(sql: SQL, pause: Pause | None) -> None:
    """Let the ids of these pending calls, and no others, find the session."""
    sql.later(_UNASK)
    for id in {pending.id for pending in pause.waiting.values()} if pause else ():
        sql.later(_ASK, id=digest(sql.key.app, id))


def delete_session(sql: SQL, recent: Recent) -> None:
    """Remove all of a session that is locked, as part of a transaction."""
    for table in ("sessions", "messages", "journal", "refused", "pending"):
        sql.later(f"DELETE FROM hookstack_{table} WHERE session = :session")
    sql.later(f"DELETE FROM hookstack_passages WHERE {sql.database.of_session}")
    delete_belongings(sql, recent, sql.session)
    recent.drop(("messages", sql.session))


def delete_belongings(sql: SQL, recent: Recent, owner: str) -> None:
    """Remove the state and the artifacts of a user or a session, as part of a transaction."""
    for table in ("state", "checksums", "artifacts"):
        sql.later(f"DELETE FROM hookstack_{table} WHERE owner = :owner", owner=owner)
    recent.drop(("state", owner))


class SQLLease:
    """The right to write one session, among all the workers on a database.

    A lock keeps runs apart. Should a living worker lose it, each write still checks that the lock
    is held and that the session's revision is the one that it last saw.
    """

    stored = Stored()

    def __init__(
        self,
        database: Database,
        recent: Recent,
        key: SessionKey,
        ended: Callable[[], None],
        durable: bool,
    ) -> None:
        self._database, self._recent, self._key, self._ended = database, recent, key, ended
        self._token = randbits(63)
        self._locked: list[str] = []  # The session, from when its lock is first asked for.
        self._put_off: list[Callable[[SQL], None]] | None = None if durable else []
        self._fault: StoreError | None = None
        self._released = False
        self._claimed = False  # Whether the session's revision is one of ours.

    def try_lock(self, sql: SQL) -> bool:
        """Take the session, if no other worker has it."""
        self._locked = [sql.session]
        self._locked = self._database.try_lock(sql, self._locked, self._token)
        return bool(self._locked)

    def try_begin(self, sql: SQL) -> bool:
        """Take the session and read it, if no other worker has it."""
        if not self.try_lock(sql):
            return False
        stored, self._history, self._revision = read_recent(sql, self._recent)
        self.stored = stored._replace(state=read_state(sql, self._recent))
        self._agent, self._steps, self._pause = stored.agent, len(stored.journal), stored.pause
        return True

    async def write(self, steps: Sequence[Step], pause: Pause | None) -> None:
        def work(sql: SQL) -> None:
            bodies = [*map(pack, steps)]
            if len(bodies) == 1 and not (pause or self._pause) and self._claimed:
                # The session's own row need not change, so this is one statement.
                statement = _NOTE_IF_HELD.format(self._database.still_held)
                values = {"position": self._steps, "body": bodies[0], "token": self._token}
                self._check(sql.at_once(statement, seen=self._revision, **values))
            else:
                with self._revising(sql, self._agent, pause):
                    for position, body in enumerate(bodies, self._steps):
                        sql.later(_NOTE, position=position, body=body)
            self._steps += len(steps)

        if pause and self._put_off is not None:
            earlier, self._put_off = self._put_off, None
            for each in earlier:
                await self._store(each)
        await self._store(work)

    async def commit(self, messages: tuple[Message, ...], agent: str) -> None:
        def work(sql: SQL) -> None:
            first, bodies = len(self._history.messages), [*map(pack, messages)]
            passages = passages_of(sql, enumerate(messages, first))  # Before others must wait.
            with self._revising(sql, agent, None) as revision:
                sql.later(_CLEAR)
                for position, body in enumerate(bodies, first):
                    sql.later(_APPEND, position=position, body=body, revision=revision)
                for passage in passages:
                    sql.later(self._database.index, **passage)
            self._agent, self._steps = agent, 0
            self._history = self._history.plus(messages, bodies, revision)
            self._recent.put(("messages", sql.session), self._history)

        await self._store(work)

    async def keep_refused(self, messages: tuple[Message, ...]) -> None:
        def work(sql: SQL) -> None:
            body = pack(RefusedTurn(len(self._history.messages), messages))
            with sql.transaction(sql.session):
                ((position,),) = sql(_REFUSALS)
                use_session(sql)
                sql.later(_REFUSE, position=position, body=body)

        await self._store(work)

    async def _store(self, work: Callable[[SQL], None]) -> None:
        if self._released:
            raise Conflict("The run has ended, so it can store nothing more in its session.")
        if self._put_off is not None:
            self._put_off.append(work)
        elif self._fault:  # It is not known whether that write landed, so none can follow it.
            raise self._fault.replace()
        else:
            try:
                await self._database.run(self._key, work)
            except StoreError as fault:
                self._fault = fault
                raise

    @contextmanager
    def _revising(self, sql: SQL, agent: str, pause: Pause | None) -> Iterator[int]:
        """A transaction that goes on only if the session is still ours. It gives its revision."""
        revision, status = randbits(63), pack(Status(agent, pause))
        with sql.transaction():
            if not self._revision:
                use_session(sql)
            claimed = sql(
                _CLAIM.format(self._database.still_held),
                revision=revision,
                status=status,
                paused_at=time.time() if pause else None,
                seen=self._revision,
                token=self._token,
            )
            self._check(claimed)
            if pause or self._pause:
                index_pause(sql, pause)
            yield revision
        self._revision, self._pause, self._claimed = revision, pause, True

    def _check(self, written: Rows) -> None:
        if not written:
            raise Conflict(
                "Another worker took or changed this session while this run was out of touch with "
                "the database, so the run stored nothing more. Send the message again."
            )

    def end(self, delete: bool = False) -> Future[None]:
        """Let the next run in, once our writes are done. Nobody need wait for it."""

        def work(sql: SQL) -> None:
            try:
                if delete and sql(USED):
                    with sql.transaction(sql.session):
                        delete_session(sql, self._recent)
            finally:
                if self._locked:
                    self._database.unlock(sql, self._locked, self._token)

        ending = self._database.submit(self._key, work)
        ending.add_done_callback(lambda _: self._forget())
        self._ended()  # The next run's work is done after this, even if this takes long.
        return ending

    def _forget(self) -> None:
        locked, self._locked = self._locked, []
        self._database.forget(locked, self._token)

    async def release(self, *, delete: bool = False) -> None:
        self._released = True
        if not (delete or self._database.keeps_locks) and self._database.is_done(self._key):
            self._forget()
            self._ended()
            return
        with suppress(StoreError):  # The lock lapses, and `prune` finds what was not deleted.
            await self._database.wait(self._key, self.end(delete), briefly=bool(self._fault))
