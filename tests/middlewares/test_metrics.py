import asyncio

import pytest
from returns.result import Failure

from middlewares import Stats, cache, fallback, guardrail, metrics
from pipeline import (
    Agent,
    Approve,
    Denied,
    Hooks,
    ModelError,
    Parallel,
    Paused,
    Stack,
    ToolCall,
    ToolError,
    ToolResult,
    Usage,
    cost,
    guard,
)
from pipeline.testing import Scripted, context, probe
from tests.helpers import REQUEST, OneUser, drain, runner_for


async def ping():
    return "pong"


def test_each_outcome_is_counted():
    layer = metrics()
    for answer in ["ok", ToolError(), ToolResult("", is_error=True), Denied(), Paused()]:
        probe(layer, ToolCall("t"), answer)
    stats = layer.snapshot()["tool"]["t"]
    assert (stats.calls, stats.failures, stats.refusals, stats.pauses) == (4, 2, 1, 1)
    assert 0 < stats.max_seconds < stats.seconds == stats.mean_seconds * 4
    assert Stats().mean_seconds == 0


async def test_totals_are_kept_for_each_agent_model_and_tool():
    layer = metrics()
    big = Scripted(ToolCall("ping"), "a", name="big", usage=Usage(10, 1))
    small = Scripted("b", name="small", usage=Usage(3, 2))
    team = Parallel("team", [Agent("a", model=big, tools=[ping]), Agent("b", model=small)])
    hooks = Hooks(run=[layer], agent=[layer], model=[layer], tool=[layer])
    await OneUser(team, hooks=hooks).run("hi")
    assert {
        (point, name): (stats.calls, stats.usage.total_tokens)
        for point, by_name in layer.snapshot().items()
        for name, stats in by_name.items()
    } == {
        ("run", "team"): (1, 27),
        ("agent", "team"): (1, 0),
        ("agent", "a"): (1, 22),
        ("agent", "b"): (1, 5),
        ("model", "big"): (2, 22),
        ("model", "small"): (1, 5),
        ("tool", "ping"): (1, 0),
    }


@pytest.mark.scenario(7)
async def test_a_cache_hit_is_a_call_with_no_tokens_and_streams_pass():
    layer, model = metrics(), Scripted(["o", "k"], ModelError("down"), usage=Usage(5, 1))
    runner = runner_for(model, model=[layer, cache()])
    assert (await drain(runner.stream("hi")))[0] == ["o", "k"]
    earlier = layer.snapshot()
    await runner.run("hi", session_id="2")
    await runner.run("other")
    stats = layer.snapshot()["model"]["scripted"]
    assert (stats.calls, stats.cache_hits, stats.failures, stats.usage) == (3, 1, 1, Usage(5, 1))
    assert earlier["model"]["scripted"].calls == 1


async def test_a_call_that_pauses_and_resumes_counts_once():
    layer, review = metrics(), guard(lambda ctx, call: None if ctx.decision else Paused())
    model = Scripted(ToolCall("ping"), "done", usage=Usage(5, 1))
    runner = runner_for(model, tools=[ping], run=[layer], tool=[layer, review])
    [pending] = (await runner.run("hi")).unwrap().pending
    await runner.resume({pending.id: Approve()})
    totals = layer.snapshot()
    assert (totals["tool"]["ping"].calls, totals["tool"]["ping"].pauses) == (1, 1)
    assert (totals["run"]["a"].calls, totals["run"]["a"].usage) == (1, Usage(10, 2))


async def test_made_up_names_take_bounded_room():
    layer = metrics()
    call, ctx = Stack(layer).wrap(lambda ctx, call: Failure(ToolError())), context()
    await asyncio.gather(*[call(ctx, ToolCall(f"t{n}")) for n in range(1100)])
    tools = layer.snapshot()["tool"]
    assert len(tools) == 1001 and tools["(other)"].calls == 100


async def test_cost_goes_to_the_model_that_answered_even_if_it_is_then_blocked():
    pytest.importorskip("genai_prices")
    layer, usage = metrics(), Usage(1000, 100, 200)
    spare = Scripted("fine", "hack", name="gpt-4o-mini", usage=usage)
    layers = [layer, guardrail(["hack"], on="output"), fallback(spare)]
    runner = runner_for(
        Scripted(ModelError(), name="gpt-4o", repeat=True), run=[layer], model=layers
    )
    for _ in range(2):
        await runner.run("hi")
    totals = layer.snapshot()
    costs = [
        totals[point][name].cost
        for point, name in [("model", "gpt-4o-mini"), ("agent", "a"), ("run", "a")]
    ]
    assert costs == [pytest.approx(2 * cost(usage, "gpt-4o-mini"))] * 3
    assert (totals["model"]["gpt-4o"].calls, totals["model"]["gpt-4o"].cost) == (2, None)


async def test_an_unknown_price_is_not_shown_as_free():
    layer = metrics()
    await runner_for(Scripted("ok", usage=Usage(5, 1)), model=[layer]).run("hi")
    stats = layer.snapshot()["model"]["scripted"]
    assert (stats.cost, stats.unpriced) == (None, 1)


async def test_a_rehearsal_is_not_counted():
    layer = metrics()
    await Stack(layer).wrap(Scripted("ok"))(context().rehearsing(), REQUEST)
    assert layer.snapshot() == {}
