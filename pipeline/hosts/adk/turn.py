"""One of ADK's invocations as one run of ours, and what has to be added to its events."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

from attrs import frozen
from google.adk.agents.context import Context as AdkContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event
from google.adk.flows.llm_flows.functions import generate_request_confirmation_event
from google.adk.sessions import InMemorySessionService, Session
from google.genai import types

from pipeline import Conflict, Context, Hooks, Message, Tool
from pipeline.hosts.adk import confirmations
from pipeline.hosts.adk.confirmations import Question, call_of
from pipeline.hosts.adk.nested import Nested, loaded
from pipeline.hosts.adk.state import SessionState
from pipeline.hosts.translation import ByIdentity, Holding, HostTurn
from pipeline.runtime import Runtime, Send, Spelling, Stacks
from pipeline.stores import SessionKey, Store
from pipeline.values.frozen import EMPTY
from pipeline.values.pauses import Path

SAVED = "hookstack"  # In an event's `custom_metadata`: what a paused turn needs to go on.
_NESTED = "nested"


@frozen(eq=False, slots=False)
class Hooked:
    """What `wrap` gave one agent."""

    runtime: Runtime
    stacks: Stacks
    store: Store | None
    spelling: Spelling

    @property
    def hooks(self) -> Hooks:
        """All its layers."""
        return self.stacks.hooks

    @cached_property
    def for_many_workers(self) -> Runtime:
        """Raises if a quota would count in state that ADK lets two processes overwrite."""
        host = "ADK with a session service that several processes may share"
        return Runtime(self.hooks, host=host, scopes=["session"])


class Asked(NamedTuple):
    """An agent's last model call: the conversation with its answer, and the tools on offer."""

    messages: tuple[Message, ...]
    tools: Mapping[str, Tool]


class Call(NamedTuple):
    """A model or tool call that is under way."""

    turn: "AdkTurn"
    hooked: Hooked
    adk: AdkContext
    nested: Nested | None  # The `AgentTool` that it is in.


current: ContextVar[Call | None] = ContextVar("hookstack_adk_call", default=None)
_turns = ByIdentity[dict[Any, "AdkTurn"]]()
_answering: dict[SessionKey, "AdkTurn"] = {}  # The turn that is making a session's decided calls.


def turn_of(invocation: InvocationContext | AdkContext, hooked: Hooked) -> "AdkTurn":
    """The turn that this context belongs to. Inside an `AgentTool`, that is the caller's."""
    if (call := current.get()) and call.nested:
        return call.turn
    known = _turns.keep(invocation.session, dict)
    if invocation.invocation_id not in known:
        known.clear()  # A session service may hand out the same object again.
        whole = (
            invocation.get_invocation_context()
            if isinstance(invocation, AdkContext)
            else invocation
        )
        known[invocation.invocation_id] = AdkTurn(whole, hooked)
    return known[invocation.invocation_id]


def turn_holding(event: Event) -> "AdkTurn | None":
    """The latest turn whose session has this event."""
    turns = [turn for known in _turns.values() for turn in known.values()]
    holding = (turn for turn in reversed(turns) if any(own.id == event.id for own in turn.events))
    return next(holding, None)


def nested_note(at: Path) -> str:
    """The name of the note that has the events of the `AgentTool` which waits at this place."""
    return ":".join(map(str, (_NESTED, *at)))


def under_way() -> Call:
    """The call that the code which asks is part of."""
    call = current.get()
    if call is None:
        raise RuntimeError("On ADK, `ctx` works only while its call is under way.")
    return call


