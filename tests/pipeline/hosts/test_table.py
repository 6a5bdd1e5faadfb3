"""Each row of the table in docs/hosts.md is tried on each host."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from attrs import evolve

from middlewares import approval
from pipeline import Add, Crashed, Hooks, Paused, StoreError, ToolCall, before, observe
from tests.helpers import passing
from tests.pipeline.hosts.script import Script

ROOT = Path(__file__).parents[3]


def table():
    section = (ROOT / "docs/hosts.md").read_text().split("## What holds where")[1].split("\n#")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| ")]
    (_, *columns), *rows = [[cell.strip() for cell in line] for line in lines]
    return {name: dict(zip(columns, cells, strict=True)) for name, *cells in rows}


def pay() -> str:
    """Pay."""
    raise OSError("The bank is down.")


def takes(*points):
    async def row(host):
        refused = []
        for point in points:
            try:
                host(Script(), Hooks(**{point: [passing]}))
            except ValueError as error:
                assert re.search(f"no `{point}` hook point, as .*, so passing would", str(error))
                refused.append(point)
        assert refused in ([], list(points))
        return not refused

    return row


def lasts(key, session):
    async def row(host):
        counts = []

        async def counting(ctx, request, next):
            counts.append((await ctx.apply(Add(key))).state[key])
            return await next(ctx, request)

        agent = host(Script("a", "b"), Hooks(model=[counting]))
        await agent.say("hi")
        await agent.say("hi", session=session)
        return counts == [1, 2]

    return row


async def completes(agent, otherwise, match=None):
    try:
        await agent.say("hi")
    except otherwise as error:
        assert match is None or match in str(error)
        return False
    return True


async def pauses(host):
    ran = []
    hooks = Hooks(tool=[approval(["pay"]), observe(lambda ctx, call: ran.append(call))])
    waited = await completes(host(Script(ToolCall("pay")), hooks, [pay]), Paused, "cannot wait")
    assert not ran
    return waited


def uses(service):
    async def layer(ctx, request, next):
        await service(ctx)
        return await next(ctx, request)

    return lambda host: completes(host(Script("ok"), Hooks(model=[layer])), StoreError)


def switches_model(host):
    hooks = Hooks(model=[before(lambda ctx, request: evolve(request, model="other"))])
    return completes(host(Script("ok"), hooks), Crashed)


def survives_a_tool(host):
    return completes(host(Script(ToolCall("pay"), "ok"), Hooks(tool=[passing]), [pay]), OSError)


ROWS = {
    "`model` and `tool` layers": takes("model", "tool"),
    "`run`, `agent` and `handoff` layers": takes("run", "agent", "handoff"),
    "A pause waits for a decision": pauses,
    "Session state outlasts a turn": lasts("n", "s1"),
    "`user:` state outlasts a session": lasts("user:n", "s2"),
    "Artifacts": uses(lambda ctx: ctx.save_artifact("a", "text")),
    "`ctx.search_memory`": uses(lambda ctx: ctx.search_memory("a")),
    "A layer may edit `request.model`": switches_model,
    "The turn goes on after a tool raises": survives_a_tool,
}


def test_each_row_is_tried():
    assert list(table()) == list(ROWS)


@pytest.mark.parametrize("row", ROWS)
async def test_the_table_is_true(host, row):
    assert (
        await ROWS[row](host) == {"yes": True, "no": False}[table()[row][host.column].split(",")[0]]
    )


@pytest.mark.parametrize(("extra", "module"), [("adk", "google.adk"), ("langchain", "langchain")])
def test_a_missing_extra_is_named(extra, module):
    code = f"import sys; sys.modules[{module!r}] = None; import pipeline.hosts.{extra}"
    ended = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert ended.stderr.endswith(f"pip install 'hookstack[{extra}]'\n")
