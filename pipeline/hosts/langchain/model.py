"""An agent's model calls, through the model stack."""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache
from typing import Any

from attrs import evolve
from langchain.agents import middleware as lc
from langchain.agents.structured_output import OutputToolBinding, ProviderStrategy, ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import RunnableBinding, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command
from returns.result import Failure, Success

from pipeline import (
    Blocked,
    Context,
    Crashed,
    HookError,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Outcome,
    TextChunk,
    thaw,
)
from pipeline.formats.errors import WITHHELD
from pipeline.hosts.langchain.host import Host, shared_by
from pipeline.hosts.langchain.messages import (
    History,
    from_message,
    redacted,
    refusal,
    reworded,
    to_message,
    usage_of,
)
from pipeline.hosts.langchain.streams import (
    Audience,
    Tap,
    Telling,
    end_model_run,
    start_model_run,
    traced_as,
)
from pipeline.hosts.langchain.tools import described
from pipeline.hosts.langchain.turn import Turn
from pipeline.hosts.langchain.views import is_hooked, unhooked_from
from pipeline.hosts.translation import (
    Holding,
    ModelInfo,
    as_json,
    latest_question,
    restored,
    spelled_out,
)
from pipeline.runtime import Problem, Runtime, refuse
from pipeline.values.ids import new_id

Request = lc.ModelRequest[Any]
Response = lc.ModelResponse[Any]

