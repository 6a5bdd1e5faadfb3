"""The events of lifecycle hooks. Subclass these, or give any object some of their methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline import Blocked, Denied, Message
from pipeline.values.storage import SessionKey


class RunHooks:
    """Watches every agent of a run. Methods may be sync or async, and one that raises ends the run.

    `context` is the `ctx` of a layer, with `deps` also named `context`. Each start has one end,
    which is given the `HookError` in place of a value if the step failed, paused or was cancelled.
    """

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        """An agent or a workflow starts."""

    async def on_agent_end(self, context: Any, agent: Any, result: Any) -> None:
        """It has ended with this `Reply`."""

    async def on_llm_start(self, context: Any, agent: Any, messages: Sequence[Message]) -> None:
        """A model is about to be asked."""

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        """It gave this `ModelResponse`."""

    async def on_tool_start(
        self, context: Any, agent: Any, tool_name: str, tool_input: Mapping[str, Any]
    ) -> None:
        """A tool is about to be called."""

    async def on_tool_end(self, context: Any, agent: Any, tool_name: str, tool_output: Any) -> None:
        """It gave this value."""

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        """A handoff was allowed."""

    async def on_guardrail(self, context: Any, agent: Any, verdict: Blocked | Denied) -> None:
        """A layer inside these hooks blocked the turn, or denied a call or a handoff."""

    async def on_session_load(
        self, context: Any, session: SessionKey, events: Sequence[Message]
    ) -> None:
        """A turn begins on a session with these messages."""

    async def on_session_save(
        self, context: Any, session: SessionKey, events: Sequence[Message]
    ) -> None:
        """The turn is over, and these messages were added to the session."""


class AgentHooks:
    """Watches one agent. `RunHooks` says what the methods are given."""

    async def on_start(self, context: Any, agent: Any) -> None:
        """The agent starts."""

    async def on_end(self, context: Any, agent: Any, output: Any) -> None:
        """It has ended with this text."""

    async def on_llm_start(self, context: Any, agent: Any, messages: Sequence[Message]) -> None:
        """Its model is about to be asked."""

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        """The model gave this `ModelResponse`."""

    async def on_tool_start(
        self, context: Any, agent: Any, tool_name: str, tool_input: Mapping[str, Any]
    ) -> None:
        """One of its tools is about to be called."""

    async def on_tool_end(self, context: Any, agent: Any, tool_name: str, tool_output: Any) -> None:
        """The tool gave this value."""

    async def on_handoff(self, context: Any, agent: Any, source: Any) -> None:
        """`source` has handed the conversation to this agent."""