class AdkTurn:
    """It is kept for as long as ADK's session object lives, and so must not keep that alive.

    A run may, through its layers' contexts. So while no agent is running, only its JSON is held.
    """

    def __init__(self, invocation: InvocationContext, hooked: Hooked) -> None:
        self.id, self.events = invocation.invocation_id, invocation.session.events
        self.first = hooked
        self.state = SessionState(invocation, hooked.store, lambda: under_way().adk)
        self.asked: dict[tuple[str, str], Asked] = {}  # By session and agent.
        # By session and call: the event that made it, and the questions from inside it.
        self.asking_again: dict[tuple[str, str | None], Event] = {}
        self.passing_on: dict[tuple[str, str | None], list[Question]] = {}
        self._agent, self._artifacts = invocation.agent, invocation.artifact_service
        self._saved = self._saved_by_a_pause()
        self._resumed = bool(self._saved)
        self._running, self._author = 0, ""
        self._claimed: set[str | None] = set()  # The decided calls that have no stored result yet.

    def _saved_by_a_pause(self) -> Mapping[str, Any]:
        for event in reversed(self.events):
            metadata = event.custom_metadata or {}
            if event.invocation_id == self.id and SAVED in metadata:
                return metadata[SAVED]  # type: ignore[no-any-return]
        return {}

    @cached_property
    def host(self) -> HostTurn:
        """The run."""
        session = self.state.session
        run = self.first.runtime.begin(
            app=session.app_name,
            user_id=session.user_id,
            session_id=session.id,
            id=self.id,
            services=self.state,
            scopes=("app", "user", "session", "temp"),
            stored=EMPTY,  # It is read before each call.
            saved=self._saved.get("run"),
        )
        return HostTurn(run, dict(self._saved.get("notes", {})))

    def _as_json(self) -> dict[str, Any]:
        return {"run": self.host.run.saved(), "notes": dict(self.host.notes)}

    def invocation(self) -> InvocationContext:
        """A context for a call that ADK makes with none."""
        return InvocationContext(
            invocation_id=self.id,
            agent=self._agent,
            session=self.state.session,
            session_service=self.state.service,
            artifact_service=self._artifacts,
        )

    def _nested_waiting(self) -> dict[str, list[str]]:
        """The notes of the `AgentTool`s that wait."""
        notes = self.host.notes
        return {name: notes[name] for name in notes if name.startswith(_NESTED) and notes[name]}

    def is_waiting(self, session: Session, agent_name: str) -> bool:
        """Whether a person has yet to decide one of this agent's calls, or one inside it."""
        waiting, nested = self.host.run.waiting, self._nested_waiting()
        if not (waiting or nested):
            return False
        ids = {path[0] for path in waiting} | {name.split(":")[1] for name in nested}
        events = reversed(session.events)
        return any(event.id in ids and event.author == agent_name for event in events)

    async def claim(self, call_id: str) -> None:
        """ADK lets two messages run at once, so a double click would make a decided call twice."""

        def results(events: list[Event]) -> int:
            return sum(one.id == call_id for own in events for one in own.get_function_responses())

        if _answering.setdefault(self.host.run.key, self) is self:
            self._claimed.add(call_id)
            if results((await self.state.stored()).events) <= results(self.events):
                return
        raise Conflict(
            "Another answer in this session is being acted on, so nothing was run for this one. "
            "If it is about another call, send it again when that run has ended."
        )

    def _release(self, call_ids: Iterable[str | None]) -> None:
        if self._claimed:
            self._claimed = self._claimed.difference(call_ids)
            if not self._claimed:
                del _answering[self.host.run.key]

    def calling(self, hooked: Hooked, adk: AdkContext, nested: Nested | None = None) -> Holding:
        """Make this the call that state, artifacts and side calls belong to."""
        outer = current.get()
        return Holding(current, Call(self, hooked, adk, nested or (outer and outer.nested)))

    async def within(
        self, message: Message | None, send: Send | None = None, aside: bool = False
    ) -> Context:
        """The context for the call under way, with the state as ADK's own code has left it."""
        _, hooked, adk, _ = under_way()
        run = self.host.run
        if self.state.session.state or run.state or self.first.store:
            await run.apply()
        return run.context(
            agent=hooked.stacks.named(adk.agent_name),
            host=adk,
            deps=adk,
            send=send,
            message=message,
            delegated=aside or not self.owns(adk),
        )

    def owns(self, context: AdkContext | InvocationContext) -> bool:
        """Whether it is in the turn's own session, and not an `AgentTool`'s."""
        return self.state.session is context.session

    async def relay(
        self,
        events: AsyncGenerator[Event, None],
        invocation: InvocationContext,
        agent: Any,
        hooked: Hooked,
    ) -> AsyncGenerator[Event, None]:
        """An agent's events, with the layers' writes and pauses on them."""
        if hooked.store is None and not isinstance(self.state.service, InMemorySessionService):
            hooked.for_many_workers  # noqa: B018
        if (refusal := self.host.refusal) is not None:  # Its instruction may need what was refused.
            events = _only(
                Event(
                    invocation_id=invocation.invocation_id,
                    author=agent.name,
                    branch=invocation.branch,
                    **self.refusing(agent, refusal),
                )
            )
        is_own = self.owns(invocation)
        if is_own:
            self._author = agent.name  # ADK gives the next message to the author of the last event.
        elif (nested := under_way().nested) and not nested.session:
            nested.session = invocation.session
        if self._resumed or _is_answered(invocation.session):
            events = self._resuming(events, invocation, agent)
        self._running += 1
        try:
            async with aclosing(events):
                async for event in events:
                    self._pass_on(event, invocation.session)
                    if event.partial or not is_own:
                        yield event
                        continue
                    self._mark(event, agent)
                    if self.state.is_due:
                        with self.state.storing(event):
                            yield event
                    else:
                        yield event
                    if self._claimed:
                        self._release(one.id for one in event.get_function_responses())
        finally:
            self._running -= 1
            await self.rest()

    async def _resuming(
        self, events: AsyncGenerator[Event, None], invocation: InvocationContext, agent: Any
    ) -> AsyncGenerator[Event, None]:
        """ADK asks only once about a call, and takes an agent that asks nothing to be done."""
        session, has_asked = invocation.session, False
        async with aclosing(events):
            if self._resumed:
                for saved in self._nested_waiting().values():
                    confirmations.forget_unused(session.events, loaded(saved))
                confirmations.take_answers(session.events, self.host.run.waiting.values())
            async for event in events:
                if not (event.actions.end_of_agent and self.is_waiting(session, agent.name)):
                    yield event
                has_asked |= bool(event.long_running_tool_ids)
                for asking in self._asking_again(event, invocation, agent):
                    has_asked = True
                    yield asking
        # Asking again holds a workflow back. Outside a resumable app, ADK runs one agent alone, and
        # the answers for any other would be lost.
        own = {agent.name} if agent.parent_agent and not has_asked else set()
        others = set() if invocation.is_resumable else confirmations.answered(session.events)
        for name in own | (others - {agent.name}):
            if self.is_waiting(session, name):
                yield confirmations.asking_again(session.events, name)

    async def rest(self) -> None:
        """Once no agent is running, store the writes that no event carried, as after an error."""
        if self._running:
            return
        self._release(self._claimed)
        saved = self._as_json()
        has_moved = self._nested_waiting() and saved != self._saved
        self._saved = saved
        del self.host
        if has_moved or self.state.is_due:
            event = Event(invocation_id=self.id, author=self._author)
            event.custom_metadata = {SAVED: saved} if has_moved else None
            await self.state.store(event)

    def refusing(self, agent: Any, refusal: str) -> dict[str, Any]:
        """The fields of a response that refuses. ADK would parse any text by an `output_schema`."""
        if agent.output_schema:
            return {"error_code": "SAFETY", "error_message": refusal}
        content = types.Content(role="model", parts=[types.Part(text=refusal)])
        return {"content": content, "finish_reason": types.FinishReason.SAFETY}

    def _mark(self, event: Event, agent: Any) -> None:
        host, actions = self.host, event.actions
        is_refusal = event.finish_reason == "SAFETY" or event.error_code
        if host.refusal is not None and event.author == agent.name and is_refusal:
            actions.state_delta.pop(agent.output_key, None)
            actions.escalate = True  # Or a `LoopAgent` would ask for ever.
            if host.forgettable:
                actions.rewind_before_invocation_id = event.invocation_id
        pauses = event.long_running_tool_ids or actions.requested_tool_confirmations
        if host.run.waiting or self._resumed or (pauses and host.run.local):
            self._saved = self._as_json()
            event.custom_metadata = {**(event.custom_metadata or {}), SAVED: self._saved}

    def _pass_on(self, event: Event, session: Session) -> None:
        """Put the new questions from inside an `AgentTool` in place of the one about its call."""
        if not (self.passing_on and (asked := confirmations.open_questions([event]))):
            return
        known, questions = confirmations.open_questions(session.events), []
        for outer in asked.values():
            inner = self.passing_on.pop((session.id, call_of(outer).get("id")), None)
            new = [
                confirmations.passed_on(one, outer) for one in inner or () if one.id not in known
            ]
            questions += new if inner else [outer]
        made = confirmations.asking(event, questions)
        event.content, event.long_running_tool_ids = made.content, made.long_running_tool_ids

    def _asking_again(
        self, event: Event, invocation: InvocationContext, agent: Any
    ) -> Iterator[Event]:
        session = invocation.session
        asked = event.actions.requested_tool_confirmations if event.author == agent.name else ()
        made = [self.asking_again.pop((session.id, id), None) for id in asked]
        for calling in {calling.id: calling for calling in made if calling}.values():
            own = invocation.model_copy(update={"agent": agent})
            if asking := generate_request_confirmation_event(own, calling, event):
                self._pass_on(asking, session)
                if asking.long_running_tool_ids:
                    yield asking


def _is_answered(session: Session) -> bool:
    """Whether the client's last message has an answer, and so goes on with an earlier run."""
    events = session.events
    return bool(events and events[confirmations.last_message(events)].get_function_responses())


async def _only(event: Event) -> AsyncGenerator[Event, None]:
    yield event
