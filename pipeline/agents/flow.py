"""How control moves: into a turn, through each agent's stack, along handoffs and in workflows."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from attrs import evolve
from returns.result import Failure, Success

from pipeline.agents import drafts, handover
from pipeline.agents.agent import Loop, Parallel, Workflow
from pipeline.agents.journal import USER, Mark
from pipeline.agents.loop import Conversation
from pipeline.agents.turn import Frame, Turn, first_failure
from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.runtime import Answered, Failed, Settled, as_async
from pipeline.stores.base import Transfer
from pipeline.values.failures import Crashed, HookError, LimitExceeded
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Path, Paused
from pipeline.values.payloads import AgentCall, Reply

MAX_NESTING = 16  # Agents inside agents, as workflow children or as tools.


async def lead(turn: Turn, message: Message, history: tuple[Message, ...]) -> Settled[Reply]:
    """Take the user's message through the `run` stack, and on to the first agent."""
    plan, run, first = turn.plan, turn.run, turn.first_agent
    if plan.wraps_replies or turn.pause or run.watcher or handover.EDITS in run.state:
        stacks = plan.runtime.stacks[plan.root].named(first)  # The root's, whichever agent starts.
        return await run.reply(message, partial(_start, turn), history=history, agent=stacks)
    turn.is_direct = turn.entered = True
    await turn.journal.write(USER, message)
    frame = Frame(history + (message,), message)  # noqa: RUF005 (it copies once)
    return await follow(turn, None, first, (0,), frame, leading=True)


async def _start(turn: Turn, ctx: Context, message: Message) -> Outcome[Reply]:
    """The innermost handler of the `run` stack."""
    if message.role != "user" or not message.parts:
        raise TypeError("A `run` layer must pass a user Message to `next`.")
    path, earlier = turn.attempt(())
    turn.entered = True
    if turn.pause and (stored := turn.journal.get(USER)):
        # This write uses up the pause that is being resumed, before any decided call can run.
        await turn.journal.write(USER, message := stored)
    else:
        turn.journal.note(USER, message, "history")
    if turn.seeded and turn.journal.preface is not None:
        turn.journal.preface = ctx.history
    frame = Frame(ctx.history + (message, *earlier), message)  # noqa: RUF005 (it copies once)
    result = (await follow(turn, ctx, turn.first_agent, path, frame, leading=True)).result
    if type(result) is not Success:
        return result
    turn.succeeded.add(path)
    return drafts.presented(turn, (), result)


async def follow(
    turn: Turn, parent: Context | None, name: str, path: Path, frame: Frame, leading: bool = False
) -> Settled[Reply]:
    """Run an agent, then each one that it hands off to. A `leading` one keeps the session."""
    hop, source = 0, ""
    while True:
        here = (*path, hop)
        if leading:
            turn.agent = name
        if frame.loop or turn.loops:
            turn.loops[here] = frame.loop
        said = turn.journal.get((*here, Mark.REPLY)) if turn.pause else None
        if said is None:
            call = AgentCall(turn.plan.agents[name], frame.message, source=source)
            if turn.is_direct:
                handler = partial(_act, turn, frame, (*here, 0))
            else:
                handler = partial(_enter, turn, frame, leading and not hop)
            outcome = await turn.run.reply(
                call, handler, history=frame.messages, at=here, within=parent
            )
            if type(outcome) is not Answered:
                return outcome
            reply, transfer = outcome.value, turn.transfers.get(here)
            if leading and not (transfer or reply.handoff or turn.drafts or turn.outputs):
                return outcome  # It is stored once it has left the `run` stack.
            parent = parent or turn.run.context()
            try:
                await _finished(turn, parent, name, here, reply, leading)
            except HookError as failure:
                return Failed(failure, Failure(failure), outcome.site)
        else:
            assert parent is not None
            reply = Reply(said.text, message=said, agent_name=name)
            outcome = Answered(reply, Success(reply), parent.site)
            transfer = turn.journal.get((*here, Mark.TRANSFER))
        if transfer is None:
            return outcome
        await _keep_reply(turn, parent, here, reply)
        if leading and transfer.messages is not None:
            turn.handed = name, (*path, hop + 1), transfer
        frame = _handed(turn, frame, here, transfer)
        source, name, hop = name, transfer.target, hop + 1


