from attrs import evolve

from pipeline import Blocked, Message, ModelRequest, Opaque, Usage, tool
from pipeline.testing import context
from tests.helpers import ADDRESS, REQUEST
from tests.loopback import Loopback, Reply
from tests.pipeline.models.wire import KEY, Claude, ask, refusal, weather

OK = Reply(Claude.says("ok"))
CACHE = {"type": "ephemeral"}
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "a"}}


async def test_a_request_on_the_wire():
    settings = {"tool_choice": "required", "extra_headers": {"anthropic-beta": "b"}}
    request = ModelRequest("hi", "Be.", [tool(weather)], settings=settings | Claude.own_setting)
    _, _, [sent] = await ask(Claude, OK, request=request)
    assert (sent.path, sent.headers["anthropic-beta"]) == ("/v1/messages", "b")
    assert KEY in str(sent.headers) and sent.headers["anthropic-version"]
    assert sent.body.pop("tools")[0]["input_schema"]["required"] == ["city"]
    assert sent.body == {
        "model": "m",
        "system": "Be.",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
        "max_tokens": 16_384 + 1024,
        "cache_control": CACHE,
        "tool_choice": {"type": "any"},
        **Claude.own_setting,
    }


async def test_long_instructions_are_cached_apart_unless_caching_is_off():
    request = evolve(REQUEST, instructions="Be. " * 999)
    _, _, [sent] = await ask(Claude, OK, request=request)
    assert sent.body["system"][0]["cache_control"] == sent.body["cache_control"] == CACHE
    _, _, [sent] = await ask(Claude, OK, request=evolve(request, settings={"cache_control": None}))
    assert "cache_control" not in str(sent.body)
    _, _, sent = await ask(Claude, refusal("cache_control: Extra inputs are not permitted"), OK)
    assert ["cache_control" in each.body for each in sent] == [True, False]


async def test_a_paused_turn_goes_on():
    paused = Reply(Claude.says("Looking. ", SEARCH, finish="pause_turn"))
    response, _, [_, second] = await ask(Claude, paused, OK)
    assert (response.text, response.usage) == ("Looking. ok", Usage(6, 4))
    assert second.body["messages"][-1]["content"][-1] == SEARCH
    assert (response.finish_reason, response.message.tool_calls) == ("stop", ())


async def test_a_call_that_was_cut_off_does_not_run():
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    response, _, _ = await ask(Claude, Reply(Claude.says(call, finish="max_tokens")))
    assert response.message.tool_calls[0].malformed is not None


async def test_every_kind_of_block_goes_back_unchanged():
    cited = {"type": "text", "text": "a", "citations": [{"cited_text": "b"}]}
    hidden = {"type": "redacted_thinking", "data": "c"}
    blocks = [hidden, {"type": "thinking", "thinking": "", "signature": "d"}, SEARCH, cited]
    response, _, _ = await ask(Claude, Reply(Claude.says(*blocks)))
    _, _, [sent] = await ask(Claude, OK, request=ModelRequest([response.message]))
    assert sent.body["messages"][1]["content"] == blocks


async def test_an_edit_leaves_no_copy_in_a_citation_or_a_search():
    *start, end = Claude.stream(f"Mail {ADDRESS}")
    citation = {"type": "citations_delta", "citation": {"cited_text": ADDRESS}}
    events = [
        *start,
        {"type": "content_block_delta", "index": 0, "delta": citation},
        {"type": "content_block_start", "index": 1, "content_block": SEARCH | {"input": ADDRESS}},
        end,
    ]
    response, _, _ = await ask(Claude, Reply(events=events))
    text, search = response.message.parts
    assert ADDRESS in str(text.provider) and isinstance(search, Opaque)
    [edited] = response.map_text(lambda text: "Mail").message.parts
    assert ADDRESS not in str(edited.provider)


async def test_a_filtered_output_is_a_block():
    failure, _, _ = await ask(Claude, refusal("Output blocked by content filtering policy"))
    assert type(failure) is Blocked


async def test_a_token_from_the_environment(monkeypatch):
    with Loopback(OK) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
        model = Claude.model(server, api_key=None, base_url=None)
        (await model(context(), ModelRequest([Message.user("hi")]))).unwrap()
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
