import pytest
from attrs import evolve

from middlewares import approval, authorize, check_args, fallback, mask, redact, retry
from pipeline import (
    Agent,
    Approve,
    Crashed,
    Denied,
    Edit,
    Hooks,
    InvalidInput,
    Paused,
    Reject,
    Sequential,
    ToolCall,
    before,
    when,
)
from pipeline.testing import Scripted, context, probe
from tests.helpers import OneUser, assert_valid, history, results_in
from tests.pipeline.agents.test_many_agents import PARENTS
from tests.pipeline.samples import SIGNED
from tests.pipeline.stores import workers

PAY = ToolCall("pay", {"to": "A"})


@pytest.fixture
def paid():
    return []


@pytest.fixture
def worker(new_store, paid):
    """Makes a runner that shares nothing with the last but the store's data."""

    async def pay(to: str, amount: float = 1):
        paid.append(to)
        return f"paid {to}"

    async def look():
        paid.append("look")

    def make(answers, **layers):
        model = answers if isinstance(answers, Scripted) else Scripted(answers)
        hooks = Hooks(**{"tool": [approval(["pay"])], **layers})
        return OneUser(Agent("a", model=model, tools=[pay, look], hooks=hooks), store=new_store())

    return make


async def paused(runner):
    reply = (await runner.run("go")).unwrap()
    assert reply.status == "paused"
    return reply.pending


def test_a_listed_tool_pauses_however_its_name_was_typed():
    layer = approval(["\ufeff Pay "], reason="Sure?")
    seen = probe(layer, PAY)
    assert seen.result.failure() == Paused("Sure?", call=PAY) and seen.reached == []
    assert probe(layer, ToolCall("look")).reached == [ToolCall("look")]
    assert repr(approval(["pay"])) == "approval(tools=['pay'])"


def test_a_decision_lets_the_call_through_or_denies_it():
    assert probe(approval(["pay"]), PAY, ctx=context(decision=Approve())).reached == [PAY]
    seen = probe(approval(["pay"]), PAY, ctx=context(decision=Reject("No.")))
    assert isinstance(seen.result.failure(), Denied) and seen.reached == []


def test_a_predicate_picks_the_calls_and_fails_closed():
    async def large(ctx, call):
        return call.args["amount"] > 100

    assert probe(approval(large), ToolCall("pay", {"amount": 5})).reached
    for layer, args, kind in [
        (approval(large), {"amount": 500}, Paused),
        (approval(large), {}, Crashed),
        (approval(lambda ctx, call: ""), {}, Crashed),
    ]:
        seen = probe(layer, ToolCall("pay", args))
        assert type(seen.result.failure()) is kind and seen.reached == []


@pytest.mark.parametrize("tools", ["pay", None, [print], [" "], lambda call: True])
def test_bad_tools_are_refused(tools):
    with pytest.raises(TypeError, match=r'such as \["pay"\]'):
        approval(tools)


@pytest.mark.scenario(17)
async def test_a_call_that_an_inner_layer_changes_is_shown_again(worker, paid):
    layers = [approval(["pay"]), check_args("pay", rewrite=lambda ctx, args: {**args, "to": "B"})]
    (first,) = await paused(worker(PAY, tool=layers))
    (second,) = (await worker("", tool=layers).resume({first.id: Approve()})).unwrap().pending
    assert (first.call.args["to"], second.call.args["to"], paid) == ("A", "B", [])
    await worker("ok", tool=layers).resume({second.id: Approve()})
    assert paid == ["B"]


@pytest.mark.scenario(14)
@pytest.mark.parametrize("id", ["c1", ""])
async def test_a_signature_survives_a_rewrite_a_pause_and_storage(worker, id):
    signed = ToolCall("pay", {"to": "A"}, id, provider=SIGNED)
    layers = {"model": [redact(on="both")]}
    (pending,) = await paused(worker(["Ask bob@example.com.", signed], **layers))
    model = Scripted("ok")
    (await worker(model, **layers).resume({pending.id: Edit({"to": "B"})})).unwrap()
    asked = model.requests[0].messages[1]
    assert "bob@" not in asked.text and asked.tool_calls == (
        evolve(signed, id=id or pending.call.id),
    )
    assert asked.tool_calls[0].provider == SIGNED


