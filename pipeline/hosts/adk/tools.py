"""ADK's tool call, through the tool stack."""

from collections.abc import Callable
from typing import Any

from google.adk.agents.context import Context as AdkContext
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from returns.result import Success

from pipeline import Context, HookError, Hooks, Outcome, ToolCall, ToolError, ToolResult, resolved
from pipeline.hosts.adk.state import Unconfirmed, call_in, delegating, invocation_of
from pipeline.hosts.shared import declared, no_tool, restored
from pipeline.values.frozen import EMPTY, freeze, thaw

# A handoff and a structured answer are no tool calls on our runner, and tool rules would deny them.
TRANSFER = "transfer_to_agent"


async def run_tool(
    agent: Any,
    hooks: Hooks,
    cover: Callable[[BaseTool], BaseTool],
    tool: BaseTool,
    args: dict[str, Any],
    adk: AdkContext,
) -> Any:
    """A `before_tool_callback` that gives the call's result, or `None` to leave it to ADK."""
    if tool.name == TRANSFER or isinstance(tool, SetModelResponseTool):
        return None
    if type(tool) is BaseTool:  # It stands for an unknown name.
        return None
    call = call_in(hooks, adk)

    async def run(ctx: Context, edited: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        chosen: BaseTool | None = tool
        if edited.name != tool.name:
            chosen = {it.name: it for it in await agent.canonical_tools(adk)}.get(edited.name)
        if chosen is None:
            raise no_tool(edited)
        await _confirm(chosen, edited, adk)
        token = delegating.set((delegating.get() or adk) if isinstance(chosen, AgentTool) else None)
        try:
            value = await cover(chosen).run_async(args=thaw(edited.args), tool_context=adk)
        finally:
            delegating.reset(token)
        failed = isinstance(value, dict) and list(value) == ["error"]
        return Success(ToolResult(value["error"] if failed else value, is_error=failed)), value

    schema = invocation_of(adk).schemas.get((adk.agent_name, tool.name), EMPTY)
    described = declared(tool.name, tool.description, schema, tool.custom_metadata or EMPTY)
    asked = ToolCall(tool.name, args, adk.function_call_id or "")
    try:
        result, value, untouched = await call.tool(described, asked, run)
    except Unconfirmed:
        return {"error": "This tool call requires confirmation, please approve or reject."}
    except HookError:
        raise
    except Exception as error:
        return await _recovered(agent, tool, args, adk, error)
    if call.blocked:
        adk.actions.skip_summarization = None  # The next model call gives the refusal.
    if result.ends_loop:
        adk.actions.escalate = True
    if result.is_error and not untouched:
        value = {"error": thaw(result.value)}
    elif not untouched:
        value = restored(result.value, freeze(value), value)
    if value is None:  # Which ADK would take for no answer, and run the tool again.
        return {} if tool.is_long_running else {"result": None}
    return value


async def _confirm(tool: BaseTool, call: ToolCall, adk: AdkContext) -> None:
    """ADK's own check, which it skips for a call that a callback answers."""
    if await tool.check_require_confirmation(thaw(call.args), adk) is not True:
        return
    if adk.tool_confirmation is None:
        adk.request_confirmation(hint=f"Please approve or reject the tool call {tool.name}().")
        adk.actions.skip_summarization = True
        raise Unconfirmed
    if not adk.tool_confirmation.confirmed:
        raise ToolError("This tool call is rejected.")


async def _recovered(agent: Any, tool: Any, args: Any, adk: AdkContext, error: Exception) -> Any:
    """What ADK's error callbacks make of a tool's exception. It skips those too."""
    plugins = adk.get_invocation_context().plugin_manager
    value = await plugins.run_on_tool_error_callback(
        tool=tool, tool_args=args, tool_context=adk, error=error
    )
    for callback in agent.canonical_on_tool_error_callbacks:
        if value is None:
            value = await resolved(callback(tool, args, adk, error))
    if value is None:
        raise error
    return value
