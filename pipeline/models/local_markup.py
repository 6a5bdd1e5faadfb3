"""Reads what a local model writes: text, with calls and thoughts between tags."""

import json
import re

from pipeline.formats.errors import unnamed_call
from pipeline.formats.history import call_of
from pipeline.values.messages import Message, Part, Thought, ToolCall

_STRING = r'"(?:\\.|[^"\\])*+(?:"|\\?\Z)'  # A closing tag inside one closes nothing.
_MARKUP = re.compile(
    rf"<tool_call>(?P<call>(?:{_STRING}|[^\"])*?)(?:</tool_call>|\Z)"
    r"|<think>(?P<thought>.*?)(?:</think>|\Z)"
    r"|</tool_call>|</think>",
    re.DOTALL,
)
_UNFINISHED = re.compile(r"(?:</?[a-z_]*|\ufffd+)\Z")  # The start of a tag, or of a character.
_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')


def settled(written: str) -> str:
    """What has been written, less an ending that the next token may change the meaning of."""
    return _UNFINISHED.sub("", written)


def text_in(written: str) -> str:
    """The text for the user."""
    return _MARKUP.sub("", written).strip()


def message_in(written: str) -> Message:
    """The thoughts, the text and the calls."""
    found = list(_MARKUP.finditer(written))
    parts: list[Part] = [Thought(it["thought"].strip()) for it in found if it["thought"]]
    parts += filter(None, [text_in(written)])
    return Message.model(*parts, *[_call(it["call"]) for it in found if it["call"] is not None])


def _call(body: str) -> ToolCall:
    try:
        call = json.loads(body, strict=False)
        return call_of(str(call["name"]), call.get("arguments", call.get("parameters", {})))
    except (ValueError, TypeError, KeyError, RecursionError):
        if name := _NAME.search(body):
            return ToolCall(name[1], malformed=body.strip())
    raise unnamed_call()
