"""One invocation of a graph as one run of ours, and the channel that checkpoints its state."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, cast

from attrs import Factory, asdict, define, fields_dict
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValue
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import Runtime as GraphRuntime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from pydantic import SecretStr

from pipeline import Add, Context, Delete, Message, Set, Usage
from pipeline.hosts.langchain.host import SCOPES, Host, shared_by
from pipeline.hosts.langchain.messages import Known
from pipeline.hosts.storage import Documents, effects_in, packed
from pipeline.hosts.translation import HostTurn
from pipeline.runtime import Run, Runtime, Send
from pipeline.values.effects import TURN, Effect, Scope, scope_of, updated
from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.usage import NO_USAGE

CHANNEL = "hookstack"
NOTE = "temp:hookstack:"  # What is known of the turn is in the channel too, out of layers' sight.
_ENDED = NOTE + "ended"
_USAGE = list(fields_dict(Usage))
_NOTHING = packed(())
_MAX_DROPPED = 10_000
# What LangGraph puts in a node's `configurable`. A middleware's hooks are given no other way to
# write state without changing what they return, which the middlewares round them would notice.
_READ, _WRITE, _RUNTIME = "__pregel_read", "__pregel_send", "__pregel_runtime"
_CHECKPOINTER = "__pregel_checkpointer"


@define(eq=False)
class Call:
    """A call that is under way, and what its layers have written to the thread's state."""

    turn: "Turn"
    outer: "Call | None"
    effects: list[Effect] = Factory(list)
    counts: list[Add] = Factory(list)  # What they have added to in a store.
    is_tool: bool = False
    has_agent: bool = False  # An agent has run inside it, as part of the same turn.


_current: ContextVar[Call | None] = ContextVar("hookstack_langchain_call", default=None)


def _under_way() -> Iterator[Call]:
    call = _current.get()
    while call:
        yield call
        call = call.outer


def _tool_call_of(host: Host) -> Call | None:
    own = (call for call in _under_way() if call.turn.host.root is host.root)
    return next((call for call in own if call.is_tool), None)


