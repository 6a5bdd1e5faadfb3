"""OpenAI's two APIs, which Ollama, vLLM, llama.cpp and many hosts also serve."""

import re
from collections.abc import AsyncIterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

from attrs import evolve

from pipeline.formats import chat, responses
from pipeline.formats.history import UNSIGNED, Json, relabelled
from pipeline.formats.settings import SETTINGS
from pipeline.models.base import TIMEOUT
from pipeline.models.concessions import COMMON, Concession, leaving_out
from pipeline.models.hosted import (
    NO_KEY,
    Endpoint,
    PerLoop,
    Posted,
    checked_key,
    checked_url,
    client_options,
)
from pipeline.values.extras import require
from pipeline.values.failures import HookError, ModelError
from pipeline.values.payloads import ModelRequest


class _OpenAI(Posted):
    provider = _maker = "openai"
    _parameters: ClassVar[tuple[str, str]]  # The module and class in which the SDK lists them.
    _listed: ClassVar[frozenset[str]]

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        timeout: float | None = TIMEOUT,
    ) -> None:
        self._sdk = require("openai", "openai")
        endpoint = Endpoint(
            checked_key(api_key),
            checked_url(base_url),
            ("OPENAI_API_KEY",),
            "OPENAI_BASE_URL",
            "https://api.openai.com/v1",
        )
        module, params = self._parameters
        known = getattr(import_module(f"openai.types.{module}"), params).__annotations__
        super().__init__(name, timeout, endpoint, {*known, *self._listed})
        self._clients = PerLoop(partial(_connect, self._sdk, endpoint))


async def _connect(sdk: Any, endpoint: Endpoint) -> AsyncIterator[Any]:
    if not (endpoint.key or endpoint.url):
        raise ModelError(f"OpenAI needs a key. {endpoint.advice}")
    key, options = endpoint.key or NO_KEY, client_options(sdk, endpoint, "OPENAI_CUSTOM_HEADERS")
    if "api-version" in options["default_query"]:  # Azure.
        options["default_headers"]["api-key"] = key
    async with sdk.AsyncOpenAI(api_key=key, **options) as client:
        if not endpoint.is_the_environments:
            client.organization = client.project = None
        yield client


def _without_encrypted(body: Json) -> Json:
    return body | {"include": [name for name in body["include"] if name != responses.ENCRYPTED]}


class OpenAIResponses(_OpenAI):
    """A model of OpenAI's Responses API. It needs `hookstack[openai]`.

    `settings` are the API's parameters. Each call sends the whole history, with `store` false.

    Args:
        name: The model, such as "gpt-5.4".
        api_key: By default, `OPENAI_API_KEY`, unless `base_url` is somebody else's.
        base_url: The address up to and including `/v1`. By default, `OPENAI_BASE_URL` or OpenAI.
        timeout: The most seconds that a call may take.
    """

    _format, _path, _cap = "responses", "/responses", "max_output_tokens"
    _write, _reader = responses.to_body, responses.Answer
    _parameters = "responses.response_create_params", "ResponseCreateParamsBase"
    _listed = SETTINGS["responses"]
    _concessions = (
        Concession(
            "without asking for encrypted reasoning",
            r"encrypted content is not supported|\binclude\b",
            body=_without_encrypted,
        ),
        *COMMON,
    )


def _with_short_ids(request: ModelRequest) -> ModelRequest:
    return evolve(request, messages=relabelled(request, "[A-Za-z0-9]{9}", unique=True))


def _without_builtin_tools(request: ModelRequest) -> ModelRequest:
    """A tool of chat completions has its details under its type. One of Responses does not."""
    tools = [spec for spec in request.provider_tools if spec["type"] in spec]
    return evolve(request, provider_tools=tools)


def _with_other_cap(body: Json) -> Json:
    other = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
    return {other.get(name, name): value for name, value in body.items()}


def _with_answered_results(body: Json) -> Json:
    messages: list[Json] = []
    for message in body["messages"]:
        if message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": "OK."})
        messages.append(message)
    return body | {"messages": messages}


