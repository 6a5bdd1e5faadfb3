"""Looking after many sessions through the runner, on every store: list, find, export and prune."""

import asyncio
import gc
import json
import tracemalloc
from datetime import timedelta

import pytest
from returns.result import Failure

from middlewares import approval, guardrail
from pipeline import Agent, Approve, Artifact, Hooks, InvalidInput, Message, Runner, Set
from pipeline.stores import MemoryStore, SessionKey, with_services
from pipeline.testing import clock, context
from tests.pipeline.stores.samples import execute, watching
from tests.pipeline.stores.workers import teller

DAY = 86400


async def pay(ctx, to: str):
    await ctx.apply(Set("paid", to), Set("user:paid", to))
    await ctx.save_artifact("receipt", f"for {to}")
    await ctx.save_artifact("user:photo", b"\xff")
    return f"paid {to}"


async def waiting(ctx, request, next):
    if ctx.deps:
        await ctx.deps()
    return await next(ctx, request)


def desk(store, **options):
    hooks = Hooks(model=[guardrail(["hack"]), waiting], tool=[approval(["pay"])])
    return Runner(Agent("desk", model=teller, tools=[pay], hooks=hooks), store=store, **options)


async def ask(runner, text="pay A", **ids):
    (pending,) = (await runner.run(text, **ids)).unwrap().pending
    return {pending.id: Approve()}


async def everything(runner, **options):
    return {(s.user_id, s.session_id): s async for s in runner.all_sessions(**options)}


def rows(url):
    tables = "sessions messages journal state checksums artifacts passages refused pending"
    names = tables.split() + (["locks"] if url.startswith("postgres") else [])
    found = {name: execute(url, f"SELECT 1 FROM hookstack_{name}") for name in names}
    return {name: len(some) for name, some in found.items() if some}


async def test_all_sessions_of_an_app_come_once_each_as_session_gives_them(new_store):
    runner, ids = desk(new_store()), [(f"u{n % 7}", f"s{n}") for n in range(120)]
    await runner.with_app("other").run("hi", user_id="u0")
    with clock() as time:
        for n, (user, session) in enumerate(ids):
            state = {"app:a": 1, "user:name": user, "n": n}
            await runner.run(
                "pay A" if n == 5 else "hi", user_id=user, session_id=session, state=state
            )
            time.advance(DAY)
        since = context().now - timedelta(days=2.5)
    found = await everything(desk(new_store()))
    assert found == {(u, s): await runner.session(user_id=u, session_id=s) for u, s in ids}
    assert len(found["u5", "s5"].pending) == 1
    for moment in (since, since.timestamp()):
        assert set(await everything(runner, since=moment)) == set(ids[-2:])


async def test_sessions_that_are_deleted_during_a_listing_are_left_out(new_store):
    runner, seen = desk(new_store()), []
    for n in range(80):
        await runner.run("hi", user_id="u", session_id=f"{n}")
    async for session in runner.all_sessions():
        seen.append(session)
        await runner.delete_user(user_id="u")
    assert 0 < len(seen) < 80 and all(session.messages for session in seen)


async def test_listing_takes_no_more_memory_for_more_sessions(database_url):
    runner = desk(database_url)
    for n in range(100):
        await runner.run("x" * 200_000, user_id=f"{n}")
    reader, count = desk(database_url), 0
    await reader.sessions()
    tracemalloc.start()
    async for _ in reader.all_sessions():
        count += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 100 and peak < 5_000_000


@pytest.mark.parametrize("keep", [False, True])
async def test_refused_turns_are_kept_apart_only_if_asked(new_store, keep):
    runner = desk(new_store(), keep_refused=keep)
    for text in ("hack 1", "hi", "hack 2"):
        await runner.run(text, user_id="u")
    (session,) = (await everything(desk(new_store()))).values()
    expected = [(0, (Message.user("hack 1"),)), (2, (Message.user("hack 2"),))]
    assert list(session.refused) == (expected if keep else [])
    assert "hack" not in repr(session.messages)
    assert (await runner.session(user_id="u")).refused == ()
    assert ("hack 2" in json.dumps(await runner.export_user(user_id="u"))) == keep
    await runner.delete_session(user_id="u", session_id="default")
    await runner.run("again", user_id="u")
    assert (await everything(runner))["u", "default"].refused == ()


