"""Puts the calls that an agent's other middlewares make inside the stacks, or refuses the agent."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import wraps
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, LLMToolSelectorMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from pydantic import BaseModel

from pipeline import Hooks, Tool
from pipeline.hosts.langchain.chat import SideCallBlocked, hooked_model
from pipeline.hosts.langchain.turn import CHANNEL, POINTS, Host
from pipeline.hosts.langchain.views import is_hooked, unhooked_from
from pipeline.hosts.translation import Declared
from pipeline.runtime import AgentSpec, Problem, Runtime, name_of, refuse
from pipeline.runtime.tools import provider_tool_names


def agent_being_made() -> Mapping[str, Any]:
    """The arguments of the `create_agent` call that is under way. It shows a middleware none."""
    frame, code = inspect.currentframe(), inspect.unwrap(create_agent).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return (
        {name: frame.f_locals[name] for name in ("model", "tools", "middleware")} if frame else {}
    )


def cover(host: Host, model: Any, tools: Sequence[Any], others: Sequence[Any]) -> None:
    """Raise `ValueError` for a policy that would not hold, and hook the `others`' own models."""
    hooks = host.hooks
    refuse([problem for other in others for problem in _out_of_reach(other)], hooks.waive)
    if hooks.tool and not any(map(_may_add_tools, others)):
        _check_names(
            hooks, [*list(tools), *(t for other in others for t in getattr(other, "tools", ()))]
        )
    for other in others if hooks.model else ():
        if isinstance(other, LLMToolSelectorMiddleware) and other.model is None:
            other.model = model
        if _hook_models(other, host):
            _skip_when_blocked(other)


def _overrides(middleware: Any, *hooks: str) -> Iterator[str]:
    for name in [prefix + hook for hook in hooks for prefix in ("", "a")]:
        if getattr(type(middleware), name) is not getattr(AgentMiddleware, name):
            yield name


def _may_add_tools(middleware: Any) -> bool:
    return any(_overrides(middleware, "wrap_model_call", "wrap_tool_call"))


def _check_names(hooks: Hooks, tools: Sequence[Any]) -> None:
    """Raise `ValueError` if a layer names a tool that is none of these, and so guards nothing."""
    own = [getattr(one, "name", None) or name_of(one) for one in tools if not isinstance(one, dict)]
    specs = [tool for tool in tools if isinstance(tool, dict)]
    spec = AgentSpec(
        tools=[Tool(name, "", {}, Declared()) for name in own],
        provider_tools=[name for spec in specs for name in provider_tool_names(spec)],
    )
    Runtime(hooks, agents={"agent": spec}, host="LangChain", points=POINTS)


# Models on the side, such as a summariser's


def _hook_models(middleware: Any, host: Host) -> bool:
    """Change its attributes in place, and say whether any holds a model."""
    found = False
    for name, value in list(getattr(middleware, "__dict__", {}).items()):
        if isinstance(value, AgentMiddleware):
            found |= value is not middleware and _hook_models(value, host)
        elif isinstance(value, Runnable) and (made := _with_hooks(value, host)) is not None:
            vars(middleware)[name], found = made, True
    return found


def _with_hooks(value: Any, host: Host) -> Any:
    """A copy of a model, or of a chain round one, that asks the stack. `None` if it has none."""
    if isinstance(value, BaseChatModel):
        return hooked_model(unhooked_from(value, host), None)
    if isinstance(value, list):
        made = [_with_hooks(item, host) if isinstance(item, Runnable) else None for item in value]
        return [new or old for new, old in zip(made, value, strict=True)] if any(made) else None
    if isinstance(value, Runnable) and isinstance(value, BaseModel):
        fields = {name: _with_hooks(field, host) for name, field in value}
        changes = {name: field for name, field in fields.items() if field is not None}
        return value.model_copy(update=changes) if changes else None
    return None


def _skip_when_blocked(middleware: Any) -> None:
    """If its own call is blocked, the agent goes on without it, to be judged by itself."""
    for name in _overrides(middleware, "before_model", "wrap_model_call"):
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


def _is(middleware: Any, name: str) -> bool:
    kinds = type(middleware).__mro__
    return any(k.__name__ == name and k.__module__.startswith("deepagents.") for k in kinds)


def move_past_prompts(middlewares: Any, ours: Any) -> Any:
    """Put ours after deepagents' memory and skills, or no layer would see what they add to the
    prompt. Give the middleware that has taken its place, if it moved."""
    adding = ("MemoryMiddleware", "SkillsMiddleware")
    places = [at for at, other in enumerate(middlewares) if any(_is(other, n) for n in adding)]
    if not isinstance(middlewares, list) or ours not in middlewares[: max(places, default=0)]:
        return None
    middlewares.insert(places[-1], middlewares.pop(at := middlewares.index(ours)))
    return middlewares[at]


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
    for spec in middleware._subagents if _is(middleware, "SubAgentMiddleware") else ():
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
        if _is(other, "SubAgentMiddleware"):
            remade = copy(other)
            remade._subagents = [
                spec
                | (
                    {}
                    if "runnable" in spec
                    else {"middleware": with_ours(spec.get("middleware", ()))}
                )
                for spec in other._subagents
            ]
            remade.private_state_keys = other.private_state_keys  # This builds its tools again.
            yield from zip(other.tools, remade.tools, strict=True)
