import base64
import random
import re
import runpy
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from middlewares.pii import Span, find_pii
from tests.middlewares.pii_samples import HARMLESS, PERSONAL, TEXTS, unmarked
from tests.middlewares.pii_structured import CODE, LOOK_ALIKES, SAMPLES


def found(text, **options):
    return [(span.kind, text[span.start : span.end]) for span in find_pii(text, **options)]


@pytest.mark.parametrize(
    ("kind", "sample"), [(kind, sample) for kind in PERSONAL for sample in PERSONAL[kind]]
)
def test_finds_exactly_the_marked_values(kind, sample):
    assert found(unmarked(sample)) == [(kind, value) for value in re.findall("«([^»]*)»", sample)]


@pytest.mark.parametrize("sample", SAMPLES, ids=ascii)
def test_finds_exactly_the_marked_values_in_structured_text(sample):
    assert [value for _, value in found(unmarked(sample))] == re.findall("«([^»]*)»", sample)


@pytest.mark.parametrize("text", [*HARMLESS, *CODE, *LOOK_ALIKES])
def test_leaves_look_alikes(text):
    assert found(text) == []


FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


@pytest.mark.parametrize(
    "retype",
    [str.upper, lambda text: text.translate(FULL_WIDTH), lambda text: text.replace(" ", "\xa0")],
)
def test_how_it_is_typed_makes_no_difference(retype):
    for text in TEXTS:
        assert find_pii(retype(text)) == find_pii(text), text


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TEXTS) | st.text()).map("".join))
def test_spans_are_in_order_apart_and_inside_the_text(text):
    spans = find_pii(text)
    edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(text)]
    assert edges == sorted(edges)
    assert all(span.start < span.end for span in spans)


def test_encoded_bytes_are_left_alone():
    noise = random.Random(0).randbytes(300_000)
    for encode in (
        base64.b64encode,
        base64.urlsafe_b64encode,
        base64.encodebytes,
        base64.b16encode,
    ):
        assert found(encode(noise).decode()) == []


def test_kinds_narrow_the_search():
    assert found("a@b.io 10.0.0.1", kinds=["IP"]) == [("ip", "10.0.0.1")]


def test_own_patterns_and_detectors_join_the_built_in_kinds():
    def names(text):
        return [SimpleNamespace(start=0, end=3, kind="name")]

    assert found("Ann, BK001, a@b.io", patterns={"booking": r"BK\d+|"}, detectors=[names]) == [
        ("name", "Ann"),
        ("booking", "BK001"),
        ("email", "a@b.io"),
    ]


def test_overlapping_spans_are_joined():
    assert found("to a@b.io now", patterns={"tail": "io now"}) == [("email", "a@b.io now")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": ["name"]}, "Unknown kinds.*choose from email"),
        ({"kinds": "email"}, r"kinds=\['email'\]"),
        ({"kinds": []}, "nothing to look for"),
        ({"patterns": ["x"]}, "must map a kind"),
        ({"patterns": {"x": "("}}, "'x' is no regular expression"),
        ({"patterns": {"": "x"}}, "must be a name"),
        ({"detectors": len}, "list of functions"),
        ({"detectors": ["x"]}, "must be a function"),
        ({"detectors": [lambda text: [(0, 1)]]}, "gave a tuple"),
        ({"detectors": [lambda text: [Span(0, 9, "x")]]}, "outside a text of 2"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find_pii("hi", **options)


def test_bytes_are_refused():
    with pytest.raises(TypeError, match="decode"):
        find_pii(b"a@b.io")


def test_accuracy_on_public_data(shared):
    scorer = runpy.run_path(str(shared / "pii" / "score.py"))

    def score(name):
        return scorer["score"](find_pii, scorer["load"](shared / "pii" / f"{name}.jsonl"))

    assert score("presidio")["f1"] == 1
    assert score("pii-anon")["f1"] >= 0.985
    assert score("negatives")["false_alarms"] == 0
