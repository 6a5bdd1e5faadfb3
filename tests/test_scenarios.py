"""Every fault that users have met in other frameworks has a test here, marked with its number."""

import re
from pathlib import Path

SCENARIOS = set(range(1, 29))


def test_every_scenario_has_a_marked_test():
    sources = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert set(map(int, re.findall(r"mark\.scenario\((\d+)\)", sources))) == SCENARIOS


def test_the_list_of_scenarios_has_not_grown(shared):
    rows = re.findall(r"^\| (\d+) \|", (shared / "scenarios.md").read_text(), re.MULTILINE)
    assert set(map(int, rows)) == SCENARIOS
