"""`approval` beside ADK's own confirmations, in its workflows, and across its processes."""

import pytest

pytest.importorskip("google.adk")

from google.adk.agents import ParallelAgent, SequentialAgent
from google.adk.apps import ResumabilityConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import FunctionTool

from middlewares import approval
from pipeline import Approve, Hooks, InvalidInput, Paused, Reject, ToolCall
from pipeline.hosts.adk import wrap
from tests.pipeline.hosts.on_adk import Running, agent_for
from tests.pipeline.hosts.script import Script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

ASK, PAY = Hooks(tool=[approval(["pay"])]), ToolCall("pay", {"amount": 5})
RESUMABLE = {"resumability_config": ResumabilityConfig(is_resumable=True)}
either_app = pytest.mark.parametrize("app", [{}, RESUMABLE], ids=["plain", "resumable"])


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int, tool_context) -> str:
        """Pay."""
        paid.append(amount)
        return "receipt"

    return pay


def approving(turn):
    assert turn.pending
    return {waiting.id: Approve() for waiting in turn.pending}


@either_app
async def test_another_process_resumes_it_and_only_once(app, pay, paid, tmp_path):
    def worker():
        sessions = SqliteSessionService(str(tmp_path / "adk.db"))
        return Running(wrap(agent_for(script, tools=[pay]), ASK), sessions, **app)

    script = Script(PAY, "done")
    decisions = approving(await worker().say("hi"))
    assert (await worker().resume(decisions)).text == "done"
    await worker().resume(decisions)
    assert paid == [5]


@either_app
@pytest.mark.parametrize("asker", ["option", "tool"])
@pytest.mark.parametrize("second", [Approve(), Reject()])
async def test_our_approval_is_no_answer_to_the_tools_own_question(app, asker, second, paid):
    def pay(amount: int, tool_context) -> dict:
        """Pay."""
        if not tool_context.tool_confirmation:
            tool_context.request_confirmation(hint="Sure?")
            tool_context.actions.skip_summarization = True
            return {"status": "waiting"}
        paid.extend([amount] if tool_context.tool_confirmation.confirmed else [])
        return {"status": "settled"}

    tool = FunctionTool(pay, require_confirmation=asker == "option")
    running = Running(wrap(agent_for(Script(PAY, "done"), tools=[tool]), ASK), **app)
    [own] = (await running.resume(approving(await running.say("hi")))).pending
    assert not paid and (await running.resume({own.id: second})).text == "done"
    assert paid == ([5] if second == Approve() else [])


@either_app
async def test_a_workflow_waits_and_repeats_no_step(app, pay, paid):
    scripts = Script("first"), Script(PAY, "second"), Script("third")
    steps = [agent_for(script, f"s{at}", tools=[pay]) for at, script in enumerate(scripts)]
    running = Running(wrap(SequentialAgent(name="a", sub_agents=steps), ASK), **app)
    turn = await running.say("hi")
    assert not scripts[2].requests
    turn = await running.resume(approving(turn))
    assert paid == [5] and len(scripts[0].requests) == 1
    assert turn.text == ("third" if app else "second")


@either_app
async def test_a_layer_may_pause_after_the_tools_own_question(app, pay, paid):
    async def reviewing(ctx, call, next):
        result = await next(ctx, call)
        if paid and ctx.decision is None:
            raise Paused("Check the result.")
        return result

    agent = agent_for(Script(PAY, "done"), tools=[FunctionTool(pay, require_confirmation=True)])
    running = Running(wrap(agent, Hooks(tool=[reviewing])), **app)
    turn = await running.resume(approving(await running.say("hi")))
    assert (await running.resume(approving(turn))).text == "done" and paid == [5]


@either_app
async def test_parallel_agents_may_be_answered_together(app, pay, paid):
    both = [agent_for(Script(PAY, "done"), name, tools=[pay]) for name in "bc"]
    running = Running(wrap(ParallelAgent(name="a", sub_agents=both), ASK), **app)
    turn = await running.resume(approving(await running.say("hi")))
    if not app:  # ADK resumes one agent at a time, so the other asks again.
        turn = await running.resume(approving(turn))
    assert (paid, turn.pending) == ([5, 5], [])


async def test_a_pause_that_adk_cannot_resume_fails_and_says_why(pay, paid):
    async def signing_in(ctx, call, next):
        await ctx.credential("bank")
        return await next(ctx, call)

    async def asking(ctx, request, next):
        raise Paused("May I?")

    for hooks, why in (Hooks(tool=[signing_in]), "secret"), (Hooks(model=[asking]), "model call"):
        with pytest.raises(Paused, match=why):
            await Running(wrap(agent_for(Script(PAY), tools=[pay]), hooks)).say("hi")
    assert not paid


async def test_parallel_agents_each_wait(pay, paid):
    both = [agent_for(Script(PAY, "done"), name, tools=[pay]) for name in "bc"]
    running = Running(wrap(ParallelAgent(name="a", sub_agents=both), ASK), **RESUMABLE)
    for waiting in (await running.say("hi")).pending:
        assert (await running.resume({waiting.id: Approve()})).text == "done"
    assert paid == [5, 5]


@either_app
@pytest.mark.parametrize("mode", ["chat", "single_turn"])
async def test_a_sub_agent_waits(app, mode, pay, paid):
    child = agent_for(Script(PAY, "done"), "b", tools=[pay], mode=mode)
    transfer = ToolCall("transfer_to_agent", {"agent_name": "b"})
    script = Script(transfer if mode == "chat" else ToolCall("b", {"request": "go"}), "done")
    running = Running(wrap(agent_for(script, sub_agents=[child]), ASK), **app)
    assert (await running.resume(approving(await running.say("hi")))).text == "done"
    assert paid == [5]


async def test_a_payload_that_is_not_understood_runs_nothing(pay, paid):
    running = Running(wrap(agent_for(script := Script(PAY, "done"), tools=[pay]), ASK))
    [waiting] = (await running.say("hi")).pending
    with pytest.raises(InvalidInput, match="still waits"):
        await running.resume({waiting.id: {"confirmed": True, "payload": {"amount": 1}}})
    echoed = {"name": waiting.name, "args": waiting.args}
    await running.resume({waiting.id: {"confirmed": True, "payload": echoed}})
    assert paid == [5] and "A person changed" not in script.requests[1]
