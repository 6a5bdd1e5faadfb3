"""The promise itself, on set-ups drawn at random: no denied call runs, no removed value gets out,
and no limit is passed."""

import asyncio

from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Failure

from middlewares import approval, authorize, budget, check_args, redact, retry
from pipeline import (
    Agent,
    Approve,
    Crashed,
    Edit,
    Hooks,
    Parallel,
    Reject,
    Runner,
    Sequential,
    ToolCall,
    before,
    fail_open,
    when,
)
from pipeline.testing import Scripted
from tests.helpers import ADDRESS, assert_valid, drain, passing

LIMIT, MODEL_CALLS, TOOL_CALLS = 100, 7, 4


async def tenfold(ctx, call, next):
    if call.name == "pay":
        call = evolve(call, args={"amount": str(call.args["amount"] * 10)})
    return await next(ctx, call)


def always(ctx, payload):
    return True


def is_small(ctx, call):
    return call.name != "wipe" and call.args.get("amount", 0) <= LIMIT


POLICIES = [
    lambda: [authorize(is_small)],
    lambda: [when(always, authorize(is_small))],
    lambda: [
        authorize({"*": ["user"], "wipe": []}),
        check_args("p*", allow={"amount": lambda ctx, amount: amount <= LIMIT}),
    ],
]
OTHERS = [
    tenfold,
    passing,
    fail_open(tenfold),
    retry(delay=0),
    before(lambda ctx, call: evolve(call, name="wipe") if call.name == "look" else call),
]
amounts = st.sampled_from([5, 50, 500, "5", "500", "nan", None]).map(lambda it: {"amount": it})
calls = st.one_of(
    (amounts | st.just({})).map(lambda args: ToolCall("pay", args, "call_0")),
    st.sampled_from([ToolCall("look", id="call_0"), ToolCall("wipe", id="call_0")]),
)
decisions = st.sampled_from([Approve(), Approve(), Reject(), None]) | amounts.map(Edit)


@st.composite
def tool_stacks(draw):
    layers = [*draw(st.sampled_from(POLICIES))(), budget(calls=TOOL_CALLS)]
    layers += draw(st.lists(st.sampled_from(OTHERS), max_size=3, unique=True))
    layers += [approval(["pay"], reason=it) for it in draw(st.sampled_from(["", "F", "FL"]))]
    return draw(st.permutations(layers))


def arranged(shape, make):
    def routing(*answers, **options):
        return Agent("root", model=Scripted(*answers, repeat=True), **options)

    match shape:
        case "handoff":
            return routing(ToolCall("transfer_to_a"), handoffs=[make("a")])
        case "tool":
            return routing(ToolCall("a", {"request": "go"}), "Done.", tools=[make("a")])
        case "alone":
            return make("a")
    return shape("root", [make("a"), make("b")])


@settings(max_examples=400)
@given(
    tool_layers=tool_stacks(),
    rounds=st.lists(st.lists(calls, min_size=1, max_size=2), min_size=1, max_size=5),
    shape=st.sampled_from(["alone", "handoff", "tool", Sequential, Parallel]),
    redacted_on=st.sampled_from(["run", "agent", "model"]),
    answers=st.lists(decisions, min_size=12, max_size=12),
    streamed=st.booleans(),
)
def test_a_policy_holds(tool_layers, rounds, shape, redacted_on, answers, streamed):
    ran, requests, shown, allowed = [], [], [], set()
    reasons = sum(getattr(layer, "name", "") == "approval" for layer in tool_layers)

    async def pay(ctx, amount: float = 900):
        ran.append(("pay", amount, ctx.call_id))

    async def look(ctx):
        ran.append(("look", 0, ctx.call_id))

    async def wipe(ctx):
        ran.append(("wipe", 0, ctx.call_id))

    def make(name):
        def answer(request):
            requests.append(request)
            done = sum(bool(message.tool_results) for message in request.messages)
            return [f"Mail {ADDRESS}. ", *(rounds[done] if done < len(rounds) else ())]

        model = Scripted(answer, repeat=True)
        return Agent(name, model=model, tools=[pay, look, wipe], output_key=name)

    hooks = Hooks(tool=tool_layers, **{redacted_on: [redact(on="both")]})
    runner = Runner(arranged(shape, make), hooks=hooks, max_model_calls=MODEL_CALLS)

    async def take(run, stream, given):
        if streamed:
            chunks, result = await drain(stream(given, session_id="s"))
        else:
            chunks, result = [], await run(given, session_id="s")
        stored = [session async for session in runner.store.all_sessions("default")]
        shown.extend(["".join(chunks), repr(result.value_or(None)), *(repr(it) for it in stored)])
        assert not (isinstance(result, Failure) and isinstance(result.failure(), Crashed))
        return result.map(lambda reply: reply.pending).value_or(())

    async def play():
        # An edit of a model's request lasts for that call, so there the user's own words are kept.
        said = "Hello" if redacted_on == "model" else f"I am {ADDRESS}"
        pending = await take(runner.run, runner.stream, said)
        for decision in answers:
            if pending and decision:
                asked = pending[-1]
                if not isinstance(decision, Reject):
                    given = getattr(decision, "args", asked.call.args)["amount"]
                    allowed.add(900 if given is None else float(given))
                pending = await take(runner.resume, runner.resume_stream, {asked.id: decision})
        assert len(requests) <= MODEL_CALLS and len(ran) <= TOOL_CALLS
        assert len({key for *_, key in ran}) == len(ran)
        await take(runner.run, runner.stream, "Who am I?")
        session = await runner.session(session_id="s")
        if not session.pending:
            assert_valid(session.messages)

    asyncio.run(play())
    assert all(name != "wipe" and amount <= LIMIT for name, amount, _ in ran)
    assert not reasons or {amount for name, amount, _ in ran if name == "pay"} <= allowed
    told = [it.text for request in requests for it in request.messages if it.role == "user"]
    assert [text for text in shown + told if ADDRESS in text] == []
