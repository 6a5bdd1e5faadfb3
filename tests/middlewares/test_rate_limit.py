import asyncio

import pytest

from middlewares import rate_limit, retry
from middlewares._parts.windows import LocalWindows
from pipeline import Hooks, LimitExceeded, Stack, ToolCall
from pipeline.testing import Scripted, context, probe
from tests.helpers import REQUEST, drain, runner_for
from tests.middlewares.calling import CALL, Clock, fine, passed, through


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, "middlewares._parts.windows.monotonic")


@pytest.fixture(params=["memory", "redis"])
def store(request):
    return None if request.param == "memory" else request.getfixturevalue("redis_url")


def admits(layer, payload=REQUEST, **ids):
    return bool(probe(layer, payload, ctx=context(**ids)).reached)


def test_the_call_over_the_limit_is_refused_and_told_when_to_come_back(store):
    layer = rate_limit("2/minute", store=store)
    assert [admits(layer) for _ in range(3)] == [True, True, False]
    failure = probe(layer, REQUEST).result.failure()
    assert failure.message == "The rate limit of 2/minute per user was reached."
    assert type(failure) is LimitExceeded and failure.retryable and 0 < failure.retry_after <= 60


def test_the_window_moves_and_refused_calls_do_not_count(clock):
    layer, seen = rate_limit("2 per 10 seconds"), []
    for step in (0, 6, 3, 1, 1, 5):
        clock.now += step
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


def test_a_retry_outside_waits_for_room(clock):
    def sleep(seconds):
        clock.now += seconds

    stack = Stack(retry(delay=0, sleep=sleep), rate_limit("1/minute"))
    assert admits(stack) and admits(stack)
    assert clock.now == 1060


async def test_on_the_run_stack_it_counts_turns_and_lets_them_stream():
    model = Scripted(["a", "b"], repeat=True)
    runner = runner_for(model, run=[rate_limit("1/hour")])
    assert (await drain(runner.stream("hi")))[0] == ["a", "b"]
    chunks, result = await drain(runner.stream("hi"))
    assert (chunks, type(result.failure()), len(model.requests)) == ([], LimitExceeded, 1)


async def test_idle_users_are_forgotten(clock):
    from limits import parse

    windows = LocalWindows(parse("1/minute"))
    for user in range(1000):
        clock.now += 1
        await windows.enter(f"{user}")
    assert len(windows._times) == 60


@pytest.mark.parametrize(
    "options",
    [
        {"limit": "often"},
        {"limit": "0/minute"},
        {"limit": "1/second; 5/minute"},
        {"limit": 100},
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
