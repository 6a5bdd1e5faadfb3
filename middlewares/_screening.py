"""What `guardrail` and `judge` share: where the input and output are at each hook point.

Input is what a model is given: the user's message, or a tool's result. Output is what a model
writes: its text, or a tool's arguments.
"""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, TypeAlias

from returns.result import Failure, Success

from pipeline import (
    AgentCall,
    Blocked,
    Context,
    Denied,
    Handler,
    HookError,
    Message,
    ModelRequest,
    Outcome,
    ToolCall,
    ToolError,
    ToolResult,
    streaming,
)

REFUSAL = "I can't help with that request."
POINTS: tuple[Literal["run", "agent", "model", "tool"], ...] = ("run", "agent", "model", "tool")
OUTSIDE_AN_OUTPUT_CHECK = {
    "rewriter": "arguments could change after they were checked",
    "save_artifacts": "a reply would be saved before it was checked",
}

# Gives `None` to let a message pass, `Blocked` to refuse it, or another failure if it cannot tell.
Check: TypeAlias = Callable[[Context, Message], Awaitable[HookError | None]]
Screen: TypeAlias = Callable[[Context, Any, Handler[Any, Any]], Awaitable[Outcome[Any]]]


def check_options(input: bool, output: bool, message: str) -> None:
    """Refuse options that would check nothing, or refuse in silence."""
    if not (input or output):
        raise ValueError("There is nothing to check. Set input=True or output=True.")
    if not isinstance(message, str) or not message.strip():
        raise ValueError("`message` must be the text that a refused user sees.")


def screening(check_input: Check | None, check_output: Check | None) -> Screen:
    """A layer that makes these checks. It streams unless there is output to check."""

    async def screen(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if isinstance(payload, ToolCall):
            return await screen_tool(ctx, payload, next)
        said = check_input and _user_message(payload)
        if check_input and said and (refusal := await check_input(ctx, said)):
            return Failure(refusal)
        result = await next(ctx, payload)
        if check_output and isinstance(result, Success):
            answer = result.unwrap().message
            # The empty reply of an agent that hands over has nothing to check.
            if any(answer.parts) and (refusal := await check_output(ctx, answer)):
                return Failure(refusal)
        return result

    async def screen_tool(ctx: Context, call: ToolCall, next: Handler[Any, Any]) -> Outcome[Any]:
        if check_output and (refusal := await check_output(ctx, Message.model(call))):
            return _denial(refusal, "The arguments of this call are against a policy.")
        result = await next(ctx, call)
        if check_input and (told := _told(result)) and (refusal := await check_input(ctx, told)):
            return _denial(refusal, "The call was made, but a policy withheld its result.")
        return result

    return screen if check_output else streaming(screen)


def _user_message(payload: Message | AgentCall | ModelRequest) -> Message | None:
    if isinstance(payload, ModelRequest):
        return next((it for it in reversed(payload.messages) if it.role == "user"), None)
    return payload.message if isinstance(payload, AgentCall) else payload


def _told(result: Outcome[ToolResult]) -> Message | None:
    """What a model would read of a tool's outcome."""
    if isinstance(result, Success):
        return Message.tool(result.unwrap())
    error = result.failure()
    return Message.tool(ToolResult(error.message)) if isinstance(error, ToolError) else None


def _denial(refusal: HookError, message: str) -> Outcome[Any]:
    return Failure(Denied(message) if isinstance(refusal, Blocked) else refusal)


def leaves(value: Any) -> Iterator[Any]:
    """Every key and plain value in JSON data."""
    if isinstance(value, dict):
        yield from value
        yield from leaves([*value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value
