"""The structure that text may have: tables, whose headers label cells, and JSON."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from middlewares.pii.cues import LOOK_ALIKES, NUMBERS, kinds_in, label_of

_LONGEST_HEADER = 4000
_SEPARATORS = {"\t": r"\t", "|": r"\|", ";": ";", ",": ",", "  ": "  +"}
# Prose has commas too, but with a space after them and long stretches between. `re` passes all but
# one character much sooner than a class of them, so each separator has a branch of its own.
_HEADER = re.compile(
    r"""\n((?=[^\t]{0,64}+\t|[^|]{0,64}+\||[^,]{0,64}+,\S|[^;]{0,64}+;\S)
           [^,;\t|\n]{0,64}+(?:[\t|]|[,;](?!\s))[^\n]*+
         | (?=[^,]{0,28}+,|[^;]{0,28}+;|.{0,28}+\n)
           (?:[^,;\n]{1,28}+[,;]\ )*+[^,;\n]{2,28}+(?<![.!?])
         | \ *+[^\ \n]++(?:\ [^\ \n]++)?+\ \ [^\n]*+
         | [\[{]["\x02][^\n]*+)(?=\n)""",
    re.VERBOSE,
)
_STRING_OPENING = {quote: re.compile(rf".*(?:^|[:\[] ?){quote}") for quote in '"\x02'}
_NO_NAME = re.compile(r"\d(?:\d{4}|\d\d[ .-]\d|,\d{3})|[@=]")
_SAVED = re.compile(r"[\t|]|[,;]\S")  # By a program, which puts no space after a separator.
_PERSONAL = (*NUMBERS, "password", "secret")
_WORDY = re.compile(r"[^\W_]")
_NUMBERS_ONLY = re.compile(r"[^a-z\n]*+(?![a-z])")

_LIST = re.compile(r""":(?<=["'\x02]:) ?([\[{][^a-z\]}]*+)""")
_ARRAY = re.compile(r"\[([^\[\]]{0,4000}+)(\])?")
_NAMES = re.compile(r"""\s*+(?:["'\x02][^"'\x02\d@]{0,40}+\d?["'\x02],?\s*+){2,}+""")
_ITEM = re.compile(r"""\s*+((["'\x02]).*?\2|[^,]*+)\s*+(?:,|\Z)""", re.DOTALL)
_BETWEEN_ARRAYS = 64


class Cell(NamedTuple):
    """A stretch of folded text, and what its header says that it holds."""

    start: int
    end: int
    label: str


class Row(NamedTuple):
    """Cells that are judged together, and so wait for one another in a stream."""

    start: int
    end: int
    cells: Sequence[Cell] = ()


class Header(NamedTuple):
    """`separator` is a key of `_SEPARATORS`, or empty for a single column."""

    line: str
    separator: str
    labels: tuple[str, ...]


class Tables(NamedTuple):
    """How far the reading of a text's tables has come: the header in force and the last lines."""

    header: Header | None = None
    lines: str = "\n"

    def after_words(self, words: str) -> "Tables":
        """The place after more of a line that is in no table."""
        return Tables(None, (self.lines + words.lower())[: 2 * _LONGEST_HEADER + 4])

    def read(self, text: str, start: int) -> tuple[list[Row], "Tables"]:
        """The rows in the folded text from `start` on, and the place that is reached at its end."""
        header, rows = self.header, list[Row]()
        text, shift = self.lines + text[start:], start - len(self.lines)
        text = text.replace("\r\n", " \n").replace("\r", "\n") if "\r" in text else text
        at = self.lines.index("\n") + 1
        while at < len(text):
            if header is None:
                if not (line := _HEADER.search(text, at - 1)):
                    break
                header, at = _header(text, *line.span(1)), line.end() + 1
                continue
            cells = _cells(text, at, header)
            if cells is None:
                header = None
                continue
            end = cells[-1][1]
            labelled = _labelled(text, cells, header, shift)
            rows.append(Row(at + shift, end + shift, labelled))
            if end < len(text):
                header = _next_header(text, at, cells, header)
            at = end + 1
        lines = [line[: _LONGEST_HEADER + 1] for line in text.rsplit("\n", 2)[-2:]]
        return rows, Tables(header, "\n".join(lines))


def _line_before(text: str, start: int) -> str:
    return text[text.rfind("\n", 0, start - 1) + 1 : start - 1][:_LONGEST_HEADER]


def _header(text: str, start: int, end: int) -> Header | None:
    line = text[start:end]
    if len(line) > _LONGEST_HEADER:
        return None
    for quote, pattern in _STRING_OPENING.items():  # The table may be in a JSON string.
        if line.count(quote) % 2 and (opening := pattern.match(line)):
            line = line[opening.end() :]
    hints = set[str]().union(*map(kinds_in, line.split()))
    if not hints or (hints.isdisjoint(_PERSONAL) and not _SAVED.search(line)):
        return None
    if _NO_NAME.search(line):
        return None
    line = line.strip(" ")
    separator = max(_SEPARATORS, key=lambda mark: line.count(mark) if mark != "  " else 0)
    if separator not in line:
        separator = "  " if "  " in line else ""
    names = [line[slice(*cell)] for cell in _split(line, 0, separator)] if separator else [line]
    if any(len(name) > 100 for name in names) or (not separator and len(line.split()) > 3):
        return None
    labels, before = [label_of(name) for name in names], _line_before(text, start)
    typed = separator in ("", "  ") or (separator in ",;" and f"{separator} " in line)
    # Any word passes for a password, so a line of code or a row of another table must not qualify.
    listed = separator and sum(map(bool, before.strip().split(separator))) >= sum(map(bool, names))
    is_code = re.search(r"[(){}\[\]:.\"']|,$" if typed else r"\w\(|[{}\[\]]", line)
    if not separator or listed or is_code or (typed and len(line.split()) > 2 * len(names)):
        labels = [label if label not in ("password", "secret") else "" for label in labels]
    telling = {*_PERSONAL, *(() if typed else ("ip", *LOOK_ALIKES))}
    return None if telling.isdisjoint(labels) else Header(line, separator, tuple(labels))


def _next_header(text: str, start: int, cells: list[tuple[int, int]], header: Header) -> Header:
    """A row may open a new table after a gap or a title, or if it has other columns."""
    before = _line_before(text, start)
    personal = any(label in _PERSONAL for label in header.labels)
    if personal and len(cells) == len(header.labels) and _WORDY.search(before):
        return header
    return _header(text, start, cells[-1][1]) or header


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    quoted = r'(?:\ *(["\x02])(?:(?!\1).|\1\1){0,2000}+(?:\1|\Z))?' if separator in ",;\t" else "()"
    plain = r"(?:[^ \n]|\ (?=[^ \n]))*+" if separator == "  " else rf"[^{separator}\n]*+"
    ending = r"\ *+(?=\n|\Z)|" if separator == "  " else ""
    return re.compile(rf"{quoted}{plain}()(?:{ending}({_SEPARATORS[separator]}))?", re.DOTALL)


def _split(text: str, at: int, separator: str) -> list[tuple[int, int]]:
    cells = []
    while cell := _cell_pattern(separator).match(text, at):
        cells.append((at, cell.end(2) if cell[3] else cell.end()))
        if not cell[3]:
            break
        at = cell.end()
    return cells


def _cells(text: str, at: int, header: Header) -> list[tuple[int, int]] | None:
    """The cells of the row at `at`, or `None` if the table has ended."""
    separator = header.separator
    if not separator:
        numbers = _NUMBERS_ONLY.match(text, at)
        return [numbers.span()] if numbers else None
    cells = _split(text, at, separator)
    if separator == "  " and len(cells) > 1 and cells[0][0] == cells[0][1]:
        del cells[0]  # The row is indented.
    line = text[at : cells[-1][1]]
    if header.line[0] == "|" and line.strip()[:1] not in "|+-├└":
        return None
    if len(cells) != len(header.labels) and at + len(line) < len(text):
        if len(cells) == 1 and _WORDY.search(line) and re.search(r".{40}|[.:!?] *$", line):
            return None
        if separator == "  " and len(cells) == 1 and _WORDY.search(line):
            return None
        if separator in ",;" and f"{separator} " in line and line.rstrip().endswith("."):
            return None
    return cells


def _labelled(text: str, cells: list[tuple[int, int]], header: Header, shift: int) -> list[Cell]:
    labels: Sequence[str] = header.labels
    if header.separator == "  " and len(cells) == len(labels) + 1:  # A data frame numbers its rows.
        labels = ["", *labels]
    if len(cells) > len(labels):  # A stray separator has moved some cells along.
        labels = [label if label in NUMBERS else "" for label in labels] + [""] * len(cells)
    elif len(cells) < len(labels) and header.separator != "\t":
        labels = [label if label in NUMBERS else "" for label in labels]
    return [
        Cell(start + shift, end + shift, label)
        for (start, end), label in zip(cells, labels, strict=False)
    ]


def json_lists(text: str, start: int) -> Iterator[Row]:
    """Numbers that JSON puts far from their name: in a list, or in rows below a list of names."""
    if "[" not in text and "{" not in text:
        return
    for found in _LIST.finditer(text, max(0, start - 4)):
        name = re.split("[\"'\x02]", text[max(0, found.start() - 40) : found.start() - 1])[-1]
        if found.start(1) >= start and (label := label_of(name)) in NUMBERS:
            numbers = re.compile("[^,]+").finditer(text, *found.span(1))
            yield Row(*found.span(1), [Cell(*item.span(), label) for item in numbers])
    labels: list[str] = []
    first = reach = 0
    for array in _ARRAY.finditer(text, start):
        if array.start() > reach:
            labels = []
        if labels:
            items = [item.span(1) for item in _ITEM.finditer(text, *array.span(1)) if item[0]]
            pairs = zip(items, labels, strict=True) if len(items) == len(labels) else ()
            cells = [Cell(*item, label) for item, label in pairs]
            reach = array.end() + _BETWEEN_ARRAYS
            yield Row(first, reach, cells)
        elif array[1].lstrip()[:1] in "\"'\x02":
            if array[2] and _NAMES.fullmatch(array[1]):
                labels = [label_of(name) for name in array[1].split(",")]
                labels = [] if {*NUMBERS, "password"}.isdisjoint(labels) else labels
            first, reach = array.start(), array.end() + (_BETWEEN_ARRAYS if labels else 0)
            yield Row(first, reach)


_OPENING = re.compile(r"[\[{]")
_IN_STRING = r'(?:[^"\\\n]++|\\u[0-9a-fA-F]{4}|\\[^u\n])*+'
_STRING = re.compile(_IN_STRING)
_VALUES = re.compile(rf'(?:[\s,:0-9.+\-EINaefilnrstuy]++|"{_IN_STRING}")*+')
_HALF_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?")
_AFTER_KEY = re.compile(r"""(\\*"|') ?: {0,4}\Z""")


class JsonCursor:
    """Follows a text, in pieces of any size, to know whether it is in JSON and in a string.

    JSON may start at any bracket, and ends at the first character that it could not hold.
    """

    def __init__(self, *, inside: bool = False) -> None:
        self._depth = int(inside)
        self._tail = ""
        self._half_escape = ""
        self.in_string = False

    def advance(self, text: str) -> None:
        """Move past this text."""
        self._tail = (self._tail + text[-16:])[-16:]
        text, self._half_escape, at = self._half_escape + text, "", 0
        while True:
            if not self._depth:
                if not (opening := _OPENING.search(text, at)):
                    return
                self._depth, at = 1, opening.end()
            skipped = (_STRING if self.in_string else _VALUES).match(text, at)
            at = skipped.end() if skipped else at
            if at == len(text):
                return
            if self.in_string and _HALF_ESCAPE.fullmatch(text, at):
                self._half_escape = text[at:]
                return
            if text[at] == '"':
                self.in_string = not self.in_string
            elif text[at] in "[]{}":
                self._depth += 1 if text[at] in "[{" else -1
            else:
                self._depth, self.in_string = 0, False
            at += 1

    def finish_escape(self, following: str) -> int:
        """Move past the rest of any escape that has begun, and give its length."""
        if not (begun := self._half_escape):
            return 0
        rest = following[: (6 if (begun + following).startswith("\\u") else 2) - len(begun)]
        self.advance(rest)
        return len(rest)

    @property
    def quote(self) -> str:
        """What must go round a text that replaces a number here, to keep the structure valid."""
        if self._depth and not self.in_string:
            return '"'
        key = _AFTER_KEY.search(self._tail)  # As in JSON inside JSON, or Python's `repr`.
        return key[1] if key and not (self.in_string and key[1] == '"') else ""
