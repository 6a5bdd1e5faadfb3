"""The way out for chunks. It remembers what it carried, so the rest of a text can follow."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from pipeline.values.events import TextChunk

# What it returns is awaited, unless that is `None`.
Send: TypeAlias = Callable[[TextChunk], Awaitable[None] | None]


class Channel:
    """`sent` holds the pieces of each message. A message's id extends its agent call's id."""

    __slots__ = ("forward", "sent")

    def __init__(self, forward: Send | None) -> None:
        self.forward = forward
        self.sent: defaultdict[str, list[str]] = defaultdict(list)

    def text(self, message_id: str) -> str:
        """All that was sent of one message."""
        if pieces := self.sent.get(message_id):
            pieces[:] = ["".join(pieces)]
            return pieces[0]
        return ""

    def within(self, call_id: str) -> list[str]:
        """The ids of the messages sent by this call or by calls inside it, oldest first."""
        return [id for id in self.sent if id.startswith(call_id)]


# An unstreamed run starts with this channel, which lets it tell whether some layer has muted it.
UNHEARD = Channel(None)
