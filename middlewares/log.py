"""Writes the start and end of each call to a standard logger."""

import logging
from time import perf_counter
from typing import Any

from attrs import evolve
from returns.result import Failure

from middlewares._parts.calls import CANCELLED, ending, error_type, subject
from middlewares._parts.options import (
    check_type,
    given,
)
from middlewares.pii.rewriting import FOR_OBSERVERS
from pipeline import (
    AgentCall,
    Blocked,
    Context,
    Crashed,
    Handler,
    Handoff,
    HookError,
    Layer,
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    Opaque,
    Outcome,
    Part,
    Reply,
    ToolCall,
    ToolResult,
    describe,
    streaming,
)

__all__ = ["log"]


def log(
    logger: logging.Logger | str = "middlewares.log",
    *,
    level: int = logging.INFO,
    contents: bool = False,
) -> Layer[Any, Any]:
    """Log each call's start, and its end with the outcome and duration. It fits every stack.

    List it first, so that it sees what the other layers refuse. Failures are logged at WARNING
    or above. Messages, arguments and results are left out unless `contents` is true, and even
    then whatever `find_pii` finds in them is redacted.
    """
    out = logging.getLogger(logger) if isinstance(logger, str) else logger
    if not isinstance(out, logging.Logger | logging.LoggerAdapter):
        raise TypeError("`logger` must be a logging.Logger, or the name of one.")
    if not isinstance(level, int):
        raise TypeError("`level` must be a number, such as logging.DEBUG.")
    check_type(bool, contents=contents)
    failure_level = max(level, logging.WARNING)

    def write(level: int, ctx: Context, payload: object, text: str, **fields: object) -> None:
        point, name = subject(ctx, payload)
        fields.update(
            point=point,
            name=name,
            app=ctx.app,
            agent_name=ctx.agent_name,
            user_id=ctx.user_id,
            session_id=ctx.session_id,
            invocation_id=ctx.invocation_id,
            call_id=ctx.call_id,
        )
        line = "[%s] %s %r %s"
        out.log(level, line, ctx.invocation_id, point, name, text, extra={"hookstack": fields})

    @describe("log", given(contents=contents), roles=["observer"])
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        enabled = out.isEnabledFor(level)
        if enabled:
            event = "resumed" if ctx.resumed else "started"
            text = f"{event}: {_shown(payload)}" if contents else event
            write(level, ctx, payload, text, event=event)
        result, began = CANCELLED, perf_counter()
        try:
            result = await next(ctx, payload)
            return result
        finally:
            seconds, event = perf_counter() - began, ending(result)
            if enabled or event == "failed":
                text = f"{event} in {seconds * 1000:.1f} ms{_details(result, event, contents)}"
                severity = failure_level if event == "failed" else level
                write(severity, ctx, payload, text, event=event, seconds=seconds)

    return layer


def _details(result: Outcome[Any], event: str, contents: bool) -> str:
    value = result.failure() if isinstance(result, Failure) else result.unwrap()
    if contents or isinstance(value, Crashed):  # A crash's message holds no contents.
        return f": {_shown(value)}"
    return f": {error_type(result)}" if event == "failed" else ""


def _shown(value: object) -> str:
    """What is new in a payload or a result, never the whole history, on one line."""
    match value:
        case ModelRequest(messages=messages) | Handoff(messages=messages):
            return _shown(messages[-1] if messages else None)
        case AgentCall() | ModelResponse() | Reply():
            return _shown(value.message)
        case Message():
            return repr(Message(value.role, map(_bare, FOR_OBSERVERS.message(value).parts)))
        case ToolCall() | ToolResult():
            return repr(FOR_OBSERVERS.part(value))
        case HookError():
            said = f"{value.message} {value.reason}" if isinstance(value, Blocked) else str(value)
            return f"{type(value).__name__}({FOR_OBSERVERS.text(said.strip())!r})"
    return FOR_OBSERVERS.text(repr(value))


def _bare(part: Part) -> Part:
    """A part without what cannot be redacted: a URI, which may be signed, or a provider's data."""
    if isinstance(part, Media):
        return evolve(part, uri="")
    return Opaque({}) if isinstance(part, Opaque) else part
