"""What `check_laws` tries: a payload, and the ways in which `next` may answer it."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attrs import evolve, frozen

from pipeline.agents.agent import Agent
from pipeline.testing.scripted import Scripted
from pipeline.values.failures import (
    Blocked,
    Crashed,
    Denied,
    HookError,
    LimitExceeded,
    ModelError,
    ToolError,
)
from pipeline.values.messages import Media, Message, Opaque, Text, Thought, ToolCall, ToolResult
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply, Tool
from pipeline.values.verdicts import Point

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

SEARCH = Tool("search", "Search the web.", {"type": "object"}, lambda ctx, call: "found")
INNER = "an inner layer"
_AGENT = Agent("agent", model=Scripted())
_IMAGE = Media("image/png", b"\x89PNG")
_WORDS = (
    *("hi", "Hello, World.", "bob@example.com", "+44 20 7946 0958", "4111 1111 1111 1111"),
    *("123-45-6789", "[EMAIL_1]", '{"a": 1}', "<b>", "Straße", "e\u0301", "你好", "🙂", "\n"),
)
_FAULTS = (
    Blocked("Not that."),
    LimitExceeded("Too many calls."),
    Crashed("An inner layer raised KeyError.", layer=INNER, cause=KeyError("key")),
)
_MODEL_FAULTS = (ModelError("Bad request.", status=400), ModelError("Busy.", retryable=True))
_TOOL_FAULTS = (Denied("Not allowed."), ToolError("It broke."), ToolError("Busy.", retryable=True))


@frozen
class Case:
    """`next` gives `answer`, streamed in pieces that end at `cuts`, or fails with `failure`."""

    payload: Any
    answer: Any
    cuts: tuple[int, ...]
    failure: HookError


def cases(
    point: Point, payloads: Sequence[Any], own_words: Sequence[str]
) -> "SearchStrategy[Case]":
    """Cases such as a runner makes. Half of the words are `own_words`, if there are any."""
    from hypothesis import strategies as st

    words = st.sampled_from(_WORDS) | st.sampled_from(own_words or _WORDS)
    texts = st.lists(words, min_size=1, max_size=5).map(" ".join)
    data = texts | texts.map(lambda text: {"items": [{"note": text, "count": 1}]})
    calls = texts.map(lambda text: ToolCall(SEARCH.name, {"query": text}, "call-1"))
    asked = st.builds(Message.user, texts) | st.builds(Message.user, texts, st.just(_IMAGE))
    extras = st.sampled_from([Thought("Hmm."), _IMAGE, Opaque({})]) | texts
    said = st.builds(_said, texts, st.lists(extras, max_size=2))
    calling = st.builds(_said, texts, st.lists(calls | extras, min_size=1, max_size=2))
    rounds = st.lists(st.tuples(st.lists(calls, min_size=1, max_size=2), data), max_size=1)
    history = st.lists(st.tuples(asked, rounds, said), min_size=1, max_size=3).map(_history)
    replies = said.map(lambda message: Reply(message.text, message=message))

    generated: dict[Point, tuple[SearchStrategy[Any], SearchStrategy[Any]]] = {
        "model": (
            history.map(lambda messages: ModelRequest(messages, tools=[SEARCH])),
            (said | calling).map(ModelResponse),
        ),
        "tool": (calls, data.map(ToolResult)),
        "run": (asked, replies),
        "agent": (asked.map(lambda message: AgentCall(_AGENT, message)), replies),
        "handoff": (history.map(lambda it: Handoff(_AGENT, "other", it)), st.none()),
    }
    payload, answer = generated[point]
    return st.builds(
        lambda payload, answer, cuts, failure: Case(payload, answer or payload, cuts, failure),
        st.sampled_from(payloads) if payloads else payload,
        answer,
        st.lists(st.integers(1, 40), max_size=3).map(tuple),
        st.sampled_from(
            (_TOOL_FAULTS if point in ("tool", "handoff") else _MODEL_FAULTS) + _FAULTS
        ),
    )


def for_tools(case: Case, tools: Sequence[str]) -> list[Case]:
    """A generated tool call as one of each of these names or patterns, and of some other tool."""
    if not tools or not isinstance(case.payload, ToolCall):
        return [case]
    names = dict.fromkeys(re.sub(r"[*?]", "x", name) for name in [*tools, "other_tool"])
    return [evolve(case, payload=evolve(case.payload, name=name)) for name in names]


def _said(text: str, more: Sequence[Any], id: str = "new") -> Message:
    """A model's message, with an id on each call and a signature on each part that can have one."""
    parts: list[Any] = [Text(text, {"acme": {"signature": id}})] if text else []
    for index, part in enumerate(more, 1):
        signed: dict[str, Any] = {"provider": {"acme": {"signature": f"{id}-{index}"}}}
        if isinstance(part, ToolCall):
            signed["id"] = f"{id}-{index}"
        parts.append(part if isinstance(part, str) else evolve(part, **signed))
    return Message.model(*parts)


def _history(turns: Sequence[Any]) -> list[Message]:
    """Whole turns, then one that waits for the model."""
    messages: list[Message] = []
    for number, (asked, rounds, said) in enumerate(turns):
        messages.append(asked)
        for calls, value in rounds:
            messages.append(calling := _said("", calls, f"old-{number}"))
            results = (ToolResult(value, name=it.name, call_id=it.id) for it in calling.tool_calls)
            messages.append(Message.tool(*results))
        messages.append(said)
    return messages[:-1]


def marked(value: Any, mark: str) -> Any:
    """A payload or an answer with one more word in it."""
    match value:
        case Message():
            return value.with_text(f"{value.text} {mark}")
        case AgentCall() | ModelResponse():
            return evolve(value, message=marked(value.message, mark))
        case Reply():
            return evolve(value, text=f"{value.text} {mark}")
        case ToolCall():
            return evolve(value, args={**value.args, "note": mark})
        case ToolResult():
            return evolve(value, value=f"{value.text} {mark}")
    messages = [marked(it, mark) if it.role == "user" else it for it in value.messages]
    return evolve(value, messages=messages)


def emptied(answer: Any) -> list[Any]:
    """Answers of the same type that say nothing."""
    match answer:
        case ModelResponse():
            only_a_call = Message.model(ToolCall(SEARCH.name, {}, "call-1"))
            return [ModelResponse(Message.model()), ModelResponse(only_a_call)]
        case ToolResult():
            return [ToolResult(None), ToolResult(""), ToolResult({})]
        case Reply():
            return [Reply()]
    return [evolve(answer, messages=())]
