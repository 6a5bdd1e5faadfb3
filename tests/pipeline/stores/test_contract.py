"""What every store does with sessions. `test_contract_services` has the rest."""

import asyncio

import pytest

from pipeline import Add, Agent, Append, Conflict, Delete, Message, Set
from pipeline.stores.base import Stored
from pipeline.testing import Scripted
from pipeline.values.storage import Artifact, SessionKey
from tests.helpers import OneUser
from tests.pipeline.samples import AWKWARD, CONVERSATION
from tests.pipeline.stores.samples import JOURNAL, KEY, PAUSE, held, pause_in, say


async def test_a_session_that_does_not_exist_is_empty_and_reading_does_not_make_it(new_store):
    store = new_store()
    async with held(store) as lease:
        assert lease.stored == await store.load(KEY) == Stored()
    assert await store.apply(KEY, []) == {}
    assert await store.sessions(*KEY[:2]) == await store.pending(KEY.app) == []


async def test_any_message_comes_back_as_it_was(new_store):
    store = new_store()
    async with held(store) as lease:
        await lease.commit(CONVERSATION[:1], "a")
        await lease.commit(CONVERSATION[1:], AWKWARD)
    stored = await new_store().load(KEY)
    assert stored == Stored(CONVERSATION, agent=AWKWARD)
    assert stored.messages[1].parts[1].provider == CONVERSATION[1].parts[1].provider


async def test_the_journal_and_the_pause_last_until_the_turn_is_settled(new_store):
    async with held(new_store()) as lease:
        await lease.commit((), "a")
        await asyncio.gather(*(lease.write([step], None) for step in JOURNAL[:3]))
        await lease.write(JOURNAL[3:], PAUSE)
    store = new_store()
    async with held(store) as lease:
        assert lease.stored == Stored((), {}, "a", JOURNAL, PAUSE)
        await lease.write(JOURNAL[:1], None)
        assert await store.load(KEY) == Stored((), {}, "a", JOURNAL + JOURNAL[:1])
        await lease.commit(CONVERSATION, "b")
    assert await new_store().load(KEY) == Stored(CONVERSATION, agent="b")


async def test_pauses_are_listed_across_an_apps_sessions_oldest_first(new_store):
    store = new_store()
    keys = [SessionKey("app", user, session) for user, session in ("z1", "a2", "z0")]
    first, second, third = [await pause_in(store, key) for key in keys]
    elsewhere = await pause_in(store, SessionKey("other", "z", "1"))
    assert await new_store().pending("app") == [first, second, third]
    await say(store, keys[0], "never mind")
    await store.delete_session(keys[1])
    assert (await store.pending("app"), await store.pending("other")) == ([third], [elsewhere])


async def test_state_is_shared_as_far_as_its_scope(new_store):
    store = new_store()
    await store.apply(KEY, [Set("app:a", 1), Set("user:u", 2), Set("s", 3)])
    seen = [await new_store().apply(KEY._replace(**{field: "other"}), []) for field in KEY._fields]
    assert seen == [{}, {"app:a": 1}, {"app:a": 1, "user:u": 2}]
    assert (await store.load(KEY)).state == {"app:a": 1, "user:u": 2, "s": 3}


async def test_effects_apply_in_order_and_give_frozen_state(new_store):
    store = new_store()
    value = {"type": "pause", AWKWARD: [2**70, 0.1, None, True, {}]}
    await store.apply(KEY, [Set(AWKWARD, value), Set("gone", 1), Set("none", None), Add("n", 2)])
    state = await store.apply(KEY, [Add("n", 0.5), Append("l", []), Delete("gone"), Delete("?")])
    expected = {AWKWARD: value, "none": None, "n": 2.5, "l": [[]]}
    stored = await new_store().apply(KEY, [])
    assert state == stored == expected
    with pytest.raises(TypeError, match="frozen"):
        stored[AWKWARD][AWKWARD].append(1)


async def test_effects_apply_together_or_not_at_all(new_store):
    store = new_store()
    await store.apply(KEY, [Set("text", "x")])
    with pytest.raises(TypeError, match="needs a number"):
        await store.apply(KEY, [Add("app:n"), Add("user:n"), Add("text")])
    assert await store.apply(KEY, []) == {"text": "x"}


