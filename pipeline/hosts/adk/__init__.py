"""Our stacks inside Google's Agent Development Kit."""

import warnings
from collections.abc import Iterator
from copy import copy
from functools import cache, partial
from operator import is_
from typing import Any, TypeVar

from pydantic import PrivateAttr

from pipeline.core.hooks import NO_HOOKS, Hooks
from pipeline.hosts.shared import check, needing
from pipeline.values.failures import HookWarning

with needing("adk"):
    from google.adk import agents
    from google.adk.agents import BaseAgent, LlmAgent
    from google.adk.tools.agent_tool import AgentTool
    from google.adk.workflow import BaseNode

from pipeline.hosts.adk.model import HookedLlm, remember
from pipeline.hosts.adk.tools import run_tool

__all__ = ["wrap"]

A = TypeVar("A", bound=BaseAgent)
_KNOWN = {BaseAgent, LlmAgent, agents.SequentialAgent, agents.ParallelAgent, agents.LoopAgent}


def wrap(agent: A, hooks: Hooks) -> A:
    """A copy of `agent`, for ADK's own runner, whose model and tool calls run through `hooks`.

    So do those of its sub-agents, and of the agents that it uses as tools. An agent that was
    wrapped before keeps its layers, inside these. `ctx.state` is ADK's session state.
    """
    check(hooks, "ADK", "it stores each of an agent's events before a layer could see the reply")
    if not isinstance(agent, BaseAgent):
        raise TypeError(
            f"Expected an ADK agent, not a {type(agent).__name__}. For an App or a Workflow, wrap "
            "the agents that go into it."
        )
    return _covered(agent, hooks, {})  # type: ignore[no-any-return]


def _covered(value: Any, hooks: Hooks, copies: dict[int, Any]) -> Any:
    """`value`, with a hooked copy in place of each agent in it."""
    if isinstance(value, BaseAgent):
        pairs = [] if id(value) in copies else list(_paired(value, value.clone()))
        for original, clone in pairs:
            copies[id(original)] = copies[id(clone)] = clone
        for _, clone in pairs:
            _hook(clone, hooks, copies)
        return copies[id(value)]
    if isinstance(value, AgentTool):
        if (agent := _covered(value.agent, hooks, copies)) is not value.agent:
            value = copy(value)
            value.agent = agent
    elif type(value) in (list, tuple):
        items = [_covered(item, hooks, copies) for item in value]
        return value if all(map(is_, items, value)) else type(value)(items)
    elif type(value) is dict and any(isinstance(item, BaseAgent) for item in value.values()):
        return {key: _covered(item, hooks, copies) for key, item in value.items()}
    elif isinstance(node := getattr(value, "node", value), BaseNode) and _hides_agents(node):
        raise ValueError(
            f"The agents in the workflow {node.name!r} cannot be reached, so their calls would "
            "skip the hooks. Wrap each before it goes into the workflow."
        )
    return value


def _paired(original: BaseAgent, clone: BaseAgent) -> Iterator[tuple[BaseAgent, BaseAgent]]:
    yield original, clone
    for pair in zip(original.sub_agents, clone.sub_agents, strict=True):
        yield from _paired(*pair)


def _hides_agents(node: BaseNode) -> bool:
    inside = getattr(getattr(node, "graph", None), "nodes", ())
    return any(
        not isinstance(it, _Hooked) if isinstance(it, LlmAgent) else _hides_agents(it)
        for it in inside
    )


def _hook(agent: BaseAgent, hooks: Hooks, copies: dict[int, Any]) -> None:
    """Change a fresh copy in place."""
    _check(agent, hooks)
    # An agent of a class of your own often holds its children in attributes as well.
    for held in vars(agent), agent.__pydantic_private__ or {}:
        for name in held.keys() - {"parent_agent", "sub_agents"}:
            held[name] = _covered(held[name], hooks, copies)
    if isinstance(agent, LlmAgent):
        if not isinstance(agent, _Hooked):
            object.__setattr__(agent, "__class__", _hooked_class(type(agent)))
        agent._hooks = hooks + getattr(agent, "_hooks", NO_HOOKS)  # type: ignore[attr-defined]


def _check(agent: BaseAgent, hooks: Hooks) -> None:
    for kind in type(agent).__mro__:
        from_adk = issubclass(kind, BaseAgent) and kind.__module__.startswith("google.adk.")
        if from_adk and kind not in _KNOWN:
            raise ValueError(
                f"{agent.name!r} is a {kind.__name__}, whose model and tools run outside ADK, so "
                "they would skip the hooks. Wrap the other agents one by one."
            )
    if hooks.tool and agent.parent_agent and getattr(agent, "mode", None) == "task":
        raise ValueError(
            f"ADK starts the task agent {agent.name!r} even if a `tool` layer denies the call. "
            "Use mode='single_turn', or an AgentTool."
        )
    if hooks.tool and getattr(agent, "code_executor", None):
        message = (
            f"The code that {agent.name!r} executes is no tool call, so `tool` layers miss it."
        )
        warnings.warn(message, HookWarning, stacklevel=2)


class _Hooked:
    """Overrides for an `LlmAgent`. Its `model` and `tools` stay, as ADK looks at their types."""

    _hooks: Hooks

    async def canonical_model_async(self, ctx: Any) -> HookedLlm:
        real = await super().canonical_model_async(ctx)  # type: ignore[misc]
        return HookedLlm(model=real.model, real=real, hooks=self._hooks)

    async def canonical_live_model_async(self, ctx: Any) -> Any:
        raise NotImplementedError("A live session would skip the hooks. Use `run_async`.")

    @property
    def canonical_before_model_callbacks(self) -> list[Any]:
        return [*super().canonical_before_model_callbacks, remember]  # type: ignore[misc]

    @property
    def canonical_before_tool_callbacks(self) -> list[Any]:
        """The last runs the tool itself. Every call passes here, wherever its tool came from."""
        return [*super().canonical_before_tool_callbacks, self._run_tool]  # type: ignore[misc]

    async def _run_tool(self, tool: Any, args: dict[str, Any], tool_context: Any) -> Any:
        cover = partial(_late, self, self._hooks)
        return await run_tool(self, self._hooks, cover, tool, args, tool_context)


def _late(agent: Any, hooks: Hooks, tool: Any) -> Any:
    """A toolset may give an `AgentTool` that was not there to be wrapped."""
    unseen = isinstance(tool, AgentTool) and all(
        getattr(it, "agent", None) is not tool.agent for it in agent.tools
    )
    return _covered(tool, hooks, {}) if unseen else tool


@cache
def _hooked_class(kind: Any) -> Any:
    members = {"__module__": __name__, "_hooks": PrivateAttr()}
    return type(kind)(kind.__name__, (_Hooked, kind), members)
