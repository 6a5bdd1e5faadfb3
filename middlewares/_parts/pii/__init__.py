"""The parts that `find_pii`, `redact` and `mask` share."""
