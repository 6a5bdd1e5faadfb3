"""A SQLite file as a back end. This module is imported only when one is asked for."""

import os
import sqlite3
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from middlewares._parts.backend import TIMEOUT, Command


class Folder:
    """A connection to the file in this folder. Each command is a statement and its values."""

    def __init__(self, path: Path, set_up: str) -> None:
        self._file, self._set_up = path / "hookstack-cache.db", set_up
        self._opened: tuple[sqlite3.Connection, os.stat_result] | None = None
        self._close: Callable[[], object] = lambda: None

    def send(self, commands: Sequence[Command]) -> list[Any]:
        with self._database() as db:
            return [db.execute(statement, values).fetchall() for statement, *values in commands]

    def close(self) -> None:
        self._close()
        self._opened = None

    def _database(self) -> sqlite3.Connection:
        with suppress(FileNotFoundError):  # Removing the folder is how people empty a cache.
            if self._opened and os.path.samestat(self._opened[1], self._file.stat()):
                return self._opened[0]
        self.close()
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = sqlite3.connect(self._file, timeout=TIMEOUT, check_same_thread=False)
        self._close = weakref.finalize(self, db.close)
        db.executescript(self._set_up)
        self._opened = db, self._file.stat()
        return db
