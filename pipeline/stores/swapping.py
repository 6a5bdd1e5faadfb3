"""A store whose state, artifacts or memory search are somebody else's."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Protocol

from pipeline.runtime import services
from pipeline.stores.base import Lease, Store, Stored
from pipeline.values.effects import Effect
from pipeline.values.frozen import freeze_mapping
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
    """Searches what was said in a user's sessions."""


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
        self._store, self._state = store, state
        self._all = [it for it in (store, state, artifacts, memory) if it is not None]
        self.sessions, self.pending, self.aclose = store.sessions, store.pending, store.aclose
        self.find_pending, self.export_user = store.find_pending, store.export_user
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

    async def lease(self, key: SessionKey) -> Lease:
        lease = await self._store.lease(key)
        try:
            return _Lease(lease, await self._restated(key, lease.stored))
        except BaseException:
            await lease.release()
            raise

    async def all_sessions(
        self, app: str, since: float | None = None
    ) -> AsyncIterator[tuple[SessionKey, Stored]]:
        async for key, stored in self._store.all_sessions(app, since):
            yield key, await self._restated(key, stored)

    async def prune(self, app: str, before: float) -> list[SessionKey]:
        pruned = await self._store.prune(app, before)
        for key in pruned:
            for service in self._all[1:]:
                await service.delete_session(key)
        return pruned

    async def delete_session(self, key: SessionKey) -> None:
        for it in self._all:  # The store goes first, as it waits for the session's run.
            await it.delete_session(key)

    async def delete_user(self, app: str, user_id: str) -> None:
        for it in self._all:
            await it.delete_user(app, user_id)


class _Lease:
    def __init__(self, lease: Lease, stored: Stored) -> None:
        self.write, self.commit, self.release = lease.write, lease.commit, lease.release
        self.stored, self.keep_refused = stored, lease.keep_refused


def _check(option: str, service: object, kind: type) -> None:
    missing = [name for name in dir(kind) if name[0] != "_" and not hasattr(service, name)]
    if service is not None and missing:
        raise TypeError(f"`{option}` lacks {', '.join(missing)}. See {kind.__name__}.")
