"""What works on which host. Running this module writes the table in docs/hosts.md."""

import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from attrs import evolve

from middlewares import approval
from pipeline import Add, Approve, Crashed, Hooks, Paused, StoreError, ToolCall, before
from tests.helpers import passing
from tests.pipeline.hosts.script import Script

PAGE = Path(__file__).parents[3] / "docs/hosts.md"
TABLE = re.compile(r"^\| \| Runner \|.*?\n(?=\n|\Z)", re.MULTILINE | re.DOTALL)

# Each driver, and the framework that it needs.
DRIVERS = {
    "runner": ("on_runner.OnRunner", "pipeline"),
    "probe": ("on_probe.OnProbe", "pipeline"),
    "adk": ("on_adk.OnAdk", "google.adk"),
    "adk-resumable": ("on_adk.OnAdkResumable", "google.adk"),
    "langchain": ("on_langchain.OnLangChain", "langchain"),
    "langchain-sync": ("on_langchain.OnLangChainSync", "langchain"),
    "genai": ("on_genai.OnGenai", "google.genai"),
    "genai-sync": ("on_genai.OnGenaiSync", "google.genai"),
    "pydantic-ai": ("on_pydantic_ai.OnPydanticAi", "pydantic_ai"),
    "pydantic-ai-history": ("on_pydantic_ai.OnPydanticAiByHistory", "pydantic_ai"),
    "pydantic-ai-store": ("on_pydantic_ai.OnPydanticAiWithStore", "pydantic_ai"),
    "openai-agents": ("on_openai_agents.OnOpenAIAgents", "agents"),
    "openai-agents-stored": ("on_openai_agents.OnOpenAIAgentsStored", "agents"),
}


def driver(name):
    module, kind = DRIVERS[name][0].split(".")
    return getattr(import_module(f"tests.pipeline.hosts.{module}"), kind)


def pay() -> str:
    """Pay."""
    raise OSError("The bank is down.")


def book(seat: str) -> str:
    """Book a seat."""
    return seat


def takes(*points):
    async def row(host):
        refused = []
        for point in points:
            try:
                host(Script(), Hooks(**{point: [passing]}))
            except ValueError as error:
                assert point in str(error) and "passing" in str(error)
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


async def completes(agent, otherwise):
    try:
        await agent.say("hi")
    except otherwise:
        return False
    return True


async def pauses(host):
    agent = host(Script(ToolCall("pay")), Hooks(tool=[approval(["pay"])]), [pay])
    try:
        return bool((await agent.say("hi")).pending)
    except Paused:
        return False


async def resumes_in_part(host):
    if not await pauses(host):
        return False
    calls = [ToolCall("book", {"seat": seat}) for seat in "ab"]
    agent = host(Script(calls, "ok"), Hooks(tool=[approval(["book"])]), [book])
    first, second = (await agent.say("hi")).pending
    try:
        await agent.resume({first.id: Approve()})
        return (await agent.resume({second.id: Approve()})).text == "ok"
    except Exception:
        return False


async def traces(host):
    try:
        trace = await host(Script("ok"), Hooks(model=[passing])).traced("hi")
    except NotImplementedError:
        return False
    return "passing" in str(trace)


def uses(service):
    async def layer(ctx, request, next):
        await service(ctx)
        return await next(ctx, request)

    return lambda host: completes(host(Script("ok"), Hooks(model=[layer])), StoreError)


async def remembers(host):
    found = []

    async def searching(ctx, request, next):
        found[:] = await ctx.search_memory("walrus")
        return await next(ctx, request)

    agent = host(Script("ok", "ok"), Hooks(model=[searching]))
    with suppress(StoreError):
        await agent.say("I own a walrus")
        await agent.say("hi", session="s2")
    return "I own a walrus" in [memory.text for memory in found]


def switches_model(host):
    hooks = Hooks(model=[before(lambda ctx, request: evolve(request, model="other"))])
    return completes(host(Script("ok"), hooks), Crashed)


def survives_a_tool(host):
    return completes(host(Script(ToolCall("pay"), "ok"), Hooks(tool=[passing]), [pay]), OSError)


# Each row's heading, and the experiment that says whether a host can do it.
ROWS = {
    "calls": ("`model` and `tool` layers", takes("model", "tool")),
    "turns": ("`run`, `agent` and `handoff` layers", takes("run", "agent", "handoff")),
    "pause": ("`approval` pauses: approve, reject or edit", pauses),
    "partial": ("Parallel calls are decided one at a time", resumes_in_part),
    "session": ("Session state outlasts a turn", lasts("n", "s1")),
    "user": ("`user:` state outlasts a session", lasts("user:n", "s2")),
    "artifacts": ("Artifacts", uses(lambda ctx: ctx.save_artifact("a", "text"))),
    "memory": ("`ctx.search_memory`", remembers),
    "model": ("A layer may edit `request.model`", switches_model),
    "raises": ("The turn goes on after a tool raises", survives_a_tool),
    "trace": ("A trace", traces),
}


def can(host, row):
    return not host.cells.get(row, "yes").startswith("no")


def markdown():
    hosts = {host.column: host for host in map(driver, DRIVERS) if host.column}
    lines = ["| | " + " | ".join(hosts) + " |", "|---" * (len(hosts) + 1) + "|"]
    for row, (heading, _) in ROWS.items():
        cells = [host.cells.get(row, "yes") for host in hosts.values()]
        lines.append("| " + " | ".join([heading, *cells]) + " |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: markdown(), PAGE.read_text()))
