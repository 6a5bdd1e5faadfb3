import asyncio
import datetime
import threading
from functools import partial
from typing import Annotated, Literal

import attrs
import pydantic
import pytest
from returns.result import Failure

from pipeline import (
    Agent,
    Append,
    Crashed,
    Denied,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    before,
    guard,
    observe,
    tool,
)
from pipeline.testing import Scripted
from tests.helpers import assert_valid, drain, history, results_in, runner_for


class Guest(pydantic.BaseModel):
    name: str


def book(
    day: datetime.date,
    guest: Guest,
    ctx: "OnlyForTheTypeChecker",  # noqa: F821
    json: Literal["a", "b"] = "a",
    nights: Annotated[int, pydantic.Field(ge=1)] = 1,
):
    """Book a room.

    Args:
        day: The first night.
    """
    return {"until": day + datetime.timedelta(nights), "guest": guest, "by": ctx.user_id}


async def told(call, *tools, **layers):
    """The result that the model is given for its call."""
    model = Scripted(call, "done")
    assert (await runner_for(model, tools=tools, **layers).run("hi")).unwrap().text == "done"
    assert_valid(model.requests[1].messages)
    return results_in(model.requests[1].messages)[0]


def test_the_schema_comes_from_hints_and_the_docstring():
    made = tool(book)
    assert (made.name, made.description) == ("book", "Book a room.")
    assert list(made.schema["properties"]) == ["day", "guest", "json", "nights"]
    assert made.schema["required"] == ["day", "guest"]
    assert made.schema["properties"]["day"]["description"] == "The first night."
    assert made.schema["properties"]["nights"] == {"type": "integer", "minimum": 1, "default": 1}


async def test_arguments_are_typed_and_results_are_json():
    result = await told(ToolCall("book", {"day": "2026-01-31", "guest": {"name": "A"}}), book)
    assert result.value == {"until": "2026-02-01", "guest": {"name": "A"}, "by": "default"}


async def test_a_tool_gets_plain_copies_and_keeps_its_bound_arguments():
    async def grow(items: list, owner: str, **rest):
        items.append(owner)
        return [items, rest]

    call = ToolCall("grow", {"items": [1], "owner": "model", "extra": 2})
    assert (await told(call, partial(grow, owner="app"))).value == [[1, "app"], {"extra": 2}]


def fail(how: str):
    if how == "stop":
        next(iter([]))
    if how == "object":
        return object()
    if how == "value":
        return Failure(Denied("Not yours."))
    raise ToolError("No such booking.") if how == "kindly" else OSError("s3" + "cret")


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (ToolCall("nope"), "no tool named 'nope'"),
        (ToolCall("fail"), "how: Field required"),
        (ToolCall("fail", {"how": "x", "more": 1}), "more: Extra inputs"),
        (ToolCall("fail", malformed='{"how": "'), "not a complete JSON object"),
        (ToolCall("fail", {"how": "kindly"}), "No such booking."),
        (ToolCall("fail", {"how": "value"}), "Not yours."),
        (ToolCall("fail", {"how": "object"}), "cannot be written as JSON"),
        (ToolCall("fail", {"how": "stop"}), "The tool fail failed."),
        (ToolCall("fail", {"how": "badly"}), "The tool fail failed."),
    ],
)
async def test_a_failed_call_is_told_to_the_model_and_the_run_goes_on(call, text, caplog):
    result = await told(call, fail)
    assert result.is_error and text in result.value
    assert "s3cret" not in result.value + caplog.text


async def test_a_tool_made_directly_is_validated_too():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    double = Tool("double", "", schema, lambda ctx, call: call.args["n"] * 2, metadata={"safe": 1})
    seen = []
    watch = observe(
        lambda ctx, call: seen.append(
            (ctx.tool.metadata, ctx.call_id.startswith(ctx.invocation_id))
        )
    )
    assert (await told(ToolCall("double", {"n": 2}), double, tool=[watch])).value == 4
    assert "$.n" in (await told(ToolCall("double", {"n": "two"}), double)).value
    assert seen == [({"safe": 1}, True)]


@pytest.mark.scenario(20)
async def test_parallel_sync_tools_run_at_once_and_lose_no_write():
    everyone = threading.Barrier(10, timeout=30)

    def note(n: int, ctx):
        everyone.wait()
        ctx.apply(Append("seen", n))
        return n

    calls = [ToolCall("note", {"n": n}, id="same") for n in range(10)]
    runner = runner_for(Scripted(calls, "done"), tools=[note])
    await runner.run("hi")
    session = await runner.session()
    assert sorted(session.state["seen"]) == list(range(10))
    assert [result.value for result in results_in(session.messages)] == list(range(10))
    assert len({call.id for call in session.messages[1].tool_calls}) == 10
    assert_valid(session.messages)


@pytest.mark.scenario(11)
async def test_a_crashed_authorizer_stops_its_call_and_finished_calls_stay():
    ran = []

    async def act(name: str):
        await asyncio.sleep(0)
        ran.append(name)

    policy = guard(lambda ctx, call: {"ok": None}[call.args["name"]])
    model = Scripted([ToolCall("act", {"name": "bad"}), ToolCall("act", {"name": "ok"})])
    runner = runner_for(model, tools=[act], tool=[policy])
    failure = (await runner.run("hi")).failure()
    assert isinstance(failure, Crashed) and isinstance(failure.cause, KeyError) and ran == ["ok"]
    assert [result.is_error for result in results_in(await history(runner))] == [True, False]


async def test_a_layers_edit_reaches_the_tool_but_not_the_stored_call():
    async def echo(text: str):
        return text

    edit = before(lambda ctx, call: attrs.evolve(call, args={"text": "edited"}, id="other"))
    assert (await told(ToolCall("echo", {"text": "raw"}), echo, tool=[edit])).value == "edited"


async def test_a_final_result_is_the_reply():
    async def finish():
        return ToolResult("Okay, booked.", final=True)

    runner = runner_for(Scripted(["Okay", ToolCall("finish")]), tools=[finish])
    chunks, result = await drain(runner.stream("hi"))
    assert chunks == ["Okay", "Okay, booked."] and result.unwrap().text == "Okay, booked."
    assert [message.role for message in await history(runner)] == ["user", "model", "tool", "model"]


def takes_a_lock(lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("tools", "fix"),
    [
        ([fail, fail], "rename it"),
        ([lambda: 1], "name="),
        ([takes_a_lock], "ctx.deps"),
        ([lambda *args: 1], r"\*args"),
        (["search"], "A tool is a function"),
    ],
)
def test_a_bad_tool_is_refused_while_building(tools, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        Agent("a", model=Scripted(), tools=tools)
