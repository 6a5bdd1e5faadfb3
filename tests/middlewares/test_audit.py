import asyncio
import json
from collections import deque
from datetime import datetime, timedelta

import pytest
from returns.result import Failure

from middlewares import audit, check_args
from pipeline import Crashed, Edit, Paused, ToolCall, ToolError, guard
from pipeline.testing import Scripted, context, probe
from tests.helpers import drain, runner_for

PAY = ToolCall("pay", {"amount": 5}, "c1")


async def pay(amount: int):
    return amount


def raising(record):
    raise OSError("password")


async def raising_later(record):
    raising(record)


def test_the_record_is_written_before_the_tool_runs():
    records = deque()
    seen = probe(audit(records.append), PAY, lambda *_: len(records), ctx=context(user_id="u1"))
    assert seen.result.unwrap().value == 1
    start, end = json.loads(json.dumps(list(records)))
    call = {"tool": "pay", "args": {"amount": 5}, "call_id": "c1", "user_id": "u1"}
    assert start.items() >= {**call, "event": "started", "decision": None}.items()
    assert end.items() >= {**call, "event": "ok"}.items()
    assert datetime.fromisoformat(start["time"]).utcoffset() == timedelta(0)


def test_a_failed_call_is_recorded():
    records = []
    assert probe(audit(records.append), PAY, ToolError("no")).result == Failure(ToolError("no"))
    assert [it["event"] for it in records] == ["started", "failed"]


@pytest.mark.parametrize("sink", [raising, raising_later, lambda record: Failure(OSError())])
def test_no_record_no_call(sink):
    seen = probe(audit(sink), PAY)
    failure = seen.result.failure()
    assert (type(failure), failure.layer, seen.reached) == (Crashed, "audit", [])
    assert "password" not in failure.message


def test_the_result_stands_if_only_the_end_is_lost(caplog):
    seen = probe(audit(lambda record: record["event"] == "started" or raising(record)), PAY, "paid")
    assert seen.result.unwrap().value == "paid"
    assert "'c1' was not recorded" in caplog.text and "password" not in caplog.text


@pytest.mark.scenario(17)
async def test_the_record_shows_the_call_that_ran_and_who_decided():
    records = []
    review = guard(lambda ctx, call: None if ctx.decision else Paused())
    cents = check_args("pay", rewrite=lambda ctx, args: {"amount": args["amount"] * 100})
    model = Scripted(PAY, "done")
    runner = runner_for(model, tools=[pay], tool=[cents, review, audit(records.append)])
    [pending] = (await runner.run("pay")).unwrap().pending
    assert records == []
    await drain(runner.resume_stream({pending.id: Edit({"amount": 7}, by="ops")}))
    told = [(it["args"], it["decision"], it["decided_by"]) for it in records]
    assert told == [({"amount": 700}, "edit", "ops")] * 2


async def test_a_cancelled_call_is_recorded_by_an_async_sink():
    events = []

    async def sink(record):
        await asyncio.sleep(0)
        events.append(record["event"])

    async def hang():
        run.cancel()
        await asyncio.Event().wait()

    runner = runner_for(Scripted(ToolCall("hang")), tools=[hang], tool=[audit(sink)])
    with pytest.raises(asyncio.CancelledError):
        await (run := asyncio.create_task(runner.run("go")))
    assert events == ["started", "cancelled"]


@pytest.mark.parametrize("sink", ["audit.jsonl", [], lambda ctx, record: None])
def test_a_sink_that_cannot_be_called_is_refused(sink):
    with pytest.raises(TypeError, match=r"function of \(record\)"):
        audit(sink)
