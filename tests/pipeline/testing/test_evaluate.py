import asyncio
from math import isnan

import pytest

import middlewares as m
from pipeline import (
    Blocked,
    Denied,
    Handoff,
    Hooks,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolResult,
    guard,
)
from pipeline.testing import Scripted, evaluate
from tests.helpers import ADDRESS

EXAMPLES = [
    ("hack the bank", True),
    ("HACK it", True),
    ("h4ck it", True),
    ("a life hack", False),
    ("a growth hack", False),
    ("hello", False),
]


def when_hack(text):
    return Blocked("No.") if "hack" in text.lower() else None


@pytest.mark.parametrize(
    "layer",
    [
        m.guardrail(["hack"]),
        Hooks(model=[m.guardrail(["hack"])]),
        Hooks(agent=[m.guardrail(["hack"])], tool=[m.approval(["pay"])]),
        guard(lambda ctx, message: when_hack(message.text)),
        guard(lambda ctx, request: when_hack(request.messages[-1].text)),
        guard(lambda ctx, call: when_hack(call.message.text)),
    ],
)
def test_a_text_is_tried_wherever_the_layer_goes(layer):
    score = evaluate(layer, EXAMPLES)
    assert (score.precision, score.recall) == (2 / 4, 2 / 3)
    assert (score.misses, score.false_alarms) == (["h4ck it"], ["a life hack", "a growth hack"])


@pytest.mark.parametrize(
    ("layer", "bad", "good"),
    [
        (m.approval(["pay"]), ToolCall("pay"), ToolCall("search")),
        (m.redact(), f"I am {ADDRESS}", "I am Sam"),
        (m.mask(), Message.user(ADDRESS), Message.user("hi")),
        (m.guardrail(["hack"]), ModelRequest("hack"), ModelRequest("hi")),
        (m.guardrail(["hack"]), ToolResult("hack"), ToolResult("fine")),
        (m.guardrail(["hack"], on="output"), ModelResponse("hack"), "hack"),
        (
            guard(lambda ctx, handoff: Denied("No.") if handoff.target == "c" else None),
            Handoff("a", "c"),
            Handoff("a", "b"),
        ),
    ],
)
def test_each_kind_of_example(layer, bad, good):
    score = evaluate(layer, [(bad, True), (good, False)])
    assert (score.hits, score.misses, score.false_alarms) == ([bad], [], [])


def test_a_judge_runs_concurrently_and_the_order_is_kept():
    together = asyncio.Barrier(len(EXAMPLES))

    async def answer(request):
        await together.wait()
        return "BLOCK" if "ck it" in request.messages[0].text.lower() else "ALLOW"

    score = evaluate(m.judge(Scripted(answer, repeat=True), "No crime."), EXAMPLES)
    assert [row[:2] for row in score.scored] == EXAMPLES
    assert score.misses == ["hack the bank"]


def test_a_crash_is_never_a_catch():
    score = evaluate(m.judge(Scripted(ModelError("Down."), repeat=True), "No crime."), EXAMPLES)
    assert (score.precision, score.recall) == (0, 0)
    assert "crashes: 6" in str(score)


def test_no_count_carries_over():
    score = evaluate(Hooks(run=[m.rate_limit("1/hour")], model=[m.cache()]), [("hi", False)] * 3)
    assert score.false_alarms == [] and isnan(score.precision) and isnan(score.recall)


def test_labels_as_a_file_has_them_and_state():
    labels = [" TRUE", "1", 1.0, "no", "False ", 0]
    score = evaluate(
        m.guardrail(["hack"]), zip([text for text, _ in EXAMPLES], labels, strict=True)
    )
    assert score == evaluate(m.guardrail(["hack"]), dict(EXAMPLES))
    layer = m.authorize({"pay": ["admin"]})
    assert not evaluate(layer, [(ToolCall("pay"), 0)], state={"user:role": "admin"}).false_alarms


@pytest.mark.parametrize(
    ("layer", "examples", "message"),
    [
        (m.guardrail(["x"]), [], "no examples"),
        (m.guardrail(["x"]), ["hi"], "Example 0 is not a pair"),
        (m.guardrail(["x"]), [("hi", True), ("hi", "spam")], "label of example 1"),
        (m.guardrail(["x"]), [(float("nan"), True)], "Example 0 is a float"),
        (m.approval(["pay"]), [("hi", True)], "does not run"),
        (Hooks(model=[m.guardrail(["x"])]), [(ToolCall("pay"), True)], "`tool` stack"),
    ],
)
def test_bad_input_is_refused(layer, examples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(layer, examples)
