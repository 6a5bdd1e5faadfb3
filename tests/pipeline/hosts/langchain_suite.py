"""A pytest plugin that adds a pass-through middleware to every agent in LangChain's own tests.

See docs/langchain.md. With `SIDE=native`, it adds one of LangChain's own that does nothing. With
`PLACE=first`, it is listed before the others.
"""

import os
from functools import wraps

from langchain import agents
from langchain.agents import factory
from langchain.agents.middleware import AgentMiddleware

from pipeline import Hooks, streaming
from pipeline.hosts import langchain as host

create_agent = factory.create_agent


@streaming
async def passing(ctx, payload, next):
    return await next(ctx, payload)


class Nothing(AgentMiddleware):
    """It has the same hooks as ours."""

    def wrap_model_call(self, request, handler):
        return handler(request)

    async def awrap_model_call(self, request, handler):
        return await handler(request)

    wrap_tool_call, awrap_tool_call = wrap_model_call, awrap_model_call


@wraps(create_agent)
def with_one_more(*args, middleware=(), **options):
    is_native = os.environ.get("SIDE") == "native"
    added = Nothing() if is_native else host.middleware(Hooks(model=[passing], tool=[passing]))
    listed = [added, *middleware] if os.environ.get("PLACE") == "first" else [*middleware, added]
    return create_agent(*args, middleware=listed, **options)


factory.create_agent = agents.create_agent = with_one_more
