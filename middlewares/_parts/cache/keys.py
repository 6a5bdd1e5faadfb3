"""What determines an answer. These keys are stored, so a change here empties every cache."""

from hashlib import sha256
from typing import TypeAlias

from middlewares._parts.digest import digest
from pipeline import (
    Context,
    Media,
    Message,
    ModelRequest,
    Part,
    Thought,
    Tool,
    ToolCall,
    ToolResult,
    incremental,
)

Key: TypeAlias = tuple[str | None, ...]
MAX_TOOLSETS = 64


def key_of(ctx: Context, user_id: str | None, payload: ModelRequest | ToolCall) -> Key:
    """The key of a call by this user, or by anyone if that is `None`."""
    if isinstance(payload, ToolCall):
        return ctx.app, user_id, ctx.agent_name, payload.name, digest(payload.args)
    options = payload.output_schema, payload.settings, payload.provider_tools
    return (
        ctx.app,
        user_id,
        ctx.agent_name,
        payload.model,
        payload.instructions,
        _toolset(payload.tools),
        "" if options == (None, {}, []) else digest(*options),
        _conversation(payload.messages)[0],
    )


def _meaning(part: Part, call_ids: list[str]) -> object:
    """A part without its ids and signatures, which differ from turn to turn."""
    if isinstance(part, str):
        return part
    if isinstance(part, ToolCall):
        return "call", part.name, part.args, part.malformed
    if isinstance(part, ToolResult):
        answers = call_ids.index(part.call_id) if part.call_id in call_ids else None
        return "result", answers, part.name, part.value, part.is_error
    if isinstance(part, Thought):
        return "thought", part.text
    if isinstance(part, Media):
        content = sha256(part.data).hexdigest()
        return "media", part.mime_type, content, part.uri, part.name, part.provider
    return "opaque", part.provider


def _extended(earlier: tuple[str, list[str]], message: Message) -> tuple[str, list[str]]:
    """The digest of a conversation with one more message, and the ids of its latest calls."""
    so_far, call_ids = earlier
    parts = [_meaning(part, call_ids) for part in message.parts]
    return digest(so_far, message.role, parts), [it.id for it in message.tool_calls] or call_ids


_conversation = incremental(_extended, ("", list[str]()))

# An agent offers the same tools in every request. Holding them keeps their ids from being reused.
_toolsets: dict[tuple[int, ...], tuple[str, tuple[Tool, ...]]] = {}


def _toolset(tools: tuple[Tool, ...]) -> str:
    ids = tuple(map(id, tools))
    if (known := _toolsets.get(ids)) is None:
        if len(_toolsets) >= MAX_TOOLSETS:
            _toolsets.clear()
        offered = digest(*[(tool.name, tool.description, tool.schema) for tool in tools])
        known = _toolsets[ids] = offered, tools
    return known[0]
