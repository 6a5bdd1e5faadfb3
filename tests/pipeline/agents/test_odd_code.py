"""Users' code that misbehaves gives an outcome, and leaves the runner working."""

import asyncio
import pickle
import sys
import threading

import pytest
from pydantic import BaseModel, field_validator
from returns.result import Success

from middlewares import guardrail, timeout
from pipeline import (
    Add,
    Agent,
    Crashed,
    LimitExceeded,
    ModelResponse,
    Tool,
    ToolCall,
    ToolFinished,
    ToolResult,
    after,
    before,
    describe,
    freeze,
    guard,
    observe,
    tool,
)
from pipeline.core.threads import MAX_THREADS
from pipeline.testing import Scripted
from tests.helpers import OneUser, history, passing, results_in, runner_for


class Quota(LimitExceeded):
    def __init__(self, limit):
        super().__init__(f"Over {limit}.", retryable=True)


class Country(BaseModel):
    code: str

    @field_validator("code")
    @classmethod
    def known(cls, code):
        return {"fr": "France"}[code]


def test_a_tool_that_exits_is_an_error_for_the_model():
    def quits():
        sys.exit(2)

    model = Scripted(ToolCall("quits"), "done")
    assert runner_for(model, tools=[quits]).run_sync("go").unwrap().text == "done"
    assert results_in(model.requests[-1].messages)[0].is_error


def test_a_layer_that_exits_does_not_stop_later_blocking_runs():
    with pytest.raises(SystemExit):
        runner_for(Scripted(), model=[guard(lambda *_: sys.exit(2))]).run_sync("go")
    assert runner_for(Scripted("fine")).run_sync("go").unwrap().text == "fine"


async def test_tools_that_fill_every_thread_can_run_tools_of_their_own():
    all_busy = threading.Barrier(MAX_THREADS)

    def leaf():
        return ToolResult("leaf", final=True)

    inner = runner_for(Scripted(ToolCall("leaf"), repeat=True), tools=[leaf])

    def nests(ctx):
        all_busy.wait(60)
        return inner.run_sync("go", session_id=ctx.call_id).unwrap().text

    runner = runner_for(Scripted([ToolCall("nests")] * MAX_THREADS, "done"), tools=[nests])
    await runner.run("go")
    assert {result.value for result in results_in(await history(runner))} == {"leaf"}


async def test_a_failure_may_have_an_init_of_its_own():
    runner = runner_for(Scripted(), model=[guard(lambda *_: Quota(3))])
    failure = (await runner.run("go", trace=True)).failure()
    assert type(failure) is Quota and failure.retryable and failure.trace
    assert pickle.loads(pickle.dumps(failure)) == failure


async def test_a_validator_that_raises_is_a_crash():
    agent = Agent("a", model=Scripted('{"code": "zz"}'), output_type=Country)
    failure = (await OneUser(agent).run("go")).failure()
    assert isinstance(failure, Crashed) and isinstance(failure.cause, KeyError)


@pytest.mark.parametrize("lift", [before, after, guard, observe])
async def test_a_lifted_plain_function_writes_state_without_awaiting(lift):
    def count(ctx, value):
        assert ctx.apply(Add("n")).state["n"] == 1
        return None if lift is guard else value

    runner = runner_for(Scripted("hi"), model=[lift(count)])
    assert (await runner.run("go")).unwrap().text == "hi"
    assert (await runner.session()).state == {"n": 1}


async def test_a_sync_model_runs_off_the_loop():
    def model(ctx, request):
        return Success(ModelResponse(threading.current_thread().name))

    assert (await runner_for(model).run("go")).unwrap().text != threading.current_thread().name


async def test_a_tool_that_is_cut_short_still_finishes_in_the_stream():
    async def hangs():
        await asyncio.Event().wait()

    runner = runner_for(Scripted(ToolCall("hangs"), "done"), tools=[hangs], tool=[timeout(0.05)])
    assert [it.ok async for it in runner.stream("go") if isinstance(it, ToolFinished)] == [False]


async def test_a_final_result_that_is_blocked_is_withheld_from_later_turns():
    model = Scripted(ToolCall("leak"), "next")
    leak = Tool("leak", "", {}, lambda ctx, call: ToolResult("the hack", final=True))
    runner = runner_for(model, tools=[leak], run=[guardrail(["hack"], on="output")])
    assert (await runner.run("go")).unwrap().blocked
    await runner.run("again")
    assert "hack" not in repr(model.requests[-1].messages)


async def test_a_direct_tool_may_change_its_own_copy_of_the_arguments():
    sort = Tool("sort", "", {}, lambda ctx, call: call.args["xs"].sort() or call.args["xs"])
    runner = runner_for(Scripted(ToolCall("sort", {"xs": [2, 1]}), "done"), tools=[sort])
    await runner.run("go")
    _, asked, answered, _ = await history(runner)
    assert (asked.tool_calls[0].args, answered.tool_results[0].value) == ({"xs": [2, 1]}, [1, 2])


def test_keys_count_toward_the_size_limit():
    with pytest.raises(LimitExceeded):
        freeze({"k" * 2**25: 1})


@pytest.mark.parametrize(
    ("options", "hint"),
    [({"model": "gemini"}, "Gemini"), ({"tools": len}, "brackets"), ({"handoffs": len}, "list")],
)
def test_a_newcomers_slip_gets_its_fix(options, hint):
    with pytest.raises(TypeError, match=hint):
        Agent("a", **{"model": Scripted(), **options})


def test_a_misspelt_option_of_a_run_is_named():
    with pytest.raises(TypeError, match=r"no option 'user'.*user_id"):
        runner_for(Scripted()).run_sync("go", user="u1")


def test_a_layer_that_names_no_tool_is_refused():
    def naming(*names):
        pay = Tool("pay", "", {}, lambda ctx, call: None)
        runner_for(Scripted(), tools=[pay], tool=[describe("gate", tools=names)(passing)])

    naming("pay", "pays", "refund")
    with pytest.raises(ValueError, match=r"gate names 'pya'.*'pay'"):
        naming("pya")


async def test_a_tool_that_hangs_holds_up_no_other_and_is_then_refused_at_once():
    release = threading.Event()

    def hang():
        release.wait()

    calls = [ToolCall("hang")] * (MAX_THREADS + 1)
    model = Scripted(calls, [ToolCall("hang"), ToolCall("quick")], "done")
    tools = [hang, tool(lambda: "fine", name="quick")]
    try:
        await runner_for(model, tools=tools, tool=[timeout(1)]).run("go")
    finally:
        release.set()
    stuck, quick = model.requests[-1].messages[-1].tool_results
    assert "was not run" in stuck.text and quick.value == "fine"
