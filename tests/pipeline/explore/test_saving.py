import json
from pathlib import Path

import pytest

from middlewares import judge, redact
from pipeline import Add, Agent, Append, Delete, Hooks, Runner, Set, Trace, Usage, observe
from pipeline.testing import Scripted
from tests.helpers import ADDRESS

RELEASED = Path(__file__).parents[2] / "released" / "trace.json"


def traced(name="scripted", **ids):
    def write(ctx, request):
        ctx.apply(Set("a", {"b": [1]}), Add("n", 2), Append("list", "é"), Delete("a"))

    model = Scripted(f"It is {ADDRESS}", name=name, usage=Usage(1000, 100))
    checker = Scripted("ALLOW", name="gpt-4o-mini", usage=Usage(1000, 0))
    hooks = Hooks(model=[judge(checker, "Be kind."), observe(write), redact()])
    return (
        Runner(Agent("a", model=model), hooks=hooks)
        .run_sync("hi", trace=True, **ids)
        .unwrap()
        .trace
    )


def test_a_trace_is_loaded_as_it_was_saved_with_its_ids(tmp_path):
    trace = traced(user_id="u1", session_id="s1")
    trace.save(tmp_path / "trace.json")
    loaded = Trace.load(tmp_path / "trace.json")
    assert (loaded.user_id, loaded.session_id) == ("u1", "s1") and loaded.invocation_id
    assert loaded.to_json() == trace.to_json() and loaded._repr_html_() == trace._repr_html_()
    assert [node.effects for node in loaded] == [node.effects for node in trace]
    with pytest.raises(ValueError, match="lost its hidden text"):
        loaded.reveal()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(encoding, tmp_path):
    (tmp_path / "trace.json").write_text(text := traced().to_json(), encoding)
    assert Trace.load(tmp_path / "trace.json").to_json() == text


def test_an_id_that_a_layer_removed_is_hidden_too():
    assert ADDRESS not in traced(user_id=ADDRESS).to_json()


def test_a_trace_of_the_first_release_loads_whole():
    old = json.loads(RELEASED.read_text())["nodes"]
    trace = Trace.load(RELEASED)
    new = json.loads(trace.to_json())["nodes"]
    assert [{key: node[key] for key in old[0]} for node in new] == old
    assert "redact: edited" in str(trace)


@pytest.mark.parametrize(
    "text", ["", "[]", "<html>", '{"version": 1, "nodes": []}', '{"version": 2}']
)
def test_what_is_no_trace_is_refused(text):
    with pytest.raises(ValueError, match=r"not a whole trace|Upgrade hookstack"):
        Trace.from_json(text)


def test_each_call_is_priced_where_it_was_made():
    pytest.importorskip("genai_prices")
    trace = traced("gpt-4o")
    costs = {node.name: node.cost for node in trace if node.cost}
    assert costs == pytest.approx({"judge": 0.00015, "gpt-4o": 0.0035})
    assert (trace.usage, trace.cost) == (Usage(2000, 100), pytest.approx(0.00365))
    assert "$0.003650" in str(trace)
    assert traced("a model with no price").cost is None
