"""Responses to and from google-genai's types, and why one that came with a 200 is no answer."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from attrs import evolve
from google.genai import types
from returns.result import Failure, Success

from pipeline.core.layer import Outcome
from pipeline.models.gemini_parts import KEY, dump, from_content, kept, to_content
from pipeline.values.failures import Blocked, HookError, ModelError
from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.messages import Media, Message, ToolCall
from pipeline.values.payloads import ModelResponse
from pipeline.values.usage import Usage

Response = types.GenerateContentResponse

_SOURCES = {"grounding_metadata", "citation_metadata", "url_context_metadata"}
_BLOCKS = {
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR", "LANGUAGE"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "IMAGE_OTHER"),
}
# Whether another try may go better.
_FAULTS = {
    "MALFORMED_FUNCTION_CALL": True,
    "MALFORMED_RESPONSE": True,
    "UNEXPECTED_TOOL_CALL": True,
    "TOO_MANY_TOOL_CALLS": True,
    "NO_IMAGE": True,
    "OTHER": True,
    "MISSING_THOUGHT_SIGNATURE": False,
    "ESCALATION": False,
    "PUP_LIMITED_DISABLED": False,
}
_FINISHES = {"STOP": "stop", "MAX_TOKENS": "length"}


def usage_of(counts: types.GenerateContentResponseUsageMetadata | None) -> Usage:
    """What a response cost."""
    if counts is None:
        return Usage()
    return Usage(
        (counts.prompt_token_count or 0) + (counts.tool_use_prompt_token_count or 0),
        (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0),
        counts.cached_content_token_count or 0,
    )


def text_of(response: Response) -> str:
    """The answer's text in a response or a chunk, without thoughts and without warnings."""
    parts = (_first(response).content or types.Content()).parts or ()
    return "".join([part.text for part in parts if part.text and not part.thought])


def is_withheld(chunk: Response) -> bool:
    """Whether a chunk ends its stream with a block, so that its own text is not to be shown."""
    return _first(chunk).finish_reason in _BLOCKS


def _first(response: Response) -> types.Candidate:
    return next((it for it in response.candidates or () if not it.index), None) or types.Candidate()


def from_response(
    response: Response, like: ModelResponse | None = None, *, streamed: bool = False
) -> Outcome[ModelResponse]:
    """The first candidate, or why there is no answer. A failure carries the call's `usage`.

    A `streamed` response, from `merge`, must say why it finished, or it was broken off.
    """
    if like is not None and response == to_response(Success(like)):
        return Success(like)
    usage, candidate = usage_of(response.usage_metadata), _first(response)
    finish = candidate.finish_reason.value if candidate.finish_reason else ""
    content = types.Content(role="model", parts=(candidate.content or types.Content()).parts)
    message = from_content(content, like.message if like else None)
    if failure := _failure(response, finish, message, streamed):
        return Failure(evolve(failure, usage=usage))
    if sources := dump(candidate, include=_SOURCES):
        message = evolve(message, provider={**message.provider, **kept(sources)})
    return Success(ModelResponse(message, usage, _FINISHES.get(finish, finish) or "stop"))


def _failure(response: Response, finish: str, message: Message, streamed: bool) -> HookError | None:
    if (feedback := response.prompt_feedback) and feedback.block_reason:
        return Blocked(
            "The model's provider refused this request.", reason=feedback.block_reason.value
        )
    if finish in _BLOCKS:
        return Blocked("The model's provider withheld this answer.", reason=finish)
    if finish in _FAULTS:  # Its finish_message quotes output that no layer has seen.
        return ModelError(f"Gemini stopped with {finish}.", retryable=_FAULTS[finish])
    if streamed and not finish:
        return ModelError("Gemini's answer was broken off.", retryable=True)
    if message.text.strip() or any(isinstance(part, ToolCall | Media) for part in message.parts):
        return None
    if finish == "MAX_TOKENS":
        return ModelError("Gemini ran out of tokens before it answered. Raise max_output_tokens.")
    return ModelError("Gemini gave an empty answer.", retryable=True)


def to_response(result: Outcome[ModelResponse], like: Response | None = None) -> Response:
    """A result as a response. A block has its message as the text; other failures are raised."""
    before = None if like is None else from_response(like)
    if like is not None and result == before:
        return like
    like = like or Response()
    if isinstance(result, Failure):
        if not isinstance(failure := result.failure(), Blocked):
            raise failure
        refusal = to_content(Message.model(failure.message))
        candidate = types.Candidate(content=refusal, finish_reason=types.FinishReason.SAFETY)
        return Response(candidates=[candidate], usage_metadata=like.usage_metadata)
    response = result.unwrap()
    finishes = {ours: theirs for theirs, ours in _FINISHES.items()}
    finish = finishes.get(response.finish_reason, response.finish_reason)
    sources = response.message.provider.get(KEY, EMPTY)
    candidate = types.Candidate.model_validate(
        (
            dump(_first(like), exclude={"content", "logprobs_result"})
            if isinstance(before, Success)
            else {}
        )
        | {key: thaw(sources.get(key)) for key in _SOURCES}
        | {"content": to_content(response.message)}
        | {"finish_reason": finish if finish in types.FinishReason.__members__ else "STOP"}
    )
    counts = like.usage_metadata
    if (usage := response.usage) != usage_of(counts):
        counts = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=usage.input_tokens,
            candidates_token_count=usage.output_tokens,
            cached_content_token_count=usage.cached_tokens or None,
            total_token_count=usage.total_tokens,
        )
    # Other candidates, `parsed` and the raw body would still show the text from before the edit.
    return Response(
        candidates=[candidate],
        usage_metadata=counts,
        create_time=like.create_time,
        model_version=like.model_version,
        response_id=like.response_id,
    )


def merge(chunks: Sequence[Response]) -> Response:
    """A stream's chunks as one response. The last word on each field stands, usage included."""
    candidates = [_first(chunk) for chunk in chunks if chunk.candidates]
    parts = [part for it in candidates if it.content for part in it.content.parts or ()]
    fields = _latest(chunks) | {"candidates": None, "parsed": None}
    if candidates:
        candidate = _latest(candidates) | {
            "content": types.Content(role="model", parts=_joined(parts))
        }
        cited = [it.citation_metadata.citations or [] for it in candidates if it.citation_metadata]
        if cited:
            candidate["citation_metadata"] = {"citations": [it for some in cited for it in some]}
        fields["candidates"] = [candidate]
    return Response(**fields)


def _latest(values: Sequence[Response] | Sequence[types.Candidate]) -> dict[str, Any]:
    return {name: it for value in values for name, it in value if it is not None}


def _joined(parts: Sequence[types.Part]) -> list[types.Part]:
    """Runs of bare text, or of bare thought, as one part each. A signed part is left alone."""

    def kind(part: types.Part) -> str | None:
        if part.text is None or dump(part, exclude={"text", "thought"}):
            return None
        return "thought" if part.thought else "text"

    joined: list[types.Part] = []
    for bare, run in groupby(parts, kind):
        if not bare:
            joined += run
        elif text := "".join([part.text or "" for part in run]):
            joined.append(types.Part(text=text, thought=bare == "thought" or None))
    return joined
