import asyncio
import json
from typing import Any
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from pipeline import Approve, Edit, Reject
from pipeline.hosts.langchain import middleware
from pipeline.stores import MemoryStore
from tests.pipeline.hosts.script import Host, Turn, Waiting

MODES = ["messages", "updates", "values", "custom", "tasks", "checkpoints", "debug", "tools"]


class ScriptedChat(BaseChatModel):
    """An answer may also be a whole `AIMessage`."""

    script: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=tools, **options)

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if isinstance(self.script.answers[0], AIMessage):
            (message,) = self.script.answer(messages)
            return ChatResult(generations=[ChatGeneration(message=message.model_copy(deep=True))])
        return generate_from_stream(self._stream(messages, **options))

    def _stream(self, messages, stop=None, run_manager=None, **options):
        for index, piece in enumerate(self.script.play((messages, options))):
            if isinstance(piece, str):
                yield ChatGenerationChunk(message=AIMessageChunk(piece))
            else:
                call = {"name": piece.name, "args": json.dumps(piece.args), "index": index}
                calls = [call | {"id": piece.id or uuid4().hex}]
                yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls))
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=usage))


def agent_for(script, hooks, tools=(), **options):
    layers = [] if hooks is None else [middleware(hooks)]
    return create_agent(ScriptedChat(script=script), tools, middleware=layers, **options)


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


def deciding(waiting, decision):
    """A decision, as the users of LangChain's human-in-the-loop middleware send it."""
    match decision:
        case Approve():
            decision = {"type": "approve"}
        case Reject(reason):
            decision = {"type": "reject", "message": reason}
        case Edit(args):
            decision = {"type": "edit", "edited_action": {"name": waiting.name, "args": dict(args)}}
    return {"decisions": [decision]}


class OnLangChain(Host):
    column = "LangChain"
    cells = {
        "turns": "no",
        "pause": "yes, with a checkpointer",
        "session": "yes, with a checkpointer",
        "user": "yes, with a store",
        "artifacts": "yes, with `store=`",
        "memory": "no",
        "model": "no",
        "raises": "no, as without hooks",
    }

    def __init__(self, script, hooks, tools=()):
        self.agent = create_agent(
            ScriptedChat(script=script),
            tools,
            system_prompt="Help.",
            middleware=[middleware(hooks, store=MemoryStore())],
            checkpointer=InMemorySaver(),
        )
        self.waiting = {}

    async def say(self, text, **options):
        return await self.turn(saying(text), **options)

    async def resume(self, decisions, **options):
        answers = {id: deciding(self.waiting[id], decision) for id, decision in decisions.items()}
        return await self.turn(Command(resume=answers), **options)

    async def turn(self, given, *, user="u1", session="s1", state=None, on_chunk=None):
        turn = Turn()

        def take(mode, event):
            turn.shown += repr(event)
            if mode == "values":
                turn.text = event["messages"][-1].text
                for asked in event.get("__interrupt__", ()):
                    [action] = asked.value["action_requests"]
                    self.waiting[asked.id] = Waiting(asked.id, *action.values())
                    turn.pending.append(self.waiting[asked.id])
            elif mode == "messages" and isinstance(event[0], AIMessage) and event[0].text:
                turn.chunks.append(event[0].text)
                on_chunk(event[0].text)

        config = {"configurable": {"thread_id": f"{user}/{session}"}}
        context = {"user_id": user, "hook_state": state}
        await self.run(take, bool(on_chunk), given, config, context=context)
        return turn

    async def run(self, take, stream, *asked, **options):
        if not stream:
            return take("values", await self.agent.ainvoke(*asked, **options))
        async for event in self.agent.astream(*asked, stream_mode=MODES, **options):
            take(*event)
        return None


class OnLangChainSync(OnLangChain):
    cancellable = False

    async def run(self, take, stream, *asked, **options):
        def blocking():
            if not stream:
                return take("values", self.agent.invoke(*asked, **options))
            for event in self.agent.stream(*asked, stream_mode=MODES, **options):
                take(*event)
            return None

        await asyncio.to_thread(blocking)
