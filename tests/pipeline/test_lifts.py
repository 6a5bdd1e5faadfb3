import asyncio

import attrs
import pytest
from returns.result import Failure, Success

from pipeline import (
    Blocked,
    Cancelled,
    Crashed,
    Denied,
    Stack,
    ToolCall,
    after,
    before,
    fail_open,
    guard,
    observe,
    when,
)
from pipeline.testing import context, probe
from tests.helpers import ADDRESS, REQUEST, naive_redactor

CALL = ToolCall("pay")


def broken(ctx, value):
    raise RuntimeError("s3cret")


async def brief(ctx, request):
    return attrs.evolve(request, instructions="Be brief.")


def test_before_edits_the_payload_and_streams():
    seen = probe(before(brief), REQUEST, ["a", "b"])
    assert seen.reached[0].instructions == "Be brief." and seen.chunks == ["a", "b"]


def test_after_leaves_failures_alone():
    assert probe(after(broken), CALL, Denied("no")).result == Failure(Denied("no"))


@pytest.mark.parametrize("refusal", [Denied("no"), Failure(Denied("no"))])
def test_guard_refuses(refusal):
    seen = probe(guard(lambda ctx, call: refusal), CALL)
    assert seen.result == Failure(Denied("no")) and not seen.reached


@pytest.mark.parametrize(
    "layer",
    [before(lambda c, v: None), guard(lambda c, v: True), guard(broken), guard(lambda c, v: False)],
)
def test_a_confused_function_fails_closed(layer):
    seen = probe(layer, CALL)
    assert isinstance(seen.result.failure(), Crashed) and not seen.reached


def test_observers_change_nothing_even_by_raising(caplog):
    assert probe(observe(broken, broken), REQUEST, ["a", "b"]).chunks == ["a", "b"]
    assert probe(observe(lambda c, v: Denied(), lambda c, v: Denied()), CALL).result.unwrap()
    assert "RuntimeError" in caplog.text and "s3cret" not in caplog.text


async def test_an_observer_sees_the_end_of_a_cancelled_call():
    ends = []
    handler = Stack(observe(after=lambda ctx, result: ends.append(result))).wrap(
        lambda ctx, payload: asyncio.Event().wait()
    )
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(handler(context(), CALL), 0.01)
    assert [type(end.failure()) for end in ends] == [Cancelled]


def test_when_buffers_only_the_calls_that_match():
    layer = when(lambda ctx, request: ctx.state["on"], naive_redactor())
    assert probe(layer, REQUEST, ["to ", ADDRESS], state={"on": True}).chunks == ["to [X]"]
    assert probe(layer, REQUEST, ["to ", ADDRESS], state={"on": False}).chunks == ["to ", ADDRESS]


@pytest.mark.parametrize("lift", [before, after])
def test_fail_open_runs_next_exactly_once(lift, caplog):
    seen = probe(fail_open(lift(broken)), REQUEST, "ok")
    assert (seen.result.unwrap().text, seen.chunks, seen.reached) == ("ok", ["ok"], [REQUEST])
    assert "broken" in caplog.text


def test_fail_open_keeps_refusals_and_the_crashes_of_others():
    assert probe(fail_open(guard(lambda c, v: Blocked("no"))), CALL).result == Failure(
        Blocked("no")
    )
    seen = probe(Stack(fail_open(before(lambda c, v: v)), guard(broken)), CALL, Success(None))
    assert seen.result.failure().layer == "guard(broken)" and not seen.reached


def test_a_function_of_the_wrong_shape_is_refused_at_once():
    with pytest.raises(TypeError, match=r"\(ctx, value\)"):
        before(lambda request: request)
