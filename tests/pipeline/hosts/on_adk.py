from typing import Any

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App, ResumabilityConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types

from pipeline import Approve, Edit, Reject
from pipeline.hosts.adk import wrap
from tests.pipeline.hosts.script import Host, Turn, Waiting

ASK = "adk_request_confirmation"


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

    def __init__(self, agent, sessions=None, **app):
        self.runner = InMemoryRunner(app=App(name="app", root_agent=agent, **app))
        self.runner.session_service = sessions or self.runner.session_service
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
            turn.pending += [
                waiting(call) for call in event.get_function_calls() if call.name == ASK
            ]
            parts = (event.content and event.content.parts) or ()
            if said := "".join(part.text or "" for part in parts):
                if event.partial:
                    turn.chunks.append(said)
                    on_chunk(said)
                else:
                    turn.text = said
        return turn

    async def resume(self, decisions, **options):
        return await self.say([confirming(*item) for item in decisions.items()], **options)


def waiting(call):
    asked = call.args["toolConfirmation"]
    shown = asked.get("payload") or call.args["originalFunctionCall"]
    return Waiting(call.id, shown.get("name"), shown.get("args"), asked["hint"])


def confirming(id, decision):
    """A decision, or any other response, as ADK's clients send it."""
    match decision:
        case Approve():
            decision = {"confirmed": True}
        case Reject(reason):
            decision = {"confirmed": False, "payload": {"reason": reason}}
        case Edit(args):
            decision = {"confirmed": True, "payload": {"args": dict(args)}}
    return types.Part(function_response={"id": id, "name": ASK, "response": decision})


class OnAdk(Running, Host):
    column = "ADK"
    cells = {
        "turns": "no",
        "memory": "yes, from ADK's memory service",
        "raises": "no, as without hooks",
    }
    resumable = False

    def __init__(self, script, hooks, tools=()):
        resuming = ResumabilityConfig(is_resumable=True) if self.resumable else None
        super().__init__(
            wrap(agent_for(script, tools=list(tools)), hooks), resumability_config=resuming
        )

    async def say(self, text, *, user="u1", session="s1", **options):
        turn = await super().say(text, user=user, session=session, **options)
        await self.runner.memory_service.add_session_to_memory(await self.session(user, session))
        return turn


class OnAdkResumable(OnAdk):
    resumable = True
