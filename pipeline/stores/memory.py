"""The default store, which lasts as long as its process."""

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from time import monotonic
from typing import Any

from attrs import evolve

from pipeline.stores import export
from pipeline.stores.base import Lease, Pause, RefusedTurn, Step, Stored
from pipeline.stores.locks import SESSION_WAIT, SessionLocks
from pipeline.stores.search import rank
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
    paused_at = 0.0
    used_at = 0.0
    refused: tuple[RefusedTurn, ...] = ()


class _User(_Owner):
    def __init__(self) -> None:
        self.sessions: dict[str, _Session] = {}


_NO_USER, _NO_SESSION = _User(), _Session()


class MemoryStore:
    """Sessions in memory. A run waits up to `wait` seconds for another on the same session."""

    def __init__(self, *, wait: float = SESSION_WAIT) -> None:
        self._locks = SessionLocks(wait)
        self._guard = threading.Lock()  # `run_sync` works on a thread of its own.
        self._apps: dict[str, Mapping[str, Any]] = {}
        self._users: dict[tuple[str, ...], _User] = {}

    def _find(self, key: SessionKey) -> tuple[_User, _Session]:
        user = self._users.get(key[:2], _NO_USER)
        return user, user.sessions.get(key.session_id, _NO_SESSION)

    def _create(self, key: SessionKey) -> tuple[_User, _Session]:
        user = self._users.get(key[:2]) or self._users.setdefault(key[:2], _User())
        id = key.session_id
        session = user.sessions.get(id) or user.sessions.setdefault(id, _Session())
        session.used_at = now()
        return user, session

    def _read(self, key: SessionKey) -> Stored:
        user, session = self._find(key)
        state = FrozenDict({**self._apps.get(key.app, EMPTY), **user.state, **session.state})
        return Stored(session.messages, state, session.agent, session.journal, session.pause)

    async def lease(self, key: SessionKey) -> Lease:
        await self._locks.acquire(key)
        with self._guard:
            return _Lease(self, key, self._read(key))

    async def load(self, key: SessionKey) -> Stored:
        with self._guard:
            return self._read(key)

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        def scoped(state: Mapping[str, Any], scope: str) -> Mapping[str, Any]:
            own = [effect for effect in effects if scope_of(effect.key) == scope]
            return updated(state, own) if own else state

        with self._guard:
            if effects:
                user, session = self._create(key)
                self._apps[key.app], user.state, session.state = (
                    scoped(self._apps.get(key.app, EMPTY), "app"),
                    scoped(user.state, "user"),
                    scoped(session.state, "session"),
                )
            return self._read(key).state

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        with self._guard:
            user, session = self._create(key)
            owner = user if scope_of(artifact.name) == "user" else session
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
        return rank(((id, m) for id, it in sessions.items() for m in it.messages), query, limit)

    async def sessions(self, app: str, user_id: str) -> list[str]:
        return sorted(self._users.get((app, user_id), _NO_USER).sessions)

    async def pending(self, app: str) -> list[Pending]:
        with self._guard:
            users = [user for (its_app, _), user in self._users.items() if its_app == app]
            paused = [it for user in users for it in user.sessions.values() if it.pause]
            paused.sort(key=lambda session: session.paused_at)
            return [item for it in paused if it.pause for item in it.pause.waiting.values()]

    def _of_app(self, app: str) -> list[tuple[SessionKey, _Session]]:
        with self._guard:
            return [
                (SessionKey(app, user_id, id), session)
                for (its_app, user_id), user in self._users.items()
                if its_app == app
                for id, session in user.sessions.items()
            ]

    async def find_pending(self, app: str, id: str) -> SessionKey | None:
        for key, session in self._of_app(app):
            pause = session.pause
            if pause and any(pending.id == id for pending in pause.waiting.values()):
                return key
        return None

    async def all_sessions(
        self, app: str, since: float | None = None
    ) -> AsyncIterator[tuple[SessionKey, Stored]]:
        for key, session in self._of_app(app):
            if self._find(key)[1] is session and (since is None or session.used_at >= since):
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

    async def prune(self, app: str, before: float) -> list[SessionKey]:
        pruned = []
        for key, session in self._of_app(app):
            if session.used_at < before and self._locks.try_acquire(key):
                self._delete_and_release(key)
                pruned.append(key)
                await asyncio.sleep(0)
        return pruned

    async def delete_session(self, key: SessionKey) -> None:
        await self._locks.acquire(key)
        self._delete_and_release(key)

    def _delete_and_release(self, key: SessionKey) -> None:
        with self._guard:
            user = self._find(key)[0]
            user.sessions.pop(key.session_id, None)
            if not (user.sessions or user.state or user.artifacts):
                self._users.pop(key[:2], None)
        self._locks.release(key)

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
            self._session = self._store._create(self._key)[1]
        return self._session

    async def write(self, steps: Sequence[Step], pause: Pause | None) -> None:
        # No guard: only we write here, and in this order a reader sees nothing half done.
        session = self._session or self._first_write()
        session.journal += tuple(steps)
        if pause:
            session.paused_at = monotonic()
        session.pause = pause

    async def commit(self, messages: tuple[Message, ...], agent: str) -> None:
        session = self._session or self._first_write()
        with self._store._guard:
            session.messages += messages
            session.agent, session.journal, session.pause = agent, (), None
            session.used_at = now()

    async def keep_refused(self, messages: tuple[Message, ...]) -> None:
        session = self._session or self._first_write()
        session.refused += (RefusedTurn(len(session.messages), messages),)

    async def release(self) -> None:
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
