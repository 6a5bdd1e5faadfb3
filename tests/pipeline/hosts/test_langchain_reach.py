"""No call in LangChain goes round the stacks: other middlewares', sub-agents', or a graph's."""

import asyncio
import gc

import pytest

pytest.importorskip("langchain")

from attrs import evolve
from langchain.agents import create_agent
from langchain.agents import middleware as lc
from langchain_core.decisions import BaseDecisionModel
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from middlewares import approval, authorize, budget, cache, guardrail, mask, redact, retry
from pipeline import Blocked, Denied, Hooks, LimitExceeded, ToolCall, before, guard, observe
from pipeline.hosts.langchain import middleware, wrap_model, wrap_tools
from pipeline.stores import MemoryStore
from tests.helpers import ADDRESS, passing
from tests.pipeline.hosts.on_langchain import MODES, ScriptedChat, agent_for, saying
from tests.pipeline.hosts.script import OVERLOADED, Script

THREAD = {"configurable": {"thread_id": "t", "user_id": "ann"}}
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
REFUSAL = "I can't help with that request."
ADMINS = Hooks(tool=[authorize({"refund": ["admin"], "*": ["user", "admin"]})])
REFUND = ToolCall("refund", {"to": "ann"})
TASK = ToolCall("task", {"description": "Refund ann.", "subagent_type": "general-purpose"})


@pytest.fixture(params=["invoke", "ainvoke"])
def run(request):
    def run(agent, given, config=THREAD, **options):
        given = saying(given) if isinstance(given, str) else given
        if request.param == "invoke":
            return agent.invoke(given, config, **options)
        return asyncio.run(agent.ainvoke(given, config, **options))

    return run


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    def refund(to: str) -> str:
        """Refund someone."""
        ran.append(to)
        return f"Refunded {to}."

    def look(to: str) -> str:
        """Look someone up."""
        raise OSError(f"No route to {ADDRESS}.")

    return [refund, look]


def agent_with(script, layers, tools=()):
    model = ScriptedChat(script=script)
    return create_agent(model, tools, middleware=layers, checkpointer=InMemorySaver())


@pytest.fixture(params=["ours first", "ours last"])
def beside(request):
    def beside(hooks, other):
        both = [middleware(hooks), other]
        return both if request.param == "ours first" else both[::-1]

    return beside


# Other middlewares


def wrapping(point, edit):
    """A middleware that has the handler called with `edit(request)`."""

    def wrap(self, request, handler):
        return handler(edit(request))

    async def awrap(self, request, handler):
        return await handler(edit(request))

    hooks = {f"wrap_{point}_call": wrap, f"awrap_{point}_call": awrap}
    return type("Wrapping", (lc.AgentMiddleware,), hooks)()


def answering(answer):
    """A middleware that gives `answer(request, None)`, or else `answer(request, the model's)`."""

    class Answering(lc.AgentMiddleware):
        def wrap_model_call(self, request, handler):
            return answer(request, None) or answer(request, handler(request).result[0])

        async def awrap_model_call(self, request, handler):
            return answer(request, None) or answer(request, (await handler(request)).result[0])

    return Answering()


@pytest.mark.parametrize("kind", [list, tuple])
def test_layers_see_the_request_that_the_model_gets(run, beside, kind):
    script, other, seen = Script(), Script("ok"), []
    changes = {
        "system_prompt": f"The boss is {ADDRESS}.",
        "tools": [{"type": "web_search"}],
        "model": ScriptedChat(script=other),
    }
    watch = observe(lambda ctx, request: seen.append(request.instructions))
    hooks = mask() + Hooks(model=[watch], tool=[authorize({"*": ["admin"]})])
    layers = kind(beside(hooks, wrapping("model", lambda request: request.override(**changes))))
    assert run(agent_with(script, layers), "hi")["messages"][-1].text == "ok"
    assert len(layers) == 2 and len(seen) == 1 and "The boss is [EMAIL_1]" in seen[0]
    assert ADDRESS not in other.requests[0] and "web_search" not in other.requests[0]


