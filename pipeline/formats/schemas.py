"""JSON Schemas in the forms that providers take."""

import json
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve

from pipeline.formats.history import Json
from pipeline.values.frozen import as_text
from pipeline.values.payloads import ModelRequest, Tool

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = {"properties", "patternProperties", *_DEFINITIONS}
_NESTED = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not"}
_SHAPES = {"type", "anyOf", "enum", "const", "$ref"}
_STRUCTURE = {*_SHAPES, *_DEFINITIONS, "properties", "required", "items", "description", "title"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_MAX_INLINED = 500  # References to references can multiply.
_BOX = "value"


def _mapped(schema: Schema, edit: Callable[[Schema], Json]) -> Json:
    """The schema with `edit` applied to each schema that is directly inside it."""

    def each(value: Any) -> Any:
        if isinstance(value, list):
            return [each(item) for item in value]
        return edit(value) if isinstance(value, dict) else value

    mapped = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            mapped[key] = {name: each(inner) for name, inner in value.items()}
        elif key in _NESTED:
            mapped[key] = each(value)
    return mapped


def _split(schema: Schema) -> tuple[Json, Json]:
    """The schema without its definitions, and those."""
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    return {key: value for key, value in schema.items() if key not in definitions}, definitions


def _target(schema: Schema, root: Schema) -> Schema | None:
    match str(schema.get("$ref")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict):
            target = root[section].get(name)
            return target if isinstance(target, dict) else None
    return None


def _resolved(schema: Schema, root: Schema) -> Json:
    """The schema with what it refers to in place of its `$ref`."""
    target = _target(schema, root)
    if target is None:
        return dict(schema)
    return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}


def parameters_of(tool: Tool) -> Json:
    """A tool's schema as an object, with its references written out, as some servers follow none.

    A reference that leads back to itself stays, with its type beside it.
    """
    body, definitions = _split(tool.schema)
    room, remaining = _MAX_INLINED, False

    def inlined(schema: Schema, path: tuple[str, ...]) -> Json:
        nonlocal room, remaining
        target = _target(schema, tool.schema)
        if target is None or schema["$ref"] in path or not room:
            remaining |= "$ref" in schema
            kind = {"type": target["type"]} if target and "type" in target else {}
            return kind | _mapped(schema, lambda inner: inlined(inner, path))
        room -= 1
        return inlined(_resolved(schema, tool.schema), (*path, schema["$ref"]))

    if definitions:
        body = inlined(body, ())
    return {"type": "object", "properties": {}, **body, **(definitions if remaining else {})}


def prompted(request: ModelRequest) -> ModelRequest:
    """The request with its `output_schema` asked for in words."""
    if request.output_schema is None:
        return request
    instructions = (
        f"{request.instructions}\n\nGive your final answer as JSON alone, with no code fence. It "
        f"must fit this schema:\n{as_text(request.output_schema)}"
    )
    return evolve(request, instructions=instructions.lstrip(), output_schema=None)


def needs_box(schema: Schema) -> bool:
    """Whether the schema is of something other than an object."""
    return _resolved(schema, schema).get("type") != "object"


def as_object(schema: Schema) -> Json:
    """The schema with an object at its root. Any other value becomes that object's one field."""
    if not needs_box(schema):
        return _resolved(schema, schema)

    def moved(inner: Schema) -> Json:
        ref = str(inner.get("$ref"))
        if ref.startswith("#") and _target(inner, schema) is None:
            inner = {**inner, "$ref": f"#/properties/{_BOX}{ref[1:]}"}
        return _mapped(inner, moved)

    body, definitions = _split(moved(schema))
    return {"type": "object", "properties": {_BOX: body}, "required": [_BOX], **definitions}


def unboxed(text: str) -> str:
    """The JSON of the value that `as_object` put in a field."""
    with suppress(ValueError, RecursionError):
        box = json.loads(text)
        if isinstance(box, dict) and list(box) == [_BOX]:
            return json.dumps(box[_BOX], ensure_ascii=False)
    return text


class _OpenEnded(Exception):
    """A schema allows keys or values that it does not list."""


def strict(schema: Schema, enforced: Container[str], *, all_required: bool) -> Json | None:
    """The schema as a constrained decoder takes it, or `None` if it has open dicts or tuples.

    Keywords that are not `enforced` move to the description. Parsing the reply checks them.
    """

    def closed(given: Schema) -> Json:
        node = {"anyOf" if key == "oneOf" else key: value for key, value in given.items()}
        if not _SHAPES & node.keys() or node.keys() & {"allOf", "prefixItems", "patternProperties"}:
            raise _OpenEnded
        kinds = node.get("type", ())
        if "array" in kinds and not isinstance(node.get("items"), dict):
            raise _OpenEnded
        if node.pop("additionalProperties", False) is not False or (
            "object" in kinds and "properties" not in node
        ):
            raise _OpenEnded
        node.pop("discriminator", None)
        notes = {key: node.pop(key) for key in list(node) if not is_kept(key, node[key])}
        if notes:
            node["description"] = f"{node.get('description', '')} {as_text(notes)}".lstrip()
        node = _mapped(node, closed)
        if "object" in kinds:
            node["additionalProperties"] = False
            if all_required:
                node["required"] = list(node["properties"])
        if "$ref" in node and len(node) > 1:  # Nothing may stand beside a reference.
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        return node

    def is_kept(key: str, value: Any) -> bool:
        return value in _FORMATS if key == "format" else key in _STRUCTURE or key in enforced

    try:
        return closed(schema)
    except _OpenEnded:
        return None
