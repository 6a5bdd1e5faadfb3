import random
import re

import pytest

from middlewares.pii.finder import KINDS, Span, StreamSearch, finder, replaced
from middlewares.pii.rewriting import label
from tests.middlewares import pii_samples, pii_structured

TEXTS = [
    *pii_samples.TEXTS,
    *map(pii_samples.unmarked, pii_structured.SAMPLES),
    *pii_structured.CODE,
]
BUILT_IN = finder(KINDS, None, ())
GLUE = [
    "",
    "",
    " ",
    " ",
    "  ",
    "\n",
    "\u200b" * 90,
    "x" * 70,
    *'-.,:@+()/1a&#\t\\"*|[=\r\x1b',
    " " * 23,
    " call ",
    " usd",
]


def streamed(chunks, find=BUILT_IN, hold=0):
    stream = StreamSearch(find, hold)
    sent = [replaced(*stream.feed(chunk), label) for chunk in chunks]
    # As in a run, the rest goes out with the result. If what was sent is wrong, this is too.
    return [*sent, whole("".join(chunks), find)[len("".join(sent)) :]]


def whole(text, find=BUILT_IN):
    return replaced(text, find(text), label)


def jumble(rng):
    """Samples and bits of samples, run together so that their edges interfere."""
    pieces = []
    for text in rng.choices(TEXTS, k=rng.randint(1, 5)):
        start, end = sorted(rng.choices(range(len(text) + 1), k=2))
        pieces += rng.choice([text, text[start:end], text[start:], text[:end]]), rng.choice(GLUE)
    return "".join(pieces)


def split(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // rng.choice([1, 3, 20])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("text", TEXTS)
def test_one_character_at_a_time_gives_the_unstreamed_text(text):
    assert "".join(streamed(text)) == whole(text)


def test_redacting_again_changes_nothing():
    for text in map(whole, TEXTS):
        assert whole(text) == text


def test_any_split_of_any_text_gives_the_unstreamed_text():
    rng = random.Random(0)
    for _ in range(500):
        text = jumble(rng)
        assert "".join(streamed(split(text, rng))) == whole(text), text


def test_own_patterns_and_detectors_stream_within_their_hold():
    def titled(text):
        return [
            Span(*match.span(1), "name") for match in re.finditer(r"Dr (\w{1,5} \w{1,5})", text)
        ]

    find, rng = finder(KINDS, {"code": r"\d{3} ?[a-z]\b"}, [titled]), random.Random(0)
    for _ in range(100):
        text = f"{jumble(rng)} Dr Ann Lee {jumble(rng)}"
        assert "".join(streamed(split(text, rng), find, hold=15)) == whole(text, find), text


def test_clean_prose_lags_by_a_word():
    assert streamed(["The", " quick", " brown", " fox."]) == [
        "",
        "The ",
        "quick ",
        "brown ",
        "fox.",
    ]


def test_text_without_spaces_flows():
    assert streamed(["今日は", "晴れです"]) == ["今日は", "晴れです", ""]
    assert len(streamed(["x" * 100] * 10)[-1]) == 64


def test_a_long_undecided_tail_is_searched_a_bounded_number_of_times_over():
    searched = []
    find = finder(KINDS, None, [lambda text: searched.append(len(text)) or []])
    assert "".join(streamed(["1 2 "] * 10_000, find)) == "1 2 " * 10_000
    assert sum(searched) < 10 * 40_000
