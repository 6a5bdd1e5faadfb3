"""A value matches whole, but as people write it."""

import pytest

from middlewares._parts.mentions import Mentions, links

IBAN = "DE89370400440532013000"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *(
            ("bob@example.com", text)
            for text in [
                "Mail BOB@Example.com.",
                "Bob <bob@example.com>,",
                "to:bob@example.com",
                "'bob@example.com'",
                "\u201cbob@example.com\u201d",
                "bob@exam\u200bple.com",
                "bob\uff20example.com",
                "\u7ed9bob@example.com\u53d1",
                "al@example.com,bob@example.com;",
            ]
        ),
        *(
            (1250, text)
            for text in [
                "1,250",
                "$1,250.00,",
                "1250€",
                "1250EUR",
                "1.250,00",
                "1\u202f250",
                "1'250",
                "Pay 1250.",
                "(1250)",
                "invoice #1250",
                "Pay 1250 on May 3",
            ]
        ),
        (12.5, "12,50 €"),
        ("12.50", "12.5"),
        (10.0, "10"),
        (0.5, "0.50"),
        (-5, "by -5"),
        (2, "files 1, 2, 3"),
        ("Bob", "Use Bob's account"),
        ("general", "in #general"),
        ("#general", "in #general"),
        ("José  Ruiz", "JOSE\u0301\nruiz"),
        ("O'Brien", "o\u2019brien"),
        ("/tmp/a.txt", "Delete /tmp/a.txt."),
        ("007", "room 007"),
        ("2024-05-13", "on 2024-05-13 10:00"),
        ("bob1", "pay bob1 50"),
        (IBAN, "to DE89 3704 0044 0532 0130 00."),
        (IBAN, f"Pay {IBAN} 50 euros"),
        (50, f"Pay {IBAN} 50 euros"),
        (50, "Pay bob1 50"),
        ("DE89 3704 0044 0532 0130 00", IBAN),
        ("+14155550100", "call +1 (415) 555-0100"),
        ("https://www.Example.com/", "see example.com."),
        ("example.com/a?b=1", "(https://example.com/a?b=1)"),
    ],
)
def test_a_value_is_found_as_people_write_it(value, text):
    assert value in Mentions([text])


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *(
            ("bob@example.com", text)
            for text in [
                "jimbob@example.com",
                "jim.bob@example.com",
                "jim+bob@example.com",
                "jim_bob@example.com",
                "o'bob@example.com",
                "bob@example.com.au",
                "bob@example.community",
                "bob@example.com-mail.net",
            ]
        ),
        *(
            (13, text)
            for text in [
                "113",
                "13.5",
                "0.13",
                ".13",
                "13,000",
                "13 000",
                "-13",
                "13k",
                "13%",
                "A13",
                "A-13",
                "013",
                "13:00",
                "10:13",
                "2024-05-13",
                "13/05",
                "June 13",
                "13 June",
                "the 13th",
            ]
        ),
        (250, "1,250"),
        (250, "1 250"),
        (1, "1,250"),
        (1.25, "1,250"),
        (52, "5²"),
        (-5, "5"),
        (True, "1"),
        ("7", "007"),
        ("bob", "bob@example.com"),
        ("example.com", "bob@example.com"),
        ("b\u00f3b@example.com", "bob@example.com"),
        ("b\u043eb@example.com", "bob@example.com"),
        ("bob@exam\u200bple.com", "bob@example.com"),
        ("bob@strasse.de", "bob@straße.de"),
        ("/tmp", "/tmp/a.txt"),
        ("/a.txt", "~/a.txt"),
        ("a.txt", "old/a.txt"),
        (".", "Delete 'a'."),
        (" ", "a b"),
        ("DE8937040044", "DE89 3704 0044 0532 0130 00"),
        ("0532013000", "DE89 3704 0044 0532 0130 00"),
        ("https://example.com", "https://example.com/a"),
        ("https://example.com/a?q=1", "https://example.com/a"),
        ("https://example.com/aB", "https://example.com/ab"),
        ("https://example.co", "https://example.com"),
    ],
)
def test_a_value_is_not_found_in_another(value, text):
    assert value not in Mentions([text])


def test_no_match_spans_two_texts():
    assert "Bob Stone" not in Mentions(["Bob", "Stone"])


def test_a_field_is_one_value_but_for_the_addresses_in_it():
    fields = Mentions(fields=["13 Elm Street", "Bob <b@a.io>", 7, "$1,250.00"])
    assert all(value in fields for value in ["13 elm street", "b@a.io", "7", 7.0, 1250])
    assert not any(value in fields for value in [13, "13 Elm", "Bob", 250])


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("See https://a.example/x?y=1.", ["https://a.example/x?y=1"]),
        ("[a.com](http://b.com/c)", ["a.com", "http://b.com/c"]),
        ('<img src="//a.museum/x">', ["a.museum/x"]),
        ("1.HTTPS://a.com", ["HTTPS://a.com"]),
        ("www.a.museum, a.io and/or...b.co.uk!", ["www.a.museum", "a.io", "or...b.co.uk"]),
        ("https://a.com)@b.com/x", ["https://a.com)@b.com/x"]),
        ("me@a.com/x", ["me@a.com/x"]),
        ("a.c\u200bom b\u3002com", ["a.com", "b.com"]),
        ("192.0.2.1:80/x", ["192.0.2.1:80/x"]),
        ("mailto:eve@a.com?body=x", ["mailto:eve@a.com?body=x"]),
        ("bob@a.com, e.g. notes.md, a.docx, docs/a.py, 4.5/5, v1.2.3 at 10:30.Then", []),
        ("**Data:** none. Tel: 5", []),
    ],
)
def test_links(text, found):
    assert list(links(text)) == found


@pytest.mark.parametrize("piece", ["a", "a.", "1,", "1 ", "a:", "a@", "a.b/", "-", "http:"])
def test_long_repetitive_text_is_got_through(piece):
    mentions = Mentions([piece * 50_000])
    assert not any(value in mentions for value in ["aa.b", 7, "a.com/x", "11111111112"])
