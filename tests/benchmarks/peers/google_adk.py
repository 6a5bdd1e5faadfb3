"""Google ADK: plugins (it has no wrap-style hook) and the in-memory session service."""

from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.agents.run_config import RunConfig, StreamingMode  # type: ignore[attr-defined]
from google.adk.apps import App
from google.adk.events import Event
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai.types import Content, FunctionCall, GenerateContentResponseUsageMetadata, Part
from workload import ARGS, PROMPT, Case, Counts, Open, Turn, add

USAGE = GenerateContentResponseUsageMetadata(prompt_token_count=1, candidates_token_count=1)


def say(role: str, text: str) -> Content:
    return Content(role=role, parts=[Part(text=text)])


class Scripted(BaseLlm):
    case: Case

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        tool = (llm_request.contents[-1].parts or [])[0].function_response
        result = tool.response["result"] if tool and tool.response else None
        chunks = await self.case.reply(len(llm_request.contents), result)
        if stream:
            for chunk in chunks:
                yield LlmResponse(content=say("model", chunk), partial=True)
        if chunks:
            part = Part(text="".join(chunks))
        else:
            part = Part(function_call=FunctionCall(name="add", args=ARGS))
        yield LlmResponse(content=Content(role="model", parts=[part]), usage_metadata=USAGE)


class Hook(BasePlugin):
    def __init__(self, name: str, counts: Counts) -> None:
        super().__init__(name)
        self.counts = counts

    async def before_model_callback(self, **_: Any) -> None:
        self.counts.before_model += 1

    async def after_model_callback(self, *, llm_response: LlmResponse, **_: Any) -> None:
        if not llm_response.partial:  # ADK also calls this for every chunk.
            self.counts.after_model += 1

    async def before_tool_callback(self, **_: Any) -> None:
        self.counts.before_tool += 1

    async def after_tool_callback(self, **_: Any) -> None:
        self.counts.after_tool += 1


def build(case: Case) -> Open:
    agent = LlmAgent(name="agent", model=Scripted(model="scripted", case=case), tools=[add])
    plugins: list[BasePlugin] = [Hook(f"hook{i}", c) for i, c in enumerate(case.hooks)]
    sessions = InMemorySessionService()
    app = App(name="bench", root_agent=agent, plugins=plugins)
    runner = Runner(app=app, session_service=sessions)
    config = RunConfig(streaming_mode=StreamingMode.SSE if case.stream else StreamingMode.NONE)
    history = [
        Event(author="user", content=say("user", text))
        if role == "user"
        else Event(author="agent", content=say("model", text))
        for role, text in case.history
    ]
    finished: list[str] = []

    async def open_() -> Turn:
        while finished:  # Old sessions would grow the heap and slow the collector.
            await sessions.delete_session(app_name="bench", user_id="u", session_id=finished.pop())
        session = await sessions.create_session(app_name="bench", user_id="u")
        for event in history:
            await sessions.append_event(session, event)
        session_id = session.id

        async def turn() -> list[str]:
            events = runner.run_async(
                user_id="u",
                session_id=session_id,
                new_message=say("user", PROMPT),
                run_config=config,
            )
            received = [
                text
                async for event in events
                if bool(event.partial) == case.stream and event.content and event.content.parts
                if (text := event.content.parts[0].text)
            ]
            finished.append(session_id)
            return received

        return turn

    return open_
