"""ADK's session state, artifacts and memory, behind `ctx`.

ADK stores what a key became, and only with an event. So from a write until its event is stored,
the latest value is kept here, where every invocation in this process finds it.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from attrs import Factory, define
from google.adk.agents.context import Context as AdkContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

from pipeline import Add, Append, Artifact, Effect, LimitExceeded, Memory, StoreError, freeze, thaw
from pipeline.stores import SessionKey, Store
from pipeline.values.effects import scope_of, updated


@define(eq=False)
class _Unstored:
    """One key that is being written. `deltas` are those of the events on their way to storage."""

    users: int = 0
    writes: int = 0
    value: Any = None
    deltas: dict[int, dict[str, Any]] = Factory(dict)


_IS_TEXT = "hookstack_text"  # In an artifact's metadata.
_lock = threading.Lock()
_unstored: dict[Hashable, _Unstored] = {}


class SessionState:
    """One invocation's services. `current` gives ADK's context for the call under way.

    With a `store`, the `user:` and `app:` keys that layers `Add` to are kept there.
    """

    def __init__(
        self,
        invocation: InvocationContext,
        store: Store | None,
        current: Callable[[], AdkContext],
    ) -> None:
        self._session = weakref.ref(invocation.session)
        self.service, self._store, self._current = invocation.session_service, store, current
        self._due: dict[str, Any] = {}  # What was written since the last event.

    @property
    def session(self) -> Session:
        """ADK's session."""
        session = self._session()
        assert session is not None
        return session

    def _place(self, name: str) -> Hashable:
        session = self.session
        owner = {"app": (), "user": (session.user_id,)}.get(scope_of(name))
        owner = (session.user_id, session.id) if owner is None else owner
        return id(self.service), session.app_name, owner, name

    def _hold(self, name: str) -> _Unstored:
        with _lock:
            entry = _unstored.setdefault(self._place(name), _Unstored())
            entry.users += 1
            return entry

    def _release(self, name: str) -> None:
        with _lock:
            entry = _unstored[self._place(name)]
            entry.users -= 1
            if not entry.users:
                del _unstored[self._place(name)]

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        """Write, and give all the state."""
        counts: Mapping[str, Any] = {}
        if self._store:
            counts = await self._store.apply(key, [])
            added = {effect.key for effect in effects if isinstance(effect, Add)}
            shared = {name for name in (*counts, *added) if scope_of(name) in ("app", "user")}
            counted = [effect for effect in effects if effect.key in shared]
            effects = [effect for effect in effects if effect.key not in shared]
            updated(_frozen(self.session.state), effects)  # A misfit raises before any is written.
            counts = await self._store.apply(key, counted) if counted else counts
        state = await self._write(effects) if effects else _frozen(self.session.state)
        return {**state, **counts}

    async def _write(self, effects: Sequence[Effect]) -> Mapping[str, Any]:
        adk = self._current()  # Inside an `AgentTool`, it has a copy of the session.
        own, delta = self.session.state, adk.actions.state_delta
        entries = {name: self._hold(name) for name in {effect.key for effect in effects}}
        try:
            # Another invocation may have added to these since this one's session was read.
            growing = {
                effect.key
                for effect in effects
                if isinstance(effect, Add | Append)
                and scope_of(effect.key) != "temp"
                and effect.key not in delta
            }
            unknown = any(not entries[name].writes for name in growing)
            stored = (await self.stored(events=1)).state if unknown else own
            with _lock:
                latest = {
                    name: entries[name].value if entries[name].writes else stored.get(name)
                    for name in growing
                }
                state = updated(_frozen(own | latest), effects)
                for name, entry in entries.items():
                    own[name] = adk.session.state[name] = value = thaw(state.get(name))
                    if name in delta:
                        delta[name] = value
                    if scope_of(name) != "temp":
                        entry.value, entry.writes = value, entry.writes + 1
                        entry.users += name not in self._due
                        self._due[name] = value
                        for under_way in entry.deltas.values():
                            under_way[name] = value
            return state
        finally:
            for name in entries:
                self._release(name)

    async def stored(self, events: int | None = None) -> Session:
        """The session as it is stored now, with its last `events`, or all."""
        session = self.session
        fresh = await self.service.get_session(
            app_name=session.app_name,
            user_id=session.user_id,
            session_id=session.id,
            config=GetSessionConfig(num_recent_events=events),
        )
        return fresh or session

    @property
    def is_due(self) -> bool:
        """Whether any write still needs an event."""
        return bool(self._due)

    @contextmanager
    def storing(self, event: Event) -> Iterator[None]:
        """Put the writes so far on an event, which is stored inside the block."""
        due, self._due, delta = self._due, {}, event.actions.state_delta
        with _lock:
            entries = {name: _unstored[self._place(name)] for name in due}
            for name, entry in entries.items():
                if self.session.state.get(name) != due[name]:  # ADK's own code wrote it later.
                    entry.value = self.session.state.get(name)
                elif name in delta and delta[name] != due[name]:
                    entry.value = delta[name]
                delta[name], entry.deltas[id(delta)] = entry.value, delta
        try:
            yield
        finally:
            for name, entry in entries.items():
                with _lock:
                    del entry.deltas[id(delta)]
                if name in self._due:  # It was written again meanwhile.
                    self.session.state[name] = self._due[name]
                self._release(name)

    async def store(self, event: Event) -> None:
        """Store the writes so far with an event of their own."""
        with self.storing(event):
            await self.service.append_event(self.session, event)

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:
        """A `Part` has no room for both text and a type, so such text is kept as bytes."""
        data, mime_type, metadata = artifact.data, artifact.mime_type, thaw(artifact.metadata)
        if isinstance(data, str) and mime_type == "text/plain":
            part = types.Part(text=data)
        else:
            if isinstance(data, str):
                data, metadata[_IS_TEXT] = data.encode(), True
            part = types.Part.from_bytes(data=data, mime_type=mime_type)
        return await self._having("artifact").save_artifact(artifact.name, part, metadata or None)

    async def load_artifact(
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        """That version, or the latest."""
        adk = self._having("artifact")
        if (about := await adk.get_artifact_version(name, version)) is None:
            return None
        part = await adk.load_artifact(name, about.version) or types.Part()
        blob = part.inline_data or types.Blob(mime_type="text/plain")
        data, metadata = blob.data or b"", dict(about.custom_metadata)
        text = data.decode() if metadata.pop(_IS_TEXT, False) else part.text
        content = data if text is None else text
        return Artifact(name, content, blob.mime_type or "", metadata, about.version)

    async def list_artifacts(self, key: SessionKey) -> list[str]:
        """The session's names and the user's."""
        return sorted(await self._having("artifact").list_artifacts())

    async def search_memory(self, key: SessionKey, query: str, limit: int) -> list[Memory]:
        """What ADK's memory service finds, in its order. It gives no sessions and no scores."""
        found = (await self._having("memory").search_memory(query)).memories[:limit]
        texts = ["".join(part.text or "" for part in entry.content.parts or ()) for entry in found]
        return [
            Memory(text, entry.content.role or "user", "", 1 / rank)
            for rank, (text, entry) in enumerate(zip(texts, found, strict=True), 1)
        ]

    def _having(self, kind: str) -> AdkContext:
        adk = self._current()
        if getattr(adk.get_invocation_context(), f"{kind}_service") is None:
            raise StoreError(f"ADK's runner has no {kind} service. Pass it `{kind}_service=`.")
        return adk


def _frozen(state: Mapping[str, Any]) -> dict[str, Any]:
    """ADK cannot delete a key, so `None` stands for none. Live objects are left out."""
    frozen = {}
    for name, value in state.items():
        with suppress(TypeError, LimitExceeded):
            if value is not None:
                frozen[name] = freeze(value)
    return frozen
