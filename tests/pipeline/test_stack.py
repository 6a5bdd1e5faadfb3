import asyncio
import contextvars
import logging
import threading

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from returns.result import Failure, Success

from pipeline import (
    Add,
    Crashed,
    Denied,
    Hooks,
    Stack,
    TextChunk,
    ToolCall,
    ToolResult,
    before,
    describe,
    guard,
    streaming,
    when,
)
from pipeline.testing import context, probe
from tests.helpers import ADDRESS, REQUEST, naive_redactor, passing, recording
from tests.pipeline.test_values import JSON


def tag(label):
    async def layer(ctx, text, next):
        return (await next(ctx, f"{text}{label}")).map(lambda out: f"{out}{label}")

    return layer


def plain_tag(ctx, text, next):
    return next(ctx, text + "p").map(lambda out: out + "p")


async def twice(ctx, text, next):
    await next(ctx, text)
    return await next(ctx, text + "2")


async def refuse(ctx, text, next):
    return Failure(Denied(text))


async def answer(ctx, text, next):
    return Success("answered")


LAYERS = st.lists(
    st.sampled_from([tag("a"), tag("b"), plain_tag, twice, refuse, answer]), max_size=3
)


def observed(middleware):
    seen = probe(middleware, "", lambda ctx, text: Success(f"[{text}]"))
    return seen.result, seen.reached


def test_the_first_layer_is_outermost():
    assert observed(Stack(tag("a"), tag("b"))) == (Success("[ab]ba"), ["ab"])


@given(LAYERS)
def test_an_empty_stack_changes_nothing(layers):
    assert observed(Stack()) == (Success("[]"), [""])
    stack = Stack(*layers)
    assert observed(Stack() + stack) == observed(stack) == observed(stack + Stack())


@given(LAYERS, LAYERS, LAYERS)
def test_grouping_does_not_matter(a, b, c):
    async def opaque(ctx, text, next):
        return await Stack(*b)(ctx, text, next)

    flat = observed(Stack(*a, *b, *c))
    assert observed((Stack(*a) + Stack(*b)) + Stack(*c)) == flat
    assert observed(Stack(*a, Stack(Stack(*b), *c))) == flat
    assert observed(Stack(*a, opaque, *c)) == flat


def vandalise(value):
    for child in list(value.values() if isinstance(value, dict) else value):
        if isinstance(child, dict | list):
            vandalise(child)
    with pytest.raises(TypeError):
        value.clear()


@given(JSON)
def test_no_layer_can_alter_what_another_holds(data):
    async def vandal(ctx, call, next):
        result = await next(ctx, call)
        for held in (call.args, ctx.state, result.unwrap().value):
            vandalise(held)
        for value, field in ((call, "name"), (ctx, "state"), (result.unwrap(), "value")):
            with pytest.raises(AttributeError):
                setattr(value, field, None)
        return result

    seen = probe(vandal, ToolCall("t", {"x": data}), ToolResult([data]), state={"x": data})
    assert seen.result.unwrap().value == [data]
    assert seen.reached[0].args == seen.state == {"x": data}


async def test_a_stack_wraps_any_handler():
    assert await Stack(tag("a")).wrap(lambda ctx, text: Success(text))(context(), "") == Success(
        "aa"
    )


async def returns_the_request(ctx, request, next):
    return request


async def returns_nothing(ctx, request, next):
    await next(ctx, request)


async def forgets_to_await(ctx, request, next):
    return next(ctx, request)


async def wraps_the_request(ctx, request, next):
    return Success(request)


async def fails_with_text(ctx, request, next):
    return Failure("no")


@pytest.mark.scenario(10)
@pytest.mark.parametrize(
    ("layer", "got"),
    [
        (returns_the_request, "returned ModelRequest"),
        (returns_nothing, "`return` missing"),
        (forgets_to_await, "`await` missing"),
        (wraps_the_request, "Success(ModelRequest)"),
        (fails_with_text, "Failure(str)"),
    ],
)
def test_a_wrong_result_names_the_layer_and_what_was_expected(layer, got):
    crash = probe(Stack(passing, layer), REQUEST).result.failure()
    assert isinstance(crash, Crashed) and crash.layer == layer.__name__
    assert all(said in str(crash) for said in (layer.__name__, got, "Success(ModelResponse)"))


def test_a_raise_keeps_its_cause_and_hides_its_message():
    error = KeyError("s3cret")

    async def broken(ctx, payload, next):
        raise error

    seen = probe(broken, REQUEST)
    assert seen.result.failure().cause is error and not seen.reached
    assert "s3cret" not in repr(seen.result.failure())


@pytest.mark.parametrize("bad", ["text", naive_redactor, lambda ctx, payload: None, Hooks()])
def test_what_is_no_layer_is_refused_while_building(bad):
    with pytest.raises(TypeError, match=r"\(ctx, payload, next\)"):
        Stack(bad)


