"""The same callbacks and tools on the real ADK and on our runner, with one scripted model."""

import asyncio
import random
from typing import Any

import pytest
from google.genai import types
from returns.result import Failure, Success

from pipeline import (
    Agent,
    Loop,
    Message,
    ModelResponse,
    Parallel,
    Runner,
    Sequential,
    TextChunk,
    ToolCall,
)
from pipeline.callbacks import adk_callbacks
from tests.helpers import drain

pytest.importorskip("google.adk")
from google.adk import agents as adk
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import exit_loop

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

SLOTS = [
    *("before_agent", "after_agent", "before_model", "after_model", "on_model_error"),
    *("before_tool", "after_tool", "on_tool_error"),
]
WORKFLOWS = {Sequential: adk.SequentialAgent, Loop: adk.LoopAgent, Parallel: adk.ParallelAgent}


def said(text):
    return types.Content(role="model", parts=[types.Part(text=text)])


def shape(content):
    return [
        it.text or (it.function_call.args if it.function_call else it.function_response.response)
        for it in content.parts
    ]


class World:
    """One run's callbacks, tool and model, which log all that they are given.

    `plan` maps a slot to what each callback of its list does: "pass", "edit" or "answer".
    """

    def __init__(self, plan, fault=None):
        self.plan, self.fault, self.log = plan, fault, []

    def act(self, slot, index, context, **given):
        mode, tag = self.plan[slot][index], f"{slot}{index}"
        request, response = given.get("llm_request"), given.get("llm_response")
        seen = {
            "contents": request and [(it.role, shape(it)) for it in request.contents],
            "response": response and shape(response.content),
            "tool": given.get("tool") and given["tool"].name,
            **{name: repr(given.get(name)) for name in ("args", "tool_response", "error")},
        }
        self.log.append((tag, context.agent_name, context.state.get("count"), seen))
        context.state["count"] = context.state.get("count", 0) + 1
        context.state.setdefault("user:trail", []).append(tag)
        context.state["temp:last"] = tag
        if mode == "edit" and slot == "before_model":
            request.append_instructions([f"note {index}"])
            request.contents[0].parts[0].text += tag
        elif mode == "edit" and slot == "after_model" and response.content.parts[0].text:
            response.content.parts[0].text += tag
        elif mode == "edit" and slot == "before_tool":
            given["args"].update(a=given["args"]["a"] * 10, undeclared=1)
        elif mode == "edit" and slot == "after_tool":
            given["tool_response"][tag] = True
        elif mode == "answer":
            if "tool" in slot:
                return {"by": tag} if index else {}
            return said(tag) if "agent" in slot else LlmResponse(content=said(tag))
        return None

    def callbacks(self, slots=SLOTS):
        def made(slot, index):
            def sync(**given):
                context = given.get("callback_context") or given["tool_context"]
                return self.act(slot, index, context, **given)

            async def later(**given):
                await asyncio.sleep(0)
                return sync(**given)

            return later if index % 2 else sync

        return {
            f"{slot}_callback": [made(slot, index) for index in range(len(self.plan[slot]))]
            for slot in slots
            if slot in self.plan
        }

    def tools(self):
        def add(a: int, b: int, tool_context) -> dict:
            """Add two numbers."""
            self.log.append(("tool", a, b, tool_context.state.get("temp:last")))
            tool_context.state["tool_ran"] = True
            if self.fault == "tool":
                raise KeyError("tool")
            return {"sum": a + b}

        return [add]

    def answer(self, first, last, instructions):
        """Calls the tool, and then repeats what it was sent."""
        self.log.append(("model", first, last, instructions.count("note")))
        if self.fault == "model":
            raise KeyError("model")
        return ToolCall("add", {"a": 1, "b": 2}) if last is None else f"{first} {last}"


class AdkModel(BaseLlm):
    model: str = "scripted"
    script: Any

    async def generate_content_async(self, llm_request, stream=False):
        first, last = llm_request.contents[0].parts[0], llm_request.contents[-1].parts[0]
        result = last.function_response and last.function_response.response
        it = self.script(first.text, result, llm_request.config.system_instruction or "")
        if isinstance(it, str):
            yield LlmResponse(content=said(it))
        else:
            call = types.Part.from_function_call(name=it.name, args=dict(it.args))
            yield LlmResponse(content=types.Content(role="model", parts=[call]))


def our_model(script):
    async def model(ctx, request):
        results = request.messages[-1].tool_results
        result = dict(results[0].value) if results and not results[0].is_error else None
        if results and result is None:
            raise KeyError("tool")  # In ADK, a tool's error that nothing recovers ends the run.
        it = script(request.messages[0].text, result, request.instructions)
        await ctx.send(TextChunk(it if isinstance(it, str) else ""))
        return Success(ModelResponse(Message.model(it)))

    return model


async def on_adk(agent):
    runner = InMemoryRunner(agent, app_name="app")
    ids = {"user_id": "u", "session_id": "s"}
    await runner.session_service.create_session(app_name="app", **ids)
    text = ""
    try:
        async for event in runner.run_async(new_message=types.UserContent("hi"), **ids):
            text = (event.content and event.content.parts[0].text) or text
    except KeyError:
        return "failed", None
    return text, (await runner.session_service.get_session(app_name="app", **ids)).state


