"""Puts the calls that an agent's other middlewares make inside the stacks, or refuses the agent."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import wraps
from itertools import chain
from typing import Any

from langchain.agents.middleware import AgentMiddleware, LLMToolSelectorMiddleware
from langchain_core.decisions import BaseDecisionModel
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from pydantic import BaseModel

from pipeline import Hooks
from pipeline.core.layer import leaves
from pipeline.hosts.langchain.chat import SideCallBlocked, hooked_model
from pipeline.hosts.langchain.host import POINTS, Host, shared_by
from pipeline.hosts.langchain.turn import CHANNEL
from pipeline.hosts.langchain.views import is_hooked
from pipeline.runtime import AgentSpec, Problem, Runtime, name_of, refuse
from pipeline.runtime.tools import provider_tool_names


def cover(host: Host, tools: Sequence[Any], others: Sequence[Any]) -> None:
    """Raise `ValueError` for a policy that would not hold, and hook the `others`' own models."""
    hooks = host.hooks
    problems = [problem for other in others for problem in _out_of_reach(other)]
    refuse([*problems, *_unhooked_classifiers(hooks, others)], hooks.waive)
    if hooks.tool:
        _check_names(host, tools, others)
    for other in others if hooks.model else ():
        if _hook_models(other) or isinstance(other, LLMToolSelectorMiddleware):
            _skip_when_blocked(other)


def overrides(middleware: Any, *hooks: str) -> list[str]:
    """Those of these hooks, and of their async twins, that a middleware has."""
    kind, names = type(middleware), [prefix + hook for hook in hooks for prefix in ("", "a")]
    return [name for name in names if getattr(kind, name) is not getattr(AgentMiddleware, name)]


def _check_names(host: Host, tools: Sequence[Any], others: Sequence[Any]) -> None:
    """Raise `ValueError` if a layer names no tool of this agent, or of another with these hooks."""
    names: list[str] = []
    lists = [tools, *(getattr(other, "tools", ()) for other in others)]
    lists += [spec.get("tools", ()) for other in others for spec in _subagents(other)]
    for tool in chain(*lists):
        is_spec = isinstance(tool, dict)
        names += (
            provider_tool_names(tool) if is_spec else [getattr(tool, "name", "") or name_of(tool)]
        )
    names += [*shared_by(host.root).names]
    if not any(overrides(other, "wrap_model_call", "wrap_tool_call") for other in others):
        spec = AgentSpec(provider_tools=names)  # No middleware can add to them.
        Runtime(host.hooks, agents={"agent": spec}, host="LangChain", points=POINTS)
    shared_by(host.hooks).offer(names)


def _unhooked_classifiers(hooks: Hooks, others: Sequence[Any]) -> Iterator[Problem]:
    """A classifier is no chat model, so a layer that edits requests cannot edit what it is sent."""
    editors = [layer.name for layer in leaves(hooks.model) if _hides_input(layer)]
    for other in others if editors else ():
        holds_one = any(isinstance(value, BaseDecisionModel) for value in vars(other).values())
        if holds_one or _is(other, "OpenAIModerationMiddleware"):
            yield Problem(
                f"{other.name}-skips-hooks",
                f"{other.name} sends the conversation to a classifier, which would get what "
                f"{editors[0]} keeps from models. Remove it, or use `judge` or a chat model.",
            )


def _hides_input(layer: Any) -> bool:
    return "mask" in layer.roles or (layer.name == "redact" and "rewriter" in layer.roles)


# Models on the side, such as a summariser's


def _hook_models(middleware: Any) -> bool:
    """Change its attributes in place, and say whether any holds a model."""
    found = False
    for name, value in list(getattr(middleware, "__dict__", {}).items()):
        if isinstance(value, AgentMiddleware):
            found |= value is not middleware and _hook_models(value)
        elif (made := _with_hooks(value)) is not None:
            vars(middleware)[name], found = made, True
    return found


