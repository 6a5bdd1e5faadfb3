"""Pydantic AI: wrap-style capabilities. Not `FunctionModel`, which spends time guessing tokens."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import Agent
from pydantic_ai import messages as m
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from workload import ARGS, PROMPT, Case, Counts, Open, Turn, add


@dataclass
class Stream(StreamedResponse):
    chunks: list[str]
    model_name = provider_name = "scripted"
    provider_url = None
    timestamp = datetime.now(UTC)

    async def _get_event_iterator(self) -> AsyncIterator[m.ModelResponseStreamEvent]:
        for chunk in self.chunks:
            for event in self._parts_manager.handle_text_delta(vendor_part_id=0, content=chunk):
                yield event
        if not self.chunks:
            yield self._parts_manager.handle_tool_call_part(
                vendor_part_id=0, tool_name="add", args=ARGS, tool_call_id="call"
            )

    async def close_stream(self) -> None:
        pass


class Scripted(Model):
    model_name = system = "scripted"

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case

    def reply(self, messages: list[m.ModelMessage]) -> Awaitable[list[str]]:
        last = messages[-1].parts[-1]
        result = last.content if isinstance(last, m.ToolReturnPart) else None
        return self.case.reply(len(messages), result)

    async def request(self, messages: list[m.ModelMessage], *_: Any) -> m.ModelResponse:
        chunks = await self.reply(messages)
        part = m.TextPart("".join(chunks)) if chunks else m.ToolCallPart("add", ARGS, "call")
        return m.ModelResponse([part])

    @asynccontextmanager
    async def request_stream(
        self, messages: list[m.ModelMessage], _: Any, parameters: ModelRequestParameters, *__: Any
    ) -> AsyncIterator[Stream]:
        yield Stream(parameters, await self.reply(messages))


@dataclass
class Hook(AbstractCapability[None]):
    counts: Counts

    async def wrap_model_request(self, ctx: Any, *, request_context: Any, handler: Any) -> Any:
        self.counts.before_model += 1
        response = await handler(request_context)
        self.counts.after_model += 1
        return response

    async def wrap_tool_execute(self, ctx: Any, *, args: Any, handler: Any, **_: Any) -> Any:
        self.counts.before_tool += 1
        result = await handler(args)
        self.counts.after_tool += 1
        return result


def build(case: Case) -> Open:
    agent = Agent(Scripted(case), tools=[add], capabilities=[Hook(c) for c in case.hooks])
    history: list[m.ModelMessage] = [
        m.ModelRequest([m.UserPromptPart(text)])
        if role == "user"
        else m.ModelResponse([m.TextPart(text)])
        for role, text in case.history
    ]

    async def turn() -> list[str]:
        if not case.stream:
            return [(await agent.run(PROMPT, message_history=history)).output]
        async with agent.run_stream(PROMPT, message_history=history) as run:
            return [text async for text in run.stream_text(delta=True, debounce_by=None)]

    async def open_() -> Turn:
        return turn

    return open_
