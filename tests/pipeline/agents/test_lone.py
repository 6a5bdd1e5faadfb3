"""A lone agent's turn takes a shorter way. Nothing may show it."""

import gc

import pytest

from middlewares import approval, authorize, guardrail
from pipeline import (
    Agent,
    Approve,
    Hooks,
    Message,
    ModelError,
    Runner,
    Tool,
    ToolCall,
    ToolResult,
)
from pipeline.agents.turn import Turn
from pipeline.testing import Scripted
from tests.helpers import passing

IDS = {"user_id": "u", "session_id": "s"}


def call(name, id="1", **args):
    return ToolCall(name, args, id=id)


SCRIPTS = {
    "text": ["Hello."],
    "two rounds": [call("look"), Message.model("Again.", call("look", "2")), "Done."],
    "parallel, one denied": [[call("look"), call("wipe", "2")], "Done."],
    "a final result": [call("close")],
    "an agent as a tool": [call("helper", request="Go."), "Helped.", "Done."],
    "a pause": [call("look"), [call("pay", "2"), call("look", "3")], "Paid."],
    "a block after a tool": [call("look"), "A hack."],
    "a block before any": ["A hack."],
    "a failure": [call("look"), ModelError("Down.")],
    "too many calls": [[call("look", str(n)) for n in range(1001)]],
}


async def played(script, **more_layers):
    model, keys = Scripted(*script, "Next."), []

    def look(ctx, call):
        keys.append(ctx.call_key.removeprefix(ctx.invocation_id))
        return "seen"

    tools = [
        *(Tool(name, "", {}, look) for name in ("look", "wipe", "pay")),
        Tool("close", "", {}, lambda ctx, call: ToolResult("Closed.", final=True)),
        Agent("helper", model=model),
    ]
    hooks = Hooks(
        model=[guardrail(["hack"], on="output")],
        tool=[authorize(lambda ctx, call: call.name != "wipe"), approval(["pay"])],
        **more_layers,
    )
    runner = Runner(Agent("a", model=model, tools=tools), hooks=hooks)
    result = await runner.run("Hi", history=[Message.user("Yo"), Message.model("Yo")], **IDS)
    for pending in result.map(lambda reply: reply.pending).value_or(()):
        result = await runner.resume({pending.id: Approve()})
    await runner.run("More", **IDS)
    return (
        result.map(lambda reply: (reply, reply.refusals)).value_or(None),
        result.swap().map(lambda it: (it.message, it.layer, it.point)).value_or(None),
        (await runner.session(**IDS)).messages,
        [request.messages for request in model.requests],
        sorted(keys),
    )


@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_turn_is_the_same_with_and_without_a_layer_round_its_reply(name):
    assert await played(SCRIPTS[name]) == await played(SCRIPTS[name], run=[passing])


async def test_an_agent_that_has_the_session_keeps_its_hooks_under_another_root():
    guarded = Hooks(model=[guardrail(["hack"], on="output")])
    billing = Agent("billing", model=Scripted("Hello.", "A hack."), hooks=guarded)
    front = Agent("front", model=Scripted(call("transfer_to_billing")), handoffs=[billing])
    runner = Runner(front)
    await runner.run("Hi", **IDS)
    later = Runner(Agent("front", model=Scripted(), tools=[billing]), store=runner.store)
    assert (await later.run("More", **IDS)).unwrap().blocked


async def test_a_turn_is_freed_without_the_garbage_collector():
    runner = Runner(Agent("a", model=Scripted("Hello.")))
    gc.collect()
    gc.disable()
    try:
        await runner.run("Hi")
        assert not [it for it in gc.get_objects() if type(it) is Turn and it.plan is runner.plan]
    finally:
        gc.enable()
