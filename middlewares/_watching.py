"""What the observers share: one vocabulary for calls and for how they end."""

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


def content_options(contents: bool) -> dict[str, bool]:
    """The options to show. A "false" from the environment must not switch contents on."""
    if not isinstance(contents, bool):
        raise TypeError("`contents` must be True or False.")
    return {"contents": True} if contents else {}


def subject(ctx: Context, payload: object) -> tuple[str, str]:
    """The hook point, and the name of the model, tool or agent that is being called."""
    if isinstance(payload, ModelRequest):
        return "model", payload.model
    if isinstance(payload, ToolCall):
        return "tool", payload.name[:_MAX_NAME]
    if isinstance(payload, AgentCall):
        return "agent", payload.agent.name
    if isinstance(payload, Handoff):
        return "handoff", payload.target
    return ("run", ctx.agent_name) if isinstance(payload, Message) else ("call", "")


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
