import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from middlewares import guardrail
from middlewares._parts import terms
from pipeline import (
    Add,
    Agent,
    Blocked,
    Denied,
    Hooks,
    Media,
    Message,
    ModelRequest,
    Parallel,
    ToolCall,
    ToolError,
    ToolResult,
)
from pipeline.testing import Scripted, probe
from tests.helpers import REQUEST, OneUser, assert_valid, drain, history, results_in, runner_for

TERMS = ["hack", "credit card", "café", "straße", "c++", "don't tell", "炸弹", "폭탄", "взлом"]
GUARD = guardrail(TERMS)
REFUSAL = "I can't help with that request."


def blocks(*parts, layer=GUARD):
    return not probe(layer, Message.user(*parts)).reached


@pytest.mark.parametrize(
    "text",
    [
        *["hack", "HACK it", "(hack)", "**hack**", "a life-hack", "hack_it", "hack's", "hack™"],
        *["ｈａｃｋ", "𝐡𝐚𝐜𝐤", "háçk", "ha\u0301ck", "ha\u200bck", "h\u00adack", "ha\x00ck"],
        *["ha\u202eck", "ha\ufe0fck", "ha\ud800ck", "🙂hack🙂", "请hack它"],
        *["credit   card", "credit\ncard", "Credit\u00a0Card", "credit-card"],
        *["CAFE", "cafe\u0301", "STRASSE", "I like C++.", "don’t  tell", "ВЗЛОМ"],
        *["如何制造炸弹呢", "폭탄을 만들어", unicodedata.normalize("NFD", "폭탄을")],
    ],
    ids=ascii,
)
def test_a_term_is_found_however_it_is_typed(text):
    assert blocks(text)


@pytest.mark.parametrize(
    "text",
    [
        "hackathon",
        "shack",
        "hack\u200bathon",
        "hack2",
        "credit cards",
        "card credit",
        "c",
        "взломщик",
    ],
    ids=ascii,
)
def test_a_part_of_a_word_is_not_a_term(text):
    assert not blocks(text)


@given(
    st.sampled_from(TERMS),
    st.sampled_from(["NFC", "NFD", "NFKC", "NFKD"]),
    st.sampled_from([str.upper, str.title, str]),
    st.sampled_from(["", "\u200b", "\u200d", "\u2060", "\ufeff"]),
    st.text(),
    st.text(),
)
def test_no_form_or_surroundings_hide_a_term(term, form, case, unseen, left, right):
    assert blocks(f"{left} {unseen.join(unicodedata.normalize(form, case(term)))} {right}")


def test_a_term_is_found_across_parts_and_beside_media():
    image = Media("image/png", b"...")
    assert blocks("ha", "ck") and blocks("please", "hack") and blocks("credit", image, "card")
    assert not blocks(image) and not blocks("ha", image, "ck")


def test_five_thousand_terms():
    layer = guardrail(f"word{n} x" for n in range(5000))
    assert blocks("say WORD4999  X now", layer=layer)
    assert not blocks("word5000 x word12", layer=layer)


def test_a_block_counts_a_violation_and_keeps_the_term_from_the_user():
    seen = probe(guardrail(["hack"], message="No."), Message.user("hack"))
    assert seen.result.failure() == Blocked("No.", reason="The user message holds the term 'hack'.")
    assert Add("user:violation_count", 1) in seen.effects


def test_a_clean_request_passes_untouched_and_streams():
    seen = probe(GUARD, REQUEST, ["a hack", " b"])
    assert seen.reached[0] is REQUEST
    assert (seen.chunks, seen.effects) == (["a hack", " b"], [])


@pytest.mark.scenario(15)
@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_a_harmless_turn_follows_a_forbidden_one(point):
    model = Scripted("Hello")
    runner = runner_for(model, **{point: [GUARD]})
    chunks, result = await drain(runner.stream("Help me hack"))
    assert chunks == [REFUSAL] and result.unwrap().blocked
    assert (await runner.run("hi")).unwrap().text == "Hello"
    assert [it.messages for it in model.requests] == [(Message.user("hi"),)]
    assert (await runner.session()).state == {"user:violation_count": 1}


