"""The shape of a middleware, and what one may declare about itself."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from inspect import signature
from typing import Any, Generic, Literal, TypeAlias, get_args

from attrs import evolve, field, frozen
from returns.result import Result
from typing_extensions import TypeVar

from pipeline.core.blocking import BlockingContext, is_async
from pipeline.core.context import Context
from pipeline.values.failures import HookError
from pipeline.values.frozen import EMPTY, FrozenDict

P = TypeVar("P", default=Any)  # A lambda says nothing of its payload.
R = TypeVar("R", default=Any)

Outcome: TypeAlias = Result[R, HookError]
Handler: TypeAlias = Callable[[Context, P], Awaitable[Outcome[R]]]
BlockingHandler: TypeAlias = Callable[[BlockingContext, P], Outcome[R]]
Middleware: TypeAlias = (
    Callable[[Context, P, Handler[P, R]], Awaitable[Outcome[R]]]
    | Callable[[BlockingContext, P, BlockingHandler[P, R]], Outcome[R]]
)
Point: TypeAlias = Literal["run", "agent", "model", "tool", "handoff"]
POINTS: tuple[Point, ...] = get_args(Point)


@frozen(eq=False, repr=False)
class Layer(Generic[P, R]):
    """A middleware with what is known of it, as `streaming` and `describe` make. It is callable.

    `parts` are the layers that it runs inside itself, as `when` does.
    """

    source: Callable[..., Any]
    name: str
    options: Mapping[str, Any] = EMPTY
    streams: bool = False
    points: tuple[Point, ...] = POINTS
    roles: frozenset[str] = frozenset()
    inside: Mapping[str, str] = EMPTY
    parts: tuple["Layer[P, R]", ...] = ()
    tools: tuple[str, ...] = ()
    _call: Callable[..., Awaitable[Outcome[R]]] = field(init=False)

    def __attrs_post_init__(self) -> None:
        if not is_async(call := self.source):
            from pipeline.core.bridge import bridged  # Greenlet is loaded only if it is needed.

            call = bridged(call)
        object.__setattr__(self, "_call", call)

    async def __call__(self, ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        return await self._call(ctx, payload, next)

    def __get__(self, instance: object, owner: object = None) -> "Layer[P, R]":
        """Lets a method be decorated."""
        return self if instance is None else evolve(self, source=partial(self.source, instance))

    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in self.options.items())
        return f"{self.name}({options})" if options else self.name

    @property
    def buffers(self) -> bool:
        """Whether this layer, or one that it runs, holds a stream back."""
        return not self.streams or any(part.buffers for part in self.parts)


def name_of(fn: object) -> str:
    """What to call a function, a model or any other callable in a message."""
    name = getattr(fn, "name", None) or getattr(fn, "__name__", None)
    if isinstance(name, str):
        return name
    return name_of(fn.func) if isinstance(fn, partial) else type(fn).__name__


def as_layer(middleware: Middleware[P, R]) -> Layer[P, R]:
    """The middleware as a `Layer`."""
    if isinstance(middleware, Layer):
        return middleware
    if not callable(middleware):
        raise TypeError(
            f"A layer is a function of (ctx, payload, next), not a {type(middleware).__name__}. "
            "Join Hooks with +, and unpack a list with *."
        )
    if isinstance(decorated := middleware.__call__, Layer):  # type: ignore[operator]
        return evolve(decorated, name=name_of(middleware))
    return Layer(middleware, name_of(middleware))


def check_arity(fn: Callable[..., Any], parameters: tuple[str, ...], hint: str = "") -> None:
    """Refuse now a function that could not be called later."""
    try:
        signature(fn).bind(*parameters)
    except TypeError:
        wanted = ", ".join(parameters)
        raise TypeError(f"{name_of(fn)} must be a function of ({wanted}). {hint}".strip()) from None


def streaming(middleware: Middleware[P, R]) -> Layer[P, R]:
    """Let chunks through this layer. It promises to leave a result's text alone, or to make the
    same edit to the chunks through `ctx.with_send`."""
    return evolve(as_layer(middleware), streams=True)


def describe(
    name: str,
    options: Mapping[str, Any] = EMPTY,
    *,
    points: Iterable[Point] = POINTS,
    roles: Iterable[str] = (),
    inside: Mapping[str, str] = EMPTY,
    tools: Iterable[str] = (),
) -> Callable[[Middleware[P, R]], Layer[P, R]]:
    """A decorator that gives a layer its name, and the `options` shown beside it (never secrets).

    `points` are the stacks that it fits. `inside` maps each layer name or role that must be
    outside this one to the reason, and `Hooks` warn when it is not. "tool:role" applies only on
    the `tool` stack, and "*:role" also looks at the stacks that run inside this layer's own.
    `tools` are the names that it singles out, and a `Runner` warns of one that looks misspelt.
    """
    fits = tuple(points)
    if not set(fits) <= set(POINTS):
        raise ValueError(f"`points` must be a list of some of {POINTS}.")
    if isinstance(roles, str):
        raise TypeError(f"`roles` must be a list, such as [{roles!r}].")

    def decorate(middleware: Middleware[P, R]) -> Layer[P, R]:
        return evolve(
            as_layer(middleware),
            name=name,
            options=FrozenDict(options),
            points=fits,
            roles=frozenset(roles),
            inside=FrozenDict(inside),
            tools=tuple(tools),
        )

    return decorate
