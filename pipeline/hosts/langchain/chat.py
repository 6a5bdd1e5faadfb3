"""A chat model that brings the model stack with it, whoever calls it."""

import json
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import aclosing, closing, suppress
from functools import reduce
from typing import Any
from xml.sax.saxutils import escape

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.agents.structured_output import ToolStrategy
from langchain_core import exceptions
from langchain_core.callbacks import AsyncCallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.utils.uuid import uuid7

from pipeline import Context, thaw
from pipeline.hosts.langchain.host import Host
from pipeline.hosts.langchain.messages import History, from_message, to_message
from pipeline.hosts.langchain.model import Request, Response, being_asked, respond
from pipeline.hosts.langchain.streams import Tap, Telling
from pipeline.hosts.langchain.tools import described
from pipeline.hosts.langchain.turn import messages_in, turn_for, turn_in_channel
from pipeline.hosts.langchain.views import hooked, host_of, unhooked
from pipeline.hosts.streams import Emit, blocking, relayed
from pipeline.hosts.translation import Holding
from pipeline.runtime import on_thread, run_blocking
from pipeline.values.ids import new_id

_STRUCTURED = "hookstack_structured"  # A bound option: the one tool is the form of the answer.


class SideCallBlocked(exceptions.ModelError):
    """A layer blocked a call, such as for a summary, whose answer a refusal would pass for."""

    is_retryable = False


def hooked_model(model: BaseChatModel, host: Host | None) -> BaseChatModel:
    """The model inside `host`'s stack or, with none, inside that of the agent that is running."""
    return hooked(model, _Hooked, host)


