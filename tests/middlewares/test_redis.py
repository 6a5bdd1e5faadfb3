"""The layers that take a `redis://` URL: across processes, and while Redis is away."""

import asyncio
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

import pytest

from middlewares import cache, circuit_breaker, rate_limit
from pipeline import Crashed, StoreError, fail_open
from pipeline.testing import probe
from tests.helpers import REQUEST
from tests.middlewares.calling import BUSY, fine, settled, through

FACTORIES = [cache, rate_limit, circuit_breaker]
WORKER = """
import asyncio, sys
from middlewares import cache, circuit_breaker, rate_limit
from pipeline.testing import probe
from tests.middlewares.calling import asking, fine, passed, through

url, folder = sys.argv[1:]
limit, on_disk = rate_limit("100/hour", store=url), cache(store=folder)

async def crowd(layer):
    return passed(await asyncio.gather(*[through(layer, asking(f"{n}"), fine) for n in range(60)]))

print("ready", flush=True)
input()
print(asyncio.run(crowd(limit)), asyncio.run(crowd(on_disk)))
print(probe(cache(store=url), asking("hi")).result.unwrap().text)
print(len(probe(circuit_breaker(1, store=url), asking("hi")).reached))
"""


def test_four_processes_share_limits_entries_and_circuits_and_then_exit(redis_url, tmp_path):
    probe(cache(store=redis_url), REQUEST, "cached")
    probe(circuit_breaker(1, reset_after=3600, store=redis_url), REQUEST, BUSY)
    command = [sys.executable, "-c", WORKER, redis_url, tmp_path / "new"]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)
            )
            for _ in range(4)
        ]
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 4
        for worker in workers:
            print(file=worker.stdin, flush=True)
        reports = [worker.communicate(timeout=120)[0].split() for worker in workers]
    assert [worker.returncode for worker in workers] == [0] * 4
    assert sum(int(report[0]) for report in reports) == 100
    assert [report[1:] for report in reports] == [["60", "cached", "0"]] * 4


@pytest.fixture(params=["redis://ann:s3cret@{}/0", "redis://{}/0?username=ann&password=s3cret"])
def url(request, redis, redis_url):
    """A URL with a password. Redis knows no such user after a restart."""
    assert redis.execute("ACL SETUSER ann on >s3cret ~* +@all") == b"+OK\r\n"
    return request.param.format(f"127.0.0.1:{redis.port}")


@pytest.mark.parametrize("factory", [cache, circuit_breaker])
def test_with_redis_down_calls_pass_and_the_log_says_so_once(factory, url, redis, caplog):
    layer = factory(store=url)
    probe(layer, REQUEST)
    assert not caplog.records
    redis.stop()
    assert [probe(layer, REQUEST, it).result.unwrap().text for it in "abc"] == ["a", "b", "c"]
    (line,) = caplog.messages
    assert f"127.0.0.1:{redis.port}" in line and "lets every call through" in line
    assert "s3cret" not in line + repr(layer)


def test_with_redis_down_the_rate_limit_fails_closed_unless_told_otherwise(url, redis, caplog):
    layer = rate_limit(store=url)
    assert probe(layer, REQUEST).reached
    redis.stop()
    seen = probe(layer, REQUEST)
    failure = seen.result.failure()
    assert (seen.reached, type(failure), type(failure.cause)) == ([], Crashed, StoreError)
    assert probe(fail_open(layer), REQUEST).reached == [REQUEST]
    assert "s3cret" not in caplog.text + repr(layer) + "".join(traceback.format_exception(failure))


@pytest.mark.parametrize("noticed", [True, False])
def test_they_work_again_after_a_restart(redis, redis_url, noticed):
    layers = cache(store=redis_url), rate_limit("1/hour", store=redis_url)
    for layer in layers:
        probe(layer, REQUEST)
    redis.stop()
    for layer in layers if noticed else ():
        probe(layer, REQUEST)
    redis.start()
    assert [[len(probe(it, REQUEST).reached) for _ in range(2)] for it in layers] == [[1, 0]] * 2


async def test_a_redis_that_hangs_blocks_no_loop_and_is_then_given_a_rest(redis, redis_url):
    layer = cache(store=f"{redis_url}?socket_timeout=0.6")
    await through(layer, REQUEST, fine)
    redis.process.send_signal(signal.SIGSTOP)
    try:
        task = asyncio.create_task(through(layer, REQUEST, fine))
        await settled()
        assert not task.done()
        assert not (await task).unwrap().cached
    finally:
        redis.process.send_signal(signal.SIGCONT)
    assert not (await through(layer, REQUEST, fine)).unwrap().cached


@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize(
    "store",
    ["redis://:s3cret/x@127.0.0.1", "redis://127.0.0.1:s3cret", "redis://:s3cret@127.0.0.1?tls=1"],
)
def test_a_bad_url_is_refused_without_showing_it(factory, store):
    pytest.importorskip("redis")
    for call in (lambda: factory(store=store), lambda: factory(store)):
        with pytest.raises((TypeError, ValueError)) as caught:
            call()
        assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("factory", FACTORIES)
def test_a_missing_extra_is_named(factory, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r"hookstack\[redis\]"):
        factory(store="redis://127.0.0.1")
