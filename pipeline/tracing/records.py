"""A call as it was seen, before anything is compared or hidden. It only points at shared values."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from attrs import Factory, define
from returns.result import Failure, Success

from pipeline.core.layer import Outcome
from pipeline.values.effects import Effect
from pipeline.values.failures import Blocked, Crashed, Denied, HookError, LimitExceeded
from pipeline.values.pauses import Paused
from pipeline.values.verdicts import Action, Point

_FAILURES: dict[type[HookError], Action] = {
    Blocked: "refused",
    Denied: "refused",
    LimitExceeded: "refused",
    Paused: "paused",
    Crashed: "crashed",
}


@define(eq=False, repr=False)
class Record:
    """`beneath` counts the layers and the handler further in. No `result` means cancelled."""

    name: str
    point: Point
    subject: str
    agent_name: str
    payload: object
    beneath: int = 0
    outermost: bool = False
    start: float = Factory(perf_counter)
    end: float | None = None
    result: Outcome[Any] | None = None
    effects: list[Effect] = Factory(list)
    children: list["Record"] = Factory(list)

    def walk(self) -> Iterator["Record"]:
        """This call and all inside it, each before its children."""
        waiting = [self]
        while waiting:
            yield (record := waiting.pop())
            waiting += reversed(record.children)

    @property
    def value(self) -> object:
        """The result, if it is a success."""
        return self.result.unwrap() if isinstance(self.result, Success) else None

    @property
    def failure(self) -> HookError | None:
        """The result, if it is a failure."""
        return self.result.failure() if isinstance(self.result, Failure) else None

    @property
    def nexts(self) -> list["Record"]:
        """A layer's calls of `next`."""
        return self.children if self.beneath else []

    @property
    def source(self) -> "Record | None":
        """The call of `next` that a layer's successful result came of, if any did."""
        answers = [it for it in self.nexts if it.value is not None and self.value is not None]
        same = [it for it in answers if it.value is self.value]
        return (same or answers)[-1] if answers else None

    @property
    def reworded(self) -> HookError | None:
        """The failure from `next` that a layer handed on in other words, as a redactor may."""
        inner = self.nexts[-1].failure if self.nexts else None
        alike = type(inner) is type(self.failure) is not Crashed
        return inner if alike and self._own_failure else None

    @property
    def _own_failure(self) -> bool:
        failure = self.failure
        return failure is not None and not any(_same(failure, it.failure) for it in self.children)

    @property
    def outcome(self) -> Action:
        """What this call itself did."""
        if self.result is None:
            return "cancelled"
        failure = self.failure
        if self._own_failure and not self.reworded:
            return next(
                (it for kind, it in _FAILURES.items() if isinstance(failure, kind)), "failed"
            )
        if len(self.nexts) > 1:
            return "retried"
        source = self.source
        if failure is None and source is None:
            return "answered"
        edited = self.reworded or any(_differ(self.payload, it.payload) for it in self.nexts)
        return "edited" if edited or (source and _differ(source.value, self.value)) else "passed"


def _same(one: HookError, other: HookError | None) -> bool:
    """The runner adds to a failure on its way out, so it may not be the very same."""
    return other is not None and (type(one), one.message) == (type(other), other.message)


def _differ(one: object, other: object) -> bool:
    return one is not other and one != other
