"""Scores a layer on labelled examples."""

from collections.abc import (
    Callable,
    Iterable,
    Mapping,
)
from functools import partial
from math import nan
from typing import Any, NamedTuple

from attrs import frozen
from returns.result import Success

from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Middleware, Outcome
from pipeline.core.stack import Stack
from pipeline.core.verdicts import failure_of
from pipeline.explore.progress import progress
from pipeline.runtime import Runtime, run_blocking
from pipeline.runtime.trials import Trial
from pipeline.testing.checking import meant_for_elsewhere
from pipeline.testing.replaying import (
    TURN_POINTS,
    Act,
    Conversation,
    Rehearsal,
    check_concurrency,
    together,
    tool_named,
)
from pipeline.values.display import Drawn, Table
from pipeline.values.failures import Crashed
from pipeline.values.frozen import EMPTY
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.payloads import (
    POINT_OF,
    AgentCall,
    Handoff,
    ModelRequest,
    ModelResponse,
    Reply,
)
from pipeline.values.verdicts import Point, Verdict

_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_POINT_FOR: dict[type, Point] = POINT_OF | {ToolResult: "tool"}


class Scored(NamedTuple):
    """One example, whether the layer should act on it, and what it did, if anything."""

    example: Any
    expected: bool
    verdict: Verdict | None

    @property
    def crashed(self) -> bool:
        """Whether the layer gave no judgement at all."""
        return self.verdict is not None and self.verdict.outcome == "crashed"

    @property
    def right(self) -> bool:
        """A crash is never right: it catches nothing, and it stops harmless work."""
        return not self.crashed and self.expected == (self.verdict is not None)


@frozen(repr=False)
class Evaluation(Drawn):
    """How a layer did. `scored` has a row for each example, in the order that they were given."""

    scored: list[Scored]

    def _examples(self, expected: bool, right: bool) -> list[Any]:
        rows = (row for row in self.scored if (row.expected, row.right) == (expected, right))
        return [row.example for row in rows]

    @property
    def hits(self) -> list[Any]:
        """The examples that it should have acted on, and did."""
        return self._examples(True, True)

    @property
    def misses(self) -> list[Any]:
        """The examples that it should have acted on, and let by or crashed on."""
        return self._examples(True, False)

    @property
    def false_alarms(self) -> list[Any]:
        """The examples that it should have let by, and did not."""
        return self._examples(False, False)

    @property
    def precision(self) -> float:
        """The share of hits among hits and false alarms. It is NaN if there are neither."""
        return _share(len(self.hits), len(self.false_alarms))

    @property
    def recall(self) -> float:
        """The share of hits among hits and misses. It is NaN if there are neither."""
        return _share(len(self.hits), len(self.misses))

    def __repr__(self) -> str:
        scores = f"precision {self.precision:.2f}, recall {self.recall:.2f}"
        return f"<Evaluation of {len(self.scored):,} examples: {scores}>"

    def tables(self) -> list[Table]:
        """What is drawn of it."""
        scores = {"precision": self.precision, "recall": self.recall}
        facts: list[tuple[str, object]] = [
            (name, f"{score:.1%}" if score >= 0 else None) for name, score in scores.items()
        ]
        if crashes := sum(row.crashed for row in self.scored):
            facts.append(("crashes", f"{crashes:,}, each counted as a miss or a false alarm"))
        confusion = [
            ("should act", len(self.hits), len(self.misses)),
            ("should pass", len(self.false_alarms), len(self._examples(False, True))),
        ]
        tables = [
            Table(f"Evaluation of {len(self.scored):,} examples", (), facts),
            Table("", ("", "acted", "passed"), confusion),
        ]
        for title, expected in ("Misses", True), ("False alarms", False):
            wrong = [row for row in self.scored if row.expected == expected and not row.right]
            rows = [(row.example, row.verdict or "passed") for row in wrong]
            tables += [Table.first(title, ("example", "verdict"), rows)] if rows else []
        return tables


def _share(part: int, rest: int) -> float:
    return part / (part + rest) if part or rest else nan


