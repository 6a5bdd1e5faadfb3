"""hookstack against the best peer on each measure, in turns so short that noise hits both alike."""

import asyncio
import os
from importlib import import_module
from statistics import median, quantiles

from run import ENV, work
from workload import BATCH_SECONDS, CHUNKS, Case, batch

PAIRS, PROCESS_PAIRS = 200, 25


async def timer(name: str, **scenario: int):
    """A warm function that gives the CPU seconds of one turn, from a short batch."""
    case = Case(10, **scenario)
    open_ = import_module(f"peers.{name}").build(case)
    for _ in range(5):
        _, cost = await batch(case, open_, 3)

    async def seconds() -> float:
        return (await batch(case, open_, 1 + int(BATCH_SECONDS / cost)))[1]

    return seconds


async def in_process(peer: str, **scenario: int) -> list[float]:
    theirs, ours = await timer(peer, **scenario), await timer("hookstack", **scenario)
    return [await theirs() / await ours() for _ in range(PAIRS)]


def fresh(first: str, second: str, figure: str, *task) -> list[float]:
    return [work(first, *task)[figure] / work(second, *task)[figure] for _ in range(PROCESS_PAIRS)]


def report(title: str, target: str, ratios: list[float]) -> None:
    low, _, high = quantiles(ratios)
    print(f"{title:<52}{median(ratios):>6.2f}×  quartiles {low:.2f} to {high:.2f}  target {target}")


async def main() -> None:
    report("turn: agent_framework / hookstack", "≥ 10", await in_process("agent_framework"))
    long = await in_process("openai_agents", history=1000)
    report("1,000 messages: openai_agents / hookstack", "≥ 80", long)
    streamed = await in_process("openai_agents", chunks=CHUNKS)
    report("1,000 chunks: openai_agents / hookstack", "≥ 10", streamed)
    crowd = fresh("hookstack", "bare", "wall_s", "concurrent", 1000)
    report("1,000 concurrent turns: hookstack / bare", "≤ 2.5", crowd)
    starts = fresh("hookstack", "agent_framework", "first_turn_ms", "start")
    report("import and first turn: hookstack / agent_framework", "≤ 1.1", starts)


if __name__ == "__main__":
    os.environ.update(ENV)  # Before any peer is imported.
    asyncio.run(main())
