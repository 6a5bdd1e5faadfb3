from returns.result import Failure, Success

from pipeline import Message, ModelError, ModelResponse, Text, ToolCall, Usage
from pipeline.testing import Scripted, context
from tests.helpers import REQUEST, drain, runner_for


async def ask(model, ctx=None):
    return await model(ctx or context(), REQUEST)


async def test_each_kind_of_answer_comes_in_turn():
    call, whole = ToolCall("search"), ModelResponse("cut", finish_reason="length")
    model = Scripted("a", call, Message.model("b"), whole, ModelError("Down."))
    assert (await ask(model)).unwrap().text == "a"
    assert (await ask(model)).unwrap().message.tool_calls == (call,)
    assert (await ask(model)).unwrap().text == "b"
    assert (await ask(model)).unwrap() is whole
    assert await ask(model) == Failure(ModelError("Down."))
    assert model.requests == [REQUEST] * 5


async def test_a_result_is_given_and_an_ordinary_exception_is_raised():
    results = [Success(ModelResponse("a")), Failure(ModelError("Down."))]
    model = Scripted(*results, ["a", error := OSError()])
    assert [await ask(model), await ask(model)] == results
    assert (await runner_for(model).run("hi")).failure().cause is error


async def test_a_function_of_the_request_may_be_sync_or_async():
    async def shout(request):
        return request.messages[-1].text.upper()

    model = Scripted(lambda request: request.messages[-1].text, shout)
    assert [(await ask(model)).unwrap().text for _ in range(2)] == ["hi", "HI"]


async def test_a_script_that_runs_out_says_so_unless_it_repeats():
    once, looping = Scripted("a"), Scripted("a", "b", repeat=True)
    await ask(once)
    assert "has 1 answers and was called 2 times" in str((await ask(once)).failure())
    assert [(await ask(looping)).unwrap().text for _ in range(3)] == ["a", "b", "a"]
    assert isinstance(await ask(Scripted(repeat=True)), Failure)


async def test_a_list_is_the_chunks_of_one_answer():
    signed = Text("!", {"acme": {"signature": "s"}})
    chunks, result = await drain(runner_for(Scripted(["He", "llo", signed])).stream("hi"))
    assert chunks == ["He", "llo", "!"]
    assert result.unwrap().message.parts == ("Hello", "!")
    assert result.unwrap().message.parts[1].provider == signed.provider


async def test_a_failure_in_a_list_breaks_the_stream_off():
    chunks, result = await drain(runner_for(Scripted(["A", ModelError("Cut."), "B"])).stream("hi"))
    assert (chunks, result) == (["A"], Failure(ModelError("Cut.")))


async def test_usage_is_spent_for_each_success():
    ctx, model = context(), Scripted("a", ModelError(), "b", usage=Usage(3, 1))
    for _ in range(3):
        await ask(model, ctx)
    assert ctx.usage == Usage(6, 2)
