"""What the fault tests run in other processes, which are forked from one that has the imports."""

import asyncio
import itertools
import multiprocessing
import os
import resource
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from returns.result import Failure, Success

from middlewares import approval
from pipeline import Add, Agent, Hooks, LimitExceeded, Message, ModelResponse, ToolCall
from tests.helpers import OneUser

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.pipeline.stores.preloaded"])


def note(path, line):
    """Leave a mark that outlives the process."""
    with open(path, "a") as file:
        file.write(f"{line}\n")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


async def teller(ctx, request):
    """A model that answers "pay A B" with a call for each payee, and anything else with "ok"."""
    verb, *payees = request.messages[-1].text.split() or [""]
    calls = [ToolCall("pay", {"to": to}) for to in payees if verb == "pay"]
    return Success(ModelResponse(Message.model(*calls or ["ok"])))


def bank(store, ledger, **layers):
    async def pay(ctx, to: str):
        note(ledger, to)
        await ctx.apply(Add("app:paid"))
        if to == "and-die":
            os.kill(os.getpid(), signal.SIGKILL)
        return f"paid {to}"

    return OneUser(Agent("bank", model=teller, tools=[pay], hooks=Hooks(**layers)), store=store)


def careful_bank(store, ledger):
    return bank(store, ledger, tool=[approval(["pay"])])


def together(work, *arguments):
    """The results of `work` on each tuple of arguments, in processes that start it at once."""
    count = len(arguments)
    barrier = PROCESSES.Barrier(count)
    with ProcessPoolExecutor(count, PROCESSES, _keep, (barrier,)) as pool:
        return [it.result() for it in [pool.submit(_at_once, work, *args) for args in arguments]]


def _keep(barrier):
    global _barrier
    _barrier = barrier


def _at_once(work, *args):
    _barrier.wait(60)
    return asyncio.run(work(*args))


@contextmanager
def running(work, *args):
    """A process that is killed when the block ends, and a pipe from it."""
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=_run, args=(work, theirs, *args))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _run(work, *args):
    asyncio.run(work(*args))


async def add(url, user, count):
    seen = []

    async def adding(ctx, message, next):
        for _ in range(count):
            seen.append((await ctx.apply(Add("app:n"))).state["app:n"])
        return await next(ctx, message)

    (await bank(url, None, run=[adding]).run("hi", user_id=user)).unwrap()
    return seen


async def use_quota(url, name, count):
    async def quota(ctx, message, next):
        ctx = await ctx.apply(Add("user:used"))
        if ctx.state["user:used"] > 100:
            return Failure(LimitExceeded("No more."))
        return await next(ctx, message)

    runner = bank(url, None, run=[quota])
    results = await asyncio.gather(
        *(runner.run("hi", session_id=f"{name}{n}") for n in range(count))
    )
    return [str(it.failure()) if isinstance(it, Failure) else it.unwrap().text for it in results]


async def pay_in_turns(url, ledger, name, count):
    runner = bank(url, ledger)
    for n in range(count):
        (await runner.run(f"pay {name}{n}")).unwrap()
        await asyncio.sleep(0.01)


async def pay_until_killed(pipe, store, ledger, returned, name):
    runner = bank(store(), ledger)
    for n in itertools.count():
        text = f"pay {name}.{n}a {name}.{n}b"
        start = asyncio.get_running_loop().time()
        (await runner.run(text)).unwrap()
        note(returned, text)
        if n == 1:  # The first had to connect.
            pipe.send(asyncio.get_running_loop().time() - start)


async def hold(pipe, url):
    async def forever(ctx, call, next):
        pipe.send("holding")
        await asyncio.Event().wait()

    await bank(url, None, tool=[forever]).run("pay A")


async def hold_briefly(pipe, url):
    from pipeline.stores.sql import postgres

    postgres.TERM = 2
    await hold(pipe, url)


async def resume(url, ledger, *rounds):
    """Resume each session as its decisions say, at the same moment as the other workers."""
    runner, results = careful_bank(url, ledger), []
    for session_id, decisions in rounds:
        _barrier.wait(60)
        results.append(await runner.resume(decisions, session_id=session_id))
    return results


async def fill_the_disk(url, ledger):
    """The turns that were stored, the failure that followed, and a turn once there is room."""
    runner, (_, most) = bank(url, ledger), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, most))
    for n in range(100):
        if isinstance(result := await runner.run(f"{n} {'x' * 30_000}"), Failure):
            break
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    return n, result.failure(), await runner.run("again")
