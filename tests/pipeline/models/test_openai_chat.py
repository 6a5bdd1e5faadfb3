import pytest
from attrs import evolve

from pipeline import Blocked, Media, Message, ModelRequest, Opaque, Thought, ToolCall, ToolResult
from pipeline.formats.history import NUDGE
from tests.helpers import REQUEST, runner_for
from tests.loopback import Loopback, Reply
from tests.pipeline.models.wire import KEY, OpenAI, ask, weather

OK = Reply(OpenAI.says("ok"))


def call(arguments, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


async def test_a_request_on_the_wire():
    settings = {"seed": 1, "max_output_tokens": 9, "thinking_config": {}}
    settings |= {"extra_body": {"top_k": 2}, "extra_headers": {"x-a": "b"}}
    request = ModelRequest([Message.user("hi")], "Be.", (), {"type": "object"}, settings=settings)
    _, _, [sent] = await ask(OpenAI, Reply(events=[OpenAI.last("ok")]), request=request)
    assert (sent.path, sent.headers["content-type"]) == ("/v1/chat/completions", "application/json")
    assert (sent.headers["authorization"], sent.headers["x-a"]) == (f"Bearer {KEY}", "b")
    wanted = sent.body.pop("response_format")["json_schema"]
    assert (wanted["schema"], wanted["strict"]) == ({"type": "object"}, False)
    assert sent.body == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be."}, {"role": "user", "content": "hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "seed": 1,
        "max_tokens": 9,
        "top_k": 2,
    }


async def test_a_bad_setting_is_named():
    failure, _, sent = await ask(OpenAI, OK, request=evolve(REQUEST, settings={"extra_body": "a"}))
    assert "extra_body" in failure.message and not failure.retryable and not sent


async def test_a_local_server_needs_no_key():
    assert (await ask(OpenAI, OK, api_key=None))[0].text == "ok"


async def test_a_tool_round_echoes_what_the_server_needs():
    signed = {"extra_content": {"google": {"thought_signature": "abc"}}}
    calls = [call('{"city": "A"}', "weather", id="", **signed), call('{"ci', "weather", id="")]
    with Loopback(Reply(OpenAI.says(tool_calls=calls, reasoning_content="hm")), OK) as server:
        (await runner_for(OpenAI.model(server), tools=[weather]).run("hi")).unwrap()
    _, asked, *answers = server.requests[1].body["messages"]
    good, bad = asked["tool_calls"]
    assert (asked["reasoning_content"], good["extra_content"]) == ("hm", signed["extra_content"])
    assert bad["function"]["arguments"] == "{}"
    assert [it["tool_call_id"] for it in answers] == [good["id"], bad["id"]]
    assert answers[0]["content"] == "warm" and "error" in answers[1]["content"]


async def test_another_providers_history_is_made_acceptable():
    other, long = {"openai:elsewhere": {"field": "reasoning"}}, "x" * 50
    messages = [
        Message.model(Thought("hm", other), ToolCall("f", id=long, provider=other), ToolCall("f")),
        Message.tool(ToolResult({"a": 1}, call_id=long), ToolResult(None)),
        Message.model(Opaque(other)),
        Message.model("Over to you."),
    ]
    _, _, [sent] = await ask(OpenAI, OK, request=ModelRequest(messages))
    asked, *answers, _, last = sent.body["messages"]
    ids = [it["id"] for it in asked["tool_calls"]]
    assert ids == [it["tool_call_id"] for it in answers] and all(0 < len(id) <= 40 for id in ids)
    assert last == {"role": "user", "content": NUDGE}
    assert "reasoning" not in str(sent.body)


async def test_media():
    kinds = ["image/png", "audio/wav", "application/pdf", "text/csv", "video/mp4"]
    request = evolve(REQUEST, messages=[Message.user(*[Media(kind, b"a,b") for kind in kinds])])
    _, _, [sent] = await ask(OpenAI, OK, request=request)
    image, sound, pdf, table, video = sent.body["messages"][0]["content"]
    assert image["image_url"]["url"] == "data:image/png;base64,YSxi"
    assert sound["input_audio"] == {"data": "YSxi", "format": "wav"}
    assert pdf["file"]["file_data"].startswith("data:application/pdf")
    assert "a,b" in table["text"] and "cannot open" in video["text"]


@pytest.mark.parametrize(
    "fragments",
    [
        [call("", "f", index=0, id="1"), call("", "g", index=1), call('{"a":1}', index=0)],
        [call('{"a"', "f", index=0, id="1"), call(":1}", index=0), call("", "g", index=0, id="2")],
        [call('{"a"', "f", id="1"), call(":1}", "f", id="1"), call("{}", "g")],
        [call({"a": 1}, "f", index=0), {"index": 1, "id": "2"}, call(None, "g", index=1)],
    ],
    ids=["interleaved", "one index", "no index", "objects"],
)
async def test_streamed_calls_are_put_together(fragments):
    events = [
        *[OpenAI.chunk(tool_calls=[it]) for it in fragments],
        OpenAI.last(finish="tool_calls"),
    ]
    response, _, _ = await ask(OpenAI, Reply(events=events))
    assert [(it.name, it.args) for it in response.message.parts] == [("f", {"a": 1}), ("g", {})]
    assert response.finish_reason == "stop"


@pytest.mark.parametrize(
    ("arguments", "finish"),
    [("[1]", "stop"), ("null", "stop"), ("", "length"), ("[" * 9999, "")],
    ids=["list", "null", "cut off", "deep"],
)
async def test_arguments_that_are_no_object_are_malformed(arguments, finish):
    reply = Reply(OpenAI.says(finish=finish, tool_calls=[call(arguments, "f")]))
    assert (await ask(OpenAI, reply))[0].message.tool_calls[0].malformed == arguments


async def test_a_stream_may_end_with_its_usage_and_no_finish_reason():
    events = [OpenAI.chunk("a"), b": ping\n\n", {"choices": [], "usage": {"prompt_tokens": 1}}]
    response, _, _ = await ask(OpenAI, Reply(events=[*events, b"data: [DONE]\n\n"]))
    assert (response.text, response.finish_reason) == ("a", "stop")


async def test_refusals_are_blocks():
    for reply in (
        Reply(OpenAI.says(refusal="No.")),
        Reply({"error": {"code": "content_filter"}}, 400),
    ):
        assert type((await ask(OpenAI, reply))[0]) is Blocked


@pytest.mark.parametrize(
    "reply",
    [
        Reply({"error": {"code": "insufficient_quota", "message": "Pay."}}, 429),
        Reply({"error": {"code": 402, "message": "Pay."}}),
        Reply([{"error": {"code": 400, "message": "Pay."}}], 400),
        Reply({"error": "Pay."}, 404),
    ],
)
async def test_errors_that_no_retry_cures(reply):
    failure, _, _ = await ask(OpenAI, reply)
    assert "Pay." in failure.message and not failure.retryable
