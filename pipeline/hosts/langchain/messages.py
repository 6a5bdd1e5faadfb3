"""LangChain's messages to and from ours. What we have no field for is kept in `provider`."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, filterfalse, groupby
from typing import Any, TypeAlias

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.errors import GraphBubbleUp

from pipeline import Context
from pipeline.hosts.translation import Originals, answered, as_json, without_refusals
from pipeline.values.frozen import EMPTY, as_text, thaw
from pipeline.values.ids import new_id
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
from pipeline.values.usage import NO_USAGE, Usage

KEY = "langchain"
_BLOCKED = "hookstack_blocked"
_SUMMARY = {"hookstack": {"summary": True}}

# Providers repeat the text and the calls under these names, where no layer would edit them.
_ECHOES = {"parsed", "tool_calls", "function_call", "logprobs", "message", "reasoning_content"}
# The kinds of block that repeat a call, and where each has its arguments.
_CALL_BLOCKS = {"tool_use": "input", "tool_call": "args", "function_call": "arguments"}


def _kept(data: Mapping[str, Any]) -> Mapping[str, Any]:
    return {KEY: as_json(data)} if data else EMPTY


def _own(value: object) -> Any:
    return thaw(getattr(value, "provider", EMPTY).get(KEY, {}))


def _without(data: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in names} if data else {}


def _from_block(block: str | dict[str, Any]) -> Part:
    if isinstance(block, str):
        return block
    kind = block.get("type")
    if kind == "text":
        return Text(block.get("text", ""), _kept(_without(block, ["text"])))
    if kind in ("thinking", "reasoning") and isinstance(block.get(kind), str):
        return Thought(block[kind], _kept(_without(block, [kind])))
    return _media(block) or Opaque(_kept(block))


def _media(block: dict[str, Any]) -> Media | None:
    """An image or a file, in any provider's form that LangChain can read."""
    with suppress(ValueError):
        match HumanMessage(content=[block]).content_blocks:
            case [{"base64": str(data), "mime_type": str(mime_type)}]:
                return Media(mime_type, b64decode(data), provider=_kept(block))
            case [{"type": "image" | "audio" | "video" | "file", "url": str(uri)} as found]:
                return Media(str(found.get("mime_type", "")), uri=uri, provider=_kept(block))
    return None


def _to_block(part: Part) -> Any:
    own = _own(part)
    match part:
        case str():
            return {"type": "text"} | own | {"text": str(part)} if part else None
        case Thought(text) if own.get("type"):
            return own | {own["type"]: text}
        case Media() if own and _media(own) == part:
            return own
        case Media(mime_type, data):
            kind = mime_type.partition("/")[0]
            kind = kind if kind in ("image", "audio", "video") else "file"
            source = {"url": part.uri} if part.uri else {"base64": b64encode(data).decode()}
            return {"type": kind, "mime_type": mime_type} | source
        case ToolCall(name, args, id) if own and id == _call_id(own):
            field = _CALL_BLOCKS[own["type"]]
            return own | {
                "name": name,
                field: as_text(args) if field == "arguments" else thaw(args),
            }
        case Opaque():
            return own
    return None


def from_message(message: BaseMessage) -> Message:
    """Our form of any message but a tool's."""
    blocks = [message.content] if isinstance(message.content, str) else message.content
    has_calls = isinstance(message, AIMessage) and (
        message.tool_calls or message.invalid_tool_calls
    )
    calls = _from_calls(message) if has_calls else []
    parts = [_from_block(block) for block in blocks if block and not (calls and _is_call(block))]
    if isinstance(thought := message.additional_kwargs.get("reasoning_content"), str):
        parts.insert(0, Thought(thought))
    rest = {
        "id": message.id,
        "name": message.name,
        "additional_kwargs": _without(message.additional_kwargs, _ECHOES),
        "response_metadata": _without(message.response_metadata, _ECHOES),
    }
    role: Any = (
        "model" if isinstance(message, AIMessage) or _role(message) == "assistant" else "user"
    )
    provider = _kept({name: value for name, value in rest.items() if value})
    if message.additional_kwargs.get("lc_source") == "summarization":  # It is not the user's word.
        provider = {**provider, **_SUMMARY}
    return Message(role, [*parts, *calls], provider=provider)


def _role(message: BaseMessage) -> str:
    """A `ChatMessage` has a role in place of a type."""
    return message.role if isinstance(message, ChatMessage) else message.type


