"""LangChain: `create_agent` with wrap-style middleware and no checkpointer."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from workload import ARGS, PROMPT, Case, Counts, Open, Turn, add

Handler = Callable[[Any], Awaitable[Any]]


class Scripted(BaseChatModel):
    case: Case

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *_: Any, **__: Any) -> Self:
        return self  # Real providers convert the tool schemas here, on every call.

    def _generate(self, *_: Any, **__: Any) -> ChatResult:
        raise NotImplementedError

    def _reply(self, messages: list[BaseMessage]) -> Awaitable[list[str]]:
        last = messages[-1]
        return self.case.reply(len(messages), last.content if last.type == "tool" else None)

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        chunks = await self._reply(messages)
        calls = [] if chunks else [{"name": "add", "args": ARGS, "id": "call"}]
        message = AIMessage("".join(chunks), tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _astream(
        self, messages: list[BaseMessage], *_: Any, **__: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        chunks = await self._reply(messages)
        for chunk in chunks:
            yield ChatGenerationChunk(message=AIMessageChunk(content=chunk))
        if not chunks:
            call: Any = {"name": "add", "args": json.dumps(ARGS), "id": "call", "index": 0}
            yield ChatGenerationChunk(message=AIMessageChunk(content="", tool_call_chunks=[call]))


class Hook(AgentMiddleware):
    def __init__(self, counts: Counts) -> None:
        self.counts = counts

    @property
    def name(self) -> str:
        return f"hook{id(self)}"  # Names must be unique.

    async def awrap_model_call(self, request: Any, handler: Handler) -> Any:
        self.counts.before_model += 1
        response = await handler(request)
        self.counts.after_model += 1
        return response

    async def awrap_tool_call(self, request: Any, handler: Handler) -> Any:
        self.counts.before_tool += 1
        result = await handler(request)
        self.counts.after_tool += 1
        return result


def build(case: Case) -> Open:
    agent = create_agent(Scripted(case=case), [add], middleware=[Hook(c) for c in case.hooks])
    history = [
        (HumanMessage if role == "user" else AIMessage)(text, id=str(i))
        for i, (role, text) in enumerate(case.history)
    ]

    async def turn() -> list[str]:
        state: Any = {"messages": [*history, HumanMessage(PROMPT)]}
        if not case.stream:
            return [(await agent.ainvoke(state))["messages"][-1].content]
        return [
            str(message.content)
            async for message, _ in agent.astream(state, stream_mode="messages")
            if isinstance(message, AIMessageChunk) and message.content
        ]

    async def open_() -> Turn:
        return turn

    return open_
