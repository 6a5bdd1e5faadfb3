"""ADK's callbacks as layers: one for each hook point, with the observers in one outside it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeAlias

from attrs import evolve, frozen
from returns.result import Failure, Success

from pipeline.callbacks.adk.binding import Bound, bind_all
from pipeline.callbacks.adk.context import AdkContext, adk_values
from pipeline.callbacks.calling import (
    CANCELLED,
    Callback,
    blaming,
    ignoring,
    misfit,
    shown,
    styled,
    with_arguments,
)
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Handler, Outcome
from pipeline.runtime.tools import TRANSFER
from pipeline.values.failures import Crashed, ModelError, ToolError
from pipeline.values.frozen import EMPTY, freeze, thaw
from pipeline.values.messages import ToolCall, ToolResult
from pipeline.values.payloads import AgentCall, ModelRequest, ModelResponse, Reply, Tool
from pipeline.values.verdicts import Point

Callbacks: TypeAlias = Callback | Sequence[Callback] | None

# Each layer, outermost first: its hook point, its method and the options that it calls.
_LAYERS: tuple[tuple[Point, str, tuple[str, ...]], ...] = (
    ("agent", "watch_agent", ("on_agent_start", "on_agent_finish")),
    ("agent", "agent", ("before_agent_callback", "after_agent_callback")),
    (
        "model",
        "model",
        ("before_model_callback", "after_model_callback", "on_model_error_callback"),
    ),
    ("tool", "watch_tool", ("on_tool_start", "on_tool_end")),
    ("tool", "tool", ("before_tool_callback", "after_tool_callback", "on_tool_error_callback")),
)
_REWRITING = {"after_agent_callback", "after_model_callback"}


def adk_callbacks(
    *,
    before_agent_callback: Callbacks = None,
    after_agent_callback: Callbacks = None,
    before_model_callback: Callbacks = None,
    after_model_callback: Callbacks = None,
    on_model_error_callback: Callbacks = None,
    before_tool_callback: Callbacks = None,
    after_tool_callback: Callbacks = None,
    on_tool_error_callback: Callbacks = None,
    on_agent_start: Callbacks = None,
    on_agent_finish: Callbacks = None,
    on_tool_start: Callbacks = None,
    on_tool_end: Callbacks = None,
) -> Hooks:
    """Hooks that call Google ADK's callbacks. Each is a function or a list, sync or async.

    In a list, the first to return a value ends that list. The last four only observe. The model
    callbacks need `hookstack[adk]`, and the after-model and after-agent ones buffer a stream.
    """
    callbacks = _Callbacks({slot: bind_all(slot, it) for slot, it in locals().items()})
    stacks: dict[str, Any] = {}
    for point, method, slots in _LAYERS:
        names = {slot: [it.name for it in callbacks.lists[slot]] for slot in slots}
        if options := {slot: listed for slot, listed in names.items() if listed}:
            layer = styled(
                getattr(callbacks, method),
                "adk_callbacks",
                options,
                point,
                watches=method != point,
                rewrites_call="before_tool_callback" in options,
                rewrites_text=not _REWRITING.isdisjoint(options),
            )
            stacks.setdefault(point, []).append(layer)
    # These imports are slow, so no turn should wait for them. A missing extra is reported now.
    if "agent" in stacks:
        import_module("pipeline.formats.gemini")
    if "model" in stacks:
        adk_values()
    return Hooks(**stacks)


@frozen
class _Callbacks:
    """Each option's callbacks, and the layers that call them."""

    lists: Mapping[str, tuple[Bound, ...]]

    async def ask(
        self, slot: str, context: AdkContext, expected: type | None = None, /, **values: Any
    ) -> Any:
        """The first answer of a list, which must be an `expected` if that is given; or `None`."""
        for callback in self.lists[slot]:
            with blaming(callback.name):
                answer = await _call(callback, context, values)
                if answer is not None and not expected:
                    return freeze(_tool_value(answer))
            if answer and expected:
                if not isinstance(answer, expected):
                    raise misfit(callback.name, answer, f"{expected.__name__} or None")
                return answer
        return None

    async def tell(self, slot: str, ctx: Context, /, **values: Any) -> None:
        for callback in self.lists[slot]:
            with ignoring(callback.name):
                await _call(callback, AdkContext(ctx), thaw(values))

    async def watch_agent(
        self, ctx: Context, call: AgentCall, next: Handler[AgentCall, Reply]
    ) -> Outcome[Reply]:
        result: Outcome[Reply] = CANCELLED
        try:
            await self.tell("on_agent_start", ctx)
            return (result := await next(ctx.latest(), call))
        finally:
            await self.tell("on_agent_finish", ctx, result=shown(result, lambda it: it.text))

    async def watch_tool(
        self, ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        values = _about(ctx, call)
        result: Outcome[ToolResult] = CANCELLED
        try:
            await self.tell("on_tool_start", ctx, **values)
            return (result := await next(ctx.latest(), call))
        finally:
            response = shown(result, lambda it: it.value)
            await self.tell("on_tool_end", ctx, **values, tool_response=response)

    async def agent(
        self, ctx: Context, call: AgentCall, next: Handler[AgentCall, Reply]
    ) -> Outcome[Reply]:
        from google.genai.types import Content

        from pipeline.formats.gemini import from_content

        context, reply = AdkContext(ctx), Reply(agent_name=ctx.agent_name, usage=ctx.usage)
        if (content := await self.ask("before_agent_callback", context, Content)) is None:
            context.steer()
            context.actions.transfer_to_agent = None
            if isinstance(result := await next(ctx.latest(), call), Failure):
                return result
            reply = result.unwrap()
            context.state.preview = _output(call.agent, reply)
            content = await self.ask("after_agent_callback", context, Content)
        if context.transfer():
            raise Crashed(
                "An agent that has replied cannot hand over. Transfer in a model callback."
            )
        context.steer()
        if content is None:
            return Success(reply)
        message = from_content(content.model_copy(update={"role": "model"}))
        return Success(evolve(reply, text=message.text, message=message))

    async def model(
        self, ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        context = AdkContext(ctx)
        result = await self._respond(context, request, next)
        if target := context.transfer():
            context.actions.transfer_to_agent = None
            result = result.map(partial(_handing_over, target))
        context.steer()
        return result

    async def _respond(
        self, context: AdkContext, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        adk, ctx, model = adk_values(), context.ctx, request.model
        tools = [_described(it.name, it) for it in request.tools]
        result: Outcome[ModelResponse]

        async def ask(slot: str, **values: Any) -> Any:
            return await self.ask(slot, context, adk.LlmResponse, **values)

        if self.lists["before_model_callback"]:
            copy = adk.to_llm_request(request, tools)
            handed = list(copy.contents)
            if answer := await ask("before_model_callback", llm_request=copy):
                return adk.outcome_of(answer)  # type: ignore[no-any-return]
            request = adk.from_llm_request(copy, request, handed)
        result = await next(ctx.latest(), request)
        if self.lists["on_model_error_callback"] and (error := _model_error(result, model)):
            copy = adk.to_llm_request(request, tools)
            answer = await ask("on_model_error_callback", llm_request=copy, error=error)
            if answer and not ctx.delivered:  # What the caller has read cannot be taken back.
                result = adk.outcome_of(answer)
        if self.lists["after_model_callback"] and isinstance(result, Success):
            copy = adk.to_llm_response(result)
            answer = await ask("after_model_callback", llm_response=copy)
            result = adk.outcome_of(answer or copy, result.unwrap())
        return result

    async def tool(
        self, ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        context, values = AdkContext(ctx), _about(ctx, call)
        if (answer := await self.ask("before_tool_callback", context, **values)) is None:
            outcome = await next(ctx.latest(), with_arguments(ctx, call, values["args"]))
            if isinstance(outcome, Failure):
                if isinstance(failure := outcome.failure(), ToolError):
                    error = failure.cause or failure
                    answer = await self.ask(
                        "on_tool_error_callback", context, **values, error=error
                    )
                if answer is None:
                    return outcome
        result = outcome.unwrap() if answer is None else ToolResult(answer)
        if not context.own:
            actions = context.actions
            actions.skip_summarization = actions.skip_summarization or result.final or None
            actions.escalate = actions.escalate or result.ends_loop or None
        if self.lists["after_tool_callback"]:
            copy = thaw(result.value)
            answer = await self.ask("after_tool_callback", context, **values, tool_response=copy)
            result = evolve(result, value=copy if answer is None else answer)
        return Success(context.with_actions(result))


async def _call(callback: Bound, context: AdkContext, values: Mapping[str, Any]) -> Any:
    values = {**values, "callback_context": context.shown, "tool_context": context.shown}
    return await context.invoke(partial(callback.call, values))


def _handing_over(target: str, response: ModelResponse) -> ModelResponse:
    call, message = ToolCall(TRANSFER + target), response.message
    return evolve(response, message=evolve(message, parts=[*message.parts, call]))


def _described(name: str, tool: Tool | None) -> Any:
    """ADK's own `BaseTool`, or what stands for one."""
    if tool and hasattr(native := getattr(tool.handler, "native", None), "run_async"):
        return native
    description, metadata = (tool.description, tool.metadata) if tool else ("", EMPTY)
    return SimpleNamespace(name=name, description=description, custom_metadata=metadata)


def _about(ctx: Context, call: ToolCall) -> dict[str, Any]:
    tool = _described(call.name, ctx.tool)
    return {"tool": tool, "tool_name": call.name, "args": thaw(call.args)}


def _tool_value(answer: Any) -> Any:
    """What a tool callback means by its answer, which in tutorials may be a `Part`."""
    if not hasattr(answer, "function_response"):
        return answer
    if answer.function_response:
        return answer.function_response.response or {}
    return answer if answer.text is None else answer.text


def _model_error(result: Outcome[ModelResponse], model: str) -> BaseException | None:
    """What went wrong in the model itself. A refusal, or a crashed layer, is not for recovering."""
    match shown(result):
        case ModelError() as failure:
            return failure.cause or failure
        case Crashed() as failure if failure.layer == model:
            return failure.cause
    return None


def _output(agent: Any, reply: Reply) -> Mapping[str, Any]:
    """What the agent's `output_key` is about to hold, which ADK writes before `after_agent`."""
    if (key := getattr(agent, "output_key", None)) is None or reply.handoff:
        return EMPTY
    if getattr(agent, "output_type", None) is not None:
        with suppress(ValueError):
            return {key: freeze(json.loads(reply.text))}
    return {key: reply.text}
