"""What callbacks and `tool_context` tools can do through their context."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial

import pytest
from google.genai import types

from pipeline import Add, Agent, Append, Loop, Provide, Set, ToolCall, tool
from pipeline.callbacks import adk_callbacks
from pipeline.testing import Scripted, context, probe
from tests.helpers import OneUser, results_in
from tests.pipeline.callbacks.running import ADD, add, every_way

IDS = {"user_id": "u", "session_id": "s"}


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    """One store that never waits, and one that does."""
    return f"sqlite:///{tmp_path}/db" if request.param == "sqlite" else None


def runner_for(*fns, times=1, store=None, **callbacks):
    """An agent that calls all these tools at once, and then says "done"."""
    calls = [ToolCall(fn.__name__) for fn in fns] * times
    model = Scripted(calls, "done", repeat=True)
    agent = Agent("a", model=model, tools=fns, hooks=adk_callbacks(**callbacks))
    return OneUser(agent, store=store)


async def ran(runner, **options):
    """The tools' values, and the state that is left."""
    (await runner.run("hi", **IDS, **options)).unwrap()
    session = await runner.session(**IDS)
    return [it.value for it in results_in(session.messages)], session.state


def before_tool(fn):
    return adk_callbacks(before_tool_callback=lambda tool, args, context: fn(context)).tool


def test_the_model_is_not_shown_tool_context():
    def book(city: str, tool_context: "Unimported", ctx, nights: int = 1, pool=None, **more):  # noqa: F821
        """Book a room.

        Args:
            city: Where.
        """
        return [city, nights, pool, more, tool_context.function_call_id, ctx.user_id]

    made = tool(partial(book, pool="p"))
    assert (made.name, made.description) == ("book", "Book a room.")
    assert list(made.schema["properties"]) == ["city", "nights"]
    model = Scripted(ToolCall("book", {"city": "Oslo", "tool_context": 1, "x": 2}, "c1"), "done")
    values, _ = asyncio.run(ran(OneUser(Agent("a", model=model, tools=[made]))))
    assert values == [["Oslo", 1, "p", {"x": 2}, "c1", "u"]]


def test_writes_become_effects():
    def write(context):
        state = context.state
        state["a"], state["flag"] = 1, True
        state["items"].append(2)
        state["deep"]["x"] = 1
        state["fresh"] = [1]
        del state["old"]
        assert (state["kept"], "old" in state, "private:map" in state.to_dict()) == ([0], 0, 0)

    start = {"items": [1], "deep": {}, "old": 0, "kept": [0], "flag": 1, "private:map": {}}
    seen = probe(before_tool(write), ADD, state=start)
    assert {Append("items", 2), Set("fresh", [1]), Set("flag", True)} <= set(seen.effects)
    assert len(seen.effects) == 6
    assert (seen.state["deep"], "old" in seen.state) == ({"x": 1}, False)


@pytest.mark.scenario(20)
async def test_parallel_tools_lose_no_write(store):
    def slow(tool_context):
        count = tool_context.state.get("slow", 0)
        time.sleep(0.002)
        tool_context.state["slow"] = count + 1

    async def quick(tool_context):
        tool_context.state["quick"] = tool_context.state.get("quick", 0) + 1
        tool_context.state["items"] = [*tool_context.state.get("items", []), "adk"]
        await asyncio.sleep(0)

    async def native(ctx):
        await ctx.apply(Append("items", "native"))

    async with runner_for(slow, quick, native, times=5, store=store) as runner:
        _, state = await ran(runner)
    assert (state["slow"], state["quick"]) == (5, 5)
    assert sorted(state["items"]) == ["adk"] * 5 + ["native"] * 5


async def test_callbacks_and_native_tools_see_each_others_writes():
    async def bump(ctx):
        await ctx.apply(Add("n", ctx.state["n"]))

    def start(tool, args, tool_context):
        tool_context.state.update(n=2, began=datetime.now(UTC))

    def end(tool, args, tool_context, tool_response):
        return [tool_context.state["n"], tool_context.state["began"].tzname()]

    values, state = await ran(runner_for(bump, before_tool_callback=start, after_tool_callback=end))
    assert (values, type(state["began"])) == ([[4, "UTC"]], str)


async def test_a_list_that_is_held_across_another_write_still_counts():
    async def hold(tool_context, ctx):
        items = tool_context.state["items"]
        await ctx.apply(Append("items", "native"))
        assert tool_context.state["items"] == ["native"]
        items.append("held")

    _, state = await ran(runner_for(hold), state={"items": []})
    assert state["items"] == ["native", "held"]


def test_a_value_that_cannot_be_stored_is_refused():
    seen = probe(before_tool(lambda context: context.state.update(pool=object())), ADD)
    assert (seen.reached, type(seen.result.failure().cause)) == ([], TypeError)


