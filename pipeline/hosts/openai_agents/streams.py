"""The events of a streamed model call, as they may be shown once they have passed the stack."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from agents.models.fake_id import FAKE_RESPONSES_ID
from attrs import Factory, define
from openai.types import responses as events

from pipeline import Context, TextChunk
from pipeline.hosts.openai_agents import sdk

DELTA = "response.output_text.delta"
COMPLETED, INCOMPLETE = "response.completed", "response.incomplete"
ENDS = (COMPLETED, INCOMPLETE, "response.failed")
_STARTS = ("response.created", "response.in_progress", "response.queued")


class Stream:
    """The events of a call, which runs in a task of its own, as its layers may set timers.

    To the SDK it is as a model's own stream: the end or the error is read before any cleanup, and
    each cancellation reaches the call. If it is `paced`, the call does not run ahead of its reader.
    """

    def __init__(self, call: Callable[["Stream"], Awaitable[None]], *, paced: bool) -> None:
        self._call, self._paced = call, paced
        self._unread: asyncio.Queue[Any] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._wanted, self.cleanup = asyncio.Event(), AsyncExitStack()
        self.is_stopped = self._has_ended = False

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Any:
        self._task = self._task or sdk.start(self._run())
        self._wanted.set()
        try:
            event = await self._unread.get()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if isinstance(event, BaseException):
            raise event
        return event

    async def emit(self, event: Any) -> None:
        """Hand the reader an event."""
        self._unread.put_nowait(event)
        if self._paced and event.type not in ENDS:
            self._wanted.clear()
            await self._wanted.wait()

    async def _run(self) -> None:
        async with self.cleanup:
            try:
                await self._call(self)
            except BaseException as error:
                self._unread.put_nowait(error)
            else:
                self._unread.put_nowait(StopAsyncIteration())
            self._has_ended = True

    async def aclose(self) -> None:
        """Stop the call, and wait for its cleanup."""
        if self._task and not self._task.done():
            if not self._has_ended:
                self.is_stopped = True
                sdk.cancel(self._task)
            await self._task


@define
class Relay:
    """Holds the model's events back. Text that leaves the stack as it came sets its own free."""

    stream: Stream
    held: deque[Any] = Factory(deque)
    _place: dict[str, Any] = Factory(lambda: {"item_id": FAKE_RESPONSES_ID, "output_index": 0})
    _shown: list[str] = Factory(list)
    _closed: list[Any] = Factory(list)
    _opened: bool = False
    _has_deltas: bool = False
    _diverged: bool = False
    _withheld: list[TextChunk] | None = None

    def restart(self) -> deque[Any]:
        """Where a new attempt's events are held. A layer may make several attempts at once."""
        self.held, self._withheld = deque(), None
        return self.held

    def ends_with(self, ending: Any) -> bool:
        """Whether the events that are held are those of the attempt that had this end."""
        return any(event is ending for event in reversed(self.held))

    async def take(self, ctx: Context, event: Any, held: deque[Any]) -> None:
        """Hold one of the model's events, and send its text up the stack."""
        self.held = held
        if ctx.streaming and not held and not self._diverged and self._is_old_news(event):
            self._closed += [event.item] if hasattr(event, "item") else []
            await self.stream.emit(event)
            return
        held.append(event)
        if event.type == DELTA:
            self._has_deltas = True
            await ctx.send(TextChunk(event.delta))
        elif event.type in ENDS and not self._has_deltas:
            self._withheld = []  # This model sends no deltas, so none is made up for its own text.

    def _is_old_news(self, event: Any) -> bool:
        """Whether it only starts the response, or closes text that has all been shown."""
        match event.type:
            case "response.output_text.done":
                parts = [event]
            case "response.content_part.done":
                parts = [event.part]
            case "response.output_item.done" if event.item.type == "message":
                parts = event.item.content
            case _:
                return event.type in _STARTS and _says_nothing(event)
        shown = "".join(self._shown)
        return bool(shown) and all(
            hasattr(part, "text") and part.text in shown and not getattr(part, "annotations", None)
            for part in parts
        )

    async def send(self, chunk: TextChunk) -> None:
        """Show text that has left the stack."""
        if self._withheld is not None:
            self._withheld.append(chunk)
            return
        text = chunk.text
        while text:
            delta = await self._next_delta()
            if self._diverged or delta is None or not text.startswith(delta.delta):
                self._diverged = True
                await self._made(
                    events.ResponseTextDeltaEvent,
                    DELTA,
                    delta=text,
                    content_index=0,
                    logprobs=[],
                    **self._place,
                )
                return
            self.held.remove(delta)
            self._shown.append(delta.delta)
            await self.stream.emit(delta)
            text = text[len(delta.delta) :]

    async def _next_delta(self) -> Any:
        """The first that is held, once the events that lead to it and say nothing have gone out."""
        before = []
        for event in self.held:
            if event.type == DELTA:
                break
            before.append(event)
        else:
            return None
        for opener in () if self._diverged else filter(_says_nothing, before):
            self.held.remove(opener)
            self._opened |= opener.type not in _STARTS
            await self.stream.emit(opener)
        self._place = {"item_id": event.item_id, "output_index": event.output_index}
        return event

    async def release(self) -> None:
        """Show the rest of a response that no layer changed."""
        for event in self.held:
            if not (self._diverged and event.type == DELTA):
                await self.stream.emit(event)

    async def release_refusal(self) -> None:
        """Show the provider's own refusal, and nothing else that came with it."""
        for event in self.held:
            if event.type.startswith("response.refusal.") or _says_nothing(event):
                self._opened |= event.type == "response.output_item.added"
                await self.stream.emit(event)

    async def replace(self, output: Sequence[Any], model: str, ending: Any) -> None:
        """End with other output. `ending` is the model's last event, if it was called."""
        chunks, self._withheld = self._withheld or [], None
        for chunk in chunks:
            await self.send(chunk)
        for index, item in enumerate(output):
            if item in self._closed:
                continue
            place = {"item": item, "output_index": index}
            if not (self._opened and item.type == "message"):
                opening = (
                    item.model_copy(update={"content": []}) if item.type == "message" else item
                )
                await self._made(
                    events.ResponseOutputItemAddedEvent,
                    "response.output_item.added",
                    **place | {"item": opening},
                )
            await self._made(
                events.ResponseOutputItemDoneEvent, "response.output_item.done", **place
            )
        if ending is not None and ending.type not in ENDS:
            await self.stream.emit(ending)
            return
        if ending is not None:
            response = ending.response.model_copy(update={"output": list(output)})
            await self.stream.emit(ending.model_copy(update={"response": response}))
            return
        response = events.Response(
            id=FAKE_RESPONSES_ID,
            created_at=0,
            model=model,
            object="response",
            output=list(output),
            parallel_tool_calls=False,
            tool_choice="auto",
            tools=[],
            status="completed",
        )
        await self._made(events.ResponseCompletedEvent, COMPLETED, response=response)

    async def _made(self, kind: Any, name: str, **fields: Any) -> None:
        await self.stream.emit(kind(type=name, sequence_number=0, **fields))


class Unheld(Relay):
    """With no model layers, each event goes out as it comes."""

    _was_asked = False

    async def take(self, ctx: Context, event: Any, held: deque[Any]) -> None:
        """Show it."""
        self._was_asked = True
        await self.stream.emit(event)

    async def send(self, chunk: TextChunk) -> None:
        """Show text that is no model's, such as a refusal."""
        if not self._was_asked:
            await super().send(chunk)

    async def replace(self, output: Sequence[Any], model: str, ending: Any) -> None:
        """End with such text."""
        if not self._was_asked or (ending and ending.type not in ENDS):
            await super().replace(output, model, ending)


def _says_nothing(event: Any) -> bool:
    match event.type:
        case start if start in _STARTS:
            return not event.response.output
        case "response.output_item.added":
            return bool(event.item.type == "message" and not event.item.content)
        case "response.content_part.added":
            return not getattr(event.part, "text", getattr(event.part, "refusal", "?"))
    return False
