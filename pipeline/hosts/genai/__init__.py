"""Our stacks round a plain google-genai client."""

from collections.abc import Mapping
from typing import Any, Self

from attrs import evolve
from google import genai
from google.genai import chats, models, types

from pipeline import Hooks
from pipeline.agents.inputs import checked_id
from pipeline.hosts.genai.conversation import Caller, Conversation
from pipeline.runtime import Runtime, Spelling
from pipeline.runtime.pauses import Decisions
from pipeline.stores import Store, open_store
from pipeline.values.frozen import EMPTY, freeze_mapping
from pipeline.values.ids import new_id

__all__ = ["wrap"]

# What generates nothing, and so is the plain client's. Whatever the SDK adds later is refused.
_OF_CLIENT = (
    *("files", "caches", "file_search_stores", "tunings", "operations"),
    *("credentials", "environments", "webhooks"),
    *("vertexai", "is_default_api_version", "close", "aclose"),
)
_OF_MODELS = (
    *("get", "list", "update", "delete", "vertexai"),
    *("count_tokens", "compute_tokens", "embed_content"),
)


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
        store: A store or its URL, for `user:` and `app:` state, artifacts and paused calls.
            By default they are in memory.
        app: Keeps one tenant's state and caches from another's.
    """
    runtime = Runtime(hooks, agent_name="genai", host="google-genai", points=("model", "tool"))
    if isinstance(client, _Client):  # The inner one would never get to run a function.
        raise TypeError("This client is wrapped already. Wrap the plain one, in `outer + inner`.")
    if not isinstance(client, genai.Client):
        raise TypeError(f"Expected a genai.Client, not a {type(client).__name__}.")
    caller = Caller(
        client, runtime, Spelling(runtime.hooks), checked_id("app", app), open_store(store)
    )
    return _Client(client, caller).with_user(user_id, state=state, deps=deps)


class _Proxy:
    _plain: tuple[str, ...] = _OF_CLIENT

    def __init__(self, real: Any, caller: Caller) -> None:
        self._real, self._caller = real, caller

    def __getattr__(self, name: str) -> Any:
        real = object.__getattribute__(self, "_real")
        if name not in self._plain and name in dir(real):
            raise AttributeError(f"`{name}` would bypass the hooks. Use the unwrapped client.")
        return getattr(real, name)


class _Models(_Proxy):
    _plain = _OF_MODELS

    def generate_content(self, *, model: str, contents: Any, config: Any = None) -> Any:
        return Conversation(self._real, self._caller, model).send(contents, config)

    def generate_content_stream(self, *, model: str, contents: Any, config: Any = None) -> Any:
        return Conversation(self._real, self._caller, model).send(contents, config, stream=True)

    def resume(self, decisions: Decisions, *, config: Any) -> Any:
        """Go on with a call that raised `Paused`. Give its `config` again, for the functions."""
        return Conversation(self._real, self._caller).resume(decisions, config)

    def resume_stream(self, decisions: Decisions, *, config: Any) -> Any:
        """`resume`, streamed."""
        return Conversation(self._real, self._caller).resume(decisions, config, stream=True)


class _Sending:
    """The SDK's own chats run functions themselves, so these keep only its history."""

    def __init__(self, sdk: Any, caller: Caller, model: str, config: Any, history: Any) -> None:
        base: Any = super()
        base.__init__(modules=sdk, model=model, config=config, history=history)
        self._conversation, self._default = Conversation(sdk, caller, model, self, new_id()), config

    def send_message(self, message: Any, config: Any = None) -> Any:
        return self._conversation.send(types.UserContent(parts=message), config or self._default)

    def send_message_stream(self, message: Any, config: Any = None) -> Any:
        content = types.UserContent(parts=message)
        return self._conversation.send(content, config or self._default, stream=True)

    def resume(self, decisions: Decisions, config: Any = None) -> Any:
        """Go on with the message that raised `Paused`, given a decision for any pending id."""
        return self._conversation.resume(decisions, config or self._default)

    def resume_stream(self, decisions: Decisions, config: Any = None) -> Any:
        """`resume`, streamed."""
        return self._conversation.resume(decisions, config or self._default, stream=True)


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
        checked_id("user_id", None if user_id == "" else user_id)
        caller = evolve(self._caller, user_id=user_id, state=freeze_mapping(state), deps=deps)
        return _Client(self._real, caller)

    @property
    def aio(self) -> _AsyncClient:
        return _AsyncClient(self._real.aio, self._caller)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()
