"""LangGraph's streams are fed by callbacks on the model and the tool, beneath any middleware.

So the real call runs without those callbacks, and they are told of what leaves the stack instead.
"""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import copy_context
from copy import copy
from functools import cached_property, partial
from typing import Any

from langchain_core.callbacks import AsyncCallbackHandler, AsyncCallbackManager, BaseCallbackHandler
from langchain_core.callbacks.manager import ahandle_event
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph.constants import TAG_NOSTREAM
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime

from pipeline import TextChunk, ToolCall, resolved, thaw
from pipeline.values.ids import new_id


class Audience:
    """The callbacks in a config. Those that LangChain adds to every call, as for LangSmith or
    `get_usage_metadata_callback`, cannot be taken off the real one, and so are not told twice."""

    def __init__(self, config: RunnableConfig) -> None:
        self._config = config
        self._all = AsyncCallbackManager.configure(
            config.get("callbacks"),
            inheritable_tags=config.get("tags"),
            inheritable_metadata=config.get("metadata"),
        )
        self._ambient = {type(it) for it in AsyncCallbackManager.configure().handlers}
        self.manager = self._only([it for it in self._all.handlers if not self._is_ambient(it)])
        self.streaming = any(hasattr(it, "tap_output_aiter") for it in self.manager.handlers)

    def _is_ambient(self, handler: BaseCallbackHandler) -> bool:
        return type(handler) in self._ambient

    def _only(self, handlers: list[BaseCallbackHandler]) -> AsyncCallbackManager:
        manager = self._all.copy()
        manager.set_handlers(handlers)
        return manager

    def unheard(self, *own: BaseCallbackHandler) -> RunnableConfig:
        """The config for the real call, with these handlers in place of the audience's."""
        callbacks = self._only([*filter(self._is_ambient, self._all.handlers), *own])
        return {**self._config, "callbacks": callbacks}


