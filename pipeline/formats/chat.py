"""Chat completions, which chat templates read too.

What only one server understands is kept in a `provider` under that server's key, and goes back to
it alone.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from attrs import Factory, define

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
    kind_of,
    relabelled,
    result_text,
    under,
    url_of,
)
from pipeline.formats.schemas import Schema, as_object, parameters_of, strict
from pipeline.values.failures import Blocked
from pipeline.values.frozen import EMPTY, as_text
from pipeline.values.messages import Media, Message, Part, Thought, ToolCall
from pipeline.values.payloads import ModelRequest, ModelResponse, Tool
from pipeline.values.usage import NO_USAGE, Usage

# Requests

_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
_ENFORCED = {
    *("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems"),
}


def to_body(request: ModelRequest, server: str) -> Json:
    """A request's JSON, but for the model's name and streaming."""
    body: Json = {}
    if tools := [*map(declaration, request.tools), *request.provider_tools]:
        body["tools"] = tools
    if request.output_schema is not None:
        schema = output_format(request.output_schema)
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {**body, **request.settings, "messages": to_messages(request, server)}


def output_format(schema: Schema) -> Json:
    """An output schema as both of OpenAI's APIs take it: strict, if it can be."""
    rooted = as_object(schema)
    closed = strict(rooted, _ENFORCED, all_required=True)
    return {"name": "output", "schema": closed or rooted, "strict": closed is not None}


def declaration(tool: Tool) -> Json:
    """What a model is told of a tool."""
    schema = parameters_of(tool)
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


def to_messages(request: ModelRequest, server: str = "") -> list[Json]:
    """The instructions and the chat, with something to answer at its end.

    With no `server` they are for a template, which takes content as text and arguments as objects.
    """
    chat = _converter(server)(relabelled(request, ".{1,40}"))
    if not chat or chat[-1]["role"] == "assistant":
        chat.append({"role": "user", "content": NUDGE})
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    return system + chat


@cache
def _converter(server: str) -> Callable[[Sequence[Message]], list[Json]]:
    return each_once(partial(_to_chat, server=server))


def _to_chat(message: Message, server: str) -> Iterator[Json]:
    said: list[str | Media] = []
    for result in message.tool_results:
        yield {"role": "tool", "tool_call_id": result.call_id, "content": result_text(result)}
        if result.media:  # A tool's message can hold only text.
            said += [f"Attached to the result of the call {result.call_id}:", *result.media]
    said += [part for part in message.parts if isinstance(part, str | Media) and part]
    content = [_content(part, bool(server) and message.role != "model") for part in said]
    text = "".join([part.get("text", "") for part in content])
    if message.role == "model":
        if text or message.tool_calls:
            yield _assistant(message, text, server)
    elif content:
        is_text = all(part["type"] == "text" for part in content)
        yield {"role": "user", "content": text if is_text else content}


def _assistant(message: Message, text: str, server: str) -> Json:
    chat = {"role": "assistant", "content": text, **message.provider.get(server, EMPTY)}
    if message.tool_calls:
        chat["tool_calls"] = [_call(call, server) for call in message.tool_calls]
    for part in message.parts:
        if isinstance(part, Thought) and (kept := part.provider.get(server)):
            if "field" in kept and message.tool_calls:  # Some servers need what led to a call.
                chat[kept["field"]] = part.text
            if kept.get("text_id") == fingerprint(part.text):  # Its details sign this text.
                chat["reasoning_details"] = kept["reasoning_details"]
    if "reasoning_details" in chat:  # A stored session may hold them in fragments.
        chat["reasoning_details"] = _merged(chat["reasoning_details"])
    return chat


def _call(call: ToolCall, server: str) -> Json:
    # A malformed call goes back with no arguments, as servers parse those in the history.
    function = {"name": call.name, "arguments": as_text(call.args) if server else call.args}
    kept = call.provider.get(server, EMPTY)
    return {"id": call.id, "type": "function", "function": function, **kept}


