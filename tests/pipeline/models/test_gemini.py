from base64 import b64encode, urlsafe_b64decode

import pydantic
import pytest
from attrs import evolve
from google import genai
from google.oauth2.credentials import Credentials

from middlewares import redact
from pipeline import (
    Agent,
    Media,
    Message,
    ModelRequest,
    Opaque,
    Runner,
    Thought,
    ToolCall,
    ToolResult,
    codec,
    tool,
)
from pipeline.formats.history import NUDGE
from pipeline.models import Gemini
from pipeline.testing import context
from tests.helpers import ADDRESS, REQUEST, runner_for
from tests.loopback import Loopback, Reply
from tests.pipeline.models.wire import KEY, Google, ask, weather

OK = Reply(Google.says("ok"))
SIGNATURE, SKIP = b"\xfb\xff signed", b"skip_thought_signature_validator"
CALL = {"functionCall": {"name": "weather", "args": {"city": "Paris"}}}
SIGNED = {**CALL, "thoughtSignature": b64encode(SIGNATURE).decode()}


def signatures(content):
    return [urlsafe_b64decode(part.get("thoughtSignature", "")) for part in content["parts"]]


async def test_a_bare_request_has_no_defaults():
    _, _, [sent] = await ask(Google, OK)
    assert sent.path == "/v1beta/models/m:generateContent"
    assert sent.headers["x-goog-api-key"] == KEY
    assert {name for name, value in sent.body.items() if value} == {"contents"}


async def test_settings_and_the_schema_reach_the_config():
    class City(pydantic.BaseModel):
        name: str

    settings = {"temperature": 0.5, "max_tokens": 9}
    with Loopback(Reply(Google.says('{"name": "Rome"}'))) as server:
        model = Google.model(server)
        agent = Agent("a", model=model, instructions="Be.", output_type=City, settings=settings)
        assert (await Runner(agent).run("hi")).unwrap().output == City(name="Rome")
    config = server.requests[0].body["generationConfig"]
    assert config.pop("responseJsonSchema")["required"] == ["name"]
    assert config == {
        "temperature": 0.5,
        "maxOutputTokens": 9,
        "responseMimeType": "application/json",
    }
    assert server.requests[0].body["systemInstruction"]["parts"] == [{"text": "Be."}]


@pytest.mark.parametrize("settings", [{"temperature": "hot"}, {"audio_timestamp": True}])
async def test_a_bad_setting_is_named(settings):
    failure, _, sent = await ask(Google, OK, request=evolve(REQUEST, settings=settings))
    assert next(iter(settings)) in failure.message
    assert not failure.retryable and not sent


async def test_parallel_calls_go_back_signed_and_are_answered_together():
    with Loopback(Reply(Google.says(SIGNED, CALL)), OK) as server:
        (await runner_for(Google.model(server), tools=[weather]).run("hi")).unwrap()
    _, calls, answers = server.requests[1].body["contents"]
    assert signatures(calls) == [SIGNATURE, b""]
    ids = [part["functionCall"]["id"] for part in calls["parts"]]
    assert len(set(ids)) == 2
    assert [part["functionResponse"] for part in answers["parts"]] == [
        {"id": id, "name": "weather", "response": {"output": "warm"}} for id in ids
    ]


async def test_another_providers_history_is_made_acceptable():
    other = {"other": {"a": 1}}
    messages = [
        Message.model(Thought("hm", other), "", ToolCall("f", id="1"), ToolCall("f", id="2")),
        Message.tool(*[ToolResult(1, name="f", call_id=id) for id in "12"]),
        Message.model(Opaque(other)),
        Message.model("Over to you."),
    ]
    _, _, [sent] = await ask(Google, OK, request=ModelRequest(messages))
    first, calls, _, _, last = sent.body["contents"]
    assert first == last == {"role": "user", "parts": [{"text": NUDGE}]}
    assert signatures(calls) == [SKIP, b""]


async def test_refused_signatures_are_dropped_once():
    refusal = Reply({"error": {"code": 400, "message": "Corrupted thought signature."}}, 400)
    with Loopback(Reply(Google.says(SIGNED)), refusal, OK) as server:
        assert (await runner_for(Google.model(server), tools=[weather]).run("hi")).unwrap().text
    tries = [signatures(sent.body["contents"][1]) for sent in server.requests[1:]]
    assert tries == [[SIGNATURE], [SKIP]]
    failure, _, sent = await ask(Google, refusal)
    assert (failure.status, len(sent)) == (400, 1)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_continued_answer_is_whole_and_counted(streamed):
    first = Google.says("a", finish="CONTINUATION")
    first["candidates"][0]["continuationToken"] = "YQ=="
    replies = [Reply(events=[it]) if streamed else Reply(it) for it in (first, Google.says("b"))]
    response, _, _ = await ask(Google, *replies)
    assert (response.text, response.finish_reason, response.usage.total_tokens) == (
        "ab",
        "stop",
        10,
    )


@pytest.mark.parametrize(("quota", "wait"), [("PerMinute", 1.5), ("PerDay", None)])
async def test_a_quota_says_when_to_retry(quota, wait):
    details = [
        {"@type": "a/google.rpc.QuotaFailure", "violations": [{"quotaId": f"Requests{quota}"}]},
        {"@type": "a/google.rpc.RetryInfo", "retryDelay": "1.5s"},
    ]
    failure, _, _ = await ask(Google, Reply({"error": {"code": 429, "details": details}}, 429))
    assert (failure.retryable, failure.retry_after) == (bool(wait), wait)


