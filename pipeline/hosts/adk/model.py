"""ADK's model call, through the model stack."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from attrs import evolve
from google.adk.agents.context import Context as AdkContext
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.genai import types
from returns.result import Failure

from pipeline import Context, ModelRequest, ModelResponse, Outcome, TextChunk
from pipeline.formats.adk import from_llm_response, to_llm_response
from pipeline.hosts.adk.state import call_in, invocation_of
from pipeline.hosts.shared import Beside, Emit, relayed
from pipeline.hosts.shared.gemini import GeminiRequest, chunk_content, send_text, unjudged_removed
from pipeline.hosts.translation import as_schema, as_tool, called_again, spelled_out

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
        gemini = GeminiRequest(given.model or self.model, given.contents, given.config)
        whole = gemini.ours
        invocation_of(adk).schemas |= {(adk.agent_name, it.name): it.schema for it in whole.tools}
        # Beside other tools, ADK may ask for an `output_schema` answer as a call.
        answers = [
            name for name, it in given.tools_dict.items() if isinstance(it, SetModelResponseTool)
        ]
        request = as_schema(whole, answers)

        def spelled(response: ModelResponse) -> ModelResponse:
            return evolve(response, message=spelled_out(response.message, answers))

        async def ask(
            ctx: Context, edited: ModelRequest
        ) -> tuple[Outcome[ModelResponse], LlmResponse]:
            changes = gemini.theirs(as_tool(edited, whole, answers))
            native = await self._generate(ctx, given.model_copy(update=changes), emit)
            return from_llm_response(native).map(spelled), native

        answered = await call.model(request, ask, None if answers else emit)
        if call.blocked:
            adk.actions.escalate = True  # Or a `LoopAgent` would ask for ever.
        if call.forgettable:
            adk.actions.rewind_before_invocation_id = adk.invocation_id
        return _response(*answered, structured=request.output_schema is not None)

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


def _response(
    outcome: Outcome[ModelResponse], native: LlmResponse | None, untouched: bool, structured: bool
) -> LlmResponse:
    if native and untouched:
        if not isinstance(outcome, Failure):
            return native
        told = native.error_message and outcome.failure().message  # Its own may quote the text.
        content = unjudged_removed(native.content)
        return native.model_copy(update={"content": content, "error_message": told})
    called = outcome.map(lambda it: evolve(it, message=called_again(it.message)))
    response = to_llm_response(called, native)
    if structured and isinstance(outcome, Failure):  # ADK would try to parse a refusal's text.
        response.content, response.error_code = None, "SAFETY"
        response.error_message = outcome.failure().message
    if not (native or response.usage_metadata):  # Or ADK would warn at each cache hit.
        response.usage_metadata = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=0, candidates_token_count=0, total_token_count=0
        )
    return response


def _partial(chunk: TextChunk) -> LlmResponse:
    return LlmResponse(content=chunk_content(chunk), partial=True)


def _joined(responses: list[LlmResponse]) -> LlmResponse:
    """A model may end a stream with several whole responses, such as its text and then a call."""
    latest = {name: value for it in responses for name, value in it if value is not None}
    parts = [part for it in responses if it.content for part in it.content.parts or ()]
    return LlmResponse.model_validate(latest | {"content": {"role": "model", "parts": parts}})
