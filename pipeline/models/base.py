"""What the built-in models share: streaming, the timeout, counting spend, and failing as values."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Container, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import copy
from functools import lru_cache
from importlib.util import find_spec
from math import inf
from time import monotonic
from typing import Any, Self, TypeAlias, TypeVar

from attrs import evolve
from returns.result import Failure, Success

from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.values.failures import HookError, ModelError
from pipeline.values.folds import incremental
from pipeline.values.frozen import thaw
from pipeline.values.messages import Message, TextChunk
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE, Usage

T = TypeVar("T")
Pieces: TypeAlias = AsyncGenerator[str | Usage | ModelResponse, None]

logger = logging.getLogger("pipeline.models")

TIMEOUT = 300.0
# After a handoff the last message may be a model's, which providers refuse or take as a prefill.
NUDGE = "Continue."
_TOKEN_LIMITS = {"max_output_tokens", "max_completion_tokens", "max_new_tokens", "max_tokens"}


class BuiltIn(ABC):
    """A model that a subclass completes with `_answer` and `_explain`."""

    def __init__(self, name: str, timeout: float | None) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"{type(self).__name__} needs the name of a model, as a str.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError("`timeout` must be a number of seconds over 0, or None for no limit.")
        self.name, self.timeout = name.strip(), timeout

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def with_name(self, name: str) -> Self:
        """Another model of the same provider, with the same options and connections."""
        other = copy(self)
        other.name = name
        return other

    async def __call__(self, ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        usage, patience = NO_USAGE, self.timeout or inf
        try:
            async with aclosing(self._answer(request, ctx.streaming)) as pieces:
                while True:
                    started = monotonic()
                    piece = await self._next(pieces, patience)
                    patience -= monotonic() - started  # A slow reader's time does not count.
                    match piece:
                        case str():
                            await ctx.send(TextChunk(piece))
                        case Usage():
                            usage = piece
                        case ModelResponse():
                            usage = piece.usage
                            return Success(piece)
                        case HookError():
                            return Failure(evolve(piece, usage=usage))
        finally:
            ctx.spend(usage)  # What was blocked, broken off or cancelled is billed too.

    async def _next(self, pieces: Pieces, seconds: float) -> object:
        try:
            async with asyncio.timeout(None if seconds == inf else seconds) as limit:
                return await anext(pieces)
        except HookError as failure:
            return failure
        except Exception as error:
            if not limit.expired():
                return self._explain(error)
            message = f"{self.name} did not finish within its `timeout` of {self.timeout:g} s."
            return ModelError(message, retryable=True)

    def _response(self, message: Message, usage: Usage, finish: str) -> ModelResponse:
        """The response, unless the message says and does nothing."""
        if message.text.strip() or message.tool_calls:
            return ModelResponse(message, usage, finish)
        if finish == "length":
            raise ModelError(f"{self.name} ran out of tokens before it answered. Allow it more.")
        raise ModelError(f"{self.name} gave an empty answer.", retryable=True)

    @abstractmethod
    def _answer(self, request: ModelRequest, streamed: bool) -> Pieces:
        """New text and the usage so far, as they come, and last the response. It may raise."""

    @abstractmethod
    def _explain(self, error: Exception) -> HookError:
        """The failure for what `_answer` raised."""


def require(extra: str, *modules: str) -> None:
    """Refuse to go on without an extra, which is not imported here."""
    for name in modules:
        if find_spec(name) is None:
            message = f"This model needs {name}: pip install 'hookstack[{extra}]'"
            raise ModuleNotFoundError(message, name=name)


def own_settings(settings: Mapping[str, Any], known: Container[str], limit: str) -> dict[str, Any]:
    """The settings that a provider knows. The rest may be meant for another, such as a fallback.

    A cap on output is never dropped: any provider's name for it becomes `limit`.
    """
    own: dict[str, Any] = {}
    for name, value in settings.items():
        if name in known:
            own[name] = thaw(value)
        elif name in _TOKEN_LIMITS:
            own.setdefault(limit, value)
        else:
            _warn_once(name)
    return own


@lru_cache(256)
def _warn_once(name: str) -> None:
    logger.warning("The setting %r was left out for a model whose provider does not have it.", name)


def each_once(convert: Callable[[Message], Iterable[T]]) -> Callable[[Sequence[Message]], list[T]]:
    """A function that gives all that a history converts to, and converts only its new messages."""
    linked: Callable[[Sequence[Message]], Any] = incremental(
        lambda earlier, message: (earlier, list(convert(message))), ()
    )

    def converted(messages: Sequence[Message]) -> list[T]:
        items: list[T] = []
        link = linked(messages)
        while link:
            link, latest = link
            items += reversed(latest)
        return items[::-1]

    return converted
