import asyncio
import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from middlewares import cache, redact
from pipeline import (
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    Stack,
    Thought,
    ToolCall,
    ToolResult,
)
from pipeline.testing import Scripted, clock, context, probe
from tests.helpers import ADDRESS, REQUEST, runner_for
from tests.middlewares.calling import CALL, Gate, asking, fine, passed, through
from tests.middlewares.shop import shop

VERSION_1 = Path(__file__).parent / "cache_v1.json"
WRITTEN = json.loads((Path(__file__).parent / "written_by_0.1.0.json").read_text())
FOLLOW_UP = ModelRequest(
    [
        Message.user("Où?", Media("image/png", b"\x89PNG")),
        Message.model(Thought("Look it up."), CALL),
        Message.tool(ToolResult({"found": [1.5, None]}, name="search", call_id="c1")),
    ],
    "Be brief.",
    model="gemini",
    settings={"temperature": 0},
)
ANSWER = Message.model(
    Thought("hm", {"gemini": {"signature": "c2ln"}}),
    "Ici\0 😀",
    Media("image/png", b"\0\xff"),
    ToolCall("book", {"seats": 2}),
)


class InFolder:
    def __init__(self, folder):
        self.store, self.file = folder, folder / "hookstack-cache.db"

    def execute(self, query, *values):
        with closing(sqlite3.connect(self.file)) as db, db:
            return db.execute(query, values).fetchall()

    def entries(self):
        return dict(self.execute("SELECT key, json FROM entries"))

    def put(self, key, data):
        self.execute("CREATE TABLE IF NOT EXISTS entries (key PRIMARY KEY, expires, json)")
        self.execute("REPLACE INTO entries VALUES (?, 9e99, ?)", key, data)


class InRedis:
    prefix = "hookstack:cache:"

    def __init__(self, client, url):
        self.client, self.store = client, url

    def entries(self):
        keys = self.client.keys()
        return {key.decode().removeprefix(self.prefix): self.client.get(key) for key in keys}

    def put(self, key, data):
        self.client.set(self.prefix + key, data)


@pytest.fixture
def in_redis(redis_url):
    from redis import Redis

    with Redis.from_url(redis_url) as client:
        yield InRedis(client, redis_url)


@pytest.fixture(params=["folder", "redis"])
def place(request, tmp_path):
    return InFolder(tmp_path) if request.param == "folder" else request.getfixturevalue("in_redis")


def test_an_answer_outlasts_its_layer_as_versioned_json(place):
    probe(cache(store=place.store), FOLLOW_UP, ANSWER)
    again = probe(cache(store=place.store), FOLLOW_UP)
    assert again.result.unwrap() == ModelResponse(ANSWER, cached=True)
    assert [json.loads(data)["version"] for data in place.entries().values()] == [1]
    assert probe(cache(store=place.store), FOLLOW_UP, ctx=context(user_id="other")).reached


def test_entries_of_version_1_still_open(place):
    for key, entry in json.loads(VERSION_1.read_text("utf-8")).items():
        place.put(key, json.dumps(entry).encode())
    assert probe(cache(store=place.store), FOLLOW_UP).result.unwrap().message == ANSWER
    assert probe(cache(["search"], store=place.store), CALL).result.unwrap().value == {"found": "x"}


@pytest.mark.parametrize(
    "data",
    [
        b'{"version": 2, "value": {"type": "response", "message": "new"}}',
        b'{"version": 1, "value": "no answer"}',
        b'{"version": 1, "val',
        pickle.dumps(ModelResponse("pickled")),
    ],
    ids=["newer", "foreign", "cut", "pickle"],
)
def test_a_newer_or_damaged_entry_is_a_miss_and_is_left_as_it_is(place, data, caplog):
    probe(layer := cache(store=place.store), REQUEST)
    (key,) = place.entries()
    place.put(key, data)
    assert probe(layer, REQUEST, "fresh").result.unwrap().text == "fresh"
    assert place.entries() == {key: data}
    assert "damaged or in a newer format" in caplog.text


def test_one_layer_serves_several_loops_in_turn_with_one_call_for_a_crowd(place):
    layer = cache(store=place.store)

    async def crowd():
        (model := Gate()).opened.set()
        results = await asyncio.gather(*[through(layer, REQUEST, model) for _ in range(100)])
        return passed(results), model.calls

    assert [asyncio.run(crowd()) for _ in range(3)] == [(100, 1), (100, 0), (100, 0)]


async def test_a_crowd_of_different_requests_is_all_kept(place):
    layer = cache(store=place.store)
    await asyncio.gather(*[through(layer, asking(f"{n}"), fine) for n in range(300)])
    assert len(place.entries()) == 300


def test_redis_is_told_when_an_entry_expires(in_redis):
    probe(cache(store=in_redis.store, ttl=100), REQUEST)
    assert 0 < in_redis.client.pttl(*in_redis.client.keys()) <= 100_000


def test_a_folder_drops_what_has_expired(tmp_path, time):
    layer = cache(store=tmp_path, ttl=10)
    probe(layer, asking("other"))
    probe(layer, REQUEST, "old")
    time.advance(11)
    assert [probe(layer, REQUEST, it).result.unwrap().text for it in ("new", "newer")] == [
        "new"
    ] * 2
    assert len(InFolder(tmp_path).entries()) == 1


def test_a_folder_keeps_its_newest_entries(tmp_path):
    layer = cache(store=tmp_path, max_entries=2)
    missed = [bool(probe(layer, asking(text)).reached) for text in "abcbca"]
    assert missed == [True, True, True, False, False, True]
    assert len(InFolder(tmp_path).entries()) == 2


