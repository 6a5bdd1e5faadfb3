"""A pause inside an `AgentTool`. Each message goes to a new runner, with a new agent."""

import asyncio
from contextvars import Context

import pytest

pytest.importorskip("google.adk")

from google.adk.agents import BaseAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import ResumabilityConfig
from google.adk.plugins import BasePlugin
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import AgentTool, FunctionTool
from pydantic import BaseModel

from middlewares import approval, authorize, budget, redact
from pipeline import Approve, Conflict, Edit, Hooks, InvalidInput, Paused, Reject, ToolCall, when
from pipeline.hosts.adk import wrap
from tests.helpers import ADDRESS
from tests.pipeline.hosts.on_adk import Running, agent_for
from tests.pipeline.hosts.script import OVERLOADED, Overloaded, Script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

ASK, LOOK = Hooks(tool=[approval(["pay"], reason="Finance must agree.")]), ToolCall("look")


def paying(amount):
    return ToolCall("pay", {"amount": amount})


def calling(name):
    return ToolCall(name, {"request": f"go-{name}"})


class Office:
    """A script has no answer to spare, so a model call that is repeated fails."""

    def __init__(self, app):
        self.app, self.hooks, self.sessions = app, ASK, InMemorySessionService()
        self.ran, self.scripts = [], {}

    def agent(self, name, *answers, using=(), **options):
        def pay(amount: int) -> str:
            """Pay."""
            self.ran.append(amount)
            return f"receipt-{amount}"

        def look(tool_context) -> str:
            """Look."""
            self.ran.append("look")
            tool_context.state["looks"] = tool_context.state.get("looks", 0) + 1
            return f"balance of {ADDRESS}"

        self.scripts[name] = Script(*answers)
        tools = [
            pay,
            look,
            *(AgentTool(one) if isinstance(one, BaseAgent) else one for one in using),
        ]
        return agent_for(self.scripts[name], name, tools=tools, **options)

    def worker(self):
        return Running(wrap(self.root, self.hooks), self.sessions, **self.app)

    async def start(self, root, **options):
        self.root = root
        return await self.worker().say("hi", **options)

    async def delegate(self, inner, **options):
        return await self.start(
            self.agent("a", calling(inner.name), "done", using=[inner]), **options
        )

    async def approve(self, *waiting, **options):
        assert waiting
        return await self.worker().resume({one.id: Approve() for one in waiting}, **options)

    def told(self, name):
        assert not self.scripts[name].answers
        return self.scripts[name].requests[-1]


@pytest.fixture(params=[False, True], ids=["plain", "resumable"])
def office(request):
    return Office({"resumability_config": ResumabilityConfig(is_resumable=request.param)})


@pytest.mark.parametrize("depth", [1, 3])
async def test_each_parallel_call_is_decided_and_no_work_is_repeated(office, depth, how, tmp_path):
    office.sessions = SqliteSessionService(str(tmp_path / "adk.db"))
    inner = office.agent("b", LOOK, [paying(1), paying(2), LOOK, paying(3)], "inner-done")
    for name in "cd"[: depth - 1]:
        inner = office.agent(name, calling(inner.name), "inner-done", using=[inner])
    root = office.agent("a", [calling(inner.name), paying(4)], "done", "bye", using=[inner])
    pending = (await office.start(root, **how)).pending
    assert {(one.name, one.reason) for one in pending} == {("pay", "Finance must agree.")}
    ids = {one.args["amount"]: one.id for one in pending}
    assert (sorted(ids), office.ran) == ([1, 2, 3, 4], ["look", "look"])
    decisions = {ids[1]: Approve(), ids[2]: Reject("Too much."), ids[3]: Edit({"amount": 30})}
    decisions[ids[4]] = Approve()
    turn = await office.worker().resume(decisions, **how)
    assert (turn.text, turn.pending, sorted(office.ran[2:])) == ("done", [], [1, 4, 30])
    assert all(
        said in office.told("b") for said in ["go-b", "receipt-1", "Too much.", "receipt-30"]
    )
    await office.worker().resume(decisions)  # A client's retry.
    assert (await office.worker().say("thanks")).text == "bye" and len(office.ran) == 5
    assert "inner-done" in office.told("a") and "confirm" not in office.told("a")
    assert (await office.worker().session()).state == {"looks": 2}


@pytest.mark.parametrize("order", [1, -1])
async def test_answers_may_come_one_at_a_time(office, order):
    inner = office.agent("c", [paying(1), paying(2)], "c-done")
    middle = office.agent("b", [calling("c"), paying(3)], "b-done", using=[inner])
    root = office.agent("a", [calling("b"), paying(4)], "done", using=[middle])
    for waiting in (await office.start(root)).pending[::order]:
        turn = await office.approve(waiting)
        assert office.ran[-1] == waiting.args["amount"] and not turn.pending
    assert (turn.text, sorted(office.ran)) == ("done", [1, 2, 3, 4])
    assert "receipt-2" in office.told("c") and "b-done" in office.told("a")


