"""Messages, requests and responses to and from google-genai's types, with nothing lost.

`from_x` gives our value and `to_x` gives theirs. Each takes `like`, the value that its input was
converted from, so that after a round trip whatever was not edited is exactly as it was. Whatever
our values have no field for, such as a signature, is kept as JSON in `provider["gemini"]`.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, TypeVar

from attrs import evolve
from google.genai import types
from pydantic import BaseModel, TypeAdapter
from pydantic.alias_generators import to_camel
from returns.result import Failure, Success

from pipeline.core.layer import Outcome
from pipeline.formats.errors import REFUSED, WITHHELD, broken_off
from pipeline.formats.history import (
    NUDGE,
    UNSIGNED,
    Json,
    each_once,
    in_words,
    kind_of,
    relabelled,
)
from pipeline.formats.settings import snake_case
from pipeline.values.failures import Blocked, HookError, ModelError, ToolError
from pipeline.values.frozen import EMPTY, FrozenDict, thaw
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
from pipeline.values.payloads import ModelRequest, ModelResponse, Tool
from pipeline.values.usage import Usage

# Messages

KEY = "gemini"
Ours = TypeVar("Ours")
Theirs = TypeVar("Theirs", bound=BaseModel)

_FUNCTIONS = {"function_declarations"}
# The fields of a part that our own values hold.
_MODELLED = {
    "function_call": {"name", "args", "id"},
    "function_response": {"name", "response", "id", "parts"},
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
        rest = dump(part, exclude={"text"}) if len(part.model_fields_set) > 1 else {}
        if part.thought:
            return Thought(part.text, kept(rest))
        return Text(part.text, kept(rest)) if rest else part.text
    rest = _unmodelled(part)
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
        shown = [from_part(types.Part.model_validate(dump(item))) for item in answer.parts or ()]
        media = [item for item in shown if isinstance(item, Media)]
        return ToolResult(
            value, name=name, call_id=id, is_error=failed, media=media, provider=kept(rest)
        )
    if (blob := part.inline_data) and blob.data and not part.thought:
        name = blob.display_name or ""
        return Media(blob.mime_type or "", blob.data, name=name, provider=kept(rest))
    if (file := part.file_data) and file.file_uri and not part.thought:
        name = file.display_name or ""
        return Media(file.mime_type or "", uri=file.file_uri, name=name, provider=kept(rest))
    return Opaque({KEY: dump(part)})


def _unmodelled(part: types.Part) -> dict[str, Any]:
    """The fields that our values have no place for. Most parts have none."""
    for name in part.model_fields_set:
        inner = getattr(part, name)
        if name not in _MODELLED or (inner and inner.model_fields_set - _MODELLED[name]):
            others = dump(part, exclude=_MODELLED)
            return {key: it for key, it in others.items() if it or key not in _MODELLED}
    return {}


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
            if shown := [dump(item) for item in map(to_part, part.media) if item]:
                fill("function_response", parts=shown)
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
    parts = tuple(map(read, content.parts or ()))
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


# A history as it is sent

_NUDGE = {"parts": [{"text": NUDGE}], "role": "user"}
# A part that has only these is empty, or of a kind that the SDK did not know and so dropped.
_TRIMMINGS = {
    *("thought", "thought_signature", "part_metadata"),
    *("video_metadata", "media_resolution", "media_processing"),
}
_NESTABLE = {"image/png", "image/jpeg", "image/webp", "application/pdf"}


def to_history(request: ModelRequest, *, nests_media: bool) -> list[Json]:
    """The JSON of the contents, in a form that Gemini takes. The user speaks first and last.

    With `nests_media`, for Gemini 3 on, a tool's pictures go inside its result and not after it.
    """
    contents = (_nested if nests_media else _flat)(relabelled(request, "(?s).*"))
    before = [_NUDGE] if not contents or contents[0].get("role") == "model" else []
    after = [_NUDGE] if contents and contents[-1].get("role") == "model" else []
    return [*before, *contents, *after]


def _sendable(message: Message, nests_media: bool) -> Iterator[Json]:
    readable: list[Part] = []
    attached: list[Part] = []
    for part in message.parts:
        if isinstance(part, ToolResult):
            inside = [each for each in part.media if nests_media and _is_nestable(each)]
            if outside := [_readable(each) for each in part.media if each not in inside]:
                attached += [f"Attached to the result of {part.name}:", *outside]
            value = part.text if _has_ref(part.value) else part.value
            shown = [Media(kind_of(each), each.data) for each in inside]
            readable.append(evolve(part, value=value, media=shown))
        elif isinstance(part, Media):
            readable.append(_readable(part))
        elif isinstance(part, Opaque):
            readable += [part] if _says_something(part) else []
        elif KEY in getattr(part, "provider", ()) or (part and not isinstance(part, Thought)):
            readable.append(part)
    for each in (evolve(message, parts=readable), Message("user", attached)):
        content = to_content(each)
        parts = content.parts or []
        if first := next((part for part in parts if part.function_call), None):
            first.thought_signature = first.thought_signature or UNSIGNED.encode()
        if parts:  # It is frozen so that the SDK's deep copies of its config stop here.
            yield FrozenDict(parts=[*map(_as_sent, parts)], **dump(content, exclude={"parts"}))


def _says_something(part: Opaque) -> bool:
    return bool(part.provider.get(KEY, EMPTY).keys() - _TRIMMINGS)


def _is_nestable(media: Media) -> bool:
    return bool(media.data) and kind_of(media) in _NESTABLE


def _readable(media: Media) -> Media | str:
    kind = kind_of(media)
    known = kind.startswith(("image/", "audio/", "video/", "text/")) or kind == "application/pdf"
    if "svg" in kind or not (media.uri or (known and media.data)):
        return in_words(media)
    # A sound's type may have its rate after a semicolon.
    return media if kind.startswith("audio/") else evolve(media, mime_type=kind)


def _has_ref(value: Any) -> bool:
    """Gemini takes a "$ref" key in a result to name an attachment, and refuses it if none does."""
    if isinstance(value, dict):
        return "$ref" in value or any(map(_has_ref, value.values()))
    return isinstance(value, list) and any(map(_has_ref, value))


def _as_sent(part: types.Part) -> Json:
    """The SDK spells a part's own fields in camel case, and leaves those inside them alone."""
    return {to_camel(name): value for name, value in dump(part).items()}


