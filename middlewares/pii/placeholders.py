"""Placeholders: how a session numbers them, and how they turn back into values."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from ahocorasick_rs import AhoCorasick, MatchKind

from middlewares.pii.finder import Span

_PLACEHOLDER = re.compile(r"\[(\w+)_\d+\]")
_UNFINISHED = re.compile(r"\[\w*\Z")
_INSIDE_A_WORD = re.compile(r"(?<=[^\W_])(?<![\u0e00-\U0010ffff])[^\W_](?<![\u0e00-\U0010ffff])")


def numbered(log: Iterable[Iterable[list[str]]]) -> dict[str, str]:
    """Each value's placeholder, from a session's log of batches of `[kind, value]`.

    The log only grows and a value's first entry counts, so branches that add to it at the same
    time agree, with no lock.
    """
    placeholders: dict[str, str] = {}
    counts = Counter[str]()
    for batch in log:
        for kind, value in batch:
            if value not in placeholders:
                counts[kind] += 1
                placeholders[value] = f"[{kind}_{counts[kind]}]"
    return placeholders


def prefix_of(kind: str) -> str:
    """A kind as placeholders spell it."""
    return re.sub(r"\W", "_", kind.upper()) or "VALUE"


def typed_placeholders(text: str, names: set[str]) -> Iterator[Span]:
    """Text that only looks like a placeholder. Masked like any value, it comes back as typed."""
    for match in _PLACEHOLDER.finditer(text):
        if match[1].upper() in names:
            yield Span(*match.span(), match[1])


def mentions(values: Iterable[str]) -> Callable[[str], Iterator[Span]]:
    """A search for these very values, which a detector may miss in a new sentence."""
    automaton = AhoCorasick([_encodable(value) for value in values], MatchKind.LeftmostLongest)

    def search(text: str) -> Iterator[Span]:
        for _, start, end in automaton.find_matches_as_indexes(_encodable(text)):
            if not (_INSIDE_A_WORD.match(text, start) or _INSIDE_A_WORD.match(text, end)):
                yield Span(start, end, "")

    return search


def restored(text: str, values: Mapping[str, str]) -> str:
    """`text` with the value of each known placeholder."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[0].upper(), match[0]), text)


def restorer(values: Mapping[str, str]) -> Callable[[str], str]:
    """`restored` for one stream. It holds back a tail that may be half a placeholder."""
    longest, held = max(map(len, values)), ""

    def feed(chunk: str) -> str:
        nonlocal held
        text = held + chunk
        tail = _UNFINISHED.search(text, max(0, len(text) - longest))
        held = tail[0] if tail else ""
        return restored(text.removesuffix(held), values)

    return feed


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
