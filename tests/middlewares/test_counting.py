"""`budget` and `rate_limit` count a call once, however it is paused and resumed."""

import pytest
from attrs import evolve

from middlewares import budget, rate_limit, retry
from pipeline import Approve, LimitExceeded, ToolError
from pipeline.testing import Scripted
from tests.helpers import runner_for
from tests.middlewares.calling import CALL, needs_approval


@pytest.fixture(params=["budget", "rate_limit"])
def limit(request):
    if request.param == "budget":
        return lambda calls: budget(calls=calls, per="user")
    return lambda calls: rate_limit(f"{calls}/hour")


def search(q: str):
    return q


async def approving(runner):
    """A turn's result, with its pending calls approved one at a time."""
    result = await runner.run("hi")
    while pending := result.map(lambda reply: reply.pending).value_or(()):
        result = await runner.resume({pending[-1].id: Approve()})
    return result


async def assert_one_turn_fits(runner):
    assert (await approving(runner)).unwrap().text == "Done."
    assert isinstance((await approving(runner)).failure(), LimitExceeded)


@pytest.mark.parametrize(("point", "calls"), [("run", 1), ("agent", 1), ("model", 2), ("tool", 2)])
async def test_a_turn_that_is_resumed_twice_spends_what_an_unpaused_one_would(limit, point, calls):
    layers = {point: [limit(calls)]}
    layers.setdefault("tool", []).append(needs_approval())
    model = Scripted([CALL, evolve(CALL, id="c2")], "Done.", repeat=True)
    await assert_one_turn_fits(runner_for(model, tools=[search], **layers))


@pytest.mark.parametrize("point", ["run", "agent", "model", "tool"])
@pytest.mark.parametrize("order", [1, -1], ids=["outside the pause", "inside the pause"])
async def test_it_counts_once_on_either_side_of_the_layer_that_pauses(limit, point, order):
    answers = [CALL, "Done."] if point == "tool" else ["Done."]
    layers = {point: [limit(1), needs_approval()][::order]}
    await assert_one_turn_fits(
        runner_for(Scripted(*answers, repeat=True), tools=[search], **layers)
    )


async def test_a_retry_after_the_resume_is_a_new_call(limit):
    ran = []

    def search(q: str):
        ran.append(q)
        raise ToolError(retryable=True)

    layers = [retry(5, delay=0), limit(2), needs_approval()]
    result = await approving(runner_for(Scripted(CALL), tools=[search], tool=layers))
    assert isinstance(result.failure(), LimitExceeded) and len(ran) == 2


async def test_two_limits_that_are_alike_each_count_once():
    layers = [rate_limit("1/hour"), rate_limit("1/hour"), needs_approval()]
    await assert_one_turn_fits(runner_for(Scripted("Done.", repeat=True), model=layers))


async def test_a_budget_per_run_lasts_across_a_pause():
    model = Scripted(CALL, repeat=True)
    runner = runner_for(model, tools=[search], model=[budget(calls=3)], tool=[needs_approval()])
    assert isinstance((await approving(runner)).failure(), LimitExceeded)
    assert len(model.requests) == 3
