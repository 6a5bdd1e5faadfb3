"""One vocabulary for calls and for how they end."""

from typing import Any

from returns.result import Failure, Success

from pipeline import (
    AgentCall,
    Blocked,
    Cancelled,
    Context,
    Denied,
    Handoff,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Paused,
    ToolCall,
    ToolResult,
)

CANCELLED: Outcome[Any] = Failure(Cancelled("Cancelled."))  # Stands until `next` returns.
_MAX_NAME = 128  # A model may make up a tool's name, of any length.
_NOT_FAULTS = {Blocked: "blocked", Denied: "denied", Paused: "paused", Cancelled: "cancelled"}
_POINTS = {
    Message: "run",
    AgentCall: "agent",
    ModelRequest: "model",
    ToolCall: "tool",
    Handoff: "handoff",
}


def point_of(payload: object) -> str:
    """The hook point that has this kind of payload."""
    return _POINTS.get(type(payload), "call")


def subject(ctx: Context, payload: object) -> tuple[str, str]:
    """The hook point, and the name of the model, tool or agent that is being called."""
    match payload:
        case ModelRequest():
            name = payload.model
        case ToolCall():
            name = payload.name[:_MAX_NAME]
        case AgentCall():
            name = payload.agent.name
        case Handoff():
            name = payload.target
        case _:
            name = ctx.agent_name if isinstance(payload, Message) else ""
    return point_of(payload), name


def ending(result: Outcome[Any]) -> str:
    """One of "ok", "cached", "blocked", "denied", "paused", "cancelled" and "failed"."""
    if isinstance(result, Success):
        value = result.unwrap()
        if isinstance(value, ToolResult) and value.is_error:
            return "failed"
        return "cached" if isinstance(value, ModelResponse) and value.cached else "ok"
    failure = result.failure()
    return next((word for kind, word in _NOT_FAULTS.items() if isinstance(failure, kind)), "failed")


def error_type(result: Outcome[Any]) -> str:
    """The kind of a failure. Its message may quote a user or a provider, and this cannot."""
    return "ToolError" if isinstance(result, Success) else type(result.failure()).__name__
