"""Writes to state, as values. Being operations, concurrent ones combine instead of overwriting.

A key's prefix gives its scope: `app:`, `user:`, `temp:` (this run) or none (this session).
`private:` keys belong to the session too, but stay out of templates, traces and `Session.state`.
Of those, `private:turn:` keys last for one turn: as `temp:` keys do, but across its pauses too.
"""

from collections.abc import Iterable, Mapping
from math import isfinite
from typing import Any, Literal, TypeAlias

from attrs import field, frozen
from attrs.validators import instance_of

from pipeline.values.frozen import FrozenDict, FrozenList, freeze

PRIVATE = "private:"
TURN = "private:turn:"


@frozen
class Set:
    """Give `key` this value."""

    key: str = field(validator=instance_of(str))
    value: Any = field(converter=freeze)


@frozen
class Add:
    """Add to the number at `key`, which starts at 0."""

    key: str = field(validator=instance_of(str))
    amount: float = 1

    def __attrs_post_init__(self) -> None:
        if not isfinite(self.amount):
            raise ValueError(f"Add({self.key!r}) needs a finite number.")


@frozen
class Append:
    """Add an item to the list at `key`, which starts empty."""

    key: str = field(validator=instance_of(str))
    item: Any = field(converter=freeze)


@frozen
class Delete:
    """Remove `key`, if it is there."""

    key: str = field(validator=instance_of(str))


Effect: TypeAlias = Set | Add | Append | Delete
Scope: TypeAlias = Literal["app", "user", "temp", "session"]
_PREFIXES: dict[str, Scope] = {"app:": "app", "user:": "user", "temp:": "temp"}


def scope_of(key: str) -> Scope:
    """Who shares this key."""
    return _PREFIXES.get(key[: key.find(":") + 1], "session")


def updated(state: Mapping[str, Any], effects: Iterable[Effect]) -> Mapping[str, Any]:
    """Frozen `state` after all the effects. One that does not fit raises `TypeError`."""
    new = dict(state)
    for effect in effects:
        match effect:
            case Set(key, value):
                new[key] = value
            case Delete(key):
                new.pop(key, None)
            case Add(key, amount) if isinstance(number := new.get(key, 0), int | float):
                new[key] = freeze(number + amount)
                if isinstance(new[key], str):  # Infinity, to which nobody could add again.
                    raise TypeError(f"Add takes the number at state key {key!r} out of range.")
            case Append(key, item) if isinstance(items := new.get(key, []), list):
                new[key] = FrozenList([*items, item])
            case _:
                raise TypeError(
                    f"{type(effect).__name__} does not fit the {type(new[effect.key]).__name__} at "
                    f"state key {effect.key!r}. Add needs a number there, and Append a list."
                )
    return FrozenDict(new)


def visible(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Frozen `state` without its private keys."""
    return FrozenDict({key: value for key, value in state.items() if not key.startswith(PRIVATE)})