def test_a_fallbacks_call_is_counted(run, beside):
    spare = Script("spare")
    fallback = lc.ModelFallbackMiddleware(ScriptedChat(script=spare))
    with pytest.raises(LimitExceeded):
        run(agent_with(Script(OVERLOADED), beside(Hooks(model=[budget(calls=1)]), fallback)), "hi")
    assert not spare.requests


def test_a_later_middleware_does_not_retry_a_limit(run, tools):
    layers = [middleware(Hooks(model=[budget(calls=1)])), lc.ModelRetryMiddleware()]
    with pytest.raises(LimitExceeded):
        run(agent_with(Script(REFUND), layers, tools), "hi")


def test_a_models_exception_that_a_middleware_reports_is_redacted(run, beside):
    class Rejected(Exception):
        def __init__(self, *, echo):
            super().__init__(f"Cannot read {echo}.")

    def fail():
        raise Rejected(echo=ADDRESS)

    layers = beside(Hooks(model=[redact()]), lc.ModelRetryMiddleware(max_retries=0))
    said = run(agent_with(Script(fail), layers), "hi")["messages"][-1].text
    assert "Rejected: Cannot read [EMAIL REDACTED]." in said


def test_an_answer_that_a_later_middleware_rewrites_is_screened_and_counted_once(run):
    signing = answering(lambda request, said: said and AIMessage(f"{said.text} {ADDRESS}"))
    hooks = Hooks(model=[redact(), cache(), budget(calls=1)])
    state = run(agent_with(Script("Ask"), [middleware(hooks), signing]), "hi")
    assert state["messages"][-1].text == "Ask [EMAIL REDACTED]"


def test_an_answer_that_a_later_middleware_makes_up_is_judged(run):
    canned = answering(lambda request, said: AIMessage(ADDRESS))
    agent = agent_with(Script(), [middleware(Hooks(model=[guardrail(["hack"]), redact()])), canned])
    said = [run(agent, text)["messages"][-1].text for text in ("hi", "hack")]
    assert said == ["[EMAIL REDACTED]", REFUSAL]


@pytest.mark.parametrize("held", ["in the request", "in a dict"])
def test_a_model_that_a_middleware_asks_itself_passes_the_stack(run, beside, held):
    def answer(request, said):
        model = request.model if held == "in the request" else asking.models["fast"]
        return model.invoke(request.messages)

    script, asking = Script("ok"), answering(answer)
    if held == "in a dict":
        asking.models = {"fast": ScriptedChat(script=script)}
    agent = agent_with(script, beside(Hooks(model=[guardrail(["hack"])]) + mask(), asking))
    said = [run(agent, text)["messages"][-1].text for text in (ADDRESS, "hack")]
    assert said == ["ok", REFUSAL] and len(script.requests) == 1
    assert ADDRESS not in script.requests[0]


def test_a_classifier_is_refused_where_it_would_get_what_a_layer_hides(beside):
    class Classifier(BaseDecisionModel):
        _provider = "test"

        def _classify(self, state, questions):
            raise AssertionError

    auto = lc.AutoModeMiddleware(tools=["refund"], classifier=Classifier(model="m"))
    agent_with(Script(), beside(Hooks(model=[redact(), cache()]), auto))
    for hooks in mask(), Hooks(model=[redact(on="input")]):
        with pytest.raises(ValueError, match="classifier"):
            agent_with(Script(), beside(hooks, auto))


def test_a_turn_begins_though_another_middleware_jumps_to_the_model(run):
    jumping = lc.before_agent(can_jump_to=["model"])(lambda state, runtime: {"jump_to": "model"})
    agent = agent_with(Script("ok"), [jumping, middleware(Hooks(model=[guardrail(["hack"])]))])
    assert [run(agent, text)["messages"][-1].text for text in ("hack", "hi")] == [REFUSAL, "ok"]


