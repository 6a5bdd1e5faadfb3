import asyncio
import sys
from datetime import datetime

import pytest
from attrs import evolve
from returns.result import Failure

from middlewares import budget, cache, fallback, retry
from pipeline import (
    Add,
    Agent,
    Crashed,
    Hooks,
    LimitExceeded,
    ModelResponse,
    Parallel,
    Runner,
    Sequential,
    Usage,
    cost,
    metered,
)
from pipeline.runtime import Runtime
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted, clock, context, probe
from tests.helpers import REQUEST, OneUser, assert_valid, drain, history, runner_for
from tests.middlewares.calling import BUSY, CALL, fine, passed, settled


class SlowStore(MemoryStore):
    """Other tasks run before and after each write, as they do with a database."""

    async def apply(self, key, effects):
        await asyncio.sleep(0)
        state = await super().apply(key, effects)
        await asyncio.sleep(0)
        return state


def model_spending(tokens, *answers):
    return Scripted(*answers or ["ok"], usage=Usage(tokens - 1, 1), repeat=True)


async def tokens_spent(runner):
    return (await runner.session()).state["user:budget:b:tokens"]


def test_a_call_is_counted_and_a_refused_one_is_not():
    layer, key = budget(calls=2, per="user", name="b"), "user:budget:b:calls"
    assert probe(layer, REQUEST, state={key: 1}).effects == [Add(key, 1)]
    seen = probe(layer, REQUEST, state={key: 2})
    assert seen.result == Failure(LimitExceeded("The budget of 2 calls per user is spent."))
    assert (seen.reached, seen.state[key]) == ([], 2)


def test_tokens_stop_the_call_after_the_one_that_spent_them():
    layer, ctx, answer = budget(tokens=10), context(), ModelResponse("ok", Usage(4, 2))
    seen = [probe(layer, REQUEST, answer, ctx=ctx) for _ in range(3)]
    assert [len(it.reached) for it in seen] == [1, 1, 0]
    assert "10 tokens per run" in seen[2].result.failure().message


@pytest.mark.parametrize("limit", [{"calls": 1}, {"tokens": 5}])
@pytest.mark.parametrize(("per", "allowed"), [("run", 5), ("session", 4), ("user", 3), ("app", 2)])
async def test_whose_spend_counts_together(limit, per, allowed):
    runner = runner_for(model_spending(5), model=[budget(per=per, **limit)])
    results = [await runner.run("hi", **ids) for ids in ({}, {}, {"session_id": "2"})]
    results += [await runner.run("hi", user_id="2"), await runner.with_app("2").run("hi")]
    assert passed(results) == allowed


@pytest.mark.parametrize("per", ["session", "user", "app"])
async def test_a_named_count_can_be_read_and_reset(per):
    key = f"{per}:budget:b:calls".removeprefix("session:")
    runner = runner_for(fine, model=[budget(calls=1, per=per, name="b")])
    assert passed([await runner.run("hi"), await runner.run("hi")]) == 1
    assert (await runner.session()).state == {key: 1}
    assert passed([await runner.run("hi", state={key: 0})]) == 1


async def test_parallel_tool_calls_are_counted_exactly_and_history_stays_valid():
    ran = []

    async def search(q: str):
        ran.append(q)

    agent = Agent("a", model=Scripted([evolve(CALL, id=f"{n}") for n in range(40)]), tools=[search])
    runner = OneUser(agent, hooks=Hooks(tool=[budget(calls=7)]), store=SlowStore())
    assert isinstance((await runner.run("hi")).failure(), LimitExceeded)
    assert len(ran) == 7
    assert_valid(await history(runner))


async def test_parallel_runs_are_counted_exactly():
    hooks = Hooks(model=[budget(calls=100, per="app", name="b")])
    runner = OneUser(Agent("a", model=fine), hooks=hooks, store=SlowStore())
    results = await asyncio.gather(*[runner.run("hi", user_id=f"{n}") for n in range(300)])
    assert passed(results) == (await runner.session()).state["app:budget:b:calls"] == 100


