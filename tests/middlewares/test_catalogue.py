"""docs/catalogue.md agrees with what the layers say of themselves."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import middlewares as m
from pipeline import Agent, Hooks, Runner, Stack, ToolCall
from pipeline.testing import Scripted
from pipeline.values.verdicts import POINTS
from tests.helpers import ADDRESS, drain

PAGE = (Path(__file__).parents[2] / "docs" / "catalogue.md").read_text()
FACTORIES = {name for name in m.__all__ if name.islower()} - {"find_pii"}
MODEL = Scripted()

# The options that each factory needs, and then those that change what its layer declares.
VARIANTS = {
    "approval": [{"tools": ["t"]}],
    "audit": [{"sink": print}],
    "authorize": [{"rules": {}}, {"rules": lambda ctx, call: True}],
    "budget": [{"calls": 1}, {"calls": 1, "per": "user"}],
    "cache": [{}, {"tools": ["t"]}],
    "cassette": [{"path": "unused.json"}],
    "check_args": [{"tool": "t", "deny": {"x": [1]}}, {"tool": "t", "rewrite": lambda c, a: a}],
    "compact": [{"model": MODEL}],
    "guardrail": [{"terms": ["x"], "on": on} for on in ("input", "output")],
    "hide_tools": [{"rules": {}}],
    "instruct": [{"fn": lambda state: None}],
    "judge": [{"model": MODEL, "policy": "x", "on": on} for on in ("input", "output")],
    "redact": [{}, {"on": "input"}, {"patterns": {"x": "x"}}],
    "shadow": [{"layer": m.log()}],
    "timeout": [{"seconds": 1}],
    "trim": [{"max_messages": 1}],
}


def table(first_heading):
    """The rows of a table of the page, each as its cells."""
    rows = PAGE[PAGE.index(f"| {first_heading} |") :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def quoted(cell):
    return re.findall(r"`(.+?)`", cell)


def layers_of(name):
    if name == "otel":
        pytest.importorskip("opentelemetry")
    factory, models = getattr(m, name), [MODEL] if name == "fallback" else []
    made = [factory(*models, **options) for options in VARIANTS.get(name, [{}])]
    stacks = [it.model + it.tool if isinstance(it, Hooks) else Stack(it) for it in made]
    return [layer for stack in stacks for layer in stack]


def test_every_middleware_has_one_row():
    assert sorted(quoted(row[0])[0] for row in table("Middleware")) == sorted(FACTORIES)


@pytest.mark.parametrize("row", table("Middleware"), ids=lambda row: row[0])
def test_a_row_is_true(row):
    [name], _, points, options, streams = quoted(row[0]), *row[1:]
    layers = layers_of(name)
    assert {layer.name.partition("(")[0] for layer in layers} == {name}

    fits = {point for layer in layers for point in layer.points}
    assert fits == set(POINTS if points == "all" else points.split(", "))

    meanings = {"yes": {True}, "no": {False}, "unless": {True, False}}
    assert {layer.streams for layer in layers} == meanings[streams.split()[0]]

    parameters = inspect.signature(getattr(m, name)).parameters
    defaults = dict(option.partition("=")[::2] for option in quoted(options))
    assert list(defaults) == list(parameters)
    for option, default in defaults.items():
        assert not default or ast.literal_eval(default) == parameters[option].default


@pytest.mark.parametrize("name", sorted(FACTORIES))
def test_the_tables_of_the_order_check_are_true(name):
    layers = layers_of(name)
    declared = {it.rpartition(":")[2] for layer in layers for it in layer.inside}
    listed = {it for row in table("Layer") if name in quoted(row[0]) for it in quoted(row[1])}
    assert listed == declared - {"hide_tools"}  # It is a policy too.
    for role, holders in table("Role"):
        assert (name in quoted(holders)) == any(quoted(role)[0] in it.roles for it in layers)


@pytest.mark.filterwarnings("error::pipeline.HookWarning")
async def test_the_recommended_order_has_every_layer_gives_no_warning_and_works():
    pytest.importorskip("opentelemetry")
    example = {}
    exec(PAGE.partition("```python\n")[2].partition("```")[0], example)
    hooks = example["hooks"]
    used = {layer.name for point in POINTS for layer in getattr(hooks, point)}
    assert FACTORIES - used == {"cassette", "compact", "provenance", "shadow"}

    async def search(query: str, limit: int):
        return query

    async def pay(amount: int): ...

    model = Scripted(ToolCall("search", {"query": "[EMAIL_1]"}), "Oops", '{"to": "[EMAIL_1]"}')
    runner = Runner(Agent("a", model=model, tools=[search, pay]), hooks=hooks)
    chunks, result = await drain(runner.stream(f"Find {ADDRESS}"))
    assert "".join(chunks) == result.unwrap().text == f'{{"to": "{ADDRESS}"}}'
    assert example["records"][0]["args"] == {"query": ADDRESS, "limit": 10}
    assert ADDRESS not in repr(model.requests + example["reviewer"].requests)
    assert (await runner.run("Now hack it")).unwrap().blocked
