import asyncio
import dataclasses
from functools import partial

import attrs
import pytest
from returns.result import Success

from pipeline import (
    Add,
    Agent,
    Blocked,
    Conflict,
    Hooks,
    InvalidInput,
    LimitExceeded,
    Media,
    Message,
    ModelError,
    ModelResponse,
    Reply,
    ToolCall,
    Usage,
    after,
    before,
    guard,
    observe,
)
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted
from tests.helpers import OneUser, drain, history, runner_for


async def test_a_session_remembers_and_others_do_not():
    model = Scripted("one", "two", "three")
    runner = runner_for(model)
    image = Message.user("look", Media("image/png", b"1"))
    await runner.run(image)
    await runner.run("again")
    await runner.run("other", user_id="someone")
    assert model.requests[1].messages == (image, Message.model("one"), Message.user("again"))
    assert len(model.requests[2].messages) == 1


def test_one_runner_works_blocking_inside_a_loop_and_from_several_loops():
    runner = runner_for(Scripted("ok", repeat=True))

    async def as_in_a_notebook():
        return runner.run_sync("hi")

    results = [
        runner.run_sync("hi"),
        asyncio.run(runner.run("hi")),
        asyncio.run(as_in_a_notebook()),
    ]
    assert [result.unwrap().text for result in results] == ["ok"] * 3


async def test_instructions_take_state_and_leave_other_braces():
    model = Scripted("ok")
    text = '{user:name} {n} {gone?}|{"a": {n}} {{n}} { n } {private:map} {größe} {0}'
    state = {"user:name": "{n}", "n": [1], "private:map": "hidden", "größe": "L"}
    runner = OneUser(Agent("a", model=model, instructions=text))
    await runner.run("hi", state=state)
    assert model.requests[0].instructions == '{n} [1] |{"a": [1]} {{n}} { n } {private:map} L {0}'
    assert "private:map" not in (await runner.session()).state


async def test_a_missing_key_names_the_fix():
    failure = (await OneUser(Agent("a", model=Scripted(), instructions="{x}")).run("hi")).failure()
    assert isinstance(failure, InvalidInput) and "{x?}" in str(failure)


@dataclasses.dataclass
class Answer:
    word: str


async def test_output_is_parsed_and_kept_after_all_layers():
    model = Scripted('{"word": "raw"}')
    edit = after(lambda ctx, reply: reply.map_text(lambda text: text.replace("raw", "clean")))
    agent = Agent("a", model=model, output_type=Answer, output_key="out", hooks=Hooks(run=[edit]))
    runner = OneUser(agent)
    assert (await runner.run("hi")).unwrap().output == Answer("clean")
    assert (await runner.session()).state == {"out": {"word": "clean"}}
    assert model.requests[0].output_schema["required"] == ["word"]


async def test_output_that_does_not_fit_fails_without_quoting_it():
    runner = OneUser(Agent("a", model=Scripted('{"s3cret": 1}'), output_type=Answer))
    failure = (await runner.run("hi")).failure()
    assert isinstance(failure, ModelError) and "word" in str(failure)
    assert "s3cret" not in str(failure)


async def test_deps_are_shared_and_temp_state_lasts_one_run():
    deps, seen = object(), []

    async def note(ctx):
        seen.append((ctx.deps, (await ctx.apply(Add("temp:n"))).state["temp:n"]))

    runner = runner_for(
        Scripted(ToolCall("note"), ToolCall("note"), "ok", repeat=True), tools=[note]
    )
    await runner.run("hi", deps=deps)
    await runner.run("hi", deps=deps)
    assert seen == [(deps, 1), (deps, 2)] * 2 and (await runner.session()).state == {}


async def test_a_run_is_capped_and_its_failure_carries_the_usage():
    model = Scripted(ToolCall("missing"), repeat=True, usage=Usage(2, 1))
    failure = (await runner_for(model).run("hi")).failure()
    assert isinstance(failure, LimitExceeded) and "max_model_calls" in str(failure)
    assert len(model.requests) == 50 and failure.usage == Usage(100, 50)


async def test_usage_includes_repeated_and_side_calls():
    judge, response = Scripted("fine", usage=Usage(100, 0)), ModelResponse("ok", Usage(1, 1))

    async def model(ctx, request):
        return Success(response)

    async def thorough(ctx, request, next):
        await judge(ctx.muted(), request)
        await next(ctx, request)
        return await next(ctx, request)

    assert (await runner_for(model, model=[thorough]).run("hi")).unwrap().usage == Usage(102, 2)


async def test_an_empty_answer_is_no_success():
    assert (await runner_for(Scripted([])).run("hi")).failure().retryable


@pytest.mark.scenario(6)
async def test_each_start_has_one_failed_end_and_the_cause_is_kept():
    error, seen = OSError("down"), []

    async def model(ctx, request):
        raise error

    def watch(point):
        return [
            observe(lambda c, p: seen.append(point), lambda c, r: seen.append(r.failure().cause))
        ]

    runner = runner_for(model, run=watch("run"), agent=watch("agent"), model=watch("model"))
    assert (await runner.run("hi")).failure().__cause__ is error
    assert seen == ["run", "agent", "model", error, error, error]