async def test_it_ends_a_loop_of_tool_calls_in_a_stream():
    model = model_spending(5, ["On it. ", CALL])
    chunks, result = await drain(runner_for(model, model=[budget(calls=3)]).stream("hi"))
    assert chunks == ["On it. "] * 3
    assert result.failure().usage.total_tokens == 15


async def test_model_and_tool_budgets_keep_their_own_counts():
    layer = budget(calls=2)
    runner = runner_for(Scripted(CALL, "Done."), model=[layer], tool=[layer])
    assert (await runner.run("hi")).unwrap().text == "Done."


@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_failed_attempts_and_side_calls_are_charged(point):
    helper = metered(model_spending(100))

    async def flaky(ctx, request):
        await helper(ctx.muted(), request)
        return await (fine if ctx.usage.total_tokens > 100 else Scripted(BUSY))(ctx, request)

    hooks = Hooks(**{point: [budget(tokens=999, per="user", name="b")]})
    runner = OneUser(Agent("a", model=flaky, hooks=Hooks(model=[retry(delay=0)])), hooks=hooks)
    assert (await runner.run("hi")).unwrap().usage.total_tokens == await tokens_spent(runner) == 200


async def test_overlapping_calls_of_one_run_pay_once():
    async def answer(request):
        await settled()
        return "ok"

    team = Parallel("team", [Agent(name, model=model_spending(10, answer)) for name in "abc"])
    runner = OneUser(team, hooks=Hooks(model=[budget(tokens=999, per="user", name="b")]))
    await runner.run("hi")
    assert await tokens_spent(runner) == 30


async def test_a_cache_hit_costs_no_tokens():
    runner = runner_for(model_spending(5), model=[budget(tokens=6, per="user", name="b"), cache()])
    assert passed([await runner.run("hi", session_id=id) for id in "abc"]) == 3
    assert await tokens_spent(runner) == 5


async def test_counts_per_run_are_hidden_and_do_not_pile_up():
    sizes = []

    async def model(ctx, request):
        sizes.append(len((await ctx.apply()).state))
        return await fine(ctx, request)

    runner = runner_for(model, model=[budget(calls=5)])
    for _ in range(4):
        await runner.run("hi")
    assert (sizes, (await runner.session()).state) == ([1] * 4, {})


@pytest.mark.parametrize(
    "options",
    [
        {"calls": 0},
        {"tokens": 1.5},
        {"per": "day", "calls": 1},
        {"name": 1, "calls": 1},
        {},
        {"usd": 0},
        {"usd": "5"},
        {"usd": float("nan")},
        {"period": "week", "calls": 1, "per": "app"},
        {"period": "day", "calls": 1},
        {"prices": {"m": 1}, "usd": 1},
        {"prices": {"m": {"input": 1}}, "usd": 1},
        {"prices": {}, "calls": 1},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options), "calls")):
        budget(**options)


@pytest.mark.parametrize("point", ["run", "tool"])
def test_it_is_refused_where_it_could_never_act(point):
    with pytest.raises(TypeError, match="Move it to `agent` or `model`"):
        Hooks(**{point: [budget(tokens=5)]})


@pytest.mark.parametrize(("name", "allowed"), [("", 2), ("team", 1)])
async def test_each_layer_has_its_own_count_in_every_worker_unless_named(name, allowed):
    def worker():
        agents = [
            Agent(own, model=fine, hooks=Hooks(model=[budget(calls=2, per="user", name=name)]))
            for own in "ab"
        ]
        return OneUser(Sequential("team", agents), store=store)

    store = MemoryStore()
    assert passed([await worker().run("hi") for _ in range(3)]) == allowed


async def test_an_agent_does_not_pay_for_a_parallel_one():
    async def slow(request):
        await settled()
        return "ok"

    hooks = Hooks(model=[budget(tokens=999, per="user", name="b")])
    agents = [Agent("a", model=model_spending(10, slow), hooks=hooks)]
    runner = OneUser(Parallel("team", [*agents, Agent("b", model=model_spending(500))]))
    await runner.run("hi")
    assert await tokens_spent(runner) == 10


