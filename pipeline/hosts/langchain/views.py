"""A model or a tool with some methods overridden. It keeps its type, which LangChain looks at."""

from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel

from pipeline.hosts.langchain.host import Host

M = TypeVar("M", bound=BaseModel)


def hooked(original: M, overrides: type, host: Host | None) -> M:
    """The object with `overrides` that run `host`'s stack or, with none, the running agent's."""
    if host is None and is_hooked(original) and host_of(original) is None:
        return original
    make = _hooked_class if host else _shared_class
    return view(original, make(type(original), overrides, host))


def is_hooked(value: object, own: bool = False) -> bool:
    """Whether `hooked` made it: with `own`, for a host of its own."""
    return "__hooked__" in vars(type(value)) and not (own and host_of(value) is None)


def host_of(value: Any) -> Host | None:
    """The host that `hooked` was given."""
    return value.__hooked__[1]  # type: ignore[no-any-return]


def unhooked(value: Any) -> Any:
    """The object that `hooked` was given."""
    return view(value, value.__hooked__[0])


def unhooked_from(value: Any, host: Host) -> Any:
    """The object without `host`'s hooks, for a caller that runs those itself."""
    while is_hooked(value) and (host_of(value) or host).hooks is host.hooks:
        value = unhooked(value)
    return value


def _hooked_class(kind: Any, overrides: type, host: Host | None) -> Any:
    if issubclass(kind, overrides):  # Its methods look only at the outermost `__hooked__`.
        return subclass(kind, __hooked__=(kind, host))
    return subclass(kind, overrides, __hooked__=(kind, host))


_shared_class = cache(_hooked_class)


def subclass(kind: Any, *overrides: type, **members: Any) -> Any:
    """A subclass under the same name, which is what traces show."""
    return type(kind)(kind.__name__, (*overrides, kind), {"__module__": __name__, **members})


def view(original: M, kind: type[M]) -> M:
    """The same object as an instance of `kind`: the two share all their attributes."""
    made = object.__new__(kind)
    for name in BaseModel.__slots__:
        object.__setattr__(made, name, getattr(original, name, None))
    return made
