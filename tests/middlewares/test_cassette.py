import asyncio
import json
from pathlib import Path

import pytest
from attrs import evolve

from middlewares import cassette, redact
from pipeline import (
    Agent,
    Blocked,
    Hooks,
    Media,
    Message,
    ModelError,
    ModelRequest,
    Runner,
    Stack,
    StoreError,
    Text,
    ToolCall,
    Usage,
    tool,
)
from pipeline.testing import Scripted, context, probe
from tests.helpers import ADDRESS, REQUEST, drain, runner_for
from tests.loopback import Loopback, Reply
from tests.middlewares.cassette_v1 import Seat, book, converse, price
from tests.pipeline.models.wire import KEY, Google, weather


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "calls.json"


async def test_a_real_streamed_turn_replays_with_no_server_and_no_key(path):
    call = {"functionCall": {"name": "weather", "args": {"city": "Paris"}}}
    replies = [Google.last(call)], [Google.chunk("Wärm"), Google.last(" today.")]
    with Loopback(*[Reply(events=events) for events in replies]) as server:
        runner = runner_for(Google.model(server), tools=[weather], model=[cassette(path)])
        recorded, live = await drain(runner.stream("Paris?"))
    assert "Wärm today." in path.read_text("utf-8") and KEY not in path.read_text("utf-8")
    runner = runner_for(Google.model(server, api_key=None), tools=[weather], model=[cassette(path)])
    chunks, replayed = await drain(runner.stream("Paris?"))
    assert chunks == recorded == ["Wärm", " today."]
    assert replayed.unwrap() == evolve(live.unwrap(), usage=Usage())
    assert (await runner.run("Paris?", session_id="other")).unwrap().text == "Wärm today."


def test_an_answer_comes_back_whole(path):
    signed = {"gemini": {"thought_signature": "YQ=="}}
    message = Message.model(
        Text("a\ud800\u2028", signed), Media("a/b", b"1"), ToolCall("f", id="1")
    )
    probe(cassette(path), REQUEST, message, stream=False)
    seen = probe(cassette(path), REQUEST)
    assert (seen.result.unwrap().message, seen.reached) == (message, [])
    assert seen.result.unwrap().message.parts[0].provider == signed
    assert seen.chunks == [message.text]


def test_a_repeated_request_gets_its_answers_in_order(path):
    recorder = cassette(path)
    for answer in ["one", ModelError("Busy."), Blocked("No.", reason="SAFETY")]:
        probe(recorder, REQUEST, answer)
    player = cassette(path)
    first, second, third = [probe(player, REQUEST).result for _ in range(3)]
    assert first.unwrap().text == third.unwrap().text == "one"
    assert second.failure() == Blocked("No.", reason="SAFETY")


def test_a_miss_shows_the_difference_from_the_closest(path):
    recorder, rules = cassette(path), "Be kind. " * 999
    probe(recorder, REQUEST)
    probe(recorder, ModelRequest([Message.user("Find BK001")], f"{rules}Monday"))
    seen = probe(cassette(path), ModelRequest([Message.user("Find BK002")], f"{rules}Friday"))
    message = seen.result.failure().message
    assert '\n-messages[0].user[0]: "Find BK001"' in message
    assert '\n+messages[0].user[0]: "Find BK002"' in message
    assert "Monday" in message and "Friday" in message and len(message) < 1000
    assert not seen.reached and not seen.result.failure().retryable


@pytest.mark.parametrize(
    "change",
    [
        {"model": "other"},
        {"settings": {"max_tokens": 2}},
        {"output_schema": {"type": "object"}},
        {"provider_tools": [{"google_search": {}}]},
        {"messages": [Message.user(Media("image/png", b"2"))]},
    ],
)
def test_all_that_determines_an_answer_is_matched(path, change):
    request = ModelRequest([Message.user(Media("image/png", b"1"))], settings={"max_tokens": 1})
    probe(cassette(path), request)
    assert (
        next(iter(change))
        in probe(cassette(path), evolve(request, **change)).result.failure().message
    )


def test_keys_in_settings_are_neither_written_nor_matched(path):
    def with_key(key):
        settings = {"extra_headers": {"x": key}, "extra_body": {"apiKey": key}}
        return evolve(REQUEST, settings=settings, provider_tools=[{"authorization": key}])

    probe(cassette(path), with_key(KEY))
    assert KEY not in path.read_text()
    assert probe(cassette(path), with_key("another")).result.unwrap().text == "ok"


