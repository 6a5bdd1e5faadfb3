import asyncio
from collections.abc import Sequence

import pytest
from returns.result import Failure

from middlewares import authorize, cache, guardrail, log, retry
from pipeline import Denied, Hooks, Message, Reject, Stack, ToolCall, fail_open, when
from pipeline.testing import context, probe
from tests.helpers import REQUEST, passing


def always(ctx, payload):
    return True


STACK = Stack(log(), when(always, Stack(cache(), retry())))


def test_a_stack_is_a_sequence():
    assert isinstance(STACK, Sequence) and STACK[0].name == "log" and STACK[:] == STACK
    assert STACK[0] in STACK and "retry" in STACK and [*reversed(STACK)] == [STACK[1], STACK[0]]


def test_edits_reach_inside_a_wrapper():
    assert repr(STACK.without("cache")[1]) == "when(always, retry)"
    assert STACK.without("cache").without("retry") == STACK[:1]
    assert repr(STACK.replace("retry", passing)[1]) == "when(always, cache, passing)"
    assert STACK.insert(passing, before="cache").names[:2] == ["log", "passing"]
    assert STACK.insert(passing, after="cache").names[-1] == "passing"


def test_hooks_are_edited_on_every_stack_that_has_the_name():
    hooks = Hooks(run=[passing], model=[log(), retry()], tool=[retry()])
    assert repr(hooks.without("retry")) == "Hooks(run=[passing], model=[log])"
    inserted = hooks.insert(passing, after="retry")
    assert [len(stack) for stack in inserted.stacks.values()] == [1, 0, 3, 2, 0]
    assert hooks.replace("log", Hooks(model=[passing])).model.names == ["passing", "retry"]
    with pytest.raises(ValueError, match="cache is outside guardrail"):
        Hooks(model=[guardrail(["x"])]).insert(cache(), before="guardrail")


@pytest.mark.parametrize("layers", [STACK, Hooks(model=STACK)])
def test_an_unknown_name_lists_the_known_ones(layers):
    with pytest.raises(ValueError, match=r"'chache'.*cache"):
        layers.without("chache")
    with pytest.raises(TypeError, match="either before"):
        layers.insert(passing)


def test_wrappers_take_hooks():
    async def broken(ctx, payload, next):
        raise OSError

    hooks = Hooks(tool=[broken, authorize({})])
    assert probe(when(lambda ctx, call: False, hooks), ToolCall("t")).reached
    assert isinstance(probe(fail_open(hooks), ToolCall("t")).result.failure(), Denied)


def test_probe_names_a_payload_that_is_for_another_stack():
    with pytest.raises(TypeError, match="only on `tool`"):
        probe(Hooks(tool=[passing]), REQUEST)
    with pytest.raises(TypeError, match="authorize goes on `tool` or `handoff`"):
        probe(authorize({}), Message.user("hi"))
    with pytest.raises(TypeError, match="not a str"):
        probe(guardrail(["hack"]), "hack")


def test_probe_does_what_the_runner_would():
    seen = probe(Stack(), ToolCall("t"), ctx=context(decision=Reject("no")))
    assert (seen.reached, seen.result) == ([], Failure(Denied("A person declined this call. no")))
    with pytest.raises(asyncio.CancelledError):
        probe(passing, REQUEST, asyncio.CancelledError())


async def test_an_awaited_probe_runs_in_the_tests_own_task():
    task = asyncio.current_task()
    seen = await probe(passing, ToolCall("t"), lambda ctx, call: asyncio.current_task() is task)
    assert seen.result.unwrap().value is True
    both = await asyncio.gather(probe(passing, REQUEST), probe(passing, REQUEST))
    assert [seen.result.unwrap().text for seen in both] == ["ok", "ok"]
