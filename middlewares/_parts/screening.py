"""What `guardrail` and `judge` share: where the input and output are at each hook point.

Input is what a model is given: the user's message, or a tool's result. Output is what a model
writes: its text, or a tool's arguments.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, get_args

from returns.result import Failure, Success

from middlewares._parts.options import check_choice
from pipeline import (
    AgentCall,
    Blocked,
    Context,
    Denied,
    Handler,
    HookError,
    Layer,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Reply,
    ToolCall,
    ToolError,
    ToolResult,
    describe,
    streaming,
)

REFUSAL = "I can't help with that request."
_OUTSIDE_AN_OUTPUT_CHECK = {"*:save_artifacts": "a reply would be saved before it was checked"}

Side: TypeAlias = Literal["input", "output", "both"]
# Gives `None` to let a message pass, `Blocked` to refuse it, or another failure if it cannot tell.
Check: TypeAlias = Callable[[Context, Message], Awaitable[HookError | None]]
Screen: TypeAlias = Callable[[Context, Any, Handler[Any, Any]], Awaitable[Outcome[Any]]]


def check_options(on: Side, message: str) -> None:
    """Refuse options that would check nothing, or refuse in silence."""
    check_choice(get_args(Side), on=on)
    if not isinstance(message, str) or not message.strip():
        raise ValueError("`message` must be the text that a refused user sees.")


def as_policy(
    name: str, options: Mapping[str, Any], on: Side, screen: Screen, inside: dict[str, str]
) -> Layer[Any, Any]:
    """The finished layer. It streams unless there is output to check."""
    return describe(
        name,
        {**options, "on": on},
        points=["run", "agent", "model", "tool"],
        roles=["policy"],
        inside=inside if on == "input" else inside | _OUTSIDE_AN_OUTPUT_CHECK,
    )(streaming(screen) if on == "input" else screen)


def screening(check: Check, on: Side) -> Screen:
    """A middleware that makes the check on those sides."""
    input, output = on != "output", on != "input"

    async def screen(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if isinstance(payload, ToolCall):
            return await screen_tool(ctx, payload, next)
        if input and (said := _user_message(payload)) and (refusal := await check(ctx, said)):
            return Failure(refusal)
        result = await next(ctx, payload)
        if output and isinstance(result, Success):
            answer = _answer(result.unwrap())
            # The empty reply of an agent that hands over has nothing to check.
            if any(answer.parts) and (refusal := await check(ctx, answer)):
                return Failure(refusal)
        return result

    async def screen_tool(ctx: Context, call: ToolCall, next: Handler[Any, Any]) -> Outcome[Any]:
        if output and (refusal := await check(ctx, Message.model(call))):
            return _denial(refusal, "The arguments of this call are against a policy.")
        result = await next(ctx, call)
        if input and (told := _told(result)) and (refusal := await check(ctx, told)):
            return _denial(refusal, "The call was made, but a policy withheld its result.")
        return result

    return screen


def _user_message(payload: Message | AgentCall | ModelRequest) -> Message | None:
    if isinstance(payload, ModelRequest):
        return next((it for it in reversed(payload.messages) if it.role == "user"), None)
    return payload.message if isinstance(payload, AgentCall) else payload


def _answer(answer: Reply | ModelResponse) -> Message:
    """All that would go out: a reply brings what was said on the way, and a layer's `output`."""
    if not isinstance(answer, Reply):
        return answer.message
    earlier = [f"{chunk.text}\n\n" for chunk in answer.earlier]
    output = [] if answer.output is None else [f"\n\n{answer.output}"]
    return Message.model(*earlier, *answer.message.parts, *output)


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
