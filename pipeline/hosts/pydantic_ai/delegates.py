"""Agents that a tool runs. When one pauses, the tool's call does, and keeps a record of each.

On resume the tool's body starts again. Each agent that it runs is known by its name and prompt,
and goes on from its record: to its output if it had one, or else from where it stopped.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from inspect import isroutine
from typing import Any, get_type_hints

from attrs import evolve
from pydantic import TypeAdapter
from pydantic_ai import (
    ApprovalRequired,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequestNode,
    RunContext,
    UserError,
)
from pydantic_ai import messages as ai
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from pipeline import InvalidInput, ToolCall, ToolResult, thaw
from pipeline.hosts.pydantic_ai import pauses
from pipeline.hosts.pydantic_ai.messages import (
    History,
    last_response,
    read_call,
    read_response,
    read_result,
    read_return,
    written_response,
    written_return,
)
from pipeline.hosts.pydantic_ai.turn import AgentTurn, Caller, calling

Redact = Callable[[Any], Any]


class Delegation(Caller):
    """One attempt at a tool's call, and the agents that it runs."""

    def __init__(self, turn: AgentTurn, note: dict[str, Any], redact: Redact | None) -> None:
        super().__init__(turn)
        self.note, self._redact = note, redact
        self.records: list[Any] = note.pop("delegates", [])  # Those that no run has taken yet.
        self.delegates: list[Delegate] = []
        self.is_over = False
        note.pop("asks", None)

    def redacted(self, content: Any) -> Any:
        """As the layers round this call, and round those that led to it, would leave it."""
        content = self._redact(content) if self._redact else content
        outer = self.turn.caller
        return outer.redacted(content) if isinstance(outer, Delegation) else content

    async def run(self, body: Callable[[], Any]) -> Any:
        """The body's value. If a delegate waits, so does the call, whatever the body made of it."""
        if pauses.unanswered(_asks(self.records), self.turn.answers):
            raise self._suspended()
        try:
            with calling(self):
                value = await body()
        except Exception:
            if not any(one.asks for one in self.delegates):
                raise
        if not any(one.asks for one in self.delegates):
            return value
        await self.settle()
        self.records = [one.record() for one in self.delegates if one.key] + self.records
        raise self._suspended()

    async def settle(self) -> None:
        """Let the delegates that run beside a paused one end, so that their work is kept."""
        task = asyncio.current_task()
        while busy := [one for one in self.delegates if one.task not in (None, task)]:
            await asyncio.shield(asyncio.wrap_future(busy[0].ended))
        self.is_over = True

    def _suspended(self) -> ApprovalRequired:
        asks = _asks(self.records)
        self.note |= {"delegates": self.records, "asks": asks}
        return ApprovalRequired({"delegated": [one["metadata"] for one in asks]})

    def take(self, key: str, name: str) -> Any:
        """The record of the run that is starting, if it ran before the pause."""
        alike = [one for one in self.records if one["key"] == key]
        # If the body tried again after a failure, its first try now takes up the last.
        record = min(alike, key=lambda one: not (one["asks"] or "output" in one), default=None)
        if record:
            self.records.remove(record)
        elif _asks(self.records):
            raise InvalidInput(
                f"{self.note['name']} was resumed, and ran {name} with another prompt or history "
                "than before its pause, so that was not run. Give a delegate what changes, such "
                "as the time, in `instructions` or `deps`."
            )
        return record


def _asks(records: Sequence[Any]) -> list[pauses.Ask]:
    return [one for record in records for one in record["asks"]]


