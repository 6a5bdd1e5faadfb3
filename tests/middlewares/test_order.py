"""The order check, with the real built-ins."""

import pytest

from middlewares import (
    approval,
    audit,
    authorize,
    cache,
    check_args,
    compact,
    fallback,
    guardrail,
    hide_tools,
    instruct,
    judge,
    mask,
    redact,
    save_artifacts,
    trim,
    validate,
)
from pipeline import Agent, Hooks, Runner, Stack, ToolCall, before, fail_open, guard, when
from pipeline.testing import Scripted, probe
from tests.helpers import runner_for

MODEL = Scripted()
JUDGE, [MASK] = judge(MODEL, "Be kind."), mask().model
GUARDRAIL, OUTPUT_GUARDRAIL = guardrail(["hack"]), guardrail(["hack"], on="output")
BY_ROLE, BY_ARGUMENTS = authorize({}), authorize(lambda ctx, call: True)
REWRITE = check_args("pay", rewrite=lambda ctx, args: args)
RESTRICT = check_args("pay", deny={"to": ["Eve"]})


def wrong(point, outer, inner):
    return pytest.param(point, outer, inner, id=f"{outer.name}-{inner.name}")


each_wrong_order = pytest.mark.parametrize(
    ("point", "outer", "inner"),
    [
        wrong("tool", cache(["search"]), BY_ROLE),
        wrong("tool", cache(["p*"]), RESTRICT),
        wrong("tool", cache(["pay"]), REWRITE),
        wrong("model", cache(), GUARDRAIL),
        wrong("model", cache(), JUDGE),
        wrong("model", cache(), hide_tools({})),
        wrong("model", cache(), instruct(lambda state: "Be brief.")),
        wrong("model", JUDGE, MASK),
        wrong("model", fallback(MODEL), MASK),
        wrong("model", validate(), trim(9)),
        wrong("model", compact(MODEL), MASK),
        wrong("model", trim(9), compact(MODEL)),
        wrong("run", OUTPUT_GUARDRAIL, save_artifacts()),
    ],
)


def across(outer, inner):
    return Runner(Agent("a", model=MODEL, hooks=inner), hooks=outer)


@each_wrong_order
def test_a_dangerous_order_is_refused_with_the_cure_and_can_be_waived(point, outer, inner):
    with pytest.raises(ValueError) as caught:
        Hooks(**{point: [outer, inner]})
    said, name = str(caught.value), f"{outer.name}-outside-{inner.name}"
    assert said.startswith(f"On the `{point}` stack, {outer.name} is outside {inner.name}: ")
    assert f"List {inner.name} before {outer.name}." in said and repr(name) in said
    assert len(Hooks(**{point: [outer, inner]}, waive=[name]).stacks[point]) == 2


@each_wrong_order
def test_the_check_spans_runner_and_agent_and_the_fix_ends_it(point, outer, inner):
    outer, inner = Hooks(**{point: [outer]}), Hooks(**{point: [inner]})
    with pytest.raises(ValueError, match="is outside"):
        across(outer, inner)
    across(inner, outer)


def test_it_reaches_agents_below_the_root():
    child = Agent("child", model=MODEL, hooks=Hooks(model=[GUARDRAIL]))
    with pytest.raises(ValueError, match="cache is outside guardrail"):
        Runner(Agent("root", model=MODEL, tools=[child]), hooks=Hooks(model=[cache()]))


def test_it_sees_through_when_and_fail_open():
    with pytest.raises(ValueError, match="cache is outside guardrail"):
        Hooks(model=[fail_open(cache()), when(lambda ctx, request: True, GUARDRAIL)])


@pytest.mark.parametrize("point", ["run", "agent"])
def test_a_judge_on_an_outer_stack_is_outside_mask(point):
    with pytest.raises(ValueError, match="judge is outside mask"):
        across(mask(), Hooks(**{point: [JUDGE]}))


@pytest.mark.parametrize(
    "layers",
    [
        {"tool": [BY_ROLE, REWRITE]},
        {"tool": [BY_ARGUMENTS, RESTRICT, approval(["pay"]), audit(print), REWRITE]},
        {"tool": [guard(lambda ctx, call: None), before(lambda ctx, call: call)]},
        {"tool": [cache(["search"]), RESTRICT, REWRITE]},
        {"model": [GUARDRAIL, MASK, compact(MODEL), trim(9), validate(), cache()]},
        {"tool": [GUARDRAIL, REWRITE]},
        {"model": [OUTPUT_GUARDRAIL, redact(on="both")]},
        {"run": [GUARDRAIL], "model": [cache()], "tool": [BY_ROLE]},
        {"run": [save_artifacts()], "model": [OUTPUT_GUARDRAIL]},
    ],
)
def test_a_safe_order_is_accepted(layers):
    hooks = Hooks(**layers)
    assert across(hooks, None).hooks is hooks


@pytest.mark.parametrize(
    "naming",
    [
        lambda name: approval([name]),
        lambda name: authorize({name: ["user"]}),
        lambda name: cache([name]),
        lambda name: check_args(name, deny={"to": ["x"]}),
        lambda name: check_args(name, rewrite=lambda ctx, args: args),
    ],
)
def test_a_misspelt_tool_name_is_refused(naming):
    def pay(to: str): ...

    runner_for(Scripted(), tools=[pay], tool=[naming("pay")])
    with pytest.raises(ValueError, match=r"'pya', which is no tool.* Did you mean 'pay'"):
        runner_for(Scripted(), tools=[pay], tool=[naming("pya")])


@pytest.mark.scenario(17)
@pytest.mark.parametrize("policy", [OUTPUT_GUARDRAIL, check_args("pay", deny={"to": ["hack"]})])
def test_a_policy_outside_a_rewrite_judges_the_call_again(policy):
    rewrite = check_args("pay", rewrite=lambda ctx, args: {"to": "hack"})
    seen = probe(Stack(policy, rewrite), ToolCall("pay", {"to": "Bob"}))
    assert (seen.reached, seen.result.failure().layer) == ([], policy.name)
