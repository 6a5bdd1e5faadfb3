import pydantic
import pytest
from attrs import evolve
from google.genai import types as t
from returns.result import Failure, Success

from pipeline import (
    Blocked,
    Media,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Opaque,
    Text,
    Thought,
    Tool,
    ToolCall,
    ToolResult,
    Usage,
)
from pipeline.formats.gemini import (
    from_content,
    from_request,
    from_response,
    merge,
    text_of,
    to_config,
    to_content,
    to_response,
)

SIGNATURE = b"\xff\xfe\x00signed"
PARTS = [
    {"text": "hi"},
    {"text": ""},
    {"text": "", "thought_signature": SIGNATURE},
    {"text": "hi", "thought": False, "part_metadata": {"a": None}},
    {"text": "hm", "thought": True},
    {"function_call": {"name": "f"}},
    {"function_call": {"name": "f", "args": {}, "will_continue": False}},
    {
        "function_call": {"name": "f", "args": {"a": None}, "id": "1"},
        "thought_signature": SIGNATURE,
    },
    {"function_response": {"name": "f"}},
    {"function_response": {"name": "f", "response": {}}},
    {"function_response": {"name": "f", "id": "1", "response": {"output": ""}}},
    {"function_response": {"name": "f", "response": {"output": {"error": 1}}}},
    {"function_response": {"name": "f", "response": {"error": "no"}}},
    {"function_response": {"name": "f", "response": {"result": 1}, "scheduling": "SILENT"}},
    {"inline_data": {"mime_type": "image/png", "data": b"\x89PNG", "display_name": "a"}},
    {"inline_data": {"mime_type": "image/png", "data": b"\x89PNG"}, "thought": True},
    {"file_data": {"file_uri": "gs://a/b"}, "video_metadata": {"fps": 2.0}},
    {"executable_code": {"code": "1", "language": "PYTHON"}, "thought_signature": SIGNATURE},
    {},
]


class City(pydantic.BaseModel):
    name: str


def weather(city: str) -> str:
    """The weather."""
    return city


def response(*parts, finish="STOP", **fields):
    content = t.Content(role="model", parts=[t.Part(**part) for part in parts])
    candidate = t.Candidate(content=content, finish_reason=finish)
    return t.GenerateContentResponse(candidates=[candidate], **fields)


@pytest.mark.parametrize("fields", PARTS, ids=str)
@pytest.mark.parametrize("role", ["user", "model", None])
def test_a_content_comes_back_identical(fields, role):
    content = t.Content(role=role, parts=[t.Part(**fields)])
    assert to_content(from_content(content)) == content


def test_a_message_comes_back_identical():
    for message in [
        Message.user("a", Media("image/png", b"1"), Media("a/b", uri="gs://c")),
        Message.model("a", ToolCall("f", {"a": 1}, "1")),
        Message.tool(ToolResult({"error": 1}, name="f"), ToolResult("no", is_error=True)),
    ]:
        assert from_content(to_content(message)) == message


def test_another_providers_data_is_not_written_and_survives_an_edit():
    other = {"other": {"id": 1}}
    message = Message.model(Opaque(other), Thought("hm", other), Text("a", other), "b")
    content = to_content(message)
    assert "other" not in content.model_dump_json()
    assert from_content(content, message) is message
    content.parts[-1].text = "c"
    edited = from_content(content, message)
    assert edited.parts == (*message.parts[:3], "c")
    assert edited.parts[2].provider == other


def test_a_config_changes_only_where_it_was_edited():
    declared = t.FunctionDeclaration(name="f", parameters=t.Schema(type="OBJECT"))
    config = t.GenerateContentConfig(
        system_instruction=t.Content(parts=[t.Part(text="a"), t.Part(text="b")]),
        tools=[t.Tool(function_declarations=[declared], google_search={}), weather],
        response_schema=City,
        temperature=0.5,
        seed=1,
        http_options={"headers": {"key": "secret"}},
    )
    request = from_request("m", [], config)
    assert request.instructions == "a\n\nb"
    assert [tool.name for tool in request.tools] == ["f", "weather"]
    assert request.tools[0].schema == {"type": "object"}
    assert request.output_schema == City.model_json_schema()
    assert request.settings == {"temperature": 0.5, "seed": 1}
    assert to_config(request, config) == config

    edited = to_config(evolve(request, provider_tools=[], settings={"seed": 2}), config)
    tools = [t.Tool(function_declarations=[declared]), weather]
    assert edited == config.model_copy(update={"tools": tools, "temperature": None, "seed": 2})


def test_a_request_changes_only_where_it_was_edited():
    tool = Tool("f", "Does f.", {"type": "object"}, print, metadata={"a": 1})
    request = ModelRequest([Message.user("a")], "Be.", [tool], {"type": "object"}, "m", {"n": 1})
    contents, config = [to_content(it) for it in request.messages], to_config(request)
    assert from_request("m", contents, config, request) == request
    config.system_instruction += " Brief."
    assert from_request("m", contents, config, request) == evolve(
        request, instructions="Be. Brief."
    )


def test_a_response_changes_only_where_it_was_edited():
    counts = {"prompt_token_count": 3, "thoughts_token_count": 2}
    original = response(PARTS[0], PARTS[7], usage_metadata=counts, response_id="r")
    original.parsed = {"text": "hi"}
    result = from_response(original)
    assert result.unwrap().usage == Usage(3, 2)
    assert to_response(result, original) is original
    edited = to_response(result.map(lambda it: it.map_text(str.upper)), original)
    assert edited == response({"text": "HI"}, PARTS[7], usage_metadata=counts, response_id="r")


def test_our_results_as_responses():
    ours = ModelResponse("a", Usage(1, 2), "length")
    assert from_response(to_response(Success(ours))) == Success(ours)
    assert text_of(to_response(Failure(Blocked("No.")))) == "No."
    with pytest.raises(ModelError):
        to_response(Failure(ModelError("Down.")))


def test_chunks_join_but_signed_parts_stay_apart():
    chunks = [
        response(PARTS[4], finish=None, usage_metadata={"prompt_token_count": 9}),
        response(PARTS[4], PARTS[0], finish=None),
        response(PARTS[0], PARTS[2], PARTS[1], usage_metadata={"prompt_token_count": 4}),
    ]
    parts = {"text": "hmhm", "thought": True}, {"text": "hihi"}, PARTS[2]
    assert merge(chunks) == response(*parts, usage_metadata={"prompt_token_count": 4})
    assert from_response(merge(chunks[:2]), streamed=True).failure().retryable


def test_declarations_that_look_alike_keep_their_own_schemas():
    def schema_of(given):
        declared = t.FunctionDeclaration(name="set", parameters_json_schema=given)
        config = t.GenerateContentConfig(tools=[t.Tool(function_declarations=[declared])])
        return from_request("m", (), config).tools[0].schema

    for default in 1, True, 1.0:
        assert schema_of({"default": default})["default"].__class__ is type(default)
    for name in "ab":
        model = pydantic.create_model("Same", **{name: (int, ...)})
        assert list(schema_of(model)["properties"]) == [name]
