"""The service in docs/service.md, as it stands there, under two uvicorn workers."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.servers import free_port

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

ROOT = Path(__file__).parents[1]
REVIEWER = {"X-User": "r1", "X-Role": "reviewer"}
WHICH_WORKER = "\napp.get('/pid')(lambda: os.getpid())\n"


@pytest.fixture
def clients(database_url, tmp_path):
    """Two clients, each with a lasting connection to a worker of its own."""
    code = (ROOT / "docs/service.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "service.py").write_text(code + WHICH_WORKER)
    port, found = free_port(), {}
    options = f"--port {port} --workers 2 --timeout-keep-alive 300 --timeout-worker-healthcheck 99"
    with ExitStack() as stack:
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "service:app", "--no-access-log", *options.split()],
            cwd=tmp_path,
            env={**os.environ, "STORE_URL": database_url, "PYTHONPATH": str(ROOT)},
            stdout=stack.enter_context((tmp_path / "out").open("a")),
        )
        stack.callback(server.wait, 60)
        stack.callback(server.terminate)
        deadline = time.monotonic() + 120
        while len(found) < 2:
            assert server.poll() is None and time.monotonic() < deadline
            client = httpx.Client(
                base_url=f"http://127.0.0.1:{port}",
                limits=httpx.Limits(keepalive_expiry=None),
                timeout=60,
                trust_env=False,
                verify=False,  # There is no TLS here, and loading certificates is slow.
            )
            with suppress(httpx.ConnectError):
                found.setdefault(client.get("/pid").json(), client)
            if client in found.values():
                stack.callback(client.close)
            else:
                client.close()
                time.sleep(0.05)
        yield list(found.values())
        assert [client.get("/pid").json() for client in found.values()] == list(found)


def chat(client, text, user="u1"):
    response = client.post("/sessions/s1", json={"text": text}, headers={"X-User": user})
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line]


def test_one_worker_streams_and_pauses_and_either_takes_the_decision(clients, tmp_path):
    one, other = clients
    assert chat(one, "hello") == [
        {"chunk": "How can "},
        {"chunk": "I help?"},
        {"status": "done", "text": "How can I help?"},
    ]
    assert chat(other, " ") == [{"status": "failed", "error": "InvalidInput"}]
    assert chat(one, "pay ACME") == chat(one, "pay Bad", "u2") == [{"status": "paused", "text": ""}]

    assert other.get("/pending", headers={"X-User": "u1"}).status_code == 403
    assert other.get("/pending", headers={**REVIEWER, "X-User": "x" * 300}).status_code == 422
    acme, bad = other.get("/pending", headers=REVIEWER).json()
    assert (acme["user_id"], acme["args"]) == ("u1", {"to": "ACME"})

    def decide(client, pending=acme, verdict="approve", headers=REVIEWER):
        return client.post("/decisions", json={**pending, "verdict": verdict}, headers=headers)

    assert decide(one, headers={"X-User": "u1"}).status_code == 403
    assert "declined" in decide(other, bad, "reject").json()["text"]
    with ThreadPoolExecutor() as threads:
        first, second = sorted(threads.map(decide, clients), key=lambda it: it.status_code)
    assert (first.json(), second.status_code) == ({"status": "done", "text": "Paid ACME."}, 409)
    assert chat(other, "hello")[-1]["status"] == "done"
    assert one.get("/pending", headers=REVIEWER).json() == []
    (payment,) = (tmp_path / "out").read_text().splitlines()
    assert payment.startswith("paying 'ACME'")
