"""The state of layers that are only being tried. It lies over the real state."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import Any

from pipeline.runtime.services import NoServices
from pipeline.runtime.state import RunState, Snapshot, detached
from pipeline.values.effects import TURN, Add, Append, Effect, scope_of, updated, visible
from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.storage import SessionKey

MAX_KEPT = 10_000  # Of users, of sessions and of turns. The one that was used longest ago goes.
_DELETED = object()

_Owner = tuple[str, ...]  # A scope, then the ids that say whose it is.


class Trial:
    """What rehearsals write, kept in memory from call to call and from turn to turn.

    Give one to `ctx.rehearsing`. Its layers read the real state, but for the keys that they have
    written. With `recount`, `Add` and `Append` start from nothing, and not from the real value.
    """

    def __init__(self, *, recount: bool = False) -> None:
        self._recount = recount
        self._counts: set[str] = set()
        self._written: dict[str, OrderedDict[_Owner, dict[str, Any]]] = {
            scope: OrderedDict() for scope in ("app", "user", "session", "temp")
        }
        self._lock = Lock()  # One layer may serve the loops of several threads.

    def apply(
        self, owners: Mapping[str, _Owner], real: Mapping[str, Any], effects: Sequence[Effect]
    ) -> Mapping[str, Any]:
        """Write all the effects or none, and give the state of these owners as of that write."""
        with self._lock:
            if self._recount:
                self._counts |= {
                    e.key for e in effects if type(e) in (Add, Append) and e.key in real
                }
            state = {key: value for key, value in real.items() if key not in self._counts}
            for scope, owner in owners.items():
                if owner in (kept := self._written[scope]):
                    kept.move_to_end(owner)
                    state |= kept[owner]
            after = updated({k: v for k, v in state.items() if v is not _DELETED}, effects)
            for key in (effect.key for effect in effects):
                scope = "temp" if key.startswith(TURN) else scope_of(key)
                kept = self._written[scope]
                kept.setdefault(owners[scope], {})[key] = after.get(key, _DELETED)
                if len(kept) > MAX_KEPT:
                    kept.popitem(last=False)
            return Snapshot(after)

    def end(self, key: SessionKey, invocation_id: str = "") -> None:
        """Let go of a turn that is over or, with no id, of a session."""
        with self._lock:
            if invocation_id:
                self._written["temp"].pop((*key, invocation_id), None)
            else:
                self._written["session"].pop(key, None)
                self._written["user"].pop(key, None)  # It is there if the session has no user.

    async def forget(self, app: str, user_id: str) -> None:
        """Remove all that was written for this user."""
        with self._lock:
            for kept in self._written.values():
                for owner in [owner for owner in kept if owner[:2] == (app, user_id)]:
                    del kept[owner]

    async def export(self, app: str, user_id: str) -> list[dict[str, Any]]:
        """What was written for this user, as JSON data, but for private keys."""
        with self._lock:
            states = [
                {key: value for key, value in written.items() if value is not _DELETED}
                for scope in ("user", "session")
                for owner, written in self._written[scope].items()
                if owner[:2] == (app, user_id)
            ]
        return [thaw(state) for state in map(visible, states) if state]


def _owners(key: SessionKey, invocation_id: str) -> dict[str, _Owner]:
    user = key[:2] if key.user_id else key  # With no user, what would be theirs is the session's.
    return {"app": key[:1], "user": user, "session": key, "temp": (*key, invocation_id)}


class TrialState:
    """One run's view of a trial, in place of its `RunState`. `real()` is the state beneath."""

    ready = True

    def __init__(
        self,
        trial: Trial,
        key: SessionKey,
        invocation_id: str,
        real: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._trial, self._key, self._real = trial, key, real
        self._owners = _owners(key, invocation_id)

    def snapshot(self) -> Mapping[str, Any]:
        """All the scopes, as they are now."""
        return self._trial.apply(self._owners, self._real(), ())

    @property
    def local(self) -> Mapping[str, Any]:
        """No store holds any of it."""
        return self.snapshot()

    def detached(self) -> RunState:
        """A copy whose writes do not reach the trial."""
        return RunState(self._key, NoServices(), (), self.snapshot(), EMPTY)

    async def apply(self, effects: Sequence[Effect]) -> Mapping[str, Any]:
        """Write to the trial."""
        return self._trial.apply(self._owners, self._real(), [*map(detached, effects)])
