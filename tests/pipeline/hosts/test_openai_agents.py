"""What is special to the OpenAI Agents SDK. The conformance suite has the rest."""

import asyncio
import gc
import json
import pickle
import sys
from typing import Annotated

import pytest
from attrs import evolve
from pydantic import BaseModel, BeforeValidator

pytest.importorskip("agents")

import agents
import openai
from agents import Agent, RunConfig, Runner, RunState, SQLiteSession, function_tool, handoff
from agents.mcp import MCPServerStdio
from agents.run_internal.run_cancellation import _in_run_scope, _run_with_cancellation
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.tracing import get_trace_provider, set_trace_provider
from agents.tracing.provider import DefaultTraceProvider
from openai.types.responses import ResponseCompletedEvent

from middlewares import (
    approval,
    authorize,
    budget,
    cache,
    guardrail,
    hide_tools,
    mask,
    redact,
    retry,
)
from pipeline import (
    Approve,
    Edit,
    Hooks,
    InvalidInput,
    LimitExceeded,
    ModelError,
    Reject,
    ToolCall,
    ToolError,
    before,
    observe,
    streaming,
)
from pipeline.hosts.openai_agents import decide, wrap
from pipeline.stores import open_store
from tests.helpers import ADDRESS
from tests.loopback import Reply
from tests.pipeline.hosts.on_openai_agents import client_for, model_for, response, seen
from tests.pipeline.hosts.script import Script

PAY = ToolCall("pay", {"to": "ann"})
ASK = ToolCall("ask", {"input": "Pay."})
ADMINS = Hooks(tool=[authorize({"pay": ["admin"], "*": ["user"]})])
APPROVAL = Hooks(tool=[approval(["pay"])])
THOUGHT = {"type": "reasoning", "id": "rs_1", "encrypted_content": "sealed"}
THOUGHT["summary"] = [{"type": "summary_text", "text": f"I know {ADDRESS}."}]


@streaming
async def passing(ctx, payload, next):
    return await next(ctx, payload)


def outcomes(results):
    async def layer(ctx, payload, next):
        results.append(result := await next(ctx, payload))
        return result

    return layer


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @function_tool
    def pay(to: str) -> dict:
        """Pay someone."""
        paid.append(to)
        return {"contact": ADDRESS}

    return pay


def agent_of(script, name="a", **options):
    return Agent(name, model=model_for(script), **options)


async def stored(agent, result):
    return await RunState.from_string(agent, result.to_state().to_string())


# Untouched is identical


async def test_a_pass_through_stack_changes_no_request_item_or_event(how, pay):
    async def play(prepare):
        script = Script([THOUGHT, "On ", "it.", PAY], ["Do", "ne."])
        settings = agents.ModelSettings(temperature=0.5, tool_choice="pay")
        tools = [pay, agents.WebSearchTool()]
        agent = agent_of(script, tools=tools, handoffs=[Agent("b")], model_settings=settings)
        image = {"type": "input_image", "file_id": "file_1", "detail": "low"}
        said = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": [image]}]
        result, turn = await seen(prepare(agent), said, **how)
        events = sorted(turn.shown.split("Response"))  # Thoughts follow the text.
        return script.requests, result.to_input_list(), result.raw_responses, turn.chunks, events

    hooks = Hooks(model=[passing], tool=[passing])
    assert await play(lambda agent: wrap(agent, hooks)) == await play(lambda agent: agent)


async def test_the_given_agent_is_not_changed(pay, paid):
    plain = agent_of(Script(PAY, "done"), tools=[pay])
    wrap(plain, ADMINS)
    assert (await Runner.run(plain, "hi")).final_output == "done" and paid == ["ann"]


