"""The Python functions in a config's `tools`, through the tool stack."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from google.genai import types

from pipeline import Context, Tool, ToolCall, ToolResult, ToolStarted
from pipeline.core.layer import Handler, Outcome, name_of
from pipeline.hosts.shared import Emit, HostCall, no_tool
from pipeline.runtime.tools import runner_of, tool
from pipeline.values.frozen import EMPTY, thaw

Functions = Mapping[str, tuple[Tool, Handler[ToolCall, ToolResult]]]


def functions_in(config: types.GenerateContentConfig) -> Functions:
    """The functions to call. As in the SDK, a bare declaration beside them leaves all to you."""
    tools: list[Any] = config.tools or []
    if any(not callable(it) and (it.function_declarations or it.mcp_servers) for it in tools):
        return {}
    return {name_of(fn): _function(fn) for fn in tools if callable(fn)}


@lru_cache(256)
def _function(fn: Callable[..., Any]) -> tuple[Tool, Handler[ToolCall, ToolResult]]:
    made = tool(fn)
    return made, runner_of(made)


async def answer(
    call: HostCall, functions: Functions, asked: types.FunctionCall, emit: Emit | None
) -> types.Part:
    """What the model is told of its call."""

    async def run(ctx: Context, edited: ToolCall) -> tuple[Outcome[ToolResult], None]:
        if edited.name not in functions:
            raise no_tool(edited)
        if emit:  # A reader who has left must not set off a function.
            await emit(ToolStarted(edited.name, edited.id, call.agent_name))
        return await functions[edited.name][1](ctx, edited), None

    ours = ToolCall(asked.name or "", asked.args or EMPTY, asked.id or "")
    known = functions[ours.name][0] if ours.name in functions else None
    result, _, _ = await call.tool(known, ours, run)
    return told(asked, result)


def told(asked: types.FunctionCall, result: ToolResult) -> types.Part:
    """A result, in the SDK's own shape."""
    response = {"error" if result.is_error else "result": thaw(result.value)}
    return types.Part(
        function_response=types.FunctionResponse(id=asked.id, name=asked.name, response=response)
    )