def _content(part: str | Media, shows_media: bool) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": str(part)}
    kind, url = kind_of(part), url_of(part) if shows_media else ""
    if url and kind in IMAGES:
        return {"type": "image_url", "image_url": {"url": url}}
    if url.startswith("data:") and kind in _AUDIO:
        sound = {"data": base64_of(part), "format": _AUDIO[kind]}
        return {"type": "input_audio", "input_audio": sound}
    if url.startswith("data:") and kind == "application/pdf":
        return {"type": "file", "file": {"filename": part.name or "file.pdf", "file_data": url}}
    return {"type": "text", "text": in_words(part)}


# Answers

_REASONING = ("reasoning_content", "reasoning")
_FINISHES = {
    **dict.fromkeys(["", "tool_calls", "function_call", "eos", "eos_token"], "stop"),
    **dict.fromkeys(["stop", "end_turn", "stop_sequence", "tool_use"], "stop"),
    **dict.fromkeys(["length", "model_length", "max_tokens"], "length"),
}
_BROKEN = {"error", "abort", "insufficient_system_resource", "network_error"}
_OPENING = re.compile(r"\s*<(think|thought)>")


@define
class _Call:
    id: str
    name: str = ""
    arguments: list[Any] = Factory(list)
    kept: Json = Factory(dict)


class _Content:
    """Parts an answer from the thought that a model may write before it, between tags."""

    def __init__(self) -> None:
        self.thought: list[str] = []
        self.text: list[str] = []
        self._held, self._closing = "", ""

    def add(self, piece: str) -> str:
        """Take a piece in, and give what is now known to be the answer's."""
        if not self.text:
            piece = self._begin(self._held + piece)
        if piece:
            self.text.append(piece)
        return piece

    def _begin(self, text: str) -> str:
        self._held = ""
        if not (self._closing or self.thought):
            if opening := _OPENING.match(text):
                self._closing, text = f"</{opening[1]}>", text[opening.end() :]
            elif any(tag.startswith(text.lstrip()) for tag in ("<think>", "<thought>")):
                self._held = text
                return ""
            else:
                return text
        if self._closing:
            thought, closed, text = text.partition(self._closing)
            if closed:
                self._closing = ""
            else:  # The closing tag may have begun.
                thought, self._held = thought[: -len(self._closing)], thought[-len(self._closing) :]
            self.thought.append(thought)
        return text.lstrip()

    def close(self) -> None:
        """There is no more."""
        (self.thought if self._closing else self.text).append(self._held)
        self._held = ""