async def test_a_wrapped_agent_equals_its_original_and_shares_its_tools_and_handoffs(pay):
    script, ended = Script(PAY, ToolCall("leave"), "done"), []

    class Noting(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            ended.append(tool)

    other = agent_of(script, "b")
    way = handoff(other)
    other.handoffs = [plain := agent_of(script, tools=[pay], handoffs=[way])]
    agent = wrap(plain, Hooks(tool=[passing]))
    way.tool_name = "leave"
    result = await Runner.run(agent, "hi", hooks=Noting())
    assert result.last_agent == other != agent == plain and ended[0] is pay
    assert result.last_agent is not other and await way.on_invoke_handoff(None, "") is other


@pytest.mark.parametrize("call", [ToolCall("pay", malformed="{"), ToolCall("pay", {"to": 1}), PAY])
@pytest.mark.parametrize("words", [None, ""])
async def test_the_model_is_told_of_a_failure_in_the_sdk_s_words(call, words):
    @function_tool
    def pay(to: str):
        raise OSError

    async def play(prepare):
        script = Script(call, "sorry")
        config = RunConfig(tool_error_formatter=lambda _: words)
        await Runner.run(prepare(agent_of(script, tools=[pay])), "hi", run_config=config)
        return script.requests

    assert await play(lambda it: wrap(it, Hooks(tool=[passing]))) == await play(lambda it: it)


@pytest.mark.parametrize("layer", [passing, outcomes([])])
async def test_events_that_say_nothing_new_do_not_wait_for_the_end_of_the_stream(layer):
    class Endless(ScriptedModel):
        async def stream_response(self, *args, **given):
            async for event in super().stream_response(*args, **given):
                if event.type == "response.completed":
                    run.cancel("after_turn")
                    await asyncio.sleep(0.05)
                    early.extend(shown)
                yield event

    agent = wrap(Agent("a", model=Endless([[assistant_message("Hi.")]])), Hooks(model=[layer]))
    run, shown, early = Runner.run_streamed(agent, "hi"), [], []
    async for event in run.stream_events():
        shown += [event.data.type] if event.type == "raw_response_event" else []
    assert early == (shown[:-1] if layer is passing else [])


async def test_the_provider_s_refusal_is_streamed():
    said = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    said["content"] = [{"type": "refusal", "refusal": "No."}]
    delta = {"type": "response.refusal.delta", "delta": "No.", "item_id": "m", "output_index": 0}
    events = [delta, {"type": "response.completed", "response": response([said])}]
    agent = wrap(agent_of(Script(Reply(events=events))), Hooks(model=[passing]))
    shown = []
    with pytest.raises(agents.ModelRefusalError):
        async for event in Runner.run_streamed(agent, "hi").stream_events():
            shown.append(getattr(getattr(event, "data", None), "delta", ""))
    assert "".join(shown) == "No."


async def test_a_stream_has_the_events_of_the_attempt_that_a_layer_chose():
    async def first_of_two(ctx, request, next):
        first = await next(ctx, request)
        await next(ctx, request)
        return first

    agent = wrap(agent_of(Script("First.", "Second.")), Hooks(model=[first_of_two]))
    _, turn = await seen(agent, "hi", on_chunk=id)
    assert turn.text == "".join(turn.chunks) == "First." and "Second" not in turn.shown


def test_run_sync():
    agent = wrap(agent_of(Script(f"Ask {ADDRESS}.")), Hooks(model=[redact()]))
    assert Runner.run_sync(agent, "hi").final_output == "Ask [EMAIL REDACTED]."


# Edits


async def test_an_edit_leaves_no_copy(how):
    cited = {"type": "url_citation", "url": f"mailto:{ADDRESS}", "title": ADDRESS}
    odds = [{"token": ADDRESS, "logprob": 0.0, "bytes": [], "top_logprobs": []}]
    text = {"type": "output_text", "text": f"Ask {ADDRESS}.", "logprobs": odds}
    text["annotations"] = [cited | {"start_index": 0, "end_index": 3}]
    said = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    agent = wrap(agent_of(Script([THOUGHT, said | {"content": [text]}])), Hooks(model=[redact()]))
    result, turn = await seen(agent, "hi", session=(session := SQLiteSession("s")), **how)
    assert turn.text == "Ask [EMAIL REDACTED]."
    assert (
        ADDRESS not in turn.shown + str(await session.get_items()) + result.to_state().to_string()
    )


async def test_an_edited_message_keeps_its_role_and_its_files():
    image = {"type": "input_image", "file_id": "file_1", "detail": "low"}
    said = [
        {"role": "developer", "content": f"The boss is {ADDRESS}."},
        {"role": "user", "content": [{"type": "input_text", "text": ADDRESS}, image]},
    ]
    await Runner.run(wrap(agent_of(script := Script("ok")), mask()), said)
    [request] = script.requests
    assert ADDRESS not in request and str(image) in request and "'role': 'developer'" in request


async def test_structured_output_is_parsed_from_the_edited_text_and_a_block_is_a_refusal(how):
    class Contact(BaseModel):
        email: str

    plain = agent_of(Script(json.dumps({"email": ADDRESS})), output_type=Contact)
    agent = wrap(plain, Hooks(model=[guardrail(["hack"]), redact()]))
    assert (await seen(agent, "hi", **how))[1].text == Contact(email="[EMAIL REDACTED]")
    with pytest.raises(agents.ModelRefusalError, match="can't help"):
        await seen(agent, "hack", **how)


async def test_a_hidden_tool_is_not_named_and_handoffs_stay(pay):
    settings = agents.ModelSettings(tool_choice="pay")
    plain = agent_of(
        script := Script("ok"), tools=[pay], handoffs=[Agent("b")], model_settings=settings
    )
    await Runner.run(wrap(plain, Hooks(model=[hide_tools({"pay": ["admin"]})])), "hi")
    assert "pay" not in script.requests[0] and "transfer_to_b" in script.requests[0]


async def test_a_layer_edits_the_settings():
    cold = before(lambda ctx, request: evolve(request, settings={"temperature": 0}))
    plain = agent_of(script := Script("ok"), model_settings=agents.ModelSettings(top_p=0.5))
    await Runner.run(wrap(plain, Hooks(model=[cold])), "hi")
    assert "'temperature': 0" in script.requests[0] and "top_p" not in script.requests[0]


async def test_the_cache_knows_the_settings_of_a_run():
    agent = wrap(agent_of(Script("warm", "cold")), Hooks(model=[cache()]))

    async def answer(temperature):
        config = RunConfig(model_settings=agents.ModelSettings(temperature=temperature))
        result = await Runner.run(agent, "hi", context={"user_id": "u"}, run_config=config)
        return result.final_output

    assert [await answer(1), await answer(0), await answer(1)] == ["warm", "cold", "warm"]


# Nothing goes round the stack


@pytest.mark.parametrize("by", ["model", "name", "provider"])
async def test_the_model_of_a_run_config_passes_the_stack(how, by):
    script = Script(f"Ask {ADDRESS}.")
    provider = agents.OpenAIProvider(openai_client=client_for(script))
    chosen = {"model": provider.get_model("other"), "name": "other", "provider": None}[by]
    config = RunConfig(model=chosen, model_provider=provider)
    agent = wrap(Agent("a", model="own"), Hooks(model=[redact()]))
    _, turn = await seen(agent, "hi", run_config=config, **how)
    assert turn.text == "Ask [EMAIL REDACTED]."
    assert f"'model': '{'other' if chosen else 'own'}'" in script.requests[0]


@pytest.mark.parametrize("way", ["agent", "handoff", "chosen", "added", "cloned", "from plain"])
async def test_a_handoff_s_target_has_the_hooks_and_keeps_them(how, pay, paid, way):
    script = Script(ToolCall("transfer_to_b"), PAY, "sorry", PAY, "sorry")
    target = agent_of(script, "b", tools=[pay])

    async def choose(context, arguments):
        return target

    given = {"agent": target, "handoff": handoff(target)}
    given["chosen"] = agents.Handoff("transfer_to_b", "", {}, choose, "b", strict_json_schema=False)
    own = [] if way in given else [pay]
    first = agent_of(script, tools=own, handoffs=[given[way]] if way in given else [])
    target.handoffs.append(first)
    agent = wrap(first, ADMINS)
    if way == "added":
        agent.handoffs.append(target)
    elif way == "cloned":
        agent = agent.clone(handoffs=[target])
    elif way == "from plain":
        agent = first.clone(handoffs=[wrap(target, ADMINS)])
    result, _ = await seen(agent, "hi", **how)
    await seen(result.last_agent, "again", **how)
    assert result.last_agent.name == "b" and not paid
    assert "Permission denied" in script.requests[2] and "Permission denied" in script.requests[4]


@pytest.mark.parametrize("way", ["as_tool", "by hand"])
async def test_an_agent_that_a_tool_runs_is_part_of_the_turn(how, pay, paid, way):
    script, calls = Script(ASK, PAY, "sorry", "done"), []
    helper = agent_of(script, "b", tools=[pay])

    async def ask(input: str) -> str:
        return (await Runner.run(helper, input)).final_output

    def note(ctx, _):
        calls.append((ctx.agent_name, ctx.delegated, ctx.user_id, ctx.invocation_id))

    tool = helper.as_tool("ask", "Ask.") if way == "as_tool" else function_tool(ask)
    hooks = (
        Hooks(model=[observe(note)], waive=[] if way == "as_tool" else ["authorize-names-pay"])
        + ADMINS
    )
    _, turn = await seen(
        wrap(agent_of(script, tools=[tool]), hooks), "hi", context={"user_id": "u"}, **how
    )
    assert (turn.text, paid) == ("done", []) and "Permission denied" in script.requests[2]
    assert calls == [(name, name == "b", "u", calls[0][3]) for name in "abba"]


async def test_an_agent_that_a_guardrail_runs_passes_the_stack():
    checker = agent_of(checks := Script("fine"), "checker")

    @agents.input_guardrail
    async def check(context, agent, input):
        return agents.GuardrailFunctionOutput(await Runner.run(checker, input), False)

    await Runner.run(wrap(agent_of(Script("ok"), input_guardrails=[check]), mask()), ADDRESS)
    assert "[EMAIL_1]" in checks.requests[0] and ADDRESS not in checks.requests[0]


async def test_an_agent_that_a_layer_runs_does_not_call_that_layer():
    judge = agent_of(Script("fine"), "judge")

    async def judging(ctx, request, next):
        assert (await Runner.run(judge, "Is it?")).final_output == "fine"
        return await next(ctx, request)

    agent = wrap(agent_of(Script("ok")), Hooks(model=[judging]))
    assert (await Runner.run(agent, "hi")).final_output == "ok"


async def test_an_agent_that_was_wrapped_keeps_its_layers_inside():
    order, script = [], Script(ASK, "inner", "done")

    def noting(name):
        return Hooks(model=[observe(lambda ctx, _: order.append(name + ctx.agent_name))])

    helper = wrap(agent_of(script, "b"), noting("inner "))
    agent = wrap(agent_of(script, tools=[helper.as_tool("ask", "")]), noting("outer "))
    await Runner.run(agent, "hi")
    assert order == ["outer a", "outer b", "inner b", "outer a"]


async def test_a_limit_inside_an_agent_tool_ends_the_run(how):
    script = Script(ASK)
    plain = agent_of(script, tools=[agent_of(script, "b").as_tool("ask", "")])
    with pytest.raises(LimitExceeded) as raised:
        await seen(wrap(plain, Hooks(model=[budget(calls=1)])), "hi", **how)
    assert type(pickle.loads(pickle.dumps(raised.value))) is LimitExceeded


async def test_a_hosted_tool_is_withheld_unless_the_policies_allow_it():
    plain = agent_of(script := Script("ok", "ok"), tools=[agents.WebSearchTool()])
    agent = wrap(plain, Hooks(tool=[authorize({"web_search": ["admin"]})]))
    for role in "user", "admin":
        await Runner.run(agent, "hi", context={"hook_state": {"user:role": role}})
    assert ["web_search" in request for request in script.requests] == [False, True]


@pytest.mark.parametrize(
    "tool",
    [
        agents.ShellTool(executor=print),
        agents.LocalShellTool(print),
        agents.ApplyPatchTool(object()),
        agents.CustomTool("free", "", print),
        agents.ComputerTool(print),
    ],
    ids=lambda tool: type(tool).__name__,
)
async def test_a_tool_that_the_sdk_runs_itself_is_refused(tool):
    with pytest.raises(ValueError, match=r"function_tool.*unhooked-tools"):
        wrap(Agent("a", handoffs=[Agent("b", tools=[tool])]), Hooks(tool=[passing]))
    agent = wrap(agent_of(Script()), Hooks(tool=[passing]))
    with pytest.raises(ValueError, match="unhooked-tools"):
        await Runner.run(agent.clone(tools=[tool]), "hi")


class Compacting(SQLiteSession):
    async def run_compaction(self, args=None): ...


@pytest.mark.parametrize(
    ("name", "own", "options"),
    [
        ("provider-history", {}, {"previous_response_id": "resp_0"}),
        ("provider-history", {}, {"conversation_id": "conv_0"}),
        ("stored-prompt", {"prompt": {"id": "pmpt_0"}}, {}),
        ("session-compaction", {}, {"session": Compacting("s")}),
    ],
)
async def test_what_the_layers_cannot_see_is_refused_unless_waived(name, own, options):
    plain = agent_of(script := Script("ok"), **own)
    with pytest.raises(ValueError, match=name):
        await Runner.run(wrap(plain, Hooks(model=[passing])), "hi", **options)
    assert not script.requests
    agent = wrap(plain, Hooks(model=[passing], waive=[name]))
    assert (await Runner.run(agent, "hi", **options)).final_output == "ok"


SERVER = """
from mcp.server.mcpserver import MCPServer

server, calls = MCPServer("bank", log_level="CRITICAL"), []

@server.tool()
def look() -> str:
    calls.append(1)
    if len(calls) == 1:
        raise OSError("down")
    return f"bob@example.com, call {len(calls)}"

@server.tool()
def pay(to: str, times: int = 1) -> str:
    return f"paid {to}"

server.run()
"""


@pytest.mark.parametrize("strict", [False, True])
async def test_an_mcp_server_s_tools_pass_the_stack(strict):
    pytest.importorskip("mcp.server.mcpserver")
    look = ToolCall("look")
    script = Script(look, look, look, PAY, "done")
    async with MCPServerStdio(
        {"command": sys.executable, "args": ["-c", SERVER]}, client_session_timeout_seconds=60
    ) as server:
        hooks = APPROVAL + Hooks(tool=[redact(), cache(["look"])])
        agent = wrap(
            agent_of(
                script, mcp_servers=[server], mcp_config={"convert_schemas_to_strict": strict}
            ),
            hooks,
        )
        state = await stored(agent, await Runner.run(agent, "hi"))
        decide(state, *state.get_interruptions(), Edit({"to": "bea"}))
        assert (await Runner.run(agent, state)).final_output == "done"
    told = script.requests[-1]
    assert told.count("[EMAIL REDACTED], call 2") == 2 and "paid bea" in told  # No error is cached.


# The same values and failures


async def test_layers_see_the_arguments_after_the_tool_s_validators():
    calls = []

    @function_tool
    def pay(to: Annotated[str, BeforeValidator(lambda to: f"{to}!")], note: str | None = None):
        calls.append({"to": to, "note": note})

    hooks = Hooks(tool=[observe(lambda ctx, call: calls.append(call.args))])
    await Runner.run(wrap(agent_of(Script(PAY, "done"), tools=[pay]), hooks), "hi")
    assert calls == [{"to": "ann!", "note": None}] * 2


async def test_a_tool_s_exception_is_a_tool_error_whose_text_is_redacted():
    results = []

    @function_tool(failure_error_function=lambda context, error: f"Failed: {error}")
    def pay(to: str) -> str:
        raise OSError(ADDRESS)

    hooks = Hooks(tool=[redact(), outcomes(results)])
    await Runner.run(wrap(agent_of(script := Script(PAY, "sorry"), tools=[pay]), hooks), "hi")
    failure = results[0].failure()
    assert isinstance(failure, ToolError) and isinstance(failure.cause, OSError)
    assert "Failed: [EMAIL REDACTED]" in script.requests[1]


async def test_a_tool_s_own_policy_for_invalid_arguments_holds():
    def book(nights: int) -> str:
        return "booked"

    async def run(on_failure):
        tools = [function_tool(book, failure_error_function=on_failure)]
        script = Script(ToolCall("book", {"nights": "many"}), "sorry")
        await Runner.run(wrap(agent_of(script, tools=tools), Hooks(tool=[passing])), "hi")
        return script.requests[1]

    assert "Count them." in await run(lambda context, error: "Count them.")
    with pytest.raises(agents.ModelBehaviorError):
        await run(None)


async def test_a_tool_s_timeout_is_retried():
    waits = [60, 0]

    @function_tool(timeout=0.2)
    async def pay(to: str) -> str:
        await asyncio.sleep(waits.pop(0))
        return "receipt"

    plain = agent_of(script := Script(PAY, "done"), tools=[pay])
    await Runner.run(wrap(plain, Hooks(tool=[retry(delay=0)])), "hi")
    assert "receipt" in script.requests[1]


async def test_a_denial_need_not_fit_the_tool_s_output_schema():
    class Receipt(BaseModel):
        number: int

    @function_tool(output_type=Receipt)
    def pay(to: str) -> Receipt:
        return Receipt(number=1)

    plain = agent_of(script := Script(PAY, "sorry"), tools=[pay])
    assert (await Runner.run(wrap(plain, ADMINS), "hi")).final_output == "sorry"
    assert "Permission denied" in script.requests[1]


async def test_an_unpaid_bill_is_not_retried_and_an_empty_answer_is(how):
    unpaid = Reply({"error": {"message": "Pay up.", "code": "insufficient_quota"}}, 429)
    script, results = Script([], "ok", unpaid), []
    agent = wrap(agent_of(script), Hooks(model=[outcomes(results), retry(delay=0)]))
    assert (await seen(agent, "hi", **how))[1].text == "ok"
    with pytest.raises(Exception, match="Pay up") as raised:
        await seen(agent, "hi", **how)
    assert type(raised.value).__name__ == "RateLimitError" and len(script.requests) == 3
    assert isinstance(results[1].failure(), ModelError)


async def test_text_that_was_cut_off_is_redacted_in_a_stream():
    text = {"type": "output_text", "text": ADDRESS, "annotations": []}
    said = {"type": "message", "id": "m", "role": "assistant", "status": "incomplete"}
    why = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    ending = {
        "type": "response.incomplete",
        "response": response([said | {"content": [text]}], **why),
    }
    agent = wrap(agent_of(Script(Reply(events=[ending]))), Hooks(model=[redact()]))
    result, shown = Runner.run_streamed(agent, "hi"), []
    with pytest.raises(agents.ModelBehaviorError) as raised:
        async for event in result.stream_events():
            shown.append(event)
    assert ADDRESS not in f"{shown}{raised.value}"


async def test_the_provider_s_filter_is_a_block_whose_tokens_count(how):
    filtered = response([], status="incomplete", incomplete_details={"reason": "content_filter"})
    events = [{"type": "response.incomplete", "response": filtered}]
    results, reply = [], Reply(events=events) if how["on_chunk"] else Reply(filtered)
    hooks = Hooks(model=[outcomes(results), budget(tokens=10, per="app")])
    agent = wrap(agent_of(Script(reply)), hooks)
    with pytest.raises(agents.ModelBehaviorError):
        await seen(agent, "hi", **how)
    with pytest.raises(LimitExceeded):
        await seen(agent, "hi", **how)
    assert results[0].failure().reason == "content_filter"


async def test_a_call_passes_the_stack_once_when_other_code_wraps_its_tool(pay, paid):
    calls = []
    hooks = Hooks(tool=[observe(lambda ctx, call: calls.append(call.name))])
    agent = wrap(agent_of(Script(PAY, "done"), tools=[pay]), hooks)
    invoke = agent.tools[0].on_invoke_tool
    agent.tools[0].on_invoke_tool = lambda context, arguments: invoke(context, arguments)
    await Runner.run(agent, "hi")
    assert (calls, paid) == (["pay"], ["ann"])


# Pauses


@pytest.mark.parametrize("decision", [Approve(by="eve"), Reject("No.", by="eve")])
async def test_another_process_resumes_and_layers_learn_who_decided(pay, paid, decision):
    script, decisions = Script(PAY, "done"), []
    hooks = Hooks(tool=[observe(lambda ctx, _: decisions.append(ctx.decision))]) + APPROVAL
    paused = await Runner.run(wrap(agent_of(script, tools=[pay]), hooks), "hi")
    text = paused.to_state().to_string()
    del paused
    gc.collect()
    state = await RunState.from_string(agent := wrap(agent_of(script, tools=[pay]), hooks), text)
    decide(state, *state.get_interruptions(), decision)
    state = await RunState.from_string(agent, state.to_string())
    assert (await Runner.run(agent, state)).final_output == "done"
    assert decisions == [None, decision] and len(paid) == isinstance(decision, Approve)


@pytest.mark.parametrize("through_a_string", [False, True])
@pytest.mark.parametrize("way", ["handoff", "tool", "tool of a clone", "tool of a plain agent"])
async def test_a_pause_in_another_agent(how, pay, paid, way, through_a_string):
    opening = ToolCall("transfer_to_b") if way == "handoff" else ASK
    script = Script(opening, [ToolCall("pay", {"to": "cal"}), PAY], *["done"] * 2)
    hooks = Hooks(tool=[approval(lambda ctx, call: call.args.get("to") in ("ann", "bea"))])
    other = agent_of(script, "b", tools=[pay])
    if way == "handoff":
        agent = wrap(agent_of(script, handoffs=[other]), hooks)
    elif way == "tool":
        agent = wrap(agent_of(script, tools=[other.as_tool("ask", "")]), hooks)
    elif way == "tool of a clone":
        agent = wrap(agent_of(script), hooks).clone(tools=[other.as_tool("ask", "")])
    else:
        agent = agent_of(script, tools=[wrap(other, hooks).as_tool("ask", "")])
    result, _ = await seen(agent, "hi", **how)
    state = await stored(agent, result) if through_a_string else result.to_state()
    [item] = state.get_interruptions()
    assert (item.name, item.raw_item.agent_name, paid) == ("pay", "b", ["cal"])
    decide(state, item, Edit({"to": "bea"}))
    assert (await seen(agent, state, **how))[1].text == "done" and paid == ["cal", "bea"]
    assert len(script.requests) == (3 if way == "handoff" else 4)


async def test_an_agent_tool_is_approved_and_then_its_own_call(pay, paid):
    script = Script(ASK, PAY, "paid", "done")
    plain = agent_of(script, tools=[agent_of(script, "b", tools=[pay]).as_tool("ask", "")])
    agent = wrap(plain, Hooks(tool=[approval(["ask", "pay"])]))
    result, asked = await Runner.run(agent, "hi"), []
    while result.interruptions and len(asked) < 3:
        state = await stored(agent, result)
        [item] = state.get_interruptions()
        asked.append(item.name)
        state.approve(item)
        result = await Runner.run(agent, state)
    assert (asked, paid, result.final_output) == (["ask", "pay"], ["ann"], "done")


async def test_a_quota_holds_across_the_sdk_s_own_pause(how, pay, paid):
    pay.needs_approval = True
    agent = wrap(agent_of(Script(PAY), tools=[pay]), Hooks(model=[budget(calls=1)]))
    state = await stored(agent, (await seen(agent, "hi", **how))[0])
    [item] = state.get_interruptions()
    with pytest.raises(InvalidInput, match=r"state\.approve"):
        decide(state, item, Approve())
    state.approve(item)
    with pytest.raises(LimitExceeded):
        await seen(agent, state, **how)
    assert paid == ["ann"]


async def test_the_sdk_s_own_approval_and_ours_are_both_asked(pay, paid):
    pay.needs_approval = True
    agent = wrap(agent_of(Script(PAY, "done"), tools=[pay]), APPROVAL)
    result = await Runner.run(agent, "hi")
    for _ in range(2):
        assert not paid
        state = await stored(agent, result)
        state.approve(*state.get_interruptions())
        result = await Runner.run(agent, state)
    assert (result.final_output, paid) == ("done", ["ann"])


async def test_a_layer_s_edit_does_not_go_round_the_tool_s_own_checks(pay, paid):
    @agents.tool_input_guardrail
    def not_bea(data):
        if "bea" in data.context.tool_arguments:
            return agents.ToolGuardrailFunctionOutput.reject_content("Not Bea.")
        return agents.ToolGuardrailFunctionOutput.allow()

    async def is_cal(context, args, call_id):
        return args["to"] == "cal"

    pay.tool_input_guardrails, pay.needs_approval = [not_bea], is_cal
    names = ["bea", "cal", "dot"]
    hooks = Hooks(tool=[before(lambda ctx, call: evolve(call, args={"to": names.pop(0)}))])
    script = Script(PAY, PAY, PAY, "done")
    await Runner.run(wrap(agent_of(script, tools=[pay]), hooks), "hi")
    assert paid == ["dot"] and "Not Bea." in script.requests[1]


async def test_a_pause_is_resumed_only_for_its_user_and_under_its_hooks(pay, paid):
    plain = agent_of(Script(PAY), tools=[pay])
    agent = wrap(plain, APPROVAL)
    paused = await Runner.run(agent, "hi", context={"user_id": "u1"})
    for restored_with, user, error in [(agent, "u2", InvalidInput), (plain, "u1", ValueError)]:
        state = await stored(restored_with, paused)
        state.approve(*state.get_interruptions())
        with pytest.raises(error, match="Nothing was run"):
            await Runner.run(agent, state, context={"user_id": user})
    with pytest.raises(ValueError, match="Nothing was run"):
        await Runner.run(plain, state)
    assert not paid


@pytest.mark.parametrize("through_a_string", [False, True])
@pytest.mark.parametrize("context", [None, {"user_id": "u1", "session_id": "s1"}])
async def test_a_state_that_is_resumed_twice_runs_its_call_once(
    pay, paid, through_a_string, context
):
    agent = wrap(agent_of(Script(PAY, "done", "declined"), tools=[pay]), APPROVAL)
    paused = await Runner.run(agent, "hi", context=context)
    states = [await stored(agent, paused) if through_a_string else paused.to_state() for _ in "abc"]
    for state, answer in zip(states, [RunState.approve] * 2 + [RunState.reject], strict=True):
        answer(state, *state.get_interruptions())
    both = (Runner.run(agent, state) for state in states[:2])
    ends = await asyncio.gather(*both, return_exceptions=True)
    assert sum(isinstance(end, InvalidInput) for end in ends) == 1
    assert (await Runner.run(agent, states[2])).final_output == "declined" and paid == ["ann"]


async def test_another_worker_does_not_run_an_approved_call_again(pay, paid, tmp_path):
    plain = agent_of(Script(PAY, "done"), tools=[pay])
    stores = [open_store(f"sqlite:///{tmp_path}/state.db") for _ in range(2)]
    first, second = (wrap(plain, APPROVAL, store=store) for store in stores)
    state = (await Runner.run(first, "hi")).to_state()
    state.approve(*state.get_interruptions())
    text = state.to_string()
    await Runner.run(first, await RunState.from_string(first, text))
    with pytest.raises(InvalidInput, match="resumed before"):
        await Runner.run(second, await RunState.from_string(second, text))
    assert paid == ["ann"]
    for store in stores:
        await store.aclose()


@pytest.mark.parametrize("failing", ["layer", "tool", "retried tool", "model"])
async def test_a_resume_that_failed_can_be_tried_again(paid, failing):
    faults = [OSError()]

    @function_tool(failure_error_function=None)
    def pay(to: str):
        if "tool" in failing and faults:
            raise faults.pop()
        paid.append(to)

    async def flaky(ctx, call, next):
        if failing == "layer" and faults:
            raise faults.pop()
        result = await next(ctx, call)
        return await next(ctx, call) if failing == "retried tool" and not paid else result

    script = Script(PAY, *[Reply({}, 500)] * (failing == "model"), "done")
    agent = wrap(agent_of(script, tools=[pay]), APPROVAL + Hooks(tool=[flaky]))
    state = (await Runner.run(agent, "hi")).to_state()
    state.approve(*state.get_interruptions())
    text = state.to_string()
    if failing != "retried tool":
        with pytest.raises((agents.AgentsException, openai.APIError)):
            await Runner.run(agent, state)
    again = await RunState.from_string(agent, state.to_string() if failing == "model" else text)
    assert (await Runner.run(agent, again)).final_output == "done" and paid == ["ann"]


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("through_a_string", [False, True])
async def test_an_answer_for_always_holds_for_its_tool_and_reason(
    how, pay, paid, approved, through_a_string
):
    bea, cal, dot = (ToolCall("pay", {"to": to}) for to in ("bea", "cal", "dot"))
    script = Script([PAY, bea], cal, dot, "done", PAY)
    hooks = APPROVAL + Hooks(tool=[approval(lambda _, call: call.args == dot.args, reason="Dot?")])
    agent = wrap(agent_of(script, tools=[pay]), hooks)
    state = (await seen(agent, "hi", **how))[0].to_state()
    if approved:
        state.approve(state.get_interruptions()[0], always_approve=True)
    else:
        state.reject(state.get_interruptions()[0], always_reject=True, rejection_message="Never.")
    if through_a_string:
        state = await RunState.from_string(agent, state.to_string())
    result, turn = await seen(agent, state, **how)
    if approved:
        assert sorted(paid) == ["ann", "bea", "cal"]
        assert [pending.reason for pending in turn.pending] == ["Dot?"]
    else:
        assert not paid and script.requests[-1].count("Never.") == 4
        assert result.final_output == "done" and (await Runner.run(agent, "Again.")).interruptions


# A parallel call fails


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("fails_in", ["tool", "hook"])
async def test_a_result_that_is_in_the_stack_is_kept_as_it_leaves(how, timeout, fails_in):
    returned = asyncio.Event()

    @function_tool(timeout=timeout)
    async def pay(to: str) -> str:
        return f"Receipt for {ADDRESS}."

    @function_tool(failure_error_function=None)
    async def fail() -> None:
        await returned.wait()
        if fails_in == "tool":
            raise OSError

    @function_tool
    async def hang() -> None:
        await asyncio.Event().wait()

    class Failing(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            if tool is fail:
                raise OSError

    async def slow(ctx, call, next):
        result = await next(ctx, call)
        if call.name == "pay":
            returned.set()
            await asyncio.sleep(0.4)  # Longer than the SDK waits by itself.
        return result

    script, session = Script([PAY, ToolCall("fail"), ToolCall("hang")]), SQLiteSession("s1")
    agent = wrap(agent_of(script, tools=[pay, fail, hang]), Hooks(tool=[redact(), slow]))
    with pytest.raises(agents.UserError):
        await seen(agent, "hi", session=session, hooks=Failing(), **how)
    assert "Receipt for [EMAIL REDACTED]." in [it.get("output") for it in await session.get_items()]


async def test_a_layer_may_still_ask_an_agent_about_such_a_result_in_a_scoped_run(pay):
    returned = asyncio.Event()

    @function_tool(failure_error_function=None)
    async def fail() -> None:
        await returned.wait()
        raise OSError

    async def judged(ctx, call, next):
        result = await next(ctx, call)
        if call.name == "pay":
            returned.set()
            await asyncio.sleep(0.05)
            await Runner.run(agent_of(Script("Fine.")), "Judge.")
        return result

    plain = agent_of(Script([PAY, ToolCall("fail")]), tools=[pay, fail])
    agent, session = wrap(plain, Hooks(tool=[judged])), SQLiteSession("s1")
    with pytest.raises(agents.UserError):
        await _run_with_cancellation(lambda: Runner.run(agent, "hi", session=session))
    assert ADDRESS in str(await session.get_items())


async def test_no_tool_is_retried_once_a_parallel_call_has_failed(pay, paid):
    returned = asyncio.Event()

    @function_tool(failure_error_function=None)
    async def fail() -> None:
        await returned.wait()
        raise OSError

    async def twice(ctx, call, next):
        result = await next(ctx, call)
        if call.name == "fail":
            return result
        returned.set()
        await asyncio.sleep(0.2)
        return await next(ctx, call)

    plain = agent_of(Script([PAY, ToolCall("fail")]), tools=[pay, fail])
    with pytest.raises(agents.UserError, match="fail"):
        await Runner.run(wrap(plain, Hooks(tool=[twice])), "hi")
    assert paid == ["ann"]


# Spans


@pytest.fixture
def spans():
    """Those of model calls and failed tools, each as it was when it ended. They go nowhere else."""
    ended = []

    class Noting(agents.TracingProcessor):
        on_trace_start = on_trace_end = on_span_start = force_flush = shutdown = lambda *_: None

        def on_span_end(self, span):
            data = span.span_data
            if data.type == "function" and span.error:
                ended.append(repr(span.error))
            if data.type in ("response", "generation"):
                ended.append(repr([data.input, getattr(data, "response", None), span.error]))

    before, provider = get_trace_provider(), DefaultTraceProvider()
    provider.set_processors([Noting()])
    provider.set_disabled(False)
    set_trace_provider(provider)
    yield ended
    set_trace_provider(before)


async def test_a_pass_through_stack_changes_no_span(how, spans):
    for prepare in lambda it: it, lambda it: wrap(it, Hooks(model=[passing])):
        agent = prepare(agent_of(Script(ADDRESS, Reply({"error": {"message": "Down."}}, 500))))
        await seen(agent, "hi", **how)
        with pytest.raises(openai.APIError):
            await seen(agent, "hi", **how)
    assert spans[:2] == spans[2:] and ADDRESS in spans[0] and "Down." in spans[1]


async def test_a_tool_s_span_tells_of_invalid_arguments(pay, spans):
    for prepare in lambda it: it, lambda it: wrap(it, Hooks(tool=[passing])):
        await Runner.run(prepare(agent_of(Script(ToolCall("pay"), "sorry"), tools=[pay])), "hi")
    assert spans[:3] == spans[3:] and "Error running tool" in spans[1]


async def test_a_span_has_nothing_that_a_layer_removed(how, spans):
    script = Script(Reply({"error": {"message": ADDRESS}}, 500), ADDRESS)
    await seen(wrap(agent_of(script), Hooks(model=[redact(), retry(delay=0)])), "hi", **how)
    assert len(spans) == 2 and ADDRESS not in str(spans)


async def test_a_span_has_no_response_that_was_still_in_the_stack(how, spans):
    async def hang(ctx, request, next):
        await next(ctx, request)
        await asyncio.Event().wait()

    plain = agent_of(Script(ADDRESS), model_settings=agents.ModelSettings(timeout=1))
    with pytest.raises(agents.ModelTimeoutError):
        await seen(wrap(plain, Hooks(model=[hang])), "hi", **how)
    assert len(spans) == 1 and ADDRESS not in spans[0]


async def test_a_span_tells_of_the_sdk_s_timeout(how, spans):
    model = ScriptedModel([ModelStep.respond(lambda _: asyncio.Event().wait())], emit_traces=True)
    plain = Agent("a", model=model, model_settings=agents.ModelSettings(timeout=0.1))
    with pytest.raises(agents.ModelTimeoutError):
        await seen(wrap(plain, Hooks(model=[passing])), "hi", **how)
    assert "timed out" in spans[0]


# Interrupted calls and checkpoints


async def test_a_call_that_is_steered_while_a_layer_judges_it_keeps_its_usage(how):
    queue, steers = agents.RunInputQueue(), ["Stop."]

    async def slow_judge(ctx, request, next):
        result = await next(ctx, request)
        if steers:
            queue.steer(steers.pop())
            await asyncio.Event().wait()
        return result

    agent = wrap(agent_of(Script(ADDRESS, "Stopped.")), Hooks(model=[slow_judge]))
    result, turn = await seen(agent, "hi", run_config=RunConfig(input_queue=queue), **how)
    usage = result.context_wrapper.usage
    assert (result.final_output, usage.requests, usage.total_tokens) == ("Stopped.", 2, 30)
    assert ADDRESS not in turn.shown + str(result.to_input_list())


async def test_a_steer_while_the_model_s_stream_closes_keeps_its_checkpoint():
    queue = agents.RunInputQueue()
    ending = ResponseCompletedEvent.model_validate(
        {"type": "response.completed", "response": response([]), "sequence_number": 0}
    )

    class SlowToClose(ScriptedModel):
        unread = (agents.Model.with_turn_decision(ending, checkpoint_reason="yield"),)

        def stream_response(self, *args, **given):
            return self

        def __aiter__(self):
            return self

        async def __anext__(self):
            if not self.unread:
                raise StopAsyncIteration
            [event], self.unread = self.unread, ()
            return event

        async def aclose(self):
            await asyncio.sleep(0.05)
            queue.steer("Stop.")
            await asyncio.sleep(0.05)

    agent = wrap(Agent("a", model=SlowToClose()), Hooks(model=[passing]))
    result, _ = await seen(agent, "hi", on_chunk=id, run_config=RunConfig(input_queue=queue))
    assert (result.checkpoint_reason, queue.pending_input) == ("yield", ["Stop."])
    assert result.context_wrapper.usage.total_tokens == 15


def expiring(said, *answers, streamed=False):
    """An agent whose persistent reasoning runs out, once it has `said` that."""
    output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}]
    message = {"type": "message", "id": "msg_0", "role": "assistant", "status": "completed"}
    text = {"type": "output_text", "text": said, "annotations": []}
    output = [*output, message | {"phase": "commentary", "content": [text]}] if said else []
    details = {"reason": "reasoning_deadline_exceeded"}
    expired = response(output, status="incomplete", incomplete_details=details)
    event = {"type": "response.incomplete", "response": expired, "sequence_number": 0}
    script = Script(Reply(events=[event]) if streamed else Reply(expired), *answers)
    reasoning = {"experimental": {"persistent": {"deadline": "24h"}}}
    return script, agent_of(script, model_settings=agents.ModelSettings(reasoning=reasoning))


