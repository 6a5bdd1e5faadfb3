"""How control moves: into a turn, through an agent's stack, and on along its handoffs."""

from collections.abc import Awaitable, Callable
from typing import Any

from returns.result import Failure, Success

from pipeline.agents.journal import REPLY, TEMP_OUTPUT, TRANSFER, USER
from pipeline.agents.turn import Frame, Turn, turn_of
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.stores.base import Transfer
from pipeline.values.effects import Set, scope_of
from pipeline.values.failures import Blocked, HookError, LimitExceeded
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Path, Reject
from pipeline.values.payloads import AgentCall, Reply

MAX_NESTING = 16  # Agents inside agents, as workflow children or as tools.

# What an agent or a workflow does, at a path and from a frame.
Body = Callable[[Context, Path, Frame], Awaitable[Outcome[Reply]]]


async def start(ctx: Context, message: Message) -> Outcome[Reply]:
    """The innermost handler of the `run` stack."""
    turn = turn_of(ctx)
    if not isinstance(message, Message) or message.role != "user" or not message.parts:
        raise TypeError("A `run` layer must pass a user Message to `next`.")
    if turn.pause and (refusal := rejection(ctx)) is not None:
        return refusal
    path, earlier = turn.attempt(())
    turn.entered = True
    # This write also uses up the pause that is being resumed, before any decided call can run.
    await turn.journal.write(USER, message)
    frame = Frame((*turn.history, message, *earlier), message)
    return _noted(turn, path, await follow(ctx, turn.first_agent, path, frame, leading=True))


def rejection(ctx: Context) -> Outcome[Any] | None:
    """The end of the turn, if a person rejected this call and its layers went on regardless."""
    if isinstance(decision := ctx.decision, Reject):
        return Failure(Blocked(f"A person declined this request. {decision.reason}".strip()))
    return None


def _noted(turn: Turn, attempt: Path, result: Outcome[Reply]) -> Outcome[Reply]:
    if type(result) is Success:
        turn.succeeded.add(attempt)
    return result


async def follow(
    parent: Context, name: str, path: Path, frame: Frame, leading: bool = False
) -> Outcome[Reply]:
    """Run an agent, then each one that it hands off to. A `leading` one keeps the session."""
    turn = turn_of(parent)
    journal = turn.journal
    hop, source = 0, ""
    while True:
        here = (*path, hop)
        if leading:
            turn.agent = name
        if (said := turn.pause and journal.get((*here, REPLY))) is None:
            ctx = Context(turn, turn.state, name, here, parent._channel)
            turn.frames[here] = frame
            agent = turn.plan.agents[name]
            call = AgentCall(agent, frame.message, source=source)
            result = await turn.plan.invoke[name](ctx, call)
            if type(result) is not Success:
                return turn.failed(result, ctx)  # type: ignore[no-any-return]
            reply, transfer = result.unwrap(), turn.transfers.get(here)
            if transfer is None and leading:
                return result  # The runner stores it, once it has left the `run` stack.
            journal.note((*here, REPLY), reply.message)
            if transfer is not None:
                journal.note((*here, TRANSFER), transfer)
            elif (key := agent.output_key) is not None:
                try:
                    await save_output(turn, name, reply)
                except HookError as error:
                    return Failure(error)
                if scope_of(key) == "temp":
                    journal.note((*here, TEMP_OUTPUT), ToolResult(turn.state[key], name=key))
        else:
            result = Success(reply := Reply(said.text, message=said, agent_name=name))
            transfer = journal.get((*here, TRANSFER))
        if transfer is None:
            return result
        await keep(parent, (*here, REPLY), reply.message)
        source, name = name, transfer.target
        frame, hop = _handed(turn, frame, here, transfer), hop + 1


def _handed(turn: Turn, frame: Frame, source: Path, transfer: Transfer) -> Frame:
    if transfer.messages is not None:
        return frame._replace(messages=transfer.messages)
    return frame._replace(messages=frame.messages + turn.journal.messages(source))


async def keep(ctx: Context, path: Path, message: Message) -> None:
    """Record a reply that is not the turn's last.

    A layer round `ctx` that may rewrite text sees only the last reply, so with such a layer
    the earlier ones are shown to later agents, but are neither streamed nor stored.
    """
    turn = turn_of(ctx)
    if ctx._channel is turn.channel:
        await turn.journal.write(path, message)
    else:
        turn.journal.note(path, message, "turn")


def output_of(turn: Turn, reply: Reply, name: str) -> object:
    """The reply parsed by its author's `output_type`, if any. A misfit raises a failure."""
    parse = turn.plan.parsers.get(reply.agent_name or name)
    return parse(reply.text) if parse else None


async def save_output(turn: Turn, name: str, reply: Reply) -> None:
    """Put the reply under the `output_key` of the agent of that name."""
    if (key := turn.plan.agents[name].output_key) is not None:
        output = output_of(turn, reply, name)
        await turn.apply([Set(key, reply.text if output is None else output)])


async def enter(body: Body, ctx: Context, call: AgentCall) -> Outcome[Reply]:
    """The innermost handler of an `agent` stack: one attempt, with the layers' edits made."""
    turn = turn_of(ctx)
    frame = turn.frames[ctx._path]
    if call.agent is not turn.plan.agents[ctx._agent_name]:
        raise TypeError("An `agent` layer cannot change the agent. Redirect on `handoff` instead.")
    if frame.depth > MAX_NESTING:
        message = f"Agents are nested over {MAX_NESTING} deep. Look for a cycle."
        return Failure(LimitExceeded(message))
    if turn.pause and (refusal := rejection(ctx)) is not None:
        return refusal
    path, earlier = turn.attempt(ctx._path)
    if earlier or call.message is not frame.message:
        turn.transfers.pop(ctx._path, None)
        messages = list(frame.messages)
        for index in reversed(range(len(messages))):
            if messages[index] == frame.message:
                messages[index] = call.message
                break
        frame = frame._replace(messages=(*messages, *earlier), message=call.message)
    return _noted(turn, path, await body(ctx, path, frame))


async def delegate(name: str, ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
    """Run an agent as a tool."""
    turn = turn_of(ctx)
    message = Message.user(call.args["request"])
    path, earlier = turn.attempt(ctx._path)
    frame = Frame((message, *earlier), message, None, True, turn.frame_around(ctx).depth + 1)
    result = _noted(turn, path, await follow(ctx.muted(), name, path, frame))

    def as_result(reply: Reply) -> ToolResult:
        output = output_of(turn, reply, name)
        return ToolResult(reply.text if output is None else output)

    return result.map(as_result)
