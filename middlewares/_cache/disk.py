"""Entries in a SQLite file. This module is imported only when one is asked for."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from time import time

from attrs import frozen

ERRORS = (OSError, sqlite3.Error)
LOCK_WAIT = 2.0  # Seconds.

_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, expires REAL, json BLOB);
CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
"""


@frozen
class Folder:
    """The newest `max_entries`. Each call has its own connection, so none is left to close."""

    path: Path
    ttl: float
    max_entries: int

    def read(self, key: str) -> bytes | None:
        with self._transaction() as db:
            query = "SELECT json FROM entries WHERE key = ? AND expires > ?"
            row = db.execute(query, (key, time())).fetchone()
        return row[0] if row else None

    def write(self, key: str, data: bytes) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM entries WHERE expires <= ?", (now := time(),))
            db.execute("INSERT OR IGNORE INTO entries VALUES (?,?,?)", (key, now + self.ttl, data))
            newest = "SELECT max(rowid) FROM entries"
            db.execute(f"DELETE FROM entries WHERE rowid <= ({newest}) - ?", (self.max_entries,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path / "hookstack-cache.db", LOCK_WAIT)) as db, db:
            db.executescript(_SCHEMA)
            yield db
