"""The SDK's model call, through the model stack."""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import nullcontext
from copy import copy
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import agents
from agents import FunctionTool, Handoff, ModelSettings
from attrs import evolve
from pydantic_core import to_jsonable_python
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
    Opaque,
    Outcome,
    TextChunk,
    Tool,
    Usage,
    thaw,
)
from pipeline.formats.errors import WITHHELD, broken_off, reported
from pipeline.formats.history import fingerprint
from pipeline.hosts.openai_agents import sdk
from pipeline.hosts.openai_agents.items import History, Reader, dumped, output_of, refusal_of
from pipeline.hosts.openai_agents.spans import Spans, can_hold
from pipeline.hosts.openai_agents.streams import COMPLETED, ENDS, INCOMPLETE, Relay, Stream, Unheld
from pipeline.hosts.openai_agents.tools import declared, hosted_kind
from pipeline.hosts.openai_agents.turn import Hooked, Visit, inside
from pipeline.hosts.translation import Declared, ModelInfo, restored
from pipeline.runtime import Problem, refuse
from pipeline.runtime.models import fit_for_history
from pipeline.values.frozen import EMPTY

_PARAMETERS = list(signature(agents.Model.get_response).parameters)[1:]
_SETTINGS = [field.name for field in dataclasses.fields(ModelSettings)]
# These say how to send a request, and may hold keys.
_TRANSPORT = ("extra_headers", "extra_query", "retry", "timeout")
_SHOWN = {*_SETTINGS} - {*_TRANSPORT, "extra_args"}  # That may hold keys too.
_ERRORS = ("error", "response.error")
_CHOICES = ("auto", "required", "none")


class Native(NamedTuple):
    """What the model gave: its response, its exception or its last event, and its output."""

    whole: Any
    output: list[Any]


class HookedModel:
    """Stands for the model that the SDK chose for one agent, in one run."""

    def __init__(self, model: agents.Model, hooked: Hooked, visit: Visit) -> None:
        self._model, self._hooked, self._visit = model, hooked, visit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # The SDK checks some settings by the kind of model.
        return type(self._model)

    async def get_response(self, *args: Any, **given: Any) -> Any:
        """The response that left the stack."""
        return await self._ask(dict(zip(_PARAMETERS, args, strict=False), **given), None)

    def stream_response(self, *args: Any, **given: Any) -> AsyncIterator[Any]:
        """Its events."""
        given |= zip(_PARAMETERS, args, strict=False)
        kind = Relay if self._hooked.stacks.hooks.model else Unheld
        paced = self._visit.attempts.is_steerable
        return Stream(lambda stream: self._ask(given, kind(stream)), paced=paced)

    async def _ask(self, given: dict[str, Any], relay: Relay | None) -> Any:
        self._visit.attempts.count += 1
        traced: list[Spans] = []
        try:
            with inside(None):
                return await self._through(given, relay, traced)
        except HookError as failure:
            raise sdk.raisable(failure) from failure.cause
        except BaseException:  # It is the model's own error, or the runner has given up.
            for spans in traced[-1:]:
                spans.shows_error = True
            raise
        finally:
            for spans in traced:
                spans.release()

    async def _through(
        self, given: dict[str, Any], relay: Relay | None, traced: list[Spans]
    ) -> Any:
        visit, hooked, model = self._visit, self._hooked, self._model
        if hooked.stacks.hooks.model:
            refuse(_unseen(given, visit.session), hooked.runtime.waived)
            if given["tracing"].include_data() and not can_hold():
                given["tracing"] = agents.ModelTracing.ENABLED_WITHOUT_DATA
        turn, asked = visit.turn, _Request(given, _name(model), visit)
        request, attempts = asked.ours, visit.attempts

        async def real(ctx: Context, edited: ModelRequest) -> tuple[Outcome[Any], Native]:
            chosen = model if edited.model == request.model else _renamed(model, edited.model)
            traced.append(spans := Spans())
            with spans.holding() if hooked.stacks.hooks.model else nullcontext():
                if relay:
                    made = await _streamed(ctx, chosen, asked.theirs(edited), relay, attempts)
                else:
                    made = await _whole(chosen, asked.theirs(edited), attempts)
            spans.answer = made[1]
            return made

        send = relay.send if relay else None
        within = visit.within(hooked, request.messages, visit.context, send)
        at = (*visit.at, turn.host.run.model_calls)
        about = partial(_about, model, given)
        dispatched = sdk.hand_on_dispatch(self, model)
        result, native, untouched = await turn.host.model(request, real, within, about=about, at=at)
        if not untouched:  # A layer may have answered for the model.
            dispatched()
        for spans in traced:
            if untouched and spans.answer is native:
                spans.shows_output, spans.shows_error = isinstance(result, Success), True
        if isinstance(result, Success):
            response = result.unwrap() if untouched else fit_for_history(result.unwrap())
            turn.histories[visit.at] = (*request.messages, response.message)
            if untouched and native and (not relay or relay.ends_with(native.whole)):
                return await relay.release() if relay else native.whole
            output = output_of(response.message, native.output if native else ())
        elif untouched and native:  # The SDK has its own way to say it. No layer saw any text.
            output = [item for item in native.output if _only_refuses(item)]
            if relay and output and relay.ends_with(native.whole):
                await relay.release_refusal()
        else:
            text, structured = result.failure().message, request.output_schema is not None
            output = [refusal_of(text, forgettable=turn.host.forgettable, structured=structured)]
            if relay and not structured:
                await relay.send(TextChunk(text))
        whole = native and native.whole
        if relay and untouched and whole is None:
            return None  # The runner raises for a stream that has no end.
        if relay:
            fits = untouched or (whole and _is_end_of(whole, result))
            return await relay.replace(output, request.model, whole if fits else None)
        if isinstance(whole, Exception) and untouched:
            raise whole
        if not isinstance(whole, agents.ModelResponse):
            return agents.ModelResponse(output, agents.Usage(), None)
        whole = copy(whole)
        whole.output = output
        return whole


