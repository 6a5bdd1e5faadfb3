"""A pass-through stack changes nothing: each program runs with and without one."""

import re
from datetime import date
from enum import Enum

import pytest

pytest.importorskip("google.adk")

from google.adk.agents import LlmAgent, LoopAgent, SequentialAgent
from google.adk.apps import ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.code_executors import UnsafeLocalCodeExecutor
from google.adk.models import LlmResponse
from google.adk.planners import PlanReActPlanner
from google.adk.plugins import ReflectAndRetryToolPlugin
from google.adk.tools import (
    AgentTool,
    FunctionTool,
    LongRunningFunctionTool,
    exit_loop,
    load_artifacts,
    load_memory,
)
from google.genai import types
from pydantic import BaseModel

from pipeline import Approve, Hooks, Reject, ToolCall
from pipeline.hosts.adk import wrap
from tests.helpers import passing
from tests.pipeline.hosts.on_adk import Running, agent_for
from tests.pipeline.hosts.script import OVERLOADED, Script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

PASSING = Hooks(model=[passing], tool=[passing], waive=["code_executor-skips-tool-layers"])
IMAGE = types.Part.from_bytes(data=b"\x89PNG\xff", mime_type="image/png")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{10}\.\d+")
GO, CHILD = ToolCall("go"), ToolCall("b", {"request": "go"})


class Size(Enum):
    SMALL = "small"


class Order(BaseModel):
    item: str
    count: int = 1


def order(
    order: Order, size: Size = Size.SMALL, tags: tuple[str, ...] = (), note: str | None = None
):
    """Order."""
    return repr((order, size, tags, note))


def giving(value):
    def go(tool_context):
        """Go."""
        return value(tool_context) if callable(value) else value

    return go


def fail(context):
    raise OSError("down")


async def saving(tool_context):
    """Save."""
    return await tool_context.save_artifact("a.png", IMAGE)


def setting(**actions):
    return giving(lambda context: [setattr(context.actions, *item) for item in actions.items()])


def answer(*parts, **fields):
    return LlmResponse(content=types.ModelContent(list(parts)) if parts else None, **fields)


def one(*answers, app=None, **options):
    return answers, lambda script: agent_for(script, **options), app or {}


def tree(make, *answers, **app):
    return answers, make, app


def pair(kind, tools=(), **options):
    return lambda script: kind(
        name="a",
        sub_agents=[agent_for(script, name, tools=list(tools), output_key=name) for name in "bc"],
        **options,
    )


