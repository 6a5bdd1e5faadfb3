"""This checkout's turns against another's, in alternating short batches of CPU time.

python tests/benchmarks/against.py path/to/other/checkout
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from statistics import median, quantiles

from ratios import timer
from workload import CHUNKS

PROCESSES, PAIRS = 10, 30  # One pair of processes can be 2% off, by where its memory lies.
SCENARIOS = {
    "a turn through ten layers": {},
    "after 1,000 messages": {"history": 1000},
    "streaming 1,000 chunks": {"chunks": CHUNKS},
}


async def serve(title: str) -> None:
    seconds = await timer("hookstack", **SCENARIOS[title])
    for _ in sys.stdin:
        print(await seconds(), flush=True)


def worker(checkout: Path, title: str) -> subprocess.Popen:
    command = [sys.executable, __file__, "--serve", title]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, env=env, stdin=-1, stdout=-1, text=True, bufsize=1)


def ask(process: subprocess.Popen) -> float:
    print(file=process.stdin)
    return float(process.stdout.readline())


def main(other: Path) -> None:
    for title in SCENARIOS:
        pairs = []
        for _ in range(PROCESSES):
            with worker(Path(__file__).parents[2], title) as ours, worker(other, title) as theirs:
                pairs += [(ask(ours), ask(theirs)) for _ in range(PAIRS)]
        low, middle, high = quantiles(here / there for here, there in pairs)
        here, there = (median(times) * 1e6 for times in zip(*pairs, strict=True))
        print(f"{title:<28}{middle:.2f}× ({low:.2f} to {high:.2f}): {here:.0f} µs, was {there:.0f}")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        asyncio.run(serve(sys.argv[2]))
    else:
        main(Path(sys.argv[1]).resolve())