async def test_two_calls_of_one_tool_wait_apart(office):
    inner = office.agent("b", paying(1), paying(2), "first", "second")
    root = office.agent("a", [calling("b"), calling("b")], "done", using=[inner])
    for waiting in (await office.start(root)).pending:
        turn = await office.approve(waiting)
    assert (turn.text, sorted(office.ran)) == ("done", [1, 2])
    assert "first" in office.told("a") and "second" in office.told("a")


async def test_each_question_in_a_row_is_asked_once_and_each_call_is_counted_once(office):
    def sign() -> str:
        """Sign."""
        office.ran.append("sign")

    legal = approval(["pay", "b"], reason="Legal must agree.")
    office.hooks = Hooks(tool=[budget(calls=3)]) + ASK + Hooks(tool=[legal])
    own = FunctionTool(sign, require_confirmation=True)
    turn = await office.delegate(office.agent("b", paying(1), ToolCall("sign"), "ok", using=[own]))
    asked = []
    while turn.pending:
        asked += [(one.name, one.reason.split()[0]) for one in turn.pending]
        turn = await office.approve(*turn.pending)
    assert asked == [("b", "Legal"), ("pay", "Finance"), ("pay", "Legal"), ("sign", "Please")]
    assert (turn.text, office.ran) == ("done", [1, "sign"])


def sequence(office):
    steps = [("x", LOOK, "x-done"), ("y", [paying(1), paying(2)], "y-done"), ("z", "last")]
    return SequentialAgent(name="b", sub_agents=[office.agent(*step) for step in steps])


def loop(office):
    steps = [("x", LOOK, "one", paying(1), "two"), ("y", "one", paying(2), "last")]
    return LoopAgent(name="b", max_iterations=2, sub_agents=[office.agent(*step) for step in steps])


def parallel(office):
    steps = [("w", LOOK, "w-done"), ("x", paying(1), "x-done"), ("y", paying(2), "y-done")]
    both = ParallelAgent(name="both", sub_agents=[office.agent(*step) for step in steps])
    return SequentialAgent(name="b", sub_agents=[both, office.agent("z", "last")])


def transfer(office):
    child = office.agent("x", [paying(1), paying(2)], "last")
    leaving = ToolCall("transfer_to_agent", {"agent_name": "x"})
    return office.agent("b", LOOK, leaving, sub_agents=[child])


def transfer_to_a_workflow(office):
    leaving = ToolCall("transfer_to_agent", {"agent_name": "b"})
    return office.agent("front", leaving, sub_agents=[sequence(office)])


def single_turn(office):
    child = office.agent("x", [paying(1), paying(2)], "x-done", mode="single_turn")
    return office.agent("b", LOOK, calling("x"), "last", sub_agents=[child])


SHAPES = [sequence, loop, parallel, transfer, transfer_to_a_workflow, single_turn]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_tools_agent_may_have_agents_of_its_own(office, shape, together):
    waiting = (await office.delegate(shape(office))).pending
    while waiting:
        now, later = (waiting, []) if together else (waiting[:1], waiting[1:])
        turn = await office.approve(*now)
        waiting = later + turn.pending
    assert (turn.text, office.ran[0], sorted(office.ran[1:])) == ("done", "look", [1, 2])
    assert "last" in office.told("a") and all(map(office.told, office.scripts))


@pytest.mark.parametrize("office", [True], indirect=True)
@pytest.mark.parametrize("nested", [True, False])
async def test_a_workflow_goes_on_only_when_all_is_decided(office, nested):
    first = office.agent("b", [paying(1), paying(2)], "paid")
    if nested:
        first = office.agent("a", calling("b"), "paid", using=[first])
    root = SequentialAgent(name="steps", sub_agents=[first, office.agent("z", "last")])
    one, other = (await office.start(root)).pending
    await office.approve(one)
    assert not office.scripts["z"].requests
    assert (await office.approve(other)).text == "last" and office.ran == [1, 2]
    assert "paid" in office.told("z")


async def test_schemas_plugins_and_a_subclass_of_the_tool_hold(office):
    class Order(BaseModel):
        item: str

    class Stamping(AgentTool):
        async def run_async(self, *, args, tool_context):
            return {"stamped": await super().run_async(args=args, tool_context=tool_context)}

    class Counting(BasePlugin):
        async def after_model_callback(self, *, callback_context, llm_response):
            asked.append(callback_context.agent_name)

    asked, office.app["plugins"] = [], [Counting("counting")]
    schemas = {"input_schema": Order, "output_schema": Order, "output_key": "order"}
    inner = office.agent("b", paying(1), '{"item": "tea"}', **schemas)
    root = office.agent("a", ToolCall("b", {"item": "pot"}), "done", using=[Stamping(inner)])
    await office.approve(*(await office.start(root)).pending)
    assert "{'stamped': {'item': 'tea'}}" in office.told("a") and "pot" in office.told("b")
    assert (await office.worker().session()).state == {"order": {"item": "tea"}}
    assert asked == ["a", "b", "b", "a"]


