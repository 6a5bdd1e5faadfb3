"""One turn. A loop makes each of its calls through a `Run`, which says what became of it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol

from attrs import asdict, evolve
from returns.result import Failure, Success

from pipeline.core.channel import Channel, Send
from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome
from pipeline.core.links import attributed
from pipeline.core.site import FinalCall, Redaction, Site
from pipeline.runtime import pauses
from pipeline.runtime.arguments import same_call, settle
from pipeline.runtime.composition import Stacks, Watcher
from pipeline.runtime.models import Model, Route
from pipeline.runtime.outcomes import Answered, Failed, Refused, Settled, Suspended, unanswered
from pipeline.runtime.pauses import Decisions, PausedCall
from pipeline.runtime.services import (
    CredentialStore,
    ReadOnly,
    credentials_key,
)
from pipeline.runtime.state import RunState
from pipeline.runtime.tools import TRANSFER, run_tool, without_secrets
from pipeline.runtime.trials import Trial, TrialState
from pipeline.values.effects import TURN, Effect
from pipeline.values.failures import (
    Blocked,
    Crashed,
    Denied,
    HookError,
    InvalidInput,
    LimitExceeded,
    ToolError,
)
from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.messages import Message, TextChunk, ToolCall, ToolResult
from pipeline.values.pauses import Decided, Edit, Path, Paused, Pending, Reject
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply, Tool
from pipeline.values.usage import NO_USAGE, Usage
from pipeline.values.verdicts import Verdict

SAVED_VERSION = 1
_UNHEARD = Channel(None)  # With it, an unstreamed run can still tell that a layer has muted it.


class Caps(NamedTuple):
    """For each turn."""

    model_calls: float
    handoffs: float


class Setup(Protocol):
    """What a run needs of its `Runtime`."""

    stacks: dict[str, Stacks]
    agents: Mapping[str, Any]
    caps: Caps


async def _hand_over(ctx: Context, handoff: Handoff) -> Outcome[Handoff]:
    return Success(handoff)


class Run:
    """One turn, from `Runtime.begin`.

    Each call takes `agent`, its maker, and `within`, the context of the call that it is part of.
    `at` is its place in the turn, by which it is known again after a pause. By default that is
    the number of model calls so far, and then a tool call's id.
    """

    driver: object = None  # The loop's own object for this turn, if its layers need to find it.
    rehearsal = False
    trial: object = None
    buffering: frozenset[str] = frozenset()
    secrets: frozenset[str] = frozenset()
    listeners: frozenset[Callable[[Verdict], None]] = frozenset()
    # From before a pause:
    _earlier_refusals: tuple[Verdict, ...] = ()
    _provided: Mapping[str, str] = EMPTY
    _hiders: frozenset[object] = frozenset()

    def __init__(
        self,
        setup: Setup,
        id: str,
        state: RunState,
        deps: Any,
        send: Send | None,
        credentials: CredentialStore | None,
        watcher: Watcher | None,
        on_write: Callable[[Sequence[Effect]], None] | None,
    ) -> None:
        self._setup, self._caps = setup, setup.caps
        self.id, self.key, self.services = id, state.key, state.store
        self._state: RunState | TrialState = state
        self.state = state.snapshot()
        self.deps, self.watcher, self.on_write = deps, watcher, on_write
        self._credentials = credentials
        self._channel = Channel(send) if send else _UNHEARD
        self.usage = NO_USAGE
        self._model_calls = self._handoffs = self._round = 0
        self._hidden: dict[Redaction, None] = {}
        self._refusals: dict[int, HookError] = {}
        self._paused: dict[Path, PausedCall] = {}
        self._resumed: Collection[Path] = ()
        self._wary = not state.ready  # State is yet to be read, or there are pauses to heed.

    @property
    def agents(self) -> Mapping[str, Any]:
        """The runtime's agents, by name."""
        return self._setup.agents

    @property
    def anonymous(self) -> bool:
        """Whether the caller named neither a user nor a session."""
        return self.key.session_id == self.id and not self.key.user_id

    # The calls

    async def model(
        self,
        request: ModelRequest,
        model: Model,
        *,
        at: Path | None = None,
        agent: str | Stacks | None = None,
        within: Context | None = None,
    ) -> Settled[ModelResponse]:
        """Ask `model`, through the `model` stack."""
        route = model if isinstance(model, Route) else Route(model)
        path = (self._round,) if at is None else at
        within = within or self.context()
        stacks = within.site.owner if agent is None else self._stacks_of(agent)
        site = Site(self, stacks, "model", path, route.name, route, within.site, within.redactions)
        channel = within.channel if within.channel is not _UNHEARD and within.streaming else None
        ctx = Context(site, self.state, channel, request.messages, site.redactions, within.meters)
        self._model_calls += path not in self._resumed
        is_over = self._model_calls > self._caps.model_calls
        if request.provider_tools:  # Before the layers too, as one of them may ask another model.
            request = await stacks.vetted(await ctx.apply(), request)
        if is_over or self._wary or self.watcher:
            over = self._over("model_calls") if is_over else None
            result = await self._warily(ctx, request, over)
        else:
            result = await stacks.plain["model"](ctx, request)
        if type(result) is not Success:
            return self._stopped(ctx, result)
        self._round += 1
        if self._paused:
            self._paused.pop(path, None)
        return Answered(route.fitted(result.unwrap()), result, site)

    async def tool(
        self,
        call: ToolCall,
        handler: Handler[ToolCall, ToolResult] = run_tool,
        *,
        tools: Iterable[Tool] | None = None,
        history: tuple[Message, ...] = (),
        at: Path | None = None,
        agent: str | Stacks | None = None,
        within: Context | None = None,
    ) -> Settled[ToolResult]:
        """Run a call, through the `tool` stack. `tools` are those on offer, if not the runtime's.

        Unless the turn must end, the outcome's value is the result for the history.
        """
        path = (self._round, call.id or pauses.digest(call)) if at is None else at
        within = within or self.context()
        stacks = within.site.owner if agent is None else self._stacks_of(agent)
        site = Site(self, stacks, "tool", path, call.name, handler, within.site, ())
        site.tools = stacks.tools if tools is None else {tool.name: tool for tool in tools}
        if self._paused and path in self._paused:
            final = self._resettled(site, call)
        else:
            final = settle(call, site.tools.get(call.name))
        ctx = Context(site, self.state, None, history, (), within.meters, final)
        if final.problem or self._wary or self.watcher:
            result = await self._warily(ctx, final.call)
            if final.problem and not site.started and _failed_with(result, Crashed):
                result = Failure(final.problem)  # A layer tripped over arguments that were no good.
        else:
            result = await stacks.plain["tool"](ctx, final.call)
        return self._told(ctx, call, result)

    async def handoff(
        self,
        handoff: Handoff,
        handler: Handler[Handoff, Handoff] = _hand_over,
        *,
        call: ToolCall | None = None,
        at: Path | None = None,
        agent: str | Stacks | None = None,
        within: Context | None = None,
    ) -> Settled[Handoff]:
        """Ask the `handoff` stack whether control may pass. `call` is the model's request."""
        call = call or ToolCall(TRANSFER + handoff.target)
        path = (self._round, call.id or call.name) if at is None else at
        within = within or self.context()
        stacks = within.site.owner if agent is None else self._stacks_of(agent)
        redactions, final = within.redactions, FinalCall(call, None, call.args)
        site = Site(self, stacks, "handoff", path, handoff.target, handler, within.site, redactions)
        ctx = Context(site, self.state, None, handoff.messages, redactions, within.meters, final)
        self._handoffs += path not in self._resumed
        over = self._over("handoffs") if self._handoffs > self._caps.handoffs else None
        return self._told(ctx, call, await self._warily(ctx, handoff, over))

    async def reply(
        self,
        payload: Message | AgentCall,
        handler: Handler[Any, Reply],
        *,
        history: tuple[Message, ...] = (),
        at: Path | None = None,
        agent: str | Stacks | None = None,
        within: Context | None = None,
    ) -> Settled[Reply]:
        """Get a reply, through the `run` stack for a `Message`, or else the `agent` stack.

        Pass the handler's context as `within` to the calls that it makes.
        """
        outer, channel = (within.site, within.channel) if within else (None, self._channel)
        redactions, meters = (within.redactions, within.meters) if within else ((), ())
        if isinstance(payload, Message):
            stacks = self._stacks_of(agent or (outer and outer.owner))
            site = Site(self, stacks, "run", at or (), "turn", handler, outer, redactions)
            site.message = payload
        else:
            name = payload.agent.name
            stacks = self._stacks_of(agent or name)
            site = Site(self, stacks, "agent", at or (name,), name, handler, outer, redactions)
            site.message = payload.message
        ctx = Context(site, self.state, channel, history, redactions, meters)
        if self._wary or self.watcher:
            result = await self._warily(ctx, payload)
        else:
            result = await stacks.plain[site.point](ctx, payload)
        if type(result) is not Success:
            return self._stopped(ctx, result)
        return Answered(result.unwrap(), result, site)

    def context(
        self,
        *,
        agent: str | Stacks | None = None,
        host: Any = None,
        deps: Any = None,
        send: Send | None = None,
        message: Message | None = None,
        delegated: bool = False,
    ) -> Context:
        """A context to pass as `within`, for calls that have their own host, deps or stream."""
        site = Site(self, self._stacks_of(agent), "run", (), "turn", None, None, ())
        site.host, site.message, site.delegated = host, message, delegated
        if deps is not None:
            site.deps = deps
        return Context(site, self.state, Channel(send) if send else self._channel)

    def _stacks_of(self, agent: Any) -> Stacks:
        """An agent that the runtime was not told of has the hooks of its first."""
        if type(agent) is Stacks:
            return agent
        known = self._setup.stacks
        if agent in known:
            return known[agent]
        first = next(iter(known.values()))
        return first.named(agent) if agent else first

    def _over(self, what: str) -> HookError:
        advice = f"If that many are expected, raise `max_{what}`."
        cap = f"{getattr(self._caps, what)} {what.replace('_', ' ')}"
        return LimitExceeded(f"The run reached its cap of {cap}. {advice}", layer=f"max_{what}")

    async def _warily(
        self, ctx: Context, payload: Any, objection: HookError | None = None
    ) -> Outcome[Any]:
        """Enter a stack, if a pause or an `objection` lets the call, and once state is read."""
        site = ctx.site
        site.resumed = site.path in self._resumed
        if paused := self._paused.get(site.path) if site.resumed else None:
            site.decisions = site.decisions or paused.decisions
            site.held, site.call_id = paused.held, paused.call_id
        if paused and paused.agent_name not in ("", site.agent_name):
            return Failure(moved(paused.agent_name, site.agent_name))
        if paused and paused.pending:
            return Failure(Paused(paused.pending.reason, pending=(paused.pending,)))
        if objection:
            return attributed(objection, ctx, "")
        try:
            ctx = ctx.latest() if self._state.ready else await ctx.apply()
        except HookError as failure:
            return Failure(failure)
        self._wary = bool(self._resumed)
        if site.resumed:  # Layers that ran before the pause may not run again.
            for hider in site.owner.hiders - self._hiders:
                self.hide(hider(ctx))
            self._hiders |= site.owner.hiders
        if site.point == "tool" and isinstance(ctx.decision, Reject) and ctx.decision.reason:
            site.redactions = await site.owner.redactions(ctx, payload)
        stack: Handler[Any, Any] = site.owner.entrance(ctx, watched=bool(self.watcher))
        return await stack(ctx, payload)

    def _resettled(self, site: Site, call: ToolCall) -> FinalCall:
        """A paused call's final form, after any edit. Its decisions are put in the same terms."""
        paused, tool = self._paused[site.path], site.tools.get(call.name)
        if paused.asked not in ("", pauses.digest(call)):
            self.withdraw(site.path)  # What was decided is about another call.
            return settle(call, tool)
        decision = paused.decisions[-1].decision if paused.decisions else None
        asked = evolve(call, args=decision.args) if isinstance(decision, Edit) else call
        final = settle(asked, tool, paused.args)
        site.decisions = [
            evolve(it, call=final.call) if it.call is None or same_call(it.call, asked) else it
            for it in paused.decisions
        ]
        return final

    # What each outcome means

    def _told(self, ctx: Context, call: ToolCall, result: Outcome[Any]) -> Settled[Any]:
        """The outcome of a tool call or a handoff, of which a model is told."""
        site = ctx.site
        refusal = pauses.rejection(site) if site.decisions else None
        if refusal and (type(result) is Success or _failed_with(result, Denied, ToolError, Paused)):
            result = attributed(refusal, ctx, "reviewer", result)  # Whatever a layer answered.
        kind: type[Answered[Any] | Refused] = Answered
        if type(result) is Success:
            value = result.unwrap()
        elif isinstance(failure := result.failure(), Denied | ToolError):
            value = unanswered(call, failure)
            kind = Refused if isinstance(failure, Denied) else Answered
        else:
            return self._stopped(ctx, result, call)
        if self._paused:
            self._paused.pop(site.path, None)
        if isinstance(value, ToolResult):
            value = pauses.noting_edit(value, site) if site.decisions else value
            if value.call_id != call.id or value.name != call.name:
                value = evolve(value, name=call.name, call_id=call.id)
        return kind(value, result, site)

    def _stopped(
        self, ctx: Context, result: Outcome[Any], call: ToolCall | None = None
    ) -> Refused | Suspended | Failed:
        site, failure = ctx.site, result.failure()
        if isinstance(failure, Blocked):
            reply = Reply(failure.message, status="blocked", agent_name=site.agent_name)
            return Refused(self.completed(reply), result, site)
        if not isinstance(failure, Paused):
            return Failed(failure, result, site)
        if not failure.pending:
            paused = pauses.suspended(site, failure, call, ctx.final)
            self._paused[site.path] = paused
            failure = failure.replace(pending=(paused.pending,))
        return Suspended(failure.pending, Failure(failure), site)

    def completed(self, reply: Reply) -> Reply:
        """The reply as the turn's last word, with all its usage and refusals."""
        if (
            reply.usage is not self.usage
            or reply.earlier
            or self._refusals
            or self._earlier_refusals
        ):
            return evolve(reply, usage=self.usage, refusals=self.refusals)
        return reply

    @property
    def model_calls(self) -> int:
        """How many the turn has begun."""
        return self._model_calls

    @property
    def refusals(self) -> tuple[Verdict, ...]:
        """A verdict for each block, denial and limit of the turn so far."""
        if not self._refusals:
            return self._earlier_refusals
        verdicts = [
            Verdict(it.layer, it.point or "run", "refused", getattr(it, "reason", "") or it.message)
            for it in self._refusals.values()
        ]
        concealed = (evolve(it, reason=self.conceal(it.reason)) for it in verdicts)
        return (*self._earlier_refusals, *concealed)

    # Pauses

    @property
    def waiting(self) -> dict[Path, Pending]:
        """What waits for a person, by the place of its call."""
        return {path: call.pending for path, call in self._paused.items() if call.pending}

    def withdraw(self, path: Path) -> None:
        """Forget a pause that nobody will be asked about."""
        del self._paused[path]

    def resume(self, decisions: Decisions, *, saved: Mapping[str, Any] = EMPTY) -> None:
        """Take more `decisions`, for a host that learns of each only as it makes the call again.

        If it also keeps each pause apart, `saved` is what `saved()` gave at this one.
        """
        calls = {tuple(at): PausedCall.from_json(call) for at, call in saved.get("calls", ())}
        self._paused |= calls
        self._resumed, self._wary = {*self._resumed, *calls}, True
        self.usage += Usage(**saved.get("usage", {})).beyond(self.usage)
        self._provided = {**self._provided, **pauses.decide(self._paused, decisions)}

    def decide(self, at: Path, *decisions: Decided) -> None:
        """Say what was decided about a call, for a host that keeps its pauses itself."""
        self._paused[at] = PausedCall("", decisions=decisions)
        self._resumed, self._wary = {*self._resumed, at}, True

    def saved(self) -> dict[str, Any]:
        """All that a later run needs to go on with this turn, as JSON data. It holds no secret."""
        turn = {key: value for key, value in self._state.local.items() if key.startswith(TURN)}
        return {
            "version": SAVED_VERSION,
            "id": self.id,
            "usage": asdict(self.usage),
            "counts": [self._model_calls, self._handoffs, self._round],
            "state": thaw(turn),
            "refusals": [asdict(verdict) for verdict in self.refusals],
            "calls": [[list(path), call.as_json()] for path, call in self._paused.items()],
        }

    def restore(self, saved: Mapping[str, Any], decisions: Decisions) -> None:
        """Take up what `saved()` gave. `Runtime.begin` does this."""
        self.usage = Usage(**saved.get("usage", {}))
        self._model_calls, self._handoffs, self._round = saved.get("counts", (0, 0, 0))
        self._earlier_refusals = tuple(Verdict(**it) for it in saved.get("refusals", ()))
        self._paused = {tuple(at): PausedCall.from_json(it) for at, it in saved.get("calls", ())}
        self._provided = pauses.decide(self._paused, decisions)
        self._resumed = {path[:end] for path in self._paused for end in range(len(path) + 1)}
        self._wary = True

    # Text that is not the reply

    def hears(self, ctx: Context) -> bool:
        """Whether no layer round `ctx` could still change a message, once it is `ctx.redacted`."""
        channel = ctx.channel
        return channel is not None and self._channel in (channel, channel.outlet)

    async def release(self, chunk: TextChunk, ctx: Context) -> None:
        """Send a whole message that `hears` has let out, unless it has been streamed already."""
        if self._channel.forward is not None:
            if chunk.message_id not in self._channel.sent:
                await ctx.replace(channel=self._channel).send(chunk)
            self._channel.closed.add(chunk.message_id)

    # What a context asks of its run

    @property
    def local(self) -> Mapping[str, Any]:
        """The state that no store holds, for a host that carries it from run to run."""
        return self._state.local

    async def apply(self, *effects: Effect) -> Mapping[str, Any]:
        """Write the effects atomically, and give the state as of that write."""
        self.state = state = await self._state.apply(effects)
        if self.watcher and effects:
            self.watcher.wrote(effects)
        if self.on_write and effects:
            self.on_write(effects)
        return state

    async def credential(self, name: str) -> str | None:
        """The user's secret of that name, if it has been provided."""
        owner, secret = credentials_key(self.key), self._provided.get(name)
        if self._credentials and secret:
            await self._credentials.put(*owner, name, secret)
        elif self._credentials:
            secret = await self._credentials.get(*owner, name)
        if secret:
            self.secrets |= {secret}
        return secret

    def rehearse(self, trial: object = None) -> "Run":
        """A copy whose spend and refusals go nowhere. Its writes go to a `Trial`, or nowhere."""
        run = copy(self)
        run.rehearsal, run.watcher, run.on_write = True, None, None
        run.trial = self.trial if trial is None else trial
        run.services, run.listeners = ReadOnly(self.services), frozenset()
        if isinstance(trial, Trial):
            run._state = TrialState(trial, self.key, self.id, lambda: self.state)
            run.state = run._state.snapshot()
        else:
            run._state = self._state.detached()
        run._refusals, run._paused, run._hidden = {}, {}, dict(self._hidden)
        return run

    def note_refusal(self, refusal: HookError, instead_of: HookError | None) -> None:
        """Keep a refusal for `refusals`, in place of an earlier wording of it."""
        self._refusals.pop(id(instead_of), None)
        self._refusals[id(refusal)] = refusal

    def hide(self, redaction: Redaction) -> None:
        """Have `conceal` apply this redaction."""
        self._hidden[redaction] = None

    def conceal(self, text: str) -> str:
        """The text without credentials, or anything that a layer of this run hides."""
        result = ToolResult(without_secrets(text, self.secrets))
        for redaction in self._hidden:
            result = redaction(result)
        return result.text


def moved(was: str, now: str) -> InvalidInput:
    """The failure of a resume whose agents are not arranged as they were."""
    return InvalidInput(
        f"This turn paused with {was} where there is now {now}. Nothing was run. Resume it with "
        "the agents as they were, or send a new message to decline it."
    )


def _failed_with(result: Outcome[Any], *kinds: type[HookError]) -> bool:
    return isinstance(result, Failure) and isinstance(result.failure(), kinds)