class Turn:
    """The calls of one invocation. That of an agent inside a tool has the `caller`'s run.

    `kept` is what the graph's channel holds, or `None` if the graph has none of ours.
    """

    def __init__(self, host: Host, config: RunnableConfig, kept: Mapping[str, Any] | None) -> None:
        self.host, self.caller = host, _tool_call_of(host)
        self.has_channel, kept = kept is not None, kept or EMPTY
        self._noted = {k.removeprefix(NOTE): v for k, v in kept.items() if k.startswith(NOTE)}
        self.unsent: list[Effect] = []
        self.known: Known = {}
        # While other middlewares are inside ours, the texts that have left the `model` stack.
        self.said: list[str] | None = None
        self._stored: Sequence[Scope] = ()
        self._caught_up: asyncio.Future[None] | None = None
        notes = thaw(self._noted)
        if self.caller:
            self.caller.has_agent = True
            self.run: Run = self.caller.turn.run
        else:
            state = {key: value for key, value in kept.items() if not key.startswith(NOTE)}
            self.run = self._begin(config, state, notes)
        self.calls = HostTurn(self.run, notes)

    def _begin(self, config: RunnableConfig, state: dict[str, Any], notes: dict[str, Any]) -> Run:
        host, graph_store = self.host, runtime_in(config).store
        user_id = notes.setdefault("user", _user_id(config))
        given = config.get("configurable", {}).get("thread_id")
        thread = "" if given is None else str(given)
        services: Any = host.store or (None if graph_store is None else _documents(graph_store))
        if services is not None:
            self._stored = ["app", "user"] if user_id else ["app"]
        exact = SCOPES if host.store or isinstance(graph_store, InMemoryStore) else SCOPES[2:]
        if thread and not (self.has_channel and _keeps_its_state(config)):
            if host.store:
                self._stored = SCOPES
            else:
                exact = tuple(scope for scope in exact if scope in self._stored)
        host.require(exact)
        if lost := shared_by(host.hooks).dropped.pop((host.app, user_id, thread), None):
            self.unsent += [one for one in lost if _outlasts_turn(one.key, not user_id)]
            lost.clear()
            state = dict(updated(state, self.unsent))
        saved = None
        if "id" in notes:  # The turn began in an earlier invocation.
            usage = {name: notes.get(name, 0) for name in _USAGE}
            saved = {"usage": usage, "refusals": notes.get("refusals", ())}
        return host.runtime.begin(
            app=host.app,
            user_id=user_id,
            session_id=thread,
            id=notes.get("id", ""),
            state=state,
            services=services,
            scopes=self._stored,
            saved=saved,
            on_write=self._wrote,
        )

    def _wrote(self, effects: Sequence[Effect]) -> None:
        call = next((call for call in _under_way() if call.turn.run is self.run), None)
        for effect in effects:
            if scope_of(effect.key) not in self._stored or effect.key.startswith(TURN):
                (call.effects if call else self.unsent).append(effect)
            elif call and isinstance(effect, Add):
                call.counts.append(effect)

    def first_state(self, config: RunnableConfig) -> Mapping[str, Any]:
        """The caller's `hook_state`, unless another user has resumed the turn."""
        state = None if self.caller else _given(config, "hook_state")
        return state if state and _user_id(config) == self.run.key.user_id else EMPTY

    async def greet(self, config: RunnableConfig) -> None:
        """Set that state, once in each invocation."""
        if self.run.id not in (invocation := _invocation(config)):
            if state := self.first_state(config):
                await self.run.apply(*map(Set, state, state.values()))
            invocation[self.run.id] = True

    async def catch_up(
        self, config: RunnableConfig, effects: Sequence[Effect], saved: Mapping[str, Any]
    ) -> None:
        """Go on from a pause, given a call's `effects` and the run as it was `saved` then."""
        if not (self.has_channel or self.caller):  # Only the pause knows of the turn.
            self.run.id, state = saved["id"], saved["state"]
            effects = [Set(key, state[key]) for key in state.keys() - self.run.local.keys()]
        elif not self.caller:
            self._caught_up = self._caught_up or asyncio.ensure_future(self._read_writes(config))
            await asyncio.shield(self._caught_up)
        await self.run.apply(*effects)

    async def _read_writes(self, config: RunnableConfig) -> None:
        """Those of the calls that ended before the pause. LangGraph applies them only once their
        whole step is done, but a quota must count them now."""
        info = runtime_in(config).execution_info
        assert info is not None
        step = {
            "thread_id": config["configurable"]["thread_id"],
            "checkpoint_ns": info.checkpoint_ns.rpartition("|")[0],
            "checkpoint_id": info.checkpoint_id,
        }
        read = config["configurable"][_CHECKPOINTER].get_tuple
        saved = await asyncio.to_thread(read, {"configurable": step})
        writes = (
            [value for _, name, value in saved.pending_writes if name == CHANNEL] if saved else []
        )
        effects = [effect for write in writes for effect in _effects(write)]
        with self.calling() as call:
            await self.run.apply(*[one for one in effects if not one.key.startswith(NOTE)])
            call.effects.clear()

    def within(
        self,
        config: RunnableConfig,
        message: Message | None,
        send: Send | None = None,
        aside: bool = False,
        layers: Runtime | None = None,
    ) -> Context:
        """The context for one call, through the host's stacks or else these `layers`."""
        runtime, [stacks] = runtime_in(config), (layers or self.host.runtime).stacks.values()
        name = config.get("metadata", {}).get("lc_agent_name")
        return self.run.context(
            agent=stacks.named(name) if name else stacks,
            host=runtime,
            deps=runtime.context,
            send=send,
            message=message,
            delegated=aside or self.caller is not None,
        )

    @contextmanager
    def calling(self, is_tool: bool = False) -> Iterator[Call]:
        """Collect a call's writes. They are due for the next `write`, even if it raises."""
        call = Call(self, _current.get(), is_tool=is_tool)
        token = _current.set(call)
        try:
            yield call
        except Exception as error:
            is_kept = self.has_channel and not (
                self.caller or self.run.key.session_id == self.run.id
            )
            if is_kept and not isinstance(error, GraphBubbleUp):
                dropped = shared_by(self.host.hooks).dropped
                dropped[self.run.key] = self.unsent
                if len(dropped) > _MAX_DROPPED:
                    dropped.popitem(last=False)
            raise
        finally:
            _current.reset(token)
            (self.caller.effects if self.caller else self.unsent).extend(call.effects)

    def write(self, config: RunnableConfig, unless_only: str = "") -> None:
        """Add what has changed since the last time to the writes of the node that is running."""
        if not (self.has_channel and can_resume(config)):  # Nobody would read it.
            self.unsent.clear()
            return
        notes, run = dict(self.calls.notes), self.run
        if not self.caller:
            notes["id"] = run.id
            if run.refusals:
                notes["refusals"] = [asdict(verdict) for verdict in run.refusals]
            if run.usage is not NO_USAGE:
                notes |= {name: count for name in _USAGE if (count := getattr(run.usage, name))}
        effects = self.unsent.copy()
        self.unsent.clear()
        effects += [Delete(NOTE + key) for key in self._noted if key not in notes]
        effects += [Set(NOTE + k, v) for k, v in notes.items() if self._noted.get(k, ...) != v]
        if any(one.key != NOTE + unless_only for one in effects):
            self._noted = notes
            config["configurable"][_WRITE]([(CHANNEL, _sealed(_Live(self.host, self, effects)))])


