"""SQLite: a session's lock is one byte of a file beside the database, and search is FTS5."""

import os
import re
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from random import uniform
from urllib.parse import unquote

from pipeline.stores.sql.database import (
    SQL,
    Connection,
    Database,
    Fault,
    Lost,
    Rows,
    Silent,
    Statement,
    lock_number,
)

PATIENCE = 30  # Seconds that work waits for another program's transaction.
_ADVICE = "Check that it is a SQLite file, in a writable folder, on a disk that is not full."
_REMOVED = (
    "the file was removed or replaced while it was open. Put it back, or make a new runner to "
    "begin with an empty one."
)

# The system counts locks by process, and drops them all when any descriptor of the file closes.
# So all stores share one descriptor for each file, with the bytes that they have locked in it.
_files: dict[str, tuple[int, dict[int, int]]] = {}
_guard = threading.Lock()

if sys.platform == "win32":
    import msvcrt

    def _set_lock(file: int, byte: int, locked: bool) -> None:
        os.lseek(file, byte % 2**31, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set_lock(file: int, byte: int, locked: bool) -> None:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, byte)

    os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release)
    os.register_at_fork(after_in_child=_guard.release)
    os.register_at_fork(after_in_child=_files.clear)  # A child inherits no locks.


class SQLite(Database):
    """A file that the processes of one machine share."""

    connections = 1  # It has one writer at a time, and a queue is faster than its busy wait.
    keeps_locks = False
    begin = ("BEGIN IMMEDIATE",)
    exclude = ""
    still_held = "TRUE"
    has_table = "SELECT 1 FROM sqlite_master WHERE name = :name"
    passages = (
        """CREATE VIRTUAL TABLE hookstack_passages
        USING fts5(person UNINDEXED, session, position UNINDEXED, terms)""",
    )
    additions = tuple(
        f"""CREATE TRIGGER hookstack_state_{event.lower()} AFTER {event} ON hookstack_state
        BEGIN DELETE FROM hookstack_checksums WHERE owner = {row}.owner; END"""
        for event, row in [("INSERT", "NEW"), ("UPDATE", "OLD"), ("DELETE", "OLD")]
    )
    index = """
        INSERT INTO hookstack_passages (person, session, position, terms)
        VALUES (:person, :session, :position, :terms)"""
    matches = """
        SELECT session, position, -rank AS score FROM hookstack_passages
        WHERE terms MATCH replace(:terms, ' ', ' OR ') AND person = :person"""
    of_session = "session MATCH :session"

    def __init__(self, url: str, prepare: Callable[[SQL], None]) -> None:
        self._path = _path_of(url)
        self._locks = f"{self._path}-locks"
        self._existed = False
        self.name = f"SQLite at {self._path}"
        super().__init__(prepare)

    def connect(self) -> Connection:
        if self._existed and not self._path.exists():  # An empty one would hide the loss.
            raise Lost(_REMOVED)
        return _Connection(self._path)

    def open(self, sql: SQL) -> None:
        super().open(sql)
        deadline = time.monotonic() + PATIENCE
        # Where workers open a new file together, this is refused at once instead of waiting.
        while time.monotonic() < deadline:
            with suppress(_Busy):
                sql("PRAGMA journal_mode = WAL")
                break
            time.sleep(uniform(0, 0.02))
        self._existed = True

    async def aclose(self) -> None:
        await super().aclose()
        self._existed = self._ready = False

    def before_fork(self) -> None:
        # SQLite's own locks go wrong in a child that has inherited an open connection.
        (line,) = self.lines
        if line.busy.acquire(timeout=PATIENCE):
            line.hang_up()
            line.busy.release()

    def lock(self, sql: SQL, sessions: list[str], token: int) -> list[str]:
        try:
            return [session for session in sessions if self._take(lock_number(session), token)]
        except OSError as error:
            raise Fault(f"{error}. {_ADVICE}") from None

    def forget(self, sessions: list[str], token: int) -> None:
        with _guard:
            file, held = _files.get(self._locks, (-1, {}))
            for byte in map(lock_number, sessions):
                if held.get(byte) == token:
                    del held[byte]
                    _set_lock(file, byte, False)
            if not held and self._locks in _files:
                os.close(_files.pop(self._locks)[0])
        super().forget(sessions, token)

    def _take(self, byte: int, token: int) -> bool:
        with _guard:
            if self._locks not in _files:
                _files[self._locks] = os.open(self._locks, os.O_RDWR | os.O_CREAT, 0o666), {}
            file, held = _files[self._locks]
            if byte not in held:
                with suppress(BlockingIOError, PermissionError):
                    _set_lock(file, byte, True)
                    held[byte] = token
            return held.get(byte) == token


class _Busy(Fault):
    """Another connection is in the way, and SQLite would not wait for it."""


class _Connection:
    def __init__(self, path: Path) -> None:
        self._files = {str(path): _identity(str(path)), f"{path}-wal": None}
        try:
            if path.exists() and path.stat().st_size == 1:  # SQLite would write over it.
                raise OSError("file is not a database")
            self._sqlite = sqlite3.connect(
                path, timeout=PATIENCE, isolation_level=None, check_same_thread=False
            )
        except (sqlite3.Error, OSError) as error:
            raise Lost(f"{error}. {_ADVICE}") from None
        # A used approval must stay used after a power cut.
        self._settings = ["PRAGMA synchronous = FULL", "PRAGMA secure_delete = ON"]

    def exchange(self, batch: Sequence[Statement]) -> list[Rows]:
        began, idle = time.monotonic(), not self._sqlite.in_transaction
        try:
            while self._settings:
                self._sqlite.execute(self._settings[-1])
                self._settings.pop()
            rows = [self._sqlite.execute(*statement).fetchall() for statement in batch]
        except sqlite3.Error as error:
            self._check_files()
            if "database is locked" not in str(error):
                raise Lost(f"{error}. {_ADVICE}") from None
            if idle and time.monotonic() < began + PATIENCE / 2:
                raise _Busy(f"{error}. Try again.") from None
            raise Silent(
                f"another program has kept it locked for over {PATIENCE} s. End its transaction."
            ) from None
        if not self._sqlite.in_transaction:
            self._check_files()
        return rows

    def _check_files(self) -> None:
        """SQLite goes on writing to a file that has lost its name, and nobody could read that."""
        for path, opened in self._files.items():
            found = _identity(path)
            if opened and found != opened:
                raise Lost(_REMOVED)
            self._files[path] = found

    def close(self) -> None:
        self._sqlite.close()


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _path_of(url: str) -> Path:
    match = re.fullmatch(r"(?i:sqlite(?:\+pysqlite|\+aiosqlite)?):///([^?\0]+)", url)
    if not match or match[1] == ":memory:" or "%00" in url:
        raise ValueError(
            "A SQLite URL is a file's path and no more: sqlite:///relative.db, or "
            "sqlite:////absolute.db. It takes no options, and the file is not encrypted."
        )
    decoded, literal = (Path(name).expanduser().resolve() for name in (unquote(match[1]), match[1]))
    # Release 0.1 made one or the other, depending on the version of a library.
    if decoded != literal and literal.exists():
        if decoded.exists():
            raise ValueError(
                f"That URL could mean {decoded} or {literal}, and both exist. Move one of them."
            )
        return literal
    return decoded
