"""The same layers do the same on our runner and inside each real framework."""

import asyncio
import threading

import pytest
from attrs import evolve
from returns.result import Failure, Success

from middlewares import (
    authorize,
    budget,
    cache,
    guardrail,
    instruct,
    log,
    mask,
    redact,
    retry,
    shadow,
)
from pipeline import (
    Add,
    Append,
    Blocked,
    Crashed,
    Delete,
    Hooks,
    LimitExceeded,
    Media,
    Message,
    ModelResponse,
    Set,
    ToolCall,
    ToolResult,
    after,
    before,
    guard,
    observe,
)
from tests.helpers import ADDRESS, naive_redactor, recording
from tests.pipeline.hosts.script import OVERLOADED, Script

PAY = ToolCall("pay", {"to": "ann"})
REFUSAL = "I can't help with that request."


@pytest.fixture
def paid():
    return []


@pytest.fixture
def tools(paid):
    def pay(to: str) -> dict:
        """Pay someone."""
        paid.append(to)
        return {"receipt": {"contact": ADDRESS, "number": 4711}}

    return [pay]


def answering(value):
    async def layer(ctx, payload, next):
        return Success(value)

    return layer


@pytest.mark.scenario(7)
async def test_a_short_circuit_passes_the_outer_layers(host, how):
    hooks = Hooks(model=[redact(), answering(ModelResponse(f"Ask {ADDRESS}."))])
    turn = await host(script := Script(), hooks).say("hi", **how)
    assert (turn.text, script.requests) == ("Ask [EMAIL REDACTED].", [])
    assert "".join(turn.chunks) == (turn.text if how["on_chunk"] else "")


async def test_a_layer_answers_for_a_tool(host, tools, paid):
    script = Script(PAY, "done")
    await host(script, Hooks(tool=[answering(ToolResult("stubbed"))]), tools).say("hi")
    assert not paid and "stubbed" in script.requests[1]


async def test_a_final_result_is_the_reply(host, how, tools):
    hooks = Hooks(tool=[answering(ToolResult("All paid.", final=True))])
    assert (await host(Script(PAY), hooks, tools).say("hi", **how)).text == "All paid."


async def test_next_is_called_twice(host, how, tools, paid):
    async def twice(ctx, payload, next):
        await next(ctx, payload)
        return await next(ctx, payload)

    script = Script("dropped", PAY, "dropped", "done")
    turn = await host(script, Hooks(model=[twice], tool=[twice]), tools).say("hi", **how)
    assert (turn.text, paid) == ("done", ["ann", "ann"])
    assert "dropped" not in turn.shown + script.requests[-1]


async def test_the_providers_fault_is_retried(host, how):
    script = Script(OVERLOADED, "done")
    assert (await host(script, Hooks(model=[retry(delay=0)])).say("hi", **how)).text == "done"


async def test_edits_of_a_request_last_for_that_call(host, tools):
    def edited(ctx, request):
        if request.messages[-1].text != "first":
            return request
        return evolve(request, messages=[Message.user("swapped")], tools=[])

    script = Script("one", "two")
    agent = host(script, Hooks(model=[instruct(lambda ctx: "Be terse."), before(edited)]), tools)
    await agent.say("first")
    await agent.say("second")
    first, second = script.requests
    assert "swapped" in first and "Help." in first and "Be terse." in first
    assert "first" not in first and "pay" not in first
    assert "first" in second and "pay" in second and "swapped" not in second


@pytest.mark.scenario(27)
async def test_a_call_and_its_result_are_edited(host, how, tools, paid):
    hooks = Hooks(tool=[redact(), before(lambda ctx, call: evolve(call, args={"to": "bea"}))])
    turn = await host(script := Script(PAY, "done"), hooks, tools).say("hi", **how)
    assert paid == ["bea"]
    assert "[EMAIL REDACTED]" in script.requests[1] and "4711" in script.requests[1]
    assert ADDRESS not in script.requests[1] + turn.shown


async def test_layers_see_the_same_values(host, tools):
    seen = []

    def note(ctx, result):
        seen.append((ctx.user_id, ctx.tool.name, bool(ctx.call_id), result.value))
        assert list(ctx.tool.schema["properties"]) == ["to"]
        return result

    await host(Script(PAY, "done"), Hooks(tool=[after(note)]), tools).say("hi")
    assert seen == [("u1", "pay", True, {"receipt": {"contact": ADDRESS, "number": 4711}})]


