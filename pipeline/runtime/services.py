"""What stands behind a context: state, artifacts, memory and credentials."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from attrs import evolve

from pipeline.values.effects import PRIVATE, Effect
from pipeline.values.failures import StoreError
from pipeline.values.frozen import EMPTY
from pipeline.values.storage import Artifact, Memory, SessionKey


class StateStore(Protocol):
    """Keeps the app, user and session scopes of state."""

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        """Apply all the effects or none, and give the three scopes, frozen, as of that write."""


class ArtifactStore(Protocol):
    """Keeps artifacts. A name that starts with `user:` is shared by all the user's sessions."""

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        """Store it as the next version of its name, and give that version."""

    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        """That version, or the latest."""

    async def list_artifacts(self, key: SessionKey) -> list[str]:
        """The session's names and the user's, sorted."""


class MemorySearch(Protocol):
    """Searches what was said in a user's sessions."""

    async def search_memory(self, key: SessionKey, query: str, limit: int) -> list[Memory]:
        """The best matches from the user's other sessions in this app, best first."""


class Services(StateStore, ArtifactStore, MemorySearch, Protocol):
    """The three services that a store provides."""


class CredentialStore(Protocol):
    """Keeps users' secrets, apart from sessions so that they are never stored with them."""

    async def get(self, app: str, user_id: str, name: str) -> str | None:
        """The secret, if it has been provided."""

    async def put(self, app: str, user_id: str, name: str, secret: str) -> None:
        """Keep the secret, in place of any before it."""

    async def delete_user(self, app: str, user_id: str) -> None:
        """Forget all of this user's secrets."""


class NoServices:
    """Stands in where there is no store: nothing is found, and nothing can be saved."""

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        return EMPTY

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        raise StoreError("There is nowhere to keep an artifact. Pass `store=`.")

    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        return None

    async def list_artifacts(self, key: SessionKey) -> list[str]:
        return []

    async def search_memory(self, key: SessionKey, query: str, limit: int) -> list[Memory]:
        return []


class ReadOnly(NoServices):
    """Services for a rehearsal, which may look but leaves nothing."""

    def __init__(self, real: Services) -> None:
        self.load_artifact = real.load_artifact  # type: ignore[method-assign]
        self.list_artifacts = real.list_artifacts  # type: ignore[method-assign]
        self.search_memory = real.search_memory  # type: ignore[method-assign]

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        latest = await self.load_artifact(key, artifact.name, None)
        return latest.version + 1 if latest else 0


_USER = "user:"


class Ownerless(NoServices):
    """Services for a session with no user. What would be the user's is the session's own."""

    def __init__(self, real: Services, filed_under: str = "") -> None:
        self._real, self._user_id = real, filed_under

    def _key(self, key: SessionKey) -> SessionKey:
        return key._replace(user_id=self._user_id)

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        filed = [evolve(effect, key=_filed(effect.key)) for effect in effects]
        return ownerless(await self._real.apply(self._key(key), filed))

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        filed = evolve(artifact, name=_filed(artifact.name))
        return await self._real.save_artifact(self._key(key), filed)

    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        found = await self._real.load_artifact(self._key(key), _filed(name), version)
        return found and evolve(found, name=name)

    async def list_artifacts(self, key: SessionKey) -> list[str]:
        names = await self._real.list_artifacts(self._key(key))
        return sorted(ownerless(dict.fromkeys(names)))


def _filed(name: str) -> str:
    return PRIVATE + name if name.startswith(_USER) else name


def ownerless(filed: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a session with no user sees of the names in its store."""
    seen = dict(filed)
    for name in [name for name in filed if _USER in name]:  # Few are, among what may be thousands.
        if name.startswith(_USER) and PRIVATE + name not in filed:
            del seen[name]
        elif name.startswith(PRIVATE + _USER):
            seen[name.removeprefix(PRIVATE)] = seen.pop(name)
    return seen


def credentials_key(key: SessionKey) -> tuple[str, str]:
    """The app and user under which a credential store files a run's secrets."""
    return (key.app, key.user_id) if key.user_id else (f"{key.app}:sessions", key.session_id)
