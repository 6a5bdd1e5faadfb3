"""The options that factories take: how each kind is checked, and how it is shown."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from inspect import signature
from math import inf
from typing import Any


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


def check_type(kind: type, **options: object) -> None:
    """Refuse an option of another type, such as a "false" from the environment for a bool."""
    for name, value in options.items():
        if not isinstance(value, kind):
            raise TypeError(f"`{name}` must be a {kind.__name__}, not {_shown(value)}.")


def check_choice(choices: Sequence[str], **options: object) -> None:
    """Refuse an option that is none of the choices."""
    for name, value in options.items():
        if value not in choices:
            raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}.")


def check_function(fn: Any, what: str, *parameters: str) -> None:
    """Refuse now what could not be called later."""
    try:
        with suppress(ValueError):  # Some built-ins, such as `deque.append`, show no signature.
            signature(fn).bind(*parameters)
    except TypeError:
        raise TypeError(f"{what} must be a function of ({', '.join(parameters)}).") from None


def read_limits(**options: int | None) -> dict[str, int]:
    """Those of the counts that were given, which must be one at least."""
    limits = {name: limit for name, limit in options.items() if limit is not None}
    if not limits:
        raise ValueError(f"There is no limit. Give `{'` or `'.join(options)}`, or both.")
    check_counts(**limits)
    return limits


def read_names(names: object, otherwise: str) -> list[str]:
    """A list of names. For anything else, one bare name too, the error says `otherwise`."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        listed = list(names)
        if all(isinstance(name, str) and name.strip() for name in listed):
            return listed
    raise TypeError(otherwise)


def given(**options: object) -> dict[str, object]:
    """The options that are worth showing beside a layer's name."""
    return {name: value for name, value in options.items() if value}


def name_of(fn: object) -> str:
    """What to show for a function."""
    return getattr(fn, "__name__", type(fn).__name__)


def _shown(value: object) -> str:
    # A misplaced argument may be a URL with a password.
    return repr(value) if isinstance(value, int | float) else f"a {type(value).__name__}"
