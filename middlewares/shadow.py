"""Tries a policy on live traffic, and lets it change nothing."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, overload

from attrs import evolve, frozen
from returns.result import Failure

from middlewares._parts.digest import digest
from middlewares._parts.options import check_function, check_seconds
from middlewares._parts.turns import turn_key
from pipeline import (
    Context,
    Handler,
    Hooks,
    Layer,
    Middleware,
    ModelName,
    Outcome,
    Paused,
    Set,
    Stack,
    Trial,
    Usage,
    Verdict,
    as_async,
    describe,
    streaming,
    verdict_of,
)

__all__ = ["shadow"]

logger = logging.getLogger(__name__)

Report = Callable[[Any, Verdict], object]
_running: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.
# For each trial, the context variables that its layers have set round the call under way.
_variables = ContextVar[Mapping[Trial, Mapping[ContextVar[Any], Any]]]("hookstack_shadow")


@overload
def shadow(
    layer: Hooks, *, report: Report | None = None, wait: float = 0.1, timeout: float = 30
) -> Hooks: ...
@overload
def shadow(
    layer: Middleware[Any, Any],
    *,
    report: Report | None = None,
    wait: float = 0.1,
    timeout: float = 30,
) -> Layer[Any, Any]: ...
def shadow(
    layer: Middleware[Any, Any] | Hooks,
    *,
    report: Report | None = None,
    wait: float = 0.1,
    timeout: float = 30,
) -> Layer[Any, Any] | Hooks:
    """Run a layer, or `Hooks`, beside each real call, for its verdict alone.

    The real call goes on at once, as it came. The layer runs in a task of its own, where `next`
    gives it the real result. What it writes to state is kept in memory, and only it sees that.

    Args:
        layer: What to try.
        report: A function of `(ctx, verdict)`, for each call that the layer would not simply have
            passed. By default, those are logged.
        wait: The seconds for which a real result waits for a verdict. A later one is reported late.
        timeout: The seconds after the real result at which the layer is cancelled.
    """
    if report is not None:
        check_function(report, "`report`", "ctx", "verdict")
    check_seconds(zero=True, wait=wait)
    check_seconds(timeout=timeout)
    options = _Options(Trial(), as_async(_log if report is None else report), wait, timeout)
    if isinstance(layer, Hooks):
        return layer.map(lambda _, stack: [_shadowing(stack, options)] if stack else [])
    if not (stack := Stack(layer)):
        raise ValueError("There is no layer in this stack to try.")
    return _shadowing(stack, options)


async def _log(ctx: Context, verdict: Verdict) -> None:
    said = verdict.layer, verdict.outcome, verdict.point, verdict.reason, ctx.invocation_id
    logger.warning("%s would have %s on `%s`: %r (run %s)", *said)


@frozen
class _Options:
    trial: Trial
    report: Callable[[Context, Verdict], Any]
    wait: float
    timeout: float


def _shadowing(stack: Stack[Any, Any], options: _Options) -> Layer[Any, Any]:
    singly = [Stack(part) for part in stack]  # A stack turns what a layer raises into a failure.

    # It is no `wrapper`, as the runtime would take the layers in one for real policies.
    @describe(
        f"shadow({', '.join(part.name for part in stack)})",
        points=[point for point in stack[0].points if all(point in part.points for part in stack)],
        keeps=options.trial,
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if ctx.rehearsal:
            return await next(ctx, payload)
        call = _Shadowed(ctx, options)
        task = asyncio.create_task(call.rehearse(singly, payload))
        _running.add(task)
        task.add_done_callback(_running.discard)
        outer = _variables.get({})
        try:
            await asyncio.sleep(0)  # So that it sees the state as it was before the call.
            _variables.set({**outer, options.trial: call.variables})
            result = await next(ctx.with_spend(call.spend), payload)
        except BaseException:
            task.cancel()
            raise
        finally:
            _variables.set(outer)
        call.finish(result)
        await asyncio.wait([task], timeout=options.wait)
        return result

    return layer


class _Shadowed:
    """One real call, and the rehearsal beside it."""

    def __init__(self, ctx: Context, options: _Options) -> None:
        self._real, self._options = ctx, options
        self._ctx = ctx.rehearsing(options.trial)
        self._result: asyncio.Future[Outcome[Any]] = asyncio.get_running_loop().create_future()
        self._spent: list[tuple[Usage, ModelName]] = []
        self._verdicts: list[Verdict] = []
        self._deadline: asyncio.Timeout | None = None
        self._before = copy_context()
        self.variables = dict(_variables.get({}).get(options.trial, {}))

    def spend(self, usage: Usage, model: ModelName) -> None:
        self._spent.append((usage, model))

    def finish(self, result: Outcome[Any]) -> None:
        self._result.set_result(result)
        if self._deadline is not None:
            self._deadline.reschedule(self._result.get_loop().time() + self._options.timeout)

    async def rehearse(self, layers: Sequence[Stack[Any, Any]], payload: Any) -> None:
        for variable, value in self.variables.items():
            variable.set(value)
        try:
            async with asyncio.timeout(None) as self._deadline:
                await self._through(layers, self._ctx, payload)
        except TimeoutError:
            pass  # Its verdict is "cancelled".
        finally:
            self._deadline = None
        result = await asyncio.shield(self._result)
        paused = isinstance(result, Failure) and isinstance(result.failure(), Paused)
        for verdict in self._verdicts:
            await self._tell(verdict, paused)

    async def _through(
        self, layers: Sequence[Stack[Any, Any]], ctx: Context, payload: Any
    ) -> Outcome[Any]:
        """Call the layers, and note the verdict of each."""
        if not layers:
            return await self._answer(ctx)
        nexts: list[Any] = []

        async def next(ctx: Context, payload: Any) -> Outcome[Any]:
            answer = await self._through(layers[1:], ctx, payload)
            nexts.append((payload, answer))
            return answer

        result = None
        try:
            result = await layers[0](ctx, payload, next)
            return result
        finally:
            self._verdicts.append(verdict_of(ctx, layers[0][0].name, payload, nexts, result))

    async def _answer(self, ctx: Context) -> Outcome[Any]:
        """The real call's result and spend, however often it is asked for."""
        now = copy_context().items()
        self.variables |= {key: new for key, new in now if self._before.get(key) is not new}
        result = await asyncio.shield(self._result)
        while self._spent:
            ctx.spend(*self._spent.pop(0))
        await ctx.apply()  # For what the real call wrote.
        return result

    async def _tell(self, verdict: Verdict, paused: bool) -> None:
        """Report a verdict once, though a call that pauses comes this way again."""
        ctx = self._ctx
        verdict = evolve(verdict, reason=self._real.conceal(verdict.reason))
        if paused or ctx.resumed:
            told = turn_key(ctx, f"shadow:{digest(ctx.call_key, verdict.layer, verdict.outcome)}")
            if told in ctx.latest().state or (paused and verdict.outcome == "passed"):
                return
            await ctx.apply(Set(told, True))
        try:
            self._real.announce(verdict)
            if verdict.outcome != "passed":
                await self._options.report(ctx, verdict)
        except Exception as error:
            logger.warning("The `report` of shadow raised %s.", type(error).__name__)
