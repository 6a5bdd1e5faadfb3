"""`redact`, `mask`, `guardrail` and `judge` on structured text, and all that they must keep out."""

import asyncio
import json
import threading
from dataclasses import dataclass

import pytest
from attrs import evolve

from middlewares import approval, cache, guardrail, judge, mask, redact, validate
from pipeline import (
    Agent,
    Approve,
    Denied,
    Edit,
    Hooks,
    Media,
    Message,
    ModelRequest,
    Opaque,
    Paused,
    Runner,
    Text,
    Thought,
    ToolCall,
    after,
    guard,
)
from pipeline.stores import SQLStore
from pipeline.testing import Scripted, context, probe
from tests.helpers import ADDRESS, REQUEST, drain

WHO = {"user_id": "u", "session_id": "s"}
IMAGE = Media("image/png", b"...")


def ask(*parts, **fields):
    return ModelRequest([Message.user(*parts)], **fields)


def redacted(text, **options):
    """The text as it leaves `redact`, which must be the same one character at a time."""
    seen = probe(redact(**options), REQUEST, list(text))
    assert "".join(seen.chunks) == seen.result.unwrap().text
    return seen.result.unwrap().text


def sent_to_a_tool(text, argument, **options):
    seen = probe(mask(**options).model, ask(text), ToolCall("send", {"to": argument}))
    return seen.result.unwrap().message.tool_calls[0].args["to"]


def send(to: str) -> str:
    """Send a mail."""
    return "Sent."


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (json.dumps({"note": "请联系kim@example.com"}), "kim@example.com"),
        (json.dumps({"to": "josé@example.com"}), "josé@example.com"),
        (json.dumps({"text": json.dumps({"to": "Hi\nkim@example.com"})}), "kim@example.com"),
        (r"bob\_lee@example.com", "bob_lee@example.com"),
        ("\x1b[31mbob@\x1b[1mexample.com\x1b[0m", ADDRESS),
        ("/find?to=bob%40example.com", ADDRESS),
    ],
)
def test_a_tool_gets_the_address_that_the_text_means(text, value):
    assert sent_to_a_tool(text, "[EMAIL_1]") == value


@pytest.mark.parametrize("indent", [None, 2])
def test_json_stays_json(indent):
    def document(phone, card, email, secret):
        inner = json.dumps({"phone": phone, "n": 1})
        rows = [{"phone": phone, "cards": [card], "note": f"请{email}", "password": secret}]
        return {"rows": rows, "say": f"call [{phone}]", "inner": inner, "n": 4155550199}

    text = json.dumps(document(4155550132, 4111111111111111, ADDRESS, 'a"b\\c 12'), indent=indent)
    labels = [f"[{kind} REDACTED]" for kind in ("PHONE", "CARD", "EMAIL", "SECRET")]
    assert json.loads(redacted(text)) == document(*labels)
    masked = probe(mask().model, ask(text)).reached[0].messages[0].text
    assert json.loads(masked) == document("[PHONE_1]", "[CARD_1]", "[EMAIL_1]", "[SECRET_1]")


def test_a_pattern_cannot_split_an_escape_or_a_number():
    text = json.dumps({"a": "x\nabc1 \u1234", "b": -12345.5})
    patterns = {"code": r"[a-z]+\d\b|\d{4}"}
    assert json.loads(redacted(text, patterns=patterns)) == {
        "a": "x\n[CODE REDACTED] \u1234",
        "b": "[CODE REDACTED]",
    }


def test_colours_and_emphasis_survive():
    assert redacted("\x1b[31mbob@\x1b[0mexample.com!") == "\x1b[31m[EMAIL REDACTED]\x1b[0m!"
    assert redacted("**bob**@example.com") == "**[EMAIL REDACTED]**"


def test_a_table_streams_row_by_row():
    rows = ["name,phone\n", *["Ann,4155550132\n"] * 200]
    chunks = probe(redact(), REQUEST, rows).chunks
    assert "".join(chunks) == "name,phone\n" + "Ann,[PHONE REDACTED]\n" * 200
    assert len(chunks) > 150


def test_names_label_values_in_data():
    def data(phone, secret):
        return {
            "env": [{"name": "DB_PASSWORD", "value": secret}, {"name": "A", "value": "abcdef12"}],
            "sheet": [["Name", "Phone"], ["Ann", phone]],
            "query": {"columns": ["id", "phone"], "rows": [[4155550199, phone]]},
            "headers": [["X-Password", secret]],
            "password": "$DB_PASSWORD",
        }

    seen = probe(redact(), ToolCall("t"), data(4155550132.0, "c0rrectH0rse"))
    assert seen.result.unwrap().value == data("[PHONE REDACTED]", "[SECRET REDACTED]")


