"""CPU time of the everyday guards, per call: python -m tests.benchmarks.guards"""

import asyncio
import time

from returns.result import Success

from middlewares import authorize, guardrail, log
from pipeline import Message, ModelRequest, ModelResponse, Reply, Stack, ToolCall, ToolResult
from pipeline.testing import context

ANSWERS = {
    Message: Success(Reply("ok")),
    ModelRequest: Success(ModelResponse("ok")),
    ToolCall: Success(ToolResult("ok")),
}
QUESTION = "What is 2 + 3?"
PROSE = "lorem ipsum, " * 77


async def answer(ctx, payload):
    return ANSWERS[type(payload)]


async def microseconds(layer, make_payload):
    call, ctx, times = Stack(layer).wrap(answer), context(), []
    for _ in range(9):
        payloads = [make_payload() for _ in range(500)]
        started = time.process_time()
        for payload in payloads:
            await call(ctx, payload)
        times.append((time.process_time() - started) / len(payloads))
    return min(times) * 1e6


def after(length):
    history = [(Message.user, Message.model)[n % 2](PROSE[:200]) for n in range(length)]
    return lambda: ModelRequest([*history, Message.user(QUESTION)])


async def main():
    few, many = (guardrail(f"word{n}" for n in range(count)) for count in (3, 5000))
    cases = {
        "log, level off": (log(), lambda: ToolCall("add")),
        "authorize": (authorize({"add": ["user"]}), lambda: ToolCall("add")),
        "guardrail, 3 terms, 1 kB": (few, lambda: Message.user(PROSE)),
        "guardrail, 5,000 terms, 1 kB": (many, lambda: Message.user(PROSE)),
        **{f"guardrail, question after {n} messages": (many, after(n)) for n in (0, 100, 1000)},
    }
    for name, case in cases.items():
        print(f"{name:42}{await microseconds(*case):6.1f} µs")


if __name__ == "__main__":
    asyncio.run(main())