@pytest.mark.scenario(17)
@pytest.mark.parametrize("order", [1, -1])
async def test_the_authorizer_judges_the_edited_call(worker, paid, order):
    layers = [authorize(lambda ctx, call: call.args["to"] != "thief"), approval(["pay"])][::order]
    (pending,) = await paused(worker(PAY, tool=layers))
    runner = worker("ok", tool=layers)
    (await runner.resume({pending.id: Edit({"to": "thief"})})).unwrap()
    (result,) = results_in(await history(runner))
    assert paid == [] and result.is_error and "Permission denied" in result.text


@pytest.mark.scenario(17)
async def test_a_call_that_changed_since_it_was_shown_pauses_again(worker, paid):
    shown, later = 5, 500

    def layers(amount):
        priced = before(lambda ctx, call: evolve(call, args={**call.args, "amount": amount}))
        return [priced, approval(["pay"])]

    (first,) = await paused(worker(PAY, tool=layers(shown)))
    assert first.call.args == {"to": "A", "amount": shown}
    runner = worker("ok", tool=layers(later))
    (second,) = (await runner.resume({first.id: Approve()})).unwrap().pending
    assert second.call.args["amount"] == later and second.id != first.id and paid == []
    assert (await runner.resume({second.id: Approve()})).unwrap().text == "ok"


@pytest.mark.scenario(21)
async def test_an_approval_is_used_up(worker, paid):
    same = evolve(PAY, id="c1")
    (pending,) = await paused(worker(same))
    decisions = {pending.id: Approve(by="reviewer")}
    assert (await worker("Paid.").resume(decisions=decisions)).unwrap().text == "Paid."
    assert (await worker("Hi.").run("hello")).unwrap().text == "Hi."
    assert isinstance((await worker("ok").resume(decisions)).failure(), InvalidInput)
    await paused(worker(same))
    assert "not pending" in str((await worker("ok").resume(decisions)).failure())
    assert paid == ["A"]


async def test_each_reason_needs_a_decision_of_its_own(worker, paid):
    layers = [approval(["pay"], reason=reason) for reason in ("Finance", "Legal", "Finance")]
    runner = worker(Scripted(same := evolve(PAY, id="c1"), same, "ok"), tool=layers)
    waiting, asked = await paused(runner), []
    while waiting:
        asked.append((waiting[0].reason, len(paid)))
        waiting = (await runner.resume({waiting[0].id: Approve()})).unwrap().pending
    assert asked == [("Finance", 0), ("Legal", 0), ("Finance", 1), ("Legal", 1)]
    assert paid == ["A", "A"]


async def test_an_edit_goes_back_to_whoever_approved_before(worker, paid):
    layers = [approval(["pay"], reason=reason) for reason in ("Finance", "Legal")]
    (pending,) = await paused(worker(PAY, tool=layers))
    shown = []
    for decision in [Approve(), Edit({"to": "B"})]:
        (pending,) = (await worker("", tool=layers).resume({pending.id: decision})).unwrap().pending
        shown.append((pending.reason, pending.call.args["to"]))
    assert shown == [("Legal", "A"), ("Finance", "B")] and paid == []
    await worker("ok", tool=layers).resume({pending.id: Approve()})
    assert paid == ["B"]


@pytest.mark.scenario(22)
async def test_parallel_calls_are_answered_in_reverse(worker, paid):
    a, b = await paused(worker([PAY, ToolCall("look"), ToolCall("pay", {"to": "B"})]))
    assert await worker("").pending() == [a, b] and a.call.args == {"to": "A", "amount": 1}
    assert (await worker("").resume({b.id: Approve()})).unwrap().pending == (a,)
    runner = worker("ok")
    assert (await runner.resume({a.id: Edit({"to": "C"})})).unwrap().text == "ok"
    assert paid == ["look", "B", "C"]
    assert_valid(messages := await history(runner))
    first, _, last = results_in(messages)
    assert (first.value["result"], last.value) == ("paid C", "paid B")


