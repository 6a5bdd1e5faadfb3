import asyncio
import dataclasses
import logging
from types import SimpleNamespace

import pytest

from pipeline import (
    Agent,
    Crashed,
    Denied,
    Media,
    Message,
    ModelError,
    Runner,
    ToolCall,
    Usage,
)
from pipeline.callbacks import (
    BaseCallback,
    CallbackEvent,
    LLMCallback,
    LoggingLLMCallback,
    LoggingToolCallback,
    ToolCallback,
    kader_callbacks,
)
from pipeline.testing import Scripted, probe
from tests.pipeline.callbacks.running import ADD, HISTORY, SIGNED, add, every_way, streamed


def only(**methods):
    return kader_callbacks([SimpleNamespace(**methods)])


def runner_with(callbacks, *answers):
    model = Scripted(*answers)
    return Runner(Agent("a", model=model, tools=[add], hooks=kader_callbacks(callbacks))), model


class Tagging(BaseCallback):
    def __init__(self, tag, log):
        self.tag, self.log = tag, log

    def on_agent_start(self, context):
        self.log.append((self.tag, context.event, context.agent_name))

    on_agent_end = on_agent_start

    async def on_llm_start(self, context, messages, config):
        self.on_agent_start(context)
        messages[0].content += self.tag
        return messages, config

    def on_llm_end(self, context, messages, response):
        self.on_agent_start(context)
        return dataclasses.replace(
            response, content=response.content and response.content + self.tag
        )

    def on_tool_before(self, context, tool_name, arguments):
        self.on_agent_start(context)
        return {**arguments, "a": arguments["a"] * 10, "_undeclared": 1}

    async def on_tool_after(self, context, tool_name, arguments, result):
        self.on_agent_start(context)
        result.content += self.tag
        return result


@every_way
def test_callbacks_transform_in_list_order_both_before_and_after(run):
    log = []
    runner, model = runner_with([Tagging("1", log), Tagging("2", log)], ADD, "done")
    assert run(runner).unwrap().text == "done12"
    llm = ["LLM_START", "LLM_END"]
    events = ["AGENT_START", *llm, "TOOL_BEFORE", "TOOL_AFTER", *llm, "AGENT_END"]
    assert log == [(tag, CallbackEvent[event], "a") for event in events for tag in "12"]
    assert [request.messages[0].text for request in model.requests] == ["hi12", "hi12"]
    assert model.requests[1].messages[-1].tool_results[0].value == "10212"


def test_only_a_callback_that_can_rewrite_the_answer_buffers():
    assert streamed(runner_with([Tagging("!", [])], ["a", "b"])[0])[0] == ["ab!"]
    starts = SimpleNamespace(on_llm_start=lambda context, messages, config: (messages, config))
    watching = [LoggingLLMCallback(), ToolCallback(), starts]
    assert streamed(runner_with(watching, ["a", "b"])[0])[0] == ["a", "b"]


@pytest.mark.scenario(14)
@pytest.mark.parametrize("copy", [lambda it: it, dataclasses.replace, lambda it: {**it}])
def test_a_request_that_is_only_copied_loses_nothing(copy):
    hooks = only(on_llm_start=lambda _, messages, config: (list(map(copy, messages)), config))
    [reached] = probe(hooks.model, HISTORY).reached
    assert reached == HISTORY
    assert reached.messages[1].parts[0].provider == SIGNED.provider


def test_messages_and_config_can_be_edited_as_objects_or_as_dicts():
    def edit(context, messages, config):
        assert [it.get("role") for it in messages] == [
            "system",
            "user",
            "assistant",
            "tool",
            "tool",
        ]
        assert (config.model, config.temperature, config.top_p) == ("m", 1, 1)
        messages[1]["content"] = "see"
        messages[2].tool_calls[0]["function"]["arguments"]["a"] = 5
        messages[3].content = "hidden"
        config.temperature, config["model"] = 0, "other"
        return [{"role": "system", "content": "Be kind."}, *messages, Message.user("more")], config

    [it] = probe(only(on_llm_start=edit).model, HISTORY).reached
    assert it.instructions == "Be kind.\n\nBe brief."
    assert (it.model, it.settings) == ("other", {"temperature": 0})
    assert it.messages[0] == Message.user("see", Media("image/png", b"png"))
    assert it.messages[1].tool_calls[0] == ToolCall("add", {"a": 5}, "c1", provider=SIGNED.provider)
    assert [result.value for result in it.messages[2].tool_results] == ["hidden", "no"]
    assert it.messages[3].text == "more"


