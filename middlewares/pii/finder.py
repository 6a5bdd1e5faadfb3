"""The built-in rules and the user's own, joined into one search of a text or of a stream."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

import attrs

from middlewares._parts.options import name_of, read_names
from middlewares.pii.cues import BEHIND, label_of
from middlewares.pii.numbers import Candidate
from middlewares.pii.reading import (
    INNER_QUOTE,
    NESTED_KEY,
    Reading,
    fold,
    formatting,
    meaning,
    read,
    uncoloured,
)
from middlewares.pii.rules import CONTEXT, candidates, may_have_cells, undecided_from
from middlewares.pii.secrets import has_secret_name, is_secret
from middlewares.pii.structure import JsonCursor, Tables

KINDS = ("email", "phone", "card", "iban", "ssn", "ip", "secret")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PLAIN_WORDS = re.compile(r"((?:[A-Za-z.,;!?'-]{0,18}+ )*+)([A-Za-z.,;!?'-]{0,18}+)")
_DIGITS = "0123456789.+-"
_ALWAYS_SEARCH_BELOW = 512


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


class Hit(NamedTuple):
    """A span that is ready to replace, and the `value` that it spells.

    Its stand-in goes between `quote`s and before `marks`, which keep the text round it well formed.
    """

    start: int
    end: int
    kind: str
    value: str
    quote: str = ""
    marks: str = ""


_PLAIN_WORD = re.compile(r"[A-Za-z_]{1,12}")


def _is_plain_word(text: str) -> bool:
    """Most keys of JSON are. No built-in kind is so short without a digit or a sign in it."""
    return _PLAIN_WORD.fullmatch(text) is not None


@attrs.frozen
class Finder:
    """What to look for. Build one with `finder`, which checks the options."""

    kinds: frozenset[str]
    patterns: tuple[tuple[str, re.Pattern[str]], ...]
    detectors: tuple[Detector, ...]
    allowed: frozenset[str]
    allowed_patterns: tuple[str, ...]

    @property
    def options(self) -> dict[str, object]:
        """What a layer shows of this. A pattern may spell out a secret, so only its kind shows."""
        shown = {
            "kinds": sorted(self.kinds),
            "patterns": [kind for kind, _ in self.patterns],
            "detectors": [name_of(detector) for detector in self.detectors],
            "allow": len(self.allowed) + len(self.allowed_patterns),
        }
        return {name: value for name, value in shown.items() if value and value != sorted(KINDS)}

    def __call__(self, text: str, field: str = "") -> list[Hit]:
        """The values in `text`, in order and apart. Its field's name, such as "fax", is a cue."""
        spans = self.spans(text, field)
        return hits(text, spans) if spans else []

    def spans(self, text: str, field: str = "") -> list[Span]:
        """The same, before those that overlap are joined."""
        if not text:
            return []
        if not (field or self.patterns or self.detectors) and _is_plain_word(text):
            return []
        name = field and fold(Reading(_CAMEL_HUMP.sub(" ", field[-BEHIND:]))).text
        label = name and label_of(name)
        named = label in ("password", "secret") and "secret" in self.kinds
        if named and is_secret(text.lower(), label):
            return self.wanted(text, [Span(0, len(text), "secret")])
        lead = name and f"{name}: "
        reading = read(text)
        folded = fold(reading)
        whole = lead + folded.text
        rows = Tables().read(whole, len(lead))[0] if may_have_cells(whole) else []
        found = [
            (max(0, start - len(lead)), end - len(lead), kind)
            for start, end, kind in candidates(whole, len(lead), rows)
            if kind in self.kinds
        ]
        return self.wanted(text, [*_as_typed(folded, found), *self.custom(text, reading, 0)])

    def wanted(self, text: str, spans: list[Span]) -> list[Span]:
        """The spans that no exception covers."""
        if not (self.allowed or self.allowed_patterns):
            return spans
        return [span for span in spans if not self._allows(text[span.start : span.end], span.kind)]

    def _allows(self, typed: str, kind: str) -> bool:
        forms = {_comparable(typed), _comparable(meaning(typed))}
        return not forms.isdisjoint(self.allowed) or any(
            # A pattern for addresses must not excuse a password that ends like one.
            fnmatchcase(form, pattern) and ("@" in pattern) <= (kind != "secret")
            for pattern in self.allowed_patterns
            for form in forms
        )

    def custom(self, text: str, reading: Reading, start: int) -> list[Span]:
        """What the user's own patterns and detectors find from `start` on."""
        if not (self.patterns or self.detectors):
            return []
        return both_ways(self._custom, text, reading, start)

    def _custom(self, text: str, start: int) -> Iterator[Span]:
        for kind, pattern in self.patterns:
            yield from (Span(*m.span(), kind) for m in pattern.finditer(text, start) if m[0])
        for detector in self.detectors:
            for found in detector(text):
                span = _checked(found, detector, len(text))
                if span.end > max(span.start, start):
                    yield attrs.evolve(span, start=max(span.start, start))


