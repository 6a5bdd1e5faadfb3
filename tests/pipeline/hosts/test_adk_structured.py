"""An ADK agent's `output_schema`, whose answer comes as text or, beside tools, as a call."""

import json

import pytest

pytest.importorskip("google.adk")

from google.adk.agents import LlmAgent
from google.adk.models import Gemini
from pydantic import BaseModel

from middlewares import authorize, cache, guardrail, hide_tools, redact
from pipeline import Hooks, ToolCall
from pipeline.hosts.adk import wrap
from tests.helpers import ADDRESS, passing
from tests.loopback import Loopback
from tests.pipeline.hosts.on_adk import Running
from tests.pipeline.hosts.on_genai import client_at, serving
from tests.pipeline.hosts.script import Script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CALL = ToolCall("set_model_response", {"email": ADDRESS})


class Contact(BaseModel):
    email: str


def pay() -> None:
    """Pay."""


def running_at(server, hooks, tools):
    model = Gemini(model="gemini-2.5-flash", client=client_at(server))
    agent = LlmAgent(name="a", model=model, tools=tools, output_schema=Contact, output_key="out")
    return Running(wrap(agent, hooks) if hooks else agent)


@pytest.mark.parametrize("on_chunk", [None, str])
@pytest.mark.parametrize(
    ("tools", "answer"),
    [([], json.dumps({"email": ADDRESS})), ([pay], CALL), ([pay], ["So: ", ToolCall("pay"), CALL])],
)
async def test_the_answer_follows_edits_cache_hits_and_blocks(tools, answer, on_chunk):
    rules = {"pay": ["user"]}
    model = [guardrail(["hack"], message="No."), hide_tools(rules), redact(), cache()]
    with Loopback(serving(script := Script(answer))) as server:
        running = running_at(server, Hooks(model=model, tool=[authorize(rules)]), tools)
        for session in "missed", "hit":
            await running.say("hack", session=session, on_chunk=on_chunk)
            assert running.events[-1].error_message == "No."
            turn = await running.say("hi", session=session, on_chunk=on_chunk)
            state = (await running.session(session=session)).state
            assert json.loads(turn.text) == state["out"] == {"email": "[EMAIL REDACTED]"}
            assert ADDRESS not in turn.shown
    (request,) = script.requests
    assert "hack" not in request and ("'name': 'set_model_response'" in request) == bool(tools)


async def test_what_no_layer_touched_is_identical():
    async def exchange(hooks):
        with Loopback(serving(script := Script(CALL))) as server:
            return (await running_at(server, hooks, [pay]).say("hi")).text, script.requests

    assert await exchange(Hooks(model=[passing], tool=[passing])) == await exchange(None)
