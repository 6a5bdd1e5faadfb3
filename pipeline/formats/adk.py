"""Responses to and from ADK's `LlmResponse`, as in `formats.gemini`. This imports ADK."""

from attrs import evolve
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from returns.result import Failure, Success

from pipeline.core.layer import Outcome
from pipeline.formats.gemini import Response, from_content, from_response, to_response, usage_of
from pipeline.values.failures import ModelError
from pipeline.values.payloads import ModelResponse

_OF_CANDIDATE = ("content", "finish_reason", "grounding_metadata", "citation_metadata")


def from_llm_response(
    response: LlmResponse, like: ModelResponse | None = None
) -> Outcome[ModelResponse]:
    """Our form of a response. One with an `error_code` is `Blocked` or a `ModelError`."""
    if like is None and (content := response.content) and _is_plain(response, content):
        usage, model = usage_of(response.usage_metadata), response.model_version or ""
        return Success(ModelResponse(from_content(content), usage, model=model))
    candidate = types.Candidate(**{name: getattr(response, name) for name in _OF_CANDIDATE})
    whole = Response(
        candidates=[candidate],
        usage_metadata=response.usage_metadata,
        model_version=response.model_version,
    )
    code = response.error_code
    if code in types.FinishReason.__members__:
        candidate.finish_reason = types.FinishReason(code)
    elif code in types.BlockedReason.__members__:
        reason = types.BlockedReason(code)
        whole.prompt_feedback = types.GenerateContentResponsePromptFeedback(block_reason=reason)
    elif code:  # Its error_message may quote output that no layer has seen.
        failure = ModelError(f"The model stopped with {code}.")
        return Failure(evolve(failure, usage=usage_of(response.usage_metadata)))
    return from_response(whole, like)


def _is_plain(response: LlmResponse, content: types.Content) -> bool:
    """Whether it is an ordinary answer, which need not be rebuilt as the SDK's to be read."""
    has_more = response.error_code or response.grounding_metadata or response.citation_metadata
    if has_more or content.role != "model" or response.finish_reason not in (None, "STOP"):
        return False
    said = (part for part in content.parts or () if not part.thought)
    return any(part.function_call or (part.text or "").strip() for part in said)


def to_llm_response(result: Outcome[ModelResponse], like: LlmResponse | None = None) -> LlmResponse:
    """A result as a response. A block has its message as the text; other failures are raised."""
    before = None if like is None else from_llm_response(like)
    if like is not None and isinstance(result, Success) and result == before:
        return like
    like = like or LlmResponse()
    made = LlmResponse.create(to_response(result))
    changes = {name: getattr(made, name) for name in _OF_CANDIDATE}
    if isinstance(result, Success) and result.unwrap().usage != usage_of(like.usage_metadata):
        changes["usage_metadata"] = made.usage_metadata
    # These would still tell of the answer from before the edit.
    stale = dict.fromkeys(("error_code", "error_message", "logprobs_result", "avg_logprobs"))
    return like.model_copy(update=changes | stale)
