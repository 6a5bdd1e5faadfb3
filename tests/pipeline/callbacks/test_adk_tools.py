"""ADK's own tools on our runner, and the parts of its context that steer a run."""

import pytest

pytest.importorskip("google.adk")

from google.adk.agents import LlmAgent
from google.adk.agents.context import Context as AdkContext
from google.adk.tools import AgentTool, BaseTool, FunctionTool, ToolContext, google_search
from google.genai import types

from pipeline import Agent, Approve, Denied, Hooks, Media, Reject, ToolCall, guard, observe
from pipeline.callbacks import adk_callbacks
from pipeline.hosts.adk import wrap
from pipeline.testing import Scripted
from tests.helpers import OneUser, assert_valid, history, results_in
from tests.pipeline.hosts.on_adk import Running, agent_for
from tests.pipeline.hosts.script import Script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def calling(tool, name, hooks=None, handoffs=(), **args):
    model = Scripted(ToolCall(name, args), "done")
    return OneUser(Agent("a", model=model, tools=[tool], handoffs=handoffs), hooks=hooks)


async def test_a_function_tool_finds_its_context_by_type_and_gives_media():
    def draw(size: int, context: ToolContext) -> dict:
        """Draw."""
        context.state["size"] = size
        return {"image": types.Part.from_bytes(data=b"png", mime_type="image/png")}

    runner = calling(FunctionTool(draw), "draw", size="5")
    (await runner.run("hi")).unwrap()
    session = await runner.session()
    assert session.state == {"size": 5}
    assert results_in(session.messages)[0].media == (Media("image/png", b"png"),)


async def test_any_declared_tool_runs_and_the_others_are_refused():
    class Echo(BaseTool):
        def _get_declaration(self):
            return types.FunctionDeclaration(name=self.name, parameters={"type": "OBJECT"})

        async def run_async(self, *, args, tool_context):
            return {**args, "by": tool_context.agent_name}

    runner = calling(Echo(name="echo", description="Echo."), "echo", a=1)
    (await runner.run("hi")).unwrap()
    assert results_in(await history(runner))[0].value == {"a": 1, "by": "a"}
    for other in google_search, AgentTool(LlmAgent(name="b")):
        with pytest.raises(TypeError, match="only inside ADK"):
            calling(other, "any")


@pytest.mark.parametrize("decision", [Approve(), Reject()])
@pytest.mark.parametrize("asker", ["option", "tool", "callback"])
async def test_a_confirmation_is_a_pause(asker, decision):
    paid = []

    def ask(tool, args, tool_context):
        if not tool_context.tool_confirmation:
            tool_context.request_confirmation(hint="Sure?", payload={"limit": 9})
            return {"status": "waiting"}
        assert tool_context.tool_confirmation.payload == {"limit": 9}
        return None

    def pay(amount: int, tool_context) -> dict:
        return (asker == "tool" and ask(None, None, tool_context)) or paid.append(amount)

    tool = FunctionTool(
        pay, require_confirmation=lambda amount, **_: asker == "option" and amount > 1
    )
    hooks = adk_callbacks(before_tool_callback=ask if asker == "callback" else None)
    runner = calling(tool, "pay", hooks, amount=5)
    [pending] = (await runner.run("hi")).unwrap().pending
    assert not paid and (await runner.resume({pending.id: decision})).unwrap().text == "done"
    assert paid == ([5] if decision == Approve() else [])


def transfer(context):
    if context.agent_name == "a":
        context.actions.transfer_to_agent = "b"


TRANSFERS = {
    "tool": {},
    "after tool": {"after_tool_callback": lambda tool, args, context, result: transfer(context)},
    "after model": {"after_model_callback": lambda context, response: transfer(context)},
    "before agent": {"before_agent_callback": transfer},
}


@pytest.mark.parametrize("who", TRANSFERS)
async def test_a_transfer_is_a_handoff(who):
    def look(tool_context) -> None:
        if who == "tool":
            transfer(tool_context)

    seen = []
    hooks = adk_callbacks(**TRANSFERS[who])
    hooks += Hooks(handoff=[observe(lambda ctx, handoff: seen.append(handoff.target))])
    runner = calling(look, "look", hooks, [Agent("b", model=Scripted("from b"))])
    assert ((await runner.run("hi")).unwrap().text, seen) == ("from b", ["b"])
    assert_valid(await history(runner))


async def test_a_transfer_may_be_denied_and_needs_a_known_target():
    def look(tool_context) -> None:
        transfer(tool_context)

    hooks = Hooks(handoff=[guard(lambda ctx, handoff: Denied("No."))])
    runner = calling(look, "look", hooks, [Agent("b", model=Scripted())])
    assert (await runner.run("hi")).unwrap().text == "done"
    assert "`handoffs`" in (await calling(look, "look").run("hi")).failure().message


def remembering(seen):
    async def remember(callback_context, llm_response):
        invocation = callback_context._invocation_context
        await invocation.memory_service.add_session_to_memory(invocation.session)
        await callback_context.add_session_to_memory()
        invocation.session.state["by"] = invocation.agent.name
        seen.extend([callback_context, invocation.session.events[0].content.parts[0].text])

    return adk_callbacks(after_model_callback=remember)


async def test_the_invocation_context_can_be_read_on_our_runner():
    runner = OneUser(Agent("a", model=Scripted("ok")), hooks=remembering(seen := []))
    (await runner.run("hi")).unwrap()
    assert (seen[1], (await runner.session()).state) == ("hi", {"by": "a"})


async def test_inside_adk_a_callback_has_adks_own_context_and_tool():
    def look() -> str:
        """Look."""
        return "seen"

    def steer(tool, args, tool_context):
        assert tool.func is look
        tool_context.state["n"] = tool_context.save_artifact("a", types.Part(text="x")) + 1
        tool_context.actions.transfer_to_agent = "b"

    states, seen = [], []
    hooks = remembering(seen) + adk_callbacks(before_tool_callback=steer)
    hooks += Hooks(tool=[observe(lambda ctx, call: states.append(ctx.state["n"]))])
    other = agent_for(Script("from b"), "b")
    agent = agent_for(Script(ToolCall("look")), tools=[look], sub_agents=[other])
    running = Running(wrap(agent, hooks))
    assert (await running.say("walrus")).text == "from b"
    assert isinstance(seen[0], AdkContext) and states == [(await running.session()).state["n"]] == [
        1
    ]
    memory = running.runner.memory_service
    assert (await memory.search_memory(app_name="app", user_id="u1", query="walrus")).memories