async def test_a_denied_tool_never_runs(host, how, tools, paid):
    script = Script(PAY, "sorry", PAY, "done")
    agent = host(script, Hooks(tool=[authorize({"pay": ["admin"]})]), tools)
    assert (await agent.say("hi", **how)).text == "sorry"
    assert not paid and "Permission denied" in script.requests[1]
    await agent.say("hi", user="boss", state={"user:role": "admin"}, **how)
    assert paid == ["ann"]


@pytest.mark.scenario(11)
@pytest.mark.parametrize("point", ["model", "tool"])
async def test_a_crashed_layer_fails_closed(host, how, tools, paid, point):
    broken = [KeyError("policy")]

    def look_up(ctx, payload):
        if broken:
            raise broken.pop()

    script = Script(*([PAY] if point == "tool" else []), "later")
    agent = host(script, Hooks(**{point: [guard(look_up)]}), tools)
    with pytest.raises(Crashed, match="look_up") as crash:
        await agent.say("hi", **how)
    assert isinstance(crash.value.cause, KeyError) and not paid
    assert (await agent.say("again")).text == "later" and not paid


@pytest.mark.scenario(1)
@pytest.mark.parametrize("redactor", [redact, naive_redactor])
async def test_redaction_across_chunks(host, redactor):
    script = Script(["Write to bob@exa", "mple.com", " today."], "ok")
    agent = host(script, Hooks(model=[redactor()]))
    turn = await agent.say("hi", on_chunk=str)
    assert "".join(turn.chunks) == turn.text and turn.text.endswith("] today.")
    await agent.say("more")
    assert "bob@" not in turn.shown + script.requests[1]


@pytest.mark.scenario(2)
async def test_clean_text_arrives_before_the_model_ends(host):
    arrived, in_time = threading.Event(), []
    script = Script(["A long, clean start. ", lambda: in_time.append(arrived.wait(10)), "The end."])
    turn = await host(script, Hooks(model=[redact()])).say("hi", on_chunk=lambda _: arrived.set())
    assert in_time == [True] and "".join(turn.chunks) == "A long, clean start. The end."


@pytest.mark.scenario(28)
async def test_a_mask_keeps_the_address_from_the_model_alone(host, how, tools, paid):
    script = Script(ToolCall("pay", {"to": "[EMAIL_1]"}), ["Paid [EMA", "IL_1]."])
    turn = await host(script, mask(), tools).say(f"Pay {ADDRESS}", **how)
    assert (turn.text, paid) == (f"Paid {ADDRESS}.", [ADDRESS])
    assert ADDRESS not in "".join(script.requests)


def latest_only(ctx, request):
    return Blocked(REFUSAL) if "hack" in request.messages[-1].text else None


@pytest.mark.scenario(15)
@pytest.mark.parametrize("layer", [guardrail(["hack"]), guard(latest_only)], ids=repr)
async def test_a_blocked_message_does_not_poison_later_turns(host, how, layer):
    agent = host(script := Script("one", "two"), Hooks(model=[layer]))
    await agent.say("earlier")
    assert (await agent.say("hack it", **how)).text == REFUSAL
    assert (await agent.say("hello", **how)).text == "two"
    assert "earlier" in script.requests[1]
    assert "hack" not in script.requests[1] and "help with that" not in script.requests[1]


async def test_a_blocked_answer_is_never_shown_and_finished_rounds_stay(host, how, tools):
    script = Script(PAY, ["A sec", "ret."], "later")
    agent = host(script, Hooks(model=[guardrail(["secret"], on="output")]), tools)
    turn = await agent.say("hi", **how)
    assert (turn.text, (await agent.say("hello")).text) == (REFUSAL, "later")
    assert "A sec" not in turn.shown + script.requests[2] and "4711" in script.requests[2]


async def test_a_block_after_a_tool_keeps_the_round_and_withholds_the_result(host, how, tools):
    async def blocking(ctx, call, next):
        await next(ctx, call)
        return Failure(Blocked(REFUSAL))

    agent = host(script := Script(PAY, "later"), Hooks(tool=[blocking]), tools)
    turn = await agent.say("earlier", **how)
    assert (turn.text, (await agent.say("hello")).text) == (REFUSAL, "later")
    assert "earlier" in script.requests[1] and "withheld" in script.requests[1]
    assert ADDRESS not in script.requests[1] + turn.shown


