"""Whole turns on every hosted model, against servers that refuse what their provider would."""

import json
from base64 import b64encode
from itertools import permutations

import pytest
from attrs import evolve
from pydantic import BaseModel, Field

from middlewares import fallback, mask, redact
from pipeline import (
    Agent,
    Hooks,
    Media,
    Message,
    ModelRequest,
    Opaque,
    Runner,
    Thought,
    ToolCall,
    ToolResult,
    Usage,
    after,
    codec,
)
from pipeline.testing import context
from tests.helpers import ADDRESS, REQUEST, OneUser, drain, history, runner_for
from tests.loopback import Loopback, Reply
from tests.pipeline.models.wire import (
    ANSWERED_BY,
    KEY,
    PROVIDERS,
    Claude,
    Google,
    OpenAI,
    Responses,
    ask,
    refusal,
    serving,
    weather,
)

PNG = Media("image/png", b"picture" * 30)
PDF = Media("application/pdf", b"paper!" * 30)


@pytest.fixture(params=PROVIDERS)
def api(request):
    return request.param


def holds(body, media):
    return b64encode(media.data).decode() in json.dumps(body)


def strings(value, key=""):
    """Each string in a body, with its key."""
    if isinstance(value, str):
        return [(key, value)]
    if isinstance(value, dict):
        return [pair for name, item in value.items() for pair in strings(item, name)]
    return [pair for item in value for pair in strings(item, key)] if type(value) is list else []


@pytest.mark.parametrize("streamed", [False, True])
async def test_parallel_calls_go_back_with_their_signed_thinking(api, streamed):
    with serving(api, api.calls("Two cities.", "Rome", "Oslo"), api.says("Warm.")) as server:
        runner = runner_for(api.model(server), tools=[weather])
        result = (await drain(runner.stream("hi")))[1] if streamed else await runner.run("hi")
    assert (result.unwrap().text, result.unwrap().usage) == ("Warm.", Usage(6, 4))
    _, asked, answered, _ = await history(runner)
    assert [call.args["city"] for call in asked.tool_calls] == ["Rome", "Oslo"]
    assert (asked.parts[0].text, len(answered.tool_results)) == ("Two cities.", 2)
    assert codec.loads(codec.dumps(asked)) == asked
    _, second = server.requests
    assert api.signature in str(second.body) and "Two cities." in str(second.body)


@pytest.mark.parametrize(("first", "second"), list(permutations(PROVIDERS, 2)))
async def test_a_fallback_in_mid_turn_and_back(first, second):
    replies = first.calls("Hm.", "Rome", "Oslo"), Reply({}, 503), first.says("Back.")
    with serving(first, *replies) as one, serving(second, second.says("Warm.")) as other:
        agent = Agent(
            "a",
            model=first.model(one),
            tools=[weather],
            settings={**first.own_setting, **second.own_setting, "max_tokens": 2000}
            | {"cache_control": {"type": "ephemeral"}},
            provider_tools=[first.own_tool],
            hooks=Hooks(model=[fallback(second.model(other, "gpt-5"))]),
        )
        runner = OneUser(agent)
        assert (await runner.run("hi")).unwrap().text == "Warm."
        assert (await runner.run("again")).unwrap().text == "Back."
    [taken_over] = other.requests
    assert len(one.requests) == 3 and "Oslo" in str(taken_over.body)
    assert first.signature not in str(taken_over.body) and "Hm." not in str(taken_over.body)


async def test_the_model_that_answered_is_named_and_billed(api):
    spent = []
    ctx = context().with_spend(lambda usage, model: spent.append((usage, model)))
    with serving(api, api.says("a"), api.says(finish=api.blocked)) as server:
        model = api.model(server)
        assert (await model(ctx, REQUEST)).unwrap().model == ANSWERED_BY
        assert (await model(ctx, REQUEST)).failure().reason == api.blocked
    assert spent == [(Usage(3, 2), ANSWERED_BY)] * 2
    assert model.base_url == server.url + api.path
    assert model.provider in ("gcp.gen_ai", "openai", "anthropic")
    assert api.model(server, base_url=None).base_url == ""


