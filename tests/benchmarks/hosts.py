"""What ten pass-through layers cost inside each host, against ten of its own no-op hooks.

    python tests/benchmarks/hosts.py [host ...]

A turn is a model call, a tool call and a model call, in a new session, with a model that answers at
once. The two sides take turns in batches so short that noise hits both alike. The figure is the
median of the pairs' ratios of CPU time. To add a host, add a function to `HOSTS`.
"""

import asyncio
import json
import logging
import sys
import warnings
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from time import process_time

sys.path.insert(0, str(Path(__file__).parents[2]))

from pipeline import Hooks, streaming

LAYERS, PAIRS, BATCH, TARGET = 10, 150, 3, 1.25


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def passing_hooks():
    def layer():
        async def passing(ctx, payload, next):
            return await next(ctx, payload)

        return streaming(passing)

    return Hooks(model=[layer() for _ in range(LAYERS)], tool=[layer() for _ in range(LAYERS)])


def adk():
    """Its own hooks are plugins, with a callback before and after each model and tool call."""
    from google.adk.agents import LlmAgent
    from google.adk.apps import App
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.plugins import BasePlugin
    from google.adk.runners import InMemoryRunner
    from google.genai import types

    from pipeline.hosts.adk import wrap

    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            result = llm_request.contents[-1].parts[0].function_response
            call = types.Part.from_function_call(name="add", args={"a": 1, "b": 2})
            content = types.ModelContent(str(result.response["result"]) if result else call)
            yield LlmResponse(content=content, usage_metadata={"prompt_token_count": 1})

    class Nothing(BasePlugin):
        async def before_model_callback(self, **_): ...
        async def after_model_callback(self, **_): ...
        async def before_tool_callback(self, **_): ...
        async def after_tool_callback(self, **_): ...

    def side(agent, plugins):
        runner = InMemoryRunner(app=App(name="app", root_agent=agent, plugins=plugins))

        async def turn():
            session = await runner.session_service.create_session(app_name="app", user_id="u")
            asking = {"user_id": "u", "session_id": session.id}
            events = runner.run_async(**asking, new_message=types.UserContent("Add."))
            return [event async for event in events][-1].content.parts[0].text

        return turn

    agent = LlmAgent(name="a", model=Model(model="m"), tools=[add])
    own = [Nothing(f"p{number}") for number in range(LAYERS)]
    return side(wrap(agent, passing_hooks()), []), side(agent, own)


