"""Paused tool calls as one of LangGraph's interrupts, in the human-in-the-loop format.

An interrupted node leaves no writes, and runs again from its start. All that LangGraph keeps of it
is the list of answers that its `interrupt` calls have had. So a record of the node's calls is put
in that list, just before the question.
"""

from __future__ import annotations  # Or those of inner functions are worked out at each call.

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import lru_cache
from typing import Annotated, Any, Literal, NotRequired, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt
from pydantic import BeforeValidator, ConfigDict, Discriminator, with_config
from typing_extensions import TypedDict

from pipeline import Add, Approve, Edit, Paused, Reject, ToolCall, thaw
from pipeline.hosts.langchain.turn import Call, can_resume, messages_in, runtime_in
from pipeline.hosts.storage import effects_in, packed
from pipeline.hosts.translation import cannot_wait
from pipeline.runtime.pauses import digest
from pipeline.values.ids import new_id
from pipeline.values.pauses import Decision, Path, Pending

_SCRATCHPAD = "__pregel_scratchpad"
_RECORD = b"1"  # A record's version. It is bytes, so that no client's JSON can pass for a record.
_PATIENCE = 40
_inside: ContextVar[_Node | None] = ContextVar("hookstack_langchain_node", default=None)


class _Node:
    """The tool calls of one run of a node. An agent's has one, and a `ToolNode` may have many.

    Each of `calls` has its `effects`, and its `output` if it is done. If it has paused, it has the
    saved `run`, and the `action` that a person is shown or the `answer` that they gave.
    """

    def __init__(self, answers: list[Any]) -> None:
        self.seen: defaultdict[str, int] = defaultdict(int)
        self.ids: set[str] = set()
        self.raised: BaseException | None = None
        self.has_news = False  # A call that was decided has ended since the last record.
        self._answers, self._running, self._read = answers, 0, 0
        self._idle = asyncio.Event()
        self.records = [
            one for one in answers if type(one) is dict and one.get("hookstack") == _RECORD
        ]
        self.calls: dict[str, dict[str, Any]] = {}
        if self.records:
            self.calls = deepcopy(self.records[-1]["calls"])

    def go_on(self, key: str) -> None:
        """Read the answers that this call has had. Any others may be for the node's own code."""
        is_behind = self._read < len(self.records)
        self._read_to(self.calls.get(key, {}).get("records", len(self.records)))
        if self.raised or (is_behind and self._read == len(self.records)):
            self._ask()

    def _read_to(self, count: int) -> None:
        """LangGraph gives answers in order, and saves those that have been read."""
        while self._read < count:
            self._read += interrupt(None) is self.records[self._read]

    @contextmanager
    def running(self, count: int) -> Iterator[None]:
        """Count a call in or, while it waits, out."""
        self._count(count)
        token = _inside.set(self)
        try:
            yield
        finally:
            _inside.reset(token)
            self._count(-count)

    def _count(self, change: int) -> None:
        self._running += change
        (self._idle.clear if self._running > 0 else self._idle.set)()

    def record(self) -> None:
        """Have LangGraph keep the calls as they are now."""
        if not self.raised:
            self.records.append({"hookstack": _RECORD, "calls": deepcopy(self.calls)})
            self._answers.append(self.records[-1])
            self._read_to(len(self.records))

    def end(self, key: str, **fields: Any) -> None:
        """Keep what a call gave, so that a later interrupt or fault does not have it run again."""
        self.has_news |= "answer" in self.calls.get(key, ())
        self.calls[key] = fields | {"records": len(self.records) + self.has_news}
        if (
            self.has_news
            and not self._running
            and not any("action" in one for one in self.calls.values())
        ):
            self.has_news = False
            self.record()

    def _ask(self) -> None:
        """Get an answer for each call that waits, or interrupt the node."""
        if self.raised:
            raise self.raised
        waiting = [call for call in self.calls.values() if "action" in call]
        waiting.sort(key=lambda call: call["place"])
        if not waiting:
            return
        actions = [call["action"] for call in waiting]
        names, allowed = tuple(one["name"] for one in actions), ["approve", "edit", "reject"]
        configs = [{"action_name": name, "allowed_decisions": allowed} for name in names]
        request = {"action_requests": actions, "review_configs": configs}
        try:
            answers = interrupt(request, response_schema=_answer_schema(names))["decisions"]
        except Exception as error:
            self.raised = error
            raise
        for call, answer in zip(waiting, answers, strict=True):
            call["answer"] = answer
            del call["action"]

    async def wait(self, key: str, beside: Collection[str]) -> None:
        """Ask about a call once those `beside` it have ended or paused, so that none runs twice."""
        with self.running(-1):
            await asyncio.sleep(0)
            for _ in range(_PATIENCE):  # Under `invoke`, their threads may not have started yet.
                if self.raised or self.ids.issuperset(beside):
                    break
                await asyncio.sleep(0.005)
            await self._idle.wait()
        if "action" in self.calls[key]:
            self.record()
        self._ask()


