"""State in the places that hosts offer for it: a string that they carry along, or a plain store."""

import asyncio
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pipeline.runtime import NoServices, Run
from pipeline.values.effects import TURN, Add, Append, Delete, Effect, Set, scope_of, updated
from pipeline.values.failures import StoreError
from pipeline.values.frozen import freeze, thaw
from pipeline.values.storage import SessionKey

VERSION = 1
_EFFECTS = {kind.__name__: kind for kind in (Set, Add, Append, Delete)}


def packed(effects: Iterable[Effect]) -> str:
    """The effects as JSON."""
    rows = [
        [type(effect).__name__, *[getattr(effect, name) for name in effect.__match_args__]]
        for effect in effects
    ]
    return json.dumps({"version": VERSION, "effects": rows})


def effects_in(batch: str) -> list[Effect]:
    """The effects that were packed."""
    return [_EFFECTS[kind](*fields) for kind, *fields in _current(json.loads(batch))["effects"]]


def _current(stored: Any) -> Any:
    if stored["version"] > VERSION:
        raise StoreError("This state was written by a later release of hookstack. Upgrade it.")
    return stored


def lasting(run: Run) -> dict[str, Any]:
    """What a host that keeps a session's keys itself passes as `state` to its next turn."""
    return {key: value for key, value in run.local.items() if not key.startswith(("temp:", TURN))}


class Documents(NoServices):
    """`app:` and `user:` keys, in a store that gets and puts a document by scope and owner.

    Such a store has no transactions, so writes are exact only within a process.
    """

    _lock = threading.Lock()

    def __init__(
        self, get: Callable[[str, str], Any], put: Callable[[str, str, Any], None]
    ) -> None:
        self._get, self._put = get, put

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        return await asyncio.to_thread(self._apply, key, effects)

    def _apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        owners = {"app": json.dumps([key.app])}
        if key.user_id:
            owners["user"] = json.dumps([key.app, key.user_id])
        with self._lock:
            documents = [self._get(*place) for place in owners.items()]
            before = {k: v for one in documents if one for k, v in _current(one)["state"].items()}
            state = updated(freeze(before), effects)
            for scope in {scope_of(effect.key) for effect in effects}:
                own = {name: thaw(one) for name, one in state.items() if scope_of(name) == scope}
                self._put(scope, owners[scope], {"version": VERSION, "state": own})
        return state
