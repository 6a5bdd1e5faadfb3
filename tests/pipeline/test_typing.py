from pathlib import Path

import pytest

PROGRAM = """
from pipeline import *

async def for_tools(
    ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
) -> Outcome[ToolResult]:
    return await next(ctx, call)

def loud(ctx: Context, response: ModelResponse) -> ModelResponse:
    return response.map_text(str.upper)

Hooks(tool=[for_tools, streaming(for_tools), fail_open(for_tools)], model=[after(loud)])
def plain(ctx: BlockingContext, request: ModelRequest) -> Outcome[ModelResponse]:
    raise NotImplementedError

closed = guard(lambda ctx, call: Denied("No.") if call.name == "a" else None)
Hooks(tool=[closed, observe(lambda ctx, call: print(call.name))])
Hooks(model=[fail_open(before(lambda ctx, it: it)), guard(lambda ctx, it: None)])
Agent("a", model=plain)
Hooks(model=[for_tools])  # wrong
Hooks(model=[streaming(for_tools)])  # wrong
Hooks(tool=[after(loud)])  # wrong
Stack[ModelRequest, ModelResponse](for_tools)  # wrong

def refused(reply: Reply, failure: HookError) -> list[str]:
    print(reply.trace and reply.trace.fnd())  # wrong
    print(failure.trace and failure.trace.fnd())  # wrong
    return [node.name for node in reply.trace.find(outcome="refused")] if reply.trace else []
"""


def test_mypy_catches_a_layer_on_the_wrong_stack(monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(__file__).parents[2])
    report, _, _ = api.run(["--config-file=", "--strict", "--follow-imports=silent", "-c", PROGRAM])
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert flagged == {n for n, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}
