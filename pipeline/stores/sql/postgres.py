"""PostgreSQL: a session's lock is a row that lapses unless renewed, and search is a GIN index."""

import os
import re
import selectors
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from secrets import randbits
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict

from pipeline.stores.sql.database import (
    SQL,
    Connection,
    Database,
    Fault,
    Line,
    Lost,
    Rows,
    Silent,
    Stale,
    Statement,
)
from pipeline.values.failures import StoreError
from pipeline.values.storage import SessionKey

# Seconds.
PATIENCE = 10.0  # That the server may be silent for.
BUILDING = 3600.0  # The same, while it builds an index.
TERM = 15.0  # That a lock lasts for. It is renewed five times in each.

_DEFAULTS = {  # The URL overrides these, and so do libpq's environment variables.
    "application_name": ("PGAPPNAME", "hookstack"),
    "connect_timeout": ("PGCONNECT_TIMEOUT", "5"),
    "keepalives_idle": ("", "15"),
    "keepalives_interval": ("", "5"),
    "keepalives_count": ("", "3"),
}
_UNREACHED = "Check that the server is up, and that the URL is right; then try again."
_GRANTS = (
    "The role needs SELECT, INSERT, UPDATE and DELETE on the hookstack_ tables. To create or "
    "upgrade them, open the store once as a role that owns them."
)
_ADVICE = {  # By SQLSTATE, or its class.
    "42501": _GRANTS,
    "3F000": _GRANTS,
    "25006": "Point the URL at the primary, or add ?target_session_attrs=read-write.",
    "55P03": "Another program holds a lock on hookstack's tables. End its transaction.",
    "53": "The server has run out of that. Free some or raise its limit, and try again.",
}

# A worker that has the server to itself, with no pooler between, also holds an advisory lock on
# each connection. If none is left the worker is dead, and nobody need wait for its rows to lapse.
_LOCK = """
    INSERT INTO hookstack_locks AS old (session, token, worker, direct, expires)
    SELECT unnest(string_to_array(:sessions, ' ')), :token, :worker, :direct,
        now() + make_interval(secs => :term)
    ON CONFLICT (session) DO UPDATE SET token = excluded.token, worker = excluded.worker,
        direct = excluded.direct, expires = excluded.expires
    WHERE CASE WHEN old.worker = :worker OR old.expires < now() THEN TRUE
        WHEN old.direct THEN pg_try_advisory_xact_lock(old.worker) END
    RETURNING session"""
_RENEW = """
    UPDATE hookstack_locks SET expires = now() + make_interval(secs => :term) WHERE session IN (
        SELECT session FROM hookstack_locks WHERE worker = :worker
        AND session = ANY(string_to_array(:sessions, ' ')) FOR UPDATE SKIP LOCKED)"""
_UNLOCK = """
    DELETE FROM hookstack_locks
    WHERE session = ANY(string_to_array(:sessions, ' ')) AND token = :token"""
_UNSYNCED = "SET LOCAL synchronous_commit = off"  # The first write under a lock syncs that too.


