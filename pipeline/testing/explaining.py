"""Says how a layer broke a law."""

from typing import Any

import attrs
from returns.result import Failure, Success

from pipeline.agents.agent import Agent
from pipeline.core.stack import Stack
from pipeline.testing.cases import INNER
from pipeline.testing.laws import LAWS, Fault
from pipeline.values.failures import Crashed
from pipeline.values.messages import Message
from pipeline.values.payloads import Tool
from pipeline.values.verdicts import Point


class BrokenLaw(AssertionError):
    """A layer broke the `law` of that name, on the hook `point`. The message shows how."""

    law: str
    point: Point


def names(stack: Stack[Any, Any]) -> str:
    """What to call the layers under test."""
    return ", ".join(layer.name for layer in stack)


def explained(
    stack: Stack[Any, Any], point: Point, law: str, fault: Fault, guessing: bool
) -> BrokenLaw:
    """The error to raise. Its cause is what the layer raised, so that the line shows."""
    lines = [
        f"{names(stack)} breaks the law {law!r} on the `{point}` stack: "
        f"a layer {LAWS[law].statement}.",
        fault.problem,
        *(f"  {name.replace('_', ' ')}: {_shown(it)}" for name, it in fault.facts.items() if it),
    ]
    if guessing and law == "type":
        lines.append("If it is meant for another stack, name that with points=[...].")
    broken = BrokenLaw("\n".join(lines))
    broken.law, broken.point = law, point
    broken.__cause__ = getattr(fault.facts.get("crash"), "cause", None)
    return broken


def _shown(value: object) -> str:
    """A value much as one would write it: with no field that is at its default."""
    match value:
        case Crashed(cause=cause) if value.layer != INNER:
            return repr(cause) if cause else value.message
        case Success() | Failure():
            inner = value.unwrap() if isinstance(value, Success) else value.failure()
            return f"{type(value).__name__}({_shown(inner)})"
        case Message():
            return f"Message.{value.role}({_shown(value.parts)[1:-1]})"
        case Tool() | Agent():
            return f"{type(value).__name__}({value.name!r})"
        case list() | tuple():
            return f"[{', '.join(map(_shown, value))}]"
    if not attrs.has(kind := type(value)):
        return repr(value)
    given = [(it, getattr(value, it.name)) for it in attrs.fields(kind) if it.repr]
    fields = (f"{it.name}={_shown(held)}" for it, held in given if held != it.default)
    return f"{kind.__name__}({', '.join(fields)})"
