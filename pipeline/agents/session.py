"""A turn's two ends: how it takes up a stored session, and what it leaves there."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve, field, frozen
from returns.result import Success

from pipeline.agents import drafts, flow, handover, inputs
from pipeline.agents.agent import Workflow
from pipeline.agents.journal import USER, Journal, transcript
from pipeline.agents.migration import saved_of
from pipeline.agents.plan import Plan
from pipeline.agents.turn import Turn
from pipeline.core.layer import Outcome
from pipeline.core.site import Site
from pipeline.runtime import Answered, Emit, Failed, Refused, Run, Settled, Suspended
from pipeline.runtime.outcomes import WITHHELD
from pipeline.runtime.run import moved
from pipeline.runtime.state import Snapshot
from pipeline.stores.base import Lease, Pause, RefusedTurn, Stored
from pipeline.values import clock
from pipeline.values.display import Drawn
from pipeline.values.effects import visible
from pipeline.values.failures import REFUSALS, HookError, InvalidInput, StoreError
from pipeline.values.frozen import refreeze
from pipeline.values.messages import Message, TextChunk, ToolCall, ToolResult
from pipeline.values.pauses import Path, Pending
from pipeline.values.payloads import Reply


@frozen
class Session(Drawn):
    """A session as it stands. In a turn that is paused or under way, some calls have no result.

    `refused` has the turns that were kept apart by `keep_refused`, if it came from `all_sessions`.
    """

    messages: tuple[Message, ...]
    state: Mapping[str, Any]
    pending: tuple[Pending, ...]
    user_id: str = field(default="", kw_only=True, eq=False)
    session_id: str = field(default="", kw_only=True, eq=False)
    refused: tuple[RefusedTurn, ...] = field(default=(), kw_only=True, repr=False)


def session_of(stored: Stored, user_id: str, session_id: str) -> Session:
    """What a caller is shown of a stored session."""
    current = transcript({step.path: step for step in stored.journal}, unfinished=None)
    return Session(
        stored.messages + current,
        Snapshot(visible(stored.state)),
        tuple(unexpired(stored.pause.waiting.values())) if stored.pause else (),
        user_id=user_id,
        session_id=session_id,
        refused=stored.refused,
    )


def unexpired(pending: Any) -> list[Pending]:
    """Those that can still be approved."""
    return [it for it in pending if it.expires_at is None or it.expires_at > clock.now()]


class Sitting:
    """One run on a leased session. `paused` says whether it leaves the session with a pause."""

    def __init__(self, plan: Plan, lease: Lease, keep_refused: bool) -> None:
        self._plan, self._lease, self._keep_refused = plan, lease, keep_refused
        self._history = lease.stored.messages
        self._undecided: Mapping[Path, Pending] = {}
        self.paused = lease.stored.pause is not None

    def begin(self, run: Run, emit: Emit | None, history: Sequence[Message]) -> Turn:
        """A new turn, which settles what an earlier one left unfinished, or seeds the session."""
        stored, journal = self._lease.stored, Journal(self._lease)
        turn = Turn(self._plan, run, journal, emit, (stored.pause or stored).agent)
        if history:
            if stored.messages or stored.journal or stored.pause:
                raise InvalidInput(
                    "`history` seeds a new session, and this one has messages. Leave it out, or "
                    "use a new session_id."
                )
            journal.preface, turn.seeded = inputs.seed(history), True
        elif stored.journal or stored.pause:
            never_ran = _never_ran(saved_of(stored, stored.pause)["run"]) if stored.pause else ()
            steps = {step.path: step for step in stored.journal}
            journal.preface = transcript(steps, declined=never_ran)
            journal.guarding = stored.pause is not None
        if journal.preface:
            self._history += journal.preface
        return turn

    def saved(self) -> Any:
        """What the paused turn saved, once it is known to fit this runner's agents."""
        stored = self._lease.stored
        if stored.pause is None:
            raise InvalidInput(
                "Nothing is pending in this session. It was decided already, or declined by a "
                "newer message, or the user_id or session_id is wrong."
            )
        saved, now = saved_of(stored, stored.pause), self._outline()
        first = stored.agent if stored.agent in self._plan.agents else self._plan.root
        if stored.pause.agent not in self._plan.agents or saved.get("first", first) != first:
            raise moved(saved.get("first", stored.pause.agent), first)
        for name, was in saved.get("outline", {}).items():
            if name in now and now[name][: len(was)] != was:
                raise moved(f"{name} as {' '.join(was)}", " ".join(now[name]))
        return saved

    def _outline(self) -> dict[str, list[str]]:
        return {
            name: [type(agent).__name__, *(child.name for child in agent.agents)]
            for name, agent in self._plan.agents.items()
            if isinstance(agent, Workflow)
        }

    def resume(self, run: Run, emit: Emit | None, saved: Mapping[str, Any]) -> Turn:
        """The turn that paused."""
        stored = self._lease.stored
        turn = Turn(self._plan, run, Journal(self._lease, stored.journal), emit, stored.agent)
        assert stored.pause is not None
        turn.pause, turn.agent, self._undecided = stored.pause, stored.pause.agent, run.waiting
        turn.restore(saved)
        return turn

    async def play(self, turn: Turn, message: Message) -> Outcome[Reply]:
        """Run the turn, store what is to be stored of it, and give the run's result."""
        history = self._history
        if handover.VIEW in turn.run.state:
            history = await handover.visible(turn, history)
        turn.run.driver = turn
        try:
            outcome = await flow.lead(turn, message, history)
        except BaseException as stop:
            # If this write fails or cannot be awaited, the next run settles the journal instead.
            if not isinstance(stop, GeneratorExit):
                with suppress(StoreError):
                    await self._abandon(turn)
            raise
        finally:
            turn.run.driver = None  # Or only the garbage collector could free the two.
        if not turn.entered and turn.seeded and turn.journal.preface:
            turn.journal.preface = tuple(map(outcome.site.redacted, turn.journal.preface))
        if type(outcome) is not Answered:
            return await self._stopped(turn, message, outcome)
        reply = await self._replied(turn, outcome.value)
        return outcome.result if reply is outcome.value else Success(reply)

    async def _stopped(
        self, turn: Turn, message: Message, outcome: Settled[Reply]
    ) -> Outcome[Reply]:
        site = outcome.site
        match outcome:
            case Suspended(pending):
                return Success(await self._pause(turn, _least(turn, message, site), pending))
            case Refused(Reply() as reply):
                await self._blocked(turn, outcome.result.failure(), _least(turn, message, site))
                if turn.emit and not turn.run.context().delivered:
                    await turn.run.context().send(TextChunk(reply.text, turn.first_agent))
                return Success(evolve(reply, agent_name=turn.agent))
            case Failed(error) if isinstance(error, REFUSALS) and not turn.entered:
                await self._set_aside(_least(turn, message, site))
        await self._abandon(turn)
        return outcome.result

    def _leaves_a_mark(self, turn: Turn) -> bool:
        """Whether the turn got past the `run` layers, or decided a pause that one of them made."""
        if turn.entered or turn.seeded:
            return True
        return turn.pause is not None and () in turn.pause.waiting and not self._undecided

    async def _commit(self, turn: Turn, *last: Message) -> None:
        if turn.entered or self._leaves_a_mark(turn):
            never_ran = _never_ran(turn.run.saved()) if self._undecided else ()
            messages = turn.transcript or transcript(
                turn.journal.steps, declined=never_ran, rounds=turn.journal.rounds
            )
            if turn.handed:
                await handover.remember(turn, self._history)
            messages += last if turn.entered else ()
            await turn.journal.commit(messages, turn.agent)
            self.paused = False
            for tell in turn.on_stored if messages else ():
                await tell(messages)

    async def _abandon(self, turn: Turn) -> None:
        """Settle a turn that failed or was cancelled. If it did nothing, a pause stays."""
        if turn.journal.guarding:
            return
        old = {step.path for step in self._lease.stored.journal}
        new = (step for step in turn.journal.steps.values() if step.path not in old)
        if turn.pause is None or turn.tool_started or any(s.audience == "history" for s in new):
            await self._commit(turn)
        elif turn.entered:
            await self._lease.write((), turn.pause)

    async def _replied(self, turn: Turn, reply: Reply) -> Reply:
        if turn.drafts or turn.outputs:
            await drafts.reviewed(turn, turn.run.context(), (), reply)
        said = reply.message
        if self._plan.wraps_replies and said.tool_calls:  # A layer's, which no result would follow.
            said = evolve(said, parts=[it for it in said.parts if not isinstance(it, ToolCall)])
        await (self._commit(turn, said) if any(said.parts) else self._commit(turn))
        if reply.agent_name not in self._plan.agents:
            reply = evolve(reply, agent_name=turn.agent)
        if reply.agent_name in self._plan.parsers:
            reply = evolve(reply, output=drafts.output_of(turn, reply, reply.agent_name))
        if self._plan.has_output_keys and turn.entered:
            for name in {reply.agent_name, turn.agent}:  # They differ in a workflow.
                await drafts.save_output(turn, turn.run.context(), name, reply)
        return turn.run.completed(reply)

    async def _blocked(self, turn: Turn, block: HookError, message: Message) -> None:
        if block.point in ("run", "agent"):
            await drafts.undo_outputs(turn)
        before = self._lease.stored.journal if turn.pause else ()
        if turn.tool_started or any(isinstance(step.value, ToolResult) for step in before):
            for path, value, audience in list(turn.journal.steps.values()):
                if isinstance(value, ToolResult) and value.final:  # It was to be the reply.
                    turn.journal.note(path, evolve(value, value=WITHHELD, is_error=True), audience)
            await self._commit(turn)
            return
        if self._leaves_a_mark(turn) and not turn.journal.guarding:
            await turn.journal.commit((), turn.first_agent)
            self.paused = False
        await self._set_aside(message)

    async def _set_aside(self, message: Message) -> None:
        if self._keep_refused:
            await self._lease.keep_refused((message,))

    async def _pause(self, turn: Turn, message: Message, pending: Sequence[Pending]) -> Reply:
        run, asked = turn.run, {it.id for it in (*pending, *self._undecided.values())}
        for path, waiting in run.waiting.items():
            if waiting.id not in asked:  # A layer dealt with that pause in some other way.
                run.withdraw(path)
        waiting_at = dict(sorted(run.waiting.items()))
        shape = {"first": turn.first_agent, "outline": self._outline()}
        saved = refreeze({"run": run.saved(), **shape, **turn.saved()})
        await handover.remember(turn, self._history)
        await turn.journal.pause(Pause(message, run.id, turn.agent, waiting_at, {}, saved))
        self.paused = True
        reply = Reply(status="paused", pending=tuple(waiting_at.values()), agent_name=turn.agent)
        return run.completed(reply)


def _least(turn: Turn, message: Message, site: Site) -> Message:
    """The turn's message, without what the layers so far have removed from it."""
    return flow.lesser(message, turn.journal.get(USER) or site.message or message)


def _never_ran(saved: Mapping[str, Any]) -> set[Path]:
    return {tuple(path) for path, call in saved["calls"] if call["pending"] and not call["held"]}
