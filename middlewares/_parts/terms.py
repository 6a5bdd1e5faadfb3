"""Compares text however it is typed: loosely to refuse something, and more strictly to allow it."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from middlewares.pii.reading import meaning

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
_STROKED = {"ı": "i", "ø": "o", "ł": "l", "đ": "d"}
# Emphasis and escapes may stand between the words of a phrase.
_MARKS = frozenset("*`~\\")
_MOST_MARKS = 16


def _spelling(char: str, accents: bool) -> str:
    """What one decomposed, case-folded character adds to a text of space-separated tokens."""
    category, name = unicodedata.category(char), unicodedata.name(char, "")
    if char in "’‘ʼ":
        return " ' "
    if char in _STROKED:
        return char if accents else _STROKED[char]
    if char.isspace() or category in ("Pd", "Pc"):
        return " "
    if category in ("Cf", "Cc", "Cs") or any(word in name for word in _UNSEEN):
        return ""
    if category[0] == "M" and any(ord(char) in block for block in _ACCENTS):
        return char if accents else ""
    if name.startswith("HANGUL CHOSEONG"):  # Starts a syllable. Particles join a Korean word.
        return f" {char}"
    return char if category[0] in "LMN" and not name.startswith(_UNSPACED) else f" {char} "


class _Spellings(dict[int, str]):
    """A table for `str.translate`. Going character by character keeps the time linear."""

    def __init__(self, *, accents: bool) -> None:
        self._accents = accents

    def __missing__(self, code: int) -> str:
        char = chr(code)
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", char).casefold())
        spelling = "".join(_spelling(part, self._accents) for part in plain)
        category = unicodedata.category(char)
        if category == "No" or (category == "So" and len(plain) > 1):  # As in word² and word™.
            spelling = f" {spelling} "
        if len(self) >= 2**16:  # Unicode has room for a million characters.
            self.clear()
        self[code] = spelling
        return spelling


_SPELLINGS, _ACCENTED = _Spellings(accents=False), _Spellings(accents=True)


def folded(name: str) -> str:
    """For allowing: a name without regard to case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def tokens(text: str) -> list[str]:
    """For refusing: the bare words and symbols of a text."""
    return text.translate(_SPELLINGS).split()


def _with_accents(text: str) -> list[str]:
    """The same tokens, one for one, with their accents."""
    return [
        word for word in text.translate(_ACCENTED).split() if word.translate(_SPELLINGS).strip()
    ]


class _Phrases:
    """A tree of tokens, in which any number of phrases is looked for in one pass."""

    def __init__(
        self, phrases: Iterable[str], spell: Callable[[str], list[str]], what: str
    ) -> None:
        if isinstance(phrases, str):
            raise TypeError(f"{what.capitalize()}s go in a list, such as [{phrases!r}].")
        self.phrases, self._tree = tuple(phrases), dict[str, Any]()
        for phrase in self.phrases:
            if not isinstance(phrase, str):
                raise TypeError(f"Each {what} is a str, not a {type(phrase).__name__}.")
            if not (words := spell(phrase)):
                raise ValueError(f"The {what} {phrase!r} has no word or symbol in it. Remove it.")
            node = self._tree
            for word in words:
                node = node.setdefault(word, {})
            node.setdefault("", []).append(phrase)

    def matches(self, words: list[str]) -> Iterator[tuple[int, int, str]]:
        if self._tree.keys().isdisjoint(words):
            return
        for start, first in enumerate(words):
            if first in self._tree:
                yield from self._from(self._tree[first], words, start, start + 1)

    def _from(
        self, node: dict[str, Any], words: list[str], start: int, end: int
    ) -> Iterator[tuple[int, int, str]]:
        for phrase in node.get("", ()):
            yield start, end, phrase
        tried = set()
        for at in range(end, min(len(words), end + _MOST_MARKS)):
            if words[at] in node and words[at] not in tried:
                tried.add(words[at])
                yield from self._from(node[words[at]], words, start, at + 1)
            if words[at] not in _MARKS:
                break


class Terms:
    """Words and phrases to refuse, except where they stand inside a phrase that is allowed."""

    def __init__(
        self, terms: Iterable[str], allow: Iterable[str] = (), *, keep_accents: bool = False
    ) -> None:
        self._keep_accents = keep_accents
        self._terms = _Phrases(terms, self._spell, "term")
        self._allowed = _Phrases(allow, self._spell, "allowed phrase")

    def __len__(self) -> int:
        return len(self._terms.phrases)

    def find(self, texts: Iterable[str]) -> str | None:
        """A term that one of the texts holds, as it is typed or in what it means."""
        for text in texts:
            for form in dict.fromkeys([text, meaning(text)]):
                if (term := self._find(form)) is not None:
                    return term
        return None

    def _spell(self, text: str) -> list[str]:
        return _with_accents(text) if self._keep_accents else tokens(text)

    def _find(self, text: str) -> str | None:
        words = self._spell(text)
        excuses: dict[int, list[tuple[int, str]]] = {}
        for start, end, phrase in self._allowed.matches(words):
            for at in range(start, end):
                excuses.setdefault(at, []).append((end, phrase))
        exact = _with_accents(text) if excuses else []
        for start, end, term in self._terms.matches(words):
            # Allowing "cono" must not allow "coño", if that is the term and just what was typed.
            typed = set(exact[start:end]).intersection(_with_accents(term)) - _MARKS
            covering = (phrase for stop, phrase in excuses.get(start, ()) if end <= stop)
            if not any(typed <= set(_with_accents(phrase)) for phrase in covering):
                return term
        return None
