import itertools

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from middlewares import cache, check_args, guardrail, instruct, log, redact
from middlewares._parts import conversations
from pipeline import (
    Agent,
    Blocked,
    Hooks,
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    Paused,
    Runner,
    Stack,
    Thought,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    Usage,
)
from pipeline.testing import Scripted, context, probe
from tests.helpers import ADDRESS, REQUEST, OneUser, assert_valid, drain, history, runner_for
from tests.loopback import Loopback, Reply
from tests.middlewares.calling import BUSY, CALL, asking, fine
from tests.pipeline.models.wire import OpenAI


def hits(layer, payload, **ids):
    return not probe(layer, payload, ctx=context(**ids)).reached


def search(q: str):
    return {"found": q}


def test_a_repeat_is_answered_from_the_cache_and_costs_nothing():
    layer = cache()
    first = probe(layer, REQUEST, ModelResponse("hello", Usage(5, 7))).result.unwrap()
    again = probe(layer, asking("hi"))
    assert (first.usage, first.cached) == (Usage(5, 7), False)
    assert again.result.unwrap() == ModelResponse("hello", Usage(), cached=True)
    assert (again.reached, again.chunks, again.effects) == ([], ["hello"], [])


@pytest.mark.parametrize(
    "change",
    [
        {"messages": [Message.user("Hi")]},
        {"messages": [Message.user("earlier"), Message.model("yes"), Message.user("hi")]},
        {"messages": [Message.model("hi")]},
        {"messages": [Message.user("hi", Media("image/png", b"1"))]},
        {"instructions": "Be brief."},
        {"model": "other"},
        {"settings": {"temperature": 0}},
        {"output_schema": {"type": "string"}},
        {"tools": [Tool("search", "", {}, search)]},
        {"provider_tools": [{"google_search": {}}]},
    ],
)
def test_whatever_determines_the_answer_is_in_the_key(change):
    layer = cache()
    probe(layer, REQUEST)
    assert not hits(layer, evolve(REQUEST, **change))


def test_images_and_tools_are_told_apart_by_their_content():
    def request(pixels, description):
        tool = Tool("search", description, {}, search)
        return ModelRequest([Message.user(Media("image/png", pixels))], tools=[tool])

    layer = cache()
    tried = [(b"1", "a"), (b"1", "a"), (b"2", "a"), (b"1", "b")]
    assert [hits(layer, request(*it)) for it in tried] == [False, True, False, False]


def test_call_ids_do_not_matter_but_which_call_got_which_result_does():
    def request(ids, answered):
        calls = [ToolCall("search", {"q": q}, id) for q, id in zip("xy", ids, strict=True)]
        results = [ToolResult(n, name="search", call_id=id) for n, id in enumerate(answered)]
        return ModelRequest([Message.user("hi"), Message.model(*calls), Message.tool(*results)])

    layer = cache()
    probe(layer, request("ab", "ab"))
    assert hits(layer, request("cd", "cd"))
    assert not hits(layer, request("cd", "dc"))


async def test_a_whole_turn_with_a_tool_call_hits_in_a_new_session():
    signed = evolve(CALL, provider={"gemini": {"thought_signature": "c2ln"}})
    model = Scripted([Thought("hm"), signed], "Found.", usage=Usage(3, 4))
    runner = runner_for(model, tools=[search], model=[cache()])
    replies = [(await runner.run("Find x", session_id=id)).unwrap() for id in "abc"]
    assert [(it.text, it.usage.total_tokens) for it in replies] == [
        ("Found.", 14),
        ("Found.", 0),
        ("Found.", 0),
    ]
    assert len(model.requests) == 2
    histories = [await history(runner, session_id=id) for id in "abc"]
    calls = [messages[1].tool_calls[0] for messages in histories]
    assert len({call.id for call in calls}) == 3
    assert calls[2].provider == signed.provider
    assert_valid(histories[2])


@pytest.mark.scenario(26)
@pytest.mark.parametrize(("shared", "calls"), [(False, 2), (True, 1)])
async def test_two_users_share_answers_only_when_told_to(shared, calls):
    model = Scripted("hello", repeat=True)
    runner = runner_for(model, model=[cache(shared=shared)])
    for user in ("ann", "bob"):
        assert (await runner.run("hi", user_id=user)).unwrap().text == "hello"
    assert len(model.requests) == calls
    await runner.with_app("other").run("hi", user_id="ann")
    assert len(model.requests) == calls + 1


