"""ADK's model calls, through the model stack: an agent's own, and those made on the side."""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from copy import copy
from enum import Enum
from functools import partial
from typing import Any, TypeVar

from attrs import evolve
from google.adk.agents.context import Context as AdkContext
from google.adk.apps.base_events_summarizer import BaseEventsSummarizer
from google.adk.events import Event
from google.adk.models import BaseLlm, Gemini
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.genai import types
from pydantic import BaseModel
from returns.result import Failure, Success

from pipeline import (
    Context,
    HookError,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    TextChunk,
    Tool,
    freeze,
)
from pipeline.formats.adk import from_llm_response, to_llm_response
from pipeline.formats.gemini import from_content, to_content
from pipeline.hosts.adk.turn import Asked, current, turn_holding, turn_of, under_way
from pipeline.hosts.genai.model import (
    GeminiRequest,
    about_client,
    chunk_content,
    send_text,
    unjudged_removed,
)
from pipeline.hosts.streams import Emit, relayed
from pipeline.hosts.translation import (
    Answer,
    ByIdentity,
    Declared,
    ModelInfo,
    as_schema,
    as_tool,
    called_again,
    latest_question,
    spelled_out,
)
from pipeline.values.frozen import EMPTY
from pipeline.values.ids import new_id

T = TypeVar("T")

TRANSFER = "transfer_to_agent"
# How ADK marks what another agent did, and an instruction that follows a `static_instruction`.
_QUOTING = re.compile("For context: below is a transcript|<<<BEGIN_SYSTEM_INSTRUCTION>>>")
_HANDOFF = freeze({"handoff": True})
_QUOTED = {"adk": {"quoted": True}}
_SECRET = re.compile("key|token(?!s)|secret|header|credential|password")
_contexts = ByIdentity[AdkContext]()


def remember(callback_context: AdkContext, llm_request: LlmRequest) -> None:
    """A callback that keeps the context, which ADK does not give to a model."""
    _contexts.keep(llm_request, lambda: callback_context)


def described(declared: Tool, native: Any) -> Tool:
    """One of ADK's tools, as layers see it."""
    metadata = _HANDOFF if declared.name == TRANSFER else EMPTY
    if own := getattr(native, "custom_metadata", None):
        with suppress(TypeError):
            metadata = freeze({**own, **metadata})
    name, description, schema = declared.name, declared.description, declared.schema
    return Tool(name, description, schema, Declared(native), metadata=metadata)


class _AdkRequest(GeminiRequest):
    """ADK says some things in the user's name. Layers see those as a model's words."""

    def __init__(self, given: LlmRequest, model: str, events: Sequence[Event]) -> None:
        self._events = events
        self._is_forged: bool | None = None
        super().__init__(given.model or model, given.contents, given.config)
        self._tools = [described(tool, given.tools_dict.get(tool.name)) for tool in self.rest.tools]

    def extend(self, contents: Iterable[types.Content]) -> None:
        for content in contents:
            message = from_content(content)
            if message.role == "user" and _QUOTING.search(message.text) and not self._forged():
                message = Message("model", message.parts, provider=_QUOTED)
            self.originals.add(message, [content])

    def _forged(self) -> bool:
        """Whether the user has written those words, so that they prove nothing."""
        if self._is_forged is None:
            said = [event.content for event in self._events if event.author == "user"]
            self._is_forged = any(_QUOTING.search(from_content(own).text) for own in said if own)
        return self._is_forged

    @property
    def ours(self) -> ModelRequest:
        return evolve(self.rest, messages=tuple(self.originals.messages), tools=self._tools)

    def theirs(self, edited: ModelRequest) -> dict[str, Any]:
        declared = dict(zip(map(id, self._tools), self.rest.tools, strict=True))
        tools = [declared.get(id(tool), tool) for tool in edited.tools]
        return super().theirs(evolve(edited, tools=tools))

    def write(self, message: Message) -> list[types.Content]:
        return [to_content(Message.user(*message.parts) if "adk" in message.provider else message)]


