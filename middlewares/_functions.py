"""The functions that users give to factories."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from inspect import signature
from typing import Any, TypeAlias

from pipeline import Context, Crashed, resolved

Predicate: TypeAlias = Callable[[Context, Any], Awaitable[bool | None] | bool | None]


def check_function(fn: Any, what: str, *parameters: str) -> None:
    """Refuse now what could not be called later."""
    try:
        with suppress(ValueError):  # Some built-ins, such as `deque.append`, show no signature.
            signature(fn).bind(*parameters)
    except TypeError:
        raise TypeError(f"{what} must be a function of ({', '.join(parameters)}).") from None


def name_of(fn: object) -> str:
    """What to show for a function among a layer's options."""
    return getattr(fn, "__name__", type(fn).__name__)


async def verdict(layer: str, predicate: Predicate, ctx: Context, value: Any) -> bool | Crashed:
    """What a predicate says. Only `True` allows, since a `Failure` or a `Denied` is truthy too."""
    said = await resolved(predicate(ctx, value))
    if said is None or isinstance(said, bool):
        return bool(said)
    message = f"The predicate of {layer} returned {type(said).__name__}. Expected True or False."
    return Crashed(message, layer=layer)
