"""Stop calling a model or a tool that keeps failing."""

from typing import Any

from returns.result import Failure

from middlewares._parts.calls import point_of
from middlewares._parts.circuits import LocalCircuits, RedisCircuits, Verdict
from middlewares._parts.digest import digest
from middlewares._parts.options import (
    check_counts,
    check_seconds,
    given,
)
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    ModelError,
    ModelResponse,
    Outcome,
    ToolCall,
    ToolError,
    describe,
    streaming,
)

__all__ = ["circuit_breaker"]


def circuit_breaker(
    failures: int = 5, *, reset_after: float = 30, store: str | None = None
) -> Layer[Any, Any]:
    """After `failures` faults in a row, fail at once, with a `ModelError` or a `ToolError`.

    Each model and tool of each app has a circuit. Refusals, pauses and bad requests are no faults.

    Args:
        failures: How many faults open a circuit.
        reset_after: The seconds after which one trial call is let through. Its success closes
            the circuit.
        store: A `redis://` URL, to share the circuits between processes.
    """
    check_counts(failures=failures)
    check_seconds(reset_after=reset_after)
    circuits = (
        LocalCircuits(failures, reset_after)
        if store is None
        else RedisCircuits(failures, reset_after, store)
    )

    @describe(
        "circuit_breaker",
        given(failures=failures, reset_after=reset_after, store=circuits.name),
        points=["model", "tool"],
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        is_tool = isinstance(payload, ToolCall)
        name = payload.name if is_tool else payload.model
        key = digest(ctx.app, point_of(payload), name)
        wait, trial = await circuits.enter(key)
        if wait:
            message = f"{name or 'The model'} keeps failing, so it was not called. Try again later."
            return Failure((ToolError if is_tool else ModelError)(message, retry_after=wait))
        result = await next(ctx, payload)
        if (verdict := _verdict(name, result)) != "undecided" or trial:
            await circuits.leave(key, verdict)
        return result

    return layer


def _verdict(name: str, result: Outcome[Any]) -> Verdict:
    """What a result says of the back end. One user's bad requests must not shut out the rest."""
    if not isinstance(result, Failure):
        answer = result.unwrap()
        return "undecided" if isinstance(answer, ModelResponse) and answer.cached else "worked"
    match result.failure():
        case ModelError(retryable=False, status=int(status)) if status < 500:
            return "undecided"
        case ModelError() | ToolError(retryable=True) | ToolError(cause=Exception()):
            return "failed"
        case Crashed(layer=culprit) if name and culprit == name:  # A model that raises.
            return "failed"
    return "undecided"