def both_ways(
    search: Callable[[str, int], Iterable[Span]], text: str, reading: Reading, start: int = 0
) -> list[Span]:
    """What a search finds in the text as it was typed, and in what that means."""
    spans = list(search(text, start))
    if reading.typed:
        found = search(reading.text.replace(INNER_QUOTE, '"'), reading.position(start))
        spans += [Span(reading.start(at.start), reading.end(at.end), at.kind) for at in found]
    return spans


@attrs.define(repr=False)
class StreamSearch:
    """Searches text that arrives in pieces, and finds what a search of the whole would.

    `hold` is how far the user's own patterns and detectors read.
    """

    find: Finder
    hold: int = 0
    _context: str = ""  # The end of what has gone out, as it came in.
    _held: list[str] = attrs.Factory(list)
    _wait: int = 0
    _nested: bool = False
    _tables: Tables = attrs.Factory(Tables)
    _cursor: JsonCursor = attrs.Factory(JsonCursor)

    def feed(self, chunk: str) -> tuple[str, list[Hit]]:
        """Take the next piece, and give the text that no later piece can change, with its hits."""
        self._held.append(chunk)
        self._wait -= len(chunk)
        if self._wait > 0:
            return "", []
        text, start = self._context + "".join(self._held), len(self._context)
        plain = _PLAIN_WORDS.fullmatch(text, start)
        if plain and self._is_quiet(text):
            # Most of a stream is words that no rule looks at, and all but the last can go.
            self._tables = self._tables.after_words(plain[1])
            self._cursor.advance(plain[1])
            self._context, self._held = text[: plain.end(1)], [plain[2]]
            return plain[1], []
        return self._search(text, start)

    def _is_quiet(self, text: str) -> bool:
        is_busy = self._tables.header or self.find.patterns or self.find.detectors
        if is_busy or len(text) > _ALWAYS_SEARCH_BELOW:
            return False
        folded = fold(read(text)).text
        return not (has_secret_name(folded) or "--" in folded)

    def _search(self, text: str, start: int) -> tuple[str, list[Hit]]:
        reading = read(text, nested=self._nested, unfinished=True)
        # A carriage return may be half of a line ending.
        folded = fold(reading._replace(text=reading.text.removesuffix("\r")))
        first = min(folded.position(start), len(folded.text))
        found = candidates(folded.text, first, self._tables.read(folded.text, first)[0])
        custom = self.find.custom(text, reading, start)
        cut = min(
            undecided_from(folded.text, found), folded.position(max(0, len(text) - self.hold))
        )
        stretches = [
            (folded.position(span.start), folded.position(span.end) + 1) for span in custom
        ]
        for opening, end in sorted([*stretches, *(it[:2] for it in found)], reverse=True):
            if opening < cut < end:
                cut = opening
        if cut <= first:
            settled, stop, spans = "", start, []
        else:
            stop = folded.start(cut)
            settled = text[start:stop]
            spans = _as_typed(folded, [it for it in found if it[2] in self.find.kinds]) + custom
            spans = [
                Span(max(0, span.start - start), span.end - start, span.kind)
                for span in self.find.wanted(text, spans)
                if start < span.end <= stop
            ]
            self._tables = self._tables.read(folded.text[:cut], first)[1]
        context = folded.start(max(0, folded.position(max(0, stop - self.hold)) - CONTEXT))
        context = min(context, stop)
        self._nested = self._nested or NESTED_KEY in text[: context + 2]
        self._context, self._held = text[context:stop], [text[stop:]]
        # Searching a long undecided tail at every chunk would take quadratic time.
        self._wait = (len(text) - context - _ALWAYS_SEARCH_BELOW) // 4
        return settled, hits(settled, spans, self._cursor)


