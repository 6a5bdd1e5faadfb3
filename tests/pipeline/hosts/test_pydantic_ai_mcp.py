"""Pydantic AI's own MCP toolset, on real servers over stdio."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pydantic_ai.mcp", exc_type=ImportError)
pytest.importorskip("mcp_server_git")

from fastmcp.client.transports import StdioTransport
from pydantic_ai import ToolApproved
from pydantic_ai.capabilities import MCP
from pydantic_ai.mcp import MCPToolset

from middlewares import approval, authorize, cache, check_args, redact
from pipeline import Hooks, ToolCall
from pipeline.hosts.pydantic_ai import wrap
from tests.helpers import ADDRESS, passing
from tests.pipeline.hosts.on_pydantic_ai import agent_for, model_for
from tests.pipeline.hosts.script import Script
from tests.pipeline.hosts.test_pydantic_ai import HIDDEN, approved, everything


def toolset(*args, **options):
    return MCPToolset(
        StdioTransport(sys.executable, [*map(str, args)], keep_alive=False), **options
    )


@pytest.fixture
def server(tmp_path):
    """The arguments that start the server that answers as it is told to."""
    listing = tmp_path / "tools.json"
    listing.write_text(json.dumps([{"name": "find", "inputSchema": {"type": "object"}}]))
    return Path(__file__).parents[1] / "mcp" / "server.py", listing


def answering(**result):
    return ToolCall("find", {"do": "answer", "with": result})


def text(said, **more):
    return {"type": "text", "text": said, **more}


async def test_the_git_servers_tools_are_denied_paused_edited_and_redacted(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)  # noqa: ASYNC221
    for name in "notes.txt", "plan.txt", ADDRESS:
        (tmp_path / name).write_text("hi")
    where = {"repo_path": str(tmp_path)}
    adding = ToolCall("git_add", {**where, "files": '["notes.txt"]'})
    script = Script([ToolCall("git_reset", where), adding], ToolCall("git_status", where), "Done.")
    rules = authorize({"git_status": ["user"], "git_add": ["user"]})
    hooks = Hooks(tool=[redact(), rules, approval(["*_add"])])
    plain = agent_for(script, toolsets=[toolset("-m", "mcp_server_git")])
    async with wrap(plain, hooks) as agent:
        paused = await agent.run("Stage my notes")
        [shown] = paused.output.metadata.values()
        assert shown["args"]["files"] == ["notes.txt"]
        edit = ToolApproved(override_args={**where, "files": ["plan.txt"]})
        result = await approved(agent, paused, edit)
        with pytest.raises(ValueError, match="Did you mean 'git_add'"):
            await wrap(plain, Hooks(tool=[approval(["git_ad"])])).run("hi")
    told = script.requests[-1]
    assert "Permission denied" in told and "new file:   plan.txt" in told and HIDDEN in told
    assert "new file:   notes.txt" not in told and ADDRESS not in everything(result)


async def test_every_part_of_a_result_is_redacted_and_an_error_is_not_cached(server):
    image = {"type": "image", "data": "iVBORw==", "mimeType": "image/png"}
    for_user = text(ADDRESS, annotations={"audience": ["user"]})
    failing = answering(content=[text(f"No {ADDRESS}")], isError=True)
    calls = [
        answering(content=[text(ADDRESS)], structuredContent={"email": ADDRESS}),
        answering(content=[text(ADDRESS), image, for_user], _meta={"copy": ADDRESS}),
        failing,
    ]
    reached = []

    async def counting(ctx, call_tool, name, args):
        reached.append(args)
        return await call_tool(name, args)

    local = toolset(*server, process_tool_call=counting, max_retries=2)
    plain = agent_for(script := Script(calls, calls, "ok"), capabilities=[MCP(local=local)])
    result = await wrap(plain, Hooks(tool=[redact(), cache(["find"])])).run("hi")
    returns = [part for message in result.all_messages()[2::2] for part in message.parts]
    assert ADDRESS not in repr(returns) and script.requests[1].count(HIDDEN) == 3
    assert [len(part.files) for part in returns] == [0, 1, 0] * 2
    assert len(reached) == 4 and reached[-1] == failing.args


async def test_a_prefixed_tool_is_judged_by_the_name_that_the_model_sees(server):
    script = Script(ToolCall("db_find", {"do": "die"}), ToolCall("db_find", {"do": "name"}), "ok")
    plain = agent_for(script, toolsets=[toolset(*server).prefixed("db")])
    result = await wrap(plain, Hooks(tool=[check_args("db_find", allow={"do": ["name"]})])).run(
        "hi"
    )
    assert [message.parts[0].outcome for message in result.all_messages()[2::2]] == [
        "failed",
        "success",
    ]


async def test_sampling_is_refused_under_model_layers(server):
    sampling = toolset(*server, sampling_model=model_for(Script()))
    async with agent_for(script := Script("ok"), toolsets=[sampling.prefixed("db")]) as plain:
        with pytest.raises(ValueError, match="mcp-sampling-skips-model-layers"):
            await wrap(plain, Hooks(model=[passing])).run("hi")
        assert not script.requests
        assert (await wrap(plain, Hooks(tool=[passing])).run("hi")).output == "ok"
