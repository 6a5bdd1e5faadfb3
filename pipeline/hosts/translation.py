"""What every host needs to put its own calls and messages in our form, and ours in its own."""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import json
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar, Token
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from attrs import Factory, define, evolve, frozen
from pydantic_core import to_jsonable_python
from returns.result import Failure, Success

from pipeline import (
    Blocked,
    Context,
    HookError,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Part,
    Paused,
    Text,
    TextChunk,
    Thought,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    thaw,
)
from pipeline.formats import failure_of
from pipeline.hosts import watcher_of
from pipeline.runtime import Failed, Refused, Route, Run, Settled, Suspended, unanswered
from pipeline.values.frozen import EMPTY, as_text
from pipeline.values.pauses import Path

T = TypeVar("T")
R = TypeVar("R")

INTERRUPTED = "The call was interrupted, and it is not known whether it took effect."
_ANSWER = "answer_of"

# Calls

# Makes the host's real call, and gives our form of what came of it beside the host's own.
Real: TypeAlias = Callable[[Context, Any], Awaitable[tuple[Outcome[Any], T]]]
Signals: TypeAlias = tuple[type[Exception], ...]


class Answer(NamedTuple, Generic[R, T]):
    """What left the stack, and the host's own value that it came from, if the host was called.

    If it is `untouched`, hand `native` on as it is.
    """

    value: R
    native: T | None = None
    untouched: bool = False


class ModelInfo(NamedTuple):
    """What layers read of a host's model, on `ctx.model`.

    `provider` is OpenTelemetry's name for it, and `base_url` is "" for its default. `fingerprint`
    is JSON: all that an answer depends on and the request does not show. It holds no key.
    """

    provider: str = ""
    base_url: str = ""
    fingerprint: Any = None


About: TypeAlias = Callable[[], ModelInfo]  # It is called only if a layer asks.


