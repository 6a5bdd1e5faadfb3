import asyncio

import pytest
from attrs import evolve
from returns.result import Failure

from middlewares import guardrail
from pipeline import (
    Agent,
    Approve,
    Blocked,
    Cancelled,
    Crashed,
    Denied,
    Hooks,
    ModelError,
    Parallel,
    Paused,
    ToolCall,
    ToolResult,
    before,
    fail_open,
    guard,
)
from pipeline.callbacks import AgentHooks, RunHooks, agent_hooks, run_hooks
from pipeline.testing import Scripted
from tests.helpers import OneUser
from tests.pipeline.callbacks.running import ADD, add, every_way, streamed

RARE = ("on_guardrail", "on_session_load", "on_session_save")


def recorder(base, who, log, events=None):
    """Hooks that log (who, event, *arguments), with agents by name."""

    def method(event):
        async def record(self, context, *arguments):
            await asyncio.sleep(0)
            log.append((who, event, *(getattr(it, "name", it) for it in arguments)))

        return record

    events = events or [it for it in vars(base) if it.startswith("on_") and it not in RARE]
    return type("Recorder", (base,), {event: method(event) for event in events})()


def run_log(log, who="run", events=None):
    return run_hooks(recorder(RunHooks, who, log, events))


def agent_log(log, who, events=None):
    return agent_hooks(recorder(AgentHooks, who, log, events))


def order(log):
    return [f"{who}.{event.removeprefix('on_')}" for who, event, *_ in log]


@every_way
def test_the_runs_hook_fires_first_on_starts_and_on_ends(run):
    log = []
    agent = Agent("a", model=Scripted(ADD, "3"), tools=[add], hooks=agent_log(log, "a"))
    assert run(OneUser(agent, hooks=run_log(log))).unwrap().text == "3"
    llm = ["run.llm_start", "a.llm_start", "run.llm_end", "a.llm_end"]
    tool = ["run.tool_start", "a.tool_start", "run.tool_end", "a.tool_end"]
    assert order(log) == ["run.agent_start", "a.start", *llm, *tool, *llm, "run.agent_end", "a.end"]
    assert ("a", "on_tool_start", "a", "add", {"a": 1, "b": 2}) in log
    assert ("run", "on_tool_end", "a", "add", 3) in log
    assert log[-2][3].text == log[-1][3] == "3"


def handing_over(log, target="b"):
    events = ["on_start", "on_end", "on_handoff"]
    b = Agent("b", model=Scripted("from b"), hooks=agent_log(log, "b", events))
    c = Agent("c", model=Scripted("from c"), hooks=agent_log(log, "c", events))
    model = Scripted(ToolCall(f"transfer_to_{target}"), "stayed")
    return Agent("a", model=model, handoffs=[b, c], hooks=agent_log(log, "a", events))


@every_way
def test_a_handoff_is_told_to_the_run_and_right_after_to_the_incoming_agent(run):
    log = []
    hooks = run_log(log, events=["on_agent_start", "on_agent_end", "on_handoff"])
    run(OneUser(handing_over(log), hooks=hooks + run_log(log, "run2", ["on_handoff"]))).unwrap()
    assert order(log) == [
        *["run.agent_start", "a.start", "run.handoff", "run2.handoff", "b.handoff"],
        *["run.agent_end", "a.end", "run.agent_start", "b.start", "run.agent_end", "b.end"],
    ]
    assert (log[2][2:], log[4][2:]) == (("a", "b"), ("b", "a"))


def test_the_incoming_agent_is_told_with_no_run_hooks_and_after_a_redirect():
    log = []
    redirect = Hooks(handoff=[before(lambda ctx, handoff: evolve(handoff, target="c"))])
    OneUser(handing_over(log), hooks=redirect).run_sync("hi").unwrap()
    assert order(log) == ["a.start", "a.end", "c.handoff", "c.start", "c.end"]
    assert log[2][2:] == ("c", "a")


