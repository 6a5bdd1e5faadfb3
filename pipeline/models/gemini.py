"""Google's models, through google-genai."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from attrs import evolve
from google import genai
from google.genai import types
from pydantic import ValidationError
from returns.result import Failure

from pipeline.formats.gemini import (
    Config,
    Response,
    from_response,
    is_withheld,
    merge,
    text_of,
    to_config,
    to_history,
    usage_of,
)
from pipeline.formats.history import Json
from pipeline.models.base import TIMEOUT, Bill, Pieces
from pipeline.models.hosted import Endpoint, Hosted, PerLoop, checked_key, checked_url
from pipeline.values.failures import HookError, ModelError
from pipeline.values.payloads import ModelRequest

_KEYS = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
_SERVER_SIDE = ("google_search", "google_maps", "url_context", "file_search", "code_execution")


class Gemini(Hosted):
    """A model of the Gemini API or of Vertex AI. `settings` are those of `GenerateContentConfig`.

    Args:
        name: The model, such as "gemini-3.5-flash".
        api_key: By default, `GOOGLE_API_KEY` or `GEMINI_API_KEY`, unless `base_url` is somebody
            else's.
        base_url: A proxy's address, with no API version.
        vertexai: Whether to use Vertex AI. By default, if one of the next three is given or the
            SDK's environment variables say so.
        project: The Google Cloud project.
        location: Its region.
        credentials: From google-auth. By default, the application default credentials.
        client: Your own `genai.Client`, in place of all of the above. It is never closed here.
        timeout: The most seconds that a call may take.
    """

    _maker, _cap, _boxes = "gemini", "max_output_tokens", False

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
        cloud = {"project": project, "location": location, "credentials": credentials}
        if vertexai is None and any(cloud.values()):
            vertexai = True
        self._extra_body = None
        if client is None:
            key, url = checked_key(api_key), checked_url(base_url)
            self._clients = PerLoop(partial(_connect, key, url, vertexai, cloud))
        elif not isinstance(client, genai.Client):
            raise TypeError(f"`client` takes a genai.Client, not {type(client).__name__}.")
        elif api_key or base_url or vertexai:
            raise ValueError("With `client`, set the key, the URL and Vertex on that client.")
        else:
            inner = client._api_client  # The SDK has no public way to read these.
            key, url = inner.api_key or "", inner._http_options.base_url or ""
            vertexai, self._extra_body = bool(client.vertexai), inner._http_options.extra_body
            self._clients = PerLoop(partial(_borrow, client))
        self._vertexai, self._has_own_key = vertexai, bool(key or credentials or client)
        super().__init__(name, timeout, _endpoint(key, url, vertexai), Config.model_fields)

    @property
    def provider(self) -> str:
        return "gcp.vertex_ai" if _is_vertex(self._vertexai) else "gcp.gen_ai"

    @property
    def _is_old(self) -> bool:
        """Whether it is from before Gemini 3, which first let tools be mixed with other things."""
        return bool(re.search(r"(^|/)(gemini-[12]\b|gemma)", self.name))

    def _enforces(self, request: ModelRequest) -> bool:
        return not (self._is_old and (request.tools or request.provider_tools))

    def _body(self, request: ModelRequest) -> Json:
        config = _config(request)
        if config.http_options and config.http_options.base_url and not self._has_own_key:
            raise ModelError("With a `base_url` in the setting `http_options`, pass `api_key`.")
        if not (self._is_old or _is_vertex(self._vertexai)):
            _allow_mixed_tools(config)
        return {"config": config, "contents": to_history(request, nests_media=not self._is_old)}

    async def _send(self, body: Json, streamed: bool, bill: Bill) -> Pieces:
        models = (await self._clients.get()).aio.models
        if streamed:
            chunks, stream = [], await models.generate_content_stream(**self._call(**body))
            try:
                async for chunk in stream:
                    chunks.append(chunk)
                    if chunk.usage_metadata:
                        bill.note(usage_of(chunk.usage_metadata), chunk.model_version)
                    if not is_withheld(chunk):
                        yield text_of(chunk)
            finally:
                await _hang_up(stream)
            response = merge(chunks)
        else:
            response = await self._whole(models, body["config"], body["contents"], bill)
        result = from_response(response, streamed=streamed)
        if isinstance(result, Failure):
            raise result.failure()
        yield result.unwrap()

    async def _whole(self, models: Any, config: Config, contents: Any, bill: Bill) -> Response:
        """Follows continuations. The SDK would too, but it loses the count if one of them fails."""
        hops: list[Response] = []
        changes: Json = {"automatic_continuation": False}
        while True:
            bill.next_request()
            call = self._call(config.model_copy(update=changes), contents)
            hops.append(hop := await models.generate_content(**call))
            bill.note(usage_of(hop.usage_metadata), hop.model_version)
            candidate = (hop.candidates or [types.Candidate()])[0]
            token = getattr(candidate, "continuation_token", None)
            if (
                candidate.finish_reason not in (None, "CONTINUATION")
                or token in (None, changes.get("continuation_token"))
                or config.automatic_continuation is False
            ):
                return merge(hops) if hops[1:] else hop
            changes["continuation_token"] = token

    def _call(self, config: Config, contents: list[Json]) -> Json:
        """The SDK's arguments. It would check and convert all `contents` again on every call, so
        it is given the last, and `extra_body` then replaces that."""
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
        return super()._explain(error)


async def _hang_up(stream: AsyncIterator[object]) -> None:
    """Cancel a read, as `aclose` on the SDK's stream leaves its connection open."""
    with suppress(Exception):
        async with asyncio.timeout(0):
            async for _ in stream:
                pass


