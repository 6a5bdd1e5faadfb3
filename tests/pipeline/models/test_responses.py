from attrs import evolve

from pipeline import Blocked, Media, Message, ModelRequest, ToolResult, Usage, tool
from tests.helpers import REQUEST
from tests.loopback import Reply
from tests.pipeline.models.wire import Responses, ask, refusal, weather

OK = Reply(Responses.says("ok"))
REASONING = Responses.calls("Hm.")["output"][0]


async def sent_back(*messages):
    return (await ask(Responses, OK, request=ModelRequest(messages)))[2][0].body["input"]


async def test_a_request_on_the_wire():
    settings = {"max_tokens": 99, "text": {"verbosity": "low"}, "include": ["a"]}
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    request = ModelRequest("hi", "Be.", [tool(weather)], schema, settings=settings)
    _, _, [sent] = await ask(Responses, OK, request=request)
    [declared], wanted = sent.body.pop("tools"), sent.body["text"].pop("format")
    assert (sent.path, declared["name"], declared["strict"]) == ("/v1/responses", "weather", False)
    assert (wanted["strict"], wanted["schema"]["required"]) == (True, ["a"])
    assert sent.body == {
        "model": "m",
        "instructions": "Be.",
        "input": [{"role": "user", "content": "hi"}],
        "store": False,
        "include": ["a", "reasoning.encrypted_content"],
        "max_output_tokens": 99,
        "text": {"verbosity": "low"},
    }


async def test_a_model_that_does_not_reason():
    _, _, sent = await ask(Responses, refusal("Encrypted content is not supported."), OK)
    assert sent[1].body["include"] == []


async def test_usage_with_the_cache():
    body = Responses.says("a")
    body["usage"]["input_tokens_details"] = {"cached_tokens": 2, "cache_write_tokens": 1}
    assert (await ask(Responses, Reply(body)))[0].usage == Usage(3, 2, 2, 1)


async def test_refusals_and_failures():
    refused = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    assert type((await ask(Responses, Reply(Responses.says(refused))))[0]) is Blocked
    for code, retryable in [("server_error", True), ("context_length_exceeded", False)]:
        failed = Responses.says() | {"status": "failed", "error": {"code": code, "message": "So."}}
        for reply in (Reply(failed), Reply(events=Responses.streamed(failed))):
            failure, _, _ = await ask(Responses, reply)
            assert (failure.retryable, failure.usage) == (retryable, Usage(3, 2))


async def test_a_call_that_was_cut_off_does_not_run():
    call = {"type": "function_call", "name": "weather", "call_id": "1", "arguments": ""}
    response, _, _ = await ask(Responses, Reply(Responses.says(call, finish=Responses.cut)))
    assert response.message.tool_calls[0].malformed is not None


async def test_a_custom_tool_takes_text_and_is_answered_in_kind():
    call = {"type": "custom_tool_call", "name": "sql", "call_id": "1", "input": "SELECT 1"}
    response, _, _ = await ask(Responses, Reply(Responses.says(call)))
    assert response.message.tool_calls[0].args == {"input": "SELECT 1"}
    items = await sent_back(response.message, Message.tool(ToolResult("1", call_id="1")))
    assert items == [call, {"type": "custom_tool_call_output", "call_id": "1", "output": "1"}]


async def test_citations_go_with_the_text_that_they_point_into():
    body, note = Responses.says(REASONING, "See the map."), {"start_index": 8, "end_index": 11}
    body["output"][1]["content"][0]["annotations"] = [note]
    body["output"][1]["phase"] = "final_answer"
    message = (await ask(Responses, Reply(body)))[0].message
    assert (await sent_back(message))[1] == body["output"][1] | {"status": "completed"}
    assert "start_index" not in str(await sent_back(message.with_text("Do see the map.")))
    assert "start_index" not in str(message.with_text("The map.").parts[1].provider)


async def test_reasoning_that_only_the_provider_could_look_up_is_not_sent():
    stored = REASONING | {"encrypted_content": None}
    message = (await ask(Responses, Reply(Responses.says(stored, "a"))))[0].message
    assert (await sent_back(message))[0] == {"role": "assistant", "content": "a"}


async def test_a_picture_that_it_draws_is_media():
    drawn = {"type": "image_generation_call", "result": "YWJj", "output_format": "webp"}
    request = evolve(REQUEST, provider_tools=[{"type": "image_generation"}])
    response, _, _ = await ask(Responses, Reply(Responses.says(drawn)), request=request)
    assert response.message.parts == (Media("image/webp", b"abc"),)