async def test_artifacts_are_saved_awaited_or_not(store):
    note = types.Part(text="note")

    def plain(tool_context):
        versions = [tool_context.save_artifact("plain", note) for _ in range(2)]
        return [versions, tool_context.load_artifact("plain").text]

    async def forgetful(tool_context):
        return {"version": tool_context.save_artifact("forgotten", note)}

    async def careful(tool_context):
        async def aside():
            tool_context.save_artifact("aside", note)

        image = types.Part.from_bytes(data=b"png", mime_type="image/png")
        first = await tool_context.save_artifact(filename="image", artifact=image)
        second = await asyncio.create_task(tool_context.save_artifact("image", image))
        await asyncio.gather(aside())
        loaded = await tool_context.load_artifact("image", version=0)
        return [first, second, loaded == image, await tool_context.load_artifact("none")]

    listed = []
    runner = runner_for(
        plain,
        forgetful,
        careful,
        store=store,
        before_agent_callback=lambda context: context.save_artifact("early", note) and None,
        after_agent_callback=lambda context: listed.extend(context.list_artifacts()),
    )
    values, _ = await ran(runner)
    assert values == [[[0, 1], "note"], {"version": 0}, [0, 1, True, None]]
    assert listed == ["aside", "early", "forgotten", "image", "plain"]


async def test_memory_is_searched_in_adks_types():
    pytest.importorskip("google.adk")

    async def recall(tool_context):
        found = await tool_context.search_memory("parrot")
        return [(it.author, it.content.parts[0].text) for it in found.memories]

    runner = runner_for(recall)
    await runner.run("My parrot is Polly", user_id="u")
    await runner.run("My parrot is Bob", user_id="other")
    assert (await ran(runner))[0] == [[["user", "My parrot is Polly"]]]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_credential_pauses_the_run_and_never_reaches_the_history(is_async):
    auth = pytest.importorskip("google.adk.auth.auth_tool")
    config = auth.AuthConfig(
        auth_scheme={"type": "apiKey", "in": "header", "name": "key"}, credential_key="crm"
    )

    def fetch(tool_context):
        if (credential := tool_context.get_auth_response(config)) is None:
            tool_context.request_credential(config)
            return {"status": "pending"}
        return {"length": len(credential.api_key), "echo": credential.api_key}

    async def fetch_later(tool_context):
        await asyncio.sleep(0)
        return fetch(tool_context)

    runner = runner_for(fetch_later if is_async else fetch)
    [pending] = (await runner.run("hi", **IDS)).unwrap().pending
    assert (pending.kind, pending.credential) == ("credential", "crm")
    (await runner.resume(decisions={pending.id: Provide("hunter2")}, **IDS)).unwrap()
    [result] = results_in((await runner.session(**IDS)).messages)
    assert result.value == {"length": 7, "echo": "[CREDENTIAL]"}


@pytest.mark.parametrize(
    ("scheme", "read"),
    [
        ({"type": "http", "scheme": "bearer"}, lambda it: it.http.credentials.token),
        ({"type": "oauth2", "flows": {}}, lambda it: it.oauth2.access_token),
    ],
)
def test_a_secret_is_where_its_scheme_expects_it(scheme, read):
    auth = pytest.importorskip("google.adk.auth.auth_tool")
    config = auth.AuthConfig(auth_scheme=scheme, credential_key="crm")
    layer = before_tool(lambda it: read(it.get_auth_response(config)) == "hunter2")
    assert probe(layer, ADD, ctx=context(credentials={"crm": "hunter2"})).result.unwrap().value


@every_way
def test_skip_summarization_makes_the_result_the_reply(run):
    def quote(tool_context):
        tool_context.actions.skip_summarization = True
        return "as it is"

    def skip(tool, args, tool_context):
        tool_context.actions.skip_summarization = True

    edited = runner_for(quote, after_tool_callback=lambda t, a, c, text: text + "!")
    assert run(edited).unwrap().text == "as it is!"
    hooks = adk_callbacks(before_tool_callback=skip)
    assert (
        run(OneUser(Agent("a", model=Scripted(ADD), tools=[add], hooks=hooks))).unwrap().text == "3"
    )


def test_a_callback_can_escalate_out_of_a_loop():
    def enough(callback_context):
        callback_context.actions.escalate = len(model.requests) == 2

    model = Scripted("again", repeat=True)
    agent = Agent("a", model=model, hooks=adk_callbacks(after_agent_callback=enough))
    OneUser(Loop("loop", [agent])).run_sync("hi").unwrap()
    assert len(model.requests) == 2


def test_an_action_that_is_not_carried_out_is_an_error():
    layer = before_tool(lambda context: setattr(context.actions, "end_of_agent", True))
    assert "end_of_agent" in str(probe(layer, ADD).result.failure().cause)


async def test_cancelling_reaches_what_an_async_tool_awaits():
    started, log = asyncio.Event(), []

    async def child():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            log.append("child")

    async def stuck(tool_context):
        await asyncio.gather(child())

    task = asyncio.create_task(runner_for(stuck).run("hi"))
    await asyncio.wait_for(started.wait(), 30)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["child"]