async def test_an_odd_finish_reason_is_not_taken_for_a_stop(api):
    assert (await ask(api, Reply(api.says("a", finish="ODD"))))[0].finish_reason == "ODD"


# Media


@pytest.mark.parametrize("name", ["m", "gemini-2.5-flash"])
async def test_pictures_in_messages_and_results_are_shown_as_pictures(api, name):
    def weather(city: str) -> Media:
        """A map."""
        return Media("image/png", b"map of the city" * 30)

    with serving(api, api.calls("Hm.", "Rome"), api.says("ok")) as server:
        runner = runner_for(api.model(server, name), tools=[weather])
        (await runner.run(Message.user("See", PNG, PDF))).unwrap()
    _, sent = server.requests
    for media in (PNG, PDF, weather("")):
        data = b64encode(media.data).decode()
        [key] = [key for key, text in strings(sent.body) if data in text]
        assert key in ("data", "url", "image_url", "file_data")


async def test_no_stored_oddity_gets_a_request_refused(api):
    long = "x" * 200
    oddities = [
        Message.model("Hello."),
        Message.user(
            " ", Media("image/svg+xml", b"<svg>A drawing</svg>"), Media("text/plain", b" ")
        ),
        Message.user(Media("IMAGE/JPG; q=1", b"a"), Media("application/zip", b"a"), Media("")),
        Message.model(Opaque({"gemini": {}}), Opaque({"gemini": {"thought_signature": "YQ=="}})),
        Message.user(""),
        Message.model(ToolCall("multi_tool_use.parallel", id="0"), ToolCall("9 é", id=long), PNG),
        Message.tool(
            ToolResult({"a": [{"$ref": "#/b"}]}, name="multi_tool_use.parallel", call_id="0"),
            ToolResult("", name="9 é", call_id=long, is_error=True),
        ),
        Message.model(Thought("Unsigned."), ToolCall("f", id="0", malformed="{")),
        Message.tool(ToolResult("\ud800", name="f", call_id="0")),
        Message.model("Over to you."),
    ]
    with serving(api, api.says("ok")) as server:
        (await api.model(server)(context(), ModelRequest(oddities))).unwrap()
    [sent] = [str(request.body) for request in server.requests]
    assert "A drawing" in sent and "#/b" in sent and "Unsigned." not in sent


@pytest.mark.parametrize("complaint", ["invalid message format", "No."])
async def test_a_refused_attachment_fails_its_own_turn_alone(api, complaint):
    def no_pdf(body):
        assert not holds(body, PDF), complaint

    with serving(api, api.says("ok"), rule=no_pdf) as server:
        runner = runner_for(api.model(server))
        (await runner.run(Message.user("See", PNG))).unwrap()
        assert (await runner.run(Message.user("Read", PDF))).failure().status == 400
        assert (await runner.run("Never mind")).unwrap().text == "ok"
    last = server.requests[-1].body
    assert holds(last, PNG) and "cannot open" in str(last)


async def test_a_refused_picture_from_a_tool_becomes_a_note(api):
    def weather(city: str) -> Media:
        """A map."""
        return PNG

    def blind(body):
        assert not holds(body, PNG), "This model has no image input."

    with serving(api, api.calls("Hm.", "Rome"), api.says("ok"), rule=blind) as server:
        assert (await runner_for(api.model(server), tools=[weather]).run("hi")).unwrap().text
    last = str(server.requests[-1].body)
    assert "cannot open" in last and api.signature in last


# Thinking


async def test_a_signature_that_is_refused_is_left_out(api):
    def stale(body):
        assert api.signature not in str(body), "The block is bound to a different conversation."

    with serving(api, api.calls("Hm.", "Rome"), api.says("ok"), rule=stale) as server:
        runner = runner_for(api.model(server), tools=[weather])
        assert [(await runner.run(text)).unwrap().text for text in "ab"] == ["ok", "ok"]


