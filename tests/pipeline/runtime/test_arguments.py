"""Layers judge the call that will run."""

import uuid
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from attrs import evolve
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from middlewares import approval, audit, authorize, check_args, retry
from pipeline import (
    Approve,
    Crashed,
    Denied,
    Edit,
    Media,
    Stack,
    Tool,
    ToolCall,
    ToolError,
    before,
    describe,
    guard,
    observe,
    tool,
    when,
)
from pipeline.testing import Scripted
from tests.helpers import runner_for


class Line(BaseModel):
    sku: str
    count: int = 1


async def order(amount: float = 900, urgent: bool = False, lines: list[Line] = ()) -> list:
    return [amount, urgent, [line.count for line in lines]]


async def outcome(call, *tools, layers=()):
    """The arguments that a layer saw, and the result that the model was told."""
    seen, model = [], Scripted(call, "done")

    async def watch(ctx, call, next):
        seen.append(call.args)
        return await next(ctx, call)

    (await runner_for(model, tools=tools, tool=[*layers, watch]).run("go")).unwrap()
    return seen, model.requests[-1].messages[-1].tool_results[0]


ORDER = {"amount": 900, "urgent": False, "lines": []}
ONE_LINE = {"lines": [{"sku": "a", "count": 1}]}


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({}, {}),
        ({"amount": "5", "urgent": "yes"}, {"amount": 5, "urgent": True}),
        ({"amount": None}, {}),
        ({"lines": '[{"sku": "a"}]'}, ONE_LINE),
        ({"lines": [{"sku": "a", "count": None}]}, ONE_LINE),
    ],
)
async def test_a_layer_sees_defaults_coercions_and_repairs(given, changes, direct):
    made = Tool("order", "", tool(order).schema, lambda ctx, call: 1) if direct else order
    seen, result = await outcome(ToolCall("order", given), made)
    assert seen == [ORDER | changes] and not result.is_error


@pytest.mark.parametrize("amount", ["nan", "-inf", float("nan"), "1e999", "five", [5]])
async def test_an_invalid_call_reaches_no_policy_and_no_tool(amount):
    watched = []
    rule = guard(lambda ctx, call: Denied() if call.args["amount"] > 100 else None)
    layers = [observe(after=lambda ctx, result: watched.append(result.failure())), rule]
    seen, result = await outcome(ToolCall("order", {"amount": amount}), order, layers=layers)
    assert result.is_error and "amount" in result.text and seen == []
    assert isinstance(watched[0], ToolError)


async def test_a_rewriter_may_mend_a_call_and_the_layers_passed_over_then_judge_it():
    mend = before(lambda ctx, call: evolve(call, args={"amount": 5000}))
    small = check_args("order", allow={"amount": lambda ctx, amount: amount < 100})
    _, result = await outcome(ToolCall("order", {"amount": "x"}), order, layers=[small, mend])
    assert "not allowed" in result.text


async def test_any_layer_may_supply_a_missing_argument():
    async def whoami(user: str) -> str:
        return user

    async def supply(ctx, call, next):
        return await next(ctx, evolve(call, args={"user": ctx.user_id}))

    assert (await outcome(ToolCall("whoami"), whoami, layers=[supply]))[1].value == "default"

    async def trip(ctx, call, next):
        return call.args["user"]

    assert "required" in (await outcome(ToolCall("whoami"), whoami, layers=[trip]))[1].text


async def raise_it(ctx, call, next):
    return await next(ctx, evolve(call, args={**call.args, "amount": "5000"}))


SMALL = authorize(lambda ctx, call: call.args["amount"] < 100)
ALWAYS = lambda ctx, call: True  # noqa: E731


@pytest.mark.parametrize(
    "layers",
    [[SMALL, raise_it], [when(ALWAYS, SMALL), raise_it], [when(ALWAYS, Stack(SMALL, raise_it))]],
)
async def test_a_policy_judges_again_what_an_inner_layer_changed(layers):
    seen, result = await outcome(ToolCall("order", {"amount": 5}), order, layers=layers)
    assert "Permission denied" in result.text and seen == []


