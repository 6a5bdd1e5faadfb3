"""One call of a wrapped google-genai client: ask the model, run its functions, and ask again.

The SDK's own loop has no public place between its steps, so it is turned off for this one.
"""

from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from itertools import groupby
from typing import Any

from attrs import Factory, define, frozen
from google.genai import models, types
from pydantic_core import to_json

from pipeline import Paused, resolved
from pipeline.formats.gemini import text_of
from pipeline.hosts.genai.model import (
    Config,
    GeminiRequest,
    Models,
    Response,
    chunk_response,
    parsed,
    respond,
)
from pipeline.hosts.genai.nested import InnerCalls, inside
from pipeline.hosts.genai.pauses import InnerCall, Pause, Pauses, new_ticket
from pipeline.hosts.genai.tools import WaitsInside, answer, check_manual, functions_in, unfinished
from pipeline.hosts.storage import lasting
from pipeline.hosts.streams import Emit, blocking, relayed
from pipeline.hosts.translation import INTERRUPTED, HostTurn, cannot_wait
from pipeline.runtime import Runtime, Spelling, run_blocking
from pipeline.runtime.pauses import Decisions
from pipeline.runtime.services import credentials_key
from pipeline.stores import Store
from pipeline.stores.memory import MemoryCredentials
from pipeline.values.frozen import EMPTY

MAX_CALLS = 10  # The SDK's own default for `maximum_remote_calls`.
_NOT_KEPT = ("parsed", "sdk_http_response", "automatic_function_calling_history")
_UNDECIDED = "The call was not run: the conversation went on without a decision on it."


@frozen
class Caller:
    """The options of `wrap`. It holds the client, which closes its connections once dropped."""

    client: object
    runtime: Runtime
    spelling: Spelling
    app: str
    store: Store
    credentials: MemoryCredentials = Factory(MemoryCredentials)
    user_id: str = ""
    state: Mapping[str, Any] = EMPTY
    deps: Any = None


@define
class _Turn:
    """`history[start]` is the message. `due` are the calls of the last round with no result yet."""

    host: HostTurn
    history: list[types.Content]
    start: int
    due: list[int] = Factory(list)
    ticket: str = ""
    inner: dict[int, list[InnerCall]] = Factory(dict)
    decisions: Decisions = EMPTY  # For the pauses in `inner`.
    pause: Pause | None = None  # What it has ended in.


