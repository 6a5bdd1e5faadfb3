"""A paused tool call as one of LangGraph's interrupts, in the human-in-the-loop format.

An interrupted node leaves no writes, and runs again from its start. All that LangGraph keeps of it
is the list of answers that its `interrupt` calls have had. So a record of the pause is put in that
list, just before the question.
"""

import json
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt
from pydantic import BeforeValidator, ConfigDict, Discriminator, with_config
from typing_extensions import TypedDict

from pipeline import Approve, Edit, Paused, Reject, thaw
from pipeline.hosts.langchain.turn import Call, runtime_in
from pipeline.hosts.storage import effects_in, packed
from pipeline.hosts.translation import cannot_wait
from pipeline.values.pauses import Decision, Path, Pending

T = TypeVar("T")

_SCRATCHPAD = "__pregel_scratchpad"
_RECORD = b"hookstack:"  # Bytes, so that no client's JSON answer can pass for one.


async def resumable(
    call: Call, at: Path, config: RunnableConfig, attempt: Callable[[], Awaitable[T]]
) -> T:
    """What `attempt` gives, once every pause on its way has been decided."""
    run, scratchpad = call.turn.run, config.get("configurable", {}).get(_SCRATCHPAD)
    answers = scratchpad.resume if scratchpad else []
    records = [answer for answer in answers if _is_record(answer)]
    if records:
        while interrupt(None) is not records[-1]:  # The last one holds all that came before.
            pass
        record = json.loads(records[-1].removeprefix(_RECORD))
        await run.apply(*effects_in(record["effects"]))
        run.resume({}, saved=record["run"])
    while True:
        if pending := run.waiting.get(at):
            run.resume({pending.id: _decision(pending)})
        try:
            return await attempt()
        except GraphInterrupt:
            if call.has_agent:  # Its agent will go on from a checkpoint, and not write these again.
                _keep(call, at, answers)
            raise
        except Paused as pause:
            if at not in run.waiting:
                raise
            if why := _why_not(run.waiting[at], config):
                run.withdraw(at)
                raise cannot_wait(pause, why) from None
            _keep(call, at, answers)


def _is_record(answer: object) -> bool:
    return isinstance(answer, bytes) and answer.startswith(_RECORD)


def _why_not(pending: Pending, config: RunnableConfig) -> str:
    info = runtime_in(config).execution_info
    if info is None or info.thread_id is None:
        return "To wait for a decision, run it in a graph with a `checkpointer` and a `thread_id`."
    if pending.kind == "credential":
        return "LangGraph would store the secret in a checkpoint. Pass it in the run's `context`."
    return ""


def _keep(call: Call, at: Path, answers: list[Any]) -> None:
    saved = call.turn.run.saved()
    saved["calls"] = [entry for entry in saved["calls"] if tuple(entry[0]) == at]
    record = _RECORD + json.dumps({"run": saved, "effects": packed(call.effects)}).encode()
    answers.append(record)
    while interrupt(None) is not record:  # LangGraph saves the answers that have been read.
        pass


def _decision(pending: Pending) -> Decision:
    assert pending.call is not None
    name, args = pending.call.name, thaw(pending.call.args)
    allowed = ["approve", "edit", "reject"]
    request = {
        "action_requests": [{"name": name, "args": args, "description": pending.reason}],
        "review_configs": [{"action_name": name, "allowed_decisions": allowed}],
    }
    answer = interrupt(request, response_schema=_answer_schema(name))
    by = answer.get("by", "")
    if answer["type"] == "edit":
        return Edit(answer["edited_action"]["args"], by=by)
    return (
        Approve(by=by)
        if answer["type"] == "approve"
        else Reject(answer.get("message") or "", by=by)
    )


@lru_cache(256)
def _answer_schema(name: str) -> Any:
    """LangGraph checks an answer by this before it saves it, so a bad one can be given again."""
    typed: Any = TypedDict
    literal: Any = Literal

    def decision(kind: str, **fields: Any) -> Any:
        made = typed(kind.title(), {"type": literal[kind], "by": NotRequired[str], **fields})
        # Arguments beside an approval are an edit that would be lost.
        return with_config(ConfigDict(extra="forbid" if kind == "approve" else "ignore"))(made)

    action = typed("Action", {"name": literal[name], "args": dict[str, Any]})
    kinds = (
        decision("approve", message=NotRequired[str | None])
        | decision("edit", edited_action=action)
        | decision("reject", message=NotRequired[str | None])
    )
    return Annotated[kinds, Discriminator("type"), BeforeValidator(_only_decision)]


def _only_decision(answer: Any) -> Any:
    match answer:
        case {"decisions": [decision]}:
            return decision
        case {"decisions": _}:
            raise ValueError("Each call has an interrupt of its own, which takes one decision.")
    return answer
