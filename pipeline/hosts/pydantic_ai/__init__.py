"""Our stacks inside Pydantic AI."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, wraps
from inspect import isroutine
from typing import Any, NoReturn, Self, TypeVar

from pipeline import Hooks
from pipeline.runtime import Problem, Spelling, refuse
from pipeline.stores import Store, open_store
from pipeline.values.extras import require

require("pydantic_ai", "pydantic-ai")

from pydantic_ai import Agent, DeferredToolRequests, RunContext, ToolReturn
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    Instrumentation,
    WrapperCapability,
)
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from pydantic_graph import End

from pipeline.hosts.pydantic_ai.delegates import Delegate, Delegation
from pipeline.hosts.pydantic_ai.model import HookedModel
from pipeline.hosts.pydantic_ai.pauses import Resumed, spell_out
from pipeline.hosts.pydantic_ai.tools import (
    UNNAMED,
    JudgedOutput,
    JudgedToolset,
    catch_up,
    run_output,
    run_tool,
)
from pipeline.hosts.pydantic_ai.turn import AgentTurn, Caller, Policy, caller, calling

__all__ = ["wrap"]

D = TypeVar("D")
O = TypeVar("O")  # noqa: E741


def wrap(
    agent: AbstractAgent[D, O],
    hooks: Hooks,
    *,
    store: Store | str | None = None,
    app: str = "default",
) -> AbstractAgent[D, O]:
    """An agent whose model and tool calls run through `hooks`. `agent` itself is left as it is.

    So do the calls of every agent that its tools run. One that was wrapped before keeps its layers,
    inside these.

    Args:
        agent: A Pydantic AI agent.
        hooks: Layers for the `model` and `tool` stacks.
        store: A store or its URL, for state, artifacts and pauses. By default they are in memory,
            and the message history has a copy of the conversation's.
        app: Keeps one tenant's state and caches from another's.
    """
    if not isinstance(agent, AbstractAgent):
        raise TypeError(f"Expected a Pydantic AI agent, not a {type(agent).__name__}.")
    _reach_delegates()
    if isinstance(agent, HookedAgent):
        inner, agent = agent.policy, agent.wrapped
        opened = inner.store if store is None else open_store(store)
        app = inner.app if app == "default" else app
        policy = Policy(
            hooks, app, opened, inner.asked_for if store is None else store, inner.hooks
        )
    else:
        policy = Policy(hooks, app, open_store(store), store)
    known = [
        name for one in agent.toolsets if isinstance(one, FunctionToolset) for name in one.tools
    ]
    policy.spellings.append(Spelling(policy.hooks, known))
    refuse(_skipped(type(agent)), policy.hooks.waive)
    return HookedAgent(agent, policy)


def _skipped(kind: type) -> Iterator[Problem]:
    """A wrapper calls only `iter`, so what an agent's class adds to its other methods is lost."""
    for name in "run", "run_sync", "run_stream", "run_stream_sync", "run_stream_events":
        if getattr(kind, name) is not getattr(Agent, name):
            yield Problem(
                "own-run-is-skipped",
                f"{kind.__name__} has a `{name}` of its own, which a wrapped agent would not call. "
                "Move that code to a capability, or to a `WrapperAgent` round the wrapped agent. "
                "For durable execution, use hookstack's Runner with a store.",
            )
            return


