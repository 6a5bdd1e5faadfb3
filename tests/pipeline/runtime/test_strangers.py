"""Callers who give no ids share nothing."""

import heapq

import pytest

from middlewares import approval
from pipeline import Add, Agent, Approve, Hooks, InvalidInput, Provide, Runner, Set, ToolCall
from pipeline.testing import Scripted


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return None if request.param == "memory" else f"sqlite:///{tmp_path}/a.db"


def calling(fn, store=None, **layers):
    """A runner whose agent calls `fn`, and replies with its result."""

    def answer(request):
        results = request.messages[-1].tool_results
        return results[0].text if results else ToolCall(fn.__name__)

    agent = Agent("a", model=Scripted(answer, repeat=True), tools=[fn])
    return Runner(agent, hooks=Hooks(**layers), store=store)


async def visit(ctx):
    await ctx.save_artifact("user:notes", "hi")
    ctx = await ctx.apply(Add("user:visits"))
    notes = await ctx.load_artifact("user:notes")
    return [ctx.state["user:visits"], notes.version, len(await ctx.search_memory("go"))]


async def test_with_no_ids_each_run_is_alone_and_leaves_nothing(store):
    runner = calling(visit, store)
    assert [(await runner.run("go")).unwrap().text for _ in "ab"] == ["[1, 0, 0]"] * 2
    assert [session async for session in runner.all_sessions()] == []


async def test_with_no_user_what_would_be_the_users_is_the_sessions(store):
    runner = calling(visit, store)
    await runner.run("go", user_id="default", session_id="old", state={"user:role": "admin"})
    replies = [(await runner.run("go", session_id=id)).unwrap().text for id in "aba"]
    assert replies == ["[1, 0, 0]", "[1, 0, 0]", "[2, 1, 0]"]
    assert (await runner.session(session_id="a")).state == {"user:visits": 2}
    assert (await runner.session(user_id="default")).state["user:visits"] == 1


async def test_a_pause_is_found_by_its_id_and_is_all_that_keeps_a_run_with_no_ids(store):
    runner = calling(visit, store, tool=[approval(["visit"])])
    first, second = [(await runner.run("go")).unwrap().pending[0] for _ in "ab"]
    assert await runner.pending() == [first, second]
    assert (await runner.resume({second.id: Approve()})).unwrap().text == "[1, 0, 0]"
    ids = {"user_id": first.user_id, "session_id": first.session_id}
    assert (await runner.resume({first.id: Approve()}, **ids)).unwrap().text == "[1, 0, 0]"
    assert await runner.sessions() == []
    assert isinstance((await runner.resume({first.id: Approve()})).failure(), InvalidInput)


async def test_a_pause_cannot_be_resumed_in_another_users_name(store):
    runner = calling(visit, store, tool=[approval(["visit"])])
    (pending,) = (await runner.run("go", user_id="u1", session_id="s")).unwrap().pending
    result = await runner.resume({pending.id: Approve()}, user_id="u2")
    assert isinstance(result.failure(), InvalidInput) and await runner.pending() == [pending]
    assert (await runner.resume({pending.id: Approve()})).unwrap().status == "done"


async def test_a_credential_given_in_a_session_with_no_user_stays_there():
    async def sign(ctx):
        return len(await ctx.credential("bank"))

    runner = calling(sign)
    (asked,) = (await runner.run("go", session_id="a")).unwrap().pending
    await runner.resume({asked.id: Provide("s3cret")})
    assert (await runner.run("go", session_id="a")).unwrap().text == "6"
    assert (await runner.run("go", session_id="b")).unwrap().status == "paused"
    await runner.delete_session(session_id="a")
    assert (await runner.run("go", session_id="a")).unwrap().status == "paused"


@pytest.mark.parametrize(
    "read", [lambda s: s["app:q"], lambda s: s.get("app:q"), lambda s: {**s}["app:q"]]
)
async def test_a_reader_cannot_change_what_is_stored(read):
    async def meddle(ctx):
        written = Set("app:other", [1])
        await ctx.apply(written)
        heapq.heappush(written.value, 0)
        heapq.heappush(read(ctx.state), 0)

    runner = calling(meddle)
    await runner.run("go", user_id="u1", state={"app:q": [1]})
    heapq.heappush((await runner.session(user_id="u1")).state["app:q"], 0)
    assert (await runner.session(user_id="u2")).state == {"app:q": [1], "app:other": [1]}


async def test_a_user_named_default_sees_nothing_of_those_with_no_name(store):
    runner = calling(visit, store)
    await runner.run("go", session_id="a")
    assert (await runner.run("go", user_id="default")).unwrap().text == "[1, 0, 0]"
    assert await runner.sessions(user_id="default") == ["default"]