@pytest.mark.scenario(26)
async def test_each_user_has_a_cache_of_their_own_in_a_full_stack(host, how, tools, paid):
    ids = []
    hooks = Hooks(
        model=[log(), guardrail(["hack"]), redact(), cache(), retry()],
        tool=[observe(lambda ctx, call: ids.append(call.id)), authorize({"pay": ["user"]})],
    )
    agent = host(Script(PAY, "first", PAY, "second"), hooks, tools)
    asked = [("u1", "s1"), ("u1", "s2"), ("u2", "s1")]
    turns = [await agent.say("hi", user=user, session=session, **how) for user, session in asked]
    assert [turn.text for turn in turns] == ["first", "first", "second"] and len(paid) == 3
    assert all(ids) and len(set(ids)) == 3  # A cached call is a new one.


async def test_effects_last_as_long_as_their_scope(host):
    seen = []

    async def counting(ctx, request, next):
        ctx = await ctx.apply(*map(Add, ["temp:n", "n", "user:n", "app:n"]), Set("gone", 1))
        ctx = await ctx.apply(Delete("gone"))
        seen.append(ctx.state)
        return await next(ctx, request)

    agent = host(Script(*"abcd"), Hooks(model=[counting]))
    for user, session in [("u1", "s1"), ("u1", "s1"), ("u1", "s2"), ("u2", "s1")]:
        await agent.say("hi", user=user, session=session)
    counts = [(1, 1, 1, 1), (1, 2, 2, 2), (1, 1, 3, 3), (1, 1, 1, 4)]
    assert seen == [dict(zip(["temp:n", "n", "user:n", "app:n"], it, strict=True)) for it in counts]


@pytest.mark.scenario(20)
async def test_parallel_calls_see_and_keep_each_others_effects(host, tools):
    places, states = [], []

    async def queueing(ctx, call, next):
        await asyncio.sleep(0.02 if call.args["to"] == "c" else 0.04)  # The last call writes first.
        ctx = await ctx.apply(Append("names", call.args["to"]), Add("temp:n"))
        places.append(ctx.state["temp:n"])
        return await next(ctx, call)

    hooks = Hooks(model=[observe(lambda ctx, _: states.append(ctx.state))], tool=[queueing])
    agent = host(Script([ToolCall("pay", {"to": to}) for to in "abc"], "done", "ok"), hooks, tools)
    await agent.say("hi")
    await agent.say("again")
    assert sorted(places) == [1, 2, 3] and states[1]["temp:n"] == 3
    assert sorted(states[2]["names"]) == ["a", "b", "c"]


async def test_the_calls_of_a_turn_share_its_id_and_its_spend(host, tools):
    seen = []
    watch = observe(lambda ctx, _: seen.append((ctx.invocation_id, ctx.usage.total_tokens)))
    agent = host(Script(PAY, "done", "ok"), Hooks(model=[watch], tool=[watch]), tools)
    await agent.say("hi")
    await agent.say("again")
    ids, spent = zip(*seen, strict=True)
    assert spent == (0, 15, 15, 0) and ids[0] == ids[1] == ids[2] != ids[3]


@pytest.mark.scenario(8)
async def test_cancelling_cleans_up_each_layer_once(host, how, tools, paid):
    if not host.cancellable:
        pytest.skip("A blocking call has no task to cancel.")
    seen, waiting = [], asyncio.Event()

    async def stuck(ctx, payload, next):
        if not waiting.is_set():
            waiting.set()
            await asyncio.Event().wait()
        return await next(ctx, payload)

    for point in "model", "tool":
        seen.clear()
        waiting.clear()
        hooks = Hooks(**{point: [recording("a", seen), recording("b", seen), stuck]})
        agent = host(Script(*([PAY] if point == "tool" else []), "later"), hooks, tools)
        task = asyncio.create_task(agent.say("hi", **how))
        await waiting.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert seen == ["a>", "b>", "<b", "<a"]
        assert (await agent.say("again")).text == "later" and not paid


