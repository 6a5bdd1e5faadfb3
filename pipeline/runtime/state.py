"""A run's state: the scopes that a store holds, and those that the run holds itself."""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from pipeline.runtime.services import Services
from pipeline.values.effects import PRIVATE, TURN, Append, Effect, Scope, Set, scope_of, updated
from pipeline.values.frozen import EMPTY, FrozenDict, FrozenList
from pipeline.values.storage import SessionKey


def _copied(value: Any) -> Any:
    if type(value) is FrozenList:
        return FrozenList(map(_copied, value))
    if type(value) is FrozenDict:
        return FrozenDict({key: _copied(item) for key, item in value.items()})
    return value


class Snapshot(FrozenDict):
    """State whose lists and dicts are copied when they are first read.

    Code in C, such as `heapq`, can change even a frozen list, and a store shares its own.
    """

    __slots__ = ("_copies",)
    _copies: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if not isinstance(value, list | dict) or key.startswith(PRIVATE):
            return value
        if not hasattr(self, "_copies"):
            self._copies = {}
        if key not in self._copies:
            self._copies[key] = _copied(value)
        return self._copies[key]

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # With this overridden, `dict(state)` uses `__getitem__`.

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()


def detached(effect: Effect) -> Effect:
    """The effect with a value that its writer has no hold on."""
    if not isinstance(effect, Effect):
        raise TypeError(
            f"ctx.apply takes Set, Add, Append and Delete, not {type(effect).__name__}."
        )
    if isinstance(effect, Set) and isinstance(effect.value, list | dict):
        return evolve(effect, value=_copied(effect.value))
    if isinstance(effect, Append) and isinstance(effect.item, list | dict):
        return evolve(effect, item=_copied(effect.item))
    return effect


class RunState:
    """`store` holds the keys of these `scopes`. All others are `local`, and end with the run.

    Until it is `ready`, the store has yet to be read, or to be given the run's first values.
    """

    __slots__ = ("_first", "_scopes", "_stored", "_writing", "key", "local", "ready", "store")

    def __init__(
        self,
        key: SessionKey,
        store: Services,
        scopes: Collection[Scope],
        stored: Mapping[str, Any] | None,
        first: Mapping[str, Any] | None,
    ) -> None:
        self.key, self.store, self._scopes = key, store, scopes
        self._writing: asyncio.Lock | None = None
        self._stored, self.local = stored or EMPTY, EMPTY
        self._first: Sequence[Effect] = ()
        if first:
            self._first, own = self._split([Set(key, value) for key, value in first.items()])
            self.local = updated(EMPTY, own)
        self.ready = not scopes or not (stored is None or self._first)

    def _split(self, effects: Sequence[Effect]) -> tuple[list[Effect], list[Effect]]:
        lasting: list[Effect] = []
        own: list[Effect] = []
        for effect in map(detached, effects):
            lasts = scope_of(effect.key) in self._scopes and not effect.key.startswith(TURN)
            (lasting if lasts else own).append(effect)
        return lasting, own

    def snapshot(self) -> Mapping[str, Any]:
        """All the scopes, as last read or written."""
        return Snapshot(self._stored, **self.local) if self._stored or self.local else EMPTY

    def detached(self) -> "RunState":
        """A copy whose writes reach no store."""
        copy = RunState(self.key, self.store, (), None, None)
        copy.local = {**self._stored, **self.local}
        return copy

    async def apply(self, effects: Sequence[Effect]) -> Mapping[str, Any]:
        """Write all the effects or none, and give the state as of that write."""
        lasting, own = self._split(effects)
        if lasting or not self.ready or (self._scopes and not own):
            if own:
                updated(self.local, own)  # One that does not fit raises before any is stored.
            self._writing = self._writing or asyncio.Lock()
            async with self._writing:  # Or a slow write could put back an older snapshot.
                self._stored = await self.store.apply(self.key, [*self._first, *lasting])
                self._first, self.ready = (), True
        if own:
            self.local = updated(self.local, own)
        return self.snapshot()
