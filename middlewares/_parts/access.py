"""Who may call what: users' predicates, and the rules of `authorize` and `hide_tools`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from middlewares._parts.options import check_function, name_of, read_names
from middlewares._parts.terms import folded
from pipeline import Context, Crashed, as_async, matches

TRANSFER = "transfer_to_"
_ADMIN = frozenset({"admin"})
_role = lru_cache(maxsize=256)(folded)

Predicate: TypeAlias = Callable[[Any, Any], Awaitable[bool | None] | bool | None]
Rules: TypeAlias = Mapping[str, Iterable[str]] | Predicate
# Of a context, a tool or a call, and whether that is a handoff. A crash means "cannot tell".
Permits: TypeAlias = Callable[[Context, Any, bool], Awaitable[bool | Crashed]]


async def verdict(layer: str, predicate: Predicate, ctx: Context, value: Any) -> bool | Crashed:
    """What a predicate says. Only `True` allows, since a `Failure` or a `Denied` is truthy too."""
    said = await as_async(predicate)(ctx, value)
    if said is None or isinstance(said, bool):
        return bool(said)
    message = f"The predicate of {layer} returned {type(said).__name__}. Expected True or False."
    return Crashed(message, layer=layer)


def read_rules(layer: str, rules: Rules) -> tuple[Permits, Mapping[str, Any]]:
    """The rules as a function, and as options to show."""
    if not isinstance(rules, Mapping):
        check_function(
            rules, 'Unless it is a dict such as {"tool": ["role"]}, `rules`', "ctx", "call"
        )
        return lambda ctx, tool, _: verdict(layer, rules, ctx, tool), {"rules": name_of(rules)}
    table = {name: _roles(name, roles) for name, roles in rules.items()}

    @lru_cache(maxsize=1024)
    def rules_for(name: str) -> list[frozenset[str]]:
        """A tool's own rule or, if it has none, each pattern's that it fits. `*` comes last."""
        if name in table:
            return [table[name]]
        fitting = [pattern for pattern in table if matches(name, pattern)]
        return [table[pattern] for pattern in fitting if pattern != "*" or len(fitting) == 1]

    async def permits(ctx: Context, tool: Any, is_handoff: bool) -> bool | Crashed:
        role = ctx.state.get("user:role", "user")
        if not isinstance(role, str):
            message = f"{layer} needs a str in `user:role`, not a {type(role).__name__}."
            return Crashed(f"{message} For several roles, use a predicate.", layer=layer)
        listed = rules_for(tool.name)
        if is_handoff and not listed:
            return True
        return all(_role(role) in roles for roles in listed or [_ADMIN])

    return permits, {"rules": {name: sorted(roles) for name, roles in table.items()}}


def _roles(tool: str, roles: Iterable[str]) -> frozenset[str]:
    if not isinstance(tool, str):
        raise TypeError(f"Rules are keyed by a tool's name, not by a {type(tool).__name__}.")
    advice = f"The roles for {tool!r} must be a list of names, such as ['admin']."
    return frozenset(map(folded, read_names(roles, advice)))
