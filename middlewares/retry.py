"""Try a failed model or tool call again."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from returns.result import Failure

from middlewares._parts.options import (
    check_counts,
    check_function,
    check_seconds,
)
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    LimitExceeded,
    ModelError,
    Outcome,
    ToolError,
    describe,
    resolved,
    streaming,
)

if TYPE_CHECKING:
    from tenacity import RetryCallState

__all__ = ["retry"]


def retry(
    attempts: int = 3,
    *,
    delay: float = 0.5,
    max_delay: float = 60,
    errors: type[Exception] | Iterable[type[Exception]] = (),
    sleep: Callable[[float], object] = asyncio.sleep,
) -> Layer[Any, Any]:
    """Call `next` again after a `retryable` failure, unless a chunk has already gone out.

    Args:
        attempts: The most calls to make, the first included. The last failure is the result.
        delay: The longest first wait, in seconds. Waits are random, and their range doubles.
        max_delay: The longest wait. A failure's `retry_after` is always waited out, so one that
            asks for longer than this is not retried.
        errors: Exceptions that are worth a retry too, when a tool or a model raises them.
        sleep: What waits, sync or async. In a test, `sleep=waits.append` takes no time.
    """
    check_counts(attempts=attempts)
    check_seconds(delay=delay, max_delay=max_delay, zero=True)
    causes = tuple(errors) if isinstance(errors, Iterable) else (errors,)
    if not all(isinstance(it, type) and issubclass(it, Exception) for it in causes):
        raise TypeError("`errors` must be a list of exception classes, such as [ConnectionError].")
    check_function(sleep, "`sleep`", "seconds")

    def worth_retrying(result: Outcome[Any]) -> bool:
        match result:
            case Failure(ModelError() | ToolError() | LimitExceeded() as failure):
                passing = failure.retryable or isinstance(failure.cause, causes)
                return passing and (failure.retry_after or 0) <= max_delay
            case Failure(Crashed(cause=cause)):
                return isinstance(cause, causes)
        return False

    async def go_on(
        first: Outcome[Any], ctx: Context, payload: Any, next: Handler[Any, Any]
    ) -> Outcome[Any]:
        import tenacity

        jitter = tenacity.wait_random_exponential(multiplier=delay, max=max_delay)
        made, last = [first], first

        async def attempt() -> Outcome[Any]:
            nonlocal last
            last = made.pop() if made else await next(ctx, payload)
            return last

        def wait(state: "RetryCallState") -> float:
            asked: float = getattr(last.failure(), "retry_after", None) or 0
            return min(asked + jitter(state), max_delay)

        async def pause(seconds: float) -> None:
            await resolved(sleep(float(seconds)))

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda it: worth_retrying(it) and not ctx.delivered),
            stop=tenacity.stop_after_attempt(attempts),
            wait=wait,
            sleep=pause,
            retry_error_callback=lambda _: last,
        )(attempt)

    @describe("retry", {"attempts": attempts}, points=["model", "tool"])
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        result = await next(ctx, payload)
        if type(result) is Failure and worth_retrying(result):
            return await go_on(result, ctx, payload, next)
        return result

    return layer
