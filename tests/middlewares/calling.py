"""What the tests of the cache and of the resilience layers share."""

import asyncio

from returns.result import Failure, Success

from pipeline import (
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Paused,
    Stack,
    ToolCall,
    guard,
)
from pipeline.testing import context

BUSY = ModelError("Busy.", retryable=True, status=503)
CALL = ToolCall("search", {"q": "x"}, "c1")


def asking(text):
    return ModelRequest([Message.user(text)])


def needs_approval():
    return guard(lambda ctx, _: None if ctx.decision else Paused("May I?"))


def passed(results):
    return sum(isinstance(result, Success) for result in results)


async def through(layer, payload, handler, **ids):
    """One call through a layer, on the caller's own loop."""
    return await Stack(layer).wrap(handler)(context(**ids), payload)


async def settled():
    """Let every task go as far as it can without a timer."""
    for _ in range(10):
        await asyncio.sleep(0)


async def fine(ctx, request):
    return Success(ModelResponse("ok"))


class Gate:
    """A model that waits to be opened. Its first calls give the `failures`."""

    def __init__(self, *failures):
        self.calls, self.failures, self.opened = 0, list(failures), asyncio.Event()

    async def __call__(self, ctx, request):
        self.calls += 1
        await self.opened.wait()
        await asyncio.sleep(0)
        return Failure(self.failures.pop(0)) if self.failures else await fine(ctx, request)