@define(eq=False)
class HostTurn:
    """A `Run` in a host's loop, which cannot be told to end and expects faults to be raised.

    So a refusal or a final result is given as the answer to the next model call. A failure that
    the host cannot show is raised: the host's own exception, if no layer dealt with that.
    `notes` is JSON, for a host that has to carry the turn from one `Run` to another.

    Each call takes `within`, from `run.context(agent=, host=, send=)`, and `at`, as `Run`'s do.
    `signals` are the exceptions by which the host steers itself. Layers see one as a pause, and
    cannot swallow it.
    """

    run: Run
    notes: dict[str, Any] = Factory(dict)
    resumes_models: bool = False  # Whether the host can make a paused model call again.

    @property
    def refusal(self) -> str | None:
        """What the user is told, once the turn is blocked."""
        return self.notes.get("refusal")

    @property
    def forgettable(self) -> bool:
        """Whether the turn was blocked before any tool ran, so that no model may see it again."""
        return self.refusal is not None and not self.notes.get("tool_ran")

    async def model(
        self,
        request: ModelRequest,
        real: Real[T],
        within: Context,
        *,
        about: About = ModelInfo,
        at: Path | None = None,
        signals: Signals = (),
    ) -> Answer[Outcome[ModelResponse], T]:
        """A response, a block, or a failure that the host's model answered with."""
        if self.refusal is not None:
            return Answer(Failure(Blocked(self.refusal)))
        if (final := self.notes.pop(f"final:{within.agent_name}", None)) is not None:
            await within.send(TextChunk(final))
            return Answer(Success(ModelResponse(final)))
        answer = await self.ask(request, real, within, about=about, at=at, signals=signals)
        block = answer.value.failure() if type(answer.value) is Failure else None
        if isinstance(block, Blocked) and not answer.untouched:  # Or else it is the host's own.
            self.notes["refusal"] = block.message
            # A host may resume a turn, whose tools then ran in an earlier run.
            turn = takewhile(lambda message: message.role != "user", reversed(request.messages))
            if any(not result.is_error for message in turn for result in message.tool_results):
                self.notes["tool_ran"] = True
        return answer

    async def ask(
        self,
        request: ModelRequest,
        real: Real[T],
        within: Context,
        *,
        about: About = ModelInfo,
        at: Path | None = None,
        signals: Signals = (),
    ) -> Answer[Outcome[ModelResponse], T]:
        """As `model`, for a call on the side, such as a summary. A block does not end the turn."""
        self.run.watcher = watcher_of(self.run)
        handler = _Handler(request.model, real, signals, about)
        outcome = await self.run.model(request, _HostRoute(handler), at=at, within=within)
        answer = handler.answer(self.run, outcome)
        if isinstance(outcome, Suspended):
            if self.resumes_models:
                raise outcome.result.failure()
            self.run.withdraw(outcome.site.path)
            raise cannot_wait(outcome.result.failure(), "This host cannot pause at a model call.")
        if not isinstance(outcome, Failed) or answer.untouched:
            return answer
        raise outcome.error

    async def tool(
        self,
        call: ToolCall,
        real: Real[T],
        within: Context,
        *,
        tools: Iterable[Tool] | None = None,
        history: tuple[Message, ...] = (),
        at: Path | None = None,
        signals: Signals = (),
    ) -> Answer[ToolResult, T]:
        """What the model is told. A pause raises `Paused`: keep `run.saved()` and `notes`."""

        def started(ctx: Context, call: ToolCall) -> Awaitable[tuple[Outcome[Any], T]]:
            self.notes["tool_ran"] = True
            return real(ctx, call)

        self.run.watcher = watcher_of(self.run)
        handler = _Handler(call.name, started, signals)
        outcome = await self.run.tool(
            call, handler, tools=tools, history=history, at=at, within=within
        )
        _, native, untouched = handler.answer(self.run, outcome)
        if isinstance(result := getattr(outcome, "value", None), ToolResult):
            if result.final:
                self.notes[f"final:{within.agent_name}"] = result.text
            if type(outcome.result) is Failure:
                return Answer(result)
            noted = result.value is not outcome.result.unwrap().value  # Of a reviewer's edit.
            return Answer(result, native, untouched and not noted)
        if isinstance(outcome, Refused):
            self.notes["refusal"] = outcome.value.text
            return Answer(unanswered(call, outcome.result.failure()))
        raise outcome.result.failure()


def cannot_wait(pause: HookError, why: str) -> HookError:
    """What to raise for a pause that the host has no way to resume."""
    return pause.replace(message=f"{pause.message} The call was not made. {why}".strip())


class _HostRoute(Route):
    def fitted(self, response: ModelResponse) -> ModelResponse:
        return response  # The host keeps the history, and gives each call its id.


class _Handler(Generic[T]):
    """The innermost handler of one call. It remembers what the host gave, or raised."""

    def __init__(
        self, name: str, real: Real[T], signals: Signals, about: About = ModelInfo
    ) -> None:
        self._about = about
        self.name, self._real, self._signals = name, real, signals
        self._attempts: list[tuple[Outcome[Any], T]] = []
        self._errors: list[HookError] = []
        self._signal: Exception | None = None

    @cached_property
    def _info(self) -> ModelInfo:
        try:
            return self._about()
        except AttributeError as error:  # Or a cache would take it for a model with no settings.
            raise TypeError("The host's model could not be described.") from error

    provider = property(lambda self: self._info.provider)
    base_url = property(lambda self: self._info.base_url)
    fingerprint = property(lambda self: self._info.fingerprint)

    async def __call__(self, ctx: Context, payload: ModelRequest | ToolCall) -> Outcome[Any]:
        try:
            if self._signal is None:
                result, native = await self._real(ctx, payload)
                self._attempts.append((result, native))
                if isinstance(payload, ModelRequest) and payload.model != self.name:
                    return result.map(lambda said: evolve(said, model=said.model or payload.model))
                return result
        except self._signals as signal:
            self._signal = signal
        except HookError as failure:
            return Failure(failure)
        except Exception as error:
            if isinstance(payload, ToolCall):
                return self._failed(ToolError(f"The tool {payload.name} failed."), error)
            return self._failed(failure_of(error), error)
        return Failure(Paused("The host interrupted this call."))

    def _failed(self, failure: HookError, error: Exception) -> Outcome[Any]:
        if not isinstance(failure, Blocked):
            self._errors.append(failure := failure.replace(cause=error))
        return Failure(failure)

    def answer(self, run: Run, outcome: Settled[Any]) -> Answer[Outcome[Any], T]:
        """What left the stack, with the attempt that it came from."""
        result = outcome.result
        failure = result.failure() if type(result) is Failure else None
        cause = failure and failure.cause
        if signal := self._signal or (cause if isinstance(cause, self._signals) else None):
            run.decide(outcome.site.path, *outcome.site.decisions)  # They hold when it comes again.
            raise signal
        if cause is not None and failure in self._errors:
            raise cause  # No layer dealt with it, so it goes on as it would have.
        for given, native in reversed(self._attempts):
            if given is result or (given == result and _text_data(given) == _text_data(result)):
                return Answer(result, native, True)
        return Answer(result, self._attempts[-1][1] if self._attempts else None)


