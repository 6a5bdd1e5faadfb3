"""What workflows do inside their `agent` stacks."""

import asyncio

from returns.result import Failure

from pipeline.agents.agent import Loop, Workflow
from pipeline.agents.flow import follow, keep
from pipeline.agents.journal import LOOP_ENDED, REPLY
from pipeline.agents.turn import Frame, first_failure, turn_of
from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.values.pauses import Path, Paused
from pipeline.values.payloads import Reply


async def in_order(workflow: Workflow, ctx: Context, path: Path, frame: Frame) -> Outcome[Reply]:
    """Run a `Sequential` or a `Loop`."""
    turn, children = turn_of(ctx), workflow.agents
    frame = frame._replace(depth=frame.depth + 1)
    loop = workflow if isinstance(workflow, Loop) else None
    last = len(children) * (loop.max_iterations if loop else 1) - 1
    for index in range(last + 1):
        here = (*path, index)
        if loop:
            frame = frame._replace(loop_exit=(*here, LOOP_ENDED))
        result = await follow(ctx, children[index % len(children)].name, here, frame)
        if isinstance(result, Failure) or index == last or (loop and await _ends(loop, ctx, here)):
            break
        await keep(ctx, (*here, REPLY), result.unwrap().message)
        frame = frame._replace(messages=frame.messages + turn.journal.messages(here))
    return result


async def _ends(loop: Loop, ctx: Context, child: Path) -> bool:
    journal = turn_of(ctx).journal
    if journal.get((*child, REPLY)) is not None:
        return False  # A replay: the loop went on from here before, whatever the state is now.
    if journal.get((*child, LOOP_ENDED)) is not None:
        return True
    return loop.until is not None and bool(await resolved(loop.until(await ctx.muted().apply())))


async def at_once(workflow: Workflow, ctx: Context, path: Path, frame: Frame) -> Outcome[Reply]:
    """Run a `Parallel`. A branch that pauses lets the others finish."""
    frame = frame._replace(depth=frame.depth + 1)
    results: dict[int, Outcome[Reply]] = {}

    async def branch(index: int, name: str) -> None:
        results[index] = result = await follow(ctx, name, (*path, index), frame)
        if isinstance(result, Failure) and not isinstance(result.failure(), Paused):
            for task in tasks:
                task.cancel()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(branch(i, it.name)) for i, it in enumerate(workflow.agents)]
    ordered = [results[index] for index in sorted(results)]
    if (failure := first_failure(ordered)) is not None:
        return failure
    if len(ordered) < len(tasks):
        raise asyncio.CancelledError  # A branch was cancelled from within.
    for index, result in enumerate(ordered[:-1]):
        await keep(ctx, (*path, index, REPLY), result.unwrap().message)
    return ordered[-1]