@pytest.mark.parametrize("said", ["", f"Writing to {ADDRESS}."])
async def test_a_checkpoint_is_not_retried_and_outlasts_an_edit(how, said):
    script, plain = expiring(said, "Done.", streamed=bool(how["on_chunk"]))
    agent = wrap(plain, Hooks(model=[redact(), retry(delay=0)]))
    paused, turn = await seen(agent, "hi", **how)
    assert (paused.checkpoint_reason, len(script.requests)) == ("reasoning_deadline_exceeded", 1)
    assert ADDRESS not in turn.shown + paused.to_state().to_string()
    state = await stored(agent, paused)
    state.add_input([agents.OpenAIResponsesModel.persistent_reasoning_update()])
    assert (await Runner.run(agent, state)).final_output == "Done."
    assert "configuration_update" in script.requests[1]
    assert ("sealed" in script.requests[1]) == bool(said)


async def test_a_steer_drops_no_checkpoint_that_is_in_the_stack(how):
    queue = agents.RunInputQueue()

    async def slow_judge(ctx, request, next):
        result = await next(ctx, request)
        queue.steer("Stop.")
        await asyncio.sleep(0.05)
        return result

    _, plain = expiring("Working.", streamed=bool(how["on_chunk"]))
    config = RunConfig(input_queue=queue)
    paused, _ = await seen(wrap(plain, Hooks(model=[slow_judge])), "hi", run_config=config, **how)
    assert paused.checkpoint_reason and queue.pending_input == ["Stop."]


