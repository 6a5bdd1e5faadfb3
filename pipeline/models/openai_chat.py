"""OpenAI's chat completions, which Ollama, vLLM, llama.cpp and many hosts also serve."""

import json
import os
from collections.abc import AsyncIterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from attrs import evolve

from pipeline.models.base import TIMEOUT, BuiltIn, Pieces, each_once, own_settings, require
from pipeline.models.chat_answer import Answer
from pipeline.models.chat_format import Json, declaration, framed, to_chat, well_formed
from pipeline.models.hosted import (
    PerLoop,
    checked_key,
    checked_url,
    refused,
    retry_after,
    unreadable,
)
from pipeline.values.failures import Blocked, HookError, ModelError
from pipeline.values.payloads import ModelRequest

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_CONNECT_TIMEOUT = 10.0
_FINISHES = {"": "stop", "tool_calls": "stop"}


class OpenAIChat(BuiltIn):
    """A model behind a chat-completions API. It needs `hookstack[openai]`.

    `settings` are the API's parameters. A server's own go in the setting `extra_body`.

    Args:
        name: The model, as the server names it.
        api_key: By default, `OPENAI_API_KEY` as of the first call. A local server needs none.
        base_url: The address up to and including `/v1`. By default, `OPENAI_BASE_URL` or OpenAI.
        timeout: The most seconds that a call may take.
    """

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        timeout: float | None = TIMEOUT,
    ) -> None:
        super().__init__(name, timeout)
        require("openai", "openai")
        from openai.types.chat.completion_create_params import CompletionCreateParamsBase

        self._settings = {
            *CompletionCreateParamsBase.__annotations__,
            "extra_body",
            "extra_headers",
        }
        self._key, url = checked_key(api_key), checked_url(base_url or os.getenv("OPENAI_BASE_URL"))
        self._server = f"openai:{urlsplit(url).hostname}" if url else "openai"
        self._clients = PerLoop(partial(_connect, self._key, url))

    async def _answer(self, request: ModelRequest, streamed: bool) -> Pieces:
        from openai import AsyncStream

        settings = own_settings(request.settings, self._settings, "max_completion_tokens")
        headers = _extra(settings, "extra_headers")
        body = json.dumps(self._body(request, settings, streamed), ensure_ascii=False)
        # Not `chat.completions.create`, which walks every old message again to check its type.
        received: Any = await (await self._clients.get()).post(
            "/chat/completions",
            content=well_formed(body).encode(),
            options={"headers": headers, "security": {"bearer_auth": True}},
            cast_to=object,
            stream=streamed,
            stream_cls=AsyncStream[object],
        )
        answer = Answer(self._server)
        if streamed:
            async with received:
                async for chunk in received:
                    text = answer.add(chunk)
                    yield answer.usage
                    yield text
        elif received.get("error"):
            raise self._reported(None, received["error"], None)
        else:
            answer.add(received)
            yield answer.usage
        finish = _FINISHES.get(answer.finish, answer.finish)
        yield self._response(answer.message(streamed), answer.usage, finish)

    def _body(self, request: ModelRequest, settings: Json, streamed: bool) -> Json:
        chat = framed(request.instructions, _converter(self._server)(request.messages))
        body: Json = {}
        if streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        else:
            settings.pop("stream_options", None)
        if tools := [*map(declaration, request.tools), *request.provider_tools]:
            body["tools"] = tools
        if request.output_schema is not None:
            schema = {"name": "output", "schema": request.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        extra = _extra(settings, "extra_body")
        return {**body, **settings, **extra, "model": self.name, "messages": chat}

    def _explain(self, error: Exception) -> HookError:
        import openai

        if isinstance(error, openai.APIStatusError):
            wait = retry_after(error.response.headers)
            return self._reported(error.status_code, error.body, wait)
        if isinstance(error, openai.APIConnectionError):
            return unreadable(error.__cause__ or error)
        if isinstance(error, openai.APIError):  # From inside a stream.
            return self._reported(None, error.body, None)
        return unreadable(error)

    def _reported(self, status: int | None, body: Any, wait: float | None) -> HookError:
        if isinstance(body, list) and body and isinstance(body[0], dict):  # Google's form.
            body = body[0].get("error")
        error = body if isinstance(body, dict) else {"message": body}
        if (code := error.get("code")) in ("content_filter", "content_policy_violation"):
            return Blocked("The model's provider refused this request.", reason=str(code))
        detail = error.get("message") or error.get("detail")
        failure = refused(status or code, detail, self._key or _key_from_environment(), wait)
        if "insufficient_quota" in (code, error.get("type")):  # A 429 that no wait cures.
            return evolve(failure, retryable=False)
        return failure


async def _connect(key: str | None, url: str | None) -> AsyncIterator["AsyncOpenAI"]:
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient, Timeout

    if not (key := key or _key_from_environment()) and not url:
        raise ModelError("OpenAI needs a key. Pass `api_key`, or set OPENAI_API_KEY.")
    async with AsyncOpenAI(
        api_key=key or "none",
        base_url=url,
        timeout=Timeout(None, connect=_CONNECT_TIMEOUT),
        max_retries=0,  # Retrying is a layer's job.
        # The SDK's own, when collected, tries to close its connections on whichever loop runs.
        http_client=DefaultAsyncHttpxClient(),
    ) as client:
        yield client


def _extra(settings: Json, name: str) -> Json:
    if not isinstance(extra := settings.pop(name, None) or {}, dict):
        raise ModelError(f"The setting `{name}` must be a dict.")
    return extra


def _key_from_environment() -> str:
    return os.getenv("OPENAI_API_KEY", "").strip()


@cache
def _converter(server: str) -> Any:
    return each_once(partial(to_chat, server=server))
