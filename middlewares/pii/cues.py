"""What the words around a number say that it is."""

import re
from typing import NamedTuple

from middlewares.pii.folding import fold

BEHIND = 80
"""How many characters before a candidate a rule may read."""


def _words(text: str) -> frozenset[str]:
    return frozenset(fold(text).text.split())


_CUES = {
    "phone": """
        phone phones phoned telephone tel ph mobile mob cell cellphone landline fax hotline helpline
        call calls called calling callback dial dialed dialled ring rang text texts texted sms
        whatsapp voicemail message messages answering contact contacted reach reached reachable
        msisdn homephone workphone mobilephone
        teléfono móvil celular llame llamar llámame téléphone portable appelez appeler telefon
        telefonnummer rufnummer handy handynummer mobil cellulare telefone telemóvel telefoon
        telefoonnummer puhelin tlf телефон тел 电话 電話 手机 手機 携帯 전화 휴대폰""",
    "card": """
        card cards creditcard cc ccn pan visa mastercard amex maestro debit credit jcb
        tarjeta carte karte kreditkarte kartennummer carta cartão карта карты
        卡号 信用卡 カード 카드""",
    "ssn": "ssn ssns ss social itin tin taxpayer",
    "iban": "iban ibans bank account acct konto compte cuenta conto rekening",
    "other": """
        order invoice ticket reference ref sku serial tracking parcel shipment label booking case
        confirmation transaction receipt po rma id uuid isbn issn ean upc barcode doi pmid imei
        part item model product policy claim patent license licence passport routing zip postcode
        timestamp epoch checksum hash commit index total amount balance price npi mrn ein vat
        created updated duration size count""",
    "version": """
        version versions ver v rv build release firmware kernel chrome chromium edg firefox safari
        section chapter clause oid""",
}
LOOK_ALIKES = ("other", "version")
_MEANINGS = {word: kind for kind, words in _CUES.items() for word in _words(words)}
_NAMING = _words("no nr num numero is was are s est es ist")
_FILLERS = _words("""
    at on to of me us him her them my our your his their the a an back directly please new security
    for this that mi mon au al unter""")
# These name a phone only as a label right beside the number: "Office: ...", "... (home)".
_LABELS = _words("office home work desk direct mobile cell fax phone tel")
_UNITS = _words("""
    usd eur gbp jpy inr chf dollars euros pounds yen rupees kronor kr bytes bits kb mb gb ns
    seconds milliseconds microseconds km kg miles people users rows records tokens units views
    characters words items""")

_UNSPACED = "|".join(sorted(word for word in _MEANINGS if word >= "\u3000"))
_WORD = re.compile(rf"[a-zа-я]+|{_UNSPACED}")
_PERSONAL_ID = re.compile(r"(?:tax|national|government|personal)[ _]?id\b")
# As fields these are nouns, not ways to call; and "phoneNumber" is two words.
_NO_CUE = re.compile(r"""(?:text|message)s?["']? ?[:=]|numbers?""")
_OWN_NUMBER = re.compile(r"\b(?:my|his|her|your|mi|mio|mon|meu|meine|mijn) (?:new )?num[bm]?er")
_NEXT_WORD = re.compile(r"[ (-]{0,3}([a-z]{1,12})(?![a-z:])")


class Cue(NamedTuple):
    """The kind that a word names, and whether only filler stands between it and the number."""

    kind: str
    adjacent: bool


def cue_before(text: str, start: int) -> Cue:
    """The nearest cue among the few words before `start`."""
    behind = text[max(0, start - BEHIND) : start]
    words = _WORD.findall(_NO_CUE.sub(" ", _PERSONAL_ID.sub(" ssn", behind)))
    words = [word for word in reversed(words) if word not in _NAMING]
    for distance, word in enumerate([word for word in words if word not in _FILLERS][:5]):
        if kind := _MEANINGS.get(word):
            # "Order no. ..." explains a number away, and "your order at ..." does not.
            return Cue(kind, word == words[0] if kind in LOOK_ALIKES else distance == 0)
        if distance == 0 and word in _LABELS and behind.rstrip().endswith(f"{word}:"):
            return Cue("phone", True)
    # "My number is ..." means a phone when nothing says which number it is.
    return Cue("phone" if _OWN_NUMBER.search(behind) else "", False)


def cue_around(text: str, start: int, end: int) -> Cue:
    """The cue for `text[start:end]`, where a unit or a label may also follow."""
    following = match[1] if (match := _NEXT_WORD.match(text, end)) else ""
    if following in _UNITS:
        return Cue("other", True)
    before = cue_before(text, start)
    return Cue("phone", True) if following in _LABELS and not before.adjacent else before
