"""The built-in rules, which read folded text.

Streaming rests on three promises that every rule keeps:

- it reads at most `BEHIND` characters before a candidate;
- after a candidate it reads only the word that starts within `_GAP` characters;
- whatever may grow into a match is a candidate by the end of its first word.

Each search opens with a rare character or a literal, which is quick to skip to, and no stretch of
text is read more than a bounded number of times, so time is linear.
"""

import ipaddress
import re
import string
from collections.abc import Iterator, Sequence

from middlewares.pii.cues import cue_before
from middlewares.pii.numbers import Candidate, numbers
from middlewares.pii.secrets import named_secrets, private_keys, tokens, url_passwords

# Scripts written without spaces are left out: there an address starts where the script changes.
_LETTERS = r"a-zß-öø-\u02af\u0370-\u0dff"
_LONGEST_WORD = 64
_GAP = 3
_WORD = re.compile(rf"[{_LETTERS}0-9._%+'&#@:/-]*")

_AT_DOMAIN = re.compile(rf"(?:@|%40)[{_LETTERS}0-9.-]{{0,255}}")
_MAILBOX = re.compile(rf"[{_LETTERS}0-9._%+'&#-]*")  # Not "=", for the sake of "to=bob@...".
_DOMAIN = re.compile(rf"(?:@|%40)(?:[{_LETTERS}0-9-]++\.)+(?:xn--[a-z0-9-]+|[{_LETTERS}]{{2,}})")
_NOT_AN_EMAIL = re.compile(r"git@.*|.*\.(?:png|jpe?g|gif|svg|webp)")
_URL_USER = re.compile(r"://[^\s/:@]*:\Z")

_IPV4 = re.compile(r"[0-9](?<![0-9a-z]\d)(?<!\d\.\d)\d{0,2}(?:\.\d{1,3}){3}(?!\.?\d|[a-z])")
_COLON_HEX = re.compile(r":[0-9a-f:][0-9a-f:.]*+")
_HEXTET = re.compile(r"(?<![0-9a-z])[0-9a-f]{1,4}\Z")
_LIKELY_IPV6 = re.compile(r"(?:[2f][0-9a-f]{3}|::ffff):.*\w|(?=.*\d):*(?:\w+:+){2}.*")

_IBAN = re.compile(r"[0-9](?<=[a-z]{2}\d)(?<![a-z0-9]{4})\d(?=((?:(?:-|  ?)?[a-z0-9]){0,31}))")
_SIX_DIGITS = re.compile(r"(?:\D*+\d){6}")
_LETTERS_AS_NUMBERS = {ord(letter): str(int(letter, 36)) for letter in string.ascii_lowercase}
_IBAN_COUNTRIES = """
    ad ae al at az ba be bg bh bi br by ch cr cy cz de dj dk do ee eg es fi fk fo fr gb ge gi gl gr
    gt hn hr hu ie il iq is it jo kw kz lb lc li lt lu lv ly mc md me mk mn mr mt mu ni nl no om pk
    pl ps pt qa ro rs ru sa sc sd se si sk sm so st sv tl tn tr ua va vg xk ye"""


def candidates(text: str, start: int) -> list[Candidate]:
    """Everything that the rules look at from `start` on. The text before it is only context."""
    rules = _RULES if _OPENING.search(text, start) else _WORD_RULES
    return [found for rule in rules for found in rule(text, start)]


def undecided_from(text: str, found: Sequence[Candidate]) -> int:
    """Where the tail begins whose verdicts more text could change."""
    last_word = _run_start(_WORD, text, len(text))
    return min([last_word, *(start for start, end, _ in found if end + _GAP >= last_word)])


def _run_start(pattern: re.Pattern[str], text: str, end: int) -> int:
    """Match backwards from `end`, which a regular expression cannot do by itself."""
    run = pattern.match(text[max(0, end - _LONGEST_WORD) : end][::-1])
    return end - run.end() if run else end


def _emails(text: str, start: int) -> Iterator[Candidate]:
    for match in _AT_DOMAIN.finditer(text, start):
        at, end = match.span()
        first = _run_start(_MAILBOX, text, at)
        yield first, end, ""
        mailbox = text[first:at].rpartition("..")[2].lstrip("._'+&#-")
        if mailbox and (domain := _DOMAIN.match(text, at, end)):
            in_url = _URL_USER.search(text, max(0, first - _LONGEST_WORD), first)
            if not in_url and not _NOT_AN_EMAIL.fullmatch(mailbox + domain[0]):
                yield at - len(mailbox), domain.end(), "email"


def _ipv4(text: str, start: int) -> Iterator[Candidate]:
    for match in _IPV4.finditer(text, start):
        first, end = match.span()
        pinned = text.endswith(("==", ">=", "<=", "~="), 0, first)
        version = pinned or cue_before(text, first) == ("version", True)
        valid = max(map(int, match[0].split("."))) <= 255
        yield first, end, "ip" if valid and not version else ""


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


def _ibans(text: str, start: int) -> Iterator[Candidate]:
    for match in _IBAN.finditer(text, start):
        first, end = match.start() - 2, match.end(1)
        yield first, end, ""
        if _SIX_DIGITS.match(match[1]) and (length := _iban_length(text, first, end)):
            yield first, first + length, "iban"


def _iban_length(text: str, start: int, end: int) -> int:
    """The words after a spaced IBAN look like more of its groups, so try each place to stop."""
    value = text[start:end]
    stops = [group.end() for group in re.finditer(r"\w+", value)][::-1]
    forms = {stop: re.sub("[ -]", "", value[:stop]) for stop in stops if stop >= 15}
    forms = {stop: form for stop, form in forms.items() if 15 <= len(form) <= 34}
    if value[:2] in _IBAN_COUNTRIES:
        for stop, form in forms.items():
            if int((form[4:] + form[:4]).translate(_LETTERS_AS_NUMBERS)) % 97 == 1:
                return stop
    numeric = (stop for stop, form in forms.items() if re.fullmatch(r"\w{4,9}\d{7,}", form))
    stop = next(numeric, 0)
    return stop if stop and cue_before(text, start).kind == "iban" else 0


_WORD_RULES = (tokens, private_keys, named_secrets)
_RULES = (_emails, _ipv4, _ipv6, _ibans, numbers, *_WORD_RULES, url_passwords)
_OPENING = re.compile(r"[0-9@:+(]")  # All but the word rules need one, and most replies have none.
