"""The SDK's items, which are those of the Responses API, as our messages and back."""

import mimetypes
from ast import literal_eval
from base64 import b64decode
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from agents.models.fake_id import FAKE_RESPONSES_ID
from attrs import evolve
from openai.types.responses import ResponseOutputItem
from pydantic import BaseModel, TypeAdapter

from pipeline import HookError, Media, Message, Opaque, Part, ToolResult, freeze, thaw
from pipeline.formats import responses
from pipeline.formats.history import Json, fingerprint, under, url_of
from pipeline.hosts.translation import Originals, without_refusals

SERVER = "openai-agents"
_RESULTS = ("function_call_output", "custom_tool_call_output")
_REFUSAL = "hookstack_refusal"
_OUTPUT: TypeAdapter[Any] = TypeAdapter(ResponseOutputItem)


def dumped(item: Any) -> Json:
    """An item as JSON."""
    if isinstance(item, BaseModel):
        return item.model_dump(mode="json", exclude_unset=True, warnings=False)
    return item  # type: ignore[no-any-return]


class Reader(responses.Answer):
    """It also keeps what the SDK adds to an item, such as another provider's signatures."""

    def __init__(self) -> None:
        super().__init__(SERVER)

    def parts(self, item: Json, kept: Json, cut: bool = False) -> list[Part]:
        """One item. Anything that is not text, a thought or a call goes back as it came."""
        is_custom = item["type"] == "custom_tool_call" and "input" in item
        if not is_custom and item["type"] not in ("message", "reasoning", "function_call"):
            return [Opaque({SERVER: item})]
        extras = {name: item[name] for name in ("provider_data", "caller") if item.get(name)}
        return super().parts(item, kept | extras, cut)


class History:
    """A model call's input. `messages` leaves out what was refused.

    `failed` are the ids of calls whose results are errors. `values` saves reading a result twice.
    """

    def __init__(
        self, given: str | Sequence[Any], failed: Collection[str], values: dict[str, Any]
    ) -> None:
        self._failed, self._values = failed, values
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self._originals: Originals[Any] = Originals()
        self._names: dict[str, str] = {}
        self._results: dict[str, Json] = {}
        for (role, _), group in groupby(items, _speaker):
            sources = list(group)
            self._originals.add(self._message(role, list(map(dumped, sources))), sources)
        self.messages = without_refusals(self._originals.messages, _forgettable)
        self.is_whole = len(self.messages) == len(self._originals.messages)

    def _message(self, role: str, items: list[Json]) -> Message:
        if role == "tool":
            return Message("tool", map(self._result, items))
        if role == "user":
            return Message("user", content_parts(items[0].get("content")))
        if role == "refusal":
            return Message("model", (), provider=items[0]["provider_data"])
        if role != "model":  # The program's words, for which no layer should blame the user.
            parts = content_parts(items[0].get("content"))
            return Message("model", parts, provider=under(SERVER, {"role": role}))
        message = Message("model", [part for item in items for part in _said(item)])
        self._names |= {call.id: call.name for call in message.tool_calls}
        return message

    def _result(self, item: Json) -> ToolResult:
        id = item.get("call_id") or ""
        self._results[id] = item
        about: Json = {
            "name": self._names.get(id, ""),
            "call_id": id,
            "is_error": id in self._failed,
        }
        output = item.get("output")
        if not (isinstance(output, str) and output.startswith(("{", "["))):
            return result_of(output, **about)
        if output not in self._values:
            self._values[output] = _data(output)
        return ToolResult(self._values[output], **about)

    def written(self, messages: Iterable[Message]) -> list[Any]:
        """The input for these messages, with the SDK's own items for those that are unedited."""
        return self._originals.written(messages, self._write)

    def _write(self, message: Message) -> Iterator[Json]:
        role = message.provider.get(SERVER, {}).get("role")
        for item in responses.items_of(Message("user", message.parts) if role else message, SERVER):
            if role:
                yield item | {"role": role}
            elif item.get("type") in _RESULTS and item["call_id"] in self._results:
                source = self._results[item["call_id"]]
                yield {k: v for k, v in source.items() if k != "id"} | {"output": item["output"]}
            else:
                yield thaw(item)


