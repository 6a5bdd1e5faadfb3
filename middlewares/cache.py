"""Answer a repeated model or tool call from what it gave before."""

import asyncio
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from attrs import evolve
from returns.result import Success

from middlewares._parts.cache.entries import Answer, open_entries
from middlewares._parts.cache.flights import Flight
from middlewares._parts.cache.keys import Key, key_of
from middlewares._parts.options import (
    check_counts,
    check_seconds,
    check_type,
    given,
    read_names,
)
from middlewares._parts.schemas import read_schema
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

_TOOLS_ADVICE = (
    "`tools` must be a list of tool names, such as ['search'], or be left out to cache model "
    "calls. A URL goes in `store=`."
)


def cache(
    tools: Iterable[str] | None = None,
    *,
    ttl: float = 3600,
    max_entries: int = 1000,
    shared: bool = False,
    store: str | PathLike[str] | None = None,
) -> Layer[Any, Any]:
    """Cache model calls or, on the `tool` stack, calls to the named `tools`.

    Identical calls that overlap make one call. Failures are never kept, nor are answers that
    were cut off or do not fit the request's output schema.

    Args:
        tools: The tools whose result depends on their arguments alone, and that change nothing.
        ttl: How long an entry lasts, in seconds.
        max_entries: How many entries to keep in memory or in a folder. Redis has `maxmemory`.
        shared: Whether the users of an app get each other's answers.
        store: A `redis://` URL, or a folder's path or `file://` URL, to share the entries between
            processes. While it cannot be used, calls pass through and that is logged.
    """
    check_seconds(ttl=ttl)
    check_counts(max_entries=max_entries)
    check_type(bool, shared=shared)
    names = frozenset(() if tools is None else read_names(tools, _TOOLS_ADVICE))
    if tools is not None and not names:
        raise TypeError(_TOOLS_ADVICE)
    entries = open_entries(store, ttl, max_entries)
    flights: dict[Key, Flight[Answer]] = {}

    @describe(
        "cache",
        given(tools=sorted(names), ttl=ttl, shared=shared, store=entries.name),
        points=["tool" if names else "model"],
        inside={
            "policy": "a cached answer would be given without that check",
            "instruct": "the added instructions would be missing from the key",
        },
        tools=names,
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
            if type(result) is Success and await _worth_keeping(payload, result.unwrap()):
                await entries.add(key, answer := _for_replay(result.unwrap()))
            return result
        finally:
            flight.land(answer)

    return layer


async def _worth_keeping(payload: Any, answer: Answer) -> bool:
    """Whether the answer is sound. A bad one would be repeated for as long as it is kept."""
    if isinstance(answer, ToolResult):
        return not answer.is_error
    if answer.finish_reason == "length":
        return False
    if calls := answer.message.tool_calls:
        return all(call.malformed is None for call in calls)
    # On a thread, as jsonschema can take a second to import.
    schema = payload.output_schema
    return schema is None or await asyncio.to_thread(_fits, answer.text, schema)


def _fits(text: str, schema: Mapping[str, Any]) -> bool:
    try:
        _, find_problems = read_schema(schema)
        return not find_problems(text)
    except Exception:  # A schema in a provider's own dialect, or with a `$ref` to elsewhere.
        return False


def _for_replay(answer: Answer) -> Answer:
    """The answer as a hit gives it. A call's id is an idempotency key, so each hit gets its own."""
    if isinstance(answer, ToolResult):
        return evolve(answer, call_id="")
    message = answer.message
    if any(call.id for call in message.tool_calls):
        parts = [evolve(it, id="") if isinstance(it, ToolCall) else it for it in message.parts]
        message = evolve(message, parts=parts)
    return ModelResponse(message, finish_reason=answer.finish_reason, cached=True)
