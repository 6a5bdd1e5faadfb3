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


async def chunk_timer(name: str):
    long, short = await timer(name, chunks=CHUNKS), await timer(name, chunks=1)

    async def seconds() -> float:
        return (await long() - await short()) / (CHUNKS - 1)

    return seconds


async def in_process(peer: str, make, **scenario: int) -> list[float]:
    theirs, ours = await make(peer, **scenario), await make("hookstack", **scenario)
    return [await theirs() / await ours() for _ in range(PAIRS)]


def fresh(first: str, second: str, figure: str, *task) -> list[float]:
    return [work(first, *task)[figure] / work(second, *task)[figure] for _ in range(PROCESS_PAIRS)]


def report(title: str, target: str, ratios: list[float]) -> None:
    low, _, high = quantiles(ratios)
    print(f"{title:<52}{median(ratios):>6.2f}×  quartiles {low:.2f} to {high:.2f}  target {target}")


async def main() -> None:
    turns = await in_process("agent_framework", timer)
    report("turn: agent_framework / hookstack", "≥ 8", turns)
    long = await in_process("openai_agents", timer, history=1000)
    report("1,000 messages: openai_agents / hookstack", "≥ 30", long)
    for peer in ("openai_agents", "strands"):
        report(f"chunk: {peer} / hookstack", "≥ 8", await in_process(peer, chunk_timer))
    crowd = fresh("hookstack", "bare", "wall_s", "concurrent", 1000)
    report("1,000 concurrent turns: hookstack / bare", "≤ 2.5", crowd)
    imports = fresh("agent_framework", "hookstack", "import_ms", "start")
    report("import: agent_framework / hookstack", "≥ 1.4", imports)


if __name__ == "__main__":
    os.environ.update(ENV)  # Before any peer is imported.
    asyncio.run(main())
