"""A pytest plugin for the OpenAI Agents SDK's own tests. docs/openai-agents.md has the command.

With HOOKSTACK=1, each agent that a test runs gets a pass-through layer on both stacks. It is
wrapped in place, as the tests compare agents by identity and change them between runs.
No connection may leave the machine.
"""

import os
import sys
from copy import copy

import pytest

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "test_key",
    "OPENAI_BASE_URL": "http://127.0.0.1:9/v1",
}
REFUSALS = ["unhooked-tools", "provider-history", "stored-prompt", "session-compaction"]


def loopback_only(event, args):
    if event == "socket.getaddrinfo":
        host = args[0].decode() if isinstance(args[0], bytes) else args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        raise OSError(f"{host} is not this machine.")


@pytest.fixture(scope="session", autouse=True)
def spans_in_memory(setup_span_processor):
    """Their provider only keeps spans in a list, which many tests read. Any other stays off."""
    from agents import set_tracing_disabled

    set_tracing_disabled(False)


def pytest_configure():
    sys.addaudithook(loopback_only)
    if not os.environ.get("HOOKSTACK"):
        return
    from agents import Agent, RunState

    from pipeline import Hooks, streaming
    from pipeline.hosts import openai_agents as host

    @streaming
    async def passing(ctx, payload, next):
        return await next(ctx, payload)

    hooks, enter = Hooks(model=[passing], tool=[passing], waive=REFUSALS), host._enter

    def entering(agent, input, options):
        resumed = host.sdk.resumed(input)[1] if isinstance(input, RunState) else None
        if isinstance(agent, Agent) and not host.hooked_of(agent) and not host.current()[0]:
            host.wrap(agent, hooks)
        if resumed and host.hooked_of(agent):
            host._reached(resumed, host.hooked_of(agent))
        return enter(agent, input, options)

    host.copy = lambda value: value if isinstance(value, Agent) else copy(value)
    host._enter = entering