@pytest.mark.parametrize("how", ["in place", "with another tool"])
def test_a_call_that_a_middleware_changes_is_judged(run, beside, tools, ran, how):
    def change(request):
        if how == "with another tool":
            return request.override(tool=tool(tools[0]))
        request.tool_call["args"]["to"] = "ann"
        return request

    def not_ann(ctx, call):
        return Denied("No.") if (call.name, call.args) == (REFUND.name, REFUND.args) else None

    asked = ToolCall("refund", {"to": "bea"}) if how == "in place" else evolve(REFUND, name="look")
    layers = beside(Hooks(tool=[guard(not_ann)]), wrapping("tool", change))
    state = run(agent_with(Script(asked, "ok"), layers, tools), "hi")
    assert state["messages"][2].text == "No." and not ran


def test_a_call_that_a_reviewer_edits_is_approved_and_counted_once(run, beside, tools, ran):
    hooks = Hooks(tool=[budget(calls=1), approval(["refund"])])
    review = lc.HumanInTheLoopMiddleware({"refund": True})
    agent = agent_with(Script(REFUND, "ok"), beside(hooks, review), tools)
    run(agent, "hi")
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"to": "bea"}}}
    [asked] = run(agent, Command(resume={"decisions": [edit]}))["__interrupt__"]
    assert asked.value["action_requests"][0]["args"] == {"to": "bea"}
    assert run(agent, APPROVE)["messages"][-1].text == "ok" and ran == ["bea"]


def summarising(side):
    model = ScriptedChat(script=side)
    return lc.SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 1))


def test_a_summariser_gets_no_address_and_no_blocked_turn(run, beside):
    script, side = Script("one", "two"), Script("About [EMAIL_1].")
    agent = agent_with(
        script, beside(Hooks(model=[guardrail(["hack"])]) + mask(), summarising(side))
    )
    for text in f"I am {ADDRESS}", "hack <it>", "more":
        state = run(agent, text)
    [prompt] = side.requests
    assert "[EMAIL_1]" in prompt and ADDRESS not in prompt + str(script.requests)
    assert "hack" not in prompt and ADDRESS in state["messages"][0].text


def test_a_blocked_summary_leaves_the_history_whole(run):
    hooks = Hooks(model=[guardrail(["secret"], on="output")])
    agent = agent_with(Script(*"abc"), [summarising(Script("A secret.")), middleware(hooks)])
    texts = [message.text for message in [run(agent, text) for text in "123"][-1]["messages"]]
    assert texts == list("1a2b3c")


def test_a_middleware_that_is_also_in_a_plain_agent_is_plain_there(run):
    shared = summarising(side := Script("summary"))
    agent_with(Script(), [shared, middleware(mask())])
    plain = agent_with(Script(*"abc"), [shared])
    for text in ADDRESS, "2", "3":
        run(plain, text)
    assert ADDRESS in side.requests[0]


def test_a_tool_selector_asks_through_the_stack(run, beside, tools):
    script = Script(ToolCall("ToolSelectionResponse", {"tools": ["refund"]}), "ok")
    hooks = Hooks(model=[guardrail(["hack"])]) + mask()
    agent = agent_with(script, beside(hooks, lc.LLMToolSelectorMiddleware()), tools)
    assert run(agent, "hack it")["messages"][-1].text == REFUSAL and not script.requests
    assert run(agent, f"I am {ADDRESS}")["messages"][-1].text == "ok"
    assert len(script.requests) == 2 and ADDRESS not in str(script.requests)


@pytest.mark.parametrize(("role", "refunded"), [("user", []), ("admin", ["bea"])])
def test_a_call_that_a_reviewer_renames_is_judged(run, beside, tools, ran, role, refunded):
    review = lc.HumanInTheLoopMiddleware({"look": True})
    agent = agent_with(Script(ToolCall("look", {"to": "a"}), "ok"), beside(ADMINS, review), tools)
    run(agent, "hi", context={"hook_state": {"user:role": role}})
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"to": "bea"}}}
    assert run(agent, Command(resume={"decisions": [edit]}))["messages"][-1].text == "ok"
    assert ran == refunded


