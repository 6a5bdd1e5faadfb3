"""What outlasts a turn: the hooks as they were given, and what their users have in common."""

from collections import OrderedDict
from collections.abc import Collection
from functools import cached_property
from typing import Any

from attrs import Factory, evolve, field, frozen

from pipeline import Hooks
from pipeline.core.layer import only
from pipeline.hosts.translation import ByIdentity
from pipeline.runtime import Runtime, Spelling
from pipeline.stores import MemoryStore, Store
from pipeline.values.effects import Effect, Scope

POINTS: Any = ("model", "tool")
SCOPES: tuple[Scope, ...] = ("app", "user", "session")


def runtime_for(hooks: Hooks, scopes: Collection[Scope] = SCOPES) -> Runtime:
    """The hooks, checked. It raises if a quota would count in any other state than `scopes`."""
    if not isinstance(hooks, Hooks):
        raise TypeError(f"Expected Hooks(model=[...], tool=[...]), not a {type(hooks).__name__}.")
    return Runtime(hooks, host="LangChain", points=POINTS, scopes=scopes)


@frozen(eq=False, slots=False)
class Host:
    """What `middleware`, `wrap_model` or `wrap_tools` was given.

    A sub-agent's `hooks` may have more layers than `root`, those of the turn that it is part of.
    """

    runtime: Runtime
    app: str
    store: Store | None
    root: Hooks = Factory(lambda self: self.hooks, takes_self=True)
    _checked: set[tuple[Scope, ...]] = field(init=False, factory=lambda: {SCOPES})

    @property
    def hooks(self) -> Hooks:
        """Its layers."""
        return self.runtime.hooks

    def round(self, inner: Hooks) -> "Host":
        """The host of a sub-agent that has hooks of its own."""
        return evolve(self, runtime=runtime_for(self.hooks + inner))

    def require(self, exact: tuple[Scope, ...]) -> None:
        """Raise if a quota would count in state that is lost, or that two processes overwrite."""
        if exact not in self._checked:
            runtime_for(self.hooks, exact)
            self._checked.add(exact)

    @cached_property
    def screens(self) -> Runtime:
        """The layers that can judge an answer again at no cost, and leave a good one as it is."""
        layers = only(
            self.hooks.model, lambda one: "redactor" in one.roles or one.name == "guardrail"
        )
        return runtime_for(Hooks(model=layers, waive=self.hooks.waive))


class Shared:
    """What all the agents, models and tools that were given one `Hooks` value have in common."""

    def __init__(self, hooks: Hooks) -> None:
        self.memory, self.spelling = MemoryStore(), Spelling(hooks)
        self.names = frozenset[str]()
        # By session, what a step wrote before it raised, which LangGraph then drops.
        self.dropped = OrderedDict[tuple[str, str, str], list[Effect]]()

    def offer(self, names: Collection[str]) -> None:
        """Take note of some tools, and raise `ValueError` if a layer has misspelt one."""
        self.names = self.names.union(names)
        self.spelling.check(self.names)


_shared = ByIdentity[Shared]()


def shared_by(hooks: Hooks) -> Shared:
    """It lasts as long as the hooks do."""
    return _shared.keep(hooks, lambda: Shared(hooks))
