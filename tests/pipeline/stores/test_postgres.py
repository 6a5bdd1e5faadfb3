"""PostgreSQL as it is run in production: pooled, restricted, short of room, or not answering."""

import asyncio
import os
import signal
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import pytest

from pipeline import Add, Approve, Conflict, StoreError
from pipeline.stores import SQLStore
from tests.helpers import assert_valid, history
from tests.pipeline.stores import workers
from tests.pipeline.stores.samples import DUMP, execute, restore
from tests.pipeline.stores.workers import bank, careful_bank, lines, running, together
from tests.servers import free_port

psycopg = pytest.importorskip("psycopg")
MANUAL = Path(__file__).parents[3] / "docs/stores.md"
PATIENCE = "pipeline.stores.sql.postgres.PATIENCE"


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


@pytest.fixture(params=["postgres", "pooled"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@contextmanager
def stopped(postgres):
    """The server is there, and none of its processes runs."""
    children = postgres.execute("SELECT pid FROM pg_stat_activity WHERE pid != pg_backend_pid()")

    def send(number):
        for pid in [postgres.process.pid, *(pid for (pid,) in children)]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def waiting_in_a_tool(store, ledger):
    """A runner whose tool calls wait for `go` if the run has `deps`, and count as they leave."""
    arrived, go = asyncio.Event(), asyncio.Event()

    async def gate(ctx, call, next):
        try:
            if ctx.deps:
                arrived.set()
                await go.wait()
            return await next(ctx, call)
        finally:
            await ctx.apply(Add("left"))

    return bank(store, ledger, tool=[gate]), arrived, go


async def test_cancellation_returns_while_the_server_is_stopped(postgres, url, ledger):
    runner, arrived, _ = waiting_in_a_tool(url, ledger)
    under_way = asyncio.create_task(runner.run("pay A B", deps="wait"))
    await arrived.wait()
    with stopped(postgres):
        new = [runner.run("hi", session_id="new"), runner.sessions(), bank(url, None).run("hi")]
        tasks = [under_way, *map(asyncio.create_task, new)]
        await asyncio.sleep(0.1)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=4)  # Less than any of the store's own time-outs.
        assert all(task.cancelled() for task in tasks)
    for session_id in ("default", "new"):
        assert (await runner.run("hi", session_id=session_id)).unwrap().text == "ok"
    assert_valid(await history(runner))


async def test_runs_fail_while_the_server_is_stopped(postgres, url, ledger, monkeypatch):
    runner, arrived, go = waiting_in_a_tool(f"{url}?connect_timeout=2", ledger)
    under_way = asyncio.create_task(runner.run("pay A", deps="wait"))
    await arrived.wait()
    with stopped(postgres), monkeypatch.context() as patch:
        patch.setattr(PATIENCE, 0.3)
        go.set()
        async with asyncio.timeout(30):  # Far less than a time-out for each in turn.
            others = [runner.run("hi", session_id=f"{n}") for n in range(400)]
            results = await asyncio.gather(under_way, *others)
    for failure in (result.failure() for result in results):
        assert type(failure) is StoreError
        assert "no answer" in failure.message or "timeout" in failure.message
    assert (await runner.run("hi")).unwrap().text == "ok"


async def test_a_locked_table_is_named_as_the_cause(postgres_url, monkeypatch):
    runner = bank(postgres_url, None)
    (await runner.run("hi")).unwrap()
    with psycopg.connect(postgres_url) as other, monkeypatch.context() as patch:
        other.execute("LOCK TABLE hookstack_messages")
        patch.setattr(PATIENCE, 0.3)
        assert "locked" in (await runner.run("hi")).failure().message
    (await runner.run("hi")).unwrap()


async def test_a_turn_outlasts_the_servers_idle_time_outs(postgres_url, url, ledger):
    database = postgres_url.rpartition("/")[2]
    for setting in ("idle_session_timeout", "idle_in_transaction_session_timeout"):
        execute(postgres_url, f"ALTER DATABASE {database} SET {setting} = '300ms'")
    runner, arrived, go = waiting_in_a_tool(url, ledger)
    under_way = asyncio.create_task(runner.run("pay A", deps="wait"))
    await arrived.wait()
    await asyncio.sleep(0.8)
    other = bank(SQLStore(url, wait=0), None)
    assert isinstance((await other.run("hi")).failure(), Conflict)
    go.set()
    assert (await under_way).unwrap().text == "ok" and lines(ledger) == ["A"]


async def test_a_full_lock_table_is_named_and_spares_turns_under_way(postgres_url, ledger):
    runner, arrived, go = waiting_in_a_tool(postgres_url, ledger)
    under_way = asyncio.create_task(runner.run("pay A", deps="wait"))
    await arrived.wait()
    with psycopg.connect(postgres_url, autocommit=True) as greedy:
        with pytest.raises(psycopg.errors.OutOfMemory):
            greedy.execute("SELECT pg_advisory_lock(n) FROM generate_series(1, 1000000) AS n")
        results = [await runner.run("pay B", session_id=f"{n}") for n in range(20)]
        greedy.execute("SELECT pg_advisory_unlock_all()")
    assert all("out of shared memory" in result.failure().message for result in results)
    go.set()
    assert (await under_way).unwrap().text == "ok"


async def test_runs_under_way_take_no_room_in_the_lock_table(postgres_url):
    barrier, counts = asyncio.Barrier(100), []

    async def meeting(ctx, request, next):
        if await barrier.wait() == 0:
            counts.extend(
                execute(postgres_url, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")
            )
        await barrier.wait()
        return await next(ctx, request)

    runner = bank(postgres_url, None, model=[meeting])
    await asyncio.gather(*(runner.run("hi", session_id=f"{n}") for n in range(100)))
    assert 1 <= len(counts) <= 20


async def test_turns_pauses_and_upkeep_work_through_a_pooler(pooled_url, ledger):
    runners = [careful_bank(pooled_url, ledger) for _ in range(3)]

    async def pay(n):
        (pending,) = (await runners[n % 3].run(f"pay {n}", session_id=f"{n}")).unwrap().pending
        return (await runners[n % 2].resume({pending.id: Approve()})).unwrap().text

    assert await asyncio.gather(*map(pay, range(24))) == ["ok"] * 24
    assert (await runners[0].session()).state == {"app:paid": 24}
    assert await runners[1].prune(older_than=0) == 24
    assert execute(pooled_url, "SELECT * FROM hookstack_locks") == []


async def test_workers_keep_out_of_each_others_way_through_a_pooler(pooled_url, ledger):
    together(workers.pay_in_turns, *((pooled_url, ledger, name, 5) for name in "abc"))
    messages = await history(bank(pooled_url, ledger))
    assert [message.role for message in messages] == ["user", "model", "tool", "model"] * 15
    outcomes = together(workers.use_quota, *((pooled_url, name, 40) for name in "abc"))
    assert Counter(text for some in outcomes for text in some) == {"ok": 100, "No more.": 20}


async def test_behind_a_pooler_a_lock_is_renewed_until_its_worker_dies(pooled_url):
    with running(workers.hold_briefly, pooled_url) as pipe:
        assert pipe.recv() == "holding"
        patient = bank(SQLStore(pooled_url, wait=3), None)
        assert isinstance((await patient.run("hi")).failure(), Conflict)
    assert (await bank(pooled_url, None).run("hi")).unwrap().text == "ok"


async def test_counts_are_exact_whatever_the_default_isolation(postgres_url, url, ledger):
    database = postgres_url.rpartition("/")[2]
    setting = "default_transaction_isolation = serializable"
    execute(postgres_url, f"ALTER DATABASE {database} SET {setting}")
    runners = [bank(url, ledger), bank(url, ledger)]
    runs = [runners[n % 2].run("pay A", session_id=f"{n // 4}") for n in range(24)]
    assert {result.unwrap().text for result in await asyncio.gather(*runs)} == {"ok"}
    assert (await runners[0].session()).state == {"app:paid": 24}


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://postgres@127.0.0.1:{closed},127.0.0.1:{port}/{name}",
        "postgresql://postgres@{folder}:{port}/{name}",
        "postgresql:///{name}?host={folder}&port={port}&user=postgres",
        "postgresql+psycopg://127.0.0.1:{port}/{name}?user=postgres&application_name=a@b",
    ],
)
async def test_a_url_means_what_it_does_to_libpq(postgres, postgres_url, form):
    name, folder = postgres_url.rpartition("/")[2], quote(str(postgres.folder), safe="")
    url = form.format(closed=free_port(), port=postgres.port, name=name, folder=folder)
    (await bank(url, None).run("hi")).unwrap()
    assert len(await history(bank(postgres_url, None))) == 2


@pytest.mark.parametrize("upgrading", [False, True])
async def test_a_role_needs_only_grants_on_the_tables(postgres_url, ledger, upgrading):
    role = f"role_{postgres_url.rpartition('/')[2]}"
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    execute(postgres_url, f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    if upgrading:
        restore(postgres_url, DUMP["rows"])
        execute(postgres_url, grant)
    runner = careful_bank(postgres_url.replace("postgres@", f"{role}@"), ledger)
    assert "as a role that owns them" in (await runner.run("hi")).failure().message
    await bank(postgres_url, None).sessions()
    assert "permission denied" in (await runner.run("hi")).failure().message
    documented = MANUAL.read_text().split("```sql\n")[1].split("```")[0]
    execute(postgres_url, documented.replace("TO worker", f"TO {role}"))
    (pending,) = (await runner.run("pay A", state={"app:big": "x" * 5000})).unwrap().pending
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "ok"
    assert await runner.prune(older_than=0) == 1
