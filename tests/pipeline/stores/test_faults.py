"""Many workers, killed workers and failing databases, with real processes and servers."""

import asyncio
import random
import time
from collections import Counter
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import pytest
from returns.result import Failure

from pipeline import Approve, Conflict, InvalidInput, StoreError
from pipeline.stores import SQLStore
from tests.helpers import assert_valid, history, results_in
from tests.pipeline.stores import workers
from tests.pipeline.stores.samples import execute
from tests.pipeline.stores.workers import bank, careful_bank, lines, running, together


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


def said(messages):
    return [message.text for message in messages if message.role == "user"]


def test_four_workers_open_a_new_database_together_and_no_add_is_lost(database_url):
    seen = together(workers.add, *((database_url, user, 500) for user in "abcd"))
    assert sorted(n for counts in seen for n in counts) == list(range(1, 2001))


def test_a_quota_of_100_admits_exactly_100(database_url):
    outcomes = together(workers.use_quota, *((database_url, name, 40) for name in "abcd"))
    assert Counter(it for some in outcomes for it in some) == {"ok": 100, "No more.": 60}


async def test_workers_on_one_session_never_interleave(database_url, ledger):
    together(workers.pay_in_turns, *((database_url, ledger, name, 8) for name in "abc"))
    messages = await history(bank(database_url, ledger))
    assert [it.role for it in messages] == ["user", "model", "tool", "model"] * 24
    assert said(messages) == [f"pay {to}" for to in lines(ledger)]
    assert [it.value for it in results_in(messages)] == [f"paid {to}" for to in lines(ledger)]


async def test_a_session_is_held_for_just_as_long_as_its_worker_lives(database_url, ledger):
    with running(workers.hold, database_url) as pipe:
        assert pipe.recv() == "holding"
        impatient = bank(SQLStore(database_url, wait=0.1), ledger)
        assert isinstance((await impatient.run("hi")).failure(), Conflict)
    runner = bank(SQLStore(database_url, wait=2), ledger)
    assert (await runner.run("hi")).unwrap().text == "ok"
    assert "interrupted" in results_in(await history(runner))[0].value


async def test_a_worker_is_killed_at_50_random_points(database_url, ledger, tmp_path):
    returned, chance = tmp_path / "returned", random.Random(5)
    store = partial(SQLStore, database_url, wait=2)
    runner = bank(store(), ledger)
    for life in range(50):
        with running(workers.pay_until_killed, store, ledger, returned, life) as pipe:
            time.sleep(chance.random() * pipe.recv())  # noqa: ASYNC251  Some part of a turn.
        if life % 2:  # Otherwise the next worker is first to find what was left.
            assert (await runner.run("hi")).unwrap().text == "ok"

    assert_valid(messages := await history(bank(database_url, ledger)))
    turns = {it.text: messages[n : n + 4] for n, it in enumerate(messages) if it.role == "user"}
    assert all(turns[text][-1].text == "ok" for text in lines(returned))
    calls = [call.args["to"] for message in messages for call in message.tool_calls]
    results = dict(zip(calls, results_in(messages), strict=True))
    paid = Counter(lines(ledger))
    assert (
        set(paid.values()) == {1} and paid.keys() <= results.keys() and len(results) == len(calls)
    )
    cut_short = {to for to, result in results.items() if result.is_error}
    assert cut_short and all("interrupted" in results[to].value for to in cut_short)
    assert results.keys() - cut_short <= paid.keys()


async def test_workers_that_resume_at_once_use_a_decision_once(database_url, ledger):
    runner, rounds = careful_bank(database_url, ledger), []
    for name in "abcdefgh":
        (pending,) = (await runner.run(f"pay {name}", session_id=name)).unwrap().pending
        rounds.append((name, {pending.id: Approve()}))
    job = (database_url, ledger, *rounds)
    for results in zip(*together(workers.resume, job, job), strict=True):
        (refused,) = [it.failure() for it in results if isinstance(it, Failure)]
        assert isinstance(refused, InvalidInput) and "decided already" in refused.message
    assert lines(ledger) == list("abcdefgh")


