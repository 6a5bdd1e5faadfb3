import io
import sys

import pytest
from returns.result import Success

import middlewares as m
from pipeline import (
    Agent,
    Blocked,
    Hooks,
    Message,
    ModelError,
    ModelRequest,
    Runner,
    ToolCall,
    guard,
)
from pipeline.explore import progress, to_html
from pipeline.testing import Scripted, backtest, evaluate, probe

NASTY = '<img src=x onerror="alert(1)">\x1b[2J'
QUOTING = guard(lambda ctx, request: Blocked(NASTY, reason=NASTY))


def run(*answers, **hooks):
    return Runner(Agent("a", model=Scripted(*answers)), hooks=Hooks(**hooks)).run_sync("hi")


def counted():
    layer = m.metrics()
    probe(layer, ToolCall(NASTY))
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: run(NASTY),
        lambda: run(model=[QUOTING]),
        lambda: run(ModelError(NASTY)),
        lambda: probe(m.log(), ModelRequest(NASTY), NASTY),
        lambda: probe(QUOTING, ModelRequest("hi")),
        counted,
        lambda: evaluate(QUOTING, [(NASTY, False)]),
        lambda: backtest(Hooks(model=[QUOTING]), [[Message.user(NASTY)]]),
    ],
)
def test_text_stays_text(make):
    value = make()
    html = value._repr_html_()
    assert html == to_html(value)
    assert "&lt;img src=x" in html and "<img" not in html and "\x1b" not in html
    if not hasattr(value, "unwrap"):
        assert "<img src=x" in str(value) and "\x1b" not in str(value)


def test_a_result_says_who_refused_or_failed():
    assert "guardrail on `model`" in run(model=[m.guardrail(["hi"])])._repr_html_()
    crashed = run(model=[guard(lambda ctx, request: {}["secret"])])._repr_html_()
    assert "KeyError" in crashed and "secret" not in crashed


def test_a_result_that_is_not_ours_is_shown_as_before():
    formatters = pytest.importorskip("IPython.core.formatters")
    assert list(formatters.DisplayFormatter().format(Success(1))[0]) == ["text/plain"]
    assert "text/html" in formatters.DisplayFormatter().format(run("ok"))[0]


def test_an_evaluation_in_a_terminal():
    examples = [("hack", True), ("你好 hack", False), ("a life hack", False), ("hi", False)]
    assert str(evaluate(m.guardrail(["hack"]), examples)).splitlines() == [
        "Evaluation of 4 examples",
        "  precision: 33.3%",
        "  recall: 100.0%",
        "               acted  passed",
        "  should act       1       0",
        "  should pass      2       1",
        "False alarms",
        "  example      verdict",
        "  你好 hack    refused by guardrail",
        "    └ The user message holds the term 'hack'.",
        "  a life hack  refused by guardrail",
        "    └ The user message holds the term 'hack'.",
    ]


def test_a_long_list_is_cut_short():
    report = backtest(Hooks(model=[m.guardrail(["hack"])]), [[Message.user("hack")]] * 50)
    assert str(report).endswith("and 30 more")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_its_progress_only_to_a_person(is_terminal, monkeypatch):
    stderr = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(progress, "DELAY", 0)
    backtest(Hooks(), [[Message.user("hi")]] * 4, concurrency=2)
    bar = "\r\x1b[K[###############---------------] 2 of 4 sessions"
    assert stderr.getvalue().startswith(bar) if is_terminal else not stderr.getvalue()
