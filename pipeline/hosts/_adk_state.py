"""ADK's session state and artifacts, behind `ctx`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, get_args

from google.adk.agents.context import Context as AdkContext
from google.adk.sessions.state import State
from google.genai import types

from pipeline.failures import LimitExceeded
from pipeline.frozen import EMPTY, freeze, thaw
from pipeline.hosts._calls import HostCall
from pipeline.hosts._state import Beside, Invocation, NoServices, opening
from pipeline.payloads import Tool
from pipeline.services import Artifact, SessionKey
from pipeline.state import Effect, Scope, updated


class AdkInvocation(Invocation):
    """`writers` are the calls that have written each key, and `tools` what each agent offers."""

    def __init__(self, adk: AdkContext) -> None:
        super().__init__(updated(EMPTY, opening(EMPTY, adk.invocation_id)))
        self.key = SessionKey(adk.session.app_name, adk.user_id, adk.session.id)
        self.writers: defaultdict[str, set[State]] = defaultdict(set)
        self.tools: dict[str, Mapping[str, Tool]] = {}


# An `AgentTool` runs its agent in a session that is thrown away. The calls in there belong to the
# invocation, and use the state, of the call that this holds.
delegating: ContextVar[AdkContext | None] = ContextVar("delegating", default=None)
_invocations = Beside[dict[str, AdkInvocation]]()


def call_in(adk: AdkContext) -> tuple[HostCall, AdkInvocation]:
    """A call that ADK has made this context for, and its invocation."""
    outer = delegating.get() or adk
    known = _invocations.keep(outer.session, dict)
    invocation = known.setdefault(outer.invocation_id, AdkInvocation(outer))
    services = _Services(adk, outer, invocation)
    return HostCall(invocation.key, invocation, services, get_args(Scope), adk), invocation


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
        data = artifact.data.encode() if isinstance(artifact.data, str) else artifact.data
        part = types.Part.from_bytes(data=data, mime_type=artifact.mime_type)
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
