"""Lets a function with a `tool_context` parameter be a tool. `tool` does this for you."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import Parameter, signature
from typing import Any

from pipeline import Context, ToolResult
from pipeline.callbacks.adk.context import Actions, AdkContext, invoke, with_actions
from pipeline.core.blocking import BlockingContext, is_async
from pipeline.core.layer import name_of


def adapt(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that takes `ctx` where `fn` takes ADK's `tool_context`.

    A run's sync tools of this kind take turns, as in ADK, so none loses another's write to state.
    """
    declared, threaded = signature(fn), not is_async(fn)

    @wraps(fn.func if isinstance(fn, partial) else fn)
    async def adapted(*, ctx: Context, **args: Any) -> Any:
        args["tool_context"] = context = AdkContext(ctx)
        if "ctx" in declared.parameters:
            args["ctx"] = BlockingContext(ctx, context._wait) if threaded else ctx
        value = await invoke(context, partial(fn, **args), threaded=threaded)
        if context.actions == Actions():
            return value
        result = value if isinstance(value, ToolResult) else ToolResult(value)
        return with_actions(result, context.actions)

    hidden = {"ctx", "tool_context", *(fn.keywords if isinstance(fn, partial) else ())}
    shown = [it for it in declared.parameters.values() if it.name not in hidden]
    shown.append(Parameter("ctx", Parameter.KEYWORD_ONLY))
    adapted.__signature__ = declared.replace(parameters=sorted(shown, key=lambda it: it.kind))  # type: ignore[attr-defined]
    adapted.__name__ = name_of(fn)
    return adapted
