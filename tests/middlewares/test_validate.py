from dataclasses import dataclass

import pytest
from attrs import evolve

from middlewares import validate
from pipeline import Agent, Blocked, Hooks, ModelError, ModelResponse, ToolCall, Usage
from pipeline.testing import Scripted, probe
from tests.helpers import REQUEST, OneUser, drain, history


@dataclass
class Order:
    count: int


SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
GOOD, BAD = '{"count": 2}', '{"count": "s3cret"}'
both_kinds = pytest.mark.parametrize("schema", [SCHEMA, Order], ids=["json_schema", "type"])


@both_kinds
@pytest.mark.parametrize("text", [GOOD, f"```json\n{GOOD}\n```\n", f"```{GOOD}```"])
def test_a_fitting_answer_passes_without_its_fence(schema, text):
    seen = probe(validate(schema), REQUEST, text)
    assert (seen.result.unwrap().text, seen.reached) == (GOOD, [REQUEST])


@both_kinds
def test_the_model_is_shown_its_answer_the_error_and_the_schema(schema):
    answers = [ModelResponse(text, Usage(5, 1)) for text in (BAD, GOOD)]
    seen = probe(validate(schema), REQUEST, *answers)
    _, answer, correction = seen.reached[1].messages
    assert answer.text == BAD and "$.count" in correction.text and '"required"' in correction.text
    assert seen.result.unwrap() == ModelResponse(GOOD, Usage(10, 2))


@both_kinds
@pytest.mark.parametrize("text", [BAD, "s3cret", '{"count": NaN}', "[" * 100_000], ids=len)
def test_attempts_are_bounded_and_the_failure_quotes_no_value(schema, text):
    seen = probe(validate(schema, attempts=2), REQUEST, text)
    failure = seen.result.failure()
    assert isinstance(failure, ModelError) and not failure.retryable
    assert len(seen.reached) == 2 and seen.chunks == [] and "s3cret" not in repr(failure)


@pytest.mark.parametrize("answer", [ToolCall("look"), Blocked("no"), ModelError("down")])
def test_tool_calls_and_failures_are_not_asked_again(answer):
    assert probe(validate(Order), REQUEST, answer).reached == [REQUEST]


async def test_only_the_fitting_answer_is_streamed_stored_and_parsed():
    model = Scripted(["Two", "."], GOOD, usage=Usage(5, 1))
    runner = OneUser(Agent("a", model=model, output_type=Order, hooks=Hooks(model=[validate()])))
    chunks, result = await drain(runner.stream("hi"))
    assert (chunks, result.unwrap().output) == ([GOOD], Order(2))
    assert result.unwrap().usage == Usage(10, 2)
    assert [it.text for it in await history(runner)] == ["hi", GOOD]


def test_schemas_that_python_finds_equal_are_kept_apart():
    for const, text in [(1, "1"), (True, "true")]:
        request = evolve(REQUEST, output_schema={"const": const})
        assert probe(validate(), request, text).result.unwrap().text == text


def test_no_schema_at_all_is_reported_before_the_call():
    seen = probe(validate(), REQUEST)
    assert "output_type" in seen.result.failure().message and seen.reached == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"schema": {"type": "thing"}}, "schema of validate is invalid"),
        ({"schema": Scripted}, "`schema` must be"),
        ({"schema": GOOD}, "`schema` must be"),
        ({"schema": lambda text: True}, "`schema` must be"),
        ({"attempts": 0}, "`attempts` must be"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        validate(**options)