def _is_vertex(given: bool | None) -> bool:
    switch = os.getenv("GOOGLE_GENAI_USE_ENTERPRISE", os.getenv("GOOGLE_GENAI_USE_VERTEXAI"))
    return str(switch).lower() in ("true", "1") if given is None else given


def _endpoint(key: str, url: str, vertexai: bool | None) -> Endpoint:
    if not _is_vertex(vertexai):
        own = "https://generativelanguage.googleapis.com"
        return Endpoint(key, url, _KEYS, "GOOGLE_GEMINI_BASE_URL", own)
    is_regional = re.fullmatch(
        r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com", urlsplit(url).netloc
    )
    own = url if is_regional else "https://aiplatform.googleapis.com"
    return Endpoint(key, url, _KEYS, "GOOGLE_VERTEX_BASE_URL", own)


async def _connect(
    key: str, url: str, vertexai: bool | None, cloud: Json
) -> AsyncIterator[genai.Client]:
    vertexai = _is_vertex(vertexai)
    endpoint = _endpoint(key, url, vertexai)
    if not (endpoint.key or vertexai):
        raise ModelError(f"Gemini needs a key. {endpoint.advice}")
    if not (key or cloud["credentials"] or endpoint.is_the_environments):
        raise ModelError(
            "Pass `credentials` or `api_key`. The default credentials go only to Google, or to the "
            f"address in {endpoint.url_variable}."
        )
    options = types.HttpOptions(
        base_url=url or None,
        # The SDK's default, v1, lacks the "-latest" aliases and the newest features.
        api_version=None if vertexai or os.getenv("GOOGLE_GENAI_API_VERSION") else "v1beta",
        # Retrying is a layer's job. Without this, the SDK does some of its own under aiohttp.
        retry_options=types.HttpRetryOptions(attempts=1),
    )
    client = genai.Client(api_key=key or None, vertexai=vertexai, http_options=options, **cloud)
    with client:
        async with client.aio:
            yield client


async def _borrow(client: genai.Client) -> AsyncIterator[genai.Client]:
    yield client


def _config(request: ModelRequest) -> Config:
    settings = {**request.settings, "automatic_function_calling": {"disable": True}}
    match settings:
        case {"cache_control": {"type": _}}:  # Anthropic's setting of the same name.
            del settings["cache_control"]
    try:
        return to_config(evolve(request, settings=settings))
    except ValidationError as error:  # Its own message quotes the values.
        fields = sorted({".".join(map(str, problem["loc"])) for problem in error.errors()})
        raise ModelError(f"Gemini cannot take what was given for {', '.join(fields)}.") from None


def _allow_mixed_tools(config: Config) -> None:
    """Gemini takes its own tools beside functions only if it may show its calls of them."""
    tools = [tool for tool in config.tools or () if isinstance(tool, types.Tool)]
    if any(tool.function_declarations for tool in tools) and any(
        getattr(tool, name) is not None for tool in tools for name in _SERVER_SIDE
    ):
        config.tool_config = config.tool_config or types.ToolConfig()
        if config.tool_config.include_server_side_tool_invocations is None:
            config.tool_config.include_server_side_tool_invocations = True
