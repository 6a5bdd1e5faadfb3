"""The way in: runs turns of an agent on sessions in a store."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from importlib import import_module
from typing import Any, Self, TypedDict, Unpack

from attrs import frozen
from returns.result import Failure, Success

from pipeline.agents import closing, opening
from pipeline.agents.agent import BaseAgent, as_hooks
from pipeline.agents.journal import transcript
from pipeline.agents.plan import Limits, Plan, build, resolve
from pipeline.agents.turn import Emit, Turn
from pipeline.core.blocking import run_blocking
from pipeline.core.channel import Channel
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Outcome
from pipeline.runtime.services import CredentialStore
from pipeline.runtime.streams import events
from pipeline.stores import Store, open_store
from pipeline.stores.memory import MemoryCredentials
from pipeline.values.display import Drawn
from pipeline.values.effects import Set, visible
from pipeline.values.events import Event
from pipeline.values.failures import HookError, StoreError, amended
from pipeline.values.messages import Message
from pipeline.values.pauses import Decision, Pending, Provide
from pipeline.values.payloads import Reply

DEFAULT = "default"
Decisions = Mapping[str, Decision | Provide]


@frozen
class Session(Drawn):
    """A session as it stands. In a turn that is paused or under way, some calls have no result."""

    messages: tuple[Message, ...]
    state: Mapping[str, Any]
    pending: tuple[Pending, ...]


class TurnOptions(TypedDict, total=False):
    """The keywords of every way to run or resume a turn. `Runner.run` explains them."""

    user_id: str
    session_id: str
    state: Mapping[str, Any] | None
    deps: Any
    trace: bool


class RunOptions(TurnOptions, total=False):
    """Those of a new turn."""

    history: Sequence[Message]


class Runner(Drawn):
    """Runs an agent. Its `hooks` are outermost, and reach every agent that takes part.

    `store` is a store or a URL, and in memory by default. `app` keeps one tenant's sessions,
    caches and limits from another's. The two caps are per run.
    """

    def __init__(
        self,
        agent: BaseAgent,
        *,
        hooks: Hooks | None = None,
        store: Store | str | None = None,
        app: str = DEFAULT,
        credentials: CredentialStore | None = None,
        max_model_calls: int = 50,
        max_handoffs: int = 10,
    ) -> None:
        if not isinstance(agent, BaseAgent):
            raise TypeError(f"A Runner takes an Agent or a workflow, not a {type(agent).__name__}.")
        if max_model_calls < 1 or max_handoffs < 0:
            raise ValueError("max_model_calls must be 1 or more, and max_handoffs 0 or more.")
        self._hooks = as_hooks(hooks)
        self._plan = build(*resolve(agent, self._hooks), Limits(max_model_calls, max_handoffs))
        self._traced: list[Plan] = []  # Composed on first use, so tracing costs nothing when off.
        self._app = opening.session_key(app, DEFAULT, DEFAULT).app
        self._store = open_store(store)
        self._credentials = credentials or MemoryCredentials()

    def __repr__(self) -> str:
        return f"Runner({self._plan.agents[self._plan.root]!r}, app={self._app!r})"

    def with_app(self, app: str) -> Self:
        """A view for another tenant, which shares this runner's stacks and connections."""
        view = copy(self)
        view._app = opening.session_key(app, DEFAULT, DEFAULT).app
        return view

    async def run(self, message: Message | str, **options: Unpack[RunOptions]) -> Outcome[Reply]:
        """Run one turn. A refusal or a pause is a `Reply` too; see its `status`.

        Args:
            message: What the user says.
            user_id: Whose session, `user:` state and cache entries these are. "default" if omitted.
            session_id: Which of that user's conversations to go on with. "default" if omitted.
            state: Values to set before any layer runs.
            deps: Any object of yours, for `ctx.deps`.
            history: The first messages of a new session.
            trace: Whether to record every layer call, in `reply.trace` or `failure.trace`.
        """
        return await self._take(message, None, None, **options)

    def run_sync(self, message: Message | str, **options: Unpack[RunOptions]) -> Outcome[Reply]:
        """`run`, blocking. It works in a notebook too."""
        return run_blocking(self.run(message, **options))

    def stream(
        self, message: Message | str, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event, None]:
        """`run`, as events that end with `Done`. Closing the iterator cancels the run."""
        return events(lambda emit: self._take(message, None, emit, **options))

    async def resume(self, decisions: Decisions, **options: Unpack[TurnOptions]) -> Outcome[Reply]:
        """Go on with a paused turn. `decisions` has an answer for any or all `Pending.id`s."""
        return await self._take("", {**decisions}, None, **options)

    def resume_sync(self, decisions: Decisions, **options: Unpack[TurnOptions]) -> Outcome[Reply]:
        """`resume`, blocking."""
        return run_blocking(self.resume(decisions, **options))

    def resume_stream(
        self, decisions: Decisions, **options: Unpack[TurnOptions]
    ) -> AsyncGenerator[Event, None]:
        """`resume`, as events."""
        return events(lambda emit: self._take("", {**decisions}, emit, **options))

    async def _take(
        self,
        given: Message | str,
        decisions: Decisions | None,
        emit: Emit | None,
        *,
        user_id: str = DEFAULT,
        session_id: str = DEFAULT,
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
        history: Sequence[Message] = (),
        trace: bool = False,
        **unknown: object,
    ) -> Outcome[Reply]:
        if unknown:
            known = ", ".join(RunOptions.__annotations__)
            raise TypeError(f"A run has no option {next(iter(unknown))!r}. It takes {known}.")
        key = opening.session_key(self._app, user_id, session_id)
        try:
            message = opening.user_message(given) if decisions is None else None
            effects = [Set(*item) for item in state.items()] if state else None
            lease = await self._store.lease(key)
        except HookError as failure:
            return Failure(failure)
        turn = Turn(key, self._store, lease.stored.state, deps)
        try:
            turn.lease, turn.credentials = lease, self._credentials
            turn.plan = self._traced_plan() if trace else self._plan
            turn.agents = turn.plan.agents
            if emit:
                turn.emit, turn.channel = emit, Channel(emit)
            if message is None:
                message = await opening.resume(turn, decisions or {})
            else:
                await opening.begin(turn, history)
            if effects:
                await turn.apply(effects)
            result = await (
                _tracing().traced(turn, _play, message) if trace else _play(turn, message)
            )
        except HookError as failure:
            result = Failure(failure)
        finally:
            await lease.release()
        if type(result) is Failure:
            return Failure(amended(result.failure(), usage=turn.usage))
        return result

    def _traced_plan(self) -> Plan:
        if not self._traced:
            plan = self._plan
            self._traced.append(build(plan.agents, plan.hooks, plan.limits, _tracing().compose))
        return self._traced[0]

    async def session(self, *, user_id: str = DEFAULT, session_id: str = DEFAULT) -> Session:
        """A session's messages, state and pending calls. One that does not exist is empty."""
        stored = await self._store.load(opening.session_key(self._app, user_id, session_id))
        current = transcript({step.path: step for step in stored.journal}, unfinished=None)
        pending = tuple(stored.pause.waiting.values()) if stored.pause else ()
        return Session(stored.messages + current, visible(stored.state), pending)

    async def sessions(self, *, user_id: str = DEFAULT) -> list[str]:
        """The ids of a user's sessions, sorted."""
        return await self._store.sessions(*opening.session_key(self._app, user_id, DEFAULT)[:2])

    async def pending(self) -> list[Pending]:
        """What waits for a person, in every session of this app, the oldest first."""
        return await self._store.pending(self._app)

    async def delete_session(self, *, user_id: str = DEFAULT, session_id: str) -> None:
        """Remove a session with its state, artifacts and memory."""
        await self._store.delete_session(opening.session_key(self._app, user_id, session_id))

    async def delete_user(self, *, user_id: str) -> None:
        """Remove a user's sessions, state, artifacts, memory and credentials."""
        app, user_id, _ = opening.session_key(self._app, user_id, DEFAULT)
        await self._store.delete_user(app, user_id)
        await self._credentials.delete_user(app, user_id)

    async def aclose(self) -> None:
        """Close the store's connections. It is optional: an open runner never blocks exit."""
        await self._store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def _play(turn: Turn, message: Message) -> Outcome[Reply]:
    ctx = Context(turn, turn.state, turn.first_agent, (), turn.channel)
    try:
        result = await turn.plan.run(ctx, message)
    except BaseException as stop:
        # If this write fails or cannot be awaited, the next run settles the journal instead.
        if not isinstance(stop, GeneratorExit):
            with suppress(StoreError):
                await closing.abandon(turn)
        raise
    try:
        if type(result) is Success:
            return await closing.replied(turn, result)
        return await closing.stopped(turn, ctx, message, result)
    except HookError as failure:
        return Failure(failure)


def _tracing() -> Any:
    return import_module("pipeline.explore.recorder")
