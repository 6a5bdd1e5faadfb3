"""All that is the same from run to run: the hooks, checked and composed."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf
from types import MappingProxyType
from typing import Any

from attrs import field, frozen

from pipeline.core.channel import Send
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
from pipeline.runtime.composition import Stacks, Watcher
from pipeline.runtime.pauses import Decisions
from pipeline.runtime.run import SAVED_VERSION, Caps, Run
from pipeline.runtime.services import CredentialStore, NoServices, Ownerless, Services, ownerless
from pipeline.runtime.state import RunState
from pipeline.runtime.tools import as_tool
from pipeline.values.effects import Effect, Scope
from pipeline.values.failures import HookWarning, StoreError
from pipeline.values.frozen import EMPTY
from pipeline.values.ids import new_id
from pipeline.values.payloads import Tool
from pipeline.values.storage import SessionKey
from pipeline.values.verdicts import POINTS, Point

_ALL_SCOPES: tuple[Scope, ...] = ("app", "user", "session")
_NO_SERVICES = NoServices()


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
        scopes: Collection[Scope] = _ALL_SCOPES,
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
        self.agents: Mapping[str, Any] = MappingProxyType(
            {name: spec.agent for name, spec in specs.items() if spec.agent}
        )
        self.caps = Caps(*(inf if cap is None else cap for cap in (max_model_calls, max_handoffs)))

    def begin(
        self,
        *,
        user_id: str = "",
        session_id: str = "",
        app: str = "default",
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
        send: Send | None = None,
        saved: Mapping[str, Any] | None = None,
        decisions: Decisions | None = None,
        services: Services | None = None,
        scopes: Collection[Scope] = _ALL_SCOPES,
        stored: Mapping[str, Any] | None = None,
        credentials: CredentialStore | None = None,
        watcher: Watcher | None = None,
        on_write: Callable[[Sequence[Effect]], None] | None = None,
        id: str = "",
    ) -> Run:
        """Start a turn or, with `saved`, go on with one that paused.

        A decision that does not fit the pause raises `InvalidInput`.

        Args:
            user_id: With none, what would be the user's belongs to the session.
            session_id: With none, the run is a session of its own.
            app: The tenant.
            state: Values to set before any layer runs.
            deps: For `ctx.deps`.
            send: Takes each chunk that leaves the stacks. With none, the run is not streamed.
            saved: What `saved()` gave when this turn paused.
            decisions: Answers to any of what was pending then, by id.
            services: A store, for artifacts, memory and the `scopes` of state that outlast the run.
            stored: The state in that store, if you have just read it.
            credentials: Where secrets outlast the run.
            watcher: Sees every step.
            on_write: Is told of each write to state.
            id: The turn's id, if the host has one of its own.
        """
        if saved:
            if saved.get("version", 0) > SAVED_VERSION:
                raise StoreError("This pause was saved by a newer hookstack. Upgrade to resume it.")
            id, state = saved.get("id", id), {**saved.get("state", EMPTY), **(state or EMPTY)}
        id = id or new_id()
        if services is None:
            services, scopes = _NO_SERVICES, ()
        elif not user_id and "session" in scopes:
            services = services if type(services) is Ownerless else Ownerless(services)
            stored = stored and ownerless(stored)
        elif not user_id:
            services, scopes = Ownerless(services), [scope for scope in scopes if scope != "user"]
        own = RunState(SessionKey(app, user_id, session_id or id), services, scopes, stored, state)
        run = Run(self, id, own, deps, send, credentials, watcher, on_write)
        if saved or decisions:
            run.restore(saved or EMPTY, decisions or EMPTY)
        return run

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
