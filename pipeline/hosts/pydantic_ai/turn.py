"""One of Pydantic AI's runs as a turn of ours, and what is kept of it for the next."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import (
    DeferredToolResults,
    NativeOutput,
    PromptedOutput,
    RunContext,
    TextOutput,
    ToolOutput,
    UserError,
)
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse

from pipeline import Append, Context, Delete, Hooks, Set, thaw
from pipeline.core.layer import leaves
from pipeline.hosts.pydantic_ai.messages import (
    OURS,
    History,
    is_relayed,
    noted,
    prompt_parts,
    relayed_in,
)
from pipeline.hosts.translation import Holding, HostTurn, latest_question
from pipeline.runtime import AgentSpec, Problem, Run, Runtime, Send, Spelling, Stacks, refuse
from pipeline.stores import Store
from pipeline.values.effects import TURN, Scope, scope_of
from pipeline.values.messages import Message
from pipeline.values.verdicts import Point

PAUSE = "private:pydantic_ai:pause"  # In the session's state, while calls are deferred.
ANSWERED = "private:pydantic_ai:answered"  # In a store, the questions that have had an answer.


class Policy:
    """What `wrap` was given. `asked_for` is its `store=`, as it was written."""

    def __init__(
        self, hooks: Hooks, app: str, store: Store, asked_for: object, inner: Hooks | None = None
    ) -> None:
        agents = {"agent": AgentSpec(inner, more_tools=True)}  # Any run may bring a toolset.
        self.runtime = Runtime(hooks, agents=agents, host="Pydantic AI", points=("model", "tool"))
        self.stacks: Stacks = self.runtime.stacks["agent"]
        self.hooks, self.app, self.store = self.stacks.hooks, app, store
        self.asked_for, self.durable = asked_for, asked_for is not None
        self.judges = any("policy" in layer.roles for layer in leaves(self.hooks.tool))
        layers = [*leaves(self.hooks.model), *leaves(self.hooks.tool)]
        self.has_quota = any(layer.counts_in for layer in layers)
        self.spellings: list[Spelling] = []
        self._around: WeakKeyDictionary[Policy, Policy] = WeakKeyDictionary()

    def around(self, inner: "Policy") -> "Policy":
        """Both, with this one's layers outermost. A layer that is in both runs once."""
        if inner.asked_for not in (None, self.asked_for) or inner.app not in ("default", self.app):
            raise ValueError(
                "An agent was wrapped with a `store` or `app` that the agent round it does not "
                "have, so its quotas would be counted in two places. Give both the same."
            )
        if inner not in self._around:
            both = Policy(self.hooks, self.app, self.store, self.asked_for, inner.hooks)
            both.spellings = self.spellings + inner.spellings
            self._around[inner] = both
        return self._around[inner]


class Caller:
    """The turn on whose behalf any agent that starts now is run."""

    def __init__(self, turn: "AgentTurn") -> None:
        self.turn = turn


caller: ContextVar[Caller | None] = ContextVar("hookstack_pydantic_ai_caller", default=None)


def calling(by: Caller | None) -> Holding:
    """Make any agent that is run inside this caller's delegate. One that a layer runs is none."""
    return Holding(caller, by)