async def on_ours(agent, streamed=False):
    runner, ids = Runner(agent), {"user_id": "u", "session_id": "s"}
    if streamed:
        _, result = await drain(runner.stream("hi", **ids))
    else:
        result = await runner.run("hi", **ids)
    if isinstance(result, Failure):
        assert isinstance(result.failure().cause, KeyError)
        return "failed", None
    return result.unwrap().text, (await runner.session(**ids)).state


def pair(theirs, ours, name="a", slots=SLOTS, script=None, tools=None, **options):
    """The same agent for each framework."""
    return adk.LlmAgent(
        name=name,
        model=AdkModel(script=script or theirs.answer),
        tools=tools or theirs.tools(),
        **theirs.callbacks(slots),
        **options,
    ), Agent(
        name,
        model=our_model(script or ours.answer),
        tools=tools or ours.tools(),
        hooks=adk_callbacks(**ours.callbacks(slots)),
        **options,
    )


def generated(seed):
    rng = random.Random(seed)
    modes = ["pass", "edit"] * 3 + ["answer"]
    return {
        slot: rng.choices(modes + ["answer"] * 5 * ("error" in slot), k=rng.randrange(4))
        for slot in SLOTS
    }


async def compare(plan, fault, streamed):
    theirs, ours = World(plan, fault), World(plan, fault)
    real, own = pair(theirs, ours)
    expected, got = await on_adk(real), await on_ours(own, streamed)
    if fault == "tool" and expected[0] == "failed":  # We tell the model instead, and go on.
        assert ours.log[: len(theirs.log)] == theirs.log, plan
    else:
        assert (ours.log, got) == (theirs.log, expected), plan


@pytest.mark.parametrize("fault", [None, "tool", "model"])
async def test_every_combination_of_which_callback_answers(fault):
    slots = [it for it in SLOTS if "error" not in it or it == f"on_{fault}_error"]
    for bits in range(2 ** len(slots)):
        plan = {slot: ["answer" if bits >> i & 1 else "pass"] for i, slot in enumerate(slots)}
        await compare(plan, fault, streamed=bits % 3 == 0)


@pytest.mark.parametrize("fault", [None, "tool", "model"])
async def test_generated_lists_that_pass_edit_and_answer(fault):
    for seed in range(40):
        await compare(generated(f"{fault}{seed}"), fault, streamed=seed % 2)


@pytest.mark.parametrize("kind", WORKFLOWS)
@pytest.mark.parametrize("answering", [None, "parent", "child", "parent_after", "child_after"])
async def test_workflows_have_agent_callbacks_of_their_own(kind, answering):
    def callbacks(who, log):
        def made(tag):
            def callback(context):
                log.append((tag, context.agent_name))
                context.state[tag] = context.state.get(tag, 0) + 1
                return said(tag) if tag == answering else None

            return callback

        return {"before_agent_callback": made(who), "after_agent_callback": made(f"{who}_after")}

    theirs, ours, script = [], [], lambda *_: "done"
    cap = {"max_iterations": 2} if kind is Loop else {}
    real = [
        adk.LlmAgent(name=it, model=AdkModel(script=script), **callbacks("child", theirs))
        for it in "ab"
    ]
    own = [
        Agent(it, model=our_model(script), hooks=adk_callbacks(**callbacks("child", ours)))
        for it in "ab"
    ]
    real = WORKFLOWS[kind](name="w", sub_agents=real, **callbacks("parent", theirs), **cap)
    own = kind("w", own, hooks=adk_callbacks(**callbacks("parent", ours)), **cap)
    assert await on_ours(own) == await on_adk(real)
    assert sorted(ours) == sorted(theirs) if kind is Parallel else ours == theirs


async def test_adks_own_exit_loop_ends_a_loop():
    plan = {"before_agent": ["pass"], "after_agent": ["pass"]}
    theirs, ours = World(plan), World(plan)
    real, own = pair(theirs, ours, script=lambda *_: ToolCall("exit_loop"), tools=[exit_loop])
    expected = await on_adk(adk.LoopAgent(name="w", sub_agents=[real], max_iterations=3))
    assert (await on_ours(Loop("w", [own], max_iterations=3)), ours.log) == (expected, theirs.log)


async def test_after_agent_reads_the_output_key():
    def shout(callback_context):
        return said(callback_context.state["draft"].upper() + callback_context.user_content.role)

    options, script = {"output_key": "draft"}, lambda *_: "quiet "
    real = adk.LlmAgent(
        name="a", model=AdkModel(script=script), after_agent_callback=shout, **options
    )
    hooks = adk_callbacks(after_agent_callback=shout)
    assert await on_adk(real) == ("QUIET user", {"draft": "quiet "})
    own = Agent("a", model=our_model(script), hooks=hooks, **options)
    assert await on_ours(own) == ("QUIET user", {"draft": "QUIET user"})
