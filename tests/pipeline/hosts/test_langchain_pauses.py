"""What is particular to pauses on LangChain, and threads that release 0.1.0 wrote."""

import pytest

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, interrupt
from pydantic import ValidationError

from middlewares import approval, authorize, budget
from pipeline import Hooks, LimitExceeded, Paused, Set, ToolCall
from pipeline.hosts.langchain import middleware
from pipeline.stores import MemoryStore
from pipeline.testing import clock
from tests.pipeline.hosts.on_langchain import MODES, ScriptedChat, agent_for, saying
from tests.pipeline.hosts.script import Script
from tests.released import langchain_threads as released

THREAD = {"configurable": {"thread_id": "t"}}
ASK = Hooks(tool=[approval(["pay"], reason="Sure?", expires=60)])
PAY = ToolCall("pay", {"to": "ann"})
YES = {"type": "approve"}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(paid):
    """Each is built anew, as in another process, on a saver that loads only LangGraph's types."""
    saver = InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))

    def pay(to: str) -> str:
        """Pay someone."""
        paid.append(interrupt("Which account?") if to == "unsure" else to)
        return "paid"

    def agent(*answers, hooks=ASK, outside=(), store=None):
        model, layers = (
            ScriptedChat(script=Script(*answers)),
            [*outside, middleware(hooks, store=store)],
        )
        return create_agent(model, [pay], middleware=layers, checkpointer=saver)

    return agent


def resume(agent, answer):
    return agent.invoke(Command(resume=answer), THREAD)


@pytest.mark.parametrize("answer", [YES, {"decisions": [YES]}])
def test_a_pause_has_the_form_of_langchains_own(agent, paid, answer):
    [asked] = agent(PAY).invoke(saying("hi"), THREAD)["__interrupt__"]
    assert asked.value == {
        "action_requests": [{"name": "pay", "args": {"to": "ann"}, "description": "Sure?"}],
        "review_configs": [
            {"action_name": "pay", "allowed_decisions": ["approve", "edit", "reject"]}
        ],
    }
    assert resume(agent("done"), answer)["messages"][-1].text == "done" and paid == ["ann"]


@pytest.mark.parametrize(
    "answer",
    [
        "yes",
        {"decisions": []},
        {"decisions": [YES, YES]},
        {"type": "approve", "args": {"to": "bea"}},
        {"type": "edit", "edited_action": {"name": "other", "args": {}}},
    ],
    ids=str,
)
@pytest.mark.parametrize("by_id", [False, True])
def test_a_bad_answer_leaves_the_call_waiting(agent, paid, answer, by_id):
    [asked] = agent(PAY).invoke(saying("hi"), THREAD)["__interrupt__"]
    with pytest.raises(ValidationError):
        resume(agent(), {asked.id: answer} if by_id else answer)
    assert not paid
    resume(agent("done"), {asked.id: YES} if by_id else YES)
    assert paid == ["ann"]


def test_a_late_approval_counts_as_a_rejection(agent, paid):
    with clock() as time:
        agent(PAY).invoke(saying("hi"), THREAD)
        time.advance(61)
        assert "expired" in resume(agent("sorry"), YES)["messages"][2].text and not paid


def test_other_interrupts_of_the_same_call_get_their_own_answers(agent, paid):
    review = [HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")]
    state = agent(ToolCall("pay", {"to": "unsure"}), outside=review).invoke(saying("hi"), THREAD)
    for sign, answer in ("tool_approval", YES), ("Sure?", YES), ("Which account?", "savings"):
        [asked] = state["__interrupt__"]
        assert sign in str(asked.value) and not paid
        state = resume(agent("done", outside=review), {asked.id: answer})
    assert (state["messages"][-1].text, paid) == ("done", ["savings"])


def test_a_quota_counts_calls_that_are_approved_one_at_a_time(agent, paid):
    hooks = ASK + Hooks(tool=[budget(calls=1, per="session")])
    calls = [PAY, ToolCall("pay", {"to": "bea"})]
    first, second = agent(calls, hooks=hooks).invoke(saying("hi"), THREAD)["__interrupt__"]
    resume(agent(hooks=hooks), {first.id: YES})
    with pytest.raises(LimitExceeded):
        resume(agent("done", hooks=hooks), {second.id: YES})
    assert len(paid) == 1


def test_a_call_that_interrupts_is_counted_once_in_a_store(agent, paid):
    options = {"hooks": Hooks(tool=[budget(calls=1, per="app")]), "store": MemoryStore()}
    agent(ToolCall("pay", {"to": "unsure"}), **options).invoke(saying("hi"), THREAD)
    resume(agent("done", **options), "savings")
    assert paid == ["savings"]


@pytest.mark.parametrize(("by", "expected"), [("ann", []), ("reviewer", ["ann"])])
def test_a_resume_sets_the_state_of_its_own_user_alone(agent, paid, by, expected):
    hooks = Hooks(tool=[authorize({"pay": ["admin"]})]) + ASK
    admin = {"user_id": "ann", "hook_state": {"user:role": "admin"}}
    agent(PAY, hooks=hooks).invoke(saying("hi"), THREAD, context=admin)
    guest = {"user_id": by, "hook_state": {"user:role": "guest"}}
    agent("done", hooks=hooks).invoke(Command(resume=YES), THREAD, context=guest)
    assert paid == expected


def test_with_no_checkpointer_a_pause_is_raised():
    def pay(to: str) -> str:
        """Pay someone."""
        raise AssertionError

    with pytest.raises(Paused, match="checkpointer"):
        agent_for(Script(PAY), ASK, [pay]).invoke(saying("hi"), THREAD)


def test_threads_of_the_first_release_go_on():
    seen = []
    agent = released.agent(["Hi, [EMAIL_1].", "Done."], *released.load(), seen)
    state = agent.invoke(saying("Again."), released.thread("over"))
    assert state["messages"][-1].text == "Hi, bob@example.com."
    state = agent.invoke(Command(resume="paid"), released.thread("waiting"))
    assert [message.text for message in state["messages"][2:]] == ["paid", "Done."]
    (later, request), (resumed, _) = seen
    assert "hack" not in repr(request)
    assert [later.state[key] for key in ("n", "user:n", "temp:n")] == [2, 3, 1]
    assert [resumed.state[key] for key in ("n", "user:n", "temp:n")] == [2, 4, 2]
    assert resumed.usage.total_tokens == 4


def test_no_stream_shows_what_a_pause_keeps(agent):
    async def noting(ctx, call, next):
        return await next(await ctx.apply(Set("private:note", "walrus")), call)

    made = agent(PAY, "done", hooks=Hooks(tool=[noting]) + ASK)
    inputs = saying("hi"), Command(resume=YES)
    shown = repr([list(made.stream(given, THREAD, stream_mode=MODES)) for given in inputs])
    assert "done" in shown and "walrus" not in shown
