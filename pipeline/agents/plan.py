"""Finds a runner's agents, and works out once all that is the same for each from turn to turn."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

from attrs import frozen

from pipeline.agents.agent import Agent, BaseAgent, Delegate, Workflow
from pipeline.core.hooks import Hooks
from pipeline.core.layer import leaves, matches
from pipeline.core.order import Problem, refuse
from pipeline.runtime import AgentSpec, Route, Runtime, Spelling
from pipeline.runtime.tools import TRANSFER, provider_tool_names
from pipeline.values.failures import ToolError
from pipeline.values.payloads import Tool, Toolset


@frozen(eq=False, repr=False)
class BoundAgent:
    """An agent that is ready to converse. `transfers` maps a tool's name to its target's."""

    agent: Agent
    model: Route
    output_schema: Mapping[str, Any] | None
    offered: tuple[Tool, ...]
    toolsets: tuple[Toolset, ...]
    transfers: Mapping[str, str]


@frozen(eq=False, repr=False)
class Plan:
    """A runner's agents and workflows, and the runtime that has their hooks."""

    root: str
    agents: Mapping[str, BaseAgent]
    bound: Mapping[str, BoundAgent]
    parsers: Mapping[str, Callable[[str], Any]]  # For the agents that have an `output_type`.
    runtime: Runtime
    spellings: Mapping[str, Spelling]  # For the agents that have toolsets.
    has_output_keys: bool
    wraps_replies: bool  # Whether any `run` or `agent` stack has a layer.


def plan_for(root: BaseAgent, hooks: Hooks, max_model_calls: int, max_handoffs: int) -> Plan:
    """The plan for every agent that `root` can reach."""
    agents = _reachable(root)
    bound, parsers = {}, {}
    for name, agent in agents.items():
        if isinstance(agent, Agent):
            schema = None
            if agent.output_type is not None:
                from pipeline.runtime.signatures import read_output_type

                schema, parsers[name] = read_output_type(agent.output_type)
            bound[name] = _bound(agent, agents, schema)
    runtime = Runtime(
        hooks,
        agents={name: spec_of(agent, bound.get(name)) for name, agent in agents.items()},
        max_model_calls=max_model_calls,
        max_handoffs=max_handoffs,
    )
    refuse([*idle_layers(agents, runtime), *skipped_policies(bound, runtime)], runtime.waived)
    wraps_replies = any(own.hooks.run or own.hooks.agent for own in runtime.stacks.values())
    has_output_keys = any(agent.output_key for agent in agents.values())
    known = [tool.name for own in bound.values() for tool in own.offered]
    spellings = {
        name: Spelling(runtime.stacks[name].hooks, known) for name in bound if bound[name].toolsets
    }
    return Plan(
        root.name, agents, bound, parsers, runtime, spellings, has_output_keys, wraps_replies
    )


def _reachable(root: BaseAgent) -> dict[str, BaseAgent]:
    agents: dict[str, BaseAgent] = {}
    found = [root]
    while found:
        agent = found.pop(0)
        if agent.name not in agents:
            agents[agent.name] = agent
            found += _reached_from(agent)
        elif agents[agent.name] is not agent:
            raise ValueError(
                f"Two different agents are named {agent.name!r}. Rename one, or hand back to an "
                f"agent by its name, as in handoffs=[{agent.name!r}]."
            )
    return agents


def _reached_from(agent: BaseAgent) -> Iterator[BaseAgent]:
    if isinstance(agent, Workflow):
        yield from agent.agents
    elif isinstance(agent, Agent):
        yield from (target for target in agent.handoffs if isinstance(target, BaseAgent))
        handlers = (tool.handler for tool in agent.tools if isinstance(tool, Tool))
        yield from (handler.agent for handler in handlers if isinstance(handler, Delegate))


