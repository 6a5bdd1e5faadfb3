"""What the two hosts that speak in google-genai's types share."""

from collections.abc import Sequence

from google.genai import types

from pipeline.events import TextChunk
from pipeline.models.gemini_format import to_content
from pipeline.payloads import ModelRequest


def contents_of(
    request: ModelRequest, original: ModelRequest, contents: Sequence[types.Content]
) -> list[types.Content]:
    """The request's contents. Those that no layer edited are the host's own objects."""
    own = {id(message): it for message, it in zip(original.messages, contents, strict=True)}
    return [own.get(id(message)) or to_content(message) for message in request.messages]


def unjudged_removed(content: types.Content | None) -> types.Content | None:
    """The content of a failed answer without its text and calls, as layers saw only the failure."""
    if content is None or not content.parts:
        return content
    parts = [part for part in content.parts if not (part.text or part.function_call)]
    return content.model_copy(update={"parts": parts}) if parts else None


def chunk_content(chunk: TextChunk) -> types.Content:
    """A chunk that has left the stack."""
    return types.Content(role="model", parts=[types.Part(text=chunk.text)])
