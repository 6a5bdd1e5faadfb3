"""The built-in rules, which read folded text.

Streaming rests on three promises that every rule keeps:

- it reads at most `CONTEXT` characters before a candidate;
- after a candidate it reads only the word that starts within `_GAP` characters;
- whatever may grow into a match is a candidate by the end of its first word.

Each search opens with a rare character or a literal, which is quick to skip to, and no stretch of
text is read more than a bounded number of times, so time is linear.
"""

import ipaddress
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from middlewares.pii.cues import LOOK_ALIKES, cue_before
from middlewares.pii.numbers import Candidate, in_uuid, numbers
from middlewares.pii.reading import outline
from middlewares.pii.secrets import is_secret, named_secrets, private_keys, tokens, url_passwords
from middlewares.pii.structure import Cell, Row, json_lists

CONTEXT = 200

# Scripts written without spaces are left out: there an address starts where the script changes.
_LETTERS = r"a-zß-öø-\u02af\u0370-\u0dff"
_LONGEST_WORD = 64
_GAP = 3
_WORD = re.compile(rf"[{_LETTERS}0-9._%+'&#@:/~=|-]*")

_AT_DOMAINS = [re.compile(rf"{sign}[{_LETTERS}0-9.-]{{0,255}}") for sign in ("@", "%40")]
_MAILBOX = re.compile(rf"[{_LETTERS}0-9._%+'&#-]*")  # Not "=", for the sake of "to=bob@...".
_DOMAIN = re.compile(rf"(?:@|%40)(?:[{_LETTERS}0-9-]++\.)+(?:xn--[a-z0-9-]+|[{_LETTERS}]{{2,}})")
_NOT_AN_EMAIL = re.compile(
    r"git@.*|.*\.(?:png|jpe?g|gif|svg|webp|js|css|json|patch|tgz|service|socket|timer)"
    r"|.*@(?:openssh\.com|libssh\.org|[\d.]+[.-][\w.-]+(?<!\.com)(?<!\.net)(?<!\.cn))"
)
_ENCODED_BREAK = re.compile(r".*%(?:0[9ad]|2[02c]|3[a-f])")
_URL_USER = re.compile(r"://[^\s/:@]*:\Z")

_IPV4 = re.compile(r"[0-9](?<!\d\d)(?<!\d\.\d)\d{0,2}(?:\.\d{1,3}){3}(?!\.?\d|[a-z])")
_NOBODYS = re.compile(r"(?:0|127|255)\.")  # This machine, and masks.
_PINNED = re.compile(r"(?:[=<>~!]=[ ]?|[\^~§]|[a-z][-@/_]?)\Z")
_VERSION_LIKE = re.compile(r"(?:\d|1[1-9])\.[12]?\d\.[12]?\d\.[12]?\d")
_AS_ADDRESS = re.compile(r":\d|/\d| - ")
_COLON_HEX = re.compile(r":[0-9a-f:][0-9a-f:.]*+")
_HEXTET = re.compile(r"(?<![0-9a-z])[0-9a-f]{1,4}\Z")
_LIKELY_IPV6 = re.compile(r"(?:[2f][0-9a-f]{3}|::ffff):.*\w|(?=.*\d):*(?:\w+:+){2}.*")

