"""What a text means, and the way back to offsets in the text as it was typed.

Nothing here looks far ahead, so the start of a text reads the same whatever follows it.
"""

import codecs
import html
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from pipeline import Media

INNER_QUOTE = "\x02"
"""Stands for an escaped quote in folded text, where it must not end the string that holds it."""

NESTED_KEY = '\\":'
"""From here on a text holds JSON inside JSON, whose escapes have two backslashes."""

_CONTROL = r"(?:\[[0-9;:?]{0,40}[A-Za-z]|\(B)"
_COLOUR = rf"\x1b{_CONTROL} | \\\\?(?:u001[bB]|x1[bB]|033|e){_CONTROL}"
_EMPHASIS = r"""
    \*(?<![\d*]\*)\*\*?(?!\*) | \*(?<!\*\*)\*\*?(?![\d*]) | \*(?<!\*\*)(?=@) | ~~(?!~)
  | </?(?:b|em|strong|mark)>"""
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"""
    \\\\?u[dD][89abAB]{_HEX}{{2}}\\\\?u[dD][c-fC-F]{_HEX}{{2}} | \\\\?u{_HEX}{{4}} | \\x{_HEX}{{2}}
  | \\\\[_.+@-] | \\[nrt!-/:-@\[-`{{-~] | \\N(?=[A-Z0-9]) | ＼[ｎｒｔ] | \x1b\\
  | &(?:\#\d{{1,6}}|\#[xX]{_HEX}{{1,5}}|amp|lt|gt|quot|apos|nbsp|commat);"""
_UNFINISHED = rf"""
    \x1b[\[(]?[0-9;:?]{{0,40}}\Z() | \\\\?(?:u001[bB]|x1[bB]|033|e)[\[(]?[0-9;:?]{{0,40}}\Z()
  | \\\\?(?:u[dD][89abAB]{_HEX}{{2}}\\{{0,2}})?(?:u{_HEX}{{0,3}}|x{_HEX}?|03?|N)?\Z() | ＼\Z()
  | \\{{3}}\Z()
  | \*\*{{0,2}}\Z() | ~~?\Z() | &\#?[0-9a-zA-Z]{{0,7}}\Z() | </?[a-z]{{0,6}}\Z()"""
_FORMATTING = re.compile(f"{_COLOUR}|{_EMPHASIS}", re.VERBOSE)
_COLOURS = re.compile(_COLOUR, re.VERBOSE)
_MARKUP = {
    (nested, unfinished): re.compile(
        "|".join([_UNFINISHED] * unfinished + [_COLOUR, _EMPHASIS, *doubled, _ESCAPE]), re.VERBOSE
    )
    for nested, doubled in [(False, []), (True, [r'\\\\(?:[nrt]|\\")'])]
    for unfinished in (False, True)
}
_UNDERLINE = re.compile(r"\*+|~+")
_SIGNS = bytes.maketrans(b"\\\x1b*~&<!", b"!!!!!! ")
_BINARY = re.compile(r"(?:image|audio|video|font)/(?!svg)|application/pdf")


class Reading(NamedTuple):
    """A text that was made from another, with one character or none for each stretch of markup."""

    text: str
    ends: Sequence[int] = ()  # Where each stretch ends in `text`,
    typed: Sequence[tuple[int, int]] = ()  # and where it was in the other.
    source: "Reading | None" = None  # The other, if that too is a reading.

    def start(self, index: int) -> int:
        """The typed offset at which `text[index]` begins."""
        index = self._start(index)
        return self.source.start(index) if self.source else index

    def end(self, index: int) -> int:
        """The typed offset at which `text[index - 1]` ends."""
        last, count = self._start(index - 1), bisect_left(self.ends, index)
        escaped = count < len(self.typed) and self.typed[count][0] == last
        index = self.typed[count][1] if escaped else last + 1
        return self.source.end(index) if self.source else index

    def position(self, offset: int) -> int:
        """Where a typed offset falls in `text`."""
        offset = self.source.position(offset) if self.source else offset
        if not self.typed:
            return offset
        count = bisect_right(self.typed, offset, key=lambda stretch: stretch[1])
        if count < len(self.typed):
            offset = min(offset, self.typed[count][0])
        return offset - self.typed[count - 1][1] + self.ends[count - 1] if count else offset

    def _start(self, index: int) -> int:
        count = bisect_right(self.ends, index)
        return index - self.ends[count - 1] + self.typed[count - 1][1] if count else index


