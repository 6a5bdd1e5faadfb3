import json
from datetime import date
from typing import Annotated, Any, Literal

import pytest
from jsonschema import validate
from pydantic import BaseModel, Field, TypeAdapter

from pipeline import Agent, Runner, Tool, unfenced
from pipeline.formats.chat import output_format
from pipeline.formats.schemas import as_object, parameters_of
from pipeline.testing import Scripted


class Cat(BaseModel):
    kind: Literal["cat"]
    default: str = Field("Tom", max_length=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: Cat = Field(description="Who.")
    born: date | None = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def nodes(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for each in filter(None, [*inner, *schema.get("anyOf", ()), schema.get("items")]):
        yield from nodes(each)


def test_a_strict_schema_keeps_openais_rules_and_its_meaning():
    wanted = output_format(TypeAdapter(list[Pet]).json_schema())
    assert wanted["strict"] and wanted["schema"]["type"] == "object"
    for node in nodes(wanted["schema"]):
        assert not node.keys() & {"oneOf", "default", "maxLength", "discriminator"}
        assert "$ref" not in node or len(node) == 1
        if node.get("type") == "object":
            assert (node["required"], node["additionalProperties"]) == (
                [*node["properties"]],
                False,
            )
    assert "maxLength" in wanted["schema"]["$defs"]["Cat"]["properties"]["default"]["description"]
    dog = {"kind": "dog", "friend": {"kind": "cat", "default": "a"}, "born": None}
    validate({"value": [dog]}, wanted["schema"])


@pytest.mark.parametrize("kind", [dict, dict[str, Cat], list[Any], tuple[int, str], Any])
def test_what_cannot_be_closed_is_not_strict(kind):
    wanted = output_format(TypeAdapter(kind).json_schema())
    assert not wanted["strict"] and wanted["schema"]["type"] == "object"


def test_a_schema_that_refers_to_its_root_still_does_in_a_field():
    validate({"value": [[[]]]}, as_object({"type": "array", "items": {"$ref": "#"}}))


def test_references_that_multiply_are_not_all_written_out():
    twice = {
        f"d{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{n + 1}"})}  # noqa: RUF024
        for n in range(40)
    }
    schema = parameters_of(Tool("f", "", {"$ref": "#/$defs/d0", "$defs": twice}, print))
    assert len(json.dumps(schema)) < 100_000 and schema["$defs"] == twice


@pytest.mark.parametrize(
    "text",
    [
        "[1]",
        "```json\n[1]\n```",
        "```[1]```",
        "So:\r\n```JSON\r\n[1]\r\n```\r\nBye.",
        "a</think>[1]",
    ],
)
async def test_any_models_json_is_found(text):
    runner = Runner(Agent("a", model=Scripted(text), output_type=list[int]))
    assert (await runner.run("hi")).unwrap().output == [1]


@pytest.mark.parametrize(
    "text", ['"```json\\n1\\n```"', "```\nprint()\n```", "```\n1\n```\n```\n2\n```", ""]
)
def test_other_text_is_left_alone(text):
    assert unfenced(text) == text
