"""Find personal data and secrets in text."""

from collections.abc import Iterable

from middlewares.pii.finder import BUILT_IN, KINDS, Detector, Patterns, Span, finder

__all__ = ["Span", "find_pii"]


def find_pii(
    text: str,
    *,
    kinds: Iterable[str] = KINDS,
    patterns: Patterns | None = None,
    detectors: Iterable[Detector] = (),
    allow: Iterable[str] = (),
) -> list[Span]:
    """The personal data in `text`, as spans in order, none overlapping.

    >>> find_pii("Write to bob@example.com.")
    [Span(start=9, end=24, kind='email')]

    Args:
        text: Any text. Escapes, emphasis, colours, letter case, accents and invisible characters
            make no difference to the built-in kinds, and offsets count the text as given.
        kinds: Which of email, phone, card, iban, ssn, ip and secret to look for.
        patterns: More kinds, each with a regular expression.
        detectors: Functions from a text to its spans, such as a model that finds names.
        allow: Values to leave alone, or patterns such as "*@example.com".
    """
    if not isinstance(text, str):
        raise TypeError(f"find_pii reads a str, not {type(text).__name__}: decode or convert it.")
    is_plain = (kinds, patterns, detectors, allow) == (KINDS, None, (), ())
    found = (BUILT_IN if is_plain else finder(kinds, patterns, detectors, allow))(text)
    return [Span(hit.start, hit.end, hit.kind) for hit in found]
