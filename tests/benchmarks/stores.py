"""A turn on each database, against another checkout and against a plain turn.

python -m tests.benchmarks.stores path/to/other/checkout
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter, process_time

from returns.result import Success

import middlewares as m
from pipeline import Agent, Hooks, Media, Message, ModelResponse, Runner, ToolCall, Usage

PAIRS, TURNS = 40, 8
CASES = {"keys": "2,000 untouched keys", "photos": "nine old 3 MB photos"}
serial = count()


async def search(query: str, limit: int = 5) -> str:
    """Search the shop."""
    return f"{limit} results for {query}."


async def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


async def model(ctx, request):
    last = request.messages[-1]
    call = ToolCall("search", {"query": last.text})
    said = '{"answer": "There are ten."}' if last.role == "tool" else call
    return Success(ModelResponse(Message.model(said), Usage(2, 1)))


async def reviewer(ctx, request):
    return Success(ModelResponse(Message.model("ALLOW")))


def everyday():
    return Hooks(
        model=[m.log(), m.guardrail(["hack", "exploit"]), m.redact(), m.cache(), m.retry()],
        tool=[m.log(), m.authorize({"search": ["user"]})],
    )


def recommended():
    """The order in docs/catalogue.md, with limits that a benchmark does not reach."""
    rules = {"search": ["user", "admin"], "pay": ["admin"]}
    watch = [m.log(), m.otel(), m.metrics()]
    return Hooks(
        run=[*watch, m.rate_limit("1000000/minute"), m.save_artifacts()],
        agent=watch,
        model=[
            *watch,
            m.guardrail(["hack"]),
            m.hide_tools(rules),
            m.instruct(lambda state: state.get("user:style")),
            m.trim(max_tokens=8000),
            m.redact(kinds=["card", "secret"]),
            *m.mask(kinds=["email", "phone"]).model,
            m.judge(reviewer, "No medical advice."),
            m.validate({"type": "object"}),
            m.cache(),
            m.budget(tokens=10**9),
            m.fallback(reviewer),
            m.retry(),
            m.circuit_breaker(),
            m.timeout(60),
        ],
        tool=[
            *watch,
            m.check_args("search", rewrite=lambda ctx, args: {**args, "limit": 10}),
            m.authorize(rules),
            m.check_args("pay", allow={"amount": lambda ctx, amount: amount <= 500}),
            m.approval(["pay"]),
            m.cache(["search"]),
            m.budget(calls=10**6),
            m.retry(),
            m.circuit_breaker(),
            m.timeout(30),
            m.audit(lambda record: None),
        ],
    )


STACKS = {"everyday": everyday, "recommended": recommended}


async def serve(url, stack, case):
    """For each line of input, the wall and CPU seconds of a turn. Two sessions take turns."""
    agent = Agent("shop", model=model, tools=[search, pay], hooks=STACKS[stack]())
    runner = Runner(agent, store=url)
    keys = {f"app:key{n}": f"value {n}" for n in range(2000 * (case == "keys"))}

    async def turn(user, **options):
        text = f"Question {next(serial)}: how many teapots?"  # New, so the caches miss.
        reply = (await runner.run(text, user_id=user, **options)).unwrap()
        assert reply.status == "done" and "ten" in reply.text, reply

    async def begin(user):
        history = []
        for n in range(9):
            photos = [Media("image/jpeg", os.urandom(3_000_000))] if case == "photos" else []
            history += [Message.user(f"Look at {n}.", *photos), Message.model("Nice.")]
        await turn(user, state={**keys, "user:role": "user"}, history=history)

    for batch, _ in enumerate(sys.stdin):
        if batch % 10 == 0:  # So that histories stay short.
            users = [f"a{batch}", f"b{batch}"]
            for user in users:
                await begin(user)
        wall, cpu = perf_counter(), process_time()
        for n in range(TURNS):
            await turn(users[n % 2])
        print((perf_counter() - wall) / TURNS, (process_time() - cpu) / TURNS, flush=True)


def worker(checkout, url, stack, case="plain"):
    command = [sys.executable, __file__, "--serve", url, stack, case]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, env=env, stdin=-1, stdout=-1, text=True, bufsize=1)


def ask(process):
    print(file=process.stdin)
    return [float(seconds) for seconds in process.stdout.readline().split()]


def compare(title, target, first, second):
    with first, second:
        pairs = [(ask(first), ask(second)) for _ in range(PAIRS)]
    for index, clock in enumerate(["wall", "CPU"]):
        low, middle, high = quantiles(one[index] / other[index] for one, other in pairs)
        one, other = (median(pair[side][index] for pair in pairs) * 1e3 for side in (0, 1))
        figures = f"{middle:.2f}× ({low:.2f} to {high:.2f}): {one:.2f} ms against {other:.2f}"
        print(f"{title:<52}{clock:<5}{figures}   target {target}", flush=True)


def main(other):
    from tests.servers import Postgres, postgres_programs

    here = Path(__file__).parents[2]
    with tempfile.TemporaryDirectory() as folder, Postgres(postgres_programs()) as server:
        server.syncing = True
        server.start()

        def postgres():
            server.execute(f"CREATE DATABASE bench_{(number := next(serial))}")
            return server.url(f"bench_{number}")

        kinds = {"SQLite": lambda: f"sqlite:///{folder}/{next(serial)}.db", "PostgreSQL": postgres}
        for kind, new in kinds.items():
            for stack in STACKS:
                pair = worker(other, new(), stack), worker(here, new(), stack)
                compare(f"{kind}, {stack}: theirs / ours", "≥ 2", *pair)
            for case, title in CASES.items():
                pair = worker(here, new(), "everyday", case), worker(here, new(), "everyday")
                compare(f"{kind}, everyday: {title} / plain", "≤ 1.5", *pair)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        asyncio.run(serve(*sys.argv[2:]))
    else:
        main(Path(sys.argv[1]).resolve())
