"""The working state of one turn on our own runner."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from attrs import define
from returns.result import Failure

from pipeline import codec
from pipeline.agents.journal import Journal
from pipeline.agents.plan import Plan
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.runtime import Emit, Run
from pipeline.runtime.pauses import all_paused
from pipeline.stores.base import Pause, Transfer
from pipeline.values.messages import Message, TextChunk
from pipeline.values.pauses import Path, Paused


@define
class Frame:
    """What an agent starts from. It travels beside the `agent` stack, not through it."""

    messages: tuple[Message, ...]
    message: Message
    loop: Path | None = None  # The step of the nearest `Loop`, which a tool may end it at.
    depth: int = 0


class Draft(NamedTuple):
    """A message on the way to a reply, whose text a layer further out has yet to see."""

    message: Message
    chunk: TextChunk


class Output(NamedTuple):
    """An `output_key` that was written before every layer had seen the reply."""

    agent: str
    author: str
    text: str
    previous: list[Any]  # The value before, if there was one.


class Attempts:
    """Numbers the calls of `next`, as a layer that tries an agent again must not repeat a payment.

    A resume replays the attempts that succeeded, and passes over those that were given up.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._counts: dict[Path, int] = {}
        self.succeeded: set[Path] = set()
        self.given_up: set[Path] = set()  # Those that failed, and that more attempts followed.

    def begin(self, path: Path) -> tuple[Path, tuple[Message, ...]]:
        """A path for the next attempt of the stack at `path`, and what earlier ones finished."""
        count = self._counts.get(path, 0)
        if count and (last := (*path, count - 1)) not in self.succeeded:
            self.given_up.add(last)
        while (attempt := (*path, count)) in self.given_up:
            count += 1
        self._counts[path] = count + 1
        earlier: tuple[Message, ...] = ()
        for index in range(count):
            earlier += self._journal.messages((*path, index))
        return attempt, earlier


class Turn:
    """A run with agents in it. `agent` is in charge now."""

    pause: Pause | None = None  # The one that is being resumed.
    seeded = False  # Its history is the caller's, and not yet stored.
    entered = False  # Past the `run` layers.
    tool_started = False
    transcript: tuple[Message, ...] = ()  # Up to the reply, if it is known without the journal.
    handed: tuple[str, Path, Transfer] | None = None  # The last handoff that a layer filtered.

    def __init__(
        self, plan: Plan, run: Run, journal: Journal, emit: Emit | None, agent: str
    ) -> None:
        self.plan, self.run, self.journal, self.emit = plan, run, journal, emit
        self.agent = agent if agent in plan.agents else plan.root
        self.first_agent = journal.first_agent = self.agent
        self.transfers: dict[Path, Transfer] = {}
        self.replies: dict[Path, str] = {}  # The text that went into a stack that may edit it.
        self.loops: dict[Path, Path | None] = {}  # By an agent's call, the `Loop` step round it.
        self.on_stored: list[Callable[[tuple[Message, ...]], Awaitable[None]]] = []
        # These outlast a pause:
        self.handovers: dict[str, str] = {}  # By agent, a target that takes its next model call.
        self.drafts: dict[Path, Draft] = {}
        self.outputs: dict[str, Output] = {}
        self.temp_outputs: dict[str, Any] = {}
        self.loops_ended: set[Path] = set()

    @cached_property
    def attempts(self) -> Attempts:
        """Of the `run` stack, and of each call of an agent."""
        return Attempts(self.journal)

    def end_loop(self, ctx: Context) -> None:
        """End the nearest `Loop` round a call, as a tool's result with `ends_loop` does."""
        path = ctx.site.path
        around = (path[:end] for end in range(len(path), 0, -1))
        if step := next((self.loops[at] for at in around if at in self.loops), None):
            self.loops_ended.add(step)

    def saved(self) -> dict[str, Any]:
        """What a resume needs beside the journal and the run, as JSON data."""
        return {
            "drafts": [
                [path, codec.encode(message), chunk.agent_name, chunk.message_id]
                for path, (message, chunk) in self.drafts.items()
            ],
            "handovers": self.handovers,
            "outputs": self.outputs,
            "temp_outputs": self.temp_outputs,
            "loops_ended": sorted(self.loops_ended),
            "given_up": sorted(self.attempts.given_up),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Take up what `saved` gave."""
        for path, encoded, agent_name, id in saved.get("drafts", ()):
            message = codec.decode(encoded)
            self.drafts[tuple(path)] = Draft(message, TextChunk(message.text, agent_name, id))
        self.outputs = {key: Output(*fields) for key, fields in saved.get("outputs", {}).items()}
        self.handovers = dict(saved.get("handovers", ()))
        self.temp_outputs = dict(saved["temp_outputs"])
        self.loops_ended = set(map(tuple, saved["loops_ended"]))
        self.attempts.given_up = set(map(tuple, saved["given_up"]))


def turn_of(ctx: Context) -> Turn | None:
    """The turn of a call on our own runner, for callbacks that steer it as their framework lets."""
    turn = ctx.site.run.driver
    return turn if isinstance(turn, Turn) and turn.run is ctx.site.run else None


def first_failure(results: Iterable[object]) -> Outcome[Any] | None:
    """What ends a group of parallel calls, if anything: a fault, or else all their pauses."""
    pauses = []
    for result in results:
        if isinstance(result, Failure):
            if not isinstance(paused := result.failure(), Paused):
                return result
            pauses.append(paused)
    return Failure(all_paused(pauses)) if pauses else None
