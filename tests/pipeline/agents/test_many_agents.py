import asyncio

import attrs
import pytest

from pipeline import (
    Add,
    Agent,
    Blocked,
    Crashed,
    Denied,
    Hooks,
    LimitExceeded,
    Loop,
    ModelError,
    Parallel,
    Sequential,
    TextChunk,
    ToolCall,
    ToolResult,
    before,
    guard,
    observe,
)
from pipeline.testing import Scripted
from tests.helpers import ADDRESS, OneUser, assert_valid, drain, history, naive_redactor, results_in


def agent(name, *answers, **options):
    return Agent(name, model=Scripted(*answers, repeat=True), **options)


def texts(messages):
    return [message.text for message in messages if message.text]


TO_B = ToolCall("transfer_to_b")


async def test_the_target_answers_and_keeps_the_session():
    b = agent("b", "from b", ToolCall("transfer_to_a"), handoffs=["a"], description="Bills.")
    a = agent("a", TO_B, "from a", handoffs=[b])
    runner = OneUser(a)
    assert (await runner.run("1")).unwrap().agent_name == "b"
    assert "Bills." in a.model.requests[0].tools[0].description
    assert (await runner.run("2")).unwrap().text == "from a"
    assert b.model.requests[1].messages[-1].text == "2"
    assert_valid(await history(runner))
    assert_valid(a.model.requests[1].messages)


async def test_handing_back_and_forth_is_capped():
    a = agent("a", TO_B, handoffs=[agent("b", ToolCall("transfer_to_a"), handoffs=["a"])])
    runner = OneUser(a, max_handoffs=3)
    failure = (await runner.run("go")).failure()
    assert isinstance(failure, LimitExceeded) and "max_handoffs" in str(failure)
    assert_valid(await history(runner))


async def test_a_denied_handoff_is_told_to_the_source():
    deny = Hooks(handoff=[guard(lambda ctx, handoff: Denied(f"{handoff.target} is closed."))])
    a = agent("a", TO_B, "sorry", handoffs=[agent("b")], hooks=deny)
    assert (await OneUser(a).run("go")).unwrap().text == "sorry"
    assert results_in(a.model.requests[1].messages)[0].value == "b is closed."


@pytest.mark.parametrize("target", ["c", "nobody"])
async def test_a_handoff_can_be_redirected_and_filtered(target):
    edit = before(lambda ctx, it: attrs.evolve(it, target=target, messages=it.messages[:1]))
    c = agent("c", "from c")
    result = await OneUser(
        agent("a", TO_B, handoffs=[agent("b"), c], hooks=Hooks(handoff=[edit]))
    ).run("go")
    if target == "c":
        assert result.unwrap().text == "from c" and len(c.model.requests[0].messages) == 1
    else:
        assert isinstance(result.failure(), Crashed)


async def test_calls_beside_a_handoff_finish_first_and_only_one_handoff_is_made():
    async def note():
        return "noted"

    b = agent("b", "ok")
    calls = [TO_B, ToolCall("note"), ToolCall("transfer_to_c")]
    await OneUser(agent("a", calls, tools=[note], handoffs=[b, agent("c")])).run("go")
    _, noted, second = results_in(b.model.requests[0].messages)
    assert noted.value == "noted" and second.is_error


async def test_a_turn_blocked_by_the_target_leaves_the_first_agent_in_charge():
    b = agent("b", hooks=Hooks(agent=[guard(lambda ctx, call: Blocked("No."))]))
    runner = OneUser(agent("a", TO_B, "from a", handoffs=[b]))
    assert (await runner.run("bad")).unwrap().blocked
    assert (await runner.run("good")).unwrap().text == "from a"


async def test_a_sequence_passes_data_by_output_key():
    second = agent("second", "final", instructions="Edit {draft}")
    runner = OneUser(
        Sequential("flow", [agent("first", "text", output_key="draft"), second], output_key="out")
    )
    chunks, result = await drain(runner.stream("go"))
    assert second.model.requests[0].instructions == "Edit text"
    assert texts(second.model.requests[0].messages) == ["go", "text"]
    assert chunks == ["text", "final"] and result.unwrap().text == "final"
    assert texts(await history(runner)) == ["go", "text", "final"]
    assert (await runner.session()).state == {"draft": "text", "out": "final"}


async def test_parallel_branches_are_blind_to_each_other_and_lose_no_write():
    everyone = asyncio.Barrier(3)

    async def count(ctx):
        await everyone.wait()
        await ctx.apply(Add("n"))

    branches = [agent(n, ToolCall("count"), [n, n], tools=[count], output_key=n) for n in "xyz"]
    last = agent("last", "sum")
    runner = OneUser(Sequential("flow", [Parallel("fan", branches), last]))
    chunks = [event async for event in runner.stream("go") if isinstance(event, TextChunk)]
    assert all(len(branch.model.requests[1].messages) == 3 for branch in branches)
    assert (await runner.session()).state == {"n": 3, "x": "xx", "y": "yy", "z": "zz"}
    assert texts(last.model.requests[0].messages) == ["go", "xx", "yy", "zz"]
    assert sorted(c.agent_name + c.text for c in chunks[:-1]) == [
        "xx",
        "xx",
        "yy",
        "yy",
        "zz",
        "zz",
    ]
    assert_valid(await history(runner))


