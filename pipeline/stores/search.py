"""Word search over messages."""

import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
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


class Index:
    """Which of one session's messages have which words."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self.messages: list[Message] = []
        self.lengths: list[int] = []
        self.places: defaultdict[str, dict[int, int]] = defaultdict(dict)  # Counts, by position.

    def catch_up(self, messages: Sequence[Message]) -> None:
        """Add those of the session's messages that are new."""
        with self._guard:
            for message in messages[len(self.messages) :]:
                position, said = len(self.messages), words(message.text)
                self.messages.append(message)
                self.lengths.append(len(said))
                for word, count in Counter(said).items():
                    self.places[word][position] = count


def rank(indexes: Mapping[str, Index], query: str, limit: int) -> list[Memory]:
    """The best messages for any word of the query, by BM25. `indexes` are by session id."""
    lengths = [length for index in indexes.values() for length in index.lengths if length]
    average = sum(lengths) / len(lengths) if lengths else 1
    scores: defaultdict[tuple[str, int], float] = defaultdict(float)
    for term in query_words(query):
        found = {
            id: index.places[term].copy() for id, index in indexes.items() if term in index.places
        }
        rarity = log(1 + len(lengths) / max(sum(map(len, found.values())), 1))
        for id, counts in found.items():
            for position, count in counts.items():
                length = 1.2 * (0.25 + 0.75 * indexes[id].lengths[position] / average)
                scores[id, position] += rarity * count / (count + length)
    best = nlargest(limit, scores.items(), key=lambda item: item[1])
    hits = ((indexes[id].messages[position], id, score) for (id, position), score in best)
    return [Memory(message.text, message.role, id, score) for message, id, score in hits]
