"""What a trace costs: python -m tests.benchmarks.tracing"""

import asyncio
from time import process_time

from middlewares import redact
from pipeline import Agent, Hooks, Message, Runner
from pipeline.testing import Scripted
from tests.helpers import passing

HISTORY = [
    message
    for index in range(100)
    for message in (
        Message.user(f"Write to guest{index}@example.com. " + "word " * 40),
        Message.model(f"Answer {index}. " + "word " * 40),
    )
]


async def milliseconds(layers, trace):
    """The least CPU time of 30 turns, each in a new session with the same history."""
    runner = Runner(Agent("a", model=Scripted("ok", repeat=True), hooks=Hooks(model=layers)))
    times = []
    for index in range(30):
        began = process_time()
        (await runner.run("hi", history=HISTORY, session_id=str(index), trace=trace)).unwrap()
        times.append(process_time() - began)
    return min(times) * 1000


async def main():
    stacks = {"no edits": [passing] * 50, "100 edits": [*[passing] * 49, redact(on="both")]}
    for name, layers in stacks.items():
        off, on = await milliseconds(layers, False), await milliseconds(layers, True)
        print(f"{name}: {off:.2f} ms untraced, {on:.2f} ms traced")


if __name__ == "__main__":
    asyncio.run(main())
