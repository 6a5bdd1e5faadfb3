"""A call's final arguments: what its tool will get, and so what every layer is shown.

A tool's handler may have `prepare(args)`, which gives them as JSON and as typed values, or raises
`ToolError`. Any other tool's arguments are settled by its JSON Schema.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from math import isfinite
from typing import Any

from attrs import evolve

from pipeline.core.site import FinalCall
from pipeline.values.failures import HookError, ToolError
from pipeline.values.frozen import EMPTY, freeze_mapping, thaw
from pipeline.values.messages import ToolCall
from pipeline.values.payloads import Tool

_BOOLS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLS |= dict.fromkeys(("false", "no", "off", "0"), False)
_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}
_PLAIN_SCALAR = {"type", "title", "description", "default"}
_PLAIN_OBJECT = {"type", "title", "description", "properties", "required", "additionalProperties"}


def settle(call: ToolCall, tool: Tool | None, pinned: Mapping[str, Any] = EMPTY) -> FinalCall:
    """The call after defaults and coercion. A default that comes out differently each time, such
    as a new id, keeps the value that it has in `pinned`."""
    given = call.args
    if call.malformed is not None:
        problem = ToolError("The arguments were not a complete JSON object. Try again.")
        return FinalCall(call, tool, given, problem=problem)
    if tool is None:
        return FinalCall(call, None, given)
    try:
        prepare = getattr(tool.handler, "prepare", None)
        args, typed = prepare(given) if prepare else (_by_schema(given, tool.schema), EMPTY)
        final = call if args is given or repr(args) == repr(given) else evolve(call, args=args)
    except HookError as failure:
        unfit = FinalCall(call, tool, given, problem=ToolError(failure.message))
        if not is_incomplete(unfit):
            return unfit
        so_far = mended(given, tool.schema, tool.schema, fill=True)
        return evolve(unfit, call=evolve(call, args=so_far))
    except Exception as error:  # A validator of the tool's own.
        problem = ToolError(f"The tool {tool.name} failed.", cause=error)
        return FinalCall(call, tool, given, problem=problem)
    if pinned and (moved := _moved(final.args, given, pinned)):
        return evolve(settle(evolve(call, args={**given, **moved}), tool), given=given)
    return FinalCall(final, tool, given, typed)


def is_incomplete(final: FinalCall) -> bool:
    """Whether the call lacks an argument that its tool requires."""
    required = final.tool.schema.get("required", ()) if final.tool else ()
    return final.call.malformed is None and any(name not in final.given for name in required)


def _moved(
    args: Mapping[str, Any], given: Mapping[str, Any], pinned: Mapping[str, Any]
) -> dict[str, Any]:
    defaults = [key for key in args if given.get(key) is None and key in pinned]
    return {key: pinned[key] for key in defaults if not same(pinned[key], args[key])}


def revised(final: FinalCall, call: ToolCall, tools: Mapping[str, Tool]) -> FinalCall:
    """The call that a layer made of a settled one. What it left alone is not converted twice."""
    before = final.call
    if call.name != before.name or final.problem:
        return settle(call, tools.get(call.name))
    kept = {key: old for key, old in before.args.items() if same(call.args.get(key, ...), old)}
    given = {key: value for key, value in call.args.items() if key not in kept}
    given |= {key: final.given[key] for key in kept if key in final.given}
    return settle(evolve(call, args=given), final.tool, kept)


def same(one: Any, other: Any) -> bool:
    """Whether two JSON values are the same. To Python, but not to a tool, 1 equals True."""
    return one is other or (one == other and _spelled(one) == _spelled(other))


def same_call(one: ToolCall, other: ToolCall) -> bool:
    """Whether two calls would do the same."""
    return one.name == other.name and same(one.args, other.args)


_spelled = json.JSONEncoder(sort_keys=True).encode


@lru_cache(1024)
def validator(schema: Mapping[str, Any]) -> Any:
    """What checks arguments against a schema, or the `SchemaError` that says why nothing can."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    plain = thaw(schema)
    dialect = validators.validator_for(plain, Draft202012Validator)
    try:
        dialect.check_schema(plain)
    except SchemaError as error:
        return error
    return dialect(plain, registry=Registry())  # An empty registry fetches no `$ref`.


