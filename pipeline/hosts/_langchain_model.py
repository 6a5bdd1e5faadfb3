"""LangChain's model call, through the model stack."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve
from langchain.agents import middleware as lc
from langchain.agents.structured_output import (
    OutputToolBinding,
    ProviderStrategy,
    ToolStrategy,
)
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_config
from langgraph.types import Command
from returns.result import Failure, Success

from pipeline.context import Context
from pipeline.events import TextChunk
from pipeline.failures import Crashed, ModelError
from pipeline.frozen import as_text, thaw
from pipeline.hooks import Hooks
from pipeline.hosts._calls import HostCall
from pipeline.hosts._langchain_messages import (
    BLOCKED,
    KEY,
    History,
    as_json,
    from_message,
    to_message,
    usage_of,
)
from pipeline.hosts._langchain_state import CHANNEL, packed
from pipeline.hosts._langchain_streams import Audience, Tap, telling
from pipeline.hosts._langchain_tools import agent_name, described
from pipeline.layer import Outcome
from pipeline.messages import Message, Thought, ToolCall
from pipeline.payloads import ModelRequest, ModelResponse
from pipeline.run import new_id

Request = lc.ModelRequest[Any]
Response = lc.ModelResponse[Any]

_CUT_OFF = "length", "max_tokens", "MAX_TOKENS"


async def call_model(call: HostCall, hooks: Hooks, given: Request, handler: Any) -> Any:
    """What `wrap_model_call` returns. `handler` takes a context and a request."""
    history = History(given.system_message, given.messages)
    request = _from_request(given, history)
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
        return Success(_from_response(native, given)), native

    streaming = audience.streaming or getattr(given.model, "streaming", None) is True
    # A structured answer may come as a call, after text that is then no part of it.
    streaming &= isinstance(given.response_format, ProviderStrategy | None)
    async with telling(audience, given.model, list(given.messages)) as told:
        outcome, native, untouched = await call.model(
            hooks, agent_name(), request, ask, told.send if streaming else None
        )
        update: dict[str, Any] = {CHANNEL: packed(call.effects)} if call.effects else {}
        if isinstance(outcome, Failure):
            marked = {BLOCKED: call.forgettable}
            refusal = AIMessage(outcome.failure().message, id=new_id(), response_metadata=marked)
            response, streaming = Response([refusal]), False
            update["jump_to"] = "end"  # Or the agent would ask again for a structured answer.
        elif native and untouched:
            response = native
        else:
            response = _to_response(outcome.unwrap(), native, given, told.id)
        await told.end(_said(response), streamed=streaming)
    return lc.ExtendedModelResponse(response, Command(update=update) if update else None)


def _said(response: Response) -> AIMessage:
    return next(it for it in response.result if isinstance(it, AIMessage))


def _from_request(given: Request, history: History) -> ModelRequest:
    model, choice = given.model, given.tool_choice
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    schemas = [spec.json_schema for spec in _specs(given)]
    tools = [described(tool) for tool in given.tools]
    return ModelRequest(
        history.messages,
        history.instructions,
        filter(None, tools),
        {"anyOf": schemas} if schemas[1:] else next(iter(schemas), None),
        name if isinstance(name, str) else type(model).__name__,
        as_json(given.model_settings | ({} if choice is None else {"tool_choice": choice})),
        [as_json(it) for it, tool in zip(given.tools, tools, strict=True) if tool is None],
    )


def _to_request(
    edited: ModelRequest, request: ModelRequest, given: Request, history: History
) -> Request:
    for name in "model", "output_schema":
        if getattr(edited, name) != getattr(request, name):
            raise Crashed(f"LangChain cannot follow a layer's edit of `request.{name}`.")
    changes = history.restored(edited.instructions, edited.messages)
    if (edited.tools, edited.provider_tools) != (request.tools, request.provider_tools):
        own = {described(tool): tool for tool in given.tools}
        changes["tools"] = [
            own.get(it)
            or {"name": it.name, "description": it.description, "parameters": thaw(it.schema)}
            for it in edited.tools
        ] + thaw(edited.provider_tools)
    if edited.settings != request.settings:
        originals: Mapping[str, Any] = given.model_settings | {"tool_choice": given.tool_choice}
        settings = {
            name: originals.get(name) if it == request.settings.get(name) else thaw(it)
            for name, it in edited.settings.items()
        }
        changes |= {"tool_choice": settings.pop("tool_choice", None), "model_settings": settings}
    return given.override(**changes)


def _from_response(native: Response, given: Request) -> ModelResponse:
    said = _said(native)
    message = from_message(said)
    if native.structured_response is not None:
        message = _spelled_out(message, _specs(given))
    reasons = [said.response_metadata.get(name) for name in ("finish_reason", "stop_reason")]
    finish = "length" if any(reason in _CUT_OFF for reason in reasons) else "stop"
    return ModelResponse(message, usage_of(said), finish)


def _to_response(
    response: ModelResponse, native: Response | None, given: Request, streamed_id: str | None
) -> Response:
    """An edited or a made-up response. Its `structured_response` is parsed from it afresh."""
    specs = _specs(given)
    answer = _spelled_out(evolve(response.message, role="model"), specs)
    message: Any = to_message(answer)
    said = native and _said(native)
    # With the id that it was cached under, a message would replace that one in the thread.
    message.id = said.id if said else streamed_id or new_id()
    if said and usage_of(said) == response.usage:
        message.usage_metadata = said.usage_metadata
    elif (usage := response.usage).total_tokens:
        names = "input_tokens", "output_tokens", "total_tokens"
        message.usage_metadata = {name: getattr(usage, name) for name in names}
    if not specs or message.tool_calls or (native and native.structured_response is None):
        return Response([message])
    chosen = [
        spec for spec in specs if said and spec.name in {it["name"] for it in said.tool_calls}
    ]
    for spec in chosen or specs:
        with suppress(ValueError):
            parsed = OutputToolBinding.from_schema_spec(spec).parse(json.loads(answer.text))
            return Response([message], parsed)
    raise ModelError("The answer, as it left the model stack, does not fit the `response_format`.")


def _spelled_out(message: Message, specs: list[Any]) -> Message:
    """A structured answer that came as a tool call, as the JSON text that layers expect."""
    calls = message.tool_calls
    if len(calls) != 1 or calls[0].name not in {spec.name for spec in specs}:
        return message
    aside = [Thought(message.text, {KEY: {"type": "text"}})] if message.text else []
    others = [it for it in message.parts if not isinstance(it, str | ToolCall)]
    return evolve(message, parts=[*others, *aside, as_text(calls[0].args)])


def _specs(given: Request) -> list[Any]:
    if (wanted := given.response_format) is None:
        return []
    if isinstance(wanted, ProviderStrategy):
        return [wanted.schema_spec]
    strategy: Any = wanted if isinstance(wanted, ToolStrategy) else ToolStrategy(wanted.schema)
    return list(strategy.schema_specs)