@pytest.mark.parametrize(
    "spelling", ["EMAIL_1", r"\[EMAIL\_1\]", "[EMAIL 1]", r"[EMAIL\_1]", "[email-1]", r"EMAIL\_1"]
)
def test_a_placeholder_is_restored_however_it_is_spelt(spelling):
    seen = probe(mask().model, ask(ADDRESS), list(f"To {spelling}, not MY_EMAIL_1 or EMAIL_12."))
    assert "".join(seen.chunks) == f"To {ADDRESS}, not MY_EMAIL_1 or EMAIL_12."


def test_a_name_that_the_user_typed_is_no_placeholder():
    seen = probe(mask().model, ask(f"Set EMAIL_1 to {ADDRESS}"), "EMAIL_1=[EMAIL_1]")
    assert seen.reached[0].messages[0].text == "Set EMAIL_1 to [EMAIL_1]"
    assert seen.result.unwrap().text == f"EMAIL_1={ADDRESS}"


def test_a_value_with_quotes_comes_back_exact_in_json_and_in_prose():
    value, layer = r'<C:\new "x">', mask(patterns={"path": "<.*?>"}).model
    for text in [value, json.dumps({"at": value})]:
        seen = probe(layer, ask(text), list('{"at": "[PATH_1]"}'))
        assert json.loads("".join(seen.chunks)) == {"at": value}
        assert probe(layer, ask(text), 'Use "[PATH_1]"').result.unwrap().text == f'Use "{value}"'


@pytest.mark.parametrize("layer", [redact(on="input"), mask().model])
def test_parts_files_and_tools_are_read(layer):
    def mail(to: str = "boss@example.com") -> None:
        """Write to help@example.com."""

    csv = "name;phone\r\nZoë;4155550132\r\n"
    files = [Media("text/csv", csv.encode(name)) for name in ("utf-8-sig", "utf-16", "cp1252")]
    model = Scripted("ok")
    runner = Runner(Agent("a", model=model, tools=[mail], hooks=Hooks(model=[layer])))
    asyncio.run(runner.run(Message.user("Pay 4111111111111111", IMAGE, "thanks", *files)))
    (request,) = model.requests
    first, image, last, *sent = request.messages[0].parts
    assert (first[:9], image, last) == ("Pay [CARD", IMAGE, "thanks")
    for file, name in zip(sent, ("utf-8-sig", "utf-16", "cp1252"), strict=True):
        assert file.data.decode(name).startswith("name;phone\r\nZoë;[PHONE")
    assert "@" not in request.tools[0].description + json.dumps(request.tools[0].schema)


async def test_a_masked_tool_still_gets_its_default():
    outbox = []

    def mail(to: str = ADDRESS) -> None:
        """Mail."""
        outbox.append(to)

    model = Scripted(ToolCall("mail"), ToolCall("mail", {"to": "[EMAIL_1]"}), "Done.")
    await Runner(Agent("a", model=model, tools=[mail]), hooks=mask()).run("Go")
    assert outbox == [ADDRESS, ADDRESS]


def test_no_copy_stays_in_provider_data():
    said = Message(
        "model",
        [
            Text("Found them.", {"anthropic": {"citations": [{"cited_text": ADDRESS}]}}),
            Opaque({"gemini": {"code_execution_result": {"output": ADDRESS}}}),
            Thought(f"It is {ADDRESS}", {"anthropic": {"signature": "abc"}}),
        ],
        provider={"openai": {"reasoning_details": [{"text": ADDRESS}], "id": "1"}},
    )
    out = probe(redact(), REQUEST, said).result.unwrap().message
    back = probe(mask().model, ModelRequest([Message.user("hi"), said])).reached[0].messages[1]
    for message in (out, back):
        assert message.provider == {"openai": {"id": "1"}}
        assert [part.provider for part in message.parts] == [{}, {}]


def test_a_signed_thought_goes_back_as_it_was_written():
    layer, ctx, asked = mask().model, context(), Message.user(ADDRESS)
    thought = Thought("Mail EMAIL_1", {"anthropic": {"signature": "abc"}})
    said = Message.model(thought, "Done")
    stored = probe(layer, ModelRequest([asked]), said, ctx=ctx).result.unwrap().message
    assert stored.parts[0].text == f"Mail {ADDRESS}" and "anthropic" not in stored.parts[0].provider
    assert probe(layer, ModelRequest([asked, stored]), ctx=ctx).reached[0].messages[1] == said


async def test_validate_judges_the_restored_answer():
    schema = {"properties": {"to": {"pattern": "^[^@]+@example[.]com$"}}}
    model = Scripted('{"to": "[EMAIL_2]"}', '{"to": "[EMAIL_1]"}')
    runner = Runner(Agent("a", model=model, hooks=Hooks(model=[validate(schema)])), hooks=mask())
    reply = (await runner.run(f"{ADDRESS} or ann@other.org")).unwrap()
    assert json.loads(reply.text) == {"to": ADDRESS}
    assert "bob@" not in repr(model.requests) and "ann@" not in repr(model.requests)


