"""Pydantic AI's model request, through the model stack."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RequestUsage
from returns.result import Failure, Success

from pipeline import (
    Blocked,
    Context,
    Crashed,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Outcome,
    TextChunk,
    Tool,
    ToolCall,
    Usage,
    thaw,
)
from pipeline.formats.errors import WITHHELD
from pipeline.hosts.pydantic_ai.messages import (
    as_json,
    noted,
    read_response,
    same,
    written_response,
)
from pipeline.hosts.pydantic_ai.turn import AgentTurn, calling
from pipeline.hosts.streams import Emit, relayed
from pipeline.hosts.translation import (
    Declared,
    ModelInfo,
    called_again,
    restored,
    spelled_out,
)

_UNSHOWN = ("extra_headers", "timeout")  # The one may hold a key, and neither shapes an answer.
_SHAPING = (
    "output_mode",
    "prompted_output_template",
    "allow_text_output",
    "allow_image_output",
    "thinking",
    "tool_visibility",
)
_FINISHED: dict[Any, str] = {None: "stop", "tool_call": "stop"}
_PROVIDERS = {"google": "gcp.gen_ai", "google-cloud": "gcp.vertex_ai", "bedrock": "aws.bedrock"}


class HookedModel(WrapperModel):
    """Whichever model serves an attempt: the agent's, a run's, an override or a fallback."""

    def __init__(self, wrapped: Model, turn: AgentTurn) -> None:
        super().__init__(wrapped)
        self.turn = turn

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        return await _Exchange(self, messages, model_settings, model_request_parameters).run()

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        exchange = _Exchange(self, messages, model_settings, model_request_parameters, run_context)
        stream = _Stream(exchange)
        async with aclosing(stream.items):
            await stream.start()
            yield stream

    async def count_tokens(self, *args: Any, **options: Any) -> RequestUsage:
        self.turn.refuse(
            "model",
            "token-count-skips-model-layers",
            "`count_tokens_before_request` sends the messages to the provider as they are before "
            "the `model` layers. Turn it off, and limit spend with `middlewares.budget`.",
        )
        return await super().count_tokens(*args, **options)


def declared(definition: ToolDefinition, handler: Any = None) -> Tool:
    """A tool as layers see it."""
    return Tool(
        definition.name,
        definition.description or "",
        definition.parameters_json_schema,
        handler or Declared(definition),
        metadata=as_json(definition.metadata) if definition.metadata else {},
    )


class _Exchange:
    """One request and its response."""

    def __init__(
        self,
        hooked: HookedModel,
        messages: list[ai.ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        ctx: RunContext[Any] | None = None,
    ) -> None:
        self.model, self.turn, self.parameters = hooked.wrapped, hooked.turn, parameters
        self.live: StreamedResponse | None = None
        self._ctx, self._settings = ctx or self.turn.ctx, settings
        self._history = self.turn.history(self._ctx, messages)
        self._answers = [tool.name for tool in parameters.output_tools]
        said = [
            part.content for part in (*self._history.system, *(parameters.instruction_parts or ()))
        ]
        self._request = ModelRequest(
            self._history.messages,
            "\n\n".join(said),
            map(declared, parameters.function_tools),
            _output_schema(parameters),
            self.model.model_name,
            _shown(settings),
            [{"type": tool.kind, "id": tool.unique_id} for tool in parameters.native_tools],
        )

    async def run(self, emit: Emit | None = None) -> ai.ModelResponse:
        """What left the stack. With `emit`, the model streams."""
        turn, self._streams = self.turn, emit is not None
        if any(tool.kind == "external" for tool in self.parameters.function_tools):
            turn.refuse(
                "tool",
                "external-tools-skip-tool-layers",
                "Pydantic AI hands a call of an external tool to you without asking the `tool` "
                "layers. Make it a function tool that raises `CallDeferred`.",
            )
        within = turn.within(self._ctx, self._history, emit and partial(self._send, emit))
        with calling(None):
            outcome, native, untouched = await turn.host.model(
                self._request, self._ask, within, about=self._about
            )
        if native and untouched and self._keeps_data(outcome, native):
            response = native
        elif isinstance(outcome, Success):
            response = self._written(outcome.unwrap(), native)
        else:
            response = self._refusal(outcome.failure(), native)
        await turn.keep(self._ctx, response)
        return response

    @property
    def resolved(self) -> ModelRequestParameters:
        """The parameters of a stream, once its model has chosen how an answer is to come."""
        return self.live.model_request_parameters if self.live else self.parameters

    async def _send(self, emit: Emit, chunk: TextChunk) -> None:
        if not self.resolved.output_tools:  # Or it may spell out a call, which arrives whole.
            await emit(chunk)

    def _about(self) -> ModelInfo:
        model, given = self.model, self.parameters
        unshown = [getattr(given, name) for name in _SHAPING]
        # A native tool may hold a token.
        unshown += [self._answers, sha256(repr(given.native_tools).encode()).hexdigest()]
        provider = _PROVIDERS.get(model.system, model.system)
        fingerprint = [type(model).__name__, _shown(model.settings), as_json(unshown)]
        return ModelInfo(provider, model.base_url or "", fingerprint)

    async def _ask(
        self, ctx: Context, request: ModelRequest
    ) -> tuple[Outcome[ModelResponse], ai.ModelResponse]:
        model, asking = self._chosen(request.model), self._asking(request)
        if not self._streams:
            native = await model.request(*asking)
            return self._read(native), native
        async with model.request_stream(*asking, self._ctx) as self.live:
            async for event in self.live:
                if text := _text_of(event):
                    await ctx.send(TextChunk(text))
        native = self.live.get()
        return self._read(native), native

    # The request, after the layers' edits

    def _chosen(self, name: str) -> Model:
        model: Any = self.model
        if name == self._request.model:
            return self.model
        if isinstance(model, WrapperModel) or model.provider is None:
            raise Crashed(
                f"A layer asked for the model {name!r}, but a {type(model).__name__} has no one "
                "provider to ask for it. Use Pydantic AI's `SelectModel` or `ModelFallback`."
            )
        return type(model)(name, provider=model.provider, settings=model.settings)  # type: ignore[no-any-return]

    def _asking(self, request: ModelRequest) -> tuple[Any, Any, ModelRequestParameters]:
        was, given = self._request, self.parameters
        changes: dict[str, Any] = {}
        keeps_system = request.instructions.startswith(was.instructions)
        if request.instructions != was.instructions:
            kept = (given.instruction_parts or []) if keeps_system else []
            added = request.instructions.removeprefix(was.instructions).strip()
            parts = [ai.InstructionPart(added, dynamic=True)] if added else []
            changes["instruction_parts"] = [*kept, *parts]
        if request.tools != was.tools:
            changes["function_tools"] = [_definition(tool) for tool in request.tools]
        if request.provider_tools != was.provider_tools:
            if any(spec not in was.provider_tools for spec in request.provider_tools):
                raise Crashed("A layer may only remove provider tools. Add a `NativeTool` instead.")
            pairs = zip(given.native_tools, was.provider_tools, strict=True)
            changes["native_tools"] = [own for own, spec in pairs if spec in request.provider_tools]
        if request.output_schema != was.output_schema:
            raise Crashed("A layer cannot change `output_schema`, as the agent's type parses it.")
        messages = self._history.written(request.messages, keeps_system)
        return messages, self._settings_of(request), replace(given, **changes) if changes else given

    def _settings_of(self, request: ModelRequest) -> Any:
        was, given = self._request, dict(self._settings or {})
        if (request.settings, request.tools) == (was.settings, was.tools):
            return self._settings
        unshown = {name: given[name] for name in _UNSHOWN if name in given}
        settings = unshown | restored(request.settings, was.settings, given)
        hidden = {tool.name for tool in was.tools} - {tool.name for tool in request.tools}
        choice = settings.get("tool_choice")
        if isinstance(choice, list):
            settings["tool_choice"] = [name for name in choice if name not in hidden] or "none"
        elif isinstance(choice, ToolOrOutput):
            left = [name for name in choice.function_tools if name not in hidden]
            settings["tool_choice"] = ToolOrOutput(left)
        elif choice == "required" and not request.tools:
            settings["tool_choice"] = "auto"
        return settings

    # The response

    def _read(self, native: ai.ModelResponse) -> Outcome[ModelResponse]:
        message, spent = spelled_out(read_response(native), self._answers), native.usage
        usage = Usage(
            spent.input_tokens,
            spent.output_tokens,
            spent.cache_read_tokens,
            spent.cache_write_tokens,
        )
        if native.finish_reason == "content_filter" and not any(message.parts):
            return Failure(Blocked(WITHHELD, reason="content_filter", usage=usage))
        finish = _FINISHED.get(native.finish_reason) or str(native.finish_reason)
        if native.state != "complete":
            finish = native.state
        elif finish == "stop" and not any(message.parts):
            return Failure(
                ModelError("The model gave an empty answer.", retryable=True, usage=usage)
            )
        return Success(ModelResponse(message, usage, finish, model=native.model_name or ""))

    def _keeps_data(self, outcome: Outcome[ModelResponse], native: ai.ModelResponse) -> bool:
        """Equal text may still have lost its citations."""
        if isinstance(outcome, Failure):
            return True
        return same(outcome.unwrap().message, spelled_out(read_response(native), self._answers))

    def _written(self, said: ModelResponse, native: ai.ModelResponse | None) -> ai.ModelResponse:
        message = called_again(said.message)
        if self._answers and not (
            native or message.tool_calls or self.parameters.allow_text_output
        ):
            message = _as_answer(message, self._answers[0])
        response = written_response(message, native)
        if native is None:
            response.model_name = said.model or self.model.model_name
            response.provider_name = self.model.system
        return response

    def _refusal(self, block: Any, native: ai.ModelResponse | None) -> ai.ModelResponse:
        """The block as a reply. It is raised if the agent takes no text, or has rejected it."""
        given = self.parameters
        if self.turn.has_refused or not given.allow_text_output or given.output_object:
            raise block
        self.turn.has_refused = True
        response = ai.ModelResponse(
            [ai.TextPart(block.message)],
            usage=native.usage if native else RequestUsage(),
            model_name=self.model.model_name,
        )
        response.metadata = noted(response, refusal=self.turn.host.forgettable)
        return response


def _shown(settings: Mapping[str, Any] | None) -> Any:
    shown = {name: value for name, value in (settings or {}).items() if name not in _UNSHOWN}
    return shown and as_json(shown)


def _output_schema(parameters: ModelRequestParameters) -> Mapping[str, Any] | None:
    if parameters.output_object:
        return parameters.output_object.json_schema
    schemas = [tool.parameters_json_schema for tool in parameters.output_tools]
    return {"anyOf": schemas} if len(schemas) > 1 else next(iter(schemas), None)


def _definition(tool: Tool) -> ToolDefinition:
    native = tool.handler.native if isinstance(tool.handler, Declared) else None
    if native and declared(native, tool.handler) == tool:
        return native  # type: ignore[no-any-return]
    shown = {"description": tool.description, "parameters_json_schema": thaw(tool.schema)}
    return replace(native or ToolDefinition(name=tool.name), name=tool.name, **shown)


def _as_answer(message: Message, name: str) -> Message:
    """A layer's own JSON text, as the call by which this agent takes an answer."""
    with suppress(ValueError, TypeError):
        return Message.model(ToolCall(name, json.loads(message.text)))
    return message


