import asyncio

import pytest
from attrs import evolve
from returns.result import Failure

from middlewares import budget, cache, retry
from pipeline import (
    Add,
    Agent,
    Hooks,
    LimitExceeded,
    ModelResponse,
    Parallel,
    Usage,
    metered,
)
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted, context, probe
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
    [{"calls": 0}, {"tokens": 1.5}, {"per": "day", "calls": 1}, {"name": 1, "calls": 1}, {}],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options), "calls")):
        budget(**options)


@pytest.mark.parametrize("point", ["run", "tool"])
def test_it_is_refused_where_it_could_never_act(point):
    with pytest.raises(TypeError, match="Move it to `agent` or `model`"):
        Hooks(**{point: [budget(tokens=5)]})
