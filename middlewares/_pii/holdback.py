"""Redaction of text that arrives in pieces."""

from collections.abc import Callable, Iterable

import attrs

from middlewares._pii.finder import Finder, Span

_ALWAYS_SEARCH_BELOW = 512


def replaced(text: str, spans: Iterable[Span], stand_in: Callable[[str, str], str]) -> str:
    """`text` with `stand_in(kind, value)` in place of each span."""
    pieces: list[str] = []
    at = 0
    for span in spans:
        pieces += text[at : span.start], stand_in(span.kind, text[span.start : span.end])
        at = span.end
    return "".join(pieces) + text[at:] if pieces else text


def label(kind: str, value: str) -> str:
    """What a reader sees in place of a value."""
    return f"[{kind.upper()} REDACTED]"


@attrs.define
class HoldBack:
    """Redacts one stream. Its output, joined, is the same however the input was split."""

    find: Finder
    hold: int = 0
    _context: str = attrs.field(
        default="", repr=False
    )  # the end of what has gone out, as it came in
    _held: list[str] = attrs.field(factory=list, repr=False)
    _wait: int = 0

    def feed(self, chunk: str) -> str:
        """Take the next piece, and give the text that no later piece can change."""
        self._held.append(chunk)
        self._wait -= len(chunk)
        if self._wait > 0:
            return ""
        text = self._context + "".join(self._held)
        spans, cut, context = self.find.settled(text, len(self._context), self.hold)
        released = self._redacted(text[:cut], spans)
        self._context, self._held = text[context:cut], [text[cut:]]
        # Searching a long undecided tail at every chunk would take quadratic time.
        self._wait = (len(text) - context - _ALWAYS_SEARCH_BELOW) // 4
        return released

    def finish(self) -> str:
        """Give the rest, and start afresh."""
        text = self._context + "".join(self._held)
        released = self._redacted(text, self.find(text, len(self._context)))
        self._context, self._held, self._wait = "", [], 0
        return released

    def _redacted(self, text: str, spans: Iterable[Span]) -> str:
        return replaced(text, spans, label)[len(self._context) :]