def _unseen(given: Mapping[str, Any], session: Any) -> Iterator[Problem]:
    """What would reach a model, or stay at the provider, without passing the layers."""
    settings = given["model_settings"]
    extras = {**(settings.extra_args or {}), **dict(settings.extra_body or {}), **given}
    if any(map(extras.get, ("previous_response_id", "conversation_id", "conversation"))):
        yield Problem(
            "provider-history",
            "With `previous_response_id` or `conversation_id`, the provider keeps a history that "
            "layers cannot see or edit. Pass a `session` instead.",
        )
    if given.get("prompt"):
        yield Problem(
            "stored-prompt",
            "A stored `prompt` brings text and tools that layers cannot see. Use `instructions`.",
        )
    if hasattr(session, "run_compaction"):
        yield Problem(
            "session-compaction",
            "This session sends its history to a model that layers cannot see. Use a plain "
            "session, and the `compact` middleware.",
        )


# Requests


class _Request:
    """The arguments of `Model.get_response`, as `ours`."""

    def __init__(self, given: dict[str, Any], model: str, visit: Visit) -> None:
        failed = visit.turn.host.notes.get("failed", ())
        self._given, self._history = given, History(given["input"], failed, visit.values)
        schema = given["output_schema"]
        settings = _settings(given["model_settings"])
        self._hosted: list[tuple[str, Any]] = []
        tools = []
        for tool in given["tools"]:
            if kind := hosted_kind(tool):
                self._hosted.append((kind, tool))
            else:
                tools.append(declared(tool, visit.tools))
        self.ours = ModelRequest(
            self._history.messages,
            given["system_instructions"] or "",
            [*tools, *map(_handoff, given["handoffs"])],
            schema.json_schema() if schema and not schema.is_plain_text() else None,
            model,
            to_jsonable_python(settings, fallback=str) if settings else EMPTY,
            [{"type": kind} for kind, _ in self._hosted],
        )

    def theirs(self, edited: ModelRequest) -> dict[str, Any]:
        """The arguments after the layers' edits."""
        given, ours = dict(self._given), self.ours
        if edited is ours and self._history.is_whole:
            return given
        if edited.messages is not ours.messages or not self._history.is_whole:
            given["input"] = self._history.written(edited.messages)
        if edited.instructions != ours.instructions:
            given["system_instructions"] = edited.instructions or None
        if edited.tools is not ours.tools or edited.provider_tools != ours.provider_tools:
            offered = list(map(self._tool, edited.tools))
            given["handoffs"] = [it for it in offered if isinstance(it, Handoff)]
            local = [it for it in offered if not isinstance(it, Handoff)]
            given["tools"] = [*local, *self._provider_tools(edited)]
        if edited.settings != ours.settings:
            given["model_settings"] = self._model_settings(edited.settings)
        if edited.output_schema != ours.output_schema:
            given["output_schema"] = edited.output_schema and _Schema(thaw(edited.output_schema))
        return given

    def _tool(self, tool: Tool) -> Any:
        native = getattr(tool.handler, "native", None)
        if native is not None and tool in self.ours.tools:
            return native
        name, description, schema = tool.name, tool.description, thaw(tool.schema)
        if isinstance(native, Handoff):
            return dataclasses.replace(
                native, tool_name=name, tool_description=description, input_json_schema=schema
            )
        was = next((it.schema for it in self.ours.tools if it.handler is tool.handler), None)
        strict = was == tool.schema and getattr(native, "strict_json_schema", False)
        return FunctionTool(name, description, schema, _never_run, strict)

    def _provider_tools(self, edited: ModelRequest) -> Iterator[Any]:
        hosted = list(self._hosted)
        for spec in edited.provider_tools:
            same = next((it for it in hosted if spec == {"type": it[0]}), None)
            if same:
                hosted.remove(same)
            # The SDK sends this tool's `tool_config` as it is, whatever its type.
            yield same[1] if same else agents.CodeInterpreterTool(thaw(spec))

    def _model_settings(self, edited: Mapping[str, Any]) -> ModelSettings:
        plain = self._given["model_settings"]
        before = _settings(plain)
        after = restored(edited, self.ours.settings, before)
        if after.get("tool_choice") == before.get("tool_choice"):
            after["tool_choice"] = plain.tool_choice
        elif isinstance(choice := after.get("tool_choice"), dict):
            after["tool_choice"] = choice.get("name") or choice.get("function", {}).get("name")
        if "max_output_tokens" in after:
            after["max_tokens"] = after.pop("max_output_tokens")
        own = {name: after.pop(name, None) for name in _SETTINGS if name not in _TRANSPORT}
        own["extra_args"] = {
            **(plain.extra_args or {}),
            **(own["extra_args"] or {}),
            **after,
        } or None
        return dataclasses.replace(plain, **own)  # type: ignore[no-any-return]