@pytest.mark.scenario(9)
async def test_a_run_guard_holds_on_every_entry_point():
    model = Scripted()
    runner = runner_for(model, run=[guard(lambda ctx, message: Blocked("No."))])
    chunks, streamed = await drain(runner.stream("hi"))
    for result in (await runner.run("hi"), runner.run_sync("hi"), streamed):
        assert (result.unwrap().status, result.unwrap().text) == ("blocked", "No.")
    assert chunks == ["No."] and not model.requests and await history(runner) == ()


async def test_edits_last_as_long_as_their_hook_point():
    def suffix(text):
        return lambda message: message.map_text(lambda old: old + text)

    model = Scripted("ok")
    runner = runner_for(
        model,
        run=[before(lambda ctx, message: suffix(" run")(message))],
        agent=[before(lambda ctx, it: attrs.evolve(it, message=suffix(" agent")(it.message)))],
        model=[
            before(lambda ctx, it: attrs.evolve(it, messages=map(suffix(" model"), it.messages)))
        ],
    )
    await runner.run("hi")
    assert model.requests[0].messages[0].text == "hi run agent model"
    assert (await history(runner))[0].text == "hi run"


async def test_a_run_layer_may_answer_alone():
    async def closed(ctx, message, next):
        return Success(Reply("Closed."))

    chunks, result = await drain(runner_for(Scripted(), run=[closed]).stream("hi"))
    assert chunks == [result.unwrap().text] == ["Closed."]


async def test_a_layer_may_route_to_another_name():
    class Named(Scripted):
        def with_name(self, name):
            return Scripted(f"from {name}")

    route = before(lambda ctx, request: attrs.evolve(request, model="small"))
    assert (await runner_for(Named(), model=[route]).run("hi")).unwrap().text == "from small"


async def test_history_seeds_only_a_new_session_and_must_be_valid():
    model, seed = Scripted("ok"), [Message.user("a"), Message.model("b")]
    runner = runner_for(model)
    dangling = [Message.model(ToolCall("t", id="1"))]
    for bad in (dangling, dangling + seed):
        assert isinstance((await runner.run("c", history=bad)).failure(), InvalidInput)
    await runner.run("c", history=seed)
    assert [message.text for message in model.requests[0].messages] == ["a", "b", "c"]
    assert "new session" in str((await runner.run("d", history=seed)).failure())


@pytest.mark.parametrize(
    ("message", "kind"),
    [(" \n", InvalidInput), ("x" * (2**25 + 1), LimitExceeded)],
    ids=["blank", "huge"],
)
async def test_a_bad_message_is_refused(message, kind):
    assert isinstance((await runner_for(Scripted()).run(message)).failure(), kind)


@pytest.mark.parametrize("bad", ["", 7, "x" * 257])
async def test_a_bad_id_is_named(bad):
    with pytest.raises(ValueError, match="user_id"):
        await runner_for(Scripted()).run("hi", user_id=bad)


async def test_runs_on_one_session_take_turns_or_conflict():
    async def slow(request):
        await asyncio.sleep(0.02)
        return f"re {request.messages[-1].text}"

    make = partial(OneUser, Agent("a", model=Scripted(slow, repeat=True)))
    runner = make()
    await asyncio.gather(*map(runner.run, "abc"))
    assert [m.text for m in await history(runner)] == ["a", "re a", "b", "re b", "c", "re c"]
    impatient = make(store=MemoryStore(wait=0))
    _, second = await asyncio.gather(*map(impatient.run, "ab"))
    assert isinstance(second.failure(), Conflict) and (await impatient.run("c")).unwrap()


async def test_apps_are_kept_apart_and_sessions_can_be_deleted():
    async with runner_for(Scripted("ok", repeat=True)) as runner:
        await runner.run("hi", session_id="s", state={"user:k": 1})
        assert await runner.with_app("tenant").sessions() == []
        assert await runner.sessions() == ["s"]
        await runner.delete_session(session_id="s")
        assert (await runner.sessions(), (await runner.session()).state) == ([], {"user:k": 1})
        await runner.delete_user(user_id="default")
        assert (await runner.session()).state == {}


async def test_memory_is_ranked_and_never_another_users():
    async def recall(query: str, ctx):
        return [memory.text for memory in await ctx.search_memory(query)]

    def answer(request):
        last = request.messages[-1]
        if last.tool_results:
            return " | ".join(last.tool_results[0].value)
        return ToolCall("recall", {"query": "CAFE lisbon"}) if last.text == "?" else "ok"

    runner = runner_for(Scripted(answer, repeat=True), tools=[recall])
    for text in ("a café", "the café in Lisbon", "unrelated"):
        await runner.run(text, session_id="past")
    await runner.run("my café in Lisbon", user_id="other")
    assert (await runner.run("?")).unwrap().text == "the café in Lisbon | a café"
