"""What a store keeps, and what the runner asks of it.

A session is a list of settled messages, which only grows, and the journal of the turn under way.
Ending a turn moves its messages from the journal to the list in one write. So a journal that is
found at the start of a run belongs to a turn that paused, or whose worker died.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from pipeline.runtime.services import Services
from pipeline.values.frozen import EMPTY
from pipeline.values.messages import Message, ToolResult
from pipeline.values.pauses import Decided, Path, Pending
from pipeline.values.storage import SessionKey

# Who sees a step: later turns, only the later agents of this turn, or only a resume.
Audience: TypeAlias = Literal["history", "turn", "replay"]


class Transfer(NamedTuple):
    """A handoff that was allowed. `messages` is `None` unless a layer changed them."""

    target: str
    messages: tuple[Message, ...] | None


class Step(NamedTuple):
    """One finished piece of a turn. A later step at the same path replaces an earlier one."""

    path: Path
    value: Message | ToolResult | Transfer
    audience: Audience


class Pause(NamedTuple):
    """What `resume` needs beside the journal. `agent` was in charge when the turn paused."""

    message: Message
    invocation_id: str
    agent: str
    waiting: Mapping[Path, Pending]
    verdicts: Mapping[Path, Decided]  # Only format 1 has any: they are now in `saved`.
    saved: Mapping[str, Any] = EMPTY  # What the runtime needs, as JSON.


class RefusedTurn(NamedTuple):
    """A turn that was kept out of the history, when that had `position` messages."""

    position: int
    messages: tuple[Message, ...]


class Stored(NamedTuple):
    """A session. `state` has all three lasting scopes, and `agent` takes the next turn."""

    messages: tuple[Message, ...] = ()
    state: Mapping[str, Any] = EMPTY
    agent: str = ""
    journal: tuple[Step, ...] = ()
    pause: Pause | None = None
    refused: tuple[RefusedTurn, ...] = ()  # Only `all_sessions` reads them, so no run sees one.


class Lease(Protocol):
    """The sole right to write one session. It ends with its process. Each write is atomic."""

    @property
    def stored(self) -> Stored:
        """The session as it was when the lease began."""

    async def write(self, steps: Sequence[Step], pause: Pause | None) -> None:
        """Append to the journal, and set or clear the pause. Parallel tools call this at once."""

    async def commit(self, messages: tuple[Message, ...], agent: str) -> None:
        """Append to the settled messages, set the agent, and clear the journal and the pause."""

    async def keep_refused(self, messages: tuple[Message, ...]) -> None:
        """Keep a refused turn apart, at the position that the settled messages have reached."""

    async def release(self, *, delete: bool = False) -> None:
        """Let the next run in, or else `delete` the session. It never raises `StoreError`."""


class Store(Services, Protocol):
    """Keeps sessions and provides their services. What goes wrong is raised as `StoreError`."""

    async def lease(self, key: SessionKey, *, durable: bool = True) -> Lease:
        """Wait for the session, which need not exist. Waiting too long raises `Conflict`.

        Unless it is `durable`, its messages need be stored only once it pauses.
        """

    async def load(self, key: SessionKey) -> Stored:
        """The session as it is now, without waiting for a run."""

    async def sessions(self, app: str, user_id: str) -> list[str]:
        """The ids of a user's sessions, sorted."""

    async def pending(self, app: str) -> list[Pending]:
        """What waits for a person in any session of the app, the oldest pause first."""

    async def find_pending(self, app: str, id: str) -> SessionKey | None:
        """The session in which the `Pending` with this id waits."""

    def all_sessions(
        self, app: str, since: float | None = None
    ) -> AsyncIterator[tuple[SessionKey, Stored]]:
        """Each session last used at or after `since`, in Unix seconds, in no particular order."""

    async def export_user(self, app: str, user_id: str) -> dict[str, Any]:
        """All that is kept about a user, as JSON data."""

    def prune(self, app: str, before: float) -> AsyncIterator[list[SessionKey]]:
        """Delete the sessions last used before that time, but for any that a run has now.

        It gives the keys of each batch once that is gone.
        """

    async def delete_session(self, key: SessionKey) -> None:
        """Wait for the session, then remove its messages, state, artifacts and memory."""

    async def delete_user(self, app: str, user_id: str) -> None:
        """Remove all the user's sessions, and their own state and artifacts."""

    async def aclose(self) -> None:
        """Close any connections."""
