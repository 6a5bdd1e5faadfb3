"""A pause inside an `AgentTool`, whose session ADK throws away.

That session's events are kept with the turn, and its open questions are asked as the tool's own.
When they are answered, the session is made again, and ADK resumes it as it would any other.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from typing import Any

from attrs import define
from google.adk import agents
from google.adk.agents import BaseAgent
from google.adk.agents.context import Context as AdkContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.apps import ResumabilityConfig
from google.adk.events import Event, EventActions
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService, Session
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from pipeline import Context
from pipeline.hosts.adk import confirmations
from pipeline.hosts.genai.model import redacted

RESUMABLE = ResumabilityConfig.model_construct(is_resumable=True)  # Calling it would warn.
WORKFLOWS = (agents.SequentialAgent, agents.ParallelAgent, agents.LoopAgent)
_RESUMING = {kind._run_async_impl for kind in (*WORKFLOWS, agents.LlmAgent)}


@define(eq=False)
class Nested:
    """One call of an `AgentTool`. It has a `session` once an agent in it has started."""

    tool: AgentTool
    caller: AdkContext
    outer: "Nested | None"
    session: Session | None = None
    paused: bool = False

    def can_resume(self, adk: AdkContext) -> bool:
        """Whether ADK could come back to this call without running any step before it again."""
        root = self.tool.agent
        agent = root.find_agent(adk.agent_name) if adk.session is self.session else None
        while agent and agent is not root:
            agent = agent.parent_agent
            if agent and type(agent)._run_async_impl not in _RESUMING:
                return False
        return agent is root and (not self.outer or self.outer.can_resume(self.caller))

    def saved(self, ctx: Context) -> list[str]:
        """The session's events, less the request, the state, and what the call's layers remove."""
        assert self.session is not None
        first, *rest = self.session.events
        events = [first.model_copy(update={"content": None}), *rest]
        waiting = confirmations.unfinished(events)
        kept = (_kept(event, ctx, waiting) for event in events)
        return [event.model_dump_json(exclude_none=True, fallback=str) for event in kept]

    def resuming(self, saved: list[str]) -> AgentTool:
        """The tool, going on from these events with the answers in its caller's session."""
        events = loaded(saved)
        questions = confirmations.open_questions(events)
        given = confirmations.answers(self.caller.session.events, questions)
        real = self.tool
        plugins = self.caller.get_invocation_context().plugin_manager.plugins
        tool = copy(real)
        tool.include_plugins = False
        tool.agent = _Resumer(
            name=real.agent.name,
            events=events,
            given=list(given.values()),
            plugins=plugins if real.include_plugins else [],
        )
        tool.agent.sub_agents = [real.agent]  # Where the tool finds its schemas and toolsets.
        return tool


def loaded(saved: list[str]) -> list[Event]:
    """The events that `Nested.saved` gave."""
    return [Event.model_validate_json(event) for event in saved]


def _kept(event: Event, ctx: Context, waiting: list[types.FunctionCall]) -> Event:
    actions = event.actions.model_copy(update={"state_delta": {}})
    if summary := actions.compaction:
        content = redacted(summary.compacted_content, ctx)
        actions.compaction = summary.model_copy(update={"compacted_content": content})
    kept = event.model_copy(update={"actions": actions})
    if event.content and (content := redacted(event.content, ctx, waiting)) is not event.content:
        kept.content = content
        kept.output = kept.grounding_metadata = kept.logprobs_result = kept.custom_metadata = None
    return kept


class _Resumer(BaseAgent):
    """Stands in for a tool's agent. It gives the events so far, and then those of the rest."""

    events: list[Any]
    given: list[Any]
    plugins: list[Any]

    def _starter(self) -> BaseAgent:
        """After a transfer to a workflow, ADK would resume one step of it and skip the rest."""
        root = starter = self.sub_agents[0]
        agent = root.find_agent(self.events[-1].author)
        while agent and agent is not root and not isinstance(root, WORKFLOWS):
            starter, agent = agent if isinstance(agent, WORKFLOWS) else starter, agent.parent_agent
        for event in self.events if starter is not root else ():
            event.node_info.path = ""  # A workflow that runs alone knows its steps by name.
        return starter

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        sessions = InMemorySessionService()
        runner = Runner(
            app_name=ctx.app_name,
            agent=self._starter(),
            session_service=sessions,
            artifact_service=ctx.artifact_service,
            memory_service=ctx.memory_service,
            credential_service=ctx.credential_service,
        )
        runner.plugin_manager.plugins = list(self.plugins)
        runner.resumability_config = RESUMABLE
        runner.context_cache_config = ctx.context_cache_config
        runner.app.events_compaction_config = ctx.events_compaction_config
        state = ctx.session.state
        session = await sessions.create_session(
            app_name=ctx.app_name, user_id=ctx.user_id, state=state
        )
        self.events[0].content = ctx.user_content
        for event in self.events:
            await sessions.append_event(session, event)
            yield event.model_copy(update={"actions": EventActions()})
        message = confirmations.answering(self.given) if self.given else None
        yield Event(author="user", content=message)
        rest = runner.run_async(
            user_id=ctx.user_id,
            session_id=session.id,
            invocation_id=self.events[0].invocation_id,
            new_message=message,
            state_delta={key: state[key] for key in state if key.startswith("temp:")} or None,
            run_config=ctx.run_config,
        )
        async with aclosing(rest):
            async for event in rest:
                yield event.model_copy()
