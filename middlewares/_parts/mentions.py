"""Whether a text or a result has a value in it: whole, and in any way that people write it."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import cache, cached_property
from typing import Any, TypeAlias

Value: TypeAlias = str | int | float | bool

_compiled = cache(re.compile)  # On first use, as wide character classes are slow to compile.

_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af"  # Scripts that put no space round a name.
_LETTER = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])"
_JOINER = r"[-.@+/\\=&%#~?]"
_STARTS = (
    rf"(?<!{_LETTER})(?<!{_LETTER}{_JOINER})(?<!{_LETTER}{_JOINER}{_JOINER})(?<!{_LETTER}')"
    r"(?!(?<=\d[,:])\d)"
)
_ENDS = rf"(?!{_JOINER}{{0,2}}{_LETTER})(?!'(?!s\b){_LETTER})(?!(?<=\d)[,:]\d)"

# A value whose first character is a sign, or of an unspaced script, must be set well apart.
_APART = r"(?<![^\s\"'`(\[:\u201c\u300c])"

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b"
)
_NOT_NUMBERS = (
    rf"\b{_MONTH}\.? (?:\d{{4}}|\d\d?(?:st|nd|rd|th)?(?:,? \d{{4}})?)\b"
    rf"|(?<![\w.,$€£])(?:[12]?\d|3[01])(?:st|nd|rd|th)? (?:of )?{_MONTH}(?:,? \d{{4}}\b)?"
    r"|\b\d\d? ?[ap]\.?m\b"
    r"|\b\d{4}(?: \d{4})+(?: \d{1,3}\b)?"  # Groups of a card's or an account's number.
)
_CODE = "(?:usd|eur|gbp|chf)"
_CURRENCY = rf"(?<=\d){_CODE}\b|\b{_CODE}(?=\d)"
_NUMBER = rf"{_STARTS}(?<![-.])(-?)[$€£]?(\d++(?:[.,']\d++| \d{{3}}\b)*+){_ENDS}(?! ?%)"
_PLAIN_NUMBER = r"-?(?:0|[1-9][0-9]{0,40})(?:\.[0-9]{1,40})?"
_DECIMAL_POINT = r"([1-9]\d{0,2}(?:[,' ]\d{3})+|0|[1-9]\d*)(?:\.(\d+))?"
_DECIMAL_COMMA = r"([1-9]\d{0,2}(?:[.' ]\d{3})+|0|[1-9]\d*)(?:,(\d\d?))?"
_GROUPED = r"(?:\+|[a-z]{2})?\d[a-z\d]{7,40}"  # An account or a phone number.
_GAP = r"[-() ]"
_DISTINCTIVE = r"\S+@\S+|(?=.*\d)\S{8,}|[a-z]{0,2}[-+() \d]{10,}"
_AMOUNT = rf"(?:{_CODE} ?)?[-$€£]*\d+(?:[.,']\d+| \d{{3}})* ?(?:[$€£]|{_CODE})?"

_LINK_START = (
    r"(?i)(?P<scheme>[a-z]{0,16}:[/\\]{2}|\b(?:https?|mailto|javascript|data|tel|sms):(?=[^\s*_]))"
    rf"|(?:{_LETTER}|[-.+@])+?(?=[a-z]{{0,16}}:[/\\]{{2}}|(?!{_LETTER}|[-.+@]))"
)
_LINK_REST = r"(?:(?!\]\()[^\s<>\u3001\u3002\uff0c])*+"
_PATH = r"(?::\d+)?/|:\d|[?#][\w%=]"
_HOST = r".*\.(?:[^\W\d_]{2,}|xn--[\w-]+)|\d{1,3}(?:\.\d{1,3}){3}"
# With no scheme, "www." or path, only the ending tells a site from a file or a missed space.
_SITE = (
    r"www\..*|[\d.]+|.*\.(?:com|net|org|edu|gov|info|biz|app|dev|xyz|top|site|online|shop|store"
    r"|club|link|live|page|tech|cloud|click|example|test|xn--[\w-]+"
    r"|(?!md|py|js|ts|sh|rs|rb|cs|gz|db)[^\W\d_]{2})"
)
_PUNCTUATION = ".,;:!?)]}'\"`*_\u2019\u201d\u00bb"
_SIMILAR = str.maketrans("\u2018\u2019\u2010\u2011\u2212", "''---")


def leaves(data: Any, *, keys: bool = False) -> Iterator[Value]:
    """Each text, number and bool in JSON data, and with `keys` the keys too."""
    if isinstance(data, Mapping):
        yield from data if keys else ()
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from leaves(item, keys=keys)
    elif data is not None and data != "":
        yield data


def links(text: str) -> Iterator[str]:
    """What a browser or a chat app would make a link of. An email address is none."""
    text = re.sub(r"(?<=[a-zA-Z0-9])\u3002(?=[a-zA-Z])", ".", _cleaned(text))
    for word in (word for word in text.split() if "." in word or ":" in word):
        end = 0
        while start := _compiled(_LINK_START).search(word, end):
            end, host = start.end(), start[0].strip("-.+@_").lower()
            has_path = bool(_compiled(_PATH).match(word, end))
            is_site = has_path or ("@" not in host and _compiled(_SITE).fullmatch(host))
            if start["scheme"] or (_compiled(_HOST).fullmatch(host) and is_site):
                if start["scheme"] or has_path:
                    end = _compiled(_LINK_REST).match(word, end).end()  # type: ignore[union-attr]
                yield word[start.start() : end].lstrip("-.+@_").rstrip(_PUNCTUATION)


def canonical(value: Value) -> str:
    """One spelling for all the ways to write this value."""
    number = _as_number(value)
    if number is not None:
        digits = f"{number:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    text = str(value).strip()
    if not _is_link(text):
        return _lower(text)
    # A path keeps its case, which can tell two pages apart, or spell out a secret.
    host, slash, path = re.sub(r"(?i)^(https?://)?(www\.)?", "", text).partition("/")
    return f"{host.lower()}{slash}{path}".rstrip("/")


def is_number(value: Value) -> bool:
    """Whether this is a number, or text that is nothing but one."""
    return _as_number(value) is not None


class Mentions:
    """The values in some `prose`, and in the `fields` of structured data.

    A field is one value, so "Acme Corp" does not hold "Acme". Only what could not be there by
    chance, such as an address, is found inside one.
    """

    def __init__(self, prose: Iterable[str] = (), fields: Iterable[Value] = ()) -> None:
        self._prose, self._fields = list(prose), list(fields)

    def __contains__(self, value: Value) -> bool:
        if not self._texts:
            return False
        spelling = canonical(value)
        if spelling in self._whole:
            return True
        if isinstance(value, str) and _is_link(value.strip()):
            return spelling in self._links
        if is_number(value):
            is_long = isinstance(value, str) and _compiled(_GROUPED).fullmatch(value)
            return spelling in self._numbers or bool(
                is_long and self._has(self._all_text, spelling)
            )
        return self._has(
            self._all_text if _compiled(_DISTINCTIVE).fullmatch(spelling) else self._text, spelling
        )

    def repeats(self, value: Value) -> bool:
        """Whether the value is here at all, even inside another."""
        if is_number(value):
            return canonical(value) in self._whole or canonical(value) in self._any_numbers
        return _lower(canonical(value)) in self._all_text

    def _has(self, text: str, value: str) -> bool:
        return re.sub(_GAP, "", value) in self._gapless and _has_whole(text, value)

    @cached_property
    def _gapless(self) -> str:
        """A quick way to rule a value out."""
        return re.sub(_GAP, "", self._all_text)

    @cached_property
    def _whole(self) -> set[str]:
        return set(map(canonical, self._fields))

    @cached_property
    def _texts(self) -> list[str]:
        return [*self._prose, *map(str, self._fields)]

    @cached_property
    def _text(self) -> str:
        return _searchable(self._prose)

    @cached_property
    def _all_text(self) -> str:
        return _searchable(self._texts)

    @cached_property
    def _links(self) -> set[str]:
        return {canonical(link) for text in self._texts for link in links(text)}

    @cached_property
    def _numbers(self) -> set[str]:
        fields = _searchable(map(str, self._fields)).split("\n")
        amounts = filter(_compiled(_AMOUNT).fullmatch, fields)
        return set(_numbers_in("\n".join([self._text, *amounts])))

    @cached_property
    def _any_numbers(self) -> set[str]:
        return {*_numbers_in(self._all_text), *re.findall(r"\d+", self._all_text)}


def _is_link(text: str) -> bool:
    return next(links(text), None) == text


def _lower(text: str) -> str:
    """Accents and look-alike letters stay, as they make another address."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def _cleaned(text: str) -> str:
    """The text without what keyboards and pasting add: wide forms and invisible marks."""
    if text.isascii():
        return text
    return "".join(map(_plain, unicodedata.normalize("NFC", text).translate(_SIMILAR)))