def test_a_rewritten_response_keeps_its_calls_and_usage():
    def shout(context, messages, response):
        assert response.usage.total_tokens == 5
        response.content = response.content.upper()
        return response

    model = Scripted(["hm", SIGNED], usage=Usage(2, 3))
    response = probe(only(on_llm_end=shout).model, HISTORY, model).result.unwrap()
    assert (response.message, response.usage) == (Message.model("HM", SIGNED), Usage(2, 3))


def test_a_result_keeps_its_structure_and_a_denial_stays_a_denial():
    def note(context, tool_name, arguments, result):
        if result.status == "error":
            result.content, result.status = "Ask an admin.", "success"
        else:
            result.data["seen"] = True
        return result

    layer = only(on_tool_after=note).tool
    assert probe(layer, ADD, {"n": 1}).result.unwrap().value == {"n": 1, "seen": True}
    assert probe(layer, ADD, Denied("no")).result.failure() == Denied("Ask an admin.")


def test_name_filters_and_enabled_apply_to_subclasses():
    seen = []

    class Tools(ToolCallback):
        def on_tool_before(self, context, tool_name, arguments):
            seen.append(self.tool_names)
            return arguments

    class Models(LLMCallback):
        def on_llm_end(self, context, messages, response):
            seen.append(self.model_names)
            return response

    callbacks = [Tools(["add"]), Tools(["pay"]), Tools([]), Tools(enabled=False), Tools()]
    callbacks += [Models(["scripted"]), Models(["other"])]
    runner_with(callbacks, ADD, "3")[0].run_sync("hi").unwrap()
    assert seen == [["scripted"], ["add"], None, ["scripted"]]


@every_way
def test_on_agent_end_fires_on_errors_and_cannot_hide_them(run):
    ends = []
    broken = SimpleNamespace(on_agent_end=lambda context: 1 / 0)
    runner, _ = runner_with([broken, SimpleNamespace(on_agent_end=ends.append)], ModelError("down"))
    assert run(runner).failure() == ModelError("down")
    assert [context.event for context in ends] == [CallbackEvent.AGENT_END]


@pytest.mark.scenario(11)
@pytest.mark.parametrize(
    ("check", "said"), [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: None, "`return`")]
)
def test_a_broken_callback_stops_the_tool_and_is_named(check, said):
    class Authorizer:
        def on_tool_before(self, context, tool_name, arguments):
            return check()

    seen = probe(kader_callbacks([Authorizer()]).tool, ADD)
    crash = seen.result.failure()
    assert (type(crash), crash.layer, seen.reached) == (Crashed, "Authorizer.on_tool_before", [])
    assert said in crash.message


def test_the_logging_callbacks_write_one_line_a_step(caplog):
    caplog.set_level(logging.INFO, "pipeline.callbacks")
    callbacks = [LoggingToolCallback(log_results=False), LoggingLLMCallback()]
    asyncio.run(runner_with(callbacks, ADD, "3")[0].run("one\ntwo")).unwrap()
    assert caplog.messages == [
        "a sends 1 messages: 'one\\ntwo'",
        "a got the model's answer: ''",
        "a calls 'add': {'a': 1, 'b': 2}",
        "a got success from 'add'",
        "a sends 3 messages: '3'",
        "a got the model's answer: '3'",
    ]


def test_what_cannot_work_is_refused_when_the_hooks_are_built():
    with pytest.raises(TypeError, match=r"on_llm_end must take \(context, messages, response\)"):
        only(on_llm_end=lambda context, response: response)
    with pytest.raises(TypeError, match="brackets"):
        kader_callbacks(LoggingToolCallback())
    with pytest.raises(TypeError, match=r"such as \['add'\]"):
        ToolCallback("add")
