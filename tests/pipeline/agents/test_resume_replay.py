"""A resume repeats no finished work, whatever the layers did before the pause."""

import pytest
from attrs import evolve
from returns.result import Failure

from middlewares import approval, retry
from pipeline import (
    Agent,
    Approve,
    Blocked,
    Hooks,
    LimitExceeded,
    Message,
    ModelError,
    Paused,
    Reject,
    Sequential,
    ToolCall,
    guard,
)
from pipeline.testing import Scripted
from tests.helpers import OneUser, assert_valid, history, results_in, runner_for

BUSY = ModelError("Busy.", retryable=True)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    async def charge(preview: bool = False):
        ran.append("preview" if preview else "charge")
        return ran[-1]

    async def ship():
        ran.append("ship")

    return [charge, ship]


async def decide(runner, decision):
    first, *_ = (await runner.session()).pending
    return await runner.resume({first.id: decision})


async def again_on_error(ctx, payload, next):
    result = await next(ctx, payload)
    failed = isinstance(result, Failure) and isinstance(result.failure(), ModelError)
    return await next(ctx, payload) if failed else result


async def review(ctx, payload, next):
    result = await next(ctx, payload)
    return result if ctx.decision else Failure(Paused("Is this right?"))


async def ask_first(ctx, payload, next):
    return await next(ctx, payload) if ctx.decision else Failure(Paused("Go on?"))


@pytest.mark.parametrize("point", ["run", "agent", "tool"])
async def test_a_pause_in_a_second_attempt_goes_on_there(point, tools, ran, new_store):
    model = Scripted(BUSY, ToolCall("charge"), ToolCall("ship"), "done")
    agent = Agent("a", model=model, tools=tools, hooks=Hooks(tool=[approval(["ship"])]))
    hooks = Hooks(**{point: [again_on_error]})
    if point == "tool":
        caller = Scripted(ToolCall("a", {"request": "go"}), "done")
        agent, hooks = Agent("top", model=caller, tools=[agent]), Hooks(tool=[retry(delay=0)])
    runner = OneUser(agent, hooks=hooks, store=new_store())
    await runner.run("go")
    assert (await decide(runner, Approve())).unwrap().text == "done"
    assert ran == ["charge", "ship"]
    assert not any(result.is_error for result in results_in(await history(runner)))


async def test_an_attempt_that_succeeded_is_replayed(tools, ran):
    async def twice(ctx, call, next):
        draft = (await next(ctx, call)).unwrap().text
        return await next(ctx, evolve(call, message=Message.user(f"Improve {draft}")))

    model = Scripted(ToolCall("charge"), "draft", ToolCall("ship"), "final")
    runner = runner_for(model, tools=tools, agent=[twice], tool=[approval(["ship"])])
    await runner.run("go")
    assert (await decide(runner, Approve())).unwrap().text == "final"
    assert ran == ["charge", "ship"]


@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_the_answer_that_was_reviewed_is_the_one_released(point, new_store):
    agent = Agent("a", model=Scripted("reviewed", "unseen"), hooks=Hooks(**{point: [review]}))
    runner = OneUser(agent, store=new_store())
    await runner.run("go")
    assert (await decide(runner, Approve())).unwrap().text == "reviewed"


@pytest.mark.parametrize(("decision", "told"), [(Approve(), "charge"), (Reject(), "call ran, but")])
async def test_a_tool_whose_result_was_reviewed_runs_once(decision, told, tools, ran):
    runner = runner_for(Scripted(ToolCall("charge"), "done"), tools=tools, tool=[review])
    await runner.run("go")
    await decide(runner, decision)
    assert ran == ["charge"]
    assert told in results_in(await history(runner))[0].value


async def test_a_preview_does_not_stand_in_for_the_call(tools, ran):
    async def previewing(ctx, call, next):
        if ctx.decision:
            return await next(ctx, call)
        preview = await next(ctx, evolve(call, args={"preview": True}))
        return Failure(Paused(preview.unwrap().text))

    runner = runner_for(Scripted(ToolCall("charge"), "done"), tools=tools, tool=[previewing])
    await runner.run("go")
    await decide(runner, Approve())
    assert ran == ["preview", "charge"]


@pytest.mark.scenario(24)
@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_a_rejection_holds_though_the_layer_goes_on(point):
    runner = runner_for(model := Scripted("never"), **{point: [ask_first]})
    await runner.run("go")
    reply = (await decide(runner, Reject("Not today."))).unwrap()
    assert reply.blocked and "Not today." in reply.text
    assert not model.requests and not await runner.pending()


async def test_a_run_layer_that_refuses_on_a_decision_uses_it_up():
    refuse = guard(lambda ctx, _: Blocked("No.") if ctx.decision else Paused("Go on?"))
    runner = runner_for(Scripted(), run=[refuse])
    await runner.run("go")
    assert (await decide(runner, Reject())).unwrap().blocked
    assert not await runner.pending()


@pytest.mark.parametrize("point", ["run", "agent"])
async def test_a_resume_that_fails_at_once_can_be_sent_again(point, tools, ran, new_store):
    limits = [None, LimitExceeded("Later.", retryable=True), None]
    hooks = Hooks(**{point: [guard(lambda *_: limits.pop(0))]}, tool=[approval(["charge"])])
    agent = Agent("a", model=Scripted(ToolCall("charge"), "done"), tools=tools, hooks=hooks)
    runner = OneUser(agent, store=new_store())
    pending = (await runner.run("go")).unwrap().pending
    assert isinstance((await decide(runner, Approve())).failure(), LimitExceeded)
    assert (await runner.session()).pending == pending
    assert (await decide(runner, Approve())).unwrap().text == "done"
    assert ran == ["charge"]
    assert_valid(await history(runner))


async def test_an_output_under_a_temp_key_outlasts_a_pause(tools):
    planner = Agent("planner", model=Scripted("the plan"), output_key="temp:plan")
    model = Scripted(ToolCall("ship"), lambda request: request.instructions)
    doer = Agent("doer", model=model, instructions="{temp:plan}", tools=tools)
    flow = Sequential("flow", [Sequential("inner", [planner]), doer])
    runner = OneUser(flow, hooks=Hooks(tool=[approval(["ship"])]))
    await runner.run("go")
    assert (await decide(runner, Approve())).unwrap().text == "the plan"
    assert not (await runner.session()).state
