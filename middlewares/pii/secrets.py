"""API keys, tokens, private keys and passwords."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from middlewares.pii.cues import SECRET_NAME
from middlewares.pii.numbers import UUID, Candidate
from middlewares.pii.reading import outline

_RANDOM = r"(?=[\w-]{0,48}?(?:[a-z0-9]{20}|\d[a-z]++\d|\d{6}))"  # Not a row of words.
_BASE64 = r"[\w+/=-]"

# What follows each prefix, in the formats that their issuers publish. Text is folded to lower case.
TOKEN_FORMATS = {
    # These prefixes start ordinary names too.
    rf"(?=[\w-]{{20}}){_RANDOM}[\w-]++": """
        sk- sk_ gsk_ xai- hf_ npm_ pypi- r8_ api_org_ ico- pul- pnu_
        pnb_ sgp_ squ_ sqp_ sqa_ ntn_ sbp_ fo1_ nfp_ bkua_ rubygems_ clojars_ lin_api_ lin_oauth_
        phx_ pcsk_ lsv2_ tvly- rnd_ csk-""",
    r"[\w-]{16,}+(?:=[\w=-]*+)?": """
        ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glcbt- gldt- glffct- glft- glimt- glagent- gloas-
        glptt- glsoat- gr1348941 gocspx- whsec_ shpat_ shpca_ shppa_ shpss_ dop_v1_ doo_v1_ dor_v1_
        pplx- nvapi- p8e- age-secret-key-1 atatt3 atctt3 dnkey- dp.pt. dp.ct. dp.sa. duffel_test_
        duffel_live_ fio-u- glsa_ hrku- s-s4t2ud- s-s4t2af- nrak- nrii- nrjs- nraa- nriq- sha256~
        pmak- rdme_ tk-us- xkeysib- xsmtpsib- sntryu_ shippo_live_ shippo_test_ sq0atp- sq0csp-
        hvs. hvb. hvr. dckr_pat_ dckr_oat_ figd_ tskey- ccipat_ sb_secret_ pat-na1- pat-eu1-
        sm_aat_ sm_pat_ sm_sat_ xapp- xoxe.xoxb- xoxe.xoxp- flwpubk_test-
        _gitlab_session=""",
    r"[\w.=-]{20,}(?<!\.)": """
        ya29. glpat- glrt- pscale_tkn_ pscale_oauth_ pscale_pw_ dp.st. tfp_ dt0c01. dt0s01.""",
    rf"{_BASE64}{{28,}}+": """
        ops_eyj sntrys_ glc_ eyjrijoi bedrock-api-key- fm1a_ fm1r_ fm2_ xoxd- aiza aqvn""",
    r"[\w-]{12,}+": "flwseck_test- flwseck- xoxa- xoxb- xoxe- xoxo- xoxp- xoxr- xoxs-",
    r"[a-z0-9]{10,}+\b": "sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_",
    r"[\w-]{8,}+\.[\w-]{2,}+\.[\w-]*+(?:\.[\w-]++\.[\w-]++)?": "eyj",  # JWT
    r"[\w-]{20,}+\.[\w-]{20,}+": "pk.eyj sk.eyj",
    r"[\w-]{16,}+\.[\w-]{16,}+": "sg.",
    r"[a-z0-9]{16}\b": "akia",
    r"(?=[a-z]*+\d)[a-z0-9]{16}\b": "asia abia acca",
    r"[a-z0-9]{17}\b": "a3t",
    r"[a-z0-9]{20}\b": "ltai",
    r"[0-9a-f]{32}(?:-\d)?\b": "dapi sk key- pubkey-",
    r"[a-z0-9]{38}\b": "4b1d",
    r"[a-z0-9]{54}\b": "ezak eztk",
    r"(?:[a-z0-9]{59}|[a-z0-9]{69})\b": "cmvmd akcp",
    r"[a-z0-9]{100,}+\b": "eaam eaac eaab eaag",
    r"[\w-]{60}(?![\w+/=-])": "eaaa",
    rf"{_BASE64}{{100,}}+": "absk zxlk",
    r"(?=(?:[a-z]*+\d){2})[a-z0-9]{26}\b": "api-",
    r"(?=(?:[a-z]*+\d){2})[a-z0-9]{24}\b(?![(.]\w)": "s.",
    r"[a-z0-9]{14}\.[0-9a-f]{64}\b": "pat",
    r"[\w-]{22}\.[a-z0-9]{24}\.[a-z0-9]{20}\b": "pat. sat.",
    r"[0-9a-f]{24}-[0-9a-f]{146}\b": "v1.0-",
    r"[a-z0-9]{6}-(?:[a-z0-9]{11}|[a-z0-9]{6}-[a-z0-9]{5})(?:-[a-z0-9]{5}){3}\b": "a3-",
    r"[a-z0-9]{5,30}\.[a-z0-9]{4,6}\.acc[_-][\w-]{10,32}\.[\w+/=-]{30,}+": """
        sc_ ext_ scauth_ authress_""",
    r"[\w-]++=*+\.[\w-]{86}=*+": "t1.",
    # The address of a webhook is its key.
    r"(?:services|workflows|triggers)/[a-z0-9+/]{30,}+": "hooks.slack.com/",
    r"\d{17,20}/[\w-]{40,}+": "discord.com/api/webhooks/ discordapp.com/api/webhooks/",
    rf"{UUID}@{UUID}/incomingwebhook/[\w/-]++": "webhook.office.com/webhookb2/",
}
# These have their mark in the middle or at the end.
_MARKED = re.compile(
    r"""[\w~.]{3}\dq~[\w~.-]{31,34}                     # Microsoft Entra
      | [a-z0-9]{14}\.atlasv1\.[\w=-]{60,}+             # Terraform
      | (?:bot)?\d{8,16}:a[\w-]{34}(?![\w-])            # Telegram
      | [0-9a-f]{32}-us\d\d?\b                          # Mailchimp
      | [a-z0-9]{6}_[a-z0-9]{29}_mmk\b                  # MaxMind
      | \d{15,16}\|[\w-]{27,40}(?![\w-])                # Facebook""",
    re.VERBOSE | re.ASCII,
)
_MARK = r"[\w~.]{3}\dq~|[a-z0-9]{14}\.atlasv1\.|(?:bot)?\d{8,16}[:|]|[0-9a-f]{32}-us|\w{36}_mmk"
_TOKEN_CHARS = "abcdefghijklmnopqrstuvwxyz0123456789_.~+/=:|@-"
_SHAPES = bytes(ord("x") if chr(code) in _TOKEN_CHARS else 32 for code in range(256))
_SHORTEST = b"x" * 19
_ENCODED = re.compile(r"(?=(?:\D*+\d){3})(?:[a-z0-9+/]{48}|[\w-]{48})")
_DIGEST = re.compile(r"(?:sha\d{1,3}[=:-]|h1:|base64,)[\w+/-]*\Z")
_STAND_IN = re.compile(r"(?:^|[_-])your[_-][a-z_-]+$|[_-]here$")

