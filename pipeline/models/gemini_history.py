"""A conversation as the JSON that Gemini is sent, made once for each message.

Given as `contents`, a history is validated and converted again on every call, on the event loop. So
it goes in `extra_body`, which the SDK puts in the request as it is.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from attrs import evolve
from google.genai import types
from pydantic.alias_generators import to_camel

from pipeline.formats.gemini import KEY, dump, to_content
from pipeline.models.base import NUDGE, each_once
from pipeline.values.frozen import FrozenDict
from pipeline.values.messages import Message, Thought

# Gemini wants a signature on a step's first call, and takes this on one that it did not make.
_UNSIGNED = b"skip_thought_signature_validator"
_NUDGE = {"parts": [{"text": NUDGE}], "role": "user"}


def history(messages: Sequence[Message], *, signed: bool) -> list[Mapping[str, Any]]:
    """The contents, with their stored signatures or without. The user speaks first and last."""
    contents = (_signed if signed else _unsigned)(messages)
    before = [_NUDGE] if not contents or contents[0].get("role") == "model" else []
    after = [_NUDGE] if contents and contents[-1].get("role") == "model" else []
    return [*before, *contents, *after]


def _sendable(message: Message, signed: bool) -> Iterator[Mapping[str, Any]]:
    """The message without another provider's thoughts or empty text, if anything is left."""
    readable = [
        part
        for part in message.parts
        if KEY in getattr(part, "provider", ()) or (part and not isinstance(part, Thought))
    ]
    content = to_content(evolve(message, parts=readable))
    parts = content.parts or []
    if not signed:
        parts = [it.model_copy(update={"thought_signature": None}) for it in parts if it.text != ""]
    if first := next((part for part in parts if part.function_call), None):
        first.thought_signature = first.thought_signature or _UNSIGNED
    if parts:  # It is frozen so that the SDK's deep copies of its config stop here.
        yield FrozenDict(parts=[*map(_as_sent, parts)], **dump(content, exclude={"parts"}))


def _as_sent(part: types.Part) -> dict[str, Any]:
    """The SDK spells a part's own fields in camel case, and leaves those inside them alone."""
    return {to_camel(name): value for name, value in dump(part).items()}


_signed = each_once(partial(_sendable, signed=True))
_unsigned = each_once(partial(_sendable, signed=False))
