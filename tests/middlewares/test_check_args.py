import pytest

from middlewares import check_args
from pipeline import Crashed, Denied, ToolCall
from pipeline.testing import Scripted, probe
from tests.helpers import drain, history, results_in, runner_for


async def weather(city: str = "Paris", days: int = 1):
    return f"{city} {days}"


def passes(value, **rules):
    layer = check_args("t", **{kind: {"x": rule} for kind, rule in rules.items()})
    seen = probe(layer, ToolCall("t", {"x": value}))
    assert seen.reached or isinstance(seen.result.failure(), Denied)
    return bool(seen.reached)


async def results(layers, *arguments):
    model = Scripted([ToolCall("weather", it) for it in arguments], "done")
    runner = runner_for(model, tools=[weather], tool=layers)
    assert (await drain(runner.stream("hi")))[0] == ["done"]
    return [None if it.is_error else it.value for it in results_in(await history(runner))]


@pytest.mark.parametrize(
    "value",
    ["Paris", " PARÍS ", "Pa\u200bris", "Paris, France", ["Oslo", "paris"], {"to": "Paris"}],
)
def test_a_denied_text_is_found_however_it_is_written(value):
    assert not passes(value, deny=["Paris"])


@pytest.mark.parametrize("value", ["Oslo", "Parisville", None, 3, []])
def test_other_values_pass(value):
    assert passes(value, deny=["Paris"]) and passes(value, deny=[])


@pytest.mark.parametrize("name", ["Weather", " weather\n", "\ufeffweather"])
@pytest.mark.filterwarnings("ignore:check_args names")
async def test_a_rule_holds_however_the_tools_name_was_typed(name):
    layer = check_args(name, deny={"city": ["Paris"]})
    assert await results([layer], {"city": "Oslo"}, {"city": "Paris"}, {}) == ["Oslo 1", None, None]


def test_allow_takes_whole_values_only():
    cities = ["New York", "Oslo"]
    assert passes("new  york", allow=cities) and passes(["Oslo", "New York"], allow=cities)
    for value in ["York", "Oslo, Paris", ["Oslo", "Paris"], [], {"Oslo": 1}, None, 1]:
        assert not passes(value, allow=cities)
    assert passes(None, allow=["Oslo", None]) and not passes("Oslo", allow=[])


def test_numbers_and_bools_are_read_as_the_tool_will_read_them():
    assert not any(passes(value, deny=[13]) for value in [13, 13.0, "13", " 13 "])
    assert not any(passes(value, deny=[True]) for value in [True, "yes", "true", 1])
    assert passes(130, deny=[13]) and passes("no", deny=[True]) and passes("2", allow=[1, 2])


def test_a_rule_may_be_a_predicate():
    async def small(ctx, value):
        return value <= 100

    assert passes(100, allow=small) and not passes(101, allow=small) and passes(101, deny=small)
    assert not passes(13, allow=small, deny=[13])


@pytest.mark.parametrize(
    "options",
    [
        {"deny": {"x": lambda ctx, value: 1 / 0}},
        {"allow": {"x": lambda ctx, value: "no"}},
        {"rewrite": lambda ctx, args: None},
    ],
)
def test_a_broken_rule_stops_its_own_tool_only(options):
    layer = check_args("t", **options)
    seen = probe(layer, ToolCall("t", {"x": 1}))
    assert isinstance(seen.result.failure(), Crashed) and seen.reached == []
    assert probe(layer, other := ToolCall("other", {"x": 1})).reached == [other]


async def test_an_argument_that_is_left_out_is_judged_by_its_default():
    calls = [{"city": "Oslo"}, {"city": "paris"}, {}]
    denying = check_args("weather", deny={"city": ["Paris"]})
    allowing = check_args("weather", allow={"city": ["Paris"]})
    assert await results([denying], *calls) == ["Oslo 1", None, None]
    assert await results([allowing], *calls) == [None, "paris 1", "Paris 1"]


async def test_a_misspelt_argument_is_reported():
    layer = check_args("weather", deny={"ctiy": ["Paris"]})
    runner = runner_for(Scripted(ToolCall("weather")), tools=[weather], tool=[layer])
    assert "'ctiy', but weather takes ['city', 'days']" in str((await runner.run("hi")).failure())


def test_a_rewrite_gets_a_copy_and_keeps_the_rest_of_the_call():
    def tag(ctx, args):
        args["tags"].append(ctx.user_id)
        return args

    call = ToolCall("t", {"tags": []}, "id", provider={"gemini": {"signature": "s"}})
    reached = probe(check_args("t", rewrite=tag), call).reached
    assert reached == [ToolCall("t", {"tags": ["user"]}, "id", provider=call.provider)]
    assert call.args == {"tags": []}


@pytest.mark.scenario(17)
async def test_a_check_inside_a_rewrite_judges_the_call_that_runs():
    doubling = check_args("weather", rewrite=lambda ctx, args: {"days": args["days"] * 2})
    short = check_args("weather", allow={"days": lambda ctx, days: days <= 7})
    assert await results([doubling, short], {"days": 3}, {"days": 4}) == ["Paris 6", None]


@pytest.mark.parametrize(
    ("tool", "options", "said"),
    [
        (weather, {"deny": {"x": [1]}}, "name first"),
        ("t", {}, "takes `allow` or `deny`"),
        ("t", {"deny": {"x": [1]}, "rewrite": lambda ctx, args: args}, "two layers"),
        ("t", {"deny": ["Paris"]}, "dicts by argument"),
        ("t", {"deny": {"x": "Paris"}}, "Unless it is a list"),
        ("t", {"allow": {"x": [[1]]}}, "Use a predicate"),
        ("t", {"rewrite": lambda args: args}, "ctx, args"),
    ],
)
def test_bad_options_are_refused(tool, options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        check_args(tool, **options)
