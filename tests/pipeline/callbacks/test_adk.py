import subprocess
import sys

import pytest
from google.genai import types

from pipeline import (
    Agent,
    Blocked,
    Crashed,
    Denied,
    Hooks,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Runner,
    ToolCall,
    ToolResult,
    Usage,
    after,
    guard,
)
from pipeline.callbacks import adk_callbacks, kader_callbacks
from pipeline.testing import Scripted, check_laws, probe
from tests.helpers import ADDRESS, REQUEST
from tests.pipeline.callbacks.running import ADD, HISTORY, add, every_way, streamed

LlmResponse = pytest.importorskip("google.adk.models.llm_response").LlmResponse


def saying(text):
    return LlmResponse(content=types.ModelContent(text))


def runner_with(model, *, inside=None, **callbacks):
    hooks = adk_callbacks(**callbacks) + (inside or Hooks())
    return Runner(Agent("a", model=model, tools=[add], hooks=hooks))


def quiet(**given): ...


def sanitize(callback_context, llm_response):
    for part in llm_response.content.parts:
        part.text = part.text and part.text.replace(ADDRESS, "[X]")


@pytest.mark.scenario(1)
@pytest.mark.parametrize("cut", range(1, len(ADDRESS), 4))
def test_nothing_streams_past_an_after_model_sanitizer(cut):
    model = Scripted(["at " + ADDRESS[:cut], ADDRESS[cut:]])
    chunks, result = streamed(runner_with(model, after_model_callback=sanitize))
    assert (chunks, result.unwrap().text) == (["at [X]"], "at [X]")


def test_only_callbacks_that_can_rewrite_the_answer_buffer():
    slots = ["before_agent_callback", "before_model_callback", "on_model_error_callback"]
    passing = dict.fromkeys([*slots, "on_agent_finish"], quiet)
    assert streamed(runner_with(Scripted(["a", "b"]), **passing))[0] == ["a", "b"]
    final = runner_with(
        Scripted(["a", "b"]), after_agent_callback=lambda _: types.ModelContent("c")
    )
    assert streamed(final)[0] == ["c"]


@pytest.mark.scenario(14)
def test_a_request_loses_nothing_that_was_not_edited():
    def edit(context, request):
        shown = [it.function_response.response for it in request.contents[2].parts]
        assert shown == [{"sum": 1}, {"error": "no"}]
        request.contents[2].parts[0].function_response.response["sum"] = 2
        request.config.system_instruction = types.UserContent("Be kind.")
        request.config.temperature = 0

    [same] = probe(adk_callbacks(before_model_callback=lambda c, r: None).model, HISTORY).reached
    assert same == HISTORY
    assert all(a is b for a, b in zip(same.messages, HISTORY.messages, strict=True))
    [it] = probe(adk_callbacks(before_model_callback=edit).model, HISTORY).reached
    assert (it.instructions, it.settings) == ("Be kind.", {"temperature": 0})
    assert it.messages[:2] == HISTORY.messages[:2]
    assert it.messages[2].parts[0].value == {"sum": 2}
    assert it.messages[2].parts[1] is HISTORY.messages[2].parts[1]


def test_copied_contents_are_known_for_what_they_were():
    def rebuild(context, request):
        copies = [it.model_copy(deep=True) for it in request.contents]
        request.contents = [*copies, types.UserContent("more")]

    [it] = probe(adk_callbacks(before_model_callback=rebuild).model, HISTORY).reached
    assert it.messages == (*HISTORY.messages, Message.user("more"))
    assert it.messages[2] is HISTORY.messages[2]


def test_edits_last_for_one_call_even_with_no_instructions():
    def edit(context, request):
        request.config.system_instruction += "Be kind."
        request.contents[0].parts[0].text += "!"

    layer = adk_callbacks(before_model_callback=edit).model
    for _ in range(2):
        assert probe(layer, REQUEST).reached == [ModelRequest([Message.user("hi!")], "Be kind.")]


def test_a_value_that_is_no_dict_is_shown_under_result():
    seen, request = [], ModelRequest([Message.tool(ToolResult(3, name="add"))])
    hooks = adk_callbacks(before_model_callback=lambda _, it: seen.append(it.contents[0].parts[0]))
    assert probe(hooks.model, request).reached == [request]
    assert seen[0].function_response.response == {"result": 3}


@pytest.mark.parametrize("text", ["other", ""])
def test_a_replaced_response_keeps_what_was_spent(text):
    layer = adk_callbacks(after_model_callback=lambda c, r: saying(text)).model
    response = probe(layer, REQUEST, ModelResponse("hi", Usage(2, 3))).result.unwrap()
    assert (response.text, response.usage) == (text, Usage(2, 3))


def test_a_response_with_an_error_code_is_a_failure():
    refusal = LlmResponse(error_code="SAFETY", error_message="Not that.")
    runner = runner_with(Scripted(), before_model_callback=lambda c, r: refusal)
    reply = runner.run_sync("hi").unwrap()
    assert (reply.blocked, reply.text) == (True, "Not that.")