class Postgres(Database):
    """A server that many machines share. No lock or setting depends on keeping a connection."""

    connections = 8
    keeps_locks = True
    begin = (
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        f"""SELECT set_config('lock_timeout', '{PATIENCE - 1:g}s', TRUE),
        set_config('idle_in_transaction_session_timeout', '30s', TRUE)""",
    )
    exclude = "SELECT 1 FROM pg_advisory_xact_lock(0 - :number)"  # Workers have positive numbers.
    still_held = """EXISTS (
        SELECT FROM hookstack_locks WHERE session = :session AND token = :token FOR SHARE)"""
    has_table = "SELECT 1 FROM pg_class WHERE relname = :name AND pg_table_is_visible(oid)"
    passages = (
        """CREATE TABLE hookstack_passages (
            person TEXT, session TEXT, position INTEGER, terms TEXT, id BIGSERIAL PRIMARY KEY,
            vector TSVECTOR GENERATED ALWAYS AS (to_tsvector('simple', terms)) STORED)""",
        "CREATE INDEX hookstack_speakers ON hookstack_passages (person, session)",
        "CREATE INDEX hookstack_search ON hookstack_passages USING gin (vector)",
    )
    additions = (
        """CREATE TABLE hookstack_locks (session TEXT PRIMARY KEY,
            token BIGINT, worker BIGINT, direct BOOLEAN, expires TIMESTAMPTZ)""",
        """CREATE OR REPLACE FUNCTION hookstack_state_changed() RETURNS trigger AS $$ BEGIN
            DELETE FROM hookstack_checksums WHERE owner = coalesce(OLD.owner, NEW.owner);
            RETURN NULL;
        END $$ LANGUAGE plpgsql SET search_path FROM CURRENT""",
        """CREATE TRIGGER hookstack_state_changed AFTER INSERT OR UPDATE OR DELETE
        ON hookstack_state FOR EACH ROW EXECUTE FUNCTION hookstack_state_changed()""",
    )
    # The id is given, as a role with grants on tables alone may not use its sequence.
    index = """
        INSERT INTO hookstack_passages (person, session, position, terms, id)
        VALUES (:person, :session, :position, :terms, :id)"""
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

    def __init__(self, url: str, prepare: Callable[[SQL], None]) -> None:
        self._options = _options_of(url)
        host = self._options.get("host") or self._options.get("hostaddr") or "this machine"
        self.name = f"PostgreSQL at {host}/{self._options.get('dbname', '')}"
        super().__init__(prepare)

    def start(self) -> None:
        super().start()
        self._worker, self._direct, self._closing = randbits(63), False, False
        self._renewal, self._renewing = Line(), threading.Lock()

    def after_fork(self) -> None:
        for line in (*self.lines, self._renewal):
            if isinstance(line.connection, _Connection):
                line.connection.disown()
        super().after_fork()

    def connect(self) -> Connection:
        connection = _Connection(self._options, self._worker)
        self._direct = connection.direct
        return connection

    def close(self) -> None:
        self._closing = bool(self.held)  # Not yet, or a run under way would pass for dead.
        if not self._closing:
            super().close()
            self._renewal.close()

    def forget(self, sessions: list[str], token: int) -> None:
        super().forget(sessions, token)
        if self._closing:
            self.close()

    def lock(self, sql: SQL, sessions: list[str], token: int) -> list[str]:
        if self._renewing.acquire(blocking=False):
            self._renewal.submit(self._renew)
        sql.connect()
        values = {"token": token, "worker": self._worker, "direct": self._direct, "term": TERM}
        rows = sql.at_once(_UNSYNCED, _LOCK, sessions=" ".join(sorted(sessions)), **values)
        return [session for (session,) in rows]

    def unlock(self, sql: SQL, sessions: list[str], token: int) -> None:
        sql.at_once(_UNSYNCED, _UNLOCK, sessions=" ".join(sessions), token=token)

    def tidy(self, sql: SQL) -> None:
        sql.at_once("DELETE FROM hookstack_locks WHERE expires < now() - interval '1 hour'")

    def _renew(self) -> None:
        """Keep this worker's locks from lapsing, for as long as it has any."""

        def renew(sql: SQL) -> None:
            sessions = " ".join(self.held.copy())
            sql.at_once(_UNSYNCED, _RENEW, sessions=sessions, worker=self._worker, term=TERM)

        while True:
            time.sleep(TERM / 5)
            if not self.held:
                self._renewing.release()
                # A lock that was taken just now has left its renewal to this loop.
                if not (self.held and self._renewing.acquire(blocking=False)):
                    return
            with suppress(StoreError):
                self.perform(self._renewal, SessionKey("", "", ""), renew, time.monotonic())


def _options_of(url: str) -> dict[str, Any]:
    """What libpq makes of a URL, unless it would take part of a password for something else."""
    options: dict[str, Any] | None = None
    with suppress(psycopg.Error, ValueError):  # Their messages may quote the password.
        options = conninfo_to_dict("postgresql://" + url.partition("://")[2])
    if (
        options is None
        or "\0" in url
        or not all(
            re.fullmatch(r"[/@].*|[\w.:%-]*", it) for it in options.get("host", "").split(",")
        )
        or not re.fullmatch(r"[\d,]*", options.get("port", ""))
        or re.match(r"[^/]*//([^/?]*/[^?]*@|[^/@]*@@)", url)
    ):
        raise ValueError(
            "A store's URL is sqlite:///path.db or postgresql://user:password@host/database, with "
            "libpq's options. In a name or a password, write @ as %40, / as %2F and % as %25."
        )
    defaults = {name: value for name, (env, value) in _DEFAULTS.items() if env not in os.environ}
    return {**defaults, **options, "client_encoding": "utf8"}


_TYPES = {bool: 16, bytes: 17, int: 20, str: 25, float: 701, type(None): 0}  # Their OIDs.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


@cache
def _numbered(statement: str) -> tuple[bytes, list[str]]:
    """The statement with `$1` and so on in place of its `:names`, and those names."""
    named = re.compile(r"(?<!:):(\w+)")
    names = list(dict.fromkeys(named.findall(statement)))
    return named.sub(lambda match: f"${names.index(match[1]) + 1}", statement).encode(), names


