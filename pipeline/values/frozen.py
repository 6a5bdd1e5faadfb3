"""JSON data that cannot be changed, and still passes for plain dicts and lists."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import chain
from math import isfinite, prod
from typing import Any, NoReturn, Self

import attrs

from pipeline.values.failures import LimitExceeded

MAX_DEPTH = 64
MAX_SIZE = 32 * 2**20  # Characters. Each item of a list or dict counts as ITEM_SIZE of them.
ITEM_SIZE = 32
MAX_DIGITS = 4300  # Python neither writes nor reads a longer number as text.


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "This value is frozen. Make a new one, as in attrs.evolve(call, args={**call.args, ...}), "
        "take a plain copy with thaw(value), or write state with `await ctx.apply(Set(...))`."
    )


class FrozenDict(dict[str, Any]):
    """A dict with no mutators. Only `freeze` makes one from data that is not yet frozen."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def __deepcopy__(self, _: object) -> Self:
        return self


class FrozenList(list[Any]):
    """A list with no mutators."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)

    def __deepcopy__(self, _: object) -> Self:
        return self


EMPTY: Mapping[str, Any] = FrozenDict()
_NESTED = (dict, list)
_FROZEN = frozenset({type(None), bool, FrozenDict, FrozenList})
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_TOO_LONG = 10**MAX_DIGITS


def freeze(value: Any) -> Any:
    """A deep, frozen, JSON-safe copy. What is frozen already is shared.

    Dates, sets, generators, dataclasses, pydantic models and the like become their JSON form. Data
    past 64 levels or 32 Mi characters, or a number of over 4,300 digits, raises `LimitExceeded`.
    """
    return value if type(value) in _FROZEN else _freeze(value, MAX_DEPTH, [MAX_SIZE])


def freeze_mapping(value: Mapping[str, Any]) -> Mapping[str, Any]:
    """`freeze`, for fields that must hold a JSON object."""
    if type(value) is FrozenDict:
        return value
    if type(value) is dict:
        return _freeze_dict(value, MAX_DEPTH, [MAX_SIZE])
    frozen = _freeze(value, MAX_DEPTH, [MAX_SIZE])
    if type(frozen) is not FrozenDict:
        raise TypeError(f"Expected a dict, not {type(value).__name__}.")
    return frozen


def refreeze(data: Any) -> Any:
    """`freeze` without its limits, for JSON data whose parts have each passed them before."""
    if isinstance(data, dict):
        return FrozenDict({key: refreeze(item) for key, item in data.items()})
    if isinstance(data, list | tuple):
        return FrozenList([refreeze(item) for item in data])
    return data if isinstance(data, str | int) else freeze(data)


def _freeze(value: Any, depth: int, room: list[int]) -> Any:
    """`depth` is how many levels are left, and `room` holds how many characters are."""
    kind = type(value)
    if kind is str:
        _spend(room, len(value))
        return value
    if kind is int:
        return value if value.bit_length() < 64 else _long_number(value, room)
    if kind is dict:
        return _freeze_dict(value, depth, room)
    if kind is list or kind is tuple:
        return _freeze_each(value, depth, room)
    if kind is float:
        return value if isfinite(value) else json.dumps(value)  # JSON has no NaN or Infinity.
    if kind is FrozenDict or kind is FrozenList:
        _measure(value, depth + MAX_DEPTH, room)  # So that any frozen value can be wrapped.
    return value if kind in _FROZEN else _freeze_other(value, depth, room)


def _long_number(number: int, room: list[int]) -> int:
    if abs(number) >= _TOO_LONG:
        raise LimitExceeded(f"A number has over {MAX_DIGITS:,} digits. Pass it as text.")
    _spend(room, number.bit_length() // 3)
    return number


def _freeze_each(items: Iterable[Any], depth: int, room: list[int]) -> FrozenList:
    if not depth:
        raise _too_deep()
    frozen = []
    for item in items:  # There may be no end to them.
        _spend(room, ITEM_SIZE)
        frozen.append(_freeze(item, depth - 1, room))
    return FrozenList(frozen)


def _freeze_dict(data: Mapping[Any, Any], depth: int, room: list[int]) -> FrozenDict:
    if not depth:
        raise _too_deep()
    frozen = {}
    for key, item in data.items():
        name = key if type(key) is str else as_text(freeze(key))
        room[0] -= ITEM_SIZE + len(name)
        if room[0] < 0:
            raise _too_large()
        if name in frozen:
            raise TypeError("Two keys of a dict are the same once written as text. Rename one.")
        is_small = type(item) is int and item.bit_length() < 64
        frozen[name] = item if is_small else _freeze(item, depth - 1, room)
    return FrozenDict(frozen)


def _freeze_other(value: Any, depth: int, room: list[int]) -> Any:
    """Containers are opened here, as pydantic would read all that is in them before we could."""
    if isinstance(value, Enum):
        return _freeze(value.value, depth, room)
    if hasattr(type(value), "__pydantic_serializer__"):
        return _freeze(_dumped(value, room), depth, room)
    if isinstance(value, Mapping):
        return _freeze_dict(value, depth, room)
    if isinstance(value, (*_COLLECTIONS, Iterator)):
        return _freeze_each(value, depth, room)
    if is_dataclass(type(value)):
        return _freeze_dict({f.name: getattr(value, f.name) for f in fields(value)}, depth, room)
    if attrs.has(type(value)):
        return _freeze(attrs.asdict(value, recurse=False), depth, room)
    if isinstance(value, bytes | bytearray):
        _spend([room[0]], len(value))
    elif hasattr(value, "tolist"):  # Arrays and their scalars.
        _spend([room[0]], ITEM_SIZE * prod(getattr(value, "shape", ())))
        return _freeze(value.tolist(), depth, room)
    return _freeze(_as_json(value), depth, room)


def _dumped(model: Any, room: list[int]) -> Any:
    """A pydantic model as JSON data, or else with its iterators left unread."""
    try:
        lazy = model.__pydantic_serializer__.to_python(model, by_alias=True, warnings=False)
    except (ValueError, TypeError):  # A set of models, for one, has only a JSON form.
        return _as_json(model)
    return lazy if _measure(lazy, 2 * MAX_DEPTH, [room[0]]) else _as_json(model)


def _measure(value: Any, depth: int, room: list[int]) -> bool:
    """Hold data to the limits without copying it, and say whether it has an iterator in it."""
    if isinstance(value, str | bytes):
        _spend(room, len(value))
        return False
    if not isinstance(value, (dict, *_COLLECTIONS)):
        return hasattr(value, "__next__")
    if not depth:
        raise _too_deep()
    _spend(room, ITEM_SIZE * len(value))
    lazy = False
    for item in chain(value, value.values()) if isinstance(value, dict) else value:
        lazy |= _measure(item, depth - 1, room)
    return lazy


def _spend(room: list[int], size: int) -> None:
    room[0] -= size
    if room[0] < 0:
        raise _too_large()


def _too_large() -> LimitExceeded:
    return LimitExceeded(
        f"A value is over the limit of {MAX_SIZE:,} characters or {MAX_SIZE // ITEM_SIZE:,} "
        "items. Keep large data in an artifact, and pass its name."
    )


def _too_deep() -> LimitExceeded:
    return LimitExceeded(
        f"A value is nested over {MAX_DEPTH} levels deep, or contains itself. Flatten it."
    )


def _as_json(value: object) -> object:
    from pydantic_core import to_jsonable_python

    def unknown(item: object) -> object:
        if item is value:
            raise TypeError(
                f"A {type(item).__name__} cannot be written as JSON. Use a dict, dataclass or "
                "pydantic model, or pass live objects as `deps`."
            )
        return freeze(item)

    try:
        return to_jsonable_python(value, bytes_mode="base64", fallback=unknown)
    except ValueError as error:
        raise TypeError(f"A {type(value).__name__} cannot be written as JSON.") from error


def thaw(value: Any) -> Any:
    """A deep copy of frozen data, as plain dicts and lists."""
    if isinstance(value, dict):
        plain = {**value}
        for key, item in value.items():
            if isinstance(item, _NESTED):
                plain[key] = thaw(item)
        return plain
    if isinstance(value, list):
        return [thaw(item) for item in value]
    return value


def map_strings(value: Any, fn: Callable[[str], str]) -> Any:
    """A plain copy of JSON data with `fn` applied to every string, keys included."""
    if isinstance(value, str):
        return fn(value)
    if isinstance(value, list):
        return [map_strings(item, fn) for item in value]
    if not isinstance(value, dict):
        return value
    mapped: dict[str, Any] = {}
    for key, item in value.items():
        name = fn(key)
        # Two redacted keys may read the same, and neither entry should be lost.
        mapped[f"{name} #{len(mapped) + 1}" if name in mapped else name] = map_strings(item, fn)
    return mapped


def setters(cls: type) -> Any:
    """By field, what sets a slot of a frozen class.

    The values that a turn makes most have their constructors written out with these. That takes a
    third less time than the one attrs would write.
    """
    by_name = {field.name: vars(cls)[field.name].__set__ for field in attrs.fields(cls)}
    return type(f"{cls.__name__}Setters", (), by_name)


def as_text(value: object) -> str:
    """A string as it is, and other JSON data as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
