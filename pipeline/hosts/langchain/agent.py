"""Our middleware, in parts that each take their own place among an agent's other middlewares.

The stacks always run on an event loop. Under `invoke`, the real call takes a thread.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    TracePolicy,
    omit_payload,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp

from pipeline import Context, HookError, ModelError
from pipeline.hosts.langchain.chat import SideCallBlocked, hooked_model
from pipeline.hosts.langchain.graph import add_turns, create_agent_frame, set_local
from pipeline.hosts.langchain.host import Host
from pipeline.hosts.langchain.model import call_model, is_unjudged, refused, second_look
from pipeline.hosts.langchain.reach import cover, delegating_tools, is_deepagents, overrides
from pipeline.hosts.langchain.tools import call_tool, checked
from pipeline.hosts.langchain.turn import Turn, turn_for
from pipeline.runtime import on_thread, run_blocking


class _Part(AgentMiddleware[Any, Any, Any]):
    host: Host
    trace_policy = TracePolicy(process_inputs=omit_payload)  # They are as no layer has seen them.

    def __init__(self, whole: "Middleware") -> None:
        self.whole, self.host = whole, whole.host

    @property
    def name(self) -> str:
        return "hookstack" + type(self).__name__.lower()


class _Start(_Part):
    """Begins the turn."""

    name = "hookstack"

    @property
    def transformers(self) -> Sequence[Any]:  # type: ignore[override]
        """None. `create_agent` reads this once its graph is whole."""
        if frame := create_agent_frame():
            add_turns(frame.f_locals["graph"], self.host)
        return ()


class _Lend(_Part):
    """Gives the middlewares inside it a `request.model` that asks the stack if they call it."""

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        try:
            return handler(_with_hooked_model(request))
        except SideCallBlocked as block:
            return refused(str(block))

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        try:
            return await handler(_with_hooked_model(request))
        except SideCallBlocked as block:
            return refused(str(block))


def _with_hooked_model(request: Any) -> Any:
    is_chat = isinstance(request.model, BaseChatModel)
    return request.override(model=hooked_model(request.model, None)) if is_chat else request


class _Answers(_Part):
    """Judges an answer that a middleware inside it has made up or rewritten."""

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        with self._watching() as turn:
            response = handler(request)
        if is_unjudged(turn, response):
            return run_blocking(second_look(turn, request, response))
        return response

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        with self._watching() as turn:
            response = await handler(request)
        if is_unjudged(turn, response):
            return await second_look(turn, request, response)
        return response

    @contextmanager
    def _watching(self) -> Iterator[Turn]:
        turn = turn_for(self.host, get_config())
        turn.said = []
        try:
            yield turn
        except _Ending as ending:
            [failure] = ending.args
            raise failure from failure.__cause__


class _Ending(GraphBubbleUp):
    """Takes a failure that ends the turn out to `_Answers`, past middlewares that would retry."""


class _Model(_Part):
    """Runs the `model` stack."""

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._ask(request, _threaded(handler)))

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await self._ask(request, lambda ctx, request: handler(request))

    async def _ask(self, request: Any, handler: Any) -> Any:
        turn = turn_for(self.host, get_config())
        try:
            return await call_model(turn, request, handler)
        except HookError as failure:
            if turn.said is None or isinstance(failure, ModelError):
                raise
            raise _Ending(failure) from None


class _Tool(_Part):
    """Runs the `tool` stack."""

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._call(request, _threaded(handler)))

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await self._call(request, lambda ctx, request: handler(request))

    async def _call(self, request: Any, handler: Any) -> Any:
        def reached(tool: Any) -> Any:
            func = getattr(tool, "func", None)
            is_delegating = func is not None and func in delegating
            return tool.model_copy(update=delegating[func]) if is_delegating else tool

        if delegating := self.whole.delegating:
            runtime = replace(request.runtime, tools=list(map(reached, request.runtime.tools)))
            request = replace(request, tool=reached(request.tool), runtime=runtime)
        return await call_tool(turn_for(self.host, get_config()), request, handler)


class _Check(_Part):
    """Has a tool judged, if a middleware outside it has put that in the place of another."""

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return handler(replace(request, tool=request.tool and checked(request.tool, self.host)))

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await self.wrap_tool_call(request, handler)


def _threaded(handler: Callable[[Any], Any]) -> Callable[[Context, Any], Awaitable[Any]]:
    return lambda ctx, request: on_thread(lambda _: handler(request), ctx)


class Middleware(_Start, _Model, _Tool):
    """What `middleware` gives. In an agent that has no others, it stays in one piece."""

    def __init__(self, host: Host) -> None:
        self.whole, self.host = self, host
        # By the function of a tool that starts sub-agents, one whose sub-agents have the hooks.
        self.delegating = WeakKeyDictionary[Any, Any]()

    @property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        """None. `create_agent` reads this as it starts, which is when we can look at the rest."""
        frame, hooks = create_agent_frame(), self.host.hooks
        if frame is None or not (hooks.model or hooks.tool):
            return ()
        tools, listed = frame.f_locals["tools"] or (), list(frame.f_locals["middleware"])
        others = [other for other in listed if not isinstance(other, _Part)]
        cover(self.host, tools, others)
        for tool, reached in delegating_tools(others, self._added_to):
            self.delegating[tool.func] = {"func": reached.func, "coroutine": reached.coroutine}
        if others and self in listed:
            at = listed.index(self)
            set_local(frame, "middleware", self._arranged(listed[:at], listed[at + 1 :]))
        return ()

    def _arranged(self, before: list[Any], after: list[Any]) -> list[Any]:
        """The stack for models goes innermost, where each request is the real one. That for tools
        stays outside any later middleware that might run a call in its own way."""
        hooks = self.host.hooks
        first: list[type[_Part]] = [_Start]
        here: list[type[_Part]] = []
        last: list[type[_Part]] = [_Model]
        if hooks.model and any(overrides(other, "wrap_model_call") for other in before + after):
            first.append(_Lend)
        if hooks.model and any(overrides(other, "wrap_model_call") for other in after):
            here.append(_Answers)
        if hooks.tool and any(map(_may_run_tools, after)):
            here.append(_Tool)
        last.append(_Check if _Tool in here else _Tool)
        start, middle, end = ([part(self) for part in parts] for parts in (first, here, last))
        return [*start, *before, *middle, *after, *end]

    def _added_to(self, others: Sequence[Any]) -> list[Any]:
        """A sub-agent's middlewares, with these hooks outside any that it has of its own."""
        own = next((other for other in others if isinstance(other, Middleware)), None)
        if own is None:
            return [*others, self]
        is_same = own.host.hooks is self.host.hooks
        joined = self if is_same else Middleware(self.host.round(own.host.hooks))
        return [joined if other is own else other for other in others]


def _may_run_tools(middleware: Any) -> bool:
    is_known = isinstance(middleware, HumanInTheLoopMiddleware) or is_deepagents(middleware)
    return bool(overrides(middleware, "wrap_tool_call")) and not is_known