@pytest.mark.parametrize("point", ["run", "model"])
async def test_redacted_thinking_is_neither_stored_nor_sent_back(api, point):
    with serving(api, api.calls(f"Mail {ADDRESS}.", "Rome"), api.says("ok")) as server:
        hooks, model = Hooks(**{point: [redact()]}), api.model(server)
        runner = OneUser(
            Agent("a", model=model, tools=[weather], settings=api.own_setting), hooks=hooks
        )
        (await runner.run("hi")).unwrap()
    _, sent = server.requests
    assert ADDRESS.encode() not in b"".join(map(codec.dumps, await history(runner)))
    sent = str(sent.body)  # A `run` layer lets the turn's own calls see the original.
    assert "Mail" not in sent or (point == "run" and f"Mail {ADDRESS}." in sent)


async def test_masked_thinking_goes_back_as_it_was_signed_or_not_at_all(api):
    thought = "Mail [EMAIL_1]."
    with serving(api, api.calls(thought, "Rome"), api.says("ok")) as server:
        runner = OneUser(Agent("a", model=api.model(server), tools=[weather], hooks=mask()))
        (await runner.run(f"I am {ADDRESS}")).unwrap()
    _, sent = [str(request.body) for request in server.requests]
    assert ADDRESS not in sent and "I am [EMAIL_1]" in sent
    assert thought in sent or "Mail" not in sent


@pytest.mark.parametrize("api", [Claude, Responses, OpenAI])
async def test_thinking_that_was_edited_under_its_signature_is_not_sent_back(api):
    def reword(ctx, response):
        parts = [
            evolve(part, text="Other.") if isinstance(part, Thought) else part
            for part in response.message.parts
        ]
        return evolve(response, message=Message.model(*parts))

    with serving(api, api.calls("Hm.", "Rome"), api.says("ok")) as server:
        runner = runner_for(api.model(server), tools=[weather], model=[after(reword)])
        (await runner.run("hi")).unwrap()
    _, sent = server.requests
    assert api.signature not in str(sent.body)


# Typed output


class Order(BaseModel):
    name: str = Field(max_length=9)
    seats: int = 1


class Tree(BaseModel):
    twigs: list["Tree"] = Field(description="Its parts.")


def fitting(api, value):
    """A server's reply that has the value, in a field if the schema that it is sent has one."""

    def reply(request):
        schema = api.schema(request.body) or {}
        assert api is Google or schema.get("type", "object") == "object"
        text = json.dumps({"value": value} if "value" in schema.get("properties", ()) else value)
        if request.body.get("stream") or "stream" in request.path:
            return Reply(events=api.stream(text[:1], text[1:]))
        return Reply(api.says(text))

    return reply


@pytest.mark.parametrize(
    ("kind", "value", "output"),
    [
        (Order, {"name": "a", "seats": 2}, Order(name="a", seats=2)),
        (list[Order], [{"name": "é"}], [Order(name="é")]),
        (Tree, {"twigs": [{"twigs": []}]}, Tree(twigs=[Tree(twigs=[])])),
        (dict[str, int], {"value": 1}, {"value": 1}),
        (tuple[int, str], [1, "a"], (1, "a")),
        (int | None, 12, 12),
    ],
)
async def test_typed_output_comes_back_as_declared(api, kind, value, output):
    with Loopback(fitting(api, value)) as server:
        runner = Runner(Agent("a", model=api.model(server), output_type=kind))
        assert (await runner.run("hi")).unwrap().output == output
        chunks, result = await drain(runner.stream("hi"))
    assert (result.unwrap().output, json.loads("".join(chunks))) == (output, value)
    assert len(chunks) == 2 or kind is not Order


async def test_json_in_a_fence_is_a_value_and_streams_as_one(api):
    with Loopback(Reply(events=api.stream("Here:\n```js", 'on\n{"name": "a"}\n```'))) as server:
        runner = Runner(Agent("a", model=api.model(server), output_type=Order))
        chunks, result = await drain(runner.stream("hi"))
    assert (chunks, result.unwrap().output) == (['{"name": "a"}'], Order(name="a"))


