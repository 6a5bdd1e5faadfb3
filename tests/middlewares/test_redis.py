"""The layers that take a `redis://` URL: across processes, and while Redis is away."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from middlewares import cache, circuit_breaker, rate_limit
from pipeline import Crashed, StoreError, fail_open
from pipeline.testing import Scripted, context, probe
from tests.helpers import REQUEST, runner_for
from tests.middlewares.calling import BUSY, fine, passed, settled, through
from tests.servers import Redis, free_port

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
    [
        "redis://:s3cret/x@127.0.0.1",
        "redis://127.0.0.1:s3cret",
        "redis://:s3cret@127.0.0.1?tls=1",
        "redis://:s3cret@127.0.0.1/db2",
        "redis://:s3cret@127.0.0.1/1/2",
    ],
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


class Proxy:
    """One address for the server at `port`, which may change. Each answer is `delay` late."""

    def __init__(self, port):
        self.port, self.delay, self.trips = port, 0, 0
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = f"redis://127.0.0.1:{self._sockets[0].getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._sockets[0].accept()[0]
                far = socket.create_connection(("127.0.0.1", self.port))
                self._sockets += [near, far]
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_answer):
        with suppress(OSError):
            while data := source.recv(2**20):
                self.trips += is_answer
                time.sleep(self.delay if is_answer else 0)
                sink.sendall(data)

    def close(self):
        for own in self._sockets:
            with own, suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(redis, redis_url):
    yield (proxy := Proxy(redis.port))
    proxy.close()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


async def test_a_crowd_shares_a_slow_rediss_round_trips_and_holds_up_no_other_back_end(
    proxy, tmp_path, caplog
):
    layer, on_disk = rate_limit("150/hour", store=proxy.url), cache(store=tmp_path)
    await through(layer, REQUEST, fine, user_id="first")
    await through(on_disk, REQUEST, fine)
    proxy.delay, proxy.trips = 0.5, 0
    crowd = asyncio.gather(*[through(layer, REQUEST, fine) for _ in range(200)])
    assert (await through(on_disk, REQUEST, fine)).unwrap().cached and not crowd.done()
    results = await crowd
    assert passed(results) == 150 and proxy.trips < 10
    assert len(caplog.records) == 1 and "is slow" in caplog.text


async def test_a_wait_ends_even_if_the_client_never_gives_up(redis_url, monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(
        "redis.client.Pipeline.execute", lambda *_, **__: release.wait(60) and [None]
    )
    try:
        result = await through(rate_limit(store=f"{redis_url}?socket_timeout=0.1"), REQUEST, fine)
    finally:
        release.set()
    assert isinstance(result.failure(), Crashed) and "TimeoutError" in caplog.text


async def test_calls_wait_their_turn_for_a_connection(redis_url):
    layer = rate_limit(store=f"{redis_url}?max_connections=1")
    assert passed(await asyncio.gather(*[through(layer, REQUEST, fine) for _ in range(50)])) == 50


def test_after_a_failover_no_call_is_refused_and_the_count_goes_on(redis_server, caplog):
    with Redis() as old, Redis() as new, closing(Proxy(old.port)) as proxy:
        old.start()
        new.start()
        old.execute("CONFIG SET repl-diskless-sync-delay 0")
        new.execute(f"REPLICAOF 127.0.0.1 {old.port}")
        limit, breaker = rate_limit("3/hour", store=proxy.url), circuit_breaker(2, store=proxy.url)
        assert probe(limit, REQUEST).reached and probe(breaker, REQUEST, BUSY).reached
        until(lambda: new.execute("DBSIZE") == b":2\r\n")
        new.execute("REPLICAOF NO ONE")
        old.execute(f"REPLICAOF 127.0.0.1 {free_port()}")
        proxy.port = new.port
        assert [len(probe(limit, REQUEST).reached) for _ in range(3)] == [1, 1, 0]
        assert [len(probe(breaker, REQUEST, BUSY).reached) for _ in range(2)] == [1, 0]
    assert "failed" not in caplog.text


class Node(Redis):
    def __init__(self):
        super().__init__()
        self.bus = free_port()

    def command(self):
        return [*super().command(), "--cluster-enabled", "yes", "--cluster-port", str(self.bus)]


@pytest.fixture(scope="module")
def cluster_url(redis_server):
    with Node() as one, Node() as two:
        for node, slots in ((one, "0 8191"), (two, "8192 16383")):
            node.start()
            assert node.execute(f"CLUSTER ADDSLOTSRANGE {slots}") == b"+OK\r\n"
        one.execute(f"CLUSTER MEET 127.0.0.1 {two.port} {two.bus}")
        until(
            lambda: all(b"cluster_state:ok" in node.execute("CLUSTER INFO") for node in (one, two))
        )
        yield one.url()


async def test_all_three_work_on_a_cluster_and_a_user_can_be_deleted(cluster_url, caplog):
    users = [f"user{number}" for number in range(12)]
    breaker = circuit_breaker(1, store=cluster_url)
    for app in users:
        seen = [await probe(breaker, REQUEST, BUSY, ctx=context(app=app)) for _ in range(2)]
        assert [len(own.reached) for own in seen] == [1, 0]

    model = Scripted("ok", repeat=True)
    limit = rate_limit("2/hour", store=cluster_url)
    runner = runner_for(model, run=[limit], model=[cache(store=cluster_url)])

    async def everyone(session):
        runs = [runner.run("hi", user_id=user, session_id=session) for user in users]
        return passed(await asyncio.gather(*runs)), len(model.requests)

    assert [await everyone(session) for session in "abc"] == [(12, 12), (12, 12), (0, 12)]
    for user in users[:8]:
        assert len((await runner.export_user(user_id=user))["layers"]) == 2
        await runner.delete_user(user_id=user)
    assert await everyone("d") == (8, 20)
    assert "failed" not in caplog.text


def test_a_cluster_goes_on_when_the_node_in_the_url_is_replaced_by_its_replica(redis_server):
    with Node() as old, Node() as new:
        old.start()
        new.start()
        old.execute("CONFIG SET repl-diskless-sync-delay 0")
        old.execute("CLUSTER ADDSLOTSRANGE 0 16383")
        old.execute(f"CLUSTER MEET 127.0.0.1 {new.port} {new.bus}")
        old_id = old.execute("CLUSTER MYID").split()[1].decode()
        until(lambda: new.execute(f"CLUSTER REPLICATE {old_id}") == b"+OK\r\n")
        until(lambda: b"cluster_state:ok" in old.execute("CLUSTER INFO"))
        # Clients are told of a replica only once it has copied something.
        until(lambda: old.execute("SET x 1") and b":%d" % new.port in old.execute("CLUSTER SLOTS"))
        limit = rate_limit("2/hour", store=old.url())
        assert probe(limit, REQUEST).reached
        until(lambda: new.execute("DBSIZE") == b":2\r\n")
        old.stop()
        new.execute("CLUSTER FAILOVER TAKEOVER")
        until(lambda: probe(limit, REQUEST).reached)
        assert probe(limit, REQUEST).result.failure().retryable


async def test_deleting_a_user_fails_while_redis_is_down(redis, redis_url):
    runner = runner_for(fine, model=[cache(store=redis_url)])
    redis.stop()
    with pytest.raises(StoreError, match="ConnectionError"):
        await runner.delete_user(user_id="ann")