def _instructs(message: BaseMessage) -> bool:
    return _role(message) in ("system", "developer")


def _media_in(message: BaseMessage) -> list[Any]:
    blocks = [] if isinstance(message.content, str) else message.content
    return [one for one in blocks if isinstance(one, dict) and one.get("type") != "text"]


def _is_call(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in (*_CALL_BLOCKS, "invalid_tool_call")


def _call_id(block: Mapping[str, Any]) -> Any:
    return block.get("call_id") or block.get("id")


def _from_calls(message: Any) -> list[ToolCall]:
    """The calls, each with the rest of its block, such as an item's id or a cache marker."""
    blocks: list[Any] = [] if isinstance(message.content, str) else message.content
    arguments = *_CALL_BLOCKS.values(), "partial_json"
    rest = {_call_id(one): _without(one, arguments) for one in blocks if _is_call(one)}
    return [
        ToolCall(one["name"], one["args"], one["id"] or "", provider=_kept(rest.get(one["id"], {})))
        for one in message.tool_calls
    ] + [
        ToolCall(one["name"] or "", id=one["id"] or "", malformed=one["args"] or "")
        for one in message.invalid_tool_calls
    ]


def to_message(message: Message) -> BaseMessage:
    """A user's or a model's message as a new LangChain one."""
    fields = _own(message)
    blocks = [block for part in message.parts if (block := _to_block(part))]
    plain = not any(isinstance(part, Text | Media | Opaque) for part in message.parts)
    fields["content"] = message.text if plain and all("text" in one for one in blocks) else blocks
    if message.role != "model":
        return HumanMessage(**fields)
    if loose := [one.text for one in message.parts if isinstance(one, Thought) and not _own(one)]:
        fields.setdefault("additional_kwargs", {})["reasoning_content"] = "".join(loose)
    for call in message.tool_calls:
        kind = "tool_calls" if call.malformed is None else "invalid_tool_calls"
        args = thaw(call.args) if call.malformed is None else call.malformed
        id = call.id or f"call_{new_id()}"  # A cache hit has none.
        fields.setdefault(kind, []).append({"name": call.name, "args": args, "id": id})
    return AIMessage(**fields)


def from_result(message: ToolMessage) -> ToolResult:
    """A tool's result. LangChain has written a dict or a list as JSON, and layers get it back."""
    value: Any = message.content
    media: list[Media] = []
    if isinstance(value, list):
        found = [_media(block) if isinstance(block, dict) else None for block in value]
        media = [medium for medium in found if medium]
        value = [block for block, medium in zip(value, found, strict=True) if not medium]
        match value:
            case [{"type": "text", "text": str(text), **rest}] if media and not rest:
                value = text
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = data if as_text(data := json.loads(value)) == value else value
    return ToolResult(
        value,
        name=message.name or "",
        call_id=message.tool_call_id,
        is_error=message.status == "error",
        media=media,
        provider=_kept({"blocks": True} if isinstance(message.content, list) else {}),
    )


def to_result(result: ToolResult) -> ToolMessage:
    """A result as a new message."""
    value = thaw(result.value)
    content: Any = value if _own(result).get("blocks") and isinstance(value, list) else result.text
    if result.media:
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
        content = [*blocks, *map(_to_block, result.media)]
    return ToolMessage(
        content,
        name=result.name or None,
        tool_call_id=result.call_id,
        status="error" if result.is_error else "success",
    )


def usage_of(message: AIMessage) -> Usage:
    """What a message cost."""
    if not (counts := message.usage_metadata):
        return NO_USAGE
    details = counts.get("input_token_details", {})
    cached, written = details.get("cache_read") or 0, details.get("cache_creation") or 0
    return Usage(counts["input_tokens"], counts["output_tokens"], cached, written)


# What goes out beside an answer or a result, where no layer looks


def redacted(ctx: Context, message: Any) -> Any:
    """A message as the layers round this call would leave it, had it been a result."""
    if not ctx.redactions:
        return message
    changes = {}
    for name in "content", "artifact", "tool_calls":
        if value := getattr(message, name, None):
            result = ToolResult(as_json(value))
            if (kept := ctx.redacted(result)).value != result.value:
                changes[name] = thaw(kept.value)
    if "tool_calls" in changes:
        changes["additional_kwargs"] = _without(message.additional_kwargs, _ECHOES)
    return message.model_copy(update=changes) if changes else message


def reworded(ctx: Context, error: Exception) -> Exception:
    """The same for an exception, whose text a middleware further out may put in the thread."""
    text = ctx.redacted(ToolResult(str(error))).text
    if text == str(error) or isinstance(error, GraphBubbleUp):
        return error
    with suppress(Exception):
        if text in str(made := type(error)(text)):
            return made
    with suppress(Exception):  # It takes other arguments, such as a status that `retry` reads.
        made = type(error).__new__(type(error))
        vars(made).update(vars(error))
        made.args = (text,)
        if text in str(made):
            return made
    return RuntimeError(text)


# A conversation

Known: TypeAlias = dict[tuple[int, int], Message]  # By place and content.


def refusal(text: str, forgettable: bool) -> AIMessage:
    """The reply to a blocked turn. It stays in the thread, so it is marked to be left out."""
    return AIMessage(text, id=new_id(), response_metadata={_BLOCKED: forgettable})


def _forgettable(message: Message) -> Any:
    return message.provider.get(KEY, {}).get("response_metadata", {}).get(_BLOCKED)


class History:
    """All the system messages make up `instructions`, and the others `messages`.

    `known` has what the turn's earlier calls converted, and gets what this one does.
    """

    def __init__(
        self, system: SystemMessage | None, messages: Sequence[BaseMessage], known: Known
    ) -> None:
        self._given = {"system_message": system, "messages": messages}
        self._all = [system, *messages] if system else messages
        self._systems = list(filter(_instructs, self._all))
        said = filterfalse(_instructs, messages) if self._systems else messages
        self._originals = Originals(_read(said, known))
        self.instructions = "\n\n".join(one.text for one in self._systems)
        self.messages = list(answered(without_refusals(self._originals.messages, _forgettable)))

    @property
    def unshown(self) -> list[Any]:
        """What our form leaves out and a model reads: who speaks, and where it is instructed."""
        return [
            [at, _role(one), one.name, as_json(_media_in(one)) if _instructs(one) else None]
            for at, one in enumerate(self._all)
            if not isinstance(one, AIMessage | ToolMessage) and (one.type != "human" or one.name)
        ]

    @property
    def forgotten(self) -> list[Message]:
        """The user's messages that were blocked before any tool ran."""
        kept = set(map(id, self.messages))
        return [
            one for one in self._originals.messages if one.role == "user" and id(one) not in kept
        ]

    @property
    def is_whole(self) -> bool:
        """Whether no refusal was left out, and no result filled in."""
        return self._are_originals(self.messages)

    def _are_originals(self, messages: Sequence[Message]) -> bool:
        return list(map(id, messages)) == list(map(id, self._originals.messages))

    def restored(self, instructions: str, messages: Sequence[Message]) -> dict[str, Any]:
        """The `system_message` and `messages` of the request that the layers have made."""
        if self._are_originals(messages) and instructions == self.instructions:
            return dict(self._given)
        first, *others = self._instructing(instructions) or [None]
        written = self._originals.written(messages, _write)
        return {"system_message": first, "messages": [*others, *written]}

    def _instructing(self, instructions: str) -> list[Any]:
        if instructions == self.instructions:
            return self._systems
        if not (instructions and self._systems):
            return [SystemMessage(instructions)] if instructions else []
        first, blocks = self._systems[0], self._systems[0].content
        content: Any
        if self._systems[1:] or not (blocks and isinstance(blocks, list)):
            content = instructions
        elif instructions.startswith(self.instructions):  # A cached prefix keeps its marker.
            added = instructions.removeprefix(self.instructions)
            content = [*blocks, {"type": "text", "text": added}]
        else:
            last = blocks[-1] if isinstance(blocks[-1], dict) else {}
            content = [last | {"type": "text", "text": instructions}]
        return [first.model_copy(update={"content": content})]


def _read(messages: Iterable[BaseMessage], known: Known) -> Iterator[tuple[Message, list[Any]]]:
    numbers = count()
    for are_results, group in groupby(messages, lambda one: isinstance(one, ToolMessage)):
        if are_results:
            results: list[Any] = list(group)
            yield Message("tool", map(from_result, results)), results
            continue
        for one in group:
            key = next(numbers), hash(repr(vars(one)))  # A middleware may edit one in place.
            if key not in known:
                known[key] = from_message(one)
            yield known[key], [one]


def _write(message: Message) -> Iterable[BaseMessage]:
    return map(to_result, message.tool_results) if message.role == "tool" else [to_message(message)]
