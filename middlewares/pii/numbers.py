"""Phone, card and social security numbers, which differ only in shape, checksum and context."""

import re
from collections.abc import Iterator

from middlewares.pii.cues import Cue, cue_around, cue_before
from middlewares.pii.reading import outline

Candidate = tuple[int, int, str]
"""Start, end and kind in folded text. With no kind, a stretch that a rule is looking at."""

UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_UUID = re.compile(UUID)
_SHAPES = bytes.maketrans(b"0123456789+()./ \t-", b"000000000000......")
# A short run matters only at the end of a stream, where it may grow.
_RUN = re.compile(rb"0(?:[0.]{6,}+|[0.]*+(?!.{96}))", re.DOTALL)
_MORE = re.compile(r"(?:,? ?(?:x|ext\.?|extension) ?[0-9]{0,6})?")
_EXTENSION = re.compile(r",? ?(?:x|ext\.?|extension) ?\d{1,6}")

_SSN = r"\d{3}-\d\d-\d{4}"
_AMERICAN = r"(?:\+?1[ .-]?|001-|8[ ](?=\())?(?:\(\d{3}\)[ .-]?\d{3}[ .-]?|\d{3}[.-]\d{3}[.-])\d{4}"
_DATE = r"(?:19|20)\d\d[./-][01]?\d[./-][0-3]?\d|[0-3]?\d[./-][0-3]?\d[./-](?:19|20)\d\d"
_DOTTED_QUAD = r"\d{1,3}(?:\.\d{1,3}){3}"
# A run may hold several values. These shapes are whole; other groups join their neighbours.
_WHOLE = rf"(?:{_SSN}|{_AMERICAN}|{_DATE}|{_DOTTED_QUAD}|\d{{12,}}+)(?![.-]?\d)"
_GROUP = r"(?:\(\d{1,5}\)|\d++)"
_VALUE = re.compile(
    rf"""(?:\(\+\d{{1,3}}\)|(?<!\d)\+\ ?(?!0){_GROUP})(?:[ ./-]{{0,3}}{_GROUP}){{0,8}}  # +44 ...
      | {_WHOLE}
      | {_GROUP}(?:[./-]?{_GROUP}|(?:\ [/-]\ |\ \ ?)(?!{_WHOLE}){_GROUP})*+""",
    re.VERBOSE,
)
_GROUPED_CARD = re.compile(
    r"(?<![\d.-])(?=(\d{4}( ?[ -] ?)(?:\d{4}\2\d{4}\2\d{4}|\d{6}\2\d{5}))\b)"
)
_CARD_SHAPE = re.compile(r"\d+|\d{4}(?:[ .-]+\d{3,7}){2,3}(?:[ -]\d{1,3})?")
# Each issuer with its usual lengths. Others need a cue, as one id in ten passes the checksum.
_ISSUER = re.compile(
    r"(?:4\d|5[0-8]|6\d|35|2[2-7])\d{14}|4\d{12}|3[47]\d{13}|3[0689]\d{12}|(?:2131|1800)\d{11}"
)
_NOT_A_PHONE = re.compile(
    rf"{_DATE}|{_DOTTED_QUAD}|\+?\d{{1,3}}\.\d+|\d+\.\d\d?|(?:(?:19|20)\d\d[ /-]*){{2,}}"
    r"|\((?:19|20)\d\d\) \d{1,4}-\d{1,4}"  # a citation's year and pages
)
_GROUPED_ABROAD = re.compile(r"\+\d{1,3}[ -][\d() -]{7,16}")
_IN_A_HASH = re.compile(r"\d[a-z]+\Z")
_DATED_NAME = re.compile(r"(?:(?<=[a-z])\+|(?<=[a-z][_-]))20[012]\d[01]\d[0-3]\d(?!\d)")
_IS_SSN = re.compile(_SSN)
_IS_DATE = re.compile(_DATE)
_NOT_DIGITS = re.compile(r"\D+")
_EPOCH = re.compile(r"1\d{9}(?:\d{3})?(?:\.\d+)?")
# These have a phone number's shape, and need a cue.
_ROW_OF_FIGURES = re.compile(
    r"""\d\d0[ /-]+\d\d0[ /-]+\d\d00 | (?:128|256|512)[ /-]+(?:256|512|768)[ /-]+\d+
      | 0123456789\d? | 0\d(?:[ ]\d\d){5,} | \(\d+\)[ ]?\d+\.\d+""",
    re.VERBOSE,
)
_NATIONAL = re.compile(
    rf"""{_AMERICAN} | (?:1\ )?[2-9]\d\d(?:[ /]|\ -\ )\d{{3}}(?:[ -]|\ -\ )\d{{4}}
      | 0[1-9]\d{{8,9}} | 00?[1-9]\d{{0,3}}(?:(?:[ ./-]|\ /\ )\d{{2,8}}){{1,4}}  # trunk prefix
      | (?:\d\ )?\(\d{{2,5}}\)[ .-]?\d{{3,7}}(?:[ .-]\d{{2,4}}){{0,2}}           # (area code)""",
    re.VERBOSE,
)
_GLUED_BEFORE = re.compile(
    r"(?<=[a-z$€£¥₹#])|(?<=[a-z0-9]_)|(?<=[a-z]-)|(?<=\d[:,])(?=\d{1,3}[ .])"
)
_GLUED_AFTER = re.compile(r"[a-z%]|[:_]\d|_[a-z]|\.(?:pdf|png|jpe?g|csv|txt|zip|log|json|html?)\b")


