import asyncio
import threading

from middlewares import cache
from middlewares._parts.cache import flights
from pipeline import Usage
from pipeline.testing import Scripted
from tests.helpers import REQUEST, drain, runner_for
from tests.middlewares.calling import BUSY, Gate, asking, fine, passed, settled, through


async def started(layer, model, count):
    tasks = [asyncio.create_task(through(layer, REQUEST, model)) for _ in range(count)]
    await settled()
    return tasks


async def test_100_identical_runs_make_one_call_and_only_one_pays():
    async def answer(request):
        await settled()
        return ["hel", "lo"]

    model = Scripted(answer, usage=Usage(1, 1))
    runner = runner_for(model, model=[cache()])
    runs = await asyncio.gather(
        *[drain(runner.stream("hi", session_id=f"{n}")) for n in range(100)]
    )
    assert len(model.requests) == 1
    assert {"".join(chunks) for chunks, _ in runs} == {"hello"}
    assert sum(result.unwrap().usage.total_tokens for _, result in runs) == 2


async def test_cancelling_the_first_hands_the_call_to_one_of_the_rest():
    first, *rest = await started(cache(), model := Gate(), 100)
    first.cancel()
    await settled()
    model.opened.set()
    assert passed(await asyncio.gather(*rest)) == 99
    assert first.cancelled() and model.calls == 2


async def test_cancelling_a_follower_disturbs_nobody():
    first, second, third = await started(cache(), model := Gate(), 3)
    second.cancel()
    model.opened.set()
    assert passed(await asyncio.gather(first, third)) == 2
    assert model.calls == 1


async def test_a_failure_is_not_shared():
    tasks = await started(cache(), model := Gate(BUSY), 100)
    model.opened.set()
    assert passed(await asyncio.gather(*tasks)) == 99
    assert model.calls == 2


async def test_in_an_outage_callers_do_not_fail_one_at_a_time():
    tasks = await started(cache(), model := Gate(*[BUSY] * 50), 50)
    model.opened.set()
    for _ in range(flights.MAX_FAILURES + 1):
        await settled()
    assert all(task.done() for task in tasks)


async def test_other_users_and_other_requests_do_not_wait():
    (held,) = await started(layer := cache(), Gate(), 1)
    assert passed([await through(layer, asking("other"), fine)]) == 1
    assert passed([await through(layer, REQUEST, fine, user_id="other")]) == 1
    assert not held.done()


async def test_a_leader_that_is_held_up_is_replaced_by_one_follower(monkeypatch):
    monkeypatch.setattr(flights, "PATIENCE", 0.01)
    (held,) = await started(layer := cache(), Gate(), 1)
    model = Scripted("hello")
    assert passed(await asyncio.gather(*await started(layer, model, 20))) == 20
    monkeypatch.setattr(flights, "PATIENCE", 1000)
    assert (await through(layer, REQUEST, model)).unwrap().cached
    assert len(model.requests) == 1 and not held.done()


async def test_a_layer_that_is_listed_twice_does_not_wait_for_itself():
    layer = cache()
    runner = runner_for(Scripted("hello"), model=[layer, layer])
    assert (await asyncio.wait_for(runner.run("hi"), flights.PATIENCE / 2)).unwrap().text == "hello"


async def test_a_caller_on_another_loop_waits_for_the_same_call():
    (leader,) = await started(layer := cache(), model := Gate(), 1)
    waiting = threading.Event()

    async def follow():
        (task,) = await started(layer, model, 1)
        waiting.set()
        return await task

    follower = asyncio.create_task(asyncio.to_thread(asyncio.run, follow()))
    await asyncio.to_thread(waiting.wait)
    model.opened.set()
    assert passed(await asyncio.gather(leader, follower)) == 2
    assert model.calls == 1


async def test_nobody_waits_long_for_another_callers_reader(monkeypatch):
    monkeypatch.setattr(flights, "READER_PATIENCE", 0.01)
    model = Scripted(["a", "b", "c"], repeat=True)
    runner = runner_for(model, model=[cache(shared=True)])
    await anext(unread := runner.stream("hi", user_id="slow"))
    others = asyncio.gather(*[runner.run("hi", user_id=f"{number}") for number in range(5)])
    assert passed(await asyncio.wait_for(others, flights.PATIENCE / 2)) == 5
    assert len(model.requests) == 2
    await unread.aclose()
