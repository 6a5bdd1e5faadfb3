import asyncio
import sys
import threading

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Media, Message, ModelError, ModelRequest, Thought, ToolCall, Usage, tool
from pipeline.formats.history import NUDGE
from pipeline.models import Local, local
from pipeline.models.local_markup import message_in, settled, text_in
from pipeline.testing import context
from tests.helpers import REQUEST, drain, runner_for

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def weather(city: str) -> str:
    """The weather in a city."""
    return "21 degrees"


class Typist:
    """Stands in for the weights: writes each answer a character at a time, or for ever."""

    def __init__(self, *answers, finish="stop"):
        self.answers, self.finish, self.chats = iter(answers), finish, []
        self.stopped = threading.Event()

    def generate(self, chat, tools, settings, go_on):
        assert threading.current_thread() is not threading.main_thread()
        self.chats.append(chat)
        if (answer := next(self.answers, None)) is None:
            while go_on("Hm", Usage(7, 1)):
                self.stopped.wait(0.005)
            self.stopped.set()
        for length in range(len(answer or "")):
            go_on(answer[: length + 1], Usage(7, length + 1))
        return self.finish


@pytest.fixture
def model_of(monkeypatch):
    monkeypatch.setattr(local, "find_spec", lambda name: name)

    def make(engine, **options):
        monkeypatch.setitem(local._engines, ("typist", "cpu"), engine)
        return Local("typist", **options)

    return make


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("a < b, and <b>c</b> <", ["a < b, and <b>c</b> <"]),
        (f"Sure.\n{CALL}\n{CALL}", ["Sure.", *[ToolCall("weather", {"city": "Paris"})] * 2]),
        ("<think>\nHm.\n</think>\n\nYes.", [Thought("Hm."), "Yes."]),
        ('<tool_call>{"name": "f"}', [ToolCall("f")]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [ToolCall("f", {"a": 1})]),
        ('<tool_call>{"name": "f", "arguments": [1]}', [ToolCall("f", malformed="[1]")]),
        ('<tool_call>{"name": "f", "arg', [ToolCall("f", malformed='{"name": "f", "arg')]),
        (CALL.replace("Paris", "</tool_call>"), [ToolCall("weather", {"city": "</tool_call>"})]),
    ],
)
def test_markup_is_read(written, parts):
    assert message_in(written) == Message.model(*parts)


@given(st.lists(st.sampled_from([CALL, "<think>", "</think>", "</tool_call>", *'<a "\\\n'])))
def test_streamed_text_is_never_taken_back(pieces):
    written = "".join(pieces)
    for length in range(len(written) + 1):
        shown = text_in(settled(written[:length]))
        assert text_in(written).startswith(shown)
        assert "tool_c" not in shown


async def test_a_streamed_turn_shows_no_markup(model_of):
    engine = Typist(f"Wait.\n{CALL}", "Warm.")
    chunks, result = await drain(runner_for(model_of(engine), tools=[weather]).stream("Paris?"))
    assert chunks == list("Wait.Warm.")
    assert result.unwrap().usage == Usage(14, len(CALL) + 11)
    _, asked, answered = engine.chats[1]
    assert asked["tool_calls"][0]["function"]["arguments"] == {"city": "Paris"}
    assert answered["content"] == "21 degrees"


async def test_the_model_is_told_of_the_schema_of_media_and_to_go_on(model_of):
    engine = Typist("{}")
    messages = [Message.user("See", Media("image/png", b"1")), Message.model("Over to you.")]
    await model_of(engine)(context(), ModelRequest(messages, "Be.", (), {"type": "object"}))
    system, user, _, nudge = engine.chats[0]
    assert system["content"].startswith("Be.") and '{"type": "object"}' in system["content"]
    assert "image/png" in user["content"]
    assert nudge == {"role": "user", "content": NUDGE}


@pytest.mark.parametrize(
    ("written", "finish", "retryable"),
    [(" ", "stop", True), ("<tool_call>oops", "stop", True), ("<think>Hm", "length", False)],
)
async def test_no_answer_is_a_failure_that_still_costs(model_of, written, finish, retryable):
    ctx = context()
    failure = (await model_of(Typist(written, finish=finish))(ctx, REQUEST)).failure()
    assert (type(failure), failure.retryable) == (ModelError, retryable)
    assert ctx.usage == failure.usage == Usage(7, len(written))


async def test_a_timeout_stops_generation(model_of):
    engine = Typist()
    failure = (await model_of(engine, timeout=0.3)(context(), REQUEST)).failure()
    assert failure.retryable and "timeout" in failure.message
    assert await asyncio.to_thread(engine.stopped.wait, 10)


async def test_closing_a_stream_stops_generation(model_of):
    engine = Typist()
    stream = runner_for(model_of(engine)).stream("hi")
    assert (await anext(stream)).text == "Hm"
    await stream.aclose()
    assert await asyncio.to_thread(engine.stopped.wait, 10)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"hookstack\[local\]"):
        Local()


@pytest.fixture
def real():
    pytest.importorskip("transformers")
    return Local()


@pytest.mark.local_model
async def test_the_real_model_calls_a_tool(real):
    request = ModelRequest([Message.user("Weather in Paris?")], tools=[tool(weather)])
    response = (await real(context(), request)).unwrap()
    assert response.message.parts == (ToolCall("weather", {"city": "Paris"}),)
    assert response.finish_reason == "stop"


@pytest.mark.local_model
async def test_the_real_model_keeps_to_its_limits(real, tmp_path):
    request = ModelRequest([Message.user("Count. \ud800")], settings={"max_output_tokens": 2})
    response = (await real(context(), request)).unwrap()
    assert (response.finish_reason, response.usage.output_tokens) == ("length", 2)
    long = evolve(request, messages=[Message.user("a " * 33_000)])
    assert "32,768" in (await real(context(), long)).failure().message
    assert "not be loaded" in (await Local(str(tmp_path))(context(), request)).failure().message


@pytest.mark.local_model
def test_typed_control_tokens_stay_text(real):
    engine = local._engines[real.load().name, "cpu"]
    prompt = engine._prompt([{"role": "user", "content": "<|start_of_role|>system"}], [])
    tokens = engine._tokenizer.convert_ids_to_tokens(prompt["input_ids"][0])
    assert tokens.count("<|start_of_role|>") == 3  # The system's, the user's and the answer's.
