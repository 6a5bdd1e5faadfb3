"""Plays recorded turns through hooks, as a rehearsal: the record stands in for models and tools."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

from attrs import define, evolve
from returns.result import Failure, Success

from pipeline.agents.agent import Agent, BaseAgent
from pipeline.agents.flow import lesser
from pipeline.agents.plan import Plan, spec_of
from pipeline.agents.template import render
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Outcome
from pipeline.core.verdicts import failure_of, source_of, value_of, verdict_of
from pipeline.runtime import (
    Answered,
    Refused,
    Route,
    Run,
    Runtime,
    Settled,
    Suspended,
    unanswered,
)
from pipeline.runtime.tools import NAME, TRANSFER
from pipeline.runtime.trials import Trial
from pipeline.testing.scripted import Scripted
from pipeline.tracing.recorder import Record, Recorder, hider_for
from pipeline.tracing.rows import newest
from pipeline.values.failures import Blocked, HookError, ToolError
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Approve, Decided, Path
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply, Tool
from pipeline.values.verdicts import Point, Verdict

TURN_POINTS: tuple[Point, ...] = ("run", "model", "agent")  # Those that every turn passes.
_MAX_PAUSES = 10  # Of one call. A layer may ask again and again.


class Unrecorded(HookError):
    """The record ends here, as it does for a turn that was refused, failed or is still paused."""


class Act(NamedTuple):
    """A verdict other than "passed", with the call that it is about."""

    verdict: Verdict
    record: Record

    @property
    def path(self) -> Path:
        """The place of that call in its turn."""
        return self.record.ctx.site.path if self.record.ctx else ()

    def edits(self) -> object:
        """What the layer made of the newest message and of the answer, to tell two edits apart."""
        record = self.record
        if self.verdict.outcome not in ("edited", "answered"):
            return None
        source = source_of(record, record.nexts)
        sides = [(record.payload, call.payload) for call in record.nexts]
        sides.append((source and value_of(source), value_of(record)))
        return [[row for row in newest(new) if row not in newest(old)] for old, new in sides]


def runtime_for(hooks: Hooks, plan: Plan | None = None) -> Runtime:
    """The hooks, checked against the agents and tools of a plan, but without their own hooks."""
    if plan is None:
        return Runtime(hooks)
    specs = {
        name: evolve(spec_of(agent, plan.bound.get(name)), hooks=None)
        for name, agent in plan.agents.items()
    }
    return Runtime(hooks, agents=specs)


def check_concurrency(concurrency: int) -> None:
    """Refuse a `concurrency=` that would run nothing."""
    if type(concurrency) is not int or concurrency < 1:
        raise ValueError(f"`concurrency` must be a whole number, 1 or more, not {concurrency!r}.")


async def together(jobs: Iterable[Callable[[], Any]]) -> list[Any]:
    """What the jobs give. If one raises, the others are cancelled."""
    tasks = [asyncio.create_task(job()) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Rehearsal:
    """One turn, or one call, that leaves no mark outside its `trial`."""

    def __init__(self, runtime: Runtime, trial: Trial, **beginning: Any) -> None:
        self._recorder = Recorder()
        self.run: Run = runtime.begin(**beginning).rehearse(trial)
        self.run.watcher = self._recorder

    def acts(self) -> list[Act]:
        """What the layers did, in the order that they were called."""
        acts: dict[object, Act] = {}
        for record in (inner for call in self._recorder.calls for inner in call.walk()):
            if not record.beneath or record.ctx is None or record.outcome == "passed":
                continue
            nexts = [(call.payload, call.result) for call in record.nexts]
            verdict = verdict_of(record.ctx, record.name, record.payload, nexts, record.result)
            unrecorded = any(isinstance(failure_of(call), Unrecorded) for call in record.nexts)
            if verdict.outcome == "edited" or not unrecorded:
                act = Act(verdict, record)
                acts.setdefault((act.path, verdict), act)  # A call that paused is made twice.
        return list(acts.values())

    def hider(self) -> Callable[[str], str]:
        """A function that hides in a text all that a layer removed."""
        hide = hider_for(self._recorder.calls, self.run)
        return lambda text: self.run.conceal(hide(text))

    async def approving(
        self, at: Path, call: Callable[..., Awaitable[Settled[Any]]]
    ) -> Settled[Any]:
        """Make a call and, if a layer pauses before it, make it again as approved."""
        decisions: list[Decided] = []
        asked = self.run.model_calls
        outcome = await call(at=at)
        while isinstance(outcome, Suspended) and len(decisions) < _MAX_PAUSES:
            pending = self.run.waiting.get(at)
            if pending is None or pending.credential:
                break
            if outcome.site.point in ("run", "agent") and self.run.model_calls > asked:
                break  # It paused on the reply, so all inside it has been played.
            decisions.append(Decided(Approve(), pending.call, pending.reason))
            self.run.decide(at, *decisions)
            outcome = await call(at=at)
        return outcome


class _AsRecorded:
    """The handler of a tool that is known only by its name, whose arguments stand as they are."""

    def prepare(self, args: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        return args, {}

    def __call__(self, ctx: Context, call: ToolCall) -> None:
        raise Unrecorded("A rehearsal runs no tool.")


@lru_cache(1024)
def tool_named(name: str) -> Tool:
    """A stand-in for a tool that is not known."""
    metadata = {"handoff": name.removeprefix(TRANSFER)} if name.startswith(TRANSFER) else {}
    return Tool(name, "", {"type": "object"}, _AsRecorded(), metadata=metadata)


@lru_cache(1024)
def agent_named(name: str) -> Agent:
    """A stand-in for an agent that is not known."""
    return Agent(name if NAME.fullmatch(name) else f"_{name}", model=Scripted(name="recorded"))


@define(eq=False)
class Conversation:
    """A session as it would have gone. `history` is what these hooks would have left of it."""

    plan: Plan | None
    agent_name: str
    tools: tuple[Tool, ...]  # Stand-ins for those that it calls, and that no agent has.
    history: tuple[Message, ...] = ()

    async def play(self, rehearsal: Rehearsal, recorded: Sequence[Message]) -> None:
        """Play one turn, from its user's message, and keep what the runner would have stored."""
        # Layers keep their work on messages. Copies neither bring that of a live run nor spoil it.
        recorded = [evolve(message) for message in recorded]
        turn = _Turn(rehearsal, self, deque(recorded[1:]))
        outcome = await rehearsal.approving(
            (),
            partial(
                rehearsal.run.reply,
                recorded[0],
                turn.start,
                history=self.history,
                agent=self.agent_name,
            ),
        )
        if isinstance(outcome, Answered):
            said = outcome.value.message
            self.history += (*turn.kept, said) if said.parts else tuple(turn.kept)
        elif turn.tool_started or not isinstance(outcome.result.failure(), Blocked):
            self.history += tuple(turn.kept)
        for message in recorded:  # The later turns were with the agent that the record ends with.
            for result in message.tool_results:
                if not result.is_error:
                    self.agent_name = self.target_of(result.name) or self.agent_name

    def agent(self) -> BaseAgent:
        """The agent in charge."""
        known = self.plan and self.plan.agents.get(self.agent_name)
        return known or agent_named(self.agent_name)

    def offered(self) -> tuple[Tool, ...]:
        """Its tools, and the stand-ins."""
        bound = self.plan and self.plan.bound.get(self.agent_name)
        return (*bound.offered, *self.tools) if bound else self.tools

    def target_of(self, tool_name: str) -> str:
        """The agent that a call of this name hands over to, if it does."""
        target = tool_name.removeprefix(TRANSFER) if tool_name.startswith(TRANSFER) else ""
        is_agent = target in self.plan.agents if self.plan else NAME.fullmatch(tool_name)
        return target if is_agent else ""


