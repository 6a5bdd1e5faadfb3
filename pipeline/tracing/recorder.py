"""Watches a run. An untraced one pays nothing for this."""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from attrs import evolve
from returns.result import Success

from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome
from pipeline.core.site import Site
from pipeline.runtime import Run, Step
from pipeline.tracing.records import Record
from pipeline.tracing.summary import summarize
from pipeline.tracing.trace import Trace
from pipeline.values.effects import PRIVATE, Effect
from pipeline.values.payloads import Reply

_current: ContextVar[tuple["Recorder", Record] | None] = ContextVar("hookstack_trace", default=None)


class Recorder:
    """The `watcher` of one run."""

    def __init__(self) -> None:
        self._top = Record("", "run", "", "", None)
        self._entered: set[Site] = set()

    def _parent(self) -> Record:
        current = _current.get()
        return current[1] if current and current[0] is self else self._top

    async def around(
        self, step: Step, ctx: Context, payload: Any, call: Handler[Any, Any]
    ) -> Outcome[Any]:
        """Make the call, and keep a record of it."""
        parent, site = self._parent(), ctx.site
        outermost = site not in self._entered
        self._entered.add(site)
        if parent is self._top and not outermost:  # A layer's own worker made the call.
            return await call(ctx, payload)
        subject = site.subject
        if site.point == "tool":  # A name that no tool has is the model's own text.
            subject = ctx.tool.name if ctx.tool else "unknown tool"
        record = Record(
            step.name or subject,
            site.point,
            subject,
            ctx.agent_name,
            payload,
            step.beneath,
            outermost,
        )
        parent.children.append(record)
        token = _current.set((self, record))
        try:
            record.result = await call(ctx, payload)
            return record.result
        finally:
            record.end = perf_counter()
            with suppress(ValueError):  # An abandoned coroutine is closed from another context.
                _current.reset(token)

    def wrote(self, effects: Sequence[Effect]) -> None:
        """Note the effects on the record of whoever applied them."""
        self._parent().effects += effects

    def trace(self, runs: Sequence[Run]) -> Trace:
        """All the calls so far under one root, for a host, which has no `run` stack to be that."""
        root = evolve(self._top, name="host", end=perf_counter(), result=Success(Reply()))
        state = [item for run in runs for item in run.state.items()]
        private = [value for key, value in state if key.startswith(PRIVATE)]
        return summarize(root, {secret for run in runs for secret in run.secrets}, private)

    def attached(self, result: Outcome[Reply], run: Run) -> Outcome[Reply]:
        """The result, with a `trace` on its reply or its failure."""
        if not self._top.children:
            return result
        root = self._top.children[0]
        root.effects += self._top.effects  # The runner writes `output_key` after the stack.
        private = [value for key, value in run.state.items() if key.startswith(PRIVATE)]
        trace = summarize(root, run.secrets, private)
        return result.map(lambda it: evolve(it, trace=trace)).alt(
            lambda it: it.replace(trace=trace)
        )