def _with_hooks(value: Any) -> Any:
    """A copy of a model, or of a chain round one, that asks the stack. `None` if it has none."""
    if isinstance(value, BaseChatModel):
        return hooked_model(value, None)
    if type(value) in (list, tuple):
        made = _changes(enumerate(value))
        return type(value)(made.get(at, old) for at, old in enumerate(value)) if made else None
    if type(value) is dict:
        made = _changes(value.items())
        return value | made if made else None
    if isinstance(value, Runnable) and isinstance(value, BaseModel):
        made = _changes(value)
        return value.model_copy(update=made) if made else None
    return None


def _changes(items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    made = {key: _with_hooks(item) for key, item in items if _may_hold_models(item)}
    return {key: item for key, item in made.items() if item is not None}


def _may_hold_models(value: Any) -> bool:
    """It looks into no collection in a collection, which may be large, or hold itself."""
    items = value.values() if type(value) is dict else value if type(value) is list else [value]
    return any(isinstance(item, Runnable) for item in items)


def _skip_when_blocked(middleware: Any) -> None:
    """If its own call is blocked, the agent goes on without it, to be judged by itself."""
    for name in overrides(middleware, "before_model", "wrap_model_call"):
        if name not in vars(middleware):
            setattr(middleware, name, _skipping(getattr(middleware, name), "wrap" in name))


def _skipping(hook: Callable[..., Any], is_wrapper: bool) -> Callable[..., Any]:
    @wraps(hook)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(*args, **kwargs)
        except SideCallBlocked:
            return args[1](args[0]) if is_wrapper else None

    @wraps(hook)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        try:
            return await hook(*args, **kwargs)
        except SideCallBlocked:
            return await args[1](args[0]) if is_wrapper else None

    return awaiting if inspect.iscoroutinefunction(hook) else blocking


# deepagents, which builds its sub-agents without the caller's middleware, and keeps them private


def is_deepagents(middleware: Any) -> bool:
    """Whether it is one of deepagents' own."""
    return type(middleware).__module__.startswith("deepagents.")


def _is(middleware: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(middleware).__mro__)


def _subagents(middleware: Any) -> Sequence[Any]:
    return middleware._subagents if _is(middleware, "SubAgentMiddleware") else ()


def _out_of_reach(middleware: Any) -> Iterator[Problem]:
    if _is(middleware, "AsyncSubAgentMiddleware"):
        yield Problem(
            "remote-subagents-skip-hooks",
            "Async sub-agents run on another server, so their calls would skip the hooks. Give "
            "the agents on that server `middleware(hooks)`, and then waive this.",
        )
    if _is(middleware, "RubricMiddleware") and not is_hooked(middleware._model, own=True):
        yield Problem(
            "grader-skips-hooks",
            "RubricMiddleware's grader is an agent of its own, so its calls would skip the hooks. "
            "Give it model=wrap_model(model, hooks), and tools=wrap_tools(tools, hooks).",
        )
    for spec in _subagents(middleware):
        if "runnable" in spec and CHANNEL not in getattr(spec["runnable"], "channels", ()):
            yield Problem(
                f"{spec['name']}-skips-hooks",
                f"The sub-agent {spec['name']!r} is compiled already, so its calls would skip the "
                "hooks. Give its `create_agent` the same `middleware(hooks)`. Or build it from "
                "`wrap_model` and `wrap_tools`, and then waive this.",
            )


def delegating_tools(
    others: Sequence[Any], with_ours: Callable[[Sequence[Any]], list[Any]]
) -> Iterator[tuple[Any, Any]]:
    """Each tool that starts sub-agents, and one like it whose sub-agents have our middleware."""
    for other in others:
        if specs := _subagents(other):
            remade = copy(other)
            remade._subagents = [
                spec
                if "runnable" in spec
                else spec | {"middleware": with_ours(spec.get("middleware", ()))}
                for spec in specs
            ]
            remade.private_state_keys = other.private_state_keys  # This builds its tools again.
            yield from zip(other.tools, remade.tools, strict=True)
