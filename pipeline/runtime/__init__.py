"""What an agent loop is written on: ours, each host's adapter, `probe`, or your own.

A `Runtime` composes and checks hooks once. `begin` gives a `Run`, through which the loop makes each
call, and which says what became of it. See docs/runtime.md.
"""

from pipeline.core.background import run_blocking
from pipeline.core.blocking import as_async, is_async, on_greenlet, wait
from pipeline.core.channel import Send
from pipeline.core.layer import name_of
from pipeline.core.order import Problem, refuse
from pipeline.core.threads import on_thread
from pipeline.runtime.composition import Stacks, Step, Watcher
from pipeline.runtime.models import Route
from pipeline.runtime.outcomes import (
    Answered,
    Failed,
    Refused,
    Settled,
    Suspended,
    unanswered,
)
from pipeline.runtime.run import Run
from pipeline.runtime.runtime import AgentSpec, Runtime
from pipeline.runtime.services import NoServices, Services
from pipeline.runtime.spelling import Spelling
from pipeline.runtime.streams import Emit, events
from pipeline.runtime.tools import run_tool

__all__ = [
    "AgentSpec",
    "Answered",
    "Emit",
    "Failed",
    "NoServices",
    "Problem",
    "Refused",
    "Route",
    "Run",
    "Runtime",
    "Send",
    "Services",
    "Settled",
    "Spelling",
    "Stacks",
    "Step",
    "Suspended",
    "Watcher",
    "as_async",
    "events",
    "is_async",
    "name_of",
    "on_greenlet",
    "on_thread",
    "refuse",
    "run_blocking",
    "run_tool",
    "unanswered",
    "wait",
]