_IBAN = re.compile(r"[0-9](?<=[a-z]{2}\d)(?<![a-z0-9]{4})\d(?=((?:(?:-|  ?)?[a-z0-9]){0,31}))")
_SHAPES = bytes.maketrans((string.ascii_lowercase + string.digits).encode(), b"a" * 26 + b"0" * 10)
_CHECK_DIGITS = re.compile(rb"0(?<=aa0)0")
_CELL_VALUE = re.compile(
    r""" *+(?:"((?:[^"\n]|"")*+)"|\x02([^\x02\n]*+)\x02|[`']([^`'\n]*+)[`']"""
    r"""|([^\s"\x02]++)(?=\s*$|["\x02]))"""
)
_NOTHING = re.compile(r"\W*|n/?a|nan|null|none|yes|no|true|false")
_FOUR_DIGITS = re.compile(r"(?:\D*+\d){4}")
# Mostly digits, as a stretch of base64 passes the checksum one time in 97.
_IBAN_FORM = re.compile(r"(?=(?:\D*+\d){10})(?=.*\d{4})\w{15,34}")
_SIX_DIGITS = re.compile(r"(?:\D*+\d){6}")
_LETTERS_AS_NUMBERS = {ord(letter): str(int(letter, 36)) for letter in string.ascii_lowercase}
_IBAN_LENGTHS = """
    ad24 ae23 al28 at20 az28 ba20 be16 bg22 bh22 bi27 br29 by28 ch21 cr22 cy28 cz24 de22 dj27 dk18
    do28 ee20 eg29 es24 fi18 fk18 fo18 fr27 gb22 ge22 gi23 gl18 gr27 gt28 hn28 hr21 hu28 ie22 il23
    iq23 is26 it27 jo30 kw30 kz20 lb28 lc32 li21 lt20 lu20 lv21 ly25 mc27 md24 me22 mk19 mn20 mr27
    mt31 mu30 ni28 nl18 no15 om23 pk24 pl28 ps29 pt25 qa29 ro24 rs22 ru33 sa24 sc31 sd18 se24 si19
    sk24 sm27 so23 st25 sv28 tl23 tn24 tr26 ua29 va22 vg24 xk20 ye30"""


def candidates(text: str, start: int, rows: Sequence[Row]) -> list[Candidate]:
    """Everything that the rules look at from `start` on. The text before it is only context.

    In the `rows` of tables, a number's cue is its column's header, and not the cells before it.
    """
    found = [*tokens(text, start), *private_keys(text, start), *named_secrets(text, start)]
    if "@" in text or "%40" in text:
        found += _emails(text, start)
    if ":" in text:
        found += *_ipv6(text, start), *url_passwords(text, start)
    edges = [start, *(edge for row in rows for edge in (row.start, row.end)), len(text)]
    if _has_any(text, "0123456789+("):
        for first, stop in zip(edges[::2], edges[1::2], strict=True):
            found += _by_cue(text, first, stop)
    for row in [*rows, *json_lists(text, start)]:
        found.append((row.start, row.end, ""))
        found += (value for cell in row.cells for value in _in_cell(text, cell))
    return found


def may_have_cells(text: str) -> bool:
    """Whether it could make a difference to look for tables in this text."""
    return ("\n" in text or "\r" in text) and _has_any(text, (*string.digits, "pass", "pwd"))


def _has_any(text: str, needles: Iterable[str]) -> bool:
    return any(map(text.__contains__, needles))


def _by_cue(text: str, start: int, stop: int) -> list[Candidate]:
    found = list(numbers(text, start, stop))
    found += [ip for run in found if not run[2] for ip in _ipv4(text, run[0], run[1])]
    for digits in _CHECK_DIGITS.finditer(outline(text[start:stop], _SHAPES)):
        found += _iban(text, start + digits.start())
    return found


def _in_cell(text: str, cell: Cell) -> Iterator[Candidate]:
    content = text[cell.start : cell.end]
    named = cell.label == "password" or (cell.label == "secret" and _has_any(content, "0123456789"))
    if named and (value := _CELL_VALUE.match(content)):
        start, end = value.span(value.lastindex or 0)
        if is_secret(content[start:end], cell.label) and not _NOTHING.fullmatch(
            content, start, end
        ):
            yield cell.start + start, cell.start + end, "secret"
    if _FOUR_DIGITS.match(content):
        lead = f"{cell.label.replace('other', 'id')}: "
        shift, labelled = cell.start - len(lead), lead + content
        for start, end, kind in _by_cue(labelled, len(lead), len(labelled)):
            if kind:
                yield start + shift, end + shift, kind


def undecided_from(text: str, found: Sequence[Candidate]) -> int:
    """Where the tail begins whose verdicts more text could change."""
    last_word = _run_start(_WORD, text, len(text))
    return min([last_word, *(start for start, end, _ in found if end + _GAP >= last_word)])


def _run_start(pattern: re.Pattern[str], text: str, end: int) -> int:
    """Match backwards from `end`, which a regular expression cannot do by itself."""
    run = pattern.match(text[max(0, end - _LONGEST_WORD) : end][::-1])
    return end - run.end() if run else end


