"""State, at a cost that follows what changed.

A small scope is read whole. A large one has a checksum of its rows, and each row says in which
version of the scope it was written. A worker keeps such a scope, fetches the rows of later
versions, and reads it whole only if they do not bring it to the checksum, as after a `Delete`.
A trigger removes the checksum when anything else writes a row, so no change goes unseen.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from pipeline.stores.sql.database import SQL
from pipeline.stores.sql.recent import Recent
from pipeline.stores.sql.records import Entry, digest, pack, unpack
from pipeline.values.effects import Effect, scope_of, updated
from pipeline.values.frozen import EMPTY, FrozenDict

SMALL = 1024  # Bytes of JSON.
_OVERHEAD = 256  # Bytes of memory for each key.

_READ = """
    SELECT owner, version, body FROM hookstack_state WHERE owner = :app AND version > :of_app
    UNION ALL SELECT owner, version, body FROM hookstack_state
        WHERE owner = :person AND version > :of_person
    UNION ALL SELECT owner, version, body FROM hookstack_state
        WHERE owner = :session AND version > :of_session
    UNION ALL SELECT owner, checksum, NULL FROM hookstack_checksums
        WHERE owner IN (:app, :person, :session)"""
_SET = """
    INSERT INTO hookstack_state (owner, name, body, version) VALUES (:owner, :name, :body, :version)
    ON CONFLICT (owner, name) DO UPDATE SET body = excluded.body, version = excluded.version"""
_UNSET = "DELETE FROM hookstack_state WHERE owner = :owner AND name = :name"
_SEAL = """
    INSERT INTO hookstack_checksums (owner, checksum) VALUES (:owner, :checksum)
    ON CONFLICT (owner) DO UPDATE SET checksum = excluded.checksum"""
_USE = """
    INSERT INTO hookstack_sessions (session, app, person, ids, revision, written_at)
    VALUES (:session, :app, :person, :ids, 0, :now)
    ON CONFLICT (session) DO UPDATE SET written_at = excluded.written_at"""


class Scope(NamedTuple):
    """The state of one app, user or session. `marks` has the hash and the size of each row."""

    values: Mapping[str, Any] = EMPTY
    marks: Mapping[str, tuple[int, int]] = EMPTY
    checksum: int = 0
    length: int = 0
    version: int = -1
    sealed: bool = False  # Whether the database has its checksum.

    @property
    def size(self) -> int:
        """About how much memory it takes."""
        return self.length + _OVERHEAD * len(self.values)

    def plus(self, rows: Iterable[tuple[Entry, bytes | None]], version: int) -> "Scope":
        """The scope with these rows in it. One with no body is removed."""
        values, marks, checksum, length = dict(self.values), dict(self.marks), *self[2:4]
        in_order = True
        for (key, value), body in rows:
            old_hash, old_length = marks.pop(key, (0, 0))
            checksum, length = checksum ^ old_hash, length - old_length
            if body is None:
                values.pop(key, None)
                continue
            in_order = in_order and key in values
            values[key], marks[key] = value, (int.from_bytes(sha256(body).digest()[:7]), len(body))
            checksum, length = checksum ^ marks[key][0], length + len(body)
        # Sorted, so that all workers show the same state in the same order.
        ordered = values if in_order else {key: values[key] for key in sorted(values)}
        return Scope(ordered, marks, checksum, length, version)


_NOTHING = Scope()


def use_session(sql: SQL) -> None:
    """Note that the session was used now. That gives it a row, so it is listed and deleted."""
    sql.later(_USE, ids=pack(sql.key))


def read_scopes(sql: SQL, recent: Recent, whole: tuple[str, ...] = ()) -> dict[str, Scope]:
    """The state of the app, the user and the session, by owner. Some are to be read `whole`."""
    known = {
        owner: _NOTHING if owner in whole else recent.get(("state", owner), _NOTHING)
        for owner in (sql.app, sql.person, sql.session)
    }
    of_app, of_person, of_session = (scope.version for scope in known.values())
    rows = sql(_READ, of_app=of_app, of_person=of_person, of_session=of_session)
    checksums = {owner: checksum for owner, checksum, body in rows if body is None}
    scopes = {}
    for owner, scope in known.items():
        new = [(version, body) for its, version, body in rows if its == owner and body is not None]
        if new:
            scope = scope.plus([(unpack(Entry, body), body) for _, body in new], max(new)[0])
        if checksums.get(owner) != scope.checksum:
            if known[owner] is not _NOTHING:
                recent.drop(("state", owner))
                return read_scopes(sql, recent, (*whole, owner))
        elif new:
            scope = recent.put(("state", owner), scope._replace(sealed=True))
        scopes[owner] = scope
    return scopes


def merged(scopes: Mapping[str, Scope]) -> Mapping[str, Any]:
    """Frozen state from its scopes."""
    app, user, session = scopes.values()
    return FrozenDict(app.values, **user.values, **session.values)


def read_state(sql: SQL, recent: Recent) -> Mapping[str, Any]:
    """The state for a run. A large scope that was left with no checksum is given one."""
    scopes = read_scopes(sql, recent)
    unsealed = [owner for owner, it in scopes.items() if it.length > SMALL and not it.sealed]
    if unsealed:
        with sql.transaction(*unsealed):
            scopes = read_scopes(sql, recent)
            for owner in unsealed:
                _seal(sql, recent, owner, scopes[owner])
    return merged(scopes)


def write_state(sql: SQL, recent: Recent, effects: Sequence[Effect]) -> Mapping[str, Any]:
    """Apply the effects in one transaction, and give the state as of then."""
    owner_of = {"app": sql.app, "user": sql.person, "session": sql.session}
    keys = {effect.key: owner_of[scope_of(effect.key)] for effect in effects}
    with sql.transaction(*keys.values()):
        scopes = read_scopes(sql, recent)
        before = {
            k: scopes[owner].values[k] for k, owner in keys.items() if k in scopes[owner].values
        }
        after = updated(before, effects)
        if sql.session in keys.values():
            use_session(sql)
        for owner in set(keys.values()):
            entries = [Entry(key, after.get(key)) for key in keys if keys[key] == owner]
            rows = [(entry, pack(entry) if entry.key in after else None) for entry in entries]
            scopes[owner] = scope = scopes[owner].plus(rows, max(scopes[owner].version, 0) + 1)
            version = scope.version if scope.length > SMALL else 0  # Which spares the index.
            for entry, body in rows:
                statement = _UNSET if body is None else _SET
                sql.later(
                    statement, owner=owner, name=digest(entry.key), body=body, version=version
                )
            _seal(sql, recent, owner, scope)
    return merged(scopes)


def _seal(sql: SQL, recent: Recent, owner: str, scope: Scope) -> None:
    if scope.length > SMALL:
        sql.later(_SEAL, owner=owner, checksum=scope.checksum)
        recent.put(("state", owner), scope._replace(sealed=True))  # Each read checks it.
    else:
        recent.drop(("state", owner))
