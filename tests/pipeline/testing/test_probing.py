import pytest
from returns.result import Failure, Success

from pipeline import (
    Add,
    AgentCall,
    Approve,
    Crashed,
    Denied,
    Handoff,
    Hooks,
    Message,
    ModelError,
    ModelResponse,
    Paused,
    Reply,
    Set,
    ToolCall,
    ToolResult,
    streaming,
)
from pipeline.stores import MemoryStore, SQLStore
from pipeline.testing import Scripted, context, probe
from tests.helpers import ADDRESS, REQUEST, naive_redactor, passing

CALL = ToolCall("search", {"q": "x"}, "c1")
HANDOFF = Handoff("a", "b")


async def counting(ctx, payload, next):
    return await next(await ctx.apply(Add("user:calls")), payload)


@pytest.mark.parametrize(
    ("payload", "value"),
    [
        (REQUEST, ModelResponse("ok")),
        (CALL, ToolResult("ok")),
        (Message.user("hi"), Reply("ok")),
        (AgentCall(Scripted(), Message.user("hi")), Reply("ok")),
        (HANDOFF, HANDOFF),
    ],
)
def test_the_default_answer_fits_the_hook_point(payload, value):
    seen = probe(passing, payload)
    assert (seen.result, seen.reached) == (Success(value), [payload])


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ([1, 2], Success(ToolResult([1, 2]))),
        (ToolResult(1, final=True), Success(ToolResult(1, final=True))),
        (Denied("No."), Failure(Denied("No."))),
        (Failure(Denied("No.")), Failure(Denied("No."))),
        (lambda ctx, call: [call.id, call.name], Success(ToolResult(["c1", "search"]))),
    ],
)
def test_each_kind_of_answer(answer, result):
    assert probe(passing, CALL, answer).result == result


def test_answers_come_in_turn_and_the_last_repeats():
    def thrice(ctx, call, next):
        return Success(ToolResult([next(ctx, call).unwrap().value for _ in range(3)]))

    assert probe(thrice, CALL, "a", "b").result.unwrap().value == ["a", "b", "b"]


def test_chunks_are_what_a_caller_would_get():
    pieces = [ADDRESS[:7], ADDRESS[7:]]
    assert probe(streaming(passing), REQUEST, pieces).chunks == pieces
    assert probe(naive_redactor(), REQUEST, pieces).chunks == ["[X]"]
    assert probe(streaming(passing), REQUEST, pieces, stream=False).chunks == []
    assert probe(streaming(passing), REQUEST, ["A", ModelError()]).chunks == ["A"]


def test_effects_are_the_layers_own():
    seen = probe(counting, CALL, state={"user:calls": 4})
    assert (seen.effects, seen.state) == ([Add("user:calls")], {"user:calls": 5})


def test_a_crash_is_a_result():
    crash = probe(lambda ctx, call, next: call.args["missing"], CALL).result.failure()
    assert isinstance(crash, Crashed)
    assert isinstance(crash.cause, KeyError)


def test_a_context_carries_state_from_probe_to_probe():
    ctx = context()
    assert [probe(counting, CALL, ctx=ctx).state["user:calls"] for _ in range(2)] == [1, 2]


def test_a_decision_is_about_the_probed_call():
    def decided(ctx, call):
        return [ctx.resumed, ctx.decision == Approve(), ctx.decided_call == call]

    seen = probe(passing, CALL, decided, ctx=context(decision=Approve()))
    assert seen.result.unwrap().value == [True, True, True]


def test_of_hooks_the_payloads_own_stack_runs():
    hooks = Hooks(model=[passing], tool=[counting])
    assert probe(hooks, CALL).effects == [Add("user:calls")]
    assert probe(hooks, REQUEST).effects == []
    with pytest.raises(TypeError, match="ModelRequest"):
        probe(hooks, "hi")


@pytest.mark.parametrize("payload", [CALL, REQUEST])
def test_an_answer_that_is_an_ordinary_exception_is_raised(payload):
    assert probe(passing, payload, error := KeyError("k")).result.failure().cause is error


def test_a_context_takes_a_tool_as_an_agent_does_and_no_database(tmp_path):
    def refund(booking: str):
        """Refund it."""

    assert context(tool=refund).tool.description == "Refund it."
    with pytest.raises(TypeError, match="MemoryStore"):
        context(store=SQLStore(f"sqlite:///{tmp_path}/a.db"))


async def test_probe_works_inside_an_event_loop():
    assert probe(passing, CALL).reached == [CALL]


async def test_contexts_share_a_store_as_runs_do():
    store = MemoryStore()
    await context(store=store).apply(Set("app:a", 1), Set("user:b", 2), Set("c", 3))
    assert context(store=store, session_id="other").state == {"app:a": 1, "user:b": 2}
    assert context(store=store, user_id="other").state == {"app:a": 1}
    assert context(store=store, app="other").state == context().state == {}


async def test_a_context_has_working_services():
    ctx = context({"n": 1}, deps=(deps := object()), credentials={"crm": "token"})
    assert (ctx.state, ctx.deps, await ctx.credential("crm")) == ({"n": 1}, deps, "token")
    await ctx.save_artifact("a.txt", "text")
    assert (await ctx.load_artifact("a.txt")).data == "text"
    with pytest.raises(Paused):
        await ctx.credential("bank")