@dataclass(eq=False)
class Delegate(pauses.Resumed):
    """One run of an agent by a tool. It comes after the agent's own capabilities."""

    delegation: Delegation

    def __post_init__(self) -> None:
        self.key = ""
        self.asks: list[pauses.Ask] = []
        self.task: asyncio.Task[Any] | None = None  # While it runs.
        self.ended = Future[None]()  # A blocking tool's delegates are on other loops.

    @asynccontextmanager
    async def watching(self, run: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
        """The run. It raises `ApprovalRequired` if it ends with a layer's question open."""
        if self.delegation.is_over:
            raise ApprovalRequired
        self.task = asyncio.current_task()
        self.delegation.delegates.append(self)
        try:
            async with run as self._run:
                yield self._run
            self.asks = self._open_questions()
        except (UserError, ApprovalRequired):  # The first is for want of `DeferredToolRequests`.
            self.asks = self._open_questions()
            if not self.asks:
                raise
        finally:
            self.task = None
            self.ended.set_result(None)
        if self.asks:
            await self.delegation.settle()
            raise ApprovalRequired

    # Pausing

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """The callers' handlers may answer a layer's question, and then nothing has to stop."""
        ids = {note["id"] for note in self.turn.deferred.values() if self.turn.waits(note)}
        others = {call.tool_call_id for call in requests.approvals + requests.calls} - ids
        results = DeferredToolResults()
        left = requests.remaining(
            DeferredToolResults(approvals=dict.fromkeys(others, True), calls=dict.fromkeys(others))
        )
        caller = self.turn.caller
        while left and caller and (tools := caller.turn.ctx.tool_manager):
            results.update(await tools.resolve_deferred_tool_calls(left) or DeferredToolResults())
            left, caller = left.remaining(results), caller.turn.caller
        return results if results.approvals else None

    def _open_questions(self) -> list[pauses.Ask]:
        """All that the run stopped for, if a layer asks any of it."""
        turn = self.turn
        if not (self.key and any("asks" in n or turn.waits(n) for n in turn.deferred.values())):
            return []
        notes = {note["id"]: note for note in turn.deferred.values()}
        response, done = pauses.reopen(turn, self._run.all_messages())
        calls = [call for call in response.tool_calls if call.tool_call_id not in done]
        asks = [one for note in notes.values() for one in note.get("asks", ())]
        is_ours = bool(asks)
        for call in calls:
            note, tool = notes.get(call.tool_call_id, {}), turn.ctx.tools.get(call.tool_name)
            if not (note or (tool and tool.defer)):
                return []  # It failed.
            if "asks" not in note:
                is_ours |= bool(note) and turn.waits(note)
                outside = note.get("outside") or bool(tool and tool.kind == "external")
                asks.append(pauses.ask(read_call(call), note.get("metadata"), outside))
        return asks if is_ours else []

    def record(self) -> dict[str, Any]:
        """What the run has done, as JSON. What it was given is left out, as it is given again."""
        result, redacted = None if self.asks else self._run.result, self.delegation.redacted
        said = self._run.all_messages()
        due = None if result else last_response(said)
        messages = _dumped([_fit(one, redacted, one is not due) for one in said])
        places = {json.dumps(part): at for at, part in enumerate(self._given)}
        for message in messages:
            message["parts"] = [places.get(json.dumps(part), part) for part in message["parts"]]
        record = {"key": self.key, "messages": messages, "run": self._run.run_id}
        record |= {"asks": self.asks, "deferred": self.turn.deferred}
        return {**record, "output": self._packed(result.output)} if result else record

    def _packed(self, output: Any) -> tuple[int, Any]:
        """The output as JSON, and which of the agent's types gives it back."""
        for at, kind in enumerate(_kinds(self.turn.outputs)):
            with suppress(Exception):  # Any validator or serializer may object.
                adapter = TypeAdapter(kind)
                data = adapter.dump_json(output, by_alias=True, round_trip=True, warnings="error")
                if adapter.validate_json(data) == output:
                    kept = thaw(self.delegation.redacted(ToolResult(json.loads(data))).value)
                    adapter.validate_json(json.dumps(kept))
                    return at, kept
        raise UserError(
            f"{self.delegation.note['name']} cannot wait for an approval, so that call was not "
            f"made. One of its delegates gave a {type(output).__name__}, which cannot be kept as "
            "JSON. Give that agent's output, or its output function's, a type that can."
        )

    # Resuming

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        await super().after_node_run(ctx, node=node, result=result)
        if self.key:
            if isinstance(result, End) and self._open_questions():
                raise ApprovalRequired  # Before a stream can hand out `DeferredToolRequests`.
            return result
        messages = self._run.all_messages()
        given = [*messages, result.request] if isinstance(result, ModelRequestNode) else messages
        self._given = [part for message in _dumped(given) for part in message["parts"]]
        said = [self.delegation.redacted(message).text for message in History(given).messages]
        name = self.turn.stacks.name
        key = sha256(json.dumps([name, len(self._given), said]).encode()).hexdigest()
        record, self.key = self.delegation.take(key, name), key
        return self._restored(record, messages) or result if record else result

    def _restored(self, record: Any, messages: list[ai.ModelMessage]) -> Any:
        """Put the recorded messages in place, and give the step that comes next."""
        loaded = []
        for message in record["messages"]:
            parts = [self._given[one] if isinstance(one, int) else one for one in message["parts"]]
            run = self._run.run_id if message["run_id"] == record["run"] else message["run_id"]
            loaded.append({**message, "parts": parts, "run_id": run})
        if not ("output" in record or record["asks"] or len(loaded) > len(messages) + 1):
            return None  # It had done nothing.
        messages[:] = ai.ModelMessagesTypeAdapter.validate_json(json.dumps(loaded))
        turn = self.turn
        turn.deferred, turn.answers = record["deferred"], self.delegation.turn.answers
        if "output" in record:
            at, data = record["output"]
            kind = [*_kinds(turn.outputs)][at]
            return End(FinalResult(TypeAdapter(kind).validate_json(json.dumps(data))))
        response, done = pauses.reopen(turn, messages)
        calls = [call for call in response.tool_calls if call.tool_call_id not in done]
        if not record["asks"]:  # It failed, or was cancelled.
            if calls or messages[-1] is response:
                return CallToolsNode(replace(response, parts=calls) if done else response)
            return ModelRequestNode(messages.pop())  # type: ignore[arg-type]
        inner = {one["id"] for note in turn.deferred.values() for one in note.get("asks", ())}
        ids = {one["id"]: one["about"] for one in record["asks"] if one["id"] not in inner}
        own = pauses.renamed(turn.answers, ids)
        pauses.approve_waiting(turn, own)
        results: Any = {**own.to_tool_call_results(), **dict.fromkeys(done, "skip")}
        return CallToolsNode(response, results, own.metadata, tool_call_answered_by=own.answered_by)


def _dumped(messages: Sequence[ai.ModelMessage]) -> list[dict[str, Any]]:
    """Instructions are left out: they are made afresh for each request."""
    adapter, unkept = ai.ModelMessagesTypeAdapter, {"__all__": {"instructions"}}
    return json.loads(adapter.dump_json([*messages], exclude=unkept, fallback=str))  # type: ignore[no-any-return]


def _fit(message: ai.ModelMessage, redacted: Redact, is_finished: bool) -> ai.ModelMessage:
    """A message as it may be stored. A call that may yet run needs its arguments."""
    if isinstance(message, ai.ModelRequest):
        return replace(message, parts=[_fit_result(part, redacted) for part in message.parts])
    said = read_response(message)
    parts = [
        evolve(part, args=redacted(ToolResult(part.args)).value)
        if is_finished and isinstance(part, ToolCall)
        else part
        for part in redacted(said).parts
    ]
    kept = evolve(said, parts=parts)
    return message if kept == said else written_response(kept, message)


def _fit_result(part: Any, redacted: Redact) -> Any:
    if isinstance(part, ai.RetryPromptPart):
        said = read_result(part.content)
        return part if (kept := redacted(said)) == said else replace(part, content=kept.text)
    if not isinstance(part, ai.ToolReturnPart):
        return part
    kept = written_return(redacted(read_return(part)), part)
    return part if kept is part else replace(kept, metadata=None)  # That may have a copy.


def _kinds(outputs: Sequence[Any]) -> Iterator[Any]:
    """The types of the values that an agent's outputs give."""
    for output in outputs:
        with suppress(NameError):
            yield get_type_hints(output).get("return", Any) if isroutine(output) else output
    yield Any
