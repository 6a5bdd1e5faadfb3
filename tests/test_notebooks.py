"""Each notebook runs in a real kernel with no key, and shows what its prose says it does."""

import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")

import nbformat  # noqa: E402
from jupyter_client.kernelspec import KernelSpecManager  # noqa: E402

ROOT = Path(__file__).parents[1]
SHOWN = {
    "1_first_middleware": [
        "clerk: Your train leaves at nine. Yours, Bot.",
        "clerk: Your train leaves at nine.\n",
        "warning: On the `model` stack, cache is outside guardrail",
        "List guardrail before cache",
    ],
    "2_booking_agent": [
        "[-‹hidden›-]{+[EMAIL REDACTED]+}",
        "name='authorize'",
        "user:violation_count += 1",
        "cache: answered",
    ],
    "3_streaming_redaction": [
        "|bob@exa|mple.com |",
        "You can write to [gone] on any weekday, Sam.",
        "|[EMAIL REDACTED]",
        "The tool got sam@example.com",
        "result: Sent to [EMAIL_1]",
    ],
    "4_handoffs_and_approval": [
        "metrics [runner]",
        'pending: refund(booking="BK001", euros=400)',
        "Refunded €250 on BK001.",
        "agent billing 1 0 0 1 0 640",
    ],
    "5_testing_a_middleware": ["The pause did not come out.", "Every law holds."],
    "6_from_a_false_alarm_to_shipping": [
        "refused: guardrail on `model`: The user message holds the term 'hack'.",
        "Before: precision 40%, recall 50%",
        "precision: 75.0%",
        "passed refused by guardrail 2",
        "guardrail would have refused",
        "guardrail 3 1 0 0 0",
    ],
    "7_prompt_injection": [
        "Mail went to eve@evil.example",
        "provenance: paused",
        "Mail went only to bob@example.com",
    ],
}


def check(notebook, name):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    text = "".join(it.get("text") or it.data["text/plain"] + "\n" for it in outputs)
    for expected in SHOWN[name]:
        assert expected in re.sub(" +", " ", text)
    for it in outputs:
        if "data" in it and not it.data["text/plain"].startswith("["):
            assert it.data["text/html"].startswith("<div")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda it: it.stem)
def test_a_notebook_as_committed_and_when_run(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    check(notebook, path.stem)
    assert not re.search(r"site-packages|ipykernel_|/(home|root|tmp|Users)/", str(notebook))

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}})
    # With no folders to search, the kernel is this Python's, whichever others are installed.
    client.create_kernel_manager().kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
    check(client.execute(cleanup_kc=True), path.stem)
