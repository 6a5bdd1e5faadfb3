"""A LangChain agent's `response_format`."""

import json

import pytest

pytest.importorskip("langchain")

from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from pydantic import BaseModel

from middlewares import cache, guardrail, redact
from pipeline import Hooks, ToolCall
from tests.helpers import ADDRESS
from tests.pipeline.hosts.on_langchain import agent_for, saying
from tests.pipeline.hosts.script import Script

USER = {"configurable": {"user_id": "ann"}}


class Contact(BaseModel):
    email: str


def look_up() -> str:
    """Find the contact."""
    return "found"


@pytest.mark.parametrize(
    ("strategy", "answer"),
    [
        (ProviderStrategy, json.dumps({"email": ADDRESS})),
        (ToolStrategy, ToolCall("Contact", {"email": ADDRESS})),
    ],
)
def test_a_structured_response_follows_edits_cache_hits_and_blocks(strategy, answer):
    hooks = Hooks(model=[guardrail(["hack"]), redact(), cache()])
    agent = agent_for(Script(answer), hooks, response_format=strategy(Contact))
    for _ in "missed", "hit":
        state = agent.invoke(saying("hi"), USER)
        assert state["structured_response"] == Contact(email="[EMAIL REDACTED]")
        assert ADDRESS not in repr(state)
    assert agent.invoke(saying("hack"))["structured_response"] is None


def test_a_structured_answer_beside_another_call_does_not_get_past_a_layer():
    both = [ToolCall("look_up"), ToolCall("Contact", {"email": ADDRESS})]
    script = Script(both, ToolCall("Contact", {"email": ADDRESS}))
    agent = agent_for(
        script, Hooks(model=[redact()]), [look_up], response_format=ToolStrategy(Contact)
    )
    state = agent.invoke(saying("hi"))
    assert state["structured_response"] == Contact(email="[EMAIL REDACTED]")
    assert ADDRESS not in repr(state)
