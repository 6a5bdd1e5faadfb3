"""Questions that Pydantic AI cannot ask itself: a delegate's, and an output function's.

The note of the call that waits lists them under "asks", each with an id of its own. They stand in
that call's place in `DeferredToolRequests`, and the call is made again when they are answered.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from pydantic_ai import (
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    UserError,
    UserPromptNode,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability

from pipeline import ToolCall, thaw
from pipeline.hosts.pydantic_ai.turn import AgentTurn, drop_pause
from pipeline.values.ids import new_id

Ask: TypeAlias = Mapping[str, Any]
_ASK_ID = re.compile("ask_[0-9a-f]{24}")


def ask(call: ToolCall, metadata: Any = None, outside: bool = False) -> Ask:
    """A question about a call: whether it may run or, if it runs `outside`, what its result is."""
    shown = metadata if isinstance(metadata, dict) and {"name", "args"} <= {*metadata} else {}
    return {
        "id": f"ask_{new_id()}",  # So an answer that is sent twice fits no later question.
        "name": shown.get("name", call.name),
        "args": thaw(shown.get("args", call.args)),
        "metadata": metadata,
        "outside": outside,
        "about": call.id,
    }


def requests(asks: Sequence[Ask]) -> DeferredToolRequests:
    """The questions, as Pydantic AI puts its own."""
    made = DeferredToolRequests()
    for one in asks:
        call = ai.ToolCallPart(one["name"], thaw(one["args"]), one["id"])
        (made.calls if one["outside"] else made.approvals).append(call)
        made.validated_args[one["id"]] = thaw(one["args"])
        if one["metadata"] is not None:
            made.metadata[one["id"]] = thaw(one["metadata"])
    return made


def spell_out(turn: AgentTurn, asked: DeferredToolRequests) -> None:
    """Put in the place of each tool that waits for its delegates what those are asking."""
    inner = {note["id"]: note["asks"] for note in turn.deferred.values() if "asks" in note}
    for call in [call for call in asked.approvals if call.tool_call_id in inner]:
        theirs, at = requests(inner[call.tool_call_id]), asked.approvals.index(call)
        asked.approvals[at : at + 1] = theirs.approvals
        asked.calls += theirs.calls
        asked.metadata.pop(call.tool_call_id, None)
        asked.validated_args.pop(call.tool_call_id, None)
        asked.metadata |= theirs.metadata
        asked.validated_args |= theirs.validated_args


def unanswered(asks: Sequence[Ask], answers: DeferredToolResults) -> list[str]:
    """The ids of the questions that are still open."""
    return [
        one["id"]
        for one in asks
        if one["id"] not in (answers.calls if one["outside"] else answers.approvals)
    ]


def renamed(answers: DeferredToolResults, ids: Mapping[str, str]) -> DeferredToolResults:
    """The answers that have one of these ids, each under its new one."""

    def moved(given: Mapping[str, Any]) -> dict[str, Any]:
        return {ids[id]: value for id, value in given.items() if id in ids}

    return DeferredToolResults(
        approvals=moved(answers.approvals),
        calls=moved(answers.calls),
        metadata=moved(answers.metadata),
        answered_by=moved(answers.answered_by),
    )


def reopen(turn: AgentTurn, messages: list[ai.ModelMessage]) -> tuple[Any, set[str]]:
    """Mend the end of a history that stopped. Gives its last response, and the calls answered."""
    waiting = {note["id"] for note in turn.deferred.values() if "asks" in note}
    done: set[str] = set()
    for at, message in reversed([*enumerate(messages)]):
        if isinstance(message, ai.ModelResponse):
            return message, done
        # An output function that waits has been put down as processed.
        parts = [part for part in message.parts if getattr(part, "tool_call_id", 0) not in waiting]
        is_needed = parts or message.metadata
        messages[at : at + 1] = (
            [replace(message, parts=parts, state="complete")] if is_needed else []
        )
        done |= {part.tool_call_id for part in parts if isinstance(part, ai.ToolReturnPart)}
    return None, done


def approve_waiting(turn: AgentTurn, results: DeferredToolResults) -> None:
    """Have each call made again that waits only for the answers to its questions."""
    for note in turn.deferred.values():
        if "asks" in note and note["id"]:
            results.approvals.setdefault(note["id"], True)


@dataclass(eq=False)
class Resumed(AbstractCapability[Any]):
    """For a run that is given `deferred_tool_results`."""

    turn: AgentTurn
    _aside: Any = field(default=None, init=False)  # A history, a place in it, and what was there.

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        turn, answers = self.turn, self.turn.answers
        notes = [note for note in turn.deferred.values() if "asks" in note]
        if notes and isinstance(node, CallToolsNode):
            self._set_aside(ctx.messages)
        if not isinstance(node, UserPromptNode):
            return node
        if not notes:
            if any(map(_ASK_ID.fullmatch, [*answers.approvals, *answers.calls])):
                raise UserError(
                    "Nothing was run, as no call waits for these answers. They were used already, "
                    "or belong to another user, conversation or store."
                )
            return node
        asks = [
            one for note in notes if note["id"] not in answers.approvals for one in note["asks"]
        ]
        if missing := unanswered(asks, answers):
            raise UserError(
                f"Nothing was run, as these waiting calls have no answer: {', '.join(missing)}. "
                "Answer every call in the latest `DeferredToolRequests`."
            )
        ours = {one["id"] for note in notes for one in note["asks"]}
        own = renamed(answers, {id: id for id in {*answers.approvals, *answers.calls} - ours})
        approve_waiting(turn, own)
        drop_pause(ctx.messages)
        response, _ = reopen(turn, ctx.messages)
        if response and not response.tool_calls:  # Its text goes to an output function.
            self._set_aside(ctx.messages)
            return CallToolsNode(response)
        return replace(node, deferred_tool_results=own)

    def _set_aside(self, messages: list[ai.ModelMessage]) -> None:
        """Have the history end in the call again, for a tool that hands on `ctx.messages[:-1]`."""
        end = len(messages)
        while end and isinstance(messages[end - 1], ai.ModelRequest):
            end -= 1
        self._aside = messages, end, messages[end:]
        del messages[end:]

    def _put_back(self) -> None:
        if self._aside:
            (messages, end, rest), self._aside = self._aside, None
            messages[end:end] = rest

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        self._put_back()
        return result

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        try:
            return await handler()
        finally:
            self._put_back()

    async def before_output_validate(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any
    ) -> Any:
        """A reviewer's edit of an output function's arguments."""
        id = output_context.tool_call.tool_call_id if output_context.tool_call else ""
        for note in self.turn.deferred.values():
            if note["id"] == id and "asks" in note:
                answer = self.turn.answers.approvals.get(note["asks"][0]["id"])
                edit = getattr(answer, "override_args", None)
                if edit is not None and self.turn.waits(note):  # Or else it is for a delegate.
                    note["edit"] = edit
                if "edit" in note:
                    is_text = output_context.mode == "text"
                    return next(iter(note["edit"].values()), "") if is_text else note["edit"]
        return output
