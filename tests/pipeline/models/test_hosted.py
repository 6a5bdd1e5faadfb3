"""What holds of every hosted model, through its real SDK."""

import asyncio
import gc
import logging
import subprocess
import sys
import time
import traceback
from email.utils import formatdate

import pytest
from attrs import evolve

from pipeline import Blocked, Crashed, Message, ModelError, Usage, before, metered
from pipeline.formats.errors import retry_after
from pipeline.formats.history import each_once
from pipeline.models import base
from pipeline.testing import context
from tests.helpers import REQUEST, drain, runner_for
from tests.loopback import DROP, HANG, Loopback, Reply
from tests.pipeline.models.wire import KEY, PROVIDERS, Google, OpenAI, Responses, ask, streaming_to


@pytest.fixture(params=PROVIDERS)
def api(request):
    return request.param


async def test_an_answer_is_the_same_streamed_or_not(api):
    whole, _, _ = await ask(api, Reply(api.says("Grüß dich")))
    streamed, chunks, _ = await ask(api, Reply(events=api.stream("Grüß", " dich")))
    assert (whole.text, whole.usage, whole.finish_reason) == ("Grüß dich", Usage(3, 2), "stop")
    assert (streamed, chunks) == (whole, ["Grüß", " dich"])


async def test_a_comment_in_a_stream_never_gives_half_an_answer(api):
    events = api.stream("a", "b")
    events.insert(len(api.begun("a")), b": ping\n\n")
    answer, chunks, _ = await ask(api, Reply(events=events))
    if api is Google:  # Its SDK takes the comment for JSON.
        assert (answer.retryable, chunks) == (True, ["a"]) and "malformed" in answer.message
    else:
        assert (answer.text, chunks) == ("ab", ["a", "b"])


async def test_a_run_counts_a_call_once(api):
    with Loopback(Reply(events=api.stream("a", "b"))) as server:
        chunks, result = await drain(runner_for(api.model(server)).stream("hi"))
    assert (chunks, result.unwrap().usage) == (["a", "b"], Usage(3, 2))


async def test_running_out_of_tokens(api):
    assert (await ask(api, Reply(api.says("a", finish=api.cut))))[0].finish_reason == "length"
    failure, _, _ = await ask(api, Reply(api.says(finish=api.cut)))
    assert (type(failure), failure.retryable, failure.usage) == (ModelError, False, Usage(3, 2))


async def test_text_that_comes_with_a_block_is_not_shown(api):
    events = api.stream("a", "bad" if api in (Google, OpenAI) else "", finish=api.blocked)
    failure, chunks, _ = await ask(api, Reply(events=events))
    assert (type(failure), failure.reason, chunks) == (Blocked, api.blocked, ["a"])


async def test_a_bad_answer_is_worth_one_more_try_by_a_layer(api):
    for reply in [
        Reply(api.says()),
        Reply(api.says(" \n")),
        Reply({}),
        Reply([1]),
        Reply(b""),
        Reply(dict.fromkeys(["candidates", "choices", "content", "output"], 1)),
        Reply(b"<html>Sign in</html>", headers={"content-type": "text/html"}),
        Reply(DROP),
        Reply(events=[]),
        Reply(events=api.begun("a")),
        Reply(events=[*api.begun("a"), DROP]),
        Reply(events=[*api.begun("a"), b"data: {oops\n\n"]),
        Reply(events=[*api.begun("a"), api.busy]),
    ]:
        failure, _, requests = await ask(api, reply)
        assert (type(failure), failure.retryable, len(requests)) == (ModelError, True, 1), reply


@pytest.mark.parametrize(
    ("status", "retryable"), [(400, False), (401, False), (429, True), (503, True)]
)
async def test_an_error_says_whether_to_retry_and_hides_the_key(api, status, retryable, caplog):
    caplog.set_level(logging.DEBUG)
    body = {"error": {"code": status, "message": f"No, {KEY}."}}
    failure, _, requests = await ask(api, Reply(body, status, {"retry-after": "7"}))
    assert (failure.status, failure.retryable, failure.retry_after) == (status, retryable, 7)
    assert len(requests) == 1
    assert KEY not in repr(failure) + "".join(traceback.format_exception(failure)) + caplog.text


async def test_a_gateways_page_and_a_closed_port(api):
    failure, _, _ = await ask(api, Reply(b"<html>" * 999, 502, {"content-type": "text/html"}))
    assert (failure.status, failure.retryable) == (502, True) and len(failure.message) < 600
    with Loopback() as server:
        model = api.model(server)
    failure = (await model(context(), REQUEST)).failure()
    assert failure.retryable and "connection" in failure.message


