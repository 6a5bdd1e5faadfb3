"""Our stacks inside LangChain and LangGraph."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from pipeline import Hooks
from pipeline.stores import Store, open_store
from pipeline.values.extras import require

require("langchain", "langchain")

from langchain.agents.middleware import AgentMiddleware
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as create_tool

from pipeline.hosts.langchain.agent import Middleware
from pipeline.hosts.langchain.chat import hooked_model
from pipeline.hosts.langchain.host import Host, runtime_for, shared_by
from pipeline.hosts.langchain.tools import hooked_tool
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
    return Middleware(Host(runtime_for(hooks), app, None if store is None else open_store(store)))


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
    shared_by(hooks).offer([one.name for one in made if not isinstance(one, dict)])
    return [
        one if isinstance(one, dict) else hooked_tool(unhooked_from(one, host), host)
        for one in made
    ]


_hosts = WeakValueDictionary[tuple[Any, ...], Host]()


def _shared_host(hooks: Hooks, app: str, store: Store | str | None) -> Host:
    """A model and tools that were wrapped apart are still in one turn, with one state."""
    key = id(hooks), app, store if isinstance(store, str) else id(store)
    if host := _hosts.get(key):
        return host
    runtime = runtime_for(hooks)
    opened = shared_by(hooks).memory if store is None else open_store(store)
    return _hosts.setdefault(key, Host(runtime, app, opened))