async def test_a_decision_is_used_up_though_its_worker_dies_in_the_tool(database_url, ledger):
    runner = careful_bank(database_url, ledger)
    decisions = {(await runner.run("pay and-die")).unwrap().pending[0].id: Approve()}
    with pytest.raises(BrokenProcessPool):
        together(workers.resume, (database_url, ledger, ("default", decisions)))
    assert await runner.pending() == []
    assert isinstance((await runner.resume(decisions)).failure(), InvalidInput)
    assert (await runner.run("hi")).unwrap().text == "ok" and lines(ledger) == ["and-die"]
    assert "not known whether" in results_in(await history(runner))[0].value


@pytest.mark.parametrize(
    ("point", "text"), [("model", "pay A"), ("tool", "pay A"), ("tool", "pay A B")]
)
async def test_a_run_goes_on_after_postgres_restarts(postgres, postgres_url, ledger, point, text):
    restarts = [postgres.restart]

    async def restarting(ctx, payload, next):
        if ctx.deps and restarts:
            restarts.pop()()
        return await next(ctx, payload)

    runner = bank(postgres_url, ledger, **{point: [restarting]})
    (await runner.run("before")).unwrap()
    assert (await runner.run(text, deps="restart")).unwrap().text == "ok" and not restarts
    assert (await runner.run("after")).unwrap().text == "ok"
    assert_valid(messages := await history(runner))
    assert said(messages) == ["before", text, "after"]
    assert sorted(lines(ledger)) == text.split()[1:]


async def test_postgres_is_down_and_then_back(postgres, postgres_url, ledger):
    runner = bank(postgres_url, ledger)
    (await runner.run("before")).unwrap()
    postgres.restart()
    (await runner.run("between")).unwrap()
    postgres.stop()
    failure = (await runner.run("pay A")).failure()
    assert type(failure) is StoreError and "server is up" in failure.message
    postgres.start()
    (await runner.run("after")).unwrap()
    assert said(await history(runner)) == ["before", "between", "after"]


async def test_a_run_that_has_lost_its_lock_cannot_write_over_the_next(postgres_url, ledger):
    other = bank(postgres_url, ledger)

    async def overtaken(ctx, request, next):
        holders = "SELECT DISTINCT pid FROM pg_locks WHERE locktype = 'advisory'"
        execute(postgres_url, f"SELECT pg_terminate_backend(pid) FROM ({holders}) AS holders")
        (await other.run("second")).unwrap()
        return await next(ctx, request)

    result = await bank(postgres_url, ledger, model=[overtaken]).run("pay A")
    assert isinstance(result.failure(), Conflict) and lines(ledger) == []
    assert [it.text for it in await history(other)] == ["pay A", "second", "ok"]


async def test_a_run_stores_nothing_once_its_session_has_changed_under_it(database_url, ledger):
    async def overtaken(ctx, request, next):
        execute(database_url, "UPDATE hookstack_sessions SET revision = 1")
        return await next(ctx, request)

    result = await bank(database_url, ledger, model=[overtaken]).run("pay A")
    assert isinstance(result.failure(), Conflict) and lines(ledger) == []


async def test_more_runs_than_postgres_has_connections_go_on_at_once(postgres_url, ledger):
    barrier = asyncio.Barrier(150)

    async def meeting(ctx, request, next):
        await barrier.wait()
        return await next(ctx, request)

    runner = bank(postgres_url, ledger, model=[meeting])
    results = await asyncio.gather(*(runner.run("hi", session_id=f"{n}") for n in range(150)))
    assert {it.unwrap().text for it in results} == {"ok"}


async def test_a_full_disk_is_reported_and_loses_nothing(sqlite_url, ledger):
    ((stored, failure, later),) = together(workers.fill_the_disk, (sqlite_url, ledger))
    assert type(failure) is StoreError and "disk that is not full" in failure.message
    assert later.unwrap().text == "ok" and stored > 1
    texts = [it.text.split()[0] for it in await history(bank(sqlite_url, ledger))]
    assert texts[: 2 * stored] == [text for n in range(stored) for text in (f"{n}", "ok")]
    assert execute(sqlite_url, "PRAGMA integrity_check") == [{"integrity_check": "ok"}]