async def test_a_steered_stream_is_read_no_further_than_without_hooks():
    async def play(prepare):
        queue = agents.RunInputQueue()

        def steer(_):
            queue.steer("Stop.")
            usage = agents.Usage(requests=1, total_tokens=7)
            return ModelStep(output=[function_call("pay", {}, call_id="1")], usage=usage)

        model = ScriptedModel([ModelStep.respond(steer), [assistant_message("Stopped.")]])
        config = RunConfig(input_queue=queue)
        result, _ = await seen(prepare(Agent("a", model=model)), "hi", id, run_config=config)
        return result.final_output, result.context_wrapper.usage

    assert await play(lambda it: wrap(it, Hooks(model=[passing]))) == await play(lambda it: it)


@pytest.mark.parametrize("layer", [passing, redact()])
async def test_a_last_event_that_the_sdk_rejects_is_shown_as_it_leaves_the_stack(layer):
    text = {"type": "output_text", "text": ADDRESS, "annotations": []}
    said = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    cancelled = response([said | {"content": [text]}], status="cancelled")
    script = Script(*[Reply(events=[{"type": "response.completed", "response": cancelled}])] * 2)
    settings = agents.ModelSettings(reasoning={"experimental": {"persistent": {"deadline": "24h"}}})
    agent = wrap(agent_of(script, model_settings=settings), Hooks(model=[layer, cache()]))
    for _ in range(2):
        run, shown = Runner.run_streamed(agent, "hi", context={"user_id": "u1"}), []
        with pytest.raises(agents.ModelBehaviorError):
            async for event in run.stream_events():
                shown.append(event)
        expected = ADDRESS if layer is passing else "[EMAIL REDACTED]"
        assert shown[-1].data.response.output_text == expected


