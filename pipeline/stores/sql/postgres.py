"""PostgreSQL: a session's lock is an advisory lock, and search is a GIN index."""

import os
import threading
from contextlib import suppress
from secrets import randbits

from sqlalchemy import URL, Connection, event, text
from sqlalchemy.exc import DBAPIError

from pipeline.stores.sql.database import PATIENCE, Database

# Each end notices within about 30 s that the other's machine is gone. The URL overrides the first.
_CLIENT = {
    "application_name": "hookstack",
    "client_encoding": "utf8",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_SERVER = f"""
    SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 30000; SET lock_timeout = '{PATIENCE}s';
    SET idle_in_transaction_session_timeout = '{PATIENCE}s'"""


class Postgres(Database):
    """A server that many machines share.

    One connection holds the locks of all this worker's sessions. It also holds a random one, the
    token, by which a write on any other connection can tell that it is still alive.
    """

    advice = "Check that the server is up and has room, and that the URL is right; then try again."
    threads = 8
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    exclude = "SELECT pg_advisory_xact_lock(0 - :number)"  # Sessions have the positive numbers.
    still_held = "NOT pg_try_advisory_xact_lock_shared(:token)"
    passages = """
        CREATE TABLE hookstack_passages (
            person TEXT, session TEXT, position INTEGER, terms TEXT, id BIGSERIAL PRIMARY KEY,
            vector TSVECTOR GENERATED ALWAYS AS (to_tsvector('simple', terms)) STORED);
        CREATE INDEX hookstack_speakers ON hookstack_passages (person, session);
        CREATE INDEX hookstack_search ON hookstack_passages USING gin (vector)"""
    # `ts_rank` has no notion of a rare word, so each term is weighed as BM25 would.
    matches = """
        SELECT session, position, sum(score) AS score FROM (
            SELECT id, session, position, ts_rank(vector, query, 1) * ln(
                1 + (SELECT count(*) FROM hookstack_passages WHERE person = :person)::float
                / count(*) OVER (PARTITION BY query)) AS score
            FROM unnest(string_to_array(:terms, ' ')::tsquery[]) AS query
            JOIN hookstack_passages ON vector @@ query AND person = :person
        ) AS terms GROUP BY id, session, position"""
    of_session = "person = :person AND session = :session"
    _holder: Connection | None = None

    def __init__(self, url: URL) -> None:
        self.name = f"PostgreSQL at {url.host or 'this machine'}/{url.database or ''}"
        url = url.set(drivername="postgresql+psycopg", query={**_CLIENT, **url.query})
        try:
            super().__init__(url, pool_pre_ping=True)
        except ImportError as error:
            raise ImportError(
                "A PostgreSQL store needs psycopg: pip install 'hookstack[postgres]'."
            ) from error
        event.listen(self.engine, "connect", lambda connection, _: connection.execute(_SERVER))

    def start(self) -> None:
        super().start()
        if self._holder:  # A fork's copy of this socket would keep a dead parent's locks alive.
            inherited = self._holder.connection.dbapi_connection
            assert inherited
            with open(os.devnull) as nowhere:  # The goodbye must not reach the server.
                os.dup2(nowhere.fileno(), inherited.fileno())
            inherited.close()
        self._guard, self._holder = threading.Lock(), None
        self._token = self._held = 0

    def try_lock(self, number: int) -> int | None:
        with self._guard:
            if self._holder:
                with suppress(DBAPIError):  # The server may have restarted since it was last used.
                    return self._take(number)
            self._holder = self.engine.connect()
            self._holder.detach()  # So that closing it ends its locks, instead of pooling them.
            self._token, self._held = randbits(63), 0
            self._ask("pg_try_advisory_lock", self._token)
            return self._take(number)

    def unlock(self, number: int, token: int) -> None:
        with self._guard, suppress(DBAPIError):
            if self._holder and token == self._token:
                self._held -= 1
                self._ask("pg_advisory_unlock", number)

    def close(self) -> None:
        with self._guard:
            if not self._held:
                self._hang_up()
        super().close()

    def _take(self, number: int) -> int | None:
        taken = self._ask("pg_try_advisory_lock", number)
        self._held += taken
        return self._token if taken else None

    def _ask(self, function: str, number: int) -> bool:
        assert self._holder
        try:
            return bool(self._holder.scalar(text(f"SELECT {function}(:n)"), {"n": number}))
        except DBAPIError:
            self._hang_up()  # It is no longer known which locks it has.
            raise

    def _hang_up(self) -> None:
        holder, self._holder = self._holder, None
        if holder:
            with suppress(DBAPIError):
                holder.close()
