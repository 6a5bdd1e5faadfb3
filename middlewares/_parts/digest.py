"""Keys for back ends."""

import json
from hashlib import sha256

# Escaped to ASCII, an emoji would read the same as its two surrogates.
_as_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True, check_circular=False).encode


def digest(*values: object) -> str:
    """A short name for JSON values. It shows none of them, and no other values have it."""
    return sha256(_as_json(values).encode("utf-8", "surrogatepass")).hexdigest()
