"""Ends a turn: decides what is stored, and what the caller gets."""

from attrs import evolve
from returns.result import Failure, Success

from pipeline.agents.flow import output_of, save_output
from pipeline.agents.journal import WITHHELD, transcript
from pipeline.agents.turn import Turn
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.stores.base import Pause
from pipeline.values.events import TextChunk
from pipeline.values.failures import Blocked, HookError
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Paused
from pipeline.values.payloads import Reply


def _leaves_a_mark(turn: Turn) -> bool:
    """Whether the turn got past the `run` layers, or decided a pause that one of them made."""
    return turn.entered or bool(turn.pause and () in turn.pause.waiting and not turn.undecided)


async def _commit(turn: Turn, *last: Message) -> None:
    if _leaves_a_mark(turn):
        messages = transcript(
            turn.journal.steps, waiting=turn.undecided, rounds=turn.journal.rounds
        )
        await turn.lease.commit(messages + last if turn.entered else messages, turn.agent)


async def abandon(turn: Turn) -> None:
    """Settle a turn that failed or was cancelled. A resume that did nothing stays paused."""
    if turn.pause is None or turn.tool_started or _has_new_steps(turn):
        await _commit(turn)
    elif turn.entered:
        await turn.lease.write((), turn.pause)


def _has_new_steps(turn: Turn) -> bool:
    old = {step.path for step in turn.lease.stored.journal}
    return any(
        it.audience == "history" and it.path not in old for it in turn.journal.steps.values()
    )


async def stopped(
    turn: Turn, ctx: Context, message: Message, result: Outcome[Reply]
) -> Outcome[Reply]:
    """Store a turn whose `run` stack gave a failure, and give the run's result."""
    failure = turn.failed(result, ctx).failure()
    if isinstance(failure, Paused):
        return await _paused(turn, message, failure)
    if not isinstance(failure, Blocked):
        await abandon(turn)
        return result
    if turn.tool_ran:
        for path, value, audience in list(turn.journal.steps.values()):
            if isinstance(value, ToolResult) and value.final:  # It was to be the reply.
                turn.journal.note(path, evolve(value, value=WITHHELD, is_error=True), audience)
        await _commit(turn)
    elif _leaves_a_mark(turn):
        await turn.lease.commit((), turn.first_agent)
    if not ctx.delivered:
        await ctx.send(TextChunk(failure.message))
    return Success(
        Reply(failure.message, status="blocked", agent_name=turn.agent, usage=turn.usage)
    )


async def replied(turn: Turn, result: Outcome[Reply]) -> Outcome[Reply]:
    """Store a turn whose `run` stack gave a reply, and give the run's result."""
    reply = result.unwrap()
    said = reply.message
    if said.tool_calls:  # A layer put them there, and no result would ever follow.
        said = evolve(said, parts=[it for it in said.parts if not isinstance(it, ToolCall)])
    await (_commit(turn, said) if any(said.parts) else _commit(turn))
    author = reply.agent_name if reply.agent_name in turn.agents else turn.agent
    try:
        output = output_of(turn, reply, author)
        # The author may be a workflow's child, whose output the outer layers had yet to see.
        for name in {author, turn.agent} if turn.entered else ():
            if turn.agents[name].output_key is not None:
                await save_output(turn, name, reply)
    except HookError as error:
        return Failure(error)
    if output is None and reply.usage is turn.usage and reply.agent_name == author:
        return result
    output = reply.output if output is None else output
    return Success(evolve(reply, output=output, usage=turn.usage, agent_name=author))


async def _paused(turn: Turn, message: Message, paused: Paused) -> Outcome[Reply]:
    waiting = {**turn.undecided, **{turn.waiting[it.id]: it for it in paused.pending}}
    waiting = dict(sorted(waiting.items()))
    unused = {path: it for path, it in turn.verdicts.items() if path not in turn.journal.steps}
    await turn.journal.pause(Pause(message, turn.id, turn.agent, waiting, unused))
    pending = tuple(waiting.values())
    return Success(Reply(status="paused", pending=pending, agent_name=turn.agent, usage=turn.usage))
