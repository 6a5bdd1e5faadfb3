"""What the styles share: finding callbacks, and calling them to fail closed or to only watch."""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from inspect import getmembers_static, signature
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure

from pipeline import Cancelled, Context, Crashed, Paused, StoreError, ToolCall
from pipeline.core.layer import Handler, Layer, Outcome, describe, name_of, streaming
from pipeline.values.verdicts import Point

logger = logging.getLogger("pipeline.callbacks")

Callback: TypeAlias = Callable[..., Any]
Body: TypeAlias = Callable[[Context, Any, Handler[Any, Any]], Awaitable[Outcome[Any]]]

CANCELLED: Outcome[Any] = Failure(Cancelled("Cancelled."))

# The libraries are known by name, so that neither is imported. Their bases' methods do nothing.
_LIBRARIES = ("kader.", "augments.adk.")
_THEIR_BASES = {"BaseCallback", "ToolCallback", "LLMCallback", "RunHooks", "AgentHooks"}


def label(fn: Callback) -> str:
    """What to call a callback in a message."""
    owner = getattr(fn, "__self__", None)
    return name_of(fn) if owner is None else f"{type(owner).__name__}.{name_of(fn)}"


def _from_library(member: object) -> bool:
    return str(getattr(member, "__module__", "")).startswith(_LIBRARIES)


def _is_their_stub(method: Callback) -> bool:
    owner = getattr(method, "__qualname__", "").partition(".")[0]
    return _from_library(method) and owner in _THEIR_BASES


def is_theirs(obj: object) -> bool:
    """Whether it derives from a class of Kader's or of augments-adk's."""
    return any(map(_from_library, type(obj).__mro__))


def methods_of(
    obj: object, base: type, *others: type, waive: Collection[str]
) -> dict[str, Callback]:
    """The methods of `base` that `obj` has its own version of, each checked against the original.

    Those of the `others` are passed over, as one object may serve two styles. Any other
    method that looks like an event would never be called, so it is refused unless in `waive`.
    """
    if isinstance(obj, type):
        raise TypeError(f"{obj.__name__} is a class. Pass an instance: {obj.__name__}().")
    kind, found = type(obj).__name__, {}
    events = {name: stub for name, stub in vars(base).items() if name.startswith("on_")}
    for name, stub in events.items():
        method = getattr(obj, name, None)
        if method is None or getattr(method, "__func__", None) is stub or _is_their_stub(method):
            continue
        parameters = list(signature(stub).parameters)[1:]
        try:
            signature(method).bind(*parameters)
        except TypeError:
            raise TypeError(f"{kind}.{name} must take ({', '.join(parameters)}).") from None
        found[name] = method
    if not (found or isinstance(obj, base) or is_theirs(obj)):
        raise TypeError(f"A {kind} has none of the methods {', '.join(events)}. Define one.")
    unknown = [
        name
        for name, member in getmembers_static(obj)
        if name.startswith("on_")
        and name not in waive
        and callable(member)
        and not _from_library(member)
        and not any(hasattr(style, name) for style in (base, *others))
    ]
    if unknown:
        raise ValueError(
            f"{kind} has methods that would never be called: {', '.join(unknown)}. The events are "
            f"{', '.join(events)}. If you mean it, pass waive={unknown}."
        )
    return found


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Make what is raised inside a crash of the callback of that name."""
    try:
        yield
    except (Crashed, Paused, StoreError):
        raise
    except Exception as error:
        # Its message may hold a secret, so that stays on the cause.
        message = f"{name} raised {type(error).__name__}. See this failure's `cause`."
        raise Crashed(message, layer=name, cause=error) from error


@contextmanager
def ignoring(name: str) -> Iterator[None]:
    """Log what is raised inside, since an observer never changes an outcome."""
    try:
        yield
    except Exception as error:
        cause = error.cause if isinstance(error, Crashed) and error.cause else error
        logger.warning("%r raised %s, which was ignored.", name, type(cause).__name__)


def shown(result: Outcome[Any], view: Callable[[Any], Any] = lambda value: value) -> Any:
    """What an observer is given: the failure, or a view of the value."""
    return result.failure() if isinstance(result, Failure) else view(result.unwrap())


def misfit(name: str, got: object, expected: str) -> Crashed:
    """The crash of a callback that returned the wrong thing."""
    kind = "None (is a `return` missing?)" if got is None else type(got).__name__
    return Crashed(f"{name} returned {kind}. Expected {expected}.", layer=name)


def styled(
    body: Body,
    name: str,
    options: Mapping[str, Any],
    point: Point,
    *,
    watches: bool = False,
    rewrites_call: bool = False,
    rewrites_text: bool = False,
) -> Layer[Any, Any]:
    """`body` as a named layer, which fails with the crash of any callback that it blames."""

    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        try:
            return await body(ctx, payload, next)
        except Crashed as crash:
            return Failure(crash)

    roles = ["observer"] if watches else ["rewriter"] if rewrites_call else []
    named = describe(name, options, points=[point], roles=roles)(layer)
    return named if rewrites_text else streaming(named)


def with_arguments(ctx: Context, call: ToolCall, arguments: Mapping[str, Any]) -> ToolCall:
    """The call with a callback's arguments, less those it added and the tool does not declare."""
    if ctx.tool is not None and not ctx.tool.schema.get("additionalProperties"):
        allowed = {*call.args, *ctx.tool.schema.get("properties", ())}
        arguments = {name: value for name, value in arguments.items() if name in allowed}
    return evolve(call, args=arguments)
