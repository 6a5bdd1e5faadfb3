"""OpenAI Agents SDK. A run takes one observe-only `RunHooks`, so ours fans out to the K hooks."""

import json
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any

from agents import Agent, Model, ModelResponse, RunConfig, RunHooks, Runner, Usage, function_tool
from openai.types import responses as r
from workload import ARGS, PROMPT, Case, Counts, Open, Turn, add


def output(chunks: list[str]) -> list[r.ResponseOutputItem]:
    if not chunks:
        call = r.ResponseFunctionToolCall(
            type="function_call", call_id="call", name="add", arguments=json.dumps(ARGS)
        )
        return [call]
    text = r.ResponseOutputText(type="output_text", text="".join(chunks), annotations=[])
    message = r.ResponseOutputMessage(
        type="message", id="m", role="assistant", status="completed", content=[text]
    )
    return [message]


class Scripted(Model):
    def __init__(self, case: Case) -> None:
        self.case = case

    def reply(self, items: Any) -> Awaitable[list[str]]:
        return self.case.reply(len(items), items[-1].get("output"))

    async def get_response(
        self, system_instructions: Any, input: Any, *_: Any, **__: Any
    ) -> ModelResponse:
        return ModelResponse(output(await self.reply(input)), Usage(), response_id=None)

    async def stream_response(
        self, system_instructions: Any, input: Any, *_: Any, **__: Any
    ) -> AsyncIterator[r.ResponseStreamEvent]:
        chunks = await self.reply(input)
        for i, chunk in enumerate(chunks):
            yield r.ResponseTextDeltaEvent(
                type="response.output_text.delta",
                delta=chunk,
                item_id="m",
                output_index=0,
                content_index=0,
                logprobs=[],
                sequence_number=i,
            )
        response = r.Response(
            id="r",
            object="response",
            created_at=0,
            model="scripted",
            output=output(chunks),
            parallel_tool_calls=False,
            tool_choice="auto",
            tools=[],
        )
        yield r.ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=len(chunks)
        )


class Hook(RunHooks[None]):
    def __init__(self, counts: Counts) -> None:
        self.counts = counts

    async def on_llm_start(self, *_: Any) -> None:
        self.counts.before_model += 1

    async def on_llm_end(self, *_: Any) -> None:
        self.counts.after_model += 1

    async def on_tool_start(self, *_: Any) -> None:
        self.counts.before_tool += 1

    async def on_tool_end(self, *_: Any) -> None:
        self.counts.after_tool += 1


class FanOut(RunHooks[None]):
    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks

    async def on_llm_start(self, *args: Any) -> None:
        for hook in self.hooks:
            await hook.on_llm_start(*args)

    async def on_llm_end(self, *args: Any) -> None:
        for hook in self.hooks:
            await hook.on_llm_end(*args)

    async def on_tool_start(self, *args: Any) -> None:
        for hook in self.hooks:
            await hook.on_tool_start(*args)

    async def on_tool_end(self, *args: Any) -> None:
        for hook in self.hooks:
            await hook.on_tool_end(*args)


def build(case: Case) -> Open:
    agent = Agent[None](name="agent", model=Scripted(case), tools=[function_tool(add)])
    hooks = FanOut([Hook(c) for c in case.hooks]) if case.hooks else None
    config = RunConfig(tracing_disabled=True)
    history = [{"role": role, "content": text} for role, text in case.history]

    async def turn() -> list[str]:
        items: list[Any] = [*history, {"role": "user", "content": PROMPT}]
        if not case.stream:
            return [(await Runner.run(agent, items, hooks=hooks, run_config=config)).final_output]
        run = Runner.run_streamed(agent, items, hooks=hooks, run_config=config)
        return [
            event.data.delta
            async for event in run.stream_events()
            if event.type == "raw_response_event"
            and event.data.type == "response.output_text.delta"
        ]

    async def open_() -> Turn:
        return turn

    return open_
