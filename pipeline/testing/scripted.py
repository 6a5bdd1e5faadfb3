"""A model that says what it is told to."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure, Result, Success

from pipeline.core.blocking import resolved
from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.values.failures import HookError, ModelError
from pipeline.values.messages import Message, Part, TextChunk
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE, Usage

Answer: TypeAlias = (
    Part | Message | ModelResponse | Exception | Outcome[ModelResponse] | Sequence[Part | Exception]
)


class Scripted:
    """A model that gives its answers in order, and keeps its `requests`.

    An answer is text, a `ToolCall`, a `Message`, a `ModelResponse`, a failure, a `Result`, another
    exception to raise, or a function of the request that gives one of those. A list is one answer
    in pieces: its strings are the chunks, and a failure in it breaks the stream off there. With
    `repeat`, the script loops.
    """

    def __init__(
        self,
        *answers: Answer | Callable[[ModelRequest], Any],
        name: str = "scripted",
        usage: Usage = NO_USAGE,
        repeat: bool = False,
    ) -> None:
        self.name = name
        self.requests: list[ModelRequest] = []
        self._answers, self._usage, self._repeat = answers, usage, repeat

    def __repr__(self) -> str:
        return f"Scripted({self.name!r})"

    async def __call__(self, ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        index, total = len(self.requests), len(self._answers)
        self.requests.append(request)
        if index >= total and not (self._repeat and total):
            return Failure(
                ModelError(
                    f"{self.name} has {total} answers and was called {index + 1} times. Give it "
                    "more, each as an argument of its own, or pass repeat=True."
                )
            )
        answer: Any = self._answers[index % total]
        if callable(answer):
            answer = await resolved(answer(request))
        result = await play(ctx, answer, self._usage)
        if not isinstance(answer, ModelResponse | Result):
            result = result.map(lambda response: evolve(response, model=self.name))
        if isinstance(result, Success) and (usage := result.unwrap().usage) is not NO_USAGE:
            ctx.spend(usage, result.unwrap().model)
        return result


async def play(ctx: Context, answer: Answer, usage: Usage = NO_USAGE) -> Outcome[ModelResponse]:
    """Stream an answer, and give it whole."""
    if isinstance(answer, Result):
        answer = answer.unwrap() if isinstance(answer, Success) else answer.failure()
    if isinstance(answer, Message):
        answer = ModelResponse(answer, usage)
    pieces: Any = answer.message.parts if isinstance(answer, ModelResponse) else answer
    parts: list[Part] = []
    for piece in pieces if isinstance(pieces, list | tuple) else [pieces]:
        if isinstance(piece, BaseException):
            return failed(piece)
        if isinstance(piece, str):
            await ctx.send(TextChunk(str(piece)))
        if parts and type(piece) is str and type(last := parts[-1]) is str:
            parts[-1] = last + piece
        else:
            parts.append(piece)
    if isinstance(answer, ModelResponse):
        return Success(answer)
    return Success(ModelResponse(Message.model(*parts), usage))


def failed(error: BaseException) -> Outcome[Any]:
    """A failure as a result. Any other exception is raised, as a broken handler would."""
    if isinstance(error, HookError):
        return Failure(error)
    raise error