async def test_concurrent_calls_are_all_recorded(path):
    echo = Scripted(lambda request: request.messages[-1].text, repeat=True)
    for model in echo, Scripted():
        runner = runner_for(model, model=[cassette(path)])
        results = await asyncio.gather(*[runner.run(it, session_id=it) for it in "abcdefgh"])
        assert [result.unwrap().text for result in results] == list("abcdefgh")
    assert list(path.parent.iterdir()) == [path]


def test_a_file_of_version_one_opens_and_may_be_edited(tmp_path):
    message = {"type": "message", "role": "model", "parts": ["edited"]}
    call = {
        "request": {"messages": [{"user": ["hi"]}]},
        "response": {"type": "response", "message": message},
        "chunks": ["as", " recorded"],
    }
    (path := tmp_path / "calls.json").write_text(json.dumps({"cassette": 1, "calls": [call]}))
    assert probe(cassette(path), REQUEST).chunks == ["edited"]


def test_modes(path):
    with pytest.raises(FileNotFoundError):
        cassette(path, mode="replay")
    with pytest.raises(ValueError, match="mode"):
        cassette(path, mode="new")
    for answer in "old", "new":
        probe(cassette(path, mode="record"), REQUEST, answer)
    assert probe(cassette(path, mode="replay"), REQUEST).result.unwrap().text == "new"


@pytest.mark.parametrize("text", ["{", "[]", '{"a": 1}', '{"cassette": 99, "calls": []}'])
def test_another_file_is_refused_and_left_alone(tmp_path, text):
    (path := tmp_path / "calls.json").write_text(text)
    with pytest.raises(StoreError, match=r"calls\.json"):
        cassette(path)
    assert path.read_text() == text


def test_a_file_that_cannot_be_written_fails_the_call(path):
    recorder = cassette(path)
    path.parent.write_text("Not a folder.")
    assert type(probe(recorder, REQUEST).result.failure()) is StoreError


async def test_a_file_of_the_first_release_replays_though_tools_now_say_more():
    old = Path(__file__).with_name("cassette_v1.json")
    booked, seated = [result.unwrap() for result in await converse(Scripted(), old)]
    assert (booked.text, seated.output) == ("Booked for [EMAIL REDACTED].", Seat(row=7))
    changed = evolve(tool(book), description="Cancel a flight.")
    missed, _ = await converse(Scripted(), old, [changed, price])
    assert "Cancel a flight." in missed.failure().message


def test_a_new_file_notices_any_change_of_description(path):
    request = evolve(REQUEST, tools=[tool(weather)])
    probe(cassette(path), request)
    longer = evolve(tool(weather), description="The weather in a city. In Celsius.")
    assert (
        "Celsius" in probe(cassette(path), evolve(request, tools=[longer])).result.failure().message
    )


@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_nothing_that_is_redacted_reaches_the_file(path, point):
    for model in Scripted(["Write to bob@ex", "ample.com."]), Scripted():
        hooks = Hooks(**{point: [redact()]}) + Hooks(model=[cassette(path)])
        agent = Agent("a", model=model, instructions=f"Help {ADDRESS}.", hooks=hooks)
        chunks, result = await drain(Runner(agent).stream(f"I am {ADDRESS}"))
        assert "".join(chunks) == result.unwrap().text == "Write to [EMAIL REDACTED]."
    assert "bob" not in path.read_text()


def test_a_redactor_inside_it_is_refused(path):
    with pytest.raises(ValueError, match="List redact before cassette"):
        runner_for(Scripted(), model=[cassette(path), redact()])


async def test_a_rehearsal_neither_writes_nor_uses_up_an_answer(path):
    recorded = Stack(cassette(path)).wrap(Scripted("tried", "one", "two"))
    await recorded(context().rehearsing(), REQUEST)
    assert not path.exists()
    for _ in range(2):
        await recorded(context(), REQUEST)
    played = Stack(cassette(path)).wrap(Scripted())
    contexts = context().rehearsing(), context(), context()
    assert [(await played(ctx, REQUEST)).unwrap().text for ctx in contexts] == ["one", "one", "two"]