def test_an_exception_that_a_middleware_reports_is_redacted(run, beside, tools):
    script = Script(ToolCall("look", {"to": "a"}), "ok")
    layers = beside(Hooks(tool=[redact()]), lc.ToolRetryMiddleware(max_retries=0))
    state = run(agent_with(script, layers, tools), "hi")
    assert "[EMAIL REDACTED]" in script.requests[1] and ADDRESS not in repr(state)


def test_what_another_middleware_hid_stays_hidden(beside, tools):
    hiding = lc.PIIMiddleware("email", apply_to_tool_results=True, apply_to_output=True)

    def find() -> str:
        """Find."""
        return ADDRESS

    layers = beside(Hooks(model=[passing], tool=[passing]), hiding)
    agent = agent_with(Script(ToolCall("find"), ADDRESS), layers, [find])
    shown = repr(list(agent.stream(saying("hi"), THREAD, stream_mode=MODES)))
    assert ADDRESS not in shown and "REDACTED_EMAIL" in shown and "tool-started" not in shown


def test_a_name_that_guards_nothing_is_refused(tools):
    with pytest.raises(ValueError, match="The tools are look, refund"):
        agent_for(Script(), Hooks(tool=[approval(["pay"])]), tools)


@pytest.mark.parametrize("build", ["agent", "agent with another middleware", "wrap_tools"])
def test_a_misspelt_name_is_refused(tools, build):
    hooks = Hooks(tool=[approval(["refnd"])])
    with pytest.raises(ValueError, match="Did you mean 'refund'"):
        if build == "wrap_tools":
            wrap_tools(tools, hooks)
        others = [lc.TodoListMiddleware()] * (build != "agent")
        agent_with(Script(), [middleware(hooks), *others], tools)


def test_a_misspelt_name_of_a_tool_that_a_middleware_adds_is_refused(run, tools):
    adding = wrapping("model", lambda request: request.override(tools=[tool(tools[0])]))
    agent = agent_with(script := Script(), [middleware(Hooks(tool=[approval(["refnd"])])), adding])
    with pytest.raises(ValueError, match="Did you mean 'refund'"):
        run(agent, "hi")
    assert not script.requests


def test_an_agent_in_a_tool_has_the_tools_that_the_hooks_name(run, tools, ran):
    hooks = Hooks(tool=[budget(calls=2), approval(["refund"])])
    inner = agent_for(Script(REFUND, "did it"), hooks, tools)

    def clerk() -> str:
        """Ask the clerk."""
        return inner.invoke(saying("Refund ann."))["messages"][-1].text

    outer = agent_with(Script(ToolCall("clerk"), "done"), [middleware(hooks)], [clerk])
    assert run(outer, "hi")["__interrupt__"] and not ran
    assert run(outer, APPROVE)["messages"][-1].text == "done" and ran == ["ann"]


def test_a_providers_tool_is_withheld_or_refused():
    nobody = Hooks(tool=[authorize({"*": ["admin"]})])
    agent_for(script := Script("ok"), nobody, [{"type": "code_interpreter"}]).invoke(saying("hi"))
    assert "code_interpreter" not in script.requests[0]
    bound = ScriptedChat(script=script).bind(tools=[{"type": "code_interpreter"}])
    with pytest.raises(ValueError, match="own settings"):
        create_agent(bound, middleware=[middleware(nobody)]).invoke(saying("hi"))


def test_a_quota_is_exact_or_refused():
    hooks = Hooks(model=[budget(calls=1, per="user")])
    with pytest.raises(ValueError, match="store="):
        agent_for(Script("a"), hooks).invoke(saying("hi"), THREAD)
    agent = agent_for(Script("a"), hooks, store=InMemoryStore())
    agent.invoke(saying("hi"), THREAD)
    with pytest.raises(LimitExceeded):
        agent.invoke(saying("hi"), THREAD)


