"""The default store, which lasts as long as its process."""

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import islice
from typing import Any

from attrs import evolve

from pipeline.stores import export
from pipeline.stores.base import Lease, Pause, RefusedTurn, Step, Stored
from pipeline.stores.locks import SESSION_WAIT, SessionLocks
from pipeline.stores.search import Index, rank
from pipeline.values.clock import now
from pipeline.values.effects import Effect, scope_of, updated
from pipeline.values.frozen import EMPTY, FrozenDict
from pipeline.values.messages import Message
from pipeline.values.pauses import Pending
from pipeline.values.storage import Artifact, Memory, SessionKey


class _Owner:
    """A session or a user, either of which may have state and artifacts."""

    state: Mapping[str, Any] = EMPTY
    artifacts: Mapping[str, tuple[Artifact, ...]] = EMPTY

    def files(self) -> list[Artifact]:
        return [artifact for versions in self.artifacts.values() for artifact in versions]


class _Session(_Owner):
    messages: tuple[Message, ...] = ()
    agent = ""
    journal: tuple[Step, ...] = ()
    pause: Pause | None = None
    used_at = 0.0
    refused: tuple[RefusedTurn, ...] = ()
    index: Index | None = None  # Made by the first search.


class _User(_Owner):
    def __init__(self) -> None:
        self.sessions: dict[str, _Session] = {}


_NO_USER, _NO_SESSION, _NOTHING = _User(), _Session(), Stored()
_BATCH = 500  # Sessions that are read or deleted before other tasks get their turn.


class MemoryStore:
    """Sessions in memory. A run waits up to `wait` seconds for another on the same session."""

    def __init__(self, *, wait: float = SESSION_WAIT) -> None:
        self._locks = SessionLocks(wait)
        self._guard = threading.Lock()  # `run_sync` works on a thread of its own.
        self._apps: dict[str, Mapping[str, Any]] = {}
        self._users: dict[tuple[str, ...], _User] = {}
        self._asked: dict[tuple[str, str], tuple[SessionKey, Pending]] = {}  # By app and id.

    def _find(self, key: SessionKey) -> tuple[_User, _Session]:
        user = self._users.get(key[:2], _NO_USER)
        return user, user.sessions.get(key.session_id, _NO_SESSION)

    def _user(self, key: SessionKey) -> _User:
        return self._users.get(key[:2]) or self._users.setdefault(key[:2], _User())

    def _use(self, key: SessionKey) -> _Session:
        sessions, id = self._user(key).sessions, key.session_id
        session = sessions.get(id) or sessions.setdefault(id, _Session())
        session.used_at = now()
        return session

    def _set_pause(self, key: SessionKey, session: _Session, pause: Pause | None) -> None:
        for pending in session.pause.waiting.values() if session.pause else ():
            self._asked.pop((key.app, pending.id), None)
        for pending in pause.waiting.values() if pause else ():
            self._asked[key.app, pending.id] = key, pending
        session.pause = pause

    def _read(self, key: SessionKey) -> Stored:
        user, session = self._find(key)
        state = session.state
        if user.state or key.app in self._apps:
            state = FrozenDict(self._apps.get(key.app, EMPTY), **user.state, **state)
        elif session is _NO_SESSION:
            return _NOTHING
        return Stored(session.messages, state, session.agent, session.journal, session.pause)

    async def lease(self, key: SessionKey, *, durable: bool = True) -> Lease:
        await self._locks.acquire(key)
        with self._guard:
            return _Lease(self, key, self._read(key))

    async def load(self, key: SessionKey) -> Stored:
        with self._guard:
            return self._read(key)

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        by_scope: dict[str, list[Effect]] = {}
        for effect in effects:
            by_scope.setdefault(scope_of(effect.key), []).append(effect)
        with self._guard:
            user, session = self._find(key)
            old = {
                "app": self._apps.get(key.app, EMPTY),
                "user": user.state,
                "session": session.state,
            }
            new = {
                scope: updated(old[scope], own) for scope, own in by_scope.items() if scope in old
            }
            if "app" in new:
                self._apps[key.app] = new["app"]
            if "user" in new:
                self._user(key).state = new["user"]
            if "session" in new:
                self._use(key).state = new["session"]
            return self._read(key).state

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        with self._guard:
            owner = self._user(key) if scope_of(artifact.name) == "user" else self._use(key)
            versions = owner.artifacts.get(artifact.name, ())
            saved = evolve(artifact, version=len(versions))
            owner.artifacts = {**owner.artifacts, saved.name: (*versions, saved)}
            return saved.version

    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        user, session = self._find(key)
        versions = (user if scope_of(name) == "user" else session).artifacts.get(name, ())
        index = len(versions) - 1 if version is None else version
        return versions[index] if 0 <= index < len(versions) else None

    async def list_artifacts(self, key: SessionKey) -> list[str]:
        return sorted(name for owner in self._find(key) for name in owner.artifacts)

    async def search_memory(self, key: SessionKey, query: str, limit: int) -> list[Memory]:
        sessions = self._find(key)[0].sessions.copy()
        sessions.pop(key.session_id, None)

        def search() -> list[Memory]:
            indexes = {}
            for id, session in sessions.items():
                indexes[id] = session.index = session.index or Index()
                indexes[id].catch_up(session.messages)
            return rank(indexes, query, limit)

        return await asyncio.to_thread(search) if sessions else []

    async def sessions(self, app: str, user_id: str) -> list[str]:
        return sorted(self._users.get((app, user_id), _NO_USER).sessions)

    async def pending(self, app: str) -> list[Pending]:
        with self._guard:
            return [pending for key, pending in self._asked.values() if key.app == app]

    async def find_pending(self, app: str, id: str) -> SessionKey | None:
        found = self._asked.get((app, id))
        return found[0] if found else None

    async def _batches(self, app: str) -> AsyncIterator[list[SessionKey]]:
        with self._guard:
            owners = list(self._users)
        keys = (
            SessionKey(app, owner[1], id)
            for owner in owners
            if owner[0] == app
            for id in list(self._users.get(owner, _NO_USER).sessions)
        )
        while batch := list(islice(keys, _BATCH)):
            yield batch
            await asyncio.sleep(0)

    async def all_sessions(
        self, app: str, since: float | None = None
    ) -> AsyncIterator[tuple[SessionKey, Stored]]:
        async for keys in self._batches(app):
            for key in keys:
                session = self._find(key)[1]
                if session is not _NO_SESSION and (since is None or session.used_at >= since):
                    yield key, (await self.load(key))._replace(refused=session.refused)

    async def export_user(self, app: str, user_id: str) -> dict[str, Any]:
        with self._guard:
            user = self._users.get((app, user_id), _NO_USER)
            sessions = [
                export.session(
                    id,
                    own.used_at,
                    Stored(own.messages, own.state, own.agent, own.journal, own.pause, own.refused),
                    own.files(),
                )
                for id, own in sorted(user.sessions.items())
            ]
            return {**export.belongings(user.state, user.files()), "sessions": sessions}

    async def prune(self, app: str, before: float) -> AsyncIterator[list[SessionKey]]:
        async for keys in self._batches(app):
            pruned = []
            for key in filter(self._locks.try_acquire, keys):
                session = self._find(key)[1]
                if session is not _NO_SESSION and session.used_at < before:
                    self._delete(key)
                    pruned.append(key)
                self._locks.release(key)
            yield pruned

    async def delete_session(self, key: SessionKey) -> None:
        await self._locks.acquire(key)
        self._delete(key)
        self._locks.release(key)

    def _delete(self, key: SessionKey) -> None:
        with self._guard:
            user = self._find(key)[0]
            session = user.sessions.pop(key.session_id, _NO_SESSION)
            if session.pause:
                self._set_pause(key, session, None)
            if not (user.sessions or user.state or user.artifacts):
                self._users.pop(key[:2], None)

    async def delete_user(self, app: str, user_id: str) -> None:
        while ids := await self.sessions(app, user_id):
            for id in ids:
                await self.delete_session(SessionKey(app, user_id, id))
        with self._guard:
            self._users.pop((app, user_id), None)

    async def aclose(self) -> None:
        pass


