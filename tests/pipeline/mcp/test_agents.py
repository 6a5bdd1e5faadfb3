"""An agent with the tools of the reference git server."""

import subprocess
import sys

import pytest

pytest.importorskip("mcp_server_git")

import psutil

from middlewares import approval, authorize
from pipeline import Agent, Approve, Hooks, InvalidInput, Runner, ToolCall
from pipeline.mcp import Toolset
from pipeline.testing import Scripted

SERVER = [sys.executable, "-m", "mcp_server_git"]


def servers():
    return [child for child in psutil.Process().children() if SERVER[-1] in child.cmdline()]


async def test_its_tools_pass_the_stack_and_the_server_ends_with_the_runner(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)  # noqa: ASYNC221
    (tmp_path / "notes.txt").write_text("hi")
    where = {"repo_path": str(tmp_path)}
    model = Scripted(
        ToolCall("git_reset", where),
        ToolCall("git_add", {**where, "files": '["notes.txt"]'}),
        ToolCall("git_status", where),
        "Staged.",
    )
    rules = {"git_status": ["user"], "git_add": ["user"]}
    hooks = Hooks(tool=[authorize(rules), approval(["*_add"])])
    async with Runner(Agent("a", model=model, tools=[Toolset(SERVER)]), hooks=hooks) as runner:
        (pending,) = (await runner.run("Stage my notes")).unwrap().pending
        assert pending.call.args["files"] == ["notes.txt"] and len(servers()) == 1
        assert (await runner.resume({pending.id: Approve()})).unwrap().text == "Staged."
    denied, _, status = [r.text for m in model.requests[-1].messages for r in m.tool_results]
    assert "Permission denied" in denied and "new file:   notes.txt" in status
    assert servers() == []


async def test_a_name_that_two_tools_have_is_refused_before_the_model_is_asked():
    def git_status():
        pass

    model = Scripted()
    async with Runner(Agent("a", model=model, tools=[git_status, Toolset(SERVER)])) as runner:
        failure = (await runner.run("hi")).failure()
    assert isinstance(failure, InvalidInput) and "prefix" in failure.message and not model.requests


@pytest.mark.parametrize("typed", ["my_git_rest", "git_reset", "git_res*"])
async def test_a_rule_that_misses_a_listed_tool_is_refused_before_the_model_is_asked(typed):
    model = Scripted()
    agent = Agent("a", model=model, tools=[Toolset(SERVER, prefix="my")])
    async with Runner(agent, hooks=Hooks(tool=[approval([typed, "not_there_yet"])])) as runner:
        failure = (await runner.run("hi")).failure()
    assert isinstance(failure, InvalidInput) and not model.requests
    assert "Did you mean 'my_git_reset'?" in failure.message and "not_there" not in failure.message
