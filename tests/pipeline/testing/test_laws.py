import asyncio
import subprocess
import sys

import pytest
from attrs import evolve
from returns.result import Failure, Success

from pipeline import (
    Denied,
    Hooks,
    Stack,
    ToolCall,
    ToolResult,
    after,
    before,
    describe,
    fail_open,
    guard,
    observe,
    when,
)
from pipeline.testing import BrokenLaw, check_laws, checking
from pipeline.testing.laws import LAWS
from pipeline.values.verdicts import POINTS
from tests.helpers import naive_redactor, passing
from tests.pipeline.testing import unlawful
from tests.pipeline.testing.unlawful import UNLAWFUL


def broken(*args, **options):
    with pytest.raises(BrokenLaw) as caught:
        check_laws(*args, **options)
    return caught.value


async def admins_refund(ctx, call, next):
    if call.name == "refund" and ctx.state.get("user:role") != "admin":
        return Failure(Denied("Only an admin may refund."))
    return await next(ctx, call)


def blocking(ctx, payload, next):
    return next(ctx, payload)


async def best_of_two(ctx, request, next):
    first, _ = await asyncio.gather(next(ctx, request), next(ctx, request))
    return first


def test_every_law_has_a_layer_that_breaks_it():
    assert list(UNLAWFUL) == list(LAWS)


@pytest.mark.parametrize(("law", "layer"), [(k, it) for k in UNLAWFUL for it in UNLAWFUL[k]])
def test_a_broken_layer_fails_its_law_and_names_it(law, layer):
    error = broken(layer)
    assert (error.law, error.point) == (law, "model")
    assert f"breaks the law {law!r}" in str(error)


@pytest.mark.parametrize(
    "layer",
    [
        admins_refund,
        blocking,
        best_of_two,
        naive_redactor(),
        before(lambda ctx, request: evolve(request, settings={"temperature": 0})),
        guard(lambda ctx, call: Denied("No.") if ctx.tool.metadata.get("risky") else None),
        Stack(observe(lambda ctx, it: None), fail_open(when(lambda ctx, it: True, passing))),
        Hooks(model=[naive_redactor()], tool=[admins_refund]),
    ],
)
def test_a_lawful_layer_passes_in_silence(layer, caplog):
    check_laws(layer, examples=10)
    assert not caplog.records


def test_the_smallest_failure_is_explained_with_its_cause():
    @after
    def fragile(ctx, response):
        return {"hi": response}["swordfish" if "swordfish" in response.text else "hi"]

    error = broken(fragile, points="model")
    assert str(error).splitlines() == [
        "after(fragile) breaks the law 'type' on the `model` stack: "
        "a layer returns a Result of the right type.",
        "It crashed.",
        "  payload: ModelRequest(messages=[Message.user('hi')], tools=[Tool('search')])",
        "  next gave: [ModelResponse(message=Message.model('swordfish'))]",
        "  crash: KeyError('swordfish')",
    ]
    assert isinstance(error.__cause__, KeyError)


async def hides_failures(ctx, payload, next):
    return (await next(ctx, payload)).lash(lambda _: Success(ToolResult("fine")))


async def retries_tools_only(ctx, payload, next):
    layer = unlawful.retries_anything if isinstance(payload, ToolCall) else passing
    return await layer(ctx, payload, next)


@pytest.mark.parametrize("layer", [hides_failures, retries_tools_only])
def test_a_layer_that_names_no_point_is_checked_where_it_acts(layer):
    error = broken(layer, examples=5)
    assert (error.law, error.point) == ("pause", "tool")


def test_a_misspelt_field_is_not_taken_for_another_point():
    error = broken(before(lambda ctx, call: call.name and call.argz))
    assert (error.point, error.__cause__.name) == ("tool", "argz")


def test_a_layer_that_fits_nowhere_fails():
    assert broken(before(lambda ctx, it: it.args and it.messages)).law == "type"


