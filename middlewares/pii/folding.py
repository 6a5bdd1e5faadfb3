"""Text as the built-in rules read it, and the way back to offsets in the text as typed."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache

import attrs

_NOT_ASCII = re.compile(r"[^\x00-\x7f][^\x00-\x7f]*")
_ESCAPED_BREAK = re.compile(r"\\[nrt]")  # In JSON, that letter is no part of the next word.


@attrs.frozen
class Folded:
    """Lower-case text with plain digits, spaces and dashes, and no accents or invisible marks."""

    text: str
    dropped: Sequence[int] = ()  # typed offsets of the characters left out
    gaps: Sequence[int] = ()  # where each of them would stand in `text`

    def typed(self, index: int) -> int:
        """The typed offset of `text[index]`."""
        return index + bisect_right(self.gaps, index)

    def index(self, typed: int) -> int:
        """Where a typed offset falls in `text`."""
        return typed - bisect_left(self.dropped, typed)


def fold(text: str) -> Folded:
    """Fold with no look ahead, so that the start of a text folds the same whatever follows."""
    plain = text if text.isascii() else _NOT_ASCII.sub(_plain_run, text)
    folded = _ESCAPED_BREAK.sub(r"\\\n", plain.lower())
    if len(folded) == len(text):
        return Folded(folded)
    dropped = [
        offset
        for run in _NOT_ASCII.finditer(text)
        for offset, char in enumerate(run[0], run.start())
        if not _plain(char)
    ]
    return Folded(folded, dropped, [offset - count for count, offset in enumerate(dropped)])


def _plain_run(run: re.Match[str]) -> str:
    return "".join(map(_plain, run[0]))


@lru_cache(maxsize=16_384)
def _plain(char: str) -> str:
    """One plain character for `char`, or none."""
    category = unicodedata.category(char)
    if category in ("Cf", "Mn", "Mc", "Me"):
        return ""
    if category == "Nd":
        return str(unicodedata.digit(char))
    if category == "Pd" or char == "\N{MINUS SIGN}":
        return "-"
    if char == "\N{RIGHT SINGLE QUOTATION MARK}":
        return "'"
    if category == "No":  # a footnote mark is not one more digit
        return char
    parts = unicodedata.normalize("NFKD", char)
    return parts[0].lower() if all(map(unicodedata.combining, parts[1:])) else char