class Answer:
    """The first choice so far. A whole completion is read as a stream of one chunk.

    Nothing has checked the chunks, so a misshapen one raises here.
    """

    def __init__(self, server: str) -> None:
        self.usage, self.model = NO_USAGE, ""
        self._server, self._finish, self._closed, self._refused = server, "", False, False
        self._content = _Content()
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._kept: Json = {}
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}

    def add(self, chunk: Json) -> str:
        """Take a chunk in, and give its text."""
        choices = chunk.get("choices") or ()
        choice: Json = next((choice for choice in choices if not choice.get("index")), {})
        delta = choice.get("delta") or choice.get("message") or {}
        self._finish = str(choice.get("finish_reason") or self._finish)
        self.model = str(chunk.get("model") or self.model)
        if counts := chunk.get("usage"):
            self.usage = _usage(counts)
        # Some servers give no finish reason, and show that they are done only by counting up.
        self._closed = bool(counts) and not (delta.get("content") or delta.get("tool_calls"))
        self._refused |= bool(delta.get("refusal"))
        for field in _REASONING:
            if reasoning := delta.get(field):
                self._reasoning.setdefault(field, []).append(_text(reasoning))
        if extra := delta.get("extra_content"):
            self._kept["extra_content"] = extra
        self._details += delta.get("reasoning_details") or ()
        for fragment in delta.get("tool_calls") or ():
            self._add_call(fragment, whole="delta" not in choice)
        content = delta.get("content") or ""
        if isinstance(content, list):
            self._content.thought += [_text(part.get("thinking", "")) for part in content]
        text = self._content.add(_text(content))
        return "" if self._finish == "content_filter" else text

    def _add_call(self, fragment: Json, whole: bool) -> None:
        index, id = fragment.get("index"), fragment.get("id")
        function = fragment.get("function") or {}
        call, name = self._by_index.get(index), function.get("name")
        # Some servers give every call the same index, or none.
        if call is None or whole or (name and (id != call.id if id else index is None)):
            call = self._by_index[index] = _Call(str(id or ""))
            self._calls.append(call)
        call.name = str(name or call.name)
        call.arguments += filter(None, [function.get("arguments")])
        if extra := fragment.get("extra_content"):
            call.kept["extra_content"] = extra

    def response(self, streamed: bool) -> ModelResponse:
        """All that was said. It raises a block, or a failure if the answer is not whole."""
        if self._refused or self._finish == "content_filter":
            raise Blocked(WITHHELD, reason="refusal" if self._refused else self._finish)
        if self._finish in _BROKEN or (streamed and not (self._finish or self._closed)):
            raise broken_off()
        self._content.close()
        finish = _FINISHES.get(self._finish.lower(), self._finish)
        parts: list[Part] = [*filter(None, [self._thought(), "".join(self._content.text)])]
        parts += [self._tool_call(call, cut=finish == "length") for call in self._calls]
        message = Message("model", parts, provider=under(self._server, self._kept))
        return ModelResponse(message, self.usage, finish, model=self.model)

    def _thought(self) -> Thought | None:
        """The details repeat the reasoning, so they ride on it, and an edit of it drops them."""
        details = _merged(self._details)
        kept: Json = {"reasoning_details": details} if details else {}
        if field := next(filter(self._reasoning.get, _REASONING), None):
            kept["field"], text = field, "".join(self._reasoning[field])
        else:
            written = [detail.get("text") or detail.get("summary") or "" for detail in details]
            text = "".join(written) or "".join(self._content.thought).strip()
        kept |= {"text_id": fingerprint(text)} if details else {}
        return Thought(text, under(self._server, kept)) if text or kept else None

    def _tool_call(self, call: _Call, cut: bool) -> ToolCall:
        if not call.name:
            raise unnamed_call()
        match call.arguments:
            case []:  # Cut off here, a call would run with its defaults.
                arguments: Any = "" if cut else {}
            case [arguments]:
                pass
            case pieces:
                arguments = "".join(pieces)
        return call_of(call.name, arguments, call.id, under(self._server, call.kept))


def _merged(fragments: Sequence[Json]) -> list[Json]:
    """`reasoning_details` with each block whole, as a signature is for all of a block's text."""
    blocks: list[list[Json]] = []
    for fragment in fragments:
        if blocks and _continues(blocks[-1][-1], fragment):
            blocks[-1].append(fragment)
        else:
            blocks.append([fragment])
    merged = []
    for block in blocks:
        whole = dict(block[0])
        for fragment in block[1:]:
            whole |= {key: value for key, value in fragment.items() if value not in (None, "")}
        for key in whole.keys() & {"text", "summary"} if block[1:] else ():
            whole[key] = "".join([fragment.get(key) or "" for fragment in block])
        merged.append(whole)
    return merged


def _continues(last: Json, fragment: Json) -> bool:
    if last.get("type") not in ("reasoning.text", "reasoning.summary") or last.get("signature"):
        return False
    return all(
        None in (last.get(key), fragment.get(key)) or last[key] == fragment[key]
        for key in ("type", "index", "id")
    )


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join([part["text"] for part in content if part["type"] == "text"])


def _usage(counts: Json) -> Usage:
    prompt = int(counts.get("prompt_tokens") or 0)
    # Some servers count thinking in the total alone.
    output = max(
        int(counts.get("completion_tokens") or 0), (counts.get("total_tokens") or 0) - prompt
    )
    details = counts.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or counts.get("prompt_cache_hit_tokens")
    return Usage(prompt, output, int(cached or 0), int(details.get("cache_write_tokens") or 0))
