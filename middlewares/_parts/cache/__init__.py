"""The parts of `cache`: its keys, where it keeps entries, and the calls under way."""
