"""Pydantic AI's tool call, through the tool stack. A pause is one of its deferred approvals."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from attrs import evolve, frozen
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_ai import RunContext, ToolApproved, ToolDenied, UserError
from pydantic_ai import exceptions as errors
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import to_json
from returns.result import Failure, Success

from pipeline import (
    Approve,
    Blocked,
    Context,
    Crashed,
    Edit,
    Media,
    Outcome,
    Paused,
    Reject,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    resolved,
    thaw,
)
from pipeline.hosts.pydantic_ai import pauses
from pipeline.hosts.pydantic_ai.delegates import Delegation
from pipeline.hosts.pydantic_ai.messages import (
    as_json,
    last_response,
    read_call,
    read_result,
    read_return,
    split,
    with_files,
    written_result,
    written_return,
)
from pipeline.hosts.pydantic_ai.model import declared
from pipeline.hosts.pydantic_ai.turn import AgentTurn, Caller, calling
from pipeline.hosts.translation import (
    Answer,
    Declared,
    Holding,
    Real,
    arguments,
    cannot_wait,
    restored,
)
from pipeline.values.ids import new_id
from pipeline.values.pauses import Decided

Handler = Callable[[Any], Awaitable[Any]]
_DEFERRALS = (errors.ApprovalRequired, errors.CallDeferred)
# A tool's own ways to tell the model that it failed.
_TOLD = (errors.ToolRetryError, errors.ToolFailedError, errors.ModelRetry, errors.ToolFailed)
UNNAMED = (
    "Pydantic AI does not tell the `tool` layers which function it is about to call, if that is "
    "one of `Choices`, or of several in a native or prompted output. Give each a `ToolOutput`."
)


# Arguments


@frozen(eq=False)
class _Converter:
    """The handler of a tool whose arguments Pydantic converts. `done` has been through that."""

    tool: ToolsetTool[Any]
    context: Any
    done: tuple[Mapping[str, Any], dict[str, Any]] | None = None

    __call__ = Declared.__call__

    def prepare(self, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        """The arguments as JSON, and as the tool gets them."""
        if self.done and self.done[0] is given:
            typed = self.done[1]
        else:
            try:
                typed = self.tool.args_validator.validate_json(
                    json.dumps(given), context=self.context
                )
            except ValidationError as error:
                faults = [
                    f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()
                ]
                raise ToolError(f"Invalid arguments. {'; '.join(faults)}") from None
        typed = {name: _listed(value) for name, value in typed.items()}
        return _as_declared(as_json(typed), self.tool.tool_def.parameters_json_schema), typed


def _listed(value: Any) -> Any:
    """An iterator would be used up by being shown to the layers."""
    return list(value) if isinstance(value, Iterator) else value


def _spelled(args: Any) -> bytes:
    return to_json(args, bytes_mode="base64", serialize_unknown=True)


def _converts(tool: ToolsetTool[Any] | None) -> bool:
    """One that checks nothing itself, such as an MCP server's, goes by its schema instead."""
    title = getattr(tool and tool.args_validator, "title", "")
    return tool is not None and title not in ("any", "dict[str,any]")


def _as_declared(args: Mapping[str, Any], schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function whose only parameter is a model is declared with that model's fields."""
    if len(args) == 1:
        [(name, value)] = args.items()
        declared = schema.get("properties", {})
        if isinstance(value, dict) and (name not in declared or "title" in schema):
            return value
    return args


def _tool(tool: ToolsetTool[Any], ctx: RunContext[Any], done: Any = None) -> Tool:
    handler = _Converter(tool, ctx.validation_context, done) if _converts(tool) else None
    return declared(tool.tool_def, handler)


class _Judged(NamedTuple):
    """The call that came out of the layers."""

    id: str
    args: bytes | None  # If a policy judged them.
    renamed: ToolsetTool[Any] | None = None
    approved: bool = False  # The answer to the tool's own question, and not to a layer's.

    def check(self, name: str | None, args: Any) -> None:
        if self.args not in (None, _spelled(args)):
            raise Crashed(
                f"A capability changed the arguments of {name} after the `tool` layers had judged "
                "them, so it was not run. Change them in `after_tool_validate` or "
                "`after_output_validate`, or in a layer."
            )


_judged: ContextVar[_Judged | None] = ContextVar("hookstack_pydantic_ai_call", default=None)


class JudgedToolset(WrapperToolset[Any]):
    """It is inside every capability's hooks, and sees to it that the judged call is what runs."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        judged = _judged.get()
        if judged is None or judged.id != ctx.tool_call_id:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        judged.check(name, tool_args)
        if judged.renamed:
            tool, name = judged.renamed, judged.renamed.tool_def.name
        if judged.renamed or judged.approved != ctx.tool_call_approved:
            ctx = replace(ctx, tool_name=name, tool_call_approved=judged.approved)
        with Holding(_judged, None):  # A delegate's call may have the same id.
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)


class JudgedOutput(AbstractCapability[Any]):
    """Likewise for an output function. It comes after the other capabilities."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any
    ) -> Any:
        if output_context.has_function and (judged := _judged.get()):
            judged.check(output_context.function_name, output)
        return output