async def _finished(
    turn: Turn, parent: Context, name: str, path: Path, reply: Reply, leading: bool
) -> None:
    """Take up a reply that has left its `agent` stack, and note it for a resume."""
    transfer = turn.transfers.get(path)
    if reply.handoff not in (None, transfer and transfer.target):
        raise Crashed("An `agent` layer cannot hand over. Redirect on `handoff` instead.")
    if turn.drafts or turn.outputs:
        await drafts.reviewed(turn, parent, path, reply)
    if transfer or not leading:
        turn.journal.note((*path, Mark.REPLY), parent.redacted(reply.message))
    if transfer:
        turn.journal.note((*path, Mark.TRANSFER), transfer)
    elif not leading:
        await drafts.save_output(turn, parent, name, reply)


async def _keep_reply(turn: Turn, ctx: Context, path: Path, reply: Reply) -> None:
    at = (*path, Mark.REPLY)
    step = turn.journal.steps.get(at)
    if step is None or step.audience == "replay":  # Or else it was kept before a pause.
        key = "".join(f"{part}/" for part in (ctx.invocation_id, *path))
        await drafts.keep(turn, ctx, at, reply.message, reply.agent_name, key)


def _handed(turn: Turn, frame: Frame, source: Path, transfer: Transfer) -> Frame:
    if transfer.messages is not None:
        return evolve(frame, messages=transfer.messages)
    return evolve(frame, messages=frame.messages + turn.journal.messages(source))


async def _enter(
    turn: Turn, frame: Frame, first: bool, ctx: Context, call: AgentCall
) -> Outcome[Reply]:
    """The innermost handler of an `agent` stack: one attempt, with the layers' edits made."""
    if call.agent is not turn.plan.agents[ctx.site.subject]:
        raise TypeError("An `agent` layer cannot change the agent. Redirect on `handoff` instead.")
    path, earlier = turn.attempt(ctx.site.path)
    if first:
        await _accepted(turn, frame, ctx, call.message)
        if handover.EDITS in ctx.state:  # It was handed over to on an earlier turn.
            ctx = await handover.as_edited(ctx, frame.message, frame.message)
    elif not ctx.delegated:
        ctx = await handover.as_edited(ctx, frame.message, lesser(frame.message, call.message))
    if earlier or call.message is not frame.message or ctx.history is not frame.messages:
        turn.transfers.pop(ctx.site.path, None)
        messages = list(ctx.history)
        for index in reversed(range(len(messages))):
            if messages[index] == frame.message:
                messages[index] = call.message
                break
        frame = evolve(frame, messages=(*messages, *earlier), message=call.message)
    result = await _act(turn, frame, path, ctx, call)
    if type(result) is not Success:
        return result
    turn.succeeded.add(path)
    return drafts.presented(turn, ctx.site.path, result)


def _act(
    turn: Turn, frame: Frame, path: Path, ctx: Context, call: AgentCall
) -> Awaitable[Outcome[Reply]]:
    """The work of an agent or a workflow."""
    agent = call.agent
    if frame.depth > MAX_NESTING:
        message = f"Agents are nested over {MAX_NESTING} deep. Look for a cycle."
        return resolved(Failure(LimitExceeded(message)))
    if isinstance(agent, Workflow):
        body = _at_once if isinstance(agent, Parallel) else _in_order
        return body(turn, agent, ctx, path, evolve(frame, depth=frame.depth + 1))
    return Conversation(turn, turn.plan.bound[agent.name], ctx, frame, _delegate).converse(path)


