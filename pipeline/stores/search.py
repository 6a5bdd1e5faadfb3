"""Word search over messages."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from heapq import nlargest
from math import log

from pipeline.messages import Message
from pipeline.services import Memory


def words(text: str) -> list[str]:
    """The words of a text, without case or accents."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return re.findall(r"[^\W_]+", "".join(c for c in decomposed if not unicodedata.combining(c)))


def rank(messages: Iterable[tuple[str, Message]], query: str, limit: int) -> list[Memory]:
    """The best of `(session id, message)` pairs for any word of the query, by BM25."""
    terms = set(words(query))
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
