"""A pause belongs to one call of one agent, and the turn goes on where it stopped."""

import pytest

from middlewares import approval, guardrail
from pipeline import (
    Agent,
    Approve,
    Hooks,
    InvalidInput,
    LimitExceeded,
    Loop,
    ModelError,
    Sequential,
    ToolCall,
    Usage,
)
from pipeline.runtime import Runtime
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted
from pipeline.values import clock
from tests.helpers import OneUser, assert_valid, history, runner_for

PAY = ToolCall("pay", id="call_0")


@pytest.fixture
def pay():
    async def pay(ctx) -> str:
        pay.keys.append(ctx.call_id)
        return "paid"

    pay.keys = []
    return pay


def paying(request):
    return "done" if request.messages[-1].tool_results else PAY


async def test_calls_that_a_provider_names_alike_have_keys_of_their_own(pay):
    model = Scripted(paying, repeat=True)
    runner = runner_for(model, tools=[pay])
    for user in "aab":
        await runner.run("go", user_id=user)
    assert len(set(pay.keys)) == 3
    assert model.requests[-1].messages[-1].tool_results[0].call_id == "call_0"


async def test_one_reviewer_cannot_answer_for_another(pay):
    child = Agent("child", model=Scripted(paying, repeat=True), tools=[pay])
    twice = [ToolCall("child", {"request": "go"}, id) for id in "ab"]
    layers = [approval(["pay"], reason="Finance"), approval(["pay"], reason="Legal")]
    runner = OneUser(
        Agent("a", model=Scripted(twice, "ok"), tools=[child]), hooks=Hooks(tool=layers)
    )
    reply = (await runner.run("go")).unwrap()
    while finance := [it for it in reply.pending if it.reason == "Finance"]:
        reply = (await runner.resume({finance[0].id: Approve()})).unwrap()
    assert pay.keys == [] and [it.reason for it in reply.pending] == ["Legal", "Legal"]
    await runner.resume({it.id: Approve() for it in reply.pending})
    assert len(set(pay.keys)) == 2


@pytest.mark.parametrize("workflow", [Sequential, Loop])
async def test_a_pause_is_left_alone_by_a_runner_with_other_agents_in_its_place(pay, workflow):
    store, hooks = MemoryStore(), Hooks(tool=[approval(["pay"])])
    staging, prod = (
        Agent(name, model=Scripted(paying, repeat=True), tools=[pay])
        for name in ("staging", "prod")
    )
    right = OneUser(workflow("all", [staging, prod]), hooks=hooks, store=store)
    (pending,) = (await right.run("go")).unwrap().pending
    for root in workflow("all", [prod, staging]), workflow("renamed", [prod, staging]), prod:
        failure = (await OneUser(root, store=store).resume({pending.id: Approve()})).failure()
        assert isinstance(failure, InvalidInput) and "as they were" in failure.message
        assert pay.keys == [] and await right.pending() == [pending]
    await right.resume({pending.id: Approve()})
    assert len(pay.keys) == 1


@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_a_message_that_is_refused_or_fails_declines_nothing(pay, point):
    model = Scripted(PAY, ModelError("Down."), "done")
    runner = runner_for(model, tools=[pay], tool=[approval(["pay"])], **{point: [guardrail(["x"])]})
    (pending,) = (await runner.run("go")).unwrap().pending
    assert (await runner.run("x")).unwrap().blocked
    assert isinstance((await runner.run("hello?")).failure(), ModelError)
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "done"
    assert [message.text for message in await history(runner)] == ["go", "", "", "done"]


async def test_a_message_that_runs_tools_declines_the_pause_before_they_start(pay):
    async def look():
        return len(await runner.pending())

    model = Scripted(PAY, [ToolCall("look"), ToolCall("look")], "done")
    runner = runner_for(model, tools=[pay, look], tool=[approval(["pay"])])
    await runner.run("go")
    await runner.run("never mind")
    assert_valid(messages := await history(runner))
    assert "declined" in messages[2].tool_results[0].text
    assert [result.value for result in messages[-2].tool_results] == [0, 0]


async def test_caps_and_usage_count_the_whole_turn(pay):
    model = Scripted(PAY, repeat=True, usage=Usage(10, 0))
    agent = Agent("a", model=model, tools=[pay], hooks=Hooks(tool=[approval(["pay"])]))
    runner = OneUser(agent, max_model_calls=3)
    result = await runner.run("go")
    for _ in range(3):
        result = await runner.resume({result.unwrap().pending[0].id: Approve()})
    assert isinstance(result.failure(), LimitExceeded) and result.failure().usage == Usage(30, 0)


async def test_a_late_answer_runs_nothing(pay):
    model = Scripted(paying, repeat=True)
    runner = runner_for(model, tools=[pay], tool=[approval(["pay"], expires=60)])
    (pending,) = (await runner.run("go")).unwrap().pending
    clock.CLOCK.set(lambda: pending.expires_at + 1)
    assert await runner.pending() == []
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "done"
    assert pay.keys == [] and "expired" in model.requests[-1].messages[-1].tool_results[0].text


async def test_a_run_takes_up_pauses_that_were_saved_apart(pay):
    runtime = Runtime(Hooks(tool=[approval(["pay"])]), tools=[pay])
    later = runtime.begin()
    for place in "ab":
        run = runtime.begin(id=later.id)
        [pending] = (await run.tool(PAY, at=(place,))).pending
        later.resume({pending.id: Approve()}, saved=run.saved())
    assert [(await later.tool(PAY, at=(place,))).value.text for place in "ab"] == ["paid"] * 2
