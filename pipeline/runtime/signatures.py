"""From type hints and docstrings to JSON Schema, and from a model's JSON back to typed values.

This imports pydantic, so it is loaded when the first tool or output type is built.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import partial
from math import inf, isfinite, isnan, nan, nextafter
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    RootModel,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from pipeline.core.layer import name_of
from pipeline.runtime.arguments import mended
from pipeline.values.failures import Crashed, ModelError, ToolError
from pipeline.values.fences import unfenced
from pipeline.values.frozen import freeze, freeze_mapping, thaw

_ATOMS = frozenset({str, int, bool, type(None)})


class Signature(NamedTuple):
    """`prepare` gives a call's final arguments as JSON and typed, or raises `ToolError`."""

    description: str
    schema: Mapping[str, Any]
    prepare: Callable[[Mapping[str, Any]], tuple[Mapping[str, Any], dict[str, Any]]]
    takes_ctx: bool


class OutputType(NamedTuple):
    """`parse` turns a reply's text into the type, or raises `ModelError`."""

    schema: Mapping[str, Any]
    parse: Callable[[str], Any]


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the field's name, and costs tokens.


class _Guided(_Untitled):
    """Also reads the text in `Annotated` on the fields of the classes that arguments are of."""

    def generate_inner(self, schema: Any) -> Any:
        made = super().generate_inner(schema)
        if schema["type"] in ("model", "dataclass", "typed-dict") and "cls" in schema:
            with suppress(NameError, TypeError, RuntimeError):
                properties = self.resolve_ref_schema(made).get("properties", {})
                for name, hint in get_type_hints(schema["cls"], include_extras=True).items():
                    if name in properties and (guidance := _guidance(hint, None, None)):
                        properties[name].setdefault("description", guidance)
        return made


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


