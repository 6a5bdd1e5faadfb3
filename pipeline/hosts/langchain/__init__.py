"""Our stacks inside LangChain's `create_agent`."""

from collections.abc import Awaitable, Callable
from typing import Any

from pipeline import Context, Hooks
from pipeline.core.blocking import on_thread, run_blocking
from pipeline.hosts.shared import check, needing

with needing("langchain"):
    from langchain.agents.middleware import AgentMiddleware

from pipeline.hosts.langchain.model import call_model
from pipeline.hosts.langchain.state import HookState, begin, call_in
from pipeline.hosts.langchain.tools import call_tool

__all__ = ["middleware"]


def middleware(hooks: Hooks, *, app: str = "default") -> AgentMiddleware[Any, Any, Any]:
    """A middleware for `create_agent` that runs its model and tool calls through `hooks`.

    The run's `context`, or else its `configurable`, may give a `user_id`, and a `hook_state` to
    set in `ctx.state`. The `context` is also `ctx.deps`. `app` keeps one tenant's state and caches
    from another's.
    """
    check(hooks, "LangChain", "its middleware can wrap only model and tool calls")
    return _Middleware(hooks, app)


class _Middleware(AgentMiddleware[Any, Any, Any]):
    """The stacks always run on an event loop. Under `invoke`, the real call takes a thread."""

    state_schema = HookState
    name = "hookstack"

    def __init__(self, hooks: Hooks, app: str) -> None:
        self._hooks, self._app = hooks, app

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any]:
        return await begin(self._hooks, self._app, state, runtime)

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await self._wrap(call_model, request, lambda ctx, it: handler(it))

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await self._wrap(call_tool, request, lambda ctx, it: handler(it))

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any]:
        return run_blocking(self.abefore_agent(state, runtime))

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._wrap(call_model, request, _threaded(handler)))

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._wrap(call_tool, request, _threaded(handler)))

    async def _wrap(self, through: Any, request: Any, handler: Any) -> Any:
        call = call_in(self._hooks, self._app, request.state, request.runtime)
        return await through(call, request, handler)


def _threaded(handler: Callable[[Any], Any]) -> Callable[[Context, Any], Awaitable[Any]]:
    return lambda ctx, request: on_thread(lambda _: handler(request), ctx)
