"""What stands behind `ctx` inside a host, which keeps some of the state, or none of it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from attrs import asdict, fields_dict

from pipeline.core.run import Run
from pipeline.hosts.storage import NoServices
from pipeline.runtime.services import Services
from pipeline.values.effects import Add, Delete, Effect, Scope, Set, scope_of, updated
from pipeline.values.frozen import EMPTY, FrozenDict
from pipeline.values.ids import new_id
from pipeline.values.storage import SessionKey
from pipeline.values.usage import Usage

# What we know of an invocation is state too, so it travels wherever a host's state does.
NOTE = "temp:hookstack:"


class Invocation:
    """What the calls of one invocation share: the state that no store holds.

    `id` is for a host that has its own. Any other starts an invocation with `HostRun.begin`.
    """

    def __init__(self, state: Mapping[str, Any] = EMPTY, *, id: str = "") -> None:
        self.state = updated(state, [Set(f"{NOTE}id", id)]) if id else state
        self.buffering = frozenset[str]()


class HostRun(Run):
    """The run as one call sees it. A `store` holds its `scopes`, and `invocation` the rest.

    `effects` are this call's writes to the invocation, for a host that has to carry them on.
    """

    def __init__(
        self,
        key: SessionKey,
        invocation: Invocation,
        store: Services | None,
        scopes: Collection[Scope],
        deps: Any,
    ) -> None:
        super().__init__(key, store or NoServices(), EMPTY, deps)
        self.invocation = invocation
        self.id = self.noted("id") or self.id
        self.key = key._replace(session_id=key.session_id or self.id)
        self.effects: list[Effect] = []
        self._stored = [it for it in scopes if store and (key.user_id or it != "user")]

    async def begin(self, state: Mapping[str, Any]) -> None:
        """Start an invocation, with the session's keys from the last and the caller's `state`."""
        self.id = new_id()
        self.write(*[Delete(key) for key in self.invocation.state if scope_of(key) != "session"])
        self.note("id", self.id)
        await self.apply([Set(key, value) for key, value in state.items()])

    async def apply(self, effects: Sequence[Effect]) -> Mapping[str, Any]:
        if not all(isinstance(effect, Effect) for effect in effects):
            raise TypeError("ctx.apply takes Set, Add, Append and Delete.")
        own = [effect for effect in effects if scope_of(effect.key) not in self._stored]
        lasting = [effect for effect in effects if scope_of(effect.key) in self._stored]
        updated(self.invocation.state, own)  # All or none: a misfit raises before any is written.
        stored = await self.services.apply(self.key, lasting) if self._stored else EMPTY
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
