"""Ends a turn: decides what is stored, and what the caller gets."""

from attrs import evolve
from returns.result import Failure, Success

from pipeline.agents.flow import output_of, save_output
from pipeline.agents.journal import transcript
from pipeline.agents.turn import Turn
from pipeline.context import Context
from pipeline.events import TextChunk
from pipeline.failures import Blocked, ModelError, Paused
from pipeline.layer import Outcome
from pipeline.messages import Message, ToolCall
from pipeline.payloads import Reply
from pipeline.stores.base import Pause


async def commit(turn: Turn, *last: Message) -> None:
    """Settle the turn's messages. A turn that never got past the `run` layers leaves no mark."""
    if turn.entered:
        messages = transcript(turn.journal.steps, waiting=turn.undecided)
        await turn.lease.commit(messages + last, turn.agent)


async def finish(
    turn: Turn, ctx: Context, message: Message, result: Outcome[Reply]
) -> Outcome[Reply]:
    """Store what came out of the `run` stack, and give the run's result."""
    if type(result) is Success:
        return await _replied(turn, result)
    failure = turn.failed(result, ctx).failure()
    if isinstance(failure, Paused):
        return await _paused(turn, message, failure)
    if not isinstance(failure, Blocked):
        await commit(turn)
        return result
    if turn.tool_ran:
        await commit(turn)
    elif turn.entered:
        await turn.lease.commit((), turn.first_agent)
    if not ctx.delivered:
        await ctx.send(TextChunk(failure.message))
    return Success(
        Reply(failure.message, status="blocked", agent_name=turn.agent, usage=turn.usage)
    )


async def _replied(turn: Turn, result: Outcome[Reply]) -> Outcome[Reply]:
    reply = result.unwrap()
    said = reply.message
    if said.tool_calls:  # A layer put them there, and no result would ever follow.
        said = evolve(said, parts=[it for it in said.parts if not isinstance(it, ToolCall)])
    await (commit(turn, said) if any(said.parts) else commit(turn))
    author = reply.agent_name if reply.agent_name in turn.agents else turn.agent
    try:
        output = output_of(turn, reply, author)
        # The author may be a workflow's child, whose output the outer layers had yet to see.
        for name in {author, turn.agent} if turn.entered else ():
            if turn.agents[name].output_key is not None:
                await save_output(turn, name, reply)
    except ModelError as error:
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
