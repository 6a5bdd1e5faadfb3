"""All that this host needs of the SDK and that the SDK does not offer. The extra pins its version.

An agent is told nothing of its run's session or `RunConfig`, whose model replaces its own. So some
of the SDK's functions are intercepted. For an agent that is not wrapped, they do as they did.
"""

import asyncio
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple
from weakref import ref

from agents import (
    Agent,
    AgentsException,
    FunctionTool,
    Handoff,
    ModelBehaviorError,
    RunContextWrapper,
    RunState,
    _debug,
    run_state,
    tool,
)
from agents import agent_tool_state as nested
from agents._function_tool_arguments import PreparedFunctionArguments
from agents.exceptions import _mark_error_data_redacted
from agents.items import ToolApprovalItem
from agents.mcp.util import MCPUtil, _MCPPolicyInvoker
from agents.models._run_context import defer_model_dispatch, take_model_dispatch
from agents.run import AgentRunner
from agents.run_internal import model_retry, run_loop, tool_execution
from agents.run_internal.run_cancellation import _create_callback_task, _in_run_scope, _stop_task
from agents.run_internal.run_cancellation import _scope as _run_scope
from agents.run_internal.run_steps import NextStepInterruption
from agents.tool_context import ToolContext
from agents.util import _error_tracing
from attrs import Factory, define, fields
from pydantic import ValidationError

from pipeline import HookError

_NO_AGENT = Agent[Any]("hookstack")  # A layer's interruption names it, and it never runs.

usage_of = model_retry._stream_result_usage  # Of a stream's last event, or of a model's exception.
start = _create_callback_task  # A run that is cancelled waits for such a task.
close = model_retry._close_async_iterator_quietly