class ToolAudience:
    """Hears of a tool call's start at once, and of its end as that leaves the stack.

    No layer sees what happens in between, such as a sub-agent's tokens or writes to the `custom`
    stream. That is held back, and goes out only if no layer has changed the result.
    """

    def __init__(self, config: RunnableConfig, tool: BaseTool | None, call: ToolCall) -> None:
        self._config, self._tool, self._call = config, tool, call
        self._held: list[Callable[[], Any]] = []
        self._run: Any = None

    @cached_property
    def _audience(self) -> Audience:
        return Audience(self._config)

    async def start(self) -> None:
        """Tell of the call, with its tool's tags, by which a middleware may have hidden it."""
        manager, tool, args = self._audience.manager, self._tool, thaw(self._call.args)
        if tool is not None and manager.handlers:
            manager.add_tags(tool.tags or [], inherit=False)
            manager.add_metadata(tool.metadata or {}, inherit=False)
            about = {"name": tool.name, "description": tool.description}
            self._run = await manager.on_tool_start(
                about, str(args), inputs=args, tool_call_id=self._call.id
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make one attempt. LangGraph gives the tool the very dict that it made for this call."""
        self._held.clear()
        config, heard = self._config, self._config.copy()
        config.update(self._audience.unheard(*map(self._delayed, self._audience.manager.handlers)))
        configurable = config.get("configurable", {})
        config["configurable"] = {key: self._gated(value) for key, value in configurable.items()}
        token = var_child_runnable_config.set(config.copy())
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)
            config.update(heard)

    def _later(self, send: Callable[[Any], Any]) -> Callable[[Any], None]:
        def hold(item: Any) -> None:
            match item:
                case (_, "tools", {"tool_call_id": self._call.id, "event": event}) if (
                    event != "tool-output-delta"
                ):
                    pass  # The call's own start and end are told apart.
                case _:
                    self._held.append(partial(send, item))

        return hold

    def _gated(self, value: Any) -> Any:
        if isinstance(value, StreamProtocol):
            return StreamProtocol(self._later(value), value.modes)
        if isinstance(value, Runtime):  # A writer looks at the config of whoever calls it.
            write = value.stream_writer
            return value.override(
                stream_writer=lambda item: self._held.append(
                    partial(copy_context().run, write, item)
                )
            )
        return value

    def _delayed(self, handler: BaseCallbackHandler) -> BaseCallbackHandler:
        if type(handler).__module__.startswith("langgraph.") and hasattr(handler, "stream"):
            gated: Any = copy(handler)
            gated.stream = self._later(handler.stream)
            return gated  # type: ignore[no-any-return]
        delayed, own = _Streaming() if hasattr(handler, "tap_output_aiter") else _Inline(), set()

        def hold(event: str, *args: Any, **about: Any) -> None:
            parent = about.get("parent_run_id")
            if event == "on_tool_start" and parent == self._audience.manager.parent_run_id:
                own.add(about["run_id"])
            if parent in own and self._run:
                about["parent_run_id"] = self._run.run_id
            if about.get("run_id") not in own or event == "on_custom_event":
                if about.get("run_id") in own and self._run:
                    about["run_id"] = self._run.run_id
                unless = next((flag for kind, flag in _IGNORED if kind in event), None)
                self._held.append(partial(ahandle_event, [handler], event, unless, *args, **about))

        for event in _EVENTS:
            setattr(delayed, event, partial(hold, event))
        return delayed

    async def release(self) -> None:
        """Send what was held back in the last attempt."""
        for send in self._held:
            await resolved(send())

    async def end(self, output: Any) -> None:
        """Tell of what left the stack."""
        if self._run:
            await self._run.on_tool_end(output)

    async def fail(self, error: BaseException) -> None:
        """Tell of what was raised."""
        if self._run:
            await self._run.on_tool_error(error, tool_call_id=self._call.id)


_EVENTS = [name for name in dir(BaseCallbackHandler) if name.startswith("on_")]
_IGNORED = [(kind, f"ignore_{kind}") for kind in ("llm", "chat_model", "chain", "retriever")]
_IGNORED += [("tool", "ignore_agent"), ("custom", "ignore_custom_event")]


class _Inline(BaseCallbackHandler):
    run_inline = True


class _Streaming(_Inline):
    """Having the `tap_` methods is what makes a model stream."""

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter


class Tap(AsyncCallbackHandler):
    """Hands on the real model's text. Having the `tap_` methods is what makes a model stream."""

    raise_error = True

    def __init__(self, take: Callable[[str | None, str], Awaitable[None]]) -> None:
        self._take = take

    async def on_llm_new_token(self, token: Any, *, chunk: Any = None, **about: Any) -> None:
        if TAG_NOSTREAM not in (about.get("tags") or ()):
            message = getattr(chunk, "message", None) or AIMessageChunk(content=token)
            await self._take(message.id, str(message.text))

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter


class Telling:
    """One model call's chunks, for whoever will `take` them. `id` is set once one has gone."""

    def __init__(self, take: Callable[[ChatGenerationChunk], Any] | None) -> None:
        self._take, self.is_heard = take, take is not None
        self.id: str | None = None
        self.offered: str | None = None  # The real model's id, if it has begun to answer.
        self._text = ""

    @classmethod
    def of(cls, run: Any) -> "Telling":
        """For the callbacks of a model's run."""
        return cls(run and (lambda chunk: run.on_llm_new_token(chunk.text, chunk=chunk)))

    async def send(self, chunk: TextChunk) -> None:
        """Pass on text that has left the stack."""
        self.id = self.id or self.offered or f"lc_run--{new_id()}"
        self._text += chunk.text
        await self._token(AIMessageChunk(content=chunk.text, id=self.id))

    async def finish(self, message: AIMessage) -> None:
        """Send all of the message that has not gone yet."""
        if not self.is_heard:
            return
        if message.text and not self._text.endswith(message.text):  # It is a refusal.
            await self._token(AIMessageChunk(content=str(message.text), id=message.id))
        blocks = [] if isinstance(message.content, str) else message.content
        rest = [one for one in blocks if isinstance(one, dict) and one.get("type") != "text"]
        calls = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": at}
            for at, call in enumerate(message.tool_calls)
        ]
        names = {"id", "name", "additional_kwargs", "response_metadata", "usage_metadata"}
        fields = {name: getattr(message, name) for name in names}
        fields |= {"content": rest or "", "tool_call_chunks": calls}
        await self._token(AIMessageChunk(chunk_position="last", **fields))

    async def _token(self, chunk: AIMessageChunk) -> None:
        if self._take:
            await resolved(self._take(ChatGenerationChunk(message=chunk)))


def traced_as(model: Any) -> dict[str, Any]:
    """What a model tells tracers of itself, such as `ls_provider`. It has no public way to ask."""
    return dict(model._get_ls_params()) if hasattr(model, "_get_ls_params") else {}


@asynccontextmanager
async def model_run(audience: Audience, model: Any, messages: list[Any]) -> AsyncIterator[Any]:
    """Tell the audience, if there is one, of a model call's start, and of its failure."""
    if not audience.manager.handlers:
        yield None
        return
    # Readers pick out a model's chunks by its tags, and price them by its name.
    audience.manager.add_tags(getattr(model, "tags", None) or [], inherit=False)
    about = traced_as(model) | (getattr(model, "metadata", None) or {})
    audience.manager.add_metadata(about, inherit=False)
    kind = type(model).__name__
    (run,) = await audience.manager.on_chat_model_start({"name": kind}, [messages], name=kind)
    try:
        yield run
    except BaseException as error:
        await run.on_llm_error(error)
        raise
