"""What there is to say of a stack, hooks, an agent or a runner, before it is drawn.

Only what is listed here is ever shown, so an agent's settings and a store's URL stay out.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from pipeline.agents.agent import Agent, BaseAgent, Loop, Workflow
from pipeline.agents.runner import Runner
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Layer, leaves, name_of
from pipeline.core.order import misordered, order_problems
from pipeline.core.stack import Stack
from pipeline.values.display import clip
from pipeline.values.verdicts import POINTS, Point

Wiring: TypeAlias = Stack[Any, Any] | Hooks | BaseAgent | Runner

_TURN: dict[Point, str] = {"run": "the turn"}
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
            fits = [point for point in POINTS if all(point in it.points for it in value)]
            warnings = [it.message for it in misordered(value, fits[0] if len(fits) == 1 else None)]
            return Outline("Stack", "", {}, [onion], warnings, [])
        case Hooks():
            onions = _onions(value, dict.fromkeys(POINTS, "next"))
            return Outline("Hooks", "", {}, onions, _waived(value), [])
        case Runner():
            return _runner(value)
    return _alone(value, is_root=True)


def _alone(agent: BaseAgent, is_root: bool) -> Outline:
    onions = _onions(agent.hooks, (_TURN if is_root else {}) | _handlers(agent))
    warnings = _waived(agent.hooks) + _idle(agent, is_root)
    inner = [_alone(it, False) for it in agent.agents] if isinstance(agent, Workflow) else []
    return Outline(type(agent).__name__, agent.name, _facts(agent), onions, warnings, inner)


def _runner(runner: Runner) -> Outline:
    plan, outer = runner.plan, runner.hooks
    hooks = {name: stacks.hooks for name, stacks in plan.runtime.stacks.items()}
    own, inner = _waived(outer), []
    for name, agent in plan.agents.items():
        onions = _onions(hooks[name], _handlers(agent), outer)
        warnings = [it for it in _waived(hooks[name]) if it not in own]
        warnings += _idle(agent, name == plan.root)
        inner.append(Outline(type(agent).__name__, name, _facts(agent), onions, warnings, []))
    facts = {"app": runner.app, "store": type(runner.store).__name__}
    return Outline("Runner", "", facts, _onions(hooks[plan.root], _TURN, outer), own, inner)


def _waived(hooks: Hooks) -> list[str]:
    return list(dict.fromkeys(problem.message for problem in order_problems(hooks.stacks)))


def _idle(agent: BaseAgent, is_root: bool) -> list[str]:
    return [
        f"The `{point}` layers of {agent.name} never run here. Move them to the runner."
        for point, stack in agent.hooks.stacks.items()
        if stack and point not in _handlers(agent) and not (is_root and point == "run")
    ]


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
            "provider tools": "offered if the tool policies allow" if agent.provider_tools else "",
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


def _onions(
    hooks: Hooks, handlers: Mapping[Point, str], runner: Hooks | None = None
) -> list[Onion]:
    """The stacks that have a handler and any layers. Those of `runner` come first in each."""

    def owner(point: Point, place: int) -> str:
        return (
            "" if runner is None else "runner" if place < len(getattr(runner, point)) else "agent"
        )

    return [
        Onion(point, [_ring(it, [point], owner(point, at)) for at, it in enumerate(stack)], handler)
        for point, handler in handlers.items()
        if (stack := getattr(hooks, point))
    ]


def _ring(layer: Layer[Any, Any], points: Iterable[Point], owner: str) -> Ring:
    parts = list(leaves([layer]))
    options = ", ".join(f"{key}={it!r}" for part in parts for key, it in part.options.items())
    streamed = {"run", "agent", "model"}.intersection(points)
    holds_replies = "model" not in streamed and any("redactor" in it.roles for it in parts)
    buffers = bool(streamed) and (layer.buffers or holds_replies)
    return Ring(layer.name, clip(options, _MAX_WORDS), owner, buffers)
