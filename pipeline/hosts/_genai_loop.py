"""One call of a wrapped google-genai client: ask the model, run its functions, and ask again.

The SDK's own loop has no public place between its steps, so it is turned off for this one.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from attrs import define, evolve, field, frozen
from google.genai import models, types
from pydantic import TypeAdapter
from returns.result import Failure

from pipeline.agents.tools import runner_of, tool
from pipeline.blocking import on_thread
from pipeline.context import Context
from pipeline.events import TextChunk, ToolStarted
from pipeline.failures import ToolError
from pipeline.frozen import EMPTY, thaw
from pipeline.hooks import Hooks
from pipeline.hosts._calls import HostCall
from pipeline.hosts._gemini import contents_of, unjudged_removed
from pipeline.hosts._state import Invocation, NoServices, opening
from pipeline.layer import Handler, Outcome, name_of
from pipeline.messages import ToolCall, ToolResult
from pipeline.models.gemini_format import from_request, to_config
from pipeline.models.gemini_responses import from_response, merge, text_of, to_response
from pipeline.payloads import ModelRequest, ModelResponse, Tool
from pipeline.run import new_id
from pipeline.services import SessionKey
from pipeline.state import Scope, Set, updated
from pipeline.stores import Store

Config = types.GenerateContentConfig
Response = types.GenerateContentResponse
Models = models.Models | models.AsyncModels

AGENT = "genai"
MAX_CALLS = 10  # The SDK's own default for `maximum_remote_calls`.
_MANUAL = types.AutomaticFunctionCallingConfig(disable=True)


@frozen
class Caller:
    """The options of `wrap`. It holds the client, which closes its connections once dropped."""

    client: object
    hooks: Hooks
    app: str
    store: Store | None
    user_id: str = ""
    state: Mapping[str, Any] = EMPTY
    deps: Any = None


@define
class Conversation:
    """A session: a chat, or else a single call."""

    model: str
    chat: Any = None
    state: Mapping[str, Any] = EMPTY
    id: str = field(factory=new_id)


async def converse(
    sdk: Models, caller: Caller, emit: Any, conversation: Conversation, contents: Any, config: Any
) -> Response:
    """The last response. With `emit`, each one is sent as text chunks and then all the rest."""
    config, chat = _checked(config), conversation.chat
    earlier = list(chat.get_history(curated=True)) if chat else []
    history = earlier + _contents(contents)
    asked, request = len(history), from_request(conversation.model, history, config)
    automatic = config.automatic_function_calling or types.AutomaticFunctionCallingConfig()
    functions = {} if automatic.disable else _functions(config)
    limit = MAX_CALLS if automatic.maximum_remote_calls is None else automatic.maximum_remote_calls

    stored: list[Scope] = ["app", "user"] if caller.user_id else ["app"]
    run = HostCall(
        SessionKey(caller.app, caller.user_id, conversation.id),
        Invocation(updated(conversation.state, opening(conversation.state))),
        caller.store or NoServices(),
        stored if caller.store else (),
        caller.deps,
    )
    await run.apply([Set(key, value) for key, value in caller.state.items()])
    try:
        while True:
            response = await _ask(sdk, run, caller.hooks, emit, request, history, config)
            said = response.candidates[0].content if response.candidates else None
            if not (functions and response.function_calls and said and (limit := limit - 1) > 0):
                break
            results = [
                await _answer(run, caller.hooks, emit, functions, call)
                for call in response.function_calls
            ]
            history += (added := [said, types.Content(role="user", parts=results)])
            messages = request.messages + from_request("", added).messages
            request = evolve(request, messages=messages)
        if not (chat or automatic.disable or automatic.ignore_call_history):
            response.automatic_function_calling_history = history[:] if history[asked:] else []
        if run.forgettable and request.messages[asked - 1].role == "user":
            del history[asked:]
        elif said and said.parts:
            history.append(said)
        return response
    finally:
        conversation.state = run.invocation.state
        if chat and history[asked:]:  # After a failure too, as the functions did run.
            chat.record_history(history[asked - 1], history[asked:], True)


def _checked(given: Any) -> Config:
    config = Config.model_validate(given or {})
    if (config.candidate_count or 1) > 1 or config.should_return_http_response:
        raise ValueError(
            "Layers see one candidate and no raw body, so `candidate_count` over 1 and "
            "`should_return_http_response` would bypass them. Leave these out."
        )
    if not all(isinstance(it, types.Tool) or callable(it) for it in config.tools or ()):
        raise ValueError("An MCP session would bypass the hooks. Call it from a function instead.")
    return config


def _contents(given: Any) -> list[types.Content]:
    """The contents that the SDK makes of what it is given: loose parts in a row become one."""

    def read(item: Any) -> types.Content | types.Part:
        if isinstance(item, dict) and ("parts" in item or "role" in item):
            return types.Content.model_validate(item)
        if isinstance(item, types.Content):
            return item
        content = types.UserContent(parts=item)
        return content if isinstance(item, list) else content.parts[0]

    def role(item: types.Content | types.Part) -> str | None:
        if isinstance(item, types.Part):
            return "model" if item.function_call else "user"
        return None

    if given is None or given == []:
        raise ValueError("contents are required.")
    contents: list[Any] = []
    for loose, items in groupby(map(read, given if isinstance(given, list) else [given]), role):
        group: Any = list(items)
        contents += [types.Content(role=loose, parts=group)] if loose else group
    return contents


# The model


async def _ask(
    sdk: Models,
    run: HostCall,
    hooks: Hooks,
    emit: Any,
    request: ModelRequest,
    contents: list[types.Content],
    config: Config,
) -> Response:
    async def ask(ctx: Context, edited: ModelRequest) -> tuple[Outcome[ModelResponse], Response]:
        settings = to_config(edited, config)
        response = await _generate(
            sdk,
            ctx,
            streamed=emit is not None,
            model=edited.model,
            contents=contents_of(edited, request, contents),
            config=settings.model_copy(update={"automatic_function_calling": _MANUAL}),
        )
        return from_response(response, streamed=emit is not None), response

    outcome, native, untouched = await run.model(hooks, AGENT, request, ask, emit)
    if native and untouched:
        response = native
        if isinstance(outcome, Failure):
            response.parsed = None
            for candidate in response.candidates or ():
                candidate.content = unjudged_removed(candidate.content)
    else:
        response = to_response(outcome, native)
    if response.parsed is None and not isinstance(outcome, Failure):
        response.parsed = _parsed(text_of(response), config)
    if emit:
        await emit(response if isinstance(outcome, Failure) else _without_text(response))
    return response


async def _generate(sdk: Models, ctx: Context, *, streamed: bool, **asked: Any) -> Response:
    chunks: list[Response] = []

    async def take(chunk: Response) -> None:
        chunks.append(chunk)
        await ctx.send(TextChunk(text_of(chunk)))

    if isinstance(sdk, models.AsyncModels):
        if not streamed:
            return await sdk.generate_content(**asked)
        stream: Any = await sdk.generate_content_stream(**asked)
        async with aclosing(stream):
            async for chunk in stream:
                await take(chunk)
    else:
        if not streamed:
            return await on_thread(lambda _: sdk.generate_content(**asked), ctx)  # type: ignore[no-any-return]
        stream = sdk.generate_content_stream(**asked)
        while chunk := await on_thread(lambda _: next(stream, None), ctx):
            await take(chunk)
    return merge(chunks)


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


# The functions

Functions = Mapping[str, tuple[Tool, Handler[ToolCall, ToolResult]]]


def _functions(config: Config) -> Functions:
    """The functions to call. As in the SDK, a bare declaration beside them leaves all to you."""
    tools: list[Any] = config.tools or []
    if any(not callable(it) and (it.function_declarations or it.mcp_servers) for it in tools):
        return {}
    return {name_of(fn): _function(fn) for fn in tools if callable(fn)}


@lru_cache(256)
def _function(fn: Callable[..., Any]) -> tuple[Tool, Handler[ToolCall, ToolResult]]:
    made = tool(fn)
    return made, runner_of(made)


async def _answer(
    run: HostCall, hooks: Hooks, emit: Any, functions: Functions, asked: types.FunctionCall
) -> types.Part:
    async def invoke(ctx: Context, call: ToolCall) -> tuple[Outcome[ToolResult], None]:
        if call.name not in functions:
            return Failure(ToolError(f"There is no tool named {call.name!r}.")), None
        if emit:  # This waits for the reader, as one who has left must not set off a function.
            await emit(ToolStarted(call.name, call.id, AGENT))
        return await functions[call.name][1](ctx, call), None

    call = ToolCall(asked.name or "", asked.args or EMPTY, asked.id or f"call_{new_id()}")
    known = functions[call.name][0] if call.name in functions else None
    result, _, _ = await run.tool(hooks, AGENT, known, call, invoke)
    told = {"error" if result.is_error else "result": thaw(result.value)}
    return types.Part(
        function_response=types.FunctionResponse(id=asked.id, name=call.name, response=told)
    )
