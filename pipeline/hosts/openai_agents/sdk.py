"""All that this host needs of the SDK and that the SDK does not offer. The extra pins its version.

An agent is told nothing of its run's session or `RunConfig`, whose model replaces its own. So eight
of the SDK's functions are intercepted. For an agent that is not wrapped, they do as they did.
"""

from collections.abc import Callable
from copy import copy
from functools import cache, wraps
from inspect import getclosurevars
from typing import Any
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
from agents.run_internal.run_cancellation import _tool_producer
from agents.run_internal.run_steps import NextStepInterruption
from agents.tool_context import ToolContext
from attrs import fields
from pydantic import ValidationError

from pipeline import HookError

_NO_AGENT = Agent[Any]("hookstack")  # A layer's interruption names it, and it never runs.

usage_of = model_retry._stream_result_usage  # Of a stream's last event, or of a model's exception.
close = model_retry._close_async_iterator_quietly


def intercept(run: Any, run_streamed: Any, get_model: Any, mcp_result: Any, kind_of: Any) -> None:
    """The first three are called in place of the SDK's own, which is their first argument."""
    plain_run, plain_streamed = AgentRunner.run, AgentRunner.run_streamed
    plain_model, plain_data = vars(run_loop)["get_model"], MCPUtil._extract_custom_data
    plain_agent, plain_calls = run_state._resolve_agent_from_data, run_state._checkpoint_invocations

    @wraps(plain_run)
    async def running(self: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
        return await run(plain_run.__get__(self), starting_agent, input, options)

    @wraps(plain_streamed)
    def streaming(self: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
        return run_streamed(plain_streamed.__get__(self), starting_agent, input, options)

    def custom_data(**given: Any) -> Any:  # Nothing else is shown `isError`.
        mcp_result(given["result"])
        return plain_data(**given)

    def stored_agent(data: Any, *args: Any, **options: Any) -> Any:
        found = plain_agent(data, *args, **options)
        return _NO_AGENT if found is None and data == {"name": _NO_AGENT.name} else found

    def storable_calls(response: Any, agent: Any) -> Any:  # None are, if `get_all_tools` is ours.
        if kind_of(agent) is not type(agent):
            agent = copy(agent)
            agent.__class__ = kind_of(agent)
        return plain_calls(response, agent)

    vars(run_state)["_resolve_agent_from_data"] = stored_agent
    vars(run_state)["_checkpoint_invocations"] = storable_calls
    setattr(AgentRunner, "run", running)  # noqa: B010
    setattr(AgentRunner, "run_streamed", streaming)  # noqa: B010
    setattr(MCPUtil, "_extract_custom_data", staticmethod(custom_data))  # noqa: B010
    vars(run_loop)["get_model"] = lambda agent, config: get_model(plain_model, agent, config)


def report_interrupted(spent: Callable[[], Any]) -> None:
    """Have the runner count what `spent` gives, when it gives up on a call and knows no usage."""
    plain_discard = model_retry._discard_model_response

    async def discard(task: Any, reported: dict[int, Any], attempt: int, **options: Any) -> None:
        try:
            await plain_discard(task, reported, attempt, **options)
        finally:
            if usage := spent():
                reported.setdefault(attempt, usage)

    def of_stream(last: object) -> Any:
        usage = spent()
        return usage_of(last) or usage

    vars(model_retry).update(_discard_model_response=discard, _stream_result_usage=of_stream)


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
        holder._agent_ref = ref(agent)


def resumed(state: RunState[Any, Any]) -> tuple[Any, Any]:
    """The context and the agent with which a run goes on."""
    return state._context, state._current_agent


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


def base_url(model: Any) -> str:
    """Where a model's requests go, if it says."""
    url = getattr(getattr(model, "_client", None) or model, "base_url", None)
    return str(url or "")


# Tools


class Invoker(tool._FailureHandlingFunctionToolInvoker):
    """An `on_invoke_tool` that stands for another tool's, also when `needs_approval` is asked."""

    def __init__(self, plain: FunctionTool) -> None:
        self.plain = plain

    def __agents_bind_function_tool__(self, function_tool: FunctionTool) -> Any:
        return self

    def _get_wrapped_callable(self) -> object:
        return getattr(self.plain, "__wrapped__", tool._MISSING_FUNCTION_TOOL_WRAPPED_CALLABLE)

    def prepare_arguments(self, input: str, tool_name: str) -> Any:
        """What the plain tool makes of them."""
        prepare = getattr(self.plain.on_invoke_tool, "prepare_arguments", None)
        return prepare and prepare(input, tool_name)


def parser_of(plain: FunctionTool) -> Callable[[Any], tuple[Any, Any]] | None:
    """For a tool made by `function_tool`: from JSON, its pydantic model and what to `supply`."""
    invoke = getattr(plain.on_invoke_tool, "_invoke_tool_impl", None)
    if not hasattr(invoke, "__agents_prepare_arguments__"):
        return None
    inner = getclosurevars(invoke).nonlocals  # type: ignore[arg-type]
    schema, owner = inner["schema"], inner["_prepare_arguments"]

    def parse(given: Any) -> tuple[Any, Any]:
        parsed = schema.params_pydantic_model(**given)
        return parsed, PreparedFunctionArguments(owner, "", *schema.to_call_args(parsed))

    return parse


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
    return ours.message if said == tool.default_tool_error_function(context, error) else said


class _TimedOut(str):
    """The SDK's own words for a timeout, which need not fit the tool's output schema."""


def reporting(plain: FunctionTool, failed: Callable[[Exception], None]) -> FunctionTool:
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

    made = copy(plain)  # With an invoker of its own, if that is the SDK's.
    invoker: Any = made.on_invoke_tool
    while isinstance(invoker, _MCPPolicyInvoker):
        invoker = invoker._invoke
    if type(invoker) is tool._FailureHandlingFunctionToolInvoker:
        body, invoker._invoke_tool_impl = invoker._invoke_tool_impl, noting
    made.timeout_error_function = on_timeout
    return made


async def invoke(plain: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
    """Run a tool as the SDK would. Its way reads a signature each time, so it is often skipped."""
    is_usual = type(plain.on_invoke_tool) is tool._FailureHandlingFunctionToolInvoker
    if is_usual and plain.timeout_seconds is None:
        return await plain.on_invoke_tool(context, arguments)
    result = await tool._invoke_function_tool_with_metadata(
        function_tool=plain, context=context, arguments=arguments, producer=_tool_producer()
    )
    timed_out = isinstance(result.output, _TimedOut)
    setattr(context, tool._DEFAULT_FAILURE_HANDLED_ATTR, timed_out or result.is_sdk_generated_error)
    return str(result.output) if timed_out else result.output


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


def let_interrupt(made: FunctionTool) -> None:
    """An MCP tool is made anew for each step. On resume, the SDK knows it again by its agent."""
    made._agent_instance = made._agent_instance or _NO_AGENT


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


def verdict(held: Any, call_id: str) -> tuple[bool | None, str]:
    """Whether a person approved the interruption of that id, and their message if they did not."""
    context = nested._nested_decision_state(held)._context
    for item in held.interruptions:
        if context and item.call_id == call_id:
            approved = context.get_approval_status(item.name, call_id, existing_pending=item)
            said = context.get_rejection_message(item.name, call_id, existing_pending=item)
            return approved, said or ""
    return None, ""


def _call(context: ToolContext[Any]) -> Any:
    return context.tool_call


def _scope(context: ToolContext[Any]) -> str | None:
    return nested.get_agent_tool_state_scope(context)
