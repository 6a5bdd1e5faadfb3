"""The SDK ends a model's span inside the stack, so it is held until the layers are done."""

from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from agents.tracing import get_trace_provider
from agents.tracing.provider import DefaultTraceProvider
from agents.tracing.spans import SpanImpl
from attrs import Factory, define

from pipeline.hosts.translation import Holding

_holder: ContextVar["Spans | None"] = ContextVar("hookstack_spans", default=None)


def can_hold() -> bool:
    """Whether spans are the SDK's own."""
    return type(get_trace_provider()).create_span is DefaultTraceProvider.create_span


@define(eq=False)
class Spans:
    """Those of one attempt. They lose its output and its error's text, unless that is `shown`."""

    answer: Any = None
    shows_output: bool = False
    shows_error: bool = False
    _ended: list[tuple[Any, Any]] = Factory(list)
    _is_released: bool = False

    def holding(self) -> Holding:
        """Take each span that starts in this block."""
        return Holding(_holder, self)

    def release(self) -> None:
        """Hand on those that have ended, and from now on each as it ends."""
        self._is_released = True
        while self._ended:
            processor, span = self._ended.pop(0)
            if not self.shows_output:
                _drop_output(span.span_data)
            if span.error and not self.shows_error:
                span.set_error({"message": span.error["message"], "data": None})
            processor.on_span_end(span)

    def take(self, span: Any) -> None:
        """Stand between a span and its processor."""
        processor = span._processor

        def end(span: Any) -> None:
            self._ended.append((processor, span))
            if self._is_released:
                self.release()

        span._processor = SimpleNamespace(on_span_start=processor.on_span_start, on_span_end=end)


def _drop_output(data: Any) -> None:
    for name in "output", "response", "data":
        if hasattr(data, name):
            setattr(data, name, {} if name == "data" else None)


def _start(span: Any, mark_as_current: bool = False) -> None:
    if holder := _holder.get():
        holder.take(span)
    _plain_start(span, mark_as_current)


_plain_start = SpanImpl.start
setattr(SpanImpl, "start", _start)  # noqa: B010