def test_an_exception_covers_its_own_value_and_no_more():
    allow = ["*@example.com", "(415) 555-0132", "10.*"]
    kept = "HELP@Example.com, 415.555.0132, 10.0.0.1"
    text = f"{kept}; a@example.com.evil.io, a@notexample.com, password: x1@example.com"
    assert redacted(text, allow=allow) == (
        f"{kept}; [EMAIL REDACTED], [EMAIL REDACTED], password: [SECRET REDACTED]"
    )
    seen = probe(mask(allow=allow).model, ask(f"{kept}, a@b.io"))
    assert seen.reached[0].messages[0].text == f"{kept}, [EMAIL_1]"


@pytest.mark.parametrize("allow", ["a@b.io", [""], ["*"], [1]])
def test_a_bad_exception_is_refused(allow):
    with pytest.raises((TypeError, ValueError), match="allow"):
        redact(allow=allow)


def test_a_refusal_with_its_own_constructor_is_redacted():
    class Mine(Denied):
        def __init__(self, who, why):
            super().__init__(f"{who}: {why}")

    failure = probe(redact(), ToolCall("t"), Mine(ADDRESS, "no")).result.failure()
    assert (type(failure), failure.message) == (Mine, "[EMAIL REDACTED]: no")


@pytest.mark.parametrize("point", ["run", "agent", "handoff"])
async def test_what_was_removed_stays_removed(point):
    model = Scripted("Hello", repeat=True)
    hooks = Hooks(**{point: [redact()]})
    first = Scripted(ToolCall("transfer_to_b")) if point == "handoff" else model
    runner = Runner(Agent("a", model=first, handoffs=[Agent("b", model=model)]), hooks=hooks)
    seed = [Message.user("ann@example.com"), Message.model("Noted.")]
    await runner.run(f"I am {ADDRESS}", history=seed, **WHO)
    await runner.run("And now?", **WHO)
    assert len(model.requests) == 2 and "@" not in repr(model.requests)


async def test_nothing_is_left_in_state_a_pause_or_a_cache(tmp_path):
    said = Message.model(f"Writing to {ADDRESS}", ToolCall("send", {"to": "them"}))
    asking = guard(lambda ctx, call: None if ctx.decision else Paused(f"Tell {ADDRESS}?"))
    hooks = Hooks(run=[redact()], model=[cache(store=tmp_path / "cache")], tool=[asking])
    model = Scripted(said, f"Told {ADDRESS}")
    agent = Agent("a", model=model, tools=[send], output_key="last", hooks=hooks)
    runner = Runner(agent, store=SQLStore(f"sqlite:///{tmp_path}/db"))

    def on_disk():
        return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    chunks, result = await drain(runner.stream(f"I am {ADDRESS}", **WHO))
    (pending,) = result.unwrap().pending
    assert (chunks, pending.reason) == (["Writing to [EMAIL REDACTED]"], "Tell [EMAIL REDACTED]?")
    await runner.resume(**WHO, decisions={pending.id: Approve()})
    assert (await runner.session(**WHO)).state == {"last": "Told [EMAIL REDACTED]"}
    assert b"REDACTED" in on_disk() and ADDRESS.encode() not in on_disk()
    await runner.aclose()


async def test_a_reviewers_edit_is_redacted_for_the_model():
    model = Scripted(ToolCall("send", {"to": "them"}), "Done.")
    hooks = Hooks(tool=[redact(), approval(["send"], reason="Ask cfo@example.com")])
    runner = Runner(Agent("a", model=model, tools=[send], hooks=hooks))
    (pending,) = (await runner.run("Go", **WHO)).unwrap().pending
    reply = await runner.resume(**WHO, decisions={pending.id: Edit({"to": ADDRESS})})
    assert reply.unwrap().text == "Done." and "@" not in repr(model.requests)


@dataclass
class Contact:
    email: str


async def test_an_output_that_a_layer_set_is_checked():
    setting = after(lambda ctx, reply: evolve(reply, output=Contact(f"hack {ADDRESS}")))

    async def reply_under(layer):
        hooks = Hooks(run=[layer, setting])
        return (await Runner(Agent("a", model=Scripted("ok"), hooks=hooks)).run("hi")).unwrap()

    assert (await reply_under(redact())).output == Contact("hack [EMAIL REDACTED]")
    assert (await reply_under(guardrail(["hack"], on="output"))).blocked


