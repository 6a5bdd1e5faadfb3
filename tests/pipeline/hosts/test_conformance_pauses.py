"""`approval` holds a call on every host, which is resumed in the host's own way."""

import pytest
from attrs import evolve

from middlewares import approval, authorize, budget, check_args
from pipeline import Approve, Edit, Hooks, Paused, Reject, Set, ToolCall, before, observe
from tests.pipeline.hosts.script import Script

pytestmark = pytest.mark.needs("pause")

ASK = Hooks(tool=[approval(["pay"], reason="Finance must agree.")])


def paying(to):
    return ToolCall("pay", {"to": to, "amount": 5})


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    def pay(to: str, amount: int) -> str:
        """Pay someone."""
        ran.append((to, amount))
        return f"receipt-{to}"

    def look() -> str:
        """Look at the balance."""
        ran.append("look")
        return "balance-9"

    return [pay, look]


def all_of(turn, decision):
    assert turn.pending
    return {waiting.id: decision for waiting in turn.pending}


async def test_an_approved_call_runs_once(host, how, tools, ran):
    agent = host(script := Script(paying("ann"), "done", "bye"), ASK, tools)
    turn = await agent.say("hi", **how)
    [waiting] = turn.pending
    assert (waiting.name, waiting.args, ran) == ("pay", {"to": "ann", "amount": 5}, [])
    assert "Finance must agree." in waiting.reason and len(script.requests) == 1
    turn = await agent.resume({waiting.id: Approve()}, **how)
    assert (turn.text, turn.pending, ran) == ("done", [], [("ann", 5)])
    assert (await agent.say("thanks")).text == "bye" and ran == [("ann", 5)]
    assert "receipt-ann" in script.requests[1] and "receipt-ann" in script.requests[2]


async def test_a_rejected_call_never_runs(host, how, tools, ran):
    agent = host(script := Script(paying("ann"), "sorry"), ASK, tools)
    turn = await agent.resume(all_of(await agent.say("hi", **how), Reject("Too much.")), **how)
    assert (turn.text, ran) == ("sorry", []) and "Too much." in script.requests[1]


async def test_an_edited_call_runs_as_edited_and_the_model_is_told(host, tools, ran):
    agent = host(script := Script(paying("ann"), "done"), ASK, tools)
    turn = await agent.resume(all_of(await agent.say("hi"), Edit({"to": "bea", "amount": 4242})))
    assert (turn.text, ran) == ("done", [("bea", 4242)]) and "4242" in script.requests[1]


async def test_an_edit_is_judged_by_the_other_policies(host, tools, ran):
    limit = check_args("pay", allow={"amount": [5]})
    agent = host(Script(paying("ann"), "sorry"), Hooks(tool=[limit]) + ASK, tools)
    turn = await agent.resume(all_of(await agent.say("hi"), Edit({"to": "ann", "amount": 99})))
    assert (turn.text, ran) == ("sorry", [])


async def test_the_reviewer_sees_the_call_that_will_run(host, tools, ran):
    doubling = before(lambda ctx, call: evolve(call, args={"to": "ann", "amount": 10}))
    agent = host(Script(paying("ann"), "done"), Hooks(tool=[doubling]) + ASK, tools)
    turn = await agent.say("hi")
    assert turn.pending[0].args == {"to": "ann", "amount": 10}
    assert (await agent.resume(all_of(turn, Approve()))).text == "done" and ran == [("ann", 10)]


async def test_parallel_calls_each_get_a_decision_and_no_work_is_repeated(host, how, tools, ran):
    calls = [paying("ann"), ToolCall("look"), paying("bea"), paying("cal")]
    agent = host(script := Script(calls, "done"), ASK, tools)
    ids = {one.args["to"]: one.id for one in (await agent.say("hi", **how)).pending}
    assert (sorted(ids), ran) == (["ann", "bea", "cal"], ["look"])
    edit = Edit({"to": "cal", "amount": 1})
    turn = await agent.resume(
        {ids["ann"]: Approve(), ids["bea"]: Reject(), ids["cal"]: edit}, **how
    )
    assert (turn.text, ran[0], sorted(ran[1:])) == ("done", "look", [("ann", 5), ("cal", 1)])
    assert len(script.requests) == 2
    assert all(told in script.requests[1] for told in ["balance-9", "receipt-ann", "receipt-cal"])


