"""Google's models, through google-genai."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from attrs import evolve
from google import genai
from google.genai import errors, types
from pydantic import ValidationError
from returns.result import Failure

from pipeline.formats.errors import failure_of, malformed
from pipeline.formats.gemini import (
    Config,
    from_response,
    is_withheld,
    merge,
    text_of,
    to_config,
    usage_of,
)
from pipeline.models.base import TIMEOUT, BuiltIn, Pieces, own_settings
from pipeline.models.gemini_history import history
from pipeline.models.hosted import PerLoop, checked_key, checked_url
from pipeline.values.failures import HookError, ModelError
from pipeline.values.payloads import ModelRequest


class Gemini(BuiltIn):
    """A model of the Gemini API or of Vertex AI. `settings` are those of `GenerateContentConfig`.

    Args:
        name: The model, such as "gemini-3.5-flash".
        api_key: By default, `GOOGLE_API_KEY` or `GEMINI_API_KEY` as of the first call.
        base_url: A proxy's address, with no API version.
        vertexai: Whether to use Vertex AI. By default, if one of the next three is given or the
            SDK's environment variables say so.
        project: The Google Cloud project.
        location: Its region.
        credentials: From google-auth. By default, the application default credentials.
        client: Your own `genai.Client`, in place of all of the above. It is never closed here.
        timeout: The most seconds that a call may take.
    """

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        vertexai: bool | None = None,
        project: str | None = None,
        location: str | None = None,
        credentials: Any = None,
        client: genai.Client | None = None,
        timeout: float | None = TIMEOUT,
    ) -> None:
        super().__init__(name, timeout)
        self._key, self._extra_body = checked_key(api_key), None
        cloud = {"project": project, "location": location, "credentials": credentials}
        if vertexai is None and any(cloud.values()):
            vertexai = True
        if client is None:
            connect = partial(_connect, self._key, checked_url(base_url), vertexai, cloud)
            self._clients = PerLoop(connect)
        elif not isinstance(client, genai.Client):
            raise TypeError(f"`client` takes a genai.Client, not {type(client).__name__}.")
        elif api_key or base_url or vertexai:
            raise ValueError("With `client`, set the key, the URL and Vertex on that client.")
        else:
            inner = client._api_client  # The SDK has no public way to read either.
            self._key, self._extra_body = inner.api_key, inner._http_options.extra_body
            self._clients = PerLoop(partial(_borrow, client))

    async def _answer(self, request: ModelRequest, streamed: bool) -> Pieces:
        models = (await self._clients.get()).aio.models
        config = _config(request)
        for signed in (True, False):
            call = self._call(config, history(request.messages, signed=signed))
            try:
                async with aclosing(_ask(models, call, streamed)) as pieces:
                    async for piece in pieces:
                        yield piece
                return
            except errors.ClientError as error:
                # Those of another model or key would be refused on every later turn too.
                if not (signed and _refuses_signatures(error)):
                    raise

    def _call(self, config: Config, contents: list[Mapping[str, Any]]) -> dict[str, Any]:
        """The SDK's arguments. It insists on some `contents`, which `extra_body` then replaces."""
        options = config.http_options or types.HttpOptions()
        theirs = self._extra_body if options.extra_body is None else options.extra_body
        options = options.model_copy(
            update={"extra_body": {"contents": contents, **(theirs or {})}}
        )
        return {
            "model": self.name,
            "contents": types.Content.model_validate(contents[-1]),
            "config": config.model_copy(update={"http_options": options}),
        }

    def _explain(self, error: Exception) -> HookError:
        if type(error) is ValueError:  # The SDK's checks of a request. Parsers raise subclasses.
            return ModelError(f"google-genai refused the request: {error}")
        key = self._key or _key_from_environment()
        return failure_of(error, key=key, otherwise=malformed(error))


async def _ask(models: Any, call: dict[str, Any], streamed: bool) -> Pieces:
    if streamed:
        chunks, stream = [], await models.generate_content_stream(**call)
        try:
            async for chunk in stream:
                chunks.append(chunk)
                if chunk.usage_metadata:
                    yield usage_of(chunk.usage_metadata)
                if not is_withheld(chunk):
                    yield text_of(chunk)
        finally:
            await _hang_up(stream)
        response = merge(chunks)
    else:
        response = await models.generate_content(**call)
    yield usage_of(response.usage_metadata)
    result = from_response(response, streamed=streamed)
    if isinstance(result, Failure):
        raise result.failure()
    yield result.unwrap()


async def _hang_up(stream: AsyncIterator[object]) -> None:
    """Cancel a read, as `aclose` on the SDK's stream leaves its connection open."""
    with suppress(Exception):
        async with asyncio.timeout(0):
            async for _ in stream:
                pass


async def _connect(
    key: str | None, base_url: str | None, vertexai: bool | None, cloud: dict[str, Any]
) -> AsyncIterator[genai.Client]:
    if vertexai is None:
        switch = os.getenv("GOOGLE_GENAI_USE_ENTERPRISE", os.getenv("GOOGLE_GENAI_USE_VERTEXAI"))
        vertexai = str(switch).lower() in ("true", "1")
    if not (vertexai or key or _key_from_environment()):
        raise ModelError("Gemini needs a key. Pass `api_key`, or set GEMINI_API_KEY.")
    options = types.HttpOptions(
        base_url=base_url,
        # The SDK's default, v1, lacks the "-latest" aliases and the newest features.
        api_version=None if vertexai or os.getenv("GOOGLE_GENAI_API_VERSION") else "v1beta",
        # Retrying is a layer's job. Without this, the SDK does some of its own under aiohttp.
        retry_options=types.HttpRetryOptions(attempts=1),
    )
    with genai.Client(api_key=key, vertexai=vertexai, http_options=options, **cloud) as client:
        async with client.aio:
            yield client


async def _borrow(client: genai.Client) -> AsyncIterator[genai.Client]:
    yield client


def _key_from_environment() -> str:
    return (os.getenv("GOOGLE_API_KEY") or os.getenv("GEMINI_API_KEY") or "").strip()


def _config(request: ModelRequest) -> Config:
    settings = own_settings(request.settings, Config.model_fields, "max_output_tokens")
    settings["automatic_function_calling"] = {"disable": True}
    try:
        return to_config(evolve(request, settings=settings))
    except ValidationError as error:  # Its own message quotes the values.
        fields = sorted({".".join(map(str, it["loc"])) for it in error.errors()})
        raise ModelError(f"Gemini cannot take what was given for {', '.join(fields)}.") from None


def _refuses_signatures(error: errors.ClientError) -> bool:
    return error.code == 400 and "signature" in str(error.message).lower()
