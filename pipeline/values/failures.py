"""What can go wrong, as values. They travel inside `Failure`, and are exceptions only so that
`unwrap()` can chain them and a tool can raise them."""

from typing import TYPE_CHECKING, Any, Self, TypeVar

from attrs import asdict, field, frozen

from pipeline.values.usage import NO_USAGE, Usage
from pipeline.values.verdicts import Point

if TYPE_CHECKING:  # A trace holds effects, which need these failures.
    from pipeline.values.trace import Trace


@frozen(auto_exc=False)
class HookError(Exception):
    """The base of every failure.

    `layer` and `point` say who made it: a layer, or else the model or tool. They are filled in as
    it leaves its maker. One that ends a run carries that run's `usage` and `trace`.
    """

    message: str = ""
    cause: BaseException | None = field(default=None, kw_only=True, eq=False, repr=False)
    layer: str = field(default="", kw_only=True, eq=False, repr=False)
    point: Point | None = field(default=None, kw_only=True, eq=False, repr=False)
    usage: Usage = field(default=NO_USAGE, kw_only=True, eq=False, repr=False)
    trace: "Trace | None" = field(default=None, kw_only=True, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self.__cause__ = self.cause

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), _fields(self))

    def add_note(self, note: str) -> None:
        """As on any exception. Frameworks add notes, which attrs before 24.3 would refuse."""
        object.__setattr__(self, "__notes__", [*getattr(self, "__notes__", ()), note])

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed. Unlike `evolve`, it suits a subclass's `__init__`."""
        return _rebuilt(type(self), _fields(self) | changes).with_traceback(self.__traceback__)


E = TypeVar("E", bound=HookError)


def _fields(failure: HookError) -> dict[str, Any]:
    return asdict(failure, recurse=False) | vars(failure)


def _rebuilt(kind: type[E], fields: dict[str, Any]) -> E:
    failure = kind.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(failure, name, value)
    failure.__cause__ = failure.cause
    return failure


@frozen(auto_exc=False)
class Blocked(HookError):
    """The turn is refused. The user sees `message` as the reply; `reason` is for the program."""

    reason: str = field(default="", kw_only=True)


class Denied(HookError):
    """A tool call or handoff is refused. The model is told `message`, and the run goes on."""


@frozen(auto_exc=False)
class _Retryable(HookError):
    retryable: bool = field(default=False, kw_only=True)
    retry_after: float | None = field(default=None, kw_only=True)


class LimitExceeded(_Retryable):
    """A cap on calls, tokens, rate or size was reached. `retry_after` is in seconds, if known."""


@frozen(auto_exc=False)
class ModelError(_Retryable):
    """A model call failed. It says whether to retry and after how many seconds."""

    status: int | None = field(default=None, kw_only=True)


class ToolError(_Retryable):
    """A tool call failed. The model is told `message`, and the run goes on."""


class Crashed(HookError):
    """A layer or handler raised, or returned the wrong thing. `cause` is what it raised."""


class InvalidInput(HookError):
    """The caller's input does not fit the session, such as a decision for a stale id."""


class StoreError(HookError):
    """A store could not be read or written."""


class Conflict(StoreError):
    """Another run kept the session for too long."""


class Cancelled(HookError):
    """What an observer is shown when a call is cancelled. It is never a call's result."""


class HookWarning(UserWarning):
    """Something in the hooks does nothing, and can be removed."""


REFUSALS = (Blocked, Denied, LimitExceeded)