_CUT_OFF = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
_FILTERED = {"content_filter", "content_filtered", "guardrail_intervened", "safety"}
_FILTERED |= {"recitation", "blocklist", "prohibited_content", "spii", "image_safety"}
# OpenTelemetry's names, where LangChain's differ.
_PROVIDERS = {
    "google_genai": "gcp.gen_ai",
    "google_vertexai": "gcp.vertex_ai",
    "amazon_bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_ADDRESSES = "openai_api_base", "anthropic_api_url", "base_url", "azure_endpoint", "endpoint_url"
_NO_SETTING = re.compile("key|token(?!s)|secret|header|credential|password|^(metadata|profile)$")

# During a real call, the host whose stack has let it through.
being_asked: ContextVar[Host | None] = ContextVar("hookstack_langchain_model", default=None)


class Format:
    """`specs` describe the kinds of answer that a request accepts. Plain text has none."""

    def __init__(self, wanted: Any) -> None:
        self.specs: list[Any] = []
        if isinstance(wanted, ProviderStrategy):
            self.specs = [wanted.schema_spec]
        elif wanted is not None:
            strategy = wanted if isinstance(wanted, ToolStrategy) else ToolStrategy(wanted.schema)
            self.specs = strategy.schema_specs

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """The request's `output_schema`."""
        schemas = [spec.json_schema for spec in self.specs]
        return {"anyOf": schemas} if schemas[1:] else next(iter(schemas), None)

    def spelled_out(self, message: Message) -> Message:
        """A structured answer that came as a tool call, as text. Any other message is as it was."""
        spelled = spelled_out(message, {spec.name for spec in self.specs})
        if spelled is message:
            return message
        # The answer stays text here, so it must not be written as its call's block.
        return evolve(
            spelled, parts=[str(one) if isinstance(one, str) else one for one in spelled.parts]
        )

    def parsed(self, text: str, called: Collection[str]) -> Any:
        """The `structured_response` in a text: of the kind that the model `called`, if it did."""
        for spec in [spec for spec in self.specs if spec.name in called] or self.specs:
            with suppress(ValueError):
                return OutputToolBinding.from_schema_spec(spec).parse(json.loads(text))
        raise ModelError("The answer that left the model stack does not fit the `response_format`.")


async def call_model(turn: Turn, given: Request, handler: Any) -> Any:
    """What `wrap_model_call` returns. `handler` takes a context and a request."""
    config = get_config()
    audience = Audience(config)
    if is_hooked(given.model):
        given = given.override(model=unhooked_from(given.model, turn.host))

    async def ask(ctx: Context, request: Request, taps: list[Tap]) -> Any:
        with Holding(var_child_runnable_config, audience.unheard(*taps)):
            return await handler(ctx, request)

    streaming = audience.streaming or vars(given.model).get("streaming") is True
    # A structured answer may come as a call, after text that is then no part of it.
    streaming &= isinstance(given.response_format, ProviderStrategy | None)
    if turn.said is not None:
        turn.said.append("")  # The stack was asked, even if this raises.
    run = await start_model_run(audience, given) if audience.handlers else None
    try:
        told = Telling.of(run)
        response, block = await respond(turn, config, given, ask, told, streaming)
        if streaming and not block:
            await told.finish(_said(response))
        if run:
            await end_model_run(run, given.model, _said(response))
    except BaseException as error:
        if run:
            await run.on_llm_error(error)
        raise
    if turn.said is not None:
        turn.said.append(_said(response).text)
    return _ending(response) if block else response


def _ending(response: Response) -> Any:
    """Or the agent would ask again for a structured answer."""
    return lc.ExtendedModelResponse(response, Command(update={"jump_to": "end"}))


def refused(text: str) -> Any:
    """What `wrap_model_call` returns for a turn that a middleware's own call has had blocked."""
    return _ending(lc.ModelResponse([refusal(text, forgettable=False)]))


def is_unjudged(turn: Turn, response: Response) -> bool:
    """Whether another middleware has made up this response, or has changed its text."""
    texts = {one.text for one in response.result if isinstance(one, AIMessage)}
    return not turn.said or not texts <= set(turn.said)


async def second_look(turn: Turn, given: Request, response: Response) -> Any:
    """Such a response, judged. One that the stack has counted or cached is only screened."""
    layers = turn.host.screens if turn.said else None
    if turn.said:
        unpaid = _said(response).model_copy(update={"usage_metadata": None})
        shown = lc.ModelResponse([unpaid], response.structured_response)
    else:
        shown = response

    async def ask(*_: Any) -> Response:
        return shown

    judged, block = await respond(turn, get_config(), given, ask, Telling(None), layers=layers)
    return _ending(judged) if block else response if judged is shown else judged


async def respond(
    turn: Turn,
    config: RunnableConfig,
    given: Request,
    ask: Callable[[Context, Request, list[Tap]], Awaitable[Response]],
    told: Telling,
    streaming: bool = False,
    aside: bool = False,
    layers: Runtime | None = None,
) -> tuple[Response, HookError | None]:
    """The response that left the stack, and the block if it is a refusal."""
    history = History(given.system_message, given.messages, turn.known)
    format = Format(given.response_format)
    request = _from_request(given, history, format)
    if turn.host.hooks.tool:
        refuse(_own_tools(given), turn.host.hooks.waive)
        shared_by(turn.host.hooks).spelling.check([tool.name for tool in request.tools])
    await turn.greet(config)

    async def real(ctx: Context, edited: ModelRequest) -> tuple[Outcome[ModelResponse], Response]:
        for name in "model", "output_schema":
            if getattr(edited, name) != getattr(request, name):
                raise Crashed(f"LangChain cannot follow a layer's edit of `request.{name}`.")
        asked = _to_request(edited, request, given, history)
        try:
            with Holding(being_asked, turn.host):
                if streaming:
                    with _tapped(ctx, told) as tap:
                        native = await ask(ctx, asked, [tap])
                else:
                    native = await ask(ctx, asked, [])
        except Exception as error:
            raise reworded(ctx, error) from error.__cause__
        if native.result[1:] and native.structured_response is None and format.specs:
            # An answer that does not fit stays in the thread, as a call and its error.
            native = lc.ModelResponse([redacted(ctx, message) for message in native.result])
        return _from_response(native, format), native

    with turn.calling():
        question = latest_question(request.messages)
        within = turn.within(config, question, told.send if streaming else None, aside, layers)
        outcome, native, untouched = await (turn.calls.ask if aside else turn.calls.model)(
            request,
            real,
            within,
            about=lambda: _about(given.model, history.unshown),
            at=(new_id(),),
            signals=(GraphBubbleUp,),
        )
    turn.write(config, unless_only="tool_ran")  # A tool that failed has written that itself.
    if isinstance(outcome, Failure):
        if native and untouched:
            return _without_unjudged(native) if turn.host.hooks.model else native, None
        block = outcome.failure()
        return lc.ModelResponse([refusal(block.message, turn.calls.forgettable)]), block
    if native and untouched:
        return native, None
    return _to_response(outcome.unwrap(), native, format, told.id), None


def _without_unjudged(native: Response) -> Response:
    """An answer that its provider cut off, without its text and calls: layers saw only a block."""
    said = _said(native)
    if not (said.content or said.tool_calls):
        return native
    blank: Any = to_message(evolve(from_message(said).with_text(""), parts=()))
    blank.usage_metadata = said.usage_metadata
    return lc.ModelResponse([blank])


def _own_tools(given: Request) -> Iterator[Problem]:
    fields = vars(given.model)
    options = [fields.get(name) for name in ("model_kwargs", "extra_body", "kwargs")]
    options += [given.model_settings, {"mcp_servers": fields.get("mcp_servers")}]
    used = {k for one in options if type(one) is dict for k in one if one[k] not in (None, [])}
    for name in "tools", "mcp_servers", "web_search_options":
        if name in used:
            yield Problem(
                f"model-{name}-skip-tool-layers",
                f"The model has `{name}` in its own settings, where no `tool` layer can judge "
                "them. Give the agent the provider's tools in `tools=[...]` instead.",
            )


@contextmanager
def _tapped(ctx: Context, told: Telling) -> Iterator[Tap]:
    """A callback that sends the real model's text into the stack, from any thread."""
    loop, listening = asyncio.get_running_loop(), True

    async def send(chunk: AIMessageChunk) -> None:
        if listening:  # A thread cannot be stopped, and may go on after a timeout.
            told.offered = chunk
            await ctx.send(TextChunk(str(chunk.text)))

    async def take(chunk: AIMessageChunk) -> None:
        if asyncio.get_running_loop() is loop:
            await send(chunk)
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send(chunk), loop))

    try:
        yield Tap(take)
    finally:
        listening = False


