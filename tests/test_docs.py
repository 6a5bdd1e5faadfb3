"""Every Python block in the README and the docs runs."""

import ast
import asyncio
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in p.read_text()
]
EXTRAS = {
    "agents",
    "pydantic_ai",
    "mcp",
    "pandas",
    "fastapi",
    "google",
    "langchain",
    "langchain_core",
    "opentelemetry",
    "transformers",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    run_examples(page, page.read_text(), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_a_link_leads_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]


def run_examples(page, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    with asyncio.Runner() as loop:
        for block in BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            try:
                if inspect.iscoroutine(started := eval(code, vars(module))):
                    loop.run(started)
            except ImportError as error:
                missing = (error.name or "").partition(".")[0]
                if missing not in EXTRAS and "hookstack[" not in str(error):
                    raise
                pytest.skip(str(error))
