"""A folder of entries. This module is imported only when one is asked for."""

import sqlite3
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import diskcache

ERRORS = (OSError, sqlite3.Error, diskcache.Timeout)
MAX_BYTES = 2**30
LOCK_WAIT = 2.0  # Seconds.


class _NoPickle(diskcache.Disk):  # type: ignore[misc]
    """We write only bytes, but diskcache would unpickle whatever a row said was pickled."""

    def fetch(self, mode: int, *row: Any) -> Any:
        return b"" if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, *row)


def opener(folder: Path) -> Callable[[], Any]:
    """A function that gives the folder's cache, and tries to open it until that has worked."""

    @cache
    def opened() -> Any:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return diskcache.Cache(folder, LOCK_WAIT, _NoPickle, size_limit=MAX_BYTES)

    return opened
