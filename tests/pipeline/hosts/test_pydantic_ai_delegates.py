"""A pause inside an agent that a tool or an output function of Pydantic AI's runs."""

import asyncio
import itertools
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from pydantic import BaseModel

pytest.importorskip("pydantic_ai")

from pydantic_ai import (
    Agent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    TextOutput,
    Tool,
    ToolApproved,
    ToolDenied,
    ToolReturn,
    UserError,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import HandleDeferredToolCalls, ProcessHistory
from pydantic_ai.models.test import TestModel

from middlewares import approval, budget, check_args, redact
from pipeline import Hooks, InvalidInput, ToolCall, when
from pipeline.hosts.pydantic_ai import wrap
from pipeline.stores import MemoryStore
from pipeline.testing import clock
from tests.helpers import ADDRESS
from tests.pipeline.hosts.on_pydantic_ai import agent_for
from tests.pipeline.hosts.script import OVERLOADED, Overloaded, Script

pytestmark = pytest.mark.filterwarnings(
    "error::pydantic_ai.exceptions.MessageHistoryMutatedWarning"
)

ASK = Hooks(tool=[approval(["pay"], reason="Money.")])
LOOK, ANN, BOB = ToolCall("look"), ToolCall("pay", {"to": "ann"}), ToolCall("pay", {"to": "bob"})
QUESTION = ToolCall("ask", {"question": "Pay up."})
FINAL = ToolCall("final_result", {"question": "Pay up."})
EDIT = ToolApproved(override_args={"to": "bea"})


class Contact(BaseModel):
    email: str


class Bank:
    """Its agents fail if they are asked more than their scripts hold."""

    def __init__(self, store=None):
        self.did, self.store, self.history = [], store, "[]"

    def pay(self, to: str) -> str:
        self.did.append(to)
        return f"paid {to}"

    def look(self) -> str:
        self.did.append("look")
        return "found"

    def clerk(self, *answers, **options):
        options = {"name": "clerk", "output_type": str, "tools": [self.pay, self.look], **options}
        return agent_for(Script(*answers), **options)

    async def run(self, agent, hooks=ASK, prompt="hi", **options):
        """Each run has a new wrapper, and only the new messages of the runs before it, as JSON."""
        history = ai.ModelMessagesTypeAdapter.validate_json(self.history)
        wrapped = wrap(agent, hooks, store=self.store)
        self.result = await wrapped.run(prompt, message_history=history, **options)
        self.history = ai.ModelMessagesTypeAdapter.dump_json(history + self.result.new_messages())
        return self.result.output

    async def resume(self, agent, *answers, hooks=ASK):
        ids = [call.tool_call_id for call in self.result.output.approvals]
        results = DeferredToolResults(approvals=dict(zip(ids, answers, strict=True)))
        return await self.run(agent, hooks, None, deferred_tool_results=results)


@pytest.fixture
def bank():
    return Bank()


def asking(inner):
    async def ask(ctx: RunContext, question: str) -> str:
        assert question == "Edited." or not ctx.tool_call_approved  # Nobody approved this call.
        return (await inner.run(question, usage=ctx.usage)).output

    return ask


def boss(ask, **options):
    return agent_for(Script(QUESTION, "done"), tools=[Tool(ask, name="ask")], **options)


def shown(asked):
    return [(call.tool_name, call.args) for call in asked.approvals]


def told(agent):
    return agent.model.script.requests[-1]


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("depth", [1, 3])
async def test_parallel_calls_are_approved_rejected_and_edited_at_any_depth(depth, store):
    bank = Bank(MemoryStore() if store else None)
    eve = ToolCall("pay", {"to": "eve"})
    agent = clerk = bank.clerk(LOOK, [ANN, LOOK, BOB, eve], "paid")
    for level in range(depth):
        agent = boss(asking(agent), **({"output_type": str} if level < depth - 1 else {}))
    hooks = Hooks(model=[budget(calls=3 + 2 * depth)], tool=[budget(calls=5 + depth)]) + ASK
    asked = await bank.run(agent, hooks)
    assert shown(asked) == [("pay", {"to": name}) for name in ["ann", "bob", "eve"]]
    assert [one["reason"] for one in asked.metadata.values()] == ["Money."] * 3
    assert await bank.resume(agent, True, EDIT, ToolDenied("Not her."), hooks=hooks) == "done"
    assert sorted(bank.did) == ["ann", "bea", "look", "look"]
    assert "Not her." in told(clerk) and "paid bea" in told(clerk)
    assert b"found" not in bank.result.all_messages_json()


async def test_a_delegate_pauses_again_and_an_old_answer_fits_no_new_question():
    bank = Bank(MemoryStore())
    agent = boss(asking(bank.clerk(ANN, BOB, "paid", output_type=[str, DeferredToolRequests])))
    first = await bank.run(agent)
    assert shown(await bank.resume(agent, True)) == [("pay", {"to": "bob"})]
    with pytest.raises(UserError, match="no answer"):
        await bank.run(agent, prompt=None, deferred_tool_results=first.build_results(approve_all=1))
    assert await bank.resume(agent, True) == "done" and bank.did == ["ann", "bob"]


async def test_two_layers_each_ask_and_the_others_judge_an_edit(bank):
    hooks = ASK + Hooks(tool=[approval(["pay"]), check_args("pay", allow={"to": ["ann", "bea"]})])
    agent = boss(asking(bank.clerk(ANN, BOB, "paid")))
    await bank.run(agent, hooks)
    assert shown(await bank.resume(agent, EDIT, hooks=hooks)) == [("pay", {"to": "bea"})]
    for _ in range(2):
        await bank.resume(agent, True, hooks=hooks)
    assert await bank.resume(agent, True, hooks=hooks) == "done" and bank.did == ["bea"]


async def test_the_callers_own_calls_wait_beside_its_delegates(bank):
    tools = [asking(bank.clerk(ANN, "paid")), bank.pay, bank.look]
    agent = agent_for(Script([QUESTION, LOOK, BOB], "done"), tools=tools)
    assert [name for name, _ in shown(await bank.run(agent))] == ["pay", "pay"]
    assert await bank.resume(agent, True, False) == "done" and bank.did == ["look", "ann"]


async def test_an_edit_of_the_callers_call_outlasts_its_delegates_pause(bank):
    for hooks, own in (ASK + Hooks(tool=[approval(["ask"])]), False), (Hooks(), True):
        clerk = bank.clerk(ANN, "paid")
        tool = Tool(asking(wrap(clerk, ASK)), requires_approval=own)
        agent = agent_for(Script(QUESTION, "done"), tools=[tool])
        await bank.run(agent, hooks)
        await bank.resume(agent, ToolApproved(override_args={"question": "Edited."}), hooks=hooks)
        assert await bank.resume(agent, True, hooks=hooks) == "done" and "Edited." in told(clerk)


async def test_a_wrapped_delegate_pauses_a_caller_that_has_no_tool_layers(bank):
    agent = boss(asking(wrap(bank.clerk(ANN, "paid"), ASK)))
    await bank.run(agent, Hooks())
    assert await bank.resume(agent, True, hooks=Hooks()) == "done" and bank.did == ["ann"]


@pytest.mark.parametrize("by_function", [False, True])
async def test_a_delegate_that_had_finished_gives_its_output_and_messages_again(bank, by_function):
    def contact(email: str) -> Contact:
        bank.did.append("contact")
        return Contact(email=email)

    answer, seen = ToolCall("final_result", {"email": "ann"}), []
    finder = bank.clerk(LOOK, answer, output_type=contact if by_function else Contact)
    clerk = bank.clerk(ANN, "paid")

    async def ask(question: str) -> str:
        found = await finder.run(question)
        seen.append((found.output, len(found.new_messages())))
        paid = await clerk.run(found.output.email, message_history=found.all_messages())
        seen.append([message.kind for message in paid.new_messages()])
        return paid.output

    await bank.run(agent := boss(ask))
    assert await bank.resume(agent, True) == "done"
    assert seen == [(Contact(email="ann"), 5)] * 2 + [["request", "response"] * 2]
    assert bank.did == ["look", *["contact"] * by_function, "ann"] and "found" in told(clerk)


async def test_an_output_that_cannot_be_kept_is_refused(bank):
    maker = bank.clerk("x", output_type=TextOutput(opaque))
    clerk = bank.clerk(ANN)

    async def ask(question: str) -> str:
        await maker.run(question)
        return (await clerk.run(question)).output

    with pytest.raises(UserError, match="cannot be kept as JSON"):
        await bank.run(boss(ask))
    assert not bank.did


def opaque(text: str):
    return object()


@pytest.mark.parametrize("how", ["gather", "group", "threads", "in turn"])
async def test_delegates_that_run_side_by_side_keep_their_work(bank, how):
    async def slow() -> str:
        await asyncio.sleep(0.05)
        return bank.look()

    clerks = [
        bank.clerk(ANN, "a"),
        bank.clerk(ToolCall("slow"), "b", tools=[slow]),
        bank.clerk(ToolCall("slow"), BOB, "c", tools=[slow, bank.pay]),
    ]
    lock = asyncio.Lock()

    async def one(number):
        if how == "threads":
            return await asyncio.to_thread(asyncio.run, clerks[number].run(f"Job {number}"))
        async with lock if how == "in turn" else asyncio.Lock():
            return await clerks[number].run(f"Job {number}")

    async def ask(question: str) -> str:
        if how == "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one(number)) for number in range(3)]
        results = await asyncio.gather(*(tasks if how == "group" else map(one, range(3))))
        return "".join(result.output for result in results)

    asked = await bank.run(agent := boss(ask))
    assert how not in ("gather", "group") or len(asked.approvals) == 2
    while asked != "done":
        asked = await bank.resume(agent, *[True] * len(asked.approvals))
    assert sorted(bank.did) == ["ann", "bob", "look", "look"] and "abc" in told(agent)


async def test_a_tool_cannot_swallow_the_pause(bank):
    clerk = bank.clerk(ANN, "paid")

    async def ask(question: str) -> str:
        with suppress(Exception):
            return (await clerk.run(question)).output
        return "sorry"

    assert shown(await bank.run(agent := boss(ask))) == [("pay", {"to": "ann"})]
    assert await bank.resume(agent, True) == "done" and "paid" in told(agent)


async def test_a_delegate_that_had_failed_repeats_no_finished_call(bank):
    first, second = bank.clerk(LOOK, OVERLOADED, OVERLOADED), bank.clerk(ANN, "paid", name="second")

    async def ask(question: str) -> str:
        with suppress(Overloaded):
            return (await first.run(question)).output
        return (await second.run(question)).output

    await bank.run(agent := boss(ask))
    assert await bank.resume(agent, True) == "done" and bank.did == ["look", "ann"]


async def test_a_tool_that_now_asks_something_else_is_refused(bank):
    clerk, numbers = bank.clerk(ANN, "paid"), itertools.count()

    async def ask(question: str) -> str:
        return (await clerk.run(f"Row {next(numbers)}")).output

    await bank.run(agent := boss(ask))
    with pytest.raises(InvalidInput, match="another prompt"):
        await bank.resume(agent, True)
    assert not bank.did


@pytest.mark.parametrize("how", ["run_stream", "run_stream_events", "iter"])
async def test_a_delegate_that_streams(bank, how):
    finder, clerk = bank.clerk("ann"), bank.clerk(ANN, "paid", name="second")

    async def output(agent, prompt):
        async with getattr(agent, how)(prompt) as run:
            if how == "run_stream":
                return await run.get_output()
            last = [item async for item in run][-1]
            return (run if how == "iter" else last).result.output

    async def ask(question: str) -> str:
        return await output(clerk, await output(finder, question))

    await bank.run(agent := boss(ask))
    assert await bank.resume(agent, True) == "done" and "paid" in told(agent)


async def test_a_delegates_own_deferrals_are_asked_with_the_layers(bank):
    def later() -> str:
        bank.did.append("later")
        raise CallDeferred({"job": 1})

    tools = [bank.pay, later, Tool(bank.look, requires_approval=True)]
    clerk = bank.clerk([ANN, ToolCall("later"), LOOK], "paid", tools=tools)
    asked = await bank.run(agent := boss(asking(clerk)))
    [call] = asked.calls
    assert len(asked.approvals) == 2 and asked.metadata[call.tool_call_id] == {"job": 1}
    results = asked.build_results(approve_all=True, calls={call.tool_call_id: "Result."})
    assert await bank.run(agent, prompt=None, deferred_tool_results=results) == "done"
    assert sorted(bank.did) == ["ann", "later", "look"] and "Result." in told(clerk)


async def test_the_callers_handler_answers_with_no_pause(bank):
    def deciding(ctx, asked):
        bank.did.append(shown(asked)[0][0])
        return asked.build_results(approve_all=True)

    middle = boss(asking(bank.clerk(ANN, "paid")), output_type=str)
    agent = boss(asking(middle), output_type=str, capabilities=[HandleDeferredToolCalls(deciding)])
    assert await bank.run(agent) == "done" and bank.did == ["pay", "ann"]


async def test_a_caller_that_cannot_wait_says_so(bank):
    inner = asking(bank.clerk(ANN, ANN))
    for agent in boss(inner, output_type=str), agent_for(Script(FINAL), output_type=inner):
        with pytest.raises(UserError, match="DeferredToolRequests"):
            await bank.run(agent)
    assert not bank.did


async def test_an_answer_under_the_tools_own_id_approves_nothing_inside_it(bank):
    await bank.run(agent := boss(asking(bank.clerk(ANN))))
    id = bank.result.response.tool_calls[0].tool_call_id
    for answer, expected in (True, DeferredToolRequests), (False, str):
        results = DeferredToolResults(approvals={id: answer})
        output = await bank.run(agent, prompt=None, deferred_tool_results=results)
        assert isinstance(output, expected) and not bank.did


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("hands_over", [False, True])
async def test_the_callers_history_is_handed_on(bank, hands_over, nested):
    clerk = bank.clerk(ANN, BOB, "paid")

    async def ask(ctx: RunContext, question: str) -> str:
        return (await clerk.run(question, message_history=ctx.messages[:-1])).output

    script = Script([LOOK, FINAL if hands_over else QUESTION], "paid")
    kinds = [ask if hands_over else str, DeferredToolRequests]
    front = agent_for(script, tools=[bank.look, ask], output_type=kinds)
    await bank.run(agent := boss(asking(front)) if nested else front)
    await bank.resume(agent, True)
    assert await bank.resume(agent, True) == ("done" if nested else "paid")
    assert bank.did == ["look", "ann", "bob"] and (hands_over or "found" in told(front))
    assert nested or b"found" in bank.result.all_messages_json()


async def test_a_pause_that_is_over_does_not_come_back(bank):
    tools = [asking(bank.clerk(ANN, "paid")), Tool(bank.look, requires_approval=True)]
    await bank.run(agent := agent_for(Script(QUESTION, LOOK, "done"), tools=tools))
    await bank.resume(agent, True)
    assert await bank.resume(agent, True) == "done" and bank.did == ["ann", "look"]


async def test_a_question_that_has_lapsed_is_declined(bank):
    hooks = Hooks(tool=[approval(["pay"], expires=5)])
    clerk = bank.clerk(ANN, "sorry")
    with clock() as time:
        await bank.run(agent := boss(asking(clerk)), hooks)
        time.advance(10)
        await bank.resume(agent, True, hooks=hooks)
    assert not bank.did and "expired" in told(clerk)


async def test_runs_that_are_alike_wait_apart(bank):
    clerk = Agent(TestModel(), tools=[bank.pay], max_concurrency=1)  # Its calls all have one id.

    async def ask(question: str) -> list[str]:
        return [result.output for result in await asyncio.gather(*map(clerk.run, "xxy"))]

    await bank.run(agent := agent_for(Script([QUESTION, QUESTION], "done"), tools=[ask]))
    assert await bank.resume(agent, *[True, False] * 3) == "done" and len(bank.did) == 3


# What is stored


@pytest.mark.parametrize("trims", [False, True])
async def test_what_a_delegate_was_given_is_not_stored(bank, trims):
    trimming = [ProcessHistory(lambda messages: messages[:1] + messages[1:][-2:])] * trims
    clerk = bank.clerk(LOOK, LOOK, ANN, "paid", system_prompt=ADDRESS, capabilities=trimming)

    async def ask(question: str) -> str:
        return (await clerk.run(f"For {ADDRESS}", instructions=f"Serve {ADDRESS}")).output

    agent, hooks = boss(ask), Hooks(model=[redact(on="input")]) + ASK
    await bank.run(agent, hooks)
    assert ADDRESS.encode() not in bank.history
    await bank.resume(agent, True, hooks=hooks)
    assert told(clerk).count("[EMAIL REDACTED]") == 3 and bank.did == ["look", "look", "ann"]


async def test_what_the_callers_layers_remove_is_not_stored(bank):
    finder = bank.clerk(ToolCall("final_result", {"email": ADDRESS}), output_type=Contact)
    clerk = bank.clerk(
        ai.ModelResponse([ai.TextPart(ADDRESS), ai.ToolCallPart("pay", ANN.args)]), "ok"
    )

    async def ask(question: str) -> str:
        return (await clerk.run((await finder.run(question)).output.email)).output

    hooks = Hooks(tool=[when(lambda ctx, call: call.name == "ask", redact())]) + ASK
    await bank.run(agent := boss(ask), hooks)
    assert ADDRESS.encode() not in bank.history
    assert await bank.resume(agent, True, hooks=hooks) == "done" and bank.did == ["ann"]


# Output functions


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("by_text", [False, True])
async def test_an_agent_that_is_handed_over_to(bank, by_text, nested):
    ask = asking(bank.clerk(LOOK, ANN, BOB, "paid"))
    kinds = [TextOutput(ask) if by_text else ask, *[DeferredToolRequests] * (not nested)]
    agent = bank.clerk("Pay up." if by_text else [LOOK, FINAL], output_type=kinds, name="front")
    agent = boss(asking(agent)) if nested else agent
    assert shown(await bank.run(agent)) == [("pay", {"to": "ann"})]
    assert shown(await bank.resume(agent, EDIT)) == [("pay", {"to": "bob"})]
    assert await bank.resume(agent, False) == ("done" if nested else "paid")
    assert bank.did == ["look"] * (2 - by_text) + ["bea"]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("answer", "did"), [(True, ["ann"]), (EDIT, ["bea"]), (False, [])])
