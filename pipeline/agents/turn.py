"""The working state of one turn on our own runner."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from attrs import Factory, define
from returns.result import Failure

from pipeline import codec
from pipeline.agents.journal import Journal
from pipeline.agents.plan import Plan
from pipeline.core.layer import Outcome
from pipeline.runtime import Emit, Run
from pipeline.runtime.pauses import all_paused
from pipeline.stores.base import Pause, Transfer
from pipeline.values.messages import Message, TextChunk
from pipeline.values.pauses import Path, Paused


class Frame(NamedTuple):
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


@define(eq=False, repr=False)
class Turn:
    """A run with agents in it."""

    plan: Plan
    run: Run
    journal: Journal
    emit: Emit | None
    first_agent: str
    agent: str  # In charge now.
    pause: Pause | None = None  # The one that is being resumed.
    seeded: bool = False  # Its history is the caller's, and not yet stored.
    entered: bool = False  # Past the `run` layers.
    tool_started: bool = False
    handed: tuple[str, Path, Transfer] | None = None  # The last handoff that a layer filtered.
    transfers: dict[Path, Transfer] = Factory(dict)
    replies: dict[Path, str] = Factory(dict)  # The text that went into a stack that may edit it.
    # These outlast a pause:
    drafts: dict[Path, Draft] = Factory(dict)
    outputs: dict[str, Output] = Factory(dict)
    temp_outputs: dict[str, Any] = Factory(dict)
    loops_ended: set[Path] = Factory(set)
    given_up: set[Path] = Factory(set)  # Attempts that failed, and that a layer followed with more.
    succeeded: set[Path] = Factory(set)
    _attempts: dict[Path, int] = Factory(dict)

    def attempt(self, path: Path) -> tuple[Path, tuple[Message, ...]]:
        """A path for one call of `next` from the stack at `path`, and what earlier ones finished.

        A layer that tries an agent again must not make it repeat a payment. A resume replays
        the attempts that succeeded, and passes over those that failed.
        """
        count = self._attempts.get(path, 0)
        if count and (last := (*path, count - 1)) not in self.succeeded:
            self.given_up.add(last)
        while (attempt := (*path, count)) in self.given_up:
            count += 1
        self._attempts[path] = count + 1
        earlier: tuple[Message, ...] = ()
        for index in range(count):
            earlier += self.journal.messages((*path, index))
        return attempt, earlier

    def saved(self) -> dict[str, Any]:
        """What a resume needs beside the journal and the run, as JSON data."""
        return {
            "drafts": [
                [path, codec.encode(message), chunk.agent_name, chunk.message_id]
                for path, (message, chunk) in self.drafts.items()
            ],
            "outputs": self.outputs,
            "temp_outputs": self.temp_outputs,
            "loops_ended": sorted(self.loops_ended),
            "given_up": sorted(self.given_up),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Take up what `saved` gave."""
        for path, encoded, agent_name, id in saved.get("drafts", ()):
            message = codec.decode(encoded)
            self.drafts[tuple(path)] = Draft(message, TextChunk(message.text, agent_name, id))
        self.outputs = {key: Output(*fields) for key, fields in saved.get("outputs", {}).items()}
        self.temp_outputs = dict(saved["temp_outputs"])
        self.loops_ended = set(map(tuple, saved["loops_ended"]))
        self.given_up = set(map(tuple, saved["given_up"]))


def first_failure(results: Iterable[object]) -> Outcome[Any] | None:
    """What ends a group of parallel calls, if anything: a fault, or else all their pauses."""
    pauses = []
    for result in results:
        if isinstance(result, Failure):
            if not isinstance(paused := result.failure(), Paused):
                return result
            pauses.append(paused)
    return Failure(all_paused(pauses)) if pauses else None
