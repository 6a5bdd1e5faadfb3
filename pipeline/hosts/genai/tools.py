"""The Python functions in a config's `tools`, through the tool stack."""

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import Any

from google.genai import types

from pipeline import (
    Context,
    Hooks,
    Message,
    Outcome,
    Paused,
    Tool,
    ToolCall,
    ToolResult,
    ToolStarted,
    matches,
    thaw,
    tool,
)
from pipeline.core.layer import leaves
from pipeline.formats.gemini import dump, to_part
from pipeline.hosts.genai.nested import InnerCalls, inside
from pipeline.hosts.streams import Emit
from pipeline.hosts.translation import Holding, HostTurn, latest_question
from pipeline.runtime import Problem, name_of, refuse, run_tool
from pipeline.values.pauses import Path


class WaitsInside(Exception):
    """A call that the function made has paused. The argument is all its calls."""


def functions_in(config: types.GenerateContentConfig) -> list[Tool]:
    """The functions to call. As in the SDK, a bare declaration beside them leaves all to you."""
    tools: list[Any] = config.tools or []
    automatic = config.automatic_function_calling
    declared = [entry for entry in tools if not callable(entry)]
    if (automatic and automatic.disable) or any(
        entry.function_declarations or entry.mcp_servers for entry in declared
    ):
        return []
    return [_function(fn) for fn in tools if callable(fn)]


def check_manual(config: types.GenerateContentConfig, hooks: Hooks) -> None:
    """Refuse to leave a call to the caller if a policy or a redactor would then miss it."""
    tools: list[Any] = config.tools or []
    names = [name_of(tool) for tool in tools if callable(tool)]
    names += [
        one.name for tool in tools if not callable(tool) for one in tool.function_declarations or ()
    ]
    for layer, name in product(leaves(hooks.tool), names):
        is_about_it = any(matches(name, pattern) for pattern in layer.tools or ["*"])
        if is_about_it and {"policy", "redactor"} & {*layer.roles}:
            message = (
                f"Calls of {name!r} would be yours to run, and so would skip {layer.name}. Put "
                "only Python functions in `tools`, and leave automatic function calling on."
            )
            refuse([Problem("manual-calls-skip-tool-layers", message)], hooks.waive)


@lru_cache(256)
def _function(fn: Callable[..., Any]) -> Tool:
    return tool(fn, context=False)  # The SDK declares every parameter to the model.


async def answer(
    turn: HostTurn,
    functions: list[Tool],
    asked: types.FunctionCall,
    at: Path,
    history: tuple[Message, ...],
    emit: Emit | None,
    inner: InnerCalls,
) -> types.Part:
    """What the model is told of its call. Raises `Paused`, or `WaitsInside`."""

    async def run(ctx: Context, call: ToolCall) -> tuple[Outcome[ToolResult], None]:
        if emit:  # A reader who has left must not set off a function.
            await emit(ToolStarted(call.name, call.id, ctx.agent_name))
        with Holding(inside, inner):
            outcome = await run_tool(ctx, call)
        failure = outcome.swap().value_or(None)
        if isinstance(failure, Paused) and failure.pending and inner.raised(failure):
            raise WaitsInside(await inner.kept(ctx))
        return outcome, None

    id = asked.id or "-".join(map(str, (turn.run.id, *at)))
    call = ToolCall(asked.name or "", asked.args or {}, id)
    within = turn.run.context(message=latest_question(history))
    told = await turn.tool(
        call, run, within, tools=functions, history=history, at=at, signals=(WaitsInside,)
    )
    return _part(asked, told.value)


def unfinished(asked: types.FunctionCall, why: str) -> types.Part:
    """What the model is told of a call that gave no result."""
    return _part(asked, ToolResult(why, is_error=True))


def _part(asked: types.FunctionCall, result: ToolResult) -> types.Part:
    """A result, in the SDK's own shape."""
    response = {"error" if result.is_error else "result": thaw(result.value)}
    media: Any = [dump(part) for part in map(to_part, result.media) if part] or None
    told = types.FunctionResponse(id=asked.id, name=asked.name, response=response, parts=media)
    return types.Part(function_response=told)
