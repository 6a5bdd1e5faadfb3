"""The working state of one turn on our own runner."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from returns.result import Failure

from pipeline.agents.journal import GIVEN_UP, HELD, Journal
from pipeline.core.channel import UNHEARD
from pipeline.core.context import Context
from pipeline.core.run import Run
from pipeline.values.failures import amended
from pipeline.values.ids import new_id
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Path, Paused, Pending
from pipeline.values.payloads import ModelRequest, ModelResponse

if TYPE_CHECKING:
    from pipeline.agents.plan import Plan
    from pipeline.core.layer import Outcome
    from pipeline.stores.base import Lease, Pause, Store, Transfer
    from pipeline.values.events import Event
    from pipeline.values.storage import SessionKey

Emit = Callable[["Event"], Awaitable[None] | None]  # It gives something to await if it must wait.
Asked = ModelRequest | ToolCall


class Frame(NamedTuple):
    """What an agent starts from. It travels beside the `agent` stack, not through it."""

    messages: tuple[Message, ...]
    message: Message
    loop_exit: Path | None = None
    quiet: bool = False  # Inside an agent used as a tool, which the caller does not hear.
    depth: int = 0


class Turn(Run):
    """A run with agents in it."""

    plan: Plan
    lease: Lease
    journal: Journal
    history: tuple[Message, ...]
    agent: str  # In charge now.
    first_agent: str
    emit: Emit | None = None
    channel = UNHEARD
    undecided: Mapping[Path, Pending] = {}
    entered = False  # Past the `run` layers.
    tool_started = False
    model_calls = 0
    handoffs = 0

    def __init__(self, key: SessionKey, store: Store, state: Mapping[str, Any], deps: Any) -> None:
        super().__init__(key, store, state, deps)
        self.pause: Pause | None = None  # The one that is being resumed.
        self.frames: dict[Path, Frame] = {}
        self.transfers: dict[Path, Transfer] = {}
        self.waiting: dict[str, Path] = {}
        # What each model and tool was last asked, and its answer before any layer.
        self.answers: dict[Path, tuple[Asked, Outcome[Any]]] = {}
        self.succeeded: set[Path] = set()  # Attempts.
        self._attempts: dict[Path, int] = {}

    def attempt(self, path: Path) -> tuple[Path, tuple[Message, ...]]:
        """A path for one call of `next` from the stack at `path`, and what earlier ones finished.

        A layer that tries an agent again must not make it repeat a payment. A resume replays
        the attempts that succeeded, and passes over those that failed.
        """
        if path not in self._attempts and self.pause is None:
            self._attempts[path] = 1
            return (*path, 0), ()
        count = self._attempts.get(path, 0)
        if count and (last := (*path, count - 1)) not in self.succeeded:
            self.journal.note((*last, GIVEN_UP), Message.model())
        while self.pause and self.journal.get((*path, count, GIVEN_UP)) is not None:
            count += 1
        self._attempts[path] = count + 1
        earlier: tuple[Message, ...] = ()
        for index in range(count):
            earlier += self.journal.messages((*path, index))
        return (*path, count), earlier

    @property
    def tool_ran(self) -> bool:
        """Whether a tool has started in this turn, or one had a result before it paused."""
        before = self.lease.stored.journal if self.pause else ()
        return self.tool_started or any(isinstance(step.value, ToolResult) for step in before)

    def held(self, path: Path, asked: Asked) -> Any:
        """On a resume, the answer that a layer paused on. It is given once, to the same ask."""
        if path in self.answers:
            return None
        answer = self.journal.get((*path, HELD))
        return answer if answer and self.journal.get((*path, HELD, 0)) == _digest(asked) else None

    def frame_around(self, ctx: Context) -> Frame:
        """The frame of the agent that made a tool call."""
        return self.frames[ctx._path[:-3]]  # Less the attempt, the round and the call.

    def failed(self, result: Outcome[Any], ctx: Context, call: ToolCall | None = None) -> Any:
        """A failure that came out of the stack at `ctx`. A new pause gets its `Pending` here."""
        paused = result.failure()
        if not isinstance(paused, Paused) or paused.pending:
            return result
        pending = self.undecided.get(ctx._path) or Pending(
            new_id(),
            paused.call or call,
            paused.message,
            paused.credential,
            ctx.agent_name,
            ctx.user_id,
            ctx.session_id,
        )
        self.waiting[pending.id] = ctx._path
        if ctx._path in self.answers:
            self._hold(ctx._path, *self.answers[ctx._path])
        return Failure(amended(paused, pending=(pending,)))

    def _hold(self, path: Path, asked: Asked, result: Outcome[Any]) -> None:
        answer = result.unwrap()
        if isinstance(answer, ModelResponse):
            answer = answer.message
        elif not isinstance(asked, ToolCall):
            return  # A model that returned the wrong type is asked again.
        self.journal.note((*path, HELD), answer)
        self.journal.note((*path, HELD, 0), _digest(asked))


def _digest(asked: Asked) -> Message:
    from hashlib import sha256

    from pipeline.codec import dumps  # The digest is stored, so it is made of the stored form.

    said: list[Any] = (
        [asked] if isinstance(asked, ToolCall) else [asked.instructions, *asked.messages]
    )
    return Message.model(sha256(b"".join(map(dumps, said))).hexdigest())


def turn_of(ctx: Context) -> Turn:
    """The turn that a context of our runner belongs to."""
    return ctx._run  # type: ignore[return-value]


def first_failure(results: list[Outcome[Any]]) -> Outcome[Any] | None:
    """What ends a group of parallel calls, if anything: a fault, or else all their pauses."""
    pauses = []
    for result in results:
        if isinstance(result, Failure):
            if not isinstance(paused := result.failure(), Paused):
                return result
            pauses.append(paused)
    if not pauses:
        return None
    return Failure(amended(pauses[0], pending=tuple(it for p in pauses for it in p.pending)))
