"""Making tools from functions, and running one safely."""

import logging
import re
import traceback
from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from functools import cached_property, partial
from importlib import import_module
from inspect import signature
from typing import Any

from attrs import evolve, frozen
from returns.result import Failure, Success

from pipeline.core.blocking import is_async
from pipeline.core.context import Context
from pipeline.core.layer import Outcome, check_arity, name_of
from pipeline.core.threads import AllStuck, on_thread
from pipeline.runtime.arguments import validator
from pipeline.values.failures import HookError, LimitExceeded, ToolError
from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.messages import Media, ToolCall, ToolResult
from pipeline.values.payloads import Tool

logger = logging.getLogger("pipeline.tools")

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # What every provider accepts.
TRANSFER = "transfer_to_"  # With an agent's name, the tool by which a model hands over to it.
_SEARCHED = (dict, list, tuple)  # For images and files in a result.
_SCALARS = (str, int, float)


@frozen(eq=False, repr=False)
class _Function:
    """The handler of a tool made from a function."""

    fn: Callable[..., Any]
    prepare: Callable[[Mapping[str, Any]], tuple[Mapping[str, Any], dict[str, Any]]]
    takes_ctx: bool
    is_async: bool

    def __call__(self, ctx: Context, call: ToolCall) -> Awaitable[Any]:
        return self.start(self.prepare(call.args)[1], ctx)

    def start(self, args: Mapping[str, Any], ctx: Context) -> Awaitable[Any]:
        """Call the function with arguments that `prepare` has typed."""
        if not self.is_async:
            return on_thread(partial(self._invoke, args), ctx, self.fn)
        return self._invoke(args, ctx) if self.takes_ctx else self.fn(**args)  # type: ignore[no-any-return]

    def as_first_released(self, tool: Tool) -> Tool:
        """The tool as 0.1.0 described it to a model, which is in the keys of stored answers."""
        full, terse = self._wordings
        if tool.description == full.description:
            tool = evolve(tool, description=terse.description)
        return evolve(tool, schema=terse.schema) if tool.schema == full.schema else tool

    @cached_property
    def _wordings(self) -> tuple[Any, Any]:
        from pipeline.runtime.signatures import read_signature

        context = "ctx" if self.takes_ctx else ""
        return read_signature(self.fn, context), read_signature(self.fn, context, terse=True)

    def _invoke(self, args: Mapping[str, Any], ctx: object) -> Any:
        return self.fn(**args, ctx=ctx) if self.takes_ctx else self.fn(**args)


def tool(
    fn: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    metadata: Mapping[str, Any] = EMPTY,
    context: bool = True,
) -> Tool:
    """A `Tool` from a typed function and its docstring. `Agent(tools=...)` does this for you.

    A parameter named `ctx` gets the context, unless `context` is false. A sync function runs on a
    thread.
    """
    from pipeline.runtime.signatures import read_signature

    if hasattr(fn, "run_async"):
        made: Tool = import_module("pipeline.callbacks.adk_tools").from_adk(fn)
        named = evolve(made, name=name or made.name, description=description or made.description)
        return evolve(named, metadata={**made.metadata, **metadata})
    if not callable(fn):
        raise TypeError(f"A tool is a function, a Tool or an agent, not a {type(fn).__name__}.")
    if context and "tool_context" in signature(fn).parameters:
        fn = import_module("pipeline.callbacks.adk_tools").adapt(fn)
    read = read_signature(fn, "ctx" if context else "")
    handler = _Function(fn, read.prepare, read.takes_ctx, is_async(fn))
    text = read.description if description is None else description
    return Tool(name or name_of(fn), text, read.schema, handler, metadata=metadata)


def as_tool(given: Tool | Callable[..., Any]) -> Tool:
    """A function as a tool, or a `Tool` once it has been checked."""
    if not isinstance(given, Tool):
        return tool(given)
    if not hasattr(given.handler, "prepare"):
        check_arity(given.handler, ("ctx", "call"), "For a typed function, use tool(fn).")
        if isinstance(error := validator(given.schema), Exception):
            reason = getattr(error, "message", "")
            raise ValueError(f"The schema of the tool {given.name} is invalid: {reason}")
    return given


async def run_tool(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
    """Run `ctx.tool`, and make an outcome of whatever happens."""
    final = ctx.final
    if final is None or (found := final.tool) is None:
        return Failure(ToolError(f"There is no tool named {call.name!r}."))
    try:
        if type(found.handler) is _Function and final.call is call:
            return _outcome(await found.handler.start(final.typed, ctx), call)
        return _outcome(await _started(found.handler, ctx, call), call)
    except HookError as failure:
        return Failure(failure)
    except AllStuck as stuck:
        ctx.site.started = False
        return Failure(ToolError(f"The tool {found.name} was not run. {stuck}"))
    except Exception as error:
        # Where it happened helps the author. What it says may hold a secret.
        where = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        logger.warning("The tool %r raised %s:\n%s", found.name, type(error).__name__, where)
        return Failure(ToolError(f"The tool {found.name} failed.", cause=error))


def _started(handler: Callable[..., Any], ctx: Context, call: ToolCall) -> Awaitable[Any]:
    if isinstance(handler, _Function):
        return handler(ctx, call)
    own = copy(call)  # The tool's own, whose arguments it may change.
    object.__setattr__(own, "args", thaw(call.args))
    if is_async(handler):
        return handler(ctx, own)  # type: ignore[no-any-return]
    return on_thread(lambda ctx: handler(ctx, own), ctx, handler)


def _outcome(value: Any, call: ToolCall) -> Outcome[ToolResult]:
    if type(value) is Success:
        value = value.unwrap()
    elif type(value) is Failure:
        failure = value.failure()
        raise failure if isinstance(failure, Exception) else ToolError(str(failure))
    elif isinstance(value, HookError):
        raise value
    if isinstance(value, ToolResult):
        return Success(value)
    return Success(as_result(value, call.name, call.id))


def as_result(value: Any, name: str = "", call_id: str = "") -> ToolResult:
    """What a tool returned, with any images and files in it moved to `media`."""
    media: list[Media] = []
    try:
        data = value if type(value) in _SCALARS else _without_media(value, media)
        result = ToolResult(data, name=name, call_id=call_id)
    except (TypeError, LimitExceeded) as error:
        raise ToolError(f"The tool ran, but its result cannot be used. {error}") from None
    return evolve(result, media=media) if media else result


def _without_media(value: Any, media: list[Media], depth: int = 4) -> Any:
    """The value with a label in place of each image or file, which is moved to `media`."""
    if isinstance(value, Media):
        media.append(value)
        return f"[Attachment {len(media)}: {value.name or value.mime_type}]"
    if type(value) not in _SEARCHED or not depth or len(value) > 1000:
        return value
    if type(value) is dict:
        return {key: _without_media(item, media, depth - 1) for key, item in value.items()}
    return [_without_media(item, media, depth - 1) for item in value]


def without_secrets(text: str, secrets: frozenset[str]) -> str:
    """In case a tool echoes a credential that it was given."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[CREDENTIAL]")
    return text


def provider_tool_names(spec: Mapping[str, Any]) -> list[str]:
    """The tools that one entry of `provider_tools` turns on: its "type", or else its keys."""
    return [str(spec["type"])] if "type" in spec else list(spec)
