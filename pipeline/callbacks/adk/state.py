"""ADK's mutable `state`, over our snapshots and effects.

As in ADK, the callbacks and tools of a run work on the same objects, so each sees the others'
writes at once. A callback's writes become effects when it returns.
"""

import asyncio
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

from pipeline.core.context import Context
from pipeline.values.effects import PRIVATE, Append, Delete, Effect, Set
from pipeline.values.frozen import EMPTY, freeze, thaw

_ABSENT: Any = object()
_MAX_APPENDS = 100  # Each one copies the list, so more than this are written as one Set.


class Desk:
    """What the ADK code of one run shares: its `copies`, and the stored value `behind` each."""

    def __init__(self) -> None:
        self.copies: dict[str, Any] = {}
        self.behind: dict[str, Any] = {}
        self.saving = asyncio.Lock()
        self.sync_tool = asyncio.Lock()


_desks: WeakKeyDictionary[object, Desk] = WeakKeyDictionary()


def desk_of(ctx: Context) -> Desk:
    """The desk of this context's run."""
    return _desks.get(ctx.site.run) or _desks.setdefault(ctx.site.run, Desk())


def _frozen(value: Any) -> Any:
    return value if value is _ABSENT else freeze(value)


def _refilled(held: Any, new: Any) -> Any:
    """`new`, in the list or dict that a tool may still be holding and about to edit."""
    if type(held) is type(new) is list:
        held[:] = new
    elif type(held) is type(new) is dict:
        held.clear()
        held.update(new)
    else:
        return new
    return held


class State(MutableMapping[str, Any]):
    """Reads and writes like a dict. An edit inside a list or dict is a write too."""

    APP_PREFIX, USER_PREFIX, TEMP_PREFIX = "app:", "user:", "temp:"

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._desk = ctx, desk_of(ctx)
        self._read: set[str] = set()
        self._written: dict[str, None] = {}
        self.preview: Mapping[str, Any] = EMPTY  # Values that the runner is about to write.

    def _copy(self, key: str) -> Any:
        copies, behind = self._desk.copies, self._desk.behind
        stored = self.preview.get(key, self._ctx.latest().state.get(key, _ABSENT))
        outdated = key in copies and stored != behind[key] and _frozen(copies[key]) == behind[key]
        if outdated or key not in copies:
            behind[key], copies[key] = stored, _refilled(copies.get(key), thaw(stored))
        return copies[key]

    def __getitem__(self, key: str) -> Any:
        if key not in self._written:
            self._read.add(key)
        if (value := self._copy(key)) is _ABSENT:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(f"A state key must be a str, not {type(key).__name__}.")
        _frozen(value)  # What cannot be stored is refused on the line that wrote it.
        self._copy(key)
        self._desk.copies[key], self._written[key] = value, None

    def __delitem__(self, key: str) -> None:
        self[key]
        self[key] = _ABSENT

    def __iter__(self) -> Iterator[str]:
        for key in {**self._ctx.latest().state, **self.preview, **self._desk.copies}:
            if not key.startswith(PRIVATE) and self._copy(key) is not _ABSENT:
                yield key

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """All the keys but the private ones."""
        return dict(self)

    async def save(self) -> None:
        """Apply what was changed through this view, in one atomic write."""
        desk, keys = self._desk, [*self._written, *sorted(self._read - self._written.keys())]
        if not keys:
            return
        async with desk.saving:  # Or two views could each append the same item.
            values = {key: _frozen(desk.copies[key]) for key in keys}
            effects = [it for key in keys for it in self._effects(key, values[key])]
            if effects:
                await self._ctx.apply(*effects)
                desk.behind.update(values)
        self._written.clear()

    def _effects(self, key: str, new: Any) -> list[Effect]:
        old = self._desk.behind[key]
        if new == old and key not in self._written:
            return []
        if new is _ABSENT:
            return [Delete(key)]
        # Items added to a list that was read are appended, so that they join those of others.
        items = [] if old is _ABSENT else old
        if key in self._read and isinstance(new, list) and isinstance(items, list):
            added = new[len(items) :]
            if len(added) <= _MAX_APPENDS and new[: len(items)] == items and (new or new == old):
                return [Append(key, item) for item in added]
        return [Set(key, new)]
