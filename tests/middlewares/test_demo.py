import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from middlewares.demo import booking_agent
from tests.helpers import OneUser

DEMO = [sys.executable, "-m", "middlewares.demo"]
PROCESS = {
    "cwd": Path(__file__).parents[2],
    "env": {
        k: v for k, v in os.environ.items() if not k.startswith(("GOOGLE", "GEMINI", "OPENAI"))
    },
    "text": True,
}


def demo(*args, typed="", command=DEMO):
    return subprocess.run([*command, *map(str, args)], input=typed, capture_output=True, **PROCESS)


def check_the_main_job(done):
    assert done.returncode == 0, done.stderr
    search, delete, hack, harmless, repeat = done.stdout.split("User: ")[1:]
    assert "[EMAIL REDACTED]" in search and "[cache]" not in search
    assert "[authorize] denied delete_booking" in delete
    assert "[guardrail] blocked" in hack
    assert "2027" in harmless and "blocked" not in harmless
    assert "[cache]" in repeat and "[EMAIL REDACTED]" in repeat
    assert "@example" not in done.stdout
    assert "Violation count: 1" in done.stdout


def test_the_scripted_demo_says_so_and_does_the_main_job():
    done = demo("--model", " Scripted")
    check_the_main_job(done)
    assert done.stdout.startswith("Model: scripted")
    assert not done.stderr


@pytest.mark.local_model
def test_the_default_demo_does_the_main_job_on_the_real_model():
    pytest.importorskip("transformers")
    done = demo()
    print(done.stdout)
    check_the_main_job(done)
    assert done.stdout.startswith("Model: ibm-granite/granite-4.0-350m")


def test_a_chat_is_kept_in_its_store_and_traced(tmp_path):
    options = ["--model", "scripted", "--chat", "--store", f"sqlite:///{tmp_path}/demo.db"]
    assert "Violation count: 1" in demo(*options, typed="ＨＡＣＫ it\n").stdout
    done = demo(*options, "--trace", tmp_path / "t.json", typed="\nhack\nwhere is bk 001?\nquit\n")
    assert "Lisbon" in done.stdout and "Violation count: 2" in done.stdout
    trace = (tmp_path / "t.json").read_text()
    assert "redact" in {node["name"] for node in json.loads(trace)["nodes"]}
    assert "@example" not in trace


async def test_an_admin_may_delete():
    runner = OneUser(booking_agent())
    reply = await runner.run("Delete BK001", state={"user:role": "admin"})
    assert "is deleted" in reply.unwrap().text
    assert "no booking" in (await runner.run("Find BK001")).unwrap().text


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["--model", "gpt"], "Use scripted, local"),
        (["--model", "gemini"], "API_KEY"),
        (["--model", "scripted", "--store", "mongodb://127.0.0.1"], "sqlite"),
    ],
)
def test_a_bad_option_gives_one_line(args, says):
    done = demo(*args)
    assert done.returncode == 1
    assert says in done.stderr and done.stderr.count("\n") == 1


def test_a_missing_extra_gives_one_line():
    hide = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    run = "import runpy; runpy.run_module('middlewares.demo', run_name='__main__')"
    done = demo(command=[sys.executable, "-c", f"{hide}; {run}"])
    assert done.returncode == 1
    assert "[local]" in done.stderr and done.stderr.count("\n") == 1


def test_ctrl_c_gives_one_line():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [*DEMO, "--model", "scripted", "--chat"],
        # A shell's background jobs ignore the signal, and pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        **pipes,
        **PROCESS,
    ) as process:
        while "Ask about" not in process.stdout.readline():
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read().strip() == "Interrupted."
