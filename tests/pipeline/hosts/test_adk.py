"""What is particular to ADK: its trees of agents, its events and its own callbacks."""

import pytest

pytest.importorskip("google.adk")

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.langgraph_agent import LangGraphAgent
from google.adk.code_executors import UnsafeLocalCodeExecutor
from google.adk.models import Gemini, LlmResponse
from google.adk.tools import AgentTool, BaseTool, LongRunningFunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import Workflow
from google.genai import types

from middlewares import authorize, cache, guardrail, redact, retry
from pipeline import Add, Artifact, Hooks, ToolCall, observe
from pipeline.hosts.adk import wrap
from tests.helpers import ADDRESS, passing
from tests.loopback import Loopback
from tests.pipeline.hosts.on_adk import Running, ScriptedLlm, agent_for
from tests.pipeline.hosts.on_genai import client_at, serving
from tests.pipeline.hosts.script import OVERLOADED, Overloaded, Script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

PAY, CHILD = ToolCall("pay"), ToolCall("child", {"request": "go"})
PASSING = Hooks(model=[passing], tool=[passing])
IMAGE = types.Part.from_bytes(data=b"\x89PNG\xff", mime_type="image/png")


def pay(tool_context: ToolContext) -> str:
    """Pay."""
    tool_context.state["paid"] = tool_context.state.get("paid", 0) + 1
    return "ok"


class Custom(BaseAgent):
    writer: LlmAgent

    async def _run_async_impl(self, ctx):
        async for event in self.writer.run_async(ctx):
            yield event


class Toolset(BaseToolset):
    def __init__(self, *tools):
        super().__init__()
        self.tools = tools

    async def get_tools(self, readonly_context=None):
        return list(self.tools)


def single_turn(child):
    child.mode = "single_turn"
    return agent_for(Script(CHILD, "done"), sub_agents=[child])


PARENTS = {
    "transfer": lambda child: agent_for(
        Script(ToolCall("transfer_to_agent", {"agent_name": "child"})), sub_agents=[child]
    ),
    "sequential": lambda child: SequentialAgent(name="a", sub_agents=[child]),
    "parallel": lambda child: ParallelAgent(name="a", sub_agents=[child]),
    "loop": lambda child: LoopAgent(name="a", sub_agents=[child], max_iterations=1),
    "tool": lambda child: agent_for(Script(CHILD, "done"), tools=[AgentTool(child)]),
    "toolset": lambda child: agent_for(Script(CHILD, "done"), tools=[Toolset(AgentTool(child))]),
    "single turn": single_turn,
    "custom": lambda child: Custom(name="a", writer=child, sub_agents=[child]),
    "custom, unlisted": lambda child: Custom(name="a", writer=child),
}


@pytest.mark.scenario(19)
@pytest.mark.parametrize("parent", PARENTS)
async def test_each_agent_is_covered_once_and_the_original_is_unchanged(parent):
    seen, script = [], Script(PAY, ADDRESS)
    child = agent_for(script, "child", tools=[pay])
    root = PARENTS[parent](child)
    before = [(type(it), dict(vars(it)), list(it.sub_agents)) for it in (root, child)]
    watch = observe(lambda ctx, _: seen.append((ctx.agent_name, ctx.session_id)))
    running = Running(
        wrap(
            root,
            Hooks(model=[watch, redact()], tool=[authorize({"child": ["user"], "pay": ["admin"]})]),
        )
    )
    turn = await running.say("hi")
    assert "Permission denied" in script.requests[1] and ADDRESS not in turn.shown
    assert seen.count(("child", "s1")) == 2 and "paid" not in (await running.session()).state
    assert before == [(type(it), vars(it), it.sub_agents) for it in (root, child)]
    script.answers += [ADDRESS]
    child.mode = child.parent_agent = None
    assert (await Running(child).say("hi")).text == ADDRESS


async def test_an_agent_that_was_wrapped_keeps_its_layers_inside():
    seen = []

    def noting(name):
        return Hooks(model=[observe(lambda ctx, _: seen.append((name, ctx.agent_name)))])

    children = [wrap(agent_for(Script("1"), "b"), noting("inner")), agent_for(Script("2"), "c")]
    await Running(wrap(SequentialAgent(name="a", sub_agents=children), noting("outer"))).say("hi")
    assert seen == [("outer", "b"), ("inner", "b"), ("outer", "c")]


