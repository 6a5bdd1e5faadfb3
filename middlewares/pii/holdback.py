"""Redaction of text that arrives in pieces."""

import attrs

from middlewares.pii.finder import Finder
from middlewares.pii.rewriting import label, replaced

_ALWAYS_SEARCH_BELOW = 512


@attrs.define(repr=False)
class HoldBack:
    """Redacts one stream. What it has given is always the start of the whole text, redacted."""

    find: Finder
    hold: int = 0
    _context: str = ""  # the end of what has gone out, as it came in
    _held: list[str] = attrs.Factory(list)
    _wait: int = 0

    def feed(self, chunk: str) -> str:
        """Take the next piece, and give the text that no later piece can change."""
        self._held.append(chunk)
        self._wait -= len(chunk)
        if self._wait > 0:
            return ""
        text, start = self._context + "".join(self._held), len(self._context)
        spans, cut, context = self.find.settled(text, start, self.hold)
        self._context, self._held = text[context:cut], [text[cut:]]
        # Searching a long undecided tail at every chunk would take quadratic time.
        self._wait = (len(text) - context - _ALWAYS_SEARCH_BELOW) // 4
        return replaced(text[:cut], spans, label)[start:]
