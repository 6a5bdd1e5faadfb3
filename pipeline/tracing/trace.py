"""What each layer of a run did, as frozen values."""

import json
from collections.abc import Callable, Iterator
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from attrs import asdict, field, fields, frozen

from pipeline.values.display import Drawn
from pipeline.values.effects import Effect
from pipeline.values.verdicts import POINTS, Action, Point

OUTCOMES: tuple[Action, ...] = get_args(Action)


@frozen
class Change:
    """One piece of a value, before and after a layer. It is empty on a side that lacks it."""

    where: str
    before: str
    after: str


@frozen(eq=False, kw_only=True)
class Node:
    """One call of a layer or, if `is_layer` is false, of the model, tool or agent inside them.

    `subject` is the agent, model, tool or handoff target that the stack was called for.
    `outcome` is this call's own doing: one that only hands on a refusal has "passed".
    `payload` and `result` are text, kept where a stack is entered and where an answer is made.
    Times are in seconds: `start` since the run began, and `own_seconds` less the `children`.
    """

    name: str
    point: Point
    subject: str
    outcome: Action
    failure: str = ""
    agent_name: str = field(repr=False)
    is_layer: bool = field(repr=False)
    start: float = field(repr=False)
    seconds: float = field(repr=False)
    own_seconds: float = field(repr=False)
    payload: str = field(default="", repr=False)
    result: str = field(default="", repr=False)
    payload_diff: tuple[Change, ...] = field(default=(), repr=False)
    result_diff: tuple[Change, ...] = field(default=(), repr=False)
    effects: tuple[Effect, ...] = field(default=(), repr=False)
    children: tuple["Node", ...] = field(default=(), repr=False)


def gaps(start: float, end: float, children: tuple[Node, ...]) -> Iterator[tuple[float, float]]:
    """The start and length of each stretch in which no child ran. Children may overlap."""
    for child in children:
        yield start, max(min(child.start, end) - start, 0)
        start = max(start, child.start + child.seconds)
    yield start, max(end - start, 0)


class _Revealable:
    """Room for the way back to the hidden text, outside a trace's fields and its pickle."""

    __slots__ = ("_reveal",)


@frozen(eq=False, repr=False)
class Trace(_Revealable, Drawn):
    """The tree of every layer call in a run. Iterating gives each node before its children.

    Text that any layer removed is hidden throughout, unless the trace is `revealed`.
    """

    root: Node
    revealed: bool = False

    def __iter__(self) -> Iterator[Node]:
        waiting = [self.root]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)

    def __repr__(self) -> str:
        return f"<Trace of {sum(1 for _ in self)} calls>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (list(self)[::-1], self.revealed)  # Leaves first, so it never recurses.

    def find(
        self,
        name: str | None = None,
        *,
        point: Point | None = None,
        outcome: Action | None = None,
        subject: str | None = None,
    ) -> list[Node]:
        """The calls of layers that match all that is given. For handlers too, iterate."""
        for given, known in (point, POINTS), (outcome, OUTCOMES):
            if given is not None and given not in known:
                raise ValueError(f"{given!r} is not one of {', '.join(known)}.")
        return [
            node
            for node in self
            if node.is_layer
            and name in (None, node.name)
            and point in (None, node.point)
            and outcome in (None, node.outcome)
            and subject in (None, node.subject)
        ]

    def reveal(self) -> "Trace":
        """This trace with the text that layers removed. Credentials stay hidden."""
        if self.revealed:
            return self
        reveal: Callable[[], Trace] | None = getattr(self, "_reveal", None)
        if reveal is None:
            raise ValueError("A copied trace has lost its hidden text. Call reveal() on the first.")
        return reveal()

    def to_json(self) -> str:
        """The nodes as one flat list, in which each has the index of its `parent`."""
        parents = {child: index for index, node in enumerate(self) for child in node.children}
        nodes = [
            asdict(node, filter=lambda it, _: it is not fields(Node).children)
            | {"effects": [{"type": type(it).__name__, **asdict(it)} for it in node.effects]}
            | {"parent": parents.get(node)}
            for node in self
        ]
        return json.dumps({"version": 1, "revealed": self.revealed, "nodes": nodes}, indent=1)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a .json file, or an .html file that needs nothing else."""
        file = Path(path)
        suffix = file.suffix.lower()
        if suffix not in (".json", ".html", ".htm"):
            raise ValueError(f"A trace is saved as .json or .html. Rename {file.name!r}.")
        text = self.to_json() if suffix == ".json" else self._page()
        file.write_text(text, encoding="utf-8")

    def _page(self) -> str:
        return str(import_module("pipeline.explore.markup").page("Trace", self._repr_html_()))


def _unpickle(nodes: list[Node], revealed: bool) -> Trace:
    return Trace(nodes[-1], revealed)
