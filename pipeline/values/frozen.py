"""JSON data that cannot be changed, and still passes for plain dicts and lists."""

import json
from collections.abc import Callable, Mapping
from itertools import repeat
from math import isfinite
from typing import Any, NoReturn, Self

from pipeline.values.failures import LimitExceeded

MAX_DEPTH = 64
MAX_SIZE = 32 * 2**20  # Characters. Each item of a list or dict counts as ITEM_SIZE of them.
ITEM_SIZE = 32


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
_SHARED = frozenset({type(None), bool, int, FrozenDict, FrozenList})


def freeze(value: Any) -> Any:
    """A deep, frozen, JSON-safe copy. What is frozen already is shared.

    Dates, sets, dataclasses, pydantic models and the like become their JSON form. Data past
    64 levels or 32 Mi characters raises `LimitExceeded`.
    """
    return value if type(value) in _SHARED else _freeze(value, MAX_DEPTH, [MAX_SIZE])


def freeze_mapping(value: Mapping[str, Any]) -> Mapping[str, Any]:
    """`freeze`, for fields that must hold a JSON object."""
    if type(value) is FrozenDict:
        return value
    frozen = _freeze(value, MAX_DEPTH, [MAX_SIZE])
    if type(frozen) is not FrozenDict:
        raise TypeError(f"Expected a dict, not {type(value).__name__}.")
    return frozen


def _freeze(value: Any, depth: int, room: list[int]) -> Any:
    kind = type(value)
    if kind is str:
        room[0] -= len(value)
    elif kind is dict or kind is list or kind is tuple:
        room[0] -= ITEM_SIZE * len(value)
    elif kind is float:
        return value if isfinite(value) else json.dumps(value)  # JSON has no NaN or Infinity.
    else:
        return value if kind in _SHARED else _freeze(_as_json(value), depth, room)
    if room[0] < 0:
        raise _too_large()
    if kind is str:
        return value
    if not depth:
        raise LimitExceeded(
            f"A value is nested over {MAX_DEPTH} levels deep, or contains itself. Flatten it."
        )
    if kind is not dict:
        return FrozenList(map(_freeze, value, repeat(depth - 1), repeat(room)))
    items = {}
    for key, item in value.items():
        name = key if type(key) is str else as_text(freeze(key))
        room[0] -= len(name)
        if room[0] < 0:
            raise _too_large()
        if name in items:
            raise TypeError("Two keys of a dict are the same once written as text. Rename one.")
        items[name] = item if type(item) in _SHARED else _freeze(item, depth - 1, room)
    return FrozenDict(items)


def _too_large() -> LimitExceeded:
    return LimitExceeded(
        f"A value is over the limit of {MAX_SIZE:,} characters or {MAX_SIZE // ITEM_SIZE:,} "
        "items. Keep large data in an artifact, and pass its name."
    )


def _as_json(value: object) -> object:
    from pydantic_core import to_jsonable_python

    try:
        return to_jsonable_python(value, bytes_mode="base64", fallback=_fields)
    except ValueError as error:
        raise TypeError(f"A {type(value).__name__} cannot be written as JSON.") from error


def _fields(value: Any) -> object:
    import attrs

    if isinstance(value, Mapping):
        return dict(value)
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if hasattr(value, "tolist"):  # Arrays and their scalars.
        return value.tolist()
    raise TypeError(
        f"A {type(value).__name__} cannot be written as JSON. Use a dict, dataclass or pydantic "
        "model, or pass live objects as `deps`."
    )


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


def as_text(value: object) -> str:
    """A string as it is, and other JSON data as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
