"""A stack for each hook point, checked for layers in the wrong place or order."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from attrs import frozen

from pipeline.core.layer import Middleware, P, R
from pipeline.core.order import order_problems, refuse
from pipeline.core.stack import Stack, anchor, check_known
from pipeline.values.display import Drawn
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply
from pipeline.values.verdicts import POINTS, Point

Layers: TypeAlias = Iterable[Middleware[P, R]]


@frozen(init=False, repr=False)
class Hooks(Drawn):
    """The layers at each hook point. In `a + b`, those of `a` are outermost.

    A set-up that would defeat a layer raises `ValueError`. `waive` lists the refusals that you
    have read and do not want, by the names that their messages give.
    """

    run: Stack[Message, Reply]
    agent: Stack[AgentCall, Reply]
    model: Stack[ModelRequest, ModelResponse]
    tool: Stack[ToolCall, ToolResult]
    handoff: Stack[Handoff, Handoff]
    waive: frozenset[str]

    def __init__(
        self,
        *,
        run: Layers[Message, Reply] = (),
        agent: Layers[AgentCall, Reply] = (),
        model: Layers[ModelRequest, ModelResponse] = (),
        tool: Layers[ToolCall, ToolResult] = (),
        handoff: Layers[Handoff, Handoff] = (),
        waive: Iterable[str] = (),
    ) -> None:
        given: tuple[Layers[Any, Any], ...] = (run, agent, model, tool, handoff)
        for point, layers in zip(POINTS, given, strict=True):
            object.__setattr__(self, point, _stack(point, layers))
        if isinstance(waive, str):
            raise TypeError(f"`waive` takes a list, such as [{waive!r}].")
        object.__setattr__(self, "waive", frozenset(waive))
        refuse(order_problems(self.stacks), self.waive)

    @property
    def stacks(self) -> Mapping[Point, Stack[Any, Any]]:
        """Each point's stack."""
        return {point: getattr(self, point) for point in POINTS}

    def map(self, edit: Callable[[Point, Stack[Any, Any]], Layers[Any, Any]]) -> "Hooks":
        """Hooks with `edit(point, stack)` in place of each stack."""
        stacks = {str(point): edit(point, stack) for point, stack in self.stacks.items()}
        return Hooks(**stacks, waive=self.waive)

    def __add__(self, other: "Hooks") -> "Hooks":
        if not isinstance(other, Hooks):
            return NotImplemented
        stacks = {str(point): own + other.stacks[point] for point, own in self.stacks.items()}
        return Hooks(**stacks, waive=self.waive | other.waive)

    def __repr__(self) -> str:
        stacks = (f"{point}={list(stack)}" for point, stack in self.stacks.items() if stack)
        return f"Hooks({', '.join(stacks)})"

    def without(self, name: str) -> "Hooks":
        """The hooks with no layer of this name, on any stack."""
        return self._edited(name, lambda _, stack: stack.without(name))

    def replace(self, name: str, layer: "Middleware[Any, Any] | Hooks") -> "Hooks":
        """The hooks with `layer` in place of each one of this name."""
        return self._edited(name, lambda point, own: own.replace(name, _at(point, layer)), layer)

    def insert(
        self,
        layer: "Middleware[Any, Any] | Hooks",
        *,
        before: str | None = None,
        after: str | None = None,
    ) -> "Hooks":
        """The hooks with `layer` beside the named one, on each stack that has the name."""
        return self._edited(
            anchor(before, after),
            lambda point, stack: stack.insert(_at(point, layer), before=before, after=after),
            layer,
        )

    def _edited(
        self,
        name: str,
        edit: Callable[[Point, Stack[Any, Any]], Stack[Any, Any]],
        added: object = None,
    ) -> "Hooks":
        check_known(name, sorted({own for stack in self.stacks.values() for own in stack.names}))
        for point, stack in added.stacks.items() if isinstance(added, Hooks) else ():
            if stack and name not in self.stacks[point].names:
                raise ValueError(
                    f"{stack.names[0]} goes on the `{point}` stack, which has no {name!r} to place "
                    "it by. Join the hooks with +, or edit one stack at a time."
                )
        return self.map(lambda point, stack: edit(point, stack) if name in stack.names else stack)


def _at(point: Point, layer: Middleware[Any, Any] | Hooks) -> Middleware[Any, Any]:
    return layer.stacks[point] if isinstance(layer, Hooks) else layer


def _stack(point: Point, layers: Layers[P, R]) -> Stack[P, R]:
    if not isinstance(layers, Iterable):
        raise TypeError(f"Hooks({point}=...) takes a list of layers. Put it in [brackets].")
    stack = layers if isinstance(layers, Stack) else Stack(*layers)
    for layer in stack:
        if point not in layer.points:
            fits = " or ".join(f"`{fit}`" for fit in layer.points)
            raise TypeError(f"{layer!r} cannot go on the `{point}` stack. Move it to {fits}.")
    return stack


NO_HOOKS = Hooks()
