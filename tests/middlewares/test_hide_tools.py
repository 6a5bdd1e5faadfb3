import pytest

from middlewares import authorize, hide_tools
from pipeline import Agent, Crashed, Hooks, Message, ModelRequest, Runner, tool
from pipeline.testing import Scripted, probe
from tests.helpers import drain

TOOLS = [
    tool(lambda: 1, name="search"),
    tool(lambda: 1, name="transfer_to_savings", metadata={"risky": True}),
]
REQUEST = ModelRequest([Message.user("hi")], tools=TOOLS)


def names(request):
    return [it.name for it in request.tools]


def test_a_role_is_offered_what_it_may_call():
    layer = hide_tools({"search": ["user", "admin"]})
    assert names(probe(layer, REQUEST).reached[0]) == ["search"]
    assert probe(layer, REQUEST, state={"user:role": "admin"}).reached[0] is REQUEST


def test_a_predicate_gets_the_tool():
    layer = hide_tools(lambda ctx, tool: not tool.metadata.get("risky"))
    assert names(probe(layer, REQUEST).reached[0]) == ["search"]


@pytest.mark.parametrize("rule", [lambda ctx, tool: 1 / 0, lambda ctx, tool: "yes"])
def test_a_broken_predicate_stops_the_call(rule):
    seen = probe(hide_tools(rule), REQUEST)
    assert isinstance(seen.result.failure(), Crashed) and seen.reached == []


@pytest.mark.scenario(18)
@pytest.mark.filterwarnings("error::pipeline.HookWarning")
async def test_provider_tools_are_withheld():
    allowed = [{"google_search": {}}, {"type": "web_search", "size": "low"}]
    others = [{"code_execution": {}}, {"type": "shell"}, {"google_search": {}, "url_context": {}}]
    rules = {"google_search": ["user"], "web_search": ["user"]}
    hooks = Hooks(model=[hide_tools(rules)], tool=[authorize(rules)])
    model = Scripted("ok")
    await Runner(Agent("a", model=model, provider_tools=allowed + others, hooks=hooks)).run("hi")
    assert model.requests[0].provider_tools == allowed


async def test_handoffs_stay_unless_listed_and_the_reply_streams():
    model = Scripted(["o", "k"])
    targets = [Agent(name, model=model) for name in ("sales", "root_shell")]
    agent = Agent("a", model=model, tools=TOOLS, handoffs=targets)
    hooks = Hooks(model=[hide_tools({"transfer_to_root_shell": ["admin"]})])
    chunks, _ = await drain(Runner(agent, hooks=hooks).stream("hi"))
    assert names(model.requests[0]) == ["transfer_to_sales"] and chunks == ["o", "k"]


def test_bad_rules_are_refused():
    with pytest.raises(TypeError, match="dict such as"):
        hide_tools(["search"])
