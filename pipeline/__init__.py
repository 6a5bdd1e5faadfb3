"""hookstack: ASGI for agents. Every hook point is a stack of `(ctx, payload, next)` layers."""

from pipeline.agents.agent import Agent, Loop, Parallel, Sequential
from pipeline.agents.runner import Runner, Session
from pipeline.agents.tools import tool
from pipeline.blocking import BlockingContext, resolved
from pipeline.context import Context
from pipeline.events import Done, Event, TextChunk, ToolFinished, ToolStarted
from pipeline.failures import (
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
    Paused,
    StoreError,
    ToolError,
)
from pipeline.folds import incremental
from pipeline.frozen import freeze, thaw
from pipeline.hooks import Hooks
from pipeline.layer import Handler, Layer, Middleware, Outcome, describe, streaming
from pipeline.lifts import after, before, fail_open, guard, observe, when
from pipeline.messages import Media, Message, Opaque, Part, Text, Thought, ToolCall, ToolResult
from pipeline.model import Model, metered
from pipeline.pauses import Approve, Edit, Pending, Provide, Reject
from pipeline.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply, Tool
from pipeline.services import Artifact, CredentialStore, Memory
from pipeline.stack import Stack
from pipeline.state import Add, Append, Delete, Effect, Set
from pipeline.usage import Usage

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
    "Text",
    "TextChunk",
    "Thought",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolFinished",
    "ToolResult",
    "ToolStarted",
    "Usage",
    "after",
    "before",
    "describe",
    "fail_open",
    "freeze",
    "guard",
    "incremental",
    "metered",
    "observe",
    "resolved",
    "streaming",
    "thaw",
    "tool",
    "when",
]
