import asyncio
import json
import pickle

import pytest
from attrs import evolve
from attrs.exceptions import FrozenInstanceError
from returns.result import Failure, Success

from pipeline import (
    Add,
    Agent,
    Approve,
    Blocked,
    Denied,
    Hooks,
    Message,
    ModelError,
    ModelResponse,
    Paused,
    Set,
    TextChunk,
    ToolCall,
    after,
    streaming,
)
from pipeline.explore import Change
from pipeline.testing import Scripted
from tests.helpers import OneUser


async def refund(booking: str) -> str:
    return f"refunded {booking}"


@streaming
async def through(ctx, payload, next):
    return await next(ctx, payload)


def runner(*answers, tools=(refund,), **hooks):
    agent = Agent("support", model=Scripted(*answers), tools=tools, hooks=Hooks(**hooks))
    return OneUser(agent)


async def trace_of(runner, message="hi", **options):
    result = await runner.run(message, trace=True, **options)
    return (result.unwrap() if isinstance(result, Success) else result.failure()).trace


def outcomes(trace):
    return [(node.name, node.outcome) for node in trace.find()]


CALL = ToolCall("refund", {"booking": "BK001"})


async def test_there_is_no_trace_unless_asked_for():
    one = runner("a", "b", model=[through])
    assert (await one.run("hi", trace=True)).unwrap().trace is not None
    assert (await one.run("hi")).unwrap().trace is None


async def test_the_tree_follows_the_calls():
    trace = await trace_of(runner(CALL, "done", run=[through], model=[through], tool=[through]))
    assert [(node.point, node.name) for node in trace] == [
        ("run", "through"),
        ("run", "turn"),
        ("agent", "support"),
        ("model", "through"),
        ("model", "scripted"),
        ("tool", "through"),
        ("tool", "refund"),
        ("model", "through"),
        ("model", "scripted"),
    ]
    (node,) = trace.find(point="tool", subject="refund")
    assert (node.payload, node.result) == (
        'call: refund(booking="BK001")',
        "result: refunded BK001",
    )
    with pytest.raises(FrozenInstanceError):
        node.name = "other"


async def test_only_the_layer_that_refused_has_refused_and_its_effects_are_its_own():
    async def deny(ctx, call, next):
        await ctx.apply(Add("user:denials", 1))
        return Failure(Denied("No."))

    trace = await trace_of(runner(CALL, "sorry", tool=[through, deny, through]))
    assert outcomes(trace) == [("through", "passed"), ("deny", "refused")]
    assert [node.effects for node in trace.find()] == [(), (Add("user:denials", 1),)]
    assert trace.find(outcome="refused")[0].failure == "Denied: No."


async def test_edits_are_diffs_in_both_directions():
    def polite(ctx, request, next):
        result = next(ctx, evolve(request, instructions="Be kind."))
        return result.map(lambda it: it.map_text(lambda text: text + " Bye."))

    (node,) = (await trace_of(runner("Hello.", model=[polite]))).find(outcome="edited")
    assert node.payload_diff == (Change("instructions", "", "Be kind."),)
    assert node.result_diff == (Change("model", "Hello.", "Hello. Bye."),)


async def test_answers_retries_and_failures():
    async def twice(ctx, request, next):
        await next(ctx, request)
        return await next(ctx, request)

    async def canned(ctx, request, next):
        return Success(ModelResponse("canned"))

    trace = await trace_of(runner(ModelError("busy"), "ok", model=[twice]))
    (node,) = trace.find(outcome="retried")
    assert [child.outcome for child in node.children] == ["failed", "answered"]
    (node,) = (await trace_of(runner(model=[through, canned]))).find(outcome="answered")
    assert (node.name, node.result) == ("canned", "model: canned")


async def test_failed_and_blocked_runs_have_traces():
    async def broken(ctx, request, next):
        raise KeyError

    async def block(ctx, message, next):
        return Failure(Blocked("No."))

    trace = await trace_of(runner(run=[through], model=[broken]))
    assert outcomes(trace) == [("through", "passed"), ("broken", "crashed")]
    assert outcomes(await trace_of(runner(run=[block]))) == [("block", "refused")]