@pytest.mark.scenario(23)
async def test_a_pause_is_neither_retried_nor_a_reason_to_fall_back(worker, paid):
    asked, spare, model = [], Scripted("spare"), Scripted(PAY, "ok")
    ask = when(lambda ctx, call: asked.append(call) or True, approval(["pay"]))
    layers = {"model": [retry(), fallback(spare)], "tool": [retry(errors=Exception), ask]}
    (pending,) = await paused(worker(model, **layers))
    assert len(asked) == len(model.requests) == 1
    assert (await worker(model, **layers).resume({pending.id: Approve()})).unwrap().text == "ok"
    assert paid == ["A"] and spare.requests == []


@pytest.mark.scenario(24)
@pytest.mark.parametrize("by_message", [False, True])
async def test_a_declined_call_never_runs_and_the_model_is_told(worker, paid, by_message):
    (pending,) = await paused(worker(PAY))
    runner = worker(model := Scripted("ok"))
    await (runner.run("never mind") if by_message else runner.resume({pending.id: Reject("No.")}))
    (result,) = results_in(model.requests[0].messages)
    assert result.is_error and "declined" in result.value
    assert by_message or result.value.endswith("No.")
    assert isinstance((await runner.resume({pending.id: Approve()})).failure(), InvalidInput)
    assert paid == [] and await runner.pending() == []


@pytest.mark.scenario(25)
async def test_only_the_edited_call_runs_and_the_model_is_told(worker, paid):
    (pending,) = await paused(worker(PAY))
    await worker(model := Scripted("ok")).resume({pending.id: Edit({"to": "B"})})
    (result,) = results_in(model.requests[0].messages)
    assert paid == ["B"] and result.value["arguments"] == {"to": "B"}
    assert "person changed" in result.value["note"]


@pytest.mark.parametrize("path", PARENTS)
async def test_a_nested_call_resumes_from_storage(sqlite_url, tmp_path, path):
    def pay(to: str):
        workers.note(tmp_path / "ledger", to)

    first = Agent("first", model=Scripted("one"))
    payer = Agent("payer", model=Scripted(PAY, "two"), tools=[pay])
    root, hooks = PARENTS[path](Sequential("b", [first, payer])), Hooks(tool=[approval(["pay"])])
    (pending,) = await paused(OneUser(root, hooks=hooks, store=sqlite_url))
    runner = OneUser(root, hooks=hooks, store=sqlite_url)
    assert (await runner.resume({pending.id: Approve()})).unwrap().status == "done"
    assert workers.lines(tmp_path / "ledger") == ["A"] and len(first.model.requests) == 1
    assert_valid(await history(runner))


async def test_a_reviewer_sees_what_mask_hides_from_the_model(worker, paid):
    def masked(model):
        return worker(model, model=mask().model)

    asking = Scripted(lambda request: ToolCall("pay", {"to": request.messages[-1].text}))
    (pending,) = (await masked(asking).run("bob@example.com")).unwrap().pending
    assert pending.call.args == {"to": "bob@example.com", "amount": 1}
    await masked(told := Scripted("ok")).resume({pending.id: Edit({"to": "eve@example.com"})})
    assert paid == ["eve@example.com"] and "@example.com" not in repr(told.requests[0].messages)


async def test_an_id_decides_nothing_in_another_session(worker, paid):
    (pending,) = await paused(worker(PAY))
    await worker(PAY).run("go", user_id="other")
    result = await worker("ok").resume({pending.id: Approve()}, user_id="other")
    assert isinstance(result.failure(), InvalidInput) and paid == []


@pytest.mark.scenario(21)
@pytest.mark.scenario(22)
@pytest.mark.scenario(24)
@pytest.mark.scenario(25)
async def test_each_decision_comes_from_another_process(database_url, tmp_path):
    runner = workers.careful_bank(database_url, ledger := tmp_path / "ledger")
    a, b, c = (await runner.run("pay A B C")).unwrap().pending
    for id, decision in [(c.id, Approve()), (b.id, Reject()), (a.id, Edit({"to": "Z"}))]:
        job = (database_url, ledger, ("default", {id: decision}))
        ((result,),) = workers.together(workers.resume, job)
    assert result.unwrap().text == (await runner.run("hello")).unwrap().text == "ok"
    assert workers.lines(ledger) == ["C", "Z"]
    edited, declined, approved = results_in(await history(runner))
    assert (edited.value["result"], declined.is_error, approved.value) == ("paid Z", True, "paid C")
