"""Work on a conversation, kept on its messages so that no turn repeats it."""

from typing import Any

from pipeline import Message, incremental


class Memo:
    """One layer's work on single messages, and on the history as its last call saw it.

    The first survives an outer layer that trims or edits the history. The second saves even
    visiting the old messages.
    """

    def __init__(self) -> None:
        self._place = incremental(lambda _, __: {}, dict[str, Any]())

    def of(self, message: Message) -> dict[str, Any]:
        """A place for work on this message, for as long as it lives."""
        return self._place((message,))

    def recall(self, history: tuple[Message, ...]) -> Any:
        """The work that was kept for a history which this one extends, or `None`."""
        earlier, work = self.of(history[0]).get("history", ((), None)) if history else ((), None)
        return work if earlier == history[: len(earlier)] else None

    def keep(self, history: tuple[Message, ...], work: Any) -> None:
        """Keep the work on this history, in place of that on any with the same first message."""
        if history:
            self.of(history[0])["history"] = history, work
