"""Where sessions, state and artifacts are kept."""

from pipeline.stores.base import Store
from pipeline.stores.memory import MemoryStore

__all__ = ["MemoryStore", "Store"]


def _open(store: Store | str | None) -> Store:
    if isinstance(store, str):
        raise ValueError("No store takes this URL.")
    return MemoryStore() if store is None else store