async def test_an_output_function_itself_waits(bank, answer, did, nested):
    script = Script(ToolCall("final_result", {"to": "ann"}), "sorry")
    agent = agent_for(script, output_type=[bank.pay, str, DeferredToolRequests])
    agent = boss(asking(agent)) if nested else agent
    assert shown(await bank.run(agent)) == [("pay", {"to": "ann"})] and not bank.did
    output = await bank.resume(agent, answer)
    assert bank.did == did and (nested or output == (f"paid {did[0]}" if did else "sorry"))


@pytest.mark.parametrize("hands_over", [False, True])
async def test_the_caller_streams(bank, hands_over):
    ask = asking(bank.clerk(ANN, "paid"))
    handing = agent_for(Script(FINAL), output_type=[ask, DeferredToolRequests])
    agent = wrap(handing if hands_over else boss(ask), ASK)
    async with agent.run_stream("hi") as stream:
        asked = await stream.get_output()
        history = ai.ModelMessagesTypeAdapter.validate_json(stream.all_messages_json())
    assert shown(asked) == [("pay", {"to": "ann"})]
    results = asked.build_results(approve_all=True)
    async with agent.run_stream(message_history=history, deferred_tool_results=results) as stream:
        assert await stream.get_output() == ("paid" if hands_over else "done")
    assert bank.did == ["ann"]


