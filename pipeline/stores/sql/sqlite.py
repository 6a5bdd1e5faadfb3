"""SQLite: a session's lock is one byte of a file beside the database, and search is FTS5."""

import os
import sqlite3
import sys
import threading
from pathlib import Path

from sqlalchemy import URL, event
from tenacity import Retrying, retry_if_exception_message, stop_after_delay, wait_random

from pipeline.stores.sql.database import PATIENCE, SQL, Database

# The system counts locks by process, and drops them all when any descriptor of the file closes.
# So all stores share one descriptor for each file, with the bytes that they have locked in it.
_files: dict[str, tuple[int, set[int]]] = {}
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

    advice = "Check that it is a SQLite file, in a writable folder, on a disk that is not full."
    threads = 1  # It has one writer at a time, and a queue is faster than its busy wait.
    begin = "BEGIN IMMEDIATE"
    exclude = ""
    still_held = "TRUE"
    passages = """CREATE VIRTUAL TABLE hookstack_passages
        USING fts5(person UNINDEXED, session, position UNINDEXED, terms)"""
    matches = """
        SELECT session, position, -rank AS score FROM hookstack_passages
        WHERE terms MATCH replace(:terms, ' ', ' OR ') AND person = :person"""
    of_session = "session MATCH :session"

    def __init__(self, url: URL) -> None:
        if not url.database or url.database == ":memory:" or url.host or url.query:
            raise ValueError(
                "A SQLite URL is a file's path and no more: sqlite:///relative.db, or "
                "sqlite:////absolute.db."
            )
        self._path = Path(url.database).expanduser().resolve()
        self._locks = f"{self._path}-locks"
        self.name = f"SQLite at {self._path}"
        url = URL.create("sqlite", database=str(self._path))
        super().__init__(url, connect_args={"timeout": PATIENCE})
        event.listen(self.engine, "connect", _configure)

    def open(self, sql: SQL) -> None:
        if self._path.stat().st_size == 1:  # SQLite would take it for empty, and write over it.
            raise OSError("file is not a database")
        super().open(sql)
        Retrying(  # Where workers open a new file together, this fails at once instead of waiting.
            retry=retry_if_exception_message(match=".*database is locked"),
            wait=wait_random(0, 0.02),
            stop=stop_after_delay(PATIENCE),
            reraise=True,
        )(lambda: sql("PRAGMA journal_mode = WAL").all())

    def try_lock(self, number: int) -> int | None:
        with _guard:
            if self._locks not in _files:
                _files[self._locks] = os.open(self._locks, os.O_RDWR | os.O_CREAT, 0o666), set()
            file, held = _files[self._locks]
            try:
                if number in held:
                    return None
                _set_lock(file, number, True)
                held.add(number)
                return 0
            except (BlockingIOError, PermissionError):
                return None
            finally:
                if not held:
                    os.close(_files.pop(self._locks)[0])

    def unlock(self, number: int, token: int) -> None:
        with _guard:
            file, held = _files[self._locks]
            held.remove(number)
            _set_lock(file, number, False)
            if not held:
                os.close(_files.pop(self._locks)[0])


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA synchronous = FULL")  # A used approval stays used after a power cut.
    connection.execute("PRAGMA secure_delete = ON")
