"""A value that cannot be stored costs one call, and an odd one that can comes back as it was."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import pydantic
import pytest

from middlewares import approval, trim
from pipeline import Add, Agent, Append, Approve, Hooks, LimitExceeded, Runner, Set, ToolCall
from pipeline.testing import Scripted
from pipeline.values.frozen import freeze
from tests.helpers import results_in


@dataclasses.dataclass
class Page:
    rows: Any


@attrs.define
class Box:
    rows: Any


class Report(pydantic.BaseModel):
    rows: Iterable[str]


class Endless(Mapping):
    def __getitem__(self, key):
        return "x" * 2**20

    def __iter__(self):
        return map(str, itertools.count())

    def __len__(self):
        return 0


def nested(levels, wrap=list):
    value = "core"
    for _ in range(levels):
        value = wrap([value])
    return value


def doubled():
    value = freeze(["x" * 1000])
    for _ in range(50):
        value = freeze([value, value])
    return value


UNSTORABLE = {
    "a long number": lambda: 10**5000,
    "one inside": lambda: {"n": [Page(-(10**5000))]},
    "one as a key": lambda: {10**5000: 1},
    "many that are nearly too long": lambda: [10**4000] * 100_000,
    "deep": lambda: nested(2000),
    "deep by frozen steps": lambda: nested(600, freeze),
    "large by frozen steps": doubled,
    "endless": lambda: itertools.repeat("x" * 1000),
    "an endless mapping": Endless,
    "a live object": object,
}


def calling(tool, store, /, **layers):
    def answer(request):
        return ToolCall(tool.__name__) if request.messages[-1].text == "go" else "ok"

    hooks = Hooks(model=[trim(max_tokens=1000)], **layers)
    model = Scripted(answer, repeat=True)
    return Runner(Agent("a", model=model, tools=[tool], hooks=hooks), store=store)


@pytest.mark.parametrize("use", ["return", "set", "append"])
async def test_a_value_that_cannot_be_stored_costs_that_call_alone(new_store, use):
    async def fetch(ctx):
        if use == "return":
            return ctx.deps()
        write = Set if use == "set" else Append
        return await ctx.apply(Add("app:n"), write("app:k", ctx.deps())) and "done"

    runner, other = calling(fetch, new_store()), calling(fetch, new_store())
    for name, make in UNSTORABLE.items():
        await runner.run("go", user_id=name, deps=make)
        assert (await other.run("hi", user_id=name)).unwrap().text == "ok", name
        session = await other.session(user_id=name)
        (result,) = results_in(session.messages)
        assert result.is_error and session.state == {}, name


@pytest.mark.parametrize(
    "value", ["\ud800", "\udc00\ud800\udc00", "a\0b", 10**4299, nested(60)], ids=range(5)
)
async def test_an_odd_value_that_fits_comes_back_as_it_was(new_store, value):
    async def fetch(ctx):
        await ctx.apply(Set("app:\0\ud800", value))
        return {"\0\ud800": value}

    runner = calling(fetch, new_store(), tool=[approval(["fetch"])])
    (pending,) = (await runner.run("go", user_id="\0\ud800")).unwrap().pending
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "ok"
    session = await calling(fetch, new_store()).session(user_id="\0\ud800")
    assert session.state == {"app:\0\ud800": value}
    assert results_in(session.messages)[0].value == {"\0\ud800": value}


async def test_a_sum_that_overflows_leaves_the_number_as_it_was(new_store):
    async def fetch(ctx):
        await ctx.apply(Add("app:n", 1e308))

    runner = calling(fetch, new_store())
    for user in "ab":
        await runner.run("go", user_id=user)
    assert (await runner.session(user_id="c")).state == {"app:n": 1e308}


@pytest.mark.parametrize(
    "holder",
    [iter, Page, Box, lambda rows: Report(rows=rows), lambda rows: {"a": (Page([rows]),)}],
    ids=range(5),
)
def test_a_lazy_value_is_read_up_to_the_limit_and_no_further(holder):
    read = itertools.count()
    with pytest.raises(LimitExceeded, match="over the limit"):
        freeze(holder("x" * 2**20 for _ in read))
    assert 31 <= next(read) <= 33
    assert '["a", "b"]' in repr(freeze(holder(iter("ab")))).replace("'", '"')
