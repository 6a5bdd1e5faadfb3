"""Our stacks round a plain google-genai client."""

from collections.abc import Mapping
from typing import Any, Self

from attrs import evolve
from google import genai
from google.genai import chats, models, types

from pipeline.agents.opening import session_key
from pipeline.core.hooks import Hooks
from pipeline.hosts.genai.conversation import Caller, Conversation
from pipeline.hosts.shared import check
from pipeline.stores import Store, open_store
from pipeline.values.frozen import EMPTY, freeze_mapping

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
    caller = Caller(client, hooks, app, None if store is None else open_store(store))
    return _Client(client, caller).with_user(user_id, state=state, deps=deps)


class _Proxy:
    def __init__(self, real: Any, caller: Caller) -> None:
        self._real, self._caller = real, caller

    def __getattr__(self, name: str) -> Any:
        if name in _UNHOOKED:
            raise AttributeError(f"`{name}` would bypass the hooks. Use the unwrapped client.")
        return getattr(object.__getattribute__(self, "_real"), name)


class _Models(_Proxy):
    def generate_content(self, *, model: str, contents: Any, config: Any = None) -> Any:
        return Conversation(self._real, self._caller, model).whole(contents, config)

    def generate_content_stream(self, *, model: str, contents: Any, config: Any = None) -> Any:
        return Conversation(self._real, self._caller, model).stream(contents, config)


class _Sending:
    """The SDK's own chats run functions themselves, so these keep only its history."""

    def __init__(self, sdk: Any, caller: Caller, model: str, config: Any, history: Any) -> None:
        base: Any = super()
        base.__init__(modules=sdk, model=model, config=config, history=history)
        self._conversation, self._default = Conversation(sdk, caller, model, self), config

    def send_message(self, message: Any, config: Any = None) -> Any:
        return self._conversation.whole(types.UserContent(parts=message), config or self._default)

    def send_message_stream(self, message: Any, config: Any = None) -> Any:
        return self._conversation.stream(types.UserContent(parts=message), config or self._default)


class _Chat(_Sending, chats.Chat):
    pass


class _AsyncChat(_Sending, chats.AsyncChat):
    pass


class _Chats:
    def __init__(self, sdk: models.Models | models.AsyncModels, caller: Caller) -> None:
        self._sdk, self._caller = sdk, caller

    def create(self, *, model: str, config: Any = None, history: Any = None) -> Any:
        kind = _AsyncChat if isinstance(self._sdk, models.AsyncModels) else _Chat
        return kind(self._sdk, self._caller, model, config, history or [])


class _AnyClient(_Proxy):
    @property
    def models(self) -> _Models:
        return _Models(self._real.models, self._caller)

    @property
    def chats(self) -> _Chats:
        return _Chats(self._real.models, self._caller)


class _AsyncClient(_AnyClient):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._real.aclose()


class _Client(_AnyClient):
    def with_user(self, user_id: str, *, state: Mapping[str, Any] = EMPTY, deps: Any = None) -> Any:
        """The same client and hooks for this user, with their own `state` and `deps`."""
        session_key(self._caller.app, "nobody" if user_id == "" else user_id, "any")
        caller = evolve(self._caller, user_id=user_id, state=freeze_mapping(state), deps=deps)
        return _Client(self._real, caller)

    @property
    def aio(self) -> _AsyncClient:
        return _AsyncClient(self._real.aio, self._caller)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()
