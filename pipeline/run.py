"""The mutable heart of one run, which all of its contexts share and no layer sees."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple, TypeAlias

from pipeline.frozen import EMPTY, FrozenDict
from pipeline.messages import ToolCall
from pipeline.pauses import Decision
from pipeline.services import CredentialStore, Services, SessionKey
from pipeline.state import Effect, scope_of, updated
from pipeline.usage import NO_USAGE, Usage

# A place in the tree of calls that a turn makes. It is the same when the turn is resumed.
Path: TypeAlias = tuple[int, ...]

_random = Random()  # Our own, so that an application's `random.seed` cannot repeat an id.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def new_id() -> str:
    """An id that is unique, and no secret."""
    return _random.randbytes(12).hex()


class Verdict(NamedTuple):
    """A person's decision, with the call that it is about."""

    decision: Decision
    call: ToolCall | None


class Run:
    """Most runs need little of this, so the class holds the defaults."""

    agents: Mapping[str, Any] = EMPTY
    credentials: CredentialStore | None = None
    verdicts: Mapping[Path, Verdict] = {}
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
