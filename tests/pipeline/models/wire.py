"""How each hosted provider is called, what it answers, and which requests it refuses."""
# ruff: noqa: RUF012

import json
import re
from base64 import b64encode, urlsafe_b64decode
from functools import partial

import pytest

from pipeline import TextChunk, models
from pipeline.core.channel import Channel
from pipeline.testing import context
from tests.helpers import REQUEST
from tests.loopback import Loopback, Reply

KEY = "dummy-key-1234"
NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
ANSWERED_BY = "m-2026-01-01"


def weather(city: str) -> str:
    """The weather in a city."""
    return "warm"


def refusal(message, status=400):
    return Reply({"error": {"message": message, "type": "invalid_request_error"}}, status)


class Provider:
    """`says` is a whole answer, `stream` its events, and `begun` the events of a start of one.

    `calls(thought, *cities)` is signed thinking and a call of `weather` for each city. `check`
    asserts the provider's rules for a request. `schema` finds the output's schema in one.
    """

    path = ""
    busy = {"error": {"code": 503, "message": "Busy."}}

    @classmethod
    def model(cls, server, name="m", **options):
        pytest.importorskip(cls.sdk)
        kind = getattr(models, cls.kind)
        return kind(name, **{"api_key": KEY, "base_url": server.url + cls.path, **options})

    @classmethod
    def stream(cls, *texts, **ending):
        return [*map(cls.chunk, texts[:-1]), cls.last(texts[-1], **ending)]

    @classmethod
    def begun(cls, text):
        return [cls.chunk(text)]

    @classmethod
    def streamed(cls, body):
        return [body]


class Google(Provider):
    kind, sdk = "Gemini", "google.genai"
    variables = "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"
    own_tool, own_setting = {"google_search": {}}, {"thinking_config": {"include_thoughts": True}}
    signature = b64encode(b"signed by google").decode().rstrip("=")

    @staticmethod
    def says(*parts, finish="STOP"):
        parts = [{"text": part} if isinstance(part, str) else part for part in parts]
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish}],
            "usageMetadata": {"promptTokenCount": 3, "candidatesTokenCount": 2},
            "modelVersion": ANSWERED_BY,
        }

    chunk = staticmethod(partial(says, finish=None))
    last = staticmethod(says)
    blocked, cut = "SAFETY", "MAX_TOKENS"

    @classmethod
    def calls(cls, thought, *cities):
        calls = [{"functionCall": {"name": "weather", "args": {"city": city}}} for city in cities]
        calls[0]["thoughtSignature"] = f"{cls.signature}=="
        return cls.says({"text": thought, "thought": True}, *calls)

    @staticmethod
    def schema(body):
        return body.get("generationConfig", {}).get("responseJsonSchema")

    @staticmethod
    def check(body):
        waiting = []
        assert body["contents"][0]["role"] == body["contents"][-1]["role"] == "user"
        for content in body["contents"]:
            parts = content["parts"]
            assert parts and all(part.keys() - {"thoughtSignature", "thought"} for part in parts)
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            assert [result["name"] for result in results] == waiting
            assert '"$ref":' not in json.dumps(results) and "svg+xml" not in json.dumps(parts)
            calls = [part for part in parts if "functionCall" in part]
            waiting = [call["functionCall"]["name"] for call in calls]
            assert all(re.fullmatch(r"[A-Za-z_][\w.:-]*", name, re.ASCII) for name in waiting)
            for call in calls[:1]:
                assert re.match(
                    b"signed by google|skip", urlsafe_b64decode(call["thoughtSignature"])
                )
        assert all("type" not in tool for tool in body.get("tools", ()))


