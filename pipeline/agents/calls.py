"""Answering the calls in a model's message: each gets one result, whatever becomes of it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attrs import evolve
from returns.result import Failure, Success

from pipeline.agents.journal import HELD, WITHHELD, error_result
from pipeline.agents.turn import first_failure, turn_of
from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome
from pipeline.runtime.tools import runner_of
from pipeline.stores.base import Transfer
from pipeline.values.events import ToolFinished, ToolStarted
from pipeline.values.failures import Blocked, Crashed, Denied, HookError, LimitExceeded, ToolError
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Edit, Path, Paused, Reject
from pipeline.values.payloads import Handoff, Tool

if TYPE_CHECKING:
    from pipeline.agents.loop import Kit

MAX_CALLS = 1000  # In one model message.
_TRANSFERRED = "The conversation was handed over."


async def answer_together(
    kit: Kit, parent: Context, path: Path, calls: Sequence[ToolCall], seen: tuple[Message, ...]
) -> list[ToolResult] | Outcome[Any]:
    """The results in order, or the failure that ends the agent.

    Tools run at once, and none is cancelled for another's failure. A handoff waits for them all.
    """
    if len(calls) > MAX_CALLS:
        return Failure(LimitExceeded(f"The model made over {MAX_CALLS} calls in one message."))
    async with asyncio.TaskGroup() as group:
        tasks = {
            index: group.create_task(answer(kit, parent, (*path, index), call))
            for index, call in enumerate(calls)
            if call.name not in kit.transfers
        }
    outcomes = {index: task.result() for index, task in tasks.items()}
    failure = first_failure([it for it in outcomes.values() if not isinstance(it, ToolResult)])
    if failure is not None:
        return failure
    results = {index: it for index, it in outcomes.items() if isinstance(it, ToolResult)}
    expected = [
        results.get(i) or _stamped(ToolResult(_TRANSFERRED), c) for i, c in enumerate(calls)
    ]
    for index, call in enumerate(calls):
        if index not in results:
            messages = (*seen, Message("tool", expected))
            outcome = await answer(kit, parent, (*path, index), call, messages)
            if not isinstance(outcome, ToolResult):
                return outcome
            expected[index] = outcome
    return expected


async def answer(
    kit: Kit, parent: Context, path: Path, call: ToolCall, messages: tuple[Message, ...] = ()
) -> ToolResult | Outcome[Any]:
    """One call's stored result, or the failure that ends the agent."""
    turn = turn_of(parent)
    if turn.pause and (finished := turn.journal.get(path)) is not None:
        if transferred := turn.journal.get((*path, 0)):
            turn.transfers[parent._path] = transferred
        return finished  # type: ignore[no-any-return]
    ctx = Context(turn, turn.state, kit.agent.name, path, None, kit.tools.get(call.name), call.id)
    if turn.pause and path in turn.undecided:
        return turn.failed(Failure(Paused()), ctx)  # type: ignore[no-any-return]

    decision = ctx.decision if turn.pause else None
    asked = evolve(call, args=decision.args) if isinstance(decision, Edit) else call
    outcome: Outcome[ToolResult]
    if call.name in kit.transfers:
        outcome = await _hand_off(kit, ctx, parent._path, kit.transfers[call.name], messages)
    elif call.malformed is not None:  # With no arguments, there is nothing for a layer to judge.
        outcome = Failure(ToolError("The arguments were not a complete JSON object. Try again."))
    else:
        outcome = await kit.tool(ctx, asked)
    if isinstance(decision, Reject) and not _is_fault(outcome):
        outcome = _rejected(ctx, decision)  # Whatever a layer answered, or asked for again.

    if type(outcome) is Success:
        result = outcome.unwrap()
    elif isinstance(failure := outcome.failure(), Paused):
        return turn.failed(outcome, ctx, asked)  # type: ignore[no-any-return]
    else:
        result = error_result(call, _told(failure))
    if isinstance(decision, Edit):
        result = _noting_edit(result, decision)
    if result.ends_loop and (loop_exit := turn.frames[parent._path].loop_exit):
        turn.journal.note(loop_exit, ToolResult(None))
    await turn.journal.write(path, result := _stamped(result, call))
    return outcome if _is_fault(outcome) else result