async def test_a_conversation_carries_the_pause(bank):
    agent = wrap(boss(asking(bank.clerk(ANN, BOB, "paid"))), ASK)
    result = await agent.run("hi")
    for _ in range(2):
        results = result.conversation.deferred_tool_requests.build_results(approve_all=True)
        result = await agent.run(conversation=result.conversation, deferred_tool_results=results)
    assert (result.output, bank.did, result.usage.requests) == ("done", ["ann", "bob"], 5)


def test_another_process_resumes(bank):
    asked = asyncio.run(bank.run(boss(asking(bank.clerk(LOOK, ANN)))))
    given = json.dumps([bank.history.decode(), asked.approvals[0].tool_call_id])
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "done ['ann']"


if __name__ == "__main__":
    other = Bank()
    other.history, id = json.load(sys.stdin)
    agent = agent_for(Script("done"), tools=[asking(other.clerk("paid"))])
    results = DeferredToolResults(approvals={id: True})
    print(asyncio.run(other.run(agent, prompt=None, deferred_tool_results=results)), other.did)


async def test_a_delegates_results_and_finished_calls_are_stored_redacted(bank):
    def find(email: str):
        if not email:
            raise ModelRetry(f"Try {ADDRESS}.")
        return ToolReturn(f"Found {email}.", metadata=email)

    finding = [ToolCall("find", {"email": email}) for email in ("", ADDRESS)]
    clerk = bank.clerk(*finding, ANN, "paid", tools=[find, bank.pay])
    agent = boss(asking(clerk))
    hooks = Hooks(tool=[when(lambda ctx, call: call.name == "ask", redact())]) + ASK
    await bank.run(agent, hooks)
    assert ADDRESS.encode() not in bank.history
    assert await bank.resume(agent, True, hooks=hooks) == "done" and bank.did == ["ann"]
    assert "Found [EMAIL REDACTED]." in told(clerk)


