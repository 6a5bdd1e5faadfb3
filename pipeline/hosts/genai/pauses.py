"""Turns that wait for a person. The SDK has no pauses, so each is a session in the store."""

import secrets
from typing import Any

from attrs import evolve, frozen
from google.genai import types
from pydantic import BaseModel, Field

from pipeline import Add, InvalidInput, Pending, Set
from pipeline.runtime import Runtime
from pipeline.runtime.pauses import Decisions
from pipeline.stores import SessionKey, Store

_TURN = "private:genai:turn"
_NOT_PENDING = (
    "Nothing is pending under that id. It was decided already, or declined by a newer message, or "
    "it belongs to another user, chat or store."
)


def new_ticket() -> str:
    """A name for a paused turn, which nobody can guess."""
    return secrets.token_hex(12)


class Pause(BaseModel):
    """`contents[start]` is the turn's message, and `due` numbers the last round's paused calls."""

    ticket: str  # The same for each pause of a turn, so that an undecided call keeps its id.
    claim: str = Field(default_factory=lambda: f"private:genai:{new_ticket()}")
    model: str
    session_id: str
    in_chat: bool
    contents: list[types.Content]
    start: int
    due: list[int]
    state: dict[str, Any]
    run: dict[str, Any]
    notes: dict[str, Any]
    inner: dict[int, list["InnerCall"]] = {}  # The calls of each due function that waits for one.

    def _inside(self) -> list["Pause"]:
        return [call.pause for calls in self.inner.values() for call in calls if call.pause]

    def pending(self, runtime: Runtime) -> list[Pending]:
        """All that waits, with ids that start with the ticket of each pause on the way to it."""
        own = runtime.begin(saved=self.run).waiting.values()
        inside = [pending for pause in self._inside() for pending in pause.pending(runtime)]
        return [evolve(one, id=f"{self.ticket}-{one.id}") for one in (*own, *inside)]

    def split(self, decisions: Decisions) -> tuple[Decisions, Decisions]:
        """Of the decisions with this ticket, the run's own, and those for the pauses inside it."""
        start, inside = f"{self.ticket}-", tuple(f"{pause.ticket}-" for pause in self._inside())
        given = {id.removeprefix(start): decisions[id] for id in decisions if id.startswith(start)}
        further = {id: given.pop(id) for id in list(given) if id.startswith(inside)}
        return given, further

    def check(self, decisions: Decisions, runtime: Runtime) -> None:
        """Raise `InvalidInput` if a decision does not fit, at any depth."""
        own, further = self.split(decisions)
        runtime.begin(saved=self.run, decisions=own)
        for pause in self._inside():
            pause.check(further, runtime)


class InnerCall(BaseModel):
    """What came of a function's call of a wrapped client: a `response`, a `pause` or an error."""

    digest: str
    pause: Pause | None = None
    response: types.GenerateContentResponse | None = None
    said: list[types.Content] = []  # All that followed the question.
    # Of a chat: the length of its history before the call, and its state after it.
    after: int = 0
    state: dict[str, Any] = {}


@frozen
class Pauses:
    """One user's."""

    store: Store
    app: str
    user_id: str

    def _key(self, ticket: str) -> SessionKey:
        return SessionKey(self.app, self.user_id, f"paused-{ticket}")

    async def keep(self, pause: Pause) -> None:
        """Store it."""
        turn = Set(_TURN, pause.model_dump_json(exclude_none=True))
        await self.store.apply(self._key(pause.ticket), [turn, Set(pause.claim, 1)])

    async def find(self, decisions: Decisions, chat_id: str | None) -> Pause:
        """The pause that these decisions are about."""
        ticket = str(next(iter(decisions), "")).partition("-")[0]
        state = await self.store.apply(self._key(ticket), []) if len(ticket) == 24 else {}
        if _TURN not in state:
            raise InvalidInput(_NOT_PENDING)
        pause = Pause.model_validate_json(state[_TURN])
        is_all_its_own = all(str(id).startswith(f"{ticket}-") for id in decisions)
        if chat_id != (pause.session_id if pause.in_chat else None) or not is_all_its_own:
            raise InvalidInput(_NOT_PENDING)
        return pause

    async def take(self, pause: Pause) -> None:
        """Use it up. Of several callers who resume it at once, one alone gets past this."""
        state = await self.store.apply(self._key(pause.ticket), [Add(pause.claim, -1)])
        if state[pause.claim] != 0:
            raise InvalidInput(_NOT_PENDING)
        await self.drop(pause)

    async def drop(self, pause: Pause) -> None:
        """Remove it."""
        await self.store.delete_session(self._key(pause.ticket))
