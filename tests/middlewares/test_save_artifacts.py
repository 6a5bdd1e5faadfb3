from datetime import datetime

import pytest

from middlewares import redact, save_artifacts
from pipeline import Agent, Blocked, Hooks, Runner, ToolCall
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted, context, probe
from tests.helpers import ADDRESS, REQUEST, OneUser, drain


@pytest.mark.parametrize("answer", ["x" * 499, Blocked("x" * 500), ToolCall("t")], ids=type)
async def test_only_long_replies_are_saved(answer):
    ctx = context()
    probe(save_artifacts(), REQUEST, answer, ctx=ctx)
    assert await ctx.list_artifacts() == []


async def test_a_reply_is_saved_with_its_metadata():
    ctx = context(agent_name="writer")
    assert probe(save_artifacts(), REQUEST, "x" * 500, ctx=ctx).result.unwrap().text == "x" * 500
    saved = await ctx.load_artifact("reply.txt")
    assert (saved.data, saved.mime_type) == ("x" * 500, "text/plain")
    known = {"agent_name": "writer", "invocation_id": ctx.invocation_id, "length": 500}
    assert saved.metadata.items() >= known.items()
    assert datetime.fromisoformat(saved.metadata["saved_at"]).tzinfo


@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_each_reply_is_a_version_as_the_inner_layers_left_it(point):
    store, model = MemoryStore(), Scripted(["Write to ", ADDRESS], "Second")
    hooks = Hooks(**{point: [save_artifacts(5, name="user:notes")]}) + Hooks(model=[redact()])
    runner = OneUser(Agent("a", model=model, hooks=hooks), store=store)
    assert len((await drain(runner.stream("hi", user_id="user")))[0]) > 1
    await runner.run("more", user_id="user", session_id="another")
    saved = [await context(store=store).load_artifact("user:notes", n) for n in (0, 1)]
    assert [it.data for it in saved] == ["Write to [EMAIL REDACTED]", "Second"]


@pytest.mark.parametrize("options", [{"min_length": 0}, {"min_length": "5"}, {"name": " "}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        save_artifacts(**options)


async def test_it_saves_nothing_that_an_outer_layer_removes():
    store = MemoryStore()
    hooks = Hooks(run=[redact()], model=[save_artifacts(5)])
    runner = Runner(Agent("a", model=Scripted(f"Ask {ADDRESS}.")), hooks=hooks, store=store)
    await runner.run("hi", user_id="user", session_id="session")
    assert (await context(store=store).load_artifact("reply.txt")).data == "Ask [EMAIL REDACTED]."
