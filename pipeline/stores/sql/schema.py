"""The tables, and bringing a database up to them.

What 0.2 added can all be left out of a statement, so 0.1 still opens a database that has it.
"""

from contextlib import suppress

from pipeline import codec
from pipeline.stores.sql.database import SQL
from pipeline.stores.sql.records import Status, digest, unpack
from pipeline.stores.sql.sessions import index_pause
from pipeline.values.failures import StoreError
from pipeline.values.storage import SessionKey

# `person`, since `user` is a reserved word. A `revision` is random, and names one write.
# Statements name their columns, so that they go on working if a later release adds one.
_TABLES = f"""
    CREATE TABLE hookstack_format (version INTEGER NOT NULL);
    INSERT INTO hookstack_format VALUES ({codec.VERSION});
    CREATE TABLE hookstack_sessions (
        session TEXT PRIMARY KEY, app TEXT, person TEXT, ids BYTEA,
        revision BIGINT, status BYTEA, paused_at DOUBLE PRECISION, written_at DOUBLE PRECISION);
    CREATE INDEX hookstack_people ON hookstack_sessions (person);
    CREATE INDEX hookstack_paused ON hookstack_sessions (app) WHERE paused_at IS NOT NULL;
    CREATE TABLE hookstack_messages (
        session TEXT, position INTEGER, revision BIGINT, body BYTEA, written_at DOUBLE PRECISION,
        PRIMARY KEY (session, position));
    CREATE TABLE hookstack_journal (
        session TEXT, position INTEGER, body BYTEA, PRIMARY KEY (session, position));
    CREATE TABLE hookstack_state (owner TEXT, name TEXT, body BYTEA, PRIMARY KEY (owner, name));
    CREATE TABLE hookstack_artifacts (
        owner TEXT, name TEXT, version INTEGER, label BYTEA, data BYTEA,
        PRIMARY KEY (owner, name, version))"""
_ADDITIONS = """
    ALTER TABLE hookstack_state ADD COLUMN version BIGINT NOT NULL DEFAULT 0;
    CREATE INDEX hookstack_changes ON hookstack_state (owner, version);
    CREATE TABLE hookstack_checksums (owner TEXT PRIMARY KEY, checksum BIGINT);
    CREATE TABLE IF NOT EXISTS hookstack_refused (
        session TEXT, position INTEGER, body BYTEA, PRIMARY KEY (session, position));
    CREATE TABLE hookstack_pending (session TEXT, id TEXT, PRIMARY KEY (session, id));
    CREATE INDEX hookstack_asked ON hookstack_pending (id)"""
_PAUSED = """
    SELECT session, ids, status FROM hookstack_sessions
    WHERE paused_at IS NOT NULL AND session > :after ORDER BY session LIMIT 100"""


def prepare(sql: SQL) -> None:
    """Create the tables that are missing, all or none. A newer format raises `StoreError`."""
    if _has(sql, "hookstack_format"):
        check_format(sql)
        if _has(sql, "hookstack_pending"):
            return
    with sql.transaction(digest()):  # Another worker may have been first.
        if not _has(sql, "hookstack_format"):
            for statement in (*_TABLES.split(";"), *sql.database.passages):
                sql(statement)
        if not _has(sql, "hookstack_pending"):
            for statement in (*_ADDITIONS.split(";"), *sql.database.additions):
                sql(statement)
            _index_pauses(sql)


def check_format(sql: SQL) -> None:
    """Raise `StoreError` if a newer release has written here."""
    ((version,),) = sql("SELECT max(version) FROM hookstack_format")
    with codec.reading():
        codec.check_version(version)


def _has(sql: SQL, table: str) -> bool:
    return bool(sql(sql.database.has_table, name=table))


def _index_pauses(sql: SQL) -> None:
    after = ""
    while rows := sql(_PAUSED, after=after):
        after = rows[-1][0]
        for _, ids, status in rows:
            with suppress(StoreError):  # A damaged session must not keep the others shut.
                sql.turn_to(unpack(SessionKey, ids))
                index_pause(sql, unpack(Status, status).pause)
