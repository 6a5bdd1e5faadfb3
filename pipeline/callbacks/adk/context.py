"""The context that ADK code is given, and the way that such code is called.

Two of its methods must answer without being awaited, even in an `async def`. So ADK code runs on
a greenlet or a thread, where it can block while the event loop goes on.
"""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from copy import copy
from functools import cached_property
from importlib import import_module
from inspect import isawaitable
from typing import Any, NoReturn

from attrs import define, evolve

from pipeline import Context, Crashed, Media, Paused, Set, ToolResult, thaw
from pipeline.agents.turn import turn_of
from pipeline.callbacks.adk.state import State, desk_of
from pipeline.runtime import on_greenlet, on_thread, wait
from pipeline.values.effects import TURN
from pipeline.values.extras import require
from pipeline.values.frozen import EMPTY


def adk_values() -> Any:
    """The module of conversions that needs ADK itself."""
    require("google.adk", "adk")
    return import_module("pipeline.callbacks.adk.values")


@define
class Actions:
    """The actions that are carried out. Setting any other raises `AttributeError`."""

    skip_summarization: bool | None = None
    escalate: bool | None = None
    transfer_to_agent: str | None = None
    transfer_reason: str | None = None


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
    """Stands for ADK's `CallbackContext` and `ToolContext`. A plain `def` awaits nothing.

    Inside ADK, callbacks are `shown` its own context instead, which forgives the same.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx, self._loop = ctx, asyncio.get_running_loop()
        self._awaits = False
        self._saves: list[asyncio.Task[int]] = []
        self._pause: Paused | None = None
        self._question: Any = None
        self.agent_name, self.invocation_id = ctx.agent_name, ctx.invocation_id
        self.user_id, self.session_id = ctx.user_id, ctx.session_id
        self.function_call_id = ctx.final and (ctx.final.call.id or ctx.call_id)
        self.state = State(ctx)
        is_adks = hasattr(ctx.host, "get_invocation_context") and not ctx.rehearsal
        self.own: Any = ctx.host if is_adks else None
        self.actions: Any = ctx.host.actions if is_adks else Actions()

    @cached_property
    def shown(self) -> Any:
        """What a callback is given."""
        if self.own is None:
            return self
        shown = copy(self.own)  # It shares the original's state and actions.
        shown.save_artifact = lambda *args, **named: self._saving(
            self.own.save_artifact(*args, **named)
        )
        for name in "load_artifact", "list_artifacts", "search_memory":
            setattr(shown, name, self._forgiving(getattr(self.own, name)))
        return shown

    def _forgiving(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **named: self._answer(method(*args, **named))

    @cached_property
    def session(self) -> Any:
        """The session's `id`, `app_name`, `user_id`, `state` and `events`."""
        return _Session(self)

    @cached_property
    def user_content(self) -> Any:
        """The message that the agent is acting on."""
        from pipeline.formats.gemini import to_content

        return self.ctx.message and to_content(self.ctx.message)

    @cached_property
    def _invocation_context(self) -> Any:
        """Private in ADK, but Google's own samples use it."""
        return _Invocation(self)

    def get_invocation_context(self) -> Any:
        """The session, the agent, the ids and the memory service."""
        return self._invocation_context

    def add_session_to_memory(self, session: object = None) -> Any:
        """Our stores search all of a user's sessions, so there is nothing to add."""
        return self._answer(asyncio.sleep(0))

    def request_confirmation(self, *, hint: str | None = None, payload: Any = None) -> None:
        """Pause the run when this function returns. It is called again once a person approves."""
        if self.function_call_id is None:
            raise ValueError("request_confirmation works only in a tool call.")
        self._pause = Paused(hint or "This call needs a person's confirmation.")
        self._question = Set(self._asked, {"hint": self._pause.message, "payload": payload})

    @property
    def _asked(self) -> str:
        return f"{TURN}confirmation:{self.ctx.call_key}"

    @property
    def tool_confirmation(self) -> Any:
        """The answer to `request_confirmation`, with the payload as it was asked, or `None`."""
        asked = self.ctx.latest().state.get(self._asked)
        if not asked or all(decided.reason != asked["hint"] for decided in self.ctx.decisions):
            return None
        return types.SimpleNamespace(confirmed=True, **thaw(asked))

    def save_artifact(self, filename: str, artifact: Any, custom_metadata: Any = None) -> Any:
        """Store a `Part`, text or bytes as the file's next version, awaited or not."""
        data, mime_type = artifact, ""
        if blob := getattr(artifact, "inline_data", None):
            data, mime_type = blob.data, blob.mime_type or ""
        elif hasattr(artifact, "text"):
            data = artifact.text
        metadata = custom_metadata or EMPTY
        return self._saving(
            self.ctx.save_artifact(filename, data, mime_type=mime_type, metadata=metadata)
        )

    def _saving(self, saving: Coroutine[Any, Any, int]) -> Any:
        version = self.wait(saving)
        if isinstance(version, int):
            return Version(version)
        self._saves.append(task := asyncio.create_task(version))
        return task

    def load_artifact(self, filename: str, version: int | None = None) -> Any:
        """That version of the file as a `Part`, or the latest, or `None`."""
        from pipeline.formats.gemini import to_part

        async def load() -> Any:
            if (it := await self.ctx.load_artifact(filename, version)) is None:
                return None
            part = it.data if isinstance(it.data, str) else Media(it.mime_type, it.data)
            return to_part(part)

        return self._answer(load())

    def list_artifacts(self) -> Any:
        """The names of the session's files and the user's."""
        return self._answer(self.ctx.list_artifacts())

    def search_memory(self, query: str) -> Any:
        """A `SearchMemoryResponse` from the user's other sessions."""

        async def search() -> Any:
            return adk_values().to_memories(await self.ctx.search_memory(query))

        return self._answer(search())

    def request_credential(self, auth_config: Any) -> None:
        """Pause the run when this function returns. It is called again once there is a secret."""
        name = _credential_name(auth_config)
        self._pause = Paused(f"The credential {name!r} is needed.", credential=name)

    def get_auth_response(self, auth_config: Any) -> Any:
        """The user's `AuthCredential` for an `AuthConfig`, their secret for a name, or `None`."""
        try:
            secret = self.wait(self.ctx.credential(_credential_name(auth_config)))
        except Paused:
            return None
        if not isinstance(secret, str):
            secret.close()
            raise RuntimeError("Call get_auth_response in the tool itself, not in a task of its.")
        if isinstance(auth_config, str):
            return secret
        return adk_values().to_credential(auth_config, secret)

    def _answer(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine if self._awaits else self.wait(coroutine)

    def wait(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Its value; or the coroutine, in a task that ADK code started, which cannot block."""
        if asyncio._get_running_loop() is self._loop:
            return wait(coroutine)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def invoke(self, fn: Callable[[], Any], *, threaded: bool = False) -> Any:
        """What `fn` gives, sync or async. Its writes are stored, even if it raises."""
        self._awaits = False
        try:
            # The value comes in a list, so that nothing awaits it but `_stepped`.
            if threaded:
                async with desk_of(self.ctx).sync_tool:
                    [value] = await on_thread(lambda _: [fn()], self.ctx)
            else:
                [value] = await on_greenlet(lambda: [fn()])
            if isawaitable(value):
                self._awaits = True
                value = await _stepped(value)
        finally:
            while self._saves:
                await self._saves.pop()
            await (self.ctx.apply() if self.own else self.state.save())
        if self._question:
            await self.ctx.apply(self._question)
        if self._pause:
            raise self._pause
        return value

    def transfer(self) -> str | None:
        """The agent that `actions.transfer_to_agent` names, if it is for us to hand over."""
        if self.own or not (target := self.actions.transfer_to_agent):
            return None
        handoffs = getattr(self.ctx.agents.get(self.agent_name), "handoffs", ())
        if target not in [getattr(agent, "name", agent) for agent in handoffs]:
            raise Crashed(
                f"`actions.transfer_to_agent` names {target!r}, to which {self.agent_name} cannot "
                "hand over. Add it to that agent's `handoffs`."
            )
        return str(target)

    def steer(self) -> None:
        """Have our runner carry out `escalate` and `transfer_to_agent`."""
        target, turn = self.transfer(), turn_of(self.ctx)
        if turn and target:
            turn.handovers[self.agent_name] = target
        if turn and self.actions.escalate:
            turn.end_loop(self.ctx)

    def with_actions(self, result: ToolResult) -> ToolResult:
        """A tool's result, marked as the actions ask. ADK carries out its own."""
        if self.own:
            return result
        self.steer()
        final = bool(self.actions.skip_summarization and not self.actions.transfer_to_agent)
        value = "" if final and result.value is None else result.value  # Or the reply is "null".
        return evolve(result, value=value, final=final, ends_loop=bool(self.actions.escalate))


class _Session:
    def __init__(self, context: AdkContext) -> None:
        self._ctx = ctx = context.ctx
        self.id, self.app_name, self.user_id = ctx.session_id, ctx.app, ctx.user_id
        self.state = context.state

    @cached_property
    def events(self) -> Any:
        return adk_values().to_events(self._ctx)


class _Invocation:
    """What can be read of ADK's `InvocationContext`. A write would be lost, so it raises."""

    def __init__(self, context: AdkContext) -> None:
        ctx = context.ctx
        memory = types.SimpleNamespace(
            add_session_to_memory=context.add_session_to_memory,
            search_memory=lambda *, app_name, user_id, query: context.search_memory(query),
        )
        vars(self).update(
            session=context.session,
            app_name=ctx.app,
            user_id=ctx.user_id,
            invocation_id=ctx.invocation_id,
            user_content=context.user_content,
            agent=ctx.agents.get(ctx.agent_name) or types.SimpleNamespace(name=ctx.agent_name),
            branch=None,
            memory_service=memory,
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Outside ADK, setting the invocation's `{name}` would do nothing.")


def _credential_name(auth_config: Any) -> str:
    return auth_config if isinstance(auth_config, str) else auth_config.credential_key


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
        finished, value = yield from on_greenlet(advance, *resume).__await__()
        if finished:
            return value
        try:
            resume = steps.send, (yield value)
        except BaseException as error:
            resume = steps.throw, error
