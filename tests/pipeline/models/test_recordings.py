"""Real providers' recorded answers, replayed through the real SDKs."""

import json
import re
from base64 import urlsafe_b64decode

import pytest

from pipeline import Blocked, Message, ModelError, ModelRequest, ToolResult, Usage, codec
from tests.loopback import Reply, recorded
from tests.pipeline.models.wire import Claude, Google, OpenAI, Responses, ask

# What is not here is a whole answer in text.
FAILURES = {
    "anthropic/error_400": (400, False, None),
    "anthropic/error_529_overloaded": (529, True, None),
    "responses/error_400": (400, False, None),
    "responses/error_429_quota": (429, False, None),
    "gemini/error_400_api_key": (400, False, None),
    "gemini/error_404_model": (404, False, None),
    "gemini/error_429_retry_info": (429, True, 34.4),
    "gemini/malformed_function_call": (None, True, None),
    "gemini/max_tokens_empty": (None, False, None),
    "gemini/stream_error_midway": (499, True, None),
    "openai/error_404_model": (404, False, None),
    "openai/error_429": (429, True, None),
    "openai/stream_error_midway": (400, False, None),
}
BLOCKS = {
    "anthropic/refusal": "refusal",
    "anthropic/stream_refusal": "refusal",
    "gemini/prompt_blocked_model_armor": "MODEL_ARMOR",
    "gemini/safety_block": "SAFETY",
    "gemini/stream_prompt_blocked": "SAFETY",
    "gemini/stream_recitation": "RECITATION",
}
CALLS = {
    "anthropic/stream_tool_call": ["get_exchange_rate"],
    "anthropic/thinking_tool_call": ["get_user_country"],
    "anthropic/tool_calls_parallel": ["retrieve_entity_info"] * 4,
    "responses/reasoning_tool_call": ["update_plan"],
    "responses/stream_custom_tool": ["write_sql"],
    "responses/stream_reasoning_tool_call": ["final_result"],
    "gemini/stream_tool_call": ["get_user_country"],
    "gemini/tool_call_id_signature": ["lookup_refund_policy"],
    "gemini/tool_call_no_id_no_signature": ["get_capital"],
    "gemini/tool_calls_parallel": ["generate_topic"] * 3,
    "openai/llamacpp_stream_tool_call": ["get_weather"],
    "openai/llamacpp_truncated_arguments": ["get_weather"],
    "openai/reasoning_tool_calls": ["get_player_name", "roll_dice"],
    "openai/stream_tool_calls_parallel": ["get_country", "get_product_name"],
    "openai/tool_call_empty_finish_reason": ["get_weather"],
    "openai/tool_call_empty_id": ["get_current_time"],
    "openai/tool_calls_parallel": ["delete_file", "create_file"],
}
CUT_OFF = {
    "responses/stream_incomplete",
    "gemini/max_tokens_text",
    "openai/llamacpp_truncated_arguments",
}
CLAUDES_USAGE = {
    "anthropic/cache_control": Usage(3 + 1111 + 418, 33, 1111, 418),
    "anthropic/stream_tool_call": Usage(1591, 175),
    "anthropic/stream_thinking": Usage(43, 282),
}


def signatures(body):
    found = re.findall(r'"thought_?[sS]ignature": "([^"]+)"', json.dumps(body))
    return {urlsafe_b64decode(it) for it in found} - {b"skip_thought_signature_validator"}


@pytest.mark.parametrize(
    ("folder", "provider"),
    [("gemini", Google), ("openai", OpenAI), ("anthropic", Claude), ("responses", Responses)],
)
async def test_every_recording(shared, folder, provider):
    paths = sorted((shared / "recordings" / folder).glob("*.json"))
    assert paths
    for path in paths:
        name, reply = f"{folder}/{path.stem}", recorded(path)
        answer, chunks, _ = await ask(provider, reply)
        if name in FAILURES:
            assert type(answer) is ModelError, name
            assert (answer.status, answer.retryable, answer.retry_after) == FAILURES[name], name
        elif name in BLOCKS:
            assert (type(answer), answer.reason) == (Blocked, BLOCKS[name]), name
        else:
            check_answer(name, reply, answer, chunks)
            history = [Message.user("a"), codec.loads(codec.dumps(answer.message))]
            _, _, [sent] = await ask(provider, Reply({}), request=ModelRequest(history))
            assert signatures(sent.body) == signatures(reply.events or reply.body), name


def check_answer(name, reply, answer, chunks):
    calls = answer.message.tool_calls
    assert [call.name for call in calls] == CALLS.get(name, []), name
    assert calls or answer.text, name
    assert answer.finish_reason == ("length" if name in CUT_OFF else "stop"), name
    assert all((call.malformed is not None) == (name in CUT_OFF) for call in calls), name
    assert "".join(chunks) == (answer.text if reply.events else ""), name
    if name.startswith("anthropic"):  # It gives no total.
        assert answer.usage == CLAUDES_USAGE.get(name, answer.usage) != Usage(), name
    else:
        totals = re.findall(
            r'"total(?:TokenCount|_tokens)": (\d+)', json.dumps(reply.events or reply.body)
        )
        assert answer.usage.total_tokens == int(totals[-1]), name


@pytest.mark.parametrize(
    ("provider", "first", "second", "field"),
    [
        (Claude, "anthropic/thinking_tool_call", "anthropic/thinking_tool_result", "messages"),
        (Claude, "anthropic/tool_calls_parallel", "anthropic/tool_results_parallel", "messages"),
        (Responses, "responses/reasoning_tool_call", "responses/reasoning_tool_result", "input"),
    ],
)
async def test_a_tool_round_goes_back_as_in_a_request_that_was_accepted(
    shared, provider, first, second, field
):
    folder = shared / "recordings"
    answer, _, _ = await ask(provider, recorded(folder / f"{first}.json"))
    _, *accepted = json.loads((folder / f"{second}.json").read_text())["request"][field]
    last = accepted[-1]
    values = [block["content"] for block in last.get("content", ())] or [last["output"]]
    results = [
        ToolResult(value, call_id=call.id)
        for call, value in zip(answer.message.tool_calls, values, strict=True)
    ]
    history = [Message.user("a"), codec.loads(codec.dumps(answer.message)), Message.tool(*results)]
    _, _, [sent] = await ask(provider, Reply({}), request=ModelRequest(history))
    for item in [*sent.body[field], *accepted]:
        if "arguments" in item:
            item["arguments"] = json.loads(item["arguments"])
    assert sent.body[field][1:] == accepted
