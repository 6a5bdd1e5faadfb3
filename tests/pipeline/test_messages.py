"""An edit leaves no copy in provider data, and costs nothing else."""

import pytest

from pipeline import Media, Message, Opaque, Text, Thought, ToolCall, ToolResult, Usage, codec

ADDRESS = "bob@example.com"
SAID = f"Bob is at {ADDRESS}."
SIGNED = {"gemini": {"thought_signature": "c2ln-bob-com"}}
CODE = Opaque({"gemini": {"executable_code": {"code": "print(find())"}}})
COPIES = {
    "reasoning": Message(
        "model",
        [SAID],
        provider={"openai:x": {"reasoning_details": [{"text": f"用{ADDRESS}", "signature": "s"}]}},
    ),
    "grounding": Message(
        "model",
        [SAID],
        provider={"gemini": {"grounding_metadata": {"supports": [{"segment": {"text": SAID}}]}}},
    ),
    "code": Message.model(
        CODE, Opaque({"gemini": {"code_execution_result": {"output": ADDRESS}}}), SAID
    ),
    "citation": Message.model(Text(SAID, {"anthropic": {"citations": [{"cited_text": ADDRESS}]}})),
    "summary": Message.model(Thought("", {"host": {"summary": [ADDRESS]}}), SAID),
}


def scrub(text):
    return text.replace(ADDRESS, "[EMAIL]")


@pytest.mark.parametrize("message", COPIES.values(), ids=COPIES)
def test_an_edit_leaves_no_copy(message):
    for edited in message.map_text(scrub), message.with_text("No."):
        assert ADDRESS.encode() not in codec.dumps(edited)
        assert CODE not in edited.parts
    assert message.map_text(scrub).text == "Bob is at [EMAIL]."


@pytest.mark.parametrize("message", COPIES.values(), ids=COPIES)
def test_what_removes_nothing_loses_nothing(message):
    assert message.map_text(str) is message
    assert message.without_copies(lambda text: "kim" in text) is message
    longer = message.map_text(lambda text: f"{text} Bye.")
    assert codec.dumps(longer).replace(b" Bye.", b"") == codec.dumps(message)


def test_an_edit_keeps_signatures_and_unrelated_data():
    image = Opaque({"gemini": {"inline_data": {"data": "A" * 40 + "-bob-com-"}}})
    links = {"chunks": [{"title": "Staff"}]}
    message = Message(
        "model",
        [CODE, image, Text(SAID, SIGNED), ToolCall("f", provider=SIGNED)],
        provider={"gemini": {"grounding_metadata": links | {"supports": [SAID]}}},
    )
    edited = message.map_text(scrub)
    assert [part.provider for part in edited.parts] == [part.provider for part in message.parts]
    assert edited.provider == {"gemini": {"grounding_metadata": links}}


def test_an_edited_thought_loses_its_signature():
    thought = Thought(SAID, {"anthropic": {"signature": "s"}})
    assert thought.map_text(str) is thought
    assert thought.map_text(scrub) == Thought("Bob is at [EMAIL].")


def test_a_results_media_and_cache_writes_are_stored():
    for value in ToolResult("chart", media=[Media("image/png", b"\x89PNG")]), Usage(9, 1, 2, 3):
        assert codec.loads(codec.dumps(value)) == value
    assert codec.encode(ToolResult(1)) == {"type": "tool_result", "value": 1}
    with pytest.raises(TypeError, match="takes Media"):
        ToolResult("chart", media=[b"\x89PNG"])