@define
class Conversation:
    """A session: a chat, or else a single call. It blocks if the SDK's `sdk` does."""

    sdk: Models
    caller: Caller
    model: str = ""
    chat: Any = None
    id: str = ""
    state: Mapping[str, Any] = EMPTY
    pause: Pause | None = None  # A chat's paused turn, which is not yet in its history.

    def send(self, contents: Any, config: Any, *, stream: bool = False) -> Any:
        """What `generate_content` gives. A stream has each response's text, then all the rest."""
        return self._started(partial(self._send, contents, config), stream)

    def resume(self, decisions: Decisions, config: Any, *, stream: bool = False) -> Any:
        """The same, for a turn that paused."""
        return self._started(partial(self._resume, {**decisions}, config), stream)

    def _started(self, turn: Callable[[Emit | None], Any], stream: bool) -> Any:
        is_async = isinstance(self.sdk, models.AsyncModels)
        if not stream:
            return turn(None) if is_async else run_blocking(turn(None))
        chunks = relayed(turn, chunk_response)
        return resolved(chunks) if is_async else blocking(chunks)

    @property
    def _pauses(self) -> Pauses:
        return Pauses(self.caller.store, self.caller.app, self.caller.user_id)

    def _earlier(self) -> list[types.Content]:
        return list(self.chat.get_history(curated=True)) if self.chat else []

    def _begin(self, **options: Any) -> HostTurn:
        caller = self.caller
        run = caller.runtime.begin(
            app=caller.app,
            user_id=caller.user_id,
            session_id=self.id,
            state={**self.state, **caller.state},
            deps=caller.deps,
            services=caller.store,
            scopes=("app", "user"),
            credentials=caller.credentials,
            **options,
        )
        return HostTurn(run, resumes_models=True)

    def _checked(self, given: Any) -> Config:
        config = Config.model_validate(given or {})
        if (config.candidate_count or 1) > 1 or config.should_return_http_response:
            raise ValueError(
                "Layers see one candidate and no raw body, so `candidate_count` over 1 and "
                "`should_return_http_response` would bypass them. Leave these out."
            )
        if not all(isinstance(it, types.Tool) or callable(it) for it in config.tools or ()):
            raise ValueError(
                "An MCP session would bypass the hooks. Call it from a function instead."
            )
        if functions := functions_in(config):
            self.caller.spelling.check([function.name for function in functions])
        elif config.tools:
            check_manual(config, self.caller.runtime.hooks)
        return config

    def _opened(self, contents: list[types.Content]) -> _Turn:
        history = [*self._earlier(), *self._declined(), *contents]
        return _Turn(self._begin(), history, len(history) - 1)

    def _reopened(self, pause: Pause, decisions: Decisions) -> _Turn:
        self.model, self.id, self.state = pause.model, pause.session_id, pause.state
        self.pause, earlier, (own, further) = None, self._earlier(), pause.split(decisions)
        host = self._begin(saved=pause.run, decisions=own)
        host.notes = pause.notes
        history, start = [*earlier, *pause.contents], len(earlier) + pause.start
        return _Turn(host, history, start, pause.due, pause.ticket, pause.inner, further)

    async def _send(self, given: Any, options: Any, emit: Emit | None) -> Response:
        config, contents = self._checked(options), _contents(given)
        if (calls := inside.get()) is None:
            return await self._play(self._opened(contents), config, emit)
        asked = [self.caller.app, self.caller.user_id, self.model, contents]
        call = calls.known_as(sha256(to_json(asked, bytes_mode="base64")).hexdigest())
        if call.response:
            return await self._again(call, contents, config, emit)
        if call.pause:
            whole = {"contents": [*contents, *call.pause.contents], "start": len(contents) - 1}
            turn = self._reopened(call.pause.model_copy(update=whole), calls.decisions)
        else:
            turn = self._opened(contents)
            if len(self._earlier()) == call.after:  # If it failed, its functions do not run again.
                turn.history += call.said
        return await self._play_inside(calls, call, turn, config, emit)

    async def _resume(self, decisions: Decisions, options: Any, emit: Emit | None) -> Response:
        config = self._checked(options)
        pause = await self._pauses.find(decisions, self.id if self.chat else None)
        if pause.due and not functions_in(config):
            raise ValueError("To resume, pass the `config` that has the functions. Nothing ran.")
        pause.check(decisions, self.caller.runtime)
        await self._pauses.take(pause)
        turn = self._reopened(pause, decisions)
        if (calls := inside.get()) is None:
            return await self._play(turn, config, emit)
        return await self._play_inside(calls, calls.paused_as(pause.ticket), turn, config, emit)

    async def _play_inside(
        self, calls: InnerCalls, call: InnerCall, turn: _Turn, config: Config, emit: Emit | None
    ) -> Response:
        """Play a turn that a function asked for, and note what came of it in `call`."""
        with calls.making(call, self._pauses):
            call.after = len(self._earlier())
            try:
                response = await self._play(turn, config, emit)
            finally:
                call.pause = turn.pause
                call.said = [] if turn.pause else turn.history[turn.start + 1 :]
            call.response = response.model_copy(update=dict.fromkeys(_NOT_KEPT))
            call.state = dict(self.state)
            return response

    async def _again(
        self, call: InnerCall, contents: list[types.Content], config: Config, emit: Emit | None
    ) -> Response:
        """The response that a function had got before its pause. A new chat catches up."""
        assert call.response
        if self.chat and call.said and len(self._earlier()) == call.after:
            self.chat.record_history(contents[0], call.said, True)
            self.state = call.state
        response = call.response.model_copy(deep=True)
        response.parsed = parsed(text_of(response), config)
        if emit:
            await emit(response)
        return response

    async def _play(self, turn: _Turn, config: Config, emit: Emit | None) -> Response:
        """The last response. Whatever happens, the functions that ran are in a chat's history."""
        history, run, asked = turn.history, turn.host.run, turn.start + 1
        try:
            response = await self._rounds(turn, config, emit)
        except BaseException:
            await self._record(turn)
            raise
        finally:
            self.state = lasting(run)
        if response is None:
            raise await self._wait(turn)
        automatic = _automatic(config)
        if not (self.chat or automatic.disable or automatic.ignore_call_history):
            response.automatic_function_calling_history = history[:] if history[asked:] else []
        if turn.host.forgettable and not _holds_results(history[turn.start]):
            del history[asked:]
        elif said := _said(response):
            history.append(said)
        await self._record(turn)
        return response

    async def _rounds(self, turn: _Turn, config: Config, emit: Emit | None) -> Response | None:
        """The last response, or `None` for a pause. Each round before it joins the history."""
        history, automatic = turn.history, _automatic(config)
        request = GeminiRequest(self.model, history[:-1] if turn.due else history, config)
        functions = functions_in(config)
        most = automatic.maximum_remote_calls
        while True:
            if turn.due:
                await self._answer(turn, request, config, emit)
                if turn.due:
                    return None
                request.extend(history[-1:])
            try:
                response = await respond(self.sdk, turn.host, request, emit)
            except Paused as pause:
                _check_own(pause, turn)
                return None
            said, wanted = _said(response), response.function_calls
            made = (len(history) - turn.start + 1) // 2
            if not (functions and said and wanted and made < (MAX_CALLS if most is None else most)):
                return response
            # Every call keeps a result, wherever a crash or a cancellation stops this.
            parts = [unfinished(call, INTERRUPTED) for call in wanted]
            history += [said, types.Content(role="user", parts=parts)]
            request.extend([said])
            turn.due = list(range(len(wanted)))

    async def _answer(
        self, turn: _Turn, request: GeminiRequest, config: Config, emit: Emit | None
    ) -> None:
        """Run the calls that are due. Those that pause stay due."""
        said, results = (content.parts or [] for content in turn.history[-2:])
        calls = [part.function_call for part in said if part.function_call]
        functions, seen = functions_in(config), request.ours.messages
        for index in turn.due[:]:
            at = (len(turn.history) - turn.start, index)
            call, inner = calls[index], InnerCalls(turn.inner.get(index, []), turn.decisions)
            if inner.is_undecided:
                continue
            results[index] = unfinished(call, INTERRUPTED)
            try:
                results[index] = await answer(turn.host, functions, call, at, seen, emit, inner)
            except WaitsInside as waits:
                results[index], turn.inner[index] = unfinished(call, _UNDECIDED), waits.args[0]
            except Paused as pause:
                _check_own(pause, turn)
                results[index] = unfinished(call, _UNDECIDED)
            else:
                turn.due.remove(index)
                turn.inner.pop(index, None)
        if turn.host.refusal is not None:
            turn.due.clear()

    async def _wait(self, turn: _Turn) -> Paused:
        """Keep the turn for `resume`, and give what to raise."""
        await self._decline()
        run, kept_from = turn.host.run, turn.start if self.chat else 0
        turn.pause = pause = Pause(
            ticket=turn.ticket or new_ticket(),
            model=self.model,
            session_id=self.id,
            in_chat=self.chat is not None,
            contents=turn.history[kept_from:],
            start=turn.start - kept_from,
            due=turn.due,
            state=dict(self.state),
            run=run.saved(),
            notes=turn.host.notes,
            inner=turn.inner,
        )
        await self._pauses.keep(pause)
        self.pause = pause if self.chat else None
        pending = tuple(pause.pending(self.caller.runtime))
        return Paused(pending[0].reason, pending=pending)

    async def _record(self, turn: _Turn) -> None:
        run = turn.host.run
        if run.anonymous:
            await self.caller.credentials.delete_user(*credentials_key(run.key))
        if run.anonymous and await run.services.list_artifacts(run.key):  # Nobody can ask for them.
            await self.caller.store.delete_session(run.key._replace(user_id=""))
        message, *rest = turn.history[turn.start :]
        if self.chat and rest:
            await self._decline()
            self.chat.record_history(message, rest, True)

    async def _decline(self) -> None:
        """Give up the chat's pause, as the conversation has gone on."""
        declined, pause, self.pause = self._declined(), self.pause, None
        if declined:
            self.chat.record_history(declined[0], declined[1:], True)
        if pause:
            await self._pauses.drop(pause)

    def _declined(self) -> list[types.Content]:
        """What stays of the chat's pause if it is given up. No model gets a message that waits."""
        return self.pause.contents if self.pause and len(self.pause.contents) > 1 else []