def begin_turn(host: Host, config: RunnableConfig) -> Turn | None:
    """The turn of a new input."""
    if not can_resume(config):  # The channel is new.
        return turn_in_channel(config)
    return _following(host, config, _state(read_channels(config, CHANNEL)))


def end_turn(config: RunnableConfig) -> None:
    """Have whoever runs the graph next begin a turn of their own."""
    config["configurable"][_WRITE]([(CHANNEL, packed([Set(_ENDED, True)]))])


def _following(host: Host, config: RunnableConfig, before: Mapping[str, Any]) -> Turn:
    """A turn in which only the session's keys are left of those `before`."""
    has_no_user = not (_user_id(config) or before.get(NOTE + "user"))
    over = [key for key in before if not _outlasts_turn(key, has_no_user)]
    turn = Turn(host, config, {key: before[key] for key in before.keys() - over})
    turn.unsent += map(Delete, over)
    return turn


def _outlasts_turn(key: str, has_no_user: bool) -> bool:
    lasting = ("session", "user") if has_no_user else ("session",)
    return scope_of(key) in lasting and not key.startswith(TURN)


def turn_in_channel(config: RunnableConfig) -> Turn | None:
    """The turn of the agent that is running, if that has our middleware."""
    try:
        held = read_channels(config, CHANNEL)
    except KeyError:
        return None
    live = _live(held)
    if live.host and live.turn is None:  # It has come from a checkpoint.
        kept = _state(held)
        live.turn = (_following if _ENDED in kept else Turn)(live.host, config, kept)
    return live.turn


def turn_for(host: Host, config: RunnableConfig) -> Turn:
    """The turn for a wrapped model or tool, whichever graph calls it, or none."""
    turn = turn_in_channel(config)
    if turn and turn.host.hooks is host.hooks:
        return turn
    invocation, key = _invocation(config), (host, _tool_call_of(host))
    if key not in invocation:
        invocation[key] = Turn(host, config, None)
    return cast("Turn", invocation[key])


def _invocation(config: RunnableConfig) -> dict[Any, Any]:
    """A graph makes its writer anew for each invocation, and drops it at the end."""
    if _READ not in config.get("configurable", {}):
        return {}
    return cast("dict[Any, Any]", vars(runtime_in(config).stream_writer).setdefault(CHANNEL, {}))


def can_resume(config: RunnableConfig) -> bool:
    """Whether the graph that is running has a checkpointer."""
    return config.get("configurable", {}).get(_CHECKPOINTER) is not None


