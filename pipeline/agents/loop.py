"""The agent loop: ask the model, run the calls that it makes, and ask again."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import Any

from attrs import define
from returns.result import Failure, Success

from pipeline.agents import drafts
from pipeline.agents.agent import Delegate
from pipeline.agents.plan import BoundAgent
from pipeline.agents.template import render
from pipeline.agents.turn import Frame, Turn, first_failure
from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.runtime import Answered, Failed, Refused, Settled, Suspended, run_tool, unanswered
from pipeline.runtime.tools import TRANSFER
from pipeline.stores.base import Transfer
from pipeline.values.events import ToolFinished, ToolStarted
from pipeline.values.failures import Crashed, HookError, InvalidInput, LimitExceeded, ToolError
from pipeline.values.ids import new_id
from pipeline.values.messages import Message, TextChunk, ToolCall, ToolResult
from pipeline.values.pauses import Path
from pipeline.values.payloads import Handoff, ModelRequest, Reply, Tool

MAX_CALLS = 1000  # In one model message.
_TOLD = (Answered, Refused)
_TRANSFERRED = "The conversation was handed over."

# Runs the agent of that name as a tool, in a tool call's context.
Delegating = Callable[["Conversation", str, Context, ToolCall], Awaitable[Outcome[ToolResult]]]


@define(eq=False, repr=False)
class Conversation:
    """One attempt of one agent. `ctx` is that of its `agent` stack."""

    turn: Turn
    bound: BoundAgent
    ctx: Context
    frame: Frame
    delegate: Delegating
    messages: tuple[Message, ...] = ()  # All that came before its reply, once it has one.

    async def converse(self, path: Path) -> Outcome[Reply]:
        """What an agent does inside its `agent` stack."""
        turn, bound, messages = self.turn, self.bound, self.frame.messages
        name = bound.agent.name
        results: tuple[ToolResult, ...] | Outcome[Any]
        for round in count():
            here = (*path, round)
            try:
                tools = await self._listed() if bound.toolsets else bound.offered
                asked = await self._ask(here, messages, tools)
            except HookError as failure:
                return Failure(failure)
            if not isinstance(asked, Message):
                return asked
            message = asked
            if not (calls := message.tool_calls):
                break
            messages += (message,)
            if len(calls) == 1 and calls[0].name not in bound.transfers:
                only = await self._answer((*here, 0), calls[0], messages, tools)
                if not isinstance(only, ToolResult):
                    return only
                results, final = (only,), only if only.final else None
            else:
                results = await self._answer_together(here, calls, messages, tools)
                if not isinstance(results, tuple):
                    return results
                if transfer := turn.transfers.get(self.ctx.site.path):
                    reply = Reply(agent_name=name, handoff=transfer.target, usage=turn.run.usage)
                    return Success(reply)
                final = next((result for result in results if result.final), None)
            answered = Message("tool", results)
            messages += (answered,)
            if final:
                message = Message.model(final.text)
                await self.ctx.send(TextChunk(message.text, name, f"{self.ctx.call_key}final/"))
                break
            turn.journal.rounds[here] = answered
        self.messages = messages
        return Success(Reply(message=message, agent_name=name, usage=turn.run.usage))

    async def _listed(self) -> tuple[Tool, ...]:
        agent = self.bound.agent.name
        listed = [tool for toolset in self.bound.toolsets for tool in await toolset.list_tools()]
        tools = (*listed, *self.bound.offered)
        for name, number in Counter(tool.name for tool in tools).items():
            if number > 1:
                advice = "Give its Toolset a `prefix`."
                raise InvalidInput(f"{agent} has two tools named {name!r}. {advice}")
        renamed = {
            tool.name: tool.metadata["mcp"]["name"] for tool in listed if "mcp" in tool.metadata
        }
        try:
            self.turn.plan.spellings[agent].check([tool.name for tool in tools], renamed)
        except ValueError as misspelt:
            raise InvalidInput(str(misspelt)) from None
        return tools

    async def _ask(
        self, path: Path, messages: tuple[Message, ...], tools: tuple[Tool, ...]
    ) -> Message | Outcome[Reply]:
        """The model's next message, entered in the journal; or the failure that ends the agent."""
        turn, bound = self.turn, self.bound
        agent = bound.agent
        if turn.pause and isinstance(replayed := turn.journal.get(path), Message):
            return turn.drafts[path].message if path in turn.drafts else replayed
        if turn.handovers and (target := turn.handovers.pop(agent.name, None)):
            asking = Message.model(ToolCall(TRANSFER + target, id=f"call_{new_id()}"))
            return await drafts.keep(turn, self.ctx, path, asking, agent.name, self.ctx.call_key)
        request = ModelRequest(
            messages,
            render(agent.instructions, turn.run.state),
            tools,
            bound.output_schema,
            bound.model.name,
            agent.settings,
            agent.provider_tools,
        )
        outcome = await turn.run.model(request, bound.model, at=path, within=self.ctx)
        if not isinstance(outcome, Answered):
            return outcome.result
        message = outcome.value.message
        if not message.tool_calls:
            if turn.plan.wraps_replies:  # A layer may yet pause on the reply.
                turn.journal.note(path, self.ctx.redacted(message))
        elif message.text or self.ctx.redactions:
            return await drafts.keep(turn, self.ctx, path, message, agent.name, outcome.site.key)
        else:
            await turn.journal.write(path, message)
        return message

    async def _answer_together(
        self,
        path: Path,
        calls: Sequence[ToolCall],
        seen: tuple[Message, ...],
        tools: tuple[Tool, ...],
    ) -> tuple[ToolResult, ...] | Outcome[Any]:
        """The results in order, or the failure that ends the agent.

        Tools run at once, and none is cancelled for another's failure. A handoff waits for them.
        """
        if len(calls) > MAX_CALLS:
            return Failure(LimitExceeded(f"The model made over {MAX_CALLS} calls in one message."))
        async with asyncio.TaskGroup() as group:
            tasks = {
                index: group.create_task(self._answer((*path, index), call, seen, tools))
                for index, call in enumerate(calls)
                if call.name not in self.bound.transfers
            }
        results: list[Any] = [
            tasks[index].result() if index in tasks else _transferred(call)
            for index, call in enumerate(calls)
        ]
        if (failure := first_failure(results)) is not None:
            return failure
        for index, call in enumerate(calls):
            if index not in tasks:
                messages = (*seen, Message("tool", results))
                results[index] = result = await self._answer((*path, index), call, messages, tools)
                if not isinstance(result, ToolResult):
                    return result
        return tuple(results)

    async def _answer(
        self, path: Path, call: ToolCall, seen: tuple[Message, ...], tools: tuple[Tool, ...]
    ) -> ToolResult | Outcome[Any]:
        """One call's stored result, or the failure that ends the agent."""
        turn = self.turn
        if turn.pause and isinstance(finished := turn.journal.get(path), ToolResult):
            if transferred := turn.journal.get((*path, 0)):
                turn.transfers[self.ctx.site.path] = transferred
            return finished
        outcome: Settled[ToolResult]
        if call.name not in self.bound.transfers:
            listed = tools if self.bound.toolsets else None
            start = self._announced if turn.emit else self._start
            outcome = await turn.run.tool(
                call, start, tools=listed, history=seen, at=path, within=self.ctx
            )
        elif self.ctx.site.path in turn.transfers:
            result = unanswered(call, ToolError("Only one handoff can be made at a time."))
            await turn.journal.write(path, result)
            return result
        else:
            outcome = await self._hand_off(path, call, seen)
        if isinstance(outcome, _TOLD) and isinstance(outcome.value, ToolResult):
            result = outcome.value
            if result.ends_loop and self.frame.loop:
                turn.loops_ended.add(self.frame.loop)
            await turn.journal.write(path, result)
            return result
        match outcome:
            case Suspended():
                pass
            case Failed(InvalidInput(point=None)):
                pass  # The pause is another agent's, and must stay as it is.
            case _:
                await turn.journal.write(path, unanswered(call, outcome.result.failure()))
        return outcome.result

    async def _announced(self, ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
        """`_start`, between the events that tell a stream's reader of it."""
        emit, result = self.turn.emit, None
        if emit is None or ctx.tool is None or ctx.delegated:
            return await self._start(ctx, call)
        await resolved(emit(ToolStarted(call.name, call.id, ctx.agent_name)))
        try:
            result = await self._start(ctx, call)
            return result
        finally:
            emit(ToolFinished(call.name, call.id, ctx.agent_name, type(result) is Success))

    def _start(self, ctx: Context, call: ToolCall) -> Awaitable[Outcome[ToolResult]]:
        """The innermost handler of the `tool` stack."""
        if (tool := ctx.tool) is not None:
            if self.turn.journal.guarding:
                return self._start_once_open(ctx, call)
            self.turn.tool_started = True
            if type(tool.handler) is Delegate:
                return self.delegate(self, tool.handler.agent.name, ctx, call)
        return run_tool(ctx, call)

    async def _start_once_open(self, ctx: Context, call: ToolCall) -> Outcome[ToolResult]:
        await self.turn.journal.open()
        return await self._start(ctx, call)

    async def _hand_off(
        self, path: Path, call: ToolCall, messages: tuple[Message, ...]
    ) -> Settled[ToolResult]:
        turn = self.turn
        asked = Handoff(self.bound.agent.name, self.bound.transfers[call.name], messages)
        outcome: Settled[Any] = await turn.run.handoff(asked, call=call, at=path, within=self.ctx)
        if not (isinstance(outcome, Answered) and isinstance(handoff := outcome.value, Handoff)):
            return outcome
        if handoff.target not in turn.plan.agents:
            known = ", ".join(turn.plan.agents)
            message = f"A handoff was redirected to {handoff.target!r}. The agents are {known}."
            crash = Crashed(message, layer="handoff")
            return Failed(crash, Failure(crash), outcome.site)
        edited = None if handoff.messages == messages else handoff.messages
        turn.transfers[self.ctx.site.path] = made = Transfer(handoff.target, edited)
        turn.journal.note((*path, 0), made)
        return Answered(_transferred(call), outcome.result, outcome.site)


def _transferred(call: ToolCall) -> ToolResult:
    return ToolResult(_TRANSFERRED, name=call.name, call_id=call.id)