class HookedLlm(BaseLlm):
    """The `real` model, inside the model stack. With no `agent`, its calls are on the side."""

    real: Any
    agent: Any = None
    hooked: Any = None

    @property
    def capabilities(self) -> Any:
        """Those of the real model."""
        return self.real.capabilities

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        """The answer as it left the stack."""

        async def streamed(emit: Emit) -> None:
            if response := await self._answer(llm_request, emit):
                await emit(response)

        if self.agent is None:
            yield await self._aside(llm_request)
        elif stream:
            async with aclosing(relayed(streamed, _partial)) as responses:
                async for response in responses:
                    yield response
        elif whole := await self._answer(llm_request, None):
            yield whole

    async def _answer(self, given: LlmRequest, emit: Emit | None) -> LlmResponse | None:
        adk = _contexts[given]
        turn, session, speaker = turn_of(adk, self.hooked), adk.session, adk.agent_name
        if turn.is_waiting(session, speaker):
            return None  # Outside a resumable app, ADK goes on once any one call is decided.
        self.hooked.spelling.check(given.tools_dict)
        gemini = _AdkRequest(given, self.model, session.events)
        whole = gemini.ours
        # Beside other tools, ADK may ask for an `output_schema` answer as a call.
        offered = given.tools_dict.items()
        answers = [name for name, tool in offered if isinstance(tool, SetModelResponseTool)]

        def spelled(response: ModelResponse) -> ModelResponse:
            return evolve(response, message=spelled_out(response.message, answers))

        async def ask(ctx: Context, edited: ModelRequest) -> tuple[Outcome[Any], LlmResponse]:
            changes = {} if edited is whole else gemini.theirs(as_tool(edited, whole, answers))
            native = await self._generate(ctx, given, changes, bool(emit))
            return _read(native).map(spelled) if answers else _read(native), native

        with turn.calling(self.hooked, adk):
            within = await turn.within(latest_question(whole.messages), None if answers else emit)
            final = turn.host.notes.pop(f"final:{session.id}:{speaker}", None)
            if final is not None:
                turn.host.notes[f"final:{speaker}"] = final
            answer = await turn.host.model(
                as_schema(whole, answers),
                ask,
                within,
                about=lambda: _about(self.real, given),
                at=(new_id(),),
            )
        said = [answer.value.unwrap().message] if isinstance(answer.value, Success) else []
        tools = {tool.name: tool for tool in whole.tools}
        turn.asked[session.id, speaker] = Asked((*whole.messages, *said), tools)
        response = _response(answer)
        if (
            turn.host.refusal is not None
            and isinstance(answer.value, Failure)
            and not answer.untouched
        ):
            refusing = turn.refusing(self.agent, turn.host.refusal)
            return response.model_copy(update={"content": None} | refusing)
        return response

    async def _aside(self, given: LlmRequest) -> LlmResponse:
        call = under_way()
        gemini = _AdkRequest(given, self.model, call.adk.session.events)

        async def ask(ctx: Context, edited: ModelRequest) -> tuple[Outcome[Any], LlmResponse]:
            native = await self._generate(ctx, given, gemini.theirs(edited), False)
            return _read(native), native

        within = await call.turn.within(None, aside=True)
        about = partial(_about, self.real, given)
        answer = await call.turn.host.ask(gemini.ours, ask, within, about=about, at=(new_id(),))
        if isinstance(answer.value, Failure) and not answer.untouched:
            raise answer.value.failure()  # A refusal's text must not pass for an answer.
        return _response(answer)

    async def _generate(
        self, ctx: Context, given: LlmRequest, changes: dict[str, Any], stream: bool
    ) -> LlmResponse:
        whole: list[LlmResponse] = []
        # A model may change its request in place, and a layer may then ask again.
        own = {"contents": list(given.contents)} | changes
        request = given.model_copy(update=own | {"config": copy(own.get("config", given.config))})
        answering = self.real.generate_content_async(request, stream)
        async with aclosing(answering) as answers:
            async for answer in answers:
                if answer.partial:
                    piece = types.Candidate(
                        content=answer.content, finish_reason=answer.finish_reason
                    )
                    await send_text(ctx, types.GenerateContentResponse(candidates=[piece]))
                else:
                    whole.append(answer)
        return whole[0] if len(whole) == 1 else _joined(whole)


def with_hooked_models(holder: T) -> T:
    """A tool or a summarizer or, if it holds models of its own, a copy in which they are hooked."""
    held = getattr(holder, "__dict__", {})
    names = [name for name, value in held.items() if isinstance(value, BaseLlm)]
    if names:
        holder = copy(holder)
        vars(holder).update(
            {name: HookedLlm(model=held[name].model, real=held[name]) for name in names}
        )
    return holder


