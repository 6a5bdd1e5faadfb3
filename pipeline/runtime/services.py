"""What stands behind a context: state, artifacts, memory and credentials."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pipeline.values.effects import Effect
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