def test_ids_that_would_read_the_same_if_joined_are_kept_apart():
    ids = ["a", "A", "a ", "a:a", "a/a", 'a", "a', "a\0", "null", "é", "e\u0301", "😀"]
    ids += ["\ud83d\ude00", "\\ud83d\\ude00", "\ud83d", "?"]
    layer, pairs = cache(), list(itertools.product(ids, ids))
    assert not any(hits(layer, REQUEST, app=app, user_id=user) for app, user in pairs)
    assert all(hits(layer, REQUEST, app=app, user_id=user) for app, user in pairs)


@given(st.text(':/",\\ a', min_size=3, max_size=8))
def test_no_two_splits_of_a_text_into_app_and_user_share_an_entry(text):
    layer, cuts = cache(), range(1, len(text))
    assert not any(hits(layer, REQUEST, app=text[:cut], user_id=text[cut:]) for cut in cuts)


def test_with_no_user_entries_are_the_sessions():
    layer = cache()
    seen = [hits(layer, REQUEST, user_id="", session_id=id) for id in "aab"]
    assert seen == [False, True, False] and not hits(layer, REQUEST, user_id="a")


async def test_callers_with_no_ids_share_nothing_and_leave_nothing(tmp_path):
    ran = []

    def search(q: str):
        ran.append(q)

    model = Scripted(CALL, CALL, "Done.", repeat=True)
    hooks = Hooks(model=[cache(store=tmp_path)], tool=[cache(["search"], store=tmp_path)])
    runner = Runner(Agent("a", model=model, tools=[search]), hooks=hooks)
    for _ in range(2):
        await runner.run("hi")
    assert (len(model.requests), ran, list(tmp_path.iterdir())) == (6, ["x", "x"], [])


@pytest.mark.parametrize("attribute", ["base_url", "fingerprint"])
@pytest.mark.parametrize("wrap", [lambda model: model, Stack(log()).wrap], ids=["bare", "wrapped"])
async def test_models_of_one_name_that_differ_have_their_own_entries(attribute, wrap):
    layer, texts = cache(), []
    for value in ["", "http://127.0.0.1:1", "http://127.0.0.1:2", "http://127.0.0.1:1"]:

        async def model(ctx, request):
            return await Scripted(f"{len(texts)}")(ctx, request)

        setattr(model, attribute, value)
        texts.append((await runner_for(wrap(model), model=[layer]).run("hi")).unwrap().text)
    assert texts == ["0", "1", "2", "1"]


async def test_one_model_name_at_two_real_addresses_has_two_entries():
    pytest.importorskip("openai")
    layer = cache()
    with (
        Loopback(Reply(OpenAI.says("one"))) as one,
        Loopback(Reply(OpenAI.says("two"))) as two,
    ):
        runners = [runner_for(OpenAI.model(server), model=[layer]) for server in (one, two, one)]
        texts = [(await runner.run("hi")).unwrap().text for runner in runners]
    assert (texts, len(one.requests)) == (["one", "two", "one"], 1)


def test_a_results_image_is_in_the_key():
    def request(pixels):
        result = ToolResult("See.", call_id="c1", media=Media("image/png", pixels))
        return ModelRequest([Message.user("hi"), Message.model(CALL), Message.tool(result)])

    layer = cache()
    assert [hits(layer, request(pixels)) for pixels in (b"1", b"2", b"1")] == [False, False, True]


def test_tools_are_named_by_pattern():
    layer = cache([" Sea* "])
    assert [hits(layer, call) for call in (CALL, CALL, *[ToolCall("pay")] * 2)] == [0, 1, 0, 0]


def test_a_rewrite_that_the_key_would_miss_is_refused():
    with pytest.raises(ValueError, match="List check_args before cache"):
        Hooks(tool=[cache(["search"]), check_args("search", rewrite=lambda ctx, args: args)])


async def test_a_rehearsal_neither_reads_nor_writes():
    layer = cache()
    probe(layer, REQUEST, "live")
    rehearsed = Stack(layer).wrap(fine)
    assert (await rehearsed(context().rehearsing(), REQUEST)).unwrap().text == "ok"
    await rehearsed(context().rehearsing(), asking("new"))
    assert not hits(layer, asking("new"))


@pytest.mark.scenario(7)
async def test_outer_layers_process_a_hit_also_in_a_stream(caplog):
    model = Scripted(["Write to bob@exa", "mple.com."])
    runner = runner_for(model, model=[log(), redact(), cache()])
    await runner.run("hi", session_id="a")
    with caplog.at_level("INFO"):
        caplog.clear()
        chunks, result = await drain(runner.stream("hi", session_id="b"))
    assert "".join(chunks) == result.unwrap().text == "Write to [EMAIL REDACTED]."
    assert "model" in caplog.text and ADDRESS not in caplog.text
    assert len(model.requests) == 1