_nested = each_once(partial(_sendable, nests_media=True))
_flat = each_once(partial(_sendable, nests_media=False))


# Requests

Config = types.GenerateContentConfig

# A request has fields of its own for the first four. The rest steer the SDK, and may hold keys.
_NOT_SETTINGS = {
    *("system_instruction", "tools", "response_schema", "response_json_schema"),
    *("http_options", "automatic_function_calling", "should_return_http_response"),
}


def from_request(
    model: str,
    contents: Iterable[types.Content],
    config: Config | None = None,
    like: ModelRequest | None = None,
) -> ModelRequest:
    """Our form of a call to `generate_content`."""
    config = config or Config()
    declared, provider_tools = _read_tools(config)
    request = ModelRequest(
        tuple(from_contents(contents, like.messages if like else ())),
        _text(config.system_instruction),
        [tool for tool, _ in declared],
        _schema(config.response_json_schema or config.response_schema),
        model,
        dump(config, exclude=_NOT_SETTINGS),
        provider_tools,
    )
    if like is None:
        return request
    before = from_request(model, (), to_config(like))
    own = dict(zip(before.tools, like.tools, strict=True))
    unedited = {
        name: getattr(like, name)
        for name in ("output_schema", "settings", "provider_tools")
        if getattr(request, name) == getattr(before, name)
    }
    return evolve(request, tools=[own.get(tool, tool) for tool in request.tools], **unedited)


def to_config(request: ModelRequest, like: Config | None = None) -> Config:
    """All of a request but its messages and model.

    Settings that Gemini does not have are left out, as they may be meant for another provider.
    """
    like = like or Config()
    before = from_request("", (), like)
    changes: dict[str, Any] = {}
    settings = {snake_case(name): value for name, value in request.settings.items()}
    for name in Config.model_fields.keys() & {*settings, *before.settings}:
        if (value := settings.get(name)) != before.settings.get(name):
            changes[name] = getattr(Config.model_validate({name: thaw(value)}), name)
    if request.instructions != before.instructions:
        media = instruction_media(like.system_instruction)
        beside_media = media and [*filter(None, [request.instructions]), *media]
        changes["system_instruction"] = beside_media or request.instructions or None
    if (request.tools, request.provider_tools) != (before.tools, before.provider_tools):
        changes["tools"] = _write_tools(request, dict(_read_tools(like)[0])) or None
    if (schema := request.output_schema) != before.output_schema:
        changes["response_schema"], changes["response_json_schema"] = None, thaw(schema)
        changes["response_mime_type"] = None if schema is None else "application/json"
    return like.model_copy(update=changes)


def _instruction_parts(instruction: Any) -> list[Any]:
    if isinstance(instruction, types.Content):
        instruction = instruction.parts
    if isinstance(instruction, list):
        return [part for item in instruction for part in _instruction_parts(item)]
    return [] if instruction is None else [instruction]


def _text_of(part: Any) -> str | None:
    return part if isinstance(part, str) else part.text if isinstance(part, types.Part) else None


def _text(instruction: Any) -> str:
    if isinstance(instruction, str):
        return instruction
    return "\n\n".join(filter(None, map(_text_of, _instruction_parts(instruction))))


