import asyncio
import logging
import re

import pytest

from middlewares import authorize, budget, cache, guardrail, log, mask
from pipeline import (
    Agent,
    Crashed,
    Denied,
    Hooks,
    Message,
    ModelError,
    Paused,
    Set,
    Stack,
    ToolCall,
    guard,
)
from pipeline.testing import Scripted, context, probe
from tests.helpers import ADDRESS, REQUEST, OneUser, drain, runner_for
from tests.middlewares.calling import fine

POINTS = ["run", "agent", "model", "tool", "handoff"]


@pytest.fixture(autouse=True)
def _at_info(caplog):
    caplog.set_level(logging.INFO, "middlewares.log")


def everywhere(layer):
    return Hooks(**dict.fromkeys(POINTS, (layer,)))


def events(caplog):
    fields = [it.hookstack for it in caplog.records if it.name == "middlewares.log"]
    return [f"{it['point']} {it['event']}" for it in fields]


async def echo(text: str):
    return text


def test_a_call_has_a_start_and_an_end_with_its_duration(caplog):
    assert probe(log(), ToolCall("pay", id="c1"), ctx=context(user_id="u1")).reached
    start, end = caplog.records
    assert re.fullmatch(r"\[\w+\] tool 'pay' started", start.getMessage())
    assert re.fullmatch(r"\[\w+\] tool 'pay' ok in \d+\.\d ms", end.getMessage())
    assert end.hookstack.items() >= {"user_id": "u1", "name": "pay"}.items()
    assert end.hookstack["seconds"] > 0 and end.hookstack["call_id"]


@pytest.mark.parametrize("contents", [False, True])
async def test_every_point_is_logged_and_contents_only_on_request(caplog, contents):
    b = Agent("b", model=Scripted(["the ", "answer"]))
    model = Scripted(ToolCall("echo", {"text": "argument"}), ToolCall("transfer_to_b"))
    agent = Agent("a", model=model, tools=[echo], handoffs=[b])
    runner = OneUser(agent, hooks=everywhere(log(contents=contents)))
    assert (await drain(runner.stream("question")))[0] == ["the ", "answer"]
    assert set(events(caplog)) == {f"{at} {it}" for at in POINTS for it in ("started", "ok")}
    written = caplog.text + repr([it.hookstack for it in caplog.records])
    assert [word in written for word in ("question", "argument", "answer")] == [contents] * 3


@pytest.mark.scenario(6)
async def test_a_failed_run_ends_each_start_once_and_keeps_its_cause(caplog):
    cause = OSError("key-123")

    async def broken(ctx, request):
        raise cause

    failure = (await OneUser(Agent("a", model=broken), hooks=everywhere(log())).run("hi")).failure()
    assert isinstance(failure, Crashed) and failure.cause is cause
    starts, ends = POINTS[:3], POINTS[2::-1]
    assert events(caplog) == [f"{it} started" for it in starts] + [f"{it} failed" for it in ends]
    assert caplog.records[-1].levelno == logging.WARNING
    assert "OSError" in caplog.text and "key-123" not in caplog.text


async def test_a_cancelled_call_ends_once(caplog):
    async def cancelling(ctx, request):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(runner_for(cancelling, model=[log()]).run("hi"))
    assert events(caplog) == ["model started", "model cancelled"]


@pytest.mark.scenario(7)
async def test_refusals_and_cache_hits_are_logged(caplog):
    model = Scripted(ToolCall("echo", {"text": "x"}), "No.")
    layers = {"model": [log(), guardrail(["hack"]), cache()], "tool": [log(), authorize({})]}
    runner = runner_for(model, tools=[echo], **layers)
    for session, text in enumerate(["hack", "hi", "hi"]):
        await runner.run(text, session_id=str(session))
    assert [it for it in events(caplog) if "started" not in it] == [
        "model blocked",
        *["model ok", "tool denied", "model ok"],
        *["model cached", "tool denied", "model cached"],
    ]


def test_only_failures_are_logged_when_the_level_is_off(caplog):
    layer = log(level=logging.DEBUG)
    for answer in ["ok", Paused(), ModelError("it quotes the user")]:
        probe(layer, REQUEST, answer)
    assert events(caplog) == ["model failed"]
    assert caplog.messages[0].endswith("ms: ModelError")


@pytest.mark.parametrize("end", ["\n", "\r", "\x85", "\u2028", "\x1b[2K", "\ud800"], ids=ascii)
async def test_text_cannot_forge_a_line(caplog, end):
    forged = f"x{end}[1] tool 'pay' ok %s %(name)s"
    model = Scripted([forged, ToolCall(forged, {forged: forged}, forged)], ModelError(forged))
    runner = OneUser(Agent("a", model=model), hooks=everywhere(log(contents=True)))
    await runner.run(Message.user(forged), user_id=forged, session_id=forged)
    lines = map(logging.Formatter("%(message)s %(hookstack)s").format, caplog.records)
    assert len(caplog.records) == 10 and all(line.isprintable() for line in lines)


async def test_private_state_is_never_logged(caplog):
    async def remember(ctx):
        await ctx.apply(Set("private:token", "t0ken"))

    model = Scripted(ToolCall("remember"), "Mailed [EMAIL_1]")
    hooks = Hooks(tool=[log(contents=True)]) + mask() + Hooks(model=[log(contents=True)])
    await OneUser(Agent("a", model=model, tools=[remember], hooks=hooks)).run(f"Mail {ADDRESS}")
    written = repr([vars(record) for record in caplog.records])
    assert "[EMAIL_1]" in written
    assert not any(hidden in written for hidden in (ADDRESS, "private:", "t0ken"))


def test_it_writes_to_the_logger_given(caplog):
    probe(log("mine", level=logging.ERROR), REQUEST)
    assert [(it.name, it.levelname) for it in caplog.records] == [("mine", "ERROR")] * 2


@pytest.mark.parametrize("options", [{"logger": print}, {"level": "INFO"}, {"contents": "no"}])
def test_bad_options_are_refused(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        log(**options)


async def test_a_refusal_is_logged_with_the_layer_and_reason_of_the_reply(caplog):
    async def secretive(ctx, call, next):
        ctx.hide(lambda content: content.map_text(lambda text: text.replace("BK001", "[X]")))
        return await next(ctx, call)

    def closed(ctx, call):
        return Denied(f"{call.args['text']} is closed.\nSorry.")

    model = Scripted(ToolCall("echo", {"text": "BK001"}), "No.")
    runner = runner_for(model, tools=[echo], tool=[log(contents=True), secretive, guard(closed)])
    [verdict] = (await runner.run("hi")).unwrap().refusals
    fields = caplog.records[-1].hookstack
    assert (fields["layer"], fields["reason"]) == (verdict.layer, "[X] is closed.\nSorry.")
    assert f"Denied by {verdict.layer!r}: {verdict.reason!r}" in caplog.text
    assert "BK001" not in caplog.text


async def test_a_limit_is_logged_with_its_layer(caplog):
    runner = runner_for(fine, run=[log(), budget(calls=1, per="user")])
    await runner.run("hi")
    failure = (await runner.run("hi")).failure()
    assert caplog.messages[-1].endswith(f"LimitExceeded by 'budget': {failure.message!r}")


async def test_a_rehearsal_is_not_logged(caplog):
    await Stack(log()).wrap(fine)(context().rehearsing(), REQUEST)
    assert not caplog.records
