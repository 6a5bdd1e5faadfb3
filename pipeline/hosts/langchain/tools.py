"""LangChain's tool calls, through the tool stack."""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any, TypeAlias, cast

import jsonschema  # noqa: F401  # It reads files as it loads, which `langgraph dev` forbids on a loop.
from attrs import Factory, define, evolve, frozen
from langchain_core import tools as lc
from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolCallRequest, ToolInvocationError, ToolRuntime
from langgraph.types import Command
from pydantic import BaseModel, ValidationError, create_model
from returns.result import Success

from pipeline import (
    Context,
    Crashed,
    HookError,
    Outcome,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    thaw,
)
from pipeline.hosts.langchain.host import Host
from pipeline.hosts.langchain.messages import (
    History,
    from_result,
    redacted,
    reworded,
    to_result,
)
from pipeline.hosts.langchain.pauses import resumable
from pipeline.hosts.langchain.streams import ToolAudience
from pipeline.hosts.langchain.turn import Turn, messages_in, runtime_in, turn_for
from pipeline.hosts.langchain.views import (
    hooked,
    host_of,
    is_hooked,
    subclass,
    unhooked,
    unhooked_from,
    view,
)
from pipeline.hosts.translation import (
    ByIdentity,
    Declared,
    Holding,
    arguments,
    as_json,
    latest_question,
    restored,
)
from pipeline.runtime import on_thread, run_blocking
from pipeline.runtime.tools import as_result
from pipeline.values.pauses import Path

# Makes the real call, given its tool and LangChain's form of it.
Execute: TypeAlias = Callable[[Context, Any, Any], Awaitable[Any]]

_NO_ID = "call"  # For a call that has none, as LangChain then makes no message of its result.

# Tools as layers see them

_described = ByIdentity[Tool]()


def described(tool: BaseTool | dict[str, Any]) -> Tool | None:
    """Our form of a tool, unless it is one of the provider's own."""
    if not isinstance(tool, dict):
        return _described.keep(tool, lambda: _describe(tool))
    is_function = tool.keys() & {"function", "parameters", "input_schema", "properties"} or (
        "name" in tool and "type" not in tool
    )
    return _describe(tool) if is_function else None


def _describe(tool: Any) -> Tool:
    converted = convert_to_openai_tool(tool)
    declared = converted.get("function", converted)
    name, schema = declared["name"], as_json(declared.get("parameters", {}))
    metadata = as_json(getattr(tool, "metadata", None) or {})
    handler, model = Declared(), getattr(tool, "args_schema", None)
    if isinstance(model, type) and issubclass(model, BaseModel):
        # The tool's own has its validators, but may want arguments that LangGraph injects.
        shown: Any = tool.tool_call_schema
        if "runtime" in shown.model_fields:  # It is injected by its name alone.
            shown = create_model(name, __base__=shown, runtime=(Any, None))
        whole = model.model_fields.keys() == shown.model_fields.keys() - {"runtime"}
        handler = _Validated(None, name, model if whole else shown, tool.handle_validation_error)
    elif isinstance(tool, lc.Tool):  # It takes one argument, by any name.
        handler = _Validated(None, name, None, False)
    return Tool(name, declared.get("description", ""), schema, handler, metadata=metadata)