RESULTS = [None, "", 0, [1], {}, {"error": "no"}, {"error": "no", "code": 1}, date(2020, 1, 2)]
RESULTS += [Order(item="tea"), Size.SMALL, IMAGE, [IMAGE, "a"], {"deep": {"image": IMAGE}}]
CONFIRMED = [FunctionTool(giving("went"), require_confirmation=True)]
RESUMABLE = {"resumability_config": ResumabilityConfig(is_resumable=True)}
PROGRAMS = {
    **{f"result {at}": one(GO, tools=[giving(value)]) for at, value in enumerate(RESULTS)},
    **{
        f"{finish} {'with' if parts else 'without'} text": one(answer(*parts, finish_reason=finish))
        for finish in ("STOP", "MAX_TOKENS", "RECITATION", "SAFETY", "MALFORMED_FUNCTION_CALL")
        for parts in (["Half"], [])
    },
    "error code": one(answer(error_code="SAFETY")),
    "model raises": one(OVERLOADED),
    "model recovers": one(OVERLOADED, on_model_error_callback=lambda **_: answer("sorry")),
    "thoughts": one(answer(types.Part(text="hm", thought=True, thought_signature=b"s"), "So.")),
    "grounding": one(answer("So.", grounding_metadata={"web_search_queries": ["q"]})),
    "typed arguments": one(ToolCall("order", {"order": {"item": "tea"}}), tools=[order]),
    "null": one(ToolCall("order", {"order": {"item": "tea"}, "note": None}), tools=[order]),
    "extra argument": one(ToolCall("go", {"more": 1}), tools=[giving(1)]),
    "unknown tool": one(ToolCall("other"), tools=[giving(1)]),
    "parallel calls": one([GO, "and", GO], tools=[giving(1)]),
    "state": one(
        GO, tools=[giving(lambda context: context.state.update({"user:a": 1, "temp:b": 2}))]
    ),
    "tool raises": one(GO, tools=[giving(fail)]),
    "tool recovers": one(GO, tools=[giving(fail)], on_tool_error_callback=lambda **_: {"a": 1}),
    "reflection": one(GO, tools=[giving(fail)], app={"plugins": [ReflectAndRetryToolPlugin()]}),
    "before tool": one(GO, tools=[giving(fail)], before_tool_callback=lambda **_: {"a": 1}),
    "after tool": one(GO, tools=[giving(1)], after_tool_callback=lambda **_: {"a": 1}),
    "before model": one(before_model_callback=lambda **_: answer("canned")),
    "after model": one(after_model_callback=lambda **_: answer("canned")),
    "before agent": one(before_agent_callback=lambda **_: types.ModelContent("canned")),
    "skip summarization": one(GO, tools=[setting(skip_summarization=True)]),
    "long running": one(GO, tools=[LongRunningFunctionTool(giving(None))]),
    "long running, with a ticket": one(GO, tools=[LongRunningFunctionTool(giving({"id": 1}))]),
    "confirmed": one(GO, tools=CONFIRMED),
    "confirmed, resumable": one(GO, tools=CONFIRMED, app=RESUMABLE),
    "rejected": one(GO, tools=CONFIRMED),
    "artifacts": one(
        ToolCall("saving"),
        ToolCall("load_artifacts", {"artifact_names": ["a.png"]}),
        tools=[saving, load_artifacts],
    ),
    "memory": one(ToolCall("load_memory", {"query": "hi"}), tools=[load_memory]),
    "output schema": one('{"item": "a"}', '{"item": "b"}', output_schema=Order, output_key="out"),
    "static instruction": one(static_instruction="Be kind."),
    "planner": one("/*PLANNING*/ 1. /*FINAL_ANSWER*/ So.", planner=PlanReActPlanner()),
    "code": one("```python\nprint(1)\n```", code_executor=UnsafeLocalCodeExecutor()),
    "compaction": tree(
        agent_for,
        events_compaction_config=EventsCompactionConfig(compaction_interval=1, overlap_size=0),
    ),
    "sequence": tree(pair(SequentialAgent)),
    "sequence, resumable": tree(pair(SequentialAgent), **RESUMABLE),
    "loop": tree(pair(LoopAgent, [exit_loop], max_iterations=2), "a", ToolCall("exit_loop")),
    "agent tool": tree(
        lambda script: agent_for(script, tools=[AgentTool(agent_for(script, "b"))]), CHILD
    ),
    "single turn": tree(
        lambda script: agent_for(script, sub_agents=[agent_for(script, "b", mode="single_turn")]),
        CHILD,
    ),
    "transfer": tree(
        lambda script: agent_for(script, sub_agents=[LlmAgent(name="b")]),
        ToolCall("transfer_to_agent", {"agent_name": "b"}),
    ),
}
UNFIT = {
    "missing": one(ToolCall("order"), tools=[order]),
    "wrong type": one(ToolCall("order", {"order": {"item": "tea"}, "note": 5}), tools=[order]),
}


async def exchange(name, hooks, how):
    """The requests, events and errors of two turns, and the session that they leave."""
    answers, make, app = (PROGRAMS | UNFIT)[name]
    script = Script(*answers, *["ok"] * 9)
    agent, errors = make(script), []
    if compaction := app.get("events_compaction_config"):
        app = app | {"events_compaction_config": compaction.model_copy()}
    running = Running(wrap(agent, hooks) if hooks else agent, **app)
    for text in "hi", "again":
        try:
            for waiting in (await running.say(text, **how)).pending:
                await running.resume({waiting.id: Reject() if name == "rejected" else Approve()})
        except Exception as error:
            errors.append(type(error))
    session = await running.session()
    whole = [event for event in running.events + session.events if not event.partial]
    events = [event.model_dump(exclude_none=True) for event in whole]
    seen = [*script.requests, *events, errors, session.state]
    return [UUID.sub("", str(item)) for item in seen]


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_pass_through_stack_changes_nothing(name, how):
    assert await exchange(name, PASSING, how) == await exchange(name, None, how)


@pytest.mark.parametrize("name", UNFIT)
async def test_with_no_tool_layers_adk_alone_checks_the_arguments(name):
    assert await exchange(name, Hooks(model=[passing]), {}) == await exchange(name, None, {})
