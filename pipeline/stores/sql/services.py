"""State, artifacts and memory search."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from pipeline.stores.search import query_words, words
from pipeline.stores.sql.database import SQL, Database, T
from pipeline.stores.sql.records import Entry, Label, digest, pack, unpack
from pipeline.values.effects import Effect, scope_of, updated
from pipeline.values.frozen import FrozenDict
from pipeline.values.messages import Message
from pipeline.values.storage import Artifact, Memory, SessionKey

MAX_INTEGER = 2**31 - 1
PASSAGE = 10_000  # Words. PostgreSQL indexes only so many in one row.

_CREATE = """
    INSERT INTO hookstack_sessions (session, app, person, ids, revision, written_at)
    VALUES (:session, :app, :person, :ids, 0, :now) ON CONFLICT (session) DO NOTHING"""
_STATE = "SELECT body FROM hookstack_state WHERE owner IN (:app, :person, :session)"
_SET = """
    INSERT INTO hookstack_state (owner, name, body) VALUES (:owner, :name, :body)
    ON CONFLICT (owner, name) DO UPDATE SET body = excluded.body"""
_UNSET = "DELETE FROM hookstack_state WHERE owner = :owner AND name = :name"
_SAVE = """
    INSERT INTO hookstack_artifacts (owner, name, version, label, data)
    SELECT :owner, :name, coalesce(max(version) + 1, 0), :label, :data
    FROM hookstack_artifacts WHERE owner = :owner AND name = :name RETURNING version"""
_LOAD = """
    SELECT version, label, data FROM hookstack_artifacts
    WHERE owner = :owner AND name = :name AND version BETWEEN :low AND :high
    ORDER BY version DESC LIMIT 1"""
_LIST = "SELECT label FROM hookstack_artifacts WHERE owner IN (:person, :session) AND version = 0"
_SEARCH = """
    SELECT body, ids, score FROM (
        SELECT session, position, max(score) AS score FROM ({}) AS matches WHERE session != :session
        GROUP BY session, position ORDER BY score DESC, session, position LIMIT :limit
    ) AS best JOIN hookstack_messages USING (session, position)
    JOIN hookstack_sessions USING (session) ORDER BY score DESC, session, position"""


class SQLServices:
    """The part of a store that stands behind a context."""

    _database: Database

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        def read(sql: SQL) -> Mapping[str, Any]:
            return state_from(sql(_STATE).scalars().all())

        def write(sql: SQL) -> Mapping[str, Any]:
            scopes = {"app": sql.app, "user": sql.person, "session": sql.session}
            owners = {effect.key: scopes[scope_of(effect.key)] for effect in effects}
            with sql.transaction(*owners.values()):
                create_session(sql)
                state = updated(read(sql), effects)
                for name, owner in owners.items():
                    body = pack(Entry(name, state.get(name)))
                    sql(
                        _SET if name in state else _UNSET, owner=owner, name=digest(name), body=body
                    )
            return state

        return await self._database.run(key, write if effects else read)

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        name, data = artifact.name, artifact.data
        label = pack(Label(name, artifact.mime_type, artifact.metadata, isinstance(data, str)))
        raw = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data

        def save(sql: SQL) -> int:
            place = _place(sql, name)
            with sql.transaction(place["owner"]):
                create_session(sql)
                return int(sql(_SAVE, **place, label=label, data=raw).scalar_one())

        return await self._database.run(key, save)

    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        low, high = (0, MAX_INTEGER) if version is None else (version, version)

        def load(sql: SQL) -> Artifact | None:
            if not (row := sql(_LOAD, **_place(sql, name), low=low, high=high).first()):
                return None
            _, mime_type, metadata, is_text = unpack(Label, row.label)
            data = row.data.decode("utf-8", "surrogatepass") if is_text else row.data
            return Artifact(name, data, mime_type, metadata, row.version)

        return await self._database.run(key, load) if 0 <= high <= MAX_INTEGER else None

    async def list_artifacts(self, key: SessionKey) -> list[str]:
        return sorted(label.name for label in await self._select(Label, key, _LIST))

    async def search_memory(self, key: SessionKey, query: str, limit: int) -> list[Memory]:
        def search(sql: SQL) -> list[Memory]:
            if not (terms := _terms(sql, query_words(query))):
                return []
            statement = _SEARCH.format(sql.database.matches)
            rows = sql(statement, terms=terms, limit=min(limit, MAX_INTEGER)).all()
            hits = ((unpack(Message, r.body), unpack(SessionKey, r.ids), r.score) for r in rows)
            return [Memory(it.text, it.role, ids.session_id, score) for it, ids, score in hits]

        return await self._database.run(key, search)

    async def _select(self, kind: type[T], key: SessionKey, statement: str) -> list[T]:
        bodies = await self._database.run(key, lambda sql: sql(statement).scalars().all())
        return [unpack(kind, body) for body in bodies]


def create_session(sql: SQL) -> None:
    """Give the session a row, unless it has one, so that it is listed and deleted."""
    sql(_CREATE, ids=pack(sql.key))


def state_from(bodies: Iterable[bytes]) -> Mapping[str, Any]:
    """Frozen state from its rows."""
    return FrozenDict(sorted(unpack(Entry, body) for body in bodies))


def passages_of(sql: SQL, messages: Iterable[tuple[int, Message]]) -> list[dict[str, Any]]:
    """The rows by which searches find these messages, which are at those positions."""
    said = ((position, words(message.text)) for position, message in messages)
    return [
        {"position": position, "terms": _terms(sql, its_words[start : start + PASSAGE])}
        for position, its_words in said
        for start in range(0, len(its_words), PASSAGE)
    ]


def _terms(sql: SQL, said: Sequence[str]) -> str:
    """Each word as a token that only this user has.

    So a search reads no other user's part of the index, and no word is ever taken for syntax.
    """
    key = sql.person.encode()
    tokens = {w: "w" + blake2b(w.encode(), digest_size=6, key=key).hexdigest() for w in set(said)}
    return " ".join(tokens[word] for word in said)


def _place(sql: SQL, name: str) -> dict[str, str]:
    return {"owner": sql.person if scope_of(name) == "user" else sql.session, "name": digest(name)}