def hits(text: str, spans: Iterable[Span], cursor: JsonCursor | None = None) -> list[Hit]:
    """The spans, joined where they overlap and fitted to any JSON that they stand in."""
    carried_on = cursor is not None
    cursor, at, fitted = cursor or JsonCursor(), 0, list[Hit]()
    for span in _merged(spans):
        start, end = max(span.start, at), span.end
        cursor.advance(text[at:start])
        at = start + cursor.finish_escape(text[start : start + 5])
        if at >= end:
            continue
        start, in_string, quote = at, cursor.in_string, cursor.quote
        cursor.advance(text[start:end])
        at = end + cursor.finish_escape(text[end : end + 5])
        if quote:
            floor = fitted[-1].end if fitted else 0
            before = text[max(floor, start - 32) : start]
            first = start - len(before) + len(before.rstrip(_DIGITS))
            number = _JSON_NUMBER.match(text, first)
            if number and number.end() >= at:
                cursor.advance(text[at : number.end()])
                start, at = number.span()
            else:
                quote = ""
        typed = text[start:at]
        value, marks = _spelt(typed, span.kind, in_string)
        fitted.append(Hit(start, at, span.kind, value, quote, marks))
    if carried_on:
        cursor.advance(text[at:])
    return fitted


def _spelt(typed: str, kind: str, in_string: bool) -> tuple[str, str]:
    """A value, and the formatting inside it. Any character could be part of a secret."""
    if kind in KINDS and kind != "secret":
        value = meaning(typed)
        return value, "" if value == typed else formatting(typed)
    value = uncoloured(typed)
    if in_string and "\\" in value:
        with suppress(ValueError):
            value = json.loads(f'"{value}"', strict=False)
    return value, formatting(typed, emphasis=False)


def replaced(text: str, found: Sequence[Hit], stand_in: Callable[[Hit], str]) -> str:
    """`text` with a stand-in in place of each hit."""
    pieces: list[str] = []
    at = 0
    for hit in found:
        pieces += text[at : hit.start], hit.quote, stand_in(hit), hit.quote, hit.marks
        at = hit.end
    return "".join(pieces) + text[at:] if pieces else text


def finder(
    kinds: Iterable[str] = KINDS,
    patterns: Patterns | None = None,
    detectors: Iterable[Detector] = (),
    allow: Iterable[str] = (),
) -> Finder:
    """Check the options that `find_pii`, `redact` and `mask` share."""
    if isinstance(kinds, str):
        raise TypeError(f"kinds must be a list of names: write kinds=[{kinds!r}].")
    if callable(detectors):
        raise TypeError("detectors must be a list of functions: write detectors=[function].")
    if not isinstance(patterns, Mapping | None):
        raise TypeError('patterns must map a kind to a pattern, as in {"booking": r"BK\\d+"}.')
    advice = '`allow` must be a list of values or patterns, such as ["*@example.com"].'
    allowed = {_comparable(value) for value in read_names(allow, advice)}
    if any(not value.strip("*") for value in allowed):
        raise ValueError("`allow` has a pattern that fits every value. Narrow it, or use `kinds`.")
    found = Finder(
        frozenset(str(kind).strip().lower() for kind in kinds),
        tuple((kind, _compiled(kind, pattern)) for kind, pattern in (patterns or {}).items()),
        tuple(detectors),
        frozenset(value for value in allowed if "*" not in value),
        tuple(re.sub(r"([?\[])", r"[\1]", value) for value in sorted(allowed) if "*" in value),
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


def _comparable(value: str) -> str:
    """A value without regard to case or Unicode form or, for a number, to how it is grouped."""
    value = (
        "".join(filter(str.isprintable, unicodedata.normalize("NFKC", value))).casefold().strip()
    )
    is_ip = re.fullmatch(r"[\d*]{1,3}(?:\.[\d*]{1,3}){1,3}", value)
    is_number = not is_ip and re.fullmatch(r"[\d*+()./ -]+|[a-z]{2}\d\d [a-z\d *]+", value)
    return re.sub(r"[+()./ -]", "", value) if is_number else value


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Join spans that overlap, so that no end of either shows. The first and longest names it."""
    apart: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not apart or span.start >= apart[-1].end:
            apart.append(span)
        elif span.end > apart[-1].end:
            apart[-1] = attrs.evolve(apart[-1], end=span.end)
    return apart


def _as_typed(folded: Reading, found: Iterable[Candidate]) -> list[Span]:
    spans = []
    for start, end, kind in found:
        quote = folded.text[start - 1 : start]
        if kind == "secret" and quote in ('"', "'") and folded.text.startswith(quote, end):
            # What looks like emphasis at either end is part of it.
            spans.append(Span(folded.end(start), folded.start(end), kind))
        elif end > start:
            spans.append(Span(folded.start(start), folded.end(end), kind))
    return spans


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


BUILT_IN = finder()
