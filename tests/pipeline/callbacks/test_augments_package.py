"""Hooks that are built on the real augments-adk package, which needs Python 3.12."""

import io
import os

import pytest

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or importing it would fetch a price list.
pytest.importorskip("augments.adk")

from augments.adk.exceptions import QuotaExceeded
from augments.adk.hooks.hooks import AgentHooks, CompositeRunHooks, RunHooks
from augments.adk.status import AgentQuota, AgentStatusStore, StatusTrackingHooks
from augments.adk.verbose import VerboseConfig
from augments.adk.verbose.hooks import VerboseHooks

from pipeline import Agent, Runner, ToolCall
from pipeline.callbacks import agent_hooks, run_hooks
from pipeline.testing import Scripted
from tests.pipeline.callbacks.running import ADD, add


def adding(**options):
    return Agent("a", model=Scripted(ADD, "It is 3.", repeat=True), tools=[add], **options)


async def test_subclasses_read_their_own_names_and_inherit_no_layer():
    seen = []

    class ForRun(RunHooks):
        async def on_llm_end(self, context, agent, response):
            seen.append((context.usage.requests, response.content, len(response.tool_calls)))

        async def on_agent_end(self, context, agent, result):
            seen.append((result.final_output, result.last_agent.name, context.context))

    class ForAgent(AgentHooks):
        async def on_end(self, context, agent, output):
            seen.append(output)

    hooks = run_hooks(ForRun())
    (await Runner(adding(hooks=agent_hooks(ForAgent())), hooks=hooks).run("hi", deps=7)).unwrap()
    assert seen == [(1, "", 1), (2, "It is 3.", 0), ("It is 3.", "a", 7), "It is 3."]
    assert not (hooks.tool or hooks.run or hooks.handoff)


def test_one_of_their_events_that_we_never_have_is_refused():
    class Sandboxed(RunHooks):
        async def on_sandbox_start(self, context, agent, session): ...

    with pytest.raises(ValueError, match="never be called: on_sandbox_start"):
        run_hooks(Sandboxed())


@pytest.mark.parametrize("joined", [lambda hooks: hooks, lambda hooks: CompositeRunHooks([hooks])])
async def test_verbose_hooks_tell_the_whole_run(joined, caplog):
    output = io.StringIO()
    hooks = run_hooks(joined(VerboseHooks(VerboseConfig(output=output, mode="line"))))
    first = Agent("first", model=Scripted(ToolCall("transfer_to_a")), handoffs=[adding()])
    (await Runner(first, hooks=hooks).run("hi")).unwrap()
    lines = ["first starting", "first → a", "a calling add", "It is 3.", "session saved"]
    assert [line for line in lines if line not in output.getvalue()] == [] and not caplog.text


async def test_their_quota_ends_the_run(tmp_path, caplog):
    store = AgentStatusStore(str(tmp_path / "status.db"))
    quota = AgentQuota("a", window_seconds=60, max_requests=2)
    runner = Runner(adding(), hooks=run_hooks(StatusTrackingHooks(store, [quota])))
    try:
        (await runner.run("hi")).unwrap()
        assert isinstance((await runner.run("hi")).failure().cause, QuotaExceeded)
        [record] = await store.get_records("a")
        assert record.requests == 2 and "no start time" not in caplog.text
    finally:
        await store.close()