class _Connection:
    """It drives libpq's pipeline itself, since a cursor can wait for ever on a silent server."""

    def __init__(self, options: Mapping[str, Any], worker: int) -> None:
        try:
            self._owner = psycopg.connect(**options, autocommit=True)
        except psycopg.Error as error:
            problem = _first_line(error)
            if "FATAL" in problem:  # The server's own reason.
                raise Lost(f"{problem}.") from None
            kind = Silent if "timeout" in problem else Lost
            raise kind(f"{problem}. {_UNREACHED}") from None
        self._pq, self._loader = self._owner.pgconn, Transformer(self._owner)
        self._socket, self._selector = self._pq.socket, _Selector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._prepared: dict[object, bytes] = {}
        self._numbers, self.direct = count(), False
        try:
            self._pq.enter_pipeline_mode()
            (((backend,),),) = self.exchange([("SELECT pg_backend_pid()", {})])
            self.direct = backend == self._pq.backend_pid  # A pooler makes that number up.
            if self.direct:
                mark = "SELECT 1 FROM pg_advisory_lock_shared(:worker)"
                awake = """SELECT set_config(name, '0', FALSE) FROM pg_settings
                    WHERE name = 'idle_session_timeout'"""
                self.exchange([(mark, {"worker": worker}), (awake, {})])
        except BaseException:
            self.close()
            raise

    def exchange(self, batch: Sequence[Statement]) -> list[Rows]:
        known = len(self._prepared)
        building = batch[-1][0].lstrip().startswith("CREATE INDEX")
        try:
            wanted = [flag for statement in batch for flag in self._send(*statement)]
            self._pq.pipeline_sync()
            results = self._receive(BUILDING if building else PATIENCE)
        except psycopg.Error as error:
            raise Stale(f"{_first_line(error)}. {_UNREACHED}") from None
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                self._prepared = dict(list(self._prepared.items())[:known])
                raise _fault_of(result)
        return [self._rows(result) for result, flag in zip(results, wanted, strict=True) if flag]

    def _send(self, statement: str, values: Mapping[str, Any]) -> list[bool]:
        """Queue a statement, and say of each result that it will have whether it is the rows."""
        text, names = _numbered(statement)
        given = [values[name] for name in names]
        types = tuple([_TYPES[type(value)] for value in given])
        raw = [v if v is None or type(v) is bytes else str(v).encode() for v in given]
        formats = [type(value) is bytes for value in given]
        if not self.direct:  # The next transaction may be on another of the pooler's connections.
            self._pq.send_query_params(text, raw, types, formats, pq.Format.BINARY)
            return [True]
        if is_new := (text, types) not in self._prepared:
            self._prepared[text, types] = b"hookstack_%d" % next(self._numbers)
            self._pq.send_prepare(self._prepared[text, types], text, types)
        self._pq.send_query_prepared(self._prepared[text, types], raw, formats, pq.Format.BINARY)
        return [False, True] if is_new else [True]

    def _receive(self, patience: float) -> list[pq.abc.PGresult]:
        while self._pq.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait(patience)
            self._selector.modify(self._socket, selectors.EVENT_READ)
        results: list[pq.abc.PGresult] = []
        while True:
            while self._pq.is_busy():
                self._wait(patience)
            result = self._pq.get_result()
            if result is None:
                if self._pq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection was closed")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            elif result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) == b"FATAL":
                raise psycopg.OperationalError(_field(result, pq.DiagnosticField.MESSAGE_PRIMARY))
            else:
                results.append(result)

    def _wait(self, patience: float) -> None:
        if not self._selector.select(patience):
            raise Silent(
                f"it gave no answer for {patience:g} s. Check that it is running and can be "
                "reached, and that nothing has locked its tables."
            )
        self._pq.consume_input()

    def _rows(self, result: pq.abc.PGresult) -> Rows:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows

    def close(self) -> None:
        self._owner.close()

    def disown(self) -> None:
        """Close a fork's copy, which would keep a dead parent's advisory lock alive."""
        with open(os.devnull) as nowhere:  # The goodbye must not reach the server.
            os.dup2(nowhere.fileno(), self._socket)
        self.close()


def _first_line(error: psycopg.Error) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _field(result: pq.abc.PGresult, field: pq.DiagnosticField) -> str:
    return (result.error_field(field) or b"").decode(errors="replace")


def _fault_of(result: pq.abc.PGresult) -> Fault:
    """The server's own words, without the detail, which may quote a row."""
    code = _field(result, pq.DiagnosticField.SQLSTATE)
    problem = _field(result, pq.DiagnosticField.MESSAGE_PRIMARY) or "the connection was closed"
    hint = _field(result, pq.DiagnosticField.MESSAGE_HINT)
    advice = _ADVICE.get(code) or hint or _ADVICE.get(code[:2], "")
    # After a failover or a change of tables, only a new connection can do better.
    kind = (
        Silent if code == "55P03" else Lost if code[:2] in ("", "08", "0A", "25", "26") else Fault
    )
    return kind(f"{problem}. {advice}".strip())
