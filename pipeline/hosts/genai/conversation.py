"""One call of a wrapped google-genai client: ask the model, run its functions, and ask again.

The SDK's own loop has no public place between its steps, so it is turned off for this one.
"""

from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import Any

from attrs import define, field, frozen
from google.genai import models, types

from pipeline.core.blocking import resolved, run_blocking
from pipeline.core.hooks import Hooks
from pipeline.hosts.genai.model import Config, Models, Response, chunk_response, respond
from pipeline.hosts.genai.tools import answer, functions_in, told
from pipeline.hosts.shared import INTERRUPTED, Emit, HostCall, Invocation, blocking, relayed
from pipeline.hosts.shared.gemini import GeminiRequest
from pipeline.stores import Store
from pipeline.values.frozen import EMPTY
from pipeline.values.ids import new_id
from pipeline.values.storage import SessionKey

MAX_CALLS = 10  # The SDK's own default for `maximum_remote_calls`.


@frozen
class Caller:
    """The options of `wrap`. It holds the client, which closes its connections once dropped."""

    client: object
    hooks: Hooks
    app: str
    store: Store | None
    user_id: str = ""
    state: Mapping[str, Any] = EMPTY
    deps: Any = None


@define
class Conversation:
    """A session: a chat, or else a single call. It blocks if the SDK's `sdk` does."""

    sdk: Models
    caller: Caller
    model: str
    chat: Any = None
    state: Mapping[str, Any] = EMPTY
    id: str = field(factory=new_id)

    def whole(self, contents: Any, config: Any) -> Any:
        """What `generate_content` gives."""
        turn = self._turn(contents, config, None)
        return turn if isinstance(self.sdk, models.AsyncModels) else run_blocking(turn)

    def stream(self, contents: Any, config: Any) -> Any:
        """What `generate_content_stream` gives: each response's text, and then all the rest."""
        chunks = relayed(partial(self._turn, contents, config), chunk_response)
        return resolved(chunks) if isinstance(self.sdk, models.AsyncModels) else blocking(chunks)

    async def _turn(self, contents: Any, given: Any, emit: Emit | None) -> Response:
        config, caller, chat = _checked(given), self.caller, self.chat
        history = [*(chat.get_history(curated=True) if chat else ()), *_contents(contents)]
        key, asked = SessionKey(caller.app, caller.user_id, self.id), len(history)
        call = HostCall(
            caller.hooks, "genai", key, Invocation(self.state), store=caller.store, deps=caller.deps
        )
        await call.begin(caller.state)
        try:
            response = await self._rounds(call, history, config, emit)
            automatic = _automatic(config)
            if not (chat or automatic.disable or automatic.ignore_call_history):
                response.automatic_function_calling_history = history[:] if history[asked:] else []
            if call.forgettable and not _holds_results(history[asked - 1]):
                del history[asked:]
            elif said := _said(response):
                history.append(said)
            return response
        finally:
            self.state = call.invocation.state
            if chat and history[asked:]:  # After a failure too, as the functions did run.
                chat.record_history(history[asked - 1], history[asked:], True)

    async def _rounds(
        self, call: HostCall, history: list[types.Content], config: Config, emit: Emit | None
    ) -> Response:
        """The last response. Each round of function calls before it is added to `history`."""
        request, automatic = GeminiRequest(self.model, history, config), _automatic(config)
        functions = {} if automatic.disable else functions_in(config)
        left = (
            MAX_CALLS if automatic.maximum_remote_calls is None else automatic.maximum_remote_calls
        )
        while True:
            response = await respond(self.sdk, call, request, emit)
            said, wanted, left = _said(response), response.function_calls, left - 1
            if not (functions and said and wanted and left > 0):
                return response
            # Every call keeps a result, wherever a crash or a cancellation stops this.
            results = types.Content(role="user")
            results.parts = [told(it, INTERRUPTED) for it in wanted]
            history += [said, results]
            for at, function_call in enumerate(wanted):
                results.parts[at] = await answer(call, functions, function_call, emit)
            request.extend([said, results])


def _automatic(config: Config) -> types.AutomaticFunctionCallingConfig:
    return config.automatic_function_calling or types.AutomaticFunctionCallingConfig()


def _said(response: Response) -> types.Content | None:
    content = response.candidates[0].content if response.candidates else None
    return content if content and content.parts else None


def _holds_results(content: types.Content) -> bool:
    """Whether the caller is answering calls by hand, so that the turn began before this."""
    return any(part.function_response for part in content.parts or ())


def _checked(given: Any) -> Config:
    config = Config.model_validate(given or {})
    if (config.candidate_count or 1) > 1 or config.should_return_http_response:
        raise ValueError(
            "Layers see one candidate and no raw body, so `candidate_count` over 1 and "
            "`should_return_http_response` would bypass them. Leave these out."
        )
    if not all(isinstance(it, types.Tool) or callable(it) for it in config.tools or ()):
        raise ValueError("An MCP session would bypass the hooks. Call it from a function instead.")
    return config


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
