"""Keeps out of a trace whatever a layer took out of a value.

A trace cannot know which layers are redactors, so it takes every layer for one: text that any
of them removed is hidden wherever it occurs, in any letter case, accents or spacing.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from pipeline.tracing.rows import PLACEHOLDER, Row, pieces, shared_start, tokens

HIDDEN = "‹hidden›"
_SEPARATORS = "-_.,:;/\\()[]{}<>\"'"
_SHORT = 6  # Characters. A shorter secret is hidden only where it stands as a word.
_LONG = 200  # Characters. A longer cut is taken for trimming, and its plain words for harmless.
_IDENTIFIER = re.compile(r".@.|\d{4}|^\d{3}\b")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_COMMON = frozenset(
    re.findall(
        r"\w+",
        "a about all am and any are as at be been but by can could d did does for from had has "
        "have hello here hi how i if in is it its ll m me my no not of ok on or our please re s "
        "sorry t thanks that the their them then there they this to us ve was we were what when "
        "where which who why with would yes you your",
    )
)


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", chr(code)).casefold()
        kept = (it for it in plain if it not in _SEPARATORS)
        self[code] = "".join(it for it in kept if unicodedata.category(it)[0] not in "CMZ")
        return self[code]


_FOLDING = _Folding()


def _fold(text: str) -> str:
    return text.translate(_FOLDING)


class Removals:
    """Gathers what the layers of one run removed."""

    def __init__(self) -> None:
        self._removed: set[str] = set()
        self._placeholders: set[str] = set()
        self._harmless: set[str] = set()

    def texts(self) -> set[str]:
        """All that must be hidden. A placeholder that a layer put in is no secret, nor is the
        kind that it names, though it is taken out again or kept in private state, nor is a little
        punctuation."""
        kinds = {it.lstrip("[<{⟦").rpartition("_")[0] for it in self._placeholders}
        marks = {it for it in self._removed if len(it) < _SHORT and not any(map(str.isalnum, it))}
        return self._removed - self._placeholders - kinds - marks

    def edited(self, before: str, after: str) -> None:
        """A text became another."""
        fewer = Counter(map(_fold, tokens(before))) - Counter(map(_fold, tokens(after)))
        for old, new in pieces(before, after):
            if _fold(old) == _fold(new):
                continue
            self._placeholders.update(PLACEHOLDER.findall(new))
            if placeholders := PLACEHOLDER.findall(old):  # Unmasking: the secret is what came in.
                self._removed.update(placeholders, PLACEHOLDER.split(new), _words(new))
            if len(old) > _LONG + 2 * len(new):
                words = filter(_stands_out, _words(old))
            else:
                words = filter(None, _words(old))
                self._removed.update(_core(old, new))
            self._removed.update(PLACEHOLDER.split(old), (it for it in words if _fold(it) in fewer))

    def dropped(self, rows: list[Row], remaining: list[Row]) -> None:
        """Whole rows were left out of a value, or a value was withheld."""
        texts = {row.text for row in rows if row.content} - {row.text for row in remaining}
        if texts:
            kept = {_fold(it) for row in remaining for it in tokens(row.text)}
            words = (word for text in texts for word in _words(text) if _stands_out(word))
            self._removed.update(texts, (word for word in words if _fold(word) not in kept))

    def unchecked(self, rows: list[Row]) -> None:
        """A payload never reached some layers, so hide what looks like an address or a number."""
        words = (word for row in rows if row.content for word in _words(row.text))
        self._removed.update(
            it for it in words if _IDENTIFIER.search(it) and not _DATE.fullmatch(it)
        )

    def harmless(self, rows: list[Row]) -> None:
        """These rows are a summary of old turns, which is no secret for being in private state."""
        self._harmless.update(row.text for row in rows)

    def private(self, value: object) -> None:
        """A value was in `private:` state."""
        if isinstance(value, str) and len(value) >= _SHORT:
            if not any(value in text for text in self._harmless):
                self._removed.add(value)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self.private(item)


def _words(text: str) -> Iterator[str]:
    return (it for it in tokens(text) if it[0].isalnum() and it.lower() not in _COMMON)


def _stands_out(word: str) -> bool:
    return len(word) > 2 and not (word.isalpha() and word.islower())


def _core(old: str, new: str) -> list[str]:
    """What went from inside a word, as the digits do when ID12345 becomes ID[NUMBER]."""
    start = shared_start(old, new)
    core = old[start : len(old) - shared_start(old[start:][::-1], new[start:][::-1])]
    return [core] if len(core) > 2 and not PLACEHOLDER.search(old) else []


class Hider:
    """A function that puts a marker in place of each of these secrets."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = {_fold(secret) for secret in secrets} - {""}
        self._lengths: dict[str, set[int]] = {}  # Of the secrets with each opening.
        for secret in self._secrets:
            self._lengths.setdefault(secret[:_SHORT], set()).add(len(secret))
        self._widths = set(map(len, self._lengths))
        self._done: dict[str, str] = {}

    def __call__(self, text: str) -> str:
        if text not in self._done:
            shown, at = list[str](), 0
            for start, end in sorted(self._spans(text)):
                if not shown or text[at:start].strip():
                    shown += [text[at:start], HIDDEN]
                at = max(at, end)
            self._done[text] = "".join([*shown, text[at:]])
        return self._done[text]

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        if matches := self._matches(_fold(text)):
            places = [index for index, it in enumerate(text) for _ in _FOLDING[ord(it)]]
            for first, last in matches:
                start, end = places[first], places[last - 1] + 1
                if last - first >= _SHORT or not (_joined(text, start) or _joined(text, end)):
                    yield start, end

    def _matches(self, text: str) -> list[tuple[int, int]]:
        return [
            (at, at + length)
            for width in self._widths
            for at in range(len(text) - width + 1)
            for length in self._lengths.get(text[at : at + width], ())
            if at + length <= len(text) and text[at : at + length] in self._secrets
        ]


def _joined(text: str, at: int) -> bool:
    """Whether this place is inside a word or a number."""
    pair = text[at - 1 : at + 1] if at else ""
    return len(pair) == 2 and (pair.isdigit() or (pair.isalpha() and len(tokens(pair)) == 1))
