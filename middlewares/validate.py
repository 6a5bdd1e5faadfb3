"""Asks a model again until its answer fits a schema."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import isroutine
from itertools import islice
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure, Success

from middlewares._amounts import check_counts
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
    freeze,
)

__all__ = ["validate"]

_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)
_MAX_PROBLEMS = 10
# Says what is wrong with a text, but quotes no value, as it may end up in a failure's message.
_Problems: TypeAlias = Callable[[str], list[str]]


def validate(schema: Any = None, *, attempts: int = 3) -> Layer[ModelRequest, ModelResponse]:
    """Show the model what is wrong with its answer and ask again, up to `attempts` calls in all.

    `schema` is a JSON Schema, or a type that pydantic can read. By default it is the request's
    `output_schema`. A code fence round the JSON is removed, and an answer that calls a tool passes.
    Rejected answers are neither streamed nor stored. If none fits, the result is a `ModelError`.
    """
    check_counts(attempts=attempts)
    given = None if schema is None else _read(schema)

    @describe(
        "validate",
        {"attempts": attempts},
        points=["model"],
        inside={"trim": "a correction would count as a new turn, and could push out the question"},
    )
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        if given is None and request.output_schema is None:
            message = "validate has no schema. Pass it one, or give the agent an output_type."
            return Failure(Crashed(message, layer="validate"))
        wanted, find_problems = given or _read(request.output_schema)
        usage = Usage()
        for _ in range(attempts):
            result = await next(ctx, request)
            if isinstance(result, Failure):
                return result
            response = result.unwrap()
            usage += response.usage
            if response.message.tool_calls:
                return Success(evolve(response, usage=usage))
            answer = response.map_text(_unfenced)
            if not (problems := "; ".join(find_problems(answer.text))):
                return Success(evolve(answer, usage=usage))
            correction = Message.user(
                f"That answer is invalid: {problems}. Answer again, with nothing but JSON that "
                f"fits this schema: {wanted}"
            )
            request = evolve(request, messages=(*request.messages, response.message, correction))
        return Failure(ModelError(f"No answer fitted the schema in {attempts} tries: {problems}."))

    return layer


def _unfenced(text: str) -> str:
    return fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text


def _read(schema: Any) -> tuple[str, _Problems]:
    """The schema as the model is shown it, and its check."""
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    if isinstance(schema, Mapping):
        return _read_schema(json.dumps(freeze(schema), ensure_ascii=False))
    unfit = TypeError("`schema` must be a JSON Schema dict, or a type such as a dataclass.")
    if isinstance(schema, str) or isroutine(schema):  # Pydantic would evaluate it, or call it.
        raise unfit
    try:
        adapter = TypeAdapter(schema)
        wanted = json.dumps(adapter.json_schema(), ensure_ascii=False)
    except PydanticUserError as error:
        raise unfit from error

    def problems(text: str) -> list[str]:
        try:
            adapter.validate_json(text)
        except ValidationError as error:
            errors = error.errors(include_input=False)[:_MAX_PROBLEMS]
            return [f"{'.'.join(map(str, ['$', *it['loc']]))}: {it['msg']}" for it in errors]
        return []

    return wanted, problems


@lru_cache(maxsize=64)
def _read_schema(wanted: str) -> tuple[str, _Problems]:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from pydantic_core import from_json
    from referencing import Registry

    schema = json.loads(wanted)
    dialect = validators.validator_for(schema, Draft202012Validator)
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"The schema of validate is invalid: {error.message}") from None
    # An empty registry fetches no `$ref`.
    validator = dialect(schema, registry=Registry(), format_checker=dialect.FORMAT_CHECKER)

    def problems(text: str) -> list[str]:
        try:
            value = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            return [f"it is not JSON ({error})"]
        return [
            f"{error.json_path} does not satisfy {error.validator}: {error.validator_value}"
            for error in islice(validator.iter_errors(value), _MAX_PROBLEMS)
        ]

    return wanted, problems