class OpenAI(Provider):
    kind, sdk, path = "OpenAIChat", "openai", "/v1"
    variables = "OPENAI_API_KEY", "OPENAI_BASE_URL"
    own_tool = {"type": "custom", "custom": {"name": "sql"}}
    own_setting, signature = {"reasoning_effort": "low"}, "signed-by-router"

    @staticmethod
    def says(text=None, finish="stop", key="message", **fields):
        return {
            "choices": [{"index": 0, key: {"content": text, **fields}, "finish_reason": finish}],
            "usage": {"prompt_tokens": 3, "completion_tokens": 2},
            "model": ANSWERED_BY,
        }

    chunk = staticmethod(partial(says, finish=None, key="delta"))
    last = staticmethod(partial(says, key="delta"))
    blocked, cut = "content_filter", "length"

    @classmethod
    def calls(cls, thought, *cities):
        calls = [
            {
                "id": f"functions.weather:{index}",
                "function": {"name": "weather", "arguments": json.dumps({"city": city})},
            }
            for index, city in enumerate(cities)
        ]
        details = [{"type": "reasoning.text", "text": thought, "signature": cls.signature}]
        return cls.says(tool_calls=calls, reasoning=thought, reasoning_details=details)

    @staticmethod
    def schema(body):
        return body.get("response_format", {}).get("json_schema", {}).get("schema")

    @staticmethod
    def check(body):
        waiting = []
        for message in body["messages"]:
            if message["role"] == "tool":
                assert message["tool_call_id"] == waiting.pop(0)
                assert isinstance(message["content"], str)
                continue
            assert not waiting
            for call in message.get("tool_calls", ()):
                assert 0 < len(call["id"]) <= 40 and NAME.fullmatch(call["function"]["name"])
                waiting.append(call["id"])
        assert all(tool["type"] in ("function", "custom") for tool in body.get("tools", ())), (
            "Invalid value for 'tools[1].type'."
        )


class Responses(Provider):
    kind, sdk, path = "OpenAIResponses", "openai", "/v1"
    variables = OpenAI.variables
    own_tool, own_setting = {"type": "web_search"}, {"reasoning": {"effort": "low"}}
    blocked, cut, signature = "content_filter", "max_output_tokens", "signed-by-openai"
    busy = {"type": "error", "code": "server_error", "message": "Busy."}

    @staticmethod
    def says(*items, finish=None):
        def message(text):
            content = [{"type": "output_text", "text": text, "annotations": []}]
            return {"type": "message", "id": "msg_1", "role": "assistant", "content": content}

        return {
            "output": [message(item) if isinstance(item, str) else item for item in items],
            "status": "incomplete" if finish else "completed",
            "incomplete_details": finish and {"reason": finish},
            "usage": {"input_tokens": 3, "output_tokens": 2},
            "model": ANSWERED_BY,
            "error": None,
        }

    @staticmethod
    def chunk(text):
        return {"type": "response.output_text.delta", "delta": text}

    @classmethod
    def streamed(cls, body):
        return [{"type": f"response.{body['status']}", "response": body}]

    @classmethod
    def stream(cls, *texts, **ending):
        return [*map(cls.chunk, texts), *cls.streamed(cls.says("".join(texts), **ending))]

    @classmethod
    def calls(cls, thought, *cities):
        summary = [{"type": "summary_text", "text": thought}]
        reasoning = {"id": "rs_1", "summary": summary, "encrypted_content": cls.signature}
        calls = [
            {"type": "function_call", "id": f"fc_{index}", "call_id": f"call_{index}"}
            | {"name": "weather", "arguments": json.dumps({"city": city})}
            for index, city in enumerate(cities)
        ]
        return cls.says({"type": "reasoning", **reasoning}, *calls)

    @staticmethod
    def schema(body):
        return body.get("text", {}).get("format", {}).get("schema")

    @staticmethod
    def check(body):
        assert body["store"] is False and "previous_response_id" not in body
        called, answered, reasoned = [], [], False
        for item in body["input"]:
            if item.get("type") == "reasoning":
                assert item["encrypted_content"] == Responses.signature
                reasoned = True
            elif item.get("type") == "function_call":
                assert NAME.fullmatch(item["name"]) and 0 < len(item["call_id"]) <= 64
                assert reasoned or "id" not in item
                called.append(item["call_id"])
            elif item.get("type") == "function_call_output":
                answered.append(item["call_id"])
                reasoned = False
        assert called == answered and len(set(called)) == len(called)
        kinds = {tool["type"] for tool in body.get("tools", ())}
        assert kinds <= {"function", "web_search", "custom"}


