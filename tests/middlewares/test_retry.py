import asyncio

import pytest
from returns.result import Failure

from middlewares import retry
from pipeline import (
    Approve,
    Blocked,
    Crashed,
    Denied,
    LimitExceeded,
    ModelError,
    Paused,
    ToolError,
    observe,
)
from pipeline.testing import Scripted, probe
from tests.helpers import REQUEST, drain, naive_redactor, runner_for
from tests.middlewares.calling import BUSY, CALL, needs_approval, settled


def waits_for(*answers, **options):
    waits = []
    probe(retry(sleep=waits.append, **options), REQUEST, *answers)
    return waits


@pytest.mark.parametrize(
    ("payload", "failure"),
    [(REQUEST, BUSY), (CALL, ToolError(retryable=True)), (CALL, LimitExceeded(retryable=True))],
)
def test_a_retryable_failure_is_tried_again(payload, failure):
    seen = probe(retry(delay=0), payload, failure, failure, "third")
    assert (seen.result.unwrap().text, seen.reached) == ("third", [payload] * 3)


@pytest.mark.parametrize("attempts", [1, 2, 5])
def test_the_last_failure_is_the_result_and_no_wait_follows_it(attempts):
    failures, waits = [ModelError(f"{n}", retryable=True) for n in range(9)], []
    seen = probe(retry(attempts, sleep=waits.append), REQUEST, *failures)
    assert seen.result.failure() is failures[attempts - 1]
    assert (len(seen.reached), len(waits)) == (attempts, attempts - 1)


@pytest.mark.parametrize(
    "failure",
    [ModelError(), ToolError(), LimitExceeded(), Blocked(), Denied(), Paused(), Crashed()],
)
def test_any_other_failure_is_final(failure):
    assert probe(retry(delay=0), REQUEST, failure, "ok").result == Failure(failure)
    assert probe(retry(delay=0), REQUEST, BUSY, failure, "ok").result == Failure(failure)


def test_waits_are_random_within_a_range_that_doubles_up_to_the_most():
    runs = [waits_for(BUSY, attempts=6, delay=1, max_delay=6) for _ in range(60)]
    for waits, most in zip(zip(*runs, strict=True), [1, 2, 4, 6, 6], strict=True):
        assert 0 <= min(waits) < most / 2 < max(waits) <= most


def test_the_providers_delay_is_waited_out_each_time():
    asks = [ModelError(retryable=True, retry_after=seconds) for seconds in (60, 7)]
    first, second = waits_for(*asks, "ok")
    assert first == 60 and 7 <= second <= 8


def test_a_delay_over_the_most_is_left_to_the_caller():
    failure = ModelError(retryable=True, retry_after=3600)
    assert probe(retry(), REQUEST, failure, "ok").result.failure().retry_after == 3600


@pytest.mark.parametrize(
    ("errors", "calls"), [((), 1), (ConnectionError, 2), ([KeyError, OSError], 2)]
)
async def test_a_tool_that_raises_is_retried_on_request_under_the_same_id(errors, calls):
    ids = []

    def search(q: str, ctx):
        ids.append(ctx.call_id)
        if len(ids) == 1:
            raise ConnectionError

    layer = retry(errors=errors, delay=0)
    await runner_for(Scripted(CALL, "ok"), tools=[search], tool=[layer]).run("hi")
    assert ids == ids[:1] * calls


def test_a_model_that_raises_is_retried_on_request():
    seen = probe(retry(errors=ZeroDivisionError, delay=0), REQUEST, lambda *_: 1 / 0, "ok")
    assert seen.result.unwrap().text == "ok"


@pytest.mark.scenario(4)
@pytest.mark.parametrize("before", [[], [BUSY]])
async def test_there_is_no_retry_once_a_chunk_has_reached_the_caller(before):
    runner = runner_for(Scripted(*before, ["A", BUSY], "B"), model=[retry(delay=0)])
    assert await drain(runner.stream("hi")) == (["A"], Failure(BUSY))


@pytest.mark.scenario(4)
async def test_a_chunk_that_nobody_saw_is_no_obstacle():
    def runner(*layers):
        return runner_for(Scripted(["A", BUSY], "B"), model=layers)

    assert (await runner(retry(delay=0)).run("hi")).unwrap().text == "B"
    for layers in ([retry(delay=0), naive_redactor()], [naive_redactor(), retry(delay=0)]):
        assert (await drain(runner(*layers).stream("hi")))[0] == ["B"]


async def test_an_earlier_message_of_the_stream_is_no_obstacle():
    model = Scripted(["Looking. ", CALL], BUSY, "Found.")
    chunks, _ = await drain(runner_for(model, model=[retry(delay=0)]).stream("hi"))
    assert chunks == ["Looking. ", "Found."]


@pytest.mark.scenario(23)
async def test_a_pause_passes_once_and_the_approved_call_can_be_retried():
    entered, outcomes = [], [ToolError(retryable=True), "found"]

    def search(q: str):
        return outcomes.pop(0)

    layers = [retry(delay=0), observe(lambda *_: entered.append(1)), needs_approval()]
    runner = runner_for(Scripted(CALL, "Done."), tools=[search], tool=layers)
    (pending,) = (await runner.run("hi")).unwrap().pending
    assert len(entered) == 1
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "Done."
    assert outcomes == []


async def test_cancelling_ends_the_wait():
    model = Scripted(ModelError(retryable=True, retry_after=50), "ok")
    task = asyncio.create_task(runner_for(model, model=[retry()]).run("hi"))
    await settled()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and len(model.requests) == 1


@pytest.mark.parametrize(
    "options",
    [{"attempts": 0}, {"delay": -1}, {"max_delay": "1"}, {"errors": "OSError"}, {"sleep": None}],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        retry(**options)