async def test_each_concurrent_add_sees_a_count_of_its_own(new_store):
    stores = [new_store(), new_store()]
    effects = [Add("app:n"), Add("user:n")]
    states = await asyncio.gather(
        *(
            stores[n % 2].apply(KEY._replace(session_id=str(n)), effects[:: n % 2 or -1])
            for n in range(40)
        )
    )
    assert sorted((it["app:n"], it["user:n"]) for it in states) == [(n, n) for n in range(1, 41)]


async def test_a_held_session_keeps_out_other_runs_but_not_readers(new_store):
    store, other = new_store(wait=0.05), new_store(wait=0.05)
    async with held(store) as lease:
        await lease.commit(CONVERSATION, "a")
        for attempt in (store.lease, other.lease, other.delete_session):
            with pytest.raises(Conflict, match="Another run"):
                await attempt(KEY)
        assert (await other.load(KEY)).messages == CONVERSATION
        await say(other, KEY._replace(session_id="free"), "hi")
    await say(other, KEY, "hi")


async def test_runs_on_one_session_wait_their_turn(new_store):
    async def echo(request):
        await asyncio.sleep(0)
        return f"{len(request.messages)}"

    runners = [
        OneUser(Agent("a", model=Scripted(echo, repeat=True)), store=new_store()) for _ in "ab"
    ]
    results = await asyncio.gather(*(runners[n % 2].run("hi") for n in range(12)))
    assert sorted(int(it.unwrap().text) for it in results) == list(range(1, 24, 2))


@pytest.mark.parametrize("hops", [1, 3])
async def test_a_caller_that_is_cancelled_leaves_the_session_free(new_store, hops):
    store = new_store(wait=5)
    for _ in range(5):
        task = asyncio.create_task(say(store, KEY, "a", "b"))
        while not task.done():
            for _ in range(hops):
                await asyncio.sleep(0.001)
            task.cancel()
    async with held(new_store(wait=5)) as lease:
        assert len(lease.stored.messages) % 2 == 0


async def test_deleting_a_session_leaves_its_user_and_deleting_a_user_leaves_the_app(new_store):
    store = new_store()
    second, stranger = KEY._replace(session_id="a"), KEY._replace(user_id="stranger")
    for key in (KEY, second, stranger):
        await say(store, key, "hello")
        await store.apply(key, [Set("app:a", 1), Set("user:u", 2), Set("s", 3)])
        for name in ("file", "user:file"):
            await store.save_artifact(key, Artifact(name, "x", "text/plain"))
        await pause_in(store, key)
    kept = await store.load(stranger)
    assert await store.sessions(*KEY[:2]) == ["a", KEY.session_id]

    await new_store().delete_session(KEY)
    assert await store.load(KEY) == Stored(state={"app:a": 1, "user:u": 2})
    assert await store.list_artifacts(KEY) == ["user:file"]
    assert await store.search_memory(second, "hello", 5) == []
    assert await store.sessions(*KEY[:2]) == ["a"]

    await new_store().delete_user(*KEY[:2])
    assert await store.load(second) == Stored(state={"app:a": 1})
    assert await store.list_artifacts(second) == await store.sessions(*KEY[:2]) == []
    assert await store.search_memory(KEY, "hello", 5) == []
    assert [it.user_id for it in await store.pending(KEY.app)] == ["stranger"]
    assert await store.load(stranger) == kept
    assert len(await store.search_memory(stranger._replace(session_id="b"), "hello", 5)) == 1


async def test_a_session_with_only_state_or_a_file_is_listed(new_store):
    store = new_store()
    await store.apply(KEY._replace(session_id="é"), [Set("s", 1)])
    await store.save_artifact(KEY._replace(session_id="Z"), Artifact("f", "x", "text/plain"))
    assert await store.sessions(*KEY[:2]) == ["Z", "é"]


async def test_a_session_that_another_worker_made_anew_is_read_anew(new_store):
    store, other = new_store(), new_store()
    await say(store, KEY, "old", "old")
    await other.delete_session(KEY)
    await say(other, KEY, "new", "new", "new")
    assert (await store.load(KEY)).messages == (Message.user("new"),) * 3


async def test_a_closed_store_opens_again_and_closing_spares_a_run(new_store):
    store = new_store()
    async with held(store) as lease:
        await store.aclose()
        await lease.commit(CONVERSATION, "a")
    await store.aclose()
    assert (await store.load(KEY)).messages == CONVERSATION