async def test_a_renamed_call_is_judged_recorded_and_run_as_the_new_tool():
    async def wipe(all: bool = True) -> str:
        return "wiped"

    rename, tools, records = before(lambda ctx, call: ToolCall("wipe", id=call.id)), [], []
    _, result = await outcome(
        ToolCall("order"), order, wipe, layers=[authorize({"order": ["user"]}), rename]
    )
    assert "may not use wipe" in result.text
    layers = [audit(records.append), rename, observe(lambda ctx, _: tools.append(ctx.tool.name))]
    seen, result = await outcome(ToolCall("order"), order, wipe, layers=layers)
    assert (seen, tools, result.value, result.name) == ([{"all": True}], ["wipe"], "wiped", "order")
    assert "wipe" in [record["tool"] for record in records if record["event"] == "started"]


async def test_a_policy_that_changes_a_call_on_its_second_look_is_a_crash():
    @describe("doubling", roles=["policy"])
    async def doubling(ctx, call, next):
        return await next(ctx, evolve(call, args={"amount": call.args["amount"] * 2}))

    runner = runner_for(Scripted(ToolCall("order")), tools=[order], tool=[doubling, raise_it])
    assert isinstance((await runner.run("go")).failure(), Crashed)


async def test_what_a_layer_leaves_alone_is_converted_once():
    async def pay(cents: Annotated[int, AfterValidator(lambda euros: euros * 100)], note: str = ""):
        return [cents, note]

    noted = before(lambda ctx, call: evolve(call, args={**call.args, "note": "hi"}))
    _, result = await outcome(ToolCall("pay", {"cents": 2}), pay, layers=[noted])
    assert result.value == [200, "hi"]


async def test_a_default_that_varies_keeps_its_value_across_a_pause():
    async def pay(key: str = Field(default_factory=lambda: uuid.uuid4().hex)) -> str:
        return key

    model = Scripted(ToolCall("pay"), "done")
    runner = runner_for(model, tools=[pay], tool=[approval(["pay"])])
    (pending,) = (await runner.run("go")).unwrap().pending
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "done"
    assert model.requests[-1].messages[-1].tool_results[0].value == pending.call.args["key"]


async def test_an_edit_is_settled_like_any_call_and_asks_nobody_again():
    model = Scripted(ToolCall("order"), "done")
    runner = runner_for(model, tools=[order], tool=[approval(["order"])])
    (pending,) = (await runner.run("go")).unwrap().pending
    assert (await runner.resume({pending.id: Edit({"amount": "5"})})).unwrap().text == "done"
    assert model.requests[-1].messages[-1].tool_results[0].value["result"] == [5, False, []]


async def test_typed_values_are_shown_as_json_and_a_secret_default_is_not():
    @dataclass
    class Box:
        side: Decimal

    async def ship(box: Box, tags: set[str], key: SecretStr = SecretStr("s3cret")):  # noqa: B008
        return key.get_secret_value()

    call = ToolCall("ship", {"box": {"side": "1.5"}, "tags": ["b", "a", "b"]})
    seen, result = await outcome(call, ship)
    assert seen == [{"box": {"side": 1.5}, "tags": ["a", "b"]}] and result.value == "s3cret"


async def test_each_attempt_gets_values_of_its_own():
    got = []

    async def drain(items: list[int]):
        got.append(items.copy())
        items.clear()
        raise ToolError("Busy.", retryable=True)

    await outcome(ToolCall("drain", {"items": [1]}), drain, layers=[retry(2, delay=0)])
    assert got == [[1], [1]]


async def test_a_rule_works_on_a_property_that_takes_anything():
    anything = Tool("put", "", {"properties": {"x": True}}, lambda ctx, call: "put")
    rule = check_args("put", deny={"x": ["no"]})
    assert (await outcome(ToolCall("put", {"x": 1}), anything, layers=[rule]))[1].value == "put"


