"""The stack that users really run, as history grows: python -m tests.benchmarks.everyday"""

import asyncio
import gc
import logging
import os
import resource
import sys
import tempfile
from itertools import count
from statistics import median
from time import perf_counter

from google import genai
from google.genai import types
from returns.result import Success

from middlewares import authorize, cache, guardrail, log, redact, retry
from pipeline import Agent, Hooks, Message, ModelResponse, Runner, ToolCall
from pipeline.models import Gemini
from tests.loopback import Loopback, Reply

SIZES = (10, 100, 1000)
ROUNDS, SECONDS = 3, 1.0
ARGS, ANSWER = {"a": 2, "b": 3}, "The sum is 5. Is there anything else that I can do for you?"
MODEL = "gemini-3.5-flash"
IDS = {"user_id": "user", "session_id": "session"}
serial = count()


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def instant(ctx, request):
    answered = request.messages[-1].role == "tool"
    return Success(ModelResponse(Message.model(ANSWER if answered else ToolCall("add", ARGS))))


def served(request):
    answered = "functionResponse" in request.body["contents"][-1]["parts"][0]
    part = {"text": ANSWER} if answered else {"functionCall": {"name": "add", "args": ARGS}}
    content = {"role": "model", "parts": [part]}
    return Reply({"candidates": [{"content": content, "finishReason": "STOP"}]})


def everyday(model, store=None, logger="quiet"):
    hooks = Hooks(
        model=[log(logger), guardrail(["hack", "exploit"]), redact(), cache(), retry()],
        tool=[log(logger), authorize({"add": ["user"]})],
    )
    return Runner(Agent("agent", model=model, tools=[add], hooks=hooks), store=store)


def prompt():
    return f"Question {next(serial)}: what is 2 + 3?"  # Never asked before, so the cache misses.


def past(size):
    return [("model" if i % 2 else "user", f"{i:04} " + "lorem ipsum, " * 15) for i in range(size)]


def on_runner(runner):
    """Seconds for the next turn of a live session that has `size` messages."""

    async def sample(size):
        history = [Message(role, [text]) for role, text in past(size - 8)]
        (
            await runner.run(prompt(), history=history, **IDS)
        ).unwrap()  # This one reads every message.
        (await runner.run(prompt(), **IDS)).unwrap()
        began = perf_counter()
        result = await runner.run(prompt(), **IDS)
        seconds = perf_counter() - began
        assert result.unwrap().text == ANSWER
        assert len((await runner.session(**IDS)).messages) == size + 4
        await runner.delete_session(**IDS)
        return seconds

    return sample


def on_sdk(url):
    """The same turn by hand, with the history kept as the SDK's own types."""
    options = types.HttpOptions(base_url=url, api_version="v1beta")
    client = genai.Client(api_key="dummy", vertexai=False, http_options=options)
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    config = types.GenerateContentConfig(
        tools=[{"function_declarations": [{"name": "add", "parameters_json_schema": schema}]}],
        automatic_function_calling={"disable": True},
    )

    async def sample(size):
        contents = [types.Content(role=role, parts=[{"text": text}]) for role, text in past(size)]
        began = perf_counter()
        part = types.Part(text=prompt())
        while True:
            contents.append(types.Content(role="user", parts=[part]))
            got = await client.aio.models.generate_content(
                model=MODEL, contents=contents, config=config
            )
            contents.append(got.candidates[0].content)
            if not got.function_calls:
                assert got.text == ANSWER
                return perf_counter() - began
            value = await add(**got.function_calls[0].args)
            part = types.Part.from_function_response(name="add", response={"output": value})

    return sample


async def turns_by_history(folder, server):
    written = logging.getLogger("written")
    written.addHandler(logging.FileHandler(os.devnull))
    written.setLevel(logging.INFO)
    gemini = Gemini(MODEL, api_key="dummy", base_url=server.url)
    cases = {
        "in memory": on_runner(everyday(instant)),
        "in memory, log lines written": on_runner(everyday(instant, logger=written)),
        "SQLite": on_runner(everyday(instant, f"sqlite:///{folder}/bench.db")),
        "Gemini on loopback": on_runner(everyday(gemini)),
        "bare SDK on loopback": on_sdk(server.url),
    }
    samples = {name: {size: [] for size in SIZES} for name in cases}
    for _ in range(ROUNDS):  # Interleaved, so a noisy moment does not land on one case.
        for name, sample in cases.items():
            for size, taken in samples[name].items():
                deadline = perf_counter() + SECONDS
                while perf_counter() < deadline:
                    taken.append(await sample(size))
                server.requests.clear()
    print(f"{'median µs a turn, at messages':<30}", *(f"{size:>9,}" for size in SIZES), "   growth")
    for name, by_size in samples.items():
        row = [median(taken) * 1e6 for taken in by_size.values()]
        print(f"{name:<30}", *(f"{it:>9,.0f}" for it in row), f"{row[-1] / row[0]:>8.1f}×")


async def memory_by_turns(marks=(10_000, 50_000, 100_000)):
    runner = everyday(instant)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    for turn in range(1, marks[-1] + 1):
        ids = {"user_id": f"user{turn}", "session_id": f"session{turn}"}
        (await runner.run(prompt(), **ids)).unwrap()
        await runner.delete_session(**ids)
        if turn in marks:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
            gc.collect()
            print(
                f"after {turn:>7,} turns: peak {peak:.1f} MiB, {sys.getallocatedblocks():,} blocks"
            )


async def main():
    await memory_by_turns()  # First, as the other cases would raise the peak.
    with tempfile.TemporaryDirectory() as folder, Loopback(served) as server:
        await turns_by_history(folder, server)


if __name__ == "__main__":
    asyncio.run(main())
