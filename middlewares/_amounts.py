"""Checks of the numbers that factories take."""

from math import inf


def check_counts(**options: object) -> None:
    """Refuse an option that is not a whole number from 1 up."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"`{name}` must be a whole number, 1 or more, not {_shown(value)}.")


def check_seconds(*, zero: bool = False, **options: object) -> None:
    """Refuse an option that is not a length of time, which may be `zero` only if that is said."""
    for name, value in options.items():
        is_time = isinstance(value, int | float) and 0 <= value < inf
        if isinstance(value, bool) or not is_time or not (value or zero):
            least = "0 or more" if zero else "over 0"
            raise ValueError(f"`{name}` must be a number of seconds, {least}, not {_shown(value)}.")


def _shown(value: object) -> str:
    # A misplaced argument may be a URL with a password.
    return repr(value) if isinstance(value, int | float) else f"a {type(value).__name__}"
