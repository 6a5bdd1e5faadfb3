"""ADK's model and tool calls, through the stacks."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from attrs import evolve
from google.adk.agents.context import Context as AdkContext
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.genai import types
from returns.result import Failure, Success

from pipeline.agents.stream import events
from pipeline.blocking import resolved
from pipeline.context import Context
from pipeline.events import TextChunk
from pipeline.failures import Blocked, HookError, ToolError
from pipeline.frozen import EMPTY, freeze, thaw
from pipeline.hooks import Hooks
from pipeline.hosts._adk_state import call_in, delegating
from pipeline.hosts._calls import declared_only
from pipeline.hosts._gemini import chunk_content, contents_of, unjudged_removed
from pipeline.hosts._state import Beside
from pipeline.layer import Outcome
from pipeline.messages import ToolCall, ToolResult
from pipeline.models._adk_format import from_llm_response, to_llm_response
from pipeline.models.gemini_format import from_request, to_config
from pipeline.payloads import ModelRequest, ModelResponse, Tool

# A handoff is no tool call on our runner either, and rules for tools would deny it.
TRANSFER = "transfer_to_agent"

_contexts = Beside[AdkContext]()


def remember(callback_context: AdkContext, llm_request: LlmRequest) -> None:
    """A callback that keeps the context, which ADK does not give to a model."""
    _contexts.keep(llm_request, lambda: callback_context)


class HookedLlm(BaseLlm):
    """The `real` model, inside the model stack."""

    real: Any
    hooks: Any

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        if not stream:
            yield await self._answer(llm_request, None)
            return
        chunks: AsyncGenerator[Any, None] = events(lambda emit: self._answer(llm_request, emit))  # type: ignore[arg-type, return-value]
        async with aclosing(chunks):
            async for event in chunks:
                if isinstance(event, TextChunk):
                    yield LlmResponse(content=chunk_content(event), partial=True)
                else:
                    yield event.result

    async def _answer(self, given: LlmRequest, emit: Any) -> LlmResponse:
        adk = _contexts[given]
        call, invocation = call_in(adk)
        request = from_request(given.model or self.model, given.contents, given.config)
        invocation.tools[adk.agent_name] = {tool.name: tool for tool in request.tools}

        async def ask(
            ctx: Context, edited: ModelRequest
        ) -> tuple[Outcome[ModelResponse], LlmResponse]:
            changes = {
                "model": edited.model,
                "contents": contents_of(edited, request, given.contents),
                "config": to_config(edited, given.config),
            }
            whole: list[LlmResponse] = []
            answers = self.real.generate_content_async(given.model_copy(update=changes), bool(emit))
            async with aclosing(answers):
                async for answer in answers:
                    if answer.partial:
                        await ctx.send(TextChunk(_text(answer)))
                    else:
                        whole.append(answer)
            return from_llm_response(native := _joined(whole)), native

        outcome, native, untouched = await call.model(
            self.hooks, adk.agent_name, request, ask, emit
        )
        if isinstance(outcome, Failure) and isinstance(outcome.failure(), Blocked):
            adk.actions.escalate = True  # Or a `LoopAgent` would ask for ever.
            if call.forgettable:
                adk.actions.rewind_before_invocation_id = adk.invocation_id
        if not (native and untouched and isinstance(outcome, Failure)):
            return to_llm_response(outcome, native)
        told = native.error_message and outcome.failure().message  # Its own may quote the answer.
        return native.model_copy(
            update={"content": unjudged_removed(native.content), "error_message": told}
        )


def _parts(response: LlmResponse) -> list[types.Part]:
    return (response.content and response.content.parts) or []


def _text(response: LlmResponse) -> str:
    return "".join([part.text for part in _parts(response) if part.text and not part.thought])


def _joined(responses: list[LlmResponse]) -> LlmResponse:
    """A model may end a stream with several whole responses, such as its text and then a call."""
    if len(responses) == 1:
        return responses[0]
    latest = {name: value for it in responses for name, value in it if value is not None}
    content = types.Content(role="model", parts=[part for it in responses for part in _parts(it)])
    return LlmResponse.model_validate(latest | {"content": content})


class _Unconfirmed(Exception):
    """ADK has to ask a person first."""


async def run_tool(
    agent: Any,
    hooks: Hooks,
    cover: Callable[[BaseTool], BaseTool],
    tool: BaseTool,
    args: dict[str, Any],
    adk: AdkContext,
) -> Any:
    """A `before_tool_callback` that gives the call's result, or `None` to leave it to ADK."""
    if tool.name == TRANSFER or type(tool) is BaseTool:  # The latter stands for an unknown name.
        return None
    call, invocation = call_in(adk)
    call.signals = (_Unconfirmed,)

    async def run(ctx: Context, edited: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        chosen: BaseTool | None = tool
        if edited.name != tool.name:
            chosen = {it.name: it for it in await agent.canonical_tools(adk)}.get(edited.name)
        if chosen is None:
            raise ToolError(f"There is no tool named {edited.name!r}.")
        await _confirm(chosen, edited, adk)
        token = delegating.set((delegating.get() or adk) if isinstance(chosen, AgentTool) else None)
        try:
            value = await cover(chosen).run_async(args=thaw(edited.args), tool_context=adk)
        finally:
            delegating.reset(token)
        failed = isinstance(value, dict) and list(value) == ["error"]
        return Success(ToolResult(value["error"] if failed else value, is_error=failed)), value

    known = invocation.tools.get(adk.agent_name, EMPTY).get(tool.name)
    described = evolve(
        known or Tool(tool.name, tool.description, EMPTY, declared_only),
        metadata=tool.custom_metadata or EMPTY,
    )
    asked = ToolCall(tool.name, args, adk.function_call_id or "")
    try:
        result, value, untouched = await call.tool(hooks, adk.agent_name, described, asked, run)
    except _Unconfirmed:
        return {"error": "This tool call requires confirmation, please approve or reject."}
    except HookError:
        raise
    except Exception as error:
        return await _recovered(agent, tool, args, adk, error)
    if call.noted("refusal") is not None:
        adk.actions.skip_summarization = None  # The next model call gives the refusal.
    if result.ends_loop:
        adk.actions.escalate = True
    if not untouched:
        value = {"error": thaw(result.value)} if result.is_error else _restored(result.value, value)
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
        raise _Unconfirmed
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


def _restored(edited: Any, original: Any) -> Any:
    """A plain copy of `edited`, with the tool's own objects, such as images, where unchanged."""
    if isinstance(edited, dict) and isinstance(original, dict):
        return {key: _restored(item, original.get(key)) for key, item in edited.items()}
    if isinstance(edited, list) and isinstance(original, list) and len(edited) == len(original):
        return list(map(_restored, edited, original))
    return (
        original
        if isinstance(original, types.Part) and edited == freeze(original)
        else thaw(edited)
    )
