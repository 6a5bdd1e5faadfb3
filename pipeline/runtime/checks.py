"""Set-ups in which a layer would never act. They are refused before anything runs."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pipeline.core.hooks import Hooks
from pipeline.core.layer import Layer, leaves, matches
from pipeline.core.order import Problem, order_problems
from pipeline.runtime.tools import TRANSFER
from pipeline.values.effects import Scope
from pipeline.values.verdicts import Point


def missing_points(hooks: Hooks, points: Collection[Point], host: str) -> Iterator[Problem]:
    """Layers at a hook point that the host does not have."""
    for point, stack in hooks.stacks.items():
        for layer in leaves(stack) if point not in points else ():
            there = " or ".join(f"`{offered}`" for offered in points)
            yield Problem(
                f"{layer.name}-never-runs",
                f"{host or 'This runtime'} has no `{point}` hook point, so {layer.name} would "
                f"never run. Move it to {there}, or use our Runner.",
            )


def missing_scopes(hooks: Hooks, scopes: Collection[Scope], host: str) -> Iterator[Problem]:
    """Layers that count in state which the host would lose, or let two runs overwrite."""
    for stack in hooks.stacks.values():
        for layer in leaves(stack):
            if lacking := [scope for scope in layer.counts_in if scope not in scopes]:
                yield Problem(
                    f"{layer.name}-needs-store",
                    f"{layer!r} counts in {lacking[0]} state, which {host or 'this runtime'} "
                    "cannot keep exact from run to run, so calls over the limit would pass. Pass "
                    "`store=`, such as store=MemoryStore() or a database's URL.",
                )


def stale_waivers(hooks: Iterable[Hooks], waived: Collection[str]) -> set[str]:
    """Waivers of an order that no stack is in. One left behind would hide that order's return."""
    orders = {name for name in waived if "-outside-" in name}
    return orders and orders - {found.name for own in hooks for found in order_problems(own.stacks)}


def stray_names(
    hooks: Mapping[str, Hooks],
    tools: Mapping[str, Collection[str] | None],
    handoffs: Mapping[str, Collection[str]],
) -> Iterator[Problem]:
    """Names and patterns that fit no tool of any agent that their layer is on.

    An agent's `tools` are `None` if they are known only at run time.
    """
    agents_of: dict[Any, tuple[Layer[Any, Any], list[str]]] = {}
    for agent, own in hooks.items():
        for layer in leaves(own.tool):
            agents_of.setdefault(layer.source, (layer, []))[1].append(agent)
    for layer, agents in agents_of.values():
        if not layer.tools or any(tools[agent] is None for agent in agents):
            continue
        names = {name for agent in agents for name in tools[agent] or ()}
        transfers = {TRANSFER + target for agent in agents for target in handoffs[agent]}
        guarded = {
            pattern
            for agent in agents
            for other in leaves(hooks[agent].handoff)
            for pattern in other.tools
        }
        # A rule that names every tool one by one is safe, however many others it names.
        spelled_out = [pattern for pattern in layer.tools if "*" not in pattern]
        uncovered = [name for name in names if not any(matches(name, it) for it in spelled_out)]
        for pattern in (pattern for pattern in layer.tools if pattern != "*"):
            if any(matches(name, pattern) for name in names):
                continue
            if not any(matches(name, pattern) for name in transfers):
                if uncovered:
                    yield _stray(layer, pattern, uncovered, names)
            elif pattern not in guarded:
                yield Problem(
                    f"{layer.name}-names-{pattern}",
                    f"{layer.name} names {pattern!r}, but a handoff does not pass the `tool` "
                    "stack. Guard it on the `handoff` stack.",
                )


def stray_handoffs(
    hooks: Mapping[str, Hooks], handoffs: Mapping[str, Collection[str]], tools: Collection[str]
) -> Iterator[Problem]:
    """Names on the `handoff` stack that look meant for a handoff, and fit none."""
    targets = {target for own in handoffs.values() for target in own}
    transfers = {TRANSFER + target for target in targets}
    layers = {layer for own in hooks.values() for layer in leaves(own.handoff)}
    for layer in layers if targets else ():
        for pattern in layer.tools:
            is_meant = matches(pattern, "transfer*") or pattern.casefold() in map(
                str.casefold, targets
            )
            if is_meant and not any(matches(name, pattern) for name in (*transfers, *tools)):
                yield _stray(layer, pattern, [*transfers], transfers)


def _stray(layer: Layer[Any, Any], pattern: str, uncovered: list[str], names: set[str]) -> Problem:
    from difflib import get_close_matches

    close = get_close_matches(pattern.lower(), uncovered, 1, 0.65)
    advice = (
        f"Did you mean {close[0]!r}?" if close else f"The tools are {', '.join(sorted(names))}."
    )
    message = f"{layer.name} names {pattern!r}, which is no tool, so that guards nothing. {advice}"
    return Problem(f"{layer.name}-names-{pattern}", message)