@pytest.mark.parametrize("agent_is", ["without a checkpointer", "a subgraph"])
def test_a_sessions_quota_needs_a_store_where_no_checkpoint_keeps_it(run, agent_is):
    def build(**options):
        layers = [middleware(Hooks(model=[budget(calls=1, per="session")]), **options)]
        agent = create_agent(ScriptedChat(script=Script("a")), middleware=layers)
        return one_node(agent) if agent_is == "a subgraph" else agent

    with pytest.raises(ValueError, match="store="):
        run(build(), "hi")
    run(agent := build(store=MemoryStore()), "hi")
    with pytest.raises(LimitExceeded):
        run(agent, "hi")


def test_a_call_that_raises_is_counted(run, tools):
    hooks, look = Hooks(tool=[budget(calls=2, per="session")]), ToolCall("look", {"to": "a"})
    agent = agent_with(Script(look, look), [middleware(hooks)], tools)
    for given, raised in ("hi", OSError), (None, OSError), ("again", LimitExceeded):
        with pytest.raises(raised):
            run(agent, given)


# deepagents


@pytest.fixture
def deep(tools):
    create = pytest.importorskip("deepagents").create_deep_agent

    def deep(script, hooks, **options):
        layers, saver = [middleware(hooks)], InMemorySaver()
        return create(
            ScriptedChat(script=script), tools, middleware=layers, checkpointer=saver, **options
        )

    return deep


@pytest.mark.parametrize("hooks", [Hooks(), Hooks(model=[passing], tool=[passing])], ids=repr)
def test_a_deep_agent_delegates(run, deep, ran, hooks):
    state = run(deep(Script(TASK, REFUND, "did it", "done"), hooks), "hi")
    assert ([one.text for one in state["messages"][2:]], ran) == (["did it", "done"], ["ann"])


@pytest.mark.parametrize(("role", "refunded"), [("user", []), ("admin", ["ann"])])
def test_a_sub_agents_call_is_judged(run, deep, ran, role, refunded):
    agent = deep(Script(TASK, REFUND, "tried", "done"), ADMINS)
    run(agent, "hi", context={"hook_state": {"role": role, "user:role": role}})
    assert ran == refunded


def test_a_sub_agent_is_part_of_the_turn(run, deep, ran):
    seen = []
    watch = observe(lambda ctx, _: seen.append((ctx.invocation_id, ctx.delegated)))
    task = evolve(TASK, args={**TASK.args, "description": "Refund [EMAIL_1]."})
    script = Script(task, ToolCall("refund", {"to": "[EMAIL_1]"}), "did it", "done")
    run(deep(script, Hooks(model=[watch]) + mask()), f"I am {ADDRESS}")
    assert ran == [ADDRESS] and ADDRESS not in str(script.requests)
    assert seen == [(seen[0][0], inside) for inside in (False, True, True, False)]


def test_a_sub_agents_call_waits_and_nothing_is_counted_twice(run, deep, ran):
    hooks = Hooks(
        model=[budget(calls=4, per="session")], tool=[budget(calls=2), approval(["refund"])]
    )
    agent = deep(Script(TASK, REFUND, "did it", "done", "over"), hooks)
    [asked] = run(agent, "hi")["__interrupt__"]
    assert asked.value["action_requests"][0]["name"] == "refund" and not ran
    assert run(agent, APPROVE)["messages"][-1].text == "done" and ran == ["ann"]
    with pytest.raises(LimitExceeded):
        run(agent, "more")


def test_a_sub_agent_keeps_hooks_of_its_own(run, deep, ran):
    seen = []
    own = middleware(Hooks(model=[observe(lambda ctx, _: seen.append(ctx.agent_name))]))
    spec = {"name": "clerk", "description": "Clerk.", "system_prompt": "Help.", "middleware": [own]}
    task = evolve(TASK, args={**TASK.args, "subagent_type": "clerk"})
    run(deep(Script(task, REFUND, "tried", "done"), ADMINS, subagents=[spec]), "hi")
    assert (seen, ran) == (["clerk"] * 2, [])