class Claude(Provider):
    kind, sdk = "Anthropic", "anthropic"
    variables = "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"
    own_tool = {"type": "web_search_20250305", "name": "web_search"}
    own_setting = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    blocked, cut, signature = "refusal", "max_tokens", "signed-by-claude"
    busy = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}

    @staticmethod
    def says(*blocks, finish="end_turn"):
        return {
            "type": "message",
            "content": [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks],
            "stop_reason": finish,
            "usage": {"input_tokens": 3, "output_tokens": 2},
            "model": ANSWERED_BY,
        }

    @staticmethod
    def chunk(text):
        delta = {"type": "text_delta", "text": text}
        return {"type": "content_block_delta", "index": 0, "delta": delta}

    @classmethod
    def streamed(cls, body):
        return [
            {"type": "message_start", "message": body | {"content": [], "stop_reason": None}},
            *(
                {"type": "content_block_start", "index": index, "content_block": block}
                for index, block in enumerate(body["content"])
            ),
            {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}},
        ]

    @classmethod
    def stream(cls, *texts, **ending):
        *start, end = cls.streamed(cls.says("", **ending))
        return [*start, *map(cls.chunk, texts), end]

    @classmethod
    def begun(cls, text):
        return cls.stream(text)[:-1]

    @classmethod
    def calls(cls, thought, *cities):
        calls = [
            {"type": "tool_use", "id": f"toolu_{index}", "name": "weather", "input": {"city": city}}
            for index, city in enumerate(cities)
        ]
        thinking = {"type": "thinking", "thinking": thought, "signature": cls.signature}
        return cls.says(thinking, *calls, finish="tool_use")

    @staticmethod
    def schema(body):
        return body.get("output_config", {}).get("format", {}).get("schema")

    @staticmethod
    def check(body):
        messages, waiting, ids = body["messages"], [], []
        assert body["max_tokens"] and messages[0]["role"] == messages[-1]["role"] == "user"
        for message in messages:
            blocks = message["content"]
            assert blocks and all(block.get("text", "a").strip() for block in blocks)
            assert [block.get("tool_use_id") for block in blocks[: len(waiting)]] == waiting
            calls = [block for block in blocks if block["type"] == "tool_use"]
            assert all(NAME.fullmatch(call[key]) for call in calls for key in ("id", "name"))
            ids += (waiting := [call["id"] for call in calls])
            for block in blocks:
                assert block["type"] != "thinking" or block["signature"] == Claude.signature
        assert len(set(ids)) == len(ids)
        if "thinking" in body and messages[-1]["content"][0]["type"] == "tool_result":
            assert messages[-2]["content"][0]["type"] == "thinking"
        assert all("name" in tool for tool in body.get("tools", ()))


PROVIDERS = [Google, OpenAI, Responses, Claude]


def serving(provider, *bodies, rule=lambda body: None):
    """A server that refuses what the provider or `rule` would, and else gives bodies in turn."""
    remaining = list(bodies)

    def reply(request):
        try:
            rule(request.body)
            provider.check(request.body)
        except (AssertionError, KeyError) as error:
            return refusal(str(error).partition("\n")[0])
        body = remaining.pop(0) if remaining[1:] else remaining[0]
        if isinstance(body, Reply):
            return body
        streamed = request.body.get("stream") or "stream" in request.path
        return Reply(events=provider.streamed(body)) if streamed else Reply(body)

    return Loopback(reply)


def streaming_to(send):
    ctx = context()
    return ctx._with(ctx.state, Channel(send))


async def ask(provider, *replies, request=REQUEST, **options):
    """The response or the failure, the chunks, and the requests that the server got."""
    chunks = []

    async def collect(chunk: TextChunk):
        chunks.append(chunk.text)

    ctx = context() if replies[0].events is None else streaming_to(collect)
    with Loopback(*replies) as server:
        result = await provider.model(server, **options)(ctx, request)
    answer = result.value_or(None) or result.failure()
    assert ctx.usage == answer.usage
    return answer, chunks, server.requests
