"""Spans and metrics by the OpenTelemetry GenAI conventions, as of their version 1.41."""

import json
from time import perf_counter
from typing import Any

from returns.result import Success

from middlewares._parts.calls import CANCELLED, ending, error_type, subject
from middlewares._parts.options import (
    check_type,
    given,
)
from middlewares.pii.rewriting import FOR_OBSERVERS
from pipeline import (
    AgentCall,
    Context,
    Handler,
    Layer,
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Part,
    Reply,
    Thought,
    ToolCall,
    ToolResult,
    describe,
    streaming,
)

__all__ = ["otel"]

# For each hook point: the operation, and the attribute that names what it calls.
_OPERATIONS = {
    "run": ("invoke_workflow", "gen_ai.workflow.name"),
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "model": ("chat", "gen_ai.request.model"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "handoff": ("handoff", "hookstack.handoff.target"),
    "call": ("call", "hookstack.name"),
}
_PROVIDERS = {"Gemini": "gcp.gen_ai", "OpenAIChat": "openai", "Local": "transformers"}
_SETTINGS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "seed": "seed",
    "max_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
}


def otel(
    *,
    tracer_provider: Any = None,
    meter_provider: Any = None,
    provider_name: str | None = None,
    contents: bool = False,
) -> Layer[Any, Any]:
    """Make a span of each call, and record its duration and tokens. It fits every stack.

    Args:
        tracer_provider: By default, OpenTelemetry's global one.
        meter_provider: Likewise.
        provider_name: `gen_ai.provider.name`. By default it follows the agent's kind of model.
        contents: Whether spans hold messages, instructions, arguments and results. Whatever
            `find_pii` finds in them is redacted.
    """
    check_type(bool, contents=contents)
    try:
        from opentelemetry import metrics, trace
    except ModuleNotFoundError as error:
        hint = 'otel needs an extra: pip install "hookstack[otel]"'
        raise ModuleNotFoundError(hint, name=error.name) from None

    tracer = trace.get_tracer("hookstack", tracer_provider=tracer_provider)
    meter = metrics.get_meter("hookstack", meter_provider=meter_provider)
    durations = meter.create_histogram(
        "gen_ai.client.operation.duration",
        unit="s",
        explicit_bucket_boundaries_advisory=[0.01 * 2**n for n in range(14)],
    )
    tokens = meter.create_histogram(
        "gen_ai.client.token.usage",
        unit="{token}",
        explicit_bucket_boundaries_advisory=[4**n for n in range(14)],
    )

    def measure(labels: dict[str, str], result: Outcome[Any], seconds: float) -> None:
        durations.record(seconds, labels)
        if isinstance(result, Success) and isinstance(response := result.unwrap(), ModelResponse):
            usage = response.usage
            if usage.total_tokens:
                tokens.record(usage.input_tokens, labels | {"gen_ai.token.type": "input"})
                tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})

    @describe("otel", given(contents=contents), roles=["observer"])
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        point, name = subject(ctx, payload)
        operation, naming = _OPERATIONS[point]
        labels = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": provider_name or _provider(ctx),
            naming: name,
        }
        with tracer.start_as_current_span(
            f"{operation} {name}".strip(),
            kind=trace.SpanKind.CLIENT if point == "model" else trace.SpanKind.INTERNAL,
            attributes=_at_start(ctx, payload) | labels,
            record_exception=False,  # An exception's text may hold contents.
            set_status_on_exception=False,
        ) as span:
            if point == "tool" and ctx.tool is None and ctx.agents:
                labels[naming] = "(unknown)"  # Made-up names must not each start a time series.
            result, began = CANCELLED, perf_counter()
            try:
                result = await next(ctx, payload)
                return result
            finally:
                seconds, outcome = perf_counter() - began, ending(result)
                labels["hookstack.outcome"] = outcome
                span.set_attribute("hookstack.outcome", outcome)
                if outcome in ("failed", "cancelled"):
                    labels["error.type"] = error_type(result)
                    span.set_attribute("error.type", labels["error.type"])
                    span.set_status(trace.StatusCode.ERROR)
                value = result.value_or(None)
                if isinstance(value, ModelResponse):
                    span.set_attributes(_of_response(value))
                if contents and span.is_recording():
                    span.set_attributes(_contents(payload, value))
                if outcome != "paused":  # It is counted once, when it is resumed and ends.
                    measure(labels, result, seconds)

    return layer


def _provider(ctx: Context) -> str:
    model = getattr(ctx.agents.get(ctx.agent_name), "model", None)
    return _PROVIDERS.get(type(model).__name__, "hookstack")


def _at_start(ctx: Context, payload: object) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.agent.name": ctx.agent_name,
        "gen_ai.conversation.id": ctx.session_id,
        "hookstack.app": ctx.app,
        "hookstack.invocation_id": ctx.invocation_id,
    }
    if isinstance(payload, ToolCall):
        attributes |= {"gen_ai.tool.call.id": payload.id, "gen_ai.tool.type": "function"}
    elif isinstance(payload, ModelRequest):
        for key, name in _SETTINGS.items():
            if isinstance(setting := payload.settings.get(key), int | float):
                attributes[f"gen_ai.request.{name}"] = setting
        if payload.output_schema is not None:
            attributes["gen_ai.output.type"] = "json"
    return attributes


def _of_response(response: ModelResponse) -> dict[str, Any]:
    return {
        "gen_ai.response.finish_reasons": [response.finish_reason],
        "gen_ai.usage.input_tokens": response.usage.input_tokens,
        "gen_ai.usage.output_tokens": response.usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": response.usage.cached_tokens,
    }


def _contents(payload: object, value: object) -> dict[str, str]:
    found: dict[str, object] = {}
    if isinstance(payload, ModelRequest):
        found["gen_ai.input.messages"] = [_message(it) for it in payload.messages]
        if payload.instructions:
            found["gen_ai.system_instructions"] = [_part(FOR_OBSERVERS.text(payload.instructions))]
    elif isinstance(payload, AgentCall | Message):
        said = payload.message if isinstance(payload, AgentCall) else payload
        found["gen_ai.input.messages"] = [_message(said)]
    elif isinstance(payload, ToolCall):
        found["gen_ai.tool.call.arguments"] = FOR_OBSERVERS.part(payload).args
    if isinstance(value, ToolResult):
        found["gen_ai.tool.call.result"] = FOR_OBSERVERS.part(value).value
    elif isinstance(value, ModelResponse | Reply) and any(value.message.parts):
        ended = {"finish_reason": getattr(value, "finish_reason", "stop")}
        found["gen_ai.output.messages"] = [_message(value.message) | ended]
    return {key: json.dumps(it, ensure_ascii=False) for key, it in found.items()}


def _message(message: Message) -> dict[str, object]:
    role = "assistant" if message.role == "model" else message.role
    return {"role": role, "parts": [_part(part) for part in FOR_OBSERVERS.message(message).parts]}


def _part(part: Part) -> dict[str, object]:
    match part:
        case str():
            return {"type": "text", "content": part}
        case Thought(text):
            return {"type": "reasoning", "content": text}
        case ToolCall(name, args, id):
            return {"type": "tool_call", "id": id, "name": name, "arguments": args}
        case ToolResult(value, call_id=id):
            return {"type": "tool_call_response", "id": id, "response": value}
        case Media(mime_type):  # Bytes are too big for a span, and a signed URI is a secret.
            return {"type": "media", "mime_type": mime_type}
    return {"type": "opaque"}
