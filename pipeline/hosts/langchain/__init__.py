"""Our stacks inside LangChain and LangGraph."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from attrs import evolve

from pipeline import Context, Hooks
from pipeline.runtime import Runtime, on_thread, run_blocking
from pipeline.stores import Store, open_store
from pipeline.values.extras import require

require("langchain", "langchain")

from langchain.agents.middleware import AgentMiddleware
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as create_tool
from langgraph.config import get_config

from pipeline.hosts.langchain.chat import hooked_model
from pipeline.hosts.langchain.model import call_model
from pipeline.hosts.langchain.reach import (
    agent_being_made,
    cover,
    delegating_tools,
    move_past_prompts,
)
from pipeline.hosts.langchain.tools import call_tool, hooked_tool
from pipeline.hosts.langchain.turn import POINTS, Host, begin, state_schema, turn_for
from pipeline.hosts.langchain.views import unhooked_from

__all__ = ["middleware", "wrap_model", "wrap_tools"]


def middleware(
    hooks: Hooks, *, app: str = "default", store: Store | str | None = None
) -> AgentMiddleware[Any, Any, Any]:
    """A middleware for `create_agent` that runs its model and tool calls through `hooks`.

    The run's `context`, or else its `configurable`, may give a `user_id`, and a `hook_state` to
    set in `ctx.state`. The `context` is also `ctx.deps`. `app` keeps one tenant's state and caches
    from another's. A `store`, or its URL, keeps artifacts, and `user:` and `app:` state in place of
    LangGraph's store.
    """
    return _Middleware(Host(_runtime(hooks), app, None if store is None else open_store(store)))


def wrap_model(
    model: BaseChatModel | str,
    hooks: Hooks,
    *,
    app: str = "default",
    store: Store | str | None = None,
) -> BaseChatModel:
    """The model, of the same class, with the `model` stack round every call that anyone makes.

    For graphs and chains that take no middleware. State is kept in `store`, or else in memory,
    which `wrap_tools` shares if it is given the same `hooks`.
    """
    model = init_chat_model(model) if isinstance(model, str) else model
    if not isinstance(model, BaseChatModel):
        raise TypeError(
            f"Expected a chat model, not a {type(model).__name__}. Wrap the model first, and then "
            "call `bind_tools`, `with_retry` and the like on what this gives."
        )
    host = _shared_host(hooks, app, store)
    return hooked_model(unhooked_from(model, host), host)


def wrap_tools(
    tools: Iterable[BaseTool | Callable[..., Any] | dict[str, Any]],
    hooks: Hooks,
    *,
    app: str = "default",
    store: Store | str | None = None,
) -> list[Any]:
    """The tools, each with the `tool` stack round every call of it. See `wrap_model`.

    A provider's own tool, which is a dict, stays as it is: `wrap_model` judges that.
    """
    if isinstance(tools, BaseTool | dict) or not isinstance(tools, Iterable):
        raise TypeError("Expected a list of tools, as in wrap_tools([refund], hooks).")
    host = _shared_host(hooks, app, store)
    made = [one if isinstance(one, BaseTool | dict) else create_tool(one) for one in tools]
    return [
        one if isinstance(one, dict) else hooked_tool(unhooked_from(one, host), host)
        for one in made
    ]


def _runtime(hooks: Hooks) -> Runtime:
    if not isinstance(hooks, Hooks):
        raise TypeError(f"Expected Hooks(model=[...], tool=[...]), not a {type(hooks).__name__}.")
    return Runtime(hooks, host="LangChain", points=POINTS)


_hosts = WeakValueDictionary[tuple[Any, ...], Host]()


def _shared_host(hooks: Hooks, app: str, store: Store | str | None) -> Host:
    """A model and tools that were wrapped apart are still in one turn, with one state."""
    key = id(hooks), app, store if isinstance(store, str) else id(store)
    return _hosts.get(key) or _hosts.setdefault(key, Host(_runtime(hooks), app, open_store(store)))


class _Middleware(AgentMiddleware[Any, Any, Any]):
    """The stacks always run on an event loop. Under `invoke`, the real call takes a thread."""

    name = "hookstack"

    def __init__(self, host: Host) -> None:
        self.host, self.state_schema = host, state_schema(host)
        # By the function of a tool that starts sub-agents, one whose sub-agents have the hooks.
        self._delegating = WeakKeyDictionary[Any, Any]()

    @property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        """None. `create_agent` reads this as it starts, which is when we can look at the rest."""
        agent, hooks = agent_being_made(), self.host.hooks
        if agent and hooks.model and (passed := move_past_prompts(agent["middleware"], self)):
            return getattr(passed, "tools", ())  # It is not asked now, and we are asked again.
        if agent and (hooks.model or hooks.tool):
            others = [other for other in agent["middleware"] if not isinstance(other, _Middleware)]
            cover(self.host, agent["model"], agent["tools"] or (), others)
            for tool, reached in delegating_tools(others, self._added_to):
                self._delegating[tool.func] = {"func": reached.func, "coroutine": reached.coroutine}
        return ()

    def _added_to(self, others: Sequence[Any]) -> list[Any]:
        """A sub-agent's middlewares, with these hooks outside any that it has of its own."""
        own = next((other for other in others if isinstance(other, _Middleware)), None)
        if own is None:
            return [*others, self]
        host, joined = self.host, self
        if own.host.hooks is not host.hooks:
            joined = _Middleware(evolve(host, runtime=_runtime(host.hooks + own.host.hooks)))
        return [joined if other is own else other for other in others]

    def _reaching(self, request: Any) -> Any:
        def reached(tool: Any) -> Any:
            func = getattr(tool, "func", None)
            is_delegating = func is not None and func in self._delegating
            return tool.model_copy(update=self._delegating[func]) if is_delegating else tool

        if not self._delegating:
            return request
        runtime = replace(request.runtime, tools=list(map(reached, request.runtime.tools)))
        return replace(request, tool=reached(request.tool), runtime=runtime)

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any]:
        turn = begin(self.host, get_config(), state)
        if effects := turn.first_state(get_config()):
            await turn.run.apply(*effects)
        return turn.update()

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await self._wrap(call_model, request, lambda ctx, request: handler(request))

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await self._wrap(
            call_tool, self._reaching(request), lambda ctx, request: handler(request)
        )

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any]:
        turn = begin(self.host, get_config(), state)
        if effects := turn.first_state(get_config()):
            run_blocking(turn.run.apply(*effects))
        return turn.update()

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._wrap(call_model, request, _threaded(handler)))

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._wrap(call_tool, self._reaching(request), _threaded(handler)))

    async def _wrap(self, through: Any, request: Any, handler: Any) -> Any:
        return await through(await turn_for(self.host, get_config()), request, handler)


def _threaded(handler: Callable[[Any], Any]) -> Callable[[Context, Any], Awaitable[Any]]:
    return lambda ctx, request: on_thread(lambda _: handler(request), ctx)