# The call


async def run_tool(
    turn: AgentTurn,
    ctx: RunContext[Any],
    part: ai.ToolCallPart,
    definition: ToolDefinition,
    typed: dict[str, Any],
    handler: Handler,
) -> Any:
    """What the tool gives Pydantic AI, once it has been through the layers."""
    offered = dict((ctx.tool_manager and ctx.tool_manager.tools) or {})
    made = given = read_call(part)
    if not (turn.policy.hooks.tool or ctx.tool_call_approved):
        return await _with_no_layers(turn, made, _note(made, made.args), partial(handler, typed))
    typed = {name: _listed(value) for name, value in typed.items()}
    if made.malformed is not None or not _converts(offered.get(made.name)):
        given = ToolCall(made.name, as_json(typed), made.id)  # A hook may have mended them.
    await turn.claim(turn.deferred.get(_key(given), {}))
    note = _resumed(turn, ctx, made, given)
    call = evolve(given, args=note["args"]) if note["args"] != given.args else given
    done = {call.name: (call.args, typed)} if call is given else {}
    tools = {call.name: declared(definition)} | {
        name: _tool(tool, ctx, done.get(name))
        for name, tool in offered.items()
        if tool.tool_def.kind != "output"
    }
    told: list[tuple[str, Exception]] = []

    async def real(ours: Context, final: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        if ours.tool is None or ours.final is None:
            raise ToolError(f"There is no tool named {final.name!r}.")
        chosen = offered.get(final.name)
        renamed = chosen if final.name != call.name else None
        if renamed and renamed.tool_def.defer:
            raise ToolError(f"The tool {final.name} is deferred, so no call can be turned into it.")
        args = dict(ours.final.typed) if _converts(chosen) else _own(ours, final, given, typed)
        binding = _spelled(args) if turn.policy.judges else None
        try:
            if chosen and chosen.args_validator_func and (renamed or args != typed):
                with calling(Caller(turn)):
                    await resolved(chosen.args_validator_func(ctx, **args))
            with Holding(_judged, _Judged(call.id, binding, renamed, note["approved"])):
                value = _listed(
                    await Delegation(turn, note, ours.redacted).run(partial(handler, args))
                )
        except errors.SkipToolExecution as skip:
            return Success(_read(skip.result)), skip
        except _TOLD as error:
            told.append((str(error), error))
            return Failure(ToolError(str(error))), None
        return Success(_read(value)), value

    try:
        answer = await _through(turn, ctx, call, real, tools, note)
    finally:
        await turn.keep(ctx)
    return _given_back(answer, told)


async def _with_no_layers(
    turn: AgentTurn, call: ToolCall, note: dict[str, Any], body: Callable[[], Any]
) -> Any:
    """A delegate may still have layers of its own, and pause."""
    turn.host.notes["tool_ran"] = True
    try:
        return await Delegation(turn, note, None).run(body)
    finally:
        if "asks" in note:
            _defer(turn, call, note)


def _own(ctx: Context, final: ToolCall, given: ToolCall, typed: dict[str, Any]) -> Any:
    """The final arguments, with Pydantic AI's own objects wherever they were left alone."""
    return dict(restored(arguments(ctx, final, given.args), given.args, typed))


async def _through(
    turn: AgentTurn,
    ctx: RunContext[Any],
    call: ToolCall,
    real: Real[Any],
    tools: Mapping[str, Tool],
    note: dict[str, Any],
) -> Answer[ToolResult, Any]:
    """The stack's answer. A call that is deferred, by a layer or by its tool, leaves its `note`."""
    at, history = tuple(note["at"]), turn.history(ctx)
    try:
        with calling(None):
            return await turn.host.tool(
                call,
                real,
                turn.within(ctx, history),
                tools=tools.values(),
                history=history.messages,
                at=at,
                signals=_DEFERRALS,
            )
    except _DEFERRALS as deferral:
        _defer(turn, call, note, deferral.metadata, isinstance(deferral, errors.CallDeferred))
        raise
    except Paused as pause:
        pending = turn.host.run.waiting.get(at)
        if pending is None:
            raise
        if pending.kind == "credential" or note.get("is_over"):
            turn.host.run.withdraw(at)
            raise cannot_wait(pause, "Pydantic AI has no way to ask for that here.") from None
        shown = pending.call or call
        metadata = {"reason": pending.reason, "name": shown.name, "args": thaw(shown.args)}
        note.pop("asks", None)  # They are asked again once the call gets past the layers.
        _defer(turn, call, note, metadata)
        raise errors.ApprovalRequired(metadata) from None


def _defer(
    turn: AgentTurn, call: ToolCall, note: dict[str, Any], shown: Any = None, outside: bool = False
) -> None:
    asking = {"asked": new_id(), "metadata": as_json(shown), "outside": outside}
    turn.deferred[_key(call)] = note | asking


def _key(call: ToolCall) -> str:
    """A call through a gate tool has the same id as the gate's."""
    return f"{call.name}:{call.id}"


def _note(call: ToolCall, made: Mapping[str, Any]) -> dict[str, Any]:
    """What is kept of a call while it is deferred.

    It has the arguments that the model `made`, the `args` that enter the stack, its place `at` in
    the turn, and whether a question of the tool's own was `approved`.
    """
    names = {"id": call.id, "name": call.name}
    return {**names, "made": made, "args": call.args, "at": [new_id()], "approved": False}


def _resumed(
    turn: AgentTurn, ctx: RunContext[Any], raw: ToolCall, call: ToolCall
) -> dict[str, Any]:
    """The note of a call. If that was waiting for us, its decision is passed to the run."""
    run, approved = turn.host.run, ctx.tool_call_approved
    note: dict[str, Any] | None = turn.deferred.pop(_key(call), None)
    said = last_response(ctx.messages)
    calls = [one for one in (said.tool_calls if said else ()) if one.tool_call_id == call.id]
    calls = [one for one in calls if approved and one.tool_name == call.name]
    made = read_call(calls[0]).args if calls else raw.args  # The history has no reviewer's edit.
    fresh = _note(call, made)
    if not (note and approved):
        return {**fresh, "approved": approved}
    if calls and note["made"] != made:
        return fresh  # What was asked about is another call.
    if "asks" in note:
        return note
    edited = raw.args != note["made"]
    if pending := run.waiting.get(tuple(note["at"])):
        run.resume({pending.id: Edit(call.args) if edited else Approve()})
        return note
    args = call.args if edited else note["args"]
    return {**fresh, "at": note["at"], "args": args, "approved": True}


async def catch_up(turn: AgentTurn, ctx: RunContext[Any]) -> None:
    """Show the layers each deferred call that was rejected, or was answered from outside.

    Pydantic AI puts those results in the history with no hook.
    """
    if not turn.deferred:
        return
    run, notes = turn.host.run, list(turn.deferred.values())
    turn.deferred.clear()
    parts = [part for message in ctx.messages for part in message.parts]
    returns = {part.tool_call_id: part for part in parts if isinstance(part, ai.ToolReturnPart)}
    for note in notes:
        if (part := returns.get(note["id"])) is None:
            continue
        result = read_return(part)
        if pending := run.waiting.get(tuple(note["at"])):
            run.resume({pending.id: Reject(result.text)})
        elif not note.get("outside"):
            continue

        async def real(ours: Context, call: ToolCall, result: ToolResult = result) -> Any:
            return Success(result), result

        tool = ctx.tool_manager and (ctx.tool_manager.tools or {}).get(note["name"])
        tools = {note["name"]: _tool(tool, ctx)} if tool else {}
        call = ToolCall(note["name"], note["args"], note["id"])
        answer = await _through(turn, ctx, call, real, tools, {**note, "is_over": True})
        if not pending or part.outcome == "denied":  # Or else an edit did not validate.
            written = written_return(answer.value, part)
            part.content, part.outcome = written.content, written.outcome


async def run_output(
    turn: AgentTurn, ctx: RunContext[Any], about: OutputContext, output: Any, handler: Handler
) -> Any:
    """An output function acts as any tool does, so its call is judged, under its own name."""
    if not about.has_function:
        with calling(Caller(turn)):
            return await handler(output)
    if about.function_name is None and turn.policy.judges:
        turn.refuse("tool", "output-functions-skip-tool-layers", UNNAMED)
    args = as_json(output)
    schema = about.object_def.json_schema if about.object_def else {}
    names = [*schema.get("properties", ())]
    if not isinstance(args, dict) or (len(names) == 1 and "title" not in schema):
        args = {names[0] if names else "response": args}  # A lone argument comes bare.
    id = about.tool_call.tool_call_id if about.tool_call else ""
    call = ToolCall(about.function_name or "", args, id)
    note = turn.deferred.pop(_key(call), None) or _note(call, call.args)
    await turn.claim(note)
    if turn.waits(note):
        _decide_output(turn, note, call)
    try:
        if turn.policy.hooks.tool:
            with Holding(_judged, _Judged("", _spelled(output) if turn.policy.judges else None)):
                return await _output_through(turn, ctx, call, note, partial(handler, output))
        return await _with_no_layers(turn, call, note, partial(handler, output))
    except errors.ApprovalRequired:
        note = turn.deferred.get(_key(call), note)
        if turn.waits(note):
            note["asks"] = [pauses.ask(call, note["metadata"])]
        if "asks" not in note:
            raise
    if not (about.allows_deferred_tools or isinstance(turn.caller, Delegation)):
        raise UserError(
            f"The output function {call.name} needs an approval, so the call was not made. Add "
            "`DeferredToolRequests` to the agent's output types."
        )
    return pauses.requests(note["asks"])


def _decide_output(turn: AgentTurn, note: dict[str, Any], call: ToolCall) -> None:
    """Pass on the answer about an output function. An edit is in its arguments already."""
    run, at = turn.host.run, tuple(note["at"])
    pending, answer = run.waiting[at], turn.answers.approvals.get(note["asks"][0]["id"])
    if answer is False or isinstance(answer, ToolDenied):
        run.resume({pending.id: Reject(answer.message if answer else "")})
    elif getattr(answer, "override_args", None) is not None:
        run.decide(at, Decided(Approve(), call, pending.reason))
    elif answer is True or isinstance(answer, ToolApproved):
        run.resume({pending.id: Approve()})


async def _output_through(
    turn: AgentTurn,
    ctx: RunContext[Any],
    call: ToolCall,
    note: dict[str, Any],
    body: Callable[[], Any],
) -> Any:
    told: list[tuple[str, Exception]] = []

    async def real(ours: Context, final: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        if (final.name, final.args) != (call.name, call.args):
            raise Crashed(
                f"A layer changed the call of the output function {call.name}, which cannot be "
                "done. Edit the answer in a `model` layer."
            )
        try:
            value = await Delegation(turn, note, ours.redacted).run(body)
        except (*_TOLD, ValidationError) as error:
            told.append((str(error), error))
            return Failure(ToolError(str(error))), None
        return Success(read_result(value)), value

    tools = {call.name: Tool(call.name, "", {}, Declared())}
    try:
        result, native, untouched = await _through(turn, ctx, call, real, tools, note)
    finally:
        await turn.keep(ctx)
    if turn.host.refusal is not None:
        raise Blocked(turn.host.refusal)
    if result.is_error:
        raise _error(result, told) if told else errors.ModelRetry(result.text)
    value = native if untouched else with_files(*written_result(result, native))
    if isinstance(native, BaseModel) or is_dataclass(native):
        return value if value is native else TypeAdapter(type(native)).validate_python(value)
    return value


# Results


def _whole(value: Any) -> Any:
    """All that a model is shown of a tool's value."""
    if not isinstance(value, ai.ToolReturn):
        return value
    if not value.content:
        return value.return_value
    items = [value.content] if isinstance(value.content, str) else value.content
    said = [item.content if isinstance(item, ai.TextContent) else item for item in items]
    content = [item for item in said if not isinstance(item, ai.CachePoint)]
    return {"result": value.return_value, "content": content}


def _read(value: Any) -> ToolResult:
    if isinstance(value, ToolDenied):
        return ToolResult(value.message, is_error=True)
    return value if isinstance(value, ToolResult) else read_result(_whole(value))


def _given_back(answer: Answer[ToolResult, Any], told: list[tuple[str, Exception]]) -> Any:
    result, native, untouched = answer
    if isinstance(native, errors.SkipToolExecution):
        if untouched:
            raise native
        native = native.result
    is_ours = isinstance(native, ToolResult) or any(isinstance(f, Media) for f in split(native)[1])
    if untouched and not is_ours:
        return native
    if result.is_error:
        raise _error(result, told)
    value = with_files(*written_result(result, _whole(native)))
    if isinstance(native, ai.ToolReturn):  # Its metadata may repeat what a layer removed.
        return ai.ToolReturn(value, tools=native.tools)
    return value


def _error(result: ToolResult, told: list[tuple[str, Exception]]) -> Exception:
    """What tells the model of a failure. The tool's request for a retry stays one."""
    for text, error in told[-1:]:
        if result.text == text:
            return error
        if isinstance(error, errors.ToolRetryError):
            return errors.ToolRetryError(replace(error.tool_retry, content=result.text))
        if isinstance(error, errors.ModelRetry):
            return errors.ModelRetry(result.text)
    return errors.ToolFailed(result.text)