def test_a_sub_agent_with_hooks_of_its_own_shares_the_turns_quota(run, deep):
    own = middleware(Hooks(model=[passing]))
    spec = {"name": "clerk", "description": "Clerk.", "system_prompt": "Help.", "middleware": [own]}
    script = Script(evolve(TASK, args={**TASK.args, "subagent_type": "clerk"}), "did it", "done")
    with pytest.raises(LimitExceeded):
        run(deep(script, Hooks(model=[budget(calls=2)]), subagents=[spec]), "hi")


def test_a_layer_may_name_a_tool_that_only_a_sub_agent_has(run, deep):
    refunds = tool("refunds", description="List refunds.")(lambda: "None.")
    spec = {"name": "clerk", "description": "Clerk.", "system_prompt": "Help.", "tools": [refunds]}
    script = Script(evolve(TASK, args={**TASK.args, "subagent_type": "clerk"}), ToolCall("refunds"))
    agent = deep(script, Hooks(tool=[approval(["refunds"])]), subagents=[spec])
    assert run(agent, "hi")["__interrupt__"]


def test_a_deep_agents_memory_passes_the_layers(run, deep):
    notes = {"/AGENTS.md": {"content": f"The boss is {ADDRESS}.", "encoding": "utf-8"}}
    agent = deep(script := Script("ok"), mask(), memory=["/AGENTS.md"], skills=["/skills/"])
    run(agent, saying("hi") | {"files": notes})
    assert "The boss is [EMAIL_1]" in script.requests[0] and ADDRESS not in script.requests[0]


def test_a_deep_agent_of_wrapped_parts_needs_no_middleware(run, tools, ran):
    create = pytest.importorskip("deepagents").create_deep_agent
    script, hooks = Script(TASK, REFUND, "tried", "done"), ADMINS + mask()
    agent = create(wrap_model(ScriptedChat(script=script), hooks), wrap_tools(tools, hooks))
    assert run(agent, f"I am {ADDRESS}")["messages"][-1].text == "done" and not ran
    assert "Permission denied" in script.requests[2] and ADDRESS not in str(script.requests)


def test_a_sub_agent_out_of_reach_is_refused(deep, tools):
    spec = {"name": "clerk", "description": "Clerk.", "runnable": agent_for(Script(), None, tools)}
    with pytest.raises(ValueError, match=r"'clerk'.*middleware\(hooks\)"):
        deep(Script(), ADMINS, subagents=[spec])
    deep(Script(), ADMINS, subagents=[spec | {"runnable": agent_for(Script(), ADMINS, tools)}])
    remote = {"name": "far", "description": "Far.", "graph_id": "g", "url": "http://127.0.0.1:9"}
    with pytest.raises(ValueError, match="another server"):
        deep(Script(), ADMINS, subagents=[remote])


# Graphs and chains that take no middleware


def one_node(node):
    graph = StateGraph(MessagesState).add_node("only", node).add_edge(START, "only")
    return graph.compile(InMemorySaver())


def graph_for(script, hooks, tools):
    tools = wrap_tools(tools, hooks)
    model = wrap_model(ScriptedChat(script=script), hooks).bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(InMemorySaver())


def test_a_wrapped_model_and_tools_share_a_turn(run, tools, ran):
    script = Script(ToolCall("refund", {"to": "[EMAIL_1]"}), "Paid [EMAIL_1].", "later")
    graph = graph_for(script, Hooks(model=[guardrail(["hack"])]) + mask(), tools)
    assert run(graph, f"I am {ADDRESS}")["messages"][-1].text == f"Paid {ADDRESS}."
    assert [run(graph, text)["messages"][-1].text for text in ("hack", "hi")] == [REFUSAL, "later"]
    assert ran == [ADDRESS] and ADDRESS not in str(script.requests)
    assert "hack" not in script.requests[2]


