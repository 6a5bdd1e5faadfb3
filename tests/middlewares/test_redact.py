import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Success

from middlewares import Span, redact
from pipeline import (
    Agent,
    Crashed,
    Handoff,
    Hooks,
    Media,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Paused,
    Runner,
    Stack,
    Text,
    TextChunk,
    Thought,
    ToolCall,
    ToolError,
    ToolResult,
)
from pipeline.testing import Scripted, probe
from tests.helpers import naive_redactor
from tests.middlewares.pii_samples import TEXTS

ASK = ModelRequest([Message.user("hi")])
IMAGE = Media("image/png", b"bob@example.com")
WHO = {"user_id": "u", "session_id": "s"}


async def streamed_turn(model, hooks, message="hi"):
    runner = Runner(Agent("a", model=model, hooks=hooks))
    events = [event async for event in runner.stream(message, **WHO)]
    chunks = [event.text for event in events if isinstance(event, TextChunk)]
    return chunks, events[-1].result.unwrap(), (await runner.session(**WHO)).messages


def test_each_kind_has_its_label():
    seen = probe(
        redact(), ASK, "bob@example.com, (555) 123-4567, 4111 1111 1111 1111", stream=False
    )
    assert seen.result.unwrap().text == "[EMAIL REDACTED], [PHONE REDACTED], [CARD REDACTED]"


@pytest.mark.scenario(1)
@pytest.mark.parametrize("point", ["model", "agent", "run"])
async def test_an_address_split_anywhere_never_shows(point):
    text = "Write to bob@example.com today."
    for at in range(1, len(text)):
        model = Scripted([text[:at], text[at:]])
        chunks, reply, history = await streamed_turn(model, Hooks(**{point: [redact()]}))
        assert "".join(chunks) == reply.text == history[-1].text
        assert reply.text == "Write to [EMAIL REDACTED] today."


@pytest.mark.scenario(1)
@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(TEXTS) | st.text(), min_size=1).map("".join).filter(bool), st.data()
)
def test_chunks_reply_history_and_the_unstreamed_result_agree(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=40)))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    chunks, reply, history = asyncio.run(streamed_turn(Scripted(pieces), Hooks(model=[redact()])))
    unstreamed = probe(redact(), ASK, text, stream=False).result.unwrap().text
    assert "".join(chunks) == reply.text == history[-1].text == unstreamed


@pytest.mark.scenario(2)
async def test_clean_text_arrives_before_the_model_ends():
    heard = asyncio.Event()

    async def model(ctx, request):
        await ctx.send(TextChunk("All is well"))
        await asyncio.wait_for(heard.wait(), 5)
        return Success(ModelResponse("All is well."))

    chunks = []
    async for event in Runner(Agent("a", model=model, hooks=Hooks(model=[redact()]))).stream("hi"):
        if isinstance(event, TextChunk):
            chunks.append(event.text)
            heard.set()
    assert chunks == ["All is ", "well."]


@pytest.mark.scenario(5)
@pytest.mark.parametrize("layer", [redact(), redact(detectors=[lambda text: []])])
def test_text_and_thoughts_are_checked_and_the_rest_is_intact(layer):
    call = ToolCall("send", {"to": "bob@example.com"}, "1", provider={"p": "call"})
    said = Message.model(
        Text("To bob@exa", {"p": "text"}),
        Thought("It is bob@example.com", {"p": "thought"}),
        IMAGE,
        "mple.com now",
        call,
    )
    seen = probe(layer, ASK, said)
    text, *rest = seen.result.unwrap().message.parts
    assert (text, text.provider) == ("To [EMAIL REDACTED] now", {"p": "text"})
    assert rest == [Thought("It is [EMAIL REDACTED]"), IMAGE, call]
    assert "".join(seen.chunks) == text


@pytest.mark.scenario(5)
def test_a_layer_that_knows_nothing_of_streams_checks_the_text_between_media():
    said = Message.model("To bob@exa", Thought("Hm."), IMAGE, "mple.com now")
    seen = probe(naive_redactor(), ASK, said)
    assert seen.result.unwrap().message.parts == ("To [X] now", Thought("Hm."), IMAGE)
    assert seen.chunks == ["To [X] now"]


@pytest.mark.scenario(27)
async def test_beside_an_image_and_deep_in_a_tool_result():
    def lookup() -> dict:
        """Look up."""
        return {"rows": [{"id": 7, "ok": True, "who": [{"note": "ask ann@example.com"}]}]}

    model = Scripted(ToolCall("lookup"), "Done.")
    hooks = Hooks(run=[redact(on="input")], tool=[redact()])
    runner = Runner(Agent("a", model=model, tools=[lookup], hooks=hooks))
    await runner.run(Message.user("I am bob@example.com", IMAGE, "!"), **WHO)
    for asked, _, answered, *_ in (
        model.requests[-1].messages,
        (await runner.session(**WHO)).messages,
    ):
        assert asked.parts == ("I am [EMAIL REDACTED]", IMAGE, "!")
        assert answered.tool_results[0].value == {
            "rows": [{"id": 7, "ok": True, "who": [{"note": "ask [EMAIL REDACTED]"}]}]
        }


def test_field_names_are_cues_and_keys_and_integers_are_read():
    value = {
        "homePhone": 5550123,
        "order_id": "555-123-4567",
        "card": {"number": ["1234567890123456"], "created": 1700000000},
        "db_password": "correct horse",
        "seen": {"a@b.io": 1, "c@d.io": 2.5},
    }
    assert probe(redact(), ToolCall("t"), value).result.unwrap().value == {
        "homePhone": "[PHONE REDACTED]",
        "order_id": "555-123-4567",
        "card": {"number": ["[CARD REDACTED]"], "created": 1700000000},
        "db_password": "[SECRET REDACTED]",
        "seen": {"[EMAIL REDACTED]": 1, "[EMAIL REDACTED] #2": 2.5},
    }


