import asyncio

import pytest

from middlewares import rate_limit, retry
from pipeline import Agent, Hooks, LimitExceeded, Runner, Stack, ToolCall
from pipeline.testing import Scripted, context, probe
from tests.helpers import REQUEST, OneUser, drain, runner_for
from tests.middlewares.calling import CALL, fine, passed, through


@pytest.fixture(params=["memory", "redis"])
def store(request):
    return None if request.param == "memory" else request.getfixturevalue("redis_url")


class Trial:
    pass


def admits(layer, payload=REQUEST, **ids):
    return bool(probe(layer, payload, ctx=context(**ids)).reached)


def test_the_call_over_the_limit_is_refused_and_told_when_to_come_back(store):
    layer = rate_limit("2/minute", store=store)
    assert [admits(layer) for _ in range(3)] == [True, True, False]
    failure = probe(layer, REQUEST).result.failure()
    assert failure.message == "The rate limit of 2/minute per user was reached."
    assert type(failure) is LimitExceeded and failure.retryable and 0 < failure.retry_after <= 60


def test_the_window_moves_and_refused_calls_do_not_count(store, time):
    layer, seen = rate_limit("2 per 10 seconds", store=store), []
    for step in (0, 6, 3, 1, 1, 5):
        time.advance(step)
        seen.append(admits(layer))
    assert seen == [True, True, False, True, False, True]


@pytest.mark.parametrize(
    ("per", "other_user", "other_tool"),
    [("user", True, False), ("app", False, False), ("tool", False, True)],
)
def test_whose_calls_count_together(store, per, other_user, other_tool):
    layer = rate_limit("1/hour", per=per, store=store)
    assert admits(layer, CALL) and not admits(layer, CALL, session_id="other")
    assert admits(layer, CALL, user_id="other") is other_user
    assert admits(layer, ToolCall("other")) is other_tool
    assert admits(layer, CALL, app="other")


def test_ids_that_would_read_the_same_if_joined_are_kept_apart(store):
    layer = rate_limit("1/hour", store=store)
    pairs = [("a/b", "c"), ("a", "b/c"), ("a:b", "c"), ("a", "b:c"), ("a", "\0"), ("a", "\ud800")]
    assert all(admits(layer, app=app, user_id=user) for app, user in pairs)


def test_in_redis_layers_share_a_count_unless_rate_name_or_hook_point_differ(redis_url):
    def layer(limit="1/hour", **options):
        return rate_limit(limit, store=redis_url, **options)

    assert admits(layer()) and not admits(layer(" 1 per Hour "))
    assert admits(layer("1/day")) and admits(layer(name="other")) and admits(layer(), CALL)


def test_it_is_exact_for_parallel_calls_from_several_loops_in_turn(store):
    layer = rate_limit("100/hour", store=store)

    async def crowd():
        return passed(await asyncio.gather(*[through(layer, REQUEST, fine) for _ in range(70)]))

    assert [asyncio.run(crowd()) for _ in range(3)] == [70, 30, 0]


def test_a_retry_outside_waits_for_room(time):
    start = time.now
    stack = Stack(retry(delay=0, sleep=time.advance), rate_limit("1/minute"))
    assert admits(stack) and admits(stack)
    assert (time.now - start).total_seconds() == 60


async def test_on_the_run_stack_it_counts_turns_and_lets_them_stream():
    model = Scripted(["a", "b"], repeat=True)
    runner = runner_for(model, run=[rate_limit("1/hour")])
    assert (await drain(runner.stream("hi")))[0] == ["a", "b"]
    chunks, result = await drain(runner.stream("hi"))
    assert (chunks, type(result.failure()), len(model.requests)) == ([], LimitExceeded, 1)


async def test_idle_users_are_forgotten(time):
    layer = rate_limit("1/minute")
    for user in range(200):
        time.advance(1)
        await through(layer, REQUEST, fine, user_id=f"{user}")
    assert len(layer.keeps.live._times) == 60


async def test_callers_with_no_ids_count_together_and_a_session_alone(store):
    runner = Runner(Agent("a", model=fine), hooks=Hooks(run=[rate_limit("1/hour", store=store)]))
    ids = [{}, {}, {"session_id": "a"}, {"session_id": "a"}, {"session_id": "b"}, {"user_id": "a"}]
    assert [passed([await runner.run("hi", **own)]) for own in ids] == [1, 0, 1, 0, 1, 1]


@pytest.mark.parametrize(("name", "allowed"), [("", 2), ("team", 1)])
async def test_in_redis_each_agents_limit_is_its_own_unless_named(redis_url, name, allowed):
    def worker(agent):
        hooks = Hooks(model=[rate_limit("1/hour", name=name, store=redis_url)])
        return OneUser(Agent(agent, model=fine, hooks=hooks))

    assert passed([await worker(agent).run("hi") for agent in "abab"]) == allowed


async def test_a_user_can_be_exported_and_deleted(store, time):
    runner = runner_for(fine, run=[rate_limit("1/hour", store=store)])
    for user in ("ann", "bob"):
        await runner.run("hi", user_id=user)
    kept = [{"layer": "rate_limit", "data": [time.now.isoformat()]}]
    assert (await runner.export_user(user_id="ann"))["layers"] == kept
    await runner.delete_user(user_id="ann")
    assert [passed([await runner.run("hi", user_id=user)]) for user in ("ann", "bob")] == [1, 0]


async def test_each_trial_has_true_verdicts_and_leaves_the_live_count_alone(store):
    layer = rate_limit("2/hour", store=store)
    call = Stack(layer).wrap(fine)
    for trial in (Trial(), Trial()):
        assert passed([await call(context().rehearsing(trial), REQUEST) for _ in range(3)]) == 2
    assert admits(layer) and admits(layer)


@pytest.mark.parametrize("limit", ["2/Minute ", "2 per 1 minutes", "2\u00a0per\u00a060 seconds"])
def test_a_rate_reads_as_people_type_it(limit, time):
    layer = rate_limit(limit)
    assert admits(layer) and admits(layer)
    assert probe(layer, REQUEST).result.failure().retry_after == 60


@pytest.mark.parametrize(
    "options",
    [
        {"limit": "often"},
        {"limit": "0/minute"},
        {"limit": "1/second; 5/minute"},
        {"limit": 100},
        {"limit": "5 per 0 seconds"},
        {"per": "session"},
        {"name": 1},
        {"store": "memory://"},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        rate_limit(**options)


def test_a_limit_per_tool_fits_only_the_tool_stack():
    with pytest.raises(TypeError, match="Move it to `tool`"):
        Hooks(model=[rate_limit(per="tool")])
