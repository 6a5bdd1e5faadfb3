"""Pydantic AI's messages and results in our form, and the way back for those that were edited."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

from attrs import evolve
from pydantic import TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_core import to_jsonable_python

from pipeline import Media, Message, Opaque, Part, Text, Thought, ToolCall, ToolResult, freeze, thaw
from pipeline.hosts.translation import restored, without_refusals
from pipeline.values.frozen import EMPTY
from pipeline.values.ids import new_id

OURS = "hookstack"  # In the `metadata` of its messages.
THEIRS = "pydantic_ai"  # In the `provider` data of ours.
_RELAYED = {OURS: {"summary": True}}  # It has the user's role, but the user did not write it.
_EXTRAS = ("id", "signature", "provider_name", "provider_details", "citations", "tool_kind")
_URLS: dict[str, Any] = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl}


def same(one: Message, other: Message | None) -> bool:
    """Whether they are equal, even in the provider data of their text."""
    if one is other or other is None or one != other:
        return one is other
    return all(
        _data(mine) == _data(theirs) for mine, theirs in zip(one.parts, other.parts, strict=True)
    )


def _data(part: Part) -> Mapping[str, Any]:
    return getattr(part, "provider", EMPTY)


def as_json(value: Any) -> Any:
    """Frozen JSON for anything at all."""
    return freeze(to_jsonable_python(value, bytes_mode="base64", serialize_unknown=True))


def noted(message: ai.ModelMessage, **notes: Any) -> dict[str, Any]:
    """The message's metadata with these notes of ours."""
    metadata = message.metadata or {}
    return {**metadata, OURS: {**metadata.get(OURS, {}), **notes}}


# Media


def _media(item: Any) -> Media | None:
    if isinstance(item, ai.BinaryContent):
        return Media(item.media_type, item.data)
    if isinstance(item, ai.FileUrl):
        with suppress(ValueError):  # The URL does not say.
            return Media(item.media_type, uri=item.url)
        return Media("application/octet-stream", uri=item.url)
    if isinstance(item, ai.UploadedFile):
        return Media(item.media_type, uri=item.file_id)
    return item if isinstance(item, Media) else None


def _file(media: Media, originals: Iterable[Any] = ()) -> Any:
    for original in originals:
        if not isinstance(original, Media) and _media(original) == media:
            return original
    if media.uri:
        kind = _URLS.get(media.mime_type.partition("/")[0], ai.DocumentUrl)
        return kind(media.uri, media_type=media.mime_type)
    return ai.BinaryContent.narrow_type(ai.BinaryContent(media.data, media_type=media.mime_type))


# Tool results


def split(value: Any) -> tuple[Any, list[Any]]:
    """A tool's value with a label in place of each image or file, and those."""
    files: list[Any] = []

    def without(item: Any, depth: int) -> Any:
        if media := _media(item):
            files.append(item)
            return f"[Attachment {len(files)}: {media.name or media.mime_type}]"
        if depth and type(item) in (list, tuple):
            return [without(inner, depth - 1) for inner in item]
        if depth and type(item) is dict:
            return {key: without(inner, depth - 1) for key, inner in item.items()}
        return item

    plain = without(value, 4)
    return plain if files else value, files


def read_result(value: Any, **fields: Any) -> ToolResult:
    """What a tool returned."""
    plain, files = split(value)
    media = [medium for file in files if (medium := _media(file))]
    try:
        return ToolResult(plain, media=media, **fields)
    except TypeError:  # Pydantic AI lets a live object through.
        return ToolResult(as_json(plain), media=media, **fields)


def written_result(result: ToolResult, original: Any = None) -> tuple[Any, list[Any]]:
    """An edited value, with the tool's own objects wherever they were left alone, and its files."""
    plain, files = split(original)
    value = restored(result.value, read_result(original).value, plain)
    return value, [_file(media, files) for media in result.media]


def with_files(value: Any, files: list[Any]) -> Any:
    """The content of a tool's return."""
    return [value, *files] if files else value


def read_return(part: ai.ToolReturnPart) -> ToolResult:
    """A result in a history."""
    content, files = part.content, part.files
    if files and isinstance(content, list) and len(content) == len(files) + 1:
        content = next(item for item in content if not _media(item))  # As `with_files` left it.
        result = read_result(content)
        result = evolve(result, media=[*result.media, *filter(None, map(_media, files))])
    else:
        result = read_result(content)
    failed = part.outcome != "success"
    return evolve(result, name=part.tool_name, call_id=part.tool_call_id, is_error=failed)


def written_return(result: ToolResult, original: ai.ToolReturnPart | None) -> ai.ToolReturnPart:
    """A result for a history."""
    if original and read_return(original) == result:
        return original
    files = split(original and original.content)[1]
    content = with_files(thaw(result.value), [_file(media, files) for media in result.media])
    outcome: Any = "failed" if result.is_error else "success"
    if original is None:
        return ai.ToolReturnPart(result.name, content, result.call_id, outcome=outcome)
    if result.is_error == (original.outcome != "success"):
        outcome = original.outcome
    return replace(original, content=content, outcome=outcome)