def _check_own(pause: Paused, turn: _Turn) -> None:
    if not {one.id for one in pause.pending} <= {one.id for one in turn.host.run.waiting.values()}:
        why = (
            "It paused in a run that this client cannot resume. Call a wrapped client from the "
            "function itself or through `asyncio`, or else catch `Paused` there."
        )
        raise cannot_wait(pause, why) from None


def _automatic(config: Config) -> types.AutomaticFunctionCallingConfig:
    return config.automatic_function_calling or types.AutomaticFunctionCallingConfig()


def _said(response: Response) -> types.Content | None:
    content = response.candidates[0].content if response.candidates else None
    return content if content and content.parts else None


def _holds_results(content: types.Content) -> bool:
    """Whether the caller is answering calls by hand, so that the turn began before this."""
    return any(part.function_response for part in content.parts or ())


def _contents(given: Any) -> list[types.Content]:
    """The contents that the SDK makes of what it is given: loose parts in a row become one."""

    def read(item: Any) -> types.Content | types.Part:
        if isinstance(item, dict) and ("parts" in item or "role" in item):
            return types.Content.model_validate(item)
        if isinstance(item, types.Content):
            return item
        content = types.UserContent(parts=item)
        return content if isinstance(item, list) else content.parts[0]

    def role(item: types.Content | types.Part) -> str | None:
        if isinstance(item, types.Part):
            return "model" if item.function_call else "user"
        return None

    if given is None or given == []:
        raise ValueError("contents are required.")
    contents: list[Any] = []
    for loose, items in groupby(map(read, given if isinstance(given, list) else [given]), role):
        group: Any = list(items)
        contents += [types.Content(role=loose, parts=group)] if loose else group
    return contents
