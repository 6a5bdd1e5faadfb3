"""ADK's tool call, through the tool stack. A pause is one of ADK's own tool confirmations."""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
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
    Context,
    HookError,
    Media,
    Outcome,
    Paused,
    ToolCall,
    ToolError,
    ToolResult,
    freeze,
    resolved,
    thaw,
)
from pipeline.formats.gemini import from_content, from_part, from_request, to_part
from pipeline.hosts.adk import confirmations
from pipeline.hosts.adk.model import TRANSFER, described
from pipeline.hosts.adk.nested import Nested
from pipeline.hosts.adk.turn import AdkTurn, Asked, Hooked, nested_note, turn_of, under_way
from pipeline.hosts.translation import arguments, cannot_wait, latest_question, restored
from pipeline.values.pauses import Path

_UNCONFIRMED = {"error": "This tool call requires confirmation, please approve or reject."}


class _Unconfirmed(Exception):
    """ADK has to ask a person first."""


async def run_tool(
    agent: Any,
    hooked: Hooked,
    reach: Callable[[BaseTool], BaseTool],
    tool: BaseTool,
    args: dict[str, Any],
    tool_context: AdkContext,
) -> Any:
    """A `before_tool_callback` that gives the call's result, or `None` to leave it to ADK."""
    adk = tool_context
    # A handoff and a structured answer are no tool calls on our runner, and rules would deny them.
    if tool.name == TRANSFER or isinstance(tool, SetModelResponseTool):
        return None
    if type(tool) is BaseTool:  # It stands for an unknown name.
        return None
    turn, id = turn_of(adk, hooked), adk.function_call_id or ""
    event, at = _place(adk, tool.name, args)
    run, notes, note = turn.host.run, turn.host.notes, nested_note(at)
    if adk.tool_confirmation and event:
        if turn.owns(adk):
            await turn.claim(id)
        turn.asking_again[adk.session.id, id] = event
        if (pending := run.waiting.get(at)) and confirmations.answers_to(pending, adk):
            run.resume({pending.id: confirmations.decision(adk.tool_confirmation, pending)})
            adk.tool_confirmation = None  # It is no answer to any question of the tool's own.
    asked = turn.asked.get((adk.session.id, adk.agent_name)) or await _recalled(agent, adk)
    known = asked.tools.get(tool.name) or _declared(tool)
    if not hooked.hooks.tool:  # Nobody judges the arguments, so ADK alone checks them.
        known = evolve(known, schema={})
    made = ToolCall(tool.name, args, id)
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
        given = restored(arguments(ctx, call, args), made.args, args)
        chosen = reach(chosen)
        if isinstance(chosen, AgentTool) and getattr(chosen.agent, "mode", "") != "single_turn":
            value, failed = await _delegate(agent, chosen, given, ctx, note)
        else:
            value, failed = await _run(agent, chosen, given, adk)
        return Success(_result(call, value, failed or _asks(adk))), value

    with turn.calling(hooked, adk):
        try:
            result, value, untouched = await turn.host.tool(
                made,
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
    if result.final:  # Several calls of one `AgentTool` may have an agent of this name.
        notes[f"final:{adk.session.id}:{adk.agent_name}"] = notes.pop(f"final:{adk.agent_name}")
    if note in notes:  # A layer answered for an agent that was waiting. Late answers run nothing.
        notes[note] = []
    if _asks(adk):  # The tool will be called again, and what was decided about it still holds.
        run.decide(at, *decided)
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


def _result(call: ToolCall, value: Any, failed: bool) -> ToolResult:
    media: list[Media] = []
    plain = _without_media(value, media)
    if isinstance(plain, dict) and list(plain) == ["error"]:
        plain, failed = plain["error"], True
    elif isinstance(plain, dict) and plain.get("isError", plain.get("is_error")) is True:
        failed = True  # As an MCP server says it.
    result = partial(ToolResult, name=call.name, call_id=call.id, is_error=failed, media=media)
    try:
        return result(plain)
    except TypeError:  # ADK lets a live object through.
        return result(str(plain))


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
    pending, nested = turn.host.run.waiting.get(at), under_way().nested
    if pending is None:  # It comes from further in, and could not wait there.
        raise pause
    why = ""
    if pending.kind == "credential":
        why = "ADK would store the secret in an event. Use its own `request_credential`."
    elif nested and not nested.can_resume(adk):
        why = (
            "Inside an AgentTool, ADK cannot resume an agent that your own code runs. Run it from "
            "an LlmAgent, or a Sequential, Parallel or Loop agent."
        )
    if why:
        turn.host.run.withdraw(at)
        raise cannot_wait(pause, why)
    _request(adk, pending.reason, confirmations.shown(pending))


def _request(adk: AdkContext, hint: str, payload: Any = None) -> None:
    adk.request_confirmation(hint=hint, payload=payload)
    adk.actions.skip_summarization = True
    if nested := under_way().nested:
        nested.paused = True


async def _delegate(
    agent: Any, tool: AgentTool, args: Any, ctx: Context, note: str
) -> tuple[Any, bool]:
    """Run an `AgentTool`, or go on with it. While it waits, the turn's `note` has its events."""
    turn, hooked, adk, outer = under_way()
    notes, nested = turn.host.notes, Nested(tool, adk, outer)
    if note in notes:
        if not notes[note]:
            raise ToolError("This call was refused while it waited.")
        tool = nested.resuming(notes[note])
        nested.paused = True
        adk.tool_confirmation = ToolConfirmation(confirmed=True)  # Or it would not have started.
    try:
        with turn.calling(hooked, adk, nested):
            outcome = await _run(agent, tool, args, adk)
    finally:  # After an error too, so that a second try repeats nothing.
        if nested.paused and nested.session:
            notes[note] = nested.saved(ctx)
    events = nested.session.events if nested.paused and nested.session else []
    if questions := confirmations.open_questions(events):
        turn.passing_on[adk.session.id, adk.function_call_id] = list(questions.values())
        _request(adk, f"A call inside {tool.name} waits for a person.")
        raise _Unconfirmed
    notes.pop(note, None)
    return outcome
