"""What is particular to a wrapped google-genai client, on the real SDK."""

import asyncio
import json
from ast import literal_eval

import pytest
from google.genai import chats, errors, types
from pydantic import BaseModel

from middlewares import approval, authorize, cache, guardrail, instruct, redact
from pipeline import Add, Approve, Crashed, Hooks, InvalidInput, Paused, ToolCall, guard
from pipeline.hosts.genai import wrap
from pipeline.stores import open_store
from tests.helpers import ADDRESS, passing, recording
from tests.loopback import HANG, Reply
from tests.pipeline.hosts.on_genai import ENDING, body, client_for
from tests.pipeline.hosts.script import OVERLOADED, Script

MODEL = "gemini-test"
PASSING = Hooks(model=[passing], tool=[passing])
IMAGE = types.Part.from_bytes(data=b"\x89PNG\xff", mime_type="image/png")
CALL = {"functionCall": {"id": "c1", "name": "add", "args": {"a": 1.0}}, "thoughtSignature": "c2ln"}


def add(a: int, b: int = 2) -> int:
    """Add two numbers."""
    return a + b


def ask(client, contents="hi", **config):
    return client.models.generate_content(model=MODEL, contents=contents, config=config or None)


def stream(client, **config):
    return client.models.generate_content_stream(model=MODEL, contents="hi", config=config)


@pytest.mark.parametrize(
    "contents",
    [
        "hi",
        ["look", IMAGE],
        [["look", IMAGE], {"role": "model", "parts": [{"text": "ok"}]}, {"text": "and?"}],
        ["hi", types.Part(**CALL), types.Part.from_function_response(name="add", response={})],
        types.Content(parts=[types.Part(text="no role")]),
    ],
)
def test_what_no_layer_touched_is_identical(contents):
    def exchange(hooks):
        signed = {"text": "Three.", "thoughtSignature": "c2ln"}
        last = body({"text": "hm", "thought": True}, signed, finishReason="STOP", avgLogprobs=-1.0)
        first = body(CALL, finishReason="STOP")
        script = Script(Reply(first), Reply(last | ENDING | {"responseId": "r1"}))
        client = client_for(script)
        config = {"tools": [add], "cached_content": "cachedContents/x", "temperature": 0.2}
        response = ask(wrap(client, hooks) if hooks else client, contents, **config)
        dumped = response.model_dump(exclude={"sdk_http_response"})
        return list(map(literal_eval, script.requests)), dumped

    assert exchange(PASSING) == exchange(None)


def test_a_function_is_declared_alike_in_each_request():
    def find(limit: int | None = None, tags: list[str] = ()) -> dict:
        """Find things."""

    def requests(hooks):
        client = client_for(script := Script("a", "b"))
        for _ in range(2):
            ask(wrap(client, hooks) if hooks else client, tools=[find, {"google_search": {}}, add])
        return script.requests

    assert requests(PASSING) == requests(None)


def test_a_stream_keeps_signatures_and_usage_and_a_chat_stores_them():
    events = [body({"text": "Thr"}), body({"text": "ee.", "thoughtSignature": "c2ln"})]
    script = Script(Reply(events=[*events, body(finishReason="STOP") | ENDING]))
    chat = wrap(client_for(script), Hooks(model=[redact()])).chats.create(model=MODEL)
    *texts, last = chat.send_message_stream("hi")
    assert isinstance(chat, chats.Chat) and "".join(it.text for it in texts) == "Three."
    assert last.parts == [types.Part(text="", thought_signature=b"sig")]
    assert last.usage_metadata.prompt_token_count == 10
    assert chat.get_history()[1].parts[-1] == types.Part(text="ee.", thought_signature=b"sig")


def test_parsed_follows_the_edited_text():
    class Contact(BaseModel):
        email: str

    client = wrap(client_for(Script(json.dumps({"email": ADDRESS}))), Hooks(model=[redact()]))
    response = ask(client, response_schema=Contact, response_mime_type="application/json")
    assert response.parsed == Contact(email="[EMAIL REDACTED]")
    assert ADDRESS not in repr(response.model_dump())


def test_text_beside_a_providers_block_is_withheld():
    script = Script(Reply(body({"text": ADDRESS}, finishReason="SAFETY")))
    response = ask(wrap(client_for(script), Hooks(model=[redact()])))
    assert response.candidates[0].finish_reason == "SAFETY" and response.text is None


def test_the_chunk_that_a_provider_blocks_is_withheld():
    script = Script(
        Reply(events=[body({"text": "A "}), body({"text": "B"}, finishReason="SAFETY")])
    )
    chunks = stream(wrap(client_for(script), Hooks()))
    assert [it.text for it in chunks] == ["A ", None]


