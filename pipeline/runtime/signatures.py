"""From type hints and docstrings to JSON Schema, and from a model's JSON back to typed values.

This imports pydantic, so it is loaded when the first tool or output type is built.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple, get_type_hints

import docstring_parser
from pydantic import (
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.json_schema import GenerateJsonSchema

from pipeline.core.layer import name_of
from pipeline.values.failures import Crashed, ModelError, ToolError
from pipeline.values.frozen import freeze_mapping, thaw


class Signature(NamedTuple):
    """`parse` turns a call's arguments into keyword arguments, or raises `ToolError`."""

    description: str
    schema: Mapping[str, Any]
    parse: Callable[[Mapping[str, Any]], dict[str, Any]]
    takes_ctx: bool


class OutputType(NamedTuple):
    """`parse` turns a reply's text into the type, or raises `ModelError`."""

    schema: Mapping[str, Any]
    parse: Callable[[str], Any]


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the field's name, and costs tokens.


def _problems(error: ValidationError) -> str:
    # Without the values, which may be secrets or may have been masked.
    problems = error.errors(include_input=False)[:10]
    return "; ".join(f"{'.'.join(map(str, p['loc'])) or 'value'}: {p['msg']}" for p in problems)


def _hints(fn: Callable[..., Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """The hints of these parameters alone: that of `ctx` may be imported for type checks only."""
    holder = lambda: None  # noqa: E731
    holder.__annotations__ = {
        p.name: p.annotation for p in parameters if p.annotation is not p.empty
    }
    namespace = vars(inspect.getmodule(fn) or inspect)
    return get_type_hints(holder, getattr(fn, "__globals__", namespace), include_extras=True)


def read_signature(fn: Callable[..., Any]) -> Signature:
    """What a model needs to call `fn`, and what checks the call."""
    declared = inspect.signature(fn).parameters
    bound = fn.keywords if isinstance(fn, partial) else {}
    original = inspect.unwrap(fn.func if isinstance(fn, partial) else fn)
    doc = docstring_parser.parse(inspect.getdoc(original) or "")
    notes = {param.arg_name: param.description for param in doc.params}
    parameters = [p for p in declared.values() if p.name != "ctx" and p.name not in bound]
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    parameters = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters):
        raise TypeError(f"The tool {name_of(fn)} is called by keyword. Remove its *args or `/`.")

    # Fields go by aliases, so that a parameter may be called `json`, `schema` or `_id`.
    names = {f"p{index}": p.name for index, p in enumerate(parameters)}
    try:
        hints = _hints(original, parameters)
        fields: dict[str, Any] = {}
        for slot, p in zip(names, parameters, strict=True):
            note: dict[str, Any] = {"description": notes[p.name]} if notes.get(p.name) else {}
            hint = Annotated[hints.get(p.name, Any), Field(alias=p.name, **note)]  # type: ignore[valid-type]
            fields[slot] = (hint, ... if p.default is p.empty else p.default)
        config = ConfigDict(extra="allow" if open_ended else "forbid")
        model = create_model("Arguments", __config__=config, **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except (NameError, PydanticUserError) as error:
        raise TypeError(
            f"The type hints of the tool {name_of(fn)} cannot be read as JSON Schema. Use plain "
            "types, dataclasses or pydantic models defined at module level. For live objects, "
            "add a `ctx` parameter and read `ctx.deps`."
        ) from error
    del schema["title"]
    validate = model.__pydantic_validator__.validate_python
    reserved = {"ctx", *bound}

    def parse(args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            parsed = validate(thaw(args))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments. {_problems(error)}") from None
        values = {}
        for slot, value in parsed.__dict__.items():
            values[names[slot]] = value
        if open_ended:
            values |= {k: v for k, v in parsed.model_extra.items() if k not in reserved}
        return values

    return Signature((doc.description or "").strip(), schema, parse, "ctx" in declared)


def read_output_type(output_type: Any) -> OutputType:
    """The schema of an agent's `output_type`, and its parser."""
    adapter = TypeAdapter(output_type)

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            raise ModelError(
                f"The reply does not fit the output type. {_problems(error)}. "
                "The `validate` middleware asks the model again.",
                retryable=True,
            ) from None
        except Exception as error:
            message = f"A validator of the output type raised {type(error).__name__}."
            raise Crashed(message, layer="output_type", cause=error) from error

    return OutputType(freeze_mapping(adapter.json_schema(schema_generator=_Untitled)), parse)