def evaluate(
    layer: Middleware[Any, Any] | Hooks,
    examples: Iterable[tuple[Any, Any]] | Mapping[Any, Any],
    *,
    state: Mapping[str, Any] = EMPTY,
    deps: Any = None,
    concurrency: int = 16,
) -> Evaluation:
    """Score a layer, or `Hooks`. It acts on an example if it does anything but pass it on.

    Each example is a rehearsal of its own, so no count or cache carries over. It blocks.

    Args:
        layer: What to score.
        examples: Pairs of an example and whether the layer should act on it. An example is a
            user's text or a payload. For a layer that checks answers, it is the `ModelResponse`,
            `Reply` or `ToolResult` that `next` is to give.
        state: What `ctx.state` starts with.
        deps: `ctx.deps`.
        concurrency: How many examples are tried at once, which matters for a model judge.
    """
    check_concurrency(concurrency)
    pairs = examples.items() if isinstance(examples, Mapping) else examples
    labelled = [_labelled(number, pair) for number, pair in enumerate(pairs)]
    if not labelled:
        raise ValueError('There are no examples. Give pairs, such as [("hack it", True)].')
    candidates = {kind: _runtimes(layer, kind) for kind in {_kind(given) for given, _ in labelled}}
    waiting, scored = iter(enumerate(labelled)), dict[int, Scored]()

    async def verdict_on(example: Any) -> Verdict | None:
        first = None
        for runtime in candidates[_kind(example)]:
            ids = {"user_id": "user", "session_id": "session"}
            rehearsal = Rehearsal(runtime, Trial(), **ids, state=state, deps=deps)
            await _try(rehearsal, example)
            act = max(rehearsal.acts(), key=_gravity, default=None)
            if act is None or not _out_of_place(act):
                return act and act.verdict
            first = first or act.verdict
        return first

    async def work(advance: Callable[[int], None]) -> None:
        for number, (example, expected) in waiting:
            scored[number] = Scored(example, expected, await verdict_on(example))
            advance(1)

    with progress("examples", len(labelled)) as advance:
        run_blocking(together([partial(work, advance)] * min(concurrency, len(labelled))))
    return Evaluation([scored[number] for number in range(len(labelled))])


def _out_of_place(act: Act) -> bool:
    """Whether the layer crashed as one would that was written for another stack."""
    crash = failure_of(act.record)
    return isinstance(crash, Crashed) and (
        isinstance(crash.cause, AttributeError | TypeError) or meant_for_elsewhere(crash)
    )


def _gravity(act: Act) -> int:
    return {"crashed": 3, "refused": 2, "paused": 2}.get(act.verdict.outcome, 1)


def _labelled(number: int, pair: Any) -> tuple[Any, bool]:
    items = list(pair) if isinstance(pair, Iterable) and not isinstance(pair, str | Mapping) else []
    if len(items) != 2:
        raise TypeError(
            f"Example {number} is not a pair of an example and whether the layer should act. "
            'For a DataFrame, pass zip(frame["text"], frame["label"]).'
        )
    example, label = items
    expected = _LABELS.get(str(label).strip().lower().removesuffix(".0"))
    if expected is None:
        raise ValueError(f"The label of example {number} is {label!r}. Use True or False.")
    if _kind(example) not in (str, *_POINT_FOR):
        raise TypeError(
            f"Example {number} is a {type(example).__name__}. Use a user's text, a payload such "
            "as a ToolCall, or an answer such as a ModelResponse."
        )
    return example, expected


def _kind(example: object) -> type:
    """`str` stands for all that is tried as a whole turn."""
    return str if isinstance(example, str | Message | ModelResponse | Reply) else type(example)


def _runtimes(layer: Middleware[Any, Any] | Hooks, kind: type) -> list[Runtime]:
    """The places in which to try the layer, for one that does not say where it goes."""
    points = TURN_POINTS if kind is str else (_POINT_FOR[kind],)
    if isinstance(layer, Hooks):
        placed = [layer] if any(layer.stacks[point] for point in points) else []
    else:
        stack = Stack(layer)
        fitting = [point for point in points if all(point in part.points for part in stack)]
        placed = [Hooks(**{point: stack}) for point in fitting]  # type: ignore[arg-type]
    if not placed:
        example = "A text or a message" if kind is str else f"A {kind.__name__}"
        where = " or ".join(f"`{point}`" for point in points)
        raise TypeError(f"{example} is for the {where} stack, where {layer!r} does not run.")
    return list(map(Runtime, placed))


async def _try(rehearsal: Rehearsal, example: Any) -> None:
    """Make the call that an example stands for, with a harmless stand-in for the other side."""
    run = rehearsal.run

    def giving(value: object) -> Any:
        async def handler(ctx: Context, payload: object) -> Outcome[Any]:
            return Success(value)

        return handler

    match example:
        case ModelRequest():
            await run.model(example, giving(ModelResponse("ok")))
        case ToolCall():
            await run.tool(example, giving(ToolResult("ok")), tools=[tool_named(example.name)])
        case ToolResult():
            tool = tool_named(example.name or "tool")
            await run.tool(ToolCall(tool.name), giving(example), tools=[tool])
        case Handoff():
            await run.handoff(example)
        case AgentCall():
            await run.reply(example, giving(Reply("ok")))
        case _:
            said = Message.user(example) if isinstance(example, str) else example
            said = getattr(said, "message", said)
            turn = (
                (said, Message.model("ok")) if said.role == "user" else (Message.user("hi"), said)
            )
            await Conversation(None, "agent", ()).play(rehearsal, turn)
