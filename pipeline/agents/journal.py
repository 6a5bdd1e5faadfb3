"""The steps of the turn under way. They are its history, and what a resume replays."""

import asyncio
from collections.abc import Awaitable, Container, Mapping, Sequence
from enum import IntEnum
from typing import Any, get_args

from pipeline.runtime import unanswered
from pipeline.stores.base import Audience, Lease, Pause, Step, Transfer
from pipeline.values.messages import Message, ToolResult
from pipeline.values.pauses import Path

INTERRUPTED = "The call was interrupted, and it is not known whether it took effect."
DECLINED = "The call was declined and not run: the conversation went on without a decision on it."


class Mark(IntEnum):
    """The end of a path that is not a numbered call. Steps sort by path, and these are stored."""

    USER = -1
    REPLY = 2**30
    TRANSFER = 2**30 + 1


USER: Path = (Mark.USER,)


class Journal:
    """Steps that the history needs are written at once, and the others only if the turn pauses.

    `preface` is what goes into the history before this turn does: a seed, or what an earlier turn
    left unfinished. While it is `guarding` an earlier turn's pause, nothing at all is written.
    """

    def __init__(self, lease: Lease, steps: Sequence[Step] = ()) -> None:
        self._lease = lease
        self._unwritten: list[Step] = []
        self._opening: asyncio.Lock | None = None
        self.steps = {step.path: step for step in steps} if steps else {}
        self.rounds: dict[Path, Message] = {}  # The results of a message's calls, once all are in.
        self.preface: tuple[Message, ...] | None = None
        self.first_agent = ""
        self.guarding = False

    def get(self, path: Path) -> Any:
        """The value of the step at this path, or `None`."""
        step = self.steps.get(path)
        return None if step is None else step.value

    def note(
        self, path: Path, value: Message | ToolResult | Transfer, audience: Audience = "replay"
    ) -> None:
        """Remember a step, without storing it yet."""
        self.steps[path] = step = Step(path, value, audience)
        self._unwritten.append(step)

    def write(self, path: Path, value: Message | ToolResult) -> Awaitable[None]:
        """Store a step of the history."""
        self.steps[path] = step = Step(path, value, "history")
        if self.preface is None and not self.guarding:
            return self._lease.write((step,), None)
        return self._write_first(step)

    async def _write_first(self, step: Step) -> None:
        if self.guarding:
            self._unwritten.append(step)
        else:
            await self._write_preface()
            await self._lease.write((step,), None)

    async def _write_preface(self) -> None:
        if self.preface is not None:
            await self._lease.commit(self.preface, self.first_agent)
            self.preface = None

    async def open(self) -> None:
        """Make this the session's turn, in place of any that had paused."""
        self._opening = self._opening or asyncio.Lock()
        async with self._opening:  # Parallel tools wait here, as none may start before it is done.
            await self._write_preface()
            while self.guarding and (due := self._take_unwritten({"history"})):
                await self._lease.write(due, None)
            self.guarding = False

    def _take_unwritten(self, audiences: Container[Audience]) -> list[Step]:
        current = [step for step in self._unwritten if self.steps[step.path] is step]
        self._unwritten = [step for step in current if step.audience not in audiences]
        return [step for step in current if step.audience in audiences]

    async def pause(self, pause: Pause) -> None:
        """Store all that a resume needs."""
        await self.open()
        await self._lease.write(self._take_unwritten(get_args(Audience)), pause)

    async def commit(self, messages: tuple[Message, ...], agent: str) -> None:
        """End the turn, with these as its messages."""
        await self._lease.commit((self.preface or ()) + messages, agent)
        self.preface, self.guarding = None, False

    def messages(self, under: Path) -> tuple[Message, ...]:
        """What later agents of this turn see of the calls under a path."""
        steps = {path: step for path, step in self.steps.items() if path[: len(under)] == under}
        return transcript(steps, ("history", "turn"))


def transcript(
    steps: Mapping[Path, Step],
    audiences: Container[Audience] = ("history",),
    unfinished: str | None = INTERRUPTED,
    declined: Container[Path] = (),
    rounds: Mapping[Path, Message] = {},
) -> tuple[Message, ...]:
    """The steps as a conversation, with each message's calls followed by their results.

    A call with no result is said to be `unfinished`, unless it is among the `declined`. With
    `unfinished=None` it is left open.
    """
    messages: list[Message] = []
    round: Path | None = None
    for path, message, audience in sorted(steps.values()):
        if round is not None and path[: len(round)] == round:
            continue  # A result, or the private work of an agent used as a tool.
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
                results.append(unanswered(call, DECLINED if at in declined else unfinished))
        if results:
            messages.append(Message("tool", results))
    return tuple(messages)
