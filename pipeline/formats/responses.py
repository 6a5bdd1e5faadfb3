"""OpenAI's Responses API, with the whole history in each request and none kept at the provider."""

from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from pipeline.formats.chat import output_format
from pipeline.formats.errors import WITHHELD, broken_off, reported, unnamed_call
from pipeline.formats.history import (
    IMAGES,
    NUDGE,
    Json,
    call_of,
    each_once,
    fingerprint,
    in_words,
    is_linked,
    kind_of,
    relabelled,
    result_text,
    under,
    url_of,
)
from pipeline.formats.schemas import parameters_of
from pipeline.values.failures import Blocked
from pipeline.values.frozen import EMPTY, as_text
from pipeline.values.messages import Media, Message, Opaque, Part, Text, Thought, ToolCall
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE, Usage

ENCRYPTED = "reasoning.encrypted_content"
_CUSTOM = "custom_tool_call"
# A reasoning item's lists of text. A thought has their text, and keeps only their lengths.
_SECTIONS = {"summary": "summary_text", "content": "reasoning_text"}
_GAP = "\n\n"

# Requests


def to_body(request: ModelRequest, server: str) -> Json:
    """A request's JSON, but for the model's name and streaming."""
    body: Json = {"store": False, **request.settings, "input": _input(request, server)}
    body["include"] = list(dict.fromkeys([*(body.get("include") or ()), ENCRYPTED]))
    if request.instructions:
        body["instructions"] = request.instructions
    tools = [
        {"type": "function", "name": tool.name, "description": tool.description}
        | {"parameters": parameters_of(tool), "strict": False}  # Strict ones have no defaults.
        for tool in request.tools
    ]
    if tools or request.provider_tools:
        body["tools"] = [*tools, *request.provider_tools]
    if request.output_schema is not None:
        wanted = {"type": "json_schema", **output_format(request.output_schema)}
        body["text"] = {**(body.get("text") or {}), "format": wanted}
    return body


def _input(request: ModelRequest, server: str) -> list[Json]:
    items = _converter(server)(relabelled(request, ".{1,64}", unique=True))
    custom = {item["call_id"] for item in items if item.get("type") == _CUSTOM}
    for index, item in enumerate(items if custom else ()):
        if item.get("type") == "function_call_output" and item["call_id"] in custom:
            items[index] = item | {"type": f"{_CUSTOM}_output"}
    if not items or items[-1].get("role") == "assistant":
        items.append({"role": "user", "content": NUDGE})
    return items


@cache
def _converter(server: str) -> Callable[[Sequence[Message]], list[Json]]:
    return each_once(partial(items_of, server=server))


def items_of(message: Message, server: str) -> Iterator[Json]:
    """One message, as a request's input."""
    if message.role == "model":
        yield from _output(message, server)
        return
    for result in message.tool_results:
        output = _content([result_text(result), *result.media], server)
        yield {"type": "function_call_output", "call_id": result.call_id, "output": output}
    if said := [part for part in message.parts if isinstance(part, str | Media) and part]:
        yield {"role": "user", "content": _content(said, server)}


def _content(parts: Sequence[str | Media], server: str) -> str | list[Json]:
    content = [_input_part(part, server) for part in parts]
    if all(part["type"] == "input_text" for part in content):
        return "".join([part["text"] for part in content])
    return content


def _input_part(part: str | Media, server: str) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": str(part)}
    kind, url = kind_of(part), url_of(part)
    if (kept := part.provider.get(server)) and kept.get("of") == fingerprint(part.uri or url):
        return dict(kept["part"])  # It may be a file's id, or have a `detail`.
    if url and kind in IMAGES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if url and kind == "application/pdf":
        inline = {"filename": part.name or "file.pdf", "file_data": url}
        return {"type": "input_file", **({"file_url": url} if is_linked(part) else inline)}
    return {"type": "input_text", "text": in_words(part)}


def _output(message: Message, server: str) -> list[Json]:
    """An item that has its id is refused without the reasoning that led to it, and vice versa."""
    items: list[Json] = []
    reasoned = False
    for part in message.parts:
        kept = dict(getattr(part, "provider", EMPTY).get(server, EMPTY))
        if isinstance(part, Thought):
            reasoning = _reasoning(part.text, kept)
            items += reasoning
            reasoned = bool(reasoning)
        elif isinstance(part, Opaque):
            items += [kept] if kept else []
        elif part:
            if not reasoned:
                kept.pop("id", None)
            if isinstance(part, ToolCall):
                items.append(_call(part, kept))
            elif isinstance(part, str | Media):
                items.append(_said(in_words(part) if isinstance(part, Media) else str(part), kept))
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items


def _reasoning(text: str, kept: Json) -> list[Json]:
    """The item, if it is unedited and the provider need not have stored it."""
    unedited = kept.pop("text_id", None) == fingerprint(text)
    if not (unedited and (kept.get("encrypted_content") or kept.get("content"))):
        return []
    start = 0
    for section, kind in _SECTIONS.items():
        pieces = []
        for length in kept.get(section, ()):
            pieces.append({"type": kind, "text": text[start : start + length]})
            start += length + len(_GAP)
        if pieces or section == "summary":
            kept[section] = pieces
    return [kept]


