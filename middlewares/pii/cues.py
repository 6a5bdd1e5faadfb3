"""What the words around a value, or the name of its field, say that it is."""

import re
from functools import lru_cache
from typing import NamedTuple

from middlewares.pii.reading import Reading, fold

BEHIND = 80
"""How many characters before a number may hold its cue."""


def _words(text: str) -> frozenset[str]:
    return frozenset(fold(Reading(text)).text.split())


# These name a field, and are cues in a sentence too.
_NOUNS = {
    "phone": """
        phone phones telephone tel ph mobile mob cell cellphone landline fax hotline helpline
        whatsapp msisdn contact caller
        teléfono móvil celular téléphone portable telefon telefonnummer rufnummer handy handynummer
        mobil cellulare telefone telemóvel telefoon telefoonnummer puhelin tlf телефон тел
        电话 電話 手机 手機 携帯 전화 휴대폰""",
    "card": """
        card cards creditcard cc ccn pan visa mastercard amex maestro jcb
        tarjeta carte karte kreditkarte kartennummer carta cartão карта карты
        卡号 信用卡 カード 카드""",
    "ssn": "ssn ssns ss social itin tin taxpayer",
    "iban": "iban ibans bank account acct konto compte cuenta conto rekening",
    "ip": """
        ip ips ipv addr address addresses host hosts hostname server dns nameserver gateway router
        subnet inet proxy peer remote src dst""",
    "other": """
        order orders invoice invoices ticket tickets reference ref sku skus serial sn tracking
        parcel shipment label booking reservation case confirmation transaction txn receipt po rma
        id ids uid uuid guid pid isbn issn ean upc gtin asin barcode doi pmid imei iccid part parts
        pn mpn item model product article catalog catalogue lot batch policy claim patent
        license licence passport routing zip postcode timestamp ts time date epoch checksum crc hash
        commit index total amount balance price cost revenue salary quantity qty npi mrn ein vat ndc
        cas created updated modified expires duration size count views score seed nonce offset
        sequence seq inode build trace incident bug permit docket contract
        quote voucher coupon promo waybill awb consignment asset meter bytes
        population latitude longitude lat lon lng coordinates dimensions range ratio
        bestellung bestellnummer rechnung rechnungsnummer pedido factura commande facture
        订单 注文""",
    "version": """
        version versions ver rv release released firmware kernel driver sdk chrome chromium edg
        firefox safari section chapter clause paragraph figure table appendix oid upgrade upgraded
        downgrade downgraded bump bumped""",
}
_VERBS = {
    "phone": """
        phoned call calls called calling callback dial dialed dialled ring rang text texts texted
        sms voicemail message messages answering contacted reach reached reachable
        llame llamar llámame appelez appeler""",
    "card": "debit credit",
    "ip": "ping ssh connect connected connection login blocked banned client request listening",
}
LOOK_ALIKES = ("other", "version")
NUMBERS = ("phone", "card", "ssn", "iban")
_FIELDS = {word: kind for kind, words in _NOUNS.items() for word in _words(words)}
_MEANINGS = _FIELDS | {word: kind for kind, words in _VERBS.items() for word in _words(words)}
_NAMING = _words("no nr num numero code value is was are s est es ist")
_FILLERS = _words("""
    at on to of me us him her them my our your his their the a an back directly please new security
    for this that mi mon au al unter""")
# These name a phone only as a label right beside the number: "Office: ...", "... (home)".
_LABELS = _words("office home work desk direct mobile cell fax phone tel")
_UNITS = _words("""
    usd eur gbp jpy inr chf dollars euros pounds yen rupees kronor kr bytes bits kb mb gb ns hz
    seconds milliseconds microseconds km kg mm cm px miles people users rows records tokens units
    views characters words items""")

_UNSPACED = "|".join(sorted(word for word in _MEANINGS if word >= "\u3000"))
_WORD = re.compile(rf"[a-zа-я]+|{_UNSPACED}")
_PERSONAL_ID = re.compile(r"(?:tax|national|government|personal)[ _]?id\b")
# As fields these are nouns, not ways to call; "phoneNumber" is two words; and a label that stands
# for an earlier value, or the letters of a hash, say nothing.
_NO_CUE = re.compile(
    r"""(?:text|message)s?["'\x02]? ?[:=]|numbers?|\[\w+[ _](?:redacted|\d+)\]"""
    r"|\d[a-f]+(?![a-z])|cc(?=\d+[a-f])"
)
# A field that has had its value says nothing of the next, unless that value is the next one's name.
_CLOSED_FIELD = re.compile(
    r"""\b(?!(?:name|key|type|label|field|kind)\b)\w++(?:
        ["'\x02]:\ ?(?:(["'\x02])[^"'\x02]*+\1|[\w.+-]++|\[[^\[\]]*+\]),(?=\s*["'\x02])
      | =[\w.+-]*+[&;,\ ]\ ?(?=\w+=)
      | >[^<>]*+</\w+>)""",
    re.VERBOSE,
)
_JSON_KEY = re.compile(r""":(?<=["'\x02]:)""")
_OWN_NUMBER = re.compile(r"\b(?:my|his|her|your|mi|mio|mon|meu|meine|mijn) (?:new )?num[bm]?er")
_NEXT_WORD = re.compile(r"[ (-]{0,3}([a-z]{1,12})(?![a-z:=])")

