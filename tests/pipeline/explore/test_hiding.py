import pickle
import re
import unicodedata

import attrs
import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st
from returns.result import Failure, Success

from middlewares import approval, compact, mask, redact, trim
from pipeline import (
    Agent,
    Blocked,
    Hooks,
    Message,
    ModelError,
    Provide,
    Set,
    ToolCall,
    after,
    before,
    fail_open,
    guard,
    when,
)
from pipeline.explore import Change, to_html
from pipeline.testing import Scripted
from tests.helpers import OneUser

EMAIL = "zelda@hyrule.example"


def everything(trace):
    """Every form in which a trace leaves the process."""
    forms = [repr(trace), str(trace), to_html(trace), trace.to_json(), repr(attrs.asdict(trace))]
    return "\n".join([*forms, pickle.dumps(trace).decode(errors="ignore")]).casefold()


def traced(message, *answers, tools=(), history=(), agent_options=None, **hooks):
    agent = Agent("a", model=Scripted(*answers), tools=tools, **agent_options or {})
    result = OneUser(agent, hooks=Hooks(**hooks)).run_sync(message, history=history, trace=True)
    return (result.unwrap() if isinstance(result, Success) else result.failure()).trace


def inbound(secret, mark="[GONE]"):
    def scrub(ctx, request):
        edit = lambda text: text.replace(secret, mark)  # noqa: E731
        return evolve(request, messages=[it.map_text(edit) for it in request.messages])

    return before(scrub)


def outbound(secret, mark="[GONE]"):
    return after(lambda ctx, value: value.map_text(lambda text: text.replace(secret, mark)))


def test_what_went_from_a_request_is_hidden_until_revealed():
    trace = traced(f"Write to {EMAIL} today", "ok", model=[inbound(EMAIL)])
    assert "zelda" not in everything(trace)
    hidden = Change("user", "Write to ‹hidden› today", "Write to [GONE] today")
    assert trace.find()[0].payload_diff == (hidden,)
    assert trace.reveal().find()[0].payload_diff[0].before == f"Write to {EMAIL} today"


@pytest.mark.parametrize("point", ["run", "agent", "model"])
@pytest.mark.parametrize(
    "wrap", [lambda it: it, fail_open, lambda it: when(lambda ctx, payload: True, it)]
)
def test_what_went_from_an_answer_is_hidden_further_in(point, wrap):
    trace = traced("hi", f"It is {EMAIL}.", **{point: [wrap(outbound(EMAIL))]})
    assert "zelda" not in everything(trace)
    assert "zelda" in everything(trace.reveal())


def test_it_is_hidden_in_effects_failures_and_arguments_however_it_is_written():
    async def pay(card: int, ctx) -> str:
        await ctx.apply(Set("card", card), Set("seen", {"4111-1111-1111-1234": True}))
        raise ModelError("No such card as 4111.1111.1111.1234")

    card, call = "4111 1111 1111 1234", ToolCall("pay", {"card": 4111111111111234})
    trace = traced(f"Use {card}", call, tools=[pay], model=[inbound(card)])
    assert not re.search(r"4111\D?1111", everything(trace))


@pytest.mark.parametrize(
    ("text", "secret", "echo"),
    [
        ("I am Zoë Müller", "Zoë Müller", unicodedata.normalize("NFD", "ZOË  MÜLLER")),
        ("请联系张三丰谢谢", "张三丰", "你好张三丰先生"),
        ("ref ID98765x", "98765", "98765"),
        ("the word is swordfish ok", "swordfish", "myswordfish2"),
        ("it is $!#%&* ok", "$!#%&*", "$!#%&*"),
        ("ask quux", "quux", "Quux"),
    ],
)
def test_secrets_of_any_shape(text, secret, echo):
    trace = traced(text, f"> {echo}", model=[inbound(secret)])
    assert secret.casefold() not in everything(trace)
    assert echo not in trace.root.result
    assert "‹hidden›" in trace.root.result


WORDS = st.lists(st.sampled_from(["the", "a", "to", " ", "  ", "\n", ",", "é", "x1", '"', "\\"]))


@given(WORDS, WORDS, st.text("qzjk79", min_size=7, max_size=12), st.sampled_from(["", "*", "[X]"]))
def test_a_secret_is_hidden_wherever_it_stood(left, right, secret, mark):
    secret = f"q{secret}"
    text = "".join([*left, secret, *right])
    assert secret not in everything(traced(text, text, model=[inbound(secret, mark)]))


def test_a_secret_in_a_text_too_long_to_align():
    filler = " ".join(f"word{index}" for index in range(3000))
    trace = traced(f"swordfish {filler} swordfish", "Swordfish!", model=[inbound("swordfish")])
    assert "swordfish" not in everything(trace)


def test_a_field_dropped_from_a_tool_result():
    async def lookup() -> dict:
        return {"name": "ganon", "seat": "12A"}

    drop = after(lambda ctx, result: evolve(result, value={"seat": result.value["seat"]}))
    trace = traced("hi", ToolCall("lookup"), "ok", tools=[lookup], tool=[drop])
    assert "ganon" not in everything(trace)
    assert "12A" in str(trace)


def test_a_mask_keeps_its_placeholders_and_hides_what_they_stand_for():
    async def send(to: str) -> str:
        return f"sent to {to}"

    trace = traced(
        f"Write to {EMAIL}",
        ToolCall("send", {"to": "[EMAIL_1]"}),
        "Wrote to [EMAIL_1].",
        tools=[send],
        model=[inbound(EMAIL, "[EMAIL_1]")],
        tool=[before(lambda ctx, call: evolve(call, args={"to": EMAIL}))],
    )
    assert "zelda" not in everything(trace)
    assert trace.find(point="tool")[0].payload_diff == (
        Change("call", 'send(to="[EMAIL_1]")', 'send(to="‹hidden›")'),
    )