@lru_cache(1024)
def _exact_types(schema: Mapping[str, Any]) -> dict[str, type] | None:
    """By argument, its type, if the schema asks only for scalars with no constraint on them."""
    if schema.keys() - _PLAIN_OBJECT or schema.get("type") != "object":
        return None
    with suppress(AttributeError, KeyError, TypeError):
        properties = schema["properties"]
        is_plain = all(it.keys() <= _PLAIN_SCALAR for it in properties.values())
        if is_plain and properties.keys() >= set(schema.get("required", ())):
            return {name: _SCALARS[it["type"]] for name, it in properties.items()}
    return None


def _by_schema(given: Mapping[str, Any], schema: Mapping[str, Any]) -> Mapping[str, Any]:
    if {name: type(value) for name, value in given.items()} == _exact_types(schema):
        return given  # There is nothing to convert, fill in or check.
    from jsonschema.exceptions import best_match

    checker = validator(schema)
    if isinstance(checker, Exception):
        return given  # A server's or a host's own dialect, which it will check for itself.
    for fill in (True, False):  # A schema's defaults need not fit it.
        args = mended(given, schema, schema, fill=fill)
        if (error := best_match(checker.iter_errors(args))) is None:
            return given if same(args, given) else freeze_mapping(args)
    rule = f"{error.validator}: {error.validator_value}"
    raise ToolError(f"Invalid arguments. {error.json_path} does not satisfy {rule}")


def mended(value: Any, schema: Any, root: Mapping[str, Any], *, fill: bool = False) -> Any:
    """The value with the slips that can mean only one thing put right.

    Those are JSON sent as text, and `null` for an argument that has a default. With `fill`, missing
    arguments get the schema's defaults.
    """
    options = list(_options(schema, root))
    types = _types(options)
    if isinstance(value, str) and types and "string" not in types:
        value = _read(value, types)
    kind = "object" if isinstance(value, dict) else "array" if isinstance(value, list) else None
    fitting = [option for option in options if kind in _types([option]) or "properties" in option]
    if kind is None or len(fitting) != 1:
        return value
    if kind == "array":
        return [mended(item, fitting[0].get("items"), root, fill=fill) for item in value]
    properties, required = fitting[0].get("properties", {}), fitting[0].get("required", ())
    result = {}
    for key, item in value.items():
        is_optional = key in properties and key not in required
        if item is None and is_optional and not _takes_null(properties[key], root):
            continue
        inner = properties.get(key, fitting[0].get("additionalProperties"))
        result[key] = mended(item, inner, root, fill=fill)
    for key, inner in properties.items() if fill else ():
        default = inner.get("default", ...) if isinstance(inner, dict) else ...
        if default is not ... and (default is not None or _takes_null(inner, root)):
            result.setdefault(key, default)
    return result


def _options(schema: Any, root: Mapping[str, Any], depth: int = 8) -> Iterator[Mapping[str, Any]]:
    """The alternatives that a schema allows, with local references followed."""
    if not isinstance(schema, dict) or not depth:
        yield {}
    elif str(reference := schema.get("$ref", "")).startswith("#"):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        yield from _options(target, root, depth - 1)
    elif "type" not in schema and (branches := schema.get("anyOf") or schema.get("oneOf")):
        for branch in branches:
            yield from _options(branch, root, depth - 1)
    else:
        yield schema


def _types(options: list[Mapping[str, Any]]) -> set[str]:
    """The JSON types that these alternatives allow, or none if any type will do."""
    declared = [option.get("type") for option in options]
    if not all(declared):
        return set()
    return {name for it in declared for name in ([it] if isinstance(it, str) else it or ())}


def _takes_null(schema: Any, root: Mapping[str, Any]) -> bool:
    types = _types(list(_options(schema, root)))
    return not types or "null" in types


def _read(text: str, types: set[str]) -> Any:
    if types <= {"boolean", "null"}:
        return _BOOLS.get(text.strip().lower(), text)
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, list | dict) or (type(value) in (int, float) and isfinite(value)):
            return thaw(freeze_mapping({"": value}))[""]  # Within the limits of size and depth.
    return text
