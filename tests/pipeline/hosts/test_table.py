"""Each cell of the table in docs/hosts.md is tried."""

import subprocess
import sys

import pytest

from tests.pipeline.hosts import table


@pytest.mark.parametrize("row", table.ROWS)
async def test_each_cell_is_true(host, row):
    _, experiment = table.ROWS[row]
    assert await experiment(host) == table.can(host, row)


def test_the_docs_show_the_table():
    for _, framework in table.DRIVERS.values():
        pytest.importorskip(framework)
    assert table.markdown() in table.PAGE.read_text(), "Run python -m tests.pipeline.hosts.table"


@pytest.mark.parametrize(
    ("extra", "module"),
    [
        ("adk", "google.adk"),
        ("langchain", "langchain"),
        ("pydantic-ai", "pydantic_ai"),
        ("openai-agents", "agents"),
    ],
)
def test_a_missing_extra_is_named(extra, module):
    host = extra.replace("-", "_")
    code = f"import sys; sys.modules[{module!r}] = None; import pipeline.hosts.{host}"
    root = table.PAGE.parents[1]
    ended = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert f"hookstack[{extra}]" in ended.stderr.splitlines()[-1]
