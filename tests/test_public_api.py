"""Every public name explains itself, and importing them is light."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

MODULES = [
    *(f"pipeline.hosts.{name}" for name in ("adk", "genai", "langchain")),
    *(f"pipeline.{name}" for name in ("callbacks", "codec", "explore", "models")),
    *(f"pipeline.{name}" for name in ("stores", "testing")),
    "pipeline",
    "middlewares",
    "middlewares.demo",
]


@pytest.mark.parametrize("name", MODULES)
def test_every_function_and_class_has_a_docstring(name):
    module = pytest.importorskip(name, exc_type=ImportError)
    values = {name: getattr(module, name) for name in module.__all__}
    defined = {k: v for k, v in values.items() if inspect.isclass(v) or inspect.isfunction(v)}
    assert [name for name, value in defined.items() if not inspect.getdoc(value)] == []


def test_importing_loads_nothing_heavy():
    light = "pipeline, pipeline.callbacks, pipeline.models, pipeline.testing, middlewares"
    code = f"import sys, {light}; print(*sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True
    )
    heavy = {"google.genai", "openai", "torch", "pydantic", "sqlalchemy", "redis", "hypothesis"}
    assert not heavy & set(output.split())