def _text_data(result: Outcome[Any]) -> list[Any]:
    """The provider data of a response's text parts, which `==` does not look at."""
    message = getattr(result.value_or(None), "message", None)
    return [getattr(part, "provider", None) or None for part in message.parts] if message else []


@frozen(eq=False)
class Declared:
    """The handler of a `Tool` that only the host can run. `native` is the host's own tool."""

    native: Any = None

    def __call__(self, ctx: Context, call: ToolCall) -> ToolError:
        return ToolError(f"{call.name} is only declared here. The host runs it.")


def arguments(ctx: Context, call: ToolCall, given: Mapping[str, Any]) -> dict[str, Any]:
    """A plain copy of a call's final arguments, less the defaults that the model had not `given`.

    The host's tool then takes its real default, of which a schema has only the JSON form.
    """
    properties = ctx.tool.schema.get("properties", EMPTY) if ctx.tool else EMPTY
    required = ctx.tool.schema.get("required", ()) if ctx.tool else ()

    def is_default(name: str, value: Any) -> bool:
        schema = properties.get(name)
        default = schema.get("default", ...) if isinstance(schema, dict) else ...
        return name not in required and type(default) is type(value) and default == value

    return {
        name: thaw(value)
        for name, value in call.args.items()
        if given.get(name, ...) == value or not is_default(name, value)
    }


# The way back to a host's own objects, so that what no layer edited is exactly as it was.


class Originals(Generic[T]):
    """Our `messages`, each with the host's objects that it was made from."""

    def __init__(self, pairs: Iterable[tuple[Message, Sequence[T]]] = ()) -> None:
        self.messages: list[Message] = []
        self._sources: dict[int, Sequence[T]] = {}
        for message, sources in pairs:
            self.add(message, sources)

    def add(self, message: Message, sources: Sequence[T]) -> None:
        """Take one more message."""
        self.messages.append(message)
        self._sources[id(message)] = sources

    def written(
        self, messages: Iterable[Message], write: Callable[[Message], Iterable[T]]
    ) -> list[T]:
        """The host's form of these messages. Only the new and the edited go through `write`."""
        return [
            one for message in messages for one in self._sources.get(id(message)) or write(message)
        ]


def as_json(value: Any) -> Any:
    """JSON data for anything at all, as hosts allow live objects in most places."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def restored(edited: Any, seen: Any, original: Any) -> Any:
    """A plain copy of `edited`, with the objects of `original` wherever it is still as `seen`.

    Layers are shown JSON, while a host's value may hold an image, a date or a class.
    """
    if edited == seen:
        return original
    values = edited, seen, original
    if all(isinstance(one, dict) for one in values):
        return {
            key: restored(item, seen[key], original[key])
            if key in seen and key in original
            else thaw(item)
            for key, item in edited.items()
        }
    if all(isinstance(one, list) and len(one) == len(edited) for one in values):
        return list(map(restored, *values))
    return thaw(edited)


class ByIdentity(Generic[T]):
    """A value for each of a host's objects, which cannot be hashed, for as long as that lives."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[T, object]] = {}

    def __getitem__(self, owner: object) -> T:
        return self._values[id(owner)][0]

    def values(self) -> list[T]:
        """Those of the objects that are still alive, the oldest first."""
        return [value for value, _ in list(self._values.values())]

    def keep(self, owner: object, make: Callable[[], T]) -> T:
        """The owner's value, which is made if it has none."""
        values, key = self._values, id(owner)
        if key not in values:
            values.setdefault(key, (make(), weakref.ref(owner, partial(values.pop, key))))
        return values[key][0]


