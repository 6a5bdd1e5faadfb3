"""What every store does with artifacts and memory, and how it keeps users apart."""

import asyncio

from pipeline import Artifact, Memory, Message, Set
from pipeline.values.storage import SessionKey
from tests.pipeline.samples import AWKWARD, CONVERSATION
from tests.pipeline.stores.samples import KEY, held, say

LATER = KEY._replace(session_id="later")


async def found(store, query, limit=10):
    return [memory.text for memory in await store.search_memory(LATER, query, limit)]


async def test_an_artifact_keeps_each_version_as_text_or_bytes(new_store):
    store = new_store()
    versions = [
        Artifact(AWKWARD, data, AWKWARD, {AWKWARD: [version]}, version)
        for version, data in enumerate([AWKWARD, bytes(range(256)), "", b"", b"12"])
    ]
    assert [await store.save_artifact(KEY, it) for it in versions] == [0, 1, 2, 3, 4]
    other = new_store()
    assert [await other.load_artifact(KEY, AWKWARD, n) for n in range(5)] == versions
    assert await other.load_artifact(KEY, AWKWARD, None) == versions[-1]
    for name, version in [(AWKWARD, 5), (AWKWARD, -1), (AWKWARD, 2**80), ("other", None)]:
        assert await other.load_artifact(KEY, name, version) is None


async def test_user_artifacts_outlive_a_session_and_concurrent_saves_lose_none(new_store):
    stores = [new_store(), new_store()]
    await stores[0].save_artifact(KEY, Artifact("own", "x", ""))
    keys = [KEY._replace(session_id=str(n)) for n in range(12)]
    versions = await asyncio.gather(
        *(stores[n % 2].save_artifact(keys[n], Artifact("user:f", f"{n}", "")) for n in range(12))
    )
    loaded = [await stores[0].load_artifact(LATER, "user:f", version) for version in versions]
    assert [it.data for it in loaded] == [f"{n}" for n in range(12)]
    assert await stores[1].list_artifacts(KEY) == ["own", "user:f"]
    assert await stores[1].list_artifacts(LATER) == ["user:f"]


async def test_search_ranks_by_how_many_words_match_and_how_rare_they_are(new_store):
    store = new_store()
    common = [f"the flight number {n}" for n in range(4)]
    filler = [f"nothing of note {n}" for n in range(8)]
    await say(store, KEY, *common, "my Lisbon hotel room", "the flight to Lisbon", *filler)
    hits = await store.search_memory(LATER, "Lisbon flight?", 10)
    assert [it.text for it in hits[:2]] == ["the flight to Lisbon", "my Lisbon hotel room"]
    assert sorted(it.text for it in hits[2:]) == common
    assert hits[0].score > hits[1].score > hits[2].score > 0
    assert await found(store, "Lisbon flight", 1) == ["the flight to Lisbon"]
    assert await found(store, "Lisbon", 0) == []
    assert len(await found(store, "Lisbon", 2**80)) == 2


async def test_search_covers_what_was_said_in_the_users_other_sessions(new_store):
    store = new_store()
    async with held(store) as lease:
        await lease.commit(CONVERSATION, "a")
    await say(store, LATER, "vu here")
    (hit,) = await new_store().search_memory(LATER, "vu hmm look", 5)
    assert hit == Memory("Déjà vu.", "model", KEY.session_id, hit.score)
    assert await found(store, "nul") == [AWKWARD]


async def test_search_ignores_case_accents_and_unicode_forms(new_store):
    store = new_store()
    queries = {
        "Un CAFÉ à Zürich": ["cafe", "cafe\u0301", "ＺＵＲＩＣＨ", "  zürich!  ", "ca\xadfé"],
        "Straße in Łódź": ["STRASSE", "lodz"],
        "İstanbul": ["istanbul", "ISTANBUL"],
        "ΟΔΌΣ Москва": ["οδος", "МОСКВА"],
        "我住在北京": ["北京"],
        "मेरी किताब": ["किताब"],
        "कल सुबह": ["सुबह"],
    }
    await say(store, KEY, *queries)
    for text, spellings in queries.items():
        for query in spellings:
            assert await found(store, query) == [text], query


async def test_a_query_is_words_and_never_syntax(new_store):
    store = new_store()
    await say(store, KEY, "cats and dogs")
    for query in ("", " ", "*", '"', "cat*", "terms:x", "'; --", "\0\ud83d", "NEAR(a b)", "%"):
        assert await found(store, query) == []
    for query in ("NOT cats", "!cats & x", "AND", "-dogs", "cats " + "x " * 50_000):
        assert await found(store, query) == ["cats and dogs"]


async def test_search_reaches_the_end_of_a_very_long_message(new_store):
    store = new_store()
    text = " ".join(f"w{n}" for n in range(70_000)) + " " + "x" * 5000
    await say(store, KEY, text)
    for query in ("w0 w69999", "w69999", "x" * 5000, text):
        assert await found(store, query) == [text]


async def test_ids_that_look_alike_share_nothing(new_store):
    store = new_store()
    ids = [
        "a",
        "A",
        "a ",
        "a\0",
        "a\0b",
        "%",
        "_",
        "é",
        "e\u0301",
        "e",
        "1",
        "01",
        "1.0",
        "' OR ''='",
    ]
    ids += ["\ud83d", "\ud83e", "?", "\ufffd", "\ud83d\ude00", "😀", "../a", "😀" * 256]
    keys = [SessionKey("app", id, "s") for id in ids]
    keys += [SessionKey(*it) for c in (":", "/", "\0", '", "') for it in _splits(c)]
    for n, key in enumerate(keys):
        await say(store, key, f"secret {n}")
        await store.apply(key, [Set(f"user:{n}", n), Set(f"{n}", n)])
        await store.save_artifact(key, Artifact("user:file", f"{n}", ""))
    await store.delete_user("app", "%%")
    store = new_store()
    for n, key in enumerate(keys):
        stored = await store.load(key)
        assert stored.messages == (Message.user(f"secret {n}"),)
        assert stored.state == {f"user:{n}": n, f"{n}": n}
        assert await store.load_artifact(key, "user:file", None) == Artifact(
            "user:file", f"{n}", ""
        )
        assert await store.sessions(*key[:2]) == [key.session_id]
        hits = await store.search_memory(key._replace(session_id="later"), "secret", 99)
        assert [it.text for it in hits] == [f"secret {n}"]


def _splits(separator):
    """Ids that read the same once they are joined."""
    x, y, z, w = (f"{letter}{ord(separator[0])}" for letter in "xyzw")
    return [(x + separator + y, z, w), (x, y + separator + z, w), (x, y, z + separator + w)]