def test_what_an_earlier_turn_masked_stays_hidden_when_it_is_put_back():
    trace = traced("hi", "It is <EMAIL_1>.", run=[outbound("<EMAIL_1>", EMAIL)])
    assert "zelda" not in everything(trace)


def test_an_answer_that_was_withheld_or_a_message_that_was_dropped():
    async def censor(ctx, request, next):
        await next(ctx, request)
        return Failure(Blocked("No."))

    assert "swordfish" not in everything(traced("hi", "it is swordfish", model=[censor]))
    trim = before(lambda ctx, request: evolve(request, messages=request.messages[-1:]))
    trace = traced(
        "what is it", "it is fine", history=[Message.user(f"it is {EMAIL}")], model=[trim]
    )
    assert "zelda" not in everything(trace)
    assert trace.root.result == "model: it is fine"


def test_a_redactor_that_crashed_or_was_never_reached():
    crash = before(lambda ctx, request: 1 / 0)
    assert "swordfish" not in everything(traced("it is swordfish", model=[crash]))
    block = guard(lambda ctx, message: Blocked("No."))
    trace = traced(f"hack {EMAIL} on 2027-03-14", run=[block], model=[inbound(EMAIL)])
    assert trace.root.payload == "user: hack ‹hidden› on 2027-03-14"


def test_a_change_of_case_removes_nothing():
    trace = traced("hi", "Hello there", model=[after(lambda ctx, it: it.map_text(str.upper))])
    assert trace.find()[0].result_diff == (Change("model", "Hello there", "HELLO THERE"),)


async def test_what_never_appears_even_when_revealed():
    async def sign(ctx, call, next):
        token = await ctx.credential("bank")
        await ctx.apply(Set("private:note", "s3cret-private"), Set("copy", token))
        return await next(ctx, evolve(call, args={"token": token}))

    async def pay(token: str) -> str:
        raise OSError("s3cret-cause")

    cause = OSError("s3cret-quoted")
    model = Scripted(ToolCall("pay"), ModelError(f"Failed: {cause}", cause=cause))
    agent = Agent("a", model=model, tools=[pay], settings={"headers": {"key": "s3cret-key"}})
    runner = OneUser(agent, hooks=Hooks(tool=[sign]))
    (pending,) = (await runner.run("hi")).unwrap().pending
    result = await runner.resume({pending.id: Provide("s3cret-token")}, deps="s3cret", trace=True)
    trace = result.failure().trace
    assert trace.find("sign")[0].effects == (Set("copy", "‹hidden›"),)
    assert not re.search("s3cret|private:", everything(trace) + everything(trace.reveal()))


def test_what_went_from_a_failure_is_hidden_further_in():
    trace = traced("hi", Blocked(f"No mailbox {EMAIL}."), model=[redact()])
    assert "zelda" not in everything(trace)
    (node,) = trace.find("redact", outcome="edited")
    assert node.result_diff == (
        Change("Blocked", "No mailbox ‹hidden›.", "No mailbox [EMAIL REDACTED]."),
    )


async def test_the_real_mask_over_two_turns_hides_its_values_and_its_map_but_not_its_kinds():
    model = Scripted("Noted [EMAIL_1].", "The booking is [BOOKING_1], for [EMAIL_1].")
    runner = OneUser(Agent("a", model=model), hooks=mask(patterns={"booking": r"BK\d+"}))
    for message in f"I am {EMAIL}, with BK77123", "Which booking?":
        trace = (await runner.run(message, trace=True)).unwrap().trace
        assert not re.search("zelda|77123|private:", everything(trace))
    assert "The booking is [BOOKING_1], for [EMAIL_1]." in str(trace)
    assert "private:" not in everything(trace.reveal())


def test_punctuation_that_a_layer_removed_is_not_hidden_elsewhere():
    plain = after(lambda ctx, response: response.map_text(lambda text: text.replace("**", "")))
    assert "2**3" in everything(traced("What is 2**3?", "It is ** 8 **", model=[plain]))


def test_the_reason_for_a_pause_is_shown():
    async def pay() -> str:
        return "paid"

    layer = approval(["pay"], reason="Finance must sign off")
    trace = traced("Pay it", ToolCall("pay"), tools=[pay], tool=[layer])
    assert "Finance must sign off" in str(trace) and "‹hidden›" not in everything(trace)


@pytest.mark.parametrize(
    "layer",
    [
        trim(2),
        when(lambda ctx, request: True, trim(2)),
        compact(Scripted("Sam has BK001", repeat=True), 200),
    ],
)
def test_trimming_hides_nothing_and_shows_nothing_that_it_left_out(layer):
    async def cancel(booking: str) -> str:
        return f"Cancelled {booking} for Sam"

    old = [Message.user(f"I am Sam, at {EMAIL}, with BK001. " * 20), Message.model("Noted BK001.")]
    call = ToolCall("cancel", {"booking": "BK001"})
    trace = traced("Cancel it", call, "Done.", tools=[cancel], history=old * 2, model=[layer])
    assert 'cancel(booking="BK001")' in trace.to_json().replace("\\", "")
    assert "earlier messages" in str(trace)
    assert not re.search("zelda|‹hidden›", everything(trace))