async def _never_run(context: Any, arguments: str) -> None:
    """The SDK runs the agent's tools, and not those that the model was shown."""


class _Schema(agents.AgentOutputSchema):
    """An output schema that a layer gave. The SDK still parses by the agent's own."""

    def __init__(self, schema: dict[str, Any]) -> None:
        super().__init__(dict, strict_json_schema=False)
        self._schema = schema

    def json_schema(self) -> dict[str, Any]:
        return self._schema


def _handoff(handoff: Handoff[Any, Any]) -> Tool:
    told = handoff.tool_name, handoff.tool_description, handoff.input_json_schema
    return Tool(*told, Declared(handoff), metadata={"handoff": True})


def _settings(settings: ModelSettings) -> dict[str, Any]:
    """Those that layers see."""
    values = {k: it for k, it in vars(settings).items() if it is not None and k in _SHOWN}
    if isinstance(choice := values.get("tool_choice"), str) and choice not in _CHOICES:
        values["tool_choice"] = {"type": "function", "name": choice}
    return values


def _name(model: Any) -> str:
    name = getattr(model, "model", None)
    return name if isinstance(name, str) else type(model).__name__


def _renamed(model: Any, name: str) -> Any:
    if not isinstance(getattr(model, "model", None), str):
        raise Crashed(
            f"A layer asked for {name}, but a {type(model).__name__} has no `model` to set."
        )
    other = copy(model)
    other.model = name
    return other


def _about(model: Any, given: Mapping[str, Any]) -> ModelInfo:
    settings = given["model_settings"]
    extras = {k: v for k, v in (settings.extra_args or {}).items() if k != "prompt_cache_key"}
    hosted = [tool for tool in given["tools"] if hosted_kind(tool)]
    remote = [given.get(name) for name in ("previous_response_id", "conversation_id", "prompt")]
    unseen = type(model).__name__, extras, settings.extra_query, hosted, remote
    url = sdk.base_url(model)
    is_openai = url.startswith("https://api.openai.com/")
    return ModelInfo(
        "openai" if is_openai else "", "" if is_openai else url, fingerprint(repr(unseen))
    )