async def test_the_key_may_come_from_the_environment(monkeypatch):
    failure, _, _ = await ask(Google, OK, api_key=None)
    assert "GEMINI_API_KEY" in failure.message and not failure.retryable
    monkeypatch.setenv("GEMINI_API_KEY", f"{KEY}\n")
    with Loopback(Reply({"error": {"message": KEY}}, 403)) as server:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
        failure = (await Google.model(server, api_key=None)(context(), REQUEST)).failure()
    [sent] = server.requests
    assert sent.headers["x-goog-api-key"] == KEY and KEY not in failure.message


async def test_vertex():
    cloud = {"project": "p", "location": "l", "credentials": Credentials("dummy-token")}
    response, _, [sent] = await ask(Google, OK, api_key=None, **cloud)
    assert sent.path == "/v1beta1/projects/p/locations/l/publishers/google/models/m:generateContent"
    assert (sent.headers["authorization"], response.text) == ("Bearer dummy-token", "ok")


async def test_the_users_own_client():
    with Loopback(OK, Reply({"error": {"message": KEY}}, 403)) as server:
        client = genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": server.url})
        async with client.aio:
            model = Gemini("m", client=client)
            assert (await model(context(), REQUEST)).unwrap().text == "ok"
            assert KEY not in (await model(context(), REQUEST)).failure().message
    with pytest.raises(ValueError, match="client"):
        Gemini("m", client=client, api_key=KEY)
    with pytest.raises(TypeError, match="Client, not AsyncClient"):
        Gemini("m", client=client.aio)


async def test_default_credentials_and_keys_go_to_no_other_address(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    failure, _, sent = await ask(Google, OK, api_key=None, vertexai=True)
    assert "credentials" in failure.message and not sent
    with Loopback(OK) as own, Loopback(OK) as other:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", own.url)
        request = evolve(REQUEST, settings={"http_options": {"base_url": other.url}})
        failure = (await Google.model(own, api_key=None)(context(), request)).failure()
    assert "api_key" in failure.message and not other.requests


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_continuation_that_fails_or_is_off(streamed):
    first = Google.says("a", finish="CONTINUATION")
    first["candidates"][0]["continuationToken"] = "YQ=="
    reply = Reply(events=[first]) if streamed else Reply(first)
    failure, _, _ = await ask(Google, reply, Reply({"error": {"code": 503}}, 503))
    assert (failure.status, failure.usage.total_tokens) == (503, 5)
    request = evolve(REQUEST, settings={"automatic_continuation": False})
    response, _, [_] = await ask(Google, reply, request=request)
    assert response.finish_reason == "CONTINUATION"


@pytest.mark.parametrize(
    ("options", "settings", "sent"),
    [
        ({"name": "gemini-3.5-flash"}, {}, True),
        ({"name": "gemini-flash-latest"}, {"tool_config": {"function_calling_config": {}}}, True),
        ({}, {"toolConfig": {"includeServerSideToolInvocations": False}}, False),
        ({"name": "models/gemini-2.5-flash"}, {}, None),
        ({"vertexai": True}, {}, None),
    ],
)
async def test_its_own_tools_beside_a_function(options, settings, sent):
    request = evolve(
        REQUEST, tools=[tool(weather)], provider_tools=[Google.own_tool], settings=settings
    )
    _, _, [got] = await ask(Google, OK, request=request, **options)
    assert got.body.get("toolConfig", {}).get("includeServerSideToolInvocations") is sent


async def test_an_answer_of_code_alone_is_kept_but_one_of_unknown_parts_is_empty():
    code = {"executableCode": {"code": "1", "language": "PYTHON"}}
    response, _, _ = await ask(Google, Reply(Google.says(code, {"codeExecutionResult": {}})))
    assert [type(part) for part in response.message.parts] == [Opaque, Opaque]
    assert "empty" in (await ask(Google, Reply(Google.says({"hologram": 1}))))[0].message


async def test_used_up_credit_is_not_retried():
    error = {"code": 429, "message": "Your prepayment credits are depleted."}
    assert not (await ask(Google, Reply({"error": error}, 429)))[0].retryable


@pytest.mark.parametrize(
    ("name", "nested"), [("gemini-3.5-flash", True), ("gemini-2.5-pro", False)]
)
async def test_where_a_tools_picture_goes(name, nested):
    result = ToolResult("A map.", name="f", media=Media("image/png", b"abc", name="map"))
    request = ModelRequest([Message.model(ToolCall("f")), Message.tool(result)])
    _, _, [sent] = await ask(Google, OK, request=request, name=name)
    last, picture = (
        sent.body["contents"][-1]["parts"][-1],
        {"mime_type": "image/png", "data": "YWJj"},
    )
    if nested:
        assert last["functionResponse"]["parts"] == [{"inline_data": picture}]
    else:
        assert last["inlineData"] == picture | {"display_name": "map"}


async def test_a_redacted_value_survives_in_no_source_or_code_result():
    body = Google.says({"codeExecutionResult": {"output": ADDRESS}}, f"Mail {ADDRESS}")
    supports = [{"segment": {"text": f"Mail {ADDRESS}"}}]
    body["candidates"][0]["groundingMetadata"] = {"groundingSupports": supports}
    with Loopback(Reply(body)) as server:
        runner = runner_for(Google.model(server), model=[redact()])
        replies = [(await runner.run("hi")).unwrap() for _ in range(2)]
    assert b"bob" not in codec.dumps(replies[0].message) and "bob" not in str(server.requests)
