"""One of a host's model or tool calls, through a stack. Each adapter adds only the translation."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from itertools import takewhile
from typing import Any, Generic, NamedTuple

from attrs import evolve
from returns.result import Failure, Success
from typing_extensions import TypeVar

from pipeline.core.channel import Channel, Send
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Outcome, P, R
from pipeline.core.stack import Stack
from pipeline.formats import failure_of
from pipeline.hosts.shared.state import NOTE, HostRun, Invocation
from pipeline.runtime.services import Services
from pipeline.values.effects import Scope, Set
from pipeline.values.failures import Blocked, Crashed, Denied, HookError, ToolError
from pipeline.values.ids import new_id
from pipeline.values.messages import TextChunk, ToolCall, ToolResult
from pipeline.values.pauses import Paused
from pipeline.values.payloads import ModelRequest, ModelResponse, Tool
from pipeline.values.storage import SessionKey

Native = TypeVar("Native", default=Any)

_TOOL_RAN = Set(f"{NOTE}tool_ran", True)
_WITHHELD = "The call or its result was withheld by a policy."


def declared(
    name: str, description: str, schema: Mapping[str, Any], metadata: Mapping[str, Any]
) -> Tool:
    """One of a host's tools, as layers see it."""
    return Tool(name, description, schema, _declared_only, metadata=metadata)