def _keeps_its_state(config: RunnableConfig) -> bool:
    """Whether the graph's state outlasts this invocation. A subgraph's is under its task's id."""
    info = runtime_in(config).execution_info
    return can_resume(config) and not (info and ":" in info.checkpoint_ns.rpartition("|")[0])


def read_channels(config: RunnableConfig, channels: str | list[str]) -> Any:
    """The value of one of the graph's channels or, for a list, a dict of those that have one."""
    return config["configurable"][_READ](channels)


def messages_in(config: RunnableConfig) -> Sequence[Any]:
    """The conversation in the state of the graph that is running."""
    try:
        messages = read_channels(config, "messages")
        return [message for message in messages if isinstance(message, BaseMessage)]
    except (KeyError, TypeError):
        return ()


def runtime_in(config: RunnableConfig) -> GraphRuntime[Any]:
    """What `get_runtime` would give for this config, or an empty one outside a graph."""
    return config.get("configurable", {}).get(_RUNTIME) or GraphRuntime()


def _user_id(config: RunnableConfig) -> str:
    server = runtime_in(config).server_info
    user_id = server.user.identity if server and server.user else _given(config, "user_id")
    return "" if user_id is None else str(user_id)


def _given(config: RunnableConfig, name: str) -> Any:
    """A field of the run's `context`, or else of its `configurable`."""
    context = runtime_in(config).context
    value = context.get(name) if isinstance(context, Mapping) else getattr(context, name, None)
    return config.get("configurable", {}).get(name) if value is None else value


def _documents(store: BaseStore) -> Documents:
    return Documents(
        lambda scope, owner: getattr(store.get((CHANNEL, scope), owner), "value", None),
        lambda scope, owner, document: store.put((CHANNEL, scope), owner, document, index=False),
    )


# The channel


@define
class _Live:
    """Goes from step to step on the channel's value, and into no checkpoint or copy."""

    host: Host | None = None
    turn: Turn | None = None
    effects: list[Effect] | None = None  # What the value says, so that it need not be parsed.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Live, ()


def _sealed(live: _Live) -> SecretStr:
    value = SecretStr(packed(live.effects) if live.effects else _NOTHING)
    vars(value)["live"] = live
    return value


def _live(value: object) -> _Live:
    return getattr(value, "live", None) or _Live()


def _effects(value: SecretStr | str) -> list[Effect]:
    if (effects := _live(value).effects) is not None:
        return effects
    return effects_in(value if isinstance(value, str) else value.get_secret_value())


def _state(value: SecretStr | str) -> Mapping[str, Any]:
    return updated(EMPTY, _effects(value))


class StateChannel(LastValue[Any]):
    """Takes lists of effects, so those of parallel calls add up.

    Streams show every channel, but not the inside of a `SecretStr`. A checkpoint gets the plain
    string, as LangGraph loads only the types on its list, and gives any other back as plain too.
    """

    def __init__(self, host: Host, value: SecretStr | None = None) -> None:
        super().__init__(Any, CHANNEL)
        self.host, self.value = host, _sealed(_Live(host, None, [])) if value is None else value

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        if len(values) == 1 and _live(values[0]).turn and not _effects(self.value):
            [self.value] = values  # There is nothing to add it to.
            return True
        effects = [effect for value in values for effect in _effects(value)]
        state = updated(_state(self.value), effects)
        # A write that was loaded with a checkpoint has no turn, and no turn knows of it.
        turns = {_live(value).turn for value in values}
        turn = turns.pop() if len(turns) == 1 else None
        self.value = _sealed(_Live(self.host, turn, list(map(Set, state, state.values()))))
        return True

    def copy(self) -> Self:
        return type(self)(self.host, self.value)

    def checkpoint(self) -> Any:
        return self.value.get_secret_value()

    def from_checkpoint(self, checkpoint: Any) -> Self:
        effects = effects_in(checkpoint) if isinstance(checkpoint, str) else []
        return type(self)(self.host, _sealed(_Live(self.host, None, effects)))
