"""Where sessions, state and artifacts are kept."""

from typing import TYPE_CHECKING, Any

from pipeline.stores.base import Store as Store
from pipeline.stores.memory import MemoryStore
from pipeline.stores.swapping import ArtifactStore, MemorySearch, StateStore, Swapped
from pipeline.values.storage import SessionKey

if TYPE_CHECKING:
    from pipeline.stores.sql.store import SQLStore

__all__ = [
    "ArtifactStore",
    "MemorySearch",
    "MemoryStore",
    "SQLStore",
    "SessionKey",
    "StateStore",
    "open_store",
    "with_services",
]


def __getattr__(name: str) -> Any:
    if name != "SQLStore":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipeline.stores.sql.store import SQLStore  # It is slow to import.

    return SQLStore


def with_services(
    store: Store | str | None = None,
    *,
    state: StateStore | None = None,
    artifacts: ArtifactStore | None = None,
    memory: MemorySearch | None = None,
) -> Store:
    """A store, or the one at a URL, with your own services in place of its own."""
    return Swapped(open_store(store), state, artifacts, memory)


def open_store(store: Store | str | None = None) -> Store:
    """The store at a URL, or a new one in memory for `None`. A store is given back as it is."""
    if isinstance(store, str) and store.strip() not in ("sqlite://", "sqlite:///:memory:"):
        from pipeline.stores.sql.store import SQLStore

        return SQLStore(store)
    if store is None or isinstance(store, str):
        return MemoryStore()
    if not hasattr(type(store), "lease"):
        raise TypeError(
            "`store` takes a URL such as 'sqlite:///agent.db', or a store such as MemoryStore(), "
            f"not a {type(store).__name__}."
        )
    return store