@frozen(eq=False)
class _Validated(Declared):
    """Settles arguments as the tool will, and words a mistake as LangChain does."""

    name: str = ""
    model: type[BaseModel] | None = None
    wording: Any = False

    def prepare(self, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        if self.model is None:
            return given, {}
        try:
            args = as_json(dict(self.model.model_validate(thaw(given))))
        except ValidationError as error:
            raise ToolError(self._worded(error, thaw(given))) from None
        if "runtime" not in given:
            args.pop("runtime", None)
        try:
            json.dumps(args, allow_nan=False)
        except ValueError:
            raise ToolError("Invalid arguments. A number must be finite.") from None
        return args, {}

    def _worded(self, error: ValidationError, args: dict[str, Any]) -> str:
        if not self.wording:
            return ToolInvocationError(self.name, error, args, error.errors()).message
        if callable(self.wording):
            return str(self.wording(error))
        return self.wording if isinstance(self.wording, str) else "Tool input validation error"


def _arguments(ctx: Context, call: ToolCall, asked: ToolCall) -> dict[str, Any]:
    """What to give the tool, so that it gets what the layers saw. No validator runs on its own
    output, and a default that differs each time keeps the value that they saw."""
    handler = ctx.tool and ctx.tool.handler
    if not (isinstance(handler, _Validated) and handler.model and ctx.final):
        return arguments(ctx, call, asked.args)
    fields = handler.model.model_fields
    made = [name for name in call.args if name in fields and fields[name].default_factory]
    return thaw({name: call.args[name] for name in made} | dict(ctx.final.given))  # type: ignore[no-any-return]


# A call


@define
class _Attempt:
    """The call that the stack has let through, and what its tool `returned`."""

    turn: Turn
    audience: ToolAudience
    call: dict[str, Any]
    judged: Any  # The arguments, out of the reach of a middleware that edits them in place.
    returned: list[Any] = Factory(list)


_attempt: ContextVar[_Attempt | None] = ContextVar("hookstack_langchain_tool", default=None)


async def call_tool(turn: Turn, given: ToolCallRequest, handler: Any) -> Any:
    """What `wrap_tool_call` returns. `handler` takes a context and a request."""
    config = given.runtime.config
    tools = [*given.runtime.tools, *filter(None, [given.tool])]

    def execute(ctx: Context, tool: Any, call: Any) -> Any:
        if not turn.host.hooks.tool:
            return handler(ctx, replace(given, tool=tool and unhooked_from(tool, turn.host)))
        runtime = replace(
            given.runtime,
            config=config.copy(),
            stream_writer=runtime_in(config).stream_writer,
            tools=[checked(other, turn.host) for other in given.runtime.tools],
        )
        tool = tool and checked(tool, turn.host)
        return handler(ctx, replace(given, tool_call=call, tool=tool, runtime=runtime))

    # A middleware may have put another tool in the place of the one that the call names.
    asked = given.tool_call | ({"name": given.tool.name} if given.tool else {})
    return await _through(turn, config, tools, asked, execute)


async def _through(
    turn: Turn, config: RunnableConfig, tools: Sequence[BaseTool], given: Any, execute: Execute
) -> Any:
    """Run LangChain's form of a call, and give its form of what left the stack."""
    asked = ToolCall(given["name"], as_json(given["args"]), given["id"] or "")
    by_name, has_layers = {tool.name: tool for tool in tools}, bool(turn.host.hooks.tool)
    history = tuple(History(None, messages_in(config), turn.known).messages) if has_layers else ()
    audience = ToolAudience(config if has_layers else {}, by_name.get(asked.name), asked)
    shown: dict[int, BaseException] = {}  # What to raise in place of each exception.

    async def real(ctx: Context, call: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        args = restored(_arguments(ctx, call, asked), asked.args, given["args"])
        attempt = _Attempt(
            turn, audience, {**given, "name": call.name, "args": args}, as_json(args)
        )
        try:
            with Holding(_attempt, attempt), audience.held() if has_layers else nullcontext():
                native = await execute(ctx, by_name.get(call.name), attempt.call)
        except Exception as error:
            shown[id(error)] = reworded(ctx, error)
            raise
        return _read(ctx, _with_messages(native), asked.id, attempt.returned)

    async def answer(at: Path) -> Any:
        await turn.greet(config)
        result, output, untouched = await turn.calls.tool(
            asked,
            real,
            turn.within(config, latest_question(history)),
            tools=filter(None, map(described, by_name.values())) if has_layers else (),
            history=history,
            at=at,
            signals=(GraphBubbleUp,),
        )
        if untouched:
            await audience.release()
            return output
        new = to_result(evolve(result, name=asked.name, call_id=asked.id))
        old = _answer_in(output, asked.id)
        return _replaced(output, old, _edited(old, new)) if old else new

    try:
        with turn.calling(is_tool=True) as call:
            try:
                output = await resumable(call, asked, config, answer)
            except GraphBubbleUp:
                call.effects.clear()  # They are in the pause's record, or will be made again.
                raise
    except BaseException as error:
        await audience.fail(told := shown.get(id(error), error))
        if told is error:
            raise
        raise told from None
    await audience.end(output)
    # A result that is no error shows by itself that its tool ran.
    succeeded = isinstance(output, ToolMessage) and output.status == "success"
    turn.write(config, unless_only="tool_ran" if succeeded else "")
    return output


def _read(
    ctx: Context, native: Any, id: str, returned: list[Any]
) -> tuple[Outcome[ToolResult], Any]:
    """Layers get the data that a tool returned, where LangChain could make only a `str` of it."""
    message = _answer_in(native, id)
    for other in _messages(native):
        native = _replaced(native, other, redacted(ctx, other)) if other is not message else native
    if message is None:
        return Success(ToolResult(None)), native
    if (artifact := redacted(ctx, message).artifact) is not message.artifact:
        old, message = message, message.model_copy(update={"artifact": artifact})
        native = _replaced(native, old, message)
    result = from_result(message)
    for value in returned[-1:]:
        if not isinstance(value, str) and message.content in (str(value), _scalar(value)):
            with suppress(HookError):
                data = as_result(value)
                result = evolve(result, value=data.value, media=data.media)
            if result.media:
                shown = message.model_copy(update={"content": to_result(result).content})
                native = _replaced(native, message, shown)
    return Success(result), native


def _scalar(value: Any) -> str | None:
    return json.dumps(value) if value is None or isinstance(value, bool) else None


def _listed(output: Any) -> list[Any]:
    return output if isinstance(output, list) else [output]


def _with_messages(output: Any) -> Any:
    """A `Command` may have its messages as dicts or tuples."""
    if isinstance(output, list):
        return list(map(_with_messages, output))
    if not all(isinstance(one, BaseMessage) for one in _messages(output)):
        messages = convert_to_messages(_messages(output))
        return replace(output, update={**output.update, "messages": messages})
    return output


def _messages(output: Any) -> list[Any]:
    """Those in a message, a `Command`, or a list of those."""
    if isinstance(output, list):
        return [message for item in output for message in _messages(item)]
    if isinstance(output, Command) and isinstance(output.update, dict):
        return _listed(output.update.get("messages", []))
    return [output] if isinstance(output, BaseMessage) else []


def _answer_in(output: Any, id: str) -> ToolMessage | None:
    return next(
        (one for one in _messages(output) if getattr(one, "tool_call_id", None) == id), None
    )


def _edited(old: ToolMessage, new: ToolMessage) -> ToolMessage:
    """No layer sees an `artifact`, so one that repeats any word that they removed is dropped."""

    def words(value: object) -> set[str]:
        return set(re.findall(r"\w+", str(value)))

    repeats = (words(old.content) - words(new.content)) & words(old.artifact)
    changes = {"content": new.content, "status": new.status}
    return old.model_copy(update=changes | {"artifact": None if repeats else old.artifact})


def _replaced(output: Any, old: ToolMessage, new: ToolMessage) -> Any:
    if output is old or new is old:
        return new if output is old else output
    if isinstance(output, list):
        return [_replaced(item, old, new) for item in output]
    if isinstance(output, Command) and old in _messages(output):
        messages = _replaced(_messages(output), old, new)
        return replace(output, update={**output.update, "messages": messages})  # type: ignore[dict-item]
    return output


# Tools that bring the stack with them


def hooked_tool(tool: BaseTool, host: Host) -> BaseTool:
    """The tool with `host`'s stack round each of its calls."""
    return hooked(tool, _Hooked, host)


def checked(tool: BaseTool, host: Host) -> BaseTool:
    """The tool for the middlewares inside ours. If one changes the call, it is judged again."""
    real: BaseTool = unhooked_from(tool, host)
    return hooked(real, _Hooked, None)


@cache
def _noting(kind: Any) -> Any:
    """The class with a note of what each call returns, before LangChain makes a message of it."""

    def noted(tool: BaseTool, value: Any) -> Any:
        if attempt := _attempt.get():
            is_pair = tool.response_format == "content_and_artifact" and isinstance(value, tuple)
            attempt.returned += value[:1] if is_pair else [value]
        return value

    @wraps(kind._run)
    def run(self: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        return noted(self, kind._run(self, *args, **kwargs))

    @wraps(kind._arun)
    async def arun(self: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        return noted(self, await kind._arun(self, *args, **kwargs))

    return subclass(kind, _run=run, **({} if kind._arun is BaseTool._arun else {"_arun": arun}))


class _Hooked:
    """For a `BaseTool`."""

    def invoke(self: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
        if _is_judged(self, input):
            if (attempt := _attempt.get()) and attempt.audience.awaits_start:
                run_blocking(attempt.audience.start(self))
            return _real(self).invoke(input, config, **kwargs)

        def invoke(ctx: Context, *given: Any) -> Awaitable[Any]:
            return on_thread(lambda _: _real(self).invoke(*given, **kwargs), ctx)

        return run_blocking(_invoked(self, input, config, invoke))

    async def ainvoke(self: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
        invoke: Any = partial(_real(self).ainvoke, **kwargs)
        if _is_judged(self, input):
            if attempt := _attempt.get():
                await attempt.audience.start(self)
            return await invoke(input, config)
        return await _invoked(self, input, config, lambda ctx, *given: invoke(*given))

    def run(self, tool_input: Any, *_: Any, **options: Any) -> Any:
        return self.invoke(*_as_invocation(self, tool_input, options))

    async def arun(self, tool_input: Any, *_: Any, **options: Any) -> Any:
        return await self.ainvoke(*_as_invocation(self, tool_input, options))


def _as_invocation(tool: Any, args: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    own = {name: options.get(name) for name in ("callbacks", "tags", "metadata", "run_name")}
    config = {**(options.get("config") or {}), **{k: v for k, v in own.items() if v}}
    id = options.get("tool_call_id")
    return {"type": "tool_call", "name": tool.name, "args": args, "id": id} if id else args, config


def _real(tool: BaseTool) -> BaseTool:
    real: BaseTool = unhooked(tool)
    return real if is_hooked(real) else view(real, _noting(type(real)))


def _split(tool: BaseTool, args: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that a model gives, and those that LangGraph has injected."""
    if not isinstance(args, dict):
        return {next(iter(tool.args), "input"): args}, {}
    injected = {name for name, value in args.items() if isinstance(value, ToolRuntime)}
    injected |= tool._injected_args_keys
    if not isinstance(shown := tool.tool_call_schema, dict):
        every = get_all_basemodel_annotations(tool.get_input_schema())
        injected |= every.keys() - get_all_basemodel_annotations(shown).keys()
    own = {name: value for name, value in args.items() if name not in injected}
    return own, {name: args[name] for name in args.keys() - own.keys()}


def _is_call(input: Any) -> bool:
    return isinstance(input, dict) and input.get("type") == "tool_call"


def _is_judged(tool: BaseTool, input: Any) -> bool:
    attempt = _attempt.get()
    if host_of(tool) or attempt is None:
        return host_of(tool) is None
    if not _is_call(input) or tool.name != attempt.call["name"]:
        return False
    given, judged = input["args"], attempt.judged
    return bool(given == judged or as_json(_split(tool, given)[0]) == _split(tool, judged)[0])


async def _invoked(tool: BaseTool, input: Any, config: Any, invoke: Any) -> Any:
    config, host, outer = ensure_config(config), host_of(tool), _attempt.get()
    turn = turn_for(host, config) if host else cast("_Attempt", outer).turn
    args, injected = _split(tool, input["args"] if _is_call(input) else input)
    id = input["id"] if _is_call(input) else None
    given = {"type": "tool_call", "name": tool.name, "args": args, "id": id or _NO_ID}
    returned: list[Any] = []

    async def execute(ctx: Context, found: Any, call: Any) -> Any:
        if found is None:
            raise Crashed(f"A layer made {tool.name} a call of another tool, which is not here.")
        attempt = cast("_Attempt", _attempt.get())
        await attempt.audience.start()
        output = await invoke(ctx, {**call, "args": call["args"] | injected}, config)
        if id is None and isinstance(output, ToolMessage) and attempt.returned:
            returned[:] = [output.content, attempt.returned[-1]]
            is_json = type(returned[1]) in (int, float, bool, type(None))
            return output.model_copy(update={"artifact": [*returned] if is_json else None})
        return output

    output = await _through(turn, config, [tool], given, execute)
    if id or not isinstance(output, ToolMessage):
        return output
    # With no call's id, LangChain gives the bare value. After a pause, the artifact has that.
    content, value = returned or output.artifact or (None, None)
    if content == output.content:
        return value
    return from_result(output).text if output.status == "error" else thaw(from_result(output).value)
