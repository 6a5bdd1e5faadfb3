"""All that is the same from run to run: the hooks, checked and composed."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from math import inf
from types import MappingProxyType
from typing import Any, Unpack

from attrs import field, frozen

from pipeline.core.hooks import NO_HOOKS, Hooks
from pipeline.core.layer import Keeper, leaves
from pipeline.core.order import refuse
from pipeline.runtime.checks import (
    missing_points,
    missing_scopes,
    stale_waivers,
    stray_handoffs,
    stray_names,
)
from pipeline.runtime.composition import Stacks
from pipeline.runtime.run import Beginning, Caps, Run
from pipeline.runtime.tools import as_tool
from pipeline.values.effects import Scope
from pipeline.values.failures import HookWarning
from pipeline.values.payloads import Tool
from pipeline.values.verdicts import POINTS, Point


def as_hooks(hooks: Hooks | None) -> Hooks:
    """A `hooks=` argument, checked."""
    if hooks is not None and not isinstance(hooks, Hooks):
        raise TypeError("`hooks` must be a Hooks, as in hooks=Hooks(model=[...], tool=[...]).")
    return hooks or NO_HOOKS


def _tools(tools: Iterable[Tool | Callable[..., Any]]) -> tuple[Tool, ...]:
    return tuple(map(as_tool, tools))


@frozen
class AgentSpec:
    """What a runtime knows of one agent. With `more_tools`, it has others at run time.

    `provider_tools` and `handoffs` are names. `agent` is what `ctx.agents` shows for it.
    """

    hooks: Hooks = field(default=NO_HOOKS, converter=as_hooks)
    tools: tuple[Tool, ...] = field(default=(), converter=_tools)
    more_tools: bool = False
    provider_tools: Collection[str] = ()
    handoffs: Collection[str] = ()
    agent: Any = None


class Runtime:
    """Hooks that are ready for runs. A set-up in which a policy would not hold raises `ValueError`.

    Args:
        hooks: The layers that reach every agent.
        tools: The tools of the one agent, unless they are known only at run time.
        agent_name: What to call that agent.
        agents: Several agents by name, in place of those two. The first is the default.
        host: The framework's name, for errors.
        points: The hook points that the host offers.
        scopes: The scopes of state that outlast a run there, and lose no concurrent write.
        max_model_calls: A cap for each turn, across its pauses.
        max_handoffs: Likewise.
    """

    def __init__(
        self,
        hooks: Hooks | None = None,
        *,
        tools: Iterable[Tool | Callable[..., Any]] | None = None,
        agent_name: str = "agent",
        agents: Mapping[str, AgentSpec] | None = None,
        host: str = "",
        points: Collection[Point] = POINTS,
        scopes: Collection[Scope] = ("app", "user", "session"),
        max_model_calls: int | None = None,
        max_handoffs: int | None = None,
    ) -> None:
        self.hooks = as_hooks(hooks)
        specs = agents or {agent_name: AgentSpec(tools=tools or (), more_tools=tools is None)}
        in_force = {name: _joined(self.hooks, spec.hooks) for name, spec in specs.items()}
        self.waived = self.hooks.waive.union(*(spec.hooks.waive for spec in specs.values()))
        _check(specs, in_force, points, scopes, host, self.waived)
        positions = _positions([("", self.hooks), *((n, it.hooks) for n, it in specs.items())])
        self.stacks = {
            name: Stacks(name, in_force[name], {it.name: it for it in spec.tools}, positions)
            for name, spec in specs.items()
        }
        self.tools = next(iter(specs.values())).tools
        self._agents = MappingProxyType({n: it.agent for n, it in specs.items() if it.agent})
        self._caps = Caps(*(inf if cap is None else cap for cap in (max_model_calls, max_handoffs)))

    def begin(self, **options: Unpack[Beginning]) -> Run:
        """Start a turn or, with `saved`, go on with one that paused. `Run` lists the options.

        A decision that does not fit the pause raises `InvalidInput`.
        """
        return Run(self.stacks, self._agents, self._caps, **options)

    async def forget(self, app: str, user_id: str) -> None:
        """Remove a user from the back ends of all the layers, such as caches and counters."""
        for _, keeper in self._keepers():
            await keeper.forget(app, user_id)

    async def export(self, app: str, user_id: str) -> list[dict[str, Any]]:
        """What those back ends keep about a user."""
        kept = [(name, await keeper.export(app, user_id)) for name, keeper in self._keepers()]
        return [{"layer": name, "data": data} for name, data in kept if data]

    def _keepers(self) -> Iterable[tuple[str, Keeper]]:
        stacks = [stack for own in self.stacks.values() for stack in own.hooks.stacks.values()]
        layers = [layer for stack in stacks for layer in leaves(stack)]
        return {id(it.keeps): (it.name, it.keeps) for it in layers if it.keeps}.values()


def _joined(outer: Hooks, inner: Hooks) -> Hooks:
    """`outer + inner`, where a layer that is in both runs once."""

    def once(point: Point, stack: Any) -> Any:
        outside = [(layer.name, layer.source) for layer in outer.stacks[point]]
        return [layer for layer in stack if (layer.name, layer.source) not in outside]

    return outer if inner is NO_HOOKS else outer + inner.map(once)


def _check(
    specs: Mapping[str, AgentSpec],
    hooks: Mapping[str, Hooks],
    points: Collection[Point],
    scopes: Collection[Scope],
    host: str,
    waived: Collection[str],
) -> None:
    names = {
        name: None if spec.more_tools else [*(it.name for it in spec.tools), *spec.provider_tools]
        for name, spec in specs.items()
    }
    handoffs = {name: spec.handoffs for name, spec in specs.items()}
    problems = [it for own in hooks.values() for it in missing_points(own, points, host)]
    problems += [it for own in hooks.values() for it in missing_scopes(own, scopes, host)]
    known = [name for own in names.values() for name in own or ()]
    problems += stray_handoffs(hooks, handoffs, known)
    refuse([*problems, *stray_names(hooks, names, handoffs)], waived)
    for name in stale_waivers(hooks.values(), waived):
        message = f"Nothing is in the order {name!r} any more. Remove it from `waive`."
        warnings.warn(message, HookWarning, stacklevel=3)


def _positions(owners: list[tuple[str, Hooks]]) -> dict[tuple[Point, int], str]:
    """Each layer's owner, point and number among those like it, which other edits do not move."""
    positions: dict[tuple[Point, int], str] = {}
    root = owners[1][0]
    alike: Counter[tuple[str, ...]] = Counter()
    for owner, hooks in owners:
        for point, stack in hooks.stacks.items():
            for layer in leaves(stack):
                if (point, id(layer.source)) not in positions:
                    kind = (owner or root, point, repr(layer))
                    positions[point, id(layer.source)] = f"{owner or root}:{point}:{alike[kind]}"
                    alike[kind] += 1
    return positions