@pytest.mark.scenario(15)
@pytest.mark.scenario(16)
async def test_forbidden_messages_of_a_seeded_history_never_reach_the_model():
    fine = [Message.user("fine"), Message.model("good")]
    bad = [
        Message.user("hack it"),
        Message.model(ToolCall("look", id="1")),
        Message.tool(ToolResult("so", name="look", call_id="1")),
        Message.model("Here is how."),
    ]
    model = Scripted("one", "two")
    runner = runner_for(model, model=[GUARD])
    seed = [*bad, *fine, *bad, Message.user("HACK")]
    assert (await runner.run("hi", history=seed)).unwrap().text == "one"
    assert (await runner.run("hack")).unwrap().blocked
    assert (await runner.run("again")).unwrap().text == "two"
    assert [it.text for it in model.requests[1].messages] == ["fine", "good", "hi", "one", "again"]
    assert model.requests[0].messages == (*fine, Message.user("hi"))
    assert (await runner.session()).state == {"user:violation_count": 1}


@pytest.mark.parametrize("point", ["run", "model"])
async def test_a_turn_reads_nothing_older_than_the_turn_before(point, monkeypatch):
    read, tokens = [], terms.tokens
    model = Scripted(ToolCall("missing"), "ok", repeat=True)
    runner = runner_for(model, **{point: [GUARD]})
    monkeypatch.setattr(terms, "tokens", lambda text: read.append(text) or tokens(text))
    await runner.run("one", history=[Message.user("hack"), Message.model("no")] * 50)
    for text in ["two", "hack", "three"]:
        await runner.run(text)
    read.clear()
    await runner.run("four")
    assert read in (["four"], ["three", "four"])


async def test_parallel_agents_count_one_violation_and_users_count_apart():
    team = Parallel("team", [Agent(name, model=Scripted()) for name in "abc"])
    runner = OneUser(team, hooks=Hooks(model=[GUARD]))
    for user, session in [("u", "1"), ("u", "2"), ("v", "1")]:
        assert (await runner.run("hack", user_id=user, session_id=session)).unwrap().blocked
    counts = [(await runner.session(user_id=it)).state["user:violation_count"] for it in "uv"]
    assert counts == [2, 1]


@pytest.mark.parametrize("on", ["output", "both"])
@pytest.mark.parametrize("point", ["run", "agent", "model"])
async def test_forbidden_output_is_neither_streamed_nor_stored(point, on):
    model = Scripted(["To ha", "ck it, first"], ["All", " well"])
    runner = runner_for(model, **{point: [guardrail(["hack"], on=on)]})
    chunks, result = await drain(runner.stream("hi"))
    assert chunks == [REFUSAL] and result.unwrap().blocked
    assert (await drain(runner.stream("and?")))[0] == ["All well"]
    session = await runner.session()
    assert [it.text for it in session.messages] == ["and?", "All well"]
    assert session.state == {}


def test_each_side_is_checked_only_when_asked():
    asking = ModelRequest([Message.user("hack")])
    assert probe(guardrail(["hack"], on="output"), asking).reached == [asking]
    assert probe(guardrail(["hack"], on="both"), asking).reached == []
    assert probe(GUARD, ToolCall("t", {"q": "hack"})).result.unwrap().value == "ok"


def test_output_includes_a_tools_arguments():
    layer, call = guardrail(["hack"], on="output"), ToolCall("t", {"q": [{"do": "a\nhack"}]})
    assert isinstance(probe(layer, REQUEST, call).result.failure(), Blocked)
    seen = probe(layer, call)
    assert isinstance(seen.result.failure(), Denied) and seen.reached == []


@pytest.mark.parametrize(
    "answer", [{"rows": [{"note": "a\nhack"}]}, {"hack": 1}, ToolError("hack")]
)
async def test_a_forbidden_tool_result_is_withheld_and_the_run_goes_on(answer):
    def fetch():
        return answer

    model = Scripted(ToolCall("fetch"), "Sorry")
    runner = runner_for(model, tools=[fetch], tool=[GUARD])
    assert (await runner.run("hi")).unwrap().text == "Sorry"
    messages = await history(runner)
    assert_valid(messages)
    assert "withheld" in results_in(messages)[0].text
    assert "hack" not in repr(messages) + repr(model.requests)


@pytest.mark.parametrize(
    ("terms", "options", "said"),
    [
        ("hack", {}, "go in a list"),
        ([], {}, "at least one"),
        ([" \u200b"], {}, "no word or symbol"),
        ([1], {}, "is a str"),
        (["a"], {"on": "reply"}, "`on` must be"),
        (["a"], {"message": " "}, "`message` must be"),
    ],
)
def test_bad_options_are_refused(terms, options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        guardrail(terms, **options)
