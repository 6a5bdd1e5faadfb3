"""A wrong set-up is refused, and a refusal says who made it."""

import pytest
from returns.result import Failure, Success

from middlewares import approval, authorize, cache, check_args, guardrail, hide_tools
from pipeline import (
    Agent,
    Blocked,
    Crashed,
    Denied,
    Hooks,
    HookWarning,
    Loop,
    ModelRequest,
    ModelResponse,
    Parallel,
    Runner,
    Set,
    Stack,
    Tool,
    ToolCall,
    ToolResult,
    Usage,
    Verdict,
    before,
    describe,
    fail_open,
    guard,
    metered,
    when,
)
from pipeline.testing import Scripted, context, probe
from tests.helpers import REQUEST, passing, runner_for


def issue_refund(amount: int = 1):
    return "refunded"


def search():
    return "found"


def agent(name="a", *answers, tools=(issue_refund, search), **options):
    return Agent(name, model=Scripted(*answers), tools=tools, **options)


@pytest.mark.parametrize("pattern", ["*", "*refund*", "ISSUE_*", " issue_refund "])
async def test_a_pattern_works_wherever_a_tool_is_named(pattern):
    for layer in (
        approval([pattern]),
        check_args(pattern, deny={"amount": [1]}),
        authorize({"search": ["user"], pattern: ["admin"]}),
    ):
        model = Scripted(ToolCall("issue_refund"), "done")
        await runner_for(model, tools=[issue_refund, search], tool=[layer]).run("go")
        assert "refunded" not in repr(model.requests[-1].messages)


def test_a_tools_own_rule_comes_before_a_pattern_and_all_patterns_must_agree():
    rule = authorize({"*": ["user"], "get_*": ["user"], "*_key": ["admin"], "get_my_key": ["user"]})
    names = ["look", "get_time", "get_key", "get_my_key"]
    assert [bool(probe(rule, ToolCall(name)).reached) for name in names] == [1, 1, 0, 1]


@pytest.mark.parametrize("name", ["refund_order", "delete_*"])
def test_a_name_that_guards_nothing_is_refused_unless_that_is_waived(name):
    with pytest.raises(ValueError, match="guards nothing") as refused:
        Runner(agent(), hooks=Hooks(tool=[approval([name])]))
    assert f"waive=['approval-names-{name}']" in str(refused.value)
    Runner(agent(), hooks=Hooks(tool=[approval([name])], waive=[f"approval-names-{name}"]))


def test_a_name_may_belong_to_any_agent_with_the_layer_or_to_a_tool_known_later():
    class Later:
        async def list_tools(self): ...
        async def aclose(self): ...

    hooks = Hooks(tool=[approval(["issue_refund"])])
    looker = agent("b", tools=[search], hooks=hooks)
    assert Runner(agent(hooks=hooks, handoffs=[looker])).agent.name == "a"
    assert Runner(agent(tools=[search, Later()], hooks=hooks)).agent.name == "a"


def test_a_rule_for_a_handoff_must_be_on_the_handoff_stack():
    rule, root = authorize({"transfer_to_b": ["admin"]}), agent(handoffs=[agent("b")])
    with pytest.raises(ValueError, match="Guard it on the `handoff` stack"):
        Runner(root, hooks=Hooks(tool=[rule]))
    Runner(root, hooks=Hooks(tool=[rule], handoff=[rule]))


def test_a_layer_that_would_never_run_is_refused():
    hooks = Hooks(tool=[approval(["*"])])
    with pytest.raises(ValueError, match="approval would never run"):
        Runner(Parallel("all", [agent()], hooks=hooks))
    Runner(Parallel("all", [agent(hooks=hooks)], hooks=hooks))
    with pytest.raises(ValueError, match="not the runner's root"):
        Runner(Parallel("all", [agent(hooks=Hooks(run=[guardrail(["x"])]))]))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Hooks(tool=[cache(["issue_refund"]), authorize({"search": ["user"]})]),
        lambda: Hooks(tool=[authorize({"*": ["user"], "refund_order": ["admin"]})]),
        lambda: Hooks(tool=[approval([])]),
        lambda: Hooks(handoff=[authorize({"transfer_to_biling": ["admin"]})]),
        lambda: Hooks(handoff=[authorize({"billing": ["admin"]})]),
        lambda: Hooks(tool=[authorize({"hr": ["user"]}), cache(["hr"])]),
    ],
)
def test_other_ways_round_a_policy_are_refused(build):
    root = agent(tools=[issue_refund, search, agent("hr")], handoffs=[agent("billing")])
    with pytest.raises(ValueError, match=r"waive|is empty"):
        Runner(root, hooks=build())


async def test_a_bare_function_that_denies_keeps_a_providers_tool_out():
    async def no_code(ctx, call, next):
        return Failure(Denied()) if call.name == "code" else await next(ctx, call)

    root = agent("a", "hi", provider_tools=[{"code": {}}, {"maps": {}}])
    await Runner(root, hooks=Hooks(tool=[no_code])).run("go")
    assert root.model.requests[0].provider_tools == [{"maps": {}}]


