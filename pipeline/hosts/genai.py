"""Our stacks round a plain google-genai client."""

import sys
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from typing import Any, Self

from attrs import evolve
from google import genai
from google.genai import chats, types

from pipeline.agents.opening import session_key
from pipeline.agents.stream import events
from pipeline.blocking import resolved, run_blocking
from pipeline.events import TextChunk
from pipeline.frozen import EMPTY, freeze_mapping
from pipeline.hooks import Hooks
from pipeline.hosts._calls import check
from pipeline.hosts._gemini import chunk_content
from pipeline.hosts._genai_loop import Caller, Conversation, Response, converse
from pipeline.stores import Store, _open

__all__ = ["wrap"]

_UNHOOKED = ("live", "interactions", "batches")


def wrap(
    client: genai.Client,
    hooks: Hooks,
    *,
    user_id: str = "",
    state: Mapping[str, Any] = EMPTY,
    deps: Any = None,
    store: Store | str | None = None,
    app: str = "default",
) -> Any:
    """A stand-in for `client`, whose `generate_content` in all its forms and whose chats run
    through `hooks.model`, and the functions that they call through `hooks.tool`.

    Args:
        client: It is not changed, and shares its connections with the result.
        hooks: Layers for `model` and `tool`. Any others are refused.
        user_id: Who is calling. `with_user` gives a cheap view for someone else.
        state: What to set in `ctx.state` as each call starts.
        deps: The caller's own object, as `ctx.deps`.
        store: A store or its URL, for `user:` and `app:` state. Without one they last one call.
        app: Keeps one tenant's state and caches from another's.
    """
    check(hooks, "google-genai", "a client has no agents and no turns")
    if isinstance(client, _Client):  # The inner one would never get to run a function.
        raise TypeError("This client is wrapped already. Wrap the plain one, in `outer + inner`.")
    if not isinstance(client, genai.Client):
        raise TypeError(f"Expected a genai.Client, not a {type(client).__name__}.")
    caller = Caller(client, hooks, app, None if store is None else _open(store))
    return _Client(client, caller).with_user(user_id, state=state, deps=deps)


class _Proxy:
    def __init__(self, real: Any, caller: Caller) -> None:
        self._real, self._caller = real, caller

    def __getattr__(self, name: str) -> Any:
        if name in _UNHOOKED:
            raise AttributeError(f"`{name}` would bypass the hooks. Use the unwrapped client.")
        return getattr(object.__getattribute__(self, "_real"), name)


class _Client(_Proxy):
    def with_user(self, user_id: str, *, state: Mapping[str, Any] = EMPTY, deps: Any = None) -> Any:
        """The same client and hooks for this user, with their own `state` and `deps`."""
        session_key(self._caller.app, "nobody" if user_id == "" else user_id, "any")
        caller = evolve(self._caller, user_id=user_id, state=freeze_mapping(state), deps=deps)
        return _Client(self._real, caller)

    @property
    def models(self) -> "_Models":
        return _Models(self._real.models, self._caller)

    @property
    def chats(self) -> "_Chats":
        return _Chats(self.models, _Chat)

    @property
    def aio(self) -> "_AsyncClient":
        return _AsyncClient(self._real.aio, self._caller)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()


class _AsyncClient(_Proxy):
    @property
    def models(self) -> "_AsyncModels":
        return _AsyncModels(self._real.models, self._caller)

    @property
    def chats(self) -> "_Chats":
        return _Chats(self.models, _AsyncChat)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._real.aclose()


class _AsyncModels(_Proxy):
    def generate_content(self, *, model: str, contents: Any, config: Any = None) -> Any:
        return self._whole(Conversation(model), contents, config)

    def generate_content_stream(self, *, model: str, contents: Any, config: Any = None) -> Any:
        return self._stream(Conversation(model), contents, config)

    async def _whole(self, *asked: Any) -> Any:
        return await converse(self._real, self._caller, None, *asked)

    async def _stream(self, *asked: Any) -> Any:
        return self._chunks(*asked)

    async def _chunks(self, *asked: Any) -> AsyncGenerator[Response, None]:
        def run(emit: Any) -> Any:
            return converse(self._real, self._caller, emit, *asked)

        stream: AsyncGenerator[Any, None] = events(run)
        async with aclosing(stream):
            async for event in stream:
                if isinstance(event, Response):
                    yield event
                elif isinstance(event, TextChunk):
                    yield Response(candidates=[types.Candidate(content=chunk_content(event))])


class _Models(_AsyncModels):
    def _whole(self, *asked: Any) -> Any:
        return run_blocking(super()._whole(*asked))

    def _stream(self, *asked: Any) -> Iterator[Response]:  # type: ignore[override]
        chunks: Any = self._chunks(*asked)
        try:
            while chunk := run_blocking(resolved(chunks.asend(None))):
                yield chunk
        except StopAsyncIteration:
            return
        finally:
            if not sys.is_finalizing():  # By then the loop's thread is gone.
                run_blocking(resolved(chunks.aclose()))


class _Sending:
    """The SDK's own chats run functions themselves, so these keep only its history."""

    def __init__(self, models: _AsyncModels, model: str, config: Any, history: Any) -> None:
        base: Any = super()
        base.__init__(modules=models._real, model=model, config=config, history=history)
        self._hooked, self._default = models, config
        self._conversation = Conversation(model, self)

    def send_message(self, message: Any, config: Any = None) -> Any:
        asked = types.UserContent(parts=message)
        return self._hooked._whole(self._conversation, asked, config or self._default)

    def send_message_stream(self, message: Any, config: Any = None) -> Any:
        asked = types.UserContent(parts=message)
        return self._hooked._stream(self._conversation, asked, config or self._default)


class _Chat(_Sending, chats.Chat):
    pass


class _AsyncChat(_Sending, chats.AsyncChat):
    pass


class _Chats:
    def __init__(self, models: _AsyncModels, kind: type[_Sending]) -> None:
        self._models, self._kind = models, kind

    def create(self, *, model: str, config: Any = None, history: Any = None) -> Any:
        return self._kind(self._models, model, config, history or [])
