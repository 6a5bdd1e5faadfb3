"""State, artifacts and memory search can each be somebody else's."""

import pytest

from pipeline import Add, Agent, Hooks, StoreError
from pipeline.stores import MemoryStore, SessionKey, with_services
from pipeline.testing import Scripted
from pipeline.values.frozen import thaw
from tests.helpers import OneUser
from tests.pipeline.stores.samples import say

KEY = SessionKey("default", "default", "default")


def runner_on(store, *layers):
    agent = Agent("a", model=Scripted("ok", repeat=True))
    return OneUser(agent, hooks=Hooks(run=layers), store=store)


async def held_by(store):
    return {"state": await store.apply(KEY, ()), "artifacts": await store.list_artifacts(KEY)}


@pytest.mark.parametrize("option", ["state", "artifacts", "memory"])
async def test_only_the_named_service_is_replaced_and_deleting_reaches_it(option, new_store):
    ours, theirs, seen = new_store(), MemoryStore(), []

    async def use(ctx, message, next):
        found = [it.text for it in await ctx.search_memory("tea")]
        seen.append((ctx.state, await ctx.list_artifacts(), found))
        await ctx.save_artifact("f", "x")
        assert (await ctx.load_artifact("f")).data == "x"
        return await next(await ctx.apply(Add("n"), Add("user:n")), message)

    await say(ours, KEY._replace(session_id="old"), "our tea")
    await say(theirs, KEY._replace(session_id="old"), "their tea")
    runner = runner_on(with_services(ours, **{option: theirs}), use)
    for _ in range(2):
        (await runner.run("hi")).unwrap()
    tea = "their tea" if option == "memory" else "our tea"
    assert seen == [({}, [], [tea]), ({"n": 1, "user:n": 1}, ["f"], [tea])]
    session = await runner.session()
    assert (len(session.messages), session.state) == (4, {"n": 2, "user:n": 2})
    for name, held in (await held_by(theirs)).items():
        assert bool(held) == (name == option) != bool((await held_by(ours))[name])

    await runner.delete_session(session_id="default")
    assert (await runner.session()).state == {"user:n": 2}
    await runner.delete_user(user_id="default")
    for store in (ours, theirs):
        assert await held_by(store) == {"state": {}, "artifacts": []}
        assert await store.sessions(*KEY[:2]) == []


async def test_their_state_is_frozen_and_their_fault_frees_the_session():
    class Flaky(MemoryStore):
        down = True

        async def apply(self, key, effects):
            if self.down:
                raise StoreError("Down.")
            return thaw(await super().apply(key, effects))

    runner = runner_on(with_services(MemoryStore(wait=0), state=(state := Flaky())))
    assert (await runner.run("hi")).failure().message == "Down."
    state.down = False
    (await runner.run("hi", state={"items": [1]})).unwrap()
    with pytest.raises(TypeError, match="frozen"):
        (await runner.session()).state["items"].append(2)


def test_a_service_that_lacks_a_method_is_refused():
    class Search:
        async def search_memory(self, key, query, limit):
            return []

    with pytest.raises(TypeError, match="`memory` lacks delete_session, delete_user"):
        with_services(memory=Search())
