"""LangChain's tool call, through the tool stack."""

import re
from dataclasses import replace
from typing import Any

from attrs import evolve
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from returns.result import Success

from pipeline import Context, Outcome, Tool, ToolCall, ToolResult
from pipeline.hosts.langchain.messages import as_json, from_result, to_result
from pipeline.hosts.langchain.state import update_of
from pipeline.hosts.langchain.streams import retold
from pipeline.hosts.shared import Beside, HostCall, declared
from pipeline.values.frozen import EMPTY, thaw

_described = Beside[Tool]()


def described(tool: BaseTool | dict[str, Any] | None) -> Tool | None:
    """Our form of a tool, unless it is one of the provider's own."""

    def describe(tool: Any) -> Tool:
        it = convert_to_openai_tool(tool)["function"]
        metadata = as_json(getattr(tool, "metadata", None) or {})
        return declared(
            it["name"], it.get("description", ""), it.get("parameters", EMPTY), metadata
        )

    if isinstance(tool, BaseTool):
        return _described.keep(tool, lambda: describe(tool))
    return describe(tool) if tool and tool.keys() & {"function", "parameters"} else None


async def call_tool(call: HostCall, given: ToolCallRequest, handler: Any) -> Any:
    """What `wrap_tool_call` returns. `handler` takes a context and a request."""
    asked = ToolCall(given.tool_call["name"], given.tool_call["args"], given.tool_call["id"] or "")
    config, written = given.runtime.config, list[Any]()
    # No layer sees what a tool writes to the `custom` stream, so that waits for their verdict.
    writer = written.append if call.hooks.tool else given.runtime.stream_writer

    async def run(ctx: Context, edited: ToolCall) -> tuple[Outcome[ToolResult], Any]:
        written.clear()
        tools = {tool.name: tool for tool in given.runtime.tools}
        request = replace(
            given,
            tool_call={**given.tool_call, "name": edited.name, "args": thaw(edited.args)},
            tool=given.tool if edited.name == asked.name else tools.get(edited.name),
            runtime=replace(given.runtime, config=config.copy(), stream_writer=writer),
        )
        native = await handler(ctx, request)
        message = _answer_in(native, asked.id)
        return Success(from_result(message) if message else ToolResult(None)), native

    async def through() -> Any:
        result, native, untouched = await call.tool(described(given.tool), asked, run)
        if untouched:
            for item in written:
                given.runtime.stream_writer(item)
            return native
        new = to_result(evolve(result, name=asked.name, call_id=asked.id))
        old = _answer_in(native, asked.id)
        return _replaced(native, old, _edited(old, new)) if old else new

    output = await (retold(config, asked, writer, through) if call.hooks.tool else through())
    # A result that is no error shows that its tool ran, so it can stay a plain message.
    succeeded = isinstance(output, ToolMessage) and output.status == "success"
    if not (update := update_of(call)) or (succeeded and call.only_ran_a_tool):
        return output
    if isinstance(output, ToolMessage):
        return Command(update={"messages": [output], **update})
    return [*_listed(output), Command(update=update)]


def _listed(output: Any) -> list[Any]:
    return output if isinstance(output, list) else [output]


def _messages(output: Any) -> list[Any]:
    if not isinstance(output, Command):
        return [output]
    return _listed(output.update.get("messages", [])) if isinstance(output.update, dict) else []


def _answer_in(output: Any, id: str) -> ToolMessage | None:
    """The call's result, in a message, a `Command`, or a list of those."""
    messages = [message for it in _listed(output) for message in _messages(it)]
    return next((it for it in messages if getattr(it, "tool_call_id", None) == id), None)


def _edited(old: ToolMessage, new: ToolMessage) -> ToolMessage:
    """No layer sees an `artifact`, so one that repeats any word that they removed is dropped."""

    def words(value: object) -> set[str]:
        return set(re.findall(r"\w+", str(value)))

    repeats = (words(old.content) - words(new.content)) & words(old.artifact)
    changes = {"content": new.content, "status": new.status}
    return old.model_copy(update=changes | {"artifact": None if repeats else old.artifact})


def _replaced(output: Any, old: ToolMessage, new: ToolMessage) -> Any:
    if output is old:
        return new
    if isinstance(output, list):
        return [_replaced(it, old, new) for it in output]
    if isinstance(output, Command) and old in _messages(output):
        messages = _replaced(_messages(output), old, new)
        return replace(output, update={**output.update, "messages": messages})  # type: ignore[dict-item]
    return output
