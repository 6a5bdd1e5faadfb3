"""Anthropic's Messages API. Signatures and its own tools' blocks are kept under a server's key."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from pipeline.formats.errors import WITHHELD, broken_off, unnamed_call
from pipeline.formats.history import (
    IMAGES,
    NUDGE,
    Json,
    base64_of,
    call_of,
    each_once,
    fingerprint,
    in_words,
    is_linked,
    kind_of,
    relabelled,
    under,
)
from pipeline.formats.schemas import Schema, as_object, parameters_of, strict
from pipeline.values.failures import Blocked, ModelError
from pipeline.values.frozen import EMPTY, as_text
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
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE, Usage

# Requests

MAX_TOKENS = 16_384  # The API insists on a cap.
_CACHE = {"type": "ephemeral"}
_CACHEABLE = 2000  # Characters. No model caches a shorter prefix.
_NUDGE = {"role": "user", "content": [{"type": "text", "text": NUDGE}]}
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def to_body(request: ModelRequest, server: str) -> Json:
    """A request's JSON, but for the model's name and streaming."""
    body: Json = {"cache_control": _CACHE, **request.settings}
    body["messages"] = _messages(request, server)
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": parameters_of(tool)}
        for tool in request.tools
    ]
    if tools or request.provider_tools:
        body["tools"] = [*request.provider_tools, *tools]
    if request.instructions.strip():
        body["system"] = request.instructions
    # That setting caches the conversation. This lets conversations share what comes before it.
    if body["cache_control"] and len(request.instructions + as_text(tools)) > _CACHEABLE:
        mark = {"cache_control": body["cache_control"]}
        if request.instructions.strip():
            body["system"] = [{"type": "text", "text": request.instructions, **mark}]
        elif tools:
            tools[-1] |= mark
    if request.output_schema is not None:
        wanted = {"type": "json_schema", "schema": output_schema(request.output_schema)}
        body["output_config"] = {**(body.get("output_config") or {}), "format": wanted}
    if isinstance(body.get("tool_choice"), str):  # As OpenAI writes it.
        body["tool_choice"] = {"type": _CHOICES.get(body["tool_choice"], body["tool_choice"])}
    budget = 0
    match body.get("thinking"):
        case {"type": "enabled"} if _began_without_thinking(body["messages"]):
            del body["thinking"]
        case {"budget_tokens": int(budget)}:
            pass
    body["max_tokens"] = body.get("max_tokens") or MAX_TOKENS + budget
    return {name: value for name, value in body.items() if value is not None}


def output_schema(schema: Schema) -> Json | None:
    """An output schema as Claude takes it, or `None` if it has no such form."""
    return strict(as_object(schema), (), all_required=False)


def _began_without_thinking(messages: Sequence[Json]) -> bool:
    """Whether a turn is under way whose first step has no thinking. None may follow in it."""
    first = None
    for message in reversed(messages):
        kind = message["content"][0]["type"]
        if message["role"] == "assistant":
            first = kind
        elif kind != "tool_result":
            break
    return first not in (None, "thinking", "redacted_thinking")


def _messages(request: ModelRequest, server: str) -> list[Json]:
    """The history, in which the user speaks first and last, and nobody twice running."""
    each = _converter(server)(relabelled(request, "[A-Za-z0-9_-]{1,128}", unique=True))
    messages: list[Json] = [
        {"role": role, "content": [block for message in run for block in message["content"]]}
        for role, run in groupby(each, itemgetter("role"))
    ]
    before = [_NUDGE] if not messages or messages[0]["role"] == "assistant" else []
    after = [_NUDGE] if messages and messages[-1]["role"] == "assistant" else []
    return [*before, *messages, *after]


@cache
def _converter(server: str) -> Callable[[Sequence[Message]], list[Json]]:
    return each_once(partial(to_message, server=server))


def to_message(message: Message, server: str) -> Iterator[Json]:
    """The message, unless nothing in it is for this server."""
    role = "assistant" if message.role == "model" else "user"
    parts = [
        in_words(part) if isinstance(part, Media) and role == "assistant" else part
        for part in sorted(message.parts, key=lambda part: not isinstance(part, ToolResult))
    ]
    blocks = [block for part in parts if (block := _block(part, server))]
    while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
        blocks.pop()  # A message may not end in one.
    if blocks:
        yield {"role": role, "content": blocks}


def _block(part: Part, server: str) -> Json | None:
    kept = dict(getattr(part, "provider", EMPTY).get(server, EMPTY))
    match part:
        case str() if part.strip():
            return kept | {"type": "text", "text": str(part)}
        case Thought(text) if kept.pop("text_id", None) == fingerprint(text):  # It is unedited.
            return kept | {"thinking": text} if kept["type"] == "thinking" else kept
        case Media():
            return _attachment(part)
        case ToolCall(name, args, id):
            return kept | {"type": "tool_use", "id": id, "name": name, "input": args}
        case ToolResult():
            content: Any = part.text if part.text.strip() else "(no output)"
            if part.media:
                content = [{"type": "text", "text": content}, *map(_attachment, part.media)]
            fields = {"tool_use_id": part.call_id, "content": content, "is_error": part.is_error}
            return {"type": "tool_result", **fields}
        case Opaque():
            return kept
    return None


def _attachment(media: Media) -> Json:
    kind = kind_of(media)
    block = "image" if kind in IMAGES else "document" if kind == "application/pdf" else None
    if block and is_linked(media):
        return {"type": block, "source": {"type": "url", "url": media.uri}}
    if block and (data := base64_of(media)):
        return {"type": block, "source": {"type": "base64", "media_type": kind, "data": data}}
    text = in_words(media)
    return {"type": "text", "text": text if text.strip() else "(an empty file)"}


# Answers

_FINISHES = {
    **dict.fromkeys(["", "end_turn", "tool_use", "stop_sequence"], "stop"),
    **dict.fromkeys(["max_tokens", "model_context_window_exceeded"], "length"),
}


class Answer:
    """A message so far, from its events or whole. A misshapen event raises here."""

    def __init__(self, server: str) -> None:
        self.usage, self.model = NO_USAGE, ""
        self._server, self._finish = server, ""
        self._counts: Json = {}
        self._blocks: dict[int, Json] = {}
        self._deltas: defaultdict[int, defaultdict[str, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def add(self, event: Json) -> str:
        """Take an event or a whole message in, and give its text."""
        match event.get("type", "message"):
            case "message" | "message_start":
                message = event.get("message", event)
                self._note(message, message.get("usage"))
                self._blocks = dict(enumerate(message.get("content") or ()))
            case "message_delta":
                self._note(event["delta"], event.get("usage"))
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                return str(block["text"]) if block["type"] == "text" else ""
            case "content_block_delta":
                for field, piece in event["delta"].items():
                    self._deltas[event["index"]][field].append(piece)
                return str(event["delta"].get("text", ""))
        return ""

    def _note(self, fields: Json, counts: Json | None) -> None:
        self._finish = str(fields.get("stop_reason") or self._finish)
        self.model = str(fields.get("model") or self.model)
        # A later count replaces an earlier one.
        self._counts |= {name: count for name, count in (counts or {}).items() if count is not None}
        fresh, output, read, written = (
            int(self._counts.get(f"{name}_tokens", 0))
            for name in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        self.usage = Usage(fresh + read + written, output, read, written)

    def response(self, streamed: bool) -> ModelResponse:
        """All that was said. It raises a block, or a failure if the answer is not whole."""
        if self._finish == "refusal":
            raise Blocked(WITHHELD, reason=self._finish)
        if self._finish == "schema_enforcement_failed":
            raise ModelError(f"Claude stopped with {self._finish}.", retryable=True)
        if streamed and not self._finish:
            raise broken_off()
        finish = _FINISHES.get(self._finish, self._finish)
        blocks = [_whole(block, self._deltas[index]) for index, block in self._blocks.items()]
        if finish == "length" and blocks and blocks[-1]["type"] == "tool_use":
            blocks[-1]["cut"] = True
        parts = [part for block in blocks if (part := self._part(block))]
        return ModelResponse(Message("model", parts), self.usage, finish, model=self.model)

    def _part(self, block: Json) -> Part:
        rest = {name: value for name, value in block.items() if value not in (None, [])}
        match block["type"]:
            case "text":
                del rest["type"], rest["text"]
                return Text(block["text"], under(self._server, rest)) if rest else block["text"]
            case "thinking" | "redacted_thinking":
                text = rest.pop("thinking", "")
                return Thought(text, {self._server: rest | {"text_id": fingerprint(text)}})
            case "tool_use":
                return self._call(rest)
        return Opaque({self._server: block})

    def _call(self, block: Json) -> ToolCall:
        del block["type"]
        name, id, arguments = block.pop("name", ""), block.pop("id", ""), block.pop("input", {})
        if not name:
            raise unnamed_call()
        if block.pop("cut", False):  # Its input may parse, and yet lack arguments.
            return ToolCall(name, id=id, malformed=as_text(arguments))
        if block.get("caller") == {"type": "direct"}:
            del block["caller"]
        return call_of(name, arguments, id, under(self._server, block))


def _whole(start: Json, deltas: Mapping[str, list[Any]]) -> Json:
    block = dict(start)
    for field in deltas.keys() & {"text", "thinking", "signature", "content"}:
        block[field] = (block.get(field) or "") + "".join(filter(None, deltas[field]))
    if "citation" in deltas:
        block["citations"] = [*(block.get("citations") or ()), *deltas["citation"]]
    if written := "".join(deltas.get("partial_json", ())):
        block["input"] = written
        with suppress(ValueError, RecursionError):
            block["input"] = json.loads(written, strict=False)
    return block
