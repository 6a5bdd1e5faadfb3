"""Small functions, sync or async, lifted into layers; and layers made conditional."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, overload

from returns.result import Failure, Success
from typing_extensions import TypeVar

from pipeline.core.blocking import as_async
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import (
    Handler,
    Layer,
    Middleware,
    Outcome,
    P,
    R,
    check_arity,
    name_of,
)
from pipeline.core.stack import Stack
from pipeline.values.failures import Cancelled, Crashed, HookError
from pipeline.values.verdicts import POINTS

logger = logging.getLogger("pipeline")

T = TypeVar("T", default=Any)
# A function of `(ctx, value)`. Its `ctx` is a `Context` or, in a plain `def`, a `BlockingContext`.
Small: TypeAlias = Callable[[Any, P], Awaitable[T] | T]


def _name(lift: str, *functions: Callable[..., Any] | None) -> str:
    given = [fn for fn in functions if fn is not None]
    for fn in given:
        check_arity(fn, ("ctx", "value"))
    return f"{lift}({', '.join(map(name_of, given))})"


def _crash(name: str, got: object, expected: str) -> Outcome[Any]:
    message = f"{name} returned {type(got).__name__}. Expected {expected}."
    return Failure(Crashed(message, layer=name))


def before(fn: Small[P, P]) -> Layer[P, Any]:
    """A layer that passes on `fn(ctx, payload)` in place of the payload."""
    name, edit = _name("before", fn), as_async(fn)

    async def layer(ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        edited = await edit(ctx, payload)
        if not isinstance(edited, type(payload)):
            return _crash(name, edited, f"the {type(payload).__name__}, edited or not")
        return await next(ctx, edited)

    return Layer(layer, name, streams=True, roles=frozenset({"rewriter"}))


def after(fn: Small[R, R]) -> Layer[Any, R]:
    """A layer that returns `fn(ctx, value)` in place of a successful value. It buffers."""
    edit = as_async(fn)

    async def layer(ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        result = await next(ctx, payload)
        if isinstance(result, Failure):
            return result
        return Success(await edit(ctx, result.unwrap()))

    return Layer(layer, _name("after", fn))


def guard(fn: Small[P, HookError | Outcome[Any] | None]) -> Layer[P, Any]:
    """A layer that goes on if `fn(ctx, payload)` is `None`, and else fails with what it returned.

    A bool is a crash: it could mean "allowed" as well as "forbidden".
    """
    name, judge = _name("guard", fn), as_async(fn)

    async def layer(ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        match await judge(ctx, payload):
            case None:
                return await next(ctx, payload)
            case HookError() as refusal:
                return Failure(refusal)
            case Failure() as refused:
                return refused
            case other:
                return _crash(name, other, "None to allow, or a failure such as Denied(...)")

    return Layer(layer, name, streams=True, roles=frozenset({"policy"}))


def observe(
    before: Small[P, object] | None = None, after: Small[Outcome[R], object] | None = None
) -> Layer[P, R]:
    """A layer that only watches: `before(ctx, payload)`, then `after(ctx, result)` exactly once.

    A cancelled call ends with `Failure(Cancelled)`. What an observer raises is logged.
    """
    name = _name("observe", before, after)
    on_start = as_async(before) if before else None
    on_end = as_async(after) if after else None

    async def tell(
        fn: Callable[..., Awaitable[object]] | None, ctx: Context, value: object
    ) -> None:
        try:
            if fn is not None:
                await fn(ctx.muted(), value)
        except Exception as error:
            logger.warning("%r raised %s, which was ignored.", name, type(error).__name__)

    async def layer(ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        result: Outcome[R] | None = None
        try:
            await tell(on_start, ctx, payload)
            result = await next(ctx, payload)
            return result
        finally:
            await tell(on_end, ctx, Failure(Cancelled("Cancelled.")) if result is None else result)

    return Layer(layer, name, streams=True, roles=frozenset({"observer"}))


def wrapper(
    name: str, middleware: Middleware[P, R] | Hooks, around: Callable[[Stack[P, R]], Any]
) -> Any:
    """A layer that runs `middleware` inside itself, or `Hooks` with one such layer on each stack.

    `around(stack)` gives the wrapper's own function, and `{}` in `name` stands for what it holds.
    The order check and the edits of a stack look inside a wrapper.
    """
    if isinstance(middleware, Hooks):
        return middleware.map(lambda _, stack: [wrapper(name, stack, around)] if stack else [])
    stack = Stack(middleware)
    return Layer(
        around(stack),
        name.replace("{}", ", ".join(part.name for part in stack)),
        streams=True,  # Each of its parts has a barrier of its own.
        points=tuple(point for point in POINTS if all(point in part.points for part in stack)),
        parts=stack.layers,
        rewrap=lambda parts: wrapper(name, Stack(*parts), around),
    )


@overload
def when(predicate: Small[Any, object], middleware: Hooks) -> Hooks: ...
@overload
def when(predicate: Small[P, object], middleware: Middleware[P, R]) -> Layer[P, R]: ...
def when(predicate: Small[P, object], middleware: Middleware[P, R] | Hooks) -> Any:
    """A layer that runs `middleware` only for calls where `predicate(ctx, payload)` is true."""
    check_arity(predicate, ("ctx", "payload"))
    applies = as_async(predicate)

    def around(stack: Stack[P, R]) -> Middleware[P, R]:
        async def layer(ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
            if await applies(ctx, payload):
                return await stack(ctx, payload, next)
            return await next(ctx, payload)

        return layer

    return wrapper(f"when({name_of(predicate)}, {{}})", middleware, around)


@overload
def fail_open(middleware: Hooks) -> Hooks: ...
@overload
def fail_open(middleware: Middleware[P, R]) -> Layer[P, R]: ...
def fail_open(middleware: Middleware[P, R] | Hooks) -> Any:
    """A layer that logs a crash of `middleware` and carries on as if it were not there.

    Its refusals, and crashes further in, still count. `next` is not run a second time.
    """
    if isinstance(middleware, Hooks):  # One by one, so that a crash takes no other layer with it.
        return middleware.map(lambda _, stack: map(fail_open, stack))
    return wrapper("fail_open({})", middleware, _forgiving)


_is_forgiven = ContextVar("hookstack_fail_open", default=False)


def fails_open() -> bool:
    """Whether the layer that asks is inside `fail_open`, for one that leaves work to another."""
    return _is_forgiven.get()


@contextmanager
def _forgiven(value: bool) -> Iterator[None]:
    before = _is_forgiven.get()
    _is_forgiven.set(value)
    try:
        yield
    finally:
        _is_forgiven.set(before)


def _forgiving(stack: Stack[P, R]) -> Middleware[P, R]:
    async def layer(ctx: Context, payload: P, next: Handler[P, R]) -> Outcome[R]:
        started = False
        inner: list[Outcome[R]] = []

        async def watched(ctx: Context, payload: P) -> Outcome[R]:
            nonlocal started
            started = True
            with _forgiven(False):
                inner.append(await next(ctx, payload))
            return inner[-1]

        with _forgiven(True):
            result = await stack(ctx, payload, watched)
        if not _crashed(result) or any(map(_crashed, inner)) or (started and not inner):
            return result
        logger.warning("Carrying on, as it is fail_open: %s", result.failure())
        return inner[-1] if inner else await next(ctx, payload)

    return layer


def _crashed(result: Outcome[Any]) -> bool:
    return isinstance(result, Failure) and isinstance(result.failure(), Crashed)