@pytest.mark.parametrize("only_outside", [True, False])
async def test_what_a_layer_removes_is_not_stored(office, only_outside):
    outside = Hooks(tool=[when(lambda ctx, call: call.name == "b", redact())])
    office.hooks = (outside if only_outside else Hooks(model=[redact()], tool=[redact()])) + ASK
    turn = await office.delegate(office.agent("b", LOOK, [f"For {ADDRESS}.", paying(1)], "paid"))
    assert (await office.approve(*turn.pending)).text == "done" and office.ran == ["look", 1]
    assert ADDRESS not in (await office.worker().session()).model_dump_json() + turn.shown


async def test_a_finished_call_is_stored_redacted_and_one_that_waits_runs_as_it_was(office):
    def mail(to: str) -> str:
        """Mail."""
        office.ran.append(to)
        return "sent"

    outside = when(lambda ctx, call: call.name == "b", redact())
    office.hooks = Hooks(
        tool=[outside, when(lambda ctx, call: call.args.get("to") != ADDRESS, approval(["mail"]))]
    )
    calls = [ToolCall("mail", {"to": to}) for to in (ADDRESS, "eve@example.org")]
    turn = await office.delegate(office.agent("b", *calls, "ok", using=[mail]))
    assert ADDRESS not in turn.shown
    await office.approve(*turn.pending)
    assert office.ran == [ADDRESS, "eve@example.org"]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("second", [0, 1], ids=["the same", "another"])
async def test_an_answer_is_refused_while_one_is_being_acted_on(office, nested, second):
    async def holding(ctx, call, next):
        if call.name == "pay" and not office.ran:
            with pytest.raises(Conflict, match="nothing was run"):
                # A task of another request has none of this call's context.
                await asyncio.create_task(office.approve(waiting[second]), context=Context())
        return await next(ctx, call)

    office.hooks = ASK + Hooks(tool=[holding])
    agent = office.agent("b", [paying(1), paying(2)], "done")
    waiting = (await (office.delegate if nested else office.start)(agent)).pending
    await office.approve(waiting[0])
    assert office.ran == [1]
    assert (await office.approve(waiting[1])).text == "done" and office.ran == [1, 2]


async def test_an_answer_that_was_overtaken_runs_nothing(office):
    class Slow(BasePlugin):
        async def before_agent_callback(self, **_):
            office.app["plugins"] = []
            await asyncio.create_task(office.approve(*turn.pending), context=Context())

    turn = await office.delegate(office.agent("b", paying(1), "paid"))
    office.app["plugins"] = [Slow("slow")]
    with pytest.raises(Conflict):
        await office.approve(*turn.pending)
    assert office.ran == [1]


async def test_after_an_error_the_same_answer_goes_on_from_there(office):
    turn = await office.delegate(office.agent("b", paying(1), OVERLOADED, "paid"))
    with pytest.raises(Overloaded):
        await office.approve(*turn.pending)
    assert (await office.approve(*turn.pending)).text == "done" and office.ran == [1]
    assert "paid" in office.told("a")


async def test_a_payload_that_is_not_understood_runs_nothing(office):
    one, other = (await office.delegate(office.agent("b", [paying(1), paying(2)], "ok"))).pending
    with pytest.raises(InvalidInput, match="still waits"):
        await office.worker().resume(
            {one.id: Approve(), other.id: {"confirmed": True, "payload": 5}}
        )
    assert not office.ran
    await office.approve(one)
    assert (await office.approve(other)).text == "done" and office.ran == [1, 2]


async def test_a_call_that_is_denied_while_it_waits_never_goes_on(office):
    office.hooks = Hooks(tool=[authorize({"*": ["admin"]})]) + ASK
    inner = office.agent("b", [paying(1), paying(2)])
    one, other = (await office.delegate(inner, state={"user:role": "admin"})).pending
    office.scripts["a"].answers.append("done")
    await office.approve(one, state={"user:role": "guest"})
    await office.approve(other, state={"user:role": "admin"})
    assert not office.ran and len(office.scripts["b"].requests) == 1


async def test_a_new_message_leaves_the_call_unmade(office):
    await office.delegate(office.agent("b", paying(1)))
    assert (await office.worker().say("never mind")).text == "done" and not office.ran


async def test_under_an_agent_of_your_own_it_fails_with_the_cure(office):
    class Own(BaseAgent):
        async def _run_async_impl(self, ctx):
            async for event in self.sub_agents[0].run_async(ctx):
                yield event

    with pytest.raises(Paused, match="your own code"):
        await office.delegate(Own(name="b", sub_agents=[office.agent("x", paying(1))]))
    assert not office.ran
