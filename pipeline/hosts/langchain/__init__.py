"""Our stacks inside LangChain and LangGraph."""

from collections.abc import Awaitable, Callable
from typing import Any

from pipeline import Context, Hooks
from pipeline.runtime import Runtime, on_thread, run_blocking
from pipeline.stores import Store, open_store
from pipeline.values.extras import require

require("langchain", "langchain")

from langchain.agents.middleware import AgentMiddleware
from langgraph.config import get_config

from pipeline.hosts.langchain.model import call_model
from pipeline.hosts.langchain.tools import call_tool
from pipeline.hosts.langchain.turn import POINTS, Host, begin, state_schema, turn_for

__all__ = ["middleware"]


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


def _runtime(hooks: Hooks) -> Runtime:
    if not isinstance(hooks, Hooks):
        raise TypeError(f"Expected Hooks(model=[...], tool=[...]), not a {type(hooks).__name__}.")
    return Runtime(hooks, host="LangChain", points=POINTS)


class _Middleware(AgentMiddleware[Any, Any, Any]):
    """The stacks always run on an event loop. Under `invoke`, the real call takes a thread."""

    name = "hookstack"

    def __init__(self, host: Host) -> None:
        self.host, self.state_schema = host, state_schema(host)

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any]:
        return await begin(self.host, get_config(), state)

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await self._wrap(call_model, request, lambda ctx, request: handler(request))

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await self._wrap(call_tool, request, lambda ctx, request: handler(request))

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any]:
        return run_blocking(self.abefore_agent(state, runtime))

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._wrap(call_model, request, _threaded(handler)))

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._wrap(call_tool, request, _threaded(handler)))

    async def _wrap(self, through: Any, request: Any, handler: Any) -> Any:
        return await through(await turn_for(self.host, get_config()), request, handler)


def _threaded(handler: Callable[[Any], Any]) -> Callable[[Context, Any], Awaitable[Any]]:
    return lambda ctx, request: on_thread(lambda _: handler(request), ctx)
