"""Pauses of a wrapped client: inside its functions' own calls, at a model, and for a credential."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
from google.genai.errors import ServerError
from pydantic import BaseModel

from middlewares import approval, redact
from pipeline import Approve, Edit, Hooks, InvalidInput, Paused, Provide, Reject, ToolCall
from pipeline.hosts.genai import wrap
from pipeline.stores import MemoryStore
from tests.helpers import ADDRESS
from tests.pipeline.hosts.on_genai import client_for
from tests.pipeline.hosts.script import OVERLOADED, Script

MODEL, ASK, HELP = "gemini-test", Hooks(tool=[approval(["pay"])]), ToolCall("helper")


def paying(amount):
    return ToolCall("pay", {"amount": amount})


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int) -> str:
        paid.append(amount)
        return f"receipt-{amount}"

    return pay


def ask(client, *tools, contents="hi", **config):
    config = {"tools": list(tools), **config}
    return client.models.generate_content(model=MODEL, contents=contents, config=config)


def resume(client, decisions, *tools):
    return client.models.resume(decisions, config={"tools": list(tools)})


def waiting(start, *args, **options):
    """The ids that wait, by the amount of each call."""
    with pytest.raises(Paused) as paused:
        start(*args, **options)
    return {one.call and one.call.args.get("amount"): one.id for one in paused.value.pending}


def approving(ids):
    return dict.fromkeys(ids.values(), Approve())


def delegating(script, *tools, hooks=ASK):
    """A function that asks a client of its own, whose store is gone when it returns."""
    real = client_for(script)

    def helper() -> str:
        return ask(wrap(real, hooks), *tools, contents="help").text

    return helper


@pytest.mark.parametrize("depth", [1, 2])
def test_calls_inside_and_outside_are_each_decided_by_another_worker(depth, pay, paid, tmp_path):
    store = f"sqlite:///{tmp_path}/pauses.db"
    inner = Script([paying(1), paying(2), paying(3)], "inner-done")
    helper = delegating(inner, pay)
    for _ in range(depth - 1):
        helper = delegating(Script(HELP, "inner-done"), helper)
    real = client_for(outer := Script([HELP, paying(4)], "done"))

    def worker():
        return wrap(real, ASK, store=store, user_id="ann")

    ids = waiting(ask, worker(), helper, pay)
    assert (sorted(ids), paid) == ([1, 2, 3, 4], [])
    with pytest.raises(InvalidInput):
        resume(worker(), {ids[4]: Approve(), ids[1]: Provide("secret")}, helper, pay)
    assert waiting(resume, worker(), {ids.pop(4): Approve()}, helper, pay) == ids
    assert waiting(resume, worker(), {ids.pop(1): Approve()}, helper, pay) == ids
    last = {ids[2]: Reject("Too much."), ids[3]: Edit({"amount": 30})}
    assert (resume(worker(), last, helper, pay).text, paid) == ("done", [4, 1, 30])
    assert all(said in inner.requests[1] for said in ["help", "receipt-1", "Too much."])
    assert "inner-done" in outer.requests[1]
    with pytest.raises(InvalidInput):
        resume(worker(), last, helper, pay)


@pytest.mark.parametrize("lasting", [True, False])
def test_a_functions_finished_calls_are_not_made_again(lasting, pay, paid):
    class Plan(BaseModel):
        step: str

    script = Script(HELP, '{"step": "tea"}', "noted", paying(1), "paid", paying(2), "both", "done")
    client = wrap(client_for(script), Hooks(tool=[approval(["pay", "helper"])]))
    kept = client.chats.create(model=MODEL, config={"tools": [pay]})

    def helper() -> str:
        plan = ask(client, response_schema=Plan, response_mime_type="application/json").parsed
        chat = kept if lasting else client.chats.create(model=MODEL, config={"tools": [pay]})
        said = "".join(chunk.text or "" for chunk in chat.send_message_stream(plan.step))
        return said + chat.send_message("again").text + chat.send_message("again").text

    ids = waiting(ask, client, helper)
    for _ in range(2):
        ids = waiting(resume, client, approving(ids), helper)
    assert (resume(client, approving(ids), helper).text, paid) == ("done", [1, 2])
    assert [script.requests[-2].count(said) for said in ("tea", "noted", "again")] == [1, 1, 2]
    assert "notedpaidboth" in script.requests[-1]


async def test_a_function_may_make_its_calls_at_once(pay, paid):
    async def slow() -> str:
        await asyncio.sleep(0.05)
        paid.append("slow")

    scripts = Script(paying(1), "a"), Script(paying(2), "b"), Script(ToolCall("slow"), "c")
    clients = [wrap(client_for(script), ASK).aio for script in scripts]

    async def helper() -> str:
        asked = [ask(one, pay, slow, contents=f"part {at}") for at, one in enumerate(clients)]
        return "".join(response.text for response in await asyncio.gather(*asked))

    client = wrap(client_for(outer := Script(HELP, "done")), Hooks()).aio
    with pytest.raises(Paused) as paused:
        await ask(client, helper)
    await resume(client, {one.id: Approve() for one in paused.value.pending}, helper)
    assert (paid[0], sorted(paid[1:])) == ("slow", [1, 2]) and "abc" in outer.requests[1]


def test_a_function_may_resume_a_call_by_itself(pay, paid):
    inner = wrap(client_for(Script(paying(1), "one", paying(2), "two")), ASK)

    def helper() -> str:
        try:
            first = ask(inner, pay, contents="first")
        except Paused as paused:
            first = resume(inner, {paused.pending[0].id: Approve()}, pay)
        return first.text + ask(inner, pay, contents="second").text

    client = wrap(client_for(outer := Script(HELP, "done")), Hooks())
    resume(client, approving(waiting(ask, client, helper)), helper)
    assert paid == [1, 2] and "onetwo" in outer.requests[1]


def test_what_a_layer_removes_is_not_stored(pay, paid):
    class Watched(MemoryStore):
        async def apply(self, key, effects):
            written.append(repr(effects))
            return await super().apply(key, effects)

    def look(email: str) -> str:
        return email

    def helper() -> str:
        return ask(inner, contents=ADDRESS).text + ask(inner, look, pay, contents=ADDRESS).text

    script = Script(ADDRESS, ToolCall("look", {"email": ADDRESS}), [ADDRESS, paying(1)], "paid")
    written, inner = [], wrap(client_for(script), ASK)
    client = wrap(client_for(Script(HELP, "done")), Hooks(tool=[redact()]), store=Watched())
    assert resume(client, approving(waiting(ask, client, helper)), helper).text == "done"
    assert paid == [1] and "REDACTED" in str(written) and ADDRESS not in str(written)


@pytest.mark.parametrize("next_try", ["hi", "something else"])
def test_a_function_that_went_on_after_a_failure_repeats_nothing(next_try, pay, paid):
    def look() -> str:
        paid.append("look")
        return "found"

    def helper() -> str:
        with suppress(ServerError):
            return ask(inner, look, pay).text
        return ask(inner, look, pay, contents=next_try).text

    again = [] if next_try == "hi" else [OVERLOADED]
    script = Script(ToolCall("look"), OVERLOADED, paying(1), *again, "paid")
    inner, client = wrap(client_for(script), ASK), wrap(client_for(Script(HELP, "done")), Hooks())
    assert resume(client, approving(waiting(ask, client, helper)), helper).text == "done"
    assert paid == ["look", 1] and not script.answers
    assert "found" in script.requests[3] if again else "receipt-1" in script.requests[3]


def test_a_function_that_cannot_be_resumed_fails_and_says_why(pay, paid):
    inner, numbers = wrap(client_for(Script(paying(1), paying(1))), ASK), count()

    def helper() -> str:
        return ask(inner, pay, contents=f"try {next(numbers)}").text

    def pooled() -> str:
        with ThreadPoolExecutor() as pool:
            return pool.submit(helper).result()

    client = wrap(client_for(Script(HELP, ToolCall("pooled"))), Hooks())
    with pytest.raises(InvalidInput, match="same contents"):
        resume(client, approving(waiting(ask, client, helper)), helper)
    with pytest.raises(Paused, match="cannot resume"):
        ask(client, pooled)
    assert not paid


async def asking_first(ctx, request, next):
    if "dear" in request.messages[-1].text and ctx.decision is None:
        raise Paused("This will cost a lot.")
    return await next(ctx, request)


def test_a_model_call_waits():
    client = wrap(client_for(script := Script("yes", "fine")), Hooks(model=[asking_first]))
    chat = client.chats.create(model=MODEL)
    assert chat.resume(approving(waiting(chat.send_message, "dear one"))).text == "yes"
    assert "declined" in chat.resume({waiting(chat.send_message, "dear two")[None]: Reject()}).text
    waiting(chat.send_message, "dear three")
    assert chat.send_message("cheap").text == "fine"
    assert [word in script.requests[1] for word in ("one", "two", "three")] == [True, False, False]


def test_an_answer_that_waits_is_neither_streamed_nor_asked_for_again(pay, paid):
    async def reviewing(ctx, request, next):
        result = await next(ctx, request)
        if result.unwrap().text and ctx.decision is None:
            raise Paused("Check the answer.")
        return result

    client = wrap(client_for(Script(paying(1), "draft")), Hooks(model=[reviewing]))
    chat, chunks = client.chats.create(model=MODEL, config={"tools": [pay]}), []
    ids = waiting(chunks.extend, (chunk.text for chunk in chat.send_message_stream("hi")))
    assert not any(chunks)
    assert "".join(chunk.text or "" for chunk in chat.resume_stream(approving(ids))) == "draft"
    assert paid == [1]


@pytest.mark.parametrize("user", ["ann", ""])
def test_credentials_are_asked_for_once_each(user, pay, paid):
    async def signing_in(ctx, call, next):
        seen.append([await ctx.credential("bank"), await ctx.credential("card")])
        return await next(ctx, call)

    seen, real = [], client_for(Script(paying(1), "done"))
    client = wrap(real, Hooks(tool=[signing_in]), user_id=user)
    ids = waiting(resume, client, {waiting(ask, client, pay)[1]: Provide("s-1")}, pay)
    assert resume(client, {ids[1]: Provide("s-2")}, pay).text == "done"
    assert (seen, paid) == ([["s-1", "s-2"]], [1])
