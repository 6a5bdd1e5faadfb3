"""`ctx.state` in LangGraph: a thread's keys in the graph's state, and shared ones in its store."""

import asyncio
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired

from attrs import astuple
from langchain.agents.middleware.types import AgentState, PrivateStateAttr
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.store.base import BaseStore
from pydantic import SecretStr

from pipeline.failures import StoreError
from pipeline.frozen import EMPTY, freeze, thaw
from pipeline.hosts._calls import HostCall
from pipeline.hosts._state import Beside, Invocation, NoServices, opening
from pipeline.services import SessionKey
from pipeline.state import Add, Append, Delete, Effect, Scope, Set, scope_of, updated

CHANNEL = "hookstack"
VERSION = 1
_EFFECTS = {kind.__name__: kind for kind in (Set, Add, Append, Delete)}


def packed(effects: Sequence[Effect]) -> SecretStr:
    """Effects as the channel holds them. Streams show every channel, but not inside a secret."""
    rows = [[type(effect).__name__, *astuple(effect, recurse=False)] for effect in effects]
    return SecretStr(json.dumps({"version": VERSION, "effects": rows}))


def _state(*updates: SecretStr | None) -> Mapping[str, Any]:
    batches = [_current(json.loads(it.get_secret_value())) for it in updates if it]
    rows = [row for batch in batches for row in batch["effects"]]
    return updated(EMPTY, [_EFFECTS[kind](*fields) for kind, *fields in rows])


def _current(stored: Any) -> Any:
    if stored["version"] > VERSION:
        raise StoreError("This state was written by a later release of hookstack. Upgrade it.")
    return stored


def _combined(state: SecretStr | None, update: SecretStr | None) -> SecretStr:
    return packed([Set(key, value) for key, value in _state(state, update).items()])


class HookState(AgentState[Any]):
    """An update is a list of effects, so those of parallel calls add up."""

    hookstack: NotRequired[Annotated[SecretStr | None, PrivateStateAttr, _combined]]


def _given(runtime: Any, name: str) -> Any:
    """A field of the run's `context`, or else of its `configurable`."""
    context = runtime.context
    value = context.get(name) if isinstance(context, Mapping) else getattr(context, name, None)
    return get_config().get("configurable", {}).get(name) if value is None else value


_steps = Beside[dict[str, Invocation]]()


def call_in(app: str, state: Mapping[str, Any], runtime: Any) -> HostCall:
    """A call in the graph's current step."""
    user = runtime.server_info and runtime.server_info.user
    user_id = user.identity if user else _given(runtime, "user_id")
    user_id = "" if user_id is None else str(user_id)
    # The parallel calls of a step are given one value of the channel, and must see each other.
    held, info = state.get(CHANNEL), runtime.execution_info
    steps = {} if held is None else _steps.keep(held, dict)
    step = steps.setdefault(info.checkpoint_id, Invocation(_state(held)))
    stored: list[Scope] = ["app", "user"] if user_id else ["app"]
    call = HostCall(
        SessionKey(app, user_id, ""),
        step,
        _Shared(runtime.store),
        () if runtime.store is None else stored,
        runtime.context,
    )
    call.key = call.key._replace(session_id=str(info.thread_id or call.id))
    call.signals = (GraphBubbleUp,)
    return call


async def begin(app: str, state: Mapping[str, Any], runtime: Any) -> dict[str, Any]:
    """The update that starts an invocation."""
    call = call_in(app, state, runtime)
    call.write(*opening(call.invocation.state))
    await call.apply([Set(key, it) for key, it in (_given(runtime, "hook_state") or {}).items()])
    return {CHANNEL: packed(call.effects)}


class _Shared(NoServices):
    """`app:` and `user:` keys. A LangGraph store has no transactions, so this locks a process."""

    _lock = threading.Lock()

    def __init__(self, store: BaseStore) -> None:
        self._store = store

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        return await asyncio.to_thread(self._apply, key, effects)  # Every store has sync methods.

    def _apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        owners = {"app": [key.app]} | ({"user": [key.app, key.user_id]} if key.user_id else {})
        places = {scope: ((CHANNEL, scope), json.dumps(ids)) for scope, ids in owners.items()}
        with self._lock:
            items = [self._store.get(*place) for place in places.values()]
            before = {k: v for it in items if it for k, v in _current(it.value)["state"].items()}
            state = updated(freeze(before), effects)
            for scope in {scope_of(effect.key) for effect in effects}:
                own = {name: thaw(it) for name, it in state.items() if scope_of(name) == scope}
                self._store.put(*places[scope], {"version": VERSION, "state": own}, index=False)
        return state
