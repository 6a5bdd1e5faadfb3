"""ADK's model call, through the model stack."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from google.adk.agents.context import Context as AdkContext
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from returns.result import Failure

from pipeline import Context, ModelRequest, ModelResponse, Outcome, TextChunk
from pipeline.hosts.adk.state import call_in, invocation_of
from pipeline.hosts.shared import Beside, Emit, relayed
from pipeline.hosts.shared.gemini import GeminiRequest, chunk_content, send_text, unjudged_removed
from pipeline.models._adk_format import from_llm_response, to_llm_response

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
        async def streamed(emit: Emit) -> None:
            await emit(await self._answer(llm_request, emit))

        if not stream:
            yield await self._answer(llm_request, None)
            return
        async with aclosing(relayed(streamed, _partial)) as responses:
            async for response in responses:
                yield response

    async def _answer(self, given: LlmRequest, emit: Emit | None) -> LlmResponse:
        call = call_in(self.hooks, adk := _contexts[given])
        request = GeminiRequest(given.model or self.model, given.contents, given.config)
        for tool in request.ours.tools:
            invocation_of(adk).schemas[adk.agent_name, tool.name] = tool.schema

        async def ask(
            ctx: Context, edited: ModelRequest
        ) -> tuple[Outcome[ModelResponse], LlmResponse]:
            native = await self._generate(
                ctx, given.model_copy(update=request.theirs(edited)), emit
            )
            return from_llm_response(native), native

        outcome, native, untouched = await call.model(request.ours, ask, emit)
        if call.blocked:
            adk.actions.escalate = True  # Or a `LoopAgent` would ask for ever.
        if call.forgettable:
            adk.actions.rewind_before_invocation_id = adk.invocation_id
        if native and untouched and isinstance(outcome, Failure):
            told = native.error_message and outcome.failure().message  # Its own may quote the text.
            content = unjudged_removed(native.content)
            return native.model_copy(update={"content": content, "error_message": told})
        response = to_llm_response(outcome, native)
        if not (native or response.usage_metadata):  # Or ADK would warn at each cache hit.
            response.usage_metadata = types.GenerateContentResponseUsageMetadata(
                prompt_token_count=0, candidates_token_count=0, total_token_count=0
            )
        return response

    async def _generate(self, ctx: Context, request: LlmRequest, emit: Emit | None) -> LlmResponse:
        whole: list[LlmResponse] = []
        async with aclosing(self.real.generate_content_async(request, bool(emit))) as answers:
            async for answer in answers:
                if answer.partial:
                    piece = types.Candidate(
                        content=answer.content, finish_reason=answer.finish_reason
                    )
                    await send_text(ctx, types.GenerateContentResponse(candidates=[piece]))
                else:
                    whole.append(answer)
        return whole[0] if len(whole) == 1 else _joined(whole)


def _partial(chunk: TextChunk) -> LlmResponse:
    return LlmResponse(content=chunk_content(chunk), partial=True)


def _joined(responses: list[LlmResponse]) -> LlmResponse:
    """A model may end a stream with several whole responses, such as its text and then a call."""
    latest = {name: value for it in responses for name, value in it if value is not None}
    parts = [part for it in responses if it.content for part in it.content.parts or ()]
    return LlmResponse.model_validate(latest | {"content": {"role": "model", "parts": parts}})