class _Lease:
    __slots__ = ("_key", "_session", "_store", "stored")

    def __init__(self, store: MemoryStore, key: SessionKey, stored: Stored) -> None:
        self._store, self._key, self.stored = store, key, stored
        self._session: _Session | None = None

    def _first_write(self) -> _Session:
        with self._store._guard:
            self._session = self._store._use(self._key)
        return self._session

    async def write(self, steps: Sequence[Step], pause: Pause | None) -> None:
        session = self._session or self._first_write()
        if pause is None and session.pause is None:
            session.journal += tuple(steps)  # No guard: only we write here.
            return
        with self._store._guard:
            session.journal += tuple(steps)
            session.used_at = now()
            self._store._set_pause(self._key, session, pause)

    async def commit(self, messages: tuple[Message, ...], agent: str) -> None:
        session = self._session or self._first_write()
        with self._store._guard:
            session.messages += messages
            session.agent, session.journal, session.used_at = agent, (), now()
            if session.pause:
                self._store._set_pause(self._key, session, None)

    async def keep_refused(self, messages: tuple[Message, ...]) -> None:
        session = self._session or self._first_write()
        session.refused += (RefusedTurn(len(session.messages), messages),)

    async def release(self, *, delete: bool = False) -> None:
        if delete:
            self._store._delete(self._key)
        self._store._locks.release(self._key)


class MemoryCredentials:
    """The default credential store, which never writes a secret anywhere."""

    def __init__(self) -> None:
        self._users: dict[tuple[str, str], dict[str, str]] = {}

    async def get(self, app: str, user_id: str, name: str) -> str | None:
        return self._users.get((app, user_id), {}).get(name)

    async def put(self, app: str, user_id: str, name: str, secret: str) -> None:
        self._users.setdefault((app, user_id), {})[name] = secret

    async def delete_user(self, app: str, user_id: str) -> None:
        self._users.pop((app, user_id), None)