def test_a_miss_streams_as_it_comes():
    assert probe(cache(), REQUEST, ["a", "b"]).chunks == ["a", "b"]


@pytest.mark.parametrize(
    "answer",
    [
        BUSY,
        Blocked("No."),
        Paused(),
        ["half", BUSY],
        lambda ctx, request: 1 / 0,
        ModelResponse("cut o", finish_reason="length"),
        ModelResponse("cut o", finish_reason="CONTINUATION"),
        ModelResponse("cut o", finish_reason="model_length"),
        ModelResponse(""),
        ToolCall("search", malformed='{"q": '),
    ],
)
def test_a_failure_or_a_broken_answer_is_not_kept(answer):
    layer = cache()
    probe(layer, REQUEST, answer)
    assert not hits(layer, REQUEST)


async def test_an_answer_that_misses_the_output_type_is_not_kept():
    model = Scripted("Sure!", '{"n": "one"}', '{"n": 1}')
    agent = Agent("a", model=model, output_type=dict[str, int], hooks=Hooks(model=[cache()]))
    results = [await OneUser(agent).run("Count") for _ in range(4)]
    assert [it.map(lambda reply: reply.output).value_or(None) for it in results] == [
        None,
        None,
        {"n": 1},
        {"n": 1},
    ]
    assert len(model.requests) == 3


def test_an_entry_expires_however_often_it_is_read(time):
    layer, seen = cache(ttl=10), []
    for step in (0, 6, 3, 2):
        time.advance(step)
        seen.append(hits(layer, REQUEST))
    assert seen == [False, True, True, False]


def test_the_least_recently_used_entry_makes_room():
    layer = cache(max_entries=2)
    seen = [hits(layer, asking(text)) for text in "abacab"]
    assert seen == [False, False, True, False, True, False]


def test_only_named_tools_are_cached_by_their_arguments_and_user():
    layer = cache(["search"])
    probe(layer, ToolCall("search", {"q": 1, "n": 2}, "c1"), {"found": 1})
    again = probe(layer, ToolCall("search", {"n": 2, "q": 1}, "c2"))
    assert (again.result.unwrap().value, again.reached) == ({"found": 1}, [])
    assert not hits(layer, ToolCall("search", {"q": True, "n": 2}))
    assert not hits(layer, ToolCall("search", {"q": 1, "n": 2}), user_id="other")
    assert [hits(layer, ToolCall("pay")) for _ in range(2)] == [False, False]


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        (ToolResult(None), True),
        (ToolResult("No.", is_error=True), False),
        (ToolError(), False),
        ({"isError": True}, False),
        ({"error": "Down."}, False),
        ({"error": None}, True),
    ],
)
def test_an_empty_tool_result_is_kept_and_an_error_is_not(answer, kept):
    layer = cache(["search"])
    probe(layer, CALL, answer)
    assert hits(layer, CALL) is kept


async def test_parallel_calls_to_a_cached_tool_run_it_once_and_each_get_a_result():
    ran = []

    def search(q: str):
        ran.append(q)
        return q

    model = Scripted([CALL, evolve(CALL, id="c2")], "Done.")
    runner = runner_for(model, tools=[search], tool=[cache(["search"])])
    await runner.run("hi")
    assert ran == ["x"]
    assert_valid(await history(runner))


async def test_a_turn_hashes_only_its_new_messages(monkeypatch):
    runner = runner_for(Scripted("yes", repeat=True), model=[cache()])
    await runner.run("first", history=[Message.user("old"), Message.model("older")] * 500)
    hashed, meaning = [], conversations._meaning
    monkeypatch.setattr(
        conversations, "_meaning", lambda *args: hashed.append(args[0]) or meaning(*args)
    )
    await runner.run("second")
    assert hashed == ["yes", "second"]


@pytest.mark.parametrize("inner", [guardrail(["hack"]), instruct(lambda ctx: "Be brief.")])
def test_a_layer_that_a_hit_must_not_skip_is_refused(inner):
    with pytest.raises(ValueError, match=f"List {inner.name} before cache"):
        Hooks(model=[cache(), inner])


@pytest.mark.parametrize(
    "options",
    [
        {"ttl": 0},
        {"ttl": float("nan")},
        {"max_entries": 1.5},
        {"shared": "no"},
        {"tools": "search"},
        {"tools": []},
        {"store": "localhost:6379"},
        {"store": "postgresql://localhost/db"},
        {"store": ""},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cache(**options)