@pytest.mark.parametrize(("api", "name"), [(OpenAI, "qwen3"), (Google, "gemini-2.5-flash")])
async def test_where_a_schema_would_stop_tools_it_is_enforced_only_on_prose(api, name):
    def not_both(body):
        assert not (body.get("tools") and api.schema(body))

    value = api.says('{"name": "a"}')
    for answers in ([value], [api.says("It is a."), value]):
        with serving(api, api.calls("Hm.", "Rome"), *answers, rule=not_both) as server:
            agent = Agent("a", model=api.model(server, name), tools=[weather], output_type=Order)
            reply = (await Runner(agent).run("hi")).unwrap()
        assert (reply.output, reply.usage.input_tokens) == (Order(name="a"), 3 + 3 * len(answers))
        assert "seats" in str(server.requests[0].body)
        assert bool(api.schema(server.requests[-1].body)) == (len(answers) == 2)


async def test_a_server_that_takes_no_schema_is_asked_in_words_from_then_on(api):
    def no_schema(body):
        assert not api.schema(body), "This response_format type is unavailable now"

    with serving(api, api.says('[{"name": "a"}]'), rule=no_schema) as server:
        runner = Runner(Agent("a", model=api.model(server), output_type=list[Order]))
        for _ in range(2):
            assert (await runner.run("hi")).unwrap().output == [Order(name="a")]
    assert len(server.requests) == 3 and "seats" in str(server.requests[-1].body)


# Settings and keys


@pytest.mark.parametrize("name", ["maxOutputTokens", "max_completion_tokens", "max_new_tokens"])
async def test_the_cap_holds_under_any_name(api, name):
    request = evolve(REQUEST, settings={name: 4321, "topP": 0.125})
    _, _, [sent] = await ask(api, Reply(api.says("a")), request=request)
    assert str(sent.body).count("4321") == 1 and "0.125" in str(sent.body)


async def test_a_misspelt_setting_is_refused(api):
    request = evolve(REQUEST, settings={"temprature": 1})
    failure, _, sent = await ask(api, Reply(api.says("a")), request=request)
    assert "'temprature'" in failure.message and "'temperature'" in failure.message
    assert not sent and not failure.retryable


async def test_a_frameworks_own_settings_do_not_stop_a_stand_in(api):
    ctx = context()
    ctx.site.host = object()
    request = evolve(REQUEST, settings={"ls_format": "a", "temperature": 0.125})
    with serving(api, api.says("ok")) as server:
        (await api.model(server)(ctx, request)).unwrap()
    assert "0.125" in str(server.requests[0].body)


async def test_no_setting_replaces_the_history_that_layers_saw(api):
    other = [{"role": "user", "content": "unseen"}]
    field = "input" if api is Responses else "messages"
    request = evolve(REQUEST, settings={"extra_body": {field: other}})
    _, _, [sent] = await ask(api, Reply(api.says("a")), request=request)
    assert "unseen" not in str(sent.body)


async def test_the_environments_key_goes_only_to_the_environments_address(api, monkeypatch):
    key, url = api.variables
    monkeypatch.setenv(key, f"{KEY}\n")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_CUSTOM_HEADERS", f"X-Gate: {KEY}\nAuthorization: {KEY}")
    with Loopback(Reply(api.says("a"))) as own, Loopback(refusal("Who?", 401)) as other:
        for _ in ("with no address in the environment", "with another"):
            failure = (await api.model(other, api_key=None)(context(), REQUEST)).failure()
            assert "api_key" in failure.message and key in failure.message
            monkeypatch.setenv(url, f"{own.url}{api.path}/")
        await api.model(other, api_key="given-key")(context(), REQUEST)
        for prefix in ("OPENAI", "ANTHROPIC"):
            monkeypatch.delenv(f"{prefix}_CUSTOM_HEADERS")
        for options in ({}, {"base_url": None}):
            (await api.model(own, api_key=None, **options)(context(), REQUEST)).unwrap()
    assert all(KEY not in str(sent.headers) for sent in other.requests)
    assert "given-key" in str(other.requests[-1].headers)
    assert [KEY in str(sent.headers) for sent in own.requests] == [True, True]
