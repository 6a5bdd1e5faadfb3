"""Compares text however it is typed: loosely to refuse something, and more strictly to allow it."""

import unicodedata
from collections.abc import Iterable

_ACCENTS = (
    range(0x0300, 0x0370),  # Latin, Greek and Cyrillic
    range(0x0591, 0x05C8),  # Hebrew
    range(0x064B, 0x0660),  # Arabic
    range(0x1AB0, 0x1B00),
    range(0x1DC0, 0x1E00),
    range(0x20D0, 0x2100),
    range(0xFE20, 0xFE30),
)
_UNSEEN = ("VARIATION SELECTOR", "FILLER", "TATWEEL")
# These scripts put no spaces between words, so a term may start or end at any character.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_VARIANTS = {"ı": "i", "ø": "o", "ł": "l", "đ": "d", "’": " ' ", "‘": " ' ", "ʼ": " ' "}


def _spelling(char: str) -> str:
    """What one decomposed, case-folded character adds to a text of space-separated tokens."""
    category, name = unicodedata.category(char), unicodedata.name(char, "")
    if char in _VARIANTS:
        return _VARIANTS[char]
    if char.isspace() or category in ("Pd", "Pc"):
        return " "
    if category in ("Cf", "Cc", "Cs") or any(word in name for word in _UNSEEN):
        return ""
    if category[0] == "M" and any(ord(char) in block for block in _ACCENTS):
        return ""
    if name.startswith("HANGUL CHOSEONG"):  # Starts a syllable. Particles join a Korean word.
        return f" {char}"
    return char if category[0] in "LMN" and not name.startswith(_UNSPACED) else f" {char} "


class _Spellings(dict[int, str]):
    """A table for `str.translate`. Going character by character keeps the time linear."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", char).casefold())
        spelling = "".join(map(_spelling, plain))
        category = unicodedata.category(char)
        if category == "No" or (category == "So" and len(plain) > 1):  # As in word² and word™.
            spelling = f" {spelling} "
        if len(self) >= 2**16:  # Unicode has room for a million characters.
            self.clear()
        self[code] = spelling
        return spelling


_SPELLINGS = _Spellings()


def folded(name: str) -> str:
    """For allowing: a name without regard to case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def tokens(text: str) -> str:
    """For refusing: the bare words and symbols of a text, with a space on each side of each."""
    return f" {' '.join(text.translate(_SPELLINGS).split())} "


class Terms:
    """Words and phrases, all searched for in one pass."""

    def __init__(self, terms: Iterable[str]) -> None:
        from ahocorasick_rs import AhoCorasick

        if isinstance(terms, str):
            raise TypeError(f"Terms go in a list, such as [{terms!r}].")
        self._terms = tuple(terms)
        for term in self._terms:
            if not isinstance(term, str):
                raise TypeError(f"A term is a str, not a {type(term).__name__}.")
            if tokens(term).isspace():
                raise ValueError(f"The term {term!r} has no word or symbol in it. Remove it.")
        self._search = AhoCorasick(map(tokens, self._terms)).find_matches_as_indexes

    def __len__(self) -> int:
        return len(self._terms)

    def find(self, texts: Iterable[str]) -> str | None:
        """A term that one of the texts holds, if there is any."""
        for text in texts:
            if matches := self._search(tokens(text)):
                return self._terms[matches[0][0]]
        return None