def _with_reasoning(body: Json) -> Json:
    messages = [
        {"reasoning_content": " "} | message if "tool_calls" in message else message
        for message in body["messages"]
    ]
    return body | {"messages": messages}


def _with_signatures(body: Json) -> Json:
    def signed(message: Json) -> Json:
        first, *others = message["tool_calls"]
        signature = {"extra_content": {"google": {"thought_signature": UNSIGNED}}}
        return message | {"tool_calls": [signature | first, *others]}

    messages = [signed(each) if "tool_calls" in each else each for each in body["messages"]]
    return body | {"messages": messages}


_UNKNOWN = "(?=.*(unsupported|not supported|unrecognized|unknown|not permitted|forbidden))"
_OTHER_CAP = Concession(
    "with the other name for the cap on output",
    f"^{_UNKNOWN}.*max_(completion_)?tokens",
    body=_with_other_cap,
)
_SHORT_IDS = Concession(
    "with call ids of nine characters", r"call.?ids?\b|length of 9|\bnine\b", _with_short_ids
)
_ANSWERED = Concession(
    "with a word between a tool's result and the user",
    r"role .?user.? after role .?tool|roles must alternate",
    body=_with_answered_results,
)
_REASONED = Concession(
    "with blank reasoning on calls that have none",
    r"^(?=.*(missing|must|requir)).*reasoning_content",
    body=_with_reasoning,
)
_NO_BUILTINS = Concession(
    "without the tools of the Responses API",
    r"tools.{1,6}type|tools\W+\d+\W+function|(unknown|unsupported|invalid) tool\b|'function'",
    _without_builtin_tools,
)


class OpenAIChat(_OpenAI):
    """A model behind a chat-completions API. It needs `hookstack[openai]`.

    `settings` are the API's parameters. A server's own go in the setting `extra_body`.

    Args:
        name: The model, as the server names it.
        api_key: By default, `OPENAI_API_KEY`, unless `base_url` is somebody else's.
        base_url: The address up to and including `/v1`. By default, `OPENAI_BASE_URL` or OpenAI.
        timeout: The most seconds that a call may take.
    """

    _format, _path, _cap = "openai", "/chat/completions", "max_tokens"
    _write, _reader = chat.to_body, chat.Answer
    _parameters = "chat.completion_create_params", "CompletionCreateParamsBase"
    _listed = SETTINGS["chat"]
    _concessions = (
        *(_OTHER_CAP, _SHORT_IDS, _ANSWERED, _REASONED, _NO_BUILTINS),
        Concession(
            "with stand-in signatures", r"missing.*thought.?signature", body=_with_signatures
        ),
        leaving_out("stream_options"),
        *COMMON,
    )

    @property
    def _is_openais(self) -> bool:
        return not self.base_url or bool(re.match(r"gpt-[4-9]|o\d", self.name))

    def _presumed(self) -> Sequence[Concession]:
        if self._is_openais:
            return [_NO_BUILTINS]
        if re.match(r"[a-z-]*(stral|xtral)", self.name):
            return _SHORT_IDS, _ANSWERED
        return [_REASONED] if re.match(r"deepseek-(reasoner|flash|v\d)", self.name) else ()

    def _enforces(self, request: ModelRequest) -> bool:
        """Other servers hold all output to the schema, so that no tool can be called."""
        return self._is_openais or not request.tools

    def _body(self, request: ModelRequest) -> Json:
        body = {"stream_options": {"include_usage": True}} | super()._body(request)
        # OpenAI's newer models refuse `max_tokens`. Other servers ignore its successor.
        return _with_other_cap(body) if self._is_openais and "max_tokens" in body else body

    def _explain(self, error: Exception) -> HookError:
        failure = super()._explain(error)
        if failure is not error and re.search(r"v1/responses|Responses API", failure.message):
            cure = f"Use OpenAIResponses({self.name!r}), from pipeline.models."
            return evolve(failure, message=f"{failure.message} {cure}")
        return failure
