"""A layer's pause as one of the SDK's own interruptions, and what a person decides about it."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from agents import RunState, ToolApprovalItem, ToolTimeoutError
from agents.tool_context import ToolContext
from attrs import asdict
from openai.types.responses import ResponseFunctionToolCall

from pipeline import (
    Add,
    Approve,
    Context,
    Delete,
    Edit,
    InvalidInput,
    Paused,
    Pending,
    Reject,
    thaw,
)
from pipeline.hosts.openai_agents import sdk
from pipeline.hosts.openai_agents.turn import Turn
from pipeline.hosts.translation import cannot_wait
from pipeline.values.pauses import Decision, Path

_DECISIONS: dict[str, Any] = {kind.__name__: kind for kind in (Approve, Reject, Edit)}


def pending_at(turn: Turn, at: Path, pause: Paused) -> Pending:
    """What a call that has paused waits for. It raises if no interruption can ask for that."""
    pending = turn.host.run.waiting.get(at)
    if pending is None or pending.call is None:
        raise pause
    if pending.kind == "credential":
        turn.host.run.withdraw(at)
        raise cannot_wait(pause, "A `RunState` would store the secret. Pass it in the context.")
    return pending


def shown(pending: Pending) -> Any:
    """The `raw_item` of its interruption."""
    assert pending.call
    call = {"type": "function_call", "call_id": pending.id, "name": pending.call.name}
    call["arguments"] = json.dumps(pending.call.args, ensure_ascii=False)
    about = {"reason": pending.reason, "agent_name": pending.agent_name}
    return ResponseFunctionToolCall.model_validate(call | about)


def _is_ours(item: ToolApprovalItem) -> bool:
    return hasattr(item.raw_item, "reason") and hasattr(item.raw_item, "agent_name")


def decide(state: RunState[Any, Any], item: ToolApprovalItem, decision: Decision) -> None:
    """Answer a layer's interruption with `Approve`, `Reject` or `Edit`.

    `state.approve` and `state.reject` do too, but can neither edit a call nor say who decided.
    """
    if type(decision) not in _DECISIONS.values():
        raise InvalidInput(f"Expected Approve, Reject or Edit, not {type(decision).__name__}.")
    if not _is_ours(item):
        raise InvalidInput(
            "No layer made this interruption. Use `state.approve` or `state.reject`."
        )
    said = [type(decision).__name__, thaw(asdict(decision, recurse=False))]
    # Only a rejection has a message. The id cannot be guessed, so no reason passes for this one.
    state.reject(item, rejection_message=f"{item.call_id}{json.dumps(said)}")


def take_decision(turn: Turn, context: ToolContext[Any], at: Path) -> None:
    """Give the run what was decided about this call, if it was waiting."""
    pending = turn.host.run.waiting.get(at)
    held = pending and sdk.interrupted(context)
    if not (pending and held):
        return
    if verdict := sdk.held_verdict(held, pending.id):
        turn.host.run.resume({pending.id: _decision(pending, verdict.approved, verdict.message)})
    if verdict and verdict.always:
        turn.host.notes[_question(shown(pending))] = [verdict.approved, verdict.message]
    sdk.forget_interruption(context)


def _decision(pending: Pending, approved: bool, message: str) -> Decision:
    if not approved and message.startswith(f"{pending.id}["):
        kind, fields = json.loads(message.removeprefix(pending.id))
        return _DECISIONS[kind](**fields)  # type: ignore[no-any-return]
    return Approve() if approved else Reject(message)


# `always_approve` and `always_reject`


def _question(call: Any) -> str:
    """An answer for one agent, tool and reason says nothing of another."""
    return f"always:{json.dumps([call.agent_name, call.name, call.reason])}"


def decide_as_before(turn: Turn, pending: Pending) -> bool:
    """Answer it, if a person has answered the same question for the rest of the run."""
    if answer := turn.host.notes.get(_question(shown(pending))):
        turn.host.run.resume({pending.id: _decision(pending, *answer)})
    return bool(answer)


def spread(state: RunState[Any, Any]) -> None:
    """Give such an answer to the parallel calls too. The SDK makes none that is undecided."""
    ours = [item for item in state.get_interruptions() if _is_ours(item)]
    asked = [(item, _question(item.raw_item), sdk.verdict(state, item)) for item in ours]
    always = {question: said for _, question, said in asked if said and said.always}
    for item, question, said in asked:
        if said or question not in always:
            continue
        if always[question].approved:
            state.approve(item)
        else:
            state.reject(item, rejection_message=always[question].message or None)


# A state that is resumed twice


async def once(turn: Turn, ctx: Context, tool: Callable[[], Awaitable[Any]]) -> Any:
    """Run the tool of a decided call, unless another resume of the same state has run it."""
    mark = f"private:ran:{ctx.call_id}"
    if mark in turn.host.notes:  # A layer's retry, or an agent that goes on.
        return await tool()
    run = turn.host.run
    if (await run.services.apply(run.key, [Add(mark, 1)]))[mark] > 1:
        raise InvalidInput(
            "This state was resumed before, and its call was made then. It was not made again. "
            "Go on from that run's result or state, or reject the call."
        )
    turn.host.notes[mark] = True
    try:
        return await tool()
    except Exception as error:
        if not isinstance(error, ToolTimeoutError):  # The tool raised, so it may be tried again.
            del turn.host.notes[mark]
            await run.services.apply(run.key, [Delete(mark)])
        raise
