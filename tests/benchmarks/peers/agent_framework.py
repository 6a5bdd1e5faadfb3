"""Microsoft Agent Framework: one chat and one function middleware per hook, no session."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatContext,
    ChatMiddleware,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationContext,
    FunctionInvocationLayer,
    FunctionMiddleware,
    Message,
    tool,
)
from workload import ARGS, PROMPT, Case, Counts, Open, Turn, add

Next = Callable[[], Awaitable[None]]


class Scripted(FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], BaseChatClient[Any]):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case

    def _inner_get_response(self, *, messages: Sequence[Message], stream: bool, **_: Any) -> Any:
        last = messages[-1].contents[0]
        result = last.result if last.type == "function_result" else None

        def call() -> Content:
            return Content.from_function_call("call", "add", arguments=ARGS)

        async def whole() -> ChatResponse:
            chunks = await self.case.reply(len(messages), result)
            content = Content.from_text("".join(chunks)) if chunks else call()
            return ChatResponse(messages=[Message("assistant", [content])])

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            chunks = await self.case.reply(len(messages), result)
            for content in map(Content.from_text, chunks) if chunks else [call()]:
                yield ChatResponseUpdate(role="assistant", contents=[content])

        return self._build_response_stream(updates()) if stream else whole()


class ModelHook(ChatMiddleware):
    def __init__(self, counts: Counts) -> None:
        self.counts = counts

    async def process(self, context: ChatContext, call_next: Next) -> None:
        self.counts.before_model += 1
        await call_next()
        if context.stream:  # `call_next` returned before the stream was read.
            context.stream_result_transforms.append(self.after)
        else:
            self.counts.after_model += 1

    def after(self, response: ChatResponse) -> None:
        self.counts.after_model += 1


class ToolHook(FunctionMiddleware):
    def __init__(self, counts: Counts) -> None:
        self.counts = counts

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        self.counts.before_tool += 1
        await call_next()
        self.counts.after_tool += 1


def build(case: Case) -> Open:
    middleware = [hook(c) for c in case.hooks for hook in (ModelHook, ToolHook)]
    agent = Agent(Scripted(case), tools=[tool(add)], middleware=middleware)
    history = [Message(role, [text]) for role, text in case.history]

    async def turn() -> list[str]:
        messages = [*history, Message("user", [PROMPT])]
        if not case.stream:
            return [(await agent.run(messages)).text]
        return [text async for update in agent.run(messages, stream=True) if (text := update.text)]

    async def open_() -> Turn:
        return turn

    return open_