# Responses


async def _whole(
    model: Any, given: dict[str, Any], attempts: sdk.Attempts
) -> tuple[Outcome[ModelResponse], Native]:
    try:
        whole = await model.get_response(**given)
    except agents.ModelBehaviorError as error:  # It is all that is left of an unfinished response.
        failure: HookError = ModelError("The model's answer was unfinished or malformed.")
        if "content_filter" in str(error):
            failure = Blocked(WITHHELD, reason="content_filter")
        attempts.answered(error, usage := sdk.usage_of(error))
        return Failure(failure.replace(usage=_usage(usage))), Native(error, [])
    attempts.answered(whole, whole.usage)
    return _read(whole, whole.output, _usage(whole.usage), {}), Native(whole, whole.output)


async def _streamed(
    ctx: Context, model: Any, given: dict[str, Any], relay: Relay, attempts: sdk.Attempts
) -> tuple[Outcome[ModelResponse], Native]:
    held, done, ending = relay.restart(), [], None
    stream, is_over = model.stream_response(**given), False
    try:
        async for event in stream:
            if getattr(event, "type", "") in (*ENDS, *_ERRORS):
                ending = event
                attempts.answered(event, sdk.usage_of(event))
            if relay.stream.is_stopped:  # The model has swallowed the cancellation.
                raise asyncio.CancelledError
            if not hasattr(event, "type"):
                continue
            if event.type in _ERRORS:
                return Failure(reported(None, dumped(event))), Native(event, [])
            done += [event.item] if event.type == "response.output_item.done" else []
            await relay.take(ctx, event, held)
        is_over = True
    except agents.ModelBehaviorError as error:
        is_over = True
        attempts.answered(error, sdk.usage_of(error))
        if not sdk.is_failure(ending):  # Or else the runner raises for that event.
            raise
    finally:
        if is_over:  # Its outcome must not wait for its cleanup.
            relay.stream.cleanup.push_async_callback(sdk.close, stream)
        else:
            await sdk.close(stream)
    if ending is None:
        return Failure(broken_off()), Native(None, [])
    response = ending.response
    output = response.output or done
    about = response.model_dump(include={"error", "incomplete_details", "model"}, warnings=False)
    about["status"] = ending.type.removeprefix("response.")
    return _read(ending, output, _usage(response.usage), about), Native(ending, output)


def _read(
    whole: Any, output: list[Any], usage: Usage, about: dict[str, Any]
) -> Outcome[ModelResponse]:
    items = list(map(dumped, output))
    if not about and any(item.get("status") == "incomplete" for item in items):
        about = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    reader = Reader()
    reader.add({**about, "output": items})
    reader.usage = usage
    try:
        response = reader.response(streamed=False)
    except HookError as failure:
        return Failure(failure.replace(usage=usage))
    if sdk.is_checkpoint(whole):  # It is no answer to cache, and no empty one to retry.
        message = response.message if response.message.parts else Message("model", [Opaque({})])
        return Success(evolve(response, message=message, finish_reason="checkpoint"))
    if getattr(whole, "type", "") == COMPLETED and sdk.is_failure(whole):
        response = evolve(response, finish_reason="rejected")  # Its last event has its output.
    if not response.message.parts:
        return Failure(ModelError("The model gave an empty answer.", retryable=True, usage=usage))
    return Success(response)


def _is_end_of(event: Any, result: Outcome[ModelResponse]) -> bool:
    """Whether a stream may end with this event, which must not tell of a fault that was mended."""
    reason = result.unwrap().finish_reason if isinstance(result, Success) else None
    if sdk.is_checkpoint(event):
        return reason is not None
    if sdk.is_failure(event):
        return (event.type, reason) in ((INCOMPLETE, "length"), (COMPLETED, "rejected"))
    return reason != "length"


def _usage(counts: Any) -> Usage:
    if counts is None:
        return Usage()
    details = counts.input_tokens_details
    cached = getattr(details, "cached_tokens", 0) or 0
    written = getattr(details, "cache_write_tokens", 0) or 0
    return Usage(counts.input_tokens or 0, counts.output_tokens or 0, cached, written)


def _only_refuses(item: Any) -> bool:
    content = dumped(item).get("content")
    return bool(content) and all(part.get("type") == "refusal" for part in content or ())
