import asyncio

import pytest

from pipeline import Add, Append, Delete, LimitExceeded, Set, Usage, metered
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted, context
from tests.helpers import REQUEST


async def test_a_write_gives_a_new_context_and_leaves_the_old_one():
    old = context({"n": 1, "gone": 0})
    new = await old.apply(Add("n", 2), Append("l", {"a": 1}), Set("temp:t", 1), Delete("gone"))
    assert old.state == {"n": 1, "gone": 0}
    assert new.state == (await old.apply()).state == {"n": 3, "l": [{"a": 1}], "temp:t": 1}


@pytest.mark.parametrize("key", ["text", "user:text", "temp:text"])
async def test_a_write_is_all_or_nothing(key):
    ctx = context({key: "x"})
    with pytest.raises(TypeError, match="Add needs a number"):
        await ctx.apply(Set("app:a", 1), Set("b", 1), Set("temp:c", 1), Add(key))
    assert (await ctx.apply()).state == {key: "x"}


async def test_add_then_check_is_an_exact_quota():
    store = MemoryStore()

    async def admitted(n):
        await asyncio.sleep(0)
        return (await context(store=store, user_id=f"u{n}").apply(Add("app:n"))).state["app:n"] <= 7

    assert sum(await asyncio.gather(*map(admitted, range(50)))) == 7


def test_each_scope_reaches_as_far_as_it_says():
    store = MemoryStore()
    context({"app:a": 1, "user:u": 1, "s": 1, "temp:t": 1}, store=store)
    assert set(context(store=store).state) == {"app:a", "user:u", "s"}
    assert set(context(store=store, session_id="other").state) == {"app:a", "user:u"}
    assert set(context(store=store, user_id="other").state) == {"app:a"}
    assert context(store=store, app="other").state == {}


async def test_artifacts_have_versions_and_owners():
    store = MemoryStore()
    ctx, later = context(store=store), context(store=store, session_id="later")
    assert [await ctx.save_artifact("a", data) for data in ("text", b"\0")] == [0, 1]
    await ctx.save_artifact("user:b", "mine", metadata={"k": 1})
    assert (await ctx.load_artifact("a")).data == b"\0"
    assert (await ctx.load_artifact("a", 0)).mime_type == "text/plain"
    assert await ctx.load_artifact("a", 2) is await later.load_artifact("a") is None
    assert await later.list_artifacts() == ["user:b"]
    assert await context(store=store, user_id="other").list_artifacts() == []
    with pytest.raises(LimitExceeded):
        await ctx.save_artifact("big", bytes(2**25 + 1))


async def test_a_side_call_counts_once_and_cannot_raise():
    ctx, model = context(), Scripted("a", "b", usage=Usage(1, 2), name="judge")

    async def router(ctx, request):
        return await model(ctx, request)

    async def broken(ctx, request):
        raise OSError

    await metered(model)(ctx, REQUEST)
    await metered(router)(ctx, REQUEST)
    assert ctx.usage == Usage(2, 4) and model.requests[0].model == "judge"
    assert (await metered(broken)(ctx, REQUEST)).failure().layer == "broken"
