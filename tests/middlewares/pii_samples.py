"""Model-written samples, with each personal value between « and »."""

import re

# Joined here so that secret scanners leave this file alone.
KEY = "sk-" + "proj-Ab3dE6gH9jK2mN5pQ8sT1vW4"
JWT = "eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxIn0.c2lnbmF0dXJl-_x"
PEM = (
    "-----BEGIN RSA "
    + "PRIVATE KEY-----\nMIIBOgIBAAJBAKj3\n4+x/Yz==\n-----END RSA PRIVATE KEY-----"
)

PERSONAL = {
    "email": [
        "Write to «bob@example.com».",
        "<«Bob.O'Neil+news@Mail.Example.co.uk»>, '«a@b.io»' or **«c_d@e-f.org»**",
        "mailto:«bob@example.com»?subject=hi",
        r'"To:\n«bob@example.com»"',
        "https://example.com/?to=«bob%40example.com»&a=1",
        "«r&d@acme.com», &«ann_b.com#EXT#@acme.com» and ?a=1&to=«bob@example.com»",
        "Well...«bob@example.com»",
        "«josé.muñoz@correo.es» «jose\u0301@exa\u0308mple.de» «иван@пример.рф»",
        "请联系«bob@example.com»谢谢",
        "«ｂｏｂ＠ｅｘａｍｐｌｅ．ｃｏｍ»",
        "«bob@exa\u200bmple.com»",
    ],
    "phone": [
        "Try «(555) 123-4567» or «555.123.4567».",
        "(«555-123-4567»)",
        "Try «(415)  555-2671» or «415  555  2671».",
        "«555-123-4567» «555-987-6543» 24 hours a day",
        "«1-800-555-0199 ext. 12», «001-555-123-4567x890»",
        "«+44 20 7946 0958» 24 hours a day",
        "«+44 (0)20 7946 0958», «(+33) 1 23 45 67 89», «+ 49 30 901820», «+14155552671»",
        "«+91 98765 43210» «+81-3-1234-5678» / «+55 (11) 91234-5678»",
        "«020 7946 0958», «06.12.34.56.78», «0412 345 678», «030 / 12345678»",
        "Room B12 «020 7946 0958» 5pm",
        "Call me on «555 0123».",
        "Ask about your order at «555-123-4567», or ticket «(555) 123-4567».",
        r"Ann\n«555-123-4567»\n",
        "TEL«5551234567»",
        "My number is «9876543210». Mi número es «612 34 56 78».",
        '{"phoneNumber": "«3125550144»"}',
        "«212/555-0187» or «212 - 555 - 0187»",
        "TELÉFONO: «612 345 678»",
        "电话：«13812345678»。",
        "«61 234 56 78» (home)",
        "«＋８１　３－１２３４－５６７８» «555\u2011123\u20114567»",
        "«+33\u00a01\u202f23\u00a045\u00a067\u00a089»",
        "\u202a«+1 415 555 2671»\u202c «+٩٧١ ٥٠ ١٢٣ ٤٥٦٧»",
    ],
    "card": [
        "«4111 1111 1111 1111», «5500-0000-0000-0004», «378282246310005», «3782 822463 10005»",
        "«4111 1111 1111 1111» 12/29 123",
        "«4111111111111111» 123",
        "card «4111 1111 1111 1111» «5500 0000 0000 0004»",
        "For the order: «4111 1111 1111 1111»",
        "bob,«4111111111111111»,12",
        "My card number is «1234 5678 9012 3456».",
    ],
    "iban": [
        "«DE89370400440532013000» or «gb82west12345698765432»",
        "Pay «BE68 5390 0754 7034» from «GB82 WEST 1234 5698 7654 32» today",
        "«DE89  3704  0044  0532  0130  00»",
        "«MT84 MALT 0110 0001 2345 MTLC AST0 01S»",
        "IBAN: «DE00 3704 0044 0532 0130 00» has a typo",
    ],
    "ssn": [
        "«078-05-1120» 1985",
        "Social Security number: «078 05 1120»",
        "ssn=«078051120»",
        "Tax ID: «078-05-1120»",
    ],
    "ip": [
        "«192.168.1.10»:8080, «10.0.0.0»/8 and «10.0.0.1»-«10.0.0.9».",
        "«2001:DB8::8a2e:370:7334», [«fe80::1»]:80 and source:«2001:db8:0:0:0:0:2:1».",
        "«::ffff:192.0.2.1»",
    ],
    "secret": [
        f"OPENAI_API_KEY=«{KEY}»",
        f"Use «{JWT}».",
        f"Here:\n«{PEM}»\nDone.",
        f"«{PEM[:50]}»",
        "«AKIA" + "IOSFODNN7EXAMPLE» «ghp_" + "a1B2" * 9 + "» «AIza" + "Sy-_9" * 7 + "»",
        "«xoxb-" + "123456789012-abcdefABCDEF» «sk_live_" + "4eC39HqLyjWDarjtT1zdp7dc»",
        "Authorization: Bearer «0123456789abcdef0123»",
        'My password is «hunter22». {"api_key": "«0123456789abcdef»"}',
        "connect(password='«letmein»')",
        "password: «Tr0ub4dor&3» or ?pwd=«hunter22»&user=bob",
        """PASSWORD = "«it's two words»" here""",
        "CI_TOKEN=«0123456789abcdef» AccountKey=«0123456789abcdef==»;",
        "password      = «hunter22»\npwd:\t«hunter22»\nAPI  key  :  «0123456789abcdef»",
        "Authorization:\tBearer\t«0123456789abcdef0123»",
        "auth token: «0123456789abcdef»",
        "API key: «0123456789abcdef»",
        "postgres://app:«s3cret»@db.example.com/main",
    ],
}

HARMLESS = [
    "",
    "Order 555-123-4567 and part 078-05-1120 have shipped.",
    "Call me on 2025-03-14 at 14:30, or on 14.03.2025.",
    "Call me about invoice 12345678.",
    "Phone sales reached 12000000 units, up +12.345678 points.",
    "4111 1111 1111 1112 fails its checksum.",
    "Version 2.4.10.1, lib>=1.2.3.4, v1.2.3.4, 1.2.3.4.5 and 300.1.1.1",
    "std::vector, items[1::2], 12:34:56 and aa:bb:cc:dd:ee:ff",
    "logo@2x.png, @bob, pkg@1.2.3, git@example.com:a/b.git",
    "A risk-based-approach-to-2024-planning and sk-learn-for-absolute-beginners in Asia.",
    "The password is required. password = read_password() and the secret is patience.",
    "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----",
    'PWD=/home/user1 nextPageToken=0123456789abcdef input("Password: ") max_tokens=4096',
    "Smith (2019) 123-145, on Chrome/120.0.0.0, orderNumber 555-123-4567",
    "2+20000000 at 12:00:07 +0200 1234",
    "1,234,567,890 and 1700000000 and 0.123456789012345",
    "[EMAIL REDACTED] [PHONE_1] password: [SECRET REDACTED]",
]


def unmarked(sample):
    return re.sub("[«»]", "", sample)


TEXTS = [unmarked(sample) for samples in PERSONAL.values() for sample in samples] + HARMLESS