async def test_a_pause_and_its_resume():
    async def ask(ctx, call, next):
        return await next(ctx, call) if ctx.decision else Failure(Paused("Sure?"))

    one = runner(CALL, "done", run=[through], tool=[ask])
    reply = (await one.run("hi", trace=True)).unwrap()
    assert outcomes(reply.trace) == [("through", "passed"), ("ask", "paused")]
    reply = (await one.resume({reply.pending[0].id: Approve()}, trace=True)).unwrap()
    assert outcomes(reply.trace) == [("through", "passed"), ("ask", "passed")]


async def test_a_call_that_a_layer_gave_up_on_is_cancelled():
    async def hang(ctx, request, next):
        await asyncio.Event().wait()

    async def impatient(ctx, request, next):
        try:
            return await asyncio.wait_for(next(ctx, request), 0.001)
        except TimeoutError:
            return Failure(ModelError("Too slow."))

    trace = await trace_of(runner(model=[impatient, hang]))
    assert outcomes(trace) == [("impatient", "failed"), ("hang", "cancelled")]


async def test_parallel_tools_keep_their_own_effects_and_time():
    def note(key: str, ctx) -> str:
        ctx.apply(Set(key, 1))
        return key

    calls = [ToolCall("note", {"key": key}) for key in "ab"]
    trace = await trace_of(runner(calls, "done", tools=[note], tool=[through]))
    assert [node.children[0].effects for node in trace.find()] == [(Set("a", 1),), (Set("b", 1),)]
    for node in trace:
        assert 0 <= node.own_seconds <= node.seconds + 1e-9
    for node in trace.find():
        assert node.own_seconds == pytest.approx(node.seconds - node.children[0].seconds)


async def test_concurrent_runs_do_not_mix():
    async def wait(ctx, request, next):
        await asyncio.sleep(0)
        return await next(ctx, request)

    one = runner("a", "b", model=[wait])
    traces = await asyncio.gather(*(trace_of(one, name, user_id=name) for name in ("ann", "bo")))
    last_lines = [[node.payload.splitlines()[-1] for node in it.find()] for it in traces]
    assert last_lines == [["user: ann"], ["user: bo"]]


@pytest.mark.parametrize("layer", [through, after(lambda ctx, it: it.map_text(str.upper))])
async def test_tracing_leaves_the_stream_as_it_is(layer):
    async def chunks(trace):
        events = runner(["a", "b"], model=[layer], agent=[through]).stream("hi", trace=trace)
        return [event.text async for event in events if isinstance(event, TextChunk)]

    assert await chunks(True) == await chunks(False) != []


async def test_size_does_not_grow_with_layers_times_history():
    async def size(layers, messages):
        history = [Message.user(f"{index} " + "word " * 50) for index in range(messages)]
        trace = await trace_of(runner("ok", model=[through] * layers), history=history)
        return len(pickle.dumps(trace))

    assert await size(50, 200) < await size(50, 2) + 100


async def test_a_deep_trace_can_be_saved_and_pickled(tmp_path):
    trace = await trace_of(runner("ok", run=[through] * 100, model=[through] * 100))
    assert outcomes(pickle.loads(pickle.dumps(trace))) == outcomes(trace)
    trace.save(tmp_path / "trace.JSON")
    nodes = json.loads((tmp_path / "trace.JSON").read_text())["nodes"]
    assert [node["parent"] for node in nodes] == [None, *range(202)]
    trace.save(tmp_path / "trace.html")
    assert trace._repr_html_() in (tmp_path / "trace.html").read_text(encoding="utf-8")


async def test_mistakes_are_explained(tmp_path):
    trace = await trace_of(runner("ok"))
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        trace.save(tmp_path / "trace.txt")
    with pytest.raises(ValueError, match="refused"):
        trace.find(outcome="denied")
    with pytest.raises(ValueError, match="lost its hidden text"):
        pickle.loads(pickle.dumps(trace)).reveal()
