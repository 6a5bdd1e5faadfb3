"""The shape of a middleware, and what one may declare about itself."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from inspect import signature
from typing import Any, Generic, Protocol, TypeAlias
from unicodedata import normalize

from attrs import evolve, field, frozen
from returns.result import Result
from typing_extensions import TypeVar

from pipeline.core.blocking import BlockingContext, bridged, is_async
from pipeline.core.context import Context
from pipeline.core.site import Redaction
from pipeline.values.effects import Scope
from pipeline.values.failures import HookError
from pipeline.values.frozen import EMPTY, FrozenDict
from pipeline.values.verdicts import POINTS, Point

P = TypeVar("P", default=Any)  # A lambda says nothing of its payload.
R = TypeVar("R", default=Any)

Outcome: TypeAlias = Result[R, HookError]
Handler: TypeAlias = Callable[[Context, P], Awaitable[Outcome[R]]]
BlockingHandler: TypeAlias = Callable[[BlockingContext, P], Outcome[R]]
Middleware: TypeAlias = (
    Callable[[Context, P, Handler[P, R]], Awaitable[Outcome[R]]]
    | Callable[[BlockingContext, P, BlockingHandler[P, R]], Outcome[R]]
)
ROLES = ("policy", "audit", "rewriter", "redactor", "observer", "tool_filter")


class Keeper(Protocol):
    """A layer's back end that keeps something about users, such as a cache."""

    async def forget(self, app: str, user_id: str) -> None:
        """Remove all that is kept about this user."""

    async def export(self, app: str, user_id: str) -> Any:
        """All that is kept about this user, as JSON data. It is falsy if there is nothing."""


@frozen(eq=False, repr=False)
class Layer(Generic[P, R]):
    """A middleware with what is known of it, as `streaming` and `describe` make. It is callable.

    A wrapper such as `when` runs its `parts` inside itself, and `rewrap` puts it round others.
    """

    source: Callable[..., Any]
    name: str
    options: Mapping[str, Any] = EMPTY
    streams: bool = False
    points: tuple[Point, ...] = POINTS
    roles: frozenset[str] = frozenset()
    inside: Mapping[str, str] = EMPTY
    tools: tuple[str, ...] = ()
    keeps: Keeper | None = None
    counts_in: tuple[Scope, ...] = ()
    hides: Callable[[Context], Redaction] | None = None
    parts: tuple["Layer[P, R]", ...] = ()
    rewrap: Callable[[tuple["Layer[P, R]", ...]], "Layer[P, R]"] | None = None
    call: Callable[..., Awaitable[Outcome[R]]] = field(init=False)  # `source`, to be awaited.

    def __attrs_post_init__(self) -> None:
        source = self.source
        object.__setattr__(self, "call", source if is_async(source) else bridged(source))

    async def __call__(self, ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        return await self.call(ctx, payload, next)

    def __get__(self, instance: object, owner: object = None) -> "Layer[P, R]":
        """Lets a method be decorated."""
        return self if instance is None else evolve(self, source=partial(self.source, instance))

    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in self.options.items())
        return f"{self.name}({options})" if options else self.name

    @property
    def declared(self) -> bool:
        """Whether it has said what it is. A bare function could be anything."""
        return bool(self.roles) or self.name != name_of(self.source)

    @property
    def buffers(self) -> bool:
        """Whether this layer, or one that it runs, holds a stream back."""
        return not self.streams or any(part.buffers for part in self.parts)


def leaves(layers: Iterable[Layer[Any, Any]]) -> Iterator[Layer[Any, Any]]:
    """The layers in order, with each wrapper replaced by what it holds."""
    for layer in layers:
        yield from leaves(layer.parts) if layer.parts else [layer]


def edited(
    layers: Iterable[Layer[P, R]], edit: Callable[[Layer[P, R]], Iterable[Layer[P, R]] | None]
) -> tuple[Layer[P, R], ...]:
    """The layers, with what `edit` gives in place of each.

    Where it gives `None`, the layer stays, and a wrapper has its own parts edited in turn.
    """
    result: list[Layer[P, R]] = []
    for layer in layers:
        if (instead := edit(layer)) is not None:
            result += instead
        elif not layer.rewrap or (parts := edited(layer.parts, edit)) == layer.parts:
            result.append(layer)
        elif parts:
            result.append(layer.rewrap(parts))
    return tuple(result)


def only(
    layers: Iterable[Layer[P, R]], chosen: Callable[[Layer[P, R]], object]
) -> tuple[Layer[P, R], ...]:
    """The chosen layers, still in their wrappers."""
    return edited(layers, lambda layer: None if layer.parts or chosen(layer) else ())


def matches(name: str, pattern: str) -> bool:
    """Whether a tool has this name, or fits this pattern with `*` and `?`, in any letter case."""
    return fnmatchcase(name.casefold(), _as_typed(pattern))


@lru_cache(1024)
def _as_typed(pattern: str) -> str:
    return "".join(filter(str.isprintable, normalize("NFKC", pattern))).strip().casefold()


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
    keeps: Keeper | None = None,
    counts_in: Iterable[Scope] = (),
    hides: Callable[[Context], Redaction] | None = None,
) -> Callable[[Middleware[P, R]], Layer[P, R]]:
    """A decorator that tells what a layer is, so that it is shown well and set up safely.

    Args:
        name: What pictures and errors call it.
        options: What is shown beside the name. Never a secret.
        points: The stacks that it fits.
        roles: What it does. A "policy" or an "audit" is run again when an inner layer changes a
            tool call. Only an "observer" or a "rewriter" sees one whose arguments are invalid.
        inside: For each layer name or role that must be outside this one, the reason. "tool:role"
            holds only on the `tool` stack. "*:role" also looks at the stacks that run inside this
            layer's own, and "any:role" at all the others.
        tools: The names or patterns of the tools that it singles out.
        keeps: Its back end, for `delete_user` and `export_user`.
        counts_in: The scopes of state that hold its counts. A host must write those atomically.
        hides: Gives what it passes to `ctx.hide`, for a turn that resumes after the layer has run.
    """
    fits = tuple(points)
    if not set(fits) <= set(POINTS):
        raise ValueError(f"`points` must be a list of some of {POINTS}.")
    if isinstance(roles, str) or isinstance(tools, str):
        raise TypeError('`roles` and `tools` each take a list, as in roles=["policy"].')
    named = frozenset(roles)
    for role in named.difference(ROLES):
        from difflib import get_close_matches

        for meant in get_close_matches(role.lower(), ROLES, 1, 0.75):
            raise ValueError(f"The role {role!r} would do nothing. Did you mean {meant!r}?")

    def decorate(middleware: Middleware[P, R]) -> Layer[P, R]:
        return evolve(
            as_layer(middleware),
            name=name,
            options=FrozenDict(options),
            points=fits,
            roles=named,
            inside=FrozenDict(inside),
            tools=tuple(tools),
            keeps=keeps,
            counts_in=tuple(counts_in),
            hides=hides,
        )

    return decorate
