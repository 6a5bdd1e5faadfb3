"""The personal data detector's speed, in CPU time, and reach: python -m tests.benchmarks.pii"""

import base64
import random
import time
from pydoc_data.topics import topics

import phonenumbers

from middlewares import find_pii
from middlewares.pii.finder import StreamSearch, finder

PROSE = " ".join(" ".join(topics.values()).split())  # Python's language reference
NOISE = random.Random(0).randbytes(750_000)
INPUTS = {
    "prose": PROSE.encode("ascii", "ignore").decode(),
    "prose with accents": PROSE.replace("the", "thé"),
    "contact list": "Ann Lee, ann.lee@example.com, +44 20 7946 0958, 10.1.2.3\n",
    "base64": base64.urlsafe_b64encode(NOISE).decode(),
    "hex": NOISE.hex(),
    "one run of digits": "1234567890",
    "spaced digits": "1234 ",
    **{repr(unit): unit for unit in ("a@", "a.", "1.", "1-", "+1 ", "(", "(1", "f:", "ab12 ")},
    **{repr(unit): unit for unit in ("sk-", "eyJ.", "secret=", "://a:", "-----BEGIN ", "1\u200b")},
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


def main():
    print(f"{'input':22}{'MB/s':>8}{'time for 4x the text':>24}")
    for name, unit in INPUTS.items():
        small, large = (seconds(find_pii, sized(unit, n)) for n in (100_000, 400_000))
        print(f"{name:22}{0.4 / large:8.1f}{large / small:23.1f}x")
    per_chunk = seconds(stream, PROSE[:40_000]) / 10_000
    print(f"streamed prose: {per_chunk * 1e6:.0f} µs for a chunk of 4 characters")
    for style in ("INTERNATIONAL", "NATIONAL"):
        for sentence in ("Call me on {} tomorrow.", "Thanks, Ann, {}. See you."):
            found = phones_found(getattr(phonenumbers.PhoneNumberFormat, style), sentence)
            print(f"{style.lower()} phones in {sentence!r}: {found}")


if __name__ == "__main__":
    main()
