"""LangChain's model call, through the model stack."""

import asyncio
from typing import Any

from attrs import evolve
from langchain.agents import middleware as lc
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_config
from langgraph.types import Command
from returns.result import Failure, Success

from pipeline import Context, ModelRequest, ModelResponse, Outcome, TextChunk, thaw
from pipeline.hosts.langchain.history import History, refusal
from pipeline.hosts.langchain.messages import as_json, from_message, to_message, usage_of
from pipeline.hosts.langchain.state import update_of
from pipeline.hosts.langchain.streams import Audience, Tap, telling
from pipeline.hosts.langchain.structured import Format
from pipeline.hosts.langchain.tools import described
from pipeline.hosts.shared import HostCall, restored
from pipeline.values.ids import new_id

Request = lc.ModelRequest[Any]
Response = lc.ModelResponse[Any]

_CUT_OFF = "length", "max_tokens", "MAX_TOKENS"


async def call_model(call: HostCall, given: Request, handler: Any) -> Any:
    """What `wrap_model_call` returns. `handler` takes a context and a request."""
    history, format = History(given.system_message, given.messages), Format(given.response_format)
    request = _from_request(given, history, format)
    audience, loop = Audience(get_config()), asyncio.get_running_loop()

    async def ask(ctx: Context, edited: ModelRequest) -> tuple[Outcome[ModelResponse], Response]:
        async def send(id: str | None, text: str) -> None:
            if listening:  # A thread cannot be stopped, and may go on after a timeout.
                told.offered = id
                await ctx.send(TextChunk(text))

        async def take(id: str | None, text: str) -> None:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send(id, text), loop))

        changed, listening = _to_request(edited, request, given, history), True
        token = var_child_runnable_config.set(audience.unheard(*[Tap(take)] * streaming))
        try:
            native = await handler(ctx, changed)
        finally:
            listening = False
            var_child_runnable_config.reset(token)
        return Success(_from_response(native, format)), native

    streaming = audience.streaming or getattr(given.model, "streaming", None) is True
    # A structured answer may come as a call, after text that is then no part of it.
    streaming &= isinstance(given.response_format, ProviderStrategy | None)
    async with telling(audience, given.model, request.model, list(given.messages)) as told:
        outcome, native, untouched = await call.model(
            request, ask, told.send if streaming else None
        )
        update = update_of(call)
        if isinstance(outcome, Failure):
            response = Response([refusal(outcome.failure().message, call.forgettable)])
            streaming = False
            update["jump_to"] = "end"  # Or the agent would ask again for a structured answer.
        elif native and untouched:
            response = native
        else:
            response = _to_response(outcome.unwrap(), native, format, told.id)
        await told.end(_said(response), streamed=streaming)
    return lc.ExtendedModelResponse(response, Command(update=update) if update else None)


def _said(response: Response) -> AIMessage:
    return next(it for it in response.result if isinstance(it, AIMessage))


def _settings(given: Request) -> dict[str, Any]:
    choice = given.tool_choice
    return given.model_settings | ({} if choice is None else {"tool_choice": choice})


def _from_request(given: Request, history: History, format: Format) -> ModelRequest:
    name = getattr(given.model, "model_name", None) or getattr(given.model, "model", None)
    tools = [described(tool) for tool in given.tools]
    return ModelRequest(
        history.messages,
        history.instructions,
        filter(None, tools),
        format.schema,
        name if isinstance(name, str) else type(given.model).__name__,
        as_json(_settings(given)),
        [as_json(it) for it, tool in zip(given.tools, tools, strict=True) if tool is None],
    )


def _to_request(
    edited: ModelRequest, request: ModelRequest, given: Request, history: History
) -> Request:
    changes = history.restored(edited.instructions, edited.messages)
    if (edited.tools, edited.provider_tools) != (request.tools, request.provider_tools):
        own = {described(tool): tool for tool in given.tools}
        changes["tools"] = [
            own.get(it)
            or {"name": it.name, "description": it.description, "parameters": thaw(it.schema)}
            for it in edited.tools
        ] + thaw(edited.provider_tools)
    settings = restored(edited.settings, request.settings, _settings(given))
    changes |= {"tool_choice": settings.pop("tool_choice", None), "model_settings": settings}
    return given.override(**changes)


def _from_response(native: Response, format: Format) -> ModelResponse:
    said = _said(native)
    message = from_message(said)
    if native.structured_response is not None:
        message = format.spelled_out(message)
    reasons = [said.response_metadata.get(name) for name in ("finish_reason", "stop_reason")]
    finish = "length" if any(reason in _CUT_OFF for reason in reasons) else "stop"
    return ModelResponse(message, usage_of(said), finish)


def _to_response(
    response: ModelResponse, native: Response | None, format: Format, streamed_id: str | None
) -> Response:
    """An edited or a made-up response. Its `structured_response` is parsed from it afresh."""
    answer = format.spelled_out(evolve(response.message, role="model"))
    message: Any = to_message(answer)
    said = native and _said(native)
    # With the id that it was cached under, a message would replace that one in the thread.
    message.id = said.id if said else streamed_id or new_id()
    if said and usage_of(said) == response.usage:
        message.usage_metadata = said.usage_metadata
    elif (usage := response.usage).total_tokens:
        names = "input_tokens", "output_tokens", "total_tokens"
        message.usage_metadata = {name: getattr(usage, name) for name in names}
    if not format.specs or answer.tool_calls or (native and native.structured_response is None):
        return Response([message])
    called = {call["name"] for call in said.tool_calls} if said else set()
    return Response([message], format.parsed(answer.text, called))
