"""ADK's session state and artifacts, behind `ctx`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, get_args

from google.adk.agents.context import Context as AdkContext
from google.adk.sessions.state import State
from google.genai import types

from pipeline import Hooks, LimitExceeded, freeze, thaw
from pipeline.hosts.shared import Beside, HostCall, Invocation, NoServices
from pipeline.values.effects import Effect, Scope, updated
from pipeline.values.storage import Artifact, SessionKey


class Unconfirmed(Exception):
    """ADK has to ask a person first."""


class AdkInvocation(Invocation):
    """`writers` are the calls that have written each key. `schemas` are by agent and tool."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.writers: defaultdict[str, set[State]] = defaultdict(set)
        self.schemas: dict[tuple[str, str], Mapping[str, Any]] = {}


# An `AgentTool` runs its agent in a session that is thrown away. The calls in there belong to the
# invocation, and use the state, of the call that this holds.
delegating: ContextVar[AdkContext | None] = ContextVar("delegating", default=None)
_invocations = Beside[dict[str, AdkInvocation]]()


def invocation_of(adk: AdkContext) -> AdkInvocation:
    """The invocation that ADK has made this context in."""
    outer = delegating.get() or adk
    known = _invocations.keep(outer.session, dict)
    return known.setdefault(outer.invocation_id, AdkInvocation(outer.invocation_id))


def call_in(hooks: Hooks, adk: AdkContext) -> HostCall:
    """The call that ADK has made this context for."""
    outer, invocation = delegating.get() or adk, invocation_of(adk)
    return HostCall(
        hooks,
        adk.agent_name,
        SessionKey(outer.session.app_name, outer.user_id, outer.session.id),
        invocation,
        store=_Services(adk, outer, invocation),
        scopes=get_args(Scope),
        deps=adk,
        signals=(Unconfirmed,),
    )


class _Services(NoServices):
    def __init__(self, adk: AdkContext, outer: AdkContext, invocation: AdkInvocation) -> None:
        self._adk, self._outer, self._writers = adk, outer, invocation.writers

    async def apply(self, key: SessionKey, effects: Sequence[Effect]) -> Mapping[str, Any]:
        before = {}
        for name, value in self._outer.session.state.items():
            # ADK cannot delete a key, so `None` stands for none. Live objects are left out.
            with suppress(TypeError, LimitExceeded):
                if value is not None:
                    before[name] = freeze(value)
        state = updated(before, effects)
        for name in {effect.key for effect in effects}:
            self._adk.session.state[name] = value = thaw(state.get(name))
            # ADK stores values, not operations, and those of parallel calls in any order. So each
            # writer's delta gets the latest. One that is stored already is no longer read.
            self._writers[name].add(self._outer.state)
            for writer in self._writers[name]:
                writer[name] = value
        return state

    async def save_artifact(self, key: SessionKey, artifact: Artifact) -> int:  # type: ignore[override]
        data, mime_type = artifact.data, artifact.mime_type
        if isinstance(data, str) and mime_type == "text/plain":
            part = types.Part(text=data)
        else:
            data = data.encode() if isinstance(data, str) else data
            part = types.Part.from_bytes(data=data, mime_type=mime_type)
        return await self._adk.save_artifact(artifact.name, part, thaw(artifact.metadata) or None)

    async def load_artifact(  # type: ignore[override]
        self, key: SessionKey, name: str, version: int | None
    ) -> Artifact | None:
        if (about := await self._adk.get_artifact_version(name, version)) is None:
            return None
        part = await self._adk.load_artifact(name, about.version) or types.Part()
        blob = part.inline_data or types.Blob(mime_type="text/plain")
        data = part.text or blob.data or b""
        return Artifact(name, data, blob.mime_type or "", about.custom_metadata, about.version)

    async def list_artifacts(self, key: SessionKey) -> list[str]:  # type: ignore[override]
        return sorted(await self._adk.list_artifacts())
