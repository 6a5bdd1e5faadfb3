"""What each layer of a run did, as frozen values."""

import json
from collections.abc import Callable, Iterator
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, Self, get_args

from attrs import asdict, field, fields, frozen

from pipeline.values.display import Drawn
from pipeline.values.effects import Add, Append, Delete, Effect, Set
from pipeline.values.usage import NO_USAGE, Usage
from pipeline.values.verdicts import POINTS, Action, Point

OUTCOMES: tuple[Action, ...] = get_args(Action)
_EFFECTS = {kind.__name__: kind for kind in (Set, Add, Append, Delete)}
_VERSION = 1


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
    `usage` is what this call itself spent, and `cost` its price in US dollars, if that is known.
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
    usage: Usage = field(default=NO_USAGE, repr=False)
    cost: float | None = field(default=None, repr=False)
    children: tuple["Node", ...] = field(default=(), repr=False)


def gaps(start: float, end: float, children: tuple[Node, ...]) -> Iterator[tuple[float, float]]:
    """The start and length of each stretch in which no child ran. Children may overlap."""
    for child in children:
        yield start, max(min(child.start, end) - start, 0)
        start = max(start, child.start + child.seconds)
    yield start, max(end - start, 0)


class _Revealable:
    """Holds the unredacted text, for `Trace.reveal`, outside a trace's fields and its pickle."""

    __slots__ = ("_reveal",)


@frozen(eq=False, repr=False)
class Trace(_Revealable, Drawn):
    """The tree of every layer call in a run. Iterating gives each node before its children.

    Text that any layer removed is hidden throughout, unless the trace is `revealed`.
    The ids are the run's, as `ctx` had them.
    """

    root: Node
    revealed: bool = False
    user_id: str = ""
    session_id: str = ""
    invocation_id: str = ""

    def __iter__(self) -> Iterator[Node]:
        waiting = [self.root]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)

    def __repr__(self) -> str:
        return f"<Trace of {sum(1 for _ in self)} calls>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Trace.from_json, (self.to_json(),)  # A flat list, so that it never recurses.

    @property
    def usage(self) -> Usage:
        """What all the calls spent."""
        return sum((node.usage for node in self), NO_USAGE)

    @property
    def cost(self) -> float | None:
        """Their price in US dollars. It is `None` unless each has one, and there are any."""
        prices = [node.cost for node in self if node.usage != NO_USAGE]
        return sum(filter(None, prices)) if prices and None not in prices else None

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

    def revealing(self, reveal: Callable[[], "Trace"]) -> Self:
        """For whoever makes a trace: this one, with the function that `reveal` is to call."""
        object.__setattr__(self, "_reveal", reveal)
        return self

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
        own = asdict(self, filter=lambda field, _: field.name != "root")
        return json.dumps({"version": _VERSION, **own, "nodes": nodes}, indent=1)

    @staticmethod
    def from_json(text: str | bytes) -> "Trace":
        """The trace that `to_json` gave this text for."""
        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            if (version := data.pop("version")) == _VERSION:
                return Trace(_tree(data.pop("nodes")), **data)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(
                "This is not a whole trace, as to_json() or save('trace.json') writes it."
            ) from error
        raise ValueError(f"This trace has the format {version!r}. Upgrade hookstack to load it.")

    @staticmethod
    def load(path: str | PathLike[str]) -> "Trace":
        """The trace that `save` wrote to this .json file."""
        return Trace.from_json(Path(path).expanduser().read_bytes())

    def save(self, path: str | PathLike[str]) -> None:
        """Write a .json file, or an .html file that needs nothing else."""
        file = Path(path).expanduser()
        suffix = file.suffix.lower()
        if suffix not in (".json", ".html", ".htm"):
            raise ValueError(f"A trace is saved as .json or .html. Rename {file.name!r}.")
        text = self.to_json() if suffix == ".json" else self._page()
        file.write_text(text, encoding="utf-8")

    def _page(self) -> str:
        return str(import_module("pipeline.explore.markup").page("Trace", self._repr_html_()))


def _tree(nodes: list[dict[str, Any]]) -> Node:
    """The root of a flat list, in which each node comes after its parent."""
    children: list[list[Node]] = [[] for _ in nodes]
    for index, data in reversed(list(enumerate(nodes))):
        parent = data.pop("parent")
        if data["outcome"] not in OUTCOMES or (index and not 0 <= parent < index):
            raise ValueError(f"Node {index} is out of place, or has an unknown outcome.")
        for side in "payload_diff", "result_diff":
            data[side] = tuple(Change(**change) for change in data[side])
        data["effects"] = tuple(_EFFECTS[item.pop("type")](**item) for item in data["effects"])
        data["usage"] = Usage(**data.get("usage", {}))
        children[parent or 0].append(Node(**data, children=tuple(reversed(children[index]))))
    return children[0][-1]
