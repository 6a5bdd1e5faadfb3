"""The SDK's function tools, through the tool stack."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import agents
from agents import FunctionTool, ItemHelpers
from agents.tool_context import ToolContext
from attrs import evolve
from openai.types.responses import ResponseFunctionToolCall
from pydantic import ValidationError
from returns.result import Failure, Success

from pipeline import (
    Context,
    Denied,
    HookError,
    Media,
    Message,
    Outcome,
    Paused,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    freeze,
    resolved,
    thaw,
)
from pipeline.formats import responses
from pipeline.formats.history import call_of
from pipeline.hosts.openai_agents import pauses, sdk
from pipeline.hosts.openai_agents.items import SERVER, result_of
from pipeline.hosts.openai_agents.turn import (
    NO_RUNNER,
    Call,
    Hooked,
    Visit,
    current,
    hooked_of,
    inside,
)
from pipeline.hosts.translation import Answer, Declared, Holding, arguments, restored
from pipeline.runtime import unanswered
from pipeline.runtime.arguments import mended, settle

_HOSTED: dict[type, str] = {
    agents.WebSearchTool: "web_search",
    agents.FileSearchTool: "file_search",
    agents.HostedMCPTool: "mcp",
    agents.CodeInterpreterTool: "code_interpreter",
    agents.ImageGenerationTool: "image_generation",
    agents.ToolSearchTool: "tool_search",
    agents.ProgrammaticToolCallingTool: "programmatic_tool_calling",
}
_UNNAMED = ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")
# What was wrong with a call's arguments, each time that its tool's validators read them.
_readings: ContextVar[list[HookError | None]] = ContextVar("hookstack_readings")


def hosted_kind(tool: Any) -> str:
    """The type of a tool that runs at the provider, or else ""."""
    if isinstance(tool, FunctionTool):
        return ""
    if isinstance(tool, agents.ShellTool):
        return "" if tool.executor else "shell"
    return next((name for kind, name in _HOSTED.items() if isinstance(tool, kind)), "")


def declared(tool: Any, known: Mapping[str, Tool]) -> Tool:
    """A tool that runs here, as layers see it. Unless it has changed, that may be `known`."""
    told = tool.name, getattr(tool, "description", ""), getattr(tool, "params_json_schema", {})
    kind = Declared
    if isinstance(tool, FunctionTool):
        kind = _Typed if sdk.is_typed(tool) else _Unchecked if sdk.drops_nulls(tool) else Declared
    was: Any = known.get(tool.name)
    is_same = was and type(was.handler) is kind and was.handler.native is tool
    if is_same and (was.name, was.description, was.schema) == told:
        return was  # type: ignore[no-any-return]
    return Tool(*told, kind(tool))


def note_mcp_error() -> None:
    """Take note of `isError`, which the SDK drops."""
    _, call = current()
    if call:
        call.faults.append(None)


class _Waiting(Exception):
    """An agent that the tool ran has paused."""


class _Typed(Declared):
    """The handler of a tool that reads its arguments by a pydantic model."""

    def prepare(self, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        readings = _readings.get([])
        try:
            parsed, prepared = sdk.parse(self.native, thaw(given))
        except ValidationError as error:
            slips = (f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
            told = f"Invalid arguments. {'; '.join(slips)}"
            readings.append(ToolError(told, cause=error))
            raise ToolError(told) from None
        except Exception as error:
            readings.append(ToolError(f"The tool {self.native.name} failed.", cause=error))
            raise
        readings.append(None)
        final = parsed.model_dump(mode="json", by_alias=True, fallback=str, warnings=False)
        return final, {"prepared": prepared}


class _Unchecked(Declared):
    """The handler of a tool whose server alone can check its arguments."""

    def prepare(self, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        schema = self.native.params_json_schema
        filled = mended(given, schema, schema, fill=True)
        return {key: it for key, it in filled.items() if key in given or it is not None}, {}


async def call_tool(plain: Any, **given: Any) -> Any:
    """In place of the SDK's way to run a tool: the result that left the caller's stack."""
    context = given["context"]
    visit, _ = current()
    hooked = hooked_of(context.agent)
    if hooked is None:
        return await plain(**given)
    if visit is None:
        raise RuntimeError(NO_RUNNER)
    call = _Invocation(visit, hooked, given)
    try:
        with inside(None):
            return sdk.invoked(context, await call.output())
    except HookError as failure:
        raise sdk.raisable(failure) from failure.cause
    finally:
        visit.results.remove(asyncio.current_task())


class _Invocation:
    """One call of the model's, on its way through the stack and back."""

    def __init__(self, visit: Visit, hooked: Hooked, given: Mapping[str, Any]) -> None:
        self._visit, self._hooked, self._task = visit, hooked, asyncio.current_task()
        self._tool, self._context = given["function_tool"], given["context"]
        self._input, self._producer = given["arguments"], given["producer"]
        self._asked = call_of(self._tool.name, self._input or "{}", self._context.tool_call_id)
        self._at = (*visit.at, self._context.tool_call_id)
        self._known = declared(self._tool, visit.tools)
        if not hooked.stacks.hooks.tool:  # Nobody judges the arguments, so the SDK checks them.
            self._asked = evolve(self._asked, malformed=None)
            self._known = evolve(self._known, schema={}, handler=Declared())
        self._own_words: str | None = None  # The tool's, for its last failure.

    async def output(self) -> Any:
        """What the SDK is given for the call. That is nothing, if it waits."""
        turn, context = self._visit.turn, self._context
        pauses.take_decision(turn, context, self._at)
        readings: list[HookError | None] = []
        with Holding(_readings, readings):
            answer = await self._through()
        if answer is None:
            return None
        result, native, untouched = answer
        if sdk.interrupted(context):  # A layer has answered for the agent that was waiting.
            sdk.forget_interruption(context)
        if result.is_error:  # The SDK's item does not say so.
            turn.host.notes["failed"] = [*turn.host.notes.get("failed", ()), self._asked.id]
            problem = readings[0] if readings else settle(self._asked, self._known).problem
            if problem and problem.message == result.value:
                self._own_words = await sdk.own_complaint(self._tool, context, problem)
                result = unanswered(self._asked, ToolError(self._own_words))
            words = self._own_words
            if words is not None and result == unanswered(self._asked, ToolError(words)):
                return words  # The SDK checks them as it would have.
        if untouched and not _media_in(native):
            return native
        sdk.replace_result(context, is_error=result.is_error)
        return _written(result, native)

    async def _through(self) -> Answer[ToolResult, Any] | None:
        visit = self._visit
        settled: set[str] = set()
        history = visit.turn.histories.get(visit.at, ())
        while True:
            try:
                return await visit.turn.host.tool(
                    self._asked,
                    self._real,
                    visit.within(self._hooked, history, self._context),
                    tools={**visit.tools, self._known.name: self._known}.values(),
                    history=history,
                    at=self._at,
                    signals=(_Waiting,),
                )
            except _Waiting:
                return None
            except Paused as pause:
                pending = pauses.pending_at(visit.turn, self._at, pause)
                if pending.reason in settled or not pauses.decide_as_before(visit.turn, pending):
                    sdk.interrupt(self._context, self._tool, pauses.shown(pending))
                    return None
                settled.add(pending.reason)

    async def _real(self, ctx: Context, call: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        """Run the tool itself. For one that failed, layers see what the model would be told."""
        context = self._context
        faults: list[Exception | None] = []
        tool = self._tool if call.name == self._asked.name else _renamed(ctx, call)
        # What a validator has converted goes as it was given, or it would be converted twice.
        given, sent = ctx.final.given if ctx.final else call.args, self._input
        if given is not self._asked.args or tool is not self._tool:
            sent = json.dumps(arguments(ctx, call, given) | thaw(given))
        if self._visit.results.is_spared(self._task):  # The run has failed, so there is no retry.
            raise asyncio.CancelledError
        self._visit.results.remove(self._task)
        with inside(self._visit, Call(ctx, self._at, tool, faults)):
            if (call.name, sent) != (context.tool_name, context.tool_arguments):
                sdk.replace_call(context, call.name, sent)
                await _check_again(tool, context, is_decided=bool(ctx.decisions))
            if ctx.final and ctx.final.typed:  # Its validators have run, and may have effects.
                sdk.supply(context, ctx.final.typed["prepared"], sent)
            run = partial(sdk.invoke, tool, context, self._producer, faults.append, self._return)
            value = await (pauses.once(self._visit.turn, ctx, run) if ctx.decisions else run())
        fault, self._own_words = faults[-1] if faults else None, None
        if sdk.interrupted(context) and not isinstance(fault, HookError):
            raise _Waiting
        if fault is None:
            result = _read(value, name=call.name, call_id=call.id, is_error=bool(faults))
            return Success(result), value
        self._own_words = value if isinstance(value, str) else None
        if isinstance(fault, HookError):
            return Failure(fault), value
        timed_out = isinstance(fault, agents.ToolTimeoutError)
        return Failure(ToolError(_read(value).text, cause=fault, retryable=timed_out)), value

    def _return(self) -> None:
        if not sdk.interrupted(self._context):
            self._visit.results.add(self._task)


def _renamed(ctx: Context, call: ToolCall) -> FunctionTool:
    tool = getattr(ctx.tool and ctx.tool.handler, "native", None)
    if not isinstance(tool, FunctionTool):
        raise ToolError(f"There is no tool named {call.name!r}.")
    if tool.needs_approval or tool.tool_output_guardrails or sdk.agent_of(tool):
        raise Denied(f"{call.name} must be called by its own name.")
    return tool


async def _check_again(plain: FunctionTool, context: ToolContext[Any], *, is_decided: bool) -> None:
    """The SDK's own checks judged the model's call, which a layer has changed."""
    if (objection := await sdk.objection(plain, context)) is not None:
        raise Denied(objection)
    id, asks = context.tool_call_id, plain.needs_approval
    if not callable(asks) or is_decided or context.is_tool_approved(plain.name, id):
        return
    answer: Any = asks(context, json.loads(context.tool_arguments), id)
    if await resolved(answer):
        raise Denied("A policy changed this call into one that needs approval.")


# Results


def _media_in(value: Any) -> list[Media]:
    items = value.values() if isinstance(value, dict) else value if type(value) is list else [value]
    return [item for item in items if isinstance(item, Media)]


def _read(value: Any, **about: Any) -> ToolResult:
    if isinstance(value, str):
        return ToolResult(value, **about)
    if media := _media_in(value):
        if isinstance(value, dict):
            rest: Any = {key: item for key, item in value.items() if not isinstance(item, Media)}
        else:
            rest = [it for it in value if not isinstance(it, Media)] if type(value) is list else ""
        return evolve(_read(rest, **about), media=media)
    output = ItemHelpers.tool_call_output_item(_UNNAMED, value)["output"]
    if isinstance(output, str):
        with suppress(TypeError, HookError):
            return ToolResult(value, **about)
    return result_of(output, **about)


def _written(result: ToolResult, native: Any) -> Any:
    """An edited result, with the tool's own objects wherever they were left alone."""
    if result.media:
        [item] = responses.items_of(Message("tool", [result]), SERVER)
        if isinstance(output := item["output"], str):
            return output
        return [{**part, "type": part["type"].removeprefix("input_")} for part in output]
    with suppress(TypeError):
        if isinstance(native, dict | list):
            return restored(result.value, freeze(native), native)
    return thaw(result.value)
