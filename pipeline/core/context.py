"""`ctx`: all that a layer or a tool may know and do."""

from collections.abc import Mapping
from typing import Any

from pipeline.core.channel import Channel, Send
from pipeline.core.run import Run
from pipeline.values.effects import Effect
from pipeline.values.events import TextChunk
from pipeline.values.failures import LimitExceeded
from pipeline.values.frozen import EMPTY, MAX_SIZE
from pipeline.values.messages import ToolCall
from pipeline.values.pauses import Decision, Path, Paused
from pipeline.values.payloads import Tool
from pipeline.values.storage import Artifact, Memory
from pipeline.values.usage import Usage

_new_chunk = TextChunk.__new__  # Quicker than a call of the class.


class Context:
    """An immutable view of a run from one call in it. For a test, use `testing.context()`.

    Fields are read-only properties, not frozen attributes, as that is several times cheaper to
    build and a turn builds many.
    """

    __slots__ = ("_agent_name", "_call_id", "_channel", "_id", "_path", "_run", "_state", "_tool")

    def __init__(
        self,
        run: Run,
        state: Mapping[str, Any],
        agent_name: str,
        path: Path = (),
        channel: Channel | None = None,
        tool: Tool | None = None,
        call_id: str | None = None,
    ) -> None:
        self._run = run
        self._state = state
        self._agent_name = agent_name
        self._path = path
        self._channel = channel
        self._tool = tool
        self._call_id = call_id
        self._id = ""

    def _with(self, state: Mapping[str, Any], channel: Channel | None) -> "Context":
        return Context(
            self._run, state, self._agent_name, self._path, channel, self._tool, self._call_id
        )

    def __repr__(self) -> str:
        return f"Context(agent_name={self._agent_name!r}, {self._run.key})"

    # Who and where

    @property
    def app(self) -> str:
        """The app or tenant."""
        return self._run.key.app

    @property
    def user_id(self) -> str:
        """The user. It is empty inside a host framework that names none."""
        return self._run.key.user_id

    @property
    def session_id(self) -> str:
        """The session."""
        return self._run.key.session_id

    @property
    def invocation_id(self) -> str:
        """This turn's id, which stays the same when it is resumed."""
        return self._run.id

    @property
    def agent_name(self) -> str:
        """The agent at work. On the `run` stack, the one that will start."""
        return self._agent_name

    @property
    def agents(self) -> Mapping[str, Any]:
        """The runner's agents and workflows, by name."""
        return self._run.agents

    @property
    def deps(self) -> Any:
        """The caller's own object, never copied, stored or traced."""
        return self._run.deps

    @property
    def tool(self) -> Tool | None:
        """In a tool call, the tool that the model named, if there is one."""
        return self._tool

    @property
    def call_id(self) -> str | None:
        """In a tool call, its id."""
        return self._call_id

    # State and spend

    @property
    def state(self) -> Mapping[str, Any]:
        """A frozen snapshot of all the scopes."""
        return self._state

    async def apply(self, *effects: Effect) -> "Context":
        """Write atomically, and give the context as of that write. With no effects, a fresh one."""
        return self._with(await self._run.apply(effects), self._channel)

    @property
    def usage(self) -> Usage:
        """What the run has spent so far."""
        return self._run.usage

    def spend(self, usage: Usage) -> None:
        """Count tokens toward the run. Built-in models and `metered` ones do this themselves."""
        self._run.spend(usage)

    # Streaming

    @property
    def streaming(self) -> bool:
        """Whether chunks sent from here go anywhere."""
        return self._channel is not None and self._channel.forward is not None

    @property
    def delivered(self) -> bool:
        """Whether this call has sent a chunk, so that it is too late to try it again."""
        return self._channel is not None and bool(self._channel.within(self._message_id()))

    async def send(self, chunk: TextChunk) -> None:
        """Pass a chunk outward, waiting while the reader is behind."""
        channel = self._channel
        if channel is None or channel.forward is None or not chunk.text:
            return
        if not chunk.message_id:
            chunk = _new_chunk(
                TextChunk, chunk.text, self._agent_name, self._id or self._message_id()
            )
        channel.sent[chunk.message_id].append(chunk.text)
        if (sending := channel.forward(chunk)) is not None:
            await sending

    def muted(self) -> "Context":
        """A context whose chunks go nowhere, for side calls and for holding a stream back."""
        return self if self._channel is None else self._with(self._state, None)

    def with_send(self, send: Send) -> "Context":
        """A context whose chunks go to `send`, which passes on what it likes with `ctx.send`."""
        return self._with(self._state, Channel(send)) if self.streaming else self.muted()

    def _message_id(self) -> str:
        self._id = self._id or f"{self._run.id}/{''.join([f'{step}/' for step in self._path])}"
        return self._id

    # Pauses

    @property
    def resumed(self) -> bool:
        """Whether this call was under way when the run paused, and is being entered again."""
        return self._path in self._run.resumed

    @property
    def decision(self) -> Decision | None:
        """What a person decided about the pause that this very call made."""
        verdict = self._run.verdicts.get(self._path)
        return verdict.decision if verdict else None

    @property
    def decided_call(self) -> ToolCall | None:
        """The call that `decision` is about: as it was shown, or as it was edited."""
        verdict = self._run.verdicts.get(self._path)
        return verdict.call if verdict else None

    async def credential(self, name: str, reason: str = "") -> str:
        """This user's secret of that name. If there is none, the run pauses and asks for it.

        The asking call starts over on resume, so ask before doing anything else.
        """
        run = self._run
        secret = (
            await run.credentials.get(self.app, self.user_id, name) if run.credentials else None
        )
        if not secret:
            raise Paused(reason or f"The credential {name!r} is needed.", credential=name)
        run.secrets |= {secret}
        return secret

    # Artifacts and memory

    async def save_artifact(
        self,
        name: str,
        data: str | bytes,
        *,
        mime_type: str = "",
        metadata: Mapping[str, Any] = EMPTY,
    ) -> int:
        """Store a file's next version, and give its number. `user:` names outlive a session."""
        if not (isinstance(name, str) and name and isinstance(data, str | bytes)):
            raise TypeError("An artifact needs a name, and data that is a str or bytes.")
        if len(data) > MAX_SIZE:
            raise LimitExceeded(f"An artifact is over the limit of {MAX_SIZE:,} bytes. Split it.")
        default = "text/plain" if isinstance(data, str) else "application/octet-stream"
        artifact = Artifact(name, data, mime_type or default, metadata)
        return await self._run.services.save_artifact(self._run.key, artifact)

    async def load_artifact(self, name: str, version: int | None = None) -> Artifact | None:
        """That version of a file, or the latest; `None` if there is no such thing."""
        return await self._run.services.load_artifact(self._run.key, name, version)

    async def list_artifacts(self) -> list[str]:
        """The names of this session's files and this user's, sorted."""
        return await self._run.services.list_artifacts(self._run.key)

    async def search_memory(self, query: str, limit: int = 5) -> list[Memory]:
        """The messages in this user's other sessions that best match the query, best first."""
        return await self._run.services.search_memory(self._run.key, query, max(limit, 0))
