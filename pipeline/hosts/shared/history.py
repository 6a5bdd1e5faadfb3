"""Keeps a history valid for a host that stores whatever happens, and mends nothing."""

from collections.abc import Callable, Iterable, Iterator

from attrs import evolve

from pipeline.agents import journal
from pipeline.values.messages import Message, ToolCall, ToolResult

INTERRUPTED = ToolResult(journal.INTERRUPTED, is_error=True)


def without_refusals(
    messages: Iterable[Message], forgettable: Callable[[Message], bool | None]
) -> list[Message]:
    """The messages without refusals, or the turns that were blocked before any tool ran.

    `forgettable` gives what the host kept of `HostCall.forgettable`, or `None` for no refusal.
    """
    kept: list[Message] = []
    for message in messages:
        if (whole_turn := forgettable(message)) is None:
            kept.append(message)
        elif whole_turn:
            while kept and kept[-1].role != "user":
                kept.pop()
            while kept and kept[-1].role == "user":
                kept.pop()
    return kept


def answered(messages: Iterable[Message]) -> Iterator[Message]:
    """With a result for each call that a crash or a cancellation left open, as providers demand."""
    calls: tuple[ToolCall, ...] = ()
    for message in messages:
        known = {result.call_id for result in message.tool_results}
        missing = [
            evolve(INTERRUPTED, name=call.name, call_id=call.id)
            for call in calls
            if call.id and call.id not in known
        ]
        if missing and known:
            message = Message.tool(*message.tool_results, *missing)
        elif missing:
            yield Message.tool(*missing)
        yield message
        calls = message.tool_calls
