import json

from pydantic_ai import (
    Agent,
    AgentRunResultEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ToolApproved,
    ToolDenied,
)
from pydantic_ai import messages as ai
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.providers import Provider
from pydantic_ai.usage import RequestUsage

from pipeline import Approve, Edit, Reject
from pipeline.hosts.pydantic_ai import wrap
from pipeline.stores import MemoryStore
from tests.pipeline.hosts.script import Host, Turn, Waiting


class Playing(Provider):
    name, base_url, client = "scripted", "", None

    def __init__(self, script):
        self.script = script


class Scripted(FunctionModel):
    """An answer may also be a whole `ModelResponse`."""

    provider = None

    def __init__(self, name, *, provider, settings=None):
        super().__init__(self.whole, stream_function=self.streamed, model_name=name)
        self.provider, self.script = provider, provider.script

    def pieces(self, messages, info):
        tools = [tool.name for tool in info.function_tools]
        said = [
            getattr(part, "content", None) or getattr(part, "args", None)
            for message in messages
            for part in message.parts
        ]
        self.info = info
        return self.script.aplay([info.instructions, tools, said])

    async def whole(self, messages, info):
        parts = []
        async for piece in self.pieces(messages, info):
            if isinstance(piece, ai.ModelResponse):
                return piece
            if not isinstance(piece, str):
                parts.append(ai.ToolCallPart(piece.name, json.dumps(piece.args)))
            elif parts and isinstance(parts[-1], ai.TextPart):
                parts[-1].content += piece
            else:
                parts.append(ai.TextPart(piece))
        return ai.ModelResponse(parts, usage=RequestUsage(input_tokens=10, output_tokens=5))

    async def streamed(self, messages, info):
        number = 0
        async for piece in self.pieces(messages, info):
            number += 1
            if isinstance(piece, str):
                yield piece
            else:
                yield {number: DeltaToolCall(piece.name, json.dumps(piece.args))}


def model_for(script):
    return Scripted("scripted", provider=Playing(script))


def agent_for(script, **options):
    options = {"output_type": [str, DeferredToolRequests], "name": "a", **options}
    return Agent(model_for(script), instructions="Help.", **options)


def answer(decision):
    match decision:
        case Approve():
            return True
        case Reject(reason):
            return ToolDenied(reason) if reason else False
        case Edit(args):
            return ToolApproved(override_args=dict(args))


class OnPydanticAi(Host):
    column = "Pydantic AI"
    cells = {
        "turns": "no",
        "partial": "no, as without hooks",
        "memory": "no",
        "raises": "no, as without hooks",
    }

    def __init__(self, script, hooks, tools=()):
        self.agent = self.wrapped(agent_for(script, tools=list(tools)), hooks)
        self.histories = {}

    def wrapped(self, agent, hooks):
        return wrap(agent, hooks)

    def ids(self, user, session):
        return {"user_id": user, "conversation_id": session}

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None, **options):
        turn = Turn()
        history = ai.ModelMessagesTypeAdapter.validate_json(
            self.histories.get((user, session), "[]")
        )
        options |= self.ids(user, session)
        options |= {"message_history": history, "metadata": {"hook_state": state or {}}}
        if on_chunk:
            async with self.agent.run_stream_events(text, **options) as events:
                async for event in events:
                    turn.shown += repr(event)
                    if isinstance(event, AgentRunResultEvent):
                        result = event.result
                    elif chunk := text_of(event):
                        turn.chunks.append(chunk)
                        on_chunk(chunk)
        else:
            result = await self.agent.run(text, **options)
        self.histories[user, session] = result.all_messages_json()
        turn.shown += result.new_messages_json().decode()
        if isinstance(result.output, DeferredToolRequests):
            shown = result.output.metadata
            turn.pending = [
                Waiting(id, shown[id]["name"], shown[id]["args"], shown[id]["reason"])
                for id in (call.tool_call_id for call in result.output.approvals)
            ]
        else:
            turn.text = result.output
        return turn

    async def resume(self, decisions, **options):
        approvals = {id: answer(decision) for id, decision in decisions.items()}
        results = DeferredToolResults(approvals=approvals)
        return await self.say(None, deferred_tool_results=results, **options)


class OnPydanticAiByHistory(OnPydanticAi):
    """With no conversation id, a session is its messages alone."""

    def ids(self, user, session):
        return {"user_id": user}


class OnPydanticAiWithStore(OnPydanticAi):
    def wrapped(self, agent, hooks):
        return wrap(agent, hooks, store=MemoryStore())


def text_of(event):
    if isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.TextPart):
        return event.part.content
    return getattr(getattr(event, "delta", None), "content_delta", "")
