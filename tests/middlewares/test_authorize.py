from itertools import product

import pytest

from middlewares import authorize
from pipeline import (
    Agent,
    Crashed,
    Denied,
    Edit,
    Handoff,
    Hooks,
    Paused,
    Sequential,
    ToolCall,
    ToolStarted,
    guard,
)
from pipeline.testing import Scripted, probe
from tests.helpers import OneUser, history, results_in, runner_for

RULES = {"search": ["user", "Admin"], "refund": ["Support Agent"], "wipe": []}
SEARCH = {"google_search": {}}
PAY = ToolCall("pay", {"amount": 5})


@pytest.fixture
def pay():
    async def pay(amount: int):
        pay.made.append(amount)

    pay.made = []
    return pay


@pytest.mark.parametrize(
    ("role", "allowed"),
    [
        (None, ["search"]),
        ("admin", ["search", "unlisted"]),
        (" ADMIN ", ["search", "unlisted"]),
        ("support  agent", ["refund"]),
        ("adm", []),
        ("", []),
    ],
)
def test_a_role_may_call_what_lists_it(role, allowed):
    layer, state = authorize(RULES), {} if role is None else {"user:role": role}
    for name in [*RULES, "unlisted"]:
        seen = probe(layer, ToolCall(name), state=state)
        assert bool(seen.reached) == (name in allowed)
        assert seen.reached or isinstance(seen.result.failure(), Denied)


def test_rules_are_copied():
    rules = {"pay": ["admin"]}
    layer = authorize(rules)
    rules["pay"].append("user")
    assert probe(layer, PAY).reached == []


def test_a_role_that_is_not_text_fails_closed():
    seen = probe(authorize(RULES), ToolCall("search"), state={"user:role": ["admin"]})
    assert "use a predicate" in seen.result.failure().message and seen.reached == []


def test_a_predicate_may_be_sync_or_async():
    async def small(ctx, call):
        return call.args["amount"] <= ctx.state["limit"]

    assert probe(authorize(small), PAY, state={"limit": 5}).reached == [PAY]
    assert probe(authorize(small), PAY, state={"limit": 4}).reached == []
    assert isinstance(probe(authorize(lambda ctx, call: None), PAY).result.failure(), Denied)


@pytest.mark.parametrize("said", [Denied("no"), "no", 1])
def test_only_true_allows(said):
    seen = probe(authorize(lambda ctx, call: said), PAY)
    assert isinstance(seen.result.failure(), Crashed) and seen.reached == []


@pytest.mark.scenario(11)
async def test_a_lookup_that_raises_stops_the_call_and_the_run(pay):
    def lookup(ctx, call):
        raise ConnectionError("policy server")

    runner = runner_for(Scripted(PAY, "Paid"), tools=[pay], tool=[authorize(lookup)])
    failure = (await runner.run("pay")).failure()
    assert (type(failure), failure.layer) == (Crashed, "authorize")
    assert isinstance(failure.cause, ConnectionError) and pay.made == []


async def test_the_model_is_told_of_a_denial_and_no_tool_starts(pay):
    model = Scripted(PAY, "I may not.")
    runner = runner_for(model, tools=[pay], tool=[authorize({})])
    events = [event async for event in runner.stream("pay")]
    assert events[-1].result.unwrap().text == "I may not."
    assert not any(isinstance(event, ToolStarted) for event in events) and pay.made == []
    [told] = results_in(model.requests[1].messages)
    assert told.is_error and "may not use pay" in told.text


@pytest.mark.scenario(17)
@pytest.mark.parametrize(("edited", "made"), [(500, []), (7, [7])])
async def test_the_policy_judges_a_reviewers_edit(pay, edited, made):
    small = authorize(lambda ctx, call: call.args["amount"] < 10)
    review = guard(lambda ctx, call: None if ctx.decision else Paused("Look at this."))
    runner = runner_for(Scripted(PAY, "done"), tools=[pay], tool=[small, review])
    [pending] = (await runner.run("pay")).unwrap().pending
    assert (await runner.resume({pending.id: Edit({"amount": edited})})).unwrap().text == "done"
    assert pay.made == made


@pytest.mark.scenario(18)
@pytest.mark.parametrize(("rules", "offered"), [({}, []), ({"google_search": ["user"]}, [SEARCH])])
async def test_a_providers_tool_is_offered_only_if_the_rules_allow_it(rules, offered):
    agent = Agent("a", model=(model := Scripted("ok")), provider_tools=[SEARCH, {"type": "code"}])
    reply = (await OneUser(agent, hooks=Hooks(tool=[authorize(rules)])).run("hi")).unwrap()
    assert model.requests[0].provider_tools == offered
    assert reply.refusals[-1].layer == "authorize" and "code was" in reply.refusals[-1].reason


def handing_off(child, hooks):
    model = Scripted(ToolCall("transfer_to_child"), "stayed")
    return Agent("root", model=model, handoffs=[child], hooks=hooks)


def delegating(child, hooks):
    model = Scripted(ToolCall("child", {"request": "pay"}), "done")
    return Agent("root", model=model, tools=[child], hooks=hooks)


def sequencing(child, hooks):
    return Sequential("root", [child], hooks=hooks)


@pytest.mark.scenario(19)
@pytest.mark.parametrize(
    ("root", "run_wide"),
    [*product([handing_off, delegating], [True, False]), (sequencing, True)],
)
async def test_a_runners_rule_reaches_a_child_and_an_agents_does_not(pay, root, run_wide):
    rule = Hooks(tool=[authorize(lambda ctx, call: call.name == "child")])
    child = Agent("child", model=Scripted(PAY, "done"), tools=[pay])
    runner = OneUser(root(child, None if run_wide else rule), hooks=rule if run_wide else None)
    assert (await runner.run("pay")).unwrap().text == "done"
    assert pay.made == ([] if run_wide else [5])


async def test_a_handoff_is_open_unless_it_is_listed():
    layer = authorize({"transfer_to_child": ["admin"]})
    assert probe(layer, Handoff("root", "other")).reached
    assert not probe(layer, ToolCall("transfer_to_savings")).reached
    runner = OneUser(handing_off(Agent("child", model=Scripted("moved")), Hooks(handoff=[layer])))
    assert (await runner.run("go")).unwrap().text == "stayed"
    assert results_in(await history(runner))[0].is_error


@pytest.mark.parametrize(
    "rules", [{"pay": "admin"}, {"pay": [""]}, {"pay": None}, {len: []}, ["pay"], lambda call: True]
)
def test_bad_rules_are_refused(rules):
    with pytest.raises(TypeError, match=r"[Rr]ules|roles"):
        authorize(rules)
