"""Lets ADK's tools, and functions with a `tool_context`, be ours. `tool` does this for you."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import Parameter, signature
from typing import Any

from attrs import evolve

from pipeline import BlockingContext, Context, Tool, ToolCall, ToolResult, thaw, tool
from pipeline.callbacks.adk.context import Actions, AdkContext
from pipeline.runtime import is_async, name_of
from pipeline.runtime.tools import as_result


def adapt(fn: Callable[..., Any], parameter: str = "tool_context", native: Any = None) -> Any:
    """A function that takes `ctx` where `fn` takes ADK's context, as that `parameter`.

    A run's sync tools of this kind take turns, as in ADK, so none loses another's write to state.
    """
    declared, threaded = signature(fn), not is_async(fn)

    @wraps(fn.func if isinstance(fn, partial) else fn)
    async def adapted(*, ctx: Context, **args: Any) -> Any:
        context = AdkContext(ctx)
        if native is not None:
            await _confirm(native, args, context)
        if "ctx" in declared.parameters:
            args["ctx"] = BlockingContext(ctx, context.wait) if threaded else ctx
        if parameter in declared.parameters:
            args[parameter] = context
        return _result(await context.invoke(partial(fn, **args), threaded=threaded), context)

    hidden = {"ctx", parameter, *(fn.keywords if isinstance(fn, partial) else ())}
    shown = [own for own in declared.parameters.values() if own.name not in hidden]
    shown.append(Parameter("ctx", Parameter.KEYWORD_ONLY))
    adapted.__signature__ = declared.replace(parameters=sorted(shown, key=lambda own: own.kind))  # type: ignore[attr-defined]
    adapted.__name__ = name_of(fn)
    return adapted


def from_adk(native: Any) -> Tool:
    """One of ADK's `BaseTool`s. Its `require_confirmation` pauses the run."""
    from google.adk.tools.agent_tool import AgentTool
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.function_tool import FunctionTool
    from google.adk.tools.tool_context import ToolContext
    from google.genai import types

    from pipeline.formats.gemini import from_request

    is_tool = isinstance(native, BaseTool) and not isinstance(native, AgentTool)
    if not (is_tool and (declaration := native._get_declaration())):
        raise TypeError(
            f"A {type(native).__name__} runs only inside ADK or at a provider. Use one of our "
            "agents as a tool, `provider_tools`, or pipeline.hosts.adk.wrap."
        )
    about = {"description": native.description, "metadata": native.custom_metadata or {}}
    if type(native).run_async is FunctionTool.run_async:
        parameters = signature(native.func).parameters.values()
        typed = (own.name for own in parameters if own.annotation in (ToolContext, "ToolContext"))
        adapted = adapt(native.func, next(typed, "tool_context"), native)
        return tool(adapted, name=native.name, **about)

    async def handler(ctx: Context, call: ToolCall) -> Any:
        context, args = AdkContext(ctx), thaw(call.args)
        await _confirm(native, args, context)
        running = partial(native.run_async, args=args, tool_context=context)
        return _result(await context.invoke(running), context)

    config = types.GenerateContentConfig(tools=[types.Tool(function_declarations=[declaration])])
    return evolve(from_request("", (), config).tools[0], handler=handler, **about)


async def _confirm(native: Any, args: dict[str, Any], context: AdkContext) -> None:
    async def check() -> None:
        if await native.check_require_confirmation(args, context):
            context.request_confirmation(hint=f"Please approve or reject {native.name}().")

    if context.tool_confirmation is None:
        await context.invoke(check)


def _result(value: Any, context: AdkContext) -> Any:
    """ADK's tools give an image or a file as a `Part`."""
    value = _with_media(value)
    if context.actions == Actions():
        return value
    return context.with_actions(value if isinstance(value, ToolResult) else as_result(value))


def _with_media(value: Any, depth: int = 2) -> Any:
    if getattr(value, "inline_data", None) or getattr(value, "file_data", None):
        from pipeline.formats.gemini import from_part

        return from_part(value)
    if depth and type(value) is dict:
        return {key: _with_media(item, depth - 1) for key, item in value.items()}
    if depth and type(value) is list:
        return [_with_media(item, depth - 1) for item in value]
    return value