def langchain(blocking=False, saved=False):
    """Its own hooks are middlewares, which wrap each model and tool call."""
    from langchain.agents import create_agent
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.memory import InMemorySaver

    from pipeline.hosts.langchain import middleware

    class Model(BaseChatModel):
        @property
        def _llm_type(self):
            return "instant"

        def bind_tools(self, tools, **options):
            return self.bind(tools=tools, **options)

        def _generate(self, messages, **_):
            call = {"name": "add", "args": {"a": 1, "b": 2}, "id": "c1"}
            is_done = messages[-1].type == "tool"
            said = AIMessage(messages[-1].text) if is_done else AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=said)])

        async def _agenerate(self, messages, **_):
            return self._generate(messages)

    class Nothing(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            return handler(request)

        async def awrap_model_call(self, request, handler):
            return await handler(request)

        wrap_tool_call, awrap_tool_call = wrap_model_call, awrap_model_call

    def side(layers):
        saver, threads = InMemorySaver() if saved else None, count()
        agent = create_agent(Model(), [add], middleware=layers, checkpointer=saver)

        async def turn():
            config = {"configurable": {"thread_id": str(next(threads))}} if saved else None
            asking = {"messages": ["Add."]}, config
            state = agent.invoke(*asking) if blocking else await agent.ainvoke(*asking)
            return state["messages"][-1].text

        return turn

    own = [type(f"Nothing{number}", (Nothing,), {})() for number in range(LAYERS)]
    return side([middleware(passing_hooks())]), side(own)


def genai():
    """It has no hooks, so the other side is the plain client. HTTP is answered in the process."""
    import httpx
    from google.genai import Client

    from pipeline.hosts.genai import wrap

    def answer(request):
        result = json.loads(request.content)["contents"][-1]["parts"][0].get("functionResponse")
        part = {"functionCall": {"name": "add", "args": {"a": 1, "b": 2}}}
        part = {"text": str(result["response"]["result"])} if result else part
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        return httpx.Response(200, json={"candidates": [candidate]})

    def side(client):
        async def turn():
            asking = {"model": "m", "contents": "Add.", "config": {"tools": [add]}}
            return (await client.aio.models.generate_content(**asking)).text

        return turn

    http = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    options = {"base_url": "http://127.0.0.1:9", "httpx_async_client": http}
    client = Client(api_key="dummy", vertexai=False, http_options=options)
    return side(wrap(client, passing_hooks())), side(client)


def pydantic_ai():
    """Its own hooks are capabilities, which wrap each model request and each tool call."""
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from pipeline.hosts.pydantic_ai import wrap

    async def answer(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("add", {"a": 1, "b": 2})])
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

    class Nothing(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            return await handler(request_context)

        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            return await handler(args)

    def side(agent):
        async def turn():
            return (await agent.run("Add.", user_id="u")).output

        return turn

    def agent(*capabilities):
        return Agent(FunctionModel(answer), name="a", tools=[add], capabilities=capabilities)

    return side(wrap(agent(), passing_hooks())), side(agent(*(Nothing() for _ in range(LAYERS))))


def openai_agents():
    """Its own hooks are one `RunHooks`, which here calls ten in turn."""
    import agents
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

    from pipeline.hosts.openai_agents import wrap

    agents.set_tracing_disabled(True)

    class Model(agents.Model):
        stream_response = None

        async def get_response(self, input, **_):
            if result := input[-1].get("output"):
                text = {"type": "output_text", "text": result, "annotations": []}
                said = {"id": "m", "role": "assistant", "status": "completed", "content": [text]}
                item = ResponseOutputMessage(type="message", **said)
            else:
                call = {"call_id": "c", "name": "add", "arguments": '{"a": 1, "b": 2}'}
                item = ResponseFunctionToolCall(type="function_call", **call)
            return agents.ModelResponse([item], agents.Usage(), None)

    def each(name):
        async def hook(self, *args):
            for hooks in own:
                await getattr(hooks, name)(*args)

        return hook

    def side(agent, hooks):
        config = agents.RunConfig()

        async def turn():
            result = await agents.Runner.run(agent, "Add.", hooks=hooks, run_config=config)
            return result.final_output

        return turn

    own = [agents.RunHooks() for _ in range(LAYERS)]
    names = ("on_llm_start", "on_llm_end", "on_tool_start", "on_tool_end")
    ten = type("Ten", (type(own[0]),), {name: each(name) for name in names})()
    agent = agents.Agent("a", model=Model(), tools=[agents.function_tool(add)])
    return side(wrap(agent, passing_hooks()), None), side(agent, ten)


# Each gives two async functions that run a turn and give its reply: ours, then the host's own.
HOSTS = {
    "adk": adk,
    "genai": genai,
    "langchain": langchain,
    "langchain_sync": partial(langchain, True),
    "langchain_sync_saved": partial(langchain, True, True),
    "pydantic_ai": pydantic_ai,
    "openai_agents": openai_agents,
}


async def seconds(turn):
    began = process_time()
    for _ in range(BATCH):
        assert await turn() == "3"
    return (process_time() - began) / BATCH


async def main(names):
    print("| Host | Ours, ms | Its own, ms | Ratio | Quartiles |\n|---|---|---|---|---|")
    ratios = []
    for name in names:
        sides = HOSTS[name]()
        pairs = []
        for number in range(10 + PAIRS):
            order = sides if number % 2 else sides[::-1]
            taken = {side: await seconds(side) for side in order}
            pairs.append([taken[side] for side in sides])
        del pairs[:10]  # They warm it up.
        low, ratio, high = quantiles([ours / own for ours, own in pairs])
        times = " | ".join(f"{median(side) * 1000:.2f}" for side in zip(*pairs, strict=True))
        print(f"| {name} | {times} | {ratio:.2f} | {low:.2f} to {high:.2f} |")
        ratios.append(ratio)
    return max(ratios) > TARGET


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.exit(asyncio.run(main(sys.argv[1:] or HOSTS)))