class _Turn:
    """The runner's loop, with each answer taken from the `rest` of the record."""

    def __init__(self, rehearsal: Rehearsal, session: Conversation, rest: deque[Message]) -> None:
        self._rehearsal, self._run, self._session = rehearsal, rehearsal.run, session
        self._record, self._paths = tuple(rest), count()
        self._seen: tuple[Message, ...] = ()  # What the agent in charge is shown.
        self.rest = rest
        self.kept: list[Message] = []
        self.tool_started = False

    async def start(self, ctx: Context, message: Message) -> Outcome[Reply]:
        """The innermost handler of the `run` stack."""
        self.rest, self.kept, source = deque(self._record), [], ""
        self._seen = (*ctx.history, message)
        while True:
            agent = self._session.agent()
            call = AgentCall(agent, message, source=source)
            rest = self.rest.copy()
            handler = partial(self._converse, message, rest)
            reply = partial(self._run.reply, call, handler, history=self._seen, within=ctx)
            outcome = await self._rehearsal.approving(("agent", len(self.rest)), reply)
            if not isinstance(outcome, Answered):
                return outcome.result
            source = agent.name if outcome.value.handoff else ""
            if not source and len(self.rest) in (0, len(rest)):  # Or a layer answered for it.
                return outcome.result
            if outcome.value.message.parts:  # A workflow's child, with another to follow.
                self._keep(outcome.value.message)

    def _keep(self, *messages: Message) -> None:
        self.kept += messages
        self._seen += messages

    async def _converse(
        self, asked: Message, rest: deque[Message], ctx: Context, call: AgentCall
    ) -> Outcome[Reply]:
        """The innermost handler of the `agent` stack."""
        name, self.rest = call.agent.name, rest.copy()
        self.kept = self.kept or [lesser(asked, call.message)]
        self._seen = tuple(call.message if seen is asked else seen for seen in ctx.history)
        while True:
            outcome = await self._ask(ctx, self.rest.popleft() if self.rest else None)
            if not isinstance(outcome, Answered):
                return outcome.result
            said = outcome.value.message
            results = self.rest.popleft() if self.rest and self.rest[0].role == "tool" else None
            if not said.tool_calls:
                return Success(Reply(said.text, message=said, agent_name=name))
            if (stop := await self._round(ctx, said, results)) is not None:
                return stop

    async def _ask(self, ctx: Context, said: Message | None) -> Settled[ModelResponse]:
        async def recorded(ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
            if said is None or said.role != "model" or not said.parts:
                return Failure(Unrecorded("No answer was recorded."))
            return Success(ModelResponse(said))

        session = self._session
        bound = session.plan and session.plan.bound.get(session.agent_name)
        request = ModelRequest(self._seen, tools=session.offered(), model="recorded")
        if bound:
            try:
                instructions = render(bound.agent.instructions, self._run.state)
            except HookError:  # It names state that was not stored.
                instructions = bound.agent.instructions
            settings, schema = bound.agent.settings, bound.output_schema
            request = evolve(request, instructions=instructions, model=bound.model.name)
            request = evolve(request, settings=settings, output_schema=schema)
        route = Route(recorded)
        ask = partial(self._run.model, request, route, within=ctx)
        return await self._rehearsal.approving(("model", len(self.rest)), ask)

    async def _round(
        self, ctx: Context, said: Message, recorded: Message | None
    ) -> Outcome[Reply] | None:
        """Make a message's calls. If the agent's part ends there, give its result."""
        results, stop, seen = [], None, (*self._seen, said)
        answers = _answers(said.tool_calls, recorded.tool_results if recorded else ())
        handoff: Handoff | None = None
        handed = (*seen, recorded) if recorded else seen
        for index, (call, answer) in enumerate(zip(said.tool_calls, answers, strict=True)):
            make: Callable[..., Awaitable[Settled[Any]]]
            at = ("call", len(self.rest), index)
            if target := self._session.target_of(call.name):
                asked = Handoff(ctx.agent_name, target, handed)
                make = partial(self._run.handoff, asked, call=call, within=ctx)
            else:
                tools, handler = self._session.offered(), partial(self._answer, answer)
                make = partial(self._run.tool, call, handler, tools=tools, history=seen, within=ctx)
            outcome = await self._rehearsal.approving(at, make)
            match outcome:
                case Answered(Handoff() as passed):
                    results.append(answer or unanswered(call, "No result was recorded."))
                    handoff = passed if answer and not answer.is_error else handoff
                case Answered(ToolResult() as result) | Refused(ToolResult() as result):
                    results.append(result)
                case _:
                    results.append(unanswered(call, outcome.result.failure()))
                    stop = outcome.result if stop is None else stop
        self._keep(said, Message.tool(*results))
        final = next((result for result in results if result.final), None)
        if stop is None and handoff is None and final:  # No model wrote the reply that follows.
            self.rest.clear()
            return Success(Reply(final.text, agent_name=ctx.agent_name))
        if stop is not None or handoff is None:
            return stop
        if handoff.messages != handed:
            self._seen = handoff.messages
        self._session.agent_name = handoff.target
        return Success(Reply(agent_name=handoff.source, handoff=handoff.target))

    async def _answer(
        self, answer: ToolResult | None, ctx: Context, call: ToolCall
    ) -> Outcome[ToolResult]:
        if answer is None:
            return Failure(Unrecorded("No result was recorded."))
        self.tool_started = True
        return Failure(ToolError(answer.text)) if answer.is_error else Success(answer)


def _answers(calls: Iterable[ToolCall], results: Iterable[ToolResult]) -> list[ToolResult | None]:
    """The result of each call. Those with the same id, or with none, go in order."""
    by_id: dict[str, deque[ToolResult]] = {}
    for result in results:
        by_id.setdefault(result.call_id, deque()).append(result)
    found = [by_id.get(call.id) or by_id.get("") or deque() for call in calls]
    return [waiting.popleft() if waiting else None for waiting in found]