def _data(text: str) -> Any:
    """The SDK keeps a dict or a list as its `str`. Layers see the data, if that loses nothing."""
    if "\\/" in text:  # It is JSON, and Python would warn of that escape.
        return text
    with suppress(Exception):  # The parser has many ways to say that it is only text.
        value = freeze(literal_eval(text))
        if str(thaw(value)) == text:
            return value
    return text


def _speaker(given: Any) -> tuple[str, int]:
    """Items in a row for which this is the same make one message."""
    item = dumped(given)
    if _REFUSAL in (item.get("provider_data") or ()):
        return "refusal", id(given)
    if item.get("role") in ("user", "system", "developer"):
        return item["role"], id(given)
    return "tool" if item.get("type") in _RESULTS else "model", 0


def _forgettable(message: Message) -> bool | None:
    return message.provider.get(_REFUSAL)


def _said(item: Json) -> list[Part]:
    with suppress(KeyError, TypeError, HookError):
        return Reader().parts(item, {"id": item["id"]} if item.get("id") else {})
    if item.get("role") == "assistant":  # As a program writes one, or the provider's refusal.
        return content_parts(item.get("content"))
    return [Opaque({SERVER: item})]


def content_parts(content: Any) -> list[Part]:
    """The text and media of a message or a result."""
    if not isinstance(content, list | tuple):
        return [str(content)] if content else []
    return [_content_part(dumped(part)) for part in content]


def _content_part(part: Json) -> Part:
    if isinstance(text := part.get("text", part.get("refusal")), str):
        return text
    media = _media(part)
    kept = {"of": fingerprint(media.uri or url_of(media)), "part": part}
    return evolve(media, provider=under(SERVER, kept))


def _media(part: Json) -> Media:
    name = part.get("filename") or ""
    where = str(part.get("image_url") or part.get("file_url") or part.get("file_data") or "")
    head, _, data = where.partition(";base64,")
    with suppress(ValueError):
        if head.startswith("data:") and data:
            return Media(head.removeprefix("data:"), b64decode(data), name=name)
    usual = "image/png" if part.get("type") == "input_image" else "application/octet-stream"
    kind = mimetypes.guess_type(name or where)[0] or usual
    return Media(kind, uri=where or part.get("file_id") or fingerprint(str(part)), name=name)


def result_of(output: Any, **fields: Any) -> ToolResult:
    """The result that the `output` of a call stands for."""
    parts = content_parts(output)
    text = "\n".join(part for part in parts if isinstance(part, str))
    return ToolResult(text, media=[part for part in parts if isinstance(part, Media)], **fields)


def output_of(message: Message, native: Sequence[Any] = ()) -> list[Any]:
    """A response's items. Those of `native` stand for any that are still the same."""
    known, output = list(map(dumped, native)), []
    for item in map(thaw, responses.items_of(message, SERVER)):
        if item in known:
            output.append(native[known.index(item)])
            continue
        if isinstance(item.get("content"), str):
            item |= _message({"type": "output_text", "text": item["content"], "annotations": []})
        output.append(_OUTPUT.validate_python({"id": FAKE_RESPONSES_ID} | item))
    return output


def refusal_of(text: str, *, forgettable: bool, structured: bool) -> Any:
    """The item for a block. In place of structured output, the SDK raises `ModelRefusalError`."""
    said = {"type": "output_text", "text": text, "annotations": []}
    item = _message({"type": "refusal", "refusal": text} if structured else said)
    marks = {"id": FAKE_RESPONSES_ID, "provider_data": {_REFUSAL: forgettable}}
    return _OUTPUT.validate_python(item | marks)


def _message(content: Json) -> Json:
    return {"type": "message", "role": "assistant", "status": "completed", "content": [content]}
