"""LangGraph's streams are fed by callbacks on the model and the tool, beneath any middleware.

So the real call runs without those callbacks, and they are told of what leaves the stack instead.
"""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from copy import copy
from functools import cached_property, partial
from typing import Any, cast

from langchain_core.callbacks import AsyncCallbackHandler, AsyncCallbackManager, BaseCallbackHandler
from langchain_core.callbacks.manager import ahandle_event
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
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
        self._config, callbacks = config, config.get("callbacks")
        handlers: Any = getattr(callbacks, "handlers", callbacks) or ()
        self.handlers = [handler for handler in handlers if type(handler) not in self._ambient]
        self.streaming = any(hasattr(handler, "tap_output_aiter") for handler in self.handlers)

    @cached_property
    def _ambient(self) -> set[type]:
        return {type(handler) for handler in AsyncCallbackManager.configure().handlers}

    def _manager(self) -> AsyncCallbackManager:
        return AsyncCallbackManager.configure(
            self._config.get("callbacks"),
            inheritable_tags=self._config.get("tags"),
            inheritable_metadata=self._config.get("metadata"),
        )

    def about(self, thing: Any, metadata: dict[str, Any]) -> AsyncCallbackManager:
        """To tell of a model or a tool. Readers pick out its events, or hide them, by its tags."""
        manager = self._manager()
        manager.set_handlers(self.handlers)
        manager.add_tags(getattr(thing, "tags", None) or [], inherit=False)
        manager.add_metadata(metadata | (getattr(thing, "metadata", None) or {}), inherit=False)
        return manager

    def unheard(self, *own: BaseCallbackHandler) -> RunnableConfig:
        """The config for the real call, with these handlers in place of the audience's."""
        if not (own or self.handlers):
            return self._config
        manager = self._manager()
        ambient = [handler for handler in manager.handlers if type(handler) in self._ambient]
        manager.set_handlers([*ambient, *own])
        return {**self._config, "callbacks": manager}