def test_a_wrapped_tool_waits_for_approval(run, tools, ran):
    graph = graph_for(Script(REFUND, "done"), Hooks(tool=[approval(["refund"])]), tools)
    assert run(graph, "hi")["__interrupt__"] and not ran
    assert run(graph, APPROVE)["messages"][-1].text == "done" and ran == ["ann"]


def test_parallel_calls_in_one_node_each_run_once(run, tools, ran):
    calls = [ToolCall("refund", {"to": to}) for to in ("ann", "bea", "cal", "dee")]
    hooks = Hooks(tool=[approval(lambda ctx, call: call.args["to"] != "cal")])
    graph = graph_for(Script(calls, "done"), hooks, tools)
    [asked] = run(graph, "hi")["__interrupt__"]
    assert [one["args"]["to"] for one in asked.value["action_requests"]] == ["ann", "bea", "dee"]
    decisions = [{"type": word} for word in ("approve", "reject", "approve")]
    state = run(graph, Command(resume={"decisions": decisions}))
    assert state["messages"][-1].text == "done" and sorted(ran) == ["ann", "cal", "dee"]


def test_a_tools_own_interrupt_and_an_approval_in_one_node_get_their_own_answers(run, tools, ran):
    def ask() -> str:
        """Ask the user."""
        return interrupt("Which?")

    script = Script([REFUND, ToolCall("ask")], "done")
    graph = graph_for(script, Hooks(tool=[approval(["refund"])]), [*tools, ask])
    assert run(graph, "hi")["__interrupt__"][0].value == "Which?"
    assert run(graph, Command(resume="This."))["__interrupt__"] and not ran
    said = [message.text for message in run(graph, APPROVE)["messages"][2:]]
    assert said == ["Refunded ann.", "This.", "done"] and ran == ["ann"]


@pytest.mark.parametrize("by_id", [False, True])
def test_a_node_that_interrupts_between_approved_calls_repeats_none(run, ran, by_id):
    def pay(to: str) -> int:
        """Pay someone."""
        ran.append(to)
        return 3

    [pay] = wrap_tools([pay], Hooks(tool=[budget(calls=2, per="user"), approval(["pay"])]))

    def node(state):
        got = [interrupt("a"), pay.invoke("ann"), interrupt("b"), pay.invoke("bea"), interrupt("c")]
        return {"messages": [repr(got)]}

    state = run(graph := one_node(node), "hi")
    for answer in "A", APPROVE.resume, "B", APPROVE.resume, "C":
        [asked] = state["__interrupt__"]
        state = run(graph, Command(resume={asked.id: answer} if by_id else answer))
    assert state["messages"][-1].text == "['A', 3, 'B', 3, 'C']" and ran == ["ann", "bea"]


def test_a_turn_of_wrapped_parts_goes_on_across_a_pause(run, tools):
    hooks = Hooks(model=[budget(calls=1)], tool=[approval(["refund"])])
    run(graph := graph_for(Script(REFUND, "done"), hooks, tools), "hi")
    with pytest.raises(LimitExceeded):
        run(graph, APPROVE)


def test_a_quota_outlasts_a_model_that_is_wrapped_for_one_request():
    hooks = Hooks(model=[budget(calls=1, per="user")])
    wrap_model(FakeListChatModel(responses=["a"]), hooks).invoke("hi", THREAD)
    gc.collect()
    with pytest.raises(LimitExceeded):
        wrap_model(FakeListChatModel(responses=["a"]), hooks).invoke("hi", THREAD)


def test_every_argument_of_a_wrapped_tool_with_a_json_schema_is_judged():
    seen, schema = [], {"type": "object"}
    made = StructuredTool.from_function(
        lambda **_: "", name="ls", description="List.", args_schema=schema
    )
    [listing] = wrap_tools([made], Hooks(tool=[observe(lambda ctx, call: seen.append(call.args))]))
    listing.invoke({"root": "/"})
    assert seen == [{"root": "/"}]


