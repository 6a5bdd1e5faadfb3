"""The context that ADK code is given, and the way that such code is called.

Two of its methods must answer without being awaited, even in an `async def`. So ADK code runs on
a greenlet or a thread, where it can block while the event loop goes on.
"""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import cached_property
from importlib import import_module
from inspect import isawaitable
from typing import Any, NoReturn

from attrs import define, evolve

from pipeline import Context, Media, Paused, ToolResult
from pipeline.agents.turn import Frame, Turn
from pipeline.callbacks.adk.state import State, desk_of
from pipeline.core import bridge
from pipeline.core.blocking import on_thread
from pipeline.values.frozen import EMPTY


def adk_values() -> Any:
    """The module of conversions that needs ADK itself."""
    try:
        return import_module("pipeline.callbacks.adk.values")
    except ModuleNotFoundError as error:
        message = "This needs ADK's own types: pip install 'hookstack[adk]'"
        raise ModuleNotFoundError(message, name=error.name) from None


@define
class Actions:
    """The actions that are carried out. Setting any other raises `AttributeError`."""

    skip_summarization: bool | None = None
    escalate: bool | None = None


class Version(int):
    """An artifact's version, which also passes for a coroutine that gives it."""

    def __await__(self) -> Generator[None, None, int]:
        yield from ()
        return int(self)

    def send(self, _: object) -> NoReturn:
        raise StopIteration(int(self))

    def throw(self, error: BaseException) -> NoReturn:
        raise error

    def close(self) -> None:
        """There is nothing left to stop."""


class AdkContext:
    """Stands for ADK's `CallbackContext` and `ToolContext`. A plain `def` awaits nothing."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._loop = ctx, asyncio.get_running_loop()
        self._awaits = False
        self._saves: list[asyncio.Task[int]] = []
        self._wanted: str | None = None
        self.agent_name, self.invocation_id = ctx.agent_name, ctx.invocation_id
        self.user_id, self.session_id = ctx.user_id, ctx.session_id
        self.function_call_id = ctx.call_id
        self.state, self.actions = State(ctx), Actions()

    @cached_property
    def session(self) -> Any:
        """The session's `id`, `app_name`, `user_id` and `state`."""
        return types.SimpleNamespace(
            id=self.session_id, app_name=self._ctx.app, user_id=self.user_id, state=self.state
        )

    @cached_property
    def user_content(self) -> Any:
        """The message that the agent is acting on."""
        from pipeline.formats.gemini import to_content

        frame = frame_around(self._ctx)
        return to_content(frame.message) if frame else None

    def save_artifact(self, filename: str, artifact: Any, custom_metadata: Any = None) -> Any:
        """Store a `Part`, text or bytes as the file's next version, awaited or not."""
        data, mime_type = artifact, ""
        if blob := getattr(artifact, "inline_data", None):
            data, mime_type = blob.data, blob.mime_type or ""
        elif hasattr(artifact, "text"):
            data = artifact.text
        metadata = custom_metadata or EMPTY
        version = self._wait(
            self._ctx.save_artifact(filename, data, mime_type=mime_type, metadata=metadata)
        )
        if isinstance(version, int):
            return Version(version)
        self._saves.append(task := asyncio.create_task(version))
        return task

    def load_artifact(self, filename: str, version: int | None = None) -> Any:
        """That version of the file as a `Part`, or the latest, or `None`."""
        from pipeline.formats.gemini import to_part

        async def load() -> Any:
            if (it := await self._ctx.load_artifact(filename, version)) is None:
                return None
            part = it.data if isinstance(it.data, str) else Media(it.mime_type, it.data)
            return to_part(part)

        return self._answer(load())

    def list_artifacts(self) -> Any:
        """The names of the session's files and the user's."""
        return self._answer(self._ctx.list_artifacts())

    def search_memory(self, query: str) -> Any:
        """A `SearchMemoryResponse` from the user's other sessions."""

        async def search() -> Any:
            return adk_values().to_memories(await self._ctx.search_memory(query))

        return self._answer(search())

    def request_credential(self, auth_config: Any) -> None:
        """Pause the run when this function returns. It is called again once there is a secret."""
        self._wanted = _credential_name(auth_config)

    def get_auth_response(self, auth_config: Any) -> Any:
        """The user's `AuthCredential` for an `AuthConfig`, their secret for a name, or `None`."""
        try:
            secret = self._wait(self._ctx.credential(_credential_name(auth_config)))
        except Paused:
            return None
        if not isinstance(secret, str):
            secret.close()
            raise RuntimeError("Call get_auth_response in the tool itself, not in a task of its.")
        if isinstance(auth_config, str):
            return secret
        return adk_values().to_credential(auth_config, secret)

    def _answer(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine if self._awaits else self._wait(coroutine)

    def _wait(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Its value; or the coroutine, in a task that ADK code started, which cannot block."""
        if asyncio._get_running_loop() is self._loop:
            return bridge._wait(coroutine)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _credential_name(auth_config: Any) -> str:
    return auth_config if isinstance(auth_config, str) else auth_config.credential_key


def frame_around(ctx: Context) -> Frame | None:
    """The frame of the agent at work, on our own runner."""
    frames = ctx._run.frames if isinstance(ctx._run, Turn) else {}
    paths = (ctx._path[:length] for length in range(len(ctx._path), 0, -1))
    return next((frames[path] for path in paths if path in frames), None)


def with_actions(result: ToolResult, actions: Actions) -> ToolResult:
    """The result, marked as the actions ask."""
    final = bool(actions.skip_summarization)
    value = "" if final and result.value is None else result.value  # Or the reply would be "null".
    return evolve(result, value=value, final=final, ends_loop=bool(actions.escalate))


async def invoke(context: AdkContext, fn: Callable[[], Any], *, threaded: bool = False) -> Any:
    """What `fn` gives, sync or async. Its writes are stored, even if it raises."""
    context._awaits = False
    try:
        # The value comes in a list, so that nothing awaits it but `_stepped`.
        if threaded:
            async with desk_of(context._ctx).sync_tool:
                [value] = await on_thread(lambda _: [fn()], context._ctx)
        else:
            [value] = await bridge.on_greenlet(lambda: [fn()])
        if isawaitable(value):
            context._awaits = True
            value = await _stepped(value)
    finally:
        while context._saves:
            await context._saves.pop()
        await context.state._save()
    if name := context._wanted:
        raise Paused(f"The credential {name!r} is needed.", credential=name)
    return value


@types.coroutine
def _stepped(awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Await it, with each stretch between its own waits on a greenlet, where it may block."""
    steps = awaitable.__await__()

    def advance(step: Callable[[Any], Any], value: Any) -> tuple[bool, Any]:
        try:
            return False, step(value)
        except StopIteration as done:
            return True, done.value

    resume: tuple[Callable[[Any], Any], Any] = (steps.send, None)
    while True:
        finished, value = yield from bridge.on_greenlet(advance, *resume).__await__()
        if finished:
            return value
        try:
            resume = steps.send, (yield value)
        except BaseException as error:
            resume = steps.throw, error
