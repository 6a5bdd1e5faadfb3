"""What the observers and the cassette write, beside `redact` and `mask`."""

import json
import logging
from itertools import permutations

import pytest

from middlewares import audit, cassette, log, mask, redact
from pipeline import (
    Agent,
    Hooks,
    Media,
    Message,
    ModelError,
    Opaque,
    Provide,
    Thought,
    ToolCall,
    ToolError,
)
from pipeline.testing import Scripted
from pipeline.values.verdicts import POINTS
from tests.helpers import ADDRESS, OneUser
from tests.middlewares.pii_samples import KEY
from tests.middlewares.test_otel import Collector

PHONE = "+44\N{NO-BREAK SPACE}20 7946 0958"
CREDENTIAL, SIGNATURE = "open-sesame", "s1gnature"
ASKED = Message.user(f"Mail {ADDRESS}", Media("image/png", uri=f"https://files.test/?{SIGNATURE}"))


async def send(ctx, to: str):
    return {"to": to, "fax": PHONE, "note": KEY, "used": await ctx.credential("mail")}


async def fail():
    raise ToolError(f"{ADDRESS} and {PHONE} are unknown.")


async def converse(hooks):
    """Two turns with personal data in every place that can hold it. The second one fails."""
    calls = [ToolCall("send", {"to": ADDRESS}), ToolCall("fail")]
    said = [Thought(ADDRESS), Opaque({"code": ADDRESS}), f"To {ADDRESS}.", *calls]
    b = Agent("b", model=Scripted(f"Call {PHONE}.", ModelError(f"{KEY} is wrong.")))
    model = Scripted(said, ToolCall("transfer_to_b"))
    a = Agent("a", model=model, instructions=f"Use {KEY}.", tools=[send, fail], handoffs=[b])
    runner = OneUser(a, hooks=hooks)
    (pending,) = (await runner.run(ASKED)).unwrap().pending
    (await runner.resume({pending.id: Provide(CREDENTIAL)})).unwrap()
    assert isinstance((await runner.run("Thanks")).failure(), ModelError)


def leaked(written):
    return [it for it in (ADDRESS, "7946 0958", KEY, CREDENTIAL, SIGNATURE) if it in written]


def everywhere(*layers):
    return Hooks(**dict.fromkeys(POINTS, layers))


@pytest.mark.parametrize("order", [*permutations(["watch", "redact", "mask"])], ids="-".join)
async def test_contents_hold_no_personal_data_or_key_in_any_order(order, caplog):
    caplog.set_level(logging.INFO)
    sdk = Collector()
    watch = everywhere(log(contents=True), sdk.layer(contents=True))
    hooks = {"watch": watch, "redact": everywhere(redact()), "mask": mask()}
    await converse(sum((hooks[name] for name in order), Hooks()))
    for written in (caplog.text, "".join(span.to_json() for span in sdk.spans())):
        assert "Thanks" in written and leaked(written) == []


async def test_an_audit_record_holds_the_real_arguments_and_nothing_else():
    records = []
    await converse(mask() + Hooks(tool=[audit(records.append)]))
    assert leaked(json.dumps(records)) == [ADDRESS]


@pytest.mark.parametrize("hiding", [mask().model, [redact(on="input")]], ids=["mask", "redact"])
async def test_a_cassette_holds_only_what_the_model_was_sent(hiding, tmp_path):
    await converse(Hooks(model=[*hiding, cassette(file := tmp_path / "calls.json")]))
    requests = [call["request"] for call in json.loads(file.read_text())["calls"]]
    assert len(requests) == 3 and leaked(json.dumps(requests)) == []


def test_a_cassette_outside_mask_is_flagged(tmp_path):
    with pytest.raises(ValueError, match="values that mask hides"):
        Hooks(model=[cassette(tmp_path / "calls.json")]) + mask()
