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
from pipeline.agents.plan import BoundAgent
from pipeline.agents.turn import Frame, Turn, first_failure
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.runtime import Answered, Settled, as_async
from pipeline.stores.base import Transfer
from pipeline.values.failures import Crashed, HookError, LimitExceeded
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Path, Paused
from pipeline.values.payloads import AgentCall, Reply

MAX_NESTING = 16  # Agents inside agents, as workflow children or as tools.
_FIRST_CALL = (0, 0)  # The first attempt of the `run` stack, and in it the first agent.
_FIRST_ATTEMPT = (*_FIRST_CALL, 0)


def lead(turn: Turn, message: Message, history: tuple[Message, ...]) -> Awaitable[Settled[Reply]]:
    """Take the user's message through the `run` stack: the root's, whichever agent starts."""
    plan, run = turn.plan, turn.run
    first = plan.bound.get(turn.agent)
    has_edits = plan.wraps_replies or handover.EDITS in run.state
    if first and not (first.transfers or has_edits or turn.pause or run.watcher):
        # There is no handoff to follow and no edit to take up, so the turn is one conversation.
        call, seen = AgentCall(first.agent, message), history + (message,)  # noqa: RUF005
        return run.reply(call, partial(_alone, turn, first, seen), history=seen, at=_FIRST_CALL)
    stacks = plan.runtime.stacks[plan.root].named(turn.first_agent)
    return run.reply(message, partial(_start, turn), history=history, agent=stacks)


async def _alone(
    turn: Turn, bound: BoundAgent, seen: tuple[Message, ...], ctx: Context, call: AgentCall
) -> Outcome[Reply]:
    turn.entered = True
    await turn.journal.write(USER, call.message)
    conversation = Conversation(turn, bound, ctx, Frame(seen, call.message), _delegate)
    result = await conversation.converse(_FIRST_ATTEMPT)
    if type(result) is Success:
        turn.transcript = conversation.messages[len(seen) - 1 :]
    return result


async def _start(turn: Turn, ctx: Context, message: Message) -> Outcome[Reply]:
    """The innermost handler of the `run` stack."""
    if message.role != "user" or not message.parts:
        raise TypeError("A `run` layer must pass a user Message to `next`.")
    path, earlier = turn.attempts.begin(())
    turn.entered = True
    if turn.pause and (stored := turn.journal.get(USER)):
        # This write uses up the pause that is being resumed, before any decided call can run.
        await turn.journal.write(USER, message := stored)
    else:
        turn.journal.note(USER, message, "history")
    if turn.seeded and turn.journal.preface is not None:
        turn.journal.preface = ctx.history
    frame = Frame(ctx.history + (message, *earlier), message)  # noqa: RUF005 (it copies once)
    result = await follow(turn, ctx, turn.first_agent, path, frame, leading=True)
    if type(result) is not Success:
        return result
    turn.attempts.succeeded.add(path)
    return drafts.presented(turn, (), result)


async def follow(
    turn: Turn, parent: Context, name: str, path: Path, frame: Frame, leading: bool = False
) -> Outcome[Reply]:
    """Run an agent, then each one that it hands off to. A `leading` one keeps the session."""
    journal, hop, source = turn.journal, 0, ""
    while True:
        here = (*path, hop)
        if leading:
            turn.agent = name
        if frame.loop or turn.loops:
            turn.loops[here] = frame.loop
        if turn.pause and (said := journal.get((*here, Mark.REPLY))) is not None:
            reply = Reply(said.text, message=said, agent_name=name)
            transfer = journal.get((*here, Mark.TRANSFER))
        else:
            call = AgentCall(turn.plan.agents[name], frame.message, source=source)
            handler = partial(_enter, turn, frame, leading and not hop)
            outcome = await turn.run.reply(
                call, handler, history=frame.messages, at=here, within=parent
            )
            if not isinstance(outcome, Answered):
                return outcome.result
            reply, transfer = outcome.value, turn.transfers.get(here)
            try:
                if reply.handoff not in (None, transfer and transfer.target):
                    raise Crashed(
                        "An `agent` layer cannot hand over. Redirect on `handoff` instead."
                    )
                if turn.drafts or turn.outputs:
                    await drafts.reviewed(turn, parent, here, reply)
                if transfer is None and leading:
                    return outcome.result  # It is stored once it has left the `run` stack.
                journal.note((*here, Mark.REPLY), parent.redacted(reply.message))
                if transfer is None:
                    await drafts.save_output(turn, parent, name, reply)
                else:
                    journal.note((*here, Mark.TRANSFER), transfer)
            except HookError as failure:
                return Failure(failure)
        if transfer is None:
            return Success(reply)
        await _keep_reply(turn, parent, here, reply)
        if leading and transfer.messages is not None:
            turn.handed = name, (*path, hop + 1), transfer
        frame = _handed(turn, frame, here, transfer)
        source, name, hop = name, transfer.target, hop + 1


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
    agent = turn.plan.agents[ctx.site.subject]
    if call.agent is not agent:
        raise TypeError("An `agent` layer cannot change the agent. Redirect on `handoff` instead.")
    if frame.depth > MAX_NESTING:
        message = f"Agents are nested over {MAX_NESTING} deep. Look for a cycle."
        return Failure(LimitExceeded(message))
    path, earlier = turn.attempts.begin(ctx.site.path)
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

    if isinstance(agent, Workflow):
        body = _at_once if isinstance(agent, Parallel) else _in_order
        result = await body(turn, agent, ctx, path, evolve(frame, depth=frame.depth + 1))
    else:
        bound = turn.plan.bound[agent.name]
        result = await Conversation(turn, bound, ctx, frame, _delegate).converse(path)
    if type(result) is not Success:
        return result
    turn.attempts.succeeded.add(path)
    return drafts.presented(turn, ctx.site.path, result)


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
    path, earlier = turn.attempts.begin(ctx.site.path)
    parent = ctx.replace(redactions=caller.redactions + ctx.redactions)
    result = await follow(
        turn, parent, name, path, Frame((message, *earlier), message, None, depth)
    )
    if type(result) is not Success:
        return result  # type: ignore[return-value]
    turn.attempts.succeeded.add(path)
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
        result = await follow(turn, ctx, children[index % len(children)].name, here, frame)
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
        results[index] = result = await follow(turn, ctx, name, (*path, index), frame)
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
