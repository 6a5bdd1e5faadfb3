"""Entries in a SQLite file. This module is imported only when one is asked for."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import time

ERRORS = (OSError, sqlite3.Error)
LOCK_WAIT = 2.0  # Seconds.

_SET_UP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, expires REAL, json BLOB);
CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
"""


class Folder:
    """The newest `max_entries`. The file is opened on first use, and by each forked child anew."""

    def __init__(self, path: Path, ttl: float, max_entries: int) -> None:
        self._path, self._ttl, self._max_entries = path, ttl, max_entries
        self._connections: dict[int, sqlite3.Connection] = {}
        self._lock = threading.Lock()

    def read(self, key: str) -> bytes | None:
        with self._transaction() as db:
            query = "SELECT json FROM entries WHERE key = ? AND expires > ?"
            row = db.execute(query, (key, time())).fetchone()
        return row[0] if row else None

    def write(self, key: str, data: bytes) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM entries WHERE expires <= ?", (now := time(),))
            db.execute("INSERT OR IGNORE INTO entries VALUES (?,?,?)", (key, now + self._ttl, data))
            newest = "SELECT max(rowid) FROM entries"
            db.execute(f"DELETE FROM entries WHERE rowid <= ({newest}) - ?", (self._max_entries,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._connections.get(os.getpid()) or self._connect() as db:
            yield db

    def _connect(self) -> sqlite3.Connection:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = self._path / "hookstack-cache.db"
        db = sqlite3.connect(file, timeout=LOCK_WAIT, check_same_thread=False)
        try:
            db.executescript(_SET_UP)
        except sqlite3.Error:
            db.close()
            raise
        weakref.finalize(self, db.close)
        return self._connections.setdefault(os.getpid(), db)
