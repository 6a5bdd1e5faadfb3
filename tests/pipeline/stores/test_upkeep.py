"""What every store does with many sessions: list, find, export and prune."""

import json
from contextlib import contextmanager

from pipeline import Message, Set
from pipeline.stores.base import RefusedTurn
from pipeline.values.clock import CLOCK
from pipeline.values.storage import Artifact, SessionKey
from tests.pipeline.stores.samples import KEY, held, pause_in, say

OTHER = KEY._replace(session_id="other")
STRANGER = KEY._replace(user_id="stranger")
ELSEWHERE = SessionKey("elsewhere", *KEY[1:])


@contextmanager
def at(seconds):
    token = CLOCK.set(lambda: seconds)
    try:
        yield
    finally:
        CLOCK.reset(token)


async def everything(store, since=None):
    return {key: stored async for key, stored in store.all_sessions(KEY.app, since)}


async def test_all_sessions_of_an_app_come_with_their_keys_and_state(new_store):
    store = new_store()
    for time, key in enumerate([KEY, OTHER, STRANGER, ELSEWHERE], 1):
        with at(time):
            await say(store, key, key.user_id, key.session_id)
            await store.apply(key, [Set("user:name", key.user_id), Set("n", time), Set("app:a", 1)])
    found = await everything(new_store())
    assert found == {key: await store.load(key) for key in (KEY, OTHER, STRANGER)}
    assert found[OTHER].state == {"user:name": "user", "n": 2, "app:a": 1}
    assert set(await everything(store, since=2)) == {OTHER, STRANGER}


async def test_refused_turns_are_kept_apart_until_the_session_is_deleted(new_store):
    store, refused = new_store(), (Message.user("hack"),)
    async with held(store) as lease:
        await lease.keep_refused(refused)
        await lease.commit((Message.user("hi"), Message.model("hello")), "a")
        await lease.keep_refused(refused)
    kept = (await everything(new_store()))[KEY].refused
    assert kept == (RefusedTurn(0, refused), RefusedTurn(2, refused))
    assert "hack" not in repr(await store.load(KEY))
    assert await store.search_memory(OTHER, "hack", 5) == []
    await store.delete_session(KEY)
    await say(store, KEY, "again")
    assert (await everything(store))[KEY].refused == ()


async def test_a_pending_id_finds_its_session_in_its_own_app_alone(new_store):
    store = new_store()
    pendings = {key: await pause_in(store, key) for key in (KEY, OTHER, ELSEWHERE)}
    assert await new_store().find_pending(KEY.app, pendings[OTHER].id) == OTHER
    for id in (pendings[ELSEWHERE].id, "Sure?", "", "%", "\x00\ud800"):
        assert await store.find_pending(KEY.app, id) is None
    await say(store, OTHER, "never mind")
    assert await store.find_pending(KEY.app, pendings[OTHER].id) is None


async def test_an_export_has_all_that_is_the_users_and_nothing_else(new_store):
    store = new_store()
    with at(86400):
        await say(store, STRANGER, "not mine")
        await say(store, KEY, "mine")
        await store.apply(KEY, [Set("app:a", "not mine"), Set("user:b", [1]), Set("private:c", 2)])
        await store.save_artifact(KEY, Artifact("user:photo", b"\xff", "image/png"))
        await store.save_artifact(KEY, Artifact("notes", "text", "text/plain"))
        async with held(store) as lease:
            await lease.keep_refused((Message.user("refused"),))
        pending = await pause_in(store, OTHER)
    data = await new_store().export_user(*KEY[:2])
    assert json.loads(json.dumps(data, ensure_ascii=False)) == data
    assert "not mine" not in json.dumps(data)
    assert data["state"] == {"user:b": [1]}
    assert [(file["name"], file["base64"]) for file in data["artifacts"]] == [
        ("user:photo", "/w==")
    ]
    other, own = data["sessions"]
    assert (own["session_id"], own["last_used"]) == ("session", "1970-01-02T00:00:00+00:00")
    assert (own["messages"][0]["parts"], own["state"]) == (["mine"], {"private:c": 2})
    assert own["artifacts"][0]["text"] == "text"
    assert own["refused"][0]["messages"][0]["parts"] == ["refused"]
    assert other["pause"]["pending"][0]["id"] == pending.id
    assert len(other["unfinished"]) == 1


async def test_pruning_takes_old_idle_sessions_and_spares_what_they_share(new_store):
    store, busy = new_store(), KEY._replace(session_id="busy")
    with at(10):
        for key in (KEY, OTHER, busy, ELSEWHERE):
            await say(store, key, "old")
        await store.apply(KEY, [Set("app:a", 1), Set("user:b", 2), Set("c", 3)])
    with at(30):
        await say(store, OTHER, "new")
    async with held(store, busy):
        assert [key async for keys in new_store().prune(KEY.app, 20) for key in keys] == [KEY]
    assert await store.sessions(*KEY[:2]) == ["busy", "other"]
    assert (await store.load(KEY)).state == {"app:a": 1, "user:b": 2}
    assert (await store.load(ELSEWHERE)).messages
