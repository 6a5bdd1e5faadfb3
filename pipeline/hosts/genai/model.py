"""One call of the SDK's `generate_content`, through the model stack."""

import json
from collections.abc import Mapping
from contextlib import aclosing, suppress
from typing import Any

from google.genai import models, types
from pydantic import TypeAdapter
from returns.result import Failure

from pipeline import Context, ModelRequest, ModelResponse, Outcome, TextChunk
from pipeline.core.blocking import on_thread
from pipeline.formats.gemini import from_response, merge, text_of, to_response
from pipeline.hosts.shared import Emit, HostCall
from pipeline.hosts.shared.gemini import GeminiRequest, chunk_content, send_text, unjudged_removed

Config = types.GenerateContentConfig
Response = types.GenerateContentResponse
Models = models.Models | models.AsyncModels

_MANUAL = {"automatic_function_calling": types.AutomaticFunctionCallingConfig(disable=True)}


async def respond(
    sdk: Models, call: HostCall, request: GeminiRequest, emit: Emit | None
) -> Response:
    """The response as it left the stack. With `emit`, its text is sent, and then all the rest."""

    async def ask(ctx: Context, edited: ModelRequest) -> tuple[Outcome[ModelResponse], Response]:
        asked = request.theirs(edited)
        asked["config"] = asked["config"].model_copy(update=_MANUAL)
        native = await (_streamed if emit else _whole)(sdk, ctx, asked)
        return from_response(native, streamed=bool(emit)), native

    outcome, native, untouched = await call.model(request.ours, ask, emit)
    response = native if native and untouched else to_response(outcome, native)
    if isinstance(outcome, Failure):
        response.parsed = None
        for candidate in (untouched and response.candidates) or ():
            candidate.content = unjudged_removed(candidate.content)
    elif response.parsed is None:
        response.parsed = _parsed(text_of(response), request.config)
    if emit:
        await emit(response if isinstance(outcome, Failure) else _without_text(response))
    return response


async def _whole(sdk: Models, ctx: Context, asked: Mapping[str, Any]) -> Response:
    if isinstance(sdk, models.AsyncModels):
        return await sdk.generate_content(**asked)
    response: Response = await on_thread(lambda _: sdk.generate_content(**asked), ctx)
    return response


async def _streamed(sdk: Models, ctx: Context, asked: Mapping[str, Any]) -> Response:
    chunks: list[Response] = []

    async def take(chunk: Response) -> None:
        chunks.append(chunk)
        await send_text(ctx, chunk)

    stream: Any = sdk.generate_content_stream(**asked)
    if isinstance(sdk, models.AsyncModels):
        async with aclosing(await stream) as arriving:
            async for chunk in arriving:
                await take(chunk)
    else:
        while chunk := await on_thread(lambda _: next(stream, None), ctx):
            await take(chunk)
    return merge(chunks)


def chunk_response(chunk: TextChunk) -> Response:
    """A chunk that has left the stack."""
    return Response(candidates=[types.Candidate(content=chunk_content(chunk))])


def _parsed(text: str, config: Config) -> Any:
    """What the SDK gives as `parsed`, from the text as it left the stack."""
    schema: Any = config.response_schema or config.response_json_schema
    with suppress(ValueError):
        if isinstance(schema, Mapping | types.Schema):
            return json.loads(text)
        if schema is not None and config.response_mime_type == "text/x.enum":
            return TypeAdapter(schema).validate_python(text)
        if schema is not None:
            return TypeAdapter(schema).validate_json(text)
    return None


def _without_text(response: Response) -> Response:
    """A stream's last chunk: all of the response but the text, which has gone before."""

    def rest(part: types.Part) -> types.Part:
        return part if part.thought or not part.text else part.model_copy(update={"text": ""})

    candidate = (response.candidates or [types.Candidate()])[0]
    parts = map(rest, (candidate.content and candidate.content.parts) or ())
    blank = types.Part(text="")
    content = types.Content(role="model", parts=[it for it in parts if it != blank] or [blank])
    return response.model_copy(
        update={"candidates": [candidate.model_copy(update={"content": content})]}
    )
