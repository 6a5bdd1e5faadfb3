import pytest
from attrs import evolve

from middlewares import instruct
from pipeline import Add, Agent, Crashed, Hooks, Runner, ToolCall
from pipeline.testing import Scripted, probe
from tests.helpers import REQUEST, drain


async def from_context(ctx):
    return ctx.state["tone"]


@pytest.mark.parametrize("fn", [lambda state: state["tone"], lambda s: s["tone"], from_context])
@pytest.mark.parametrize(("own", "sent"), [("", "Be {brief}."), ("Help.", "Help.\n\nBe {brief}.")])
def test_the_text_follows_the_agents_own(fn, own, sent):
    seen = probe(instruct(fn), evolve(REQUEST, instructions=own), state={"tone": "Be {brief}."})
    assert seen.reached == [evolve(REQUEST, instructions=sent)] and seen.effects == []


@pytest.mark.parametrize("nothing", [None, ""])
def test_nothing_is_added_for_nothing(nothing):
    assert probe(instruct(lambda state: nothing), REQUEST).reached[0] is REQUEST


def test_a_value_that_is_not_text_is_a_crash():
    seen = probe(instruct(lambda state: ["Be brief."]), REQUEST)
    assert isinstance(seen.result.failure(), Crashed) and seen.reached == []


async def test_each_call_gets_fresh_instructions_that_do_not_pile_up():
    async def count(ctx):
        await ctx.apply(Add("n"))

    model = Scripted(ToolCall("count"), ["o", "k"])
    hooks = Hooks(model=[instruct(lambda state: f"n={state.get('n', 0)}")])
    runner = Runner(Agent("a", model=model, instructions="Help.", tools=[count], hooks=hooks))
    assert (await drain(runner.stream("hi")))[0] == ["o", "k"]
    assert [it.instructions for it in model.requests] == ["Help.\n\nn=0", "Help.\n\nn=1"]


@pytest.mark.parametrize("fn", ["Be brief.", lambda: "", lambda ctx, request: ""])
def test_a_function_that_cannot_be_called_is_refused(fn):
    with pytest.raises(TypeError, match=r"function of \(state\)"):
        instruct(fn)
