"""Answer a repeated model or tool call from what it gave before."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from attrs import evolve
from returns.result import Success

from middlewares._amounts import check_counts, check_seconds
from middlewares._cache.entries import Answer, open_entries
from middlewares._cache.flights import Flight
from middlewares._cache.keys import key_of
from pipeline import (
    Context,
    Handler,
    Layer,
    ModelResponse,
    Outcome,
    ToolCall,
    ToolResult,
    describe,
    streaming,
)

__all__ = ["cache"]


def cache(
    tools: Iterable[str] | None = None,
    *,
    ttl: float = 3600,
    max_entries: int = 1000,
    shared: bool = False,
    store: str | PathLike[str] | None = None,
) -> Layer[Any, Any]:
    """Cache model calls or, on the `tool` stack, calls to the named `tools`.

    Identical calls that overlap make one call. Failures and cut-off answers are never kept.

    Args:
        tools: The tools whose result depends on their arguments alone, and that change nothing.
        ttl: How long an entry lasts, in seconds.
        max_entries: How many entries to keep in memory.
        shared: Whether the users of an app get each other's answers.
        store: A `redis://` URL, or a folder as a `Path` or a `file://` URL, to share the entries
            between processes. While it cannot be used, calls pass through and that is logged.
    """
    check_seconds(ttl=ttl)
    check_counts(max_entries=max_entries)
    if not isinstance(shared, bool):
        raise TypeError("`shared` must be True or False.")
    names = _names(tools)
    entries = open_entries(store, ttl, max_entries)
    flights: dict[str, Flight[Answer]] = {}
    options = {"tools": sorted(names), "ttl": ttl, "shared": shared, "store": entries.name}

    @describe(
        "cache",
        {name: value for name, value in options.items() if value},
        points=["tool" if names else "model"],
        inside={"policy": "a cached answer would be given without that check"},
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        user_id = None if shared else ctx.user_id
        if user_id == "" or (isinstance(payload, ToolCall) and payload.name not in names):
            return await next(ctx, payload)
        key, answer = key_of(ctx, user_id, payload), None
        flight = Flight(flights, key)
        try:
            if answer := await flight.join() or await entries.get(key):
                return Success(answer)
            result = await next(ctx, payload)
            if type(result) is Success and (answer := _for_replay(result.unwrap())):
                await entries.add(key, answer)
            return result
        finally:
            flight.land(answer)

    return layer


def _names(tools: Iterable[str] | None) -> frozenset[str]:
    if tools is None:
        return frozenset()
    names = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "`tools` must be a list of tool names, such as ['search'], or be left out to cache "
            "model calls. A URL goes in `store=`."
        )
    return frozenset(names)


def _for_replay(answer: Answer) -> Answer | None:
    """The answer as a hit gives it, if it is fit to keep.

    A call's id is an idempotency key, so it is blanked, and the runner makes a new one.
    """
    if isinstance(answer, ToolResult):
        return None if answer.is_error else evolve(answer, call_id="")
    message, calls = answer.message, answer.message.tool_calls
    if answer.finish_reason == "length" or any(call.malformed is not None for call in calls):
        return None
    if calls:
        parts = [evolve(it, id="") if isinstance(it, ToolCall) else it for it in message.parts]
        message = evolve(message, parts=parts)
    return ModelResponse(message, finish_reason=answer.finish_reason, cached=True)