async def test_callers_with_no_ids_count_together_and_a_session_alone():
    runner = Runner(Agent("a", model=fine), hooks=Hooks(run=[budget(calls=1, per="user")]))
    ids = [{}, {}, {"session_id": "a"}, {"session_id": "a"}, {"session_id": "b"}]
    assert [passed([await runner.run("hi", **own)]) for own in ids] == [1, 0, 1, 0, 1]


async def test_a_budget_per_run_never_asks_the_store():
    class Counting(MemoryStore):
        async def apply(self, key, effects):
            asked.append(effects)
            return await super().apply(key, effects)

    asked, hooks = [], Hooks(model=[budget(tokens=99), budget(calls=5)])
    await OneUser(Agent("a", model=model_spending(5)), hooks=hooks, store=Counting()).run("hi")
    assert asked == []


def test_a_host_that_would_lose_the_count_refuses_it():
    Runtime(Hooks(model=[budget(calls=2), budget(calls=2, per="session")]), scopes=["session"])
    with pytest.raises(ValueError, match=r"user state, which Acme cannot .* Pass `store=`"):
        Runtime(Hooks(model=[budget(calls=2, per="user")]), host="Acme", scopes=["session"])


@pytest.mark.parametrize(("period", "wait"), [("day", 3600), ("month", 25 * 3600)])
async def test_a_period_starts_again_at_midnight_utc_and_keeps_one_count(period, wait):
    runner = runner_for(fine, model=[budget(calls=1, per="user", period=period)])
    with clock(datetime(2030, 12, 30, 23)) as time:
        await runner.run("hi")
        assert (await runner.run("hi")).failure().retry_after == wait
        time.advance(wait - 1)
        assert f"spent for this {period}" in (await runner.run("hi")).failure().message
        time.advance(1)
        assert passed([await runner.run("hi"), await runner.run("hi")]) == 1
    assert list((await runner.session()).state.values()) == [1]


@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_money_is_counted_at_the_price_of_the_model_that_answered(point):
    pytest.importorskip("genai_prices")
    usage, name = Usage(10_000, 1000, 2000, 3000), "claude-sonnet-4-5"
    price, spare = cost(usage, name), Scripted("ok", name=name, usage=usage, repeat=True)
    agent = Agent("a", model=Scripted(BUSY, repeat=True), hooks=Hooks(model=[fallback(spare)]))
    runner = OneUser(agent, hooks=Hooks(**{point: [budget(usd=0.05, per="user", name="b")]}))
    results = [await runner.run("hi") for _ in range(3)]
    assert results[2].failure().message == "The budget of $0.05 per user is spent."
    assert (await runner.session()).state == {"user:budget:b:usd": pytest.approx(2 * price)}


async def test_your_own_prices_go_by_either_name_and_sums_do_not_drift():
    answer = ModelResponse("ok", Usage(60_000, 10_000, 20_000), model="mine:latest")
    prices = {"Mine": {"input": 1, "output": 5, "cache_read": 0.5}}  # Ten cents a call.
    layer = budget(usd=1, per="app", prices=prices)
    runner = runner_for(Scripted(answer, name="mine", repeat=True), model=[layer])
    assert passed([await runner.run("hi") for _ in range(12)]) == 10


@pytest.mark.parametrize("point", ["run", "model"])
async def test_a_model_with_no_price_is_an_error_and_is_not_called_again(point):
    pytest.importorskip("genai_prices")
    runner = runner_for(model := model_spending(5), **{point: [budget(usd=1, per="user")]})
    for _ in range(2):
        failure = (await runner.run("hi")).failure()
        assert isinstance(failure, Crashed) and "prices={'scripted': {" in failure.message
    assert len(model.requests) == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    with pytest.raises(ImportError, match=r"hookstack\[prices\]"):
        budget(usd=1)
