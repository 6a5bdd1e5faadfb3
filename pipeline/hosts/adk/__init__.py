"""Our stacks inside Google's Agent Development Kit."""

from collections.abc import AsyncGenerator, Callable, Iterator
from copy import copy
from dataclasses import is_dataclass
from functools import cache, partial
from operator import is_
from types import SimpleNamespace
from typing import Any, TypeVar

from attrs import Factory, define
from pydantic import PrivateAttr

from pipeline import Hooks, Tool
from pipeline.core.layer import leaves
from pipeline.runtime import AgentSpec, Problem, Runtime, Spelling, name_of, refuse
from pipeline.stores import Store, open_store
from pipeline.values.extras import require

require("google.adk", "adk")

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.code_executors import BuiltInCodeExecutor
from google.adk.events import Event
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode

from pipeline.hosts.adk.model import (
    TRANSFER,
    HookedLlm,
    HookedSummarizer,
    remember,
    with_hooked_models,
)
from pipeline.hosts.adk.nested import RESUMABLE, WORKFLOWS
from pipeline.hosts.adk.tools import run_tool
from pipeline.hosts.adk.turn import Hooked, current, turn_of
from pipeline.hosts.translation import Declared

__all__ = ["wrap"]

A = TypeVar("A", bound=BaseAgent)
_KNOWN = {BaseAgent, LlmAgent, *WORKFLOWS}


def wrap(agent: A, hooks: Hooks, *, store: Store | str | None = None) -> A:
    """A copy of `agent`, for ADK's own runner, whose model and tool calls run through `hooks`.

    So do those of its sub-agents, and of the agents that it uses as tools. An agent that was
    wrapped before keeps its layers, inside these. `ctx.state` is ADK's session state.

    A `store`, or its URL, keeps `user:` and `app:` counts exact across processes.
    """
    if not isinstance(agent, BaseAgent):
        raise TypeError(
            f"Expected an ADK agent, not a {type(agent).__name__}. For an App or a Workflow, wrap "
            "the agents that go into it."
        )
    wrapped: A = _wrapped(agent, hooks, None if store is None else open_store(store), _spec)
    return wrapped


def _wrapped(
    value: Any, hooks: Hooks, store: Store | None, spec: Callable[[Any], AgentSpec]
) -> Any:
    found = _Copies()
    made = _covered(value, found)
    named: dict[str, Any] = {}
    for agent in found.asking:
        named[f"{agent.name}.{len(named)}" if agent.name in named else agent.name] = agent
    specs = {name: spec(agent) for name, agent in named.items()}
    runtime = Runtime(hooks, agents=specs, host="ADK", points=("model", "tool"))
    known = [name_of(tool) for agent in found.asking for tool in agent.tools]
    for name, agent in named.items():
        stacks = runtime.stacks[name]
        _check_reach(agent, stacks.hooks)
        own_store = store or (agent._hooked and agent._hooked.store)
        agent._hooked = Hooked(runtime, stacks, own_store, Spelling(stacks.hooks, known))
    return made


def _spec(agent: Any) -> AgentSpec:
    """A toolset, a callback or a tool of another kind may add tools at run time."""
    plain = [tool for tool in agent.tools if _is_plain(tool)]
    tools = [Tool(name_of(tool), "", {}, Declared()) for tool in plain]
    more = len(plain) < len(agent.tools) or agent.before_model_callback or agent.code_executor
    inner = agent._hooked and agent._hooked.hooks
    return AgentSpec(inner, tools, more_tools=bool(more))


def _is_plain(tool: Any) -> bool:
    if isinstance(tool, FunctionTool | AgentTool):
        return type(tool).process_llm_request is BaseTool.process_llm_request
    return callable(tool) and not isinstance(tool, BaseTool | BaseNode)


@define
class _Copies:
    """By id, the copy of each agent and of what holds one; and the copies that ask a model."""

    by_id: dict[int, Any] = Factory(dict)
    asking: list[Any] = Factory(list)
    originals: list[Any] = Factory(list)  # While they live, nothing else can get their ids.


