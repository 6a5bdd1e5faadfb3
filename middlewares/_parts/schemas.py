"""Checks a model's text against a JSON Schema or a type."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import isroutine
from itertools import islice
from typing import Any, TypeAlias

from pipeline import freeze

_MAX_PROBLEMS = 10
# Says what is wrong with a text, but quotes no value, as it may end up in a failure's message.
_Problems: TypeAlias = Callable[[str], list[str]]


def read_schema(schema: Any) -> tuple[str, _Problems]:
    """The schema as the model is shown it, and its check."""
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    if isinstance(schema, Mapping):
        return _read_json(json.dumps(freeze(schema), ensure_ascii=False))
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
            return [f"{'.'.join(map(str, ['$', *each['loc']]))}: {each['msg']}" for each in errors]
        return []

    return wanted, problems


@lru_cache(maxsize=64)
def _read_json(wanted: str) -> tuple[str, _Problems]:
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
