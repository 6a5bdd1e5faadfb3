"""The mutable heart of one run, which all of its contexts share and no layer sees."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pipeline.runtime.services import CredentialStore, Services
from pipeline.values.effects import Effect, scope_of, updated
from pipeline.values.frozen import EMPTY, FrozenDict
from pipeline.values.ids import new_id
from pipeline.values.pauses import Decided, Path
from pipeline.values.storage import SessionKey
from pipeline.values.usage import NO_USAGE, Usage


class Run:
    """Most runs need little of this, so the class holds the defaults."""

    agents: Mapping[str, Any] = EMPTY
    credentials: CredentialStore | None = None
    verdicts: Mapping[Path, Decided] = {}
    resumed: frozenset[Path] = frozenset()
    on_effects: Callable[[Sequence[Effect]], None] | None = None
    usage = NO_USAGE
    spends: tuple[Usage, ...] = ()
    secrets: frozenset[str] = frozenset()
    buffering: frozenset[str] = frozenset()
    _temp: Mapping[str, Any] = EMPTY
    _writing: asyncio.Lock | None = None

    def __init__(
        self, key: SessionKey, services: Services, state: Mapping[str, Any], deps: Any = None
    ) -> None:
        self.key = key
        self.services = services
        self.state = state
        self.deps = deps
        self.id = new_id()

    async def apply(self, effects: Sequence[Effect]) -> Mapping[str, Any]:
        """Write the effects atomically, and give the state as of that write."""
        for effect in effects:
            if not isinstance(effect, Effect):
                raise TypeError(
                    f"ctx.apply takes Set, Add, Append and Delete, not {type(effect).__name__}."
                )
        passing = [effect for effect in effects if scope_of(effect.key) == "temp"]
        lasting = [effect for effect in effects if scope_of(effect.key) != "temp"]
        self._writing = self._writing or asyncio.Lock()
        async with self._writing:  # Or a slow write could put back an older snapshot.
            temp = updated(self._temp, passing)
            if passing and not lasting:
                self.state = updated(self.state, passing)
            else:
                self.state = FrozenDict({**await self.services.apply(self.key, lasting), **temp})
            self._temp = temp
        if self.on_effects:
            self.on_effects(effects)
        return self.state

    def spend(self, usage: Usage) -> None:
        """Count tokens toward this run."""
        self.usage += usage
        self.spends += (usage,)
