import logging

import pytest
from returns.result import Failure

from pipeline import (
    Agent,
    Approve,
    Blocked,
    Edit,
    Hooks,
    InvalidInput,
    Loop,
    Paused,
    Provide,
    Reject,
    Sequential,
    ToolCall,
    guard,
    observe,
)
from pipeline.testing import Scripted
from tests.helpers import OneUser, assert_valid, drain, history, results_in, runner_for
from tests.pipeline.agents.test_many_agents import PARENTS, TO_B, agent, texts


async def ask_first(ctx, payload, next):
    if ctx.decision is None and getattr(payload, "name", "pay") == "pay":
        return Failure(Paused("Sure?"))
    return await next(ctx, payload)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    async def pay(to: str = "A"):
        paid.append(to)
        return "paid"

    return pay


def approving(result):
    return {pending.id: Approve() for pending in result.unwrap().pending}


@pytest.mark.parametrize("path", PARENTS)
async def test_a_resume_repeats_no_finished_work_however_deep(path, pay, paid):
    first, payer = (
        agent("first", "one"),
        Agent("payer", model=Scripted(ToolCall("pay"), "two"), tools=[pay]),
    )
    root = PARENTS[path](Sequential("b", [first, payer]))
    runner = OneUser(root, hooks=Hooks(tool=[ask_first]))
    paused = await runner.run("go")
    assert paused.unwrap().status == "paused" and paused.unwrap().pending[0].agent_name == "payer"
    assert (await runner.resume(decisions=approving(paused))).unwrap().status == "done"
    assert paid == ["A"] and len(first.model.requests) == 1
    assert texts(payer.model.requests[1].messages)[1:] == ["one"]
    assert_valid(await history(runner))


async def test_a_loop_goes_on_from_the_round_that_paused(pay, paid):
    payer = Agent(
        "payer", model=Scripted("1", ToolCall("pay"), "2", "3"), tools=[pay], output_key="k"
    )
    loop = Loop("loop", [payer], until=lambda ctx: ctx.state["k"] == "3")
    runner = OneUser(loop, hooks=Hooks(tool=[ask_first]))
    await runner.resume(approving(await runner.run("go")))
    assert texts(await history(runner)) == ["go", "1", "2", "3"] and paid == ["A"]


async def test_only_calls_under_way_are_resumed_and_with_their_original_input(pay):
    seen = []

    def watch(point):
        return observe(lambda ctx, it: seen.append((point, ctx.resumed, ctx.invocation_id)))

    layers = {point: [watch(point)] for point in ("run", "agent", "model", "tool")}
    layers["tool"].append(ask_first)
    runner = runner_for(Scripted(ToolCall("pay"), "ok"), tools=[pay], **layers)
    paused = await runner.run("go")
    chunks, _ = await drain(runner.resume_stream(approving(paused)))
    assert [it[:2] for it in seen[4:]] == [
        ("run", True),
        ("agent", True),
        ("tool", True),
        ("model", False),
    ]
    assert len({id for *_, id in seen}) == 1 and chunks == ["ok"]


@pytest.mark.scenario(22)
@pytest.mark.scenario(24)
async def test_undecided_calls_stay_pending_under_their_ids(pay, paid):
    calls = [ToolCall("pay", {"to": to}) for to in "ABC"]
    runner = runner_for(Scripted(calls, "ok"), tools=[pay], tool=[ask_first])
    a, b, c = (await runner.run("go")).unwrap().pending
    assert (await runner.resume({c.id: Edit({"to": "Z"})})).unwrap().pending == (a, b)
    assert await runner.pending() == [a, b]
    assert runner.resume_sync({b.id: Reject("Too much."), a.id: Approve()}).unwrap().text == "ok"
    first, second, third = results_in(await history(runner))
    assert paid == ["Z", "A"] and first.value == "paid" and "Too much." in second.value
    assert third.value["arguments"] == {"to": "Z"}


@pytest.mark.scenario(9)
async def test_a_run_guard_holds_on_resume_and_the_pause_is_kept(pay, paid):
    closed = guard(lambda ctx, message: Blocked("Closed.") if ctx.deps else None)
    runner = runner_for(
        Scripted(ToolCall("pay"), "ok"), tools=[pay], tool=[ask_first], run=[closed]
    )
    decisions = approving(await runner.run("go"))
    assert (await runner.resume(decisions, deps="closed")).unwrap().blocked and not paid
    chunks, _ = await drain(runner.resume_stream(decisions, deps="closed"))
    assert chunks == ["Closed."] and not paid
    assert (await runner.resume(decisions)).unwrap().text == "ok"
    assert isinstance((await runner.resume(decisions)).failure(), InvalidInput) and paid == ["A"]


async def test_a_wrong_decision_changes_nothing_and_a_new_message_declines(pay, paid):
    runner = runner_for(Scripted(ToolCall("pay"), "ok"), tools=[pay], tool=[ask_first])
    (pending,) = (await runner.run("go")).unwrap().pending
    for decisions in ({pending.id: Approve(), "other": Approve()}, {pending.id: True}):
        assert isinstance((await runner.resume(decisions)).failure(), InvalidInput)
    assert (await runner.session()).pending == (pending,)
    await runner.run("never mind")
    assert "not run" in results_in(await history(runner))[0].value
    assert not paid and await runner.pending() == []


@pytest.mark.parametrize("point", ["run", "agent", "model", "handoff"])
async def test_any_hook_point_can_pause(point):
    a = Agent(
        "a", model=Scripted(TO_B), handoffs=[agent("b", "ok")], hooks=Hooks(**{point: [ask_first]})
    )
    runner = OneUser(a)
    assert (await runner.resume(approving(await runner.run("go")))).unwrap().text == "ok"
    assert texts(await history(runner)) == ["go", "ok"]


async def test_a_credential_is_asked_for_once_and_shown_to_nobody(caplog):
    used = []

    def pay(ctx):
        used.append(token := ctx.credential("bank"))
        return {"url": f"https://bank.test/?token={token}"}

    model = Scripted(ToolCall("pay"), "ok", repeat=True)
    runner = runner_for(model, tools=[pay], tool=[ask_first])
    with caplog.at_level(logging.DEBUG):
        (pending,) = (await runner.resume(approving(await runner.run("go")))).unwrap().pending
        assert (pending.kind, pending.credential) == ("credential", "bank")
        assert "Provide" in str((await runner.resume({pending.id: Approve()})).failure())
        assert (await runner.resume({pending.id: Provide("s3cret")})).unwrap().text == "ok"
        assert (await runner.resume(approving(await runner.run("again")))).unwrap().text == "ok"
    assert used == ["s3cret"] * 2
    assert "s3cret" not in repr(
        [await runner.session(), model.requests, caplog.text, Provide("s3cret")]
    )
    other = await runner.resume(approving(await runner.run("go", user_id="o")), user_id="o")
    assert other.unwrap().pending[0].kind == "credential"
