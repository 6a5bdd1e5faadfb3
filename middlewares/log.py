"""Writes the start and end of each call to a standard logger."""

import logging
from time import perf_counter
from typing import Any

from attrs import evolve
from returns.result import Failure

from middlewares._parts.calls import CANCELLED, concealed, ending, error_type, subject
from middlewares._parts.options import check_type, given
from middlewares.pii.rewriting import FOR_OBSERVERS
from pipeline import (
    AgentCall,
    Blocked,
    Context,
    Crashed,
    Denied,
    Handler,
    Handoff,
    HookError,
    Layer,
    LimitExceeded,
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

    List it first, so that it sees what the other layers refuse. A refusal is logged with its
    layer and reason, and a failure at WARNING or above. Messages, arguments and results are left
    out unless `contents` is true. Even then, what `find_pii` finds or a layer hides is redacted.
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
        if ctx.rehearsal:
            return await next(ctx, payload)
        enabled = out.isEnabledFor(level)
        if enabled:
            event = "resumed" if ctx.resumed else "started"
            write(level, ctx, payload, event, event=event)
        result, began = CANCELLED, perf_counter()
        try:
            result = await next(ctx, payload)
            return result
        finally:
            seconds, event = perf_counter() - began, ending(result)
            if enabled or event == "failed":
                refusal = _refusal(ctx, result)
                text = f"{event} in {seconds * 1000:.1f} ms"
                text += _details(ctx, result, refusal, contents)
                if contents:  # Only now have the layers inside said what they hide.
                    text += f", for {_shown(ctx, payload)}"
                severity = failure_level if event == "failed" else level
                write(severity, ctx, payload, text, event=event, seconds=seconds, **refusal)

    return layer


def _refusal(ctx: Context, result: Outcome[Any]) -> dict[str, str]:
    """The layer and the reason, as `reply.refusals` has them, if this is a refusal."""
    match result:
        case Failure(Blocked() | Denied() | LimitExceeded() as failure):
            reason = getattr(failure, "reason", "") or failure.message
            return {"layer": failure.layer, "reason": _text(ctx, reason)}
    return {}


def _details(ctx: Context, result: Outcome[Any], refusal: dict[str, str], contents: bool) -> str:
    value = result.failure() if isinstance(result, Failure) else result.unwrap()
    if refusal:
        return f": {error_type(result)} by {refusal['layer']!r}: {refusal['reason']!r}"
    if contents or isinstance(value, Crashed):  # A crash's message holds no contents.
        return f": {_shown(ctx, value)}"
    return f": {error_type(result)}" if ending(result) == "failed" else ""


def _shown(ctx: Context, value: object) -> str:
    """What is new in a payload or a result, never the whole history, on one line."""
    match value:
        case ModelRequest(messages=messages) | Handoff(messages=messages):
            return _shown(ctx, messages[-1] if messages else None)
        case AgentCall() | ModelResponse() | Reply():
            return _shown(ctx, value.message)
        case Message():
            parts = FOR_OBSERVERS.message(value).parts
            return repr(Message(value.role, [_bare(concealed(ctx, part)) for part in parts]))
        case ToolCall() | ToolResult():
            return repr(concealed(ctx, FOR_OBSERVERS.part(value)))
        case HookError():
            return f"{type(value).__name__}({_text(ctx, str(value))!r})"
    return _text(ctx, repr(value))


def _text(ctx: Context, text: str) -> str:
    return FOR_OBSERVERS.text(ctx.conceal(text))


def _bare(part: Part) -> Part:
    """A part without what cannot be redacted: a URI, which may be signed, or a provider's data."""
    if isinstance(part, Media):
        return evolve(part, uri="")
    return Opaque({}) if isinstance(part, Opaque) else part
