import asyncio
import threading
import time

import pytest

from middlewares import circuit_breaker, retry, timeout
from pipeline import LimitExceeded, Message, ModelError, Stack, TextChunk, ToolError, when
from pipeline.testing import Scripted, probe
from tests.helpers import REQUEST, assert_valid, drain, history, results_in, runner_for
from tests.middlewares.calling import CALL, Gate, settled

SOON = 0.01


async def hang(*_):
    await asyncio.Event().wait()


def test_a_call_in_time_is_untouched():
    seen = probe(timeout(60), REQUEST, ["a", "b"])
    assert (seen.result.unwrap().text, seen.chunks) == ("ab", ["a", "b"])


@pytest.mark.parametrize(
    ("payload", "kind", "retryable"),
    [
        (REQUEST, ModelError, True),
        (CALL, ToolError, False),
        (Message.user("hi"), LimitExceeded, False),
    ],
)
def test_the_failure_fits_the_hook_point(payload, kind, retryable):
    failure = probe(timeout(SOON), payload, hang).result.failure()
    assert (type(failure), failure.retryable) == (kind, retryable)
    assert "timed out after 0.01 s" in failure.message


async def test_the_tool_is_cancelled_through_a_plain_def_layer_and_the_run_goes_on():
    seen = []

    def plain(ctx, call, next):
        try:
            result = next(ctx, call)
            seen.append("went on")
            return result
        finally:
            seen.append("layer left")

    async def search(q: str):
        try:
            await hang()
        except asyncio.CancelledError:
            seen.append("tool cancelled")
            raise

    runner = runner_for(Scripted(CALL, "Sorry."), tools=[search], tool=[timeout(SOON), plain])
    assert (await runner.run("hi")).unwrap().text == "Sorry."
    assert seen == ["tool cancelled", "layer left"]
    (result,) = results_in(await history(runner))
    assert result.is_error and "not known whether it took effect" in result.text
    assert asyncio.current_task().cancelling() == 0


def test_no_tool_starts_after_a_plain_def_layer_has_blocked_past_the_deadline():
    def slow(ctx, call, next):
        time.sleep(SOON * 2)
        return next(ctx, call)

    assert probe(Stack(timeout(SOON), slow), CALL).reached == []


async def test_a_sync_tool_is_not_waited_for():
    release = threading.Event()

    def search(q: str):
        release.wait(60)

    runner = runner_for(Scripted(CALL, "Sorry."), tools=[search], tool=[timeout(SOON)])
    await runner.run("hi")
    release.set()
    assert "timed out" in results_in(await history(runner))[0].text


@pytest.mark.parametrize("point", ["run", "agent"])
async def test_after_a_whole_turn_times_out_the_session_takes_the_next(point):
    async def search(q: str):
        await hang()

    layer = when(lambda ctx, _: ctx.deps == "hurry", timeout(SOON))
    runner = runner_for(Scripted(CALL, "Hello."), tools=[search], **{point: [layer]})
    assert isinstance((await runner.run("hi", deps="hurry")).failure(), LimitExceeded)
    assert (await runner.run("again")).unwrap().text == "Hello."
    assert_valid(await history(runner))


@pytest.mark.scenario(4)
async def test_a_stream_that_stalls_ends_in_a_failure_and_is_not_retried():
    async def stalling(ctx, request):
        await ctx.send(TextChunk("A"))
        await hang()

    runner = runner_for(stalling, model=[retry(delay=0), timeout(SOON)])
    chunks, result = await drain(runner.stream("hi"))
    assert chunks == ["A"] and isinstance(result.failure(), ModelError)


@pytest.mark.parametrize(("errors", "calls"), [([], 1), ([TimeoutError], 2)])
def test_a_tool_that_timed_out_is_retried_only_on_request(errors, calls):
    stack = Stack(retry(errors=errors, delay=0), timeout(SOON))
    assert len(probe(stack, CALL, hang, "ok").reached) == calls


async def test_the_callers_own_cancellation_stays_a_cancellation():
    task = asyncio.create_task(runner_for(Gate(), model=[timeout(60)]).run("hi"))
    await settled()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_an_outer_timeout_is_not_taken_for_an_inner_one():
    runner = runner_for(model := Gate(), model=[timeout(SOON), retry(delay=0), timeout(60)])
    assert "0.01 s" in (await runner.run("hi")).failure().message
    assert model.calls == 1


@pytest.mark.parametrize("seconds", [0, -1, None, "5", True, float("inf")])
def test_it_takes_a_length_of_time(seconds):
    with pytest.raises(ValueError, match="seconds"):
        timeout(seconds)


def test_a_tool_that_never_began_is_said_not_to_have_run():
    seen = probe(Stack(timeout(SOON), lambda ctx, call, next: hang()), CALL)
    assert "It was not run" in seen.result.failure().message and seen.result.failure().retryable


@pytest.mark.parametrize("stalls", [False, True])
async def test_a_slow_reader_is_no_fault_of_the_model_but_a_stall_after_it_is(stalls):
    async def model(ctx, request):
        result = await Scripted(["a", "b", "c"])(ctx, request)
        return await hang() if stalls else result

    runner = runner_for(model, model=[retry(delay=0), circuit_breaker(1), timeout(0.1)])
    async for event in runner.stream("hi"):
        await asyncio.sleep(0.15 if isinstance(event, TextChunk) else 0)
    if stalls:
        assert "timed out" in event.result.failure().message
    else:
        assert event.result.unwrap().text == (await runner.run("hi")).unwrap().text == "abc"