def test_a_denied_handoff_is_a_verdict_and_no_handoff():
    log = []
    hooks = run_log(log, events=["on_handoff", "on_guardrail"])
    hooks += Hooks(handoff=[guard(lambda ctx, handoff: Denied("no"))])
    assert OneUser(handing_over(log), hooks=hooks).run_sync("hi").unwrap().text == "stayed"
    assert order(log) == ["a.start", "run.guardrail", "a.end"]


def test_parallel_agents_and_agents_as_tools_each_get_their_own_events():
    log = []
    inner = Agent("inner", model=Scripted("deep"), hooks=agent_log(log, "inner"))
    asks = Scripted(ToolCall("inner", {"request": "x"}), "left")
    left = Agent("left", model=asks, tools=[inner], hooks=agent_log(log, "left"))
    right = Agent("right", model=Scripted("right"), hooks=agent_log(log, "right"))
    OneUser(Parallel("both", [left, right]), hooks=run_log(log)).run_sync("hi").unwrap()
    assert all(who in ("run", agent) for who, _, agent, *_ in log)
    for name in ("inner", "left", "right"):
        own = [entry for entry in log if entry[2] == name]
        assert [who for who, *_ in own] == ["run", name] * (len(own) // 2)
        assert (own[1][1], own[-1][1]) == ("on_start", "on_end")


@pytest.mark.scenario(6)
@every_way
def test_each_start_has_one_end_that_is_given_the_failure(run):
    log, down = [], ModelError("down")
    agent = Agent("a", model=Scripted(down), hooks=agent_log(log, "a"))
    assert run(OneUser(agent, hooks=run_log(log))).failure() == down
    assert order(log)[4:] == ["run.llm_end", "a.llm_end", "run.agent_end", "a.end"]
    assert [entry[-1] for entry in log[4:]] == [down] * 4


async def test_a_cancelled_run_ends_its_hooks_in_order():
    log, started = [], asyncio.Event()

    async def stuck(ctx, request):
        started.set()
        await asyncio.Event().wait()

    runner = OneUser(Agent("a", model=stuck, hooks=agent_log(log, "a")), hooks=run_log(log))
    task = asyncio.create_task(runner.run("hi"))
    await asyncio.wait_for(started.wait(), 30)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert order(log)[4:] == ["run.llm_end", "a.llm_end", "run.agent_end", "a.end"]
    assert all(isinstance(entry[-1], Cancelled) for entry in log[4:])


def test_a_resumed_agent_is_not_told_of_its_handoff_again():
    log = []

    async def approval(ctx, call, next):
        return await next(ctx, call) if ctx.decision else Failure(Paused("Sure?"))

    hooks = agent_log(log, "b", ["on_handoff"]) + Hooks(tool=[approval])
    b = Agent("b", model=Scripted(ADD, "3"), tools=[add], hooks=hooks)
    runner = OneUser(Agent("a", model=Scripted(ToolCall("transfer_to_b")), handoffs=[b]))
    [pending] = runner.run_sync("hi").unwrap().pending
    assert runner.resume_sync({pending.id: Approve()}).unwrap().text == "3"
    assert order(log) == ["b.handoff"]


def test_verdicts_and_sessions_are_told_to_the_run():
    log = []
    rules = Hooks(
        model=[guard(lambda ctx, it: Blocked("no") if it.messages[-1].text == "bad" else None)],
        tool=[guard(lambda ctx, call: Denied("not that"))],
    )
    agent = Agent("a", model=Scripted(ADD, "sorry"), tools=[add], hooks=rules)
    runner = OneUser(agent, hooks=run_log(log, events=RARE))
    runner.run_sync("hi", session_id="s").unwrap()
    assert runner.run_sync("bad", session_id="s").unwrap().blocked
    stored = asyncio.run(runner.session(session_id="s")).messages
    key = ("default", "default", "s")
    assert [entry[1:] for entry in log] == [
        ("on_session_load", key, ()),
        ("on_guardrail", "a", Denied("not that")),
        ("on_session_save", key, stored),
        ("on_session_load", key, stored),
        ("on_guardrail", "a", Blocked("no")),
    ]


def test_any_object_will_do_and_under_fail_open_its_errors_change_nothing(caplog):
    seen = []

    class Plain:
        def on_llm_start(self, context, agent, messages):
            seen.append((context.context, context.user_id, messages[-1].text))
            raise KeyError("secret")

    runner = OneUser(Agent("a", model=Scripted(["o", "k"])), hooks=fail_open(run_hooks(Plain())))
    chunks, result = streamed(runner, deps="pool", user_id="u")
    assert (chunks, result.unwrap().text, seen) == (["o", "k"], "ok", [("pool", "u", "hi")])
    assert "Plain.on_llm_start" in caplog.text
    assert "secret" not in caplog.text


def test_what_cannot_work_is_refused_when_the_hooks_are_built():
    class Short(RunHooks):
        async def on_tool_start(self, context, agent, tool): ...

    class Misspelt(RunHooks):
        async def on_agent_strat(self, context, agent): ...

    with pytest.raises(TypeError, match=r"Short.on_tool_start must take \(context, agent, tool_n"):
        run_hooks(Short())
    with pytest.raises(TypeError, match="Pass an instance"):
        run_hooks(Short)
    with pytest.raises(TypeError, match="none of the methods"):
        agent_hooks(object())
    with pytest.raises(ValueError, match="never be called: on_agent_strat"):
        run_hooks(Misspelt())
    run_hooks(Misspelt(), waive=["on_agent_strat"])
    with pytest.raises(ValueError, match="List run_hooks before agent_hooks"):
        agent_log([], "a") + run_log([])


def raising(base, event):
    def method(self, *arguments):
        raise OverflowError("quota")

    return type("Quota", (base,), {event: method})()


@pytest.mark.parametrize(
    ("event", "runs"),
    [("on_agent_start", 0), ("on_llm_end", 0), ("on_tool_start", 0), ("on_tool_end", 1)],
)
def test_a_hook_that_raises_ends_the_run(event, runs):
    ran, model = [], Scripted(ToolCall("pay"), "done")

    def pay() -> None:
        ran.append(True)

    runner = OneUser(
        Agent("a", model=model, tools=[pay]), hooks=run_hooks(raising(RunHooks, event))
    )
    crash = runner.run_sync("hi").failure()
    assert isinstance(crash, Crashed) and isinstance(crash.cause, OverflowError)
    assert (crash.layer, len(ran)) == ("Quota.method", runs) and len(model.requests) < 2


@pytest.mark.parametrize("outer_open", [False, True])
@pytest.mark.parametrize("inner_open", [False, True])
@pytest.mark.parametrize("culprit", ["outer", "inner"])
def test_fail_open_forgives_the_end_of_its_own_hooks_alone(culprit, outer_open, inner_open):
    log, ends = [], ["on_llm_end"]
    if culprit == "outer":
        outer, inner = run_hooks(raising(RunHooks, "on_llm_end")), agent_log(log, "a", ends)
    else:
        outer, inner = run_log(log, events=ends), agent_hooks(raising(AgentHooks, "on_llm_end"))
    agent = Agent("a", model=Scripted("ok"), hooks=fail_open(inner) if inner_open else inner)
    result = OneUser(agent, hooks=fail_open(outer) if outer_open else outer).run_sync("hi")
    assert isinstance(result, Failure) != (outer_open if culprit == "outer" else inner_open)
    assert len(log) == 1


def test_on_session_save_is_given_what_was_stored():
    def look() -> ToolResult:
        return ToolResult("a secret", final=True)

    log, agent = [], Agent("a", model=Scripted(ToolCall("look")), tools=[look])
    hooks = run_log(log, events=["on_session_save"]) + Hooks(
        run=[guardrail(["secret"], on="output")]
    )
    runner = OneUser(agent, hooks=hooks)
    assert runner.run_sync("hi").unwrap().blocked
    assert log[0][-1] == asyncio.run(runner.session()).messages and "secret" not in str(log)
