"""Callbacks written for other frameworks, as `Hooks` that mix with each other and with layers."""

from pipeline.callbacks.adk import adk_callbacks
from pipeline.callbacks.kader import (
    BaseCallback,
    CallbackContext,
    CallbackEvent,
    LLMCallback,
    LoggingLLMCallback,
    LoggingToolCallback,
    ToolCallback,
    kader_callbacks,
)
from pipeline.callbacks.lifecycle import agent_hooks, run_hooks
from pipeline.callbacks.lifecycle.bases import AgentHooks, RunHooks

__all__ = [
    "AgentHooks",
    "BaseCallback",
    "CallbackContext",
    "CallbackEvent",
    "LLMCallback",
    "LoggingLLMCallback",
    "LoggingToolCallback",
    "RunHooks",
    "ToolCallback",
    "adk_callbacks",
    "agent_hooks",
    "kader_callbacks",
    "run_hooks",
]
