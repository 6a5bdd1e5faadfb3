"""What became of a call, in the terms that a loop acts on."""

from typing import Any, Generic, TypeAlias, TypeVar

from attrs import define, field

from pipeline.core.layer import Outcome
from pipeline.core.site import Site
from pipeline.values.failures import Blocked, Denied, HookError, ToolError
from pipeline.values.messages import ToolCall, ToolResult
from pipeline.values.pauses import Pending
from pipeline.values.payloads import Reply

T = TypeVar("T")

WITHHELD = "The call or its result was withheld by a policy."
_STOPPED = "The run was stopped during this call, and it is not known whether it took effect."


@define
class Answered(Generic[T]):
    """Go on with `value`. For a tool that failed, it is the result that tells the model so.

    Every outcome also has the `result` that left the stack, and the `site` of the call.
    """

    value: T
    result: Outcome[Any] = field(eq=False, repr=False)
    site: Site = field(eq=False, repr=False)


@define
class Refused:
    """With a `ToolResult`, tell the model and go on. With a `Reply`, end the turn with it."""

    value: ToolResult | Reply
    result: Outcome[Any] = field(eq=False, repr=False)
    site: Site = field(eq=False, repr=False)


@define
class Suspended:
    """A person must decide. Keep `run.saved()`, and make the same call again in a later run."""

    pending: tuple[Pending, ...]
    result: Outcome[Any] = field(eq=False, repr=False)
    site: Site = field(eq=False, repr=False)


@define
class Failed:
    """End the turn with `error`."""

    error: HookError
    result: Outcome[Any] = field(eq=False, repr=False)
    site: Site = field(eq=False, repr=False)


Settled: TypeAlias = Answered[T] | Refused | Suspended | Failed


def unanswered(call: ToolCall, why: HookError | str) -> ToolResult:
    """What the model is told of a call that gave no value. A history needs one for every call."""
    if isinstance(why, Denied | ToolError):
        why = why.message or "The call was refused, or failed."
    elif isinstance(why, HookError):
        why = WITHHELD if isinstance(why, Blocked) else _STOPPED
    return ToolResult(why, name=call.name, call_id=call.id, is_error=True)
