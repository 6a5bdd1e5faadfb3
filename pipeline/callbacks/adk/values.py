"""Mutable values in ADK's own types, and the way back to ours. Importing this imports ADK."""

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import evolve
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from returns.result import Success

from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.formats.adk import from_llm_response, to_llm_response
from pipeline.formats.gemini import KEY, from_content, from_request, to_config, to_content
from pipeline.values.folds import incremental
from pipeline.values.messages import Message, Part, ToolResult
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.storage import Memory
from pipeline.values.usage import NO_USAGE

__all__ = ["LlmResponse", "to_llm_response"]


def _shaped(part: Part) -> Part:
    """ADK shows a tool's dict as it is, and any other value under "result"."""
    if not isinstance(part, ToolResult):
        return part
    value = part.value if isinstance(part.value, dict) or part.is_error else {"result": part.value}
    bare = {**part.provider.get(KEY, {}), "bare": True}
    return evolve(part, value=value, provider={**part.provider, KEY: bare})


def _as_in_adk(message: Message) -> Message:
    return evolve(message, parts=map(_shaped, message.parts)) if message.role == "tool" else message


def _link(earlier: Any, message: Message) -> Any:
    return earlier, to_content(_as_in_adk(message))


_linked = incremental(_link, None)


def _masters(request: ModelRequest) -> list[types.Content]:
    """The history in ADK's form, converted once. Only copies of these are handed out."""
    contents, link = [], _linked(request.messages)
    while link:
        link, content = link
        contents.append(content)
    return contents[::-1]


def _copy(content: types.Content) -> types.Content:
    parts = [it.model_copy(deep=it.model_fields_set != {"text"}) for it in content.parts or ()]
    return content.model_copy(update={"parts": None if content.parts is None else parts})


def to_llm_request(request: ModelRequest, tools: Iterable[Any]) -> LlmRequest:
    """A copy of the request."""
    copy = LlmRequest(model=request.model, config=to_config(request))
    copy.config.system_instruction = request.instructions  # Never None, so that += works.
    copy.contents = list(map(_copy, _masters(request)))
    copy.tools_dict = {tool.name: tool for tool in tools}
    return copy


def from_llm_request(
    edited: LlmRequest, request: ModelRequest, handed: Sequence[types.Content]
) -> ModelRequest:
    """The request with the edits made to its copy, whose contents were `handed` out."""
    pairs = list(zip(_masters(request), request.messages, strict=True))
    sources = dict(zip(map(id, handed), pairs, strict=True))
    messages: list[Message] = []
    by_value: dict[str, Message] = {}
    for content in edited.contents:
        if pair := sources.get(id(content)):
            messages.append(pair[1] if content == pair[0] else _edited(content, pair[1]))
        else:  # It is new, or a callback's own copy of one of ours.
            by_value = by_value or {master.model_dump_json(): it for master, it in pairs}
            messages.append(by_value.get(content.model_dump_json()) or from_content(content))
    like = evolve(request, messages=())
    made = from_request(edited.model or request.model, (), edited.config, like)
    return evolve(made, messages=messages)


def _edited(content: types.Content, source: Message) -> Message:
    """Our form of a content, in which the parts that were not edited are the source's own."""
    like = _as_in_adk(source)
    made = from_content(content, like)
    originals = dict(zip(map(id, like.parts), source.parts, strict=True))
    return evolve(made, parts=[originals.get(id(part), part) for part in made.parts])


def outcome_of(given: LlmResponse, like: ModelResponse | None = None) -> Outcome[ModelResponse]:
    """A callback's response in place of `like`. Its usage is what was really spent."""
    base = like or ModelResponse(Message.model(), NO_USAGE)
    result = from_llm_response(given, like)
    if isinstance(result, Success):
        made = result.unwrap()
        return Success(evolve(base, message=made.message, finish_reason=made.finish_reason))
    if given.error_code:
        return result.alt(lambda it: evolve(it, message=given.error_message or it.message))
    # From a model an empty answer is a fault, but a callback means it.
    content = types.Content(role="model", parts=(given.content and given.content.parts) or [])
    return Success(evolve(base, message=from_content(content, base.message)))


def to_events(ctx: Context) -> list[Any]:
    """The conversation that led to a call, as a session's events."""
    from google.adk.events import Event

    return [
        Event(
            author="user" if message.role == "user" else ctx.agent_name,
            content=to_content(_as_in_adk(message)),
        )
        for message in ctx.history
    ]


def to_memories(found: Iterable[Memory]) -> Any:
    """What `search_memory` gives."""
    from google.adk.memory.base_memory_service import SearchMemoryResponse
    from google.adk.memory.memory_entry import MemoryEntry

    def entry(it: Memory) -> MemoryEntry:
        content = types.Content(role=it.role, parts=[types.Part(text=it.text)])
        return MemoryEntry(content=content, author=it.role)

    return SearchMemoryResponse(memories=[entry(it) for it in found])


def to_credential(auth_config: Any, secret: str) -> Any:
    """The secret, where the config's scheme expects it."""
    from google.adk.auth.auth_credential import AuthCredential

    kind = auth_config.auth_scheme.type_.value
    fields: dict[str, Any] = {"oauth2": {"access_token": secret}}
    if kind == "apiKey":
        fields = {"api_key": secret}
    elif kind == "http":
        scheme = auth_config.auth_scheme.scheme
        user, _, password = secret.partition(":")
        basic = {"username": user, "password": password} if scheme.lower() == "basic" else {}
        fields = {"http": {"scheme": scheme, "credentials": {"token": secret, **basic}}}
    return AuthCredential(auth_type=kind, **fields)
