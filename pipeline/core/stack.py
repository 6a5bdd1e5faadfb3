"""Layers in order, as a value that can be joined, edited, and put round a handler."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Generic, overload

from attrs import frozen

from pipeline.core.blocking import is_async, resolved
from pipeline.core.context import Context
from pipeline.core.layer import (
    Handler,
    Layer,
    Middleware,
    Outcome,
    P,
    R,
    as_layer,
    check_arity,
    edited,
    name_of,
    only,
)
from pipeline.core.links import chain, innermost
from pipeline.values.display import Drawn
from pipeline.values.messages import ToolCall


@frozen(init=False, repr=False)
class Stack(Drawn, Sequence[Layer[P, R]], Generic[P, R]):
    """Layers in order, the first outermost. A stack is itself a middleware.

    >>> from middlewares import cache, retry
    >>> [layer.name for layer in Stack(retry()).insert(cache(), before="retry")]
    ['cache', 'retry']
    """

    layers: tuple[Layer[P, R], ...]

    def __init__(self, *middlewares: Middleware[P, R]) -> None:
        layers: list[Layer[P, R]] = []
        for middleware in middlewares:
            if isinstance(middleware, Stack):
                layers += middleware.layers
            else:
                layers.append(layer := as_layer(middleware))
                hint = "If it is a factory, call it. Lift a smaller function with before or after."
                check_arity(layer.source, ("ctx", "payload", "next"), hint)
        object.__setattr__(self, "layers", tuple(layers))

    def wrap(self, handler: Handler[P, R]) -> Handler[P, R]:
        """A handler that runs `handler` inside these layers, and raises only cancellation."""
        plain: Any = handler
        call = plain if is_async(plain) else lambda *args: resolved(plain(*args))

        @cache
        def composed(kind: type) -> Handler[P, R]:
            return chain(self.layers, innermost(call, kind, name_of(handler)), kind)

        def judged(asked: object) -> Handler[Any, R]:
            """The handler, behind the policies again if a layer has changed the call."""
            last: Handler[Any, R] = innermost(call, ToolCall, name_of(handler))
            policies = only(self, lambda layer: "policy" in layer.roles)
            again: Handler[Any, R] = chain(policies, last, ToolCall)

            async def final(ctx: Context, made: ToolCall) -> Outcome[R]:
                return await (last if made is asked else again)(ctx, made)

            return final

        async def wrapped(ctx: Context, payload: P) -> Outcome[R]:
            kind: type = type(payload)
            run = chain(self, judged(payload), kind) if kind is ToolCall else composed(kind)
            return await run(ctx, payload)

        wrapped.innermost = getattr(handler, "innermost", handler)  # type: ignore[attr-defined]
        return wrapped

    async def __call__(self, ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        return await chain(self.layers, next, type(payload))(ctx, payload)

    def __add__(self, other: "Stack[P, R]") -> "Stack[P, R]":
        return Stack(self, other) if isinstance(other, Stack) else NotImplemented

    @overload
    def __getitem__(self, index: int) -> Layer[P, R]: ...
    @overload
    def __getitem__(self, index: slice) -> "Stack[P, R]": ...
    def __getitem__(self, index: int | slice) -> "Layer[P, R] | Stack[P, R]":
        return Stack(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Layer[P, R]]:
        return iter(self.layers)

    def __contains__(self, layer: object) -> bool:
        return layer in self.names or any(layer in (own, own.source) for own in self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"Stack({', '.join(map(repr, self.layers))})"

    @property
    def names(self) -> list[str]:
        """The names of the layers, and of those inside wrappers such as `when`."""
        return list(dict.fromkeys(_names(self.layers)))

    def without(self, name: str) -> "Stack[P, R]":
        """The stack with no layer of this name."""
        return self._edited(name, lambda _: ())

    def replace(self, name: str, layer: Middleware[P, R]) -> "Stack[P, R]":
        """The stack with `layer` in place of each one of this name."""
        return self._edited(name, lambda _: Stack(layer))

    def insert(
        self, layer: Middleware[P, R], *, before: str | None = None, after: str | None = None
    ) -> "Stack[P, R]":
        """The stack with `layer` outside the first layer named `before`, or inside the last one
        named `after`. If that one is in a wrapper, `layer` goes beside the wrapper."""
        name = anchor(before, after)
        check_known(name, self.names)
        found = [index for index, own in enumerate(self.layers) if name in _names([own])]
        index = found[0] if after is None else found[-1] + 1
        return Stack(*self.layers[:index], layer, *self.layers[index:])

    def _edited(
        self, name: str, edit: Callable[[Layer[P, R]], Iterable[Layer[P, R]]]
    ) -> "Stack[P, R]":
        check_known(name, self.names)
        return Stack(*edited(self.layers, lambda own: edit(own) if own.name == name else None))


def _names(layers: Iterable[Layer[Any, Any]]) -> Iterator[str]:
    for layer in layers:
        yield layer.name
        yield from _names(layer.parts)


def anchor(before: str | None, after: str | None) -> str:
    """The name that `insert` was given."""
    if (before is None) == (after is None):
        raise TypeError('`insert` takes either before="name" or after="name".')
    return before or after or ""


def check_known(name: str, known: Sequence[str]) -> None:
    """Refuse a name that no layer has."""
    if name not in known:
        raise ValueError(f"No layer is named {name!r}. There are: {', '.join(known) or 'none'}.")
