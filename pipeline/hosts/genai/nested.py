"""A pause in a wrapped client that another's function calls.

A function cannot be stopped half way, so it is called again when the turn is resumed. Its finished
calls then give their answers again, and those that paused go on.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar

from google.genai import types

from pipeline import Context, InvalidInput, Paused
from pipeline.hosts.genai.model import Response, redacted
from pipeline.hosts.genai.pauses import InnerCall, Pauses
from pipeline.runtime.pauses import Decisions

inside: ContextVar["InnerCalls | None"] = ContextVar("hookstack_genai_function", default=None)


class InnerCalls:
    """The calls of one function, given those of its `earlier` run and what was decided since."""

    def __init__(self, earlier: list[InnerCall], decisions: Decisions) -> None:
        self.decisions, self.made = decisions, list[InnerCall]()
        self._earlier, self._has_caught_up = list(earlier), not earlier
        self._keepers: dict[int, Pauses] = {}
        self._running: set[Future[None]] = set()

    @property
    def is_undecided(self) -> bool:
        """Whether nothing has been decided that would let the function get any further."""
        tickets = tuple(call.pause.ticket for call in self._earlier if call.pause)
        return bool(tickets) and not any(id.startswith(tickets) for id in self.decisions)

    def known_as(self, digest: str) -> InnerCall:
        """The call that asks this, with what came of it before the pause."""
        alike = [call for call in self._earlier if call.digest == digest]
        # If the function tried again after a failure, its first try now takes up the last.
        call = min(alike, key=lambda call: not (call.pause or call.response), default=None)
        if call:
            self._earlier.remove(call)
            self._has_caught_up |= call.pause is not None
        elif not self._has_caught_up:
            raise InvalidInput(
                "A function asked something else when it was resumed, so its paused call was not "
                "made. It must send the same contents each time, with no time of day in them."
            )
        self.made.append(call := call or InnerCall(digest=digest))
        return call

    def paused_as(self, ticket: str) -> InnerCall:
        """The call that the function is resuming by itself."""
        same = (call for call in self.made if call.pause and call.pause.ticket == ticket)
        return next(same, InnerCall(digest=""))

    @contextmanager
    def making(self, call: InnerCall, keeper: Pauses) -> Iterator[None]:
        """Note that a call is under way. What it calls in turn is not the function's doing."""
        self._keepers[id(call)] = keeper
        self._running.add(done := Future[None]())
        token = inside.set(None)
        try:
            yield
        finally:
            inside.reset(token)
            self._running.remove(done)
            done.set_result(None)

    def raised(self, pause: Paused) -> bool:
        """Whether this is the pause of one of these calls."""
        tickets = tuple(call.pause.ticket for call in self.made if call.pause)
        return all(pending.id.startswith(tickets) for pending in pause.pending)

    async def kept(self, ctx: Context) -> list[InnerCall]:
        """All the calls, once none is running, for the caller's own pause to hold."""
        while running := list(self._running):
            await asyncio.shield(asyncio.wrap_future(running[0]))
        for call in self.made:
            if call.pause:
                await self._keepers[id(call)].drop(call.pause)
                # The function gives the question again, so only what followed is stored.
                rest = call.pause.contents[call.pause.start + 1 :]
                call.pause = call.pause.model_copy(update={"contents": rest})
        return [_redacted(call, ctx) for call in (*self.made, *self._earlier)]


def _redacted(call: InnerCall, ctx: Context) -> InnerCall:
    def each(contents: list[types.Content], due: bool = False) -> list[types.Content]:
        asking = contents[-2] if due else None
        waiting = [part.function_call for part in (asking and asking.parts) or ()]
        return [redacted(content, ctx, waiting) for content in contents]

    response, pause, said = call.response, call.pause, each(call.said)
    if response and said != call.said:  # Any other field may have a copy.
        last = types.Candidate(content=said[-1], finish_reason=types.FinishReason.STOP)
        response = Response(candidates=[last], usage_metadata=response.usage_metadata)
    if pause:
        inner = {at: [_redacted(one, ctx) for one in calls] for at, calls in pause.inner.items()}
        contents = each(pause.contents, bool(pause.due))
        pause = pause.model_copy(update={"contents": contents, "inner": inner})
    return call.model_copy(update={"response": response, "pause": pause, "said": said})