# Responses


def last_response(messages: Sequence[ai.ModelMessage]) -> ai.ModelResponse | None:
    """The only one whose calls can still be open."""
    return next((one for one in reversed(messages) if isinstance(one, ai.ModelResponse)), None)


def read_call(part: ai.ToolCallPart) -> ToolCall:
    """A model's call, without its provider's data."""
    with suppress(ValueError, RecursionError):
        args = json.loads(part.args or "{}") if isinstance(part.args, str) else part.args or {}
        if isinstance(args, dict):
            return ToolCall(part.tool_name, read_result(args).value, part.tool_call_id)
    return ToolCall(part.tool_name, id=part.tool_call_id, malformed=str(part.args))


@cache
def _parts() -> TypeAdapter[Any]:
    return TypeAdapter(ai.ModelResponsePart)


def _read_part(part: Any) -> Part:
    extras = {name: value for name in _EXTRAS if (value := getattr(part, name, None))}
    provider = {THEIRS: as_json(extras)} if extras else EMPTY
    if isinstance(part, ai.TextPart):
        return Text(part.content, provider) if extras else str(part.content)
    if isinstance(part, ai.ThinkingPart):
        return Thought(part.content, provider)
    if isinstance(part, ai.ToolCallPart):
        return evolve(read_call(part), provider=provider) if extras else read_call(part)
    if isinstance(part, ai.FilePart):
        return Media(part.content.media_type, part.content.data, provider=provider)
    return Opaque({THEIRS: as_json(part)})


def _written_part(part: Part) -> Any:
    extras = thaw(_data(part).get(THEIRS, EMPTY))
    if isinstance(part, str):
        fields = {"part_kind": "text", "content": str(part)}
    elif isinstance(part, Thought):
        fields = {"part_kind": "thinking", "content": part.text}
    elif isinstance(part, ToolCall):
        args: Any = thaw(part.args) if part.malformed is None else part.malformed
        fields = {"part_kind": "tool-call", "tool_name": part.name, "args": args}
        fields["tool_call_id"] = part.id or f"call_{new_id()}"
    elif isinstance(part, Media):
        return ai.FilePart(_file(part), **extras)
    elif extras:
        return _parts().validate_json(json.dumps(extras))
    else:
        return None  # It is another provider's.
    return _parts().validate_python(extras | fields)


def read_response(response: ai.ModelResponse) -> Message:
    """A model's message."""
    return Message("model", map(_read_part, response.parts))


def written_response(message: Message, original: ai.ModelResponse | None) -> ai.ModelResponse:
    """An edited message. What could repeat the old text, or have a server do so, is dropped."""
    known = [(_read_part(part), part) for part in original.parts] if original else []

    def written(part: Part) -> Any:
        for seen, native in known:
            if seen == part and _data(seen) == _data(part):
                return native
        made = _written_part(part)
        if known and isinstance(made, ai.TextPart):  # All the rest points into the old text.
            details = (made.provider_details or {}).items()
            labels = {key: value for key, value in details if key.endswith(("signature", "phase"))}
            made.citations, made.provider_details = None, labels or None
        return made

    parts = [made for part in message.parts if (made := written(part))]
    if original is None:
        return ai.ModelResponse(parts)
    if original.state == "suspended":  # The provider needs these to go on with it.
        return replace(original, parts=parts)
    return replace(original, parts=parts, provider_details=None, provider_response_id=None)


# Requests


def _items(content: Any) -> Sequence[Any]:
    return [content] if isinstance(content, str) else content


def _read_item(item: Any) -> Part:
    if isinstance(item, str | ai.TextContent):
        return str(getattr(item, "content", item))
    return _media(item) or Opaque({THEIRS: as_json(item)})


def prompt_parts(content: Any) -> list[Part]:
    """A user's prompt."""
    return [_read_item(item) for item in _items(content)]


def _written_prompt(message: Message, original: Any = ()) -> Any:
    known = [(_read_item(item), item) for item in _items(original)]
    items = []
    for part in message.parts:
        native = next((item for seen, item in known if seen == part), None)
        if native is not None or isinstance(part, str | Media):
            items.append(native or (_file(part) if isinstance(part, Media) else str(part)))
    return items[0] if len(items) == 1 and isinstance(items[0], str) else items


def is_relayed(message: Message) -> bool:
    """Whether a tool or the framework wrote this in the user's place."""
    return OURS in message.provider