def _covered(value: Any, copies: _Copies) -> Any:
    """`value`, with a copy in place of each agent in it."""
    if isinstance(value, BaseAgent):
        pairs = [] if id(value) in copies.by_id else list(_paired(value, value.clone()))
        for original, clone in pairs:
            copies.by_id[id(original)] = copies.by_id[id(clone)] = clone
        for _, clone in pairs:
            _hook(clone, copies)
        return copies.by_id[id(value)]
    if type(value) in (list, tuple):
        items = [_covered(item, copies) for item in value]
        return value if all(map(is_, items, value)) else type(value)(items)
    _check_workflow(value)
    is_record = isinstance(value, BaseTool | SimpleNamespace) or is_dataclass(type(value))
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {}) if is_record else {}
    if held and id(value) not in copies.by_id:
        copies.by_id[id(value)] = value  # It may hold itself.
        covered = {key: _covered(item, copies) for key, item in held.items()}
        if not all(map(is_, covered.values(), held.values())):
            copies.by_id[id(value)] = made = copy(value)
            (made if isinstance(value, dict) else vars(made)).update(covered)
        copies.originals.append(value)
    return copies.by_id[id(value)] if held else value


def _check_workflow(value: Any) -> None:
    node = getattr(value, "node", value) if isinstance(value, BaseTool) else value
    if isinstance(node, BaseNode) and _hides_agents(node):
        raise ValueError(
            f"The agents in the workflow {node.name!r} cannot be reached, so their calls would "
            "skip the hooks. Wrap each before it goes into the workflow."
        )


def _paired(original: BaseAgent, clone: BaseAgent) -> Iterator[tuple[BaseAgent, BaseAgent]]:
    yield original, clone
    for pair in zip(original.sub_agents, clone.sub_agents, strict=True):
        yield from _paired(*pair)


def _hides_agents(node: BaseNode) -> bool:
    inside = getattr(getattr(node, "graph", None), "nodes", ())
    return any(
        not isinstance(inner, _Overrides) if isinstance(inner, LlmAgent) else _hides_agents(inner)
        for inner in inside
    )


def _hook(agent: BaseAgent, copies: _Copies) -> None:
    """Change a fresh copy in place."""
    for kind in type(agent).__mro__:
        from_adk = issubclass(kind, BaseAgent) and kind.__module__.startswith("google.adk.")
        if from_adk and kind not in _KNOWN:
            raise ValueError(
                f"{agent.name!r} is a {kind.__name__}, whose model and tools run outside ADK, so "
                "they would skip the hooks. Wrap the other agents one by one."
            )
    if isinstance(agent, LlmAgent):
        copies.asking.append(agent)
        if not isinstance(agent, _Overrides):
            object.__setattr__(agent, "__class__", _hooked_class(_Overrides, type(agent)))
            agent._hooked = None  # type: ignore[attr-defined]
    elif isinstance(agent, WORKFLOWS) and not isinstance(agent, _Checkpointed):
        object.__setattr__(agent, "__class__", _hooked_class(_Checkpointed, type(agent)))
    # An agent of a class of your own often holds its children in attributes as well.
    for held in vars(agent), agent.__pydantic_private__ or {}:
        for name in [name for name in held if name not in ("parent_agent", "sub_agents")]:
            held[name] = _covered(held[name], copies)


def _check_reach(agent: LlmAgent, hooks: Hooks) -> None:
    """Refuse what ADK would run without asking the `tool` stack."""
    if not hooks.tool:
        return
    if agent.parent_agent and agent.mode == "task":
        raise ValueError(
            f"ADK starts the task agent {agent.name!r} even if a `tool` layer denies the call. "
            "Use mode='single_turn', or an AgentTool."
        )
    for layer in leaves(hooks.tool):
        if TRANSFER in layer.tools:
            message = (
                f"{layer.name} names {TRANSFER!r}, but a handoff does not pass the `tool` stack. "
                "Limit it with hide_tools, or make that agent an AgentTool."
            )
            refuse([Problem(f"{layer.name}-names-{TRANSFER}", message)], hooks.waive)
    if agent.code_executor and not isinstance(agent.code_executor, BuiltInCodeExecutor):
        message = (
            f"The code that the `code_executor` of {agent.name!r} runs is no tool call, so it "
            "would skip the `tool` layers. Run the code in a function tool instead."
        )
        refuse([Problem("code_executor-skips-tool-layers", message)], hooks.waive)


