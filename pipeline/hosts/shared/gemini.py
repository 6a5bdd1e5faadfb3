"""What the hosts that speak in google-genai's types share."""

from collections.abc import Iterable
from typing import Any

from attrs import evolve
from google.genai import types

from pipeline import Context, ModelRequest, TextChunk
from pipeline.formats.gemini import (
    from_content,
    from_request,
    is_withheld,
    text_of,
    to_config,
    to_content,
)
from pipeline.hosts.translation import Originals


class GeminiRequest:
    """A call to `generate_content` as our request, and the way back."""

    def __init__(
        self, model: str, contents: Iterable[types.Content], config: types.GenerateContentConfig
    ) -> None:
        self.config, self._rest = config, from_request(model, (), config)
        self._originals = Originals[types.Content]()
        self.extend(contents)

    def extend(self, contents: Iterable[types.Content]) -> None:
        """Add to the conversation."""
        for content in contents:
            self._originals.add(from_content(content), [content])

    @property
    def ours(self) -> ModelRequest:
        """The request, for the layers."""
        return evolve(self._rest, messages=self._originals.messages)

    def theirs(self, edited: ModelRequest) -> dict[str, Any]:
        """The `model`, `contents` and `config` of the request that the layers have made."""
        return {
            "model": edited.model,
            "contents": self._originals.written(edited.messages, lambda it: [to_content(it)]),
            "config": to_config(edited, self.config),
        }


async def send_text(ctx: Context, chunk: types.GenerateContentResponse) -> None:
    """Send the text of one of the real model's chunks into the stack."""
    if not is_withheld(chunk):
        await ctx.send(TextChunk(text_of(chunk)))


def chunk_content(chunk: TextChunk) -> types.Content:
    """A chunk that has left the stack."""
    return types.Content(role="model", parts=[types.Part(text=chunk.text)])


def unjudged_removed(content: types.Content | None) -> types.Content | None:
    """The content of a failed answer without its text and calls, as layers saw only the failure."""
    if content is None or not content.parts:
        return content
    parts = [part for part in content.parts if not (part.text or part.function_call)]
    return content.model_copy(update={"parts": parts}) if parts else None