async def test_parallel_agents_and_agent_tools_add_up_in_the_session_state():
    async def counting(ctx, request, next):
        return await next(await ctx.apply(Add("n")), request)

    def branch(name):
        child = AgentTool(agent_for(Script("ok"), "child"))
        return agent_for(Script(CHILD, "done"), name, tools=[child])

    root = ParallelAgent(name="a", sub_agents=list(map(branch, "bcd")))
    await (running := Running(wrap(root, Hooks(model=[counting])))).say("hi")
    assert (await running.session()).state == {"n": 9}
    stored = [it.actions.state_delta.get("n") for it in (await running.session()).events]
    assert stored[1] < 9  # An event that was stored is not written to again.


async def test_a_block_ends_a_workflow_and_no_agent_sees_it_later():
    script = Script("one", "two")
    steps = SequentialAgent(name="steps", sub_agents=[agent_for(script, it) for it in "bc"])
    hooks = Hooks(model=[guardrail(["hack"], message="No.")])
    running = Running(wrap(LoopAgent(name="a", sub_agents=[steps]), hooks))
    assert (await running.say("hack")).text == "No." and not script.requests
    running.runner.agent.max_iterations = 1
    assert (await running.say("hello")).text == "two"
    assert "hack" not in str(script.requests) and "No." not in str(script.requests)


def picture() -> dict:
    """Draw."""
    return {"image": IMAGE, "by": ADDRESS}


def nothing() -> None:
    """Do nothing."""


async def test_what_no_layer_touched_is_identical():
    async def exchange(hooks):
        calls = [
            types.Part(function_call={"name": name, "id": name}, thought_signature=b"sig")
            for name in ("picture", "nothing", "unknown")
        ]
        first = LlmResponse(content=types.ModelContent(calls), custom_metadata={"a": 1})
        last = LlmResponse(content=types.ModelContent(["ok", IMAGE]), avg_logprobs=-1.0)
        agent = agent_for(script := Script(first, last), tools=[picture, nothing], output_key="out")
        await (running := Running(wrap(agent, hooks) if hooks else agent)).say(["look", IMAGE])
        varying = {"id", "timestamp", "invocation_id"}
        return script.requests, [event.model_dump(exclude=varying) for event in running.events]

    assert await exchange(PASSING) == await exchange(None)


@pytest.mark.scenario(27)
async def test_an_edited_result_keeps_its_image():
    running = Running(
        wrap(agent_for(Script(ToolCall("picture"), "ok"), tools=[picture]), Hooks(tool=[redact()]))
    )
    await running.say("hi")
    (result,) = running.events[1].get_function_responses()
    assert result.response == {"by": "[EMAIL REDACTED]"}
    assert result.parts[0].inline_data.data == IMAGE.inline_data.data


async def test_adks_own_gemini_streams_is_retried_and_is_cached(caplog):
    script = Script(OVERLOADED, ["One moment. ", PAY], ["Write to bob@exa", "mple.com now."])
    hooks = Hooks(model=[redact(), cache(), retry(delay=0)])
    with Loopback(serving(script)) as server:
        model = Gemini(model="gemini-test", client=client_at(server))
        running = Running(wrap(LlmAgent(name="a", model=model, tools=[pay]), hooks))
        for session in "missed", "hit":
            turn = await running.say("hi", session=session, on_chunk=str)
            assert "".join(turn.chunks) == "One moment. Write to [EMAIL REDACTED] now."
            assert "bob@" not in turn.shown
            assert (await running.session(session=session)).state == {"paid": 1}
    assert len(server.requests) == 3 and "missing token usage" not in caplog.text


async def test_a_long_running_tool_still_gives_no_result():
    agent = agent_for(Script(ToolCall("nothing")), tools=[LongRunningFunctionTool(nothing)])
    await (running := Running(wrap(agent, PASSING))).say("hi")
    assert not any(event.get_function_responses() for event in running.events)


class Confirmed(BaseTool):
    """Unlike a `FunctionTool`, this leaves the asking to ADK."""

    def _get_declaration(self):
        return types.FunctionDeclaration(name=self.name)

    async def check_require_confirmation(self, args, tool_context):
        return True

    async def run_async(self, *, args, tool_context):
        return pay(tool_context)