def _text_of(event: Any) -> str:
    if isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.TextPart):
        return event.part.content
    if isinstance(event, ai.PartDeltaEvent) and isinstance(event.delta, ai.TextPartDelta):
        return event.delta.content_delta
    return ""


class _Stream(StreamedResponse):
    """Text as it leaves the stack, and then the other parts of the response."""

    def __init__(self, exchange: _Exchange) -> None:
        super().__init__(exchange.parameters)
        self.items: AsyncGenerator[Any, None] = relayed(self._run, lambda chunk: chunk.text)
        self._exchange, self._began = exchange, datetime.now(UTC)
        self._response: ai.ModelResponse | None = None

    async def _run(self, emit: Emit) -> None:
        self._task = asyncio.current_task()
        await emit(await self._exchange.run(emit))

    async def start(self) -> None:
        """Wait for something to show. Until then, a failure may still move to a fallback model."""
        self._first = await anext(self.items)
        self.model_request_parameters = self._exchange.resolved

    async def _get_event_iterator(self) -> AsyncIterator[ai.ModelResponseStreamEvent]:
        item, sent = self._first, []
        while isinstance(item, str) and not self.cancelled:
            sent.append(item)
            for event in self._parts_manager.handle_text_delta(vendor_part_id=0, content=item):
                yield event
            try:
                item = await anext(self.items)
            except asyncio.CancelledError:
                if not self.cancelled:
                    raise
        if self.cancelled:
            return
        parts = list(item.parts)
        if sent:
            parts = [part for part in parts if not isinstance(part, ai.TextPart)]
            text = "".join(part.content for part in item.parts if isinstance(part, ai.TextPart))
            if text != "".join(sent):  # It was blocked part way. This replaces the part.
                yield self._parts_manager.handle_part(vendor_part_id=0, part=ai.TextPart(text))
        for part in parts:
            yield self._parts_manager.handle_part(vendor_part_id=None, part=part)
        self._response = item
        for name in "provider_response_id", "provider_details", "finish_reason", "state":
            setattr(self, name, getattr(item, name))

    def get(self) -> ai.ModelResponse:
        if self._response is None:
            return super().get()
        return replace(
            self._response, failed_attempts=self.failed_attempts or self._response.failed_attempts
        )

    async def close_stream(self) -> None:
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])

    @property
    def usage(self) -> RequestUsage:
        source = self._response or self._exchange.live
        return source.usage if source else RequestUsage()

    @property
    def model_name(self) -> str:
        source = self._response or self._exchange.live or self._exchange.model
        return source.model_name or ""

    @property
    def provider_name(self) -> str | None:
        source = self._response or self._exchange.live
        return source.provider_name if source else None

    @property
    def provider_url(self) -> str | None:
        source = self._response or self._exchange.live
        return source.provider_url if source else None

    @property
    def timestamp(self) -> datetime:
        source = self._response or self._exchange.live
        return source.timestamp if source else self._began