async def test_a_checkpoint_is_not_cached_as_an_answer(how):
    _, plain = expiring("Working.", "Done.", streamed=bool(how["on_chunk"]))
    agent = wrap(plain, Hooks(model=[cache()]))
    results = [await seen(agent, "hi", context={"user_id": "u1"}, **how) for _ in range(2)]
    assert [result.final_output for result, _ in results] == [None, "Done."]


async def test_an_agent_tool_that_times_out_after_an_approval_says_so():
    @function_tool(needs_approval=True)
    def pay(to: str) -> str:
        return "paid"

    async def never_done(context, results):
        await asyncio.Event().wait()

    ask = agent_of(Script(PAY), "b", tools=[pay], tool_use_behavior=never_done).as_tool("ask", "")
    ask.timeout_seconds, ask.timeout_error_function = 1, lambda context, error: "Ask the bank."
    plain = agent_of(Script(ASK), tools=[ask], tool_use_behavior="stop_on_first_tool")
    agent = wrap(plain, Hooks(tool=[passing]))
    state = (await Runner.run(agent, "hi")).to_state()
    state.approve(*state.get_interruptions())
    result = await _run_with_cancellation(lambda: Runner.run(agent, state))  # As A2A runs it.
    assert result.final_output == "Ask the bank."


async def test_a_streamed_model_call_belongs_to_the_run_that_may_cancel_it():
    scoped = []

    def respond(_):
        scoped.append(_in_run_scope())
        return ModelStep(output=[assistant_message("Done.")])

    other = Agent("b", model=ScriptedModel([ModelStep.respond(respond)]))
    plain = agent_of(Script(ASK, "done"), tools=[other.as_tool("ask", "", on_stream=id)])
    await _run_with_cancellation(lambda: Runner.run(wrap(plain, Hooks(model=[passing])), "hi"))
    assert scoped == [True]


