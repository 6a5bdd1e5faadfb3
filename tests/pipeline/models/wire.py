"""How each hosted provider is called and what it answers, for tests that run on both."""

from functools import partial

import pytest

from pipeline import TextChunk, models
from pipeline.core.channel import Channel
from pipeline.testing import context
from tests.helpers import REQUEST
from tests.loopback import Loopback

KEY = "dummy-key-1234"


def weather(city: str) -> str:
    """The weather in a city."""
    return "warm"


class Google:
    @staticmethod
    def model(server, **options):
        return models.Gemini("m", **{"api_key": KEY, "base_url": server.url, **options})

    @staticmethod
    def says(*parts, finish="STOP"):
        parts = [{"text": part} if isinstance(part, str) else part for part in parts]
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish}],
            "usageMetadata": {"promptTokenCount": 3, "candidatesTokenCount": 2},
        }

    chunk = staticmethod(partial(says, finish=None))
    last = staticmethod(says)
    blocked, cut = "SAFETY", "MAX_TOKENS"


class OpenAI:
    @staticmethod
    def model(server, **options):
        pytest.importorskip("openai")
        return models.OpenAIChat("m", **{"api_key": KEY, "base_url": f"{server.url}/v1", **options})

    @staticmethod
    def says(text=None, finish="stop", key="message", **fields):
        return {
            "choices": [{"index": 0, key: {"content": text, **fields}, "finish_reason": finish}],
            "usage": {"prompt_tokens": 3, "completion_tokens": 2},
        }

    chunk = staticmethod(partial(says, finish=None, key="delta"))
    last = staticmethod(partial(says, key="delta"))
    blocked, cut = "content_filter", "length"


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
