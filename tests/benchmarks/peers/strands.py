"""Strands: wrap-style middleware. An `Agent` is one conversation, so `open_` builds one."""

import json
from collections.abc import AsyncGenerator
from typing import Any

from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.middleware import ExecuteToolStage, InvokeModelStage
from strands.models import Model
from strands.types.content import Messages
from strands.types.streaming import StreamEvent
from workload import ARGS, PROMPT, Case, Counts, Open, Turn, add


class Scripted(Model):
    def __init__(self, case: Case) -> None:
        self.case = case

    def update_config(self, **_: Any) -> None:
        pass

    def get_config(self) -> dict[str, Any]:
        return {}

    def structured_output(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    async def stream(
        self, messages: Messages, *_: Any, **__: Any
    ) -> AsyncGenerator[StreamEvent, None]:
        last = messages[-1]["content"][0].get("toolResult")
        chunks = await self.case.reply(len(messages), last["content"][0]["text"] if last else None)
        yield {"messageStart": {"role": "assistant"}}
        for chunk in chunks:
            yield {"contentBlockDelta": {"delta": {"text": chunk}}}
        if not chunks:
            yield {"contentBlockStart": {"start": {"toolUse": {"name": "add", "toolUseId": "c"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(ARGS)}}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if chunks else "tool_use"}}


def attach(agent: Agent, counts: Counts) -> None:
    async def around_model(context: Any, next_fn: Any) -> AsyncGenerator[Any, None]:
        counts.before_model += 1
        async for event in next_fn(context):
            yield event
        counts.after_model += 1

    async def around_tool(context: Any, next_fn: Any) -> AsyncGenerator[Any, None]:
        counts.before_tool += 1
        async for event in next_fn(context):
            yield event
        counts.after_tool += 1

    agent.add_middleware(InvokeModelStage, around_model)
    agent.add_middleware(ExecuteToolStage, around_tool)


def build(case: Case) -> Open:
    model, add_tool = Scripted(case), tool(add)

    async def open_() -> Turn:
        history: Any = [{"role": role, "content": [{"text": text}]} for role, text in case.history]
        agent = Agent(
            model=model,
            messages=history,
            tools=[add_tool],
            callback_handler=None,  # The default prints.
            conversation_manager=NullConversationManager(),  # The default trims the history.
        )
        for counts in case.hooks:
            attach(agent, counts)

        async def turn() -> list[str]:
            if not case.stream:
                return [(await agent.invoke_async(PROMPT)).message["content"][0]["text"]]
            return [event["data"] async for event in agent.stream_async(PROMPT) if "data" in event]

        return turn

    return open_
