import asyncio
import json
import logging
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Success

from middlewares import Span, approval, log, mask
from pipeline import (
    Agent,
    Approve,
    Blocked,
    Hooks,
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    Parallel,
    Paused,
    Text,
    Thought,
    ToolCall,
    ToolResult,
    guard,
)
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted, context, probe
from tests.helpers import OneUser
from tests.middlewares.pii_samples import PEM, TEXTS

WHO = {"user_id": "u", "session_id": "s"}


def ask(*parts, **fields):
    return ModelRequest([Message.user(*parts)], **fields)


def echo(request):
    return list(request.messages[-1].text)


def mailer(outbox):
    def send(to: str) -> dict:
        """Send a mail."""
        outbox.append(to)
        return {"sent": to, "copies": ["boss@example.com"]}

    return send


@pytest.mark.scenario(28)
async def test_the_tool_and_the_user_get_the_address_and_the_model_never_does():
    outbox = []
    model = Scripted(ToolCall("send", {"to": "[EMAIL_1]"}), "Sent to [EMAIL_1] and [EMAIL_2].")
    runner = OneUser(Agent("a", model=model, tools=[mailer(outbox)]), hooks=mask())
    reply = (await runner.run("Mail bob@example.com", **WHO)).unwrap()
    history = (await runner.session(**WHO)).messages

    assert outbox == ["bob@example.com"]
    assert reply.text == history[-1].text == "Sent to bob@example.com and boss@example.com."
    assert "@" not in repr(model.requests)
    assert "EMAIL_" not in repr(history)


def test_a_placeholder_split_anywhere_is_restored_as_it_streams():
    text = "To [EMAIL_1], [x] [EMAIL_9] [email_1] [EMAIL_"
    for at in range(1, len(text)):
        seen = probe(mask().model, ask("a@b.io"), [text[:at], text[at:]])
        assert "".join(seen.chunks) == "To a@b.io, [x] [EMAIL_9] a@b.io [EMAIL_"
    assert probe(mask().model, ask("a@b.io"), ["To [EM", "AIL_1]", "."]).chunks == [
        "To ",
        "a@b.io",
        ".",
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*TEXTS, "[EMAIL_1]", "[ip_2]", "["]) | st.text(), min_size=1))
def test_what_the_model_repeats_comes_back_as_it_was_typed(parts):
    text = "".join(parts) + "."
    seen = probe(mask().model, ask(*parts, "."), lambda ctx, request: echo(request))
    assert "".join(seen.chunks) == seen.result.unwrap().text == text


async def test_placeholders_last_across_turns_and_runners():
    store, model = MemoryStore(), Scripted(echo, repeat=True)
    for message in ["a@b.io", "c@d.io or a@b.io"]:
        await OneUser(Agent("a", model=model), hooks=mask(), store=store).run(message, **WHO)
    texts = [message.text for message in model.requests[-1].messages]
    assert texts == ["[EMAIL_1]", "[EMAIL_1]", "[EMAIL_2] or [EMAIL_1]"]


async def test_a_value_stays_hidden_where_its_cue_is_gone():
    model = Scripted("I noted [PHONE_1].", "Bye.")
    runner = OneUser(Agent("a", model=model), hooks=mask())
    await runner.run("Call me on 555 0123", **WHO)
    await runner.run("Is it 555 0123, not 555 01234?", **WHO)
    texts = [message.text for message in model.requests[-1].messages[1:]]
    assert texts == ["I noted [PHONE_1].", "Is it [PHONE_1], not 555 01234?"]


async def test_each_message_is_read_once():
    read = []
    hooks = mask(detectors=[lambda text: read.append(text) or []])
    runner = OneUser(Agent("a", model=Scripted("one", "two", "three")), hooks=hooks)
    for message in ["a@b.io", "b@c.io", "c@d.io"]:
        await runner.run(message, **WHO)
    assert read == ["a@b.io", "one", "b@c.io", "two", "c@d.io"]


async def test_a_typed_placeholder_reveals_nothing():
    runner = OneUser(Agent("a", model=Scripted(echo, repeat=True)), hooks=mask())
    await runner.run("a@b.io", **WHO)
    for user, session in [("other", "s"), ("u", "other"), ("u", "s")]:
        reply = await runner.run("[EMAIL_1]", user_id=user, session_id=session)
        assert reply.unwrap().text == "[EMAIL_1]"