def _call(call: ToolCall, kept: Json) -> Json:
    item = kept | {"call_id": call.id, "name": call.name}
    if kept.get("type") == _CUSTOM:
        return item | {"input": as_text(call.args.get("input", ""))}
    return item | {"type": "function_call", "arguments": as_text(call.args)}


def _said(text: str, kept: Json) -> Json:
    cited = kept.pop("citations", ())
    if "id" not in kept:
        return kept | {"role": "assistant", "content": text}
    annotations = [
        note for entry in cited if entry["text"] == text for note in entry["annotations"]
    ]
    content = [{"type": "output_text", "text": text, "annotations": annotations}]
    return kept | {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


# Answers

_ENDS = {"response.completed", "response.incomplete", "response.failed"}


class Answer:
    """A response so far, from its events or whole. A misshapen event raises here."""

    def __init__(self, server: str) -> None:
        self.usage, self.model = NO_USAGE, ""
        self._server = server
        self._done: list[Json] = []
        self._final: Json | None = None

    def add(self, event: Json) -> str:
        """Take an event or a whole response in, and give its text."""
        kind = event.get("type")
        if kind == "response.output_text.delta":
            return str(event["delta"])
        if kind == "error":
            raise reported(None, event)
        if kind == "response.output_item.done":
            self._done.append(event["item"])
        response = event.get("response") or ({} if kind else event)
        self.model = str(response.get("model") or self.model)
        if counts := response.get("usage"):
            self.usage = _usage(counts)
        if kind is None or kind in _ENDS:
            self._final = response
        return ""

    def response(self, streamed: bool) -> ModelResponse:
        """All that was said. It raises a block, or a failure if the answer is not whole."""
        if self._final is None:
            raise broken_off()
        if self._final.get("error"):
            raise reported(None, self._final)
        status = self._final.get("status") or "completed"
        reason = (self._final.get("incomplete_details") or {}).get("reason")
        if reason == "content_filter":
            raise Blocked(WITHHELD, reason=reason)
        if status not in ("completed", "incomplete"):
            raise broken_off()
        finish = "length" if reason == "max_output_tokens" else reason or status
        items = self._final.get("output") or self._done
        reasoned = any(item["type"] == "reasoning" for item in items)
        parts: list[Part] = []
        for item in items:
            kept = {"id": item["id"]} if reasoned and item.get("id") else {}
            cut = item.get("status", status) != "completed" and status != "completed"
            parts += self.parts(item, kept, cut)
        finish = "stop" if finish == "completed" else finish
        return ModelResponse(Message("model", parts), self.usage, finish, model=self.model)

    def parts(self, item: Json, kept: Json, cut: bool = False) -> list[Part]:
        """One item of output. `kept` is its provider data, and `cut` says that it is unfinished."""
        match item["type"]:
            case "message":
                return self._text(item, kept)
            case "reasoning":
                return [self._thought(item)]
            case "function_call" | "custom_tool_call":
                return [self._tool_call(item, kept, cut)]
            case "image_generation_call" if item.get("result"):
                kind = item.get("output_format") or "png"
                return [Media(f"image/{kind}", b64decode(item["result"]))]
        return [Opaque({self._server: item})]

    def _text(self, item: Json, kept: Json) -> list[Part]:
        if any(part["type"] == "refusal" for part in item["content"]):
            raise Blocked(WITHHELD, reason="refusal")
        written = [part for part in item["content"] if part["type"] == "output_text"]
        text = "".join([part["text"] for part in written])
        # Citations point into a text by offset. With that text beside them, an edit drops them.
        cited = [
            {"text": part["text"], "annotations": part["annotations"]}
            for part in written
            if part.get("annotations")
        ]
        extras = {"phase": item.get("phase"), "citations": cited}
        kept |= {name: value for name, value in extras.items() if value}
        return [Text(text, {self._server: kept}) if kept else text] if text else []

    def _thought(self, item: Json) -> Thought:
        sections = {name: [part["text"] for part in item.get(name) or ()] for name in _SECTIONS}
        text = _GAP.join([piece for pieces in sections.values() for piece in pieces])
        kept = {name: value for name, value in item.items() if value and name != "status"}
        kept |= {name: list(map(len, pieces)) for name, pieces in sections.items() if pieces}
        return Thought(text, {self._server: kept | {"text_id": fingerprint(text)}})

    def _tool_call(self, item: Json, kept: Json, cut: bool) -> ToolCall:
        if not item.get("name"):
            raise unnamed_call()
        name, id = item["name"], item.get("call_id") or ""
        arguments: Any = item.get("arguments") or {}
        if item["type"] == _CUSTOM:  # It takes free text.
            kept["type"], arguments = _CUSTOM, {"input": item["input"]}
        if item.get("namespace"):
            kept["namespace"] = item["namespace"]
        if cut:
            return ToolCall(name, id=id, malformed=as_text(arguments))
        return call_of(name, arguments, id, under(self._server, kept))


def _usage(counts: Json) -> Usage:
    details = counts.get("input_tokens_details") or {}
    return Usage(
        int(counts.get("input_tokens") or 0),
        int(counts.get("output_tokens") or 0),
        int(details.get("cached_tokens") or 0),
        int(details.get("cache_write_tokens") or 0),
    )