def _is_fault(outcome: Outcome[Any]) -> bool:
    return type(outcome) is not Success and not isinstance(
        outcome.failure(), Denied | ToolError | Paused
    )


def _told(failure: HookError) -> str:
    if isinstance(failure, Denied | ToolError):
        return failure.message or "The call was refused, or failed."
    if isinstance(failure, Blocked):
        return WITHHELD
    return "The run was stopped during this call, and it is not known whether it took effect."


def _rejected(ctx: Context, decision: Reject) -> Outcome[Any]:
    ran = turn_of(ctx).journal.get((*ctx._path, HELD)) is not None
    what = (
        "The call ran, but a person withheld its result." if ran else "A person declined this call."
    )
    return Failure(Denied(f"{what} {decision.reason}".strip()))


def _noting_edit(result: ToolResult, edit: Edit) -> ToolResult:
    if result.final:
        return result  # It is the reply, which no model reads first.
    note = "A person changed the arguments of this call."
    return evolve(result, value={"note": note, "arguments": edit.args, "result": result.value})


def _stamped(result: ToolResult, call: ToolCall) -> ToolResult:
    if result.call_id == call.id and result.name == call.name:
        return result
    return evolve(result, name=call.name, call_id=call.id)


def dispatcher(tools: Sequence[Tool]) -> Handler[ToolCall, ToolResult]:
    """The innermost handler of an agent's `tool` stack."""
    runners = {tool.name: runner_of(tool) for tool in tools}

    async def tool(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
        turn = turn_of(ctx)
        if turn.pause and isinstance(decision := ctx.decision, Reject):
            return _rejected(ctx, decision)
        if (run := runners.get(call.name)) is None:
            return Failure(ToolError(f"There is no tool named {call.name!r}."))
        if turn.pause and (held := turn.held(ctx._path, call)):
            turn.answers[ctx._path] = call, (again := Success(held))
            return again
        emit = turn.emit if turn.emit and not turn.frame_around(ctx).quiet else None
        if emit:
            await resolved(emit(ToolStarted(call.name, call.id, ctx.agent_name)))
        turn.tool_started, ok = True, False
        try:
            result = await run(ctx, call)
            if ok := type(result) is Success:
                turn.answers[ctx._path] = call, result
            return result
        finally:
            if emit:
                emit(ToolFinished(call.name, call.id, ctx.agent_name, ok))

    return tool


async def transfer(ctx: Context, handoff: Handoff) -> Outcome[Handoff]:
    """The innermost handler of the `handoff` stack."""
    return _rejected(ctx, ctx.decision) if isinstance(ctx.decision, Reject) else Success(handoff)


async def _hand_off(
    kit: Kit, ctx: Context, source: Path, target: str, messages: tuple[Message, ...]
) -> Outcome[ToolResult]:
    turn = turn_of(ctx)
    if source in turn.transfers:
        return Failure(ToolError("Only one handoff can be made at a time."))
    turn.handoffs += 1
    if turn.handoffs > (cap := turn.plan.limits.handoffs):
        advice = "If that many are expected, raise Runner(max_handoffs=...)."
        return Failure(LimitExceeded(f"The run reached its cap of {cap} handoffs. {advice}"))
    result = await kit.handoff(ctx, Handoff(kit.agent.name, target, messages))
    if type(result) is not Success or isinstance(ctx.decision, Reject):
        return result.map(lambda _: ToolResult(None))
    handoff = result.unwrap()
    if handoff.target not in turn.plan.agents:
        known = ", ".join(turn.plan.agents)
        message = f"A handoff was redirected to {handoff.target!r}. The agents are {known}."
        return Failure(Crashed(message, layer="handoff"))
    edited = None if handoff.messages == messages else handoff.messages
    turn.transfers[source] = made = Transfer(handoff.target, edited)
    turn.journal.note((*ctx._path, 0), made)
    return Success(ToolResult(_TRANSFERRED))