@pytest.mark.parametrize("confirmed", [True, False])
async def test_adks_own_confirmation_still_holds_and_is_not_cached(confirmed):
    agent = agent_for(Script(PAY, "done"), tools=[Confirmed(name="pay", description="")])
    await (running := Running(wrap(agent, Hooks(tool=[cache(["pay"])])))).say("hi")
    assert "paid" not in (await running.session()).state
    *_, asked = [call for event in running.events for call in event.get_function_calls()]
    answer = {"id": asked.id, "name": asked.name, "response": {"confirmed": confirmed}}
    assert (await running.say(types.Part(function_response=answer))).text == "done"
    assert (await running.session()).state == ({"paid": 1} if confirmed else {})


async def test_adks_error_callbacks_get_the_original_errors():
    def fail() -> str:
        """Fail."""
        raise OSError

    errors = []
    agent = agent_for(
        Script(ToolCall("fail"), OVERLOADED),
        tools=[fail],
        on_tool_error_callback=lambda tool, args, tool_context, error: errors.append(error) or {},
    )
    with pytest.raises(Overloaded):
        await Running(wrap(agent, PASSING)).say("hi")
    assert list(map(type, errors)) == [OSError]


def test_a_wrapped_agent_is_still_an_ordinary_one():
    agent = LlmAgent(name="a", model="gemini-test", tools=[pay])
    wrapped = wrap(agent, PASSING)
    assert isinstance(wrapped, LlmAgent) and wrapped.model_dump() == agent.model_dump()


async def test_a_live_session_is_refused():
    with pytest.raises(NotImplementedError, match="skip the hooks"):
        await wrap(agent_for(Script()), PASSING).canonical_live_model_async(None)


async def test_artifacts_are_adks_own():
    loaded = []

    async def saving(ctx, request, next):
        await ctx.save_artifact("a.png", b"png", mime_type="image/png", metadata={"n": 1})
        await ctx.save_artifact("b", "text")
        loaded.extend([await ctx.load_artifact(name) for name in ("a.png", "b", "none")])
        return await next(ctx, request)

    await (running := Running(wrap(agent_for(Script("ok")), Hooks(model=[saving])))).say("hi")
    assert loaded == [
        Artifact("a.png", b"png", "image/png", {"n": 1}),
        Artifact("b", "text", "text/plain"),
        None,
    ]
    assert running.events[0].actions.artifact_delta == {"a.png": 0, "b": 0}


def test_what_the_hooks_could_not_reach_is_refused():
    remote = LangGraphAgent.model_construct(name="remote", graph=None)
    with pytest.raises(ValueError, match="'remote' is a LangGraphAgent"):
        wrap(agent_for(Script(), tools=[AgentTool(remote)]), PASSING)
    flow = Workflow(name="flow", description="A flow.", edges=[("START", agent_for(Script(), "b"))])
    with pytest.raises(ValueError, match="workflow 'flow'"):
        wrap(agent_for(Script(), tools=[flow]), PASSING)
    coder = agent_for(Script(), code_executor=UnsafeLocalCodeExecutor())
    with pytest.raises(ValueError, match=r"no tool call.*code_executor-skips-tool-layers"):
        wrap(coder, PASSING)
    wrap(coder, PASSING + Hooks(waive=["code_executor-skips-tool-layers"]))
    with pytest.raises(ValueError, match="task agent"):
        wrap(agent_for(Script(), sub_agents=[agent_for(Script(), "b", mode="task")]), PASSING)


async def test_each_attempt_gets_the_request_that_the_model_had_not_yet_changed():
    """ADK's context cache and its Gemma both take the instruction and the tools out in place."""
    seen = []

    class Taking(ScriptedLlm):
        async def generate_content_async(self, llm_request, stream=False):
            config = llm_request.config
            seen.append((config.system_instruction, config.tools, len(llm_request.contents)))
            config.system_instruction = config.tools = None
            llm_request.contents.append(types.UserContent("Go on."))
            async for response in super().generate_content_async(llm_request, stream):
                yield response

    async def twice(ctx, request, next):
        await next(ctx, request)
        return await next(ctx, request)

    agent = LlmAgent(name="a", model=Taking(script=Script("1", "2")), tools=[pay])
    assert (await Running(wrap(agent, Hooks(model=[twice]))).say("Go")).text == "2"
    assert seen[0] == seen[1] and all(seen[0])
