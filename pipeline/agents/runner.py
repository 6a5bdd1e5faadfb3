"""The way in: runs turns of an agent on sessions in a store."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from typing import Any, Self, TypedDict, Unpack

from returns.result import Failure

from pipeline.agents.agent import BaseAgent
from pipeline.agents.inputs import checked_id, user_message
from pipeline.agents.plan import plan_for
from pipeline.agents.session import Session, Sitting, session_of, unexpired
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Outcome
from pipeline.runtime import Emit, events, run_blocking
from pipeline.runtime.pauses import Decisions
from pipeline.runtime.runtime import as_hooks
from pipeline.runtime.services import CredentialStore, Ownerless, credentials_key, ownerless
from pipeline.stores import Store, open_store
from pipeline.stores.base import Lease, Stored
from pipeline.stores.memory import MemoryCredentials, MemoryStore
from pipeline.values import clock
from pipeline.values.display import Drawn
from pipeline.values.events import Event
from pipeline.values.failures import HookError, InvalidInput, StoreError
from pipeline.values.ids import new_id
from pipeline.values.messages import Message
from pipeline.values.pauses import Pending
from pipeline.values.payloads import Reply
from pipeline.values.storage import SessionKey

DEFAULT = "default"


class TurnOptions(TypedDict, total=False):
    """The keywords of every way to run or resume a turn. `Runner.run` explains them."""

    user_id: str | None
    session_id: str | None
    state: Mapping[str, Any] | None
    deps: Any
    trace: bool


class RunOptions(TurnOptions, total=False):
    """Those of a new turn."""

    history: Sequence[Message]


_OPTIONS = frozenset(RunOptions.__annotations__)


class Runner(Drawn):
    """Runs an agent. Its `hooks` are outermost, and reach every agent that takes part.

    `store` is a store or a URL, and in memory by default. `app` keeps one tenant's sessions,
    caches and limits from another's. The two caps count a whole turn, across its pauses. With
    `keep_refused`, refused turns are stored apart from the history, for `backtest`.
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
        keep_refused: bool = False,
    ) -> None:
        if not isinstance(agent, BaseAgent):
            raise TypeError(f"A Runner takes an Agent or a workflow, not a {type(agent).__name__}.")
        if max_model_calls < 1 or max_handoffs < 0:
            raise ValueError("max_model_calls must be 1 or more, and max_handoffs 0 or more.")
        self.plan = plan_for(agent, as_hooks(hooks), max_model_calls, max_handoffs)
        self.agent, self.hooks = agent, self.plan.runtime.hooks
        self.app, self.store = checked_id("app", app or ""), open_store(store)
        self._credentials = credentials or MemoryCredentials()
        self._keep_refused = keep_refused
        self._ownerless = Ownerless(self.store)
        self._may_hold_former = not isinstance(self.store, MemoryStore)

    def __repr__(self) -> str:
        return f"Runner({self.agent!r}, app={self.app!r})"

    def with_app(self, app: str) -> Self:
        """A view for another tenant, which shares this runner's stacks and connections."""
        view = copy(self)
        view.app = checked_id("app", app or "")
        return view

    async def run(self, message: Message | str, **options: Unpack[RunOptions]) -> Outcome[Reply]:
        """Run one turn. A refusal or a pause is a `Reply` too; see its `status`.

        With neither id, the run is a conversation of its own, kept only while it is paused.

        Args:
            message: What the user says.
            user_id: Whose `user:` state, credentials and cache entries these are. If it is left
                out, they are the session's.
            session_id: Which conversation to go on with. For a user, "default" if left out.
            state: Values to set before any layer runs.
            deps: Any object of yours, for `ctx.deps`.
            history: The first messages of a new session.
            trace: Whether to record every layer call, in `reply.trace` or `failure.trace`.
        """
        return await self._take(message, None, None, options)

    def run_sync(self, message: Message | str, **options: Unpack[RunOptions]) -> Outcome[Reply]:
        """`run`, blocking. It works in a notebook too."""
        return run_blocking(self.run(message, **options))

    def stream(
        self, message: Message | str, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event, None]:
        """`run`, as events that end with `Done`. Closing the iterator cancels the run."""
        return events(lambda emit: self._take(message, None, emit, options))

    async def resume(self, decisions: Decisions, **options: Unpack[TurnOptions]) -> Outcome[Reply]:
        """Go on with a paused turn. `decisions` has an answer for any or all `Pending.id`s.

        The ids find the session. A `user_id` or `session_id`, if you give one, must be its own.
        """
        return await self._take("", {**decisions}, None, options)

    def resume_sync(self, decisions: Decisions, **options: Unpack[TurnOptions]) -> Outcome[Reply]:
        """`resume`, blocking."""
        return run_blocking(self.resume(decisions, **options))

    def resume_stream(
        self, decisions: Decisions, **options: Unpack[TurnOptions]
    ) -> AsyncGenerator[Event, None]:
        """`resume`, as events."""
        return events(lambda emit: self._take("", {**decisions}, emit, options))

    async def _take(
        self,
        given: Message | str,
        decisions: Decisions | None,
        emit: Emit | None,
        options: Mapping[str, Any],
    ) -> Outcome[Reply]:
        if not _OPTIONS.issuperset(options):
            unknown, known = min(options.keys() - _OPTIONS), ", ".join(RunOptions.__annotations__)
            raise TypeError(f"A run has no option {unknown!r}. It takes {known}.")
        user_id, session_id = options.get("user_id"), options.get("session_id")
        state = options.get("state")
        id, saved, run, recorder = new_id(), None, None, None
        try:
            if decisions is None:
                message, key = user_message(given), self._key(user_id, session_id, id)
                user = user_id or ""
            else:
                key = await self._paused_key(decisions, user_id or None, session_id or None)
            lease = await self.store.lease(key, durable=key.session_id != id)
            if self._may_hold_former and session_id and not (key.user_id or _exists(lease.stored)):
                key, lease = await self._or_former(key, lease)
        except HookError as failure:
            return Failure(failure)
        sitting = Sitting(self.plan, lease, self._keep_refused)
        if options.get("trace"):
            from pipeline.tracing.recorder import Recorder

            recorder = Recorder()
        try:
            if decisions is not None:
                saved, pause = sitting.saved(), lease.stored.pause
                assert pause is not None
                message, user = pause.message, next(iter(pause.waiting.values())).user_id
                state = {**saved["temp_outputs"], **(state or {})}
            services = self.store if user else self._ownerless
            run = self.plan.runtime.begin(
                app=self.app,
                user_id=user,
                session_id=key.session_id,
                id=id,
                state=state,
                deps=options.get("deps"),
                send=emit,
                services=services if user == key.user_id else Ownerless(self.store, key.user_id),
                stored=lease.stored.state,
                credentials=self._credentials,
                saved=saved and saved["run"],
                decisions=decisions,
                watcher=recorder,
            )
            history = options.get("history", ())
            turn = sitting.resume(run, emit, saved) if saved else sitting.begin(run, emit, history)
            result = await sitting.play(turn, message)
        except HookError as failure:
            result = Failure(failure)
        finally:
            over = run is not None and run.anonymous and not sitting.paused
            await lease.release(delete=over)
            if over:
                with suppress(StoreError):  # The turn has ended, whatever becomes of this.
                    await self._forget_secrets(key)
        if run and type(result) is Failure:
            result = Failure(result.failure().replace(usage=run.usage))
        return recorder.attached(result, run) if recorder and run else result

    def _key(self, user_id: str | None, session_id: str | None, otherwise: str = "") -> SessionKey:
        user, session = checked_id("user_id", user_id), checked_id("session_id", session_id)
        if not (user or session or otherwise):
            raise ValueError(
                "Give a `user_id` or a `session_id`. A run with neither keeps nothing."
            )
        return SessionKey(self.app, user, session or (DEFAULT if user else otherwise))

    async def _located(self, key: SessionKey) -> SessionKey:
        """Where a session is. 0.1.0 filed those with no user under "default", where they stay."""
        former = key._replace(user_id=DEFAULT)
        if key.user_id or not (self._may_hold_former and _exists(await self.store.load(former))):
            return key
        return key if _exists(await self.store.load(key)) else former

    async def _or_former(self, key: SessionKey, lease: Lease) -> tuple[SessionKey, Lease]:
        """The lease on a new session with no user, unless that session is one from 0.1.0."""
        try:
            located = await self._located(key)
        except BaseException:
            await lease.release()
            raise
        if located == key:
            return key, lease
        await lease.release()
        return located, await self.store.lease(located)

    async def _paused_key(
        self, decisions: Decisions, user_id: str | None, session_id: str | None
    ) -> SessionKey:
        if decisions and not (user_id and session_id):
            found = await self.store.find_pending(self.app, next(iter(decisions)))
            if (
                found
                and user_id in (None, found.user_id)
                and session_id in (None, found.session_id)
            ):
                return found
        if not (user_id or session_id):
            raise InvalidInput(
                "Nothing is pending under that id. It was decided already, or declined by a newer "
                "message, or it belongs to another app."
            )
        return self._key(user_id, session_id)

    # Looking after sessions

    async def session(
        self, *, user_id: str | None = None, session_id: str | None = None
    ) -> Session:
        """A session's messages, state and pending calls. One that does not exist is empty."""
        key = await self._located(self._key(user_id or None, session_id))
        stored = await self.store.load(key)
        if not user_id:
            stored = stored._replace(state=ownerless(stored.state))
        return session_of(stored, user_id or "", key.session_id)

    async def sessions(self, *, user_id: str | None = None) -> list[str]:
        """The ids of a user's sessions, sorted. With no user, also those of "default"."""
        owners = [checked_id("user_id", user_id)] if user_id is not None else ["", DEFAULT]
        return sorted({id for it in owners for id in await self.store.sessions(self.app, it)})

    async def all_sessions(
        self, *, since: datetime | float | None = None
    ) -> AsyncIterator[Session]:
        """Every user's sessions, or those last used at or after `since`, a few at a time."""
        seconds = since.timestamp() if isinstance(since, datetime) else since
        if not isinstance(seconds, int | float | None):
            raise TypeError("`since` must be a datetime, or a number of seconds since the epoch.")
        async for key, stored in self.store.all_sessions(self.app, seconds):
            yield session_of(stored, key.user_id, key.session_id)

    async def pending(self) -> list[Pending]:
        """What waits for a person, in every session of this app, the oldest first."""
        return unexpired(await self.store.pending(self.app))

    async def delete_session(self, *, user_id: str | None = None, session_id: str) -> None:
        """Remove a session with its state, artifacts and memory."""
        key = await self._located(self._key(user_id or None, session_id or ""))
        await self.store.delete_session(key)
        await self._forget_secrets(key)

    async def _forget_secrets(self, key: SessionKey) -> None:
        if key.user_id in ("", DEFAULT):
            await self._credentials.delete_user(*credentials_key(key._replace(user_id="")))

    async def delete_user(self, *, user_id: str) -> None:
        """Remove a user's sessions, state, artifacts, credentials, cache entries and counts."""
        user_id = checked_id("user_id", user_id or "")
        await self.store.delete_user(self.app, user_id)
        await self._credentials.delete_user(self.app, user_id)
        await self.plan.runtime.forget(self.app, user_id)

    async def export_user(self, *, user_id: str) -> dict[str, Any]:
        """All that is kept about a user, but for their credentials, as JSON data."""
        user_id = checked_id("user_id", user_id or "")
        stored = await self.store.export_user(self.app, user_id)
        layers = await self.plan.runtime.export(self.app, user_id)
        return {"app": self.app, "user_id": user_id, **stored, "layers": layers}

    async def prune(self, *, older_than: float) -> int:
        """Remove the sessions that were last used over that many seconds ago, and count them.

        `user:` and `app:` state stays, and so does any session that a run has just now.
        """
        if isinstance(older_than, bool) or not (
            isinstance(older_than, int | float) and older_than >= 0
        ):
            raise ValueError("`older_than` must be a number of seconds, 0 or more.")
        count = 0
        async for keys in self.store.prune(self.app, clock.now() - older_than):
            count += len(keys)
            for key in keys:
                await self._forget_secrets(key)
        return count

    async def aclose(self) -> None:
        """Close the store and any toolsets. It is optional: an open runner never blocks exit."""
        for bound in self.plan.bound.values():
            for toolset in bound.toolsets:
                await toolset.aclose()
        await self.store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _exists(stored: Stored) -> bool:
    return bool(stored.messages or stored.journal or stored.pause)
