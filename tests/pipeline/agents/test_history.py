import asyncio

import pytest

from pipeline import Blocked, ModelError, Text, ToolCall, after, guard, incremental, observe
from pipeline.testing import Scripted
from tests.helpers import (
    ADDRESS,
    assert_valid,
    drain,
    history,
    naive_redactor,
    results_in,
    runner_for,
)


async def pay():
    return "paid"


@pytest.mark.scenario(12)
async def test_a_cancelled_call_is_marked_interrupted_and_never_run_again():
    started, runs = asyncio.Event(), []

    async def hang():
        runs.append(1)
        started.set()
        await asyncio.Event().wait()

    model = Scripted([ToolCall("pay"), ToolCall("hang")], "hello")
    runner = runner_for(model, tools=[pay, hang])
    task = asyncio.create_task(runner.run("go"))
    await started.wait()
    assert [result.value for result in results_in(await history(runner))] == ["paid"]
    task.cancel()
    await asyncio.wait([task])
    paid, interrupted = results_in(await history(runner))
    assert paid.value == "paid" and "interrupted" in interrupted.value
    assert (await runner.run("hi")).unwrap().text == "hello" and runs == [1]
    assert_valid(model.requests[1].messages)


@pytest.mark.scenario(15)
@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_a_blocked_turn_never_reaches_a_model_again(point):
    model = Scripted("hello")
    policy = guard(lambda ctx, payload: Blocked("No.") if "bad" in repr(payload) else None)
    runner = runner_for(model, **{point: [policy]})
    assert (await runner.run("bad")).unwrap().blocked
    assert (await runner.run("good")).unwrap().text == "hello"
    assert [message.text for message in model.requests[0].messages] == ["good"]


async def test_a_block_after_a_tool_ran_withholds_only_the_blocked_text():
    async def no_secrets(ctx, payload, next):
        result = await next(ctx, payload)
        return result.from_failure(Blocked("No.")) if "secret" in result.unwrap().text else result

    runner = runner_for(Scripted(ToolCall("pay"), "secret"), tools=[pay], run=[no_secrets])
    assert (await runner.run("go")).unwrap().text == "No."
    assert [message.role for message in await history(runner)] == ["user", "model", "tool"]


async def test_a_failed_turn_keeps_its_message_and_finished_rounds():
    runner = runner_for(Scripted(ToolCall("pay"), ["half", ModelError("cut")]), tools=[pay])
    _, result = await drain(runner.stream("go"))
    assert result.failure() == ModelError("cut")
    assert [message.text for message in await history(runner)] == ["go", "", ""]


@pytest.mark.scenario(1)
@pytest.mark.parametrize("point", ["run", "agent", "model"])
@pytest.mark.parametrize("streamed", [True, False])
async def test_text_is_stored_and_streamed_only_as_it_left_the_stacks(point, streamed):
    signed = Text(f"asking {ADDRESS}", {"signature": "s"})
    model = Scripted([signed, ToolCall("pay")], ["to bob@exa", "mple.com"])
    runner = runner_for(model, tools=[pay], **{point: [naive_redactor()]})
    chunks, result = (
        await drain(runner.stream("go")) if streamed else (None, await runner.run("go"))
    )
    stored = [message for message in await history(runner) if message.role == "model"]
    assert result.unwrap().text == stored[-1].text == "to [X]" and "bob" not in repr(stored)
    assert stored[0].parts[0].provider == {"signature": "s"}
    assert not streamed or chunks == [message.text for message in stored if message.text]


async def test_text_that_a_layer_blanks_leaves_no_empty_message():
    runner = runner_for(Scripted("x"), model=[after(lambda ctx, it: it.map_text(lambda _: ""))])
    assert (await runner.run("hi")).unwrap().text == ""
    assert len(await history(runner)) == 1


@pytest.mark.parametrize("point", ["run", "agent"])
async def test_a_second_attempt_sees_the_calls_that_the_first_finished(point):
    async def again(ctx, payload, next):
        await next(ctx, payload)
        return await next(ctx, payload)

    model = Scripted(ToolCall("pay"), ModelError("down"), "done")
    runner = runner_for(model, tools=[pay], **{point: [again]})
    assert (await runner.run("go")).unwrap().text == "done"
    assert model.requests[2].messages == model.requests[1].messages == (await history(runner))[:-1]


async def test_incremental_work_survives_tool_rounds_and_blocked_turns():
    steps = []
    count = incremental(lambda n, message: steps.append(1) or n + 1, 0)

    def policy(ctx, request):
        assert count(request.messages) == len(request.messages)
        return Blocked("No.") if request.messages[-1].text == "bad" else None

    model = Scripted(ToolCall("pay"), "ok", repeat=True)
    runner = runner_for(model, tools=[pay], model=[guard(policy)])
    for text in ["go", "go", "bad"] * 10:
        steps.clear()
        (await runner.run(text)).unwrap()
        assert len(steps) <= 7
    assert sum(bool(getattr(message, "_memo", None)) for message in await history(runner)) == 1


async def test_a_fold_over_the_history_meets_each_message_once():
    met = []
    fold = incremental(lambda _, message: met.append(message), None)

    async def ping():
        return "pong"

    model = Scripted(ToolCall("ping"), "done", repeat=True)
    runner = runner_for(model, tools=[ping], model=[observe(lambda _, it: fold(it.messages))])
    for _ in range(3):
        await runner.run("go")
    assert tuple(met) == (await history(runner))[:-1]
