"""Payloads and results as labelled lines of text, which is how they are compared and shown.

Only what is listed here is ever shown, so provider data, media and `deps` stay out.
"""

import json
from typing import NamedTuple

from pipeline.values.failures import HookError
from pipeline.values.messages import Media, Message, Part, Thought, ToolCall, ToolResult
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply


class Row(NamedTuple):
    """One piece of a value. A row that is no `content` holds only names and numbers."""

    label: str
    text: str
    content: bool = True


def rows_of(value: object) -> list[Row]:
    """What there is to see of a payload, a result or a failure."""
    match value:
        case Message(role, parts):
            return [_row(role, part) for part in parts]
        case ToolCall() | ToolResult():
            return [_row("tool", value)]
        case HookError():
            reason = getattr(value, "reason", "")
            return [
                Row(type(value).__name__, str(value.message)),
                *([Row("reason", reason)] if reason else []),
            ]
        case AgentCall(_, message):
            return rows_of(message)
        case Reply(message=message):
            return rows_of(message) + _facts(handoff=value.handoff or "")
        case ModelResponse(message):
            finish = "" if value.finish_reason == "stop" else value.finish_reason
            return rows_of(message) + _facts(finish_reason=finish)
        case Handoff(_, target, messages):
            return _facts(target=target) + [row for it in messages for row in rows_of(it)]
        case ModelRequest(messages, instructions):
            # Any setting but a number could be a header that holds a key.
            settings = (
                f"{key}={it if isinstance(it, int | float) else '…'}"
                for key, it in value.settings.items()
            )
            return [
                *_facts(
                    model_name=value.model,
                    tools=", ".join(tool.name for tool in value.tools),
                    settings=", ".join(settings),
                ),
                *([Row("instructions", str(instructions))] if instructions else []),
                *(row for it in messages for row in rows_of(it)),
            ]
    return _facts(value=type(value).__name__)


def _facts(**facts: str) -> list[Row]:
    return [Row(key.replace("_", " "), str(it), False) for key, it in facts.items() if it]


def _row(role: str, part: Part) -> Row:
    match part:
        case str():
            return Row(role, str(part))
        case Thought(text):
            return Row("thought", text)
        case ToolCall(name, args):
            listed = ", ".join(f"{key}={literal(it)}" for key, it in args.items())
            return Row("call", f"{name}({listed})")
        case ToolResult(value):
            text = value if isinstance(value, str) else literal(value)
            return Row("error" if part.is_error else "result", text)
        case Media(mime_type, data):
            return Row("media", f"{mime_type}, {len(data):,} bytes" if data else mime_type, False)
    return Row("opaque", "provider data", False)


def literal(value: object) -> str:
    """JSON data, with nothing escaped: a string reads the same here as it does alone."""
    match value:
        case str():
            return f'"{value}"'
        case dict():
            return "{" + ", ".join(f"{key}: {literal(it)}" for key, it in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(literal, value)) + "]"
    return json.dumps(value)
