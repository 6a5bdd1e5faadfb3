"""The one message for a library that is not installed."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import a library that comes with one of hookstack's extras, or say how to get it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # The library is there, and something that it needs is not.
        raise ModuleNotFoundError(
            f"This needs `{module}`. Install hookstack[{extra}].", name=error.name
        ) from None