class HookedAgent(WrapperAgent[D, O]):
    """Adds the hooks to each run, where no `override` can take them off."""

    def __init__(self, wrapped: AbstractAgent[D, O], policy: Policy) -> None:
        super().__init__(wrapped)
        self.policy = policy

    def iter(self, *args: Any, **options: Any) -> Any:
        return super().iter(*args, **_with_hooks(self.policy, options))

    async def compact_history(self, *args: Any, **options: Any) -> Any:
        return await super().compact_history(*args, **_with_hooks(self.policy, options))

    async def __aenter__(self) -> Self:
        await super().__aenter__()  # It gives the plain agent.
        return self

    def realtime(self, *args: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("A realtime session would skip the hooks. Use `run_stream`.")

    def to_web(self, **options: Any) -> Any:
        """The chat app, on this agent and not the plain one."""
        return Agent.to_web(self, **options)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """Such as `tool` and `instructions`, which only an `Agent` has."""
        if name == "wrapped":  # It is being copied.
            raise AttributeError(name)
        return getattr(self.wrapped, name)


def _with_hooks(policy: Policy | None, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a run, with one capability for all the hooks that it is under."""
    given = options.get("capabilities") or ()
    others = [one for one in given if not isinstance(one, Hooked | JudgedOutput)]
    if outer := next((one.turn for one in given if isinstance(one, Hooked)), None):
        if policy is None:
            return options
        turn = AgentTurn(outer.policy.around(policy), outer.caller, options)
    elif by := caller.get():
        turn = AgentTurn(by.turn.policy.around(policy) if policy else by.turn.policy, by, options)
    elif policy:
        turn = AgentTurn(policy, None, options)
    else:
        return options
    last = [JudgedOutput()] if turn.policy.judges else []
    return {**options, "capabilities": [Hooked(turn), *others, *last]}


@cache
def _reach_delegates() -> None:
    """A tool delegates by running any agent that it likes, and Pydantic AI has no hook for that.

    Every run starts in `Agent.iter`. Outside a wrapped agent's calls, this changes nothing.
    """
    plain: Any = Agent.iter

    @wraps(plain)
    def iter(self: Agent[Any, Any], *args: Any, **options: Any) -> Any:
        options = _with_hooks(None, options)
        given = options.get("capabilities") or ()
        turn = next((one.turn for one in given if isinstance(one, Hooked)), None)
        if turn and isinstance(turn.caller, Delegation):
            delegate = Delegate(turn, turn.caller)
            options["capabilities"] = [*given, delegate]
            return delegate.watching(plain(self, *args, **options))
        if turn and turn.resumes:
            options["capabilities"] = [*given, Resumed(turn)]
        return plain(self, *args, **options)

    Agent.iter = iter  # type: ignore[method-assign]


@dataclass(eq=False)
class Hooked(AbstractCapability[Any]):
    """The hooks of one run."""

    turn: AgentTurn

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """What other capabilities make of a result passes the layers, and spans come after."""
        return CapabilityOrdering(position="outermost", wrapped_by=[Instrumentation])

    def durable_unsupported_reason(self, spec: Any) -> str:
        return (
            "hookstack's layers keep state that a replay would count again, so run the whole agent "
            "in one step or activity, or use hookstack's Runner with a store"
        )

    def get_wrapper_model(self, model: Model) -> Model:
        return HookedModel(model, self.turn)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return JudgedToolset(toolset)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        await self.turn.begin(ctx)
        for name in _compacting(ctx):
            self.turn.refuse(
                "model",
                "compaction-skips-model-layers",
                f"{name} may send the history to a model past the `model` layers. "
                "Use `middlewares.compact` instead.",
            )
        if any(hasattr(output, "keys_type") for output in self.turn.outputs):  # It has actions.
            self.turn.refuse("tool", "output-functions-skip-tool-layers", UNNAMED)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, handler: Any
    ) -> Any:
        self.turn.ctx = ctx
        _check_tools(self.turn, ctx)
        await catch_up(self.turn, ctx)
        with calling(Caller(self.turn)):
            return await handler(request_context)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        self.turn.ctx = ctx
        value = await run_tool(self.turn, ctx, call, tool_def, args, handler)
        self.turn.tools_spoke |= isinstance(value, ToolReturn) and bool(value.content)
        return value

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        if isinstance(result, End):
            if isinstance(result.data.output, DeferredToolRequests):
                spell_out(self.turn, result.data.output)
            await self.turn.end(ctx, isinstance(result.data.output, DeferredToolRequests))
        return result

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        self.turn.ctx = ctx
        return await run_output(self.turn, ctx, output_context, output, handler)


def _check_tools(turn: AgentTurn, ctx: RunContext[Any]) -> None:
    """Refuse what is wrong with the tools of this step."""
    offered = [*ctx.tools, *(output.__name__ for output in turn.outputs if isroutine(output))]
    for spelling in turn.policy.spellings:
        spelling.check(offered)
    toolsets: list[AbstractToolset[Any]] = []
    if ctx.tool_manager:
        ctx.tool_manager.toolset.apply(toolsets.append)
    if any(getattr(toolset, "sampling_model", None) for toolset in toolsets):
        turn.refuse(
            "model",
            "mcp-sampling-skips-model-layers",
            "An MCP server's requests go straight to its `sampling_model`, past the `model` "
            "layers. Give the toolset a `sampling_handler` that runs a wrapped agent instead.",
        )


def _compacting(ctx: RunContext[Any]) -> list[str]:
    """The names of the run's capabilities that compact a history."""
    found: list[Any] = list(ctx.capabilities.values())
    found += [one.wrapped for one in found if isinstance(one, WrapperCapability)]
    plain = AbstractCapability.compact_history, WrapperCapability.compact_history
    return [type(one).__name__ for one in found if type(one).compact_history not in plain]
