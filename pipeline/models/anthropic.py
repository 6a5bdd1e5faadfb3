"""Claude, through Anthropic's SDK."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from attrs import evolve

from pipeline.formats import anthropic as wire
from pipeline.formats.history import Json
from pipeline.formats.settings import SETTINGS
from pipeline.models.base import TIMEOUT, Bill, Pieces
from pipeline.models.concessions import COMMON, leaving_out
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
from pipeline.values.failures import ModelError
from pipeline.values.messages import Message, Part
from pipeline.values.payloads import ModelRequest

_MAX_PAUSES = 10


class Anthropic(Posted):
    """A model of Anthropic's Messages API. It needs `hookstack[anthropic]`.

    `settings` are the API's parameters. Prompts are cached unless `cache_control` is `None`.

    Args:
        name: The model, such as "claude-sonnet-4-6".
        api_key: By default, `ANTHROPIC_API_KEY`, unless `base_url` is somebody else's.
        base_url: The address, with no `/v1`. By default, `ANTHROPIC_BASE_URL` or Anthropic.
        timeout: The most seconds that a call may take.
    """

    provider = _maker = _format = "anthropic"
    _path, _cap = "/v1/messages", "max_tokens"
    _write, _reader = wire.to_body, wire.Answer
    _concessions = (leaving_out("cache_control"), *COMMON)

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        timeout: float | None = TIMEOUT,
    ) -> None:
        self._sdk = require("anthropic", "anthropic")
        endpoint = Endpoint(
            checked_key(api_key),
            checked_url(base_url),
            ("ANTHROPIC_API_KEY",),
            "ANTHROPIC_BASE_URL",
            "https://api.anthropic.com",
        )
        known = self._sdk.types.message_create_params.MessageCreateParamsBase.__annotations__
        super().__init__(name, timeout, endpoint, {*known, *SETTINGS["anthropic"]})
        self._clients = PerLoop(partial(_connect, self._sdk, endpoint))

    def _enforces(self, request: ModelRequest) -> bool:
        return wire.output_schema(request.output_schema or {}) is not None

    async def _send(self, body: Json, streamed: bool, bill: Bill) -> Pieces:
        """Claude pauses in a long run of its own tools, and goes on when it is sent its message."""
        parts: list[Part] = []
        for _ in range(_MAX_PAUSES):
            so_far = wire.to_message(Message("model", parts), self._server)
            resumed = body | {"messages": [*body["messages"], *so_far]}
            bill.next_request()
            async with aclosing(super()._send(resumed, streamed, bill)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, str):
                        yield piece
                    else:
                        response = piece
            parts += response.message.parts
            if response.finish_reason != "pause_turn":
                break
        yield evolve(response, message=Message("model", parts))


async def _connect(sdk: Any, endpoint: Endpoint) -> AsyncIterator[Any]:
    token = os.getenv("ANTHROPIC_AUTH_TOKEN", "").strip() if endpoint.is_the_environments else ""
    if not (endpoint.key or token or endpoint.url):
        raise ModelError(f"Anthropic needs a key. {endpoint.advice}")
    key = (
        {"auth_token": token} if token and not endpoint.key else {"api_key": endpoint.key or NO_KEY}
    )
    options = client_options(sdk, endpoint, "ANTHROPIC_CUSTOM_HEADERS")
    async with sdk.AsyncAnthropic(**key, **options) as client:
        # Older versions fill in the other one from the environment.
        client.api_key, client.auth_token = key.get("api_key"), key.get("auth_token")
        yield client
