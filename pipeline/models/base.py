"""What the built-in models share: streaming, the timeout, counting spend, and failing as values."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from math import inf
from time import monotonic
from typing import Self, TypeAlias

from attrs import define, evolve
from returns.result import Failure, Success

from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.formats.settings import known_settings
from pipeline.values.failures import HookError, ModelError
from pipeline.values.fences import is_json, unfenced
from pipeline.values.messages import TextChunk, Thought
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE, Usage

# New text as it comes, and last the response.
Pieces: TypeAlias = AsyncGenerator[str | ModelResponse, None]

TIMEOUT = 300.0


@define
class Bill:
    """What one call has cost so far. A call can take several requests."""

    model: str
    usage: Usage = NO_USAGE
    _earlier: Usage = NO_USAGE

    def next_request(self) -> None:
        """Count from here on in addition to what was noted."""
        self._earlier = self.usage

    def note(self, usage: Usage, model: str | None = None) -> None:
        """Take the running total of the request that is under way, and who is answering it."""
        self.usage, self.model = self._earlier + usage, model or self.model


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

    @property
    @abstractmethod
    def provider(self) -> str:
        """Whose API it speaks, as OpenTelemetry names it."""

    @property
    def base_url(self) -> str:
        """Where calls go, or "" for the provider's own address."""
        return ""

    def with_name(self, name: str) -> Self:
        """Another model of the same provider, with the same options and connections."""
        other = copy(self)
        other.name = name
        return other

    async def __call__(self, ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        if ctx.host is not None:  # It stands in for a framework's model.
            request = evolve(request, settings=known_settings(request.settings))
        bill, patience = Bill(self.name), self.timeout or inf
        answer = self._answer(request, ctx.streaming, bill)
        try:
            async with aclosing(answer) as pieces:
                while True:
                    started = monotonic()
                    piece = await self._next(pieces, patience)
                    patience -= monotonic() - started  # A slow reader's time does not count.
                    if not isinstance(piece, str):
                        return self._outcome(piece, bill)
                    await ctx.send(TextChunk(piece))
        finally:
            ctx.spend(bill.usage, bill.model)  # What was blocked or cancelled is billed too.

    async def _next(self, pieces: Pieces, seconds: float) -> str | ModelResponse | HookError:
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

    def _outcome(self, answer: ModelResponse | HookError, bill: Bill) -> Outcome[ModelResponse]:
        if isinstance(answer, HookError):
            failure = answer
        elif answer.text.strip() or not all(
            isinstance(part, str | Thought) for part in answer.message.parts
        ):
            return Success(evolve(answer, usage=bill.usage, model=bill.model))
        elif answer.finish_reason == "length":
            failure = ModelError(
                f"{self.name} ran out of tokens before it answered. Allow it more."
            )
        else:
            failure = ModelError(f"{self.name} gave an empty answer.", retryable=True)
        return Failure(evolve(failure, usage=bill.usage))

    @abstractmethod
    def _answer(self, request: ModelRequest, streamed: bool, bill: Bill) -> Pieces:
        """The answer, with its cost noted on `bill` as it grows. It may raise."""

    @abstractmethod
    def _explain(self, error: Exception) -> HookError:
        """The failure for what `_answer` raised."""


async def as_json(pieces: Pieces) -> Pieces:
    """An answer that is to be JSON, without what a model wrote round it.

    It streams only if it begins as an object or a list, as any other beginning may have to go.
    """
    start = ""
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, ModelResponse):
                is_final = start.lstrip()[:1] in ("{", "[") or piece.message.tool_calls
                yield piece if is_final else _bare(piece)
            elif not start.strip():
                start += piece
                if start.lstrip()[:1] in ("{", "["):
                    yield start
            elif start.lstrip()[0] in "{[":
                yield piece


def _bare(response: ModelResponse) -> ModelResponse:
    # A model that runs its provider's tools may talk between them.
    texts = [part for part in response.message.parts if isinstance(part, str) and part.strip()]
    found = next(filter(is_json, map(unfenced, [response.text, *texts[-1:]])), response.text)
    return evolve(response, message=response.message.with_text(str(found)))
