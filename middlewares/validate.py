"""Asks a model again until its answer fits a schema."""

from typing import Any

from attrs import evolve
from returns.result import Failure, Success

from middlewares._parts.options import check_counts
from middlewares._parts.schemas import read_schema
from middlewares.pii.placeholders import unmasked
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Outcome,
    Usage,
    describe,
    unfenced,
)

__all__ = ["validate"]


def validate(schema: Any = None, *, attempts: int = 3) -> Layer[ModelRequest, ModelResponse]:
    """Show the model what is wrong with its answer and ask again, up to `attempts` calls in all.

    `schema` is a JSON Schema, or a type that pydantic can read. By default it is the request's
    `output_schema`. A code fence round the JSON is removed, and an answer that calls a tool passes.
    Rejected answers are neither streamed nor stored. If none fits, the result is a `ModelError`.
    """
    check_counts(attempts=attempts)
    own = None if schema is None else read_schema(schema)

    @describe(
        "validate",
        {"attempts": attempts},
        points=["model"],
        inside={"trim": "a correction would count as a new turn, and could push out the question"},
    )
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        if own is None and request.output_schema is None:
            message = "validate has no schema. Pass it one, or give the agent an output_type."
            return Failure(Crashed(message, layer="validate"))
        wanted, find_problems = own or read_schema(request.output_schema)
        usage = Usage()
        for _ in range(attempts):
            result = await next(ctx, request)
            if isinstance(result, Failure):
                return result
            response = result.unwrap()
            usage += response.usage
            if response.message.tool_calls:
                return Success(evolve(response, usage=usage))
            answer = response.map_text(unfenced)
            if not (problems := "; ".join(find_problems(unmasked(ctx, answer.text)))):
                return Success(evolve(answer, usage=usage))
            problems = ctx.conceal(problems)  # A path may hold a key that is masked.
            correction = Message.user(
                f"That answer is invalid: {problems}. Answer again, with nothing but JSON that "
                f"fits this schema: {wanted}"
            )
            request = evolve(request, messages=(*request.messages, response.message, correction))
        return Failure(ModelError(f"No answer fitted the schema in {attempts} tries: {problems}."))

    return layer
