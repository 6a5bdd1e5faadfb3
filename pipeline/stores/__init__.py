"""Where sessions, state and artifacts are kept."""

from typing import TYPE_CHECKING, Any

from pipeline.stores.base import Store
from pipeline.stores.memory import MemoryStore

if TYPE_CHECKING:
    from pipeline.stores.sql.store import SQLStore

__all__ = ["MemoryStore", "SQLStore", "Store"]


def __getattr__(name: str) -> Any:
    if name != "SQLStore":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipeline.stores.sql.store import SQLStore  # SQLAlchemy is slow to import.

    return SQLStore


def _open(store: Store | str | None) -> Store:
    if store is None or store in ("sqlite://", "sqlite:///:memory:"):
        return MemoryStore()
    if isinstance(store, str):
        from pipeline.stores.sql.store import SQLStore

        return SQLStore(store)
    if not hasattr(store, "lease"):
        raise TypeError(
            f"`store` takes a store, or a URL such as 'sqlite:///agent.db', not a "
            f"{type(store).__name__}."
        )
    return store