def test_a_finished_call_stays_in_a_chat_when_the_next_one_crashes():
    script = Script([ToolCall("add", {"a": 1}), ToolCall("add", {"a": 0})])
    client = wrap(
        client_for(script), Hooks(tool=[guard(lambda ctx, it: 1 // it.args["a"] and None)])
    )
    chat = client.chats.create(model=MODEL, config={"tools": [add]})
    with pytest.raises(Crashed):
        chat.send_message("hi")
    finished, left = [it.function_response.response for it in chat.get_history()[2].parts]
    assert finished == {"result": 3} and "interrupted" in left["error"]


def test_the_sdks_own_errors_are_raised():
    with pytest.raises(errors.ServerError):
        ask(wrap(client_for(Script(OVERLOADED)), PASSING))


def test_with_no_user_state_lasts_one_call_and_the_cache_passes_through():
    counts = []

    async def counting(ctx, request, next):
        counts.append((await ctx.apply(Add("user:n"), Add("n"))).state)
        return await next(ctx, request)

    client = wrap(client_for(Script(*"abc")), Hooks(model=[counting, cache()]))
    ann = client.with_user("ann")
    assert [ask(it).text for it in (client, client, ann, ann)] == ["a", "b", "c", "c"]
    assert counts == [{"user:n": count, "n": 1} for count in (1, 1, 1, 2)]


@pytest.mark.parametrize(
    ("config", "calls"),
    [
        ({"automatic_function_calling": {"disable": True}}, 1),
        ({"automatic_function_calling": {"maximum_remote_calls": 3}}, 3),
        ({"tools": [add, {"function_declarations": [{"name": "other"}]}]}, 1),
        ({}, 10),
    ],
)
def test_automatic_calling_stops_where_the_sdks_does(config, calls):
    for wrapping in lambda it: it, lambda it: wrap(it, PASSING):
        script = Script(*[ToolCall("add", {"a": 1})] * 12)
        assert ask(wrapping(client_for(script)), **{"tools": [add]} | config).function_calls
        assert len(script.requests) == calls


def test_a_functions_exception_does_not_reach_the_model():
    def fail() -> str:
        raise OSError("password")

    script = Script([ToolCall("fail"), ToolCall("unknown")], "sorry")
    assert ask(wrap(client_for(script), PASSING), tools=[fail]).text == "sorry"
    assert "password" not in script.requests[1] and "no tool named" in script.requests[1]


@pytest.mark.scenario(8)
def test_closing_a_stream_ends_the_call():
    seen, script = [], Script(Reply(events=[body({"text": "A start. "}), HANG]))
    client = wrap(client_for(script), Hooks(model=[recording("a", seen)]))
    chunks = stream(client, http_options={"timeout": 1000})
    assert next(chunks).text == "A start. "
    chunks.close()
    assert seen == ["a>", "<a"]


def test_a_reader_who_has_left_sets_off_no_function():
    ran = []

    def pay() -> None:
        ran.append(True)

    chunks = stream(wrap(client_for(Script(ToolCall("pay"))), PASSING), tools=[pay])
    assert next(chunks).function_calls
    chunks.close()
    assert not ran


def test_a_blocked_turn_is_not_in_a_chats_history():
    chat = wrap(client_for(Script()), Hooks(model=[guardrail(["hack"])])).chats.create(model=MODEL)
    assert chat.send_message("hack").candidates[0].finish_reason == "SAFETY"
    assert chat.get_history() == []


def test_ways_round_the_hooks_are_refused_and_the_rest_is_the_clients():
    client = wrap(real := client_for(Script()), PASSING)
    for config in {"candidate_count": 2}, {"should_return_http_response": True}:
        with pytest.raises(ValueError, match="bypass"):
            ask(client, **config)
    with pytest.raises(AttributeError, match="bypass"):
        client.aio.live  # noqa: B018
    with pytest.raises(TypeError, match="wrapped already"):
        wrap(client, PASSING)
    assert client.files is real.files and client.models.count_tokens == real.models.count_tokens


def test_whatever_can_generate_is_refused_and_so_is_what_the_sdk_adds_later():
    client = wrap(real := client_for(Script()), PASSING)
    real.dreams = object()
    refused = [(client, "decisions"), (client.aio, "interactions"), (client, "dreams")]
    for owner, name in [*refused, (client.models, "generate_images")]:
        with pytest.raises(AttributeError, match="bypass"):
            getattr(owner, name)


def test_a_parameter_named_ctx_is_the_models_to_give():
    def search(ctx: str, tool_context: str) -> str:
        return f"found {ctx} {tool_context}"

    script = Script(ToolCall("search", {"ctx": "a", "tool_context": "b"}), "ok")
    ask(wrap(client_for(script), PASSING), tools=[search])
    assert "found a b" in script.requests[1]


def test_a_providers_tool_is_withheld_under_a_policy_that_denies_it():
    client = wrap(client_for(script := Script("ok")), Hooks(tool=[authorize({"add": ["user"]})]))
    ask(client, tools=[{"code_execution": {}}])
    assert "codeExecution" not in script.requests[0]


def test_an_edit_leaves_no_copy():
    ran = {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": ADDRESS}}
    grounds = {"groundingSupports": [{"segment": {"text": ADDRESS}}]}
    script = Script(
        Reply(body(ran, {"text": ADDRESS}, finishReason="STOP", groundingMetadata=grounds))
    )
    assert ADDRESS not in repr(ask(wrap(client_for(script), Hooks(model=[redact()]))).model_dump())


def test_a_cache_tells_two_servers_apart():
    hooks = Hooks(model=[cache()])
    clients = [wrap(client_for(Script(text)), hooks, user_id="ann") for text in "ab"]
    assert [ask(client).text for client in clients * 2] == list("abab")


def test_an_image_in_the_instructions_outlasts_an_edit_and_is_in_a_cache_key():
    script, other = Script("a", "b"), types.Part.from_bytes(data=b"other", mime_type="image/png")
    client = wrap(
        client_for(script),
        Hooks(model=[instruct(lambda state: "Be brief."), cache()]),
        user_id="ann",
    )
    texts = [ask(client, system_instruction=["Match it.", it]).text for it in (IMAGE, other) * 2]
    assert texts == list("abab")
    text, image = literal_eval(script.requests[0])["systemInstruction"]["parts"]
    assert "Be brief." in text["text"] and "inlineData" in image


def test_callers_with_no_id_share_no_state_and_no_artifact(store):
    seen = []

    async def peeking(ctx, request, next):
        seen.append((ctx.state.get("user:n"), await ctx.load_artifact("user:file")))
        await ctx.save_artifact("user:file", "mine")
        return await next(await ctx.apply(Add("user:n")), request)

    client = wrap(client_for(Script("a", "b")), Hooks(model=[peeking]), store=store)
    assert [ask(client).text, ask(client).text, seen] == ["a", "b", [(None, None)] * 2]
    assert asyncio.run(store.sessions("default", "default")) == []


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return open_store(f"sqlite:///{tmp_path}/db" if request.param == "sqlite" else None)


def test_calls_leave_no_empty_sessions(store):
    client = wrap(client_for(Script("a", "b")), PASSING, store=store)
    for _ in range(2):
        ask(client.with_user("ann", state={"user:role": "admin"}))
    assert asyncio.run(store.sessions("default", "ann")) == []


def paused(start, *args, **options):
    with pytest.raises(Paused) as pause:
        start(*args, **options)
    return {pending.id: Approve() for pending in pause.value.pending}


async def test_a_single_call_is_resumed_by_another_client_once_and_only_for_its_user(store):
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return "receipt"

    def worker(user):
        return wrap(real, Hooks(tool=[approval(["pay"])]), store=store, user_id=user)

    real = client_for(script := Script(ToolCall("pay", {"amount": 5}), "done"))
    decisions, config = paused(ask, worker("ann"), ["look", IMAGE], tools=[pay]), {"tools": [pay]}
    with pytest.raises(InvalidInput):
        worker("bob").models.resume(decisions, config=config)
    with pytest.raises(ValueError, match="functions"):
        worker("ann").models.resume(decisions, config=None)
    tries = [worker("ann").aio.models.resume(decisions, config=config) for _ in range(3)]
    outcomes = await asyncio.gather(*tries, return_exceptions=True)
    assert [one.text for one in outcomes if not isinstance(one, InvalidInput)] == ["done"]
    first, second = (literal_eval(request)["contents"] for request in script.requests)
    assert paid == [5] and second[0] == first[0]


def test_a_new_message_declines_a_chats_pause_unless_it_is_blocked():
    hooks = Hooks(model=[guardrail(["hack"])], tool=[approval(["add"])])
    call = ToolCall("add", {"a": 1})
    client = wrap(client_for(script := Script(call, "three", call, "fine")), hooks)
    chat = client.chats.create(model=MODEL, config={"tools": [add]})
    decisions = paused(chat.send_message, "one")
    chat.send_message("hack it")
    assert chat.resume(decisions).text == "three"
    decisions = paused(chat.send_message, "two")
    assert chat.send_message("never mind").text == "fine" and "not run" in script.requests[-1]
    with pytest.raises(InvalidInput):
        chat.resume(decisions)
    assert [content.role for content in chat.get_history()] == ["user", "model"] * 3 + [
        "user",
        "user",
        "model",
    ]


def test_a_misspelt_name_is_refused_and_another_calls_tool_is_not():
    script = Script("fine")
    with pytest.raises(ValueError, match="Did you mean 'add'"):
        ask(wrap(client_for(script), Hooks(tool=[approval(["addd"])])), tools=[add])
    assert not script.requests
    assert (
        ask(wrap(client_for(script), Hooks(tool=[approval(["pay"])])), tools=[add]).text == "fine"
    )


@pytest.mark.parametrize(
    "config",
    [
        {"tools": [add], "automatic_function_calling": {"disable": True}},
        {"tools": [{"function_declarations": [{"name": "add"}]}]},
    ],
)
def test_calls_that_the_caller_would_run_past_a_policy_are_refused(config):
    client = client_for(Script("one", "two"))
    for layer in approval(["add"]), authorize({"pay": ["admin"]}), redact():
        with pytest.raises(ValueError, match="yours to run"):
            ask(wrap(client, Hooks(tool=[layer])), **config)
    waived = Hooks(tool=[approval(["add"])], waive=["manual-calls-skip-tool-layers"])
    assert ask(wrap(client, waived), **config).text == "one"
    assert ask(wrap(client, Hooks(tool=[approval(["pay"])])), **config).text == "two"