class ToolAudience:
    """Hears of a tool's start as it happens, and of its end as that leaves the stack.

    No layer sees what happens in between, such as a sub-agent's tokens or writes to the `custom`
    stream. That is held back, and goes out only if no layer has changed the result.
    """

    def __init__(self, config: RunnableConfig, tool: BaseTool | None, call: ToolCall) -> None:
        self._config, self._tool, self._call = config, tool, call
        self._held: list[Callable[[], Any]] = []
        self._audience = Audience(config)
        self._run: Any = None

    @property
    def awaits_start(self) -> bool:
        """Whether anyone has yet to be told of the call."""
        return bool(self._audience.handlers) and self._run is None

    async def start(self, tool: BaseTool | None = None) -> None:
        """Tell of the call, with the tags that any middleware has given the `tool` that runs."""
        tool, args = tool or self._tool, thaw(self._call.args)
        if tool is not None and self.awaits_start:
            manager = self._audience.about(tool, {})
            about = {"name": tool.name, "description": tool.description}
            self._run = await manager.on_tool_start(
                about, str(args), inputs=args, tool_call_id=self._call.id
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make one attempt. LangGraph gives the tool the very dict that it made for this call."""
        self._held.clear()
        config, heard = self._config, self._config.copy()
        config.update(self._audience.unheard(*map(self._delayed, self._audience.handlers)))
        configurable = config.get("configurable", {})
        config["configurable"] = {key: self._gated(value) for key, value in configurable.items()}
        token = var_child_runnable_config.set(config.copy())
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)
            config.update(heard)

    def _later(self, send: Callable[[Any], Any]) -> Callable[[Any], None]:
        depth = self._config.get("metadata", {}).get("langgraph_checkpoint_ns", "").count("|")

        def hold(item: Any) -> None:
            match item:
                case (graph, "tools", {"tool_call_id": self._call.id, "event": event}) if (
                    len(graph) == depth and event != "tool-output-delta"
                ):
                    pass  # The call's own start and end are told apart.
                case _:
                    self._held.append(partial(send, item))

        return hold

    def _gated(self, value: Any) -> Any:
        if isinstance(value, StreamProtocol):
            return StreamProtocol(self._later(cast("Any", value)), value.modes)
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

        node = getattr(self._config.get("callbacks"), "parent_run_id", None)

        def hold(event: str, *args: Any, **about: Any) -> None:
            parent = about.get("parent_run_id")
            if event == "on_tool_start" and parent == node:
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
        await self.start()
        if self._run:
            await self._run.on_tool_end(output)

    async def fail(self, error: BaseException) -> None:
        """Tell of what was raised."""
        await self.start()
        if self._run:
            await self._run.on_tool_error(error, tool_call_id=self._call.id)


_EVENTS = [name for name in dir(BaseCallbackHandler) if name.startswith("on_")]
_IGNORED = [(kind, f"ignore_{kind}") for kind in ("llm", "chat_model", "chain", "retriever")]
_IGNORED += [("tool", "ignore_agent"), ("custom", "ignore_custom_event")]


class _Inline(BaseCallbackHandler):
    run_inline = True


class _Streamed:
    """Having the `tap_` methods is what makes a model stream."""

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter


class _Streaming(_Streamed, _Inline):
    pass


class Tap(_Streamed, AsyncCallbackHandler):
    """Hands on the real model's text."""

    raise_error = True

    def __init__(self, take: Callable[[AIMessageChunk], Awaitable[None]]) -> None:
        self._take = take

    async def on_llm_new_token(self, token: Any, *, chunk: Any = None, **about: Any) -> None:
        if TAG_NOSTREAM not in (about.get("tags") or ()):
            await self._take(getattr(chunk, "message", None) or AIMessageChunk(content=token))


class Telling:
    """One model call's chunks, for whoever will `take` them. `id` is set once one has gone."""

    def __init__(self, take: Callable[[ChatGenerationChunk], Any] | None) -> None:
        self._take, self.is_heard = take, take is not None
        self.id: str | None = None
        self.offered: AIMessageChunk | None = None  # The real model's latest.
        self._text, self._ended = "", False

    @classmethod
    def of(cls, run: Any) -> "Telling":
        """For the callbacks of a model's run."""
        return cls(run and (lambda chunk: run.on_llm_new_token(chunk.text, chunk=chunk)))

    async def send(self, chunk: TextChunk) -> None:
        """Pass on text that has left the stack."""
        real = self.offered
        self.id = self.id or (real and real.id) or f"lc_run--{new_id()}"
        self._text += chunk.text
        self._ended = bool(real and real.chunk_position == "last" and real.text == chunk.text)
        position: Any = "last" if self._ended else None
        await self._token(AIMessageChunk(content=chunk.text, id=self.id, chunk_position=position))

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
        if not self._ended or any(fields[name] for name in fields.keys() - {"id"}):
            await self._token(AIMessageChunk(chunk_position="last", **fields))

    async def _token(self, chunk: AIMessageChunk) -> None:
        if self._take:
            await resolved(self._take(ChatGenerationChunk(message=chunk)))


def traced_as(model: Any) -> dict[str, Any]:
    """What a model tells tracers of itself, such as `ls_provider`. It has no public way to ask."""
    return dict(model._get_ls_params()) if hasattr(model, "_get_ls_params") else {}


async def start_model_run(audience: Audience, request: Any) -> Any:
    """Tell the audience of a model call's start."""
    manager = audience.about(request.model, traced_as(request.model))
    kind = type(request.model).__name__
    messages = [*filter(None, [request.system_message]), *request.messages]
    (run,) = await manager.on_chat_model_start({"name": kind}, [messages], name=kind)
    return run


async def end_model_run(run: Any, model: Any, message: AIMessage) -> None:
    """Tell of the whole answer. Readers of version 3 events get it as they would a cache's hit."""
    generations = [ChatGeneration(message=message)]
    if replay := getattr(model, "_areplay_v2_events_for_cache_hit", None):
        await replay(generations, run_manager=run)
    await run.on_llm_end(LLMResult(generations=[[*generations]]))