def _bound(
    agent: Agent, agents: Mapping[str, BaseAgent], output_schema: Mapping[str, Any] | None
) -> BoundAgent:
    for target in agent.handoffs:
        if isinstance(target, str) and target not in agents:
            raise ValueError(
                f"{agent.name} hands off to {target!r}, but the runner's agents are "
                f"{', '.join(agents)}. Correct the name, or pass the agent itself."
            )
    targets = [agents[it] if isinstance(it, str) else it for it in agent.handoffs]
    tools = [tool for tool in agent.tools if isinstance(tool, Tool)]
    return BoundAgent(
        agent,
        Route(agent.model),
        output_schema,
        offered=(*tools, *map(_transfer_tool, targets)),
        toolsets=tuple(tool for tool in agent.tools if not isinstance(tool, Tool)),
        transfers={TRANSFER + target.name: target.name for target in targets},
    )


def _transfer_tool(target: BaseAgent) -> Tool:
    return Tool(
        TRANSFER + target.name,
        f"Hand the conversation over to the {target.name} agent. {target.description}".strip(),
        {"type": "object", "properties": {}},
        lambda ctx, call: ToolError("A handoff goes through the `handoff` stack."),
        metadata={"handoff": target.name},
    )


def spec_of(agent: BaseAgent, bound: BoundAgent | None) -> AgentSpec:
    """What the runtime is to know of an agent."""
    if bound is None:
        return AgentSpec(agent.hooks, (), agent=agent)
    specs = bound.agent.provider_tools
    return AgentSpec(
        agent.hooks,
        [tool for tool in bound.agent.tools if isinstance(tool, Tool)],
        more_tools=bool(bound.toolsets),
        provider_tools=[name for spec in specs for name in provider_tool_names(spec)],
        handoffs=list(bound.transfers.values()),
        agent=agent,
    )


def idle_layers(agents: Mapping[str, BaseAgent], runtime: Runtime) -> Iterator[Problem]:
    """An agent's own layers at a hook point that it never reaches."""

    def sources(agent: BaseAgent, point: Any) -> list[object]:
        return [layer.source for layer in leaves(runtime.stacks[agent.name].hooks.stacks[point])]

    root = next(iter(agents.values()))
    for agent in agents.values():
        for layer in leaves(agent.hooks.run):
            # An agent may be the root of another runner, so an unlabelled layer proves no mistake.
            if (
                layer.declared
                and "observer" not in layer.roles
                and layer.source not in sources(root, "run")
            ):
                yield Problem(
                    f"{layer.name}-never-runs",
                    f"{agent.name} is not the runner's root, so {layer.name} on its `run` stack "
                    "would never run. Move it to its `agent` stack, or to the runner.",
                )
        for point in ("model", "tool", "handoff") if isinstance(agent, Workflow) else ():
            for layer in leaves(agent.hooks.stacks[point]):
                if not all(layer.source in sources(child, point) for child in _members(agent)):
                    yield Problem(
                        f"{layer.name}-never-runs",
                        f"The workflow {agent.name} makes no {point} calls of its own, so "
                        f"{layer.name} would never run. Give it to the runner, or to each agent.",
                    )


def skipped_policies(bound: Mapping[str, BoundAgent], runtime: Runtime) -> Iterator[Problem]:
    """Layers that must be inside every policy, round an agent that has tool policies of its own."""
    for name, caller in bound.items():
        outers = [it for it in leaves(runtime.stacks[name].hooks.tool) if "policy" in it.inside]
        for tool, outer in product(caller.offered, outers):
            if not isinstance(tool.handler, Delegate):
                continue
            if outer.tools and not any(matches(tool.name, pattern) for pattern in outer.tools):
                continue
            for agent in _reachable(tool.handler.agent):
                acts = agent in bound and bound[agent].offered
                for inner in leaves(runtime.stacks[agent].hooks.tool) if acts else ():
                    if "policy" in inner.roles:
                        yield Problem(
                            f"{outer.name}-round-{tool.name}",
                            f"{outer.name} is round the agent {tool.name}, whose calls pass "
                            f"{inner.name}: {outer.inside['policy']}. Give it that agent's tools.",
                        )


def _members(agent: BaseAgent) -> list[BaseAgent]:
    if isinstance(agent, Workflow):
        return [member for child in agent.agents for member in _members(child)]
    return [agent]