class AgentTurn:
    """One agent's run. A delegate's has a `caller`, whose `host` it shares."""

    host: HostTurn
    ctx: RunContext[Any]

    def __init__(self, policy: Policy, caller: Caller | None, options: Mapping[str, Any]) -> None:
        self.policy, self.caller = policy, caller
        self.deferred: dict[str, Any] = {}  # A note for each call that waits for an answer.
        self.answers = options.get("deferred_tool_results") or DeferredToolResults()
        self.tools_spoke = False  # Whether a tool has had text put in a user's message.
        self.has_refused = False
        self.resumes = options.get("deferred_tool_results") is not None
        self._output_type = options.get("output_type")
        self._is_named = options.get("conversation_id") not in (None, "new")
        self._is_first = not (options.get("message_history") or options.get("conversation"))

    async def begin(self, ctx: RunContext[Any]) -> None:
        """Start the run, or go on with a paused one. It may yet be refused, so a pause stays."""
        self.ctx = ctx
        self.stacks = self.policy.stacks.named((ctx.agent and ctx.agent.name) or "agent")
        self.outputs = [*_outputs(self._output_type or (ctx.agent and ctx.agent.output_type))]
        given = _hook_state(ctx)
        if self.caller:
            self.host = self.caller.turn.host
            if self.resumes:  # Its tool has taken its `DeferredToolRequests`, and answers them.
                self.deferred = self.host.notes.pop(f"deferred:{ctx.conversation_id}", {})
            if given:
                await self.host.run.apply(*(Set(key, value) for key, value in given.items()))
            return
        policy, session = self.policy, ctx.conversation_id or ""
        # Memory would fill up with conversations that nobody has a name for. So their state is in
        # the history alone, unless a quota has to hold for two runs that go on from the same one.
        is_kept = policy.durable or self._is_named or (policy.has_quota and not self._is_first)
        scopes: list[Scope] = ["app", "user", "session"] if is_kept else ["app", "user"]
        unnamed = self._is_first and not (self._is_named or ctx.user_id)

        def begin(state: Mapping[str, Any], saved: Any = None) -> Run:
            return policy.runtime.begin(
                app=policy.app,
                user_id=ctx.user_id or "",
                session_id=session,
                id=session if unnamed else ctx.run_id or "",
                state=state,
                saved=saved,
                services=policy.store,
                scopes=scopes,
            )

        run = begin(given)
        stored = await run.apply()
        copied = {} if policy.durable else self._own(_copy_in(ctx.messages))
        pause = _latest(stored.get(PAUSE), copied.pop(PAUSE, None)) if self.resumes else None
        copied = {key: value for key, value in copied.items() if key not in stored}
        if pause or copied:
            run = begin({**copied, **given}, pause and _trusted(pause["run"]))
            await run.apply()
        self.host = HostTurn(run, pause["notes"] if pause else {})
        self.deferred = self.host.notes.setdefault("deferred:", {})

    def waits(self, note: Mapping[str, Any]) -> bool:
        """Whether a layer has asked about this call."""
        return tuple(note["at"]) in self.host.run.waiting

    async def claim(self, note: Mapping[str, Any]) -> None:
        """With a store, an answer is used once, even by two runs that start together."""
        if self.policy.durable and "asked" in note:
            state = await self.host.run.apply(Append(ANSWERED, note["asked"]))
            if state[ANSWERED].count(note["asked"]) > 1:
                raise UserError(f"Another run has resumed this call of {note['name']} already.")

    def within(self, ctx: RunContext[Any], history: History, send: Send | None = None) -> Context:
        """The context for one call."""
        message = latest_question([one for one in history.messages if not is_relayed(one)])
        if ctx.prompt is not None:
            message = Message.user(*prompt_parts(ctx.prompt))
        return self.host.run.context(
            agent=self.stacks,
            host=ctx,
            deps=ctx.deps,
            send=send,
            message=message,
            delegated=self.caller is not None,
        )

    def history(
        self, ctx: RunContext[Any], messages: Sequence[ModelMessage] | None = None
    ) -> History:
        """The run's messages, or those that were prepared from them for a model."""
        relayed = relayed_in(ctx, self.tools_spoke)
        return History(ctx.messages if messages is None else messages, relayed)

    def refuse(self, point: Point, name: str, message: str) -> None:
        """Refuse what would skip the layers at this point, if there are any."""
        if self.policy.hooks.stacks[point]:
            refuse([Problem(name, message)], self.policy.hooks.waive)

    async def keep(self, ctx: RunContext[Any], response: ModelResponse | None = None) -> None:
        """Save any pause. With no store, copy the session's state onto this run's last message."""
        if self.caller:  # Its caller's call ends after it, and is kept then.
            return
        await self._save_pause(bool(self.deferred))
        if last := response or _last_of_run(ctx):
            self._copy_state(ctx, last)

    async def end(self, ctx: RunContext[Any], is_paused: bool) -> None:
        """As `keep`, for the last time. A tool's own `requires_approval` comes by no other hook."""
        if self.caller:
            if is_paused:
                self.host.notes[f"deferred:{ctx.conversation_id}"] = self.deferred
            return
        has_state = any(key.startswith(TURN) for key in self.host.run.local)
        await self._save_pause(is_paused and (has_state or bool(self.deferred)))
        if last := _last_of_run(ctx):
            self._copy_state(ctx, last)
        elif not self.policy.durable:  # An application may store `new_messages()` alone.
            last = ModelRequest([], run_id=ctx.run_id, conversation_id=ctx.conversation_id)
            self._copy_state(ctx, last)
            ctx.messages.extend([last] if last.metadata else [])

    async def _save_pause(self, is_paused: bool) -> None:
        run = self.host.run
        if is_paused:
            await run.apply(Set(PAUSE, json.dumps({"run": run.saved(), "notes": self.host.notes})))
        elif PAUSE in run.state:
            await run.apply(Delete(PAUSE))

    def _copy_state(self, ctx: RunContext[Any], message: ModelMessage) -> None:
        if not self.policy.durable:
            state = thaw(self._own(self.host.run.state))
            if state != _copy_in(ctx.messages):
                message.metadata = noted(message, state=state)

    def _own(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The keys that belong to the conversation."""
        scopes = ("session",) if self.ctx.user_id else ("session", "user")
        return {
            key: state[key] for key in state if scope_of(key) in scopes and not key.startswith(TURN)
        }


def _outputs(spec: Any) -> Iterator[Any]:
    """The types and functions in an `output_type`."""
    match spec:
        case list() | tuple():
            for one in spec:
                yield from _outputs(one)
        case (
            ToolOutput(output=inner)
            | NativeOutput(outputs=inner)
            | PromptedOutput(outputs=inner)
            | TextOutput(output_function=inner)
        ):
            yield from _outputs(inner)
        case _:
            yield spec


def _hook_state(ctx: RunContext[Any]) -> Mapping[str, Any]:
    state = (ctx.metadata or {}).get("hook_state", {})
    if not isinstance(state, Mapping):
        raise TypeError('"hook_state" takes a dict, as in {"hook_state": {"user:role": "admin"}}.')
    return state


def _last_of_run(ctx: RunContext[Any]) -> ModelMessage | None:
    """An earlier run's messages are the caller's own objects, and must not be changed."""
    return ctx.messages[-1] if ctx.messages and ctx.messages[-1].run_id == ctx.run_id else None


def _copy_in(messages: Sequence[ModelMessage]) -> Mapping[str, Any]:
    """The latest copy of the state in a history."""
    for message in reversed(messages):
        if message.metadata and "state" in message.metadata.get(OURS, ()):
            return message.metadata[OURS]["state"]  # type: ignore[no-any-return]
    return {}


def drop_pause(messages: list[ModelMessage]) -> None:
    """Take a pause that is being resumed out of a history, with all that its delegates said."""
    for at, message in enumerate(messages):
        if PAUSE in (state := _copy_in([message])):  # The key stays, so that a new copy is made.
            messages[at] = replace(message, metadata=noted(message, state={**state, PAUSE: ""}))


def _latest(stored: str | None, copied: str | None) -> Any:
    """The history says which turn is resumed. If memory has that turn, it may know more of it."""
    known, named = (pause and json.loads(pause) for pause in (stored, copied))
    return named if named and not (known and known["run"]["id"] == named["run"]["id"]) else known


def _trusted(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A history must not be able to write a user's or the app's state."""
    state = {key: value for key, value in saved["state"].items() if key.startswith(TURN)}
    return {**saved, "state": state}
