"""One of ADK's invocations as one run of ours, and what has to be added to its events."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

from attrs import frozen
from google.adk.agents.context import Context as AdkContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event
from google.adk.flows.llm_flows.functions import generate_request_confirmation_event
from google.adk.sessions import InMemorySessionService
from google.genai import types

from pipeline import Context, Hooks, Message, Tool
from pipeline.hosts.adk.state import SessionState
from pipeline.hosts.spelling import Spelling
from pipeline.hosts.translation import ByIdentity, HostTurn
from pipeline.runtime import Runtime, Send, Stacks
from pipeline.stores import Store

SAVED = "hookstack"  # In an event's `custom_metadata`: what a paused turn needs to go on.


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
    delegates: bool = False  # It is an `AgentTool`, whose agent gets a session that is thrown away.


current: ContextVar[Call | None] = ContextVar("hookstack_adk_call", default=None)
_turns = ByIdentity[dict[Any, "AdkTurn"]]()


def turn_of(invocation: InvocationContext | AdkContext, hooked: Hooked) -> "AdkTurn":
    """The turn that this context belongs to. Inside an `AgentTool`, that is the caller's."""
    if (call := current.get()) and call.delegates:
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
        self.id, self.events, self.first = (
            invocation.invocation_id,
            invocation.session.events,
            hooked,
        )
        self.state = SessionState(invocation, hooked.store, lambda: under_way().adk)
        self.asked: dict[str, Asked] = {}
        self.asking_again: dict[str, Event] = {}  # By call id, the event that made the call.
        self._agent, self._artifacts = invocation.agent, invocation.artifact_service
        self._saved = self._saved_by_a_pause()
        self._resumed = bool(self._saved)
        self._running, self._author = 0, ""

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

    def is_waiting(self, agent_name: str) -> bool:
        """Whether a person has yet to decide one of this agent's calls."""
        return any(pending.agent_name == agent_name for pending in self.host.run.waiting.values())

    @contextmanager
    def calling(self, hooked: Hooked, adk: AdkContext, delegates: bool = False) -> Iterator[None]:
        """Make this the call that state, artifacts and side calls belong to."""
        outer = current.get()
        token = current.set(Call(self, hooked, adk, delegates or bool(outer and outer.delegates)))
        try:
            yield
        finally:
            current.reset(token)

    async def within(
        self, message: Message | None, send: Send | None = None, aside: bool = False
    ) -> Context:
        """The context for the call under way, with the state as ADK's own code has left it."""
        _, hooked, adk, _ = under_way()
        stacks, name = hooked.stacks, adk.agent_name
        await self.host.run.apply()
        return self.host.run.context(
            agent=stacks if stacks.name == name else stacks.named(name),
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
        about = {
            "invocation_id": invocation.invocation_id,
            "author": agent.name,
            "branch": invocation.branch,
        }
        if (refusal := self.host.refusal) is not None:  # Its instruction may need what was refused.
            events = _only(Event.model_validate(about | self.refusing(agent, refusal)))
        self._running += 1
        if self.owns(invocation):
            self._author = agent.name  # ADK gives the next message to the author of the last event.
        try:
            async with aclosing(events):
                async for event in events:
                    if event.partial or not self.owns(invocation):
                        yield event
                        continue
                    self._mark(event, agent)
                    with self.state.storing(event):
                        yield event
                    for asking in self._asking_again(event, invocation, agent):
                        yield asking
        finally:
            self._running -= 1
            await self.rest()

    async def rest(self) -> None:
        """Once no agent is running, store the writes that no event carried, as after an error."""
        if self._running:
            return
        self._saved = self._as_json()
        del self.host
        if self.state.is_due:
            await self.state.store(Event(invocation_id=self.id, author=self._author))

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
            event.custom_metadata = {**(event.custom_metadata or {}), SAVED: self._as_json()}

    def _asking_again(
        self, event: Event, invocation: InvocationContext, agent: Any
    ) -> Iterator[Event]:
        """ADK itself asks the client only once about a call."""
        ids = [id for id in event.actions.requested_tool_confirmations if id in self.asking_again]
        for calling in {(made := self.asking_again.pop(id)).id: made for id in ids}.values():
            own = invocation.model_copy(update={"agent": agent})
            if asking := generate_request_confirmation_event(own, calling, event):
                yield asking


async def _only(event: Event) -> AsyncGenerator[Event, None]:
    yield event
