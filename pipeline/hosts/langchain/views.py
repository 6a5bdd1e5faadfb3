"""A model or a tool with some methods overridden. It keeps its type, which LangChain looks at."""

from typing import Any, TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)


def subclass(kind: type[M], *overrides: type, **members: Any) -> type[M]:
    """A subclass under the same name, which is what traces show."""
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (*overrides, kind), {"__module__": __name__, **members})  # type: ignore[no-any-return]


def view(original: M, kind: type[M]) -> M:
    """The same object as an instance of `kind`: the two share all their attributes."""
    made = object.__new__(kind)
    for name in BaseModel.__slots__:
        object.__setattr__(made, name, getattr(original, name, None))
    return made
