"""Turns that 0.1.0 paused, in `sessions.db.gz`. To write that again, in a checkout of that release:

PYTHONPATH=. python path/to/programs.py > sessions.db.gz
"""

import asyncio
import gzip
import sqlite3
import sys
import tempfile
from pathlib import Path

from returns.result import Failure

from middlewares import approval, budget
from pipeline import (
    Agent,
    Approve,
    Edit,
    Hooks,
    Loop,
    ModelError,
    Paused,
    Runner,
    Sequential,
    ToolCall,
    ToolResult,
)
from pipeline.testing import Scripted

ran = []


async def pay(ctx, to: str, amount: int = 1) -> str:
    ran.append((to, amount, ctx.call_id))
    await ctx.save_artifact("user:receipt", to)
    return "paid"


async def stop():
    ran.append("stop")
    return ToolResult("stopping", ends_loop=True)


async def review(ctx, payload, next):
    result = await next(ctx, payload)
    return result if ctx.decision else Failure(Paused("Release this?"))


async def twice(ctx, call, next):
    result = await next(ctx, call)
    failed = isinstance(result, Failure) and isinstance(result.failure(), ModelError)
    return await next(ctx, call) if failed else result


def agent(*answers, name="a", instructions="", output_key=None, **layers):
    model, hooks = Scripted(*answers), Hooks(**layers)
    options = {"instructions": instructions, "output_key": output_key, "hooks": hooks}
    return Agent(name, model=model, tools=[pay, stop], **options)


PAY, ASK = ToolCall("pay", {"to": "A"}, "c1"), approval(["pay"])
BOTH = [approval(["pay"], reason="Finance"), approval(["pay"], reason="Legal")]
# Each gives the agent that pauses, or with "ok" the one that resumes.
PROGRAMS = {
    "plain": lambda *ok: agent(*ok or [PAY], tool=[budget(calls=1), ASK]),
    "finance_first": lambda *ok: agent(*ok or [PAY], tool=BOTH),
    "finance_approved": lambda *ok: agent(*ok or [PAY], tool=BOTH),
    "finance_edited": lambda *ok: agent(*ok or [PAY], tool=BOTH),
    "held_result": lambda *ok: agent(*ok or [PAY], tool=[review]),
    "held_answer": lambda *ok: agent(*() if ok else ["ok"], model=[review]),
    "second_attempt": lambda *ok: agent(
        *ok or [ModelError("Down."), PAY], agent=[twice], tool=[ASK]
    ),
    "loop_ended": lambda *ok: Loop("loop", [agent(*ok or [ToolCall("stop"), PAY], tool=[ASK])]),
    "temp_output": lambda *ok: Sequential(
        "both",
        [
            agent(*() if ok else ["ok"], name="first", output_key="temp:word"),
            agent(
                (lambda request: request.instructions) if ok else PAY,
                instructions="{temp:word}",
                tool=[ASK],
            ),
        ],
    ),
}
DECIDED = {"finance_approved": Approve(), "finance_edited": Edit({"to": "B"})}


async def write(url):
    for name, program in PROGRAMS.items():
        async with Runner(program(), store=url) as runner:
            (pending,) = (await runner.run("go", session_id=name)).unwrap().pending
            if name in DECIDED:
                await runner.resume({pending.id: DECIDED[name]}, session_id=name)
    async with Runner(agent(PAY, "Hello."), store=url) as runner:
        await runner.run("Hi", state={"user:name": "Sam", "topic": "seats"})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(write(f"sqlite:///{folder}/a.db"))
        sqlite3.connect(f"{folder}/a.db").execute("VACUUM INTO ?", [f"{folder}/whole.db"])
        sys.stdout.buffer.write(gzip.compress(Path(folder, "whole.db").read_bytes()))
