"""What there is to say of a stack, hooks, an agent or a runner, before it is drawn.

Only what is listed here is ever shown, so an agent's settings and a store's URL stay out.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from pipeline.agents.agent import Agent, BaseAgent, Loop, Workflow
from pipeline.agents.runner import Runner
from pipeline.explore.markup import clip
from pipeline.hooks import Hooks, leaves, misordered, stacks_of
from pipeline.layer import POINTS, Layer, Point, name_of
from pipeline.stack import Stack

Wiring: TypeAlias = Stack[Any, Any] | Hooks | BaseAgent | Runner

_MAX_WORDS = 240  # Characters kept of a fact, or of a layer's options.


class Ring(NamedTuple):
    """A layer. `owner` is "runner" or "agent", in a runner's picture."""

    name: str
    options: str
    owner: str
    buffers: bool


class Onion(NamedTuple):
    """A stack, outermost first, and what it wraps."""

    point: str
    rings: list[Ring]
    handler: str


class Outline(NamedTuple):
    """One thing with stacks, and the agents inside it."""

    kind: str
    name: str
    facts: Mapping[str, str]
    onions: list[Onion]
    warnings: list[str]
    inner: list["Outline"]


def outline(value: Wiring) -> Outline:
    """The value as plain words."""
    match value:
        case Stack():
            onion = Onion("", [_ring(it, it.points, "") for it in value], "next")
            return Outline("Stack", "", {}, [onion], misordered(value), [])
        case Hooks():
            return Outline("Hooks", "", {}, *_stacks(value, dict.fromkeys(POINTS, "next")), [])
        case Runner():
            return _runner(value)
    return _alone(value, True)


def _alone(agent: BaseAgent, is_root: bool) -> Outline:
    handlers: dict[Point, str] = {"run": "the turn"} if is_root else {}
    onions, warnings = _stacks(agent.hooks, handlers | _handlers(agent))
    inner = [_alone(it, False) for it in agent.agents] if isinstance(agent, Workflow) else []
    return _agent(agent, is_root, onions, warnings)._replace(inner=inner)


def _runner(runner: Runner) -> Outline:
    plan, outer = runner._plan, runner._hooks
    facts = {"app": runner._app, "store": type(runner._store).__name__}
    agents = [
        _agent(agent, name == plan.root, *_stacks(plan.hooks[name], _handlers(agent), outer))
        for name, agent in plan.agents.items()
    ]
    stacks = _stacks(plan.hooks[plan.root], {"run": "the turn"}, outer)
    return Outline("Runner", "", facts, *stacks, agents)


def _agent(agent: BaseAgent, is_root: bool, onions: list[Onion], warnings: list[str]) -> Outline:
    idle = [
        f"The `{point}` layers of {agent.name} never run here. Move them to the runner."
        for point, stack in stacks_of(agent.hooks).items()
        if stack and point not in _handlers(agent) and not (is_root and point == "run")
    ]
    return Outline(type(agent).__name__, agent.name, _facts(agent), onions, warnings + idle, [])


def _handlers(agent: BaseAgent) -> dict[Point, str]:
    """What is innermost on each stack that this agent calls."""
    if not isinstance(agent, Agent):
        return {"agent": agent.name}
    model = name_of(agent.model)
    return {"agent": agent.name, "model": model, "tool": "the tool", "handoff": "the next agent"}


def _facts(agent: BaseAgent) -> dict[str, str]:
    facts = {}
    if isinstance(agent, Agent):
        facts = {
            "model": name_of(agent.model),
            "instructions": agent.instructions,
            "tools": _names(agent.tools),
            "provider tools": "no tool layer sees them" if agent.provider_tools else "",
            "handoffs": _names(agent.handoffs),
            "output type": name_of(agent.output_type) if agent.output_type else "",
        }
    if isinstance(agent, Workflow):
        facts["agents"] = _names(agent.agents)
    if isinstance(agent, Loop):
        facts["max iterations"] = str(agent.max_iterations)
        facts["until"] = name_of(agent.until) if agent.until else ""
    facts["output key"] = agent.output_key or ""
    return {key: clip(it, _MAX_WORDS) for key, it in facts.items() if it}


def _names(things: Iterable[object]) -> str:
    return ", ".join(it if isinstance(it, str) else name_of(it) for it in things)


def _stacks(
    hooks: Hooks, handlers: Mapping[Point, str], runner: Hooks | None = None
) -> tuple[list[Onion], list[str]]:
    """The stacks that have a handler and any layers, and what is wrong with their order."""
    onions, warnings = [], []
    for point, handler in handlers.items():
        stack = getattr(hooks, point)
        owners = ["agent" if runner else ""] * len(stack)
        if runner:
            owners = ["runner"] * len(getattr(runner, point)) + owners
        if rings := [_ring(it, [point], owner) for it, owner in zip(stack, owners, strict=False)]:
            onions.append(Onion(point, rings, handler))
        warnings += [f"On the `{point}` stack, {problem}" for problem in misordered(stack)]
    return onions, warnings


def _ring(layer: Layer[Any, Any], points: Iterable[Point], owner: str) -> Ring:
    parts = list(leaves([layer]))
    options = ", ".join(f"{key}={it!r}" for part in parts for key, it in part.options.items())
    streamed = {"run", "agent", "model"}.intersection(points)
    holds_replies = "model" not in streamed and any("reply_buffer" in it.roles for it in parts)
    buffers = bool(streamed) and (layer.buffers or holds_replies)
    return Ring(layer.name, clip(options, _MAX_WORDS), owner, buffers)
