"""A stack for each hook point, checked for layers in the wrong place or order."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, TypeAlias

from attrs import frozen

from pipeline.core.layer import POINTS, Layer, Middleware, P, Point, R
from pipeline.core.stack import Stack
from pipeline.values.display import Drawn
from pipeline.values.failures import HookWarning
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply

Layers: TypeAlias = Iterable[Middleware[P, R]]


@frozen(init=False, repr=False)
class Hooks(Drawn):
    """The layers at each hook point. In `a + b`, those of `a` are outermost."""

    run: Stack[Message, Reply]
    agent: Stack[AgentCall, Reply]
    model: Stack[ModelRequest, ModelResponse]
    tool: Stack[ToolCall, ToolResult]
    handoff: Stack[Handoff, Handoff]

    def __init__(
        self,
        *,
        run: Layers[Message, Reply] = (),
        agent: Layers[AgentCall, Reply] = (),
        model: Layers[ModelRequest, ModelResponse] = (),
        tool: Layers[ToolCall, ToolResult] = (),
        handoff: Layers[Handoff, Handoff] = (),
    ) -> None:
        given: tuple[Layers[Any, Any], ...] = (run, agent, model, tool, handoff)
        for point, layers in zip(POINTS, given, strict=True):
            object.__setattr__(self, point, _stack(point, layers))
        _warn(order_problems(self))

    def __add__(self, other: "Hooks") -> "Hooks":
        if not isinstance(other, Hooks):
            return NotImplemented
        joined = join(self, other)
        known = order_problems(self) + order_problems(other)
        _warn(problem for problem in order_problems(joined) if problem not in known)
        return joined

    def __repr__(self) -> str:
        stacks = (f"{point}={list(stack)}" for point, stack in stacks_of(self).items() if stack)
        return f"Hooks({', '.join(stacks)})"


def stacks_of(hooks: Hooks) -> dict[Point, Stack[Any, Any]]:
    """Each point's stack."""
    return {point: getattr(hooks, point) for point in POINTS}


def join(outer: Hooks, inner: Hooks) -> Hooks:
    """`outer + inner`, with no warnings."""
    joined = object.__new__(Hooks)
    for point, stack in stacks_of(outer).items():
        object.__setattr__(joined, point, stack + getattr(inner, point))
    return joined


def _stack(point: Point, layers: Layers[P, R]) -> Stack[P, R]:
    if not isinstance(layers, Iterable):
        raise TypeError(f"Hooks({point}=...) takes a list of layers. Put it in [brackets].")
    stack = Stack(*layers)
    for layer in stack:
        if point not in layer.points:
            fits = " or ".join(f"`{fit}`" for fit in layer.points)
            raise TypeError(f"{layer!r} cannot go on the `{point}` stack. Move it to {fits}.")
    return stack


def leaves(layers: Iterable[Layer[Any, Any]]) -> Iterator[Layer[Any, Any]]:
    """The layers in order, with `when` and `fail_open` replaced by what they hold."""
    for layer in layers:
        yield from leaves(layer.parts) if layer.parts else [layer]


def misordered(stack: Stack[Any, Any], point: Point | None = None) -> list[str]:
    """Each case of a layer that is outside one which it declared it must be inside."""
    layers = list(leaves(stack))
    problems = (
        f"{problem} List {inner.name} before {outer.name}."
        for index, outer in enumerate(layers)
        for inner in layers[index + 1 :]
        for problem in _objections(outer, inner, ("", "*:", f"{point}:"))
    )
    return list(dict.fromkeys(problems))


def order_problems(hooks: Hooks) -> list[str]:
    """What is misordered on each stack, and between a stack and those that run inside it."""
    stacks, problems = stacks_of(hooks), []
    for point, stack in stacks.items():
        found = misordered(stack, point)
        for within in POINTS[POINTS.index(point) + 1 :] if point in ("run", "agent") else ():
            found += [
                f"{problem} Move {outer.name} to the `{within}` stack, after {inner.name}."
                for outer, inner in product(leaves(stack), leaves(stacks[within]))
                for problem in _objections(outer, inner, ("*:",))
            ]
        problems += [f"On the `{point}` stack, {problem}" for problem in found]
    return list(dict.fromkeys(problems))


def _objections(
    outer: Layer[Any, Any], inner: Layer[Any, Any], prefixes: Iterable[str]
) -> Iterator[str]:
    for prefix, role in product(prefixes, (inner.name, *inner.roles)):
        if (reason := outer.inside.get(prefix + role)) is not None:
            yield f"{outer.name} is outside {inner.name}: {reason.rstrip('.')}."


def _warn(problems: Iterable[str]) -> None:
    for problem in problems:
        warnings.warn(problem, HookWarning, stacklevel=3)


NO_HOOKS = Hooks()
