import gc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from middlewares import trim
from pipeline import Agent, Hooks, Media, Message, ModelRequest, Runner, ToolCall, ToolResult
from pipeline.stores import MemoryStore
from pipeline.testing import Scripted, probe
from tests.helpers import assert_valid, drain, history, runner_for


def conversation(turns):
    """Each turn lists how many parallel calls each of its rounds makes. The last is unanswered."""
    messages = []
    for turn, rounds in enumerate(turns):
        messages.append(Message.user(f"q{turn}"))
        for round, calls in enumerate(rounds):
            ids = [f"{turn}.{round}.{call}" for call in range(calls)]
            messages.append(Message.model(*[ToolCall("t", id=id) for id in ids]))
            messages.append(Message.tool(*[ToolResult(1, name="t", call_id=id) for id in ids]))
        messages.append(Message.model(f"a{turn}"))
    return messages[:-1]


def sent(layer, messages):
    return list(probe(layer, ModelRequest(messages)).reached[0].messages)


def parts(message):
    return len(message.parts)


@pytest.mark.scenario(13)
@given(st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=4), st.booleans())
def test_at_every_limit_the_longest_valid_history_is_sent(turns, by_tokens):
    messages = conversation(turns)
    *_, asked = starts = [at for at, it in enumerate(messages) if it.role == "user"]
    choices = [messages[at:] for at in starts]
    choices += [[messages[asked], *messages[at:]] for at in range(asked + 1, len(messages), 2)]

    def size(messages):
        return sum(map(parts, messages)) if by_tokens else len(messages)

    for limit in range(1, size(messages) + 2):
        layer = trim(max_tokens=limit, count_tokens=parts) if by_tokens else trim(limit)
        kept = sent(layer, messages)
        assert_valid(kept)
        assert kept == next((it for it in choices if size(it) <= limit), choices[-1])


def test_the_tighter_of_two_limits_holds():
    messages = conversation([[], [], []])
    assert sent(trim(3, max_tokens=99, count_tokens=parts), messages) == messages[2:]
    assert sent(trim(99, max_tokens=2, count_tokens=parts), messages) == messages[4:]


@pytest.mark.parametrize(
    "large", ["x" * 4000, Media("image/png", b"."), ToolCall("t", {"q": "x" * 4000})], ids=type
)
def test_the_estimate_counts_every_kind_of_part(large):
    messages = [Message.user("q"), Message.model(large), Message.user("next")]
    assert sent(trim(max_tokens=900), messages) == messages[2:]
    assert sent(trim(max_tokens=1100), messages) == messages


def test_a_history_may_start_with_the_model_or_have_no_user():
    greeting = [Message.model("Welcome"), Message.model("Well?")]
    assert sent(trim(2), [*greeting, Message.user("q")]) == [Message.user("q")]
    assert sent(trim(1), greeting) == greeting[1:]
    assert sent(trim(1), []) == []


def test_a_very_long_history():
    messages = conversation([[]] * 20_000)
    assert sent(trim(max_tokens=15), messages) == messages[-3:]


async def test_the_history_keeps_everything_and_each_message_is_counted_once():
    counted, model = [], Scripted(["o", "k"], repeat=True)
    layer = trim(max_tokens=3, count_tokens=lambda it: counted.append(it.text) or 1)
    runner = runner_for(model, model=[layer])
    for text in "abc":
        assert (await drain(runner.stream(text)))[0] == ["o", "k"]
    assert [it.text for it in model.requests[-1].messages] == ["b", "ok", "c"]
    assert counted == ["a", "ok", "b", "ok", "c"] and len(await history(runner)) == 6


@pytest.mark.parametrize(
    "options",
    [{}, {"max_messages": 0}, {"max_tokens": 1.5}, {"max_tokens": 9, "count_tokens": "words"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"max_|count_tokens"):
        trim(**options)


async def test_hooks_that_are_built_for_each_request_leave_nothing_on_the_messages():
    agent, store = Agent("a", model=Scripted("ok", repeat=True)), MemoryStore()
    gc.freeze()  # So that each collection below is quick.
    try:
        for _ in range(30):
            runner = Runner(agent, hooks=Hooks(model=[trim(max_tokens=50)]), store=store)
            await runner.run("hi", session_id="s")
            gc.collect()
    finally:
        gc.unfreeze()
    messages = await history(runner, session_id="s")
    assert sum(len(getattr(message, "_memo", ())) for message in messages) <= 6


async def test_a_result_that_cannot_be_written_fails_its_call_alone():
    def power():
        return {"n": [10**5000]}

    model = Scripted(ToolCall("power"), "Too large.", "Hello.")
    runner = runner_for(model, tools=[power], model=[trim(max_tokens=1000)])
    assert [(await runner.run("hi")).unwrap().text for _ in range(2)] == ["Too large.", "Hello."]
    assert model.requests[1].messages[-1].tool_results[0].is_error


def test_a_results_images_count():
    result = ToolResult("", media=[Media("image/png", b".")])
    messages = [
        Message.user("q"),
        Message.model(ToolCall("t")),
        Message.tool(result),
        Message.user("next"),
    ]
    assert sent(trim(max_tokens=900), messages) == messages[3:]