async def test_plain_layers_share_the_callers_task_thread_and_variables():
    variable, seen = contextvars.ContextVar("variable"), []

    def plain(ctx, payload, next):
        seen.append((variable.get(), threading.get_ident(), asyncio.current_task()))
        ctx = ctx.apply(Add("n", 2))
        return next(ctx, payload).map(lambda n: (n, variable.get()))

    async def handler(ctx, payload):
        await asyncio.sleep(0)
        variable.set("inner")
        return Success(ctx.state["n"])

    variable.set("outer")
    assert await Stack(plain, plain).wrap(handler)(context(), 0) == Success(((4, "inner"), "inner"))
    assert seen == [("outer", threading.get_ident(), asyncio.current_task())] * 2
    assert variable.get() == "inner"


async def test_cancellation_unwinds_plain_and_async_layers():
    seen, started = [], asyncio.Event()

    def plain(ctx, payload, next):
        try:
            return next(ctx, payload)
        finally:
            seen.append("<plain")

    async def hang(ctx, payload):
        started.set()
        await asyncio.Event().wait()

    stack = Stack(recording("a", seen), plain, recording("b", seen))
    task = asyncio.create_task(stack.wrap(hang)(context(), 0))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and seen == ["a>", "b>", "<b", "<plain", "<a"]


def test_a_lambda_may_hand_on_to_async_code():
    assert observed(lambda ctx, text, next: tag("a")(ctx, text, next))[0] == Success("[a]a")


@pytest.mark.scenario(1)
@pytest.mark.parametrize("cut", range(1, len(ADDRESS)))
def test_a_naive_redactor_cannot_leak(cut):
    seen = probe(naive_redactor(), REQUEST, [f"to {ADDRESS[:cut]}", ADDRESS[cut:]])
    assert seen.chunks == ["to [X]"]


def test_the_log_says_which_layer_buffers(caplog):
    with caplog.at_level(logging.WARNING):
        assert probe(Stack(streaming(passing)), REQUEST, ["a", "b"]).chunks == ["a", "b"]
        assert probe(Stack(passing, naive_redactor()), REQUEST, ["a", "b"]).chunks == ["ab"]
    assert [record.args for record in caplog.records] == [("passing",)]


@streaming
async def shout(ctx, request, next):
    inner = ctx.with_send(lambda chunk: ctx.send(attrs.evolve(chunk, text=chunk.text.upper())))
    return (await next(inner, request)).map(lambda it: it.map_text(lambda t: t.upper() + "!"))


@streaming
def plain_shout(ctx, request, next):
    inner = ctx.with_send(lambda chunk: ctx.send(TextChunk(chunk.text.upper())))
    return next(inner, request).map(lambda it: it.map_text(lambda t: t.upper() + "!"))


@pytest.mark.parametrize("layer", [shout, plain_shout])
def test_a_streaming_layer_wraps_the_channel_and_the_rest_follows(layer):
    assert probe(layer, REQUEST, ["a", "b"]).chunks == ["A", "B", "!"]


def test_a_streaming_layer_that_rewrites_what_was_sent_crashes():
    crash = probe(streaming(naive_redactor()), REQUEST, [ADDRESS]).result.failure()
    assert isinstance(crash, Crashed) and "other text than it streamed" in str(crash)


def test_an_object_may_be_a_streaming_layer():
    class Counter:
        @streaming
        async def __call__(self, ctx, payload, next):
            return await next(ctx, payload)

    assert probe(Counter(), REQUEST, ["a", "b"]).chunks == ["a", "b"]
    assert repr(Stack(Counter())) == "Stack(Counter)"


MEMO = describe("memo", {"size": 3}, inside={"policy": "A hit would skip it"})(passing)
POLICY = guard(lambda ctx, payload: None)


def test_hooks_join_point_by_point():
    hooks = Hooks(model=[POLICY]) + Hooks(model=[MEMO], tool=[passing])
    assert repr(hooks) == "Hooks(model=[guard(<lambda>), memo(size=3)], tool=[passing])"


@pytest.mark.parametrize(
    "build",
    [
        lambda: Hooks(tool=[MEMO, before(lambda ctx, it: it), POLICY]),
        lambda: Hooks(tool=[MEMO]) + Hooks(tool=[POLICY]),
        lambda: Hooks(tool=[when(lambda ctx, it: True, MEMO), POLICY]) + Hooks(),
    ],
)
def test_a_dangerous_order_is_refused_with_the_reason_and_the_fix(build):
    with pytest.raises(ValueError, match=r"would skip it\. List guard.* before memo") as caught:
        build()
    assert str(caught.value).count("waive=[") == 1


def test_a_layer_on_a_stack_that_it_does_not_fit_is_refused():
    with pytest.raises(TypeError, match="Move it to `tool`"):
        Hooks(model=[describe("only", points=["tool"])(passing)])
