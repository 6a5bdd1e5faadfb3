"""Making tools from functions, and running one safely."""

import logging
import re
import traceback
from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from functools import partial, reduce
from importlib import import_module
from inspect import signature
from typing import Any

from attrs import frozen
from returns.result import Failure, Success

from pipeline.core.blocking import is_async, on_thread
from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome, check_arity, name_of
from pipeline.values.failures import HookError, LimitExceeded, ToolError, amended
from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.messages import ToolCall, ToolResult
from pipeline.values.payloads import Tool

logger = logging.getLogger("pipeline.tools")

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # What every provider accepts.


@frozen(eq=False, repr=False)
class _Function:
    """The handler of a tool made from a function. It validates its own arguments."""

    fn: Callable[..., Any]
    parse: Callable[[Mapping[str, Any]], dict[str, Any]]
    takes_ctx: bool
    is_async: bool

    def __call__(self, ctx: Context, call: ToolCall) -> Awaitable[Any]:
        args = self.parse(call.args)
        if self.is_async:
            return self._invoke(args, ctx)  # type: ignore[no-any-return]
        return on_thread(partial(self._invoke, args), ctx)

    def _invoke(self, args: dict[str, Any], ctx: object) -> Any:
        return self.fn(**args, ctx=ctx) if self.takes_ctx else self.fn(**args)


def tool(
    fn: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    metadata: Mapping[str, Any] = EMPTY,
) -> Tool:
    """A `Tool` from a typed function and its docstring. `Agent(tools=...)` does this for you.

    A parameter named `ctx` gets the context. A sync function runs on a thread.
    """
    from pipeline.runtime.signatures import read_signature

    if not callable(fn):
        raise TypeError(f"A tool is a function, a Tool or an agent, not a {type(fn).__name__}.")
    if "tool_context" in signature(fn).parameters:
        fn = import_module("pipeline.callbacks.adk_tools").adapt(fn)
    read = read_signature(fn)
    handler = _Function(fn, read.parse, read.takes_ctx, is_async(fn))
    text = read.description if description is None else description
    return Tool(name or name_of(fn), text, read.schema, handler, metadata=metadata)


def _validated(tool: Tool) -> Callable[[Context, ToolCall], Awaitable[Any]]:
    """The handler of a tool that was made directly, behind a check of its schema."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry

    check_arity(tool.handler, ("ctx", "call"), "For a typed function, use tool(fn).")
    schema = thaw(tool.schema)
    dialect = validators.validator_for(schema, Draft202012Validator)
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        raise ValueError(
            f"The schema of the tool {tool.name} is invalid: {error.message}"
        ) from None
    validator = dialect(schema, registry=Registry())  # An empty registry fetches no `$ref`.

    def handler(ctx: Context, call: ToolCall) -> Awaitable[Any]:
        if error := best_match(validator.iter_errors(call.args)):
            rule = f"{error.validator}: {error.validator_value}"
            raise ToolError(f"Invalid arguments. {error.json_path} does not satisfy {rule}")
        call = copy(call)  # The tool's own, whose arguments it may change.
        object.__setattr__(call, "args", thaw(call.args))
        if is_async(tool.handler):
            return tool.handler(ctx, call)  # type: ignore[no-any-return]
        return on_thread(lambda ctx: tool.handler(ctx, call), ctx)

    return handler


def runner_of(tool: Tool) -> Handler[ToolCall, ToolResult]:
    """A handler that validates a call, runs the tool, and makes an outcome of whatever happens."""
    handler = tool.handler.__call__ if isinstance(tool.handler, _Function) else _validated(tool)

    async def run(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
        try:
            result = _outcome(await handler(ctx, call), call)
        except HookError as failure:
            result = Failure(failure)
        except Exception as error:
            # Where it happened helps the author. What it says may hold a secret.
            where = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
            logger.warning("The tool %r raised %s:\n%s", tool.name, type(error).__name__, where)
            result = Failure(ToolError(f"The tool {tool.name} failed.", cause=error))
        return _without(ctx._run.secrets, result) if ctx._run.secrets else result

    return run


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
    try:
        return Success(ToolResult(value, name=call.name, call_id=call.id))
    except (TypeError, LimitExceeded) as error:
        raise ToolError(f"The tool ran, but its result cannot be used. {error}") from None


def _without(secrets: frozenset[str], result: Outcome[ToolResult]) -> Outcome[ToolResult]:
    """In case a tool echoes a credential that it was given."""

    def scrub(text: str) -> str:
        longest_first = sorted(secrets, key=len, reverse=True)
        return reduce(
            lambda text, secret: text.replace(secret, "[CREDENTIAL]"), longest_first, text
        )

    return result.map(lambda it: it.map_text(scrub)).alt(
        lambda failure: amended(failure, message=scrub(failure.message))
    )