class Holding:
    """Gives a context variable a value, until the `with` block ends."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._token: Token[Any] = variable.set(value)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._token.var.reset(self._token)


def latest_question(messages: Sequence[Message]) -> Message | None:
    """The user's message that a turn is about, for `ctx.message`."""
    return next((message for message in reversed(messages) if message.role == "user"), None)


# A valid history, for a host that stores whatever happens and mends nothing.


def without_refusals(
    messages: Iterable[Message], forgettable: Callable[[Message], bool | None]
) -> list[Message]:
    """The messages without refusals, or the turns that were blocked before any tool ran.

    `forgettable` gives what the host kept of `HostTurn.forgettable`, or `None` for no refusal.
    """
    kept: list[Message] = []
    for message in messages:
        if (whole_turn := forgettable(message)) is None:
            kept.append(message)
        elif whole_turn:
            while kept and kept[-1].role != "user":
                kept.pop()
            while kept and kept[-1].role == "user":
                kept.pop()
    return kept


def answered(messages: Iterable[Message]) -> Iterator[Message]:
    """With a result for each call that a crash or a cancellation left open, as providers demand."""
    calls: tuple[ToolCall, ...] = ()
    for message in messages:
        if calls:
            known = {"", *[result.call_id for result in message.tool_results]}
            missing = [unanswered(call, INTERRUPTED) for call in calls if call.id not in known]
            if missing and message.tool_results:
                message = Message.tool(*message.tool_results, *missing)
            elif missing:
                yield Message.tool(*missing)
        yield message
        calls = message.tool_calls


# A host may have the model give a structured answer as a call. Layers see it as JSON text.


def as_schema(request: ModelRequest, names: Collection[str]) -> ModelRequest:
    """The request with an `output_schema` in place of its tool of one of these names."""
    for answer in request.tools:
        if answer.name in names:
            others = [tool for tool in request.tools if tool is not answer]
            return evolve(request, tools=others, output_schema=answer.schema)
    return request


def as_tool(edited: ModelRequest, original: ModelRequest, names: Collection[str]) -> ModelRequest:
    """The reverse, after the layers' edits."""
    for at, answer in enumerate(original.tools):
        if answer.name in names:
            tools = list(edited.tools)
            tools.insert(at, evolve(answer, schema=edited.output_schema or answer.schema))
            return evolve(edited, tools=tools, output_schema=None)
    return edited


def spelled_out(message: Message, names: Collection[str]) -> Message:
    """The message with its calls of these names as its text. Any other text becomes a thought."""

    def spelled(part: Part) -> Part:
        if isinstance(part, ToolCall) and part.name in names and part.malformed is None:
            return Text(as_text(part.args), {**part.provider, _ANSWER: part.name})
        if isinstance(part, str):
            return Thought(str(part), getattr(part, "provider", EMPTY))
        return part

    answers = any(call.name in names for call in message.tool_calls)
    return evolve(message, parts=map(spelled, message.parts)) if answers else message


def called_again(message: Message) -> Message:
    """The reverse, for each text that is still a JSON object."""

    def called(part: Part) -> Part:
        if isinstance(part, Text) and _ANSWER in part.provider:
            provider = dict(part.provider)
            with suppress(ValueError, TypeError):
                return ToolCall(provider.pop(_ANSWER), json.loads(part), provider=provider)
        return part

    return evolve(message, parts=map(called, message.parts))