def intercept(
    run: Any, run_streamed: Any, get_model: Any, call_tool: Any, on_mcp_error: Any, visit: Any
) -> None:
    """The first four are called in place of the SDK's own, which is their first argument.

    `visit` gives the run that is under way, with its `attempts` and `results`.
    """
    plain_run, plain_streamed = AgentRunner.run, AgentRunner.run_streamed

    @wraps(plain_run)
    async def running(self: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
        return await run(plain_run.__get__(self), starting_agent, input, options)

    @wraps(plain_streamed)
    def streaming(self: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
        return run_streamed(plain_streamed.__get__(self), starting_agent, input, options)

    def attempting(plain: Any, **given: Any) -> Any:
        if visit():
            visit().attempts = Attempts(given["turn_steering"], given["reported_usage"])
        return plain(**given)

    def custom_data(plain: Any, **given: Any) -> Any:  # Nothing else is shown `isError`.
        from agents.mcp._compat import result_is_error

        if result_is_error(given["result"]):
            on_mcp_error()
        return plain(**given)

    def stored_agent(plain: Any, data: Any, *args: Any, **options: Any) -> Any:
        found = plain(data, *args, **options)
        return _NO_AGENT if found is None and data == {"name": _NO_AGENT.name} else found

    class Batch(tool_execution._FunctionToolBatchExecutor):
        """When one call fails, another whose tool has returned may finish its layers."""

        def _stop_pending_tools(self, *, sibling_failure: bool) -> Any:
            for state in self.task_states.values() if sibling_failure and visit() else ():
                state.in_post_invoke_phase |= visit().results.spare(state.invoke_task)
            return super()._stop_pending_tools(sibling_failure=sibling_failure)

        async def _wait_post_invoke_tasks(self, tasks: Any) -> Any:
            if visit():
                await visit().results.wait()
            return await super()._wait_post_invoke_tasks(tasks)

    setattr(AgentRunner, "run", running)  # noqa: B010
    setattr(AgentRunner, "run_streamed", streaming)  # noqa: B010
    vars(tool_execution)["_FunctionToolBatchExecutor"] = Batch
    for owner, name, ours in [
        (run_loop, "get_model", get_model),
        (run_loop, "get_response_with_retry", attempting),
        (run_loop, "stream_response_with_retry", attempting),
        (tool_execution, "_invoke_function_tool_with_metadata", call_tool),
        (MCPUtil, "_extract_custom_data", custom_data),
        (run_state, "_resolve_agent_from_data", stored_agent),
    ]:
        setattr(owner, name, partial(ours, getattr(owner, name)))


def raisable(failure: HookError) -> HookError:
    """The failure as an `AgentsException` too. The SDK would put any other in a `UserError`."""
    if isinstance(failure, AgentsException):
        return failure
    kind = _raisable_kind(failure.__class__)  # type: ignore[arg-type]
    both: HookError = kind.__new__(kind)
    for name in [*(field.name for field in fields(type(failure))), *vars(failure)]:
        setattr(both, name, getattr(failure, name))
    both.__cause__ = failure.cause
    return both


@cache
def _raisable_kind(kind: type[HookError]) -> Any:
    def reduce(failure: HookError) -> Any:
        rebuild, (_, values) = kind.__reduce__(failure)
        return rebuild, (kind, {name: it for name, it in values.items() if name != "run_data"})

    members = {"run_data": None, "__setattr__": object.__setattr__, "__reduce__": reduce}
    return type(kind.__name__, (kind, AgentsException), members | {"__module__": kind.__module__})


# Agents


def agent_of(holder: FunctionTool | Handoff[Any, Any]) -> Any:
    """The agent that a tool runs or a handoff leads to, if that is known."""
    if isinstance(holder, FunctionTool):
        return None if holder._agent_instance is _NO_AGENT else holder._agent_instance
    return holder._agent_ref and holder._agent_ref()


def point_at(holder: FunctionTool | Handoff[Any, Any], agent: Any) -> None:
    """Have a stored `RunState` find this agent behind a tool or a handoff."""
    if isinstance(holder, FunctionTool):
        holder._agent_instance = agent
    else:
        holder._agent_ref = agent and ref(agent)


def twin(handoff: Handoff[Any, Any]) -> Any:
    """A handoff that shares all of this one's fields, but for the two that say where it leads."""
    made = object.__new__(_twin_kind(type(handoff)))  # type: ignore[arg-type]
    made.__dict__ = vars(handoff)
    return made


@cache
def _twin_kind(kind: Any) -> Any:
    members = {"__slots__": ("on_invoke_handoff", "_agent_ref")}
    return type(
        kind.__name__, (kind,), members | {"__getattr__": lambda _, name: getattr(kind, name)}
    )


@define
class Discovery:
    """In place of the method `get_all_tools`, for agents that still offer all their own tools.

    The SDK stores no call of a tool if it sees that the class overrides that method.
    """

    plain: Any
    ours: Any

    def __get__(self, agent: Any, kind: Any) -> Any:
        return self.plain if agent is None else partial(self.ours, agent)


def resumed(state: RunState[Any, Any]) -> tuple[Any, Any]:
    """The context and the agent with which a run goes on."""
    return state._context, state._current_agent


# Models


@define
class Attempts:
    """The runner's attempts at one model call."""

    _steering: Any = None
    _reported: dict[int, Any] = Factory(dict)
    count: int = 0

    @property
    def is_steerable(self) -> bool:
        """Whether new input may interrupt this attempt."""
        return bool(self._steering and self._steering._attempt and self._steering._attempt.signal)

    def answered(self, whole: Any, usage: Any) -> None:
        """Say what the model gave. The runner may give up on the call while that is in the stack.

        The usage then counts. And as without hooks, a steer drops no checkpoint or failed stream.
        """
        if usage is not None:
            self._reported[self._steering.requests if self._steering else self.count] = usage
        if self.is_steerable and (is_checkpoint(whole) or is_failure(whole)):
            self._steering._attempt.signal = None


def hand_on_dispatch(hooked: Any, model: Any) -> Callable[[], None]:
    """Let `model` report that a request went out. What this gives reports it, if it has not."""
    report = take_model_dispatch(hooked)
    if report is None:
        return lambda: None
    defer_model_dispatch(model, report)
    return lambda: (take_model_dispatch(model) or (lambda: None))()


def with_checks_of(model: Any, kind: Any) -> Any:
    """`kind`, with the checks of persistent reasoning that the runner seeks on a model's type."""
    names = "_reject_persistent_reasoning", "_require_deadline"
    return _with_checks(kind, *((name, getattr(type(model), name, None)) for name in names))


@cache
def _with_checks(kind: Any, *checks: tuple[str, Any]) -> Any:
    return type(kind.__name__, (kind,), {name: staticmethod(it) for name, it in checks if it})


def is_checkpoint(whole: Any) -> bool:
    """Whether a response, or a stream's last event, pauses the run for a later resume."""
    return bool(getattr(getattr(whole, "_agents_control", whole), "checkpoint_reason", None))


def is_failure(event: Any) -> bool:
    """Whether the runner raises when a stream has this event."""
    if getattr(getattr(event, "_agents_control", None), "rejected", False):
        return True
    failures = "response.failed", "response.incomplete", "response.error", "error"
    return getattr(event, "type", "") in failures and not is_checkpoint(event)


def cancel(task: asyncio.Task[Any]) -> None:
    """Pass on this task's cancellation. If that is for a timeout, the model's span says so."""
    if timeout := _error_tracing.get_current_task_model_timeout_error():
        _error_tracing.mark_model_timeout_task(task, timeout)
    _stop_task(task)


def base_url(model: Any) -> str:
    """Where a model's requests go, if it says."""
    url = getattr(getattr(model, "_client", None) or model, "base_url", None)
    return str(url or "")


# Tools


@define
class Results:
    """Those that tools have given and that have not left the stack, by the task of each call."""

    _left: dict[Any, asyncio.Future[None]] = Factory(dict)
    _spared: set[Any] = Factory(set)

    def add(self, task: Any) -> None:
        """Its tool has returned."""
        self._left.setdefault(task, asyncio.get_running_loop().create_future())

    def remove(self, task: Any) -> None:
        """Its result has left the stack, or a layer has dropped it."""
        if task in self._left:
            self._left.pop(task).set_result(None)
            if task in self._spared:
                _set_phase(task, "reporting")

    def spare(self, task: Any) -> bool:
        """Whether it has a result, and so is not to be cancelled when a parallel call fails."""
        if task in self._left:
            self._spared.add(task)
            _set_phase(task, "validating")  # As for an output guardrail, which may run an agent.
        return task in self._spared

    def is_spared(self, task: Any) -> bool:
        """Whether it outlives a run that has failed."""
        return task in self._spared

    async def wait(self) -> None:
        """Until they have all left."""
        if self._left:
            await asyncio.wait(self._left.values())


def _set_phase(task: Any, phase: Any) -> None:
    owner = _run_scope.get()
    if owner and task in owner.callbacks:
        owner.callbacks[task].phase = phase


def is_typed(plain: FunctionTool) -> bool:
    """Whether `function_tool` made it, so that it reads its arguments by a pydantic model."""
    body = getattr(plain.on_invoke_tool, "_invoke_tool_impl", None)
    return hasattr(body, "__agents_prepare_arguments__")


def parse(typed: Any, given: Any) -> tuple[Any, Any]:
    """From JSON, such a tool's pydantic model and what to `supply`."""
    body = typed.on_invoke_tool._invoke_tool_impl
    cells = dict(zip(body.__code__.co_freevars, body.__closure__, strict=True))
    schema, owner = cells["schema"].cell_contents, cells["_prepare_arguments"].cell_contents
    parsed = schema.params_pydantic_model(**given)
    return parsed, PreparedFunctionArguments(owner, "", *schema.to_call_args(parsed))


def supply(context: ToolContext[Any], prepared: Any, arguments: str) -> None:
    """Have the tool take values that are validated already, when it is called with `arguments`."""
    prepared.arguments, context._function_tool_arguments = arguments, prepared


def drops_nulls(plain: FunctionTool) -> bool:
    """Whether it is an MCP tool made strict. Its schema then requires what its calls leave out."""
    return plain.strict_json_schema and plain._mcp_server_ref is not None


def _invalid(name: str, arguments: str, cause: Any) -> Any:
    """What the SDK raises for such arguments. By default it says nothing of their values."""
    if cause is None:
        try:
            tool._parse_function_tool_json_input(tool_name=name, input_json=arguments)
        except ModelBehaviorError as malformed:
            return malformed
    elif not isinstance(cause, ValidationError):
        return cause
    error = ModelBehaviorError(f"Invalid JSON input for tool {name}")
    if _debug.DONT_LOG_TOOL_DATA:
        _mark_error_data_redacted(error)
    elif cause:
        error = ModelBehaviorError(f"{error}: {cause}")
        error.__cause__ = cause
    return error


async def own_complaint(plain: FunctionTool, context: ToolContext[Any], ours: HookError) -> str:
    """What the model is told of invalid arguments. The user may have words for it, or raise."""
    error = _invalid(context.tool_name, context.tool_arguments, ours.cause)
    said = await tool.maybe_invoke_function_tool_failure_error_function(
        function_tool=plain, context=context, error=error
    )
    if said is None:
        raise error
    if is_typed(plain):
        invoker: Any = plain.on_invoke_tool
        invoker._on_handled_error(plain, error, context.tool_arguments, context)  # For its span.
        return said
    return ours.message if said == tool.default_tool_error_function(context, error) else said


class _TimedOut(str):
    """The SDK's own words for a timeout, which need not fit the tool's output schema."""


def _reporting(plain: FunctionTool, failed: Callable[[Exception], None]) -> FunctionTool:
    """A copy that calls `failed` with each exception, before the tool makes a result of it."""

    async def noting(context: ToolContext[Any], arguments: str) -> Any:
        try:
            return await body(context, arguments)
        except Exception as error:
            failed(error)
            raise

    def on_timeout(context: RunContextWrapper[Any], error: Any) -> Any:
        failed(error)
        if plain.timeout_error_function:
            return plain.timeout_error_function(context, error)
        return _TimedOut(
            tool.default_tool_timeout_error_message(
                tool_name=plain.name, timeout_seconds=error.timeout_seconds
            )
        )

    made = object.__new__(type(plain))  # `copy` would check its schema again.
    vars(made).update(vars(plain))
    invoker: Any = plain.on_invoke_tool
    if bind := getattr(invoker, "__agents_bind_function_tool__", None):
        invoker = made.on_invoke_tool = bind(made)
    while isinstance(invoker, _MCPPolicyInvoker):
        invoker = invoker._invoke
    if type(invoker) is tool._FailureHandlingFunctionToolInvoker:
        body, invoker._invoke_tool_impl = invoker._invoke_tool_impl, noting
    made.timeout_error_function = on_timeout
    return made


async def invoke(
    plain: FunctionTool,
    context: ToolContext[Any],
    producer: Any,
    failed: Callable[[Exception], None],
    returned: Callable[[], None],
) -> Any:
    """Run a tool as the SDK would. One with a timeout has `returned` before its caller wakes."""
    made = _reporting(plain, failed)
    if is_typed(plain) and plain.timeout_seconds is None and not _in_run_scope():
        # The SDK's way would come to the same, after it has read a signature.
        tool._consume_function_tool_default_failure(context)
        output = await made.on_invoke_tool(context, context.tool_arguments)
        returned()
        return output
    result = await tool._invoke_function_tool_with_metadata(
        function_tool=made,
        context=context,
        arguments=context.tool_arguments,
        producer=producer,
        on_timed_return=returned,
    )
    returned()
    timed_out = isinstance(result.output, _TimedOut)
    setattr(context, tool._DEFAULT_FAILURE_HANDLED_ATTR, timed_out or result.is_sdk_generated_error)
    return str(result.output) if timed_out else result.output


def invoked(context: ToolContext[Any], output: Any) -> Any:
    """What the SDK expects of a call that gave this."""
    is_error = tool._consume_function_tool_default_failure(context)
    return tool._FunctionToolInvocationResult(output, is_error)


def replace_call(context: ToolContext[Any], name: str, arguments: str) -> None:
    """Have the context tell of the call that will really run."""
    context._function_tool_arguments = None
    context.tool_name, context.tool_arguments = name, arguments


async def objection(plain: FunctionTool, context: ToolContext[Any]) -> str | None:
    """What the tool's input guardrails say against the call."""
    agent: Any = context.agent
    return await tool_execution._execute_tool_input_guardrails(
        func_tool=plain, tool_context=context, agent=agent, tool_input_guardrail_results=[]
    )


def replace_result(context: ToolContext[Any], *, is_error: bool) -> None:
    """Drop what was kept beside the tool's own result. An error need not fit an output schema."""
    context._custom_data = None
    setattr(context, tool._DEFAULT_FAILURE_HANDLED_ATTR, is_error)


# Pauses. The SDK asks `needs_approval` before any layer has run. But a tool may also end with the
# interruptions of an agent that it ran, and is called again once they are decided.


def let_interrupt(own: FunctionTool) -> None:
    """A tool may be made anew for each step. On resume, the SDK knows it again by its agent."""
    own._agent_instance = own._agent_instance or _NO_AGENT


def interrupt(context: ToolContext[Any], own: FunctionTool, shown: Any) -> None:
    """Have this call of the tool `own` end in an interruption, whose `raw_item` is `shown`."""
    # With the caller as its agent, it would pass for one of `needs_approval`.
    item = ToolApprovalItem(own._agent_instance, shown)
    state: Any = RunState(RunContextWrapper(None), "", own._agent_instance)
    state._current_step = NextStepInterruption([item])
    nested.record_agent_tool_resume_state(_call(context), state, scope_id=_scope(context))


def interrupted(context: ToolContext[Any]) -> Any:
    """The paused run that this call holds, if any."""
    held = nested.peek_agent_tool_run_result(_call(context), scope_id=_scope(context))
    return held if nested._questions_to_offer(held) else None


def forget_interruption(context: ToolContext[Any]) -> None:
    """Have this call end in its result."""
    nested.drop_agent_tool_run_result(_call(context), scope_id=_scope(context))


class Verdict(NamedTuple):
    """What a person said of an interruption, and whether that is for later calls too."""

    approved: bool
    message: str
    always: bool


def verdict(state: RunState[Any, Any], item: ToolApprovalItem) -> Verdict | None:
    """That on a layer's interruption, which is the only one in its own state."""
    while inner := state._find_nested_approval_state(item):
        state, item = inner
    context: Any = state._context
    approved = context.get_approval_status(item.name, item.call_id, existing_pending=item)
    said = context.get_rejection_message(item.name, item.call_id, existing_pending=item)
    always = any(record.default_decision is not None for record in context._approvals.values())
    return None if approved is None else Verdict(approved, said or "", always)


def held_verdict(held: Any, call_id: str) -> Verdict | None:
    """That on the interruption of this id, in the paused run that a call holds."""
    item = next((item for item in held.interruptions if item.call_id == call_id), None)
    return item and verdict(nested._nested_decision_state(held), item)


def _call(context: ToolContext[Any]) -> Any:
    return context.tool_call


def _scope(context: ToolContext[Any]) -> str | None:
    return nested.get_agent_tool_state_scope(context)
