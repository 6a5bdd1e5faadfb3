"""Artifacts and memory search."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from secrets import randbits
from typing import Any

from pipeline.stores.search import query_words, words
from pipeline.stores.sql.database import SQL
from pipeline.stores.sql.records import Label, digest, pack, unpack
from pipeline.stores.sql.state import use_session
from pipeline.values.effects import scope_of
from pipeline.values.messages import Message
from pipeline.values.storage import Artifact, Memory, SessionKey

MAX_INTEGER = 2**31 - 1
PASSAGE = 10_000  # Words. PostgreSQL indexes only so many in one row.

_SAVE = """
    INSERT INTO hookstack_artifacts (owner, name, version, label, data)
    SELECT :owner, :name, coalesce(max(version) + 1, 0), :label, :data
    FROM hookstack_artifacts WHERE owner = :owner AND name = :name RETURNING version"""
_LOAD = """
    SELECT version, label, data FROM hookstack_artifacts
    WHERE owner = :owner AND name = :name AND version BETWEEN :low AND :high
    ORDER BY version DESC LIMIT 1"""
_OWNED = "SELECT version, label, data FROM hookstack_artifacts WHERE owner = :owner"
_LIST = "SELECT label FROM hookstack_artifacts WHERE owner IN (:person, :session) AND version = 0"
_SEARCH = """
    SELECT body, ids, score FROM (
        SELECT session, position, max(score) AS score FROM ({}) AS matches WHERE session != :session
        GROUP BY session, position ORDER BY score DESC, session, position LIMIT :limit
    ) AS best JOIN hookstack_messages USING (session, position)
    JOIN hookstack_sessions USING (session) ORDER BY score DESC, session, position"""


def save_artifact(sql: SQL, artifact: Artifact) -> int:
    """Store it as the next version of its name, and give that version."""
    name, data = artifact.name, artifact.data
    label = pack(Label(name, artifact.mime_type, artifact.metadata, isinstance(data, str)))
    raw = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else bytes(data)
    place = _place(sql, name)
    with sql.transaction(place["owner"]):
        if place["owner"] == sql.session:
            use_session(sql)
        ((version,),) = sql(_SAVE, **place, label=label, data=raw)
    return int(version)


def load_artifact(sql: SQL, name: str, version: int | None) -> Artifact | None:
    """That version, or the latest."""
    low, high = (0, MAX_INTEGER) if version is None else (int(version), int(version))
    rows = sql(_LOAD, **_place(sql, name), low=low, high=high) if 0 <= high <= MAX_INTEGER else []
    return _artifact(*rows[0]) if rows else None


def list_artifacts(sql: SQL) -> list[str]:
    """The session's names and the user's, sorted."""
    return sorted(unpack(Label, label).name for (label,) in sql(_LIST))


def artifacts_of(sql: SQL, owner: str) -> list[Artifact]:
    """Every version of all that a user or a session has."""
    return [_artifact(*row) for row in sql(_OWNED, owner=owner)]


def _artifact(version: int, label: bytes, raw: bytes) -> Artifact:
    name, mime_type, metadata, is_text = unpack(Label, label)
    data = raw.decode("utf-8", "surrogatepass") if is_text else raw
    return Artifact(name, data, mime_type, metadata, version)


def _place(sql: SQL, name: str) -> dict[str, str]:
    return {"owner": sql.person if scope_of(name) == "user" else sql.session, "name": digest(name)}


def search_memory(sql: SQL, query: str, limit: int) -> list[Memory]:
    """The best matches from the user's other sessions, best first."""
    terms = _terms(sql, query_words(query))
    if not terms:
        return []
    rows = sql(
        _SEARCH.format(sql.database.matches), terms=terms, limit=int(min(limit, MAX_INTEGER))
    )
    hits = ((unpack(Message, body), unpack(SessionKey, ids), score) for body, ids, score in rows)
    return [Memory(said.text, said.role, key.session_id, score) for said, key, score in hits]


def passages_of(sql: SQL, messages: Iterable[tuple[int, Message]]) -> list[dict[str, Any]]:
    """The rows by which searches find these messages, which are at those positions."""
    said = ((position, words(message.text)) for position, message in messages)
    return [
        {
            "id": -randbits(63),  # The ids of release 0.1 count up from 1.
            "position": position,
            "terms": _terms(sql, its_words[start : start + PASSAGE]),
        }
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
