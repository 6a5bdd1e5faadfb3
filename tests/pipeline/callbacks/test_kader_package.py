"""Callbacks that are built on the real kader package."""

import dataclasses
import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from attrs import evolve

from pipeline import Agent, ModelError, Runner, ToolError, tool
from pipeline.callbacks import kader_callbacks
from pipeline.testing import Scripted, probe
from tests.pipeline.callbacks.running import ADD, HISTORY, add, streamed


@pytest.fixture(scope="module")
def kader(tmp_path_factory):
    """Importing it writes to the home folder, the environment and `sys.path`."""
    home = str(tmp_path_factory.mktemp("home"))
    with patch.dict(os.environ, HOME=home), patch.object(sys, "path", sys.path[:]):
        modules = ["callbacks", "callbacks.llm_callbacks", "providers.base", "tools.base"]
        found = [vars(pytest.importorskip(f"kader.{name}")) for name in modules]
    return SimpleNamespace(**(found[3] | found[2] | found[1] | found[0]))


def subclass(base, **methods):
    members = {name: staticmethod(method) for name, method in methods.items()}
    return kader_callbacks([type("Mine", (base,), members)()])


def sent(kader, edit, request=HISTORY):
    hooks = subclass(kader.LLMCallback, on_llm_start=lambda _, *given: edit(*given))
    [reached] = probe(hooks.model, request).reached
    return reached


def test_their_config_sets_only_what_differs_from_its_defaults(kader):
    config = kader.ModelConfig(temperature=0.2, max_tokens=50, extra={"top_a": 1})
    settings = sent(kader, lambda messages, _: (messages, config)).settings
    assert settings == {"temperature": 0.2, "max_output_tokens": 50, "top_a": 1}


def test_a_config_can_be_replaced_in_part_and_loses_nothing(kader):
    settings = {"max_output_tokens": 900, "thinking_config": {"thinking_budget": 0}}
    request = evolve(HISTORY, settings=settings, tools=[tool(add)])

    def cap(messages, config):
        lower = {"max_tokens": config.max_tokens // 2, "top_p": min(config.top_p, 0.5)}
        return messages, dataclasses.replace(config, **lower)

    capped = settings | {"max_output_tokens": 450, "top_p": 0.5}
    assert sent(kader, cap, request) == evolve(request, settings=capped)
    without_tools = sent(kader, lambda m, c: (m, dataclasses.replace(c, tools=None)), request)
    assert without_tools == evolve(request, tools=[])


def test_a_history_that_is_rebuilt_in_their_class_keeps_its_media_and_signatures(kader):
    def rebuild(messages, config):
        return [kader.Message(**message.to_dict()) for message in messages], config

    assert sent(kader, rebuild) == HISTORY


def test_our_values_have_every_field_of_theirs(kader):
    seen = {}

    def on_llm_start(context, messages, config):
        assert context.event == kader.CallbackEvent.LLM_START
        seen.update(Message=messages[0], ModelConfig=config)
        return messages, config

    def on_llm_end(context, messages, response):
        seen.update(LLMResponse=response, Usage=response.usage)
        assert response.has_tool_calls == bool(response.to_message().tool_calls) != response.content
        return response

    def on_tool_after(context, tool_name, arguments, result):
        return seen.setdefault("ToolResult", result)

    methods = {fn.__name__: fn for fn in [on_llm_start, on_llm_end, on_tool_after]}
    hooks = subclass(kader.BaseCallback, **methods)
    Runner(Agent("a", model=Scripted(ADD, "3"), tools=[add]), hooks=hooks).run_sync("hi").unwrap()
    assert len(seen) == 5
    for name, ours in seen.items():
        assert {field.name for field in dataclasses.fields(getattr(kader, name))} <= set(vars(ours))


def test_their_results_keep_their_status(kader):
    def giving(result):
        return subclass(kader.ToolCallback, on_tool_after=lambda *_: result).tool

    failed = probe(giving(kader.ToolResult.error("c", "Too big.")), ADD, 3).result.unwrap()
    assert (failed.value, failed.is_error) == ("Error: Too big.", True)
    mended = probe(giving(kader.ToolResult.success("c", "0")), ADD, ToolError("down")).result
    assert (mended.unwrap().value, mended.unwrap().is_error) == ("0", False)


def test_inherited_methods_are_not_called_so_a_tool_callback_holds_no_stream_back(kader):
    hooks = subclass(kader.ToolCallback, on_tool_before=lambda _, name, arguments: arguments)
    assert not (hooks.model or hooks.agent or kader_callbacks([kader.ToolCallback()]).tool)
    assert streamed(Runner(Agent("a", model=Scripted(["a", "b"])), hooks=hooks))[0] == ["a", "b"]


def test_their_logging_callbacks_print(kader, capsys):
    hooks = kader_callbacks([kader.LoggingToolCallback(), kader.LoggingLLMCallback()])
    Runner(Agent("a", model=Scripted(ADD, "3"), tools=[add]), hooks=hooks).run_sync("hi").unwrap()
    printed = capsys.readouterr().out
    assert all(line in printed for line in ["Calling add", "add -> success", "Response: 3"])


def test_on_error_is_told_of_a_failure(kader):
    errors = []
    hooks = subclass(kader.BaseCallback, on_error=lambda context, error: errors.append(error))
    runner = Runner(Agent("a", model=Scripted("ok", ModelError("down"))), hooks=hooks)
    runner.run_sync("hi").unwrap()
    runner.run_sync("hi").failure()
    assert errors == [ModelError("down")]
