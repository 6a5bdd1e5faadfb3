"""A request's messages as our instructions and conversation, and the way back."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage

from pipeline.hosts.langchain.messages import KEY, from_message, from_result, to_message, to_result
from pipeline.hosts.shared import Originals, answered, without_refusals
from pipeline.values.ids import new_id
from pipeline.values.messages import Message

_BLOCKED = "hookstack_blocked"


def refusal(text: str, forgettable: bool) -> AIMessage:
    """The reply to a blocked turn. It stays in the thread, so it is marked to be left out."""
    return AIMessage(text, id=new_id(), response_metadata={_BLOCKED: forgettable})


def _forgettable(message: Message) -> Any:
    return message.provider.get(KEY, {}).get("response_metadata", {}).get(_BLOCKED)


class History:
    """All the system messages make up `instructions`, and the others `messages`."""

    def __init__(self, system: SystemMessage | None, messages: Sequence[BaseMessage]) -> None:
        self._given = {"system_message": system, "messages": messages}
        self._systems = [it for it in (system, *messages) if isinstance(it, SystemMessage)]
        self._originals = Originals(
            _read(it for it in messages if not isinstance(it, SystemMessage))
        )
        self.instructions = "\n\n".join(it.text for it in self._systems)
        self.messages = list(answered(without_refusals(self._originals.messages, _forgettable)))

    def restored(self, instructions: str, messages: Sequence[Message]) -> dict[str, Any]:
        """The `system_message` and `messages` of the request that the layers have made."""
        if instructions == self.instructions and list(messages) == self._originals.messages:
            return dict(self._given)
        first, *others = self._instructing(instructions) or [None]
        written = self._originals.written(messages, _write)
        return {"system_message": first, "messages": [*others, *written]}

    def _instructing(self, instructions: str) -> list[Any]:
        if instructions == self.instructions:
            return self._systems
        blocks = self._systems[0].content if len(self._systems) == 1 else None
        if not (instructions and blocks and isinstance(blocks, list)):
            return [SystemMessage(instructions)] if instructions else []
        if instructions.startswith(self.instructions):  # A cached prefix keeps its marker.
            added = instructions.removeprefix(self.instructions)
            return [SystemMessage([*blocks, {"type": "text", "text": added}])]
        last = blocks[-1] if isinstance(blocks[-1], dict) else {}
        return [SystemMessage([last | {"type": "text", "text": instructions}])]


def _read(messages: Iterable[BaseMessage]) -> Iterator[tuple[Message, list[Any]]]:
    for are_results, group in groupby(messages, lambda it: isinstance(it, ToolMessage)):
        if are_results:
            results: list[Any] = list(group)
            yield Message("tool", map(from_result, results)), results
        else:
            yield from ((from_message(it), [it]) for it in group)


def _write(message: Message) -> Iterable[BaseMessage]:
    return map(to_result, message.tool_results) if message.role == "tool" else [to_message(message)]
