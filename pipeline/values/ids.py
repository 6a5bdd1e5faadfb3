"""Ids for runs and calls."""

import os
from random import Random

_random = Random()  # Our own, so that an application's `random.seed` cannot repeat an id.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def new_id() -> str:
    """An id that is unique, and no secret."""
    return _random.getrandbits(96).to_bytes(12).hex()
