"""The loop behind blocking calls, with sockets to watch and without."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.runtime import run_blocking


async def echoed(text):
    async def echo(reader, writer):
        writer.write(await reader.readline())
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(text + b"\n")
        answer = await reader.readline()
        writer.close()
        return answer.strip()


def test_no_caller_is_missed_while_sockets_open_and_close():
    def call(number):
        text = str(number).encode()
        if number % 10 == 0:
            return run_blocking(echoed(text))
        if number % 2:
            return run_blocking(asyncio.to_thread(bytes, text))
        return run_blocking(asyncio.sleep(0.001, text))

    with ThreadPoolExecutor(3) as callers:
        answers = list(callers.map(call, range(600), timeout=60))
    assert answers == [str(number).encode() for number in range(600)]


def test_a_socket_is_heard_while_another_task_never_rests():
    async def both():
        reading = asyncio.create_task(echoed(b"hi"))
        async with asyncio.timeout(60):
            while not reading.done():  # noqa: ASYNC110
                await asyncio.sleep(0)
        return reading.result()

    assert run_blocking(both()) == b"hi"


def test_a_child_process_runs_on_it():
    async def printed():
        command = sys.executable, "-c", "print(7)"
        child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        return (await child.communicate())[0].strip(), child.returncode

    assert run_blocking(printed()) == (b"7", 0)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Loop policies are deprecated.")
def test_an_application_that_chose_a_loop_gets_it():
    """As with uvloop, under whose policy asyncio's own loop can start no child process."""
    program = """
import asyncio
from pipeline.runtime import run_blocking
class Chosen(asyncio.SelectorEventLoop): ...
class Policy(asyncio.DefaultEventLoopPolicy):
    new_event_loop = Chosen
asyncio.set_event_loop_policy(Policy())
async def name():
    return type(asyncio.get_running_loop()).__name__
print(run_blocking(name()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Chosen\n"
