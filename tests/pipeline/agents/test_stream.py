import asyncio
from contextlib import aclosing

import pytest
from returns.result import Success

from pipeline import (
    Blocked,
    Done,
    ModelResponse,
    TextChunk,
    ToolCall,
    ToolFinished,
    ToolStarted,
    guard,
    streaming,
)
from pipeline.testing import Scripted
from tests.helpers import ADDRESS, drain, history, naive_redactor, recording, runner_for


async def pay():
    return "paid"


async def test_events_tell_messages_apart():
    model = Scripted(["One ", "moment.", ToolCall("pay", id="c")], ["Pa", "id."])
    events = [event async for event in runner_for(model, tools=[pay]).stream("go")]
    a, b, started, finished, c, d, done = events
    assert (started, finished) == (
        ToolStarted("pay", "c", "a"),
        ToolFinished("pay", "c", "a", True),
    )
    assert a.message_id == b.message_id != c.message_id == d.message_id and a.agent_name == "a"
    assert isinstance(done, Done) and done.result.unwrap().text == c.text + d.text


@pytest.mark.scenario(3)
async def test_a_slow_guard_still_comes_first():
    async def slow(ctx, request):
        await asyncio.sleep(0.01)
        return Blocked("No.")

    model = Scripted(["fast", ToolCall("pay")])
    runner = runner_for(model, tools=[pay], model=[guard(slow)])
    chunk, done = [event async for event in runner.stream("go")]
    assert chunk.text == done.result.unwrap().text == "No." and not model.requests


@pytest.mark.scenario(7)
async def test_an_inner_answer_passes_the_outer_layers():
    @streaming
    async def canned(ctx, request, next):
        return Success(ModelResponse(ADDRESS))

    chunks, _ = await drain(runner_for(Scripted(), model=[naive_redactor(), canned]).stream("go"))
    assert chunks == ["[X]"]


@pytest.mark.scenario(8)
async def test_closing_early_cleans_up_each_layer_once_innermost_first():
    seen = []
    layers = {point: [recording(point, seen)] for point in ("run", "agent", "model", "tool")}
    runner = runner_for(Scripted(["a", "b", ToolCall("pay")]), tools=[pay], **layers)
    async with aclosing(runner.stream("go")) as stream:
        assert (await anext(stream)).text == "a"
    assert seen == ["run>", "agent>", "model>", "<model", "<agent", "<run"]
    assert [message.text for message in await history(runner)] == ["go"]


async def test_an_abandoned_stream_frees_its_session():
    runner = runner_for(Scripted(["a"] * 500, "next"))
    async for _ in runner.stream("go"):
        break
    assert (await runner.run("again")).unwrap().text == "next"


async def test_a_slow_reader_holds_the_model_back():
    sent = 0

    async def endless(ctx, request):
        nonlocal sent
        while True:
            sent += 1
            await ctx.send(TextChunk("x"))

    async with aclosing(runner_for(endless).stream("go")) as stream:
        for read in range(1, 300):
            await anext(stream)
            await asyncio.sleep(0)
            assert sent <= read + min(read, 256)


async def test_delivered_tells_whether_this_call_has_sent_a_chunk():
    seen = []

    @streaming
    async def watch(ctx, payload, next):
        seen.append(ctx.delivered)
        result = await next(ctx, payload)
        seen.append(ctx.delivered)
        return result

    model = Scripted(["text", ToolCall("pay")], ToolCall("pay"), "done")
    await drain(runner_for(model, tools=[pay], model=[watch]).stream("go"))
    assert seen == [False, True, False, False, False, True]


async def test_a_run_says_once_which_layer_buffers(caplog):
    runner = runner_for(
        Scripted(ToolCall("pay"), "ok", "ok"), tools=[pay], model=[naive_redactor()]
    )
    await drain(runner.stream("go"))
    await runner.run("go")
    assert len(caplog.records) == 1 and "after(" in caplog.text
