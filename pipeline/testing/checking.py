"""Searches for the smallest case in which a layer breaks a law."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from random import Random
from types import CodeType, FunctionType
from typing import Any

import attrs
from returns.result import Failure, Success

from pipeline.agents.agent import Agent
from pipeline.core.background import run_blocking
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Middleware, leaves
from pipeline.core.stack import Stack
from pipeline.testing.cases import INNER, SEARCH, Case, cases, for_tools
from pipeline.testing.laws import LAWS, Activity, Fault, Subject
from pipeline.testing.probing import point_of
from pipeline.values.extras import require
from pipeline.values.failures import Crashed
from pipeline.values.frozen import EMPTY
from pipeline.values.messages import Message
from pipeline.values.payloads import POINT_OF, RESULT_TYPES, Tool
from pipeline.values.verdicts import POINTS, Point

PATIENCE = 10  # Seconds, for one law in one case.
_EXERCISED = "exercised"


class BrokenLaw(AssertionError):
    """A layer broke the `law` of that name, on the hook `point`. The message shows how."""

    law: str
    point: Point


def check_laws(
    layer: Middleware[Any, Any] | Hooks,
    *payloads: Any,
    points: Iterable[Point] | Point = (),
    texts: Iterable[str] = (),
    state: Mapping[str, Any] = EMPTY,
    deps: Any = None,
    skip: Iterable[str] = (),
    examples: int = 30,
    seed: int = 0,
) -> None:
    """Raise `BrokenLaw`, with the smallest case found, unless `layer` keeps every law.

    The laws are type, empty, failures, pause, cancellation, signatures, chunks and users. A check
    that left the layer unexercised fails too, under the name "exercised".

    Args:
        layer: A layer, a `Stack` or `Hooks`.
        payloads: Payloads to use in place of generated ones. They name their hook points too.
        points: Where to check. By default, where the layer says that it fits. If it does not say,
            model, tool, run, agent and handoff are tried. Once it has passed on one, a crash on
            another is taken to mean that it does not belong there.
        texts: Words that make the layer act. By default, the string literals in its code.
        state: What `ctx.state` starts with.
        deps: `ctx.deps`.
        skip: Laws that the layer breaks on purpose.
        examples: How many cases to try on each hook point.
        seed: The same seed gives the same cases.
    """
    __tracebackhide__ = True
    require("hypothesis", "test")
    skipped = _chosen("skip", skip, [*LAWS, _EXERCISED])
    named = _chosen("points", points, POINTS)
    if any(isinstance(payload, str) for payload in payloads):
        raise TypeError("A payload is no str. Name hook points with points=[...].")
    if type(examples) is not int or examples < 1:
        raise ValueError(f"`examples` must be a whole number, 1 or more, not {examples!r}.")
    stacks, guessing = _stacks(layer, [*named, *map(point_of, payloads)])
    laws = [law for law in LAWS if law not in skipped]
    words = [texts] if isinstance(texts, str) else list(texts)

    misfits: list[BrokenLaw] = []
    passed: dict[Point, Subject] = {}
    activity = Activity()
    for point, stack in stacks.items():
        subject = Subject(activity.watched(stack), state, deps)
        parts = list(leaves(stack))
        literals = dict.fromkeys(text for part in parts for text in _literals(part.source))
        given = [payload for payload in payloads if point_of(payload) == point]
        tools = [] if given else [name for part in parts for name in part.tools]
        strategy = cases(point, given, words or list(literals)).map(partial(for_tools, tools=tools))
        if found := _smallest(subject, laws, strategy, examples, seed, guessing and bool(passed)):
            broken, crash = _explained(stack, point, *found, guessing), found[1].facts.get("crash")
            if not (guessing and isinstance(crash, Crashed) and meant_for_elsewhere(crash)):
                if crash and tools:
                    broken.add_note("If it needs certain arguments, pass a ToolCall that has them.")
                raise broken
            misfits.append(broken)
        else:
            passed[point] = subject
    if not passed:
        raise misfits[0]
    if _EXERCISED in skipped:
        return
    for point, subject in list(passed.items())[: 1 if guessing else None]:
        if not subject.reached:
            problem = f"{_names(subject.stack)} never called `next` on `{point}`"
            raise _unexercised(point, problem, "that it lets through")
        for idle in activity.idle(stacks[point]):
            problem = f"{idle.name} never acted on `{point}`"
            raise _unexercised(point, problem, "that make it act")


def _unexercised(point: Point, problem: str, which: str) -> BrokenLaw:
    advice = f"Add payloads, texts, state or deps {which}, or pass skip=[{_EXERCISED!r}]."
    broken = BrokenLaw(f"{problem}, so the check proves little. {advice}")
    broken.law, broken.point = _EXERCISED, point
    return broken


def _chosen(option: str, given: Iterable[Any], known: Iterable[str]) -> list[Any]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"`{option}` has {unknown}. Choose from {', '.join(known)}.")
    return names


def _stacks(
    layer: Middleware[Any, Any] | Hooks, named: Sequence[Point]
) -> tuple[dict[Point, Stack[Any, Any]], bool]:
    """What to check on each point, and whether the points are only candidates."""
    if isinstance(layer, Hooks):
        fitting, guessing = {point: it for point, it in layer.stacks.items() if it}, False
    else:
        stack = Stack(layer)
        fitting = {p: stack for p in POINT_OF.values() if all(p in it.points for it in stack)}
        if not named and len(fitting) == len(POINTS) and any(part.tools for part in stack):
            fitting = {"tool": stack}
        guessing = not named and len(fitting) == len(POINTS)
    if not fitting or not set(named) <= set(fitting):
        wanted = " and ".join(f"`{point}`" for point in named if point not in fitting)
        raise ValueError(f"{layer!r} has nothing to check on {wanted or 'any hook point'}.")
    return {point: fitting[point] for point in named or fitting}, guessing


def _literals(code: object, depth: int = 4) -> Iterator[str]:
    """The short strings written in a function and in those it closes over, as `after`'s does.

    Values are left alone, as they may be keys.
    """
    if isinstance(code, CodeType):
        for constant in code.co_consts:
            for it in constant if isinstance(constant, tuple) else [constant]:
                yield from [it] if isinstance(it, str) and 0 < len(it) < 40 else _literals(it)
    elif isinstance(code, FunctionType) and depth:
        if not code.__module__.startswith("pipeline."):
            yield from _literals(code.__code__)
        for cell in code.__closure__ or ():
            with suppress(ValueError):  # The variable is not set yet.
                yield from _literals(cell.cell_contents, depth - 1)


def _smallest(
    subject: Subject, laws: Sequence[str], strategy: Any, examples: int, seed: int, may_crash: bool
) -> tuple[str, Fault] | None:
    import hypothesis

    # A layer may remember its calls, so each case gets one verdict, or shrinking would be flaky.
    verdicts: dict[str, tuple[str, Fault] | None] = {}
    hung: list[tuple[str, Fault]] = []

    async def judge(alike: list[Case]) -> tuple[str, Fault] | None:
        verdict = None
        # `users` needs an empty cache, and `type` explains the most.
        for law, case in product(reversed(laws), alike):
            try:
                async with asyncio.timeout(PATIENCE):
                    await LAWS[law].check(subject, case)
            except Fault as fault:
                if not (may_crash and "crash" in fault.facts):
                    verdict = law, fault
            except TimeoutError:
                problem = f"It hung for {PATIENCE} s. Did an earlier call leave a lock held?"
                hung.append((law, Fault(problem, payload=case.payload)))
                return hung[0]
        return verdict

    def breaks(case: list[Case]) -> bool:
        if (key := repr(case)) not in verdicts:
            verdicts[key] = hung[0] if hung else run_blocking(judge(case))
        return verdicts[key] is not None

    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        case = hypothesis.find(strategy, breaks, settings=settings, random=Random(seed))
    except hypothesis.errors.NoSuchExample:
        return None
    return verdicts[repr(case)]


def meant_for_elsewhere(crash: Crashed) -> bool:
    """Whether the layer read a field, or returned a value, that belongs to another hook point."""
    kinds = {*RESULT_TYPES, *RESULT_TYPES.values()}
    if isinstance(error := crash.cause, AttributeError):
        if error.obj is None:  # As `ctx.tool` is, outside a tool call.
            return hasattr(SEARCH, error.name or "")
        return type(error.obj) in kinds and any(hasattr(it, error.name or "") for it in kinds)
    return any(f"returned Success({it.__name__})" in crash.message for it in RESULT_TYPES.values())


def _names(stack: Stack[Any, Any]) -> str:
    """What to call the layers under test."""
    return ", ".join(layer.name for layer in stack)


def _explained(
    stack: Stack[Any, Any], point: Point, law: str, fault: Fault, guessing: bool
) -> BrokenLaw:
    """The error to raise. Its cause is what the layer raised, so that the line shows."""
    lines = [
        f"{_names(stack)} breaks the law {law!r} on the `{point}` stack: "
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
