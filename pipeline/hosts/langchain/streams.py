"""LangGraph's streams are fed by callbacks on the model and the tool, beneath any middleware.

So the real call runs without those callbacks, and they are told of what leaves the stack instead.
"""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from langchain_core.callbacks import AsyncCallbackHandler, AsyncCallbackManager, BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime

from pipeline import TextChunk, ToolCall, thaw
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

    def unheard(self, *own: BaseCallbackHandler, writer: Any = None) -> RunnableConfig:
        """The config for the real call. A graph that runs inside it does not stream either."""
        configurable = {
            key: it.override(stream_writer=writer) if writer and isinstance(it, Runtime) else it
            for key, it in self._config.get("configurable", {}).items()
            if not isinstance(it, StreamProtocol)
        }
        callbacks = self._only([*filter(self._is_ambient, self._all.handlers), *own])
        return {**self._config, "callbacks": callbacks, "configurable": configurable}


async def retold(
    config: RunnableConfig, call: ToolCall, writer: Any, run: Callable[[], Awaitable[Any]]
) -> Any:
    """Run a tool call unheard, and tell the audience of its start and of what `run` gives."""
    audience, heard = Audience(config), config.copy()
    told = await audience.manager.on_tool_start(
        {"name": call.name}, str(call.args), inputs=thaw(call.args), tool_call_id=call.id
    )
    # LangGraph gives the tool this very dict, which it made for this call alone.
    config.update(audience.unheard(writer=writer))
    token = var_child_runnable_config.set(config.copy())
    try:
        output = await run()
    except BaseException as error:
        await told.on_tool_error(error)
        raise
    finally:
        var_child_runnable_config.reset(token)
        config.update(heard)
    await told.on_tool_end(output)
    return output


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
    """One model call, as the audience hears it. `id` is the message's, once a chunk has gone."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self.id: str | None = None
        self.offered: str | None = None  # The real model's id, if it has begun to answer.

    async def send(self, chunk: TextChunk) -> None:
        """Pass on text that has left the stack."""
        self.id = self.id or self.offered or f"lc_run--{new_id()}"
        await self._token(AIMessageChunk(content=chunk.text, id=self.id))

    async def end(self, message: AIMessage, *, streamed: bool) -> None:
        """Send all of the message that has not gone as text."""
        if streamed:
            blocks = [] if isinstance(message.content, str) else message.content
            rest = [it for it in blocks if isinstance(it, dict) and it.get("type") != "text"]
            calls = [
                {"name": it["name"], "args": json.dumps(it["args"]), "id": it["id"], "index": index}
                for index, it in enumerate(message.tool_calls)
            ]
            names = {"id", "name", "additional_kwargs", "response_metadata", "usage_metadata"}
            fields = {name: getattr(message, name) for name in names}
            fields |= {"content": rest or "", "tool_call_chunks": calls}
            await self._token(AIMessageChunk(chunk_position="last", **fields))
        await self._run.on_llm_end(LLMResult(generations=[[ChatGeneration(message=message)]]))

    async def _token(self, chunk: AIMessageChunk) -> None:
        await self._run.on_llm_new_token(str(chunk.text), chunk=ChatGenerationChunk(message=chunk))


@asynccontextmanager
async def telling(
    audience: Audience, model: Any, name: str, messages: list[BaseMessage]
) -> AsyncIterator[Telling]:
    """Tell the audience of a model call's start, and of its failure if it fails."""
    # Readers pick out a model's chunks by its tags, and price them by its name.
    audience.manager.add_tags(getattr(model, "tags", None) or [], inherit=False)
    about = {"ls_model_name": name} | (getattr(model, "metadata", None) or {})
    audience.manager.add_metadata(about, inherit=False)
    kind = type(model).__name__
    (run,) = await audience.manager.on_chat_model_start({"name": kind}, [messages], name=kind)
    try:
        yield Telling(run)
    except BaseException as error:
        await run.on_llm_error(error)
        raise
