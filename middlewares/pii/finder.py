"""The built-in rules and the user's own, joined into one search."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import attrs

from middlewares._parts.options import (
    name_of,
)
from middlewares.pii.cues import BEHIND
from middlewares.pii.folding import Folded, fold
from middlewares.pii.numbers import Candidate
from middlewares.pii.rules import candidates, undecided_from

KINDS = ("email", "phone", "card", "iban", "ssn", "ip", "secret")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


@attrs.frozen
class Span:
    """`text[start:end]` is personal data of this `kind`. The value itself is not kept."""

    start: int
    end: int
    kind: str


class SpanLike(Protocol):
    """What a detector reports: a `Span`, or any object with the same three attributes."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def kind(self) -> str: ...


Detector = Callable[[str], Iterable[SpanLike]]
Patterns = Mapping[str, str | re.Pattern[str]]


@attrs.frozen
class Finder:
    """What to look for. Build one with `finder`, which checks the options."""

    kinds: frozenset[str]
    patterns: tuple[tuple[str, re.Pattern[str]], ...]
    detectors: tuple[Detector, ...]

    @property
    def options(self) -> dict[str, object]:
        """What a layer shows of this. A pattern may spell out a secret, so only its kind shows."""
        shown = {
            "kinds": sorted(self.kinds),
            "patterns": [kind for kind, _ in self.patterns],
            "detectors": [name_of(detector) for detector in self.detectors],
        }
        return {name: it for name, it in shown.items() if it and it != sorted(KINDS)}

    def __call__(self, text: str, field: str = "") -> list[Span]:
        """The spans of `text`, in order and apart. Its field's name, such as "fax", is a cue."""
        if not text:
            return []
        if "secret" in self.kinds and field.lower().endswith(("password", "passwd")):
            return [Span(0, len(text), "secret")]
        lead = field and _CAMEL_HUMP.sub(" ", field[-BEHIND:]) + ": "
        folded, shift = fold(lead + text), len(lead)
        wanted = [found for found in candidates(folded.text, 0) if found[2] in self.kinds]
        if not (wanted or self.patterns or self.detectors):
            return []
        built_in = [
            Span(max(0, span.start - shift), span.end - shift, span.kind)
            for span in _as_typed(folded, wanted)
            if span.end > shift
        ]
        return merged([*built_in, *self._custom(text, 0)])

    def settled(self, text: str, start: int, hold: int) -> tuple[list[Span], int, int]:
        """Search text that may go on: the final spans, where they stop, and where context starts.

        `hold` is how far the user's own patterns and detectors read.
        """
        folded = fold(text)
        found = candidates(folded.text, folded.index(start))
        looked_at, custom = _as_typed(folded, found), list(self._custom(text, start))
        cut = min(folded.typed(undecided_from(folded.text, found)), len(text) - hold)
        for span in sorted([*looked_at, *custom], key=lambda span: -span.start):
            if span.start < cut < span.end:
                cut = span.start
        cut = max(cut, start)
        spans = [*(span for span in looked_at if span.kind in self.kinds), *custom]
        context = min(folded.typed(max(0, folded.index(cut) - 2 * BEHIND)), max(0, cut - hold))
        return merged(span for span in spans if span.end <= cut), cut, context

    def _custom(self, text: str, start: int) -> Iterator[Span]:
        for kind, pattern in self.patterns:
            yield from (Span(*m.span(), kind) for m in pattern.finditer(text, start) if m[0])
        for detector in self.detectors:
            for found in detector(text):
                span = _checked(found, detector, len(text))
                if span.end > max(span.start, start):
                    yield attrs.evolve(span, start=max(span.start, start))


def finder(
    kinds: Iterable[str], patterns: Patterns | None, detectors: Iterable[Detector]
) -> Finder:
    """Check the options that `find_pii`, `redact` and `mask` share."""
    if isinstance(kinds, str):
        raise TypeError(f"kinds must be a list of names: write kinds=[{kinds!r}].")
    if callable(detectors):
        raise TypeError("detectors must be a list of functions: write detectors=[function].")
    if not isinstance(patterns, Mapping | None):
        raise TypeError('patterns must map a kind to a pattern, as in {"booking": r"BK\\d+"}.')
    found = Finder(
        frozenset(str(kind).strip().lower() for kind in kinds),
        tuple((kind, _compiled(kind, pattern)) for kind, pattern in (patterns or {}).items()),
        tuple(detectors),
    )
    if unknown := sorted(found.kinds.difference(KINDS)):
        raise ValueError(
            f"Unknown kinds {unknown}: choose from {', '.join(KINDS)}, "
            "or add your own with patterns= or detectors=."
        )
    if not all(map(callable, found.detectors)):
        raise TypeError("Each detector must be a function from a text to its spans.")
    if not (found.kinds or found.patterns or found.detectors):
        raise ValueError("There is nothing to look for: give kinds, patterns or detectors.")
    return found


def merged(spans: Iterable[Span]) -> list[Span]:
    """Join spans that overlap, so that no end of either shows. The first and longest names it."""
    apart: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not apart or span.start >= apart[-1].end:
            apart.append(span)
        elif span.end > apart[-1].end:
            apart[-1] = attrs.evolve(apart[-1], end=span.end)
    return apart


def _as_typed(folded: Folded, found: Iterable[Candidate]) -> list[Span]:
    return [
        Span(folded.typed(start), folded.typed(end - 1) + 1, kind) for start, end, kind in found
    ]


def _compiled(kind: str, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if not (isinstance(kind, str) and kind.strip()):
        raise ValueError(f"A pattern's kind must be a name such as 'booking', not {kind!r}.")
    try:
        compiled = re.compile(pattern)
        compiled.match("")  # a bytes pattern fails here
    except (re.error, TypeError) as error:
        raise ValueError(f"The pattern for {kind!r} is no regular expression: {error}.") from error
    return compiled


def _checked(found: SpanLike, detector: Detector, length: int) -> Span:
    name = name_of(detector)
    try:
        span = Span(int(found.start), int(found.end), str(found.kind))
    except (AttributeError, TypeError):
        # The object may hold the value that was found, so only its type is shown.
        raise TypeError(
            f"Detector {name} gave a {type(found).__name__}: give Span(start, end, kind)."
        ) from None
    if not 0 <= span.start <= span.end <= length:
        raise ValueError(f"Detector {name} gave {span}, outside a text of {length} characters.")
    return span
