"""What a turn keeps before its reply is out: messages on the way, and `output_key`s.

A `run` or `agent` layer that holds the stream back may yet edit or block them. So they are drafts
until they have been through it, as `Reply.earlier`.
"""

from typing import Any

from attrs import evolve
from returns.result import Success

from pipeline.agents.turn import Draft, Output, Turn
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.values.effects import Delete, Set, scope_of
from pipeline.values.messages import Message, TextChunk
from pipeline.values.pauses import Path
from pipeline.values.payloads import Reply


async def keep(
    turn: Turn, ctx: Context, path: Path, message: Message, author: str, call_key: str
) -> Message:
    """Record a message that is not the turn's last, and give it as later calls are to see it."""
    message = ctx.redacted(message)
    if not message.text:
        await turn.journal.write(path, message)
        return message
    streamed = ctx.channel.within(call_key) if ctx.channel else None
    draft = Draft(message, TextChunk(message.text, author, streamed[-1] if streamed else call_key))
    if turn.run.hears(ctx):
        await _publish(turn, ctx, path, draft)
        return message
    turn.drafts[path] = draft
    if message.tool_calls:  # They are stored before their tools start.
        await turn.journal.write(path, message.with_text(""))
    else:
        turn.journal.note(path, message, "turn")
    return message


async def _publish(turn: Turn, ctx: Context, path: Path, draft: Draft) -> None:
    await turn.journal.write(path, draft.message)
    await turn.run.release(draft.chunk, ctx)


def under(turn: Turn, path: Path) -> list[Path]:
    """The paths of the drafts that were made inside a call."""
    return sorted(at for at in turn.drafts if at[: len(path)] == path)


def presented(turn: Turn, path: Path, result: Outcome[Reply]) -> Outcome[Reply]:
    """The reply that goes out through the stack at `path`, with the drafts made on the way."""
    reply = result.unwrap()
    if turn.outputs:
        turn.replies[path] = reply.text
    if not turn.drafts and not reply.earlier:
        return result
    return Success(reply.with_earlier(turn.drafts[at].chunk for at in under(turn, path)))


async def reviewed(turn: Turn, ctx: Context, path: Path, reply: Reply) -> None:
    """Take up what the stack at `path` made of the drafts. `ctx` is that of its caller."""
    edits = {turn.replies.get(path): reply.text}
    said = {chunk.message_id: chunk for chunk in reply.earlier}
    for at in under(turn, path):
        message, chunk = turn.drafts.pop(at)
        if chunk.message_id in said:
            edits[chunk.text] = text = said[chunk.message_id].text
            edited = message.with_text(text)
            await keep(turn, ctx, at, edited, chunk.agent_name, chunk.message_id)
    for output in list(turn.outputs.values()):
        if (text := edits.get(output.text, output.text)) != output.text:
            await save_output(turn, ctx, output.agent, Reply(text, agent_name=output.author))


def output_of(turn: Turn, reply: Reply, name: str) -> Any:
    """The reply as its author's `output_type`, or else its text. A misfit raises a failure."""
    parse = turn.plan.parsers.get(reply.agent_name or name)
    if reply.output is not None:
        return reply.output
    return parse(reply.text) if parse else reply.text


async def save_output(turn: Turn, ctx: Context, name: str, reply: Reply) -> None:
    """Put the reply under the `output_key` of the agent of that name, if it has one."""
    if (key := turn.plan.agents[name].output_key) is None:
        return
    if (message := ctx.redacted(reply.message)) is not reply.message:
        reply = evolve(reply, message=message, output=None)
    state = turn.run.state
    previous = [state[key]] if key in state else []
    state = await turn.run.apply(Set(key, output_of(turn, reply, name)))
    if scope_of(key) == "temp":
        turn.temp_outputs[key] = state[key]
    if not turn.run.hears(ctx):
        previous = turn.outputs[key].previous if key in turn.outputs else previous
        turn.outputs[key] = Output(name, reply.agent_name, reply.text, previous)


async def undo_outputs(turn: Turn) -> None:
    """Take back the `output_key`s that hold text which a layer has since blocked."""
    if turn.outputs:
        await turn.run.apply(
            *[
                Set(key, *output.previous) if output.previous else Delete(key)
                for key, output in turn.outputs.items()
            ]
        )
