"""Imported by the fork server, so that a new worker has nothing slow left to import."""

from contextlib import suppress

import pytest  # noqa: F401  A child imports the main script again.

from tests.pipeline.stores.workers import bank

for url in ("sqlite:///never-opened.db", "postgresql://127.0.0.1/never-opened"):
    with suppress(ImportError):
        bank(url, None)