def test_a_folder_is_named_by_path_or_url_and_is_its_owners_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my cache" / "é"
    probe(cache(store=folder), REQUEST)
    for store in (str(folder), folder.as_uri(), "my cache/é"):
        assert not probe(cache(store=store), REQUEST).reached
    assert folder.stat().st_mode & 0o077 == 0


def test_a_file_that_is_no_database_is_reported_once_and_not_overwritten(tmp_path, caplog):
    (file := InFolder(tmp_path).file).write_text("My notes. " * 100)
    layer = cache(store=tmp_path)
    assert [probe(layer, REQUEST, it).result.unwrap().text for it in "ab"] == ["a", "b"]
    assert file.read_text() == "My notes. " * 100
    assert len(caplog.records) == 1 and str(tmp_path) in caplog.text


async def test_a_turn_that_0_1_0_cached_still_hits(place):
    for key, entry in WRITTEN["cache"].items():
        place.put(key, entry.encode())
    runner, model = shop(place.store, ran := [])
    assert (await runner.run("Any boots?", user_id="ann")).unwrap().text == "Three."
    assert (ran, model.requests) == ([], [])

    await runner.delete_user(user_id="ann")
    assert place.entries() == {}


async def test_the_counts_of_0_1_0_carry_over(in_redis, sqlite_url):
    [(key, [called])] = WRITTEN["rate"].items()
    in_redis.client.lpush(key, called)
    runner, _ = shop(in_redis.store, [], sqlite_url)
    with clock(datetime.fromtimestamp(float(called) + 1, UTC)) as time:
        assert (await runner.run("Hi", user_id="ann", state=WRITTEN["state"])).unwrap()
        assert (
            await runner.run("Hi", user_id="ann", session_id="2")
        ).failure().layer == "rate_limit"
        time.advance(86400)
        assert (await runner.run("Hi", user_id="ann")).failure().layer == "budget"
    await runner.delete_user(user_id="ann")
    assert in_redis.client.keys() == []


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kept", ["in memory", "stored"])
async def test_a_user_can_be_exported_and_deleted(place, kept, shared):
    model = Scripted("Ann's secret.", "For Bob.", "Anew.")
    store = place.store if kept == "stored" else None
    runner = runner_for(model, model=[cache(store=store, shared=shared)])
    await runner.run("Mine?", user_id="ann")
    await runner.run("His?", user_id="bob")
    exported = json.dumps((await runner.export_user(user_id="ann"))["layers"])
    assert "Ann's secret." in exported and "Bob" not in exported

    await runner.with_app("other").delete_user(user_id="bob")
    await runner.delete_user(user_id="ann")
    files = place.store.iterdir() if isinstance(place, InFolder) else ()
    assert not any(b"secret" in file.read_bytes() for file in files)
    assert (await runner.run("Mine?", user_id="ann")).unwrap().text == "Anew."
    assert (await runner.run("His?", user_id="bob", session_id="2")).unwrap().text == "For Bob."


@pytest.mark.parametrize(
    ("point", "answer", "calls"),
    [
        ("run", f"Ask {ADDRESS}.", 1),
        ("model", f"Ask {ADDRESS}.", 1),
        ("run", ToolCall("mail", {"to": ADDRESS}), 2),
    ],
)
async def test_what_an_outer_layer_removes_is_not_stored(place, point, answer, calls):
    sent = []

    def mail(to: str):
        sent.append(to)
        return ToolResult("Sent.", final=True)

    model, layers = Scripted(answer, repeat=True), {"model": [cache(store=place.store)]}
    layers[point] = [redact(), *layers.get(point, [])]
    runner = runner_for(model, tools=[mail], **layers)
    for session in "ab":
        await runner.run("Who?", session_id=session)
    assert len(model.requests) == calls and sent in ([], [ADDRESS] * 2)
    assert ADDRESS not in repr(place.entries())


def test_each_cache_goes_by_its_own_ttl_on_the_tests_clock(place, time):
    short, long = (cache(store=place.store, ttl=ttl) for ttl in (10, 1000))
    probe(long, REQUEST, "old")
    time.advance(10)
    assert not probe(long, REQUEST).reached
    assert [probe(short, REQUEST, text).result.unwrap().text for text in "ab"] == ["a", "a"]


def test_caches_in_one_folder_evict_only_their_own(tmp_path):
    large, small = cache(store=tmp_path), cache(store=tmp_path, max_entries=2)
    for number in range(5):
        probe(large, asking(f"large {number}"))
        probe(small, asking(f"small {number}"))
    assert not any(probe(large, asking(f"large {number}")).reached for number in range(5))
    assert not any(probe(small, asking(f"small {number}")).reached for number in (3, 4))
    assert len(InFolder(tmp_path).entries()) == 7


def test_removing_the_folder_empties_the_cache(tmp_path):
    layer = cache(store=(folder := tmp_path / "cache"))
    probe(layer, REQUEST, "old")
    shutil.rmtree(folder)
    assert probe(layer, REQUEST, "new").reached
    assert probe(cache(store=folder), REQUEST).result.unwrap().text == "new"


def test_a_tools_result_is_stored_as_an_outer_redact_leaves_it(place):
    stack = Stack(redact(), cache(["search"], store=place.store))
    first, again = (probe(stack, CALL, {"owner": ADDRESS}) for _ in range(2))
    assert (again.result, again.reached) == (first.result, [])
    assert ADDRESS not in repr(place.entries())
