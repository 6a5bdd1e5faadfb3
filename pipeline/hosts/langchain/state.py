"""`ctx.state` in LangGraph: a thread's keys in the graph's state, and shared ones in its store."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, Self

from langchain.agents.middleware.types import AgentState, PrivateStateAttr
from langgraph.channels import LastValue
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.store.base import BaseStore
from pydantic import SecretStr

from pipeline import Hooks, Set
from pipeline.hosts.shared import Beside, Documents, HostCall, Invocation, packed, unpacked
from pipeline.values.storage import SessionKey

CHANNEL = "hookstack"


class _Channel(LastValue[Any]):
    """Takes lists of effects, so those of parallel calls add up.

    Streams show every channel, but not the inside of a `SecretStr`. A checkpoint gets the plain
    string, as LangGraph loads only the types on its list, and gives any other back as plain too.
    """

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        state = _state(*([self.get()] if self.is_available() else []), *values)
        return super().update([SecretStr(packed(map(Set, state, state.values())))])

    def checkpoint(self) -> Any:
        return self.get().get_secret_value() if self.is_available() else super().checkpoint()

    def from_checkpoint(self, checkpoint: Any) -> Self:
        sealed = SecretStr(checkpoint) if isinstance(checkpoint, str) else checkpoint
        return super().from_checkpoint(sealed)


class HookState(AgentState[Any]):
    """The agent's state, with our channel."""

    hookstack: NotRequired[Annotated[Any, PrivateStateAttr, _Channel]]


def _state(*updates: SecretStr | str) -> Mapping[str, Any]:
    return unpacked(*[it if isinstance(it, str) else it.get_secret_value() for it in updates])


def update_of(call: HostCall) -> dict[str, Any]:
    """What a call wrote, as an update of the graph's state."""
    return {CHANNEL: SecretStr(packed(call.effects))} if call.effects else {}


async def begin(hooks: Hooks, app: str, state: Mapping[str, Any], runtime: Any) -> dict[str, Any]:
    """The update that starts an invocation."""
    call = call_in(hooks, app, state, runtime)
    await call.begin(_given(runtime, "hook_state") or {})
    return update_of(call)


_steps = Beside[dict[str, Invocation]]()


def call_in(hooks: Hooks, app: str, state: Mapping[str, Any], runtime: Any) -> HostCall:
    """A call in the graph's current step."""
    user = runtime.server_info and runtime.server_info.user
    user_id = user.identity if user else _given(runtime, "user_id")
    held, info, invocation = state.get(CHANNEL), runtime.execution_info, Invocation()
    if held:  # The parallel calls of a step are given this one value, and must see each other.
        invocation = _steps.keep(held, dict).setdefault(
            info.checkpoint_id, Invocation(_state(held))
        )
    return HostCall(
        hooks,
        get_config().get("metadata", {}).get("lc_agent_name", "agent"),
        SessionKey(app, "" if user_id is None else str(user_id), str(info.thread_id or "")),
        invocation,
        store=None if runtime.store is None else _documents(runtime.store),
        deps=runtime.context,
        signals=(GraphBubbleUp,),
        fixed=("model", "output_schema"),
    )


def _given(runtime: Any, name: str) -> Any:
    """A field of the run's `context`, or else of its `configurable`."""
    context = runtime.context
    value = context.get(name) if isinstance(context, Mapping) else getattr(context, name, None)
    return get_config().get("configurable", {}).get(name) if value is None else value


def _documents(store: BaseStore) -> Documents:
    return Documents(
        lambda scope, owner: getattr(store.get((CHANNEL, scope), owner), "value", None),
        lambda scope, owner, document: store.put((CHANNEL, scope), owner, document, index=False),
    )
