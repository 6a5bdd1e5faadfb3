import copy
import dataclasses
import datetime
import enum
import json
import pickle
from decimal import Decimal
from functools import reduce

import attrs
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import (
    Crashed,
    Denied,
    LimitExceeded,
    Media,
    Message,
    ModelError,
    Reply,
    Text,
    TextChunk,
    Thought,
    ToolCall,
    ToolResult,
    freeze,
    incremental,
    thaw,
)

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=10,
)


@given(JSON)
def test_frozen_data_passes_for_the_plain_literal(data):
    frozen = freeze(data)
    assert frozen == data == json.loads(json.dumps(frozen)) == thaw(frozen)
    assert pydantic.TypeAdapter(pydantic.JsonValue).validate_python(frozen) == data
    assert hash(pickle.loads(pickle.dumps(frozen))) == hash(frozen)
    assert freeze(frozen) is frozen is copy.deepcopy(frozen)


@pytest.mark.parametrize(
    "edit",
    [
        *("d['x'] = 1", "del d['l']", "d |= {}", "d.clear()", "d.pop('l')", "d.popitem()"),
        *("d.setdefault('x')", "d.update()", "l[0] = 1", "del l[0]", "l += []", "l *= 2"),
        *("l.append(1)", "l.clear()", "l.extend([])", "l.insert(0, 1)", "l.pop()", "l.remove(1)"),
        *("l.reverse()", "l.sort()"),
    ],
)
def test_every_mutator_refuses_with_a_hint(edit):
    frozen = pickle.loads(pickle.dumps(freeze({"l": [1]})))
    with pytest.raises(TypeError, match="evolve"):
        exec(edit, {"d": frozen, "l": frozen["l"]})


def test_data_is_copied_as_it_enters():
    args = {"to": ["a"]}
    call = ToolCall("send", args)
    args["to"].append("b")
    assert call.args == {"to": ["a"]}


def test_rich_values_become_json():
    @dataclasses.dataclass
    class Point:
        x: int

    class Model(pydantic.BaseModel):
        day: datetime.date

    size = attrs.make_class("Size", ["n"])
    colour = enum.Enum("Colour", {"RED": "red"})
    day = datetime.date(2026, 1, 2)
    value = [Point(1), Model(day=day), size(2), colour.RED, {3}, Decimal("1.10"), float("nan")]
    assert freeze({day: value, 1: (b"hi", Text("t"))}) == {
        "2026-01-02": [{"x": 1}, {"day": "2026-01-02"}, {"n": 2}, "red", [3], "1.10", "NaN"],
        "1": ["aGk=", "t"],
    }


@pytest.mark.parametrize("value", [object(), {1: "a", "1": "b"}])
def test_what_json_would_lose_is_refused(value):
    with pytest.raises(TypeError):
        freeze(value)


def test_nesting_and_size_are_limited():
    def nested(depth):
        return reduce(lambda inner, _: [inner], range(depth), 0)

    cycle = []
    cycle.append(cycle)
    billions = reduce(lambda inner, _: [inner] * 1000, range(4), None)
    assert freeze(nested(64)) == nested(64)
    for value in (nested(65), nested(100_000), cycle):
        with pytest.raises(LimitExceeded, match="64 levels"):
            freeze(value)
    for value in ("x" * (2**25 + 1), billions):
        with pytest.raises(LimitExceeded, match="artifact"):
            freeze(value)


def test_map_text_keeps_other_parts_and_signatures():
    image, call = Media("image/png", b"1"), ToolCall("t", {"q": "a"})
    message = Message.model(Thought("a"), Text("a", {"sig": 1}), image, "ab", call).map_text(
        str.upper
    )
    assert message.parts == (Thought("a"), "A", image, "AB", call)
    assert pickle.loads(pickle.dumps(message)).parts[1].provider == {"sig": 1}


@given(st.lists(st.text("ab", max_size=3), max_size=4))
def test_map_text_sees_a_match_that_spans_parts(pieces):
    message = Message.model(*(Text(piece, {"n": n}) for n, piece in enumerate(pieces)))
    edited = message.map_text(lambda text: text.replace("ab", "X"))
    assert edited.text == "".join(pieces).replace("ab", "X")
    assert [part.provider["n"] for part in edited.parts] == list(range(len(pieces)))


def test_a_result_maps_nested_text_and_loses_no_entry():
    result = ToolResult({"a": [{"k": "v"}], "A": 1}).map_text(str.upper)
    assert result.value == {"A": [{"K": "V"}], "A #2": 1}


def test_a_replys_message_follows_its_text():
    reply = Reply("old", message=Message.model("old", Media("image/png", b"1")))
    assert attrs.evolve(reply, text="new").message.parts == ("new", Media("image/png", b"1"))


def test_a_wrong_part_names_the_fix():
    with pytest.raises(TypeError, match="Media"):
        Message.user(b"\x89PNG")


def test_failures_are_plain_values():
    error = ModelError("busy", retryable=True, retry_after=2)
    assert pickle.loads(pickle.dumps(error)) == error != Denied("busy")
    assert Crashed("x", cause=error).__cause__ is error


def test_incremental_visits_each_message_once_and_notices_another_past():
    visited = []
    join = incremental(lambda text, m: visited.append(m.text) or text + m.text, "")
    a, b, c, d = map(Message.user, "abcd")
    assert [join([a, b]), join([a, b]), join([a, b, c]), join([])] == ["ab", "ab", "abc", ""]
    assert visited == ["a", "b", "c"]
    assert join([d, b, c]) == "dbc"


def test_a_chunk_is_an_ordinary_frozen_value():
    chunk = TextChunk("a", agent_name="b", message_id="c")
    assert pickle.loads(pickle.dumps(chunk)) == copy.deepcopy(chunk) == chunk
    assert attrs.astuple(attrs.evolve(chunk, text="d")) == ("d", "b", "c")
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        chunk.text = "d"