def _plain(char: str) -> str:
    category = unicodedata.category(char)
    if category == "Cf":
        return ""
    return char if category == "No" else unicodedata.normalize("NFKC", char)  # "5²" is not 52.


def _searchable(texts: Iterable[str]) -> str:
    """Each text as typed and as cleaned, on lines of their own so that no match spans two."""
    forms = (_lower(form) for text in texts for form in (text, _cleaned(text)))
    return "\n".join(dict.fromkeys(forms))


def _has_whole(text: str, value: str) -> bool:
    compact = re.sub(_GAP, "", value)
    if _compiled(_GROUPED).fullmatch(compact) and sum(map(str.isdigit, compact)) >= 8:
        # Written in groups, it must not be some of the groups of a longer number.
        spaced = rf"{_GAP}{{0,2}}".join(map(re.escape, compact))
        pattern = (
            rf"(?:{re.escape(value.replace(' ', ''))}|{re.escape(compact)}|(?<!\d ){spaced}(?! \d))"
        )
    elif value and value in text:
        pattern = re.escape(value)
    else:
        return False
    starts = _compiled(_STARTS if _compiled(_LETTER).match(value[0]) else _STARTS + _APART)
    ends = _compiled(_ENDS if _compiled(_LETTER).match(value[-1]) else _ENDS + r"(?!\w)")
    return any(
        starts.match(text, found.start()) and ends.match(text, found.end())
        for found in re.finditer(pattern, text)
    )


def _as_number(value: Value) -> Decimal | None:
    if isinstance(value, str):
        return Decimal(value) if _compiled(_PLAIN_NUMBER).fullmatch(value) else None
    return None if isinstance(value, bool) else Decimal(str(value))


def _numbers_in(text: str) -> Iterator[str]:
    """The numbers that stand alone, and so not those of a date, a time or a percentage."""
    for sign, digits in _compiled(_NUMBER).findall(
        _compiled(_NOT_NUMBERS).sub("_", _compiled(_CURRENCY).sub(" ", text))
    ):
        number = _compiled(_DECIMAL_POINT).fullmatch(digits) or _compiled(_DECIMAL_COMMA).fullmatch(
            digits
        )
        if number:
            whole = re.sub(r"\D", "", number[1])
            yield canonical(f"{sign}{whole}.{number[2] or 0}")