@pytest.mark.scenario(4)
def test_no_recovery_once_a_chunk_has_reached_the_caller():
    model = Scripted(["A", ModelError("down")], repeat=True)
    runner = runner_with(model, on_model_error_callback=lambda c, r, e: saying("B"))
    chunks, result = streamed(runner)
    assert (chunks, result.failure()) == (["A"], ModelError("down"))
    assert runner.run_sync("hi").unwrap().text == "B"


@pytest.mark.scenario(11)
def test_error_callbacks_cannot_undo_a_refusal_or_a_crashed_guard():
    hooks = adk_callbacks(
        on_model_error_callback=lambda c, r, e: saying("fine"),
        on_tool_error_callback=lambda t, a, c, e: {"fine": True},
    )
    for failure in (Blocked("no"), Crashed("guard raised", layer="guard", cause=KeyError())):
        assert probe(hooks.model, REQUEST, failure).result.failure() == failure
    assert probe(hooks.tool, ADD, Denied("no")).result.failure() == Denied("no")


@pytest.mark.scenario(11)
@every_way
def test_a_broken_callback_ends_the_run_and_is_named(run):
    def authorize(tool, args, tool_context):
        raise KeyError("secret")

    crash = run(runner_with(Scripted(ADD), before_tool_callback=authorize)).failure()
    assert (type(crash), crash.layer, type(crash.cause)) == (Crashed, "authorize", KeyError)
    crash = run(runner_with(Scripted(), before_model_callback=lambda c, it: it)).failure()
    assert "returned LlmRequest. Expected LlmResponse or None" in crash.message


@pytest.mark.scenario(6)
@every_way
def test_observers_see_refusals_and_failures_and_change_nothing(run):
    log = []

    def meddle(callback_context, tool_name, args):
        args.clear()
        raise KeyError

    runner = runner_with(
        Scripted(ADD, ModelError("down")),
        inside=Hooks(tool=[guard(lambda ctx, call: Denied(f"not {call.args['a']}"))]),
        on_agent_start=lambda callback_context: log.append("start") or "ignored",
        on_tool_start=[meddle, lambda callback_context, tool_name, args: log.append(args)],
        on_tool_end=lambda callback_context, tool_name, result: log.append(result),
        on_agent_finish=[lambda context: log.append("end"), lambda c, result: log.append(result)],
    )
    assert run(runner).failure() == ModelError("down")
    assert log == ["start", ADD.args, Denied("not 1"), "end", ModelError("down")]


@pytest.mark.scenario(19)
@every_way
def test_styles_and_layers_mix_across_a_handoff(run):
    class Tagging:
        def on_llm_end(self, context, messages, response):
            response.content += " kader"
            return response

    def tag(callback_context, llm_response):
        if llm_response.content.parts[-1].text:
            llm_response.content.parts[-1].text += " adk"

    native = Hooks(model=[after(lambda ctx, it: it.map_text(lambda text: text + " native"))])
    model = Scripted(ADD, lambda request: request.messages[-1].tool_results[0].text)
    b = Agent("b", model=model, tools=[add], hooks=kader_callbacks([Tagging()]) + native)
    local = adk_callbacks(before_tool_callback=lambda t, a, c: "only for a")
    a = Agent("a", model=Scripted(ToolCall("transfer_to_b")), handoffs=[b], hooks=local)
    everywhere = adk_callbacks(after_model_callback=tag, after_tool_callback=lambda t, a, c, r: -r)
    assert run(Runner(a, hooks=everywhere)).unwrap().text == "-3 native kader adk"


@pytest.mark.scenario(17)
def test_a_guard_outside_a_callback_judges_the_arguments_as_it_edited_them():
    small = guard(lambda ctx, call: Denied("Too big.") if call.args["a"] > 9 else None)
    editing = adk_callbacks(before_tool_callback=lambda tool, args, context: args.update(a=10))
    probed = probe(Hooks(tool=[small]) + editing, ADD)
    assert (probed.result.failure(), probed.reached) == (Denied("Too big."), [])


@pytest.mark.parametrize("point", ["agent", "model", "tool"])
def test_the_layers_obey_the_laws(point):
    slots = [f"{side}_{point}_callback" for side in ("before", "after")]
    check_laws(getattr(adk_callbacks(**dict.fromkeys(slots, quiet)), point).layers[0])


def test_adk_is_needed_only_for_model_callbacks():
    code = """
import sys
from pipeline.callbacks import adk_callbacks
adk_callbacks(before_tool_callback=lambda t, a, c: None)
assert not [name for name in sys.modules if name.startswith(("google.", "pydantic"))]
sys.modules["google.adk"] = None
adk_callbacks(before_model_callback=lambda c, r: None)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("Install hookstack[adk].\n")
