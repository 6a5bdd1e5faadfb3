"""ADK's tool call, through the tool stack. A pause is one of ADK's own tool confirmations."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import signature
from typing import Any

from attrs import evolve
from google.adk.agents.context import Context as AdkContext
from google.adk.events import Event
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types
from returns.result import Success

from pipeline import (
    Approve,
    Context,
    Edit,
    HookError,
    InvalidInput,
    Media,
    Outcome,
    Paused,
    Pending,
    Reject,
    ToolCall,
    ToolError,
    ToolResult,
    freeze,
    resolved,
    thaw,
)
from pipeline.formats.gemini import from_content, from_part, from_request, to_part
from pipeline.hosts.adk.model import TRANSFER, described
from pipeline.hosts.adk.turn import AdkTurn, Asked, Hooked, turn_of
from pipeline.hosts.translation import arguments, cannot_wait, latest_question, restored
from pipeline.values.pauses import Decision, Path

_UNCONFIRMED = {"error": "This tool call requires confirmation, please approve or reject."}


class _Unconfirmed(Exception):
    """ADK has to ask a person first."""


async def run_tool(
    agent: Any,
    hooked: Hooked,
    reach: Callable[[BaseTool], BaseTool],
    tool: BaseTool,
    args: dict[str, Any],
    adk: AdkContext,
) -> Any:
    """A `before_tool_callback` that gives the call's result, or `None` to leave it to ADK."""
    # A handoff and a structured answer are no tool calls on our runner, and rules would deny them.
    if tool.name == TRANSFER or isinstance(tool, SetModelResponseTool):
        return None
    if type(tool) is BaseTool:  # It stands for an unknown name.
        return None
    turn, id = turn_of(adk, hooked), adk.function_call_id or ""
    event, at = _place(adk, tool.name, args)
    if adk.tool_confirmation and event:
        turn.asking_again[id] = event
        if pending := turn.host.run.waiting.get(at):
            turn.host.run.resume({pending.id: _decision(adk.tool_confirmation, pending)})
            adk.tool_confirmation = None  # It is no answer to any question of the tool's own.
    asked = turn.asked.get(adk.agent_name) or await _recalled(agent, adk)
    known = asked.tools.get(tool.name) or _declared(tool)
    if not hooked.hooks.tool:  # Nobody judges the arguments, so ADK alone checks them.
        known = evolve(known, schema={})
    decided: list[Any] = []

    async def real(ctx: Context, call: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        chosen = (
            tool
            if call.name == tool.name
            else getattr(ctx.tool and ctx.tool.handler, "native", None)
        )
        if chosen is None:
            raise ToolError(f"There is no tool named {call.name!r}.")
        decided[:] = ctx.decisions
        given = restored(arguments(ctx, call, args), freeze(args), args)
        with turn.calling(hooked, adk, delegates=isinstance(chosen, AgentTool)):
            value, failed = await _run(agent, reach(chosen), given, adk)
        return Success(_result(value, failed or _asks(adk))), value

    with turn.calling(hooked, adk):
        try:
            result, value, untouched = await turn.host.tool(
                ToolCall(tool.name, args, id),
                real,
                await turn.within(latest_question(asked.messages)),
                tools={**asked.tools, tool.name: known}.values(),
                history=asked.messages,
                at=at,
                signals=(_Unconfirmed,),
            )
        except _Unconfirmed:
            return dict(_UNCONFIRMED)
        except Paused as pause:
            _ask_the_client(turn, pause, at, adk)
            return dict(_UNCONFIRMED)
    if _asks(adk):  # The tool will be called again, and what was decided about it still holds.
        turn.host.run.decide(at, *decided)
    if turn.host.refusal is not None:
        adk.actions.skip_summarization = None  # The next model call gives the refusal.
        adk.actions.transfer_to_agent = None
    if result.ends_loop:
        adk.actions.escalate = True
    value = value if untouched else _written(result, value)
    if value is None:  # Which ADK would take for no answer, and run the tool again.
        return {} if tool.is_long_running else {"result": None}
    return _with_parts(value)


def _place(adk: AdkContext, name: str, args: Mapping[str, Any]) -> tuple[Event | None, Path]:
    """The event that made a call, and a path that stays the call's own even if its id is not."""
    for event in reversed(adk.session.events):
        calls = enumerate(event.get_function_calls())
        found = [(index, call) for index, call in calls if call.id == adk.function_call_id]
        if found:
            same = (index for index, call in found if (call.name, call.args or {}) == (name, args))
            return event, (event.id, next(same, found[0][0]))
    return None, (adk.function_call_id or "",)


def _declared(tool: BaseTool) -> Any:
    declaration = tool._get_declaration() or types.FunctionDeclaration(name=tool.name)
    config = types.GenerateContentConfig(tools=[types.Tool(function_declarations=[declaration])])
    return described(from_request("", (), config).tools[0], tool)


async def _recalled(agent: Any, adk: AdkContext) -> Asked:
    """What led to a call that is being resumed, before any model call of this run."""
    tools = [tool for tool in await agent.canonical_tools(adk) if tool._get_declaration()]
    said = [event.content for event in adk.session.events if event.content]
    return Asked(tuple(map(from_content, said)), {tool.name: _declared(tool) for tool in tools})


# Running it. ADK skips its own steps for a call that a callback answers, so they are made here.


async def _run(agent: Any, tool: BaseTool, args: Any, adk: AdkContext) -> tuple[Any, bool]:
    """The tool's value, or else what ADK's error callbacks make of its exception."""
    try:
        await _confirm(tool, args, adk)
        return await tool.run_async(args=args, tool_context=adk), False
    except (HookError, _Unconfirmed):
        raise
    except asyncio.CancelledError as cancelled:
        with suppress(Exception):
            await _recovered(agent, tool, args, adk, cancelled)
        raise
    except Exception as error:
        if (value := await _recovered(agent, tool, args, adk, error)) is None:
            raise
        return value, True


async def _confirm(tool: BaseTool, args: Any, adk: AdkContext) -> None:
    if await tool.check_require_confirmation(args, adk) is not True:
        return
    if adk.tool_confirmation is None:
        adk.request_confirmation(
            hint=f"Please approve or reject the tool call {tool.name}() by responding with a "
            "FunctionResponse with an expected ToolConfirmation payload."
        )
        adk.actions.skip_summarization = True
        raise _Unconfirmed
    if not adk.tool_confirmation.confirmed:
        raise ToolError("This tool call is rejected.")


async def _recovered(agent: Any, tool: Any, args: Any, adk: AdkContext, error: Any) -> Any:
    plugins = adk.get_invocation_context().plugin_manager
    value = await plugins.run_on_tool_error_callback(
        tool=tool, tool_args=args, tool_context=adk, error=error
    )
    values = {"tool": tool, "args": args, "tool_context": adk, "error": error}
    for callback in agent.canonical_on_tool_error_callbacks:
        if value is None:
            try:
                bound = signature(callback).bind(**values)
            except TypeError:
                bound = signature(callback).bind(*values.values())
            value = await resolved(callback(*bound.args, **bound.kwargs))
    return value


def _asks(adk: AdkContext) -> bool:
    """Whether the tool itself has asked the client for something, so that it has no result yet."""
    actions = adk.actions
    return bool(actions.requested_tool_confirmations or actions.requested_auth_configs)


# Results


def _result(value: Any, failed: bool) -> ToolResult:
    media: list[Media] = []
    plain = _without_media(value, media)
    if isinstance(plain, dict) and list(plain) == ["error"]:
        plain, failed = plain["error"], True
    elif isinstance(plain, dict) and plain.get("isError") is True:  # As an MCP server says it.
        failed = True
    try:
        return ToolResult(plain, is_error=failed, media=media)
    except TypeError:  # ADK lets a live object through.
        return ToolResult(str(plain), is_error=failed, media=media)


def _medium(value: Any) -> Media | None:
    part = from_part(value) if isinstance(value, types.Part) else value
    return part if isinstance(part, Media) else None


def _without_media(value: Any, media: list[Media], depth: int = 2) -> Any:
    """The value without its images and files, as deep as ADK looks for them."""

    def is_left(item: Any) -> bool:
        medium = _medium(item)
        media.extend([medium] if medium else [])
        return medium is None

    if not is_left(value):
        return {}
    if depth and isinstance(value, dict):
        left = {key: item for key, item in value.items() if is_left(item)}
        return {key: _without_media(item, media, depth - 1) for key, item in left.items()}
    if depth and isinstance(value, list | tuple):
        return [_without_media(item, media, depth - 1) for item in filter(is_left, value)]
    return value


def _written(result: ToolResult, native: Any) -> Any:
    """An edited result in ADK's form, with the tool's own objects wherever they were left alone."""
    plain = _without_media(native, [])
    value = thaw(result.value)
    with suppress(TypeError):
        value = restored(result.value, freeze(plain), plain)
    was_whole = isinstance(plain, dict) and list(plain) != ["error"] and isinstance(value, dict)
    if result.is_error and not was_whole:
        value = {"error": value}
    if result.media:  # ADK moves these out of the dict, and drops their key.
        value = value if isinstance(value, dict) else {"result": value}
        value = {**value, "hookstack_media": list(result.media)}
    return value


def _with_parts(value: Any, depth: int = 2) -> Any:
    """The value with a `Part` for each `Media`. One that has none is given back as it is."""
    if isinstance(value, Media):
        return to_part(value)
    if not depth or type(value) not in (dict, list):
        return value
    items = dict(value.items() if isinstance(value, dict) else enumerate(value))
    made = {key: _with_parts(item, depth - 1) for key, item in items.items()}
    if all(made[key] is item for key, item in items.items()):
        return value
    return made if isinstance(value, dict) else list(made.values())


# Pauses


def _ask_the_client(turn: AdkTurn, pause: Paused, at: Path, adk: AdkContext) -> None:
    pending = turn.host.run.waiting.get(at)
    if pending is None:  # It comes from inside an `AgentTool`.
        raise pause
    why = ""
    if not turn.owns(adk):
        why = "ADK cannot resume inside an AgentTool. Make that agent a `single_turn` sub-agent."
    elif pending.kind == "credential":
        why = "ADK would store the secret in an event. Use its own `request_credential`."
    if why:
        turn.host.run.withdraw(at)
        raise cannot_wait(pause, why)
    shown = pending.call and {"name": pending.call.name, "args": thaw(pending.call.args)}
    adk.request_confirmation(hint=pending.reason, payload=shown)
    adk.actions.skip_summarization = True


def _decision(confirmation: ToolConfirmation, pending: Pending) -> Decision:
    """A client may send back the payload that it was shown, with or without changes."""
    payload = confirmation.payload or {}
    if not confirmation.confirmed:
        said = payload if isinstance(payload, dict) else {"reason": payload}
        return Reject(str(said.get("reason") or ""), by=str(said.get("by") or ""))
    name, shown = (pending.call.name, pending.call.args) if pending.call else ("", {})
    if not (
        isinstance(payload, dict)
        and payload.keys() <= {"name", "args", "reason", "by"}
        and payload.get("name", name) == name
        and isinstance(payload.get("args", {}), dict)
    ):
        raise InvalidInput(
            'To edit a call, confirm it with the payload {"args": {...}}, which may also have '
            '"by". This payload has something else, so the call was not made, and still waits.'
        )
    args, by = payload.get("args", shown), str(payload.get("by") or "")
    return Approve(by=by) if args == shown else Edit(args, by=by)
