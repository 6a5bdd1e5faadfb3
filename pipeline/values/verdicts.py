"""What a layer did to one call, and where."""

from typing import Literal, TypeAlias, get_args

from attrs import frozen

Point: TypeAlias = Literal["run", "agent", "model", "tool", "handoff"]
POINTS: tuple[Point, ...] = get_args(Point)

Action: TypeAlias = Literal[
    "passed", "edited", "answered", "retried", "refused", "paused", "failed", "crashed", "cancelled"
]


@frozen
class Verdict:
    """`outcome` is a trace's word for what `layer` did. `reason` shows no hidden value."""

    layer: str
    point: Point
    outcome: Action
    reason: str = ""