def instruction_media(instruction: Any) -> list[Any]:
    """The images and files in a system instruction, which a request has no field for."""
    return [part for part in _instruction_parts(instruction) if _text_of(part) is None]


def _schema(schema: Any) -> Mapping[str, Any] | None:
    if schema is None or isinstance(schema, dict | Mapping):
        return schema
    if isinstance(schema, types.Schema):
        return dump(schema.json_schema, by_alias=True)
    return TypeAdapter(schema).json_schema()


def _declared_only(ctx: object, call: ToolCall) -> Outcome[Any]:
    return Failure(ToolError(f"{call.name} is only declared here. Its owner runs it."))


def _read_tools(config: Config) -> tuple[list[tuple[Tool, Any]], list[dict[str, Any]]]:
    """Each function with the declaration or callable behind it, and the provider's tools."""
    declared: list[tuple[Tool, Any]] = []
    provider_tools = []
    for entry in config.tools or ():
        if isinstance(entry, types.Tool):
            declared += [(_tool(it), it) for it in entry.function_declarations or ()]
            if entry.model_fields_set - _FUNCTIONS and (rest := dump(entry, exclude=_FUNCTIONS)):
                provider_tools.append(rest)
        elif callable(entry):
            declared.append((_function(entry), entry))
    return declared, provider_tools


@lru_cache(256)
def _function(fn: Callable[..., Any]) -> Tool:
    declare = types.FunctionDeclaration.from_callable_with_api_option
    return _tool(declare(callable=fn, use_json_schema=True))


def _tool(declared: types.FunctionDeclaration) -> Tool:
    name, description = declared.name or "", declared.description or ""
    schema = _schema(declared.parameters_json_schema or declared.parameters) or EMPTY
    if not (kept := _kept_for(name, description, repr(schema))):
        kept.append(Tool(name, description, schema, _declared_only))
    return kept[0]


@lru_cache(1024)
def _kept_for(*declared: str) -> list[Tool]:
    """Each request has its declarations anew, and they seldom change."""
    return []


def _write_tools(request: ModelRequest, sources: Mapping[Tool, Any]) -> list[Any]:
    functions = [
        (sources and sources.get(tool))
        or types.FunctionDeclaration(
            name=tool.name,
            description=tool.description,
            parameters_json_schema=thaw(tool.schema) or None,
        )
        for tool in request.tools
    ]
    declarations = [it for it in functions if not callable(it)]
    return [
        *([types.Tool(function_declarations=declarations)] if declarations else []),
        *filter(callable, functions),
        *(types.Tool.model_validate(thaw(it)) for it in request.provider_tools),
    ]


# Responses

Response = types.GenerateContentResponse

_SOURCES = {"grounding_metadata", "citation_metadata", "url_context_metadata"}
_BLOCKS = {
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR", "LANGUAGE"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "IMAGE_OTHER"),
}
# Whether another try may go better.
_FAULTS = {
    "MALFORMED_FUNCTION_CALL": True,
    "MALFORMED_RESPONSE": True,
    "UNEXPECTED_TOOL_CALL": True,
    "TOO_MANY_TOOL_CALLS": True,
    "NO_IMAGE": True,
    "OTHER": True,
    "MISSING_THOUGHT_SIGNATURE": False,
    "ESCALATION": False,
    "PUP_LIMITED_DISABLED": False,
}
_FINISHES = {"STOP": "stop", "MAX_TOKENS": "length"}


def usage_of(counts: types.GenerateContentResponseUsageMetadata | None) -> Usage:
    """What a response cost."""
    if counts is None:
        return Usage()
    return Usage(
        (counts.prompt_token_count or 0) + (counts.tool_use_prompt_token_count or 0),
        (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0),
        counts.cached_content_token_count or 0,
    )


def text_of(response: Response) -> str:
    """The answer's text in a response or a chunk, without thoughts and without warnings."""
    parts = (_first(response).content or types.Content()).parts or ()
    return "".join([part.text for part in parts if part.text and not part.thought])


def is_withheld(chunk: Response) -> bool:
    """Whether a chunk ends its stream with a block, so that its own text is not to be shown."""
    return _first(chunk).finish_reason in _BLOCKS


def _first(response: Response) -> types.Candidate:
    return next((it for it in response.candidates or () if not it.index), None) or types.Candidate()


