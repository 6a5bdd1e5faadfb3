"""What is said and kept on the way to a reply is what the layers left of it."""

import pytest
from attrs import evolve
from returns.result import Failure

from middlewares import approval, redact
from pipeline import (
    Agent,
    Approve,
    Blocked,
    Crashed,
    Edit,
    Hooks,
    Message,
    ModelRequest,
    Reject,
    Reply,
    Sequential,
    ToolCall,
    after,
    before,
    streaming,
)
from pipeline.testing import Scripted
from tests.helpers import ADDRESS, OneUser, drain, history, naive_redactor, passing, runner_for


def scrub(text):
    return text.replace(ADDRESS, "[X]")


@streaming
async def redacting(ctx, payload, next):
    result = await next(ctx.with_redaction(lambda content: content.map_text(scrub)), payload)
    return result.map(lambda value: value.map_text(scrub))


def look(to: str = "") -> str:
    return "seen"


def chatty():
    return Scripted([f"Asking {ADDRESS}.", ToolCall("look")], "Done.")


@pytest.mark.parametrize("point", ["run", "agent"])
@pytest.mark.parametrize("pausing", [False, True])
@pytest.mark.parametrize(
    ("layer", "kept"),
    [
        (passing, f"Asking {ADDRESS}."),
        (naive_redactor(), "Asking [X]."),
        (redacting, "Asking [X]."),
        (after(lambda ctx, reply: evolve(reply, text=scrub(reply.text))), ""),
    ],
)
async def test_text_beside_a_call_is_kept_as_the_layers_left_it(point, pausing, layer, kept):
    layers = {point: [layer], "tool": [approval(["look"])] * pausing}
    runner = runner_for(chatty(), tools=[look], **layers)
    chunks, result = await drain(runner.stream("go"))
    for pending in result.unwrap().pending:
        chunks += (await drain(runner.resume_stream({pending.id: Approve()})))[0]
    assert "".join(chunks) == f"{kept}Done."
    assert [message.text for message in await history(runner)] == ["go", kept, "", "Done."]


def two_steps(**layers):
    first = Agent("first", model=Scripted(f"Ask {ADDRESS}"), output_key="draft")
    both = Sequential("both", [first, Agent("second", model=Scripted("Done."))])
    return OneUser(both, hooks=Hooks(**layers))


@pytest.mark.parametrize("layer", [naive_redactor(), redacting])
async def test_a_childs_output_key_follows_an_edit_further_out(layer):
    chunks, _ = await drain((runner := two_steps(run=[layer])).stream("go"))
    session = await runner.session()
    assert session.state == {"draft": "Ask [X]"} and chunks == ["Ask [X]", "Done."]
    assert [message.text for message in session.messages] == ["go", *chunks]


async def test_and_is_taken_back_after_a_block():
    async def blocking(ctx, message, next):
        await next(ctx, message)
        return Failure(Blocked("No."))

    await (runner := two_steps(run=[blocking])).run("go", state={"draft": "old"})
    assert (await runner.session()).state == {"draft": "old"}


@pytest.mark.parametrize("point", ["run", "agent"])
async def test_an_edit_of_a_replys_message_holds(point):
    layer = after(lambda ctx, reply: evolve(reply, message=reply.message.map_text(scrub)))
    reply = (await runner_for(Scripted(ADDRESS), **{point: [layer]}).run("go")).unwrap()
    assert reply.text == reply.message.text == "[X]"


async def test_edits_that_disagree_are_a_crash():
    layer = after(lambda ctx, reply: evolve(reply, text="a", message=Message.model("b")))
    assert isinstance((await runner_for(Scripted("c"), run=[layer]).run("go")).failure(), Crashed)
    assert Reply(message=Message.model("b")).text == "b"


async def test_what_an_agent_layer_removes_from_the_message_stays_removed():
    layer = before(lambda ctx, call: evolve(call, message=call.message.map_text(scrub)))
    runner = runner_for(model := Scripted("ok", "ok"), agent=[layer])
    await runner.run(f"I am {ADDRESS}")
    await runner.run("Who am I?")
    assert ADDRESS not in repr([model.requests, await history(runner)])


async def test_what_a_handoff_filters_stays_out_of_the_targets_later_turns():
    def filtered(ctx, handoff):
        return evolve(handoff, messages=[message.map_text(scrub) for message in handoff.messages])

    outside = Scripted("Hello.", "Again.", ToolCall("transfer_to_desk"))
    inside = Scripted("Noted.", ToolCall("transfer_to_partner"), "Back.", "Still here.")
    partner = Agent("partner", model=outside, handoffs=["desk"])
    desk = Agent("desk", model=inside, handoffs=[partner], hooks=Hooks(handoff=[before(filtered)]))
    runner = OneUser(desk)
    for text in f"I am {ADDRESS}", "Hand me over", "Who am I?", "Go back", "Who am I?":
        await runner.run(text)
    assert ADDRESS not in repr(outside.requests) and ADDRESS in repr(inside.requests[-1])
    said = [message.text for message in outside.requests[1].messages]
    assert said == ["I am [X]", "Noted.", "Hand me over", "", "", "Hello.", "Who am I?"]


async def test_a_reviewers_edit_is_told_as_the_tool_stack_would_leave_it():
    runner = runner_for(model := chatty(), tools=[look], tool=[approval(["look"]), redacting])
    (pending,) = (await runner.run("go")).unwrap().pending
    await runner.resume({pending.id: Edit({"to": ADDRESS})})
    assert model.requests[-1].messages[-1].tool_results[0].value["arguments"] == {"to": "[X]"}


async def test_null_is_stored_as_none():
    agent = Agent("a", model=Scripted("null"), output_type=int | None, output_key="count")
    await (runner := OneUser(agent)).run("go")
    assert (await runner.session()).state == {"count": None}


def test_a_request_is_frozen_and_takes_text_for_a_message():
    request = ModelRequest("hello")
    assert request.messages == (Message.user("hello"),)
    with pytest.raises(TypeError):
        vars(request)


@pytest.mark.parametrize("handing_over", [False, True])
async def test_what_a_later_agents_layer_removes_stays_out_of_its_later_turns(handing_over):
    layer = before(lambda ctx, call: evolve(call, message=call.message.map_text(scrub)))
    second = Agent("second", model=Scripted("ok", repeat=True), hooks=Hooks(agent=[layer]))
    if handing_over:
        root = Agent("first", model=Scripted(ToolCall("transfer_to_second")), handoffs=[second])
    else:
        root = Sequential("both", [Agent("first", model=Scripted("ok", repeat=True)), second])
    runner = OneUser(root)
    await runner.run(f"I am {ADDRESS}")
    await runner.run("Who am I?")
    assert [request.messages[0].text for request in second.model.requests] == ["I am [X]"] * 2


async def test_a_reviewers_reason_is_redacted_though_the_call_stops_short_of_the_redactor():
    runner = runner_for(model := chatty(), tools=[look], tool=[approval(["look"]), redact()])
    (pending,) = (await runner.run("go")).unwrap().pending
    await runner.resume({pending.id: Reject(f"Ask {ADDRESS}")})
    assert model.requests[-1].messages[-1].tool_results[0].text.endswith("Ask [EMAIL REDACTED]")