def test_a_guessed_placeholder_reveals_nothing_from_outside_the_request():
    layer, ctx = mask().model, context()
    probe(layer, ask("a@b.io"), ctx=ctx)
    seen = probe(layer, ask("c@d.io"), "[EMAIL_1] [EMAIL_2]", ctx=ctx)
    assert seen.result.unwrap().text == "[EMAIL_1] c@d.io"


def test_sessions_that_share_a_message_keep_their_own_numbers():
    layer, shared = mask().model, Message.user("a@b.io")
    probe(layer, ModelRequest([shared]))
    seen = probe(layer, ModelRequest([Message.user("c@d.io"), shared]), "[EMAIL_1] [EMAIL_2]")
    assert seen.result.unwrap().text == "c@d.io a@b.io"


async def test_parallel_branches_agree_on_the_map():
    class SlowStore(MemoryStore):
        async def apply(self, key, effects):
            await asyncio.sleep(0)  # Every branch has read the state before any write lands.
            return await super().apply(key, effects)

    shown = {}

    async def model(ctx, request):
        shown[ctx.agent_name] = request.instructions.split()
        return Success(ModelResponse(request.instructions))

    branches = [Agent(name, model=model, instructions=f"{name}@b.io all@b.io") for name in "xyz"]
    runner = OneUser(Parallel("all", branches), hooks=mask(), store=SlowStore())
    await runner.run("go", **WHO)
    assert len({own for own, _ in shown.values()}) == 3
    assert len({common for _, common in shown.values()}) == 1
    said = " ".join(message.text for message in (await runner.session(**WHO)).messages)
    assert all(f"{name}@b.io all@b.io" in said for name in "xyz")


async def test_the_map_is_hidden_from_state_templates_and_logs(caplog):
    caplog.set_level(logging.DEBUG)
    model = Scripted("ok", repeat=True)
    runner = OneUser(Agent("a", model=model, instructions="{private:mask?}"), hooks=mask())
    for _ in range(2):
        await runner.run("a@b.io", **WHO)
    assert (await runner.session(**WHO)).state == {}
    assert "EMAIL" not in model.requests[-1].instructions
    assert "a@b.io" not in caplog.text + repr(model.requests)


async def test_a_resumed_call_is_logged_without_what_the_mask_hides(caplog):
    outbox = []
    model = Scripted(ToolCall("send", {"to": "[BOOKING_1]"}), "Sent.")
    hooks = mask(patterns={"booking": r"BK\d+"}) + Hooks(tool=[log(contents=True), approval(["*"])])
    runner = OneUser(Agent("a", model=model, tools=[mailer(outbox)]), hooks=hooks)
    (pending,) = (await runner.run("Send it to BK7731", **WHO)).unwrap().pending
    caplog.set_level(logging.INFO)
    await runner.resume({pending.id: Approve()}, **WHO)
    assert outbox == ["BK7731"] and "[BOOKING_1]" in caplog.text and "BK7731" not in caplog.text


async def test_a_paused_call_shows_and_runs_with_the_real_value():
    outbox = []
    ask_first = guard(lambda ctx, call: None if ctx.decision else Paused("Send?"))
    model = Scripted(ToolCall("send", {"to": "EMAIL_1"}), "Sent to [EMAIL_1].")
    agent = Agent("a", model=model, tools=[mailer(outbox)], hooks=Hooks(tool=[ask_first]))
    runner = OneUser(agent, hooks=mask())
    (pending,) = (await runner.run("Mail a@b.io", **WHO)).unwrap().pending
    reply = await runner.resume(**WHO, decisions={pending.id: Approve()})
    assert (pending.call.args, outbox) == ({"to": "a@b.io"}, ["a@b.io"])
    assert reply.unwrap().text == "Sent to a@b.io."