SECRET_NAME = (
    r"(?P<password>pass(?:word|wd|phrase|wort)|pwd|(?<=[a-z]_)pass)"
    r"|(?:api|auth|access|secret)[_ -]{0,2}key|(?:account|private|signing|encryption|master)_?key"
    r"|(?<!page)(?<!next)(?<!page[_ -])(?<!next[_ -])token"  # A cursor is no secret.
    r"|secret(?:_key_base)?"
)
_PERSONAL_WORD = re.compile(r"pass|pwd|key|token|secret|tax|national|government|personal")
_SECRET_FIELD = re.compile(
    rf"(?:{SECRET_NAME})(?:(?<!token)s|[\W_]*(?:value|default|confirm|confirmation|examples?|\d))?\W*\Z"
)


class Cue(NamedTuple):
    """The kind that a word names, and whether only filler stands between it and the number."""

    kind: str
    adjacent: bool


@lru_cache(maxsize=4096)
def _kind_of(word: str) -> str:
    """Folding has lost the humps of "billingPhone" and "orderId", so their ends are looked at."""
    if word in _MEANINGS:
        return _MEANINGS[word]
    if word.endswith("id") and word[:-2] in ("user", "customer", "account", "message", *_FIELDS):
        return "other"
    if word.endswith(("no", "num", "nr", "code", "at")):
        return _FIELDS.get(re.sub("(?:no|num|nr|code|(?<=ed)at)$", "", word), "")
    for noun in ("phone", "phones", "mobile", "ssn", "iban", "timestamp"):
        if word.endswith(noun) and not word.endswith(("iphone", "headphones", "automobile")):
            return _FIELDS[noun]
    return ""


def cue_before(text: str, start: int) -> Cue:
    """The nearest cue among the few words before `start`."""
    behind = text[max(0, start - BEHIND) : start]
    has_fields = "=" in behind or "</" in behind or _JSON_KEY.search(behind)
    said = _CLOSED_FIELD.sub(" ", behind) if has_fields else behind
    said = _NO_CUE.sub(" ", _PERSONAL_ID.sub(" ssn", said) if "id" in said else said)
    words = [word for word in reversed(_WORD.findall(said)) if word not in _NAMING]
    for distance, word in enumerate([word for word in words if word not in _FILLERS][:5]):
        kind = _kind_of(word)
        if kind in LOOK_ALIKES:
            # "Order no. ..." explains a number away, and "your order at ..." does not.
            if word == words[0] or word not in ("time", "date"):
                return Cue(kind, word == words[0] or said.rstrip("\"'\x02: ").endswith("_at"))
        elif kind:
            return Cue(kind, distance == 0)
        elif distance == 0 and word in _LABELS and behind.rstrip().endswith(f"{word}:"):
            return Cue("phone", True)
    # "My number is ..." means a phone when nothing says which number it is.
    return Cue("phone" if "num" in behind and _OWN_NUMBER.search(behind) else "", False)


def cue_around(text: str, start: int, end: int) -> Cue:
    """The cue for `text[start:end]`, where a unit or a label may also follow."""
    following = match[1] if (match := _NEXT_WORD.match(text, end)) else ""
    before = cue_before(text, start)
    if following in _UNITS:
        return Cue("other", True)
    return Cue("phone", True) if following in _LABELS and not before.adjacent else before


@lru_cache(maxsize=16_384)
def kinds_in(word: str) -> frozenset[str]:
    """What a label with this word in it could name. It spares most lines a closer look."""
    kinds = {_kind_of(part) for part in _WORD.findall(_NO_CUE.sub(" ", word))}
    kinds.update(["secret"] if _PERSONAL_WORD.search(word) else [])
    return frozenset(kinds - {""})


@lru_cache(maxsize=4096)
def label_of(name: str) -> str:
    """What a column or field of this folded name holds: a cue's kind, "password" or "secret"."""
    if secret := _SECRET_FIELD.search(name):
        return "password" if secret["password"] else "secret"
    words = _WORD.findall(_NO_CUE.sub(" ", _PERSONAL_ID.sub(" ssn", name)))
    if len(words) > 1 and words[-1] in ("at", "on"):  # As in "phone_verified_at".
        return "other"
    kinds = [_kind_of(word) for word in words if word in _FIELDS or word not in _MEANINGS]
    return next(filter(None, reversed(kinds)), "")