async def test_a_tool_that_tried_again_goes_on_with_its_last_try(bank):
    clerk = bank.clerk(OVERLOADED, LOOK, ANN, "paid")

    async def ask(question: str) -> str:
        with suppress(Overloaded):
            return (await clerk.run(question)).output
        return (await clerk.run(question)).output

    await bank.run(agent := boss(ask))
    assert await bank.resume(agent, True) == "done" and bank.did == ["look", "ann"]


async def test_a_prompt_that_is_refused_leaves_a_stored_pause():
    bank = Bank(MemoryStore())
    await bank.run(agent := boss(asking(bank.clerk(LOOK, ANN, "paid"))))
    with pytest.raises(UserError, match="unprocessed tool calls"):
        await bank.run(agent, prompt="Hello?")
    assert await bank.resume(agent, True) == "done" and bank.did == ["look", "ann"]


async def test_another_users_answer_is_refused_with_the_cause():
    bank = Bank(MemoryStore())
    asked = await bank.run(agent := boss(asking(bank.clerk(ANN, "paid"))), user_id="u1")
    answers = {"prompt": None, "deferred_tool_results": asked.build_results(approve_all=True)}
    with pytest.raises(UserError, match="another user"):
        await bank.run(agent, user_id="u2", **answers)
    assert not bank.did
    assert await bank.run(agent, user_id="u1", **answers) == "done" and bank.did == ["ann"]