def _accepted(turn: Turn, frame: Frame, ctx: Context, message: Message) -> Awaitable[None]:
    """Store the user's message and any seed, without what the first agent's layers removed."""
    if turn.seeded and turn.journal.preface is not None and ctx.history is not frame.messages:
        users = (at for at in reversed(range(len(ctx.history))) if ctx.history[at].role == "user")
        turn.journal.preface = ctx.history[: next(users, 0)]
    return turn.journal.write(USER, lesser(frame.message, message))


def lesser(original: Message, edited: Message) -> Message:
    """The message to keep. An edit that only adds to it lasts for one call."""
    if edited is original:
        return original
    kept = all(
        part in edited.text if isinstance(part, str) else part in edited.parts
        for part in original.parts
    )
    return original if kept or edited.role != "user" or not edited.parts else edited


async def _delegate(
    calling: Conversation, name: str, ctx: Context, call: ToolCall
) -> Outcome[ToolResult]:
    """Run an agent as a tool."""
    turn, caller, depth = calling.turn, calling.ctx, calling.frame.depth + 1
    message = Message.user(call.args["request"])
    path, earlier = turn.attempt(ctx.site.path)
    parent = ctx.replace(redactions=caller.redactions + ctx.redactions)
    frame = Frame((message, *earlier), message, None, depth)
    result = (await follow(turn, parent, name, path, frame)).result
    if type(result) is not Success:
        return result  # type: ignore[return-value]
    turn.succeeded.add(path)
    for at in drafts.under(turn, path):
        del turn.drafts[at]  # Its own messages stay out of the history.
    try:
        answer = ToolResult(drafts.output_of(turn, result.unwrap(), name))
        return Success(caller.redacted(answer))  # It is a model's text, and is about to be stored.
    except HookError as failure:
        return Failure(failure)


async def _in_order(
    turn: Turn, workflow: Workflow, ctx: Context, path: Path, frame: Frame
) -> Outcome[Reply]:
    """Run a `Sequential` or a `Loop`."""
    children, loop = workflow.agents, workflow if isinstance(workflow, Loop) else None
    last = len(children) * (loop.max_iterations if loop else 1) - 1
    for index in range(last + 1):
        here = (*path, index)
        frame = evolve(frame, loop=here) if loop else frame
        result = (await follow(turn, ctx, children[index % len(children)].name, here, frame)).result
        if isinstance(result, Failure) or index == last:
            break
        if loop and await _ends(turn, loop, ctx, here):
            break
        await _keep_reply(turn, ctx, here, result.unwrap())
        frame = evolve(frame, messages=frame.messages + turn.journal.messages(here))
    return result


async def _ends(turn: Turn, loop: Loop, ctx: Context, child: Path) -> bool:
    if turn.journal.get((*child, Mark.REPLY)) is not None:
        return False  # A replay: the loop went on from here before, whatever the state is now.
    if child in turn.loops_ended:
        return True
    return loop.until is not None and bool(await as_async(loop.until)(await ctx.muted().apply()))


async def _at_once(
    turn: Turn, workflow: Workflow, ctx: Context, path: Path, frame: Frame
) -> Outcome[Reply]:
    """Run a `Parallel`. A branch that pauses lets the others finish."""
    results: dict[int, Outcome[Reply]] = {}

    async def branch(index: int, name: str) -> None:
        results[index] = result = (await follow(turn, ctx, name, (*path, index), frame)).result
        if isinstance(result, Failure) and not isinstance(result.failure(), Paused):
            for task in tasks:
                task.cancel()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(branch(i, it.name)) for i, it in enumerate(workflow.agents)]
    ordered = [results[index] for index in sorted(results)]
    if (failure := first_failure(ordered)) is not None:
        return failure
    if len(ordered) < len(tasks):
        raise asyncio.CancelledError  # A branch was cancelled from within.
    for index, result in enumerate(ordered[:-1]):
        await _keep_reply(turn, ctx, (*path, index), result.unwrap())
    return ordered[-1]
