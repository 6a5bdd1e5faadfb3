"""The way out for chunks. It remembers what it carried, so the rest of a text can follow."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from pipeline.values.messages import TextChunk

# What it returns is awaited, unless that is `None`.
Send: TypeAlias = Callable[[TextChunk], Awaitable[None] | None]


class Channel:
    """`sent` holds the pieces of each message. A message's id extends its agent call's id.

    With no `forward`, chunks go nowhere. Whole messages may still leave by the `outlet`, once the
    context's redactions have been applied to them.
    """

    __slots__ = ("closed", "forward", "outlet", "sent")

    def __init__(self, forward: Send | None, outlet: "Channel | None" = None) -> None:
        self.forward, self.outlet = forward, outlet
        self.sent: defaultdict[str, list[str]] = defaultdict(list)
        self.closed: set[str] = set()  # The ids of messages that a reply cannot be the rest of.

    def text(self, message_id: str) -> str:
        """All that was sent of one message."""
        if pieces := self.sent.get(message_id):
            pieces[:] = ["".join(pieces)]
            return pieces[0]
        return ""

    def within(self, call_id: str) -> list[str]:
        """The ids of the messages sent by this call or by calls inside it, oldest first."""
        return [id for id in self.sent if id.startswith(call_id)]