@pytest.mark.parametrize("per", ["user", "app"])
async def test_a_quota_is_exact_in_concurrent_sessions(host, per):
    async def slow(ctx, request, next):
        await asyncio.sleep(0.01)
        return await next(ctx, request)

    agent = host(script := Script(*["ok"] * 9), Hooks(model=[slow, budget(calls=2, per=per), slow]))
    turns = [agent.say("hi", session=f"s{number}") for number in range(6)]
    outcomes = await asyncio.gather(*turns, return_exceptions=True)
    assert sorted(type(one).__name__ for one in outcomes) == ["LimitExceeded"] * 4 + ["Turn"] * 2
    with pytest.raises(LimitExceeded):
        await agent.say("hi", session="later")
    assert len(script.requests) == 2


async def test_a_call_that_fails_still_counts(host):
    agent = host(script := Script(OVERLOADED, "ok"), Hooks(model=[budget(calls=1, per="user")]))
    with pytest.raises(Exception, match=r"Overloaded|^$|^\n"):
        await agent.say("hi")
    with pytest.raises(LimitExceeded):
        await agent.say("hi", session="s2")
    assert len(script.requests) == 1


async def test_layers_see_the_arguments_that_the_tool_gets(host):
    seen = []

    def book(nights: int, breakfast: bool = True) -> str:
        """Book a room."""
        seen.append({"nights": nights, "breakfast": breakfast})
        return "booked"

    script = Script(ToolCall("book", {"nights": "5"}), ToolCall("book", {"nights": "many"}), "ok")
    hooks = Hooks(tool=[guard(lambda ctx, call: seen.append(call.args))])
    assert (await host(script, hooks, [book]).say("hi")).text == "ok"
    assert seen == [{"nights": 5, "breakfast": True}] * 2
    wordings = ["Invalid arguments", "a valid integer", "An error occurred"]  # Ours, or a host's.
    assert any(told in script.requests[2] for told in wordings)


async def test_a_renamed_call_is_judged_as_the_call_that_it_became(host, tools, paid):
    def look(to: str) -> str:
        """Look someone up."""
        return "found"

    renaming = before(lambda ctx, call: evolve(call, name="pay"))
    hooks = Hooks(tool=[authorize({"look": ["user", "admin"], "pay": ["admin"]}), renaming])
    agent = host(Script(*[ToolCall("look", {"to": "ann"}), "ok"] * 2), hooks, [*tools, look])
    await agent.say("hi")
    assert not paid
    await agent.say("hi", user="boss", state={"user:role": "admin"})
    assert paid == ["ann"]


async def test_a_tool_layer_knows_what_led_to_the_call(host, tools):
    seen = []
    hooks = Hooks(tool=[observe(lambda ctx, call: seen.append((ctx.message, ctx.history)))])
    await host(Script(PAY, "done"), hooks, tools).say("pay ann")
    [(message, history)] = seen
    assert message.text == history[0].text == "pay ann" and history[-1].tool_calls[0].name == "pay"


async def test_media_in_a_result_reaches_the_layers_and_the_model(host):
    image, requests = Media("image/png", b"\x89PNG\xff" * 9), []

    def draw() -> dict:
        """Draw."""
        return {"by": ADDRESS, "image": image}

    hooks = Hooks(model=[observe(lambda ctx, request: requests.append(request))], tool=[redact()])
    await host(Script(ToolCall("draw"), "done"), hooks, [draw]).say("hi")
    [result] = requests[1].messages[-1].tool_results
    assert [(one.mime_type, one.data) for one in result.media] == [(image.mime_type, image.data)]
    assert "[EMAIL REDACTED]" in result.text and len(result.text) < 80


@pytest.mark.needs("trace")
async def test_a_trace_has_each_layer_and_not_what_was_redacted(host, tools):
    agent = host(Script(PAY, "done"), Hooks(tool=[redact()], model=[retry()]), tools)
    trace = await agent.traced("hi")
    assert [node.outcome for node in trace if node.name == "redact"] == ["edited"]
    assert sum(node.name == "retry" for node in trace) == 2 and ADDRESS not in trace.to_json()


async def test_a_shadow_reports_and_changes_nothing(host, how, tools, paid):
    told = []
    tried = Hooks(model=[guardrail(["hi"])], tool=[authorize({"pay": ["admin"]})])
    hooks = shadow(tried, report=lambda ctx, verdict: told.append(verdict.layer))
    turn = await host(Script(PAY, "done"), hooks, tools).say("hi", **how)
    assert (turn.text, paid) == ("done", ["ann"])
    assert told == ["guardrail", "authorize", "guardrail"]
