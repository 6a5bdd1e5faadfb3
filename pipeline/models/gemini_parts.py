"""Messages to and from google-genai's `Content`, with nothing lost.

Whatever our values have no field for, such as a signature, is kept as JSON in `provider["gemini"]`.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from google.genai import types
from pydantic import BaseModel

from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.messages import (
    Media,
    Message,
    Opaque,
    Part,
    Text,
    Thought,
    ToolCall,
    ToolResult,
)

KEY = "gemini"
Ours = TypeVar("Ours")
Theirs = TypeVar("Theirs", bound=BaseModel)

# The fields of a part that our own values hold.
_MODELLED = {
    "function_call": {"name", "args", "id"},
    "function_response": {"name", "response", "id"},
    "inline_data": {"mime_type", "data", "display_name"},
    "file_data": {"mime_type", "file_uri", "display_name"},
}


def dump(value: BaseModel, **options: Any) -> dict[str, Any]:
    """The fields that are set, as JSON."""
    return value.model_dump(mode="json", exclude_none=True, **options)


def kept(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """`data` as the `provider` of a part or a message."""
    return {KEY: data} if data else EMPTY


def from_part(part: types.Part) -> Part:
    """Our form of a part."""
    if part.text is not None:
        rest = dump(part, exclude={"text"})
        if part.thought:
            return Thought(part.text, kept(rest))
        return Text(part.text, kept(rest)) if rest else part.text
    rest = {
        key: it for key, it in dump(part, exclude=_MODELLED).items() if it or key not in _MODELLED
    }
    if call := part.function_call:
        rest |= {"no_args": True} if call.args is None else {}
        return ToolCall(call.name or "", call.args or EMPTY, call.id or "", provider=kept(rest))
    if answer := part.function_response:
        value: Any = answer.response
        keys = list(value or ())
        if keys in (["output"], ["error"]):
            value = value[keys[0]]
        else:
            rest["bare"] = True
        name, id, failed = answer.name or "", answer.id or "", keys == ["error"]
        return ToolResult(value, name=name, call_id=id, is_error=failed, provider=kept(rest))
    if (blob := part.inline_data) and blob.data and not part.thought:
        name = blob.display_name or ""
        return Media(blob.mime_type or "", blob.data, name=name, provider=kept(rest))
    if (file := part.file_data) and file.file_uri and not part.thought:
        name = file.display_name or ""
        return Media(file.mime_type or "", uri=file.file_uri, name=name, provider=kept(rest))
    return Opaque({KEY: dump(part)})


def to_part(part: Part) -> types.Part | None:
    """A part as a new SDK object, or `None` if only another provider could read it."""
    fields = thaw(getattr(part, "provider", EMPTY).get(KEY, {}))

    def fill(kind: str, **ours: Any) -> None:
        fields[kind] = fields.get(kind, {}) | {key: it for key, it in ours.items() if it != ""}

    match part:
        case str():
            fields["text"] = str(part)
        case Thought(text):
            fields |= {"text": text, "thought": True}
        case ToolCall(name, args, id):
            absent = fields.pop("no_args", False) and not args
            fill("function_call", name=name, id=id, args=None if absent else thaw(args))
        case ToolResult(value):
            bare = fields.pop("bare", False) and isinstance(value, dict | None)
            response = {"error": value} if part.is_error else value if bare else {"output": value}
            fill("function_response", name=part.name, id=part.call_id, response=thaw(response))
        case Media(mime_type, uri=uri) if uri:
            fill("file_data", mime_type=mime_type, file_uri=uri, display_name=part.name)
        case Media(mime_type, data):
            fill("inline_data", mime_type=mime_type, data=data, display_name=part.name)
        case Opaque(provider) if KEY not in provider:
            return None
    return types.Part.model_validate(fields)


def from_content(content: types.Content, like: Message | None = None) -> Message:
    """Our form of a content. If it was made from `like`, the unedited parts are `like`'s own."""
    read = _remembering(from_part, to_part, like.parts) if like else from_part
    parts = [read(part) for part in content.parts or ()]
    if content.role == "model":
        message = Message("model", parts)
    elif parts and all(isinstance(part, ToolResult) for part in parts):
        message = Message("tool", parts)
    else:
        message = Message("user", parts)
    if like and like.role == message.role:
        foreign = [it for it in like.parts if isinstance(it, Opaque) and KEY not in it.provider]
        if content == to_content(like):
            return like
        return Message(like.role, [*foreign, *parts], provider=like.provider)
    rest: dict[str, Any] = {} if content.role in ("user", "model") else {"role": content.role}
    rest |= {"no_parts": True} if content.parts is None else {}
    return Message(message.role, parts, provider=kept(rest)) if rest else message


def to_content(message: Message) -> types.Content:
    """A message as a new SDK object."""
    rest = message.provider.get(KEY, EMPTY)
    parts = [part for part in map(to_part, message.parts) if part is not None]
    role = "model" if message.role == "model" else rest.get("role", "user")
    return types.Content(role=role, parts=None if rest.get("no_parts") and not parts else parts)


def from_contents(contents: Iterable[types.Content], like: Sequence[Message] = ()) -> list[Message]:
    """Our form of a history. If it was made from `like`, the unedited messages are `like`'s own."""
    return list(map(_remembering(from_content, to_content, like), contents))


def _remembering(
    read: Callable[[Theirs], Ours], write: Callable[[Ours], Theirs | None], known: Sequence[Ours]
) -> Callable[[Theirs], Ours]:
    """`read`, except that what was written from a `known` value gives that very value."""
    if not known:
        return read
    sources: defaultdict[str, deque[Ours]] = defaultdict(deque)
    for value in known:
        if (written := write(value)) is not None:
            sources[written.model_dump_json(exclude_none=True)].append(value)

    def recall(written: Theirs) -> Ours:
        found = sources.get(written.model_dump_json(exclude_none=True))
        return found.popleft() if found else read(written)

    return recall
