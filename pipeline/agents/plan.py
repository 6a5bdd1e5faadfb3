"""Finds a runner's agents, and composes each one's stacks, once."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from attrs import frozen

from pipeline.agents import calls, flow, loop, workflows
from pipeline.agents.agent import TRANSFER, Agent, BaseAgent, Delegate, Parallel, Workflow
from pipeline.core.hooks import Hooks, leaves
from pipeline.core.layer import Handler, Point, name_of
from pipeline.core.stack import Stack
from pipeline.values.failures import HookWarning
from pipeline.values.messages import Message
from pipeline.values.payloads import AgentCall, Reply, Tool

# Gives a stack and its innermost handler as one handler. Tracing has its own.
Compose = Callable[[Point, Stack[Any, Any], Handler[Any, Any]], Handler[Any, Any]]


class Limits(NamedTuple):
    """Per run."""

    model_calls: int
    handoffs: int


@frozen(eq=False, repr=False)
class Plan:
    """All that is the same from turn to turn. `hooks` has the runner's layers and the agent's."""

    root: str
    agents: Mapping[str, BaseAgent]
    hooks: Mapping[str, Hooks]
    limits: Limits
    run: Handler[Message, Reply]
    invoke: Mapping[str, Handler[AgentCall, Reply]]
    parsers: Mapping[str, Callable[[str], Any]]


def resolve(root: BaseAgent, outer: Hooks) -> tuple[dict[str, BaseAgent], dict[str, Hooks]]:
    """Every agent that `root` can reach, and the hooks in force on each."""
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
    hooks = {name: outer + agent.hooks for name, agent in agents.items()}
    for name, agent in agents.items():
        if isinstance(agent, Agent):
            _check(agent, hooks[name], agents)
    _check_spelling(agents, hooks)
    return agents, hooks


def _reached_from(agent: BaseAgent) -> Iterator[BaseAgent]:
    if isinstance(agent, Workflow):
        yield from agent.agents
    elif isinstance(agent, Agent):
        yield from (target for target in agent.handoffs if isinstance(target, BaseAgent))
        yield from (it.handler.agent for it in agent.tools if isinstance(it.handler, Delegate))


def _check(agent: Agent, hooks: Hooks, agents: Mapping[str, BaseAgent]) -> None:
    for target in agent.handoffs:
        if isinstance(target, str) and target not in agents:
            raise ValueError(
                f"{agent.name} hands off to {target!r}, but the runner's agents are "
                f"{', '.join(agents)}. Correct the name, or pass the agent itself."
            )
    guards = [layer.name for layer in leaves(hooks.tool) if "observer" not in layer.roles]
    withheld = any("tool_filter" in layer.roles for layer in leaves(hooks.model))
    if agent.provider_tools and guards and not withheld:
        warnings.warn(
            f"The provider_tools of {agent.name} run at the provider, so they cannot be guarded by "
            f"{', '.join(guards)}. Remove them, or withhold them from the request with hide_tools.",
            HookWarning,
            stacklevel=4,
        )


def _check_spelling(agents: Mapping[str, BaseAgent], hooks: Mapping[str, Hooks]) -> None:
    """Hooks may be shared with other runners, so only a name that is nearly a tool's is suspect."""
    tools = {it.name for agent in agents.values() for it in getattr(agent, "tools", ())}
    for layer in dict.fromkeys(it for each in hooks.values() for it in leaves(each.tool)):
        for name in sorted(set(layer.tools) - tools):
            from difflib import get_close_matches

            for meant in get_close_matches(name.lower(), tools - {*layer.tools}, 1, 0.65):
                message = f"{layer.name} names {name!r}, which is no tool. Did you mean {meant!r}?"
                warnings.warn(message, HookWarning, stacklevel=4)


def build(
    agents: Mapping[str, BaseAgent],
    hooks: Mapping[str, Hooks],
    limits: Limits,
    compose: Compose = lambda point, stack, handler: stack.wrap(handler),
) -> Plan:
    """The plan for what `resolve` found."""
    invoke, parsers = {}, {}
    body: flow.Body
    for name, agent in agents.items():
        if isinstance(agent, Agent):
            schema = None
            if agent.output_type is not None:
                from pipeline.runtime.signatures import read_output_type

                schema, parsers[name] = read_output_type(agent.output_type)
            body = partial(loop.converse, _kit(agent, agents, hooks[name], schema, compose))
        elif isinstance(agent, Parallel):
            body = partial(workflows.at_once, agent)
        else:
            assert isinstance(agent, Workflow)
            body = partial(workflows.in_order, agent)
        invoke[name] = compose("agent", hooks[name].agent, _named(partial(flow.enter, body), name))
    root = next(iter(agents))
    run = compose("run", hooks[root].run, _named(partial(flow.start), "turn"))
    return Plan(root, MappingProxyType(agents), hooks, limits, run, invoke, parsers)


def _named(handler: Any, name: str) -> Any:
    handler.__name__ = name
    return handler


def _kit(
    agent: Agent,
    agents: Mapping[str, BaseAgent],
    hooks: Hooks,
    output_schema: Mapping[str, Any] | None,
    compose: Compose,
) -> loop.Kit:
    targets = [agents[it] if isinstance(it, str) else it for it in agent.handoffs]
    return loop.Kit(
        agent=agent,
        model_name=name_of(agent.model),
        output_schema=output_schema,
        offered=(*agent.tools, *map(_transfer_tool, targets)),
        tools={tool.name: tool for tool in agent.tools},
        transfers={TRANSFER + target.name: target.name for target in targets},
        model=compose("model", hooks.model, loop.caller(agent.model)),
        tool=compose("tool", hooks.tool, calls.dispatcher(agent.tools)),
        handoff=compose("handoff", hooks.handoff, calls.transfer),
    )


def _transfer_tool(target: BaseAgent) -> Tool:
    description = f"Hand the conversation over to the {target.name} agent. {target.description}"
    schema = {"type": "object", "properties": {}}
    return Tool(TRANSFER + target.name, description.strip(), schema, calls.transfer)