def _declared_only(ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
    return Failure(ToolError(f"{call.name} is only declared here. The host runs it."))


def no_tool(call: ToolCall) -> ToolError:
    """What to raise for a call whose tool the host does not have."""
    return ToolError(f"There is no tool named {call.name!r}.")


class Answer(NamedTuple, Generic[R, Native]):
    """An outcome, and the host's own value that it came from, if the host was called."""

    outcome: Outcome[R]
    native: Native | None = None
    untouched: bool = False


# Makes the host's real call, and gives our form of its value beside the value itself.
Inner = Callable[[Context, P], Awaitable[tuple[Outcome[R], Native]]]


class HostCall(HostRun):
    """Runs calls through `hooks`. A failure that the host has no way to show is raised.

    `signals` are the exceptions by which the host steers itself. Layers see one as a pause, and
    cannot swallow it. `fixed` names the fields of a request that the host cannot change.
    """

    def __init__(
        self,
        hooks: Hooks,
        agent_name: str,
        key: SessionKey,
        invocation: Invocation,
        *,
        store: Services | None,
        scopes: Collection[Scope] = ("app", "user"),
        deps: Any,
        signals: tuple[type[Exception], ...] = (),
        fixed: Collection[str] = (),
    ) -> None:
        super().__init__(key, invocation, store, scopes, deps)
        self.hooks, self.agent_name = hooks, agent_name
        self._signals, self._fixed = signals, fixed

    async def model(
        self,
        request: ModelRequest,
        ask: Inner[ModelRequest, ModelResponse, Native],
        send: Send | None,
    ) -> Answer[ModelResponse, Native]:
        """A response, a block, or a failure that the host's model answered with."""

        async def model(ctx: Context, edited: ModelRequest) -> Any:
            for name in self._fixed:
                if getattr(edited, name) != getattr(request, name):
                    raise Crashed(f"This host cannot follow a layer's edit of `request.{name}`.")
            outcome, native = await ask(ctx, edited)
            self.spend((outcome.value_or(None) or outcome.failure()).usage)
            return outcome, native

        channel = Channel(send) if send else None
        ctx = Context(self, await self.apply(()), self.agent_name, (), channel)
        answer: Answer[ModelResponse, Native]
        if (refusal := self.noted("refusal")) is not None:
            answer = Answer(Failure(Blocked(refusal)))
        elif (final := self.noted(f"final:{self.agent_name}")) is not None:
            self.note(f"final:{self.agent_name}", None)
            await ctx.send(TextChunk(final))
            answer = Answer(Success(ModelResponse(final)))
        else:
            answer = await self._through(self.hooks.model, ctx, request, model, _model_error)
        match answer.outcome:
            case Failure(Blocked(message)):
                self.note("refusal", message)
                # A host may resume a turn, whose tools then ran in an earlier invocation.
                turn = takewhile(lambda it: it.role != "user", reversed(request.messages))
                if any(not result.is_error for it in turn for result in it.tool_results):
                    self.write(_TOOL_RAN)
            case Failure(failure) if not answer.untouched:
                raise _raised(failure)
        return answer

    async def tool(
        self, tool: Tool | None, call: ToolCall, run: Inner[ToolCall, ToolResult, Native]
    ) -> tuple[ToolResult, Native | None, bool]:
        """What the model is told, the host's own result, and whether the two are the same."""

        async def handler(ctx: Context, call: ToolCall) -> Any:
            self.write(_TOOL_RAN)
            return await run(ctx, call)

        def failed(error: Exception) -> HookError:
            return ToolError(f"The tool {call.name} failed.", cause=error)

        call = evolve(call, id=call.id or f"call_{new_id()}")
        ctx = Context(self, await self.apply(()), self.agent_name, (), None, tool, call.id)
        outcome, native, untouched = await self._through(
            self.hooks.tool, ctx, call, handler, failed
        )
        if isinstance(outcome, Success):
            if (result := outcome.unwrap()).final:
                self.note(f"final:{self.agent_name}", result.text)
            return result, native, untouched
        match failure := outcome.failure():
            case Blocked(message):  # The call needs a result, so the next model call ends the turn.
                self.note("refusal", message)
                return ToolResult(_WITHHELD, is_error=True), None, False
            case Denied(message) | ToolError(message):
                return ToolResult(message or "The call was refused.", is_error=True), None, False
        raise _raised(failure)

    @property
    def blocked(self) -> bool:
        """Whether the turn was refused, so that the refusal is the answer to each model call."""
        return self.noted("refusal") is not None

    @property
    def forgettable(self) -> bool:
        """Whether the turn was blocked before any tool ran, so that no model may see it again."""
        return self.blocked and not self.noted("tool_ran")

    @property
    def only_ran_a_tool(self) -> bool:
        """Whether `effects` tell nothing that a successful result in the history does not."""
        return self.effects == [_TOOL_RAN]

    async def _through(
        self,
        stack: Stack[P, R],
        ctx: Context,
        payload: P,
        inner: Inner[P, R, Native],
        explain: Callable[[Exception], HookError],
    ) -> Answer[R, Native]:
        attempts: list[tuple[Outcome[R], Native]] = []
        signals: list[BaseException] = []
        errors: list[HookError] = []

        async def host(ctx: Context, payload: P) -> Outcome[R]:
            try:
                if not signals:
                    attempts.append(attempt := await inner(ctx, payload))
                    return attempt[0]
            except self._signals as signal:
                signals.append(signal)
            except HookError as failure:
                return Failure(failure)
            except Exception as error:
                errors.append(explained := explain(error))
                return Failure(explained)
            return Failure(Paused("The host interrupted this call."))

        outcome = await stack.wrap(host)(ctx, payload)
        if signals:
            raise signals[0]
        if isinstance(outcome, Failure):
            failure = outcome.failure()
            if failure.cause and (failure in errors or isinstance(failure.cause, self._signals)):
                raise failure.cause  # No layer dealt with it, so it goes on as it would have.
        for given, native in reversed(attempts):
            if given == outcome:
                return Answer(outcome, native, True)
        return Answer(outcome, attempts[-1][1] if attempts else None)


def _raised(failure: HookError) -> HookError:
    if not isinstance(failure, Paused):
        return failure
    advice = "A host cannot wait for a person's decision, so the call was not made. Use our Runner."
    return evolve(failure, message=f"{failure.message} {advice}".strip())


def _model_error(error: Exception) -> HookError:
    """What any SDK raised, in terms that `retry` and `fallback` can act on."""
    failure = failure_of(error)
    if isinstance(failure, Blocked):
        return failure
    message = f"The model raised {type(error).__name__}. See this failure's `cause`."
    return evolve(failure, message=message, cause=error)  # Its own may hold a key.
