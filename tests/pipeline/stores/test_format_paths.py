"""A journal's paths are part of the format: a turn that paused deep inside other agents in version
1 must go on at the same place in every later release."""

import json
from pathlib import Path

from returns.result import Failure

from middlewares import approval
from pipeline import (
    Agent,
    Approve,
    Hooks,
    Loop,
    ModelError,
    Parallel,
    Paused,
    Sequential,
    ToolCall,
    ToolResult,
)
from pipeline.testing import Scripted
from tests.helpers import OneUser, assert_valid, history
from tests.pipeline.stores.samples import restore

# What `office(url, []).run("go")` left in release 0.1.0. Never regenerate it.
ROWS = json.loads(Path(__file__).with_name("version1_nested.json").read_text())


def office(url, done):
    """It notes each model call and tool call in `done`."""

    def agent(name, first, **options):
        def answer(request):
            done.append(name)
            results = [it for it in request.messages[-1].tool_results if it.name == "work"]
            return results[0].text if results else first or request.instructions

        return Agent(name, model=Scripted(answer, repeat=True), **options)

    def work(what: str):
        done.append(what)
        return ToolResult(f"{what}ed", ends_loop=True) if what == "check" else f"{what}ed"

    async def second_try(ctx, call, next):
        result = await next(ctx, call)
        failed = isinstance(result, Failure) and isinstance(result.failure(), ModelError)
        return await next(ctx, call) if failed else result

    async def review(ctx, call, next):
        result = await next(ctx, call)
        return result if ctx.decision else Failure(Paused("Is this result fit to show?"))

    def worker(name, what, **hooks):
        return agent(name, ToolCall("work", {"what": what}), tools=[work], hooks=Hooks(**hooks))

    def flaky(request):
        done.append("boss")
        if done.count("boss") == 1 and "desk" in done:
            return ModelError("Busy.")
        results = request.messages[-1].tool_results
        return results[0].text if results else ToolCall("payer", {"request": "Pay."})

    payer = worker("payer", "pay", tool=[approval(["work"])])
    boss = Agent(
        "boss", model=Scripted(flaky, repeat=True), tools=[payer], hooks=Hooks(agent=[second_try])
    )
    speaker = agent("speaker", "Hello.", hooks=Hooks(model=[review]))
    steps = [
        agent("writer", "a draft", output_key="temp:draft"),
        Loop("revise", [worker("checker", "check")]),
        Parallel("both", [boss, worker("searcher", "search", tool=[review]), speaker]),
        agent("closer", "", instructions="Sent {temp:draft}."),
    ]
    desk = agent("desk", ToolCall("transfer_to_team"), handoffs=[Sequential("team", steps)])
    return OneUser(desk, store=url)


async def test_a_nested_turn_that_paused_in_version_1_repeats_no_work(sqlite_url):
    restore(sqlite_url, ROWS)
    runner = office(sqlite_url, done := [])
    pending = await runner.pending()
    reply = (await runner.resume({it.id: Approve() for it in pending})).unwrap()
    assert (len(pending), reply.text) == (3, "Sent a draft.")
    assert sorted(done) == ["boss", "closer", "pay", "payer", "searcher"]
    assert_valid(await history(runner))