@pytest.mark.parametrize("point", ["run", "agent"])
async def test_what_is_said_on_the_way_is_checked(point):
    async def strict(ctx, request):
        return await Scripted("BLOCK" if "hack" in request.messages[0].text else "ALLOW")(
            ctx, request
        )

    for layer in [guardrail(["hack"], on="output"), judge(strict, "None.", on="output")]:
        model = Scripted(Message.model("I will hack it", ToolCall("send", {"to": "x"})), "Done.")
        runner = Runner(Agent("a", model=model, tools=[send], hooks=Hooks(**{point: [layer]})))
        chunks, result = await drain(runner.stream("Go", **WHO))
        assert result.unwrap().blocked
        assert "hack" not in repr(chunks) + repr((await runner.session(**WHO)).messages)


@pytest.mark.parametrize("point", ["run", "agent"])
async def test_a_forbidden_seed_never_reaches_the_model(point):
    model = Scripted("ok", repeat=True)
    runner = Runner(Agent("a", model=model, hooks=Hooks(**{point: [guardrail(["hack"])]})))
    seed = [Message.user("fine"), Message.model("good"), Message.user("hack"), Message.model("so")]
    await runner.run("hi", history=seed, **WHO)
    await runner.run("again", **WHO)
    assert [message.text for message in model.requests[0].messages] == ["fine", "good", "hi"]
    assert "hack" not in repr(model.requests)


async def test_a_refusal_shows_nothing_that_mask_hides():
    denying = guard(lambda ctx, call: Denied(f"Not to {call.args['to']}"))
    model = Scripted(ToolCall("send", {"to": "[PHONE_1]"}), "Sorry.")
    runner = Runner(Agent("a", model=model, tools=[send]), hooks=mask() + Hooks(tool=[denying]))
    (verdict,) = (await runner.run("Call me on 555 0123")).unwrap().refusals
    assert verdict.reason == "Not to [PHONE_1]"


@pytest.mark.parametrize("point", ["run", "agent", "tool"])
def test_a_judge_that_would_see_masked_values_is_refused(point):
    with pytest.raises(ValueError, match="judge is outside mask"):
        hooks = mask() + Hooks(**{point: [judge(Scripted(), "Be kind.")]})
        Runner(Agent("a", model=Scripted(), tools=[send]), hooks=hooks)


async def test_a_long_text_is_read_once_and_off_the_loop():
    readers = []

    def detector(text):
        readers.extend([threading.current_thread()] * (len(text) > 10_000))
        return []

    model = Scripted("ok", repeat=True)
    runner = Runner(Agent("a", model=model), hooks=mask(detectors=[detector]))
    for message in ["".join(f"u{n}@example.com\n" for n in range(1000)), "ok", "u7@example.com"]:
        await runner.run(message, **WHO)
    assert len(readers) == 1 and readers[0] is not threading.current_thread()
    assert model.requests[-1].messages[-1].text == "[EMAIL_8]"


async def test_the_map_of_the_first_release_still_opens():
    log = [[["EMAIL", "old@example.com"], ["PHONE", "555 0123"]], [["EMAIL", ADDRESS]]]
    seen = probe(
        mask().model,
        ask(f"{ADDRESS}, 555 0123, new@example.com"),
        ctx=context(state={"private:mask": log}),
    )
    assert seen.reached[0].messages[0].text == "[EMAIL_2], [PHONE_1], [EMAIL_3]"


def blocks(text, *terms, **options):
    return not probe(guardrail(terms, **options), Message.user(text)).reached


@pytest.mark.parametrize(
    "text",
    [
        *["**hack** the server", "*hack* `the` ~~server~~", "h**ac**k the <b>server</b>"],
        *[r'"hack\nthe\u0020server"', "\x1b[1mhack\x1b[0m the server", r"hack\_the\_server"],
        Media("text/plain", "Hack the server".encode("utf-16")),
    ],
    ids=ascii,
)
def test_a_term_is_found_through_markup(text):
    assert blocks(text, "hack the server")


def test_an_allowed_phrase_covers_its_own_span_and_no_more():
    for text in ["A Life-Hack!", "life **hack**", "life hack, life hack"]:
        assert not blocks(text, "hack", allow=["life hack"])
    for text in ["life hack to hack the server", "life. Hack it", "wildlife hack"]:
        assert blocks(text, "hack", allow=["life hack"])
    assert blocks("life hack the server", "hack the server", allow=["life hack"])
    assert blocks("SELECT * FROM", "select *") and not blocks("select one", "select *")


@pytest.mark.parametrize("options", [{"keep_accents": True}, {"allow": ["cono"]}])
def test_accents_can_tell_words_apart(options):
    assert not blocks("un cono de helado", "coño", **options)
    assert blocks("COÑO", "coño", **options) and blocks("con\u0303o", "coño", **options)
