import asyncio

import pytest
from attrs import evolve

from middlewares import circuit_breaker
from pipeline import Blocked, Crashed, Denied, ModelError, ModelResponse, Paused, Stack, ToolError
from pipeline.testing import Scripted, context, probe
from tests.helpers import REQUEST, drain, history, results_in, runner_for
from tests.middlewares.calling import BUSY, CALL, Gate, fine, through


@pytest.fixture(params=["memory", "redis"])
def breaker(request, time):
    """A layer that opens after two faults, and a function that lets its 30 seconds pass."""
    store = request.getfixturevalue("redis_url") if request.param == "redis" else None
    return circuit_breaker(2, store=store), lambda: time.advance(30)


def reaching(layer, *answers, payload=REQUEST):
    return [bool(probe(layer, payload, answer).reached) for answer in answers]


def test_it_opens_after_faults_in_a_row_and_says_for_how_long(breaker):
    layer, _ = breaker
    assert reaching(layer, BUSY, "ok", BUSY, BUSY, "ok") == [True, True, True, True, False]
    failure = probe(layer, REQUEST).result.failure()
    assert type(failure) is ModelError and not failure.retryable
    assert failure.retry_after == 30


def test_a_trial_that_fails_opens_it_again_and_one_that_works_closes_it(breaker):
    layer, wait = breaker
    reaching(layer, BUSY, BUSY)
    wait()
    assert reaching(layer, BUSY, "ok") == [True, False]
    wait()
    assert reaching(layer, "ok", BUSY, "ok") == [True, True, True]


@pytest.mark.parametrize("answer", [Blocked(), ModelResponse("old", cached=True)])
def test_a_trial_that_shows_nothing_leaves_the_next_call_to_be_one(breaker, answer):
    layer, wait = breaker
    reaching(layer, BUSY, BUSY)
    wait()
    assert reaching(layer, answer, BUSY, "ok") == [True, True, False]


async def test_one_trial_runs_at_a_time_and_a_cancelled_one_does_not_jam_it(breaker):
    layer, wait = breaker
    reaching(layer, BUSY, BUSY)
    wait()
    model = Gate()
    tasks = {asyncio.create_task(through(layer, REQUEST, model)) for _ in range(10)}
    while len(tasks) > 1:
        _, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    tasks.pop().cancel()
    assert model.calls <= 1
    wait()
    assert (await through(layer, REQUEST, fine)).unwrap().text == "ok"


def test_each_model_tool_and_app_has_its_own_circuit_and_users_share_it(breaker):
    layer, _ = breaker
    request = evolve(REQUEST, model="search")
    reaching(layer, BUSY, BUSY, payload=request)
    assert not probe(layer, request, ctx=context(user_id="other")).reached
    assert probe(layer, request, ctx=context(app="other")).reached
    assert probe(layer, REQUEST).reached and probe(layer, CALL).reached


@pytest.mark.parametrize(
    "failure",
    [Blocked(), Denied(), Paused(), Crashed(), ModelError(status=400), ToolError("No such id.")],
)
def test_refusals_and_bad_requests_are_no_faults(failure):
    assert reaching(circuit_breaker(1), failure, "ok") == [True, True]


async def test_a_model_that_raises_is_shut_out():
    async def broken(ctx, request):
        raise ConnectionError

    runner = runner_for(broken, model=[circuit_breaker(1)])
    assert [type((await runner.run("hi")).failure()) for _ in range(2)] == [Crashed, ModelError]


async def test_the_model_is_told_of_a_tools_open_circuit_and_the_stream_goes_on():
    ran = []

    def search(q: str):
        ran.append(q)
        raise ConnectionError

    model = Scripted(evolve(CALL, args={}), CALL, CALL, ["Sor", "ry."])
    layer = circuit_breaker(1)
    runner = runner_for(model, tools=[search], tool=[layer], model=[layer])
    assert (await drain(runner.stream("hi")))[0] == ["Sor", "ry."]
    assert ran == ["x"]
    assert "search keeps failing" in results_in(await history(runner))[-1].text


@pytest.mark.parametrize("options", [{"failures": 0}, {"reset_after": 0}, {"store": "folder"}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        circuit_breaker(**options)


async def test_a_model_of_the_same_name_at_another_address_has_its_own_circuit():
    layer, down, up = circuit_breaker(1), Scripted(BUSY), Scripted("ok")
    down.base_url = "http://127.0.0.1:1"
    await runner_for(down, model=[layer]).run("hi")
    assert (await runner_for(up, model=[layer]).run("hi")).unwrap().text == "ok"


async def test_a_rehearsal_opens_a_circuit_of_its_own(breaker):
    layer, _ = breaker
    call = Stack(layer).wrap(Scripted(BUSY, repeat=True))
    failures = [(await call(context().rehearsing(), REQUEST)).failure() for _ in range(3)]
    assert [failure.retryable for failure in failures] == [True, True, False]
    assert probe(layer, REQUEST).reached
