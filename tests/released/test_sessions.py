"""What 0.1.0 stored opens whole, and its pauses resume."""

import gzip
from pathlib import Path

import pytest

from pipeline import Approve, Runner, ToolCall
from tests.helpers import assert_valid
from tests.released.programs import PROGRAMS, agent, ran

PAID = [("A", 1, "c1")]


@pytest.fixture
def url(tmp_path):
    packed = Path(__file__).with_name("sessions.db.gz").read_bytes()
    (tmp_path / "a.db").write_bytes(gzip.decompress(packed))
    ran.clear()
    return f"sqlite:///{tmp_path}/a.db"


@pytest.mark.parametrize(
    ("name", "asked", "then_ran"),
    [
        ("plain", 1, PAID),
        ("finance_first", 2, PAID),
        ("finance_approved", 1, PAID),
        ("finance_edited", 1, [("B", 1, "c1")]),
        ("held_result", 1, []),
        ("held_answer", 1, []),
        ("second_attempt", 1, PAID),
        ("loop_ended", 1, PAID),
        ("temp_output", 1, PAID),
    ],
)
async def test_a_pause_resumes_and_repeats_nothing(url, name, asked, then_ran):
    runner = Runner(PROGRAMS[name]("ok"), store=url)
    (pending,) = [it for it in await runner.pending() if it.session_id == name]
    for _ in range(asked):
        assert ran == []
        reply = (await runner.resume({pending.id: Approve()})).unwrap()
        pending = reply.pending and reply.pending[0]
    assert (reply.text, ran) == ("ok", then_ran)
    assert_valid((await runner.session(session_id=name)).messages)


async def test_a_new_message_declines_an_old_pause(url):
    runner = Runner(agent("Fine."), store=url)
    await runner.run("Never mind", session_id="plain")
    assert "declined" in (await runner.session(session_id="plain")).messages[2].parts[0].text


async def test_the_shared_session_opens_under_the_name_default(url):
    async def receipt(ctx, call, next):
        assert (await ctx.load_artifact("user:receipt")).data == "A"
        return await next(ctx, call)

    runner = Runner(agent(ToolCall("stop"), "Again.", tool=[receipt]), store=url)
    assert (await runner.run("Hi", user_id="default")).unwrap().text == "Again."
    session = await runner.session(user_id="default", session_id="default")
    assert session.messages[3].text == "Hello."
    assert session.state == {"user:name": "Sam", "topic": "seats"}
