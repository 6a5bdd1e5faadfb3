"""One call of the SDK's `generate_content`, through the model stack.

ADK speaks in the same types, so its adapter uses the first half of this too.
"""

import json
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import aclosing, suppress
from functools import lru_cache, partial
from hashlib import sha256
from inspect import isroutine
from typing import Any

from attrs import evolve
from google.genai import models, types
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json
from returns.result import Failure

from pipeline import (
    Context,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    TextChunk,
    ToolResult,
    thaw,
)
from pipeline.formats.gemini import (
    dump,
    from_content,
    from_request,
    from_response,
    instruction_media,
    is_withheld,
    merge,
    text_of,
    to_config,
    to_content,
    to_response,
)
from pipeline.hosts.streams import Emit
from pipeline.hosts.translation import HostTurn, ModelInfo, Originals, latest_question
from pipeline.runtime import on_thread

Config = types.GenerateContentConfig
Response = types.GenerateContentResponse
Models = models.Models | models.AsyncModels

_MANUAL = {"automatic_function_calling": types.AutomaticFunctionCallingConfig(disable=True)}


class GeminiRequest:
    """A call to `generate_content` as our request, and the way back."""

    def __init__(self, model: str, contents: Iterable[types.Content], config: Config) -> None:
        self.config, self.rest = config, from_request(model, (), config)
        self.originals: Originals[types.Content] = Originals()
        self.extend(contents)

    def extend(self, contents: Iterable[types.Content]) -> None:
        """Add to the conversation."""
        for content in contents:
            self.originals.add(from_content(content), [content])

    @property
    def ours(self) -> ModelRequest:
        """The request, for the layers."""
        return evolve(self.rest, messages=self.originals.messages)

    def theirs(self, edited: ModelRequest) -> dict[str, Any]:
        """The `model`, `contents` and `config` of the request that the layers have made."""
        same = evolve(edited, messages=()) == self.rest
        return {
            "model": edited.model,
            "contents": self.originals.written(edited.messages, self.write),
            "config": self.config if same else to_config(edited, self.config),
        }

    def write(self, message: Message) -> list[types.Content]:
        """A message that a layer has added or edited."""
        return [to_content(message)]


async def send_text(ctx: Context, chunk: Response) -> None:
    """Send the text of one of the real model's chunks into the stack."""
    if not is_withheld(chunk):
        await ctx.send(TextChunk(text_of(chunk)))


def chunk_content(chunk: TextChunk) -> types.Content:
    """A chunk that has left the stack."""
    return types.Content(role="model", parts=[types.Part(text=chunk.text)])


def unjudged_removed(content: types.Content | None) -> types.Content | None:
    """The content of a failed answer without what can be read, as layers saw only the failure."""
    if content is None or not content.parts:
        return content
    parts = [part for part in content.parts if part.inline_data or part.text == ""]
    return content.model_copy(update={"parts": parts}) if parts else None


def redacted(content: types.Content, ctx: Context, waiting: Container[Any] = ()) -> types.Content:
    """What may be stored of a content that was made inside this tool call.

    The calls that are `waiting` stay as they are, since they must run so.
    """

    def edited(holder: Any, field: str) -> Any:
        data = json.loads(to_json(getattr(holder, field), bytes_mode="base64", fallback=str))
        left = ctx.redacted(ToolResult(data)).value
        return holder if left == data else holder.model_copy(update={field: thaw(left)})

    def kept(part: types.Part) -> types.Part:
        call, told, changes = part.function_call, part.function_response, dict[str, Any]()
        if part.text:
            changes["text"] = ctx.redacted(Message.model(part.text)).text
        if call and call.args and call not in waiting:
            changes["function_call"] = edited(call, "args")
        if told and told.response:
            changes["function_response"] = edited(told, "response")
        return part.model_copy(update=changes)

    parts = list(map(kept, content.parts or ())) if ctx.redactions else None
    return (
        content.model_copy(update={"parts": parts}) if parts and parts != content.parts else content
    )


def about_client(client: Any, config: Config) -> ModelInfo:
    """Where a client sends a call with this config, and what it sends that no request shows."""
    # The SDK shows its address nowhere in public.
    own = getattr(getattr(client, "_api_client", None), "_http_options", None)
    given = [options for options in (config.http_options, own) if options]
    url = next((options.base_url for options in given if options.base_url), "")
    extra = [options.extra_body for options in given if options.extra_body]
    if config.http_options and config.http_options.api_version:
        extra.append({"api_version": config.http_options.api_version})
    extra += map(_identity, instruction_media(config.system_instruction))
    provider = "gcp.vertex_ai" if getattr(client, "vertexai", False) else "gcp.gen_ai"
    return ModelInfo(provider, "" if url.rstrip("/").endswith(".googleapis.com") else url, extra)


def _identity(media: Any) -> Any:
    if isinstance(media, BaseModel):
        return dump(media)
    return [media.size, sha256(media.tobytes()).hexdigest()]  # A Pillow image.


async def respond(
    sdk: Models, turn: HostTurn, request: GeminiRequest, emit: Emit | None
) -> Response:
    """The response as it left the stack. With `emit`, its text is sent, and then all the rest."""

    async def ask(ctx: Context, edited: ModelRequest) -> tuple[Outcome[ModelResponse], Response]:
        asked = request.theirs(edited)
        tools = asked["config"].tools
        tools = tools and [
            _declared(tool, bool(sdk.vertexai)) if isroutine(tool) else tool for tool in tools
        ]
        asked["config"] = asked["config"].model_copy(update=_MANUAL | {"tools": tools})
        native = await (_streamed if emit else _whole)(sdk, ctx, asked)
        return from_response(native, streamed=bool(emit)), native

    ours, about = request.ours, partial(about_client, sdk, request.config)
    within = turn.run.context(send=emit, message=latest_question(ours.messages))
    outcome, native, untouched = await turn.model(ours, ask, within, about=about)
    response = native if native and untouched else to_response(outcome, native)
    if isinstance(outcome, Failure):
        response.parsed = None
        for candidate in (untouched and response.candidates) or ():
            candidate.content = unjudged_removed(candidate.content)
            candidate.grounding_metadata = candidate.logprobs_result = None
            candidate.finish_message = None
    elif response.parsed is None:
        response.parsed = parsed(text_of(response), request.config)
    if emit:
        await emit(response if isinstance(outcome, Failure) else _without_text(response))
    return response


@lru_cache(256)
def _declared(fn: Callable[..., Any], vertexai: bool) -> types.Tool:
    """What the SDK would make of a function, which it works out anew for each request."""
    declaration = types.FunctionDeclaration.from_callable_with_api_option(
        callable=fn, api_option="ENTERPRISE" if vertexai else "GEMINI_API", use_json_schema=True
    )
    return types.Tool(function_declarations=[declaration])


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


def parsed(text: str, config: Config) -> Any:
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
