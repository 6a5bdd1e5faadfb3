"""API keys, tokens, private keys and passwords."""

import re
from collections.abc import Iterator

from ahocorasick_rs import BytesAhoCorasick

from middlewares.pii.numbers import Candidate

# `re` is slow to look for many words at once, so an automaton finds where to try a pattern.
_PREFIXES = BytesAhoCorasick(
    b"""sk- sk_ rk_ whsec_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- gsk_ gocspx- xoxa- xoxb-
    xoxp- xoxr- xoxs- xapp- xai- akia asia aiza ya29. hf_ npm_ pypi- sg. shpat_ dop_v1_
    pplx- nvapi- eyj""".split()
)
_TOKEN = re.compile(r"(?<![a-z0-9])[a-z0-9_.-]++")
_TOKEN_SHAPE = re.compile(
    r"""eyj[\w-]{8,}+\.[\w-]{2,}+\.[\w-]*+(?:\.[\w-]++\.[\w-]++)?  # JWT, signed or encrypted
      | (?:akia|asia(?=[a-z]*+\d))[a-z0-9]{16}\b                   # AWS
      | aiza[\w-]{30,}+ | ya29\.[\w.-]{20,}(?<!\.)                 # Google
      | sg\.[\w-]{16,}+\.[\w-]{16,}+                               # SendGrid
      # any other prefix, then something long that is not a row of words
      | [a-z]++[_-](?=[\w-]{20})(?=[\w-]*?(?:[a-z0-9]{20}|\d[a-z]++\d|\d{6}))[\w-]++""",
    re.VERBOSE | re.ASCII,
)

_NAMES = BytesAhoCorasick(
    b"passw pwd secret token api auth access account private bearer basic".split()
)
_VALUE = r"""[^\s"'`,;&<>()\[\]{}]"""
_NAMED = re.compile(
    r"(passw(?:or)?d|pwd(?![:=] ?/)|(?:api|auth|access|secret)[_ -]{0,2}key"
    r"|(?:account|private)_?key"
    r"|(?<!page)(?<!next)(?<!page[_ -])(?<!next[_ -])token|secret|bearer"  # A cursor is no secret.
    r"""|(?<=authorization: )basic)(["']?[ \t]{0,24}(?:is\b:?|[:=]))?[ \t]{0,24}["'`]?"""
    rf"(?=({_VALUE}{{0,512}}+(?:&(?!\w{{1,24}}=){_VALUE}{{0,64}}+){{0,4}}))"  # up to "&next="
    r"|api|auth|access"  # "key" may be the next word
)
_QUOTED = re.compile(r"""(?<=")[^"\n\\]{0,128}|(?<=')[^'\n\\]{0,128}""")

_PRIVATE_KEY = re.compile(
    r"-----begin[a-z0-9 ]{0,40}+(?:(?:(?<=private key)|(?<=private key block))"
    r"(-----.*?(?:-----end[a-z0-9 ]{0,40}+-----|\Z)))?",
    re.DOTALL,
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,64}+(?::([^\s/@]{0,128}+)(@)?)?")


def tokens(text: str, start: int) -> Iterator[Candidate]:
    """Keys that announce their issuer, and JWTs."""
    for match in _matches(_PREFIXES, _TOKEN, text, start):
        yield *match.span(), ""
        if token := _TOKEN_SHAPE.match(text, *match.span()):
            yield *token.span(), "secret"


def named_secrets(text: str, start: int) -> Iterator[Candidate]:
    """The values in "password: ...", "api_key=..." and "Bearer ..."."""
    for match in _matches(_NAMES, _NAMED, text, start):
        name, assignment, value = match.groups("")
        password, quoted = name.startswith(("passw", "pwd")), _QUOTED.match(text, match.end())
        if password and assignment and value and quoted:  # It may hold spaces.
            value = max(value, quoted[0], key=len)
        yield match.start(), match.end() + len(value), ""
        value = value.rstrip(".\\")
        given = assignment or (name in ("bearer", "basic") and match[0][-1].isspace())
        literal = quoted or re.search(r"[0-9!@#$%^+=]", value)
        if given and literal and len(value) >= (6 if password else 16):
            yield match.end(), match.end() + len(value), "secret"


def private_keys(text: str, start: int) -> Iterator[Candidate]:
    """PEM blocks. One that never ends takes the rest of the text."""
    for match in _PRIVATE_KEY.finditer(text, start):
        yield *match.span(), "secret" if match[1] else ""


def url_passwords(text: str, start: int) -> Iterator[Candidate]:
    """The password in "scheme://user:password@host"."""
    for match in _URL_PASSWORD.finditer(text, start):
        yield *match.span(), ""
        if match[1] and match[2]:
            yield *match.span(1), "secret"


def _matches(
    openings: BytesAhoCorasick, pattern: re.Pattern[str], text: str, start: int
) -> Iterator[re.Match[str]]:
    """What `pattern.finditer` would give, if it only ever matched at one of `openings`."""
    one_byte_each = text.encode("ascii", "replace")
    for _, at, _ in openings.find_matches_as_indexes(one_byte_each, overlapping=True):
        if at >= start and (match := pattern.match(text, at)):
            start = match.end()
            yield match
