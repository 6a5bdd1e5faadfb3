import re
from itertools import pairwise

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from pipeline import (
    Blocked,
    Media,
    Message,
    ModelRequest,
    Opaque,
    Thought,
    ToolCall,
    ToolResult,
    tool,
)
from pipeline.formats.chat import Answer
from pipeline.formats.history import NUDGE
from pipeline.testing import context
from tests.helpers import ADDRESS, REQUEST, runner_for
from tests.loopback import Loopback, Reply
from tests.pipeline.models.wire import KEY, OpenAI, ask, refusal, serving, weather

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


async def test_errors_inside_a_stream_or_behind_a_router():
    too_long = {"error": {"code": "context_length_exceeded", "message": "Too long."}}
    assert not (await ask(OpenAI, Reply(events=[too_long])))[0].retryable
    routed = {"error": {"message": "Provider returned error", "metadata": {"raw": "Bad seat."}}}
    assert "Bad seat." in (await ask(OpenAI, Reply(routed, 400)))[0].message
    assert (
        type((await ask(OpenAI, Reply({"error": {"code": "invalid_prompt"}}, 400)))[0]) is Blocked
    )
    moved = refusal("Function tools with reasoning are not supported. Please use /v1/responses.")
    assert "OpenAIResponses('m')" in (await ask(OpenAI, moved))[0].message


async def test_an_address_may_have_a_query():
    with Loopback(OK) as server:
        model = OpenAI.model(server, base_url=f"{server.url}/openai/deployments/d?api-version=2025")
        (await model(context(), REQUEST)).unwrap()
    [sent] = server.requests
    assert sent.path == "/openai/deployments/d/chat/completions?api-version=2025"
    assert sent.headers["api-key"] == KEY


@pytest.mark.parametrize(
    ("name", "field"),
    [("llama3", "max_tokens"), ("gpt-oss", "max_tokens"), ("gpt-5", "max_completion_tokens")],
)
async def test_the_cap_goes_under_the_name_that_the_server_reads(name, field):
    request = evolve(REQUEST, settings={"max_output_tokens": 9})
    _, _, [sent] = await ask(OpenAI, OK, request=request, name=name)
    assert {key: value for key, value in sent.body.items() if "tokens" in key} == {field: 9}


async def test_a_cap_that_is_too_high_is_not_moved_to_a_field_that_is_ignored():
    request = evolve(REQUEST, settings={"max_tokens": 9})
    too_high = refusal("Invalid max_tokens value, the valid range of max_tokens is [1, 8]")
    assert (await ask(OpenAI, too_high, OK, request=request))[0].status == 400


def calls_in(body):
    return [message for message in body["messages"] if "tool_calls" in message]


def mistral(body):
    ids = [call["id"] for message in calls_in(body) for call in message["tool_calls"]]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids), "Tool call id must be a-z, A-Z"
    roles = " ".join(message["role"] for message in body["messages"])
    assert "tool user" not in roles, "Unexpected role 'user' after role 'tool'"


def deepseek(body):
    assert all("reasoning_content" in each for each in calls_in(body)), "Missing reasoning_content"


def azure(body):
    assert "max_tokens" not in body, "Unsupported parameter: 'max_tokens'"
    assert body["max_completion_tokens"] == 9


def gemini(body):
    signed = ["extra_content" in each["tool_calls"][0] for each in calls_in(body)]
    assert all(signed), "Function call is missing a thought_signature"


@pytest.mark.parametrize(
    ("name", "rule", "refusals"),
    [
        ("m", mistral, 2),
        ("mistral-large-latest", mistral, 0),
        ("m", deepseek, 1),
        ("deepseek-reasoner", deepseek, 0),
        ("m", azure, 1),
        ("m", gemini, 1),
    ],
)
async def test_what_a_server_insists_on_is_learnt_once(name, rule, refusals):
    messages = [
        Message.user("hi"),
        Message.model(ToolCall("f", id="toolu_1")),
        Message.tool(ToolResult(1, call_id="toolu_1")),
        Message.user("And?"),
    ]
    request = ModelRequest(messages, settings={"max_tokens": 9})
    with serving(OpenAI, OpenAI.says("ok"), rule=rule) as server:
        model = OpenAI.model(server, name)
        assert [(await model(context(), request)).unwrap().text for _ in "ab"] == ["ok", "ok"]
    assert len(server.requests) == 2 + refusals


async def test_a_server_gets_its_own_ids_back_even_if_it_repeats_them():
    asks = Reply(OpenAI.says(tool_calls=[call('{"city": "A"}', "weather", id="call_0")]))
    with Loopback(asks, asks, OK) as server:
        (await runner_for(OpenAI.model(server), tools=[weather]).run("hi")).unwrap()
    asked = calls_in(server.requests[-1].body)
    assert [message["tool_calls"][0]["id"] for message in asked] == ["call_0", "call_0"]


async def test_reasoning_details_are_merged_and_an_edit_leaves_no_copy():
    text = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "abc"}
    fragments = [
        text | {"text": "Two ", "signature": ""},
        text | {"text": "cities."},
        text | {"signature": "signed"},
        *(sealed, sealed),
    ]
    events = [OpenAI.chunk(reasoning_details=[fragment]) for fragment in fragments]
    response, _, _ = await ask(OpenAI, Reply(events=[*events, OpenAI.last("ok")]))
    _, _, [sent] = await ask(OpenAI, OK, request=ModelRequest([response.message]))
    whole = text | {"text": "Two cities.", "signature": "signed"}
    assert sent.body["messages"][0]["reasoning_details"] == [whole, sealed, sealed]

    reply = Reply(OpenAI.says(ADDRESS, reasoning_details=[text | {"text": ADDRESS}]))
    thought, _ = (await ask(OpenAI, reply))[0].map_text(lambda text: "Gone.").message.parts
    assert not thought.provider


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ('\n<think>Two, then.</think>\n\n{"count": 2}', [Thought("Two, then."), '{"count": 2}']),
        ("<think>\n\n</think>\n\nYes <think>.", ["Yes <think>."]),
        ("<thought>a < b</thought>No.", [Thought("a < b"), "No."]),
        ("<think>Cut off</thi", [Thought("Cut off</thi")]),
        (" <thin ice> </think>", [" <thin ice> </think>"]),
        ("<th", ["<th"]),
    ],
)
@given(cuts=st.sets(st.integers(1, 45)))
def test_a_thought_between_tags_is_no_text_however_it_is_cut(written, parts, cuts):
    answer, edges = Answer("server"), [0, *sorted(cuts), 99]
    shown = [answer.add(OpenAI.chunk(written[a:b])) for a, b in pairwise(edges)]
    answer.add(OpenAI.last())
    message = answer.response(streamed=True).message
    assert list(message.parts) == parts and message.text.startswith("".join(shown))


async def test_running_into_the_models_own_limit_is_a_cut():
    assert (await ask(OpenAI, Reply(OpenAI.says("a", "model_length"))))[0].finish_reason == "length"


class Place(BaseModel):
    city: str
    near: list["Place"] = []


class Trip(BaseModel):
    to: Place


async def test_a_tools_arguments_keep_their_types_without_references():
    def plan(trip: Trip):
        """Plan."""

    _, _, [sent] = await ask(OpenAI, OK, request=evolve(REQUEST, tools=[tool(plan)]))
    schema = sent.body["tools"][0]["function"]["parameters"]
    place = schema["properties"]["trip"]["properties"]["to"]
    assert place["properties"]["city"] == {"type": "string"}
    assert place["properties"]["near"]["items"] == {"type": "object", "$ref": "#/$defs/Place"}
    assert "Place" in schema["$defs"]