async def test_a_stack_round_any_handler_judges_a_changed_call_again():
    stack = Stack(authorize({"look": ["user"]}), before(lambda ctx, call: ToolCall("pay")))
    result = await stack.wrap(lambda ctx, call: Success(ToolResult(1)))(context(), ToolCall("look"))
    assert isinstance(result.failure(), Denied)


def test_a_waiver_that_is_no_longer_needed_is_pointed_out():
    with pytest.warns(HookWarning, match="Remove it"):
        Runner(agent(), hooks=Hooks(waive=["cache-outside-guardrail"]))


def test_a_misspelt_role_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'policy'"):
        describe("mine", roles=["polcy"])


async def test_hooks_on_both_a_runner_and_its_agent_run_once():
    calls = []
    hooks = Hooks(model=[guard(lambda ctx, request: calls.append(1))])
    await Runner(agent("a", "hi", hooks=hooks), hooks=hooks).run("go")
    assert calls == [1]


def no_consent(ctx, call=None):
    return ctx.load_artifact("consent") is None


@pytest.mark.parametrize(
    "layer",
    [
        when(no_consent, guard(lambda ctx, call: Denied())),
        approval(no_consent),
        authorize(lambda ctx, call: not no_consent(ctx)),
        check_args("*", deny={"x": no_consent}),
    ],
)
def test_a_plain_function_gets_a_context_that_blocks(layer):
    assert probe(layer, ToolCall("pay", {"x": 1})).reached == []


async def test_so_does_a_loops_condition():
    looping = Loop("loop", [agent("a", "once")], until=no_consent)
    assert (await Runner(looping).run("go")).unwrap().text == "once"


async def test_a_reply_names_each_refusal_with_no_trace():
    model = Scripted(ToolCall("issue_refund"), "hack")
    layers = {"tool": [passing, authorize({})], "model": [guardrail(["hack"], on="output")]}
    reply = (await runner_for(model, tools=[issue_refund], **layers).run("go")).unwrap()
    denial = "Permission denied: this user may not use issue_refund."
    assert reply.refusals[0] == Verdict("authorize", "tool", "refused", denial)
    assert [(it.layer, it.point) for it in reply.refusals[1:]] == [("guardrail", "model")]


async def test_a_refusal_in_other_words_is_still_its_makers():
    async def discreet(ctx, message, next):
        return (await next(ctx, message)).alt(lambda failure: Blocked("No."))

    refusing = describe("mine")(guard(lambda ctx, request: Blocked("Not for bob@example.com.")))
    reply = (await runner_for(Scripted(), run=[discreet], model=[refusing]).run("go")).unwrap()
    assert reply.refusals == (Verdict("mine", "model", "refused", "No."),)


def test_the_layer_that_misuses_next_is_the_one_named():
    async def careless(ctx, request, next):
        return await next(ctx, "hello")

    for payload in REQUEST, ToolCall("t"):
        crash = probe(Stack(careless, passing), payload).result.failure()
        assert isinstance(crash, Crashed) and crash.layer == "careless" and "str" in crash.message


async def test_usage_is_counted_once_for_each_real_call():
    usage = Usage(10, 0)

    async def shared(ctx, request):
        return Success(ModelResponse("hi", usage))

    async def summing(ctx, request):
        for _ in "ab":
            await metered(shared)(ctx, request)
        return Success(ModelResponse("hi", usage + usage))

    async def with_a_side_call(ctx, request):
        await metered(shared)(ctx, request)
        return Success(ModelResponse("hi", Usage(7, 0)))

    assert (await runner_for(with_a_side_call).run("go")).unwrap().usage == Usage(17, 0)
    branches = Parallel("all", [Agent(name, model=shared) for name in "abc"])
    assert (await Runner(branches).run("go")).unwrap().usage == Usage(30, 0)
    assert (await runner_for(summing).run("go")).unwrap().usage == Usage(20, 0)
    assert probe(passing, REQUEST, ModelResponse("hi", usage)).usage == usage


def test_a_hidden_tool_is_named_by_no_setting():
    tools = [Tool(name, "", {}, print) for name in ("look", "pay")]
    settings = {
        "tool_choice": {"type": "function", "function": {"name": "pay"}},
        "tool_config": {"function_calling_config": {"allowed_function_names": ["pay", "look"]}},
    }
    request = ModelRequest("hi", tools=tools, settings=settings)
    (sent,) = probe(hide_tools({"look": ["user"]}), request).reached
    assert "pay" not in repr(sent.settings) and "look" in repr(sent.settings)


async def test_a_rehearsal_leaves_nothing():
    async def trying(ctx, call, next):
        trial = await ctx.rehearsing().apply(Set("seen", True))
        await trial.save_artifact("notes", "hi")
        assert trial.rehearsal and trial.state["seen"] and await ctx.list_artifacts() == []
        return Failure(Denied())

    seen = await probe(fail_open(trying), ToolCall("t"), ctx=context())
    assert (seen.result, seen.state, seen.effects) == (Failure(Denied()), {}, [])
