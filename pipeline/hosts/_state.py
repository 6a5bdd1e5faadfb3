"""What stands behind `ctx` inside a host, which keeps some of the state, or none of it."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from attrs import asdict, fields_dict

from pipeline.failures import StoreError
from pipeline.frozen import EMPTY, FrozenDict
from pipeline.run import Run, new_id
from pipeline.services import Services, SessionKey
from pipeline.state import Add, Delete, Effect, Scope, Set, scope_of, updated
from pipeline.usage import Usage

T = TypeVar("T")

# What an adapter knows of an invocation is state too, so it travels wherever a host's state does.
NOTE = "temp:hookstack:"


def opening(earlier: Mapping[str, Any], id: str = "") -> list[Effect]:
    """The effects that start an invocation, which keeps only the session's keys of the last."""
    expired = [Delete(key) for key in earlier if scope_of(key) != "session"]
    return [*expired, Set(f"{NOTE}id", id or new_id())]


class Invocation:
    """What the calls of one invocation share: the state that no store holds."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state = state
        self.buffering = frozenset[str]()


class NoServices:
    """A host's services, of which a subclass supplies those that it has."""

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        return EMPTY

    async def _missing(self, *_: Any, **__: Any) -> NoReturn:
        raise StoreError("This host has no place for artifacts or memory. Use our Runner for them.")

    save_artifact = load_artifact = list_artifacts = search_memory = _missing


class HostRun(Run):
    """The run as one call sees it. `services` hold the `stored` scopes, and `invocation` the rest.

    `effects` are this call's writes to the invocation, for a host that has to carry them on.
    """

    def __init__(
        self,
        key: SessionKey,
        invocation: Invocation,
        services: Services,
        stored: Collection[Scope],
        deps: Any = None,
    ) -> None:
        super().__init__(key, services, EMPTY, deps)
        self.invocation, self.stored = invocation, stored
        self.id = self.noted("id") or self.id
        self.effects: list[Effect] = []

    async def apply(self, effects: Sequence[Effect]) -> Mapping[str, Any]:
        if not all(isinstance(effect, Effect) for effect in effects):
            raise TypeError("ctx.apply takes Set, Add, Append and Delete.")
        own = [effect for effect in effects if scope_of(effect.key) not in self.stored]
        lasting = [effect for effect in effects if scope_of(effect.key) in self.stored]
        updated(self.invocation.state, own)  # All or none: a misfit raises before any is written.
        stored = await self.services.apply(self.key, lasting) if self.stored else EMPTY
        self.write(*own)
        passing = {key: it for key, it in self.invocation.state.items() if not key.startswith(NOTE)}
        self.state = FrozenDict({**stored, **passing})
        return self.state

    def write(self, *effects: Effect) -> None:
        """Write to the invocation."""
        self.invocation.state = updated(self.invocation.state, effects)
        self.effects += effects

    def note(self, name: str, value: Any) -> None:
        """Keep a fact for the invocation's later calls, out of the layers' sight."""
        self.write(Set(NOTE + name, value))

    def noted(self, name: str) -> Any:
        """The fact of that name, or `None`."""
        return self.invocation.state.get(NOTE + name)

    @property
    def usage(self) -> Usage:  # type: ignore[override]
        return Usage(*[self.noted(name) or 0 for name in fields_dict(Usage)])

    def spend(self, usage: Usage) -> None:
        self.write(*[Add(NOTE + name, count) for name, count in asdict(usage).items() if count])
        self.spends += (usage,)

    @property
    def buffering(self) -> frozenset[str]:
        return self.invocation.buffering

    @buffering.setter
    def buffering(self, names: frozenset[str]) -> None:
        self.invocation.buffering = names


class Beside(Generic[T]):
    """A value for each of a host's objects, which cannot be hashed, for as long as that lives."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def __getitem__(self, owner: object) -> T:
        return self._values[id(owner)]

    def keep(self, owner: object, make: Callable[[], T]) -> T:
        """The owner's value, which is made if it has none."""
        if id(owner) not in self._values:
            self._values[id(owner)] = make()
            weakref.finalize(owner, self._values.pop, id(owner), None)
        return self[owner]
