"""Answer a repeated model or tool call from what it gave before."""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from os import PathLike
from typing import Any

from attrs import evolve
from returns.result import Success

from middlewares._parts.cache.entries import Answer, InMemory, Miss, Writer, open_entries
from middlewares._parts.cache.flights import Flight
from middlewares._parts.cache.keys import Key, key_of
from middlewares._parts.options import check_counts, check_seconds, check_type, given, read_names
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
    matches,
    streaming,
)

__all__ = ["cache"]

_FINISHED = {"stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "eos"}
_MAX_PASSING = 256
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
        tools: Names or patterns of tools that change nothing, and depend on their arguments alone.
        ttl: How long an entry lasts, in seconds.
        max_entries: How many entries to keep in memory or in a folder. Redis has `maxmemory`.
        shared: Whether the users of an app get each other's answers.
        store: A `redis://` URL, or a folder's path or `file://` URL, to share the entries between
            processes. While it cannot be used, calls pass through and that is logged.
    """
    check_seconds(ttl=ttl)
    check_counts(max_entries=max_entries)
    check_type(bool, shared=shared)
    patterns = [] if tools is None else sorted(set(read_names(tools, _TOOLS_ADVICE)))
    if tools is not None and not patterns:
        raise TypeError(_TOOLS_ADVICE)
    lasting = open_entries(store, ttl, max_entries)
    # A caller with no ids never comes back, so theirs must not push out entries that could hit.
    passing = InMemory(ttl, min(max_entries, _MAX_PASSING))
    flights: dict[Key, Flight[Answer]] = {}

    def applies(ctx: Context, payload: Any) -> bool:
        if isinstance(payload, ToolCall):
            return any(matches(payload.name, pattern) for pattern in patterns)
        return shared or not ctx.anonymous

    @describe(
        "cache",
        given(tools=patterns, ttl=ttl, shared=shared, store=lasting.name),
        points=["tool" if patterns else "model"],
        inside={
            "policy": "a cached answer would be given without that check",
            "instruct": "the added instructions would be missing from the key",
            "check_args": "the arguments that it rewrites would be missing from the key",
        },
        tools=patterns,
        keeps=lasting,
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if ctx.rehearsal or not applies(ctx, payload):
            return await next(ctx, payload)
        entries = passing if ctx.anonymous and not shared else lasting
        key, answer = key_of(ctx, payload, shared), None
        flight, former_key = Flight(flights, key), partial(key_of, ctx, payload, shared, True)
        try:
            found = await flight.join() or await entries.get(key, former_key)
            if not isinstance(found, Miss) and _is_whole(found):
                return Success(answer := found)
            result = await next(flight.watching(ctx), payload)
            if type(result) is Success and await _worth_keeping(payload, result.unwrap()):
                answer = _for_replay(ctx, result.unwrap())
            if answer and found is not Miss.UNREADABLE:
                identity = ctx.position(layer), patterns, ttl, max_entries, shared
                await entries.add(key, answer, Writer(ctx.app, ctx.user_id, identity))
            return result
        finally:
            flight.land(answer)

    return layer


def _is_whole(answer: Answer) -> bool:
    """Whether it is neither cut off nor an error, which a tool may report in its value alone."""
    if isinstance(answer, ModelResponse):
        return answer.finish_reason.lower() in _FINISHED and any(answer.message.parts)
    value = answer.value if isinstance(answer.value, dict) else {}
    said_so = value.get("isError") or value.get("error") or value.get("status") == "error"
    return not (answer.is_error or said_so)


async def _worth_keeping(payload: Any, answer: Answer) -> bool:
    """Whether the answer is sound. A bad one would be repeated for as long as it is kept."""
    if isinstance(answer, ToolResult) or not _is_whole(answer):
        return _is_whole(answer)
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


def _for_replay(ctx: Context, answer: Answer) -> Answer | None:
    """The answer as a hit gives it: without what the layers outside remove, and without call ids.

    It is `None` if a call's arguments hold such a value: the tool needs it, and no cache may.
    """
    if isinstance(answer, ToolResult):
        return evolve(ctx.redacted(answer), call_id="")
    message = answer.message
    if calls := message.tool_calls:
        arguments = ToolResult([call.args for call in calls])
        if ctx.redacted(arguments) != arguments:
            return None
        parts = [
            evolve(part, id="") if isinstance(part, ToolCall) else part for part in message.parts
        ]
        message = evolve(message, parts=parts)
    finish, model = answer.finish_reason, answer.model
    return ModelResponse(ctx.redacted(message), finish_reason=finish, cached=True, model=model)
