"""Every program in the docs of 0.1.0 runs, after the changelog's steps at most."""

import subprocess

import pytest

import pipeline
from tests.helpers import OneUser
from tests.test_docs import ROOT, run_examples

RELEASE = "f317521"
# These rely on the user that callers with no id shared. The step is to pass `user_id="default"`.
SHARE_A_USER = {"docs/context.md", "docs/resilience.md"}
STEPS = {
    # It showed a warning. The order is now refused, unless it is waived.
    "docs/catalogue.md": [
        ("office_hours])", "office_hours], waive=['cache-outside-office_hours'])"),
        ('assert "List office_hours before cache" in str(caught[0].message)', ""),
    ]
}


def git(*args):
    done = subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else ""


LISTED = git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split()


@pytest.mark.parametrize("page", [name for name in LISTED if name.endswith(".md")])
def test_the_examples_still_run(page, tmp_path, monkeypatch):
    text = git("show", f"{RELEASE}:{page}")
    for old, new in STEPS.get(page, ()):
        assert old in text
        text = text.replace(old, new)
    if page in SHARE_A_USER:
        monkeypatch.setattr(pipeline, "Runner", OneUser)
    run_examples(page, text, tmp_path, monkeypatch)
