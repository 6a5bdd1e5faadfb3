"""Tells what a layer did, from what went into it and what came out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from returns.result import Failure, Success

from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.values.failures import REFUSALS, Crashed, HookError
from pipeline.values.pauses import Paused
from pipeline.values.payloads import POINT_OF
from pipeline.values.verdicts import Action, Verdict


class Call(Protocol):
    """A call of a layer, or of its `next`. One with no `result` was cancelled."""

    @property
    def payload(self) -> Any: ...
    @property
    def result(self) -> Outcome[Any] | None: ...


class _Call(NamedTuple):
    payload: Any
    result: Outcome[Any] | None


def value_of(call: Call) -> Any:
    """The result, if it is a success."""
    return call.result.unwrap() if isinstance(call.result, Success) else None


def failure_of(call: Call) -> HookError | None:
    """The result, if it is a failure."""
    return call.result.failure() if isinstance(call.result, Failure) else None


def source_of(call: Call, nexts: Sequence[Call]) -> Call | None:
    """The call of `next` that a layer's successful result came of, if any did."""
    value = value_of(call)
    answers = [inner for inner in nexts if value is not None and value_of(inner) is not None]
    same = [inner for inner in answers if value_of(inner) is value]
    return (same or answers)[-1] if answers else None


def own_failure(call: Call, inside: Sequence[Call]) -> HookError | None:
    """The call's failure, unless it only handed that on. It may be a copy, with more filled in."""
    failure = failure_of(call)
    for other in map(failure_of, inside):
        if failure and other and (type(failure), failure.message) == (type(other), other.message):
            return None
    return failure


def reworded(call: Call, nexts: Sequence[Call]) -> HookError | None:
    """The failure from `next` that a layer handed on in other words, as a redactor may."""
    inner = failure_of(nexts[-1]) if nexts else None
    return inner if type(inner) is type(own_failure(call, nexts)) is not Crashed else None


def action_of(call: Call, nexts: Sequence[Call]) -> Action:
    """What a call itself did, given its calls of `next`."""
    if call.result is None:
        return "cancelled"
    in_other_words = reworded(call, nexts)
    if (failure := own_failure(call, nexts)) and not in_other_words:
        if isinstance(failure, REFUSALS):
            return "refused"
        if isinstance(failure, Paused):
            return "paused"
        return "crashed" if isinstance(failure, Crashed) else "failed"
    if len(nexts) > 1:
        return "retried"
    source = source_of(call, nexts)
    if source is None and isinstance(call.result, Success):
        return "answered"
    if in_other_words or _edited_payload(call, nexts):
        return "edited"
    return "edited" if source and _differ(value_of(source), value_of(call)) else "passed"


def _edited_payload(call: Call, nexts: Sequence[Call]) -> bool:
    return any(_differ(call.payload, inner.payload) for inner in nexts)


def _differ(one: object, other: object) -> bool:
    return one is not other and one != other


def verdict_of(
    ctx: Context,
    layer: str,
    payload: object,
    nexts: Sequence[tuple[Any, Outcome[Any] | None]],
    result: Outcome[Any] | None,
) -> Verdict:
    """What the named layer did with `payload`, in the words of a trace.

    `nexts` has the payload and the result of each call that it made of `next`. A result of `None`
    stands for a cancellation.
    """
    call, inner = _Call(payload, result), [_Call(*pair) for pair in nexts]
    action, failure, reason = action_of(call, inner), failure_of(call), ""
    if action == "edited":
        edited = payload if _edited_payload(call, inner) else failure or value_of(call)
        reason = f"It changed the {type(edited).__name__}."
    elif failure and action not in ("passed", "retried"):
        layer = failure.layer or layer  # That of a part, if this is a wrapper.
        reason = ctx.conceal(getattr(failure, "reason", "") or failure.message)
    return Verdict(layer, POINT_OF.get(type(payload), ctx.site.point), action, reason)
