"""One vocabulary for calls, for how they end and for what they spend."""

from typing import Any, TypeVar, cast

from attrs import evolve
from returns.result import Failure, Success

from pipeline import (
    AgentCall,
    Blocked,
    Cancelled,
    Context,
    Denied,
    Handoff,
    Message,
    ModelName,
    ModelRequest,
    ModelResponse,
    Outcome,
    Part,
    Paused,
    Thought,
    ToolCall,
    ToolResult,
    Usage,
)

P = TypeVar("P", bound=Part)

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


class Spending:
    """A meter for `ctx.with_spend`, which keeps what each model call used."""

    def __init__(self) -> None:
        self._spends: list[tuple[Usage, ModelName]] = []

    def __call__(self, usage: Usage, model: ModelName) -> None:
        if usage.total_tokens:
            self._spends.append((usage, model))

    def settled(self, payload: object, result: Outcome[Any]) -> list[tuple[Usage, ModelName]]:
        """Each call's usage and model. A layer may answer from a model that is not `metered`."""
        if not self._spends and isinstance(response := result.value_or(None), ModelResponse):
            self(response.usage, ModelName(response.model, getattr(payload, "model", "")))
        return self._spends


def concealed(ctx: Context, part: P) -> P:
    """A part without credentials, or anything that a layer of this run hides."""
    match part:
        case str():
            return cast(P, ctx.conceal(part))
        case ToolCall():
            return evolve(part, args=ToolResult(part.args).map_text(ctx.conceal).value)
        case ToolResult() | Thought():
            return cast(P, part.map_text(ctx.conceal))
    return part