def relayed_in(ctx: RunContext[Any], tools_spoke: bool) -> list[Any]:
    """The contents that reach a model as a user's, and are a tool's or a validator's."""
    relayed: list[Any] = []
    answers = ctx.model_request_parameters.output_tools if ctx.model_request_parameters else ()
    for message in ctx.messages:
        after_a_tool = False
        may_speak = tools_spoke or message is not ctx.messages[-1]
        for part in message.parts:
            if isinstance(part, ai.ToolReturnPart):
                after_a_tool |= all(part.tool_name != answer.name for answer in answers)
            elif isinstance(part, ai.RetryFeedbackPart):
                relayed.append(part.model_response())
            elif isinstance(part, ai.UserPromptPart) and after_a_tool and may_speak:
                relayed.append(part.content)
    return [content for content in relayed if content != ctx.prompt]


class History:
    """Our `messages` for a list of Pydantic AI's, without the turns that were refused.

    The system prompts that the list opens with are in `system`. Each message's `provider` data
    says where it came from, so that an edit of it keeps what we do not show.
    """

    def __init__(self, natives: Sequence[ai.ModelMessage], relayed: Sequence[Any] = ()) -> None:
        self._natives, self._relayed = natives, relayed
        self.system: list[ai.SystemPromptPart] = []
        self._sources: list[tuple[Message, Any, list[Any]]] = []  # Ours, theirs, and its parts.
        self._opening: list[Any] = []  # Parts with nothing to show, before any that have.
        for native in natives:
            if isinstance(native, ai.ModelResponse):
                self._add(read_response(native), native, [])
            else:
                self._read(native)
        messages = [message for message, _, _ in self._sources]
        self.messages = tuple(without_refusals(messages, self._forgettable))

    def _add(self, message: Message, native: Any, parts: list[Any]) -> None:
        provider = {**message.provider, THEIRS: {"id": len(self._sources)}}
        self._sources.append(
            (Message(message.role, message.parts, provider=provider), native, parts)
        )

    def _source(self, message: Message) -> tuple[Message | None, Any, list[Any]]:
        at = message.provider.get(THEIRS, EMPTY).get("id")
        if at in range(len(self._sources)) and self._sources[at][0].role == message.role:
            return self._sources[at]  # type: ignore[no-any-return]
        return None, None, []

    def _forgettable(self, message: Message) -> bool | None:
        metadata = self._source(message)[1].metadata if message.role == "model" else None
        return (metadata or EMPTY).get(OURS, EMPTY).get("refusal")  # type: ignore[no-any-return]

    def _read(self, request: ai.ModelRequest) -> None:
        for are_results, group in groupby(
            request.parts, lambda p: isinstance(p, ai.ToolReturnPart)
        ):
            parts: list[Any] = list(group)
            if are_results:
                self._add(Message("tool", map(read_return, parts)), request, parts)
                continue
            for part in parts:
                if isinstance(part, ai.SystemPromptPart) and not self._sources:
                    self.system.append(part)
                elif (content := _content(part)) is None:
                    (self._sources[-1][2] if self._sources else self._opening).append(part)
                else:
                    own = isinstance(part, ai.UserPromptPart) and content not in self._relayed
                    provider = EMPTY if own else _RELAYED
                    self._add(
                        Message("user", prompt_parts(content), provider=provider), request, [part]
                    )

    def written(self, messages: Sequence[Message], system: bool = True) -> list[ai.ModelMessage]:
        """Pydantic AI's form of these messages, with or without the `system` prompts."""
        read = [message for message, _, _ in self._sources]
        untouched = len(messages) == len(read) and all(map(same, messages, read))
        if untouched and (system or not self.system):
            return list(self._natives)
        made: list[ai.ModelMessage] = []
        waiting = [*(self.system if system else ()), *self._opening]
        request: Any = None

        def flush() -> None:
            if waiting:
                made.append(
                    replace(request, parts=[*waiting]) if request else ai.ModelRequest([*waiting])
                )
                waiting.clear()

        for message in messages:
            seen, native, parts = self._source(message)
            if message.role == "model":
                flush()
                made.append(native if same(message, seen) else written_response(message, native))
                waiting += parts
            else:
                request = native or request
                waiting += parts if message == seen else _written_parts(message, parts)
        flush()
        return made


def _content(part: Any) -> Any:
    """What a model reads of a request's part, if anything."""
    content = getattr(part, "content", None)
    if isinstance(part, ai.RetryFeedbackPart):
        return part.model_response()
    return content if isinstance(part, ai.UserPromptPart) or isinstance(content, str) else None


def _written_parts(message: Message, originals: list[Any]) -> Iterator[Any]:
    returns = {p.tool_call_id: p for p in originals if isinstance(p, ai.ToolReturnPart)}
    if message.role == "tool":
        for result in message.tool_results:
            yield written_return(result, returns.get(result.call_id))
    elif originals and isinstance(first := originals[0], ai.UserPromptPart):
        yield replace(first, content=_written_prompt(message, first.content))
    elif originals and isinstance(first := originals[0], ai.SystemPromptPart):
        yield replace(first, content=message.text)
    else:
        yield ai.UserPromptPart(_written_prompt(message))
    yield from originals[len(returns) or 1 :]