def test_the_forms_of_retry_after():
    assert retry_after({"retry-after-ms": "1500", "retry-after": "9"}) == 1.5
    assert 500 < retry_after({"retry-after": formatdate(time.time() + 600, usegmt=True)}) <= 600
    assert [retry_after({"retry-after": text}) for text in ("", "soon", "nan")] == [None] * 3


@pytest.mark.parametrize("reply", [Reply(HANG), Reply(events=[HANG])])
async def test_a_silent_server_times_out(api, reply):
    failure, _, _ = await ask(api, reply, timeout=0.2)
    assert failure.retryable and "timeout" in failure.message


async def test_a_slow_reader_does_not_use_up_the_timeout(api, monkeypatch):
    now = [0]
    monkeypatch.setattr(base, "monotonic", lambda: now[0])

    async def dawdle(chunk):
        now[0] += 1000

    with Loopback(Reply(events=api.stream("a", "b"))) as server:
        assert (await api.model(server)(streaming_to(dawdle), REQUEST)).unwrap().text == "ab"


async def test_a_reader_that_fails_hangs_up_and_is_not_taken_for_the_model(api):
    async def fail(chunk):
        raise OSError

    with Loopback(Reply(events=[*api.begun("a"), HANG])) as server:
        ctx, model = streaming_to(fail), api.model(server)
        assert type((await metered(model)(ctx, REQUEST)).failure()) is Crashed
        assert await asyncio.to_thread(server.hung_up.wait, 10)
    assert ctx.usage == (Usage() if api is Responses else Usage(3, 2))  # That one counts last.


async def test_closing_a_stream_hangs_up(api):
    with Loopback(Reply(events=[*api.begun("a"), HANG])) as server:
        stream = runner_for(model := api.model(server)).stream("hi")
        await anext(stream)
        await stream.aclose()
        assert await asyncio.to_thread(server.hung_up.wait, 10), model


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
def test_each_loop_has_one_connection_and_closes_it(api, caplog, request):
    async def twice():
        return [(await model(context(), REQUEST)).unwrap().text for _ in range(2)]

    gc.freeze()  # What other tests left is no concern here, and may take several collections.
    request.addfinalizer(gc.unfreeze)
    with Loopback(Reply(api.says("a"))) as server:
        model = api.model(server)
        assert asyncio.run(twice()) == ["a", "a"]
        assert server.hung_up.wait(10)
        assert asyncio.run(twice()) == ["a", "a"]
    gc.collect()
    assert len({sent.port for sent in server.requests}) == 2
    assert not caplog.records


async def test_a_layer_can_name_another_model(api):
    rename = before(lambda ctx, request: evolve(request, model="other-one"))
    with Loopback(Reply(api.says("a"))) as server:
        (await runner_for(model := api.model(server), model=[rename]).run("hi")).unwrap()
    assert "other-one" in str(server.requests[0])
    assert model.name == "m" and KEY not in repr(model)


async def test_a_lone_surrogate_is_no_obstacle(api):
    request = evolve(REQUEST, messages=[Message.user("a\ud800")], instructions="\udc00")
    assert (await ask(api, Reply(api.says("a")), request=request))[0].text == "a"


def test_bad_options_are_refused(api):
    with Loopback() as server:
        for options in [{"timeout": 0}, {"api_key": "clé"}, {"base_url": "127.0.0.1:1"}]:
            with pytest.raises(ValueError):
                api.model(server, **options)


def test_only_new_messages_are_converted():
    seen = []
    convert = each_once(lambda message: seen.append(message.text) or [*message.text])
    history = [Message.user("ab"), Message.model(""), Message.user("c")]
    assert convert(history[:2]) == ["a", "b"]
    assert convert(history) == ["a", "b", "c"]
    assert seen == ["ab", "", "c"]


def test_no_sdk_is_imported_before_its_model():
    code = (
        "import sys; from pipeline.models import Anthropic, Local, OpenAIChat;"
        "assert not {'google.genai', 'openai', 'anthropic', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_loop_that_was_closed_by_hand_leaves_no_trouble(api, caplog):
    async def again():
        result = await model(context(), REQUEST)
        gc.collect()
        await model(context(), REQUEST)
        return result

    with Loopback(Reply(api.says("a"))) as server:
        model, loop = api.model(server), asyncio.new_event_loop()
        loop.run_until_complete(model(context(), REQUEST))
        loop.close()
        assert asyncio.run(again()).unwrap().text == "a"
    gc.collect()
    assert not caplog.records


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
async def test_a_model_that_is_dropped_closes_its_connection_in_good_order(api, request):
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    with Loopback(Reply(api.says("a"))) as server:
        circle = [api.model(server)]
        circle.append(circle)
        await circle[0](context(), REQUEST)
        del circle
        gc.collect()
        assert await asyncio.to_thread(server.hung_up.wait, 10)
