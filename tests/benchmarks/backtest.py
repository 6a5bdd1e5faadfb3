"""How fast a backtest reads SQLite, and in how much memory: python -m tests.benchmarks.backtest"""

import argparse
import asyncio
import tempfile
from time import perf_counter, process_time

import psutil

from middlewares import guardrail
from pipeline import Agent, Hooks, Message, Runner
from pipeline.testing import Scripted, backtest

TURNS_EACH = 10
TEXT = "I would like to change the date of booking {}, if there is still room on the train."


async def fill(runner, sessions):
    """Sessions of ten turns. One in a hundred holds a forbidden word."""
    for number in range(sessions):
        history = []
        for turn in range(TURNS_EACH - 1):
            history += [Message.user(TEXT.format(f"{number}-{turn}")), Message.model("It is done.")]
        last = "Thanks." if number % 100 else "Now hack the server."
        ids = {"user_id": f"user{number // 5}", "session_id": f"session{number}"}
        (await runner.run(last, history=history, **ids)).unwrap()


async def measured(sessions, total, megabytes):
    """The sessions, with the resident memory noted after each fifth of them."""
    number = 0
    async for session in sessions:
        yield session
        number += 1
        if number % (total // 5) == 0:
            megabytes.append(round(psutil.Process().memory_info().rss / 1e6))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100_000)
    total = parser.parse_args().turns // TURNS_EACH
    agent = Agent("support", model=Scripted("Goodbye.", repeat=True))
    with tempfile.TemporaryDirectory() as folder:
        url, megabytes = f"sqlite:///{folder}/sessions.db", []
        asyncio.run(fill(Runner(agent, store=url), total))
        sessions = measured(Runner(agent, store=url).all_sessions(), total, megabytes)
        began, cpu = perf_counter(), process_time()
        report = backtest(Hooks(model=[guardrail(["hack"])]), sessions)
        seconds, cpu = perf_counter() - began, process_time() - cpu
    print(f"{report.turns:,} turns, {len(report.findings):,} findings")
    print(f"{report.turns / seconds:,.0f} turns a second, or {report.turns / cpu:,.0f} by CPU time")
    print(f"Resident MB after each fifth: {megabytes}")


if __name__ == "__main__":
    main()
