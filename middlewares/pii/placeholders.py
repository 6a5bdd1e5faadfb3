"""Placeholders: how a session numbers them, and how they turn back into values."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from middlewares.pii.finder import Hit, Span, replaced
from middlewares.pii.structure import JsonCursor
from pipeline import Context

LOG = "private:mask"
"""The state key of a session's values: a list of batches, each a list of `[KIND, value]`.

It only grows and a value's first entry counts, so branches that add to it at the same time agree,
with no lock.
"""

_PLACEHOLDER = re.compile(r"\[([^\Wa-z]+)_\d+\]")
_UNFINISHED = re.compile(r"(?:\\{0,2}\[[\w\\ -]*|\\{1,2}|[A-Z][A-Z0-9_\\]*)\Z")
# Scripts from Thai on are mostly written without spaces, so there each character is a word.
_WORD = re.compile(r"[^\W_\u0e00-\U0010ffff]+|.", re.DOTALL)
_INSIDE_A_WORD = re.compile(r"(?<=[^\W_\u0e00-\U0010ffff])[^\W_\u0e00-\U0010ffff]")


def prefix_of(kind: str) -> str:
    """A kind as placeholders spell it."""
    return re.sub(r"\W", "_", kind.upper()) or "VALUE"


class Mentions:
    """A search for values that are known, which a detector may miss in a new sentence."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}
        self._lengths: dict[str, frozenset[int]] = {}  # Of the values that open with each word.

    def add(self, value: str, kind: str) -> None:
        """Look for this value too."""
        if value not in self.kinds and (word := _WORD.match(value)):
            self.kinds[value] = kind
            self._lengths[word[0]] = self._lengths.get(word[0], frozenset()) | {len(value)}

    def __call__(self, text: str, start: int) -> Iterator[Span]:
        for word in _WORD.findall(text, start) if self.kinds else ():
            for length in self._lengths.get(word, ()):
                end = start + length
                kind = self.kinds.get(text[start:end]) if end <= len(text) else None
                if kind and not _INSIDE_A_WORD.match(text, end):
                    yield Span(start, end, kind)
            start += len(word)


class Vault:
    """A session's log, indexed. It takes in only the batches that are new to it."""

    def __init__(self, log: Sequence[Any] = ()) -> None:
        self.placeholders: dict[str, str] = {}
        self.values: dict[str, str] = {}
        self.counts = Counter[str]()
        self.mentions = Mentions()
        self._batches: list[Any] = []
        self.catch_up(log)

    def leads_to(self, log: Sequence[Any]) -> bool:
        """Whether the log starts with all that this holds."""
        return self._batches == list(log[: len(self._batches)])

    def catch_up(self, log: Sequence[Any]) -> None:
        """Number the values that the log has gained."""
        for batch in log[len(self._batches) :]:
            self._batches.append(batch)
            for kind, value in batch:
                if value not in self.placeholders:
                    self.counts[kind] += 1
                    self.placeholders[value] = placeholder = f"[{kind}_{self.counts[kind]}]"
                    self.values[placeholder] = value
                    self.mentions.add(value, kind)


def typed_placeholders(text: str, kinds: Collection[str]) -> Iterator[Span]:
    """Text that only looks like a placeholder. Masked like any value, it comes back as typed."""
    for match in _PLACEHOLDER.finditer(text):
        if match[1] in kinds:
            yield Span(*match.span(), match[1])


@lru_cache(maxsize=64)
def spellings(kinds: frozenset[str]) -> re.Pattern[str]:
    """The ways in which models write placeholders: `[EMAIL 1]`, `\\[EMAIL\\_1\\]`, `EMAIL_1`."""
    escape = r"\\{0,2}"
    loose = "|".join(re.escape(kind).replace("_", rf"(?:{escape}_|[ -])") for kind in kinds)
    exact = "|".join(re.escape(kind).replace("_", f"{escape}_") for kind in kinds)
    return re.compile(
        rf"{escape}\[ ?(?i:({loose}))(?:{escape}_|[ -])?([0-9]+) ?{escape}\]"
        rf"|(?:(?<![A-Za-z0-9])(?<![A-Za-z0-9]_)|(?<=\\[nrt]))({exact}){escape}_([0-9]+)"
        r"(?!_?[A-Za-z0-9])"
    )


class Restorer:
    """Puts values back for the placeholders that a request held, so guessing one gains nothing.

    `used` also has any other spellings that the request held, which are nobody's placeholders.
    """

    def __init__(self, vault: Vault, used: Sequence[Collection[str]], *, in_json: bool) -> None:
        self._values, self._used, self._in_json = vault.values, used, in_json
        self._spellings = spellings(frozenset(vault.counts))
        self._longest = 2 * max(map(len, vault.counts)) + 24
        self._cursor, self._sent, self._held = JsonCursor(inside=in_json), "", ""

    def find(self, text: str, field: str = "") -> list[Hit]:
        """The placeholders in a text. Each hit's `kind` is its placeholder, properly spelt."""
        found = self._hits(text, 0, len(text), JsonCursor(inside=self._in_json and not field))
        alone = field and found and found[0][:2] == (0, len(text))
        if alone and found[0].kind.startswith("[EMAIL_") and "%40" in found[0].value:
            return [found[0]._replace(value=unquote(found[0].value))]  # It came from a URL.
        return found

    def feed(self, chunk: str) -> str:
        """Restore a stream. A tail that may be half a placeholder is held back."""
        text, start = self._sent + self._held + chunk, len(self._sent)
        tail = _UNFINISHED.search(text, max(start, len(text) - self._longest))
        cut = tail.start() if tail else len(text)
        for match in self._spellings.finditer(text, start):
            cut = match.start() if match.start() < cut < match.end() else cut
        found = self._hits(text, start, cut, self._cursor)
        self._sent, self._held = text[:cut][-2:], text[cut:]
        return replaced(text[:cut], found, value_of)[start:]

    def _hits(self, text: str, at: int, end: int, cursor: JsonCursor) -> list[Hit]:
        found = []
        for match in self._spellings.finditer(text, at):
            kind, number = filter(None, match.groups())
            kind = prefix_of(kind.replace("\\", ""))
            placeholder = f"[{kind}_{number}]"
            typed = match[0] != placeholder and self._was_sent(match[0])
            if match.end() <= end and self._was_sent(placeholder) and not typed:
                cursor.advance(text[at : match.start()])
                value, at = self._values[placeholder], match.end()
                if cursor.in_string:
                    value = json.dumps(value, ensure_ascii=False)[1:-1]
                found.append(Hit(*match.span(), placeholder, value))
        cursor.advance(text[at:end])
        return found

    def _was_sent(self, spelling: str) -> bool:
        return any(spelling in used for used in self._used)


def value_of(hit: Hit) -> str:
    """The stand-in that restores."""
    return hit.value


def unmasked(ctx: Context, answer: str) -> str:
    """A JSON answer as it will be once it has left any `mask` that is round this layer."""
    log = ctx.state.get(LOG)
    if not log or not re.search(r"[A-Z]\\*[_ -]\d", answer):
        return answer
    vault = Vault(log)
    return replaced(answer, Restorer(vault, [vault.values], in_json=True).find(answer), value_of)
