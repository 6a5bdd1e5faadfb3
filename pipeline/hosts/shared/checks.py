"""What is refused before any call is made."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.core.hooks import Hooks, stacks_of


def check(hooks: Hooks, host: str, reason: str) -> None:
    """Refuse layers at the hook points that a host does not offer, rather than skip them."""
    if not isinstance(hooks, Hooks):
        raise TypeError(f"Expected Hooks(model=[...], tool=[...]), not a {type(hooks).__name__}.")
    for point, stack in stacks_of(hooks).items():
        if stack and point not in ("model", "tool"):
            names = ", ".join(layer.name for layer in stack)
            raise ValueError(
                f"{host} has no `{point}` hook point, as {reason}, so {names} would never run. "
                "Move it to `model` or `tool`, or use our Runner."
            )


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Name the extra to install, if an import inside fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"pipeline.hosts.{extra} needs {error.name}: pip install 'hookstack[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error
