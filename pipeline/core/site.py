"""What stands behind a context: the call that it belongs to, and the run that makes the call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

from attrs import define

from pipeline.values.effects import Effect
from pipeline.values.failures import HookError
from pipeline.values.frozen import EMPTY
from pipeline.values.messages import Message, ToolCall
from pipeline.values.pauses import Decided, Path
from pipeline.values.payloads import Tool
from pipeline.values.storage import Artifact, Memory, SessionKey
from pipeline.values.usage import ModelName, Usage
from pipeline.values.verdicts import Point, Verdict

T = TypeVar("T")
_NOTHING_YET = object()
# Takes a `Message` or a `ToolResult`, and gives it back without what must not be kept.
Redaction: TypeAlias = Callable[[Any], Any]
# Told of each real model call: what it used, and the name of the model.
Meter: TypeAlias = Callable[[Usage, ModelName], None]


class Services(Protocol):
    """The part of a store that a context uses directly."""

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int: ...
    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None: ...
    async def list_artifacts(self, key: SessionKey) -> list[str]: ...
    async def search_memory(self, key: SessionKey, query: str, limit: int) -> list[Memory]: ...


class Invocation(Protocol):
    """What a context needs of a run. `pipeline.runtime.Run` is the one that there is."""

    id: str
    key: SessionKey
    deps: Any
    state: Mapping[str, Any]
    usage: Usage
    rehearsal: bool
    trial: object
    driver: object
    secrets: frozenset[str]
    listeners: frozenset[Callable[[Verdict], None]]
    buffering: frozenset[str]  # The layers that the log has named for holding the stream back.

    @property
    def anonymous(self) -> bool: ...
    @property
    def services(self) -> Services: ...
    @property
    def agents(self) -> Mapping[str, Any]: ...
    async def apply(self, *effects: Effect) -> Mapping[str, Any]: ...
    async def credential(self, name: str) -> str | None: ...
    def rehearse(self, trial: object) -> "Invocation": ...
    def hide(self, redaction: Redaction) -> None: ...
    def conceal(self, text: str) -> str: ...
    def note_refusal(self, refusal: HookError, instead_of: HookError | None) -> None: ...


@define
class FinalCall:
    """A call with the arguments that its tool will get, as JSON in `call` and as `typed` values.

    `given` is what they were made from. With a `problem`, the call cannot run.
    """

    call: ToolCall
    tool: Tool | None
    given: Mapping[str, Any]
    typed: Mapping[str, Any] = EMPTY
    problem: HookError | None = None


class Site:
    """One call of one stack. All the contexts of that call share it, and no layer needs it.

    `subject` names the model, tool, agent or handoff target. Most calls change little of the rest,
    so the class holds the defaults, and what comes from the `outer` call is looked up on demand.
    """

    tools: Mapping[str, Tool] = EMPTY
    # From before a pause:
    resumed = False
    decisions: Sequence[Decided] = ()
    held: tuple[str, Any] | None = None  # A digest of what the handler was asked, and its answer.
    call_id = ""
    # As the call goes on:
    started = False
    original: "Site | None" = None  # In a rehearsal, the real call that it is beside.
    answered: tuple[Any, Any] | None = None  # What the handler was last asked, and its result.

    def __init__(
        self,
        run: Invocation,
        owner: Any,
        point: Point,
        path: Path,
        subject: str,
        handler: Any,
        outer: "Site | None",
        redactions: tuple[Redaction, ...],
    ) -> None:
        self.run = run
        self.owner = owner  # The agent's composed stacks, which are the runtime's business.
        self.point = point
        self.path = path
        self.subject = subject
        self.handler = handler
        self.outer = outer
        self.redactions = redactions  # Those of the innermost context yet.
        # What last came out of a layer, and the channel on which its text was completed.
        self.result: Any = _NOTHING_YET
        self.completed_on: object = None

    @property
    def agent_name(self) -> str:
        """The agent that makes the call."""
        return str(self.owner.name)

    @cached_property
    def key(self) -> str:
        """A name that no other call has. Those of the calls inside this one start with it."""
        return "".join([f"{step}/" for step in (self.run.id, *self.path)])

    @cached_property
    def message(self) -> Message | None:
        """The user's message, as the layers so far have left it."""
        return self.outer.message if self.outer else None

    @cached_property
    def host(self) -> Any:
        """The framework's own context."""
        return self.outer.host if self.outer else None

    @cached_property
    def deps(self) -> Any:
        """The caller's own object: the run's, unless a host gives one for each call."""
        return self.outer.deps if self.outer else self.run.deps

    @cached_property
    def delegated(self) -> bool:
        """Whether this is inside a tool call."""
        return self.outer is not None and (self.outer.point == "tool" or self.outer.delegated)

    def redacted(self, content: T) -> T:
        """A message or result as this call's layers would leave it."""
        for redaction in reversed(self.redactions):
            content = redaction(content)
        return content