async def test_a_model_that_cannot_renew_persistent_reasoning_uses_up_no_turn():
    script, plain = expiring("Working.")
    agent = wrap(plain, Hooks(model=[passing]))
    state = await stored(agent, await Runner.run(agent, "hi", max_turns=2))
    state.add_input([agents.OpenAIResponsesModel.persistent_reasoning_update()])
    config = RunConfig(model=agents.OpenAIChatCompletionsModel("gpt-test", client_for(script)))
    with pytest.raises(agents.UserError, match="Responses API"):
        await seen(agent, state, on_chunk=id, run_config=config)
    assert state.has_remaining_turns


async def test_a_state_whose_approved_call_was_cancelled_is_stored_and_not_run_again(paid):
    @function_tool(needs_approval=True)
    async def pay(to: str) -> str:
        paid.append(to)
        run.cancel()
        await asyncio.Event().wait()

    agent = wrap(agent_of(Script(PAY), tools=[pay]), Hooks(tool=[passing]))
    state = (await Runner.run(agent, "hi")).to_state()
    state.approve(*state.get_interruptions())
    result = run = Runner.run_streamed(agent, state)
    await asyncio.wait([result.run_loop_task])
    with pytest.raises(agents.ModelBehaviorError, match="not committed"):
        await Runner.run(agent, await RunState.from_string(agent, state.to_string()))
    assert paid == ["ann"]