def read_signature(fn: Callable[..., Any], context: str = "ctx", terse: bool = False) -> Signature:
    """What a model needs to call `fn`, and what checks the call. If `terse`, as 0.1.0 worded it."""
    declared = inspect.signature(fn).parameters
    bound = fn.keywords if isinstance(fn, partial) else {}
    original = inspect.unwrap(fn.func if isinstance(fn, partial) else fn)
    text = inspect.getdoc(original) or ""
    summary, notes = _parsed(text)
    parameters = [p for p in declared.values() if p.name != context and p.name not in bound]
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
            hint = hints.get(p.name, Any)
            guidance = notes.get(p.name) if terse else _guidance(hint, p.default, notes.get(p.name))
            note: dict[str, Any] = {"description": guidance} if guidance else {}
            hint = Annotated[hint, Field(alias=p.name, **note)]
            fields[slot] = (hint, ... if p.default is p.empty else p.default)
        config = ConfigDict(extra="allow" if open_ended else "forbid")
        model = create_model("Arguments", __config__=config, **fields)
        schema = model.model_json_schema(schema_generator=_Untitled if terse else _Guided)
    except (NameError, PydanticUserError) as error:
        if getattr(error, "code", "") == "typed-dict-version":
            raise TypeError(
                f"The tool {name_of(fn)} uses typing.TypedDict, which pydantic reads only from "
                "Python 3.12 on. Import TypedDict from typing_extensions instead."
            ) from error
        raise TypeError(
            f"The type hints of the tool {name_of(fn)} cannot be read as JSON Schema. Use plain "
            "types, dataclasses or pydantic models defined at module level. For live objects, "
            "add a `ctx` parameter and read `ctx.deps`."
        ) from error
    del schema["title"]
    validate = model.__pydantic_validator__.validate_python
    reserved = {context, *bound}
    # Arguments of just these types have nothing to convert, fill in or check.
    exact = {p.name: _bare_type(hints.get(p.name), p.default) for p in parameters}

    def once_mended(given: Mapping[str, Any]) -> Any:
        try:
            return validate(thaw(mended(given, schema, schema)))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments. {_problems(error)}") from None

    def prepare(given: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        if {name: type(value) for name, value in given.items()} == exact:
            return given, {**given}
        try:
            parsed = validate(thaw(given))
        except ValidationError:
            parsed = once_mended(given)
        typed = dict(zip(names.values(), parsed.__dict__.values(), strict=True))
        if open_ended:
            typed |= {key: it for key, it in parsed.model_extra.items() if key not in reserved}
        return _shown(typed, given), typed

    description = summary if terse else _description(text, notes)
    return Signature(description, schema, prepare, context in declared)


def _bare_type(hint: object, default: object) -> object:
    """A parameter's type, if that is a JSON scalar with no constraint on it."""
    return hint if hint in (str, int, float, bool) and not isinstance(default, FieldInfo) else None


def _guidance(hint: Any, default: object, note: str | None) -> str:
    """All that an author wrote about a parameter: in its hint, its `Field` and the docstring."""
    hints = [hint, *(() if get_origin(hint) is Annotated else get_args(hint))]
    extras = [extra for each in hints for extra in getattr(each, "__metadata__", ())]
    texts = [
        *(extra for extra in extras if isinstance(extra, str)),
        *(getattr(extra, "documentation", None) for extra in extras),
        *(getattr(extra, "description", None) for extra in (*extras, default)),
        note,
    ]
    return " ".join(dict.fromkeys(text for text in texts if text and isinstance(text, str)))


def _parsed(docstring: str) -> tuple[str, dict[str, str | None]]:
    """A docstring's opening text, and what it says of each parameter."""
    if "\n" not in docstring and ":" not in docstring:
        return docstring.strip(), {}
    import docstring_parser

    doc = docstring_parser.parse(docstring)
    return (doc.description or "").strip(), {it.arg_name: it.description for it in doc.params}


def _description(text: str, notes: Mapping[str, object]) -> str:
    """The docstring without what it says of the parameters, which goes in the schema."""
    if notes:
        text = _PARAMETERS.sub("", text + "\n")
    return re.sub(r"\n{3,}", "\n\n", text).strip()


# In Google's style, NumPy's and Sphinx's.
_PARAMETERS = re.compile(
    r"^(Args|Arguments|Parameters|Params):[ \t]*\n([ \t].*\n|\n)*"
    r"|^Parameters\n-+\n((?!.+\n-{3}).*\n)*"
    r"|^[:@](param|arg|type)\b.*\n([ \t].*\n)*",
    re.MULTILINE,
)


def _shown(typed: Mapping[str, Any], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The typed arguments as JSON. A default that has no JSON form, or is secret, is left out."""
    args = {}
    for key, value in typed.items():
        try:
            args[key] = _as_json(value, key if given.get(key) is not None else None)
        except TypeError:
            if key in given:
                args[key] = given[key]
    return args


def _as_json(value: Any, given_as: str | None) -> Any:
    if type(value) in _ATOMS:
        return value
    inner = partial(_as_json, given_as=given_as)
    match value:
        case Enum():
            return inner(value.value)
        case float() | Decimal():
            return _as_number(value, given_as)
        case bytes():
            return value.decode(errors="replace")
        case RootModel():
            return inner(value.root)
        case BaseModel():
            fields = type(value).model_fields
            return {(key in fields and fields[key].alias) or key: inner(it) for key, it in value}
        case Mapping():
            return {key: inner(item) for key, item in value.items()}
        case list() | tuple():
            return [inner(item) for item in value]
        case set() | frozenset():
            return sorted(map(inner, value), key=repr)
        case _ if dataclasses.is_dataclass(value):
            return {it.name: inner(getattr(value, it.name)) for it in dataclasses.fields(value)}
        case _ if hasattr(value, "get_secret_value") and given_as is not None:
            return inner(value.get_secret_value())
        case _ if hasattr(value, "get_secret_value") or hasattr(value, "__next__"):
            raise TypeError  # Reading an iterator would leave nothing for the tool.
    return freeze(value)


def _as_number(value: float | Decimal, given_as: str | None) -> float:
    """A JSON number that compares as the value does."""
    number = float(value) if value == value else nan
    if not isfinite(number):
        if given_as is not None:
            raise ToolError(f"Invalid arguments. {given_as}: Input should be a finite number")
        if isnan(number):
            raise TypeError
        return nextafter(number, 0)
    if isinstance(value, float):
        return number
    if value == int(value):
        return int(value)
    rounded = Decimal(repr(number))  # Rounding must not bring it level with a limit.
    return number if rounded == value else nextafter(number, inf if value > rounded else -inf)


def read_output_type(output_type: Any) -> OutputType:
    """The schema of an agent's `output_type`, and its parser."""
    adapter = TypeAdapter(output_type)

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(unfenced(text))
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
