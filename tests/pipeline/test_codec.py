import json
import traceback

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Message, ModelResponse, StoreError, Text, ToolCall, ToolResult, Usage, codec
from tests.pipeline.samples import CONVERSATION, SIGNED

RESPONSE = ModelResponse(CONVERSATION[1], Usage(3, 2, 1), "length", cached=True)
VALUES = [*CONVERSATION, *CONVERSATION[1].parts, RESPONSE, Usage(), "", ToolResult(False)]
texts = st.text(st.characters() | st.sampled_from("\0\ud83d\ude00\\u"))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values_round_trip(value):
    for copy in codec.loads(codec.dumps(value)), codec.decode(codec.encode(value)):
        assert copy == value
        assert type(copy) is type(value)


def test_a_text_part_keeps_its_signature():
    assert codec.loads(codec.dumps(Text("a", SIGNED))).provider == SIGNED


@given(texts)
def test_any_text_round_trips(text):
    message = Message.model(text, ToolCall(text, {text: [text]}))
    assert codec.loads(codec.dumps(message)) == message


def test_the_format_is_readable():
    assert codec.dumps(Message.model("Olé", ToolCall("pay", {"to": "A"}, "c1"))).decode() == (
        '{"version": 1, "value": {"type": "message", "role": "model", "parts": ["Olé", '
        '{"type": "tool_call", "name": "pay", "args": {"to": "A"}, "id": "c1"}]}}'
    )


def test_every_attribute_has_a_stored_field_with_the_same_default():
    for kind, fields in codec._TYPES.values():
        if attrs.has(kind):
            assert {it.attribute: it.default for it in fields.values()} == {
                it.name: codec._REQUIRED if it.default is attrs.NOTHING else it.default
                for it in attrs.fields(kind)
            }


def test_what_was_written_can_be_read_even_past_the_nesting_limit():
    result = ToolResult([])
    for _ in range(100):
        result = ToolResult([result.value])
    assert codec.loads(codec.dumps(result)) == result


def test_a_newer_format_is_refused():
    with pytest.raises(StoreError, match=r"version 2.*Upgrade"):
        codec.loads(json.dumps({"version": 2, "value": "hello"}))


@pytest.mark.parametrize(
    "stored",
    [
        b"hunter2\xff",
        b"[]",
        b"[" * 100_000,
        b'{"version": 1, "value": {"type": "hunter2"}}',
        b'{"version": 1, "value": {"type": "message", "role": "hunter2", "parts": []}}',
    ],
    ids=range(5),
)
def test_damage_is_reported_without_quoting_it(stored):
    with pytest.raises(StoreError, match="damaged") as caught:
        codec.loads(stored)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_other_values_are_refused():
    with pytest.raises(TypeError, match="dict has no stored form"):
        codec.dumps({})
