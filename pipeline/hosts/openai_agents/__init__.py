"""Our stacks inside the OpenAI Agents SDK."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import fields
from operator import attrgetter
from typing import Any, TypeVar
from weakref import ref

from attrs import Factory, define, frozen

from pipeline import Hooks, Tool
from pipeline.hosts.translation import Declared
from pipeline.runtime import AgentSpec, Problem, Runtime, refuse
from pipeline.stores import Store, open_store
from pipeline.values.extras import require

require("agents", "openai-agents")

from agents import Agent, FunctionTool, Handoff, RunContextWrapper, RunState

from pipeline.hosts.openai_agents import sdk
from pipeline.hosts.openai_agents.model import HookedModel
from pipeline.hosts.openai_agents.pauses import decide, spread
from pipeline.hosts.openai_agents.tools import call_tool, declared, hosted_kind, note_mcp_error
from pipeline.hosts.openai_agents.turn import (
    NO_RUNNER,
    Hooked,
    Visit,
    carries_a_turn,
    current,
    hooked_of,
    inside,
)

__all__ = ["decide", "wrap"]

A = TypeVar("A", bound=Agent[Any])


def wrap(agent: A, hooks: Hooks, *, app: str = "default", store: Store | str | None = None) -> A:
    """A copy of `agent`, for the SDK's own `Runner`, whose model and tool calls pass `hooks`.

    So do those of the agents that it hands off to, or that its tools and guardrails run. An agent
    that was wrapped before keeps its layers, inside these.

    A `store`, or its URL, keeps state and artifacts. By default they are in memory.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"Expected an `agents.Agent`, not a {type(agent).__name__}.")
    inner = hooked_of(agent)
    kept = inner.store if inner and store is None else open_store(store)
    copies = _Copies(frozenset([object()]))
    made: A = copies.of(agent)
    copies.hook(hooks, kept, app, {})
    return made


def _reached(value: Any, by: Hooked) -> Any:
    """An agent, tool or handoff that was found at run time, under the hooks of its finder."""
    copies = _Copies(by.wraps)
    made = copies.of(value)
    if copies.agents:  # Layers keep their counts by the root's name, so that comes first.
        root = {next(iter(by.runtime.stacks)): AgentSpec(more_tools=True)}
        copies.hook(by.stacks.hooks, by.store, by.app, root)
    return made


@define
class _Copies:
    """The copy of each agent so far, by the id of the original, which is kept alive beside it."""

    wraps: frozenset[object]
    agents: dict[int, tuple[Any, Any]] = Factory(dict)

    def of(self, value: Any) -> Any:
        """The copy of an agent, a tool or a handoff. One that has the hooks already needs none."""
        if isinstance(value, Agent):
            return self._agent(value)
        if not isinstance(value, FunctionTool | Handoff) or _is_covered(value, self.wraps):
            return value
        target = sdk.agent_of(value)
        covered = self._agent(target) if isinstance(target, Agent) else None
        if isinstance(value, Handoff):
            made = sdk.twin(value)
            made.on_invoke_handoff = _HandOver(value, target, covered, self.wraps)
        else:
            made = value if covered is target else copy(value)
        sdk.point_at(made, covered)
        return made

    def _agent(self, agent: Agent[Any]) -> Any:
        if _is_covered(agent, self.wraps):
            return agent
        if id(agent) not in self.agents:
            made = copy(agent)
            self.agents[id(agent)] = agent, made
            vars(made)["_hookstack_sources"] = _lineage(agent)
            made.tools = list(map(self.of, agent.tools))
            made.handoffs = list(map(self.of, agent.handoffs))
        return self.agents[id(agent)][1]

    def hook(self, hooks: Hooks, store: Store, app: str, specs: dict[str, AgentSpec]) -> None:
        """Check and compose the hooks, and give them to each copy."""
        named = {}
        for _, agent in self.agents.values():
            name = f"{agent.name}.{len(specs)}" if agent.name in specs else agent.name
            named[name], specs[name] = agent, _spec(agent)
        runtime = Runtime(hooks, agents=specs, host="OpenAI Agents", points=("model", "tool"))
        for name, agent in named.items():
            refuse(_out_of_reach(agent.tools), runtime.waived)
            inner, kind = hooked_of(agent), _plain_kind(agent)
            wraps = self.wraps | inner.wraps if inner else self.wraps
            hooked = Hooked(runtime, runtime.stacks[name], store, app, wraps)
            discovery = sdk.Discovery(kind.get_all_tools, _get_all_tools)
            members = {"hookstack": hooked, "get_all_tools": discovery}
            if kind.__hash__ is None:
                members["__eq__"] = _equals
            agent.__class__ = type(kind.__name__, (kind,), members)


def _is_covered(value: Any, wraps: frozenset[object]) -> bool:
    if isinstance(value, Handoff):
        return isinstance(step := value.on_invoke_handoff, _HandOver) and wraps <= step.wraps
    if isinstance(value, FunctionTool):
        agent = sdk.agent_of(value)
        return not isinstance(agent, Agent) or _is_covered(agent, wraps)
    hooked = hooked_of(value)
    return hooked is not None and wraps <= hooked.wraps


def _spec(agent: Agent[Any]) -> AgentSpec:
    inner = hooked_of(agent)
    # A tool may run an agent that has others, and a subclass or a server may add some.
    is_plain = _plain_kind(agent) is Agent and not agent.mcp_servers
    unknown = any(isinstance(it, Handoff) and not sdk.agent_of(it) for it in agent.handoffs)
    return AgentSpec(
        inner.stacks.hooks if inner else None,
        [Tool(tool.name, "", {}, Declared()) for tool in agent.tools if not hosted_kind(tool)],
        more_tools=unknown or not is_plain,
        provider_tools=[kind for kind in map(hosted_kind, agent.tools) if kind],
    )


