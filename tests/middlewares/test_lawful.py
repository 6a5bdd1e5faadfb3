"""Every built-in keeps the laws, on every hook point that it fits."""

import pytest

import middlewares as m
from pipeline import Hooks, Stack
from pipeline.testing import Scripted, check_laws

NOT_LAYERS = {"Metrics", "Span", "Stats", "find_pii"}
TEXTS = ["hack", '{"a": 1}', "bob@example.com", "call 020 7946 0958", "[EMAIL_1]", "BK001"]
BOOKING = {"booking": r"BK\d{3}"}


def saying(text):
    return Scripted(text, repeat=True)


BUILT_INS = {
    "approval": lambda: [m.approval(lambda ctx, call: "hack" in str(call.args))],
    "audit": lambda: [m.audit(lambda record: None)],
    "authorize": lambda: [
        m.authorize({"search": ["user"]}),
        m.authorize(lambda ctx, call: "hack" not in str(call.args)),
    ],
    "budget": lambda: [m.budget(calls=1), m.budget(calls=9, tokens=100, per="app")],
    "cache": lambda: [m.cache(), m.cache(["search"])],
    "cassette": lambda: [m.cassette("calls.json")],
    "check_args": lambda: [
        m.check_args("search", deny={"query": ["hack"]}),
        m.check_args("search", rewrite=lambda ctx, args: {**args, "safe": True}),
    ],
    "circuit_breaker": lambda: [m.circuit_breaker(1)],
    "compact": lambda: [m.compact(saying("Notes."), 20)],
    "fallback": lambda: [m.fallback(saying("From the second model."))],
    "guardrail": lambda: [m.guardrail(["hack"]), m.guardrail(["hack"], on="both")],
    "hide_tools": lambda: [m.hide_tools({"search": ["admin"]})],
    "instruct": lambda: [m.instruct(lambda ctx: f"Help {ctx.user_id}.")],
    "judge": lambda: [m.judge(saying("ALLOW"), "Be kind.", on="both")],
    "log": lambda: [m.log(contents=True)],
    "mask": lambda: [m.mask(patterns=BOOKING)],
    "metrics": lambda: [m.metrics()],
    "otel": lambda: pytest.importorskip("opentelemetry") and [m.otel(contents=True)],
    "provenance": lambda: [m.provenance(), m.provenance(private=["search"], otherwise="deny")],
    "rate_limit": lambda: [m.rate_limit()],
    "redact": lambda: [m.redact(), m.redact(on="both", patterns=BOOKING, hold=5)],
    "retry": lambda: [m.retry(delay=0)],
    "save_artifacts": lambda: [m.save_artifacts(5)],
    "shadow": lambda: [m.shadow(m.guardrail(["hack"], on="both")), m.shadow(m.mask())],
    "timeout": lambda: [m.timeout(60)],
    "trim": lambda: [m.trim(2), m.trim(max_tokens=20)],
    "validate": lambda: [m.validate({"type": "object"})],
}


def test_no_built_in_is_left_out():
    assert set(m.__all__) == set(BUILT_INS) | NOT_LAYERS


@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_keeps_the_laws(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for layer in BUILT_INS[name]():
        points = () if isinstance(layer, Hooks) else Stack(layer).layers[0].points
        check_laws(layer, points=points, texts=TEXTS, examples=15)