async def test_a_rule_for_one_tool_leaves_a_like_named_one_alone():
    tools = [Tool(name, "", {}, lambda ctx, call: call.args) for name in ("get_user", "get-user")]
    rule = check_args("get_user", rewrite=lambda ctx, args: {"id": 0})
    assert (await outcome(ToolCall("get-user"), *tools, layers=[rule]))[1].value == {}


async def test_a_picture_that_a_tool_returns_is_media_not_text():
    picture = Media("image/png", b"\x89PNG" * 1000)
    _, result = await outcome(ToolCall("look"), tool(lambda: {"chart": picture}, name="look"))
    assert result.media == (picture,) and len(result.text) < 100


def test_all_that_an_author_wrote_reaches_the_model():
    def book(seats: Annotated[int, "How many"], row: int = Field(1, description="From 1")):
        """Book seats.

        Args:
            seats: At most nine.

        Returns:
            The booking's id.

        Note:
            It cannot be undone.
        """

    made = tool(book)
    assert made.schema["properties"]["seats"]["description"] == "How many At most nine."
    assert made.schema["properties"]["row"]["description"] == "From 1"
    assert "booking's id" in made.description and "cannot be undone" in made.description
    assert "nine" not in made.description


def test_a_typed_dict_works_or_the_error_names_the_cure():
    class Seat(TypedDict):
        row: int

    def book(seat: Seat):
        pass

    try:
        assert "row" in str(tool(book).schema)
    except TypeError as error:
        assert "typing_extensions" in str(error)


async def test_a_number_compares_as_the_one_that_the_tool_gets():
    async def pay(amount: Decimal, limit: float = float("inf")):
        pass

    (seen,), _ = await outcome(ToolCall("pay", {"amount": "500.00000000000000001"}), pay)
    assert 500 < seen["amount"] < 500.001 and seen["limit"] > 1e300


def test_text_on_a_field_of_an_argument_reaches_the_model():
    @dataclass
    class Seats:
        count: Annotated[int, "How many"]

    def book(seats: Seats):
        pass

    assert tool(book).schema["$defs"]["Seats"]["properties"]["count"]["description"] == "How many"


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ({"rate": 1.5, "count": 2}, "1.5 2"),
        ({"count": 2, "rate": 1}, "1.0 2"),
        ({"rate": 1.5, "count": True}, "1.5 1"),
        ({"rate": 1.5, "count": 2, "more": 3}, "Invalid arguments. more"),
    ],
)
async def test_plain_arguments_are_converted_unless_they_have_just_their_types(given, seen):
    async def scale(rate: float, count: int) -> str:
        return f"{rate!r} {count!r}"

    model = Scripted(ToolCall("scale", given), "Done.")
    await runner_for(model, tools=[scale]).run("Go")
    assert model.requests[-1].messages[-1].tool_results[0].text.startswith(seen)


async def test_a_constraint_in_a_default_holds_for_a_plain_argument():
    async def take(count: int = Field(1, le=5)) -> int:
        return count

    model = Scripted(ToolCall("take", {"count": 6}), "Done.")
    await runner_for(model, tools=[take]).run("Go")
    assert model.requests[-1].messages[-1].tool_results[0].is_error


@pytest.mark.parametrize(
    ("count", "more", "given", "told"),
    [
        ({}, {}, {"count": 2}, "2"),
        ({}, {}, {"count": "2"}, "2"),
        ({}, {}, {"count": True}, "Invalid"),
        ({"default": 1}, {}, {}, "1"),
        ({"maximum": 1}, {}, {"count": 2}, "Invalid"),
        ({}, {"required": ["count", "unit"]}, {"count": 2}, "Invalid"),
        ({}, {"maxProperties": 0}, {"count": 2}, "Invalid"),
    ],
)
async def test_a_plain_argument_is_held_to_all_of_a_hand_written_schema(count, more, given, told):
    schema = {"type": "object", "properties": {"count": {"type": "integer", **count}}, **more}
    take = Tool("take", "", schema, lambda ctx, call: repr(call.args["count"]))
    _, result = await outcome(ToolCall("take", given), take)
    assert result.text.startswith(told)