async def test_a_pending_id_resumes_its_own_session_once_and_in_its_own_app(new_store):
    runner, other = desk(new_store()), desk(new_store())
    anonymous, declined = await ask(runner), await ask(runner, user_id="a")
    deleted, kept = await ask(runner, user_id="b"), await ask(runner, "pay C", user_id="c")
    await runner.run("never mind", user_id="a")
    await runner.delete_user(user_id="b")
    stale = [other.resume(declined), other.resume(deleted), other.with_app("x").resume(kept)]
    stale += [other.resume({id: Approve()}) for id in ("", "%", "\0\ud800")]
    stale += [other.resume(kept, user_id="a")]
    for result in await asyncio.gather(*stale):
        assert isinstance(result.failure(), InvalidInput)
    for decisions in (anonymous, kept):
        assert (await other.resume(decisions)).unwrap().text == "ok"
        assert isinstance(await other.resume(decisions), Failure)
    assert (await runner.session(user_id="c")).state["paid"] == "C"
    assert await runner.pending() == await runner.sessions() == []


async def test_finding_a_pause_reads_no_other(database_url, monkeypatch):
    runner = desk(database_url)
    asked = [await ask(runner, f"pay payee{n}", user_id=f"{n}") for n in range(10)]
    with watching(monkeypatch) as seen:
        (await runner.resume(asked[3])).unwrap()
    assert repr(seen).count("payee") == repr(seen).count("payee3") > 0


@pytest.mark.parametrize("swapped", [False, True])
async def test_an_export_has_all_that_is_the_users_and_nothing_else(new_store, swapped):
    store, theirs = new_store(), MemoryStore()
    runner = desk(with_services(store, state=theirs, artifacts=theirs) if swapped else store)
    await runner.resume(await ask(runner, "pay stranger", user_id="v", state={"app:a": "stranger"}))
    for payee in "AB":
        await runner.resume(await ask(runner, f"pay {payee}", user_id="u", session_id="done"))
    decisions = await ask(runner, "pay \ud800", user_id="u", session_id="paused")

    data = await runner.export_user(user_id="u")
    assert json.loads(json.dumps(data)) == data and "stranger" not in json.dumps(data)
    assert data["state"] == {"user:paid": "B"}
    files = [(file["name"], file["version"], file["base64"]) for file in data["artifacts"]]
    assert files == [("user:photo", 0, "/w=="), ("user:photo", 1, "/w==")]
    done, paused = data["sessions"]
    assert (done["session_id"], done["messages"][0]["parts"]) == ("done", ["pay A"])
    assert done["state"]["paid"] == "B" and "user:paid" not in done["state"]
    assert [file["text"] for file in done["artifacts"]] == ["for A", "for B"]
    assert [pending["id"] for pending in paused["pause"]["pending"]] == list(decisions)
    assert paused["unfinished"][0]["parts"] == ["pay \ud800"]

    await runner.delete_user(user_id="u")
    data = await runner.export_user(user_id="u")
    assert (data["state"], data["artifacts"], data["sessions"]) == ({}, [], [])


