"""A structured answer that a host has the model give as a call. Layers see it as JSON text."""

import json
from collections.abc import Collection
from contextlib import suppress

from attrs import evolve

from pipeline import Message, ModelRequest, Part, Text, Thought, ToolCall
from pipeline.values.frozen import EMPTY, as_text

_ANSWER = "answer_of"


def as_schema(request: ModelRequest, names: Collection[str]) -> ModelRequest:
    """The request with an `output_schema` in place of its tool of one of these names."""
    for answer in request.tools:
        if answer.name in names:
            others = [tool for tool in request.tools if tool is not answer]
            return evolve(request, tools=others, output_schema=answer.schema)
    return request


def as_tool(edited: ModelRequest, original: ModelRequest, names: Collection[str]) -> ModelRequest:
    """The reverse, after the layers' edits."""
    for at, answer in enumerate(original.tools):
        if answer.name in names:
            tools = list(edited.tools)
            tools.insert(at, evolve(answer, schema=edited.output_schema or answer.schema))
            return evolve(edited, tools=tools, output_schema=None)
    return edited


def spelled_out(message: Message, names: Collection[str]) -> Message:
    """The message with its calls of these names as its text. Any other text becomes a thought."""

    def spelled(part: Part) -> Part:
        if isinstance(part, ToolCall) and part.name in names and part.malformed is None:
            return Text(as_text(part.args), {**part.provider, _ANSWER: part.name})
        if isinstance(part, str):
            return Thought(str(part), getattr(part, "provider", EMPTY))
        return part

    answers = any(call.name in names for call in message.tool_calls)
    return evolve(message, parts=map(spelled, message.parts)) if answers else message


def called_again(message: Message) -> Message:
    """The reverse, for each text that is still a JSON object."""

    def called(part: Part) -> Part:
        if isinstance(part, Text) and _ANSWER in part.provider:
            provider = dict(part.provider)
            with suppress(ValueError, TypeError):
                return ToolCall(provider.pop(_ANSWER), json.loads(part), provider=provider)
        return part

    return evolve(message, parts=map(called, message.parts))