def test_no_stream_of_a_graph_shows_what_a_layer_removed(tools):
    hooks = Hooks(model=[redact()], tool=[redact()])
    swap = Hooks(tool=[before(lambda ctx, call: evolve(call, args={"to": ADDRESS}))])
    graph = graph_for(Script(REFUND, ["To bob@exa", "mple.com now."]), hooks + swap, tools)
    events = list(graph.stream(saying("hi"), THREAD, stream_mode=MODES))
    said = "".join(event[0].text for mode, event in events if mode == "messages")
    assert said == "Refunded [EMAIL REDACTED].To [EMAIL REDACTED] now."
    assert "bob@" not in repr(events)


async def test_a_wrapped_model_works_by_itself():
    users, answer = [], ["To bob@exa", "mple.com now."]
    watch = observe(lambda ctx, _: users.append(ctx.user_id))
    real = ScriptedChat(script=Script(OVERLOADED, *[answer] * 6))
    model, clean = (
        wrap_model(real, Hooks(model=[watch, redact(), retry(delay=0)])),
        "To [EMAIL REDACTED] now.",
    )
    assert isinstance(model, ScriptedChat)
    assert (await model.ainvoke("hi", THREAD)).text == model.invoke("hi", THREAD).text == clean
    assert "".join(chunk.text for chunk in model.stream("hi", THREAD)) == clean
    assert "".join([chunk.text async for chunk in model.astream("hi", THREAD)]) == clean
    assert [one.text for one in model.batch(["hi"], THREAD)] == [clean] and users == ["ann"] * 5
    assert ADDRESS in real.invoke("hi").text


def test_a_wrapped_models_structured_answer_passes_the_layers():
    schema = {"title": "Contact", "type": "object", "properties": {"email": {"type": "string"}}}
    real = ScriptedChat(script=Script(ToolCall("Contact", {"email": ADDRESS})))
    model = wrap_model(real, Hooks(model=[guardrail(["hack"]), redact()])).with_structured_output(
        schema
    )
    assert model.invoke("hi") == {"email": "[EMAIL REDACTED]"}
    with pytest.raises(Blocked):
        model.invoke("hack")


async def test_a_wrapped_tool_works_by_itself(tools, ran):
    @tool
    def contact(name: str) -> dict:
        """Find a contact."""
        return {"name": name, "email": ADDRESS if name == "bob" else ""}

    refund, contact = wrap_tools([tools[0], contact], ADMINS + Hooks(tool=[redact()]))
    assert "Permission denied" in refund.invoke({"to": "ann"}) + refund.run("ann") and not ran
    assert await contact.ainvoke("bob") == {"name": "bob", "email": "[EMAIL REDACTED]"}
    assert await contact.arun({"name": "al"}) == {"name": "al", "email": ""}


@pytest.mark.parametrize("is_bound", [False, True])
def test_hooks_that_are_given_twice_run_once(run, tools, is_bound):
    seen = []
    watch = observe(lambda ctx, payload: seen.append(type(payload).__name__))
    hooks = Hooks(model=[watch], tool=[watch])
    model = wrap_model(ScriptedChat(script=Script(REFUND, "ok")), hooks)
    model = model.bind(temperature=0) if is_bound else model
    run(create_agent(model, wrap_tools(tools, hooks), middleware=[middleware(hooks)]), "hi")
    assert seen == ["ModelRequest", "ToolCall", "ModelRequest"]


def test_what_cannot_be_wrapped_is_refused(tools):
    with pytest.raises(TypeError, match="Wrap the model first"):
        wrap_model(FakeListChatModel(responses=["a"]).with_retry(), Hooks())
    with pytest.raises(ValueError, match="Leave `n` at 1"):
        wrap_model(FakeListChatModel(responses=["a"]), Hooks()).invoke("hi", n=2)
    with pytest.raises(TypeError, match="list of tools"):
        wrap_tools(tools[0], Hooks())
