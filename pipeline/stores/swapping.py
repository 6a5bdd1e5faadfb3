"""A store whose state, artifacts or memory search are somebody else's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from pipeline.runtime import services
from pipeline.stores import export
from pipeline.stores.base import Lease, Store, Stored
from pipeline.values.effects import Effect, Scope, scope_of
from pipeline.values.failures import StoreError
from pipeline.values.frozen import EMPTY, freeze, freeze_mapping, thaw
from pipeline.values.storage import SessionKey


class _Deleting(Protocol):
    async def delete_session(self, key: SessionKey) -> None:
        """Remove what belongs to this session alone, if there is anything."""

    async def delete_user(self, app: str, user_id: str) -> None:
        """Remove what belongs to this user or to any of their sessions."""


class StateStore(services.StateStore, _Deleting, Protocol):
    """Keeps state: `app:` keys for the app, `user:` keys for the user, the rest for the session."""


class ArtifactStore(services.ArtifactStore, _Deleting, Protocol):
    """Keeps artifacts: a name that starts with `user:` for the user, the rest for the session."""


class MemorySearch(services.MemorySearch, _Deleting, Protocol):
    """Searches what was said in a user's sessions. It may have `export_user(app, user_id)` too."""


class Swapped:
    """It hands each call to the service that replaces the store's own, if one does."""

    def __init__(
        self,
        store: Store,
        state: StateStore | None,
        artifacts: ArtifactStore | None,
        memory: MemorySearch | None,
    ) -> None:
        _check("state", state, StateStore)
        _check("artifacts", artifacts, ArtifactStore)
        _check("memory", memory, MemorySearch)
        self._store, self._state, self._artifacts, self._memory = store, state, artifacts, memory
        self._services = [service for service in (state, artifacts, memory) if service is not None]
        self.sessions, self.pending, self.aclose = store.sessions, store.pending, store.aclose
        self.find_pending = store.find_pending
        files = store if artifacts is None else artifacts
        self.save_artifact, self.load_artifact = files.save_artifact, files.load_artifact
        self.list_artifacts = files.list_artifacts
        self.search_memory = (store if memory is None else memory).search_memory

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        if self._state is None:
            return await self._store.apply(key, effects)
        return freeze_mapping(await self._state.apply(key, effects))

    async def _restated(self, key: SessionKey, stored: Stored) -> Stored:
        return stored if self._state is None else stored._replace(state=await self.apply(key, ()))

    async def load(self, key: SessionKey) -> Stored:
        return await self._restated(key, await self._store.load(key))

    async def lease(self, key: SessionKey, *, durable: bool = True) -> Lease:
        lease = await self._store.lease(key, durable=durable)
        try:
            return _Lease(
                lease, await self._restated(key, lease.stored), partial(self._forget, key)
            )
        except BaseException:
            await lease.release()
            raise

    async def all_sessions(
        self, app: str, since: float | None = None
    ) -> AsyncIterator[tuple[SessionKey, Stored]]:
        async for key, stored in self._store.all_sessions(app, since):
            yield key, await self._restated(key, stored)

    async def export_user(self, app: str, user_id: str) -> dict[str, Any]:
        data = await self._store.export_user(app, user_id)
        await self._add_belongings(data, SessionKey(app, user_id, ""), "user")
        for session in data["sessions"]:
            key = SessionKey(app, user_id, session["session_id"])
            await self._add_belongings(session, key, "session")
        if exporting := getattr(self._memory, "export_user", None):
            data["memory"] = thaw(freeze(await exporting(app, user_id)))
        return data

    async def _add_belongings(self, data: dict[str, Any], key: SessionKey, scope: Scope) -> None:
        state = await self.apply(key, ()) if self._state is not None else EMPTY
        names = await self.list_artifacts(key) if self._artifacts is not None else []
        files = []
        for name in names:
            if (scope_of(name) == "user") == (scope == "user"):
                latest = await self.load_artifact(key, name, None)
                versions = range(latest.version if latest else 0)
                files += [*[await self.load_artifact(key, name, n) for n in versions], latest]
        own = {name: value for name, value in state.items() if scope_of(name) == scope}
        theirs = export.belongings(own, filter(None, files))
        data["state"] |= theirs["state"]
        data["artifacts"] += theirs["artifacts"]

    async def prune(self, app: str, before: float) -> AsyncIterator[list[SessionKey]]:
        async for keys in self._store.prune(app, before):
            for key in keys:
                await self._forget(key)
            yield keys

    async def _forget(self, key: SessionKey) -> None:
        for service in self._services:
            await service.delete_session(key)

    async def delete_session(self, key: SessionKey) -> None:
        await self._store.delete_session(key)  # It goes first, as it waits for the session's run.
        await self._forget(key)

    async def delete_user(self, app: str, user_id: str) -> None:
        for keeper in (self._store, *self._services):
            await keeper.delete_user(app, user_id)


class _Lease:
    def __init__(self, lease: Lease, stored: Stored, forget: Callable[[], Awaitable[None]]) -> None:
        self.write, self.commit, self.keep_refused = lease.write, lease.commit, lease.keep_refused
        self.stored, self._lease, self._forget = stored, lease, forget

    async def release(self, *, delete: bool = False) -> None:
        await self._lease.release(delete=delete)
        if delete:
            with suppress(StoreError):
                await self._forget()


def _check(option: str, service: object, kind: type) -> None:
    missing = [name for name in dir(kind) if name[0] != "_" and not hasattr(service, name)]
    if service is not None and missing:
        raise TypeError(f"`{option}` lacks {', '.join(missing)}. See {kind.__name__}.")