class HookedSummarizer(BaseEventsSummarizer):
    """ADK's compaction, through the model stack. If a layer refuses, nothing is compacted."""

    def __init__(self, real: BaseEventsSummarizer) -> None:
        self._real = with_hooked_models(real)

    async def maybe_summarize_events(self, *, events: list[Event]) -> Event | None:
        """A summary, in the name of the agent that the session's latest turn began with."""
        call = current.get()
        if call and call.nested:  # The events are those of an `AgentTool`.
            turn, adk = call.turn, call.adk
        elif events and (holder := turn_holding(events[-1])):
            turn, adk = holder, AdkContext(holder.invocation())
        else:
            return None
        with turn.calling(turn.first, adk):
            try:
                return await self._real.maybe_summarize_events(events=events)
            except HookError:
                return None
            finally:
                await turn.rest()


def _options(value: Any) -> Any:
    """The JSON in a model's fields, less its secrets. LiteLLM keeps options in a private one."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return list(map(_options, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_options, value), key=str)
    if isinstance(value, BaseModel):
        fields = {name: vars(value)[name] for name in type(value).model_fields}
        private = (value.__pydantic_private__ or {}).get("_additional_args", {})
        value = {**fields, **(value.model_extra or {}), **private}
    if isinstance(value, dict):
        options = {str(name): _options(item) for name, item in value.items() if item is not None}
        return {name: item for name, item in options.items() if not _SECRET.search(name)}
    return value.name if isinstance(value, Enum) else None


def _about(model: BaseLlm, request: LlmRequest) -> ModelInfo:
    own = _options(model)
    del own["model"]
    info = ModelInfo("", str(own.get("base_url") or own.get("api_base") or ""))
    if isinstance(model, Gemini):
        found = about_client(vars(model).get("client"), request.config)
        info = found._replace(base_url=found.base_url or info.base_url)
    return info._replace(fingerprint=[info.fingerprint, own, request.previous_interaction_id])


def _read(response: LlmResponse) -> Outcome[ModelResponse]:
    """ADK shows an answer that stopped for an odd reason, so layers get to judge that too."""
    content, finish = response.content, response.finish_reason
    if response.error_code or finish in (None, "STOP", "MAX_TOKENS"):
        return from_llm_response(response)
    whole = response.model_copy(update={"finish_reason": None})
    read = from_llm_response(whole if content and content.parts else response)
    return read.map(lambda answer: evolve(answer, finish_reason=finish and finish.value))


def _response(answer: Answer[Outcome[ModelResponse], LlmResponse]) -> LlmResponse:
    outcome, native, untouched = answer
    if native and untouched:
        return _failed(native, outcome.failure()) if isinstance(outcome, Failure) else native
    called = outcome.map(lambda said: evolve(said, message=called_again(said.message)))
    response = to_llm_response(called, native)
    if native and native.custom_metadata:
        response = response.model_copy(update={"custom_metadata": _without_copies(native, outcome)})
    if not (native or response.usage_metadata):  # Or ADK would warn at each cache hit.
        response.usage_metadata = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=0, candidates_token_count=0, total_token_count=0
        )
    return response


def _failed(native: LlmResponse, failure: HookError) -> LlmResponse:
    """The model's own failed answer, without the text that no layer has seen."""
    content = unjudged_removed(native.content)
    changes: dict[str, Any] = dict.fromkeys(("grounding_metadata", "logprobs_result"))
    changes |= {"content": content, "error_message": native.error_message and failure.message}
    if native.content and not (content or native.error_code or native.finish_reason == "STOP"):
        code = native.finish_reason or "OTHER"  # Or ADK would give no event at all.
        changes |= {"error_code": code, "error_message": failure.message}
    return native.model_copy(update=changes)


def _without_copies(native: LlmResponse, outcome: Outcome[ModelResponse]) -> Any:
    """A model's metadata, less whatever repeats text that a layer has removed."""
    said = from_content(native.content).text if native.content else ""
    left = outcome.unwrap().text if isinstance(outcome, Success) else ""
    metadata = native.custom_metadata or {}
    with suppress(TypeError):
        kept = Message("model", [said], provider=metadata).with_text(left).provider
        return {key: value for key, value in metadata.items() if kept.get(key) == freeze(value)}
    return None


def _partial(chunk: TextChunk) -> LlmResponse:
    return LlmResponse(content=chunk_content(chunk), partial=True)


def _joined(responses: list[LlmResponse]) -> LlmResponse:
    """A model may end a stream with several whole responses, such as its text and then a call."""
    latest = {name: value for it in responses for name, value in it if value is not None}
    parts = [part for it in responses if it.content for part in it.content.parts or ()]
    return LlmResponse.model_validate(latest | {"content": {"role": "model", "parts": parts}})