def test_json_text_stays_json():
    seen = probe(redact(), ASK, json.dumps({"body": "To:\nbob@example.com\n555-123-4567"}))
    assert json.loads("".join(seen.chunks)) == {"body": "To:\n[EMAIL REDACTED]\n[PHONE REDACTED]"}


def test_a_broken_stream_shows_no_fragment():
    seen = probe(redact(), ASK, ["Write to bob@exa", ModelError("cut off")])
    assert (seen.chunks, seen.result.failure()) == (["Write to "], ModelError("cut off"))


def test_an_error_that_the_model_will_read_is_redacted_and_so_is_a_question():
    failed = probe(redact(), ToolCall("t"), ToolError("No a@b.io", retryable=True)).result.failure()
    assert failed == ToolError("No [EMAIL REDACTED]", retryable=True)
    paused = probe(redact(), ToolCall("t"), Paused("Send to a@b.io?")).result.failure()
    assert paused.message == "Send to [EMAIL REDACTED]?"


def test_redactors_stack_and_see_answers_that_no_model_gave():
    async def canned(ctx, request, next):
        return Success(ModelResponse("a@b.io 10.0.0.1"))

    seen = probe(Stack(redact(kinds=["email"]), redact(kinds=["ip"]), canned), ASK)
    assert "".join(seen.chunks) == "[EMAIL REDACTED] [IP REDACTED]"


def test_own_patterns_buffer_unless_they_say_how_far_to_hold_back():
    pieces, patterns = ["Your booking is BK", " 001 and all is well."], {"booking": r"BK \d{3}"}
    buffered = probe(redact(patterns=patterns), ASK, pieces).chunks
    flowing = probe(redact(patterns=patterns, hold=6), ASK, pieces).chunks
    assert buffered == ["Your booking is [BOOKING REDACTED] and all is well."]
    assert len(flowing) == 3
    assert "".join(flowing) == buffered[0]


def test_a_detector_that_raises_fails_closed():
    seen = probe(redact(detectors=[lambda text: [Span(0, 1 // 0, "x")]]), ASK, "a@b.io")
    assert isinstance(seen.result.failure(), Crashed)
    assert seen.chunks == []


def test_on_chooses_the_side():
    call = ToolCall("search", {"q": "a@b.io"})
    for on, query, value in [
        ("auto", "a@b.io", "[EMAIL REDACTED]"),
        ("input", "[EMAIL REDACTED]", "c@d.io"),
        ("both", "[EMAIL REDACTED]", "[EMAIL REDACTED]"),
    ]:
        seen = probe(redact(on=on), call, "c@d.io")
        assert (seen.reached[0].args["q"], seen.result.unwrap().value) == (query, value)
    assert probe(redact(on="output"), Message.user("a@b.io")).reached == [Message.user("a@b.io")]
    assert "rewriter" in redact(on="input").roles


def test_a_request_is_redacted_without_reading_old_messages_again():
    read = []
    layer = redact(on="input", detectors=[lambda text: read.append(text) or []])
    old = [Message.user("a@b.io"), Message.tool(ToolResult("c@d.io"))]
    probe(layer, ModelRequest(old))
    seen = probe(layer, ModelRequest([*old, Message.user("new")], "Ask e@f.io"), ["x", "y"])
    assert "@" not in repr(seen.reached)
    assert sorted(read) == ["Ask e@f.io", "a@b.io", "c@d.io", "new"]
    assert seen.chunks == ["x", "y"]


def test_a_handoff_is_redacted():
    seen = probe(redact(), Handoff("a", "b", [Message.user("a@b.io")]))
    assert seen.result.unwrap() == Handoff("a", "b", [Message.user("[EMAIL REDACTED]")])


async def test_concurrent_streams_stay_apart():
    async def model(ctx, request):
        for char in (text := f"{ctx.user_id} is {ctx.user_id}@example.com ok"):
            await ctx.send(TextChunk(char))
            await asyncio.sleep(0)
        return Success(ModelResponse(text))

    runner = Runner(Agent("a", model=model, hooks=Hooks(model=[redact()])))

    async def heard(user):
        events = runner.stream("hi", user_id=user)
        return "".join([event.text async for event in events if isinstance(event, TextChunk)])

    assert await asyncio.gather(heard("ann"), heard("bob")) == [
        "ann is [EMAIL REDACTED] ok",
        "bob is [EMAIL REDACTED] ok",
    ]


@pytest.mark.parametrize("options", [{"on": "in"}, {"hold": 0}, {"hold": "9"}, {"kinds": ["x"]}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        redact(**options)


def test_its_repr_shows_no_pattern():
    assert repr(redact()) == "redact"
    assert repr(redact(patterns={"codename": "bluebird"})) == "redact(patterns=['codename'])"


def test_a_history_that_was_edited_or_trimmed_is_redacted_as_it_stands():
    layer = redact(on="input")
    a, b, c = (Message.user(f"{name} x@b.io") for name in "abc")
    for history in [[a, b], [a, c, b], [a], [c, b], []]:
        sent = probe(layer, ModelRequest(history)).reached[0].messages
        assert [it.text for it in sent] == [f"{it.text[0]} [EMAIL REDACTED]" for it in history]


def test_it_says_when_it_holds_replies_back(caplog):
    assert "redactor" in redact().roles - redact(on="input").roles
    probe(redact(), ASK)
    probe(redact(), Message.user("hi"), stream=False)
    assert caplog.messages == []
    probe(redact(), Message.user("hi"))
    assert caplog.messages == ["'redact' buffers the stream. On the `model` stack it would not."]