def from_response(
    response: Response, like: ModelResponse | None = None, *, streamed: bool = False
) -> Outcome[ModelResponse]:
    """The first candidate, or why there is no answer. A failure carries the call's `usage`.

    A `streamed` response, from `merge`, must say why it finished, or it was broken off.
    """
    if like is not None and response == to_response(Success(like)):
        return Success(like)
    usage, candidate = usage_of(response.usage_metadata), _first(response)
    finish = candidate.finish_reason.value if candidate.finish_reason else ""
    content = types.Content(role="model", parts=(candidate.content or types.Content()).parts)
    message = from_content(content, like.message if like else None)
    if failure := _failure(response, finish, message, streamed):
        return Failure(evolve(failure, usage=usage))
    if sources := dump(candidate, include=_SOURCES):
        message = evolve(message, provider={**message.provider, **kept(sources)})
    unfinished = "CONTINUATION" if getattr(candidate, "continuation_token", None) else "stop"
    finish = _FINISHES.get(finish, finish) or unfinished
    return Success(ModelResponse(message, usage, finish, model=response.model_version or ""))


def _failure(response: Response, finish: str, message: Message, streamed: bool) -> HookError | None:
    if (feedback := response.prompt_feedback) and feedback.block_reason:
        return Blocked(REFUSED, reason=feedback.block_reason.value)
    if finish in _BLOCKS:
        return Blocked(WITHHELD, reason=finish)
    if finish in _FAULTS:  # Its finish_message quotes output that no layer has seen.
        return ModelError(f"Gemini stopped with {finish}.", retryable=_FAULTS[finish])
    if streamed and not finish:
        return broken_off()
    if message.text.strip() or any(isinstance(part, ToolCall | Media) for part in message.parts):
        return None
    if any(isinstance(part, Opaque) and _says_something(part) for part in message.parts):
        return None
    if finish == "MAX_TOKENS":
        return ModelError("Gemini ran out of tokens before it answered. Raise max_output_tokens.")
    return ModelError("Gemini gave an empty answer.", retryable=True)


def to_response(result: Outcome[ModelResponse], like: Response | None = None) -> Response:
    """A result as a response. A block has its message as the text; other failures are raised."""
    before = None if like is None else from_response(like)
    if like is not None and result == before:
        return like
    like = like or Response()
    if isinstance(result, Failure):
        if not isinstance(failure := result.failure(), Blocked):
            raise failure
        refusal = to_content(Message.model(failure.message))
        candidate = types.Candidate(content=refusal, finish_reason=types.FinishReason.SAFETY)
        return Response(candidates=[candidate], usage_metadata=like.usage_metadata)
    response = result.unwrap()
    finishes = {ours: theirs for theirs, ours in _FINISHES.items()}
    finish = finishes.get(response.finish_reason, response.finish_reason)
    sources = response.message.provider.get(KEY, EMPTY)
    candidate = types.Candidate.model_validate(
        (
            dump(_first(like), exclude={"content", "logprobs_result"})
            if isinstance(before, Success)
            else {}
        )
        | {key: thaw(sources.get(key)) for key in _SOURCES}
        | {"content": to_content(response.message)}
        | {"finish_reason": finish if finish in types.FinishReason.__members__ else "STOP"}
    )
    counts = like.usage_metadata
    if (usage := response.usage) != usage_of(counts):
        counts = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=usage.input_tokens,
            candidates_token_count=usage.output_tokens,
            cached_content_token_count=usage.cached_tokens or None,
            total_token_count=usage.total_tokens,
        )
    # Other candidates, `parsed` and the raw body would still show the text from before the edit.
    return Response(
        candidates=[candidate],
        usage_metadata=counts,
        create_time=like.create_time,
        model_version=like.model_version,
        response_id=like.response_id,
    )


def merge(chunks: Sequence[Response]) -> Response:
    """A stream's chunks as one response. The last word on each field stands, usage included."""
    candidates = [_first(chunk) for chunk in chunks if chunk.candidates]
    parts = [part for it in candidates if it.content for part in it.content.parts or ()]
    fields = _latest(chunks) | {"candidates": None, "parsed": None}
    if candidates:
        candidate = _latest(candidates) | {
            "content": types.Content(role="model", parts=_joined(parts))
        }
        cited = [it.citation_metadata.citations or [] for it in candidates if it.citation_metadata]
        if cited:
            candidate["citation_metadata"] = {"citations": [it for some in cited for it in some]}
        fields["candidates"] = [candidate]
    return Response(**fields)


def _latest(values: Sequence[Response] | Sequence[types.Candidate]) -> dict[str, Any]:
    return {name: it for value in values for name, it in value if it is not None}


def _joined(parts: Sequence[types.Part]) -> list[types.Part]:
    """Runs of bare text, or of bare thought, as one part each. A signed part is left alone."""

    def kind(part: types.Part) -> str | None:
        if part.text is None or dump(part, exclude={"text", "thought"}):
            return None
        return "thought" if part.thought else "text"

    joined: list[types.Part] = []
    for bare, run in groupby(parts, kind):
        if not bare:
            joined += run
        elif text := "".join([part.text or "" for part in run]):
            joined.append(types.Part(text=text, thought=bare == "thought" or None))
    return joined