_QUOTE = "[\"'`\x02]"
# Each search skips from one rare letter to the next, and ends where a word of a name does.
_NAME_WORDS = [
    re.compile(words)
    for words in (
        "k(?:ey|en(?<=token)|ie(?<=cookie))",
        "p(?:ass|wd)",
        "cret(?<=secret)",
        "bearer",
        "zation(?<=authorization)",
    )
]
_NAME = re.compile(
    rf"(?:{SECRET_NAME}|(?P<header>authorization|cookie)|(?P<bearer>bearer(?=[ \t])))\d?\Z"
)
_NAME_END = re.compile(r"(?:_key_base|[a-z]{0,6})\d?")
_ASSIGNMENT = re.compile(
    rf"""(?: # the other half of a pair: {{"name": "DB_PASSWORD", "value": ...}}
            (?:{_QUOTE}|</\w{{1,16}}>)?[\s,]{{1,40}}+
            (?:{_QUOTE}?type{_QUOTE}?[:=]\ ?{_QUOTE}?\w{{1,16}}{_QUOTE}?[\s,]{{1,40}}+)?
            {_QUOTE}?(?:parameter)?value{_QUOTE}?\ ?[:=]
          | (?P<tag>(?:</\w{{1,16}}>\s{{0,40}}<value|{_QUOTE}|(?:\ \w{{1,16}}="[^"<>]{{0,32}}")?)>
            (?:<!\[cdata\[)?)
          | (?:{_QUOTE}\]?)?[ \t]{{0,24}}+(?:is\b:?|=>|:=|:\ str\ =|:(?!:)|=(?!=))
        )[ \t]{{0,24}}+""",
    re.VERBOSE,
)
_SCHEME = re.compile(r"(?:basic|bearer|token|apikey|api-key|bot|ssws|ntlm|negotiate)[ \t]{1,8}")
_LETTER = r"""[^\s"'`\x02,;&<>()\[\]{}]"""
_BARE = re.compile(rf"{_LETTER}{{0,4096}}+(?:&(?!\w{{1,24}}=){_LETTER}{{0,64}}+){{0,4}}")
_QUOTED = re.compile(r"""(?<=")[^"\n]{0,256}|(?<=')[^'"\n]{0,256}|(?<=\x02)[^\x02"\n]{0,256}""")
_IN_TAG = re.compile(r"(?:(?!\]\]>)[^<\n]){0,256}+(?=(</|\]\]>)?)")
_COOKIES = re.compile(r"""[^"'\x02\n]{0,4096}+""")
_COOKIE = re.compile(r"(?:^|[; ])([\w.-]++)=([^\s;,\[]{6,}+)")
_SESSION = re.compile(r"sess|sid$|token|auth|jwt|csrf|xsrf|key|remember|login")
_VALUE_FIRST = re.compile(
    r""":(?<=value(["'\x02]):) ?\1([^"'\x02\n]{0,256}+)"""
    r"""(?:\1,\s{0,40}\1(?:name|key)\1: ?\1([\w .-]{1,48})\1)?"""
)
_REFERENCE = re.compile(
    r"""\$[a-z_]+ | \$[a-z]\w*_\w+ | \$\d | \$(?:env:|[{(]).* | \$ | %\(?\w+\)?[%s]? | @\w+@
      | \{.*\} | <.*> | \[.*\] | [*x•.#_-]+ | !(?:vault|ref|secret|env).*     # stand-ins
      | (?:/(?:home|users|etc|run|var|tmp|usr|opt)|~|\.\.?)/.* | https?://.*  # where it is kept""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    r"""(?:self|cls|this|args|opts|options|os|env|process|config|conf|cfg|settings|var)\.[\w.]+
      | [a-z_]\w*_(?:pass(?:wd|word)|secret|token|key)(?:_[a-z]+)*\d? | pass(?:wd|word)_[a-z_]+\d?
      | [a-z]+\d*privatekey\w* | \w+\.[\w.]*(?:pass|secret|token|key)\w*""",
    re.VERBOSE,
)
_KEYWORD = re.compile(r"pass\w*|secret|n(?:one|ull)|true|false|undefined|required|string|.*[.*].*")

_PRIVATE_KEY = re.compile(
    r"-----begin[a-z0-9 ]{0,40}+(?:(?:(?<=private key)|(?<=private key block))"
    r"(-----(?:[^-]++|-(?!----))*+)(-----end[a-z0-9 ]{0,40}+-----)?)?"
)
_KEY_BODY = re.compile(r"-----\s*+(?=[a-z0-9+/]{8}|proc-type|version:|comment:)[^\"'\x02]*+")
_URL_PASSWORD = re.compile(r"""://[^\s/:@"]{0,64}+(?::([^\s/"]{0,128}+))?""")
_UP_TO_HOST = re.compile(r"[^@]*+(?:@[^@,;|'?]*+(?=@))*+(?=@)")


def is_secret(value: str, label: str) -> bool:
    """Whether this folded value, all that is given for a "password" or a "secret", is one."""
    if not value.strip() or _REFERENCE.fullmatch(value):
        return False
    if label == "password":
        return True
    is_words = re.fullmatch(r"[a-z]{1,15}(?:[_./:]+[a-z]{1,15}\d?)*\W*", value)
    return len(value) >= 16 and not (is_words or _STAND_IN.search(value) or " " in value)


@cache
def _formats() -> tuple[re.Pattern[str], list[tuple[tuple[str, ...], re.Pattern[str]]]]:
    def any_of(prefixes: Iterable[str]) -> str:
        return "|".join(map(re.escape, sorted(prefixes, key=len, reverse=True)))

    formats = [
        (tuple(prefixes.split()), re.compile(f"(?:{any_of(prefixes.split())}){body}", re.ASCII))
        for body, prefixes in TOKEN_FORMATS.items()
    ]
    openings = any_of(" ".join(TOKEN_FORMATS.values()).split())
    return re.compile(rf"(?=[\w~.])(?<![a-z0-9])(?:{openings}|{_MARK})", re.ASCII), formats


def tokens(text: str, start: int) -> Iterator[Candidate]:
    """Keys that announce their issuer, and JWTs."""
    # `re` is slow to look for many prefixes, so they are tried only in words that are long enough.
    shapes, end = outline(text, _SHAPES) + b" ", start
    while (at := shapes.find(_SHORTEST, end)) >= 0:
        end = shapes.find(b" ", at)
        openings, formats = _formats()
        while opening := openings.search(text, at, end):
            first, at = opening.span()
            if _is_encoded(text, first):
                continue  # Encoded bytes spell any prefix sooner or later.
            yield first, min(end, first + 8192), ""
            fitting = [pattern for prefixes, pattern in formats if text.startswith(prefixes, first)]
            found = [pattern.match(text, first, first + 8192) for pattern in [*fitting, _MARKED]]
            if token := max((match[0] for match in found if match), key=len, default=""):
                at = first + len(token)
                yield first, at, "" if _STAND_IN.search(token) else "secret"


def _is_encoded(text: str, at: int) -> bool:
    if at == 0 or text[at - 1] not in "+/_-=:":
        return False
    in_a_blob = at >= 48 and _ENCODED.match(text, at - 48, at)
    return bool(in_a_blob or _DIGEST.search(text, max(0, at - 64), at))


def has_secret_name(text: str) -> bool:
    """A quick test of folded text, which is true if any word in it could name a secret."""
    return any(words.search(text) for words in _NAME_WORDS)


def named_secrets(text: str, start: int) -> Iterator[Candidate]:
    """The values in "password: ...", "<token>...</token>", "Bearer ..." and the like."""
    for words in _NAME_WORDS:
        taken = 0
        for word in words.finditer(text):
            at, ending = word.start(), _NAME_END.match(text, word.end())
            if at >= taken and ending and (name := _NAME.search(text, at - 12, ending.end())):
                for found in _given_for(name):
                    if found[0] >= start:
                        yield found
                        taken = found[1] - 32 if found[2] else taken
    for pair in _VALUE_FIRST.finditer(text):
        if pair.start(2) > start:
            yield pair.start(2) - 1, pair.end(2) + (0 if pair[3] else 104), ""
            yield pair.start(2) - 1, pair.end(), ""
            name = _NAME.search(pair[3] or "")
            if name and is_secret(pair[2], name.lastgroup or "secret"):
                yield *pair.span(2), "secret"


def _given_for(name: re.Match[str]) -> Iterator[Candidate]:
    text, label = name.string, name.lastgroup or "secret"
    assignment = _ASSIGNMENT.match(text, name.end())
    if not (assignment or label == "bearer"):
        return
    at = assignment.end() if assignment else name.end() + 1
    if assignment and assignment["tag"]:
        if content := _IN_TAG.match(text, at):
            yield at - 1, content.end() + 2, ""
            if content[1] and is_secret(content[0].strip(), label):
                yield at, at + len(content[0].rstrip()), "secret"
        return
    quoted = text[at : at + 1] in ('"', "'", "`", "\x02")
    first, at = at, at + quoted
    if name["header"] == "cookie":
        yield from _cookies(text, at)
        return
    scheme = _SCHEME.match(text, at) if label != "password" else None
    at = scheme.end() if scheme else at
    value = _matched(_BARE, text, at)
    yield first, at + len(value), ""
    if quoted and label == "password":  # It may hold spaces and punctuation.
        whole = _matched(_QUOTED, text, at)
        yield first, at + len(whole), ""
        if whole[:1] in " ,)]}" or (" " in whole and _NAME.search(whole.rstrip(":. "))):
            return  # That quote closed a prompt, or opens one.
        value = max(value, whole, key=len)
    else:
        value = value.rstrip(".\\")
    if scheme and scheme[0].startswith("basic"):
        real = len(value) % 4 == 0 and bool(re.fullmatch(r"[a-z0-9+/]{6,}=*", value))
    else:
        real = len(value) >= 6 and is_secret(value, label)
        real = real and (quoted or _is_literal(text, at, value))
    if real:
        yield at, at + len(value), "secret"


def _is_literal(text: str, at: int, value: str) -> bool:
    """Whether a value with no quotes is more likely the thing itself than code or a sentence."""
    following = text[at + len(value) : at + len(value) + 1]
    is_call = following in ("(", "[", "{") and re.fullmatch(r"[\w.:$-]+", value)
    if is_call or _VARIABLE.fullmatch(value):
        return False
    if re.search(r"[0-9!@#$%^+=]", value):
        return not (following in (",", ")") and re.fullmatch(r"[a-z]+(?:[_.][a-z]+)+\d?", value))
    in_settings = text[at - 1] == "=" and following not in (",", ")") and "_" not in value
    return in_settings and not _KEYWORD.fullmatch(value)


def _cookies(text: str, at: int) -> Iterator[Candidate]:
    header = _matched(_COOKIES, text, at)
    yield at, at + len(header), ""
    for cookie in _COOKIE.finditer(header):
        name, value = cookie.groups()
        if name not in ("domain", "path") and is_secret(
            value, "password" if _SESSION.search(name) else "secret"
        ):
            yield at + cookie.start(2), at + cookie.end(2), "secret"


def _matched(pattern: re.Pattern[str], text: str, at: int) -> str:
    match = pattern.match(text, at)
    return match[0] if match else ""


def private_keys(text: str, start: int) -> Iterator[Candidate]:
    """PEM blocks. One that never ends takes the rest of the text, or of its string."""
    if "-----begin" not in text:
        return
    for match in _PRIVATE_KEY.finditer(text, start):
        yield match.start(), match.end() + (64 if match[1] and not match[2] else 0), ""
        if match[2] and re.search(r"[a-z0-9+/]{4}", match[1]):
            yield *match.span(), "secret"
        elif match[1] and (body := _KEY_BODY.match(text, *match.span(1))):
            yield match.start(), body.end(), "secret"


def url_passwords(text: str, start: int) -> Iterator[Candidate]:
    """The password in "scheme://user:password@host"."""
    for match in _URL_PASSWORD.finditer(text, start):
        yield *match.span(), ""
        # A password may hold an "@" itself, but what follows the host is no part of it.
        password = _matched(_UP_TO_HOST, match[1] or "", 0)
        if is_secret(password, "password") and password not in ("pass", "passwd", "password"):
            yield match.start(1), match.start(1) + len(password), "secret"
