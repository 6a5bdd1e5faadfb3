"""The SDK's function tools, through the tool stack. A pause is one of its own interruptions."""

import json
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from typing import Any

import agents
from agents import FunctionTool, ItemHelpers, RunState, ToolApprovalItem
from agents.tool_context import ToolContext
from attrs import asdict, evolve
from openai.types.responses import ResponseFunctionToolCall
from pydantic import ValidationError
from returns.result import Failure, Success

from pipeline import (
    Approve,
    Context,
    Denied,
    Edit,
    HookError,
    InvalidInput,
    Media,
    Message,
    Outcome,
    Paused,
    Pending,
    Reject,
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
from pipeline.hosts.openai_agents import sdk
from pipeline.hosts.openai_agents.items import SERVER, result_of
from pipeline.hosts.openai_agents.turn import Call, Visit, current, hooked_of, inside
from pipeline.hosts.translation import Declared, arguments, cannot_wait, restored
from pipeline.runtime.arguments import mended, settle
from pipeline.values.pauses import Decision, Path

_HOSTED: dict[type, str] = {
    agents.WebSearchTool: "web_search",
    agents.FileSearchTool: "file_search",
    agents.HostedMCPTool: "mcp",
    agents.CodeInterpreterTool: "code_interpreter",
    agents.ImageGenerationTool: "image_generation",
    agents.ToolSearchTool: "tool_search",
    agents.ProgrammaticToolCallingTool: "programmatic_tool_calling",
}
_DECISIONS: dict[str, Any] = {kind.__name__: kind for kind in (Approve, Reject, Edit)}
_UNNAMED = ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")
# What has gone wrong in the tool that is running, though it gives a result.
_faults: ContextVar[list[Exception | None] | None] = ContextVar("hookstack_faults", default=None)
# What was wrong with a call's arguments, each time that its tool's validators read them.
_readings: ContextVar[list[HookError | None]] = ContextVar("hookstack_readings")


def hosted_kind(tool: Any) -> str:
    """The type of a tool that runs at the provider, or else ""."""
    if isinstance(tool, FunctionTool):
        return ""
    if isinstance(tool, agents.ShellTool):
        return "" if tool.executor else "shell"
    return next((name for kind, name in _HOSTED.items() if isinstance(tool, kind)), "")


def declared(tool: Any) -> Tool:
    """A tool that runs here, as layers see it."""
    invoker = getattr(tool, "on_invoke_tool", None)
    if isinstance(invoker, HookedInvoker) and invoker.tool is tool:
        return invoker.declared
    schema = getattr(tool, "params_json_schema", {})
    return Tool(tool.name, getattr(tool, "description", ""), schema, Declared(tool))


def hooked_tool(tool: FunctionTool) -> FunctionTool:
    """A copy whose calls pass the stack of the agent that makes them."""
    made, invoker = copy(tool), tool.on_invoke_tool
    plain = invoker.plain if isinstance(invoker, HookedInvoker) else tool
    made.on_invoke_tool = HookedInvoker(plain, made)
    made.timeout_seconds = None  # It is for the tool alone, and layers see it run out.
    sdk.let_interrupt(made)
    return made


def is_hooked(tool: FunctionTool) -> bool:
    """Whether `hooked_tool` made it."""
    return isinstance(tool.on_invoke_tool, HookedInvoker) and tool.on_invoke_tool.tool is tool


def note_mcp_result(result: Any) -> None:
    """Take note of `isError`, which the SDK drops."""
    if getattr(result, "is_error", None) or getattr(result, "isError", None):
        _failed(None)


def _failed(error: Exception | None) -> None:
    if (faults := _faults.get()) is not None:
        faults.append(error)


class _Waiting(Exception):
    """An agent that the tool ran has paused."""


class _Typed(Declared):
    """The handler of a tool that reads its arguments by a pydantic model."""

    @cached_property
    def parse(self) -> Any:
        return sdk.parser_of(self.native.on_invoke_tool.plain)

    def prepare(self, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        readings = _readings.get([])
        try:
            parsed, prepared = self.parse(thaw(given))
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


class HookedInvoker(sdk.Invoker):
    """The `on_invoke_tool` of `tool`."""

    def __init__(self, plain: FunctionTool, tool: FunctionTool) -> None:
        super().__init__(plain)
        self.tool = tool

    @cached_property
    def declared(self) -> Tool:
        """As layers see it."""
        tool = self.tool
        kind = _Unchecked if sdk.drops_nulls(self.plain) else Declared
        handler = _Typed(tool) if sdk.parser_of(self.plain) else kind(tool)
        return Tool(tool.name, tool.description, tool.params_json_schema, handler)

    @cached_property
    def _reporting(self) -> FunctionTool:
        return sdk.reporting(self.plain, _failed)

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        """The result that left the stack."""
        visit, running = current()
        if running and running.ctx.host is ctx:  # Something that has passed the stack wraps it.
            return await sdk.invoke(self._reporting, ctx, input)
        if visit is None or hooked_of(ctx.agent) is None:  # It was lent to a plain agent.
            return await sdk.invoke(self.plain, ctx, input)
        try:
            with inside(None):
                return await self._through(visit, ctx, input)
        except HookError as failure:
            raise sdk.raisable(failure) from failure.cause

    async def _through(self, visit: Visit, context: ToolContext[Any], input: str) -> Any:
        turn, hooked = visit.turn, hooked_of(context.agent)
        assert hooked
        run, at = turn.host.run, (*visit.at, context.tool_call_id)
        asked = call_of(self.tool.name, input or "{}", context.tool_call_id)
        known = self.declared
        if not hooked.stacks.hooks.tool:  # Nobody judges the arguments, so the SDK checks them.
            asked, known = (
                evolve(asked, malformed=None),
                evolve(known, schema={}, handler=Declared()),
            )
        if at in run.waiting and (held := sdk.interrupted(context)):
            pending = run.waiting[at]
            if decision := _decision(pending, *sdk.verdict(held, pending.id)):
                run.resume({pending.id: decision})
            sdk.forget_interruption(context)

        own: list[Any] = []  # The tool's own words for its last failure.

        async def real(ctx: Context, call: ToolCall) -> tuple[Outcome[ToolResult], Any]:
            chosen = self if call.name == asked.name else _renamed(ctx, call)
            # What a validator has converted goes as it was given, or it would be converted twice.
            given = ctx.final.given if ctx.final else call.args
            sent = input
            if given is not asked.args or chosen is not self:
                sent = json.dumps(arguments(ctx, call, given) | thaw(given))
            with inside(visit, Call(ctx, at, chosen.tool, chosen.plain)):
                if (call.name, sent) != (context.tool_name, context.tool_arguments):
                    sdk.replace_call(context, call.name, sent)
                    await _check_again(chosen.plain, context, is_decided=bool(ctx.decisions))
                if ctx.final and ctx.final.typed:  # Its validators have run, and may have effects.
                    sdk.supply(context, ctx.final.typed["prepared"], sent)
                outcome, value = await chosen.run(context, sent)
            own[:] = [value] if isinstance(outcome, Failure) and isinstance(value, str) else []
            return outcome, value

        history = turn.histories.get(visit.at, ())
        readings: list[HookError | None] = []
        token = _readings.set(readings)
        try:
            result, native, untouched = await turn.host.tool(
                asked,
                real,
                visit.within(hooked, history, context),
                tools={**visit.tools, known.name: known}.values(),
                history=history,
                at=at,
                signals=(_Waiting,),
            )
        except _Waiting:
            return None
        except Paused as pause:
            return self._interrupt(visit, context, pause, at)
        finally:
            _readings.reset(token)
        if sdk.interrupted(context):  # A layer has answered for the agent that was waiting.
            sdk.forget_interruption(context)
        if result.is_error:  # The SDK's item does not say so.
            turn.host.notes["failed"] = [*turn.host.notes.get("failed", ()), asked.id]
            problem = readings[0] if readings else settle(asked, known).problem
            if problem and problem.message == result.value:
                told = await sdk.own_complaint(self.plain, context, problem)
                own[:] = [told]
                result = evolve(result, value=told)
            if result.value in own and not result.media:  # The SDK checks it as it would have.
                return result.value
        if untouched and not _media_in(native):
            return native
        sdk.replace_result(context, is_error=result.is_error)
        return _written(result, native)

    async def run(self, context: ToolContext[Any], input: str) -> tuple[Outcome[ToolResult], Any]:
        """Run the tool itself. For one that failed, layers see what the model would be told."""
        faults: list[Exception | None] = []
        token = _faults.set(faults)
        try:
            value = await sdk.invoke(self._reporting, context, input)
        finally:
            _faults.reset(token)
        if faults and isinstance(faults[-1], HookError):
            return Failure(faults[-1]), value
        if sdk.interrupted(context):
            raise _Waiting
        result = _read(value)
        if faults and faults[-1] is not None:
            timed_out = isinstance(faults[-1], agents.ToolTimeoutError)
            return Failure(ToolError(result.text, cause=faults[-1], retryable=timed_out)), value
        return Success(evolve(result, is_error=True) if faults else result), value

    def _interrupt(self, visit: Visit, context: ToolContext[Any], pause: Paused, at: Path) -> None:
        run = visit.turn.host.run
        pending = run.waiting.get(at)
        if pending is None or pending.call is None:
            raise pause
        if pending.kind == "credential":
            run.withdraw(at)
            raise cannot_wait(pause, "A `RunState` would store the secret. Pass it in the context.")
        shown = {"call_id": pending.id, "name": pending.call.name, "reason": pending.reason}
        shown["agent_name"] = pending.agent_name
        shown["arguments"] = json.dumps(pending.call.args, ensure_ascii=False)
        call = ResponseFunctionToolCall.model_validate({"type": "function_call", **shown})
        sdk.interrupt(context, self.tool, call)


def _renamed(ctx: Context, call: ToolCall) -> HookedInvoker:
    tool = getattr(ctx.tool and ctx.tool.handler, "native", None)
    if not isinstance(tool, FunctionTool) or not isinstance(tool.on_invoke_tool, HookedInvoker):
        raise ToolError(f"There is no tool named {call.name!r}.")
    if tool.needs_approval or tool.tool_output_guardrails or sdk.agent_of(tool):
        raise Denied(f"{call.name} must be called by its own name.")
    return tool.on_invoke_tool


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


def _read(value: Any) -> ToolResult:
    if isinstance(value, str):
        return ToolResult(value)
    if media := _media_in(value):
        if isinstance(value, dict):
            rest: Any = {key: item for key, item in value.items() if not isinstance(item, Media)}
        else:
            rest = [it for it in value if not isinstance(it, Media)] if type(value) is list else ""
        return evolve(_read(rest), media=media)
    output = ItemHelpers.tool_call_output_item(_UNNAMED, value)["output"]
    if isinstance(output, str):
        with suppress(TypeError, HookError):
            return ToolResult(value)
    return result_of(output)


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


# Decisions


def decide(state: RunState[Any, Any], item: ToolApprovalItem, decision: Decision) -> None:
    """Answer a layer's interruption with `Approve`, `Reject` or `Edit`.

    `state.approve` and `state.reject` do too, but can neither edit a call nor say who decided.
    """
    if type(decision) not in _DECISIONS.values():
        raise InvalidInput(f"Expected Approve, Reject or Edit, not {type(decision).__name__}.")
    if not hasattr(item.raw_item, "reason"):
        raise InvalidInput(
            "No layer made this interruption. Use `state.approve` or `state.reject`."
        )
    said = [type(decision).__name__, thaw(asdict(decision, recurse=False))]
    # Only a rejection has a message. The id cannot be guessed, so no reason passes for this one.
    state.reject(item, rejection_message=f"{item.call_id}{json.dumps(said)}")


def _decision(pending: Pending, approved: bool | None, message: str) -> Decision | None:
    if approved is None:
        return None
    if not approved and message.startswith(f"{pending.id}["):
        kind, fields = json.loads(message.removeprefix(pending.id))
        return _DECISIONS[kind](**fields)  # type: ignore[no-any-return]
    return Approve() if approved else Reject(message)