class _Hooked:
    """For a `BaseChatModel`. These methods are beneath its callbacks, and above its own cache."""

    _stream_chat_model_events = _astream_chat_model_events = None

    def _generate_with_cache(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        if _is_idle(self):
            options.pop(_STRUCTURED, None)
            return unhooked(self)._generate_with_cache(messages, stop, run_manager, **options)  # type: ignore[no-any-return]
        told = _telling(self, run_manager, False, options)
        return run_blocking(_generate(self, messages, stop, options, told, False))

    async def _agenerate_with_cache(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        if _is_idle(self):
            options.pop(_STRUCTURED, None)
            real = unhooked(self)
            return await real._agenerate_with_cache(messages, stop, run_manager, **options)  # type: ignore[no-any-return]
        told = _telling(self, run_manager, True, options)
        return await _generate(self, messages, stop, options, told, True)

    def _stream(self: Any, messages: Any, stop: Any = None, **options: Any) -> Any:
        if _is_idle(self):
            options.pop(_STRUCTURED, None)
            return unhooked(self)._stream(messages, stop, **options)
        return blocking(_chunks(self, messages, stop, options, False))

    def _astream(self: Any, messages: Any, stop: Any = None, **options: Any) -> Any:
        if _is_idle(self):
            options.pop(_STRUCTURED, None)
            return unhooked(self)._astream(messages, stop, **options)
        return _chunks(self, messages, stop, options, True)

    def _should_stream(self: Any, **options: Any) -> bool:
        return unhooked(self)._should_stream(**options)  # type: ignore[no-any-return]

    def bind_tools(self, tools: Any, **options: Any) -> Any:
        bound: Runnable[Any, Any] = super().bind_tools(tools, **options)  # type: ignore[misc]
        is_form = "ls_structured_output_format" in options
        return bound.bind(**{_STRUCTURED: True}) if is_form else bound

    # The methods above are not given the config, which says whose call it is.

    def invoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        with _configured(config):
            return super().invoke(input, config, **options)  # type: ignore[misc]

    async def ainvoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        with _configured(config):
            return await super().ainvoke(input, config, **options)  # type: ignore[misc]

    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        with closing(super().stream(input, config, **options)) as chunks:  # type: ignore[misc]
            with _configured(config):
                first = next(chunks)
            yield first
            yield from chunks

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(super().astream(input, config, **options)) as chunks:  # type: ignore[misc]
            with _configured(config):
                first = await anext(chunks)
            yield first
            async for chunk in chunks:
                yield chunk


def _configured(config: RunnableConfig | None) -> Holding:
    return Holding(var_child_runnable_config, ensure_config(config))


def _is_idle(model: BaseChatModel) -> bool:
    """Whether the stack has let this very call through, or there is none: a middleware whose model
    we have hooked may also be in an agent that has no hooks."""
    host, asking = host_of(model), being_asked.get()
    if host is None:
        return asking is not None or turn_in_channel(ensure_config()) is None
    return asking is not None and asking.root is host.root


def _telling(model: Any, run: Any, is_async: bool, options: dict[str, Any]) -> Telling:
    streams = run and model._should_stream(async_api=is_async, run_manager=run, **options)
    return Telling.of(run if streams else None)


def _chunks(model: Any, messages: Any, stop: Any, options: dict[str, Any], is_async: bool) -> Any:
    def run(emit: Emit) -> Any:
        return _generate(model, messages, stop, options, Telling(emit), is_async)

    options.pop("run_manager", None)
    return relayed(run, lambda chunk: chunk)


async def _generate(
    model: BaseChatModel,
    messages: list[BaseMessage],
    stop: Any,
    options: dict[str, Any],
    told: Telling,
    is_async: bool,
) -> ChatResult:
    config, real, host = ensure_config(), unhooked(model), host_of(model)
    in_agent = turn_in_channel(config)
    turn = turn_for(host, config) if host else in_agent
    assert turn is not None
    # Our middleware takes the hooks off the model for the agent's own calls.
    aside = turn is in_agent or "lc_source" in config.get("metadata", {})
    settings = options | ({} if stop is None else {"stop": stop})
    if (settings.get("n") or vars(real).get("n") or 1) != 1:
        raise ValueError("Layers judge one answer, so the others would be lost. Leave `n` at 1.")
    tools, choice = list(settings.pop("tools", None) or ()), settings.pop("tool_choice", None)
    form = described(tools[0]) if settings.pop(_STRUCTURED, False) and tools else None
    given: Request = ModelRequest(
        model=real,
        messages=_without_blocked(messages, config) if aside else messages,  # type: ignore[arg-type]
        tools=[] if form else tools,
        tool_choice=choice,
        response_format=ToolStrategy({**thaw(form.schema), "title": form.name}) if form else None,
        model_settings=settings,
    )

    async def ask(ctx: Context, request: Request, taps: list[Tap]) -> Response:
        offered = tools if form else _formatted(real, request.tools, tools)
        own = {"tools": offered, "tool_choice": request.tool_choice} if offered else {}
        own = {name: value for name, value in own.items() if value is not None}
        sent = [*filter(None, [request.system_message]), *request.messages]
        result = await _call(ctx, real, sent, request.model_settings | own, taps, is_async)
        said = result.generations[0].message
        calls = getattr(said, "tool_calls", ())
        return ModelResponse([said], calls[0]["args"] if form and calls else None)

    streaming = told.is_heard and not form
    response, block = await respond(turn, config, given, ask, told, streaming, aside)
    if block and aside:
        raise SideCallBlocked(block.message)
    if block and (form or "response_format" in settings or choice in ("any", "required")):
        raise block  # Its caller would parse the refusal, or ask again for ever.
    said: Any = response.result[0]
    if form and response.structured_response is not None and not said.tool_calls:
        call = {"name": form.name, "args": response.structured_response, "id": f"call_{new_id()}"}
        said = said.model_copy(update={"content": "", "tool_calls": [call | {"type": "tool_call"}]})
    elif "response_format" in settings and "parsed" not in said.additional_kwargs:
        with suppress(ValueError):  # OpenAI's parser reads this copy, which an edit has dropped.
            said.additional_kwargs["parsed"] = json.loads(said.text)
    await told.finish(said)
    return ChatResult(generations=[ChatGeneration(message=said)])


def _call(
    ctx: Context, real: Any, messages: Any, options: Any, taps: list[Any], is_async: bool
) -> Awaitable[ChatResult]:
    run = AsyncCallbackManagerForLLMRun(run_id=uuid7(), handlers=taps, inheritable_handlers=[])
    if is_async:
        return real._agenerate_with_cache(messages, run_manager=run, **options)  # type: ignore[no-any-return]
    return on_thread(
        lambda _: real._generate_with_cache(messages, run_manager=run.get_sync(), **options), ctx
    )


def _formatted(model: BaseChatModel, tools: list[Any], before: list[Any]) -> Any:
    """Tools that a layer has made are not yet in the provider's form."""
    if all(tool in before for tool in tools):
        return tools
    return getattr(model.bind_tools(tools), "kwargs", {}).get("tools", tools)


def _without_blocked(messages: list[BaseMessage], config: RunnableConfig) -> list[BaseMessage]:
    """A prompt that quotes the conversation, without the turns that no model may see again."""
    forgotten = History(None, messages_in(config), {}).forgotten
    texts = {part.strip() for one in forgotten for part in one.parts if isinstance(part, str)}
    quotes = sorted({*texts, *map(escape, texts)} - {""}, key=len, reverse=True)

    def blanked(text: str) -> str:
        return reduce(lambda text, quote: text.replace(quote, "[withheld]"), quotes, text)

    def cleaned(message: BaseMessage) -> BaseMessage:
        if message.type != "human" or blanked(message.text) == message.text:
            return message
        return to_message(from_message(message).map_text(blanked))

    return list(map(cleaned, messages))
