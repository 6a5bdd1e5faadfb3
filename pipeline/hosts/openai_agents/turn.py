"""One `Runner.run`, and the turn of ours that it is or is part of."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from agents import FunctionTool
from attrs import Factory, define, frozen

from pipeline import Context, InvalidInput, Message, Tool, codec, thaw
from pipeline.hosts.openai_agents.sdk import Attempts, Results
from pipeline.hosts.translation import Holding, HostTurn, latest_question
from pipeline.runtime import Runtime, Send, Stacks
from pipeline.stores import Store
from pipeline.values.pauses import Path

NO_RUNNER = "A wrapped agent needs the SDK's own `Runner`. Nothing was run."
_CARRIED = "hookstack"


@frozen
class Hooked:
    """An agent's hooks. `wraps` has a token for each call of `wrap` that they come from."""

    runtime: Runtime
    stacks: Stacks
    store: Store
    app: str
    wraps: frozenset[object]


def hooked_of(agent: Any) -> Hooked | None:
    """It is on the agent's class, so that a clone has it too."""
    return getattr(type(agent), "hookstack", None)


@define(eq=False)
class Turn:
    """`histories` has what each run of the turn last said and heard, by that run's place."""

    host: HostTurn
    histories: dict[Path, tuple[Message, ...]] = Factory(dict)

    def as_json(self) -> dict[str, Any]:
        """All that a resume needs."""
        run = self.host.run
        return {
            "user_id": run.key.user_id,
            "session_id": run.key.session_id,
            "run": run.saved(),
            "state": {k: thaw(v) for k, v in run.local.items() if not k.startswith("temp:")},
            "notes": dict(self.host.notes),
            "histories": [
                [list(at), list(map(codec.encode, said))] for at, said in self.histories.items()
            ],
        }


class Call(NamedTuple):
    """A tool call that is running. `faults` is what went wrong in it, though it gives a result."""

    ctx: Context
    at: Path
    tool: FunctionTool
    faults: list[Exception | None]


@define(eq=False)
class Visit:
    """One `Runner.run`. It has an `outer` one if a tool or a guardrail of that started it."""

    deps: Any
    session: Any
    outer: "Visit | None"
    call: Call | None
    hooked: Hooked | None  # Of the agent that is at work.
    context: Any = None
    tools: Mapping[str, Tool] = Factory(dict)
    models: dict[tuple[int, int], Any] = Factory(dict)
    values: dict[str, Any] = Factory(dict)
    saved: Mapping[str, Any] | None = None
    attempts: Attempts = Factory(Attempts)  # At the latest model call.
    results: Results = Factory(Results)
    is_over: bool = False
    _turn: Turn | None = None

    @property
    def at(self) -> Path:
        """Its place in the turn."""
        if not self.joins:
            return ()
        return self.call.at if self.call else ("aside",)

    @property
    def joins(self) -> bool:
        """Whether it is part of the turn of the run that started it."""
        if not (self.outer and self.outer.hooked):
            return False
        return _field(self.deps, "user_id") in ("", self.outer.turn.host.run.key.user_id)

    @property
    def turn(self) -> Turn:
        """It begins with the first wrapped agent that the run reaches."""
        if self._turn is None:
            self._turn = self.outer.turn if self.outer and self.joins else self._begin()
        return self._turn

    def _begin(self) -> Turn:
        assert self.hooked
        saved = self.saved or {}
        user_id = _field(self.deps, "user_id") or saved.get("user_id", "")
        if saved and user_id != saved["user_id"]:
            raise InvalidInput("This run paused for another `user_id`. Nothing was run.")
        session_id = saved.get("session_id") or self._session_id()
        is_alone = session_id in ("", saved.get("run", {}).get("id"))
        run = self.hooked.runtime.begin(
            app=self.hooked.app,
            user_id=user_id,
            session_id=session_id,
            state={**saved.get("state", {}), **(_read(self.deps, "hook_state") or {})},
            deps=self.deps,
            services=self.hooked.store,
            scopes=("app", "user") if is_alone else ("app", "user", "session"),
            saved=saved.get("run"),
        )
        told = {tuple(at): tuple(map(codec.decode, it)) for at, it in saved.get("histories", ())}
        return Turn(HostTurn(run, dict(saved.get("notes", {}))), told)

    def _session_id(self) -> str:
        own = _field(self.deps, "session_id") or _session_id(self.session)
        return own or (self.outer._session_id() if self.outer else "")

    def within(
        self, hooked: Hooked, history: tuple[Message, ...], host: Any, send: Send | None = None
    ) -> Context:
        """The context for a call of this run."""
        context = self.turn.host.run.context(
            agent=hooked.stacks,
            host=host,
            deps=self.deps,
            send=send,
            message=latest_question(history),
            delegated=self.joins,
        )
        return context.with_meters(self.call.ctx.meters) if self.call and self.joins else context

    # A `RunState` stores its context's `tool_input`, which nothing reads between two runs.

    def unpack(self, context: Any) -> None:
        """Take the turn out of the context of a run that is resumed."""
        self.context, carried = context, context.tool_input
        if carries_a_turn(context):
            self.saved, context.tool_input = carried[_CARRIED], carried.get("tool_input")

    def end(self, result: Any) -> None:
        """Leave the turn in the context, if a later run may go on with it."""
        self.is_over = True
        self.models.clear()  # They hold the visit, which only the garbage collector could free.
        is_resumable = self.saved if result is None else result.final_output is None
        if self.context is None or not is_resumable:
            return
        saved = self._turn.as_json() if self._turn and not self.joins else self.saved
        if saved and not (result and result.interruptions):
            # No call waits on what was said since, and an output guardrail may have withheld it.
            saved = {**saved, "histories": (self.saved or {}).get("histories", [])}
        if saved:
            self.context.tool_input = {_CARRIED: saved, "tool_input": self.context.tool_input}


def carries_a_turn(context: Any) -> bool:
    """Whether this is the context of a run that stopped under hooks."""
    carried = getattr(context, "tool_input", None)
    return isinstance(carried, Mapping) and _CARRIED in carried


def _read(deps: Any, name: str) -> Any:
    return deps.get(name) if isinstance(deps, Mapping) else getattr(deps, name, None)


def _field(deps: Any, name: str) -> str:
    value = _read(deps, name)
    return "" if value is None else str(value)


def _session_id(session: Any) -> str:
    try:
        return _field(session, "session_id")
    except ValueError:  # One that the provider keeps has none until it is first used.
        return ""


_current: ContextVar[tuple[Visit | None, Call | None]] = ContextVar(
    "hookstack_openai_agents", default=(None, None)
)


def current() -> tuple[Visit | None, Call | None]:
    """The run that this code is part of, and the tool call. A task may outlive both."""
    visit, call = _current.get()
    return (visit, call) if visit and not visit.is_over else (None, None)


def inside(visit: Visit | None, call: Call | None = None) -> Holding:
    """Layers run inside no visit, so that an agent that a layer runs does not call it again."""
    return Holding(_current, (visit, call))