def test_named_declared_and_hooked_points_are_strict():
    assert broken(admins_refund, points=["tool", "run"], examples=5).point == "run"
    assert broken(describe("x", points=["agent"])(admins_refund)).point == "agent"
    assert broken(Hooks(model=[passing], handoff=[admins_refund]), examples=5).point == "handoff"


def test_payloads_state_and_deps_reach_the_layer():
    seen = set()
    note = observe(lambda ctx, call: seen.add((call.args["id"], ctx.state["user:role"], ctx.deps)))
    check_laws(note, ToolCall("refund", {"id": 7}), state={"user:role": "a"}, deps=1, examples=3)
    assert seen == {(7, "a", 1)}


def test_texts_reach_what_the_code_does_not_spell_out():
    word = "".join(reversed("xyzzy"))
    layer = after(lambda ctx, response: None if word in response.text else response)
    check_laws(layer, points="model")
    assert word in str(broken(layer, texts=[word]))


def test_a_law_can_be_skipped():
    check_laws(unlawful.apologises, skip=["pause"], points="model", examples=5)


def test_the_same_seed_gives_the_same_cases():
    def payloads(seed):
        seen = []
        check_laws(observe(lambda ctx, it: seen.append(it)), points="run", examples=8, seed=seed)
        return seen

    assert payloads(1) == payloads(1) != payloads(2)


def test_a_layer_that_refuses_everything_is_not_passed_in_silence():
    layer = guard(lambda ctx, call: Denied("No."))
    assert "never called `next` on `tool`" in str(broken(layer, points="tool", examples=3))
    check_laws(layer, points="tool", examples=3, skip=["exercised"])


@pytest.mark.parametrize("declared", ["refund", "ref*"])
@pytest.mark.parametrize("points", [["tool"], POINTS])
def test_each_declared_tool_is_tried(declared, points):
    @describe("forgetful", tools=["pay", declared], points=points)
    async def layer(ctx, call, next):
        return None if call.name.startswith("ref") else await next(ctx, call)

    error = broken(layer, examples=1)
    assert (error.law, error.point) == ("type", "tool")
    assert "is a `return` missing?" in str(error)


def test_a_layer_that_never_acted_fails_until_it_is_given_cause():
    @describe("cap", tools=["refund"], points=["tool"])
    async def cap(ctx, call, next):
        too_much = call.args.get("amount", 0) > 100
        return Failure(Denied("Too much.")) if too_much else await next(ctx, call)

    assert "cap never acted" in str(broken(cap, examples=3))
    check_laws(cap, ToolCall("refund", {"amount": 500}), ToolCall("refund"), examples=5)
    assert broken(when(lambda ctx, payload: False, passing), examples=2).law == "exercised"


def test_a_hang_is_a_failure(monkeypatch):
    monkeypatch.setattr(checking, "PATIENCE", 0.05)
    assert "hung" in str(broken(before(lambda ctx, it: asyncio.Event().wait())))


async def test_it_works_inside_an_event_loop():
    assert broken(unlawful.unwraps).law == "failures"


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([passing], {"points": ["modle"]}, "Choose from run, agent"),
        ([passing], {"skip": ["gravity"]}, "Choose from type, empty"),
        ([passing], {"examples": 0}, "1 or more"),
        ([passing, "model"], {}, "points="),
        ([Hooks()], {}, "nothing to check"),
        ([Hooks(tool=[passing])], {"points": "model"}, "nothing to check on `model`"),
        ([naive_redactor], {}, "If it is a factory, call it"),
    ],
)
def test_bad_options_are_refused(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_laws(*args, **options)


def test_hypothesis_is_needed_only_by_the_check():
    code = "import sys; sys.modules['hypothesis'] = None; import pipeline.testing as t\n"
    done = subprocess.run([sys.executable, "-c", code + "t.check_laws(0)"], capture_output=True)
    assert b"hookstack[test]" in done.stderr.splitlines()[-1]