def test_a_signed_message_goes_back_as_the_model_wrote_it():
    layer, ctx, asked = mask().model, context(), Message.user("a@b.io", Media("image/png", b"x"))
    said = Message.model(
        Thought("Mail [EMAIL_1]", {"p": 1}),
        Text("To [EMAIL_1]", {"p": 2}),
        ToolCall("send", {"to": [{"[EMAIL_1]": "Hi [EMAIL_1]"}]}, "1", provider={"p": 3}),
    )
    stored = probe(layer, ModelRequest([asked]), said, ctx=ctx).result.unwrap().message
    result = Message.tool(ToolResult({"fax": 5550123}, name="send", call_id="1"))
    sent = probe(layer, ModelRequest([asked, stored, result]), ctx=ctx).reached[0].messages
    assert "EMAIL" not in repr(stored)
    assert sent[0].parts == ("[EMAIL_1]", asked.parts[1])
    assert (sent[1], sent[1].parts[1].provider) == (said, {"p": 2})
    assert sent[2].parts == (ToolResult({"fax": "[PHONE_1]"}, name="send", call_id="1"),)


def test_a_value_cannot_break_typed_output():
    seen = probe(mask().model, ask(PEM, output_schema={}), ['{"key": "[SEC', 'RET_1]"}'])
    assert json.loads("".join(seen.chunks)) == {"key": PEM}


def test_a_refusal_from_inside_is_restored():
    seen = probe(mask().model, ask("a@b.io"), Blocked("Not to [EMAIL_1]."))
    assert seen.result.failure() == Blocked("Not to a@b.io.")


def test_own_kinds_get_placeholders_and_still_stream():
    def names(text):
        return [Span(*match.span(), "first name") for match in re.finditer("(?<=am )Zoë", text)]

    layer = mask(patterns={"booking": r"BK\d+"}, detectors=[names]).model
    seen = probe(layer, ask("I am Zoë, BK001. Zoë, not Zoëtrope \ud800"), ["Hi ", "[FIRST_NAME_1]"])
    sent = seen.reached[0].messages[0].text
    assert sent == "I am [FIRST_NAME_1], [BOOKING_1]. [FIRST_NAME_1], not Zoëtrope \ud800"
    assert seen.chunks == ["Hi ", "Zoë"]


def test_two_masks_nest():
    seen = probe((mask() + mask()).model, ask("a@b.io"), lambda ctx, request: echo(request))
    assert seen.result.unwrap().text == "a@b.io"
    assert "@" not in repr(seen.reached)


def test_a_clean_request_writes_nothing():
    seen = probe(mask().model, ask("hello"), ["a", "b"])
    assert (seen.reached, seen.effects, seen.chunks) == ([ask("hello")], [], ["a", "b"])


def test_bad_options_are_refused_at_once():
    with pytest.raises(ValueError, match="Unknown kinds"):
        mask(kinds=["names"])


def test_a_history_that_was_edited_trimmed_or_branched_is_masked_as_it_stands():
    layer, ctx = mask().model, context()
    a, b, c = (Message.user(f"{name}@b.io") for name in "abc")
    for history, numbers in [([a, b], "12"), ([a, c], "13"), ([a], "1"), ([c, b], "32"), ([], "")]:
        seen = probe(layer, ModelRequest(history), "[EMAIL_2]", ctx=ctx)
        assert [it.text for it in seen.reached[0].messages] == [f"[EMAIL_{n}]" for n in numbers]
        assert seen.result.unwrap().text == ("b@b.io" if b in history else "[EMAIL_2]")


def test_a_value_that_slid_out_of_the_window_is_not_restored():
    layer, ctx = mask().model, context()
    a, b, c = (Message.user(f"{name}@b.io") for name in "abc")
    probe(layer, ModelRequest([a, b]), ctx=ctx)
    seen = probe(layer, ModelRequest([b, c]), "[EMAIL_1] [EMAIL_2] [EMAIL_3]", ctx=ctx)
    assert [message.text for message in seen.reached[0].messages] == ["[EMAIL_2]", "[EMAIL_3]"]
    assert seen.result.unwrap().text == "[EMAIL_1] b@b.io c@b.io"


@pytest.mark.local_model
def test_the_manuals_example_masks_names_with_a_real_ner_model():
    pytest.importorskip("transformers")
    page = (Path(__file__).parents[2] / "docs" / "personal-data.md").read_text()
    example = {}
    exec(page.partition("```py\n")[2].partition("```")[0], example)
    said = Message.user("I am Priya Raman. Please write to Tomás Okafor at tomas@example.com.")
    (sent,) = probe(example["hooks"].model, ModelRequest([said])).reached[0].messages
    assert sent.text == "I am [NAME_1]. Please write to [NAME_2] at [EMAIL_1]."