def _name_of(model: Any) -> str:
    """The model's name at its provider, or else that of its class."""
    for field in _name_fields(model.__class__):
        if (name := getattr(model, field, None)) and isinstance(name, str):
            return name
    return type(model).__name__


@lru_cache(256)
def _name_fields(kind: Any) -> list[str]:
    """Those that such a model may have, as pydantic is slow to find that it has not."""
    names = ["model_name", "model", "model_id"]
    if not issubclass(kind, BaseChatModel) or kind.model_config.get("extra") == "allow":
        return names
    return [name for name in names if name in kind.model_fields or hasattr(kind, name)]


def _about(model: Any, unshown: list[Any]) -> ModelInfo:
    """Whose model it is, and what its answer depends on that a request does not show."""
    bound = unshown
    while isinstance(model, RunnableBinding):
        bound, model = [*bound, as_json(model.kwargs)], model.bound
    settings = _own_settings(model)
    provider = settings.get("ls_provider", "")
    url = next(filter(None, map(vars(model).get, _ADDRESSES)), "")
    return ModelInfo(_PROVIDERS.get(provider, provider), str(url), [settings, *bound])


def _own_settings(model: Any) -> Any:
    """What LangChain's own cache knows a model by, which leaves much out, and its plain fields."""
    names, plain = _setting_fields(model.__class__)
    settings = {
        k: value for k, value in vars(model).items() if k in names and isinstance(value, plain)
    }
    settings |= {**getattr(model, "_identifying_params", {}), **traced_as(model)}
    return as_json({k: value for k, value in settings.items() if not _NO_SETTING.search(k)})


@lru_cache(256)
def _setting_fields(kind: Any) -> tuple[frozenset[str], tuple[type, ...]]:
    """In a class of your own, a list or an int may be a record of its calls, and no setting."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    is_providers = any(name.startswith("langchain_") for name in packages - {"langchain_core"})
    plain = (str, float, Enum, *((int, list, tuple, dict) if is_providers else ()))
    return frozenset(getattr(kind, "model_fields", ())), plain


def _outcome_of(said: AIMessage, message: Message) -> Outcome[ModelResponse]:
    """What a model's answer would be on our runner."""
    metadata = said.response_metadata
    reasons = [metadata.get(name) for name in ("finish_reason", "stop_reason", "stopReason")]
    reasons.append((metadata.get("incomplete_details") or {}).get("reason"))
    words = {str(reason).lower() for reason in reasons if reason}
    refuses = "refusal" in words or bool(said.additional_kwargs.get("refusal"))
    if words & _FILTERED or (refuses and not message.text):
        reason = min(words & _FILTERED, default="refusal")
        return Failure(Blocked(WITHHELD, reason=reason, usage=usage_of(said)))
    if not message.parts:
        empty = "The model gave an empty answer."
        return Failure(ModelError(empty, retryable=True, usage=usage_of(said)))
    # A model that words its own refusal has answered, so layers judge that text. None caches it.
    finish = "refusal" if refuses else "length" if words & _CUT_OFF else "stop"
    model = str(metadata.get("model_name") or "")
    return Success(ModelResponse(message, usage_of(said), finish, model=model))


def _said(response: Response) -> AIMessage:
    return next((one for one in response.result if isinstance(one, AIMessage)), None) or AIMessage(
        ""
    )


def _settings(given: Request) -> dict[str, Any]:
    choice = given.tool_choice
    return given.model_settings | ({} if choice is None else {"tool_choice": choice})


def _from_request(given: Request, history: History, format: Format) -> ModelRequest:
    tools = [described(tool) for tool in given.tools]
    return ModelRequest(
        tuple(history.messages),
        history.instructions,
        filter(None, tools),
        format.schema,
        _name_of(given.model),
        as_json(_settings(given)),
        [as_json(one) for one, tool in zip(given.tools, tools, strict=True) if tool is None],
    )


def _to_request(
    edited: ModelRequest, request: ModelRequest, given: Request, history: History
) -> Request:
    if edited is request and history.is_whole:
        return given
    changes = history.restored(edited.instructions, edited.messages)
    if (edited.tools, edited.provider_tools) != (request.tools, request.provider_tools):
        own = {described(tool): tool for tool in given.tools}
        changes["tools"] = [
            own.get(one)
            or {"name": one.name, "description": one.description, "parameters": thaw(one.schema)}
            for one in edited.tools
        ] + thaw(edited.provider_tools)
    settings = restored(edited.settings, request.settings, _settings(given))
    changes |= {"tool_choice": settings.pop("tool_choice", None), "model_settings": settings}
    return given.override(**changes)


def _from_response(native: Response, format: Format) -> Outcome[ModelResponse]:
    said = _said(native)
    message = from_message(said)
    if native.structured_response is not None:
        message = format.spelled_out(message)
    return _outcome_of(said, message)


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
        errors = native.result[1:] if native and answer.tool_calls else []
        ids = {call.id for call in answer.tool_calls}
        return lc.ModelResponse(
            [message, *(one for one in errors if getattr(one, "tool_call_id", None) in ids)]
        )
    called = {call["name"] for call in said.tool_calls} if said else set()
    return lc.ModelResponse([message], format.parsed(answer.text, called))
