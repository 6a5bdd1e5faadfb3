"""What can go wrong, as values. They travel inside `Failure`, and are exceptions only so that
`unwrap()` can chain them and a tool can raise them."""

from __future__ import annotations

from typing import Any, TypeVar

from attrs import asdict, field, frozen

from pipeline.values.usage import NO_USAGE, Usage


@frozen(auto_exc=False)
class HookError(Exception):
    """The base of every failure. One that ends a run carries that run's `usage` and `trace`."""

    message: str = ""
    cause: BaseException | None = field(default=None, kw_only=True, eq=False, repr=False)
    usage: Usage = field(default=NO_USAGE, kw_only=True, eq=False, repr=False)
    trace: Any = field(default=None, kw_only=True, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self.__cause__ = self.cause

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), _fields(self))


E = TypeVar("E", bound=HookError)


def amended(failure: E, **changes: Any) -> E:
    """Like `evolve`, but a user's subclass may have an `__init__` of its own."""
    return _rebuilt(type(failure), _fields(failure) | changes)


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


@frozen(auto_exc=False)
class Crashed(HookError):
    """A layer or handler raised, or returned the wrong thing. `cause` is what it raised."""

    layer: str = field(default="", kw_only=True)


class InvalidInput(HookError):
    """The caller's input does not fit the session, such as a decision for a stale id."""


class StoreError(HookError):
    """A store could not be read or written."""


class Conflict(StoreError):
    """Another run kept the session for too long."""


class Cancelled(HookError):
    """What an observer is shown when a call is cancelled. It is never a call's result."""


class HookWarning(UserWarning):
    """Hooks were built in a way that lets something past a policy."""
