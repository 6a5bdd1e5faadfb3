"""Our stacks inside other frameworks. Import the one that you use, such as `pipeline.hosts.adk`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from pipeline.runtime import Run, Watcher

if TYPE_CHECKING:
    from pipeline.values.trace import Trace

__all__ = ["Recording", "traced", "watcher_of"]


class Recording:
    """The calls that hosts made inside one `with traced()`."""

    def __init__(self) -> None:
        from pipeline.tracing.recorder import Recorder

        self.recorder = Recorder()
        self.runs: dict[Run, None] = {}

    @property
    def trace(self) -> "Trace":
        """The trace of those calls, as `reply.trace` is on our runner."""
        return self.recorder.trace(list(self.runs))


_recording: ContextVar[Recording | None] = ContextVar("hookstack_recording", default=None)


@contextmanager
def traced() -> Iterator[Recording]:
    """Record every layer call that a host makes for the code inside, and for no other caller.

    with traced() as recording:
        chat.send_message("hi")
    print(recording.trace)
    """
    token = _recording.set(recording := Recording())
    try:
        yield recording
    finally:
        _recording.reset(token)


def watcher_of(run: Run) -> Watcher | None:
    """For a host: who is to watch the call that this run is about to make."""
    if (recording := _recording.get()) is None:
        return None
    recording.runs[run] = None
    return recording.recorder