async def test_pruning_goes_by_last_use_and_spares_what_sessions_share(new_store):
    runner, arrived, go = desk(new_store()), asyncio.Event(), asyncio.Event()

    async def gate():
        arrived.set()
        await go.wait()

    with clock() as time:
        await runner.resume(await ask(runner, user_id="u", session_id="old", state={"app:a": 1}))
        decisions = await ask(runner, user_id="u", session_id="paused")
        await runner.run("hi", user_id="u", session_id="used")
        await runner.with_app("other").run("hi", user_id="u")
        busy = asyncio.create_task(runner.run("hi", user_id="u", session_id="busy", deps=gate))
        await arrived.wait()
        time.advance(10 * DAY)
        await runner.run("hi", user_id="u", session_id="used")
        time.advance(DAY)
        assert await desk(new_store()).prune(older_than=5 * DAY) == 2
        assert await runner.prune(older_than=5 * DAY) == 0
        go.set()
        assert (await busy).unwrap().text == "ok"
    assert await runner.sessions(user_id="u") == ["busy", "used"]
    assert await runner.with_app("other").sessions(user_id="u") == ["default"]
    assert (await runner.session(user_id="u", session_id="old")).state == {
        "app:a": 1,
        "user:paid": "A",
    }
    assert len((await runner.export_user(user_id="u"))["artifacts"]) == 1
    assert isinstance((await runner.resume(decisions)).failure(), InvalidInput)


async def test_pruning_beside_live_traffic_takes_whole_sessions_and_no_new_turn(new_store):
    runner, other = desk(new_store()), desk(new_store())
    with clock() as time:
        await asyncio.gather(*(runner.run("old", session_id=f"{n}") for n in range(160)))
        time.advance(DAY)
        turns = [runner.run("new", session_id=f"{n}") for n in range(0, 160, 4)]
        *counts, results = await asyncio.gather(
            other.prune(older_than=3600), runner.prune(older_than=3600), asyncio.gather(*turns)
        )
    assert {result.unwrap().text for result in results} == {"ok"}
    left = [[message.text for message in s.messages] for s in (await everything(other)).values()]
    assert len(left) == 40 and sum(counts) == 120 + left.count(["new", "ok"])
    assert all(texts in (["new", "ok"], ["old", "ok", "new", "ok"]) for texts in left)


async def test_runs_with_no_ids_leave_nothing_in_the_database(database_url):
    runner = desk(database_url, keep_refused=True)
    for text in ("hi", "hack"):
        (await runner.run(text, state={"k": "x" * 5000, "user:k": 1})).unwrap()
    decisions = await ask(runner, history=[Message.user("seed"), Message.model("ok")])
    assert rows(database_url)["messages"] == 2
    (await desk(database_url).resume(decisions)).unwrap()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2):
            await runner.run("hi", state={"k": 1}, deps=asyncio.Event().wait)
    await runner.aclose()
    assert rows(database_url) == {}


async def test_a_run_with_no_ids_writes_no_session_unless_it_pauses(database_url, monkeypatch):
    runner = desk(database_url)
    await runner.run("hi")
    with watching(monkeypatch) as seen:
        (await runner.run("hi")).unwrap()
    writes = [sql for sql, _, _ in seen if sql.split()[0] in ("INSERT", "UPDATE", "DELETE")]
    assert seen and all("hookstack_locks" in statement for statement in writes)


async def test_runs_with_no_ids_leave_nothing_in_memory(new_store):
    runner = desk(new_store())

    async def objects_after(count):
        for _ in range(count):
            await runner.run("hi", state={"k": "x" * 2000})
            await runner.resume(await ask(runner))
        gc.collect()
        return sum(str(type(kept).__module__).startswith("pipeline.") for kept in gc.get_objects())

    before = await objects_after(35)
    # The store's thread may not yet have let go of the last run, which is about 40 objects.
    assert await objects_after(150) - before < 100


async def test_a_scope_that_is_shared_makes_no_session(new_store):
    store, key = new_store(), SessionKey("default", "u", "passing")
    await store.apply(key, [Set("user:a", 1), Set("app:b", 2)])
    await store.save_artifact(key, Artifact("user:f", "x", "text/plain"))
    runner = desk(store)
    data = await runner.export_user(user_id="u")
    assert (data["state"], len(data["artifacts"]), data["sessions"]) == ({"user:a": 1}, 1, [])
    await runner.delete_user(user_id="u")
    assert await store.apply(key, []) == {"app:b": 2}
