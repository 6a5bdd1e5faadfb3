"""Set-ups that would defeat a layer. Each has a name, by which a user can waive its refusal."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from pipeline.core.layer import Layer, leaves, matches
from pipeline.core.stack import Stack
from pipeline.values.verdicts import POINTS, Point


class Problem(NamedTuple):
    """`message` gives the cause and the cure."""

    name: str
    message: str


def refuse(problems: Iterable[Problem], waived: Collection[str]) -> None:
    """Raise `ValueError` for the problems that are not waived, if there are any."""
    lines = [
        f"{message} If you mean it, pass Hooks(waive=[{name!r}])."
        for name, message in dict.fromkeys(problems)
        if name not in waived
    ]
    if lines:
        raise ValueError("\n".join(lines))


def misordered(stack: Stack[Any, Any], point: Point | None = None) -> Iterator[Problem]:
    """Each case of a layer that is outside one which it declared it must be inside."""
    layers = list(leaves(stack))
    for index, outer in enumerate(layers):
        for inner in layers[index + 1 :] if outer.inside else ():
            cure = f"List {inner.name} before {outer.name}."
            yield from _objections(outer, inner, ("", "*:", "any:", f"{point}:"), point, cure)


def order_problems(stacks: Mapping[Point, Stack[Any, Any]]) -> Iterator[Problem]:
    """What is misordered on each stack, and between one stack and another."""
    for point, stack in stacks.items():
        yield from misordered(stack, point)
        for other in POINTS:
            encloses = point in ("run", "agent") and POINTS.index(point) < POINTS.index(other)
            prefixes = ("*:", "any:") if encloses else ("any:",) if other != point else ()
            for outer, inner in product(leaves(stack), leaves(stacks[other])):
                cure = f"Move {outer.name} to the `{other}` stack, after {inner.name}."
                yield from _objections(outer, inner, prefixes, point, cure)


def _objections(
    outer: Layer[Any, Any],
    inner: Layer[Any, Any],
    prefixes: Iterable[str],
    point: Point | None,
    cure: str,
) -> Iterator[Problem]:
    if not outer.inside or _on_different_tools(outer, inner):
        return
    where = f"On the `{point}` stack, " if point else ""
    for prefix, role in product(prefixes, (inner.name, *inner.roles)):
        if (reason := outer.inside.get(prefix + role)) is not None:
            message = f"{where}{outer.name} is outside {inner.name}: {reason.rstrip('.')}. {cure}"
            yield Problem(f"{outer.name}-outside-{inner.name}", message)


def _on_different_tools(one: Layer[Any, Any], other: Layer[Any, Any]) -> bool:
    pairs = list(product(one.tools, other.tools))
    return bool(pairs) and not any(
        matches(a, b) or matches(b, a) or ("*" in a and "*" in b) for a, b in pairs
    )
