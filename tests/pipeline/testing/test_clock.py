from datetime import UTC, datetime, timedelta

import pytest

from pipeline import observe
from pipeline.testing import Scripted, clock, context, probe
from tests.helpers import REQUEST, drain, runner_for


async def test_every_way_to_run_sees_the_clock():
    seen = []
    layer = observe(lambda ctx, _: seen.append(ctx.now))
    runner = runner_for(Scripted("ok", repeat=True), model=[layer])
    with clock(datetime(2030, 1, 1)) as time:
        probe(layer, REQUEST)
        time.advance(1)
        runner.run_sync("hi")
        time.advance(timedelta(seconds=1))
        await runner.run("hi")
        time.advance(1)
        await drain(runner.stream("hi"))
    assert seen == [datetime(2030, 1, 1, 0, 0, second, tzinfo=UTC) for second in range(4)]
    assert time.now == seen[-1]


def test_it_starts_at_the_present_and_ends_with_its_block():
    before = context().now
    with clock() as time:
        assert before <= context().now == time.now
        time.advance(10**6)
    assert context().now < time.now


@pytest.mark.parametrize("step", [-1, float("nan"), "5"])
def test_it_only_goes_forward(step):
    with clock() as time, pytest.raises(ValueError, match="seconds"):
        time.advance(step)
