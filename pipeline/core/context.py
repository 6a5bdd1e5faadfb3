"""`ctx`: all that a layer or a tool may know and do."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime
from typing import Any, TypeVar

from pipeline.core.channel import Channel, Send
from pipeline.core.site import FinalCall, Meter, Redaction, Site
from pipeline.values import clock
from pipeline.values.effects import Effect
from pipeline.values.failures import LimitExceeded
from pipeline.values.frozen import EMPTY, MAX_SIZE
from pipeline.values.messages import Message, TextChunk, ToolCall, ToolResult
from pipeline.values.pauses import Decided, Decision, Paused
from pipeline.values.payloads import Tool
from pipeline.values.storage import Artifact, Memory
from pipeline.values.usage import ModelName, Usage
from pipeline.values.verdicts import Verdict

Content = TypeVar("Content", Message, ToolResult)


class Context:
    """An immutable view of a run from one call in it. For a test, use `testing.context()`.

    A turn makes many, so it is a plain class. The attributes set here are the runtime's own.
    """

    __slots__ = ("_history", "_state", "channel", "final", "meters", "redactions", "site")

    def __init__(
        self,
        site: Site,
        state: Mapping[str, Any],
        channel: Channel | None = None,
        history: tuple[Message, ...] = (),
        redactions: tuple[Redaction, ...] = (),
        meters: tuple[Meter, ...] = (),
        final: FinalCall | None = None,
    ) -> None:
        self.site = site
        self._state = state
        self.channel = channel
        self._history = history
        self.redactions = redactions
        self.meters = meters
        self.final = final

    def __repr__(self) -> str:
        return f"Context(agent_name={self.agent_name!r}, {self.site.run.key})"

    def _with(self, state: Mapping[str, Any], channel: Channel | None) -> "Context":
        return Context(
            self.site, state, channel, self._history, self.redactions, self.meters, self.final
        )

    def replace(self, **changes: Any) -> "Context":
        """A context with other values for these arguments of the constructor."""
        other = self._with(changes.pop("state", self._state), self.channel)
        other._history = changes.pop("history", self._history)
        for name, value in changes.items():
            setattr(other, name, value)
        return other

    # Who and where

    @property
    def app(self) -> str:
        """The app or tenant."""
        return self.site.run.key.app

    @property
    def user_id(self) -> str:
        """The user, or "" if the caller named none."""
        return self.site.run.key.user_id

    @property
    def session_id(self) -> str:
        """The session."""
        return self.site.run.key.session_id

    @property
    def anonymous(self) -> bool:
        """Whether the caller named neither a user nor a session, so that no later run is theirs."""
        return self.site.run.anonymous

    @property
    def invocation_id(self) -> str:
        """This turn's id, which stays the same when it is resumed."""
        return self.site.run.id

    @property
    def call_key(self) -> str:
        """A name for this call, on any stack. It is the same across retries and resumes."""
        return self.site.key

    @property
    def call_id(self) -> str | None:
        """In a tool call, a key that no other call has, whatever id the provider gave it."""
        if self.site.point not in ("tool", "handoff"):
            return None
        return self.site.call_id or self.site.key.rstrip("/").replace("/", "-")

    @property
    def agent_name(self) -> str:
        """The agent at work. On the `run` stack, the one that will start."""
        return self.site.agent_name

    @property
    def agents(self) -> Mapping[str, Any]:
        """The runner's agents and workflows, by name."""
        return self.site.run.agents

    @property
    def message(self) -> Message | None:
        """The message that the agent is acting on, if the host tells."""
        return self.site.message

    @property
    def delegated(self) -> bool:
        """Whether the agent is being used as a tool, so that a model wrote its "user" message."""
        return self.site.delegated

    @property
    def tool(self) -> Tool | None:
        """In a tool call, the tool that will run, if there is one of that name."""
        return self.final.tool if self.final else None

    @property
    def model(self) -> Any:
        """The model that this call goes to or, off the `model` stack, the agent's, if known."""
        site = self.site
        holder = site.handler if site.point == "model" else self.agents.get(site.agent_name)
        return getattr(holder, "model", None)

    @property
    def started(self) -> bool:
        """Whether this call's model or tool has begun to run, and so may have had an effect."""
        return (self.site.original or self.site).started

    @property
    def deps(self) -> Any:
        """The caller's own object, never copied, stored or traced."""
        return self.site.deps

    @property
    def host(self) -> Any:
        """The framework's own context for this call, if it has one."""
        return self.site.host

    @property
    def now(self) -> datetime:
        """The time in UTC, by a clock that a test can move."""
        return datetime.fromtimestamp(clock.now(), UTC)

    def position(self, layer: object) -> str:
        """Where a layer stands, as "owner:point:number". It is the same in every worker."""
        point, source = self.site.point, getattr(layer, "source", layer)
        return str(self.site.owner.positions.get((point, id(source)), f":{point}:0"))

    @property
    def history(self) -> tuple[Message, ...]:
        """The conversation that led to this call."""
        return self._history

    # State and spend

    @property
    def state(self) -> Mapping[str, Any]:
        """A frozen snapshot of all the scopes."""
        return self._state

    async def apply(self, *effects: Effect) -> "Context":
        """Write atomically, and give the context as of that write. With no effects, a fresh one."""
        return self._with(await self.site.run.apply(*effects), self.channel)

    def latest(self) -> "Context":
        """The context as of this run's last write. Unlike `apply()`, it does not ask the store."""
        return self._with(self.site.run.state, self.channel)

    @property
    def usage(self) -> Usage:
        """What the turn has spent so far."""
        return self.site.run.usage

    def spend(self, usage: Usage, model: str = "") -> None:
        """Count one model call. What a model reports in its response is counted without this."""
        self.site.run.usage += usage
        for meter in self.meters:
            meter(usage, model if isinstance(model, ModelName) else ModelName(model))

    def with_spend(self, meter: Meter) -> "Context":
        """A context that calls `meter(usage, model)` for each model call made with it."""
        return self.with_meters((*self.meters, meter))

    def with_meters(self, meters: tuple[Meter, ...]) -> "Context":
        """A context that tells these meters alone."""
        return Context(
            self.site, self._state, self.channel, self._history, self.redactions, meters, self.final
        )

    @property
    def rehearsal(self) -> bool:
        """Whether this call is only being tried, so that a layer must leave its back ends alone."""
        return self.site.run.rehearsal

    @property
    def trial(self) -> object:
        """What `rehearsing` was given. A layer's stand-in counts last as long as it does."""
        return self.site.run.trial

    def rehearsing(self, trial: object = None) -> "Context":
        """A context for trying a layer: its writes, chunks, spend and refusals go nowhere.

        Rehearsals of one `trial`, an object that can be weakly referenced, count together. If
        it is a `Trial`, they also see each other's writes.
        """
        site = copy(self.site)
        site.run, site.decisions, site.original = site.run.rehearse(trial), (), self.site
        site.resumed = site.resumed and trial is not None
        state = self._state if trial is None else site.run.state
        return self.replace(site=site, state=state, channel=None, meters=())

    def listen(self, listener: Callable[[Verdict], None]) -> None:
        """Have `listener` told of each verdict that is announced in the rest of this run."""
        self.site.run.listeners |= {listener}

    def announce(self, verdict: Verdict) -> None:
        """Tell the run's listeners what a layer would have done, had it not been a rehearsal."""
        for listener in self.site.run.listeners:
            listener(verdict)

    # Streaming

    @property
    def streaming(self) -> bool:
        """Whether chunks sent from here go anywhere."""
        return self.channel is not None and self.channel.forward is not None

    @property
    def delivered(self) -> bool:
        """Whether this call has sent a chunk, so that it is too late to try it again."""
        return self.channel is not None and bool(self.channel.within(self.site.key))

    async def send(self, chunk: TextChunk) -> None:
        """Pass a chunk outward, waiting while the reader is behind."""
        channel = self.channel
        if channel is None or channel.forward is None or not chunk.text:
            return
        if not chunk.message_id:
            chunk = TextChunk(chunk.text, self.site.owner.name, self.site.key)
        channel.sent[chunk.message_id].append(chunk.text)
        if (sending := channel.forward(chunk)) is not None:
            await sending

    def muted(self) -> "Context":
        """A context whose chunks go nowhere, for side calls and for holding a stream back."""
        return self if self.channel is None else self._with(self._state, None)

    def with_send(self, send: Send) -> "Context":
        """A context whose chunks go to `send`, which passes on what it likes with `ctx.send`."""
        return self._with(self._state, Channel(send)) if self.streaming else self.muted()

    # Removing things for good

    def with_history(self, messages: Iterable[Message]) -> "Context":
        """On the `run` and `agent` stacks, a context in which agents see these messages instead."""
        return self.replace(history=tuple(messages))

    def with_redaction(self, redaction: Redaction, send: Send | None = None) -> "Context":
        """A context in which `redaction` is applied to all that is kept before `next` returns.

        That is an `output_key`, an answer held in a pause, a reviewer's note, and what is said on
        the way to a reply. Chunks go to `send`. With none, each message goes out when it is whole.
        """
        self.hide(redaction)
        channel = self.channel
        if send is not None and self.streaming:
            channel = Channel(send)
        elif channel is not None:
            channel = Channel(None, channel.outlet or channel)
        self.site.redactions = redactions = (*self.redactions, redaction)
        return self.replace(channel=channel, redactions=redactions)

    def redacted(self, content: Content) -> Content:
        """A message or result as the layers round this one will leave it, and so fit to keep."""
        for redaction in reversed(self.redactions):
            content = redaction(content)
        return content

    def hide(self, redaction: Redaction) -> None:
        """Have `conceal` apply this redaction, for the rest of the run."""
        self.site.run.hide(redaction)

    def conceal(self, text: str) -> str:
        """The text without credentials or anything that a layer of this run hides, for a log."""
        return self.site.run.conceal(text)

    # Pauses

    @property
    def resumed(self) -> bool:
        """Whether this call was under way when the run paused, and is being entered again."""
        return self.site.resumed

    @property
    def decisions(self) -> Sequence[Decided]:
        """All that people have decided about this very call, oldest first."""
        return self.site.decisions

    @property
    def decision(self) -> Decision | None:
        """What a person decided about the last pause that this very call made."""
        return self.decisions[-1].decision if self.decisions else None

    @property
    def decided_call(self) -> ToolCall | None:
        """The call that `decision` is about: as it was shown, or as it was edited."""
        return self.decisions[-1].call if self.decisions else None

    async def credential(self, name: str, reason: str = "") -> str:
        """This user's secret of that name. If there is none, the run pauses and asks for it.

        The asking call starts over on resume, so ask before doing anything else.
        """
        secret = await self.site.run.credential(name)
        if not secret:
            raise Paused(reason or f"The credential {name!r} is needed.", credential=name)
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
        run = self.site.run
        artifact = Artifact(name, data, mime_type or default, metadata)
        return await run.services.save_artifact(run.key, artifact)

    async def load_artifact(self, name: str, version: int | None = None) -> Artifact | None:
        """That version of a file, or the latest; `None` if there is no such thing."""
        run = self.site.run
        return await run.services.load_artifact(run.key, name, version)

    async def list_artifacts(self) -> list[str]:
        """The names of this session's files and this user's, sorted."""
        run = self.site.run
        return await run.services.list_artifacts(run.key)

    async def search_memory(self, query: str, limit: int = 5) -> list[Memory]:
        """The messages in this user's other sessions that best match the query, best first."""
        run = self.site.run
        return await run.services.search_memory(run.key, query, max(limit, 0))
