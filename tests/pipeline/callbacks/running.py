"""The three ways to run a turn, each giving its result."""

import asyncio

import pytest

from pipeline import Media, Message, ModelRequest, Text, TextChunk, ToolCall, ToolResult

ADD = ToolCall("add", {"a": 1, "b": 2})
SIGNED = ToolCall("add", {"a": 1}, "c1", provider={"gemini": {"thought_signature": "c2ln"}})
HISTORY = ModelRequest(
    [
        Message.user("look", Media("image/png", b"png")),
        Message.model(Text("hm", SIGNED.provider), SIGNED, ToolCall("add", {}, "c2")),
        Message.tool(
            ToolResult({"sum": 1}, name="add", call_id="c1"),
            ToolResult("no", name="add", call_id="c2", is_error=True),
        ),
    ],
    "Be brief.",
    model="m",
    settings={"temperature": 1},
)


def streamed(runner, text="hi", **options):
    async def read():
        return [event async for event in runner.stream(text, **options)]

    *events, done = asyncio.run(read())
    return [event.text for event in events if isinstance(event, TextChunk)], done.result


WAYS = {
    "sync": lambda runner, text="hi", **options: runner.run_sync(text, **options),
    "async": lambda runner, text="hi", **options: asyncio.run(runner.run(text, **options)),
    "streamed": lambda runner, text="hi", **options: streamed(runner, text, **options)[1],
}
every_way = pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