def numbers(text: str, start: int, stop: int) -> Iterator[Candidate]:
    """Each run of digits and separators, and the personal numbers in it."""
    for run in _RUN.finditer(outline(text[start:stop], _SHAPES)):
        at, end = start + run.start(), start + run.end()
        more = _MORE.match(text, end, stop)
        yield at, more.end() if more else end, ""
        while end - at >= 7 and (value := _VALUE.search(text, at, end)):
            first, at = _trimmed(text, *value.span())
            if at - first >= 7:
                yield from _judged(text, first, at)


def in_uuid(text: str, start: int, end: int) -> bool:
    """Whether this stretch is part of a UUID."""
    uuid = _UUID.search(text, max(0, end - 36), start + 36)
    return uuid is not None and uuid.start() <= start and end <= uuid.end()


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Leave out groups that belong to a neighbour, as in "b12 ...", "... 5pm" and "+44... 24"."""
    if "+" in text[start : start + 2]:
        return start, _international_end(text, start, end)
    if _GLUED_BEFORE.match(text, start) and (space := text.find(" ", start, end)) > 0:
        start = start if cue_before(text, start) == ("phone", True) else space + 1
    if _glued_after(text, end) and (space := text.rfind(" ", start, end)) > 0:
        end = space if end - space <= 3 else end
    return start, end


def _international_end(text: str, start: int, end: int) -> int:
    """Where the longest valid number ends, or the longest that has few enough digits."""
    breaks = [at for at in range(start + 8, min(end, start + 32)) if text[at] in " /"]
    ends = [at for at in [end, *reversed(breaks)] if text[at - 1].isdigit()]
    ends = [at for at in ends if 8 <= len(_digits(text[start:at])) <= 16]
    if len(ends) < 2:
        return ends[0] if ends else end
    return next((at for at in ends if _in_numbering_plan(text[start:at])), ends[0])


def _judged(text: str, start: int, end: int) -> Iterator[Candidate]:
    value = text[start:end]
    if value.endswith(".0") and value[:-2].isdigit():  # A column with gaps is saved as floats.
        value = value[:-2]
    digits = _digits(value)
    if len(digits) < 7 or _IS_DATE.fullmatch(value) or _DATED_NAME.match(text, start):
        return
    speaks_for_itself = value[0] == "+" and _GROUPED_ABROAD.fullmatch(value)
    cue = Cue("", False) if speaks_for_itself else cue_around(text, start, end)
    kind = _kind(value.replace("  ", " "), digits, cue)
    glued = value[0].isdigit() and (_GLUED_BEFORE.match(text, start) or _glued_after(text, end))
    in_a_hash = glued and _IN_A_HASH.search(text, max(0, start - 8), start)
    if kind and in_uuid(text, start, end):
        return
    if kind and (not glued or (cue == (kind, True) and not in_a_hash)):
        extension = _EXTENSION.match(text, end) if kind == "phone" else None
        yield start, extension.end() if extension else end, kind
    elif len(digits) > 16 and cue != ("other", True):  # a card beside its expiry date, say
        for card in _GROUPED_CARD.finditer(value):
            if _is_card(_digits(card[1])):
                yield start + card.start(1), start + card.end(1), "card"


def _kind(value: str, digits: str, cue: Cue) -> str:
    """A number counts when it validates, has a telling shape, or is named by a cue."""
    if "+" in value:
        if not 8 <= len(digits) <= 16 or _NOT_A_PHONE.fullmatch(value):
            return ""
        if cue == ("phone", True) or not re.fullmatch(r"\+ ?\d+(?:\.\d+)?", value):
            return "phone"
        return "phone" if _could_be_dialled(value) else ""  # Or else it is a signed number.
    unmistakable = "(" in value or (_GROUPED_CARD.match(value) and _is_card(digits))
    explained = cue.kind == "other" or (cue.kind == "version" and "-" not in value)
    if cue.adjacent and explained and not unmistakable:
        return ""
    if 12 <= len(digits) <= 19 and _CARD_SHAPE.fullmatch(value):
        named = cue.kind == "card" and (cue.adjacent or len(digits) == 16 or _luhn(digits))
        long = len(digits) == 19 and digits[0] in "46" and not value.isdigit() and _luhn(digits)
        if named or long or _is_card(digits):
            return "card"
    if _IS_SSN.fullmatch(value) and cue != ("phone", True):
        never_issued = re.match(r"000|666|...-00|.*0000", value)
        return "" if never_issued and cue.kind != "ssn" else "ssn"
    if cue == ("ssn", True) and len(value) == len(digits) == 8:  # A spreadsheet drops a first 0.
        return "ssn"
    if cue.kind == "ssn" and re.fullmatch(r"\d{3}[ ./-]*\d\d[ ./-]*\d{4}", value):
        return "ssn"
    return "phone" if _is_phone(value, len(digits), cue) else ""


def _is_phone(value: str, length: int, cue: Cue) -> bool:
    if length > 15 or _NOT_A_PHONE.fullmatch(value):
        return False
    likely = (length in (10, 11) or not value.isdigit()) and not _EPOCH.fullmatch(value)
    if cue.kind == "phone" and (cue.adjacent or likely):
        return True
    if _ROW_OF_FIGURES.fullmatch(value) or (
        re.fullmatch(r"\d{3} \d{3} \d{4}", value) and not _is_american(value)
    ):
        return False
    return length >= (8 if "(" in value else 10) and bool(_NATIONAL.fullmatch(value))


def _glued_after(text: str, end: int) -> bool:
    return bool(_GLUED_AFTER.match(text, end)) and not _EXTENSION.match(text, end)


def _digits(value: str) -> str:
    return _NOT_DIGITS.sub("", value)


def _is_card(digits: str) -> bool:
    return bool(_ISSUER.fullmatch(digits)) and _luhn(digits)


def _luhn(digits: str) -> bool:
    doubled = digits[-2::-2].translate(str.maketrans("0123456789", "0246813579"))
    return sum(map(int, digits[::-2] + doubled)) % 10 == 0


def _is_american(number: str) -> bool:
    """Three plain figures that rise, or that are in no plan, are more likely a row of results."""
    area, exchange, line = map(int, number.split())
    if 555 in (area, exchange) or (exchange, line) == (123, 4567):
        return True  # Made up, and so in no plan.
    return not (area < exchange and line % 10 == 0) and _in_numbering_plan(f"+1{number}")


def _could_be_dialled(number: str) -> bool:
    digits = _digits(number)
    if "0000" in digits[:7] or re.search(r"\d{4}\.", number):
        return False
    return len(digits) >= 10 or _in_numbering_plan(number)


def _in_numbering_plan(number: str) -> bool:
    import phonenumbers

    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(number))
    except phonenumbers.NumberParseException:
        return False
