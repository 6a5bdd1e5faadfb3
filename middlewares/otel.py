"""Spans and metrics by the OpenTelemetry GenAI conventions."""

import json
from time import perf_counter
from typing import Any

from middlewares._parts.calls import CANCELLED, Spending, concealed, ending, error_type, subject
from middlewares._parts.options import check_type, given
from middlewares.pii.rewriting import FOR_OBSERVERS
from pipeline import (
    AgentCall,
    Context,
    Handler,
    Layer,
    Media,
    Message,
    ModelName,
    ModelRequest,
    ModelResponse,
    Outcome,
    Part,
    Reply,
    Thought,
    ToolCall,
    ToolResult,
    Usage,
    describe,
    require,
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
_DURATIONS = {
    "run": "gen_ai.invoke_workflow.duration",
    "agent": "gen_ai.invoke_agent.duration",
    "model": "gen_ai.client.inference.duration",
    "tool": "gen_ai.execute_tool.duration",
}
_TOKENS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
}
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
        provider_name: `gen_ai.provider.name`. By default it is the `provider` of the model.
        contents: Whether spans hold messages, instructions, arguments and results. Whatever
            `find_pii` finds in them, or a layer hides, is redacted.
    """
    check_type(bool, contents=contents)
    trace = require("opentelemetry.trace", "otel")
    tracer = trace.get_tracer("hookstack", tracer_provider=tracer_provider)
    metrics = require("opentelemetry.metrics", "otel")
    instruments = _Instruments(metrics.get_meter("hookstack", meter_provider=meter_provider))

    def about(model: ModelName) -> dict[str, str]:
        return {
            "gen_ai.provider.name": provider_name or _provider(model.model),
            **({"gen_ai.response.model": str(model)} if model else {}),
        }

    @describe("otel", given(contents=contents), roles=["observer"])
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if ctx.rehearsal:
            return await next(ctx, payload)
        point, name = subject(ctx, payload)
        operation, naming = _OPERATIONS[point]
        labels = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": provider_name or _provider(ctx.model),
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
            spending, result, began = Spending(), CANCELLED, perf_counter()
            try:
                result = await next(ctx.with_spend(spending) if point == "model" else ctx, payload)
                return result
            finally:
                seconds, outcome = perf_counter() - began, ending(result)
                value, spends = result.value_or(None), spending.settled(payload, result)
                ended = {"hookstack.outcome": outcome}
                if outcome in ("failed", "cancelled"):
                    ended["error.type"] = error_type(result)
                    span.set_status(trace.StatusCode.ERROR)
                if point == "model" and (answerer := _answerer(ctx, value, spends)) is not None:
                    ended |= about(answerer)
                    usages = [usage for usage, model in spends if model == answerer]
                    span.set_attributes(_of_answer(value, usages))
                span.set_attributes(ended)
                if contents and span.is_recording():
                    span.set_attributes(_contents(ctx, payload, value))
                for usage, model in spends:
                    instruments.spent(usage, labels | ended | about(model) | {naming: model.asked})
                if outcome != "paused":  # It is counted once, when it is resumed and ends.
                    instruments.took(point, seconds, labels | ended)

    return layer


class _Instruments:
    """The conventions have renamed their metrics, and dashboards read both, so both are kept."""

    def __init__(self, meter: Any) -> None:
        def histogram(name: str, unit: str, bounds: list[float]) -> Any:
            return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=bounds)

        seconds, tokens = [0.01 * 2**n for n in range(14)], [4.0**n for n in range(14)]
        self._duration = histogram("gen_ai.client.operation.duration", "s", seconds)
        self._durations = {at: histogram(name, "s", seconds) for at, name in _DURATIONS.items()}
        self._tokens = histogram("gen_ai.client.token.usage", "{token}", tokens)
        self._per_call = {
            side: histogram(f"gen_ai.client.inference.operation.{side}_tokens", "{token}", tokens)
            for side in ("input", "output")
        }
        self._totals = {
            field: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for field, name in _TOKENS.items()
        }

    def took(self, point: str, seconds: float, labels: dict[str, str]) -> None:
        self._duration.record(seconds, labels)
        if point in self._durations:
            self._durations[point].record(seconds, labels)

    def spent(self, usage: Usage, labels: dict[str, str]) -> None:
        for side, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            self._tokens.record(count, labels | {"gen_ai.token.type": side})
            self._per_call[side].record(count, labels)
        for field, total in self._totals.items():
            if count := getattr(usage, field):
                total.add(count, labels)


def _provider(model: object) -> str:
    return name if isinstance(name := getattr(model, "provider", None), str) else "hookstack"


def _answerer(
    ctx: Context, value: object, spends: list[tuple[Usage, ModelName]]
) -> ModelName | None:
    """Who gave the response or, if there is none, spent the tokens. A judge may have spent some."""
    spenders = [model for _, model in reversed(spends)]
    if isinstance(value, ModelResponse):
        named = (model for model in spenders if value.model in (model, ""))
        return next(named, ModelName(value.model, model=ctx.model))
    own = (model for model in spenders if model.model is ctx.model)
    return next(own, spenders[0] if spenders else None)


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


def _of_answer(value: object, usages: list[Usage]) -> dict[str, Any]:
    usage = sum(usages, Usage())
    attributes: dict[str, Any] = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
    }
    if isinstance(value, ModelResponse):
        attributes["gen_ai.response.finish_reasons"] = [value.finish_reason]
    return attributes


def _contents(ctx: Context, payload: object, value: object) -> dict[str, str]:
    found: dict[str, object] = {}
    if isinstance(payload, ModelRequest):
        found["gen_ai.input.messages"] = [_message(ctx, said) for said in payload.messages]
        if payload.instructions:
            instructions = FOR_OBSERVERS.text(ctx.conceal(payload.instructions))
            found["gen_ai.system_instructions"] = [_part(instructions)]
    elif isinstance(payload, AgentCall | Message):
        said = payload.message if isinstance(payload, AgentCall) else payload
        found["gen_ai.input.messages"] = [_message(ctx, said)]
    elif isinstance(payload, ToolCall):
        found["gen_ai.tool.call.arguments"] = concealed(ctx, FOR_OBSERVERS.part(payload)).args
    if isinstance(value, ToolResult):
        found["gen_ai.tool.call.result"] = concealed(ctx, FOR_OBSERVERS.part(value)).value
    elif isinstance(value, ModelResponse | Reply) and any(value.message.parts):
        ended = {"finish_reason": getattr(value, "finish_reason", "stop")}
        found["gen_ai.output.messages"] = [_message(ctx, value.message) | ended]
    return {key: json.dumps(data, ensure_ascii=False) for key, data in found.items()}


def _message(ctx: Context, message: Message) -> dict[str, object]:
    role = "assistant" if message.role == "model" else message.role
    parts = FOR_OBSERVERS.message(message).parts
    return {"role": role, "parts": [_part(concealed(ctx, part)) for part in parts]}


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