def read(text: str, *, nested: bool = False, unfinished: bool = False) -> Reading:
    """The text without the escapes of JSON, Markdown and HTML, emphasis or terminal codes.

    Args:
        text: Any text.
        nested: Whether `NESTED_KEY` came before this text.
        unfinished: Whether more may follow. The reading then stops at half an escape.
    """
    signs = outline(text.replace("＼", "\\"), _SIGNS)
    if (sign := signs.find(b"!")) < 0:
        return Reading(text)
    pieces: list[str] = []
    ends: list[int] = []
    typed: list[tuple[int, int]] = []
    at, length, stop = 0, 0, len(text)
    while sign >= 0:
        markup = _MARKUP[nested, unfinished].match(text, sign)
        passed = markup or _UNDERLINE.match(text, sign)
        sign = signs.find(b"!", passed.end() if passed else sign + 1)
        if not markup:
            continue
        start, end = markup.span()
        if markup.lastindex:
            stop = start
            break
        meaning = _meaning(markup[0])
        pieces += text[at:start], meaning
        length += start - at + len(meaning)
        ends.append(length)
        typed.append((start, end))
        at, nested = end, nested or text.startswith(NESTED_KEY, start)
    return Reading("".join(pieces) + text[at:stop], ends, typed)


def meaning(text: str) -> str:
    """What a reader of the text would see."""
    return read(text).text.replace(INNER_QUOTE, '"')


def formatting(text: str, *, emphasis: bool = True) -> str:
    """The terminal codes and marks of emphasis in a text, which must outlive it to stay paired."""
    return "".join((_FORMATTING if emphasis else _COLOURS).findall(text))


def uncoloured(text: str) -> str:
    """The text without terminal codes."""
    return _COLOURS.sub("", text)


@lru_cache(maxsize=4096)
def _meaning(markup: str) -> str:
    if markup[0] == "&":
        return html.unescape(markup)[:1]
    if markup == "\x1b\\":  # It ends the address of a terminal's link.
        return " "
    markup = unicodedata.normalize("NFKC", markup)
    if markup[0] != "\\" or _COLOURS.match(markup):
        return ""
    code = markup.lstrip("\\") or "\\"
    if len(code) == 1:
        return {"n": "\n", "r": "\r", "t": "\t", '"': INNER_QUOTE}.get(code.lower(), code)
    units = bytes.fromhex(re.sub(r"[\\ux]", "", code).zfill(4))
    return units.decode("utf-16-be", "surrogatepass")


def fold(reading: Reading) -> Reading:
    """In lower case, with plain digits, spaces and dashes, and no accents or invisible marks."""
    text = reading.text
    if text.isascii():
        return Reading(text.lower(), reading.ends, reading.typed)
    unusual = re.finditer(rb"\?\?*", outline(text, None))  # All that is not ASCII is "?".
    pieces: list[str] = []
    dropped: list[tuple[int, int]] = []
    at = 0
    for start, end in map(re.Match.span, unusual):
        plain = "".join(map(_plain, text[start:end]))
        if len(plain) < end - start:
            dropped += [(gap, gap + 1) for gap in range(start, end) if not _plain(text[gap])]
        pieces += text[at:start], plain
        at = end
    ends = [offset - count for count, (offset, _) in enumerate(dropped)]
    return Reading(("".join(pieces) + text[at:]).lower(), ends, dropped, reading)


@lru_cache(maxsize=16_384)
def _plain(char: str) -> str:
    """One plain character for `char`, or none."""
    category = unicodedata.category(char)
    if category in ("Cf", "Mn", "Mc", "Me"):
        return ""
    if category == "Nd":
        return str(unicodedata.digit(char))
    if category == "Pd" or char == "\N{MINUS SIGN}":
        return "-"
    if char in "’│":
        return "'" if char == "’" else "|"
    if category == "No":  # a footnote mark is not one more digit
        return char
    parts = unicodedata.normalize("NFKD", char)
    return parts[0].lower() if all(map(unicodedata.combining, parts[1:])) else char


def outline(text: str, table: bytes | None) -> bytes:
    """A byte for each character, by a table of classes, in which `find` can look for a shape.

    `re` takes ten times as long to find one of a class of characters as to find a literal.
    """
    return text.encode("ascii", "replace").translate(table)


def attached_text(media: Media) -> tuple[str, str]:
    """A file's text, and the encoding that gives its bytes back. One that is not text has none."""
    data, kind = media.data, media.mime_type.strip().lower()
    marked = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2])
    # Browsers give a CSV file any type, so the bytes have a say.
    looks_binary = data.startswith(b"%PDF") or (b"\0" in data and not marked)
    if _BINARY.match(kind) or (looks_binary and not kind.startswith("text/")):
        return "", "utf-8"
    declared = re.findall(r"""charset=["']?([\w-]+)""", kind)
    for encoding in filter(None, [marked, *declared, "utf-8"]):
        with suppress(LookupError, UnicodeError):
            return data.decode(encoding), encoding
    return data.decode("latin-1"), "latin-1"  # Spreadsheets save in a legacy encoding.