async def resumable(
    call: Call, asked: ToolCall, config: RunnableConfig, attempt: Callable[[Path], Awaitable[Any]]
) -> Any:
    """What `attempt` gives for the call's place, once every pause on its way has been decided."""
    node, info, turn, run = (
        _node_of(config),
        runtime_in(config).execution_info,
        call.turn,
        call.turn.run,
    )
    name = f"{asked.id}.{digest(asked)[:16]}"
    node.seen[name] += 1
    node.ids.add(asked.id)
    at = (info.task_id if info else new_id(), key := f"{name}.{node.seen[name]}")
    node.go_on(key)
    if kept := node.calls.get(key):
        with node.running(1):
            await turn.catch_up(config, effects_in(kept["effects"]), kept["run"])
        if "output" in kept:
            return kept["output"]
        run.resume({}, saved=kept["run"])

    def so_far() -> dict[str, Any]:
        saved = run.saved()
        saved["calls"] = [entry for entry in saved["calls"] if tuple(entry[0]) == at]
        return {"effects": packed(call.effects), "run": saved}

    with node.running(_inside.get() is not node):
        while True:
            if pending := run.waiting.get(at):
                run.resume({pending.id: _decision(node.calls[key]["answer"])})
            try:
                output = await attempt(at)
                break
            except GraphInterrupt as signal:
                if call.has_agent:  # That will go on from a checkpoint, and not write these again.
                    node.calls[key] = so_far()
                    node.record()
                else:
                    node.raised = node.raised or signal  # The next answer is this interrupt's.
                    # The call will enter the stack as a new one, and be counted then.
                    await run.apply(*[Add(one.key, -one.amount) for one in call.counts])
                raise
            except Paused as pause:
                if at not in run.waiting:
                    raise
                if why := _why_not(run.waiting[at], config):
                    run.withdraw(at)
                    raise cannot_wait(pause, why) from None
                beside = [] if turn.has_channel else _asked_with(asked, config)
                place = beside.index(asked.id) if beside else 0
                node.calls[key] = so_far() | {"action": _action(run.waiting[at]), "place": place}
                await node.wait(key, beside)
    if can_resume(config):
        node.end(key, **so_far(), output=output)
    return output


def _asked_with(asked: ToolCall, config: RunnableConfig) -> list[str]:
    """The ids of the calls in the model's latest message, if this is one of them."""
    latest = next(reversed(messages_in(config)), None)
    ids = [call["id"] for call in getattr(latest, "tool_calls", ())]
    return ids if asked.id in ids else []


def _node_of(config: RunnableConfig) -> _Node:
    scratchpad = config.get("configurable", {}).get(_SCRATCHPAD)
    if scratchpad is None:
        return _Node([])
    own = vars(scratchpad.get_null_resume)  # It is made anew for each run of a node.
    if "hookstack_node" not in own:
        own["hookstack_node"] = _Node(scratchpad.resume)
    return own["hookstack_node"]  # type: ignore[no-any-return]


def _why_not(pending: Pending, config: RunnableConfig) -> str:
    if not can_resume(config):
        return "To wait for a decision, run it in a graph with a `checkpointer` and a `thread_id`."
    if pending.kind == "credential":
        return "LangGraph would store the secret in a checkpoint. Pass it in the run's `context`."
    return ""


def _action(pending: Pending) -> dict[str, Any]:
    assert pending.call is not None
    call = pending.call
    return {"name": call.name, "args": thaw(call.args), "description": pending.reason}


def _decision(answer: Any) -> Decision:
    by = answer.get("by", "")
    if answer["type"] == "edit":
        return Edit(answer["edited_action"]["args"], by=by)
    if answer["type"] == "approve":
        return Approve(by=by)
    return Reject(answer.get("message") or "", by=by)


@lru_cache(256)
def _answer_schema(names: tuple[str, ...]) -> Any:
    """LangGraph checks an answer by this before it saves it, so a bad one can be given again."""
    typed, literal, row = cast("Any", (TypedDict, Literal, tuple))

    def kind(word: str, **fields: Any) -> Any:
        fields |= {"by": NotRequired[str], "message": NotRequired[str | None]}
        # Arguments beside an approval are an edit that would be lost.
        strict = with_config(ConfigDict(extra="forbid" if word == "approve" else "ignore"))
        return strict(typed(word.title(), {"type": literal[word], **fields}))

    def decision(name: str) -> Any:
        action = typed("Action", {"name": literal[name], "args": dict[str, Any]})
        kinds = kind("approve") | kind("edit", edited_action=action) | kind("reject")
        return Annotated[kinds, Discriminator("type")]

    answer = typed("Decisions", {"decisions": row[tuple(map(decision, names))]})
    return Annotated[answer, BeforeValidator(_in_a_list)]


def _in_a_list(answer: Any) -> Any:
    """A lone decision is the form of the middleware's `per_call` mode."""
    return {"decisions": [answer]} if isinstance(answer, dict) and "type" in answer else answer
