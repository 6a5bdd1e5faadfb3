import pytest
from google.genai import types
from returns.result import Failure, Success

from pipeline import Blocked, Message, ModelError, ModelResponse, ToolCall, Usage

adk = pytest.importorskip("pipeline.formats.adk")


def saying(text, **fields):
    return adk.LlmResponse(content=types.ModelContent(text), **fields)


def test_a_round_trip_gives_the_very_value():
    ours = ModelResponse(Message.model("hm", ToolCall("add", {"a": 1}, "c1")), Usage(2, 3))
    assert adk.from_llm_response(adk.to_llm_response(Success(ours)), ours).unwrap() is ours
    theirs = saying("hi", custom_metadata={"a": 1})
    assert adk.to_llm_response(adk.from_llm_response(theirs), theirs) is theirs


def test_an_edit_keeps_the_metadata_and_drops_what_shows_the_old_text():
    theirs = saying("secret", custom_metadata={"a": 1}, logprobs_result=types.LogprobsResult())
    for result in (Success(ModelResponse("no")), Failure(Blocked("no"))):
        edited = adk.to_llm_response(result, theirs)
        assert edited.content.parts[0].text == "no"
        assert (edited.custom_metadata, edited.logprobs_result) == ({"a": 1}, None)


@pytest.mark.parametrize(
    ("code", "kind"),
    [("SAFETY", Blocked), ("JAILBREAK", Blocked), ("OTHER", ModelError), ("500", ModelError)],
)
def test_an_error_code_is_a_failure(code, kind):
    failure = adk.from_llm_response(saying("hi", error_code=code, error_message="secret")).failure()
    assert type(failure) is kind
    assert "secret" not in failure.message
