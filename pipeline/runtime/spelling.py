"""Misspelt tool names in rules, for a loop that learns of its tools only with each call.

A name that fits none of one call's tools may be meant for another call, so it is refused only if it
is one slip away from a tool that its layer leaves out.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache

from pipeline.core.hooks import Hooks
from pipeline.core.layer import leaves, matches
from pipeline.core.order import Problem, refuse
from pipeline.values.frozen import EMPTY


class Spelling:
    """The names in some hooks' rules that no tool has had yet. `known` tools exist somewhere."""

    def __init__(self, hooks: Hooks, known: Collection[str] = ()) -> None:
        self._waived = hooks.waive
        self._unseen = [
            (layer, pattern)
            for layer in leaves(hooks.tool)
            for pattern in layer.tools
            if pattern != "*" and not _fits(known, [pattern])
        ]

    def check(self, offered: Collection[str], renamed: Mapping[str, str] = EMPTY) -> None:
        """Raise `ValueError` if a rule has a near miss of one of the tools on offer.

        `renamed` has, by the name on offer, the one that a tool has at its source.
        """
        if self._unseen:
            self._unseen = [rule for rule in self._unseen if not _fits(offered, [rule[1]])]
            refuse(self._problems(offered, renamed), self._waived)

    def _problems(self, offered: Collection[str], renamed: Mapping[str, str]) -> Iterator[Problem]:
        for layer, pattern in self._unseen:
            others = [other for other in layer.tools if other != "*"]
            for name in offered:
                is_meant = _is_near(pattern, name) or _is_near(pattern, renamed.get(name, name))
                if is_meant and not _fits([name], others):
                    yield Problem(
                        f"{layer.name}-names-{pattern}",
                        f"{layer.name} names {pattern!r}, which is none of the tools on offer, so "
                        f"that guards nothing. Did you mean {name!r}?",
                    )


def _fits(names: Iterable[str], patterns: Collection[str]) -> bool:
    return any(matches(name, pattern) for name in names for pattern in patterns)


@lru_cache(4096)
def _is_near(pattern: str, name: str) -> bool:
    """Names that differ in their first letter or in a number, such as get and set, are not near."""
    if "*" not in pattern:
        if re.findall(r"\d+", pattern) != re.findall(r"\d+", name):
            return False
        pattern, name = (re.sub(r"[-_. ]", "", text) for text in (pattern, name))
    return _fits([name], [pattern, *_slips(pattern)])


def _slips(pattern: str) -> Iterator[str]:
    """The pattern with two letters swapped, or with one more, one less or one other."""
    length = len(pattern.strip("*"))  # Short words, such as lock and look, differ so by chance.
    for at in range(1, len(pattern) + 1):
        head, tail = pattern[:at], pattern[at:]
        if "*" in pattern and not _is_mid_word(head, tail):
            continue
        yield head + tail[1:2] + tail[:1] + tail[2:]
        yield head + tail[1:]
        if length > 4 or not tail or "*" in pattern:
            yield head + "?" + tail
        if length > 5:
            yield head + "?" + tail[1:]


def _is_mid_word(head: str, tail: str) -> bool:
    """Whether they part inside a whole word. `pay*` is no slip for `parse`, as `pa*` would be."""
    word_start, word_end = re.search(r"\*?[^\W\d_]+$", head), re.match(r"[^\W\d_]+\*?", tail)
    return bool(word_start and word_end and "*" not in word_start[0] + word_end[0])
