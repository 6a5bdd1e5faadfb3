import pytest
from returns.result import Failure

from middlewares import circuit_breaker, fallback, guardrail, instruct, retry, timeout
from pipeline import (
    Approve,
    Blocked,
    Hooks,
    LimitExceeded,
    ModelError,
    Paused,
    Usage,
    before,
)
from pipeline.testing import Scripted, probe
from tests.helpers import REQUEST, drain, naive_redactor, runner_for
from tests.middlewares.calling import BUSY, Gate, needs_approval


def test_models_are_asked_in_turn_under_their_own_names_until_one_answers():
    spares = [Scripted(BUSY, name="b"), Scripted(["th", "ird"], name="c"), Scripted("x", name="d")]
    seen = probe(fallback(*spares), REQUEST, ModelError("No such model."))
    assert (seen.result.unwrap().text, seen.chunks) == ("third", ["th", "ird"])
    assert [[it.model for it in spare.requests] for spare in spares] == [["b"], ["c"], []]


def test_if_all_fail_the_last_failure_is_the_result():
    last = ModelError("Last.")
    assert probe(fallback(Scripted(BUSY), Scripted(last)), REQUEST, BUSY).result == Failure(last)


@pytest.mark.parametrize("answer", ["fine", Blocked(), Paused(), LimitExceeded()])
def test_an_answer_or_a_refusal_is_final(answer):
    spare = Scripted("spare")
    probe(fallback(spare), REQUEST, answer)
    probe(fallback(Scripted(answer), spare), REQUEST, BUSY)
    assert spare.requests == []


async def test_a_model_that_raises_has_failed_but_a_layers_crash_is_final(caplog):
    async def broken(ctx, request):
        raise ConnectionError("key=secret")

    layer = fallback(broken, Scripted("spare", repeat=True))
    assert (await runner_for(broken, model=[layer]).run("hi")).unwrap().text == "spare"
    assert "'broken' failed" in caplog.text and "secret" not in caplog.text
    crashed = await runner_for(broken, model=[layer, before(lambda *_: 1 / 0)]).run("hi")
    assert isinstance(crashed.failure().cause, ZeroDivisionError)


async def test_a_spares_tokens_count_once():
    runner = runner_for(Scripted(BUSY), model=[fallback(Scripted("ok", usage=Usage(2, 3)))])
    assert (await runner.run("hi")).unwrap().usage == Usage(2, 3)


@pytest.mark.scenario(4)
async def test_there_is_no_fallback_once_a_chunk_has_reached_the_caller():
    def streamed(model, *layers):
        return drain(runner_for(model, model=layers).stream("hi"))

    half, whole = Scripted(["A", BUSY], repeat=True), Scripted("B", repeat=True)
    assert await streamed(half, fallback(whole)) == (["A"], Failure(BUSY))
    assert await streamed(Scripted(BUSY), fallback(half, whole)) == (["A"], Failure(BUSY))
    assert (await streamed(half, naive_redactor(), fallback(whole)))[0] == ["B"]


@pytest.mark.scenario(23)
async def test_a_pause_passes_fallback_and_retry_once():
    async def approval(ctx, request, next):
        return await needs_approval()(ctx, request, next)

    spare = Scripted("spare")
    runner = runner_for(Scripted("main"), model=[fallback(spare), retry(delay=0), approval])
    (pending,) = (await runner.run("hi")).unwrap().pending
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "main"
    assert spare.requests == []


async def test_a_model_that_hangs_is_retried_then_shut_out_and_the_spare_answers():
    spare = Scripted("spare", repeat=True)
    layers = [fallback(spare), retry(3, delay=0), circuit_breaker(2), timeout(0.01)]
    runner = runner_for(model := Gate(), model=layers)
    assert [(await runner.run("hi")).unwrap().text for _ in range(3)] == ["spare"] * 3
    assert model.calls == 2


@pytest.mark.parametrize("inner", [guardrail(["hack"]), instruct(lambda ctx: "Be brief.")])
def test_a_layer_that_the_spares_would_skip_is_flagged(inner):
    with pytest.raises(ValueError, match=f"List {inner.name} before fallback"):
        Hooks(model=[fallback(Scripted()), inner])


@pytest.mark.parametrize("models", [(), ("gemini",), ([Scripted()],)])
def test_it_takes_models(models):
    with pytest.raises(TypeError, match="one or more models"):
        fallback(*models)
