"""A worker fetches only what changed, and never trusts what it remembers."""

import asyncio
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Add, Append, Delete, Media, Message, Set
from pipeline.stores import MemoryStore, SessionKey, SQLStore, search
from pipeline.stores.sql.records import Entry, digest, pack
from tests.pipeline.stores.samples import KEY, execute, say, watching
from tests.pipeline.stores.workers import bank


def fetched(seen):
    return sum(
        len(cell) for *_, rows in seen for row in rows for cell in row if type(cell) is bytes
    )


@pytest.mark.parametrize("prefix", ["app:", "user:", ""])
async def test_untouched_keys_are_not_fetched_again(database_url, tmp_path, monkeypatch, prefix):
    runners = [bank(database_url, tmp_path / "ledger") for _ in "ab"]
    await runners[0].run("hi", state={f"{prefix}key{n}": n for n in range(2000)})
    await runners[1].run("hi")
    with watching(monkeypatch) as seen:
        for n in range(4):
            (await runners[n % 2].run("pay A", state={f"{prefix}key{n}": "new"})).unwrap()
    assert fetched(seen) < 10_000
    for runner in runners:
        state = (await runner.session()).state
        assert (len(state), state["app:paid"], state[f"{prefix}key3"]) == (2001, 4, "new")


async def test_state_that_another_program_wrote_is_seen_and_then_kept(database_url, monkeypatch):
    store = SQLStore(database_url)
    await store.apply(KEY, [Set("app:big", "x" * 5000), Set("app:n", 1), Set("app:gone", 1)])
    row = {"owner": digest(KEY.app), "name": digest("app:n"), "body": pack(Entry("app:n", 7))}
    execute(database_url, "UPDATE hookstack_state SET body = :body WHERE name = :name", row)
    assert (await SQLStore(database_url).apply(KEY, [Set("app:other", 1)]))["app:n"] == 7
    assert (await store.apply(KEY, [Add("app:n")]))["app:n"] == 8
    gone = {"name": digest("app:gone")}
    execute(database_url, "DELETE FROM hookstack_state WHERE name = :name", gone)
    assert "app:gone" not in await store.apply(KEY, [])
    with watching(monkeypatch) as seen:
        assert len(await store.apply(KEY, [])) == 3
    assert fetched(seen) == 0


keys = st.sampled_from(["app:a", "app:b", "user:a", "user:b", "a", "b"])
effects = st.one_of(
    st.builds(Set, keys, st.sampled_from([1, 2, "x" * 600, "y" * 2000])),
    st.builds(Delete, keys),
    st.builds(Add, keys.map("{}n".format)),
    st.builds(Append, keys.map("{}s".format), st.just("z" * 300)),
)
steps = st.tuples(st.integers(0, 2), st.none() | st.lists(effects, max_size=3))


def test_workers_that_remember_state_agree_with_a_store_in_memory(database_url):
    workers, model = [SQLStore(database_url) for _ in range(3)], MemoryStore()

    async def play(script):
        for number, writes in script:
            if writes is None:
                await workers[number].delete_user(*KEY[:2])
                await model.delete_user(*KEY[:2])
            else:
                assert await workers[number].apply(KEY, writes) == await model.apply(KEY, writes)
        assert len({tuple(await worker.apply(KEY, [])) for worker in workers}) == 1

    given(script=st.lists(steps, max_size=12))(lambda script: asyncio.run(play(script)))()


async def test_old_photos_are_not_fetched_again(database_url, monkeypatch):
    """Together they are over twice the size of the cache."""
    runner = bank(SQLStore(database_url, cache_size=2**20), None)
    for session_id in "abc":
        photos = [Media("image/jpeg", os.urandom(100_000)) for _ in range(9)]
        await runner.run(Message.user("Look.", *photos), session_id=session_id)
    with watching(monkeypatch) as seen:
        for session_id in "abcabc":
            (await runner.run("hi", session_id=session_id)).unwrap()
    assert fetched(seen) < 10_000


async def test_a_search_in_memory_reads_each_message_once_and_off_the_loop(monkeypatch):
    store, later, read, words = MemoryStore(), SessionKey(*KEY[:2], "later"), [], search.words

    def noting(text):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        read.append(text)
        return words(text)

    monkeypatch.setattr(search, "words", noting)
    for text in ("green tea", "black tea"):
        await say(store, KEY, text)
        hits = await store.search_memory(later, "tea", 5)
    assert [hit.text for hit in hits] == ["green tea", "black tea"]
    assert read == ["green tea", "tea", "black tea", "tea"]