def _emails(text: str, start: int) -> Iterator[Candidate]:
    for match in chain(*(pattern.finditer(text, start) for pattern in _AT_DOMAINS)):
        at, end = match.span()
        first = _run_start(_MAILBOX, text, at)
        yield first, end, ""
        mailbox = text[first:at].rpartition("..")[2].lstrip("._'+&#-")
        if match[0][0] == "%":
            mailbox = _ENCODED_BREAK.sub("", mailbox)
        if mailbox and (domain := _DOMAIN.match(text, at, end)):
            in_url = _URL_USER.search(text, max(0, first - _LONGEST_WORD), first)
            if not in_url and not _NOT_AN_EMAIL.fullmatch(mailbox + domain[0]):
                yield at - len(mailbox), domain.end(), "email"


def _ipv4(text: str, start: int, stop: int) -> Iterator[Candidate]:
    for match in _IPV4.finditer(text, start, stop + 1):
        yield *match.span(), "ip" if _is_ipv4(match) else ""


def _is_ipv4(match: re.Match[str]) -> bool:
    """Four small numbers are more often a version or a section, unless something says otherwise."""
    text, start, octets = match.string, match.start(), match[0].split(".")
    if max(map(int, octets)) > 255 or _NOBODYS.match(match[0]):
        return False
    cue, small = cue_before(text, start), int(octets[0]) < 10
    pinned = _PINNED.search(text, max(0, start - 3), start)
    small = small and (len(set(octets)) > 1 or text.endswith("-", 0, start))
    if cue == ("version", True) or (pinned and (small or pinned[0][-1] in "= ^~§")):
        return False
    if cue.kind == "ip" or text.endswith("//", 0, start) or _AS_ADDRESS.match(text, match.end()):
        return True
    if len(set(octets)) > 1 and _VERSION_LIKE.fullmatch(match[0]):
        return text.endswith("from ", 0, start) and cue.kind not in LOOK_ALIKES
    return not (small and cue.kind == "version")


def _ipv6(text: str, start: int) -> Iterator[Candidate]:
    for match in _COLON_HEX.finditer(text, start):
        colon, end = match.span()
        hextet = _HEXTET.search(text, max(0, colon - 4), colon)
        yield hextet.start() if hextet else colon, end, ""
        first = hextet.start() if hextet else colon + (match[0][1] != ":")
        address = text[first:end].rstrip(".")
        address = address if address.endswith("::") else address.removesuffix(":")
        if len(address) <= 45 and _LIKELY_IPV6.fullmatch(address) and _is_ipv6(address):
            yield first, first + len(address), "ip"


def _is_ipv6(address: str) -> bool:
    try:
        ipaddress.IPv6Address(address)
    except ValueError:
        return False
    return True


def _iban(text: str, digits: int) -> Iterator[Candidate]:
    if match := _IBAN.match(text, digits):
        first, end = match.start() - 2, match.end(1)
        yield first, end, ""
        if _SIX_DIGITS.match(match[1]) and (length := _iban_length(text, first, end)):
            yield first, first + length, "" if in_uuid(text, first, first + 4) else "iban"


def _iban_length(text: str, start: int, end: int) -> int:
    """The words after a spaced IBAN look like more of its groups, so try each place to stop."""
    value = text[start:end]
    stops = [group.end() for group in re.finditer(r"\w+", value)][::-1]
    forms = {stop: re.sub("[ -]", "", value[:stop]) for stop in stops if stop >= 15}
    forms = {stop: form for stop, form in forms.items() if _IBAN_FORM.fullmatch(form)}
    for stop, form in forms.items():
        fits = f"{form[:2]}{len(form)}" in _IBAN_LENGTHS
        if fits and int((form[4:] + form[:4]).translate(_LETTERS_AS_NUMBERS)) % 97 == 1:
            return stop
    numeric = (stop for stop, form in forms.items() if re.fullmatch(r"\w{4,9}\d{7,}", form))
    stop = next(numeric, 0)
    return stop if stop and cue_before(text, start).kind == "iban" else 0