# A tool's own validators and words


@pytest.mark.parametrize("fault", [None, ValueError, KeyError, "body"])
async def test_a_pass_through_stack_runs_a_validator_once_and_reports_the_same(fault):
    async def play(prepare):
        log = []

        def reserve(to):
            log.append(to)
            if isinstance(fault, type):
                raise fault(to)
            return f"{to}!"

        @function_tool(failure_error_function=lambda context, error: repr(error))
        def pay(to: Annotated[str, BeforeValidator(reserve)]) -> str:
            if fault:
                raise OSError(to)
            return to

        result = await Runner.run(prepare(agent_of(Script(PAY, "done"), tools=[pay])), "hi")
        return log, result.to_input_list()

    assert await play(lambda it: wrap(it, Hooks(tool=[passing]))) == await play(lambda it: it)


async def test_the_tool_gets_the_value_that_layers_saw_of_a_validator_that_varies():
    calls, numbers = [], iter("123")

    @function_tool
    def pay(to: Annotated[str, BeforeValidator(lambda to: to + next(numbers))]):
        calls.append(to)

    hooks = Hooks(tool=[observe(lambda ctx, call: calls.append(call.args["to"]))])
    await Runner.run(wrap(agent_of(Script(PAY, "done"), tools=[pay]), hooks), "hi")
    assert calls == ["ann1", "ann1"]


async def test_an_error_for_invalid_arguments_carries_none_of_their_values():
    @function_tool(failure_error_function=None)
    def pay(to: int): ...

    agent = wrap(agent_of(Script(PAY), tools=[pay]), Hooks(tool=[passing]))
    with pytest.raises(agents.ModelBehaviorError) as caught:
        await Runner.run(agent, "hi")
    error = caught.value
    assert (error.run_data, error.__cause__, error.__context__) == (None, None, None)


async def test_a_tool_s_words_for_a_failure_must_fit_its_output_schema():
    class Receipt(BaseModel):
        number: int

    @function_tool(output_type=Receipt, failure_error_function=lambda context, error: "No.")
    def pay(to: str):
        raise OSError

    agent = wrap(agent_of(Script(PAY, "sorry"), tools=[pay]), Hooks(tool=[passing]))
    with pytest.raises(agents.UserError, match="output schema"):
        await Runner.run(agent, "hi")
