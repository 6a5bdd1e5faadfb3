"""A released name keeps working, so any change to one must show up in review.

After adding one, rewrite the snapshot: python -m tests.test_public_api
"""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import attrs
import pytest

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = [
    "pipeline",
    "pipeline.callbacks",
    "pipeline.codec",
    "pipeline.explore",
    "pipeline.hosts.adk",
    "pipeline.hosts.genai",
    "pipeline.hosts.langchain",
    "pipeline.models",
    "pipeline.stores",
    "pipeline.testing",
    "middlewares",
    "middlewares.demo",
]
OPAQUE = {"MemoryStore", "SQLStore"}  # Users make these, and only the runner calls their methods.


def ours(value):
    is_defined = inspect.isclass(value) or inspect.isfunction(value)
    return is_defined and value.__module__.startswith(("pipeline", "middlewares"))


def call(fn):
    """The signature, less what differs between Python versions."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | None):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [
        it
        for it in inspect.signature(fn).parameters.values()
        if it.name not in ("self", "cls", "_cls")
    ]
    return str(inspect.Signature(map(plain, parameters))).replace("Ellipsis", "...")


def members(cls):
    if cls.__name__ in OPAQUE:
        return []
    found = {k: v for base in reversed(cls.__mro__) if ours(base) for k, v in vars(base).items()}
    found |= dict.fromkeys(attrs.fields_dict(cls) if attrs.has(cls) else ())
    return sorted((name, getattr(cls, name, None)) for name in found if not name.startswith("_"))


def entries(module):
    """Each line of the snapshot, with the value that it is about."""
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}:{name}", getattr(module, name)
        built = vars(value).get("__new__", value.__init__) if inspect.isclass(value) else value
        built = getattr(built, "__func__", built)
        yield path + (call(built) if ours(value) and ours_or_generated(built) else ""), value
        for key, member in members(value) if ours(value) and inspect.isclass(value) else ():
            is_async = " async" if inspect.iscoroutinefunction(member) else ""
            yield f"{path}.{key}{call(member) + is_async if ours(member) else ''}", member


def ours_or_generated(fn):
    return inspect.isfunction(fn) and fn.__module__ not in ("typing", "enum")


@pytest.fixture(params=MODULES)
def module(request):
    return pytest.importorskip(request.param, exc_type=ImportError)


def test_the_surface_matches_its_snapshot(module):
    lines = SNAPSHOT.read_text().splitlines()
    expected = [line for line in lines if line.startswith(f"{module.__name__}:")]
    assert [line for line, _ in entries(module)] == expected


def test_every_function_and_class_has_a_docstring(module):
    documented = [(line, it) for line, it in entries(module) if ours(it) or type(it) is property]
    assert [line for line, it in documented if not inspect.getdoc(it)] == []


def test_importing_loads_nothing_heavy():
    light = "pipeline, pipeline.callbacks, pipeline.models, pipeline.testing, middlewares"
    code = f"import sys, {light}; print(*sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=SNAPSHOT.parents[1], text=True
    )
    heavy = {"google.genai", "openai", "torch", "pydantic", "sqlalchemy", "redis", "hypothesis"}
    assert not heavy & set(output.split())


if __name__ == "__main__":
    lines = [line for name in MODULES for line, _ in entries(import_module(name))]
    SNAPSHOT.write_text("\n".join(lines) + "\n")
