from typing import Any

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types

from pipeline.hosts.adk import wrap
from tests.pipeline.hosts.script import Host, Turn


class ScriptedLlm(BaseLlm):
    """An answer may also be a whole `LlmResponse`."""

    model: str = "scripted"
    script: Any

    async def generate_content_async(self, llm_request, stream=False):
        parts = []
        async for piece in self.script.aplay(llm_request.model_dump(exclude_none=True)):
            if isinstance(piece, LlmResponse):
                yield piece.model_copy(deep=True)
                return
            if isinstance(piece, str):
                parts.append(types.Part(text=piece))
            else:
                parts.append(types.Part.from_function_call(name=piece.name, args=dict(piece.args)))
            if stream:
                yield LlmResponse(content=types.ModelContent(parts[-1]), partial=True)
        usage = {"prompt_token_count": 10, "candidates_token_count": 5}
        yield LlmResponse(content=types.ModelContent(parts), usage_metadata=usage)


def agent_for(script, name="a", **options):
    return LlmAgent(name=name, model=ScriptedLlm(script=script), instruction="Help.", **options)


class Running:
    """Any ADK agent, on ADK's own runner."""

    def __init__(self, agent):
        self.runner = InMemoryRunner(agent, app_name="app")
        self.events = []

    async def session(self, user="u1", session="s1"):
        ids = {"app_name": "app", "user_id": user, "session_id": session}
        sessions = self.runner.session_service
        return await sessions.get_session(**ids) or await sessions.create_session(**ids)

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        turn = Turn()
        await self.session(user, session)
        mode = StreamingMode.SSE if on_chunk else StreamingMode.NONE
        async for event in self.runner.run_async(
            user_id=user,
            session_id=session,
            new_message=types.UserContent(text),
            state_delta=state,
            run_config=RunConfig(streaming_mode=mode),
        ):
            self.events.append(event)
            turn.shown += event.model_dump_json()
            parts = (event.content and event.content.parts) or ()
            if said := "".join(part.text or "" for part in parts):
                if event.partial:
                    turn.chunks.append(said)
                    on_chunk(said)
                else:
                    turn.text = said
        return turn


class OnAdk(Running, Host):
    column = "ADK"
    cells = {
        "turns": "no",
        "pause": "no",
        "partial": "no",
        "trace": "no",
        "memory": "no",
        "raises": "no, as without hooks",
    }

    def __init__(self, script, hooks, tools=()):
        super().__init__(wrap(agent_for(script, tools=list(tools)), hooks))
