import pytest
from google.genai import types

from pipeline.callbacks import adk_callbacks
from pipeline.testing import probe
from tests.pipeline.callbacks.running import ADD


@pytest.mark.parametrize(
    "check",
    [
        lambda tool, args, tool_context: (tool.name, args, tool_context),
        lambda t, a, c: (t.name, a, c),
        lambda tool_context, args, tool: (tool.name, args, tool_context),
        lambda *, tool, args, tool_context, extra=1: (tool.name, args, tool_context),
        lambda tool, args, callback_context: (tool.name, args, callback_context),
        lambda callback_context, tool_name, args: (tool_name, args, callback_context),
        lambda callback_context=0, tool_name=0, args=0, **_: (tool_name, args, callback_context),
        lambda ctx, name, arguments: (name, arguments, ctx),
        lambda c, tool_name, tool_args: (tool_name, tool_args, c),
        lambda tool_name, args, tool_context: (tool_name, args, tool_context),
    ],
)
def test_real_and_tutorial_signatures_get_the_right_values(check):
    seen = []

    def spy(*args, **kwargs):
        seen.append(check(*args, **kwargs))

    spy.__wrapped__ = check
    probe(adk_callbacks(before_tool_callback=spy).tool, ADD).result.unwrap()
    [(name, args, context)] = seen
    assert (name, args, context.agent_name) == ("add", ADD.args, "agent")


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ({"no": 1}, {"no": 1}),
        ("no", "no"),
        (types.Part(text="no"), "no"),
        (types.Part.from_function_response(name="add", response={"no": 1}), {"no": 1}),
    ],
)
def test_a_tutorial_guard_may_answer_with_a_dict_a_str_or_a_part(answer, value):
    hooks = adk_callbacks(before_tool_callback=lambda callback_context, tool_name, args: answer)
    seen = probe(hooks.tool, ADD)
    assert (seen.reached, seen.result.unwrap().value) == ([], value)


def test_tutorial_after_tool_callbacks_may_leave_out_a_value():
    for callback, value in [
        (lambda callback_context, tool_name, args, result=None: [args["a"], result], [1, "ok"]),
        (lambda callback_context, tool_name, result: [result], ["ok"]),
        (lambda callback_context, tool_name, args: [args["a"]], [1]),
    ]:
        layer = adk_callbacks(after_tool_callback=callback).tool
        assert probe(layer, ADD).result.unwrap().value == value


def test_a_signature_that_fits_nothing_is_refused_with_its_name_and_the_fix():
    def check(request): ...

    def crossed(args, tool, context): ...

    with pytest.raises(
        TypeError, match=r"check\(request\).*take \(callback_context, llm_request\)"
    ):
        adk_callbacks(before_model_callback=[check])
    with pytest.raises(TypeError, match=r"crossed.*before_tool_callback.*\(tool, args, tool_con"):
        adk_callbacks(before_tool_callback=crossed)
    with pytest.raises(TypeError, match="after_agent_callback takes a function"):
        adk_callbacks(after_agent_callback="check")
