"""hookstack: ASGI for agents. Every hook point is a stack of `(ctx, payload, next)` layers."""

from pipeline.agents.agent import Agent, Loop, Parallel, Sequential
from pipeline.agents.runner import Runner
from pipeline.agents.session import Session
from pipeline.core.blocking import BlockingContext, as_async, resolved
from pipeline.core.context import Context
from pipeline.core.hooks import Hooks
from pipeline.core.layer import Handler, Layer, Middleware, Outcome, describe, matches, streaming
from pipeline.core.lifts import after, before, fail_open, guard, observe, when, wrapper
from pipeline.core.stack import Stack
from pipeline.core.verdicts import verdict_of
from pipeline.runtime.models import Model, metered
from pipeline.runtime.prices import cost
from pipeline.runtime.services import CredentialStore
from pipeline.runtime.tools import tool
from pipeline.runtime.trials import Trial
from pipeline.values.clock import now
from pipeline.values.display import Drawn, Table
from pipeline.values.effects import Add, Append, Delete, Effect, Set
from pipeline.values.events import Done, Event, ToolFinished, ToolStarted
from pipeline.values.extras import require
from pipeline.values.failures import (
    Blocked,
    Cancelled,
    Conflict,
    Crashed,
    Denied,
    HookError,
    HookWarning,
    InvalidInput,
    LimitExceeded,
    ModelError,
    StoreError,
    ToolError,
)
from pipeline.values.fences import unfenced
from pipeline.values.folds import incremental
from pipeline.values.frozen import freeze, thaw
from pipeline.values.messages import (
    Media,
    Message,
    Opaque,
    Part,
    Text,
    TextChunk,
    Thought,
    ToolCall,
    ToolResult,
)
from pipeline.values.pauses import Approve, Edit, Paused, Pending, Provide, Reject
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply, Tool
from pipeline.values.storage import Artifact, Memory
from pipeline.values.trace import Trace
from pipeline.values.usage import ModelName, Usage
from pipeline.values.verdicts import Verdict

__all__ = [
    "Add",
    "Agent",
    "AgentCall",
    "Append",
    "Approve",
    "Artifact",
    "Blocked",
    "BlockingContext",
    "Cancelled",
    "Conflict",
    "Context",
    "Crashed",
    "CredentialStore",
    "Delete",
    "Denied",
    "Done",
    "Drawn",
    "Edit",
    "Effect",
    "Event",
    "Handler",
    "Handoff",
    "HookError",
    "HookWarning",
    "Hooks",
    "InvalidInput",
    "Layer",
    "LimitExceeded",
    "Loop",
    "Media",
    "Memory",
    "Message",
    "Middleware",
    "Model",
    "ModelError",
    "ModelName",
    "ModelRequest",
    "ModelResponse",
    "Opaque",
    "Outcome",
    "Parallel",
    "Part",
    "Paused",
    "Pending",
    "Provide",
    "Reject",
    "Reply",
    "Runner",
    "Sequential",
    "Session",
    "Set",
    "Stack",
    "StoreError",
    "Table",
    "Text",
    "TextChunk",
    "Thought",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolFinished",
    "ToolResult",
    "ToolStarted",
    "Trace",
    "Trial",
    "Usage",
    "Verdict",
    "after",
    "as_async",
    "before",
    "cost",
    "describe",
    "fail_open",
    "freeze",
    "guard",
    "incremental",
    "matches",
    "metered",
    "now",
    "observe",
    "require",
    "resolved",
    "streaming",
    "thaw",
    "tool",
    "unfenced",
    "verdict_of",
    "when",
    "wrapper",
]
