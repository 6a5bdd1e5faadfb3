"""The personal data detector's speed, in CPU time, and reach: python -m tests.benchmarks.pii"""

import base64
import random
import sysconfig
import textwrap
import time
import uuid
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import phonenumbers

from middlewares import find_pii
from middlewares.pii.finder import StreamSearch, finder

PROSE = " ".join(" ".join(topics.values()).split())  # Python's language reference
NOISE = random.Random(0).randbytes(750_000)
INPUTS = {
    "prose": PROSE.encode("ascii", "ignore").decode(),
    "prose with accents": PROSE.replace("the", "thé"),
    "wrapped prose": textwrap.fill(PROSE[:100_000], 80),
    "a table": "name,phone,total\n" + "Ann,4155550132,12.50\n" * 20_000,
    "JSON": '{"id": 7, "note": "caf\\u00e9\\n", "phone": 4155550132}, ',
    "contact list": "Ann Lee, ann.lee@example.com, +44 20 7946 0958, 10.1.2.3\n",
    "base64": base64.urlsafe_b64encode(NOISE).decode(),
    "hex": NOISE.hex(),
    "one run of digits": "1234567890",
    "spaced digits": "1234 ",
    **{repr(unit): unit for unit in ("a@", "a.", "1.", "1-", "+1 ", "(", "(1", "f:", "ab12 ")},
    **{repr(unit): unit for unit in ("sk-", "eyJ.", "secret=", "://a:", "-----BEGIN ", "1\u200b")},
    **{repr(unit): unit for unit in ("\\", "**a", '["a', "phone,a\n", '"value":"', "password>")},
    **{repr(unit): unit for unit in ("cookie:", "token=a", 'id,ssn\n"', "ghp_", "[1,", '"tel":[')},
}


def seconds(work, text):
    def once():
        started = time.process_time()
        work(text)
        return time.process_time() - started

    return min(once() for _ in range(3))


def sized(unit, length):
    return (unit * (length // len(unit) + 1))[:length]


def stream(text):
    held = StreamSearch(finder())
    for at in range(0, len(text), 4):
        held.feed(text[at : at + 4])


def phones_found(style, sentence):
    """The share of libphonenumber's example numbers, two for each region, that is found whole."""
    regions = sorted(phonenumbers.SUPPORTED_REGIONS)
    examples = [phonenumbers.example_number_for_type(it, kind) for it in regions for kind in (0, 1)]
    numbers = [phonenumbers.format_number(it, style) for it in examples if it]
    found = 0
    for number in numbers:
        text = sentence.format(number)
        found += any(text[span.start : span.end] == number for span in find_pii(text))
    return f"{found}/{len(numbers)}"


def standard_library():
    """What is found in Python's own source, without its tests."""
    left_out = {"site-packages", "test", "tests", "idle_test"}
    paths = Path(sysconfig.get_path("stdlib")).rglob("*.py")
    texts = [path.read_text(errors="replace") for path in paths if left_out.isdisjoint(path.parts)]
    found = Counter(span.kind for text in texts for span in find_pii(text))
    return sum(text.count("\n") for text in texts), dict(found)


def machine_written(rounds=10_000):
    """Lines as lock files and logs have them, with random hashes and ids and nothing personal."""
    rng = random.Random(0)
    for number in range(rounds):
        noise = rng.randbytes(64)
        version = ".".join(str(rng.randrange(top)) for top in (9, 30, 9, 5))
        yield f'"integrity": "sha512-{base64.b64encode(noise).decode()}",'
        yield f'url = "https://a.org/{noise[:30].hex()}/pkg-{version}.tar.gz", size = {number}'
        yield f"example.org/net v0.0.0-20210226172049 h1:{base64.b64encode(noise[:32]).decode()}"
        yield (
            f"2024-06-10 14:32:07,123 call {uuid.UUID(bytes=noise[:16])} took {rng.random()} s "
            f"trace={noise[16:32].hex()} at {1718035200 + number}.{number} n={rng.getrandbits(63)}"
        )


def main():
    print(f"{'input':22}{'MB/s':>8}{'time for 4x the text':>24}")
    for name, unit in INPUTS.items():
        small, large = (seconds(find_pii, sized(unit, n)) for n in (25_000, 100_000))
        print(f"{name:22}{0.1 / large:8.2f}{large / small:23.1f}x")
    per_chunk = seconds(stream, PROSE[:40_000]) / 10_000
    print(f"streamed prose: {per_chunk * 1e6:.0f} µs for a chunk of 4 characters")
    print("lines of the standard library, and what is found there:", *standard_library())
    lines = list(machine_written())
    print(f"false alarms in {len(lines)} lines of locks and logs:", len(find_pii("\n".join(lines))))
    for style in ("INTERNATIONAL", "NATIONAL"):
        for sentence in ("Call me on {} tomorrow.", "Thanks, Ann, {}. See you."):
            found = phones_found(getattr(phonenumbers.PhoneNumberFormat, style), sentence)
            print(f"{style.lower()} phones in {sentence!r}: {found}")


if __name__ == "__main__":
    main()
