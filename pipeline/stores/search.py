"""Word search over messages."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from heapq import nlargest
from math import log

from pipeline.values.messages import Message
from pipeline.values.storage import Memory

MAX_QUERY = 256  # Different words.
_UNSPACED = "\u3041-\u30fa\u3400-\u9fff"  # Kana and Han, where each character counts as a word.
_WORD = rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+"
_IGNORED = ("Mn", "Mc", "Me", "Cf")  # Accents, other marks, and invisible characters.
_STROKED = str.maketrans("øłđħı", "oldhi")  # Unicode does not take these apart.


def words(text: str) -> list[str]:
    """The words of a text, without case or accents. Stored indexes depend on this."""
    text = unicodedata.normalize("NFKD", text).casefold()
    if not text.isascii():
        marks = {ord(c): None for c in set(text) if unicodedata.category(c) in _IGNORED}
        text = text.translate(_STROKED | marks)
    return re.findall(_WORD, text)


def query_words(query: str) -> list[str]:
    """The words that a query looks for."""
    return list(dict.fromkeys(words(query)))[:MAX_QUERY]


def rank(messages: Iterable[tuple[str, Message]], query: str, limit: int) -> list[Memory]:
    """The best of `(session id, message)` pairs for any word of the query, by BM25."""
    terms = set(query_words(query))
    found = [(id, m, Counter(words(m.text))) for id, m in messages if m.text]
    average = sum(counts.total() for *_, counts in found) / max(len(found), 1)
    holders = Counter(term for *_, counts in found for term in terms & counts.keys())

    def score(counts: Counter[str]) -> float:
        length = 1.2 * (0.25 + 0.75 * counts.total() / average)
        return sum(
            log(1 + len(found) / holders[term]) * counts[term] / (counts[term] + length)
            for term in terms & counts.keys()
        )

    hits = (Memory(m.text, m.role, id, score(c)) for id, m, c in found if terms & c.keys())
    return nlargest(limit, hits, key=lambda memory: memory.score)