class _Overrides:
    """For an `LlmAgent`. Its `model` and `tools` stay, as ADK looks at their types."""

    _hooked: Hooked

    def run_async(self: Any, parent_context: InvocationContext) -> AsyncGenerator[Event, None]:
        _hook_compaction(self, parent_context)
        own, hooked = super().run_async(parent_context), _hooked(self)  # type: ignore[misc]
        return turn_of(parent_context, hooked).relay(own, parent_context, self, hooked)

    async def canonical_model_async(self, ctx: Any) -> HookedLlm:
        real = await super().canonical_model_async(ctx)  # type: ignore[misc]
        return HookedLlm(model=real.model, real=real, agent=self, hooked=_hooked(self))

    async def canonical_live_model_async(self, ctx: Any) -> Any:
        raise NotImplementedError("A live session would skip the hooks. Use `run_async`.")

    @property
    def canonical_before_model_callbacks(self) -> list[Any]:
        return [*super().canonical_before_model_callbacks, remember]  # type: ignore[misc]

    @property
    def canonical_before_tool_callbacks(self) -> list[Any]:
        """The last runs the tool itself. Every call passes here, wherever its tool came from."""
        last: Any = partial(run_tool, self, _hooked(self), partial(_reached, self))
        last.__signature__ = _UNREADABLE
        return [*super().canonical_before_tool_callbacks, last]  # type: ignore[misc]


def _hooked(agent: Any) -> Hooked:
    """Its `_hooked`, which pydantic is slow to find."""
    return agent.__pydantic_private__["_hooked"]  # type: ignore[no-any-return]


class _Checkpointed:
    """For a workflow. Inside an `AgentTool` it notes each step, so that it can be resumed."""

    def run_async(self, parent_context: InvocationContext) -> Any:
        if (call := current.get()) and call.nested:
            parent_context = parent_context.model_copy(update={"resumability_config": RESUMABLE})
        return super().run_async(parent_context)  # type: ignore[misc]


_UNREADABLE = object()  # ADK binds a callback's signature at each call, if it can read one.
remember.__signature__ = _UNREADABLE  # type: ignore[attr-defined]


def _reached(agent: Any, tool: Any) -> Any:
    """The tool with hooks on its own models, and on any agent that a toolset has only now given."""
    if type(tool) is FunctionTool:
        return tool
    if not isinstance(tool, AgentTool):
        _check_workflow(tool)
        return with_hooked_models(tool)
    if any(getattr(own, "agent", None) is tool.agent for own in agent.tools):
        return tool

    def spec(late: Any) -> AgentSpec:
        return AgentSpec(late._hooked and late._hooked.hooks, more_tools=True)

    return _wrapped(tool, agent._hooked.hooks, agent._hooked.store, spec)


def _hook_compaction(agent: LlmAgent, invocation: InvocationContext) -> None:
    """ADK keeps its summarizer on the app's config, and calls it with no context."""
    config = invocation.events_compaction_config
    if config and not isinstance(config.summarizer, HookedSummarizer):
        root = agent.root_agent
        model = (root if isinstance(root, LlmAgent) else agent).canonical_model
        config.summarizer = HookedSummarizer(config.summarizer or LlmEventSummarizer(llm=model))


@cache
def _hooked_class(overrides: type, kind: Any) -> Any:
    members = {"__module__": __name__, "_hooked": PrivateAttr()}
    return type(kind)(kind.__name__, (overrides, kind), members)