async def test_parallel_branches_are_cancelled_together():
    started = asyncio.Event()

    async def hang():
        started.set()
        await asyncio.Event().wait()

    async def fail(request):
        await started.wait()
        return ModelError("down")

    runner = OneUser(
        Parallel("fan", [agent("x", ToolCall("hang"), tools=[hang]), agent("y", fail)])
    )
    assert (await runner.run("go")).failure() == ModelError("down")
    assert "interrupted" in results_in(await history(runner))[0].value


async def done():
    return ToolResult("ok", ends_loop=True)


@pytest.mark.parametrize(
    ("options", "answers", "said"),
    [
        ({"max_iterations": 2}, ["1", "2"], ["1", "c", "2", "c"]),
        ({"until": lambda ctx: ctx.state["k"] == "2"}, ["1", "2"], ["1", "c", "2"]),
        ({}, ["1", ToolCall("done"), "2"], ["1", "c", "2"]),
    ],
)
async def test_a_loop_ends_on_a_cap_a_condition_or_a_signal(options, answers, said):
    writer = agent("writer", *answers, tools=[done], output_key="k")
    runner = OneUser(Loop("loop", [writer, agent("critic", "c")], **options))
    assert (await runner.run("go")).unwrap().text == said[-1]
    assert texts(await history(runner)) == ["go", *said]


async def test_a_signal_ends_only_the_nearest_loop():
    inner = Loop("inner", [agent("a", ToolCall("done"), "x", tools=[done])])
    runner = OneUser(Loop("outer", [inner], max_iterations=2))
    await runner.run("go")
    assert texts(await history(runner)) == ["go", "x", "x"]


async def test_an_agent_as_a_tool_works_alone_and_unheard():
    helper = agent("helper", ToolCall("done"), "private", tools=[done])
    runner = OneUser(agent("a", ToolCall("helper", {"request": "sub"}), "public", tools=[helper]))
    events = [event async for event in runner.stream("go")]
    assert {event.agent_name for event in events[:-1]} == {"a"}
    assert texts(helper.model.requests[0].messages) == ["sub"]
    assert [result.value for result in results_in(await history(runner))] == ["private"]
    assert texts(await history(runner)) == ["go", "public"]


async def test_agents_that_call_each_other_without_end_are_stopped():
    helper = agent("helper", ToolCall("transfer_to_a"), handoffs=["a"])
    a = agent("a", ToolCall("helper", {"request": "x"}), tools=[helper])
    result = await OneUser(a, max_model_calls=999, max_handoffs=999).run("go")
    assert "nested" in str(result.failure())


PARENTS = {
    "handoff": lambda b, **kw: agent("a", TO_B, handoffs=[b], **kw),
    "tool": lambda b, **kw: agent("a", ToolCall("b", {"request": "x"}), "end", tools=[b], **kw),
    "sequential": lambda b, **kw: Sequential("a", [b, agent("c", "end")], **kw),
    "parallel": lambda b, **kw: Parallel("a", [b, agent("c", "end")], **kw),
    "loop": lambda b, **kw: Loop("a", [b], max_iterations=1, **kw),
}


@pytest.mark.scenario(19)
@pytest.mark.parametrize("path", PARENTS)
@pytest.mark.parametrize("run_wide", [True, False])
async def test_runner_rules_reach_every_agent_and_an_agents_stay_its_own(path, run_wide):
    paid = []

    async def pay():
        paid.append(1)

    rule = Hooks(tool=[guard(lambda ctx, call: Denied("No.") if call.name == "pay" else None)])
    root = PARENTS[path](
        agent("b", ToolCall("pay"), "ok", tools=[pay]), hooks=None if run_wide else rule
    )
    if isinstance(root, Agent) or run_wide:
        (await OneUser(root, hooks=rule if run_wide else None).run("go")).unwrap()
    else:
        with pytest.raises(ValueError, match="Give it to the runner"):
            OneUser(root)
    assert paid == ([1] if isinstance(root, Agent) and not run_wide else [])


@pytest.mark.parametrize("path", PARENTS)
@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_the_barrier_holds_on_every_path(path, point):
    root = PARENTS[path](agent("b", ["bob@exa", "mple.com"]))
    runner = OneUser(root, hooks=Hooks(**{point: [naive_redactor()]}))
    chunks, _ = await drain(runner.stream("go"))
    assert sorted(chunks) == sorted(texts(await history(runner))[1:])
    assert ADDRESS not in "".join(chunks)


async def test_each_agent_has_its_own_start_and_end_and_only_the_roots_run_layers_apply():
    seen = []

    def watch(label):
        return [
            observe(
                lambda c, p: seen.append(f"{label} {c.agent_name}"), lambda c, r: seen.append("end")
            )
        ]

    b = agent("b", "ok", hooks=Hooks(run=watch("b's run")))
    await OneUser(agent("a", TO_B, handoffs=[b]), hooks=Hooks(agent=watch("agent"))).run("go")
    assert seen == ["agent a", "end", "agent b", "end"]


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: Sequential("a", [agent("b"), agent("b")]), "named 'b'. Rename one"),
        (lambda: agent("a", handoffs=["typo"]), "'typo'.*Correct the name"),
        (lambda: agent("two words"), "cannot name an agent"),
        (lambda: Agent("a", model="gemini"), "Gemini"),
        (lambda: Parallel("a", []), "one or more"),
    ],
)
def test_a_bad_arrangement_is_refused_with_the_fix(build, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        OneUser(build())