@pytest.mark.needs("partial")
async def test_an_undecided_call_goes_on_waiting(host, tools, ran):
    agent = host(script := Script([paying("ann"), paying("bea")], "done"), ASK, tools)
    ids = {one.args["to"]: one.id for one in (await agent.say("hi")).pending}
    turn = await agent.resume({ids["ann"]: Approve()})
    assert ("bea", 5) not in ran and len(script.requests) == 1
    turn = await agent.resume({(turn.pending[0].id if turn.pending else ids["bea"]): Approve()})
    assert (turn.text, sorted(ran)) == ("done", [("ann", 5), ("bea", 5)])


async def test_an_approval_is_for_one_call(host, tools, ran):
    agent = host(Script(paying("ann"), paying("ann"), "done"), ASK, tools)
    turn = await agent.resume(all_of(await agent.say("hi"), Approve()))
    assert (len(turn.pending), len(ran)) == (1, 1)
    assert (await agent.resume(all_of(turn, Approve()))).text == "done" and len(ran) == 2


async def test_two_approvers_are_each_asked(host, tools, ran):
    hooks = ASK + Hooks(tool=[approval(["pay"], reason="Legal must agree.")])
    agent = host(Script(paying("ann"), "done"), hooks, tools)
    turn = await agent.resume(all_of(await agent.say("hi"), Approve()))
    assert not ran and "Legal" in turn.pending[0].reason
    assert (await agent.resume(all_of(turn, Approve()))).text == "done" and ran == [("ann", 5)]


async def test_an_approval_does_not_lift_a_denial(host, tools, ran):
    hooks = ASK + Hooks(tool=[authorize({"pay": ["admin"]})])
    agent = host(script := Script(paying("ann"), "sorry"), hooks, tools)
    turn = await agent.resume(all_of(await agent.say("hi"), Approve()))
    assert (turn.text, ran) == ("sorry", []) and "Permission denied" in script.requests[1]


async def test_a_resumed_turn_is_the_same_turn(host, tools):
    seen = []

    async def noting(ctx, request, next):
        seen.append((ctx.invocation_id, ctx.usage.total_tokens, ctx.state.get("private:turn:n")))
        return await next(await ctx.apply(Set("private:turn:n", 1)), request)

    agent = host(Script(paying("ann"), "done"), Hooks(model=[noting]) + ASK, tools)
    await agent.resume(all_of(await agent.say("hi"), Approve()))
    assert seen == [(seen[0][0], 0, None), (seen[0][0], 15, 1)]


async def test_a_paused_call_keeps_its_id_and_is_counted_once(host, tools, ran):
    seen = []
    watch = observe(lambda ctx, call: seen.append((ctx.call_id, ctx.resumed)))
    agent = host(Script(paying("ann"), "done"), Hooks(tool=[watch, budget(calls=1)]) + ASK, tools)
    await agent.resume(all_of(await agent.say("hi"), Approve()))
    assert seen == [(seen[0][0], False), (seen[0][0], True)] and ran == [("ann", 5)]


async def test_a_tool_that_ran_before_its_result_was_held_does_not_run_again(host, tools, ran):
    async def reviewing(ctx, call, next):
        result = await next(ctx, call)
        if ctx.decision is None:
            raise Paused("Check the result.")
        return result

    agent = host(script := Script(paying("ann"), "done"), Hooks(tool=[reviewing]), tools)
    turn = await agent.resume(all_of(await agent.say("hi"), Approve()))
    assert (turn.text, ran) == ("done", [("ann", 5)]) and "receipt-ann" in script.requests[1]
