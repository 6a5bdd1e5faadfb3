"""The events of a streamed model call, as they may be shown once they have passed the stack."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from agents.models.fake_id import FAKE_RESPONSES_ID
from attrs import Factory, define
from openai.types import responses as events

from pipeline import Context, TextChunk
from pipeline.hosts.streams import Emit

DELTA = "response.output_text.delta"
COMPLETED, INCOMPLETE = "response.completed", "response.incomplete"
ENDS = (COMPLETED, INCOMPLETE, "response.failed")


@define
class Relay:
    """Holds the model's events back. Text that leaves the stack as it came sets its own free."""

    emit: Emit
    held: deque[Any] = Factory(deque)
    _place: dict[str, Any] = Factory(lambda: {"item_id": FAKE_RESPONSES_ID, "output_index": 0})
    _opened: bool = False
    _has_deltas: bool = False
    _diverged: bool = False
    _withheld: list[TextChunk] | None = None

    def restart(self) -> None:
        """Forget an attempt that came to nothing."""
        self.held.clear()
        self._withheld = None

    async def take(self, ctx: Context, event: Any) -> None:
        """Hold one of the model's events, and send its text up the stack."""
        self.held.append(event)
        if event.type == DELTA:
            self._has_deltas = True
            await ctx.send(TextChunk(event.delta))
        elif event.type in ENDS and not self._has_deltas:
            self._withheld = []  # This model sends no deltas, so none is made up for its own text.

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
            await self.emit(delta)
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
            self._opened = True
            await self.emit(opener)
        self._place = {"item_id": event.item_id, "output_index": event.output_index}
        return event

    async def release(self) -> None:
        """Show the rest of a response that no layer changed."""
        for event in self.held:
            if not (self._diverged and event.type == DELTA):
                await self.emit(event)

    async def replace(self, output: Sequence[Any], model: str, ending: Any) -> None:
        """End with other output. `ending` is the model's last event, if it was called."""
        chunks, self._withheld = self._withheld or [], None
        for chunk in chunks:
            await self.send(chunk)
        for index, item in enumerate(output):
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
            await self.emit(ending)
            return
        if ending is not None:
            response = ending.response.model_copy(update={"output": list(output)})
            await self.emit(ending.model_copy(update={"response": response}))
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
        await self.emit(kind(type=name, sequence_number=0, **fields))


class Unheld(Relay):
    """With no model layers, each event goes out as it comes."""

    _was_asked = False

    async def take(self, ctx: Context, event: Any) -> None:
        """Show it."""
        self._was_asked = True
        await self.emit(event)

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
        case "response.created" | "response.in_progress" | "response.queued":
            return not event.response.output
        case "response.output_item.added":
            return bool(event.item.type == "message" and not event.item.content)
        case "response.content_part.added":
            return bool(event.part.type == "output_text" and not event.part.text)
    return False
