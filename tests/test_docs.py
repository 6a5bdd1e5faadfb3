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
EXTRAS = {"fastapi", "google", "langchain", "langchain_core", "opentelemetry", "transformers"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    text = page.read_text()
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