def _out_of_reach(tools: Iterable[Any]) -> Iterator[Problem]:
    for tool in tools:
        if not isinstance(tool, FunctionTool) and not hosted_kind(tool):
            yield Problem(
                "unhooked-tools",
                f"The SDK runs a {type(tool).__name__} where no layer sees its calls or its "
                "results. Offer it as a `function_tool`.",
            )


@frozen
class _HandOver:
    """An `on_invoke_handoff`. The one that it stands for may give any agent."""

    plain: Any
    expected: Any
    covered: Any
    wraps: frozenset[object]

    async def __call__(self, context: RunContextWrapper[Any], arguments: str) -> Any:
        target = await self.plain.on_invoke_handoff(context, arguments)
        if target is self.expected:
            return self.covered
        visit, _ = current()
        return _reached(target, visit.hooked) if visit and visit.hooked else target


def _plain_kind(agent: Agent[Any]) -> Any:
    return next(kind for kind in type(agent).__mro__ if not hasattr(kind, "hookstack"))


def _lineage(agent: Any) -> tuple[Any, ...]:
    """The agent, and each that it is a copy of. The user's own comes last."""
    return agent, *getattr(agent, "_hookstack_sources", ())


def _equals(self: Any, other: Any) -> bool:
    """A method of each copy, so that `result.last_agent == billing` holds as it did."""
    if not isinstance(other, Agent) or _plain_kind(self) is not _plain_kind(other):
        return False
    values = attrgetter(*(field.name for field in fields(self) if field.compare))
    return _lineage(self)[-1] is _lineage(other)[-1] or bool(values(self) == values(other))


async def _get_all_tools(self: Any, run_context: RunContextWrapper[Any]) -> list[Any]:
    """A method of each copy. It is called before each step, and covers what was added since."""
    hooked = self.hookstack
    found = await _plain_kind(self).get_all_tools(self, run_context)
    # The SDK knows a paused agent tool again by its agent, so each keeps its copy.
    known, earlier = vars(self).get("_hookstack_tools", ({}, {}))
    tools, copies, offered = [], {}, {}
    for own in found:
        tool = own
        if not isinstance(own, FunctionTool):
            refuse(_out_of_reach([own]), hooked.runtime.waived)
        else:
            if sdk.agent_of(own):
                tool = _reached(known.get(id(own), (own,))[-1], hooked)
                copies[id(own)] = own, tool
            sdk.let_interrupt(tool)
            offered[tool.name] = declared(tool, earlier)
        tools.append(tool)
    self._hookstack_tools = copies, offered
    if self.handoffs and not all(_is_covered(handoff, hooked.wraps) for handoff in self.handoffs):
        self.handoffs = [_reached(handoff, hooked) for handoff in self.handoffs]
    visit, _ = current()
    if visit:
        visit.hooked, visit.context = hooked, visit.context or run_context
        visit.tools = offered
    return tools


# In place of the SDK's own functions


def _enter(agent: Any, input: Any, options: dict[str, Any]) -> tuple[Visit, Any]:
    """A run that is starting, and the agent to start it with."""
    outer, call = current()
    if outer and outer.hooked and isinstance(agent, Agent):
        own = call and sdk.agent_of(call.tool)
        is_the_tools = any(agent is source for source in _lineage(own))
        agent = own if is_the_tools else _reached(agent, outer.hooked)
    given, context, at_work = options.get("context"), None, agent
    if isinstance(input, RunState):
        context, at_work = sdk.resumed(input)
        given = context if given is None else given
        hooked = hooked_of(agent)
        if (hooked or carries_a_turn(context)) and not _is_covered(
            at_work, hooked.wraps if hooked else frozenset()
        ):
            raise ValueError(
                f"This state would go on with {at_work.name}, which lacks the run's hooks. "
                "Pass the wrapped agent to `RunState.from_string` too. Nothing was run."
            )
        if hooked or carries_a_turn(context):
            spread(input)
    deps = given.context if isinstance(given, RunContextWrapper) else given
    visit = Visit(deps, options.get("session"), outer, call, hooked_of(at_work))
    if context is not None:
        visit.unpack(context)
    return visit, agent


async def _run(plain: Any, agent: Any, input: Any, options: dict[str, Any]) -> Any:
    visit, agent = _enter(agent, input, options)
    result = None
    try:
        with inside(visit):
            result = await plain(agent, input, **options)
    finally:
        visit.end(result)
    return result


def _run_streamed(plain: Any, agent: Any, input: Any, options: dict[str, Any]) -> Any:
    visit, agent = _enter(agent, input, options)
    try:
        with inside(visit):
            result = plain(agent, input, **options)
    except BaseException:
        visit.end(None)
        raise
    if result.run_loop_task:
        seen = ref(result)  # The task must not keep the result alive.
        result.run_loop_task.add_done_callback(lambda _: visit.end(seen()))
    return result


def _get_model(plain: Any, agent: Any, config: Any) -> Any:
    model, hooked, (visit, _) = plain(agent, config), hooked_of(agent), current()
    if hooked is None:
        return model
    if visit is None:
        raise RuntimeError(NO_RUNNER)
    visit.hooked, key = hooked, (id(model), id(hooked))
    if key not in visit.models:
        visit.models[key] = sdk.with_checks_of(model, HookedModel)(model, hooked, visit)
    return visit.models[key]


sdk.intercept(_run, _run_streamed, _get_model, call_tool, note_mcp_error, lambda: current()[0])
