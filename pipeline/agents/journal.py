"""The steps of the turn under way. They are its history, and what a resume replays."""

from collections.abc import Awaitable, Container, Mapping, Sequence
from typing import Any

from pipeline.stores.base import Audience, Lease, Pause, Step, Transfer
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Path

# Steps sort by path. These go before and after the numbered calls under the same parent.
USER: Path = (-1,)
REPLY = 2**30
TRANSFER = REPLY + 1
LOOP_ENDED = REPLY + 2
GIVEN_UP = REPLY + 3  # Marks an attempt that a layer followed with another, after it failed.
HELD = REPLY + 4  # What a model or tool had answered when a layer round it paused.
TEMP_OUTPUT = REPLY + 5  # A reply under a `temp:` key, which no store keeps.

INTERRUPTED = "The call was interrupted, and it is not known whether it took effect."
WITHHELD = "The call or its result was withheld by a policy."
DECLINED = "The call was declined and not run: the conversation went on without a decision on it."


def error_result(call: ToolCall, message: str) -> ToolResult:
    """What the model is told of a call that gave no value."""
    return ToolResult(message, name=call.name, call_id=call.id, is_error=True)


class Journal:
    """Steps that the history needs are written at once, and the others only if the turn pauses."""

    __slots__ = ("_lease", "_unwritten", "rounds", "steps")

    def __init__(self, lease: Lease, steps: Sequence[Step] = ()) -> None:
        self._lease = lease
        self._unwritten: list[Step] = []
        self.rounds: dict[Path, Message] = {}  # The results of a message's calls, once all are in.
        self.steps = {step.path: step for step in steps} if steps else {}

    def get(self, path: Path) -> Any:
        """The value of the step at this path, or `None`."""
        step = self.steps.get(path)
        return None if step is None else step.value

    def note(
        self, path: Path, value: Message | ToolResult | Transfer, audience: Audience = "replay"
    ) -> None:
        """Remember a step that only this turn needs."""
        self.steps[path] = step = Step(path, value, audience)
        self._unwritten.append(step)

    def write(self, path: Path, value: Message | ToolResult) -> Awaitable[None]:
        """Store a step of the history."""
        self.steps[path] = step = Step(path, value, "history")
        return self._lease.write((step,), None)

    async def pause(self, pause: Pause) -> None:
        """Store all that a resume needs."""
        await self._lease.write([s for s in self._unwritten if self.steps[s.path] is s], pause)

    def messages(self, under: Path) -> tuple[Message, ...]:
        """What later agents of this turn see of the calls under a path."""
        steps = {path: step for path, step in self.steps.items() if path[: len(under)] == under}
        return transcript(steps, ("history", "turn"))


def transcript(
    steps: dict[Path, Step],
    audiences: Container[Audience] = ("history",),
    unfinished: str | None = INTERRUPTED,
    waiting: Container[Path] = (),
    rounds: Mapping[Path, Message] = {},
) -> tuple[Message, ...]:
    """The steps as a conversation, with each message's calls followed by their results.

    A call with no result is said to be declined if it is `waiting`, and otherwise `unfinished`.
    With `unfinished=None` it is left open.
    """
    messages: list[Message] = []
    round: Path | None = None
    for path in sorted(steps):
        if round is not None and path[: len(round)] == round:
            continue  # A result, or the private work of an agent used as a tool.
        _, message, audience = steps[path]
        if not isinstance(message, Message) or audience not in audiences or not message.parts:
            continue
        messages.append(message)
        if message.role == "user":
            continue
        if path in rounds:  # The very message that layers saw, so that their work on it is kept.
            messages.append(rounds[round := path])
            continue
        results = []
        for index, call in enumerate(message.tool_calls):
            round = path
            if (step := steps.get(at := (*path, index))) and isinstance(step.value, ToolResult):
                results.append(step.value)
            elif unfinished is not None:
                never_ran = at in waiting and (*at, HELD) not in steps
                results.append(error_result(call, DECLINED if never_ran else unfinished))
        if results:
            messages.append(Message("tool", results))
    return tuple(messages)
